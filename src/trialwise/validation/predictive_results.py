"""The result of a predictive check: observed statistics beside their predictive intervals."""

import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from trialwise.core.arrays import Floats
from trialwise.core.errors import format_list
from trialwise.tasks import KINDS
from trialwise.validation.runs import RunResults

RESULT_COLUMNS = (
    *("measure", "group", "item", "position", "observed", "predicted"),
    *("low", "high", "p", "runs", "outside"),
)
_MAX_FRACTION_OUTSIDE = 0.15  # of a curve's points; chance alone gives 0.05


@dataclass(frozen=True, eq=False, repr=False)
class PredictiveCheck(RunResults):
    """checks  a row per measure, group, condition and item: observed beside predicted
    curves  the same for each position on a curve

    With `each`, that column takes the place of `condition`.
    """

    NAME = "predictive"
    SHOWN = ("checks",)
    FIGURES = tuple(measure.name for kind in KINDS.values() for measure in kind.measures)

    checks: pd.DataFrame
    curves: pd.DataFrame

    def format_heading(self) -> str:
        return super().format_heading() + ", one step ahead" * self.settings["one_step_ahead"]

    def get_figure_factories(self) -> dict[str, Callable[[], Any]]:
        from trialwise.plots.validation import plot_predicted_curves, plot_predicted_points

        figures: dict[str, Callable[[], Any]] = {}
        for table, draw in (
            (self.checks, plot_predicted_points),
            (self.curves, plot_predicted_curves),
        ):
            table = table.rename(columns={self.settings["each"]: "condition"})
            for name, rows in table.groupby("measure", sort=False):
                x_label, y_label = self.settings["axis_labels"].get(name, ("position", name))
                y_label += "\n(one step ahead)" * self.settings["one_step_ahead"]
                figures[re.sub(r"\W", "_", str(name))] = partial(draw, rows, x_label, y_label)
        return figures

    def describe_method(self) -> list[str]:
        """How the predictions were made."""
        if self.settings["one_step_ahead"]:
            return [
                "Predictions are one step ahead: each response was drawn given the participant's "
                "real earlier choices and outcomes, since the unchosen options' outcomes are "
                "unknown. That is a weaker test than free simulation, because a model can pass by "
                "repeating recent real choices."
            ]
        source = self.settings["outcomes_from"]
        return [f"Simulated outcomes come from {source}."] if source else []

    def describe_skipped(self) -> list[str]:
        skipped = self.settings["skipped"].items()
        return [f"No {name.replace('_', ' ')}: {reason}" for name, reason in skipped]

    def describe_cautions(self) -> list[str]:
        """Curves that miss the data, and measures that some simulations could not give."""
        cautions, keys = [], list(self.curves.columns[: self.curves.columns.get_loc("position")])
        fractions = self.curves.groupby(keys, as_index=False)["outside"].mean()
        if len(misfits := fractions[fractions["outside"] > _MAX_FRACTION_OUTSIDE]):
            names = (f"{' '.join(row[:-1])} ({row[-1]:.0%})" for row in misfits.to_numpy())
            cautions.append(
                f"Many points lie outside the simulated 95% range in: {format_list(names)}."
            )
        if incomplete := format_list(self.settings["incomplete"]):
            cautions.append(f"Some simulations gave no {incomplete}; `runs` counts those that did.")
        if self.settings["one_step_ahead"] and self.settings["statistics"]:
            cautions.append(
                "One step ahead, a statistic must take earlier responses from "
                "trials.get_history(column): the table's are drawn independently of each other, "
                "and its outcomes and response times are those of the real responses."
            )
        return cautions


def tabulate_predictions(
    observed: "pd.Series[float]",
    simulated: Floats,
    user_statistics: Sequence[str],
    settings: Mapping[str, Any],
    notices: Sequence[str],
) -> PredictiveCheck:
    """`simulated` is [run, entry of `observed`]."""
    table = _compare_with_simulations(observed, simulated)
    # A statistic of something that is not simulated would always pass.
    is_constant = pd.Series((simulated == observed.to_numpy()).all(axis=0))
    is_vacuous = is_constant & table["measure"].isin(user_statistics)
    reason = "It equals the observed value in every simulation, so it does not test the model."
    vacuous = table[is_vacuous]
    skipped = dict.fromkeys(vacuous["item"], reason)
    incomplete = list(table["measure"][table["runs"] < settings["runs"]].unique())
    table = table[(table["runs"] > 0) & ~is_vacuous]
    unused = [name for name, key in (("group", "by"), ("level", "each")) if not settings[key]]
    table = table.drop(columns=unused).rename(columns={"level": settings["each"]})
    is_curve = table["position"] != ""
    checks = table[~is_curve].drop(columns="position").reset_index(drop=True)
    curves = table[is_curve].drop(columns="item").astype({"position": int}).reset_index(drop=True)
    settings = {**settings, "skipped": settings["skipped"] | skipped, "incomplete": incomplete}
    settings["statistics"] = list(user_statistics)
    result, notices = PredictiveCheck(settings, (), checks, curves), list(notices)
    if len(misfits := checks[checks["outside"]]):
        names = (" ".join(row) for row in misfits.loc[:, :"item"].iloc[:, 1:].to_numpy())
        notices.append(
            f"{len(misfits)} of {len(checks)} results lie outside the 95% range: "
            f"{format_list(names)}."
        )
    notices += [*result.describe_cautions(), *result.describe_skipped(), *result.describe_method()]
    return PredictiveCheck(settings, tuple(notices), checks, curves)


def _compare_with_simulations(observed: "pd.Series[float]", simulated: Floats) -> pd.DataFrame:
    runs, values = pd.DataFrame(simulated), observed.to_numpy()
    run_counts = runs.count().to_numpy()
    tail_counts = np.minimum((simulated <= values).sum(axis=0), (simulated >= values).sum(axis=0))
    # Under Weibull's rule, the stated share of new values lies below, however few the runs.
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # a column of NaN
        low, high = np.nanquantile(simulated, [0.025, 0.975], axis=0, method="weibull")
    return (
        observed.rename("observed")
        .reset_index()
        .assign(
            predicted=runs.mean(),
            low=low,
            high=high,
            p=np.minimum(1, 2 * (tail_counts + 1) / (run_counts + 1)),
            runs=run_counts,
            outside=(values < low) | (values > high),
        )
    )
