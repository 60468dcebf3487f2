"""Correlations between model parameters and symptoms."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd

import trialwise as tw
from trialwise.core.display import format_group_label
from trialwise.core.errors import DataError
from trialwise.data.options import EVERY_COLUMN
from trialwise.data.trials import Trials
from trialwise.inference.results import Fit
from trialwise.inference.symptoms import build_participant_variables, list_default_parameters
from trialwise.report.formatting import (
    ALPHA,
    describe_null_results,
    format_number,
    format_range,
    format_sentence,
    join_words,
)
from trialwise.report.section import Section
from trialwise.stats.classical import adjust_p_values
from trialwise.stats.estimates import label_on_scale
from trialwise.study.fits import Fits
from trialwise.study.inputs import Study
from trialwise.study.parts import effects, perseveration, truth
from trialwise.study.parts.per_person import (
    add_methods,
    get_test_scale,
    rescale_parameters,
    select_testable,
)
from trialwise.study.parts.sentences import (
    Row,
    describe_parameter,
    describe_scale,
    describe_unsupported,
    format_context,
    format_min_p,
    format_p_values,
    format_truth,
    join_stem,
)
from trialwise.study.schema import Symptoms
from trialwise.validation.sensitivity.asymmetry import RATES

_MIN_PARTICIPANTS, _MAX_REPORTED = 8, 6


def _get_settings(study: Study) -> Symptoms:
    assert study.file.symptoms is not None
    return study.file.symptoms


def _list_covariates(study: Study) -> list[str]:
    settings = _get_settings(study)
    return [*settings.covariates, *filter(None, [study.group] * settings.across_groups)]


def _iterate_samples(study: Study, trials: Trials) -> Iterator[tuple[str, str, Trials]]:
    """Yield (symptom, group, trials) for samples with enough participants and distinct values."""
    settings = _get_settings(study)
    for symptom in dict.fromkeys(settings.columns):
        participants = study.tabulate_participants(symptom, *settings.covariates).dropna()
        participants = participants[participants["participant"].isin(trials.participants.index)]
        is_by_group = study.group and not settings.across_groups
        has_sample = False
        for group in study.groups if is_by_group else [""]:
            rows = participants[participants["group"] == group] if group else participants
            if len(rows) >= _MIN_PARTICIPANTS and rows[symptom].nunique() > 2:
                has_sample = True
                yield symptom, group, trials.select(participant=rows["participant"])
        if not has_sample:
            raise DataError(
                f"{symptom} needs {_MIN_PARTICIPANTS} participants"
                f"{' in a group' * bool(is_by_group)}, with more than two distinct values."
            )


def check_settings(study: Study, fits: Fits) -> None:
    for trials in fits.subsets.values():
        for symptom, _, sample in _iterate_samples(study, trials):
            predictors = build_participant_variables(
                sample, [sample.locate_column(n)[1] for n in (symptom, *_list_covariates(study))]
            )
            order = np.arange(len(predictors))  # a dry run detects collinear columns
            dummy_table = predictors.add_prefix("the ").assign(x=order**0.5, y=order**2)
            tw.correlate(
                dummy_table,
                "x",
                "y",
                covariates=[f"the {name}" for name in predictors],
                confirm=EVERY_COLUMN,
            )


def write_section(study: Study, fits: Fits, section: Section) -> None:
    settings, scale, tables = _get_settings(study), get_test_scale(study), []
    for subset, trials in fits.subsets.items():
        fit = fits.fit_per_person(subset)
        add_methods(fit, section)
        requested = fits.get_focus_parameters(subset) or list_default_parameters(fit)
        names = select_testable(study, fit, requested, section)
        options = fits.get_options(fit.plan.model)
        options["priors"] = {k: x for k, x in options["priors"].items() if not k.startswith("b_")}
        options = {k: x for k, x in options.items() if k not in ("by", "formula", "reference")}
        options["adjust"] = fits.settings.adjust  # without the predictors of [models]' formulas
        for symptom, group, sample in _iterate_samples(study, trials):
            study.progress(f"Relating the parameters to {symptom}{format_context(group)}", 0)
            correlate = partial(
                tw.symptom_correlations,
                sample,
                symptoms=symptom,
                covariates=_list_covariates(study),
                hierarchical=settings.hierarchical,
                scale=scale,
                seed=study.file.seed,
                workers=study.workers,
                **options,
            )
            table = correlate(
                model=fit.plan.model,
                parameters=names,
                first_stage=fit,
                bayes_factors=fits.settings.bayes_factors,
            )
            rates = [name for name in names if name in RATES]
            if rates and (refit := fits.fit_with_perseveration(subset, per_person=True)):
                refitted = correlate(
                    model=refit.plan.model, parameters=rates, first_stage=refit, bayes_factors=False
                )
                keys = ["parameter", "approach"]
                table = perseveration.join_refit(table, refitted, keys, ["r", "low", "high"])
            tables.append(
                _add_true_correlations(study, fit, sample, table).assign(part=subset, group=group)
            )
        participants = study.tabulate_participants(*settings.columns).set_index("participant")
        estimates, scales = rescale_parameters(study, fit, names)
        estimates = estimates.rename(columns={n: label_on_scale(n, scales[n]) for n in names})
        displayed = participants.drop(columns=estimates.columns, errors="ignore").join(estimates)
        section.add_figure(
            join_stem("symptoms", subset),
            f"Per-person estimates{format_context(fits.describe_subset(subset))} against "
            "symptoms, with unadjusted least-squares lines.",
            partial(tw.plots.scatter, displayed, settings.columns, list(estimates.columns)),
        )
    table = pd.concat(tables, ignore_index=True)
    table["p_corrected"] = adjust_p_values(table["p"], "holm")
    _add_findings(fits, table, section)
    _add_methods(study, table, section)
    columns = [
        "part",
        "group",
        "symptom",
        "parameter",
        "approach",
        "scale",
        "n",
        "r",
        "low",
        "high",
    ]
    columns += ["truth", "p", "p_corrected", "bayes_factor", "bf_is_bound", "converged"]
    columns += list(table.filter(like="perseveration_").columns)
    table = table.filter(columns).replace("", None)
    table = table.dropna(axis=1, how="all")
    if fits.settings.each not in (None, *table):
        table = table.rename(columns={"part": fits.settings.each})
    section.add_table(
        "correlations",
        "Correlations of parameters with symptoms. Noise in the estimates pulls the two-stage ones "
        "toward 0.",
        table,
        table.columns.drop(
            ["converged"] * bool(table["converged"].all())
            + list(table.filter(like="perseveration_").columns)
        ),
    )


def _add_true_correlations(
    study: Study, fit: Fit, trials: Trials, table: pd.DataFrame
) -> pd.DataFrame:
    natural_values, link_values = (
        truth.get_true_parameters(study, fit),
        truth.get_true_parameters(study, fit, link_scale=True),
    )
    symptom, covariates, values = table["symptom"].iloc[0], _list_covariates(study), []
    if natural_values.columns.empty:
        return table
    participants = study.tabulate_participants(symptom, *covariates).set_index("participant")
    participants = participants.loc[trials.participants.index]
    for name, scale in table[["parameter", "scale"]].to_numpy():
        if name not in natural_values:
            values.append(float("nan"))
            continue
        true_values = (natural_values if scale == "natural" else link_values)[name]
        result = tw.correlate(
            participants.assign(truth=true_values),
            "truth",
            symptom,
            covariates=covariates,
            confirm=EVERY_COLUMN,
        )
        values.append(result["r"].iloc[0])
    return table.assign(truth=values)


def _format_correlation(row: Row) -> str:
    limits = format_range(row["low"], row["high"])
    if row["approach"] == "hierarchical":
        uncertainty = f"HDI {limits}{effects.describe_bayes_factor(row)}"
    else:
        uncertainty = f"CI {limits}; {format_p_values(row)}"
    return f"r = {format_number(row['r'])}, 95% {uncertainty}{format_truth(row)}"


def _add_findings(fits: Fits, table: pd.DataFrame, section: Section) -> None:
    pairs = list(table.groupby(["part", "group", "symptom", "parameter"], sort=False))
    remaining = []
    for key, rows in pairs:
        subset, group, symptom, name = map(str, key)
        *hierarchical, two_stage = rows.to_dict("records")
        context = " of ".join(
            filter(
                None, [fits.describe_subset(subset), format_group_label(group) * (group != subset)]
            )
        )
        if hierarchical and not hierarchical[0]["converged"]:
            hierarchical, section.is_complete = [], False
            text = f"the hierarchical fit for {symptom} did not converge, so do not report it"
            section.cautions.append(format_sentence(text, context))
        is_significant = two_stage["p_corrected"] < ALPHA
        is_notable = is_significant or (hierarchical and effects.is_notable(hierarchical[0]))
        if not is_notable and len(pairs) > _MAX_REPORTED:
            remaining.append(two_stage)
            continue
        subject = describe_parameter(fits.models[fits.select_model(subset)], name)
        primary = (hierarchical or [two_stage])[0]
        claim = f"{subject} {'rose' if primary['r'] > 0 else 'fell'} with {symptom}"
        effect = f"a relation of {subject} to {symptom}"
        if hierarchical:
            text = effects.describe_evidence(primary, claim, effect)
            text += f" ({_format_correlation(primary)})."
            text += f" In per-person estimates, {_format_correlation(two_stage)}"
        else:
            text = claim if is_significant else f"{subject} was not clearly related to {symptom}"
            if is_significant and not perseveration.is_supported(two_stage, two_stage["r"]):
                text = describe_unsupported(effect)
            text += f" (in per-person estimates, {_format_correlation(two_stage)})"
        label = "the hierarchical r" if hierarchical else "r"
        text += perseveration.describe_refit(primary, label, "HDI" if hierarchical else "CI")
        section.findings.append(format_sentence(text, context))
    if remaining:
        others = pd.DataFrame(remaining)
        qualifier = "of a parameter with a symptom"
        are_others = len(remaining) < len(pairs)
        text = describe_null_results(
            len(remaining), "correlation", are_others=are_others, qualifier=qualifier
        )
        section.findings.append(
            f"{text} (in per-person estimates, r from "
            f"{format_range(others['r'].min(), others['r'].max())}; {format_min_p(others)})."
        )


def _add_methods(study: Study, table: pd.DataFrame, section: Section) -> None:
    settings, covariates = _get_settings(study), _list_covariates(study)
    is_by_group = study.group and not settings.across_groups
    scope = (
        f", within each group in which at least {_MIN_PARTICIPANTS} people had it, with "
        "more than two values among them "
        f"({join_words(table['group'].unique()) if is_by_group else ''})"
    )
    section.methods.append(
        "Each symptom was tested alone"
        + scope * bool(is_by_group)
        + f", adjusted for {join_words(covariates)}" * bool(covariates)
        + ". The two-stage correlation is Pearson's, with the per-person estimates "
        f"{describe_scale(get_test_scale(study))}, and Holm's correction covered all "
        f"{table['p'].count()}."
    )
    if settings.hierarchical:
        is_adjusted = study.file.models and study.file.models.adjust
        section.methods.append(
            "The hierarchical correlation is with people's true link-scale values, from a fit in "
            "which the symptom predicted "
            + ("every free parameter" if is_adjusted else "only the parameters tested")
            + ". Its intervals and any Bayes factors are not corrected."
        )
