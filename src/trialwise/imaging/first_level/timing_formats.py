"""Parses and converts timing tables: long (one row per event) or wide (one row per trial)."""

import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from trialwise.core.errors import DataError, format_list, format_unknown
from trialwise.core.option_syntax import format_option
from trialwise.data.mapping import recode_column
from trialwise.data.raw_table import RawTable, compute_label_sort_key, normalize_name
from trialwise.imaging.first_level.design import MISSED, Design
from trialwise.imaging.first_level.regressors import EVENT_COLUMNS
from trialwise.tasks import KINDS

# Conditions of the task kinds' presets sort first, each control after its other conditions.
_CONDITION_ORDER = [
    name
    for kind in KINDS.values()
    for control, others in kind.control_conditions.items()
    for name in (*others, control)
]
_MAX_TRIAL_TYPES = 200
_YES_NO = {"yes": "1", "y": "1", "no": "0", "n": "0"}


def create_missing_column_error(raw: RawTable, name: str) -> DataError:
    return DataError(
        f"{raw.source}: {format_unknown('column', name, raw.cells.columns)} Say which to use, "
        "as in "
        f"{format_option('event_columns', {name: 'NAME'})}, or change {format_option('design')}."
    )


def _require_columns(raw: RawTable, columns: Iterable[str]) -> None:
    for name in columns:
        if name not in raw.cells:
            raise create_missing_column_error(raw, name)


def to_regressor_name(label: str) -> str:
    return re.sub(r"\W+", "_", label).strip("_") or "_"


def sort_conditions(labels: Any) -> list[str]:
    """The unique `labels`: those in `_CONDITION_ORDER` first, then the others."""
    unique_labels = sorted(pd.Series(labels).dropna().unique(), key=compute_label_sort_key)
    if len(unique_labels) > _MAX_TRIAL_TYPES:
        raise DataError(
            f"There are {len(unique_labels)} trial types; the limit is {_MAX_TRIAL_TYPES}."
        )
    if len(set(map(to_regressor_name, unique_labels))) < len(unique_labels):
        raise DataError(
            f"Two trial types differ only in punctuation: {format_list(unique_labels, 20)}."
        )
    return sorted(unique_labels, key=lambda label: [*_CONDITION_ORDER, label].index(label))


def _get_trial_types(raw: RawTable) -> "pd.Series[str]":
    labels = (
        raw.read_labels("trial_type") if "trial_type" in raw.cells else ["event"] * len(raw.cells)
    )
    return pd.Series(labels).astype("str")


def find_shared_modulators(tables: Iterable[RawTable], modulators: Sequence[str]) -> set[str]:
    """The columns that modulate several trial types, whose regressors need a trial-type suffix."""
    types_by_column: dict[str, set[str]] = {normalize_name(name): set() for name in modulators}
    for raw in tables:
        _require_columns(raw, types_by_column)
        for column, trial_types in types_by_column.items():
            trial_types.update(_get_trial_types(raw)[~np.isnan(raw.read_numbers(column))].dropna())
    if empty_columns := [
        column for column, trial_types in types_by_column.items() if not trial_types
    ]:
        raise DataError(f"The modulator {empty_columns[0]} has no value in any event.")
    return {column for column, trial_types in types_by_column.items() if len(trial_types) > 1}


def parse_listed_events(
    raw: RawTable, modulators: Sequence[str], shared: Collection[str]
) -> pd.DataFrame:
    _require_columns(raw, EVENT_COLUMNS[:2])
    has_trial_type = _get_trial_types(raw).notna().to_numpy()  # BIDS allows a trial_type of n/a
    if not has_trial_type.any():
        raise DataError(f"{raw.source} has no row with a trial_type.")
    raw = raw.take_rows(has_trial_type)
    onset, duration, labels = (
        raw.read_numbers("onset"),
        raw.read_numbers("duration"),
        _get_trial_types(raw),
    )
    raw.reject_rows(np.isnan(onset), "onset", "Give it in seconds.")
    raw.reject_rows(~(duration >= 0), "duration", "Give it in seconds, or 0 for an impulse.")
    types = pd.Categorical(
        labels.map(to_regressor_name), [*map(to_regressor_name, sort_conditions(labels))]
    )
    events = pd.DataFrame({"onset": onset, "duration": duration, "trial_type": types})
    for column in map(normalize_name, modulators):
        values, name = pd.Series(raw.read_numbers(column)), to_regressor_name(column)
        for trial_type in events["trial_type"][values.notna()].unique():
            needs_suffix = column in shared or name in EVENT_COLUMNS
            events[f"{name}_{trial_type}" if needs_suffix else name] = values.where(
                types == trial_type
            )
    return events


def to_trial_rows(raw: RawTable, design: Design) -> RawTable:
    """One row per trial, with `answered`: 1, 0, or NaN if unknown."""
    names = [name.casefold() for name in (*design.events, MISSED)]
    if ((trial_types := _get_trial_types(raw).str.casefold()) == names[0]).any():
        _require_columns(raw, EVENT_COLUMNS[:2])
        rows = np.flatnonzero(trial_types.isin(names))
        rows = rows[np.argsort(raw.read_numbers("onset")[rows], kind="stable")]
        raw = _pivot_to_trials(
            raw.take_rows(rows), trial_types.iloc[rows].reset_index(drop=True), names
        )
    answered = np.full(len(raw.cells), np.nan)
    if MISSED in raw.cells:
        answered = 1.0 * (
            np.nan_to_num(recode_column(raw, MISSED, _YES_NO).read_numbers(MISSED)) == 0
        )
    elif times := [name for name in ("rt", "rt1", "rt2") if name in raw.cells]:
        answered = 1.0 * np.all([raw.read_numbers(name) > 0 for name in times], axis=0)
    return RawTable(raw.cells.assign(answered=answered))


def _pivot_to_trials(
    raw: RawTable, trial_types: "pd.Series[str]", names: Sequence[str]
) -> RawTable:
    """Pivot from one row per event, sorted by onset, to one row per trial."""
    is_trial_start = (trial_types == names[0]) | (trial_types == MISSED) & (
        trial_types.shift() != names[0]
    )
    if "trial" in raw.cells:
        trial_numbers = pd.Series(raw.read_numbers("trial"))
        raw.reject_rows(
            trial_numbers.isna().to_numpy(), "trial", "Give every event its trial's number."
        )
        is_trial_start = (trial_types == names[0]) | (trial_numbers != trial_numbers.shift())
    trial_index = pd.factorize(is_trial_start.cumsum())[0]
    is_duplicate = pd.MultiIndex.from_arrays([trial_index, trial_types]).duplicated()
    raw.reject_rows(
        is_duplicate, "trial_type", "Its trial already has one. Is the trial's start missing?"
    )
    other_columns = raw.cells.drop(columns=list(EVENT_COLUMNS)).reset_index(drop=True)
    is_missing = pd.DataFrame(
        {n: pd.isna(raw.read_labels(n)) for n in other_columns.columns}, other_columns.index
    )
    cells = other_columns.mask(is_missing).groupby(trial_index).first()
    for name in set(trial_types):
        selected = (trial_types == name).to_numpy()
        for column in ("onset", "duration"):
            cells[f"{name}_{column}"] = pd.Series(
                raw.read_numbers(column)[selected], trial_index[selected]
            )
    if f"{MISSED}_onset" in cells:
        cells[MISSED] = cells[f"{MISSED}_onset"].notna()
    return RawTable(cells.set_axis(raw.cells.index[np.unique(trial_index, return_index=True)[1]]))
