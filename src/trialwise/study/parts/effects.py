"""Report sentences for a hierarchical fit's effects."""

import pandas as pd

from trialwise.core.display import format_group_label
from trialwise.inference.design.contrasts import Contrast, build_contrasts
from trialwise.inference.results import Fit
from trialwise.report.formatting import (
    format_bayes_factor,
    format_count,
    format_number,
    format_range,
    format_sentence,
    join_words,
)
from trialwise.report.section import Section
from trialwise.study.inputs import Study
from trialwise.study.parts import perseveration
from trialwise.study.parts.sentences import (
    Row,
    describe_parameter,
    describe_unsupported,
    format_truth,
)

BF_THRESHOLD = 3  # "positive" evidence (Kass and Raftery, 1995)


def add_levels(fit: Fit, effects: pd.DataFrame) -> pd.DataFrame:
    """With `level` and `versus`, the two levels that each difference subtracts."""
    pairs = [contrast.levels or (None, None) for contrast in build_contrasts(fit.plan)]
    return effects.join(pd.DataFrame(pairs, effects.index, ["level", "versus"]))


def _add_reported_columns(effects: pd.DataFrame) -> pd.DataFrame:
    """`estimate` is in natural units, except for an interaction, which has only the link scale."""
    pairs = {
        "estimate": ("natural", "mean"),
        "low": ("natural_low", "hdi_low"),
        "high": ("natural_high", "hdi_high"),
    }
    return effects.assign(**{n: effects[a].fillna(effects[b]) for n, (a, b) in pairs.items()})


def _check_intervals(row: Row) -> list[bool]:
    """Whether the reported HDI excludes 0, and whether the link-scale one does."""
    reported = row["low"], row["high"]
    linked = row.get("hdi_low", reported[0]), row.get("hdi_high", reported[1])
    return [bool(low > 0 or high < 0) for low, high in (reported, linked)]


def is_notable(row: Row) -> bool:
    """Whether either HDI or the Bayes factor points to an effect."""
    return any(_check_intervals(row)) or row.get("bayes_factor", 0) > BF_THRESHOLD


def describe_evidence(row: Row, claim: str, effect: str) -> str:
    """`claim` states the effect with its direction, and `effect` only names it.

    An HDI in natural units can exclude 0 where the link scale's does not. A claim needs both.
    """
    factor, excludes_zero = row.get("bayes_factor", float("nan")), _check_intervals(row)
    if is_notable(row) and not perseveration.is_supported(row, row["low"] + row["high"]):
        return describe_unsupported(effect)
    if all(excludes_zero) and not factor <= BF_THRESHOLD:
        return claim
    if factor > BF_THRESHOLD:
        return f"the Bayes factor favours {effect}, but an HDI includes 0"
    if any(excludes_zero) and factor < 1 / BF_THRESHOLD:
        return f"the interval suggests that {claim}, but the Bayes factor favours no effect"
    if any(excludes_zero):
        return f"there is only weak evidence that {claim}"
    if factor < 1 / BF_THRESHOLD:
        return f"the evidence is against {effect}"
    return f"the data do not settle whether there is {effect}"


def describe_bayes_factor(row: Row) -> str:
    if pd.isna(row.get("bayes_factor")):
        return ""
    evidence = row["evidence"].replace(" for ", " evidence for ")
    return f"; Bayes factor {format_bayes_factor(row)}, {evidence}"


def _describe_disagreement(row: Row) -> str:
    natural, linked = _check_intervals(row)
    if natural == linked:
        return ""
    verb = "excludes" if linked else "includes"
    return f"; the link-scale 95% HDI, {format_range(row['hdi_low'], row['hdi_high'])}, {verb} 0"


def _describe_effect(study: Study, fit: Fit, contrast: Contrast, row: Row) -> str:
    subject, term = describe_parameter(fit.plan.model, contrast.parameter), contrast.term

    def format_level(factor: str, level: str) -> str:
        return format_group_label(level) if factor == study.group else f"{factor} {level}"

    suffix = f" at {join_words(format_level(*pair) for pair in contrast.at)}" * bool(contrast.at)
    is_positive = row["estimate"] > 0
    if contrast.levels:
        first, second = (format_level(term, level) for level in contrast.levels)
        claim = f"{subject} was {'higher' if is_positive else 'lower'} in {first} than in {second}"
        effect, template = (
            f"a difference between {first} and {second} in {subject}",
            "difference {}",
        )
    elif contrast.base is not None:
        claim = f"{subject} {'rose' if is_positive else 'fell'} with {term}"
        effect, template = f"a relation of {subject} to {term}", "{} per SD"
    else:
        effect = f"an interaction {term}, as {contrast.label}, in {subject}"
        claim, template, suffix = f"there was {effect}", "{} on the link scale", ""
    suffix += f" within {format_group_label(contrast.group)}" * bool(contrast.group)
    statistics = template.format(format_number(row["estimate"]))
    statistics += f", 95% HDI {format_range(row['low'], row['high'])}{_describe_disagreement(row)}"
    text = describe_evidence(row, claim + suffix, effect + suffix)
    text += f" ({statistics}{describe_bayes_factor(row)}{format_truth(row)})"
    return text + perseveration.describe_refit(row, "the link-scale effect", "HDI")


def add_findings(
    study: Study, fit: Fit, effects: pd.DataFrame, focus: list[str], context: str, section: Section
) -> None:
    """Report each row of the fit's `effects`, individually or in a count of null results."""
    remaining, rows = [], _add_reported_columns(effects).to_dict("records")
    for contrast, row in zip(build_contrasts(fit.plan), rows, strict=True):
        if is_notable(row) or row["parameter"] in focus:
            section.findings.append(
                format_sentence(_describe_effect(study, fit, contrast, row), context)
            )
        else:
            remaining.append(row)
        if row.get("bayes_factor", 0) > BF_THRESHOLD:
            min_factor = min(row["bf_half_prior"], row["bf_double_prior"])
            if min_factor <= BF_THRESHOLD:
                text = (
                    f"the Bayes factor for {row['parameter']} by {row['term']} ({row['contrast']}) "
                    f"falls to {format_number(min_factor)} under a prior half or twice as wide"
                )
                section.cautions.append(format_sentence(text, context))
    if remaining:
        factors = sorted(row["bayes_factor"] for row in remaining if row.get("bayes_factor", 0) > 0)
        limits = " to ".join(dict.fromkeys(map(format_number, factors[:1] + factors[-1:])))
        subject = "other " * (len(remaining) < len(effects)) + format_count(
            len(remaining), "effect"
        )
        qualifier = f", for the {len(factors)} with one" * (len(factors) < len(remaining))
        text = f"the 95% HDI includes 0 for the {subject} tested"
        text += f" (Bayes factor {limits}{qualifier})" * bool(limits)
        section.findings.append(format_sentence(text, context))
