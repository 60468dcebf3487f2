"""Descriptive measures, with a row per participant and condition. `by` adds a `group` column."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from trialwise.core.arrays import Floats
from trialwise.core.errors import DataError, TrialwiseError
from trialwise.core.option_syntax import format_option
from trialwise.data.options import to_strings
from trialwise.data.task_spec import Measure
from trialwise.data.trials import Trials, require_trials
from trialwise.tasks.measures.accuracy import (
    ACCURACY,
    LEARNING_CURVE,
    REVERSAL_CURVE,
    compute_reversal_curve,
)
from trialwise.tasks.measures.history import compute_stays, compute_win_stay_lose_shift, label_stays


def evaluate_measure(trials: Trials, measure: Measure) -> pd.DataFrame:
    """The measure's rows that count, indexed by the trials' row numbers."""
    rows = measure.compute(trials)
    if not isinstance(rows, pd.DataFrame) and np.shape(rows) == (len(trials),):
        rows = pd.DataFrame({"value": np.asarray(rows, float)})
    if not isinstance(rows, pd.DataFrame) or not (measure.formula or "value" in rows):
        raise TrialwiseError(
            f"Measure {measure.name} must return a number for each trial, or a DataFrame with the "
            "column value."
        )
    rows = rows.dropna(subset=rows.columns.intersection(["value", "item", "position"]))
    return rows.astype({"position": int}) if "position" in rows else rows


def average_measure(trials: Trials, measure: Measure, by: str | None = None) -> pd.DataFrame:
    """Each participant's mean `value`, by condition and by the measure's items or positions."""
    rows = evaluate_measure(trials, measure)
    keys = list(rows.columns.intersection(["item", "position"]))
    return _aggregate_rows(
        trials, rows, keys, by, value=("value", "mean"), trials=("value", "size")
    )


def _aggregate_rows(
    trials: Trials, rows: pd.DataFrame, keys: Sequence[str], by: str | None, /, **statistics: Any
) -> pd.DataFrame:
    """`rows` are indexed by the trials' row numbers."""
    if rows.empty:
        raise DataError("No trial counts toward this measure. `trialwise check` shows the misses.")
    labels = [name for name in ("participant", "condition") if name in trials.table]
    rows = rows.assign(**{name: trials.table[name].array[rows.index] for name in labels})
    cells = rows.groupby([*labels, *keys])
    columns = {name: cells[column].agg(function) for name, (column, function) in statistics.items()}
    table = pd.DataFrame(columns).reset_index()
    if by is not None:
        table.insert(1, "group", trials.get_groups(by).loc[table["participant"]].to_numpy())
    return table.astype(dict.fromkeys(table.select_dtypes("category"), "str"))


def _average_accuracy(trials: Trials, measure: Measure, by: str | None) -> pd.DataFrame:
    return average_measure(trials, measure, by).rename(columns={"value": "accuracy"})


def accuracy(trials: Trials, by: str | None = None) -> pd.DataFrame:
    """The proportion of answered trials on which the better option was chosen."""
    return _average_accuracy(trials, ACCURACY, by)


def _read_response_times(trials: Trials, column: str) -> Floats:
    raw = trials.raw
    times = raw.read_numbers(column)
    option = format_option("recode", {column: {"CODE": "NA"}})
    raw.reject_rows(times < 0, column, f"If that marks a missing time, blank it: {option}.")
    return times


def response_times(trials: Trials, by: str | None = None) -> pd.DataFrame:
    """The mean (`rt`) and median of answered trials, in the file's units, for each stage."""
    require_trials(trials)
    names = list(trials.kind.rt_columns.values())
    stages = [
        trials.table.assign(stage=stage, rt=_read_response_times(trials, name)).dropna(subset="rt")
        for stage, name in enumerate(names, start=1)
        if name in trials.table
    ]
    if not stages:
        option = format_option("columns", {names[0]: "NAME"})
        raise DataError(f"There are no response times. Name them with {option}.")
    statistics = {"rt": ("rt", "mean"), "median_rt": ("rt", "median"), "trials": ("rt", "size")}
    return _aggregate_rows(
        trials, pd.concat(stages), ["stage"] * (len(names) > 1), by, **statistics
    )


def learning_curve(trials: Trials, by: str | None = None) -> pd.DataFrame:
    """Accuracy at each `position` in a pair's own trials, from 1."""
    return _average_accuracy(trials, LEARNING_CURVE, by)


def reversal_curve(trials: Trials, by: str | None = None, window: int = 9) -> pd.DataFrame:
    """Accuracy up to `window` trials of a pair around its reversals. The first new trial is 0."""
    compute = partial(compute_reversal_curve, window=window)
    return _average_accuracy(trials, replace(REVERSAL_CURVE, compute=compute), by)


def win_stay_lose_shift(trials: Trials, by: str | None = None) -> pd.DataFrame:
    """How often a choice is repeated after a win, and changed after a loss."""
    rows = compute_win_stay_lose_shift(trials)
    values, is_win = rows["value"].astype(float), rows["item"] == "win_stay"
    rows = pd.DataFrame({"after_win": values.where(is_win), "after_loss": values.mask(is_win)})
    proportions = {"win_stay": ("after_win", "mean"), "lose_shift": ("after_loss", "mean")}
    counts = {"wins": ("after_win", "count"), "losses": ("after_loss", "count")}
    return _aggregate_rows(trials, rows, [], by, **proportions, **counts)


def stay_probabilities(
    trials: Trials, by: str | None = None, *, both_complete: bool = False
) -> pd.DataFrame:
    """How often the first-stage choice is repeated, by the last trial's reward and transition.

    With `both_complete`, the later trial of each pair must have its second choice too.
    """
    rows = label_stays(compute_stays(trials, both_complete=both_complete))
    keys = ["reward", "transition"]
    return _aggregate_rows(trials, rows, keys, by, stay=("stay", "mean"), trials=("stay", "size"))


def group_means(table: pd.DataFrame, columns: Sequence[str]) -> pd.DataFrame:
    """The mean over participants of a measure's table, with its standard error."""
    keys = [
        n
        for n in ("group", "condition", "stage", "item", "position", "reward", "transition")
        if n in table
    ]
    long = table.melt(keys, list(to_strings(columns)), "measure")
    means = long.groupby(["measure", *keys], sort=True)["value"].agg(
        n="count", mean="mean", se="sem"
    )
    return means.reset_index()
