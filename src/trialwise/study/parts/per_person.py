"""Two-stage analysis (Voon et al.): per-participant estimates, then classical tests on them."""

import re
from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

import pandas as pd

import trialwise as tw
from trialwise.core.display import format_group_label
from trialwise.core.errors import DataError
from trialwise.data.options import EVERY_COLUMN
from trialwise.inference.estimators.parameter_bounds import resolve_natural_bounds
from trialwise.inference.fitting import validate_fit_request
from trialwise.inference.results import Fit
from trialwise.inference.symptoms import get_scale, list_default_parameters
from trialwise.report.formatting import (
    ALPHA,
    format_count,
    format_number,
    format_p_value,
    format_sentence,
    join_words,
)
from trialwise.report.section import Section
from trialwise.stats import dataframes
from trialwise.stats.classical import adjust_p_values
from trialwise.stats.estimates import describe_unresolved, rescale_estimates
from trialwise.study.fits import Fits
from trialwise.study.inputs import Study, describe_selection
from trialwise.study.parts import perseveration, truth
from trialwise.study.parts.matching import match_controls
from trialwise.study.parts.sentences import (
    describe_difference,
    describe_parameter,
    describe_scale,
    format_context,
    format_min_p,
    join_stem,
)
from trialwise.study.schema import PerPerson
from trialwise.validation.sensitivity.asymmetry import RATES

_GROUP_COLUMN = "(group)"  # cannot collide with a covariate
_NATURAL_SUFFIX = " (natural)"  # the suffix of an estimate before its link transform
_MIN_RANGE = 1e-6  # smaller ranges are within the optimiser's tolerance


class _Comparison(NamedTuple):
    group: str
    versus: str
    participants: pd.DataFrame
    covariates: list[str]
    selection_label: str = ""


def _get_settings(study: Study) -> PerPerson:
    return study.file.per_person or PerPerson()


def _iterate_comparisons(study: Study) -> Iterator[_Comparison]:
    settings = _get_settings(study)
    participants = study.tabulate_participants(*settings.covariates)
    samples = match_controls(study).samples if study.file.matching else None
    for group in study.groups[1:]:
        mask, versus = participants["group"].isin([group, study.reference]), str(study.reference)
        if samples is not None:
            mask = participants["participant"].isin(
                samples["participant"][samples["comparison"] == group]
            )
            versus = f"matched {format_group_label(versus)}"
        group_labels = participants["group"].where(participants["group"] == group, versus)
        yield _Comparison(
            group,
            versus,
            participants.assign(**{_GROUP_COLUMN: group_labels})[mask],
            settings.covariates,
        )
    for test in settings.tests:
        if (by := test.by or study.group) is None:
            raise DataError("There are no groups, so each entry of tests needs the key by.")
        selected = (
            study.trials.select(**test.select) if test.select else study.trials
        ).participants
        table = study.tabulate_participants(by, *test.covariates)
        table = table[table["participant"].isin(selected.index)]
        labels = dataframes.read_labels(table, by)
        first, *others = dataframes.list_levels(labels, test.reference) or [""]
        if not others:
            raise DataError(f"{by} has fewer than two values among that test's participants.")
        prefix = "" if by == study.group else f"{by} "
        selection_label = describe_selection(
            {name: x for name, x in test.select.items() if name != by}
        )
        for level in others:
            mask = labels.isin([first, level])
            rows = table.assign(**{_GROUP_COLUMN: prefix + labels})[mask]
            yield _Comparison(
                prefix + level, prefix + first, rows, test.covariates, selection_label
            )


def check_settings(study: Study, fits: Fits) -> None:
    for model in fits.models.values():
        options = fits.get_per_person_options(model)
        validate_fit_request(study.trials, model, **options)
        resolve_natural_bounds(model, options["bounds"])
    for comparison in _iterate_comparisons(study):
        for name in sorted(fits.estimated_parameters.intersection(comparison.covariates)):
            raise DataError(f"{name} names both a parameter and a column. Rename the column.")
        for subset, trials in fits.subsets.items():
            _require_group_sizes(
                comparison, trials.participants.index, fits.describe_subset(subset)
            )
        # A dry run on dummy estimates detects collinear covariates.
        dummy_table = comparison.participants.assign(
            **{"each estimate": [k**0.5 for k in range(len(comparison.participants))]}
        )
        tw.ancova(
            dummy_table, "each estimate", _GROUP_COLUMN, comparison.covariates, confirm=EVERY_COLUMN
        )


