"""`trialwise compare`, `trialwise robustness` and `trialwise symptoms`"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import trialwise as tw
from trialwise.cli.fitting_flags import (
    DEFAULT_FITTING,
    EXIT_NOT_CONVERGED,
    FittingFlags,
    display_fitting_progress,
)
from trialwise.cli.flags import (
    ModelName,
    Repeatable,
    ReportDirectory,
    TrialsPath,
    add_flags,
    parse_names,
)
from trialwise.cli.output import print_dataframe, require_output_directory, save_outputs
from trialwise.cli.reading_flags import DEFAULT_READING, ReadingFlags
from trialwise.cli.saved_fits import (
    find_saved_fits,
    load_fits,
    map_subdirectories,
    resolve_fit_directory,
    save_fits,
)
from trialwise.cli.terminal import sanitize_text
from trialwise.options.execution import WorkerOptions
from trialwise.options.fitting import FitOptions, SymptomOptions


def _get_exit_status(fits: "dict[str, list[tw.Fit]]") -> int:
    return (
        0
        if all(part.converged for parts in fits.values() for part in parts)
        else EXIT_NOT_CONVERGED
    )


def compare(
    sources: list[Path],
    /,
    *,
    models: Repeatable = [],  # noqa: B006
    each: str | None = None,
    shared: bool = False,
    criteria: Repeatable = [],  # noqa: B006
    out: Path | None = None,
    fitting: FittingFlags = DEFAULT_FITTING,
    reading: ReadingFlags = DEFAULT_READING,
) -> int:
    """Compare models: overall, by group and by condition.

    Parameters
    ----------
    sources
        The directories of saved fits; or trials, to which --models are fitted.
    models
        As in rl1,rl2,rl3. With saved fits, give only your own models, as FILE.py:NAME.
    each
        A column, such as condition, whose values are fitted and compared separately.
    shared
        With --each, also fit each model with one set of parameters for all those values.
    criteria
        Of waic, loo and participant-loo; or aic and bic. By default, all that apply to the fits.
    out
        A directory for the tables, the figure, and any fits that were made.
    """
    from trialwise.comparison.criteria import select_criteria
    from trialwise.models import get_model

    require_output_directory(out, ["comparison", "selection", "evidence"], ["comparison"])
    flags = fitting.parse_keywords()
    by: Any = list(filter(None, [flags.get("by"), each])) or None
    with display_fitting_progress() as progress:
        if len(sources) > 1 or find_saved_fits(sources[0]):
            if shared or fitting.requires_refit() or reading != DEFAULT_READING:
                raise tw.TrialwiseError(
                    "Saved fits are compared as they are. To fit with these options, give trials."
                )
            fits = load_fits(sources, parse_names(models))
        else:
            select_criteria([flags.get("method", FitOptions.method)], parse_names(criteria))
            trial_data = reading.read_trials(
                sources[0], next(map(get_model, parse_names(models)), None)
            )
            fits = _fit_models(trial_data, parse_names(models), each, shared, fitting, progress)
            if out is not None:
                _save_model_fits(fits, out)
        result = tw.compare(
            fits,
            by=by,
            criteria=parse_names(criteria),
            progress=progress,
            **fitting.parse_flags("seed", "workers"),
        )
    for (criterion, unit), rows in result.table.groupby(["criterion", "unit"], sort=False):
        print(f"\n{criterion}, with the {unit} as the unit. Lower is better.")
        print_dataframe(rows.drop(columns=["criterion", "unit"]).round(1))
    if len(result.selection):
        print("\nRandom-effects selection")
        print_dataframe(result.selection.round(3))
    for notice in result.notices:
        print(sanitize_text(f"Note: {notice}"))
    evidence = result.participants.reset_index(drop=result.participants.empty)
    tables = {"comparison": result.table, "selection": result.selection, "evidence": evidence}
    save_outputs(
        out, tables, {"comparison": result.plot}, trials=next(iter(fits.values()))[0].trials
    )
    return _get_exit_status(fits)


def _fit_models(
    trials: "tw.Trials",
    models: Sequence[str],
    each: str | None,
    shared: bool,
    fitting: FittingFlags,
    progress: Any,
) -> "dict[str, list[tw.Fit]]":
    from trialwise.inference.fitting import validate_fit_request

    if shared and each is None:
        raise tw.TrialwiseError("--shared requires --each, as in --each condition --shared.")
    models_by_name = {model.name: model for model in map(fitting.build_model, models)}
    if len(models_by_name) < len(models) or len(models_by_name) < (1 if shared else 2):
        raise tw.TrialwiseError(
            "Give two or more saved fits, or trials and different --models, as in rl1,rl2."
        )
    options: dict[str, Any] = fitting.parse_keywords() | {"bayes_factors": False}
    fits = {}
    for model in models_by_name.values():  # validate every model before the first fit
        validate_fit_request(trials, model, **options)
    for name, model in models_by_name.items():
        options["progress"] = lambda activity, fraction, name=name: progress(
            f"{name}: {activity}", fraction
        )
        if each is not None:
            fits[name] = list(tw.fit_each(trials, model, each, **options).values())
        if each is None or shared:
            fits[name + " shared" * shared] = [tw.fit(trials, model, **options)]
    return fits


def _save_model_fits(fits: "dict[str, list[tw.Fit]]", out: Path) -> None:
    targets = {}
    for name, directory in map_subdirectories(out, "fit", fits).items():
        parts = {fit.settings.get("part", {}).get("value"): fit for fit in fits[name]}
        column = fits[name][0].settings.get("part", {}).get("column")
        part_directories = (
            {None: directory} if column is None else map_subdirectories(directory, column, parts)
        )
        for label, part_directory in part_directories.items():
            targets[resolve_fit_directory(part_directory, converged=parts[label].converged)] = (
                parts[label]
            )
    save_fits(targets)


@add_flags(WorkerOptions)
def robustness(
    fits: list[Path],
    /,
    *,
    models: Repeatable = [],  # noqa: B006
    perseveration: str | None = None,
    out: ReportDirectory = None,
    **options: Any,
) -> int:
    """Repeat saved fits under flatter priors, check any asymmetry, and report the changes.

    Parameters
    ----------
    fits
        The directories of saved fits. Several are also compared under each prior.
    models
        Your own models among them, as FILE.py:NAME.
    perseveration
        For your own model with alpha_pos and alpha_neg: its counterpart with perseveration.
    """
    import pandas as pd

    from trialwise.validation.sensitivity.asymmetry import has_asymmetry

    require_output_directory(out, ["priors", "priors_comparison", "asymmetry"])
    fits_by_model = load_fits(fits, parse_names(models))
    with display_fitting_progress() as progress:
        priors = tw.prior_sensitivity(fits_by_model, progress=progress, **options)
        asymmetries = {
            (name, part.settings.get("part", {}).get("value", "")): tw.asymmetry(
                part, perseveration, progress=progress, **options
            )
            for name, parts in fits_by_model.items()
            for part in parts
            if has_asymmetry(part.plan.model)
        }
    results = {"Under flatter priors": priors}
    results |= {f"Asymmetry in {' '.join(key)}": result for key, result in asymmetries.items()}
    for title, result in results.items():
        print(sanitize_text(f"\n{title}"))
        print_dataframe(
            result.table.drop(columns=["sd", "converged", "evidence"], errors="ignore").round(3)
        )
        print(sanitize_text(result.verdict()))
    asymmetry_tables = [
        result.table.assign(model=name, part=part) for (name, part), result in asymmetries.items()
    ]
    tables = {"priors": priors.table, "priors_comparison": priors.comparison}
    save_outputs(
        out,
        tables | {"asymmetry": pd.concat(asymmetry_tables) if asymmetry_tables else pd.DataFrame()},
        trials=next(iter(fits_by_model.values()))[0].trials,
    )
    return (
        0
        if all(result.table["converged"].all() for result in results.values())
        else EXIT_NOT_CONVERGED
    )


@add_flags(SymptomOptions)
def symptoms(
    trials: TrialsPath,
    /,
    *,
    model: ModelName,
    columns: Repeatable,
    out: ReportDirectory = None,
    fitting: FittingFlags = DEFAULT_FITTING,
    reading: ReadingFlags = DEFAULT_READING,
    **options: Any,
) -> int:
    """Correlate parameters with symptoms, hierarchically and on per-participant estimates.

    Parameters
    ----------
    columns
        The symptom scores, each tested separately.
    """
    require_output_directory(out, ["symptoms"])
    trial_data = reading.read_trials(trials, resolved_model := fitting.build_model(model))
    with display_fitting_progress() as progress:
        table = tw.symptom_correlations(
            trial_data,
            resolved_model,
            parse_names(columns),
            progress=progress,
            **options,
            **fitting.parse_keywords(),
        )
    print_dataframe(table.round(3))
    save_outputs(out, {"symptoms": table}, trials=trial_data)
    return 0 if table["converged"].all() else EXIT_NOT_CONVERGED
