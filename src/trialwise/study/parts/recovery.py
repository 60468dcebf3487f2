"""Parameter recovery and model recovery for the study's design."""

import numpy as np
import pandas as pd

import trialwise as tw
from trialwise.core.errors import DataError
from trialwise.plots.validation import plot_parameter_recovery
from trialwise.report.formatting import format_count, format_number, format_sentence, join_words
from trialwise.report.section import Section
from trialwise.simulation.observed_schedule import ObservedSchedule
from trialwise.study.fits import Fits
from trialwise.study.inputs import Study
from trialwise.study.parts.sentences import (
    describe_coverage,
    format_context,
    iterate_converged_subsets,
    join_stem,
)
from trialwise.validation.recovery_results import WITHIN_GROUPS_NOTICE, Recovery

_MIN_CORRELATION, _MIN_COVERAGE, _MIN_HIT_RATE, _MIN_RUNS = 0.5, 0.85, 0.7, 20


def check_schedule(
    study: Study, fits: Fits, task: str | None, *, allow_one_step_ahead: bool = False
) -> None:
    for trials in fits.subsets.values():
        schedule = ObservedSchedule(
            trials, task and study.resolve_name(task), allow_one_step_ahead=allow_one_step_ahead
        )
        schedule.draw(np.random.default_rng(0))


def check_settings(study: Study, fits: Fits) -> None:
    assert study.file.recovery is not None
    if min(len(trials.participants) for trials in fits.subsets.values()) < 3:
        raise DataError("Parameter recovery needs at least 3 participants.")
    check_schedule(study, fits, study.file.recovery.task)


def write_section(study: Study, fits: Fits, section: Section) -> None:
    settings = study.file.recovery
    assert settings is not None
    if not (subsets := list(iterate_converged_subsets(fits, section))):
        return
    for subset in subsets:
        selected, context = fits.select_model(subset), fits.describe_subset(subset)
        alternatives = [
            fits.fit_candidate(subset, n) for n in fits.models if settings.compare and n != selected
        ]
        result = tw.recover(
            settings.task and study.resolve_name(settings.task),
            like=[fits.fit_selected(subset), *(fit for fit in alternatives if fit.converged)],
            runs=settings.runs,
            criterion=fits.criteria[0],
            seed=study.file.seed,
            folder=study.results_directory / "recovery",
            scheduler=study.scheduler,
            workers=study.workers,
            progress=lambda message, fraction: study.progress(f"Recovery. {message}", fraction),
        )
        for text in result.notices:
            is_method = text.startswith(("Simulated outcomes", WITHIN_GROUPS_NOTICE))
            (section.methods if is_method else section.cautions).append(text)
        _add_parameter_recovery(result, selected, subset, context, section)
        if len(result.confusion) > 1:
            _add_model_recovery(result, selected, subset, context, section)
        section.add_file(join_stem("fits", subset), result.fits)
    if settings.runs < _MIN_RUNS:
        section.cautions.append(
            f"With {format_count(settings.runs, 'run')}, these figures are rough."
        )
    section.methods.insert(
        0,
        f"In each of {format_count(settings.runs, 'run')}, new people were drawn from each fitted "
        "population, played the real trials, and were fitted in the same way"
        + ", with fewer draws" * (fits.settings.method != "em")
        + f" {section.cite('wilson')}.{describe_coverage(fits, subsets)}",
    )


def _add_parameter_recovery(
    result: Recovery, model: str, subset: str, context: str, section: Section
) -> None:
    if model not in set(result.parameters.get("model", ())):
        raise DataError(result.notices[0])  # the reason that the fits failed
    summary = result.parameters[result.parameters["model"] == model]

    def format_column(rows: pd.DataFrame, column: str) -> str:
        return join_words(
            f"{format_number(r[column])} for {r['parameter']}" for r in rows.to_dict("records")
        )

    qualifier = " within groups" * (WITHIN_GROUPS_NOTICE in result.notices)
    text = (
        f"people's true and fitted parameters under {model} correlated{qualifier} at "
        f"{format_column(summary, 'correlation')}, as means over "
        f"{format_count(result.settings['runs'], 'simulation')}"
    )
    section.findings.append(format_sentence(text, context))
    if len(poor := summary[~(summary["correlation"] >= _MIN_CORRELATION)]):
        text = (
            f"recovery is poor, with r = {format_column(poor, 'correlation')}. Individual "
            f"estimates of {'these' if len(poor) > 1 else 'it'} say little, as does a lack of "
            "correlation"
        )
        section.cautions.append(format_sentence(text, context))
    if len(undercovered := summary[summary["coverage"] < _MIN_COVERAGE]):
        coverage = format_column(undercovered, "coverage")
        text = f"people's 95% intervals cover the truth too seldom: {coverage}"
        section.cautions.append(format_sentence(text, context))
    estimates = result.estimates[result.estimates["model"] == model]
    section.add_figure(
        join_stem("parameters", subset),
        f"Fitted against true parameters of simulated people{format_context(context)}. "
        "On the line they are equal.",
        lambda: plot_parameter_recovery(estimates),
    )
    columns = ["model", "parameter", "correlation", "correlation_low", "correlation_high"]
    section.add_table(
        join_stem("parameters", subset),
        f"Parameter recovery{format_context(context)}. The interval spans the runs' "
        "correlations, and coverage is that of people's 95% intervals.",
        result.parameters,
        [*columns, "bias", "rmse", "coverage"],
    )


def _add_model_recovery(
    result: Recovery, model: str, subset: str, context: str, section: Section
) -> None:
    best_fits = result.fits[result.fits["best"]]
    generated, selected = (
        best_fits[best_fits["generating"] == model],
        best_fits[best_fits["fitted"] == model],
    )
    hit_count = int((generated["fitted"] == model).sum())
    text = (
        f"the comparison picked {model} in {hit_count} of the {len(generated)} simulations that it "
        f"generated, and in {len(selected) - hit_count} of the {len(best_fits) - len(generated)} "
        "that other models generated"
    )
    section.findings.append(format_sentence(text, context))
    if hit_count < _MIN_HIT_RATE * max(len(generated), len(selected)):
        section.cautions.append(
            format_sentence(f"the models are hard to tell apart: {text}", context)
        )
    section.add_figure(
        join_stem("confusion", subset),
        f"Model recovery{format_context(context)}. Each row sums to 1.",
        result.get_figure_factories()["confusion"],
    )
    for name in ("confusion", "inversion"):
        section.add_file(join_stem(name, subset), getattr(result, name).reset_index())
