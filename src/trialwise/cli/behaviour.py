"""The commands that analyse trials without a learning model."""

from pathlib import Path
from typing import Any, Literal

import trialwise as tw
from trialwise.cli.flags import Hypotheses, ReportDirectory, TrialsPath, add_flags
from trialwise.cli.output import print_dataframe, report_mixed_model, save_outputs
from trialwise.cli.reading_flags import DEFAULT_READING, ReadingFlags
from trialwise.options.behaviour import ExclusionOptions, HistoryOptions, StayOptions

Measure = Literal[
    "accuracy",
    "response-times",
    "learning-curve",
    "reversal-curve",
    "win-stay-lose-shift",
    "stay-probabilities",
]
Correction = Literal["holm", "bonferroni", "none"]
_VALUE_COLUMNS = {
    "response-times": ["rt"],
    "win-stay-lose-shift": ["win_stay", "lose_shift"],
    "stay-probabilities": ["stay"],
}


@add_flags(ExclusionOptions)
def exclusions(
    trials: TrialsPath,
    /,
    *,
    out: Path | None = None,
    reading: ReadingFlags = DEFAULT_READING,
    **options: Any,
) -> None:
    """List the participants that Suzuki's criteria exclude, with reasons.

    Parameters
    ----------
    out
        A directory for exclusions.csv, which other commands take with --exclude.
    """
    table = tw.exclusions(trial_data := reading.read_trials(trials), **options)
    print(f"{table['excluded'].sum()} of {len(table)} participants are excluded.")
    if table["excluded"].any():
        print_dataframe(table.loc[table["excluded"], ["participant", "reason"]])
    save_outputs(out, {"exclusions": table}, trials=trial_data)


def describe(
    measure: Measure,
    trials: TrialsPath,
    /,
    *,
    by: str | None = None,
    window: int = 9,
    both_complete: bool = False,
    out: ReportDirectory = None,
    reading: ReadingFlags = DEFAULT_READING,
) -> None:
    """Compute a measure for each participant, and print its means.

    Parameters
    ----------
    measure
        The measure to compute.
    by
        The column of groups.
    window
        For reversal-curve: the number of trials before and after a reversal.
    both_complete
        For stay-probabilities: use only pairs of complete trials.
    """
    name, value_columns = measure.replace("-", "_"), _VALUE_COLUMNS.get(measure, ["accuracy"])
    measure_options: dict[str, dict[str, Any]] = {
        "reversal-curve": {"window": window},
        "stay-probabilities": {"both_complete": both_complete},
    }
    table = getattr(tw, name)(
        trial_data := reading.read_trials(trials), by, **measure_options.get(measure, {})
    )
    means = tw.group_means(table, value_columns)
    print_dataframe(means)

    def create_figure() -> Any:
        if "position" in table:
            return tw.plots.curve(table)
        return tw.plots.stay(table) if "stay" in table else tw.plots.measure(table, value_columns)

    save_outputs(
        out, {name: table, f"{name}_means": means}, {name: create_figure}, trials=trial_data
    )


@add_flags(HistoryOptions)
def history(
    trials: TrialsPath,
    /,
    *,
    out: ReportDirectory = None,
    reading: ReadingFlags = DEFAULT_READING,
    **options: Any,
) -> None:
    """Regress choices on past outcomes and choices (Suzuki's GLMM1 and GLMM2)."""
    result = tw.history_regression(trial_data := reading.read_trials(trials), **options)
    print_dataframe(result.effects)
    print()
    print_dataframe(result.models.drop(columns="problems"))
    name = "history_differences" if options.get("differences") else "history"
    tables = {
        name: result.effects,
        f"{name}_coefficients": result.coefficients,
        f"{name}_models": result.models,
    }
    save_outputs(
        out, tables, {name: lambda: tw.plots.coefficients(result.effects)}, trials=trial_data
    )


@add_flags(StayOptions)
def stay(
    trials: TrialsPath,
    /,
    *,
    test: Hypotheses = [],  # noqa: B006
    out: ReportDirectory = None,
    reading: ReadingFlags = DEFAULT_READING,
    **options: Any,
) -> None:
    """Regress first-stage staying on the last reward and transition (Voon's model)."""
    fit = tw.stay_regression(trial_data := reading.read_trials(trials), **options)
    report_mixed_model(fit, "stay", test, out, trial_data)