def _require_group_sizes(comparison: _Comparison, fitted: pd.Index, context: str) -> None:
    usable = comparison.participants[comparison.participants["participant"].isin(fitted)].dropna(
        subset=comparison.covariates
    )
    for group in (comparison.group, comparison.versus):
        if (size := (usable[_GROUP_COLUMN] == group).sum()) < 2:
            qualifier = f" with {join_words(comparison.covariates)}" * bool(comparison.covariates)
            text = f"a test needs 2 participants{qualifier} in {format_group_label(group)}"
            raise DataError(format_sentence(f"{text}, which has {size}", context))


def get_test_scale(study: Study) -> str:
    return _get_settings(study).scale


def select_testable(
    study: Study, fit: Fit, requested: Iterable[str], section: Section
) -> list[str]:
    """Those of the `requested` parameters that can be tested. The others get a caution."""
    estimates = fit.participants[list(requested)]
    # Skip constant estimates, where a test would detect only rounding error.
    varies = estimates.max() - estimates.min() > _MIN_RANGE
    if not varies.all():
        text = f"Everybody has the same estimate of {join_words(varies.index[~varies])}, so no test"
        if not varies.any():
            raise DataError(f"{text} is possible.")
        section.cautions.append(f"{text} of that was made.")
    errors = {
        name: describe_unresolved(fit.participants, name, get_test_scale(study))
        for name in varies.index[varies]
    }
    if all(errors.values()):
        raise DataError(next(iter(errors.values())))
    section.cautions += [f"No test of {n} was made: {text}" for n, text in errors.items() if text]
    return [name for name, error in errors.items() if not error]


def rescale_parameters(
    study: Study, fit: Fit, names: list[str]
) -> tuple[pd.DataFrame, dict[str, str]]:
    """The estimates of `names` on the test scale, by participant; and each one's scale name."""
    scale = get_scale(fit, get_test_scale(study))
    table, scales = rescale_estimates(fit.participants, names, scale)
    return table[names], scales


def rescale_truth(study: Study, fit: Fit) -> pd.DataFrame:
    return truth.get_true_parameters(study, fit, link_scale=get_test_scale(study) == "link")


def add_methods(fit: Fit, section: Section) -> None:
    settings = fit.settings
    method = "maximum likelihood"
    if settings["method"] == "map":
        method = f"maximum a posteriori, with the priors {join_words(settings['person_priors'])}"
        method = re.sub(r"(\d\.\d\d)\d{3}\b", lambda match: f"{float(match[0]):.2f}", method)
    section.methods.append(
        f"Each person was fitted alone under {settings['model']}, from {settings['starts']} "
        f"starts, by {method}."
    )
    if "start" in settings["links"]:
        low, high = settings["limits"]["start"]
        section.methods.append(
            f"The starting value (start) was estimated between {low:g} and {high:g}, in units of "
            "the scaled outcome, and tested only where the study file names it."
        )
    section.cautions += [f"For per-person fits of {settings['model']}: {n}" for n in fit.notices]


def write_section(study: Study, fits: Fits, section: Section) -> None:
    comparisons = list(_iterate_comparisons(study))
    for subset in fits.subsets:
        fit, context = fits.fit_per_person(subset), fits.describe_subset(subset)
        add_methods(fit, section)
        true_values, focus = (
            truth.get_true_parameters(study, fit),
            fits.get_focus_parameters(subset),
        )
        defaults = list_default_parameters(fit)
        names = [name for name in fit.settings["links"] if name in (*defaults, *focus)]
        estimates = fit.participants.join(true_values.add_suffix("_truth")).reset_index()
        participants = study.tabulate_participants().merge(estimates, on="participant")
        section.add_file(join_stem("estimates", subset), participants)
        section.add_figure(
            join_stem("estimates", subset),
            f"Each person's own estimates under {fit.settings['model']}{format_context(context)}"
            ", in natural units, with each whole group's mean and its standard error.",
            partial(tw.plots.measure, participants, focus or names),
        )
        if len(true_values.columns):
            correlations = join_words(
                f"{format_number(values.corr(fit.participants[n]))} for {n}"
                for n, values in true_values.items()
            )
            section.findings.append(
                format_sentence(
                    f"these estimates correlate with the truth at {correlations}", context
                )
            )
        if comparisons:
            _add_tests(study, fits, subset, comparisons, names, section)
        if _get_settings(study).pooled:
            caption = f"One set of parameters for each whole group{format_context(context)}."
            section.add_table(
                join_stem("pooled", subset),
                caption,
                _tabulate_pooled(fits.fit_pooled(subset), participants),
            )
            section.methods.append("Each group's pooled trials were fitted by maximum likelihood.")
    if comparisons:
        _add_test_methods(study, fits, section)


