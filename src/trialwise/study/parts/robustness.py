"""Sensitivity to priors, and to alternative explanations of a learning-rate asymmetry."""

from fractions import Fraction

import trialwise as tw
from trialwise.core.errors import TrialwiseError
from trialwise.models import get_model
from trialwise.report.formatting import format_sentence, join_words
from trialwise.report.section import Section
from trialwise.study.fits import Fits
from trialwise.study.inputs import Study
from trialwise.study.parts.sentences import (
    describe_coverage,
    format_context,
    iterate_converged_subsets,
    join_stem,
)
from trialwise.validation.sensitivity.asymmetry import has_asymmetry
from trialwise.validation.sensitivity.priors import FLATTER_PRIOR_SDS

_DISPLAYED_COLUMNS = ["group", "quantity", "version", "mean", "hdi_low", "hdi_high", "changed"]


def check_settings(study: Study, fits: Fits) -> None:
    assert study.file.robustness is not None
    if fits.settings.method == "em":
        raise TrialwiseError('These checks need method = "mcmc" or "vi" in [models], not "em".')
    if other := study.file.robustness.perseveration:
        get_model(study.resolve_name(other))


def write_section(study: Study, fits: Fits, section: Section) -> None:
    settings = study.file.robustness
    assert settings is not None
    subsets = list(iterate_converged_subsets(fits, section))
    for subset in subsets:
        if settings.priors:
            _add_prior_sensitivity(study, fits, subset, section)
        if settings.asymmetry and has_asymmetry(fits.fit_selected(subset).plan.model):
            _add_asymmetry_check(study, fits, subset, settings.perseveration, section)
    if section.methods and (coverage := describe_coverage(fits, subsets)):
        section.methods.append(coverage.strip())


def _add_prior_sensitivity(study: Study, fits: Fits, subset: str, section: Section) -> None:
    model, context = fits.select_model(subset), fits.describe_subset(subset)
    result = tw.prior_sensitivity(
        {name: fits.fit_candidate(subset, name) for name in fits.models},
        bayes_factors=False,
        workers=study.workers,
        progress=lambda _, fraction: study.progress(
            f"Trying flatter priors{format_context(context)}", fraction
        ),
    )
    other_prefixes = tuple(f"{name}, " for name in fits.models if name != model)
    changes = [text for text in result.changes if not text.startswith(other_prefixes)]
    section.cautions += [
        f"Under flatter priors{format_context(context)}: "
        + text.removeprefix(f"{model}, ")
        .removeprefix(f"{subset}, ")
        .replace("its 95%", "its link-scale 95%")
        for text in changes
    ]
    if not changes:
        text = (
            f"flatter priors changed no conclusion of {model}: no effect's 95% HDI changed "
            "its side of 0, and no mean moved by more than one posterior SD"
        )
        section.findings.append(
            format_sentence(
                text + ". The best model stayed the same" * bool(other_prefixes), context
            )
        )
    rows = result.table[result.table["model"] == model]
    keys = [name for name in ("group", "quantity") if name in rows]
    means = rows.pivot_table("mean", keys, "version", sort=False)
    section.add_table(
        join_stem("priors", subset),
        f"Posterior means of {model}{format_context(context)} under each prior: typical "
        "values in natural units, and effects on the link scale. The file has their intervals, "
        "and every model.",
        result.table,
        means.reset_index(),
    )
    section.add_file(join_stem("priors-comparison", subset), result.comparison)
    mean_factors = join_words((Fraction(sd, 3) for sd, _ in FLATTER_PRIOR_SDS.values()), "and then")
    other_factors = join_words((sd for _, sd in FLATTER_PRIOR_SDS.values()), "and then")
    section.methods.append(
        f"The fits were repeated under flatter priors {section.cite('suzuki')}. The SDs of the "
        f"priors on means were multiplied by {mean_factors}. Those on log-link means, on "
        f"effects and on SDs were multiplied by {other_factors}."
    )


def _add_asymmetry_check(
    study: Study, fits: Fits, subset: str, perseveration_model: str | None, section: Section
) -> None:
    context = fits.describe_subset(subset)
    result = tw.asymmetry(
        fits.fit_selected(subset),
        perseveration_model and study.resolve_name(perseveration_model),
        workers=study.workers,
        progress=lambda _, fraction: study.progress(
            f"Checking the asymmetry{format_context(context)}", fraction
        ),
    )
    versions = join_words(result.table["version"].unique()[1:], "or")
    section.cautions += [
        f"For the learning asymmetry{format_context(context)}: {t}" for t in result.changes
    ]
    if not result.changes:
        text = f"refitting with {versions} changed no conclusion about alpha_pos - alpha_neg"
        section.findings.append(format_sentence(text, context))
    caption = f"The difference between the two learning rates{format_context(context)}"
    caption += ", under each account."
    section.add_table(join_stem("asymmetry", subset), caption, result.table, _DISPLAYED_COLUMNS)
    if versions:
        section.methods.append(
            f"Perseveration {section.cite('katahira')} or a wrong starting value can pass for a "
            f"difference between learning rates, so that was also estimated with {versions}."
        )
