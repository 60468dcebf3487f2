"""Reads event timing: BIDS events files, or tables with one row per trial."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

import numpy as np
import pandas as pd

from trialwise.core.arrays import Floats
from trialwise.core.errors import DataError, format_list
from trialwise.core.option_syntax import format_option
from trialwise.data.column_names import ID_NAMES, create_hints, rename_columns
from trialwise.data.files import compute_natural_key, parse_entities
from trialwise.data.formats import READERS
from trialwise.data.raw_table import RawTable, ReaderHints, normalize_name
from trialwise.data.sources import open_table
from trialwise.imaging.bids_entities import RunName, sort_by_run
from trialwise.imaging.files import Paths, expand_paths
from trialwise.storage.listing import find_paths, list_directory

type Timings = Paths | pd.DataFrame
_EXPECTED_COLUMNS = {
    "onset",
    "duration",
    "trial_type",
    "decision_onset",
    "stage1_onset",
    "outcome_onset",
}
_NON_FMRI_DATATYPES = (
    "beh",
    "eeg",
    "ieeg",
    "meg",
    "motion",
    "nirs",
    "pet",
)  # BIDS datatype directories that can also have events files


@dataclass(frozen=True, eq=False)
class Timing:
    """One run's timing rows, with lower-case column names."""

    name: RunName
    rows: RawTable

    def __str__(self) -> str:
        return f"{self.rows.source} ({self.name})"


def format_match_hint() -> str:
    options = (format_option("match", {"run": column}) for column in ("session", "block"))
    return f"If sessions or blocks are the scans' runs, use {' or '.join(options)}."


def get_first_onsets(rows: RawTable) -> Floats:
    onsets = [rows.read_numbers(name) for name in rows.cells.filter(regex="onset$").columns]
    return np.fmin.reduce([np.full(len(rows.cells), np.nan), *onsets])


def read_timings(
    source: Timings,
    entity_filters: Mapping[str, str | None],
    columns: Mapping[str, str],
    match: Mapping[str, str],
) -> list[Timing]:
    """`entity_filters` selects files by name. `match` maps session or run to a column name."""
    base = create_hints(columns)
    hints = ReaderHints(
        base.expected | _EXPECTED_COLUMNS,
        base.text | {"trial_type", *ID_NAMES},
        set(),
        base.participant,
    )
    files: Sequence[Path | pd.DataFrame] = (
        [source] if isinstance(source, pd.DataFrame) else _find_event_files(source, entity_filters)
    )
    timings = []
    for file in files:
        raw = rename_columns(
            open_table(file, hints), {normalize_name(k): v for k, v in columns.items()}
        )
        cells = raw.cells.rename(columns=normalize_name)
        ids = [name for name in ID_NAMES[:-1] if name in cells][:1]  # `id` may be a stimulus's
        raw = RawTable(cells.rename(columns=dict.fromkeys(ids, "participant")))
        run_name = RunName.from_path(file) if isinstance(file, os.PathLike) else RunName()
        column_by_entity = {
            entity: match.get(entity, entity) for entity in ("participant", "session", "run")
        }
        keys = {
            entity: raw.read_labels(column, exact=True, blanks=[""])
            for entity, column in column_by_entity.items()
            if column in raw.cells
            and not getattr(run_name, entity)
            and (entity in match or entity not in match.values())
        }
        for entity, labels in keys.items():
            raw.reject_rows(labels.isna(), column_by_entity[entity], "Fill it in.")
        runs = pd.DataFrame(run_name._asdict() | keys, range(len(raw.cells)))
        for _, run_rows in runs.groupby(list(RunName._fields), sort=False):
            timings.append(
                Timing(RunName(*run_rows.iloc[0]), raw.take_rows(run_rows.index.to_numpy()))
            )
    timing_by_name: dict[RunName, Timing] = {}
    for timing in timings:
        if (duplicate := timing_by_name.setdefault(timing.name, timing)) is not timing:
            raise DataError(
                f"{duplicate.rows.source} and {timing.rows.source} are both for {timing.name}. "
                "Name files as in sub-01_run-1_events.tsv, or add columns participant and run."
            )
    return timings


def _find_event_files(source: Paths, entity_filters: Mapping[str, str | None]) -> list[Path]:
    files: list[Path] = []
    for path in expand_paths(source):
        if path.is_dir():
            bids = [*find_paths(path, "*events.tsv"), *find_paths(path, "sub-*/**/*events.tsv")]
            if any(p.parent.name == "func" for p in bids):
                bids = [p for p in bids if p.parent.name not in _NON_FMRI_DATATYPES]
            tables = (
                p for p in list_directory(path) if p.suffix.lower() in READERS.keys() - {".json"}
            )
            directory_files = [
                p for p in bids or tables if not p.name.startswith((".", "~$", "participants."))
            ]
            files += sorted(directory_files, key=lambda file: compute_natural_key(str(file)))
        else:
            files.append(path)
    for key, value in entity_filters.items():
        files = [file for file in files if value in (None, parse_entities(file).get(key, value))]
    if not files:
        raise DataError(f"There are no events files in {source}. Set {format_option('events')}.")
    if len(tasks := {parse_entities(file).get("task") for file in files} - {None}) > 1:
        raise DataError(
            f"The events are of several tasks: {format_list(sorted(map(str, tasks)))}. "
            f"Set {format_option('task')}."
        )
    return sort_by_run(_select_most_specific(files, entity_filters.keys() - {"task"}))


def _select_most_specific(files: Sequence[Path], entity_keys: set[str]) -> list[Path]:
    """For each run, the files whose names have the most of `entity_keys`."""
    specificity = pd.Series([len(entity_keys & parse_entities(file).keys()) for file in files])
    max_specificity = specificity.groupby(
        [str(RunName.from_path(file)) for file in files]
    ).transform("max")
    return list(compress(files, specificity == max_specificity))


def find_timing(scan: RunName, timings: Sequence[Timing]) -> Timing:
    """BIDS inheritance: the most specific of the timings that are compatible with `scan`."""

    def convert_session_to_run(name: RunName) -> RunName:
        is_run = scan.run and not scan.session and not name.run  # as in Suzuki's data
        return name._replace(session="", run=name.session) if is_run else name

    compatible = [
        timing for timing in timings if convert_session_to_run(timing.name).is_compatible_with(scan)
    ]
    specificity = [
        sum(bool(a and b) for a, b in zip(convert_session_to_run(t.name), scan, strict=True))
        for t in compatible
    ]
    best = [
        timing
        for timing, count in zip(compatible, specificity, strict=True)
        if count == max(specificity)
    ]
    if len(best) != 1:
        available = "; ".join(str(timing.name) for timing in (best or timings)[:3])
        problem = "Several sets of events fit" if best else "There are no events for"
        raise DataError(
            f"{problem} {scan}. The events are for: {available}"
            f"{'; ...' * (len(best or timings) > 3)}. {format_match_hint()}"
        )
    return best[0]
