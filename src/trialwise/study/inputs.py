"""A study's validated inputs: trials, participants and groups."""

import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

import trialwise as tw
from trialwise.core.errors import DataError, TrialwiseError, format_list, strip_directories
from trialwise.core.option_syntax import format_option
from trialwise.data.files import find_files, find_participants_file
from trialwise.data.options import EVERY_COLUMN
from trialwise.data.participants import read_unchecked_table
from trialwise.data.raw_table import normalize_name
from trialwise.data.trials import Trials
from trialwise.execution.threads import Progress, ignore_progress
from trialwise.execution.user_code import is_file_reference, split_reference
from trialwise.models import get_model
from trialwise.stats import dataframes
from trialwise.storage.manifest import compute_checksum
from trialwise.storage.writers import compute_digest
from trialwise.study.schema import StudyFile
from trialwise.study.warning_capture import collect_warnings


@dataclass
class Study:
    """`directory` contains the study file; parts write to `results_directory`."""

    file: StudyFile
    directory: Path
    results_directory: Path
    workers: int | None = None
    scheduler: str | None = None
    progress: Progress = ignore_progress
    data_warnings: list[str] = field(default_factory=list)  # from reading the trials
    _resolved_paths: set[Path] = field(default_factory=set)

    def resolve_path(self, text: str) -> Path:
        """Resolve `text` relative to the study file, not the working directory."""
        if re.search(r"[\x00-\x1f]", text):
            raise TrialwiseError(f"In {text!r}, paths need / between directories, not \\.")
        # Unlike Path's, this expanduser allows a name that only starts with ~.
        path = self.directory / os.path.expanduser(text.replace("\\", "/"))  # noqa: PTH111
        self._resolved_paths.add(path := Path(os.path.normpath(path)))
        return path

    def resolve_paths(self, texts: Iterable[str]) -> list[Path]:
        return [self.resolve_path(text) for text in texts]

    def resolve_name(self, text: str) -> str:
        """Resolve `text` if it is a path; a built-in model, region or design is unchanged."""
        if is_file_reference(text) and (parts := split_reference(text))[0].casefold().endswith(
            ".py"
        ):
            return ":".join(filter(None, [str(self.resolve_path(parts[0])), parts[1]]))
        return (
            str(self.resolve_path(text)) if re.search(r"\.(toml|nii|gz|img|hdr)$", text) else text
        )

    def redact_paths(self, message: str) -> str:
        """Remove directory names from `message`, so that the report can be shared."""
        child_paths = [
            path / "any"
            for path in (*self._resolved_paths, self.directory, self.results_directory, Path.home())
        ]
        return strip_directories(message, [*self._resolved_paths, *child_paths])

    def compute_checksums(self, files: Iterable[Path]) -> dict[str, str]:
        checksums: dict[str, str] = {}
        for file in files:
            is_inside = file.is_relative_to(self.directory)
            name = file.relative_to(self.directory).as_posix() if is_inside else file.name
            checksums[f"{name} ({len(checksums) + 1})" if name in checksums else name] = (
                compute_checksum(file)
            )
        return checksums

    @property
    def execution_options(self) -> dict[str, Any]:
        return {"workers": self.workers, "progress": self.progress}

    @property
    def is_simulated(self) -> bool:
        return self.file.data.truth is not None

    @cached_property
    def participants_path(self) -> Path | None:
        data = self.file.data
        configured = data.participants and self.resolve_path(data.participants)
        return configured or find_participants_file(self.resolve_path(data.trials))

    def list_input_tables(self) -> list[Path]:
        data = self.file.data
        configured = self.resolve_paths(filter(None, [data.mapping, data.truth]))
        sources = filter(None, [self.resolve_path(data.trials), self.participants_path])
        return [*(file for source in sources for file in find_files(source)), *configured]

    @cached_property
    def all_trials(self) -> Trials:
        """The trials before exclusions."""
        data = self.file.data
        exemption: dict[str, Any] = {"confirm": EVERY_COLUMN} if self.is_simulated else {}
        settings = dict(data.model_extra or {})
        if isinstance(kind := settings.get("kind"), str):
            settings["kind"] = self.resolve_name(kind)
        elif self.file.models is not None:
            # An unknown model is reported when [models] is checked.
            with suppress(TrialwiseError):
                settings.setdefault(
                    "kind", get_model(self.resolve_name(self.file.models.names[0])).kind
                )
        with collect_warnings(self.data_warnings):
            trials = tw.read_trials(
                self.resolve_path(data.trials),
                self.participants_path,
                mapping=data.mapping and self.resolve_path(data.mapping),
                **settings | exemption,
            )
        trials = trials.select(**data.select) if data.select else trials
        if trials.table[trials.kind.responses[0]].isna().all():
            raise DataError("Every trial is missed, so there is nothing to analyse.")
        return trials

    @cached_property
    def exclusions(self) -> pd.DataFrame | None:
        if (rules := self.file.exclusions) is None:
            return None
        options = rules.get_keywords("max_missed", "max_one_option", "one_option")
        table = tw.exclusions(self.all_trials, **options).set_index("participant")
        if unknown_ids := rules.others.keys() - set(table.index):
            raise DataError(
                f"There are no trials of {format_list(sorted(unknown_ids))} to exclude."
            )
        manual_reasons = pd.Series(
            [rules.others.get(name, "") for name in table.index], table.index
        )
        table["reason"] = (table["reason"] + "; " + manual_reasons.astype("str")).str.strip("; ")
        table["excluded"] |= table.index.isin(rules.others)
        return table.reset_index()

    @cached_property
    def trials(self) -> Trials:
        table = self.exclusions
        keeps_all = table is None or not table["excluded"].any()
        return self.all_trials if keeps_all else tw.exclude(self.all_trials, table)

    @cached_property
    def group_column(self) -> str | None:
        trials, configured = self.trials, self.file.data.group
        columns = map(normalize_name, [*trials.participants.columns, *trials.table.columns])
        if configured is False or (configured is None and "group" not in columns):
            if self.file.data.reference:
                raise TrialwiseError(
                    f"A reference needs groups. Name their column with {format_option('by')}."
                )
            return None
        return trials.locate_column(configured or "group")[1]

    @cached_property
    def group(self) -> str | None:
        """`group_column`, if the included participants belong to more than one group."""
        column = self.group_column
        return column if column and self.trials.get_groups(column).nunique() > 1 else None

    def has_group(self, columns: Iterable[str]) -> bool:
        return self.group is not None and normalize_name(self.group) in map(normalize_name, columns)

    @cached_property
    def groups(self) -> list[str]:
        """The group labels, with the reference first."""
        if self.group is None:
            return []
        trials = self.trials
        labels, answered = (
            trials.get_groups(self.group),
            trials.table[trials.kind.responses[0]].notna(),
        )
        for name in sorted(set(labels) - set(labels.iloc[trials.participant_index[answered]])):
            raise DataError(f"Every trial of group {name} is missed. Add [exclusions].")
        return dataframes.list_levels(labels, self.file.data.reference)

    @property
    def reference(self) -> str | None:
        return next(iter(self.groups), None)

    def tabulate_participants(self, *columns: str) -> pd.DataFrame:
        """One row per included participant, with `columns` and any `group`."""
        trials = self.trials
        table = pd.DataFrame(index=trials.participants.index)
        for name in columns:
            if normalize_name(name) == "participant":
                raise DataError("participant is the identifier column. Choose another column.")
            source, column = trials.locate_column(name)
            if name == "group" and self.group not in (None, column):
                raise DataError(
                    f"The study's groups are those of {self.group}, and its results call them "
                    "group. Rename the other column group."
                )
            table[name] = (
                source[column]
                if source is trials.participants
                else _get_participant_column(trials, column)
            )
            if table[name].isna().all():
                raise DataError(f"Column {name} is empty for all participants. Fill or omit it.")
        if self.group:
            table["group"] = trials.get_groups(self.group)
        return table.reset_index()

    @cached_property
    def truth(self) -> pd.DataFrame | None:
        configured = self.file.data.truth
        if (
            table := read_unchecked_table(self.resolve_path(configured)) if configured else None
        ) is None:
            return None
        if "participant" not in table:
            raise DataError(f"The truth table {configured} has no column participant.")
        return table

    def compute_digest(self, settings: object) -> str:
        """Hash the trials, the groups, and the participant columns that `settings` names."""
        settings_text, participants = normalize_name(str(settings)), self.trials.participants
        columns = [n for n in participants if normalize_name(n) in settings_text or n == self.group]
        return compute_digest([self._trials_digest, participants[columns], self.group, self.groups])

    @cached_property
    def _trials_digest(self) -> str:
        trials = self.trials
        unfiltered = trials.subset_of[0] if trials.subset_of else trials
        attributes = [
            trials.options,
            trials.outcome_scale,
            trials.restarts,
            trials.constants,
            trials.kind.get_schema(),
        ]
        return compute_digest(
            [trials.table, unfiltered.table, trials.position, trials.skipped, attributes]
        )


def _get_participant_column(trials: Trials, column: str) -> pd.Series:
    """By participant, a trial `column` that must be constant within each participant."""
    values = trials.table[column].groupby(trials.participant_index)
    if values.nunique().max() > 1:
        raise DataError(f"Column {column} must be constant within each participant.")
    first = values.first().set_axis(trials.participants.index)
    return first.astype("str") if isinstance(first.dtype, pd.CategoricalDtype) else first


def describe_selection(selection: Mapping[str, list[str]]) -> str:
    """Format `selection` for a report sentence."""
    return "; ".join(f"{name} {' or '.join(values)}" for name, values in selection.items())
