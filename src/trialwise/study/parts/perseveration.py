"""Checks findings about rl2's two learning rates against a refit with perseveration.

Unmodelled perseveration raises alpha_pos and lowers alpha_neg (Katahira 2018), so a finding about
either is claimed only if the refit has it too.
"""

from collections.abc import Sequence

import pandas as pd

from trialwise.core.display import format_group_label
from trialwise.report.formatting import format_number, format_range, format_sentence
from trialwise.report.section import Section
from trialwise.study.fits import Fits
from trialwise.study.parts.sentences import (
    Row,
    describe_unsupported,
    format_context,
    join_stem,
    warn_if_unconverged,
)
from trialwise.validation.sensitivity.asymmetry import RATES, has_asymmetry, tabulate_asymmetries

_PREFIX = "perseveration_"


def join_refit(
    table: pd.DataFrame, refit: pd.DataFrame, keys: Sequence[str], columns: Sequence[str]
) -> pd.DataFrame:
    """`table` with the refit's estimate and interval for the rows about a learning rate.

    `keys` identify a row and start with the parameter's column. `columns` name the estimate, its
    lower limit and its upper limit. A refit row whose `converged` is false supports nothing.
    """
    keys = [key for key in keys if key in table]
    refit = refit[refit[keys[0]].isin(RATES)]
    names = [_PREFIX + suffix for suffix in ("estimate", "low", "high")]
    values = refit[[*keys, *columns]].set_axis([*keys, *names], axis=1)
    values[_PREFIX + "converged"] = refit.get("converged", True)
    return table.merge(values, on=keys, how="left").set_axis(table.index)


def is_supported(row: Row, estimate: float) -> bool:
    """Whether the refit's interval, if `row` has one, excludes 0 on the side of `estimate`."""
    if pd.isna(row.get(_PREFIX + "estimate")):
        return True
    excludes_zero = row[_PREFIX + "low"] > 0 if estimate > 0 else row[_PREFIX + "high"] < 0
    return bool(excludes_zero and row[_PREFIX + "converged"])


def describe_refit(row: Row, label: str, interval: str) -> str:
    """A sentence to append to a finding; empty if `row` has no refit."""
    if pd.isna(row.get(_PREFIX + "estimate")):
        return ""
    if not row[_PREFIX + "converged"]:
        return ". The refit with perseveration (rl4) did not converge"
    limits = format_range(row[_PREFIX + "low"], row[_PREFIX + "high"])
    estimate = format_number(row[_PREFIX + "estimate"])
    return f". With perseveration (rl4), {label} was {estimate} (95% {interval} {limits})"


def add_refit_effects(fits: Fits, subset: str, effects: pd.DataFrame) -> pd.DataFrame:
    """The reported fit's `effects`, with the link-scale ones of any refit."""
    if (refit := fits.fit_with_perseveration(subset)) is None:
        return effects
    keys = ["parameter", "term", "contrast", "group"]
    refit_effects = refit.effects.assign(converged=refit.converged)
    return join_refit(effects, refit_effects, keys, ["mean", "hdi_low", "hdi_high"])


def add_asymmetry_findings(fits: Fits, subset: str, section: Section) -> None:
    """State each asymmetry that the reported fit shows, and whether the refit supports it."""
    fit, context = fits.fit_selected(subset), fits.describe_subset(subset)
    if (refit := fits.fit_with_perseveration(subset)) is None:
        return
    warn_if_unconverged(section, refit, context)
    section.methods.append(
        f"Perseveration can pass for an effect on either learning rate {section.cite('katahira')}"
        f", so rl2 was refitted with it{format_context(context)}, as rl4. A finding about "
        "either rate is claimed only if the refit's 95% interval also excludes 0, on the same "
        "side."
    )
    section.add_file(join_stem("population-with-perseveration", subset), refit.population)
    if not has_asymmetry(fit.plan.model):
        return
    levels = [list(fit.plan.designs[name].reference_grid) for name in RATES]
    if fit.settings["method"] == "em" or (all(levels) and levels[0] != levels[1]):
        text = "the two learning rates were not compared, and perseveration can make them differ"
        section.cautions.append(format_sentence(text, context))
        return
    original, refitted = tabulate_asymmetries(fit), tabulate_asymmetries(refit)
    columns = {"mean": "estimate", "hdi_low": "low", "hdi_high": "high", "converged": "converged"}
    table = original.drop(columns="is_effect").join(
        refitted[list(columns)].rename(columns=columns).add_prefix(_PREFIX)
    )
    section.add_file(join_stem("asymmetry", subset), table)
    # The first rows are the groups or levels. The others subtract the first from each.
    for row in table.head((len(table) + 1) // 2).to_dict("records"):
        if row["hdi_low"] <= 0 <= row["hdi_high"]:
            continue
        suffix = f" in {format_group_label(row['group'])}" if row["group"] else ""
        if is_supported(row, row["mean"]):
            text = f"{'above' if row['mean'] > 0 else 'below'} alpha_neg{suffix}"
            text = f"the typical person's alpha_pos was {text}"
        else:
            text = describe_unsupported(f"a difference between alpha_pos and alpha_neg{suffix}")
        limits = format_range(row["hdi_low"], row["hdi_high"])
        text += f" (difference {format_number(row['mean'])}, 95% HDI {limits})"
        section.findings.append(format_sentence(text + describe_refit(row, "it", "HDI"), context))
