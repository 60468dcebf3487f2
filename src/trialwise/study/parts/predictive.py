"""Posterior predictive checks of the selected model."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pandas as pd

import trialwise as tw
from trialwise.core.display import format_group_label
from trialwise.inference.likelihood import restore_history
from trialwise.report.formatting import format_number, format_range, format_sentence, join_words
from trialwise.report.section import Section
from trialwise.study.fits import Fits
from trialwise.study.inputs import Study
from trialwise.study.parts.recovery import check_schedule
from trialwise.study.parts.sentences import (
    describe_coverage,
    format_context,
    iterate_converged_subsets,
    join_stem,
)

_MAX_LISTED = 4
_ITEM_LABELS = {
    "win_stay": "staying after a win",
    "lose_shift": "shifting after a loss",
    "past_outcome": "the effect of the past outcome",
    "past_choice": "the effect of the past choice",
    "reward": "the effect of reward",
    "transition": "the effect of transition",
    "reward:transition": "the interaction of reward and transition",
} | {
    f"{reward} {transition}": f"staying after {reward} {transition} trials"
    for reward in ("rewarded", "unrewarded")
    for transition in ("common", "rare")
}


def check_settings(study: Study, fits: Fits) -> None:
    assert study.file.predictive is not None
    check_schedule(study, fits, study.file.predictive.task, allow_one_step_ahead=True)


def write_section(study: Study, fits: Fits, section: Section) -> None:
    settings = study.file.predictive
    assert settings is not None
    subsets = list(iterate_converged_subsets(fits, section))
    if subsets:
        section.methods.append(
            f"In each of {settings.runs:,} simulations, the same people responded to the real "
            "trials, at a posterior draw of their parameters, and the model-free analyses were "
            f"repeated {section.cite('wilson')}.{describe_coverage(fits, subsets)}"
        )
    for subset in subsets:
        fit, context = fits.fit_selected(subset), fits.describe_subset(subset)
        if settings.each or settings.statistics:  # a saved fit has only the columns that it used
            fit = replace(fit, trials=restore_history(fit.plan.model, fits.subsets[subset]))
        result = tw.predictive_check(
            fit,
            each=settings.each,
            statistics=[study.resolve_name(name) for name in settings.statistics],
            by=study.group or False,
            task=settings.task and study.resolve_name(settings.task),
            runs=settings.runs,
            seed=study.file.seed,
            folder=study.results_directory / "predictive",
            scheduler=study.scheduler,
            workers=study.workers,
            progress=lambda message, fraction: study.progress(
                f"Predictive checks. {message}", fraction
            ),
        )
        checks, name = result.checks, fit.settings["model"]
        outside, is_one_step = checks[checks["outside"]], result.settings["one_step_ahead"]
        method = "one-step-ahead predictions" if is_one_step else "simulations"
        text = (
            f"{method} of {name} reproduced {len(checks) - len(outside)} of {len(checks)} "
            "model-free results to within their 95% range"
        )
        section.findings.append(format_sentence(text, context))
        if len(outside):
            is_approximate = result.settings["approximate_schedule"]
            reason = (
                " The file lacks the task's schedule, which may account for some." * is_approximate
            )
            section.cautions.append(
                format_sentence(
                    _describe_misfit(
                        checks.rename(columns={result.settings["each"]: "condition"}), name, subset
                    ),
                    context,
                )
                + reason
            )
        section.methods += result.describe_method()
        section.cautions += result.describe_cautions()
        section.notes += result.describe_skipped()
        for measure, draw in result.get_figure_factories().items():
            noun = measure.replace("_", " ")
            caption = f"The {noun}{format_context(context)}: the data, and {name}'s range."
            section.add_figure(join_stem(measure, subset), caption, draw)
        caption = (
            f"The data{format_context(context)} beside the mean and 95% range of the simulations."
        )
        section.add_table(
            join_stem("checks", subset), caption, checks, checks.columns.drop(["p", "runs"])
        )
        section.add_file(join_stem("curves", subset), result.curves)


def _describe_item(row: Mapping[Any, Any]) -> str:
    measure, item = row["measure"], row["item"]
    return _ITEM_LABELS.get(item, (measure + f", {item}" * (item != measure)).replace("_", " "))


def _describe_misfit(checks: pd.DataFrame, model: str, subset: str) -> str:
    outside = checks[checks["outside"]]
    residuals = (outside["observed"] - outside["predicted"]).abs() / (
        outside["high"] - outside["low"]
    )
    descriptions = []
    for row in outside.loc[residuals.nlargest(_MAX_LISTED).index].to_dict("records"):
        labels = {
            "group": format_group_label(row.get("group")),
            "condition": row.get("condition", ""),
        }
        context = ", ".join(
            label for key, label in labels.items() if row.get(key, subset) != subset
        )
        descriptions.append(
            f"{_describe_item(row)}{format_context(context)} (observed "
            f"{format_number(row['observed'])}, simulated {format_range(row['low'], row['high'])})"
        )
    return (
        f"the model {model} misses {len(outside)} of {len(checks)} results, where chance alone "
        f"would give at most {0.05 * len(checks):.1f} on average"
        f"{'. The worst are' if len(outside) > _MAX_LISTED else ':'} {join_words(descriptions)}"
    )
