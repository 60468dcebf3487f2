"""Sentences that several parts share."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import pandas as pd

from trialwise.core.display import format_group_label
from trialwise.report.formatting import (
    ALPHA,
    format_number,
    format_p_value,
    format_range,
    join_words,
)
from trialwise.report.section import Section

if TYPE_CHECKING:  # parts that fit no model avoid the sampler's import time
    from trialwise.inference.results import Fit
    from trialwise.modeling.model import Model
    from trialwise.study.fits import Fits

Row = Mapping[Any, Any]


def describe_parameter(model: "Model", name: str) -> str:
    meaning = model.declared[name].meaning
    return f"the {meaning} ({name})" if meaning else f"the parameter {name}"


def format_truth(row: Row) -> str:
    return "" if pd.isna(row.get("truth")) else f"; true value {format_number(row['truth'])}"


def format_p_values(row: Row) -> str:
    """The corrected p, and the uncorrected one too if the correction changes significance."""
    if row["p"] == row["p_corrected"]:
        return format_p_value(row["p"])
    corrected = format_p_value(row["p_corrected"], "corrected p")
    changes_significance = row["p"] < ALPHA <= row["p_corrected"]
    return f"{format_p_value(row['p'])}, {corrected}" if changes_significance else corrected


def format_statistics(row: Row, estimate: str = "difference", label: str = "difference ") -> str:
    """`row` may have the `unit` of the predictor that its estimate is per."""
    unit = f" per {row['unit']}" if "unit" in row else ""
    interval = f"95% CI {format_range(row['ci_low'], row['ci_high'])}"
    value = f"{label}{format_number(row[estimate])}{unit}"
    return f"({value}, {interval}; {format_p_values(row)}{format_truth(row)})"


def describe_unsupported(effect: str) -> str:
    return f"perseveration could explain what rl2 shows as {effect}"


def describe_difference(subject: str, row: Row, *, is_supported: bool = True) -> str:
    """`row` is from `t_test`. `is_supported` is false if a perseveration refit lacks the effect."""
    group, versus = format_group_label(row["group"]), format_group_label(row["versus"])
    scale = f"{row['scale']}-scale " if row.get("scale") in ("log", "logit") else ""
    statistics = format_statistics(row, label=f"{scale}difference ")
    if row["p_corrected"] < ALPHA and not is_supported:
        effect = f"a difference between {group} and {versus} in {subject}"
        return f"{describe_unsupported(effect)} {statistics}"
    if row["p_corrected"] < ALPHA:
        direction = "higher" if row["difference"] > 0 else "lower"
        return f"{subject} was {direction} in {group} than in {versus} {statistics}"
    return f"{subject} did not differ clearly between {group} and {versus} {statistics}"


def describe_scale(scale: str) -> str:
    return "on the link scale" if scale == "link" else "in natural units"


def format_min_p(tests: pd.DataFrame) -> str:
    """The smallest corrected p among `tests` that are not reported individually."""
    name = "p" if tests["p"].equals(tests["p_corrected"]) else "corrected p"
    return format_p_value(tests["p_corrected"].min(), f"least {name}" if len(tests) > 1 else name)


def format_context(context: str) -> str:
    return f" in {context}" if context else ""


def join_stem(stem: str, *suffixes: object) -> str:
    """A file stem, with the non-empty `suffixes` appended."""
    return "-".join(filter(None, [stem, *map(str, suffixes)]))


def warn_if_unconverged(section: Section, fit: "Fit", context: str) -> None:
    name = f"{fit.settings['model']}{format_context(context)}"
    if not fit.converged:
        section.is_complete = False
        reason = f" ({fit.problems[0]})" if fit.problems else ""
        remedy = "Raise max_iterations" if fit.settings["method"] == "mcmc" else "Use mcmc"
        section.cautions.append(
            f"The fit of {name} did not converge{reason}, so do not report what depends on it. "
            f"{remedy}, or try a simpler model."
        )


def describe_coverage(fits: "Fits", subsets: list[str]) -> str:
    """A methods sentence if only some subsets were analysed; otherwise empty."""
    return f" This covered only {join_words(map(fits.describe_subset, subsets))}." * (
        len(subsets) < len(fits.subsets)
    )


def iterate_converged_subsets(fits: "Fits", section: Section) -> Iterator[str]:
    """Yield the subsets whose selected fit converged, and add a caution for each other one."""
    for subset in fits.subsets:
        warn_if_unconverged(
            section, fit := fits.fit_selected(subset), context := fits.describe_subset(subset)
        )
        if fit.converged:
            yield subset
        else:
            section.cautions.append(
                f"The analyses under {section.title} were skipped{format_context(context)}, as "
                "they need a converged fit."
            )
