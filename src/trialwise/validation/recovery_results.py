"""A recovery study's tables."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from trialwise.core.arrays import Floats, Ints
from trialwise.core.errors import format_list
from trialwise.validation.runs import RunResults, get_diagnostics, summarize_fit_failures

MAX_STORED_PARTICIPANTS = 10_000  # for each model; the other tables include all participants
WITHIN_GROUPS_NOTICE = (
    "Correlations are within groups, whose differences would otherwise inflate them."
)


@dataclass(frozen=True, eq=False, repr=False)
class Recovery(RunResults):
    """parameters        a row per model and parameter: correlation, bias, error and coverage
    correlations      those metrics in each run
    cross_parameters  the mean correlation of each true parameter with each fitted one
    estimates         participants' true and fitted values
    confusion         how often each model (column) wins on each one's data (row)
    inversion         how often each model (column) generated the data that each one (row) won
    fits              a row per fit, with its score and diagnostics
    """

    NAME = "recovery"
    SHOWN = ("parameters", "confusion", "inversion")
    FIGURES = ("estimates", "correlations", "cross_parameters", "confusion")

    parameters: pd.DataFrame
    correlations: pd.DataFrame
    cross_parameters: pd.DataFrame
    estimates: pd.DataFrame
    confusion: pd.DataFrame
    inversion: pd.DataFrame
    fits: pd.DataFrame

    def format_heading(self) -> str:
        settings = self.settings
        methods = {options.get("method", "mcmc") for options in settings["fitting"].values()}
        return (
            f"{settings['runs']:,} runs of {settings['participants']:,} participants on "
            f"{settings.get('task', 'the real trials')}, fitted by {format_list(sorted(methods))} "
            f"and compared by {settings['criterion']} (seed {settings['seed']})"
        )

    def get_figure_factories(self) -> dict[str, Callable[[], Any]]:
        from trialwise.plots import validation

        figures: dict[str, Callable[[], Any]] = {
            "estimates": lambda: validation.plot_parameter_recovery(self.estimates),
            "correlations": lambda: validation.plot_recovery_correlations(self.correlations),
            "cross_parameters": lambda: validation.plot_cross_correlations(self.cross_parameters),
        }
        matrices = {
            "confusion": lambda: validation.plot_confusion_matrices(self.confusion, self.inversion)
        }
        return (figures if len(self.estimates) else {}) | matrices


def tabulate_recovery(
    results: Iterable[tuple[str, int, Mapping[str, Any]]],
    parameters: Mapping[str, Sequence[str]],
    participants: pd.DataFrame,
    settings: dict[str, Any],
    strata: Mapping[str, Ints],
) -> Recovery:
    """`results` gives each data set's generating model and run, and every fit to it.

    `strata` holds each participant's group index, for models with a mean per group.
    """
    models, fits, metrics, estimates = list(parameters), [], [], []
    counts = np.zeros((len(models), len(models)))
    correlation_matrices: dict[str, list[Floats]] = {name: [] for name in models}
    for generating, run, fits_by_model in results:
        scores = np.array([fits_by_model[name].get("score", np.nan) for name in models])
        best = models[int(scores.argmin())] if np.isfinite(scores).all() else None
        if best is not None:
            counts[models.index(generating), models.index(best)] += 1
        for name, value in zip(models, scores, strict=True):
            labels = {"run": run, "generating": generating, "fitted": name}
            fits.append(
                labels
                | {settings["criterion"]: value, "best": name == best}
                | get_diagnostics(fits_by_model[name])
            )
        if "people" in fits_by_model[generating]:
            participant_values, names = (
                np.array(fits_by_model[generating]["people"]),
                parameters[generating],
            )
            matrix = _compute_correlations(
                participant_values[0], participant_values[1], strata.get(generating)
            )
            correlation_matrices[generating].append(matrix)
            labels = {"model": generating, "run": run}
            for k, name in enumerate(names):
                metrics.append(
                    labels
                    | {"parameter": name, "correlation": matrix[k, k]}
                    | _compute_error_metrics(*participant_values[..., k])
                )
            if run == 1 or run * participant_values.shape[1] <= MAX_STORED_PARTICIPANTS:
                columns = dict(
                    zip(
                        ("true", "fitted", "low", "high"),
                        participant_values.reshape(4, -1),
                        strict=True,
                    )
                )
                index_rows = participants.merge(pd.DataFrame({"parameter": names}), how="cross")
                estimates.append(pd.DataFrame(labels | index_rows.to_dict("list") | columns))
    wins = pd.DataFrame(counts, pd.Index(models, name="generating"), models)
    by_run, table = pd.DataFrame(metrics), pd.DataFrame(fits)
    notices = summarize_fit_failures(table, "their data sets are left out of the confusion matrix")
    if metrics and (no_interval_rate := by_run["without_interval"].mean()):
        notices.append(
            f"{no_interval_rate:.0%} of estimates are at a bound or on a ridge, and have no "
            "interval. They count as not covering the truth."
        )
    if any(group_indices.any() for group_indices in strata.values()):
        notices.append(WITHIN_GROUPS_NOTICE)
    if settings.get("outcomes_from"):
        notices.append(f"Simulated outcomes come from {settings['outcomes_from']}.")
    return Recovery(
        settings=settings,
        notices=tuple(notices),
        parameters=_summarize_runs(by_run) if metrics else by_run,
        correlations=by_run,
        cross_parameters=_tabulate_cross_correlations(correlation_matrices, parameters),
        estimates=pd.concat(estimates, ignore_index=True) if estimates else pd.DataFrame(),
        confusion=wins.div(wins.sum(axis=1), axis=0),
        inversion=_compute_inversion_matrix(wins),
        fits=table,
    )


def _compute_inversion_matrix(wins: pd.DataFrame) -> pd.DataFrame:
    """P(generating | best) under a uniform model prior, even if failure counts differ."""
    proportions = wins.div(wins.sum(axis=1), axis=0).T
    return proportions.div(proportions.sum(axis=1), axis=0).rename_axis(index="best", columns=None)


def _compute_correlations(true: Floats, fitted: Floats, strata: Ints | None) -> Floats:
    """[true, fitted], over participants with both values. NaN where either is constant."""
    combined = pd.DataFrame(np.hstack([true, fitted]))
    if strata is not None:
        combined = (combined - combined.groupby(strata).transform("mean")).round(12)
    return combined.corr().to_numpy()[: true.shape[1], true.shape[1] :]


def _compute_error_metrics(
    true: Floats, fitted: Floats, low: Floats, high: Floats
) -> dict[str, float]:
    error = pd.Series(fitted - true)
    return {
        "bias": error.mean(),
        "rmse": (error**2).mean() ** 0.5,
        "coverage": np.mean((low <= true) & (true <= high)),
        "without_interval": np.isnan(low).mean(),
    }


def _summarize_runs(by_run: pd.DataFrame) -> pd.DataFrame:
    summary = by_run.groupby(["model", "parameter"], sort=False).agg(
        correlation=("correlation", "mean"),
        correlation_low=("correlation", lambda r: r.quantile(0.025)),
        correlation_high=("correlation", lambda r: r.quantile(0.975)),
        bias=("bias", "mean"),
        bias_se=("bias", "sem"),
        rmse=("rmse", lambda error: (error**2).mean() ** 0.5),
        coverage=("coverage", "mean"),
        without_interval=("without_interval", "mean"),
        runs=("run", "size"),
    )
    return summary.reset_index()


def _tabulate_cross_correlations(
    matrices: Mapping[str, list[Floats]], parameters: Mapping[str, Sequence[str]]
) -> pd.DataFrame:
    tables = [
        pd.MultiIndex.from_product([[model], names, names], names=["model", "true", "fitted"])
        .to_frame(index=False)
        .assign(correlation=pd.DataFrame(np.reshape(matrices[model], (-1, len(names) ** 2))).mean())
        for model, names in parameters.items()
    ]
    return pd.concat(tables, ignore_index=True)
