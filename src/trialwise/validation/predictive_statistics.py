"""The test statistics of a predictive check, each as a series indexed by `KEYS`."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from trialwise.behaviour.measures import evaluate_measure
from trialwise.core.errors import ConvergenceWarning, DataError, TrialwiseError
from trialwise.data.options import EVERY_COLUMN
from trialwise.data.task_spec import Measure
from trialwise.data.trials import Trials
from trialwise.execution.user_code import get_source_file, report_user_errors
from trialwise.stats.mixed.glmm import glmm

# `level` is that of the factor to report by. A curve's point has a `position` and no `item`.
KEYS = ["measure", "group", "level", "item", "position"]
_CELL = ["group", "level"]

type Statistic = Measure | Callable[[Trials], Any]
"""A function returns a number, or a dict or Series of numbers, for one group and level's trials."""


@dataclass(frozen=True)
class Grouping:
    by: str | None  # a column of groups of participants
    each: str | None  # a column of the trials

    def label_trials(self, trials: Trials) -> pd.DataFrame:
        """Each trial's participant index, group and level."""
        blank = pd.Categorical.from_codes(np.zeros(len(trials), int), pd.Index([""]))
        group, level = (trials.get_labels(n) if n else blank for n in (self.by, self.each))
        labels = {
            name: values.reorder_categories(sorted(values.categories))
            for name, values in zip(_CELL, (group, level), strict=True)
        }
        return pd.DataFrame({"participant": trials.participant_index, **labels})


def compute_statistic(
    name: str, statistic: Statistic, trials: Trials, labels: pd.DataFrame
) -> "pd.Series[float]":
    """`labels` is from `Grouping.label_trials`. Raises `DataError` if no trial counts."""
    if not isinstance(statistic, Measure):
        table = pd.DataFrame(_apply_function(name, statistic, trials, labels))
    else:
        rows = evaluate_measure(trials, statistic)
        rows = rows.assign(**{str(key): labels[key].array[rows.index] for key in labels})
        if rows.empty:
            raise DataError(
                "No trial has the responses that it needs, and that the model predicts."
            )
        if statistic.formula:
            table = pd.DataFrame(_estimate_slopes(statistic.formula, rows))
        else:
            keys = [*_CELL, *rows.columns.intersection(["item", "position"])]
            means = rows.groupby([*keys, "participant"])["value"].mean()
            table = means.groupby(keys).mean().reset_index()
    item = table.get("item", "" if "position" in table else name)
    index = table.assign(measure=name, item=item).reindex(columns=KEYS, fill_value="").astype(str)
    return pd.Series(table["value"].to_numpy(float), pd.MultiIndex.from_frame(index))


def _estimate_slopes(formula: str, rows: pd.DataFrame) -> Iterator[dict[str, Any]]:
    predictors = formula.partition("~")[2]
    for (group, level), part in rows.groupby(_CELL):
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            fit = glmm(f"{formula} + ({predictors} || participant)", part, confirm=EVERY_COLUMN)
        for item, value in fit.coefficients["estimate"].iloc[1:].items():
            yield {"group": group, "level": level, "item": item, "value": value}


def _apply_function(
    name: str, function: Callable[[Trials], Any], trials: Trials, labels: pd.DataFrame
) -> Iterator[dict[str, Any]]:
    source_file = get_source_file(function)
    for (group, level), part in labels.groupby(_CELL):
        with report_user_errors(source_file, f"The statistic {name}"):
            result = function(trials.take_rows(labels.index.isin(part.index)))
        values = dict(result.items()) if isinstance(result, Mapping | pd.Series) else {name: result}
        if not values or not all(isinstance(value, Real | np.bool_) for value in values.values()):
            raise TrialwiseError(
                f"The statistic {name} must return a number, or a dict or Series of numbers."
            )
        for item, value in values.items():
            yield {"group": group, "level": level, "item": item, "value": value}
