"""Checkpoints of completed batches, so that an interrupted job can resume."""

import hashlib
import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from trialwise.core.errors import TrialwiseError
from trialwise.storage.listing import find_paths
from trialwise.storage.manifest import require_replaceable
from trialwise.storage.writers import serialize_json

FORMAT_VERSION = 1
CHECKPOINT_FILE_NAME = "finished-runs.sqlite"


@cache
def compute_source_digest() -> str:
    """The SHA-256 of trialwise's source, since any change to it could change a result."""
    digest = hashlib.sha256()
    for file in sorted(find_paths(Path(__file__).parents[1], "**/*.py"), key=Path.as_posix):
        digest.update(file.read_bytes().replace(b"\r\n", b"\n"))
    return digest.hexdigest()


def compute_cache_key(*parts: object) -> str:
    """A result's cache key. `parts` must include every input that it depends on."""
    return hashlib.sha256(serialize_json([compute_source_digest(), parts]).encode()).hexdigest()


class CheckpointStore:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def __contains__(self, key: str) -> bool:
        return bool(self._database.execute("SELECT 1 FROM results WHERE key = ?", [key]).fetchone())

    def __getitem__(self, key: str) -> Any:
        (text,) = self._database.execute(
            "SELECT value FROM results WHERE key = ?", [key]
        ).fetchone()
        return json.loads(text)

    def delete(self, keys: list[str]) -> None:
        with self._database:
            self._database.executemany("DELETE FROM results WHERE key = ?", [[k] for k in keys])

    def insert(self, results: dict[str, Any]) -> None:
        with self._database:
            rows = [(key, json.dumps(value)) for key, value in results.items()]
            self._database.executemany("INSERT OR REPLACE INTO results VALUES (?, ?)", rows)


@contextmanager
def open_checkpoint_store(directory: Path | None) -> Iterator[CheckpointStore]:
    """If `directory` is None, the store is a temporary file."""
    if directory is not None:
        require_replaceable(directory, [])
        directory.mkdir(parents=True, exist_ok=True)
    file = "" if directory is None else directory / CHECKPOINT_FILE_NAME
    try:
        with closing(sqlite3.connect(file, timeout=60)) as database:
            if database.execute("PRAGMA user_version").fetchone()[0] > FORMAT_VERSION:
                raise TrialwiseError(f"{file} was saved by a newer trialwise. Upgrade to use it.")
            database.execute(
                "CREATE TABLE IF NOT EXISTS results (key TEXT PRIMARY KEY, value TEXT)"
            )
            database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
            yield CheckpointStore(database)
    except sqlite3.Error as error:
        raise TrialwiseError(
            f"Cannot write checkpoints to {file or 'a temporary file'}: {error}. If the disk is "
            "full, free space and run this again. If the file is damaged, delete it."
        ) from None
