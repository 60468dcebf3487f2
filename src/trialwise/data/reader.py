"""Reads trials and other tables: opens the source, applies the mapping, and checks the result."""

import glob
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from trialwise.core.errors import DataError, format_unknown
from trialwise.data import participants as tables
from trialwise.data.column_names import create_hints
from trialwise.data.files import find_participants_file
from trialwise.data.mapping import apply_mapping
from trialwise.data.miscoding import check_predictors, check_responses
from trialwise.data.missing_codes import resolve_missing_codes
from trialwise.data.options import EVERY_COLUMN, ReadingSettings, to_strings
from trialwise.data.raw_table import find_name
from trialwise.data.sources import Source, open_table
from trialwise.data.task_spec import TaskSpec
from trialwise.data.trials import Trials
from trialwise.data.validation import build_trials
from trialwise.storage.manifest import list_managed_files


def load_trials(
    source: Source, participants: Source | None, reading: ReadingSettings, kinds: Sequence[TaskSpec]
) -> Trials:
    """The validated trials of `source`, as the one of `kinds` that best matches its columns."""
    if participants is None and isinstance(source, str | os.PathLike):
        participants = find_participants_file(Path(source).expanduser())
    raw = open_table(source, create_hints(reading.columns, reading.sheet, kinds), reading.file_name)
    raw, kind = apply_mapping(raw, reading, kinds)
    is_simulated = _is_simulation_output(source)
    if is_simulated:
        reading = replace(reading, confirm=[*reading.confirm, *kind.recorded_columns])
    trials = check_predictors(
        build_trials(raw, kind, reading, participants), reading
    ).validate_kind()
    if not is_simulated and EVERY_COLUMN not in reading.confirm:
        trials = check_responses(trials, reading, has_scored_column="scored" in raw.cells)
    return trials


def read_table(
    source: Source,
    participants: Source | None = None,
    names: Iterable[str] = (),
    *,
    missing: object = (),
    confirm: str | Iterable[str] = (),
) -> pd.DataFrame:
    """Any table, in any format that `read_trials` takes, with its participants' columns joined.

    `names` are the expected columns, which help to detect the header. A code such as -999 is
    rejected, unless `missing` declares it or `confirm` names its column.
    """
    table, confirmed = tables.read_unchecked_table(source, participants, names), to_strings(confirm)
    for name in confirmed:
        if name != EVERY_COLUMN and find_name(name, table.columns) is None:
            raise DataError(format_unknown("column", name, table.columns))
    if _is_trialwise_output(source):
        source_table = (
            table if participants is None else tables.read_unchecked_table(source, None, names)
        )
        confirmed += tuple(source_table.columns)  # counts and estimates, not codes
    row_labels = (
        "Participant " + pd.Index(table["participant"])
        if "participant" in table
        else "Data row " + (table.index + 1).astype("str")
    )
    return resolve_missing_codes(table, row_labels, to_strings(missing), confirmed)


def _is_trialwise_output(source: Source) -> bool:
    """Whether trialwise wrote this file, and it is unchanged."""
    if not isinstance(source, str | os.PathLike):
        return False
    path = Path(source).expanduser()
    return path.is_file() and bool(list_managed_files(path.parent, glob.escape(path.name)))


def _is_simulation_output(source: Source) -> bool:
    return (
        isinstance(source, str | os.PathLike)
        and (Path(source).expanduser().parent / "simulation.json").is_file()
        and _is_trialwise_output(source)
    )
