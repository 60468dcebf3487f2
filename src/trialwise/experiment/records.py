"""Stores each participant's trials as they arrive.

Trials go to a write-ahead journal, from which the tables are derived. So neither a crash nor a
table that a spreadsheet program has locked loses data.
"""

import hashlib
import io
import json
import logging
import re
import secrets
import threading
import tomllib
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from trialwise.core.errors import TrialwiseError
from trialwise.core.option_syntax import format_option
from trialwise.experiment.settings import FORMAT_VERSION
from trialwise.experiment.site import Site
from trialwise.storage.access import DRAFT_PREFIX, remove_file, write_atomically
from trialwise.storage.listing import find_paths, list_directory
from trialwise.storage.manifest import require_replaceable
from trialwise.storage.writers import write_table

PROGRESS_DIRECTORY = "progress"
_MAX_PARTICIPANT_COUNT, _MAX_VALUE_LENGTH = 10_000, 80
_TABLE_RETRY_SECONDS = 0.2


class BadRequestError(Exception):
    """A malformed request (HTTP 400)."""


class ConflictError(Exception):
    """A request that would overwrite or append to another participant's trials (HTTP 409)."""


@dataclass(frozen=True)
class TrialStore:
    site: Site
    directory: Path
    _lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def _identity_file(self) -> Path:
        return self.directory / PROGRESS_DIRECTORY / "experiment.txt"

    def prepare_directory(self) -> None:
        """Reject another experiment's directory, where resuming would switch schedules."""
        require_replaceable(self.directory, [])
        progress_directory = self._identity_file.parent
        if (
            any(find_paths(progress_directory, "sub-*.json"))
            and self._identity_file.read_text() != self.site.identity
        ):
            raise TrialwiseError(
                f"{self.directory} holds data from another task, seed, schedule or timing. "
                f"Give the same {format_option('settings')}, which are in "
                f"{progress_directory}, or another {format_option('out')}."
            )
        # A killed server leaves temporary files.
        for temporary_file in find_paths(self.directory, f"**/{DRAFT_PREFIX}*"):
            remove_file(temporary_file)
        write_atomically(self._identity_file, self.site.identity.encode())
        settings = self.site.settings.to_toml()
        snapshots = [
            _read_snapshot(file) for file in find_paths(progress_directory, "settings-*.toml")
        ]
        if tomllib.loads(settings) not in snapshots:
            write_atomically(
                progress_directory / f"settings-{len(snapshots) + 1}.toml", settings.encode()
            )
        for dirty_flag in find_paths(progress_directory, "sub-*.behind"):
            if (file := dirty_flag.with_suffix(".json")).exists():
                self._write_tables(self._read_journal(file))

    def open_session(self, participant: Any, token: Any, schedule: Any) -> dict[str, Any]:
        """The resume point. Its `journal` ID distinguishes reuses of one participant ID."""
        if type(schedule) is not int or not 1 <= schedule <= self.site.settings.schedules:
            raise BadRequestError
        with self._lock:
            journal = self._acquire_journal(participant, token, schedule)
            if (rows := journal["rows"]) and not self._get_table_path(participant).exists():
                self._write_tables(journal)
        progress = {"done": len(rows), "runs": rows[-1].get("run", 0) if rows else 0}
        return progress | {"schedule": journal["schedule"], "journal": journal["id"]}

    def append_trial(self, participant: Any, token: Any, index: Any, row: Any) -> None:
        """Idempotent, since a browser resends unacknowledged trials."""
        if (
            type(index) is not int
            or not 0 <= index < self.site.trial_count
            or not self._is_valid_row(row)
        ):
            raise BadRequestError
        with self._lock:
            journal = self._acquire_journal(participant, token, None)
            rows, row = journal["rows"], row | {"participant": participant}
            if index > len(rows):
                raise BadRequestError
            if index < len(rows) and rows[index] != row:
                raise ConflictError
            if index == len(rows):
                rows.append(row)
                write_atomically(self._get_journal_path(participant), json.dumps(journal).encode())
            try:
                self._write_tables(journal)
            except OSError as error:
                if len(rows) == self.site.trial_count:  # otherwise the next trial retries
                    raise
                logging.getLogger(__name__).warning("A table is not up to date: %s", error)

    def _is_valid_row(self, row: Any) -> bool:
        return (
            isinstance(row, dict)
            and row.keys() <= set(self.site.columns)
            and all(isinstance(x, str | int | float) for x in row.values())
            and all(len(str(x)) <= _MAX_VALUE_LENGTH and str(x).isprintable() for x in row.values())
            and (not self.site.settings.scanner or type(row.get("run")) is int)
        )

    def _read_journal(self, file: Path) -> dict[str, Any]:
        with suppress(ValueError):
            match journal := json.loads(file.read_bytes()):
                case {
                    "participant": str(participant),
                    "schedule": int(),
                    "id": str(),
                    "rows": list(rows),
                }:
                    if self._get_journal_path(participant) == file and all(
                        map(self._is_valid_row, rows)
                    ):
                        return journal
        raise TrialwiseError(
            f"{file} is damaged. Restore it, or move it away and give that participant a new ID."
        )

    def _get_journal_path(self, participant: str) -> Path:
        """IDs that collide on a case-insensitive file system or as BIDS labels share a path."""
        return (
            self.directory
            / PROGRESS_DIRECTORY
            / f"{_format_subject_label(participant).lower()}.json"
        )

    def _get_table_path(self, participant: str) -> Path:
        return (
            self.directory / f"{_format_subject_label(participant)}_task-{self.site.task_label}.csv"
        )

    def _acquire_journal(
        self, participant: Any, token: Any, schedule: int | None
    ) -> dict[str, Any]:
        """The participant's journal, if `token` owns it. With a `schedule`, it may be created."""
        if not (isinstance(participant, str) and re.fullmatch(self.site.id_pattern, participant)):
            raise BadRequestError
        if not (isinstance(token, str) and re.fullmatch("[0-9a-f]{32}", token)):
            raise BadRequestError
        # Another server may have taken over the directory.
        if self._identity_file.read_text() != self.site.identity:
            raise BadRequestError
        file, token_hash = (
            self._get_journal_path(participant),
            hashlib.sha256(token.encode()).hexdigest(),
        )
        owner_file = file.with_suffix(".browser")
        if not file.exists():
            if schedule is None or len(list_directory(file.parent)) > 2 * _MAX_PARTICIPANT_COUNT:
                raise BadRequestError
            if (
                self._get_table_path(participant).exists()
                or (self.directory / _format_subject_label(participant)).exists()
            ):
                raise ConflictError
            header = {"format": FORMAT_VERSION, "participant": participant, "schedule": schedule}
            write_atomically(owner_file, token_hash.encode())
            write_atomically(
                file, json.dumps(header | {"id": secrets.token_hex(8), "rows": []}).encode()
            )
        journal = self._read_journal(file)
        if journal["participant"] != participant:
            raise ConflictError
        if schedule is not None and not owner_file.exists():  # released by the experimenter
            write_atomically(owner_file, token_hash.encode())
        if not owner_file.exists() or owner_file.read_text() != token_hash:
            raise ConflictError
        return journal

    def _write_tables(self, journal: dict[str, Any]) -> None:
        participant = journal["participant"]
        (dirty_flag := self._get_journal_path(participant).with_suffix(".behind")).touch()
        table = pd.DataFrame(journal["rows"]).reindex(columns=self.site.columns)
        if "quiz_errors" in table:  # a second browser has not seen the quiz
            table["quiz_errors"] = pd.to_numeric(table["quiz_errors"], errors="coerce").cummax()
        tables = {self._get_table_path(participant): table}
        if self.site.settings.scanner:
            label = _format_subject_label(participant)
            for run, rows in table.groupby("run"):
                name = f"{label}_task-{self.site.task_label}_run-{run!s}_events.tsv"
                tables[self.directory / label / "func" / name] = rows
        for path, rows in tables.items():
            write_table(rows, path, content := io.BytesIO())
            # A locked table must not block the task; it is rewritten later.
            write_atomically(path, content.getvalue(), timeout=_TABLE_RETRY_SECONDS)
        remove_file(dirty_flag)


def _read_snapshot(file: Path) -> dict[str, Any] | None:
    """Parsed, since equal settings can be formatted differently. None if it is not valid TOML."""
    with suppress(ValueError):
        return tomllib.loads(file.read_text("utf-8"))
    return None


def _format_subject_label(participant: str) -> str:
    return f"sub-{participant.removeprefix('sub-').replace('_', '-')}"
