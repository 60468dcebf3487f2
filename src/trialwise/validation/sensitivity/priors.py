"""Repeats fits under the two flatter priors of Suzuki et al."""

import math
from typing import Any

import pandas as pd

from trialwise.comparison.candidates import OVERALL_SCOPE, Candidates, collect_candidates
from trialwise.comparison.criteria import CRITERIA
from trialwise.comparison.model_comparison import compare
from trialwise.core.errors import format_list
from trialwise.inference.design.effect_priors import STANDARDISED_PREFIX, find_effect_prior
from trialwise.inference.refitting import refit
from trialwise.inference.results import Fit
from trialwise.stats.priors import parse_prior
from trialwise.validation.sensitivity.variants import (
    AS_FITTED,
    Robustness,
    compare_variants,
    require_posterior_draws,
)

FLATTER_PRIOR_SDS = {"flatter": (5, 2), "flattest": (9, 3)}  # their SDs, in place of 3 and of 1
_SHIFT_THRESHOLD = 1.0  # of the original's posterior SD


def prior_sensitivity(fits: Fit | Candidates, **options: Any) -> Robustness:
    """Refit under Suzuki et al.'s two flatter priors. Several fits are also compared under each.

    The priors of Bayes factors are made 2 and then 3 times as wide.
    `options`, such as `workers`, go to `fit`.
    """
    originals = collect_candidates(fits)
    versions = {AS_FITTED: originals}
    for version, sds in FLATTER_PRIOR_SDS.items():
        versions[version] = {
            name: [refit(part, priors=_widen_priors(part, *sds), **options) for part in parts]
            for name, parts in originals.items()
        }
    table = pd.concat(
        [
            _tabulate_estimates(part).assign(
                version=version, model=name, part=_get_part_label(part)
            )
            for version, candidates in versions.items()
            for name, parts in candidates.items()
            for part in parts
        ],
        ignore_index=True,
    )
    table, changes = compare_variants(table, _SHIFT_THRESHOLD)
    if len(originals) == 1:
        return Robustness(table, tuple(changes))
    criterion = CRITERIA[next(iter(originals.values()))[0].settings["method"]][0]
    shared_options = {key: options[key] for key in ("workers", "progress") if key in options}
    comparisons = {
        v: compare(candidates, criteria=criterion, **shared_options)
        for v, candidates in versions.items()
    }
    ranks = pd.concat(
        [c.table.assign(version=v) for v, c in comparisons.items()], ignore_index=True
    )
    winners, by = ranks[ranks["difference"] == 0], list(comparisons[AS_FITTED].by)
    for scope, rows in winners.groupby(by, sort=False) if by else [((), winners)]:
        if rows["model"].nunique() > 1:
            scope_text = (
                format_list(label for label in scope if label != OVERALL_SCOPE) or "all the data"
            )
            winners_text = format_list(f"{row.model} {row.version}" for row in rows.itertuples())
            changes.append(
                f"The best model for {scope_text} by {criterion} changes: {winners_text}."
            )
    return Robustness(table, tuple(changes), ranks)


def _get_part_label(fit: Fit) -> str:
    return str(fit.settings.get("part", {}).get("value", ""))


def _widen_priors(fit: Fit, wide_sd: float, narrow_sd: float) -> dict[str, str]:
    """Each prior keeps its mean, and its SD is scaled by the same factor as in the paper."""
    require_posterior_draws(fit)
    plan, priors = fit.plan, {}
    prior = plan.hierarchical_prior
    for (name, column), key, mean, sd in zip(
        plan.columns, plan.names, prior.prior_mean, prior.prior_sd, strict=False
    ):
        is_wide = not column and plan.model.declared[name].link.family != "log"
        priors[key] = f"normal({mean:g}, {sd * (wide_sd / 3 if is_wide else narrow_sd):g})"
    for name, values in plan.value_indices.items():
        scale = prior.sd_scale[prior.sd_index[0, values[0]]]
        priors[f"sigma_{name}"] = f"half-normal({scale * narrow_sd:g})"
    return priors | _widen_effect_priors(fit, priors, narrow_sd)


def _widen_effect_priors(fit: Fit, widened: dict[str, str], factor: float) -> dict[str, str]:
    """The priors that test each effect on the scale that the fit did, given the `widened` ones."""
    plan, priors = fit.plan, {}
    if not len(fit.effects):
        return {}
    # Fits that were saved without this column tested every effect under its estimation prior.
    has_standardised = "standardised" in fit.effects
    for (parameter, column), name in zip(plan.columns, plan.names, strict=False):
        if not column and plan.labels is None:
            continue
        prior = find_effect_prior(plan.priors, parameter, name)
        suffix = name.removeprefix("b") if column else f"_{parameter}"
        if has_standardised and (prior.is_standardised or not column):
            prefix = STANDARDISED_PREFIX if prior.is_standardised else "b"
            priors[prefix + suffix] = f"normal({prior.mean:g}, {prior.sd * factor:g})"
        elif not column:
            sd = parse_prior(name, widened[name]).arguments[1]
            priors["b" + suffix] = f"normal(0, {sd * math.sqrt(2):g})"
    return priors


def _tabulate_estimates(fit: Fit) -> pd.DataFrame:
    """The typical parameters in natural units, and the effects on the link scale."""
    population = fit.population[~fit.population["name"].isin(fit.plan.names)]
    tables = [population.assign(quantity=population["name"], is_effect=False)]
    if len(effects := fit.effects):
        quantity = effects["parameter"] + " by " + effects["term"] + ": " + effects["contrast"]
        tables.append(effects.assign(quantity=quantity, is_effect=True))
    columns = [
        "group",
        "quantity",
        "is_effect",
        "mean",
        "sd",
        "hdi_low",
        "hdi_high",
        "bayes_factor",
        "bf_is_bound",
        "evidence",
    ]
    return pd.concat(tables).filter(columns).assign(converged=fit.converged)