def _add_test_methods(study: Study, fits: Fits, section: Section) -> None:
    focus = dict.fromkeys(
        name for subset in fits.subsets for name in fits.get_focus_parameters(subset)
    )
    family = "parameters"
    if focus:
        family = f"focus parameters ({', '.join(focus)}) and, apart, over the others"
    is_natural = get_test_scale(study) == "natural"
    section.methods.append(
        f"Estimates were compared {describe_scale(get_test_scale(study))} by Welch's t test, with "
        f"Holm's correction over the {family}, but not over the comparisons. As in earlier work "
        f"{section.cite('voon')}, they were also tested by ANOVA and MANOVA (Pillai's trace), with "
        "any covariates"
        + ", after taking the square root of those that failed the Shapiro-Wilk test and had no "
        "negative value" * is_natural + "."
    )


def _tabulate_pooled(fit: Fit, participants: pd.DataFrame) -> pd.DataFrame:
    """With each group's true median, where that is known."""
    medians = []
    for row in fit.population.to_dict("records"):
        rows = (
            participants[participants["group"] == row["group"]] if "group" in row else participants
        )
        medians.append(rows.get(f"{row['name']}_truth", pd.Series(dtype=float)).median())
    return fit.population.assign(truth=medians).dropna(axis=1, how="all")


def _add_tests(
    study: Study,
    fits: Fits,
    subset: str,
    comparisons: list[_Comparison],
    requested: list[str],
    section: Section,
) -> None:
    fit, context, scale = (
        fits.fit_per_person(subset),
        fits.describe_subset(subset),
        get_test_scale(study),
    )
    names = select_testable(study, fit, requested, section)
    estimates, scales = rescale_parameters(study, fit, names)
    estimates = estimates.join(fit.participants[names].add_suffix(_NATURAL_SUFFIX))
    estimates = estimates.join(rescale_truth(study, fit).add_suffix("_truth")).dropna(subset=names)
    refit_estimates = _estimate_with_perseveration(study, fits, subset, names)
    welch, anovas, unreported = [], [], []
    for comparison in comparisons:
        rows = comparison.participants.merge(
            estimates, on="participant", suffixes=(" (covariate)", "")
        )
        label = (
            f"{comparison.group} - {comparison.versus}"
            + f" ({comparison.selection_label})" * bool(comparison.selection_label)
        )
        tests = _run_welch_tests(comparison, rows, names, fits.get_focus_parameters(subset))
        if refit_estimates is not None:
            refit_rows = comparison.participants.merge(refit_estimates, on="participant")
            rates = list(refit_estimates.columns)
            refit = tw.t_test(
                refit_rows, rates, _GROUP_COLUMN, reference=comparison.versus, confirm=EVERY_COLUMN
            )
            columns = ["difference", "ci_low", "ci_high"]
            tests = perseveration.join_refit(tests, refit, ["measure"], columns)
        anova = _run_anovas(comparison, rows, names, allow_sqrt=scale == "natural")
        for table in (tests, anova):
            table["scale"] = table["measure"].map(scales)
        welch.append(tests.assign(comparison=label))
        anovas.append(anova.assign(comparison=label))
        full_context = ", ".join(filter(None, [context, comparison.selection_label]))
        complete_count = len(rows.dropna(subset=comparison.covariates))
        missing_note = f" (known for {complete_count} of {len(rows)})" * (
            complete_count < len(rows)
        )
        adjustment = join_words(comparison.covariates) + missing_note
        is_reported = (tests["p_corrected"] < ALPHA) | tests["measure"].isin(
            fits.get_focus_parameters(subset)
        )
        for row in tests[is_reported].to_dict("records"):
            subject = describe_parameter(fit.plan.model, row["measure"])
            is_supported = perseveration.is_supported(row, row["difference"])
            text = describe_difference(subject, row, is_supported=is_supported)
            if comparison.covariates:
                p = anova.set_index("measure")["p"][row["measure"]]
                text += f". Adjusted for {adjustment}, its {format_p_value(p, 'uncorrected p')}"
            text += perseveration.describe_refit(row, "the difference", "CI")
            section.findings.append(format_sentence(text, full_context))
        unreported.append(tests[~is_reported])
    if len(remaining := pd.concat(unreported)):
        other = "other " * (len(remaining) < len(comparisons) * len(names))
        text = f"none of the {other}{format_count(len(remaining), 'difference')} was clear"
        if len(remaining) == 1:
            text = f"the {other}difference was not clear"
        section.findings.append(format_sentence(f"{text} ({format_min_p(remaining)})", context))
    table = pd.concat(welch).rename(columns={"measure": "parameter"})
    summaries = {
        heading: [
            f"{format_number(m)} ({format_number(s)})"
            for m, s in table[[f"mean{x}", f"sd{x}"]].to_numpy()
        ]
        for heading, x in (("Natural mean (SD)", ""), ("Versus", "_versus"))
    }
    sizes = table["n"].astype("str") + ", " + table["n_versus"].astype("str")
    columns = [
        "comparison",
        "n",
        "parameter",
        *summaries,
        "scale",
        "difference",
        "ci_low",
        "ci_high",
    ]
    section.add_table(
        join_stem("tests", subset),
        f"Per-person estimates{format_context(context)}, with means and SDs in natural units, "
        f"and Welch's tests of their differences {describe_scale(scale)}, with no covariates.",
        table,
        table.assign(**summaries, n=sizes).filter([*columns, "truth", "p", "p_corrected"]),
    )
    table = pd.concat(anovas).rename(columns={"measure": "parameter"})
    columns = ["comparison", "parameter", "scale", "covariates", "square_root", "f", "df"]
    section.add_table(
        join_stem("anova", subset),
        f"The same comparisons{format_context(context)} by ANOVA, and by MANOVA for all "
        "parameters together. These p values are not corrected.",
        table,
        table.rename(columns={"levene_p": "Levene's p"}).filter(
            [*columns, "df_error", "p", "Levene's p"]
        ),
    )


def _estimate_with_perseveration(
    study: Study, fits: Fits, subset: str, names: list[str]
) -> pd.DataFrame | None:
    """By participant, the refit's learning rates among `names`, on the study's scale."""
    rates = [name for name in names if name in RATES]
    refit = fits.fit_with_perseveration(subset, per_person=True) if rates else None
    return None if refit is None else rescale_parameters(study, refit, rates)[0]


def _run_welch_tests(
    comparison: _Comparison, rows: pd.DataFrame, names: list[str], focus: list[str]
) -> pd.DataFrame:
    tests = tw.t_test(rows, names, _GROUP_COLUMN, reference=comparison.versus, confirm=EVERY_COLUMN)
    tests["p_corrected"] = (
        tests["p"].groupby(tests["measure"].isin(focus)).transform(adjust_p_values, "holm")
    )
    first, second = (
        rows[rows[_GROUP_COLUMN] == group] for group in (comparison.group, comparison.versus)
    )
    for suffix, group in (("", first), ("_versus", second)):
        natural = group[[name + _NATURAL_SUFFIX for name in names]]
        tests[f"mean{suffix}"] = natural.mean().to_numpy()
        tests[f"sd{suffix}"] = natural.std().to_numpy()
    if truth_columns := rows.columns.intersection([f"{name}_truth" for name in names]).tolist():
        differences = first[truth_columns].mean() - second[truth_columns].mean()
        tests["truth"] = (tests["measure"] + "_truth").map(differences)
    return tests


def _run_anovas(
    comparison: _Comparison, rows: pd.DataFrame, names: list[str], *, allow_sqrt: bool
) -> pd.DataFrame:
    transformed = tw.square_root_rule(rows, names, confirm=EVERY_COLUMN) if allow_sqrt else rows
    tests = tw.ancova(
        transformed, names, _GROUP_COLUMN, comparison.covariates, confirm=EVERY_COLUMN
    ).assign(
        square_root=allow_sqrt and tw.normality(rows, names, confirm=EVERY_COLUMN)["square_root"],
        levene_p=tw.levene(transformed, names, _GROUP_COLUMN, confirm=EVERY_COLUMN)["p"],
    )
    try:
        manova = tw.manova(
            transformed, names, _GROUP_COLUMN, comparison.covariates, confirm=EVERY_COLUMN
        ).assign(measure="all (MANOVA)")
    except DataError:  # too few participants, or constant parameters
        manova = pd.DataFrame()
    table = pd.concat([tests, manova]).drop(columns="p_corrected")
    return table.assign(covariates=", ".join(comparison.covariates) or None)
