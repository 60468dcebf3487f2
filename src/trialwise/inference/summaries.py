"""Turns draws into labelled tables and a posterior."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from trialwise.core.arrays import Floats
from trialwise.inference import diagnostics
from trialwise.inference.design.contrasts import Contrast
from trialwise.inference.design.plan import Plan
from trialwise.inference.design.standardisation import build_effect_scale, select_effect_prior
from trialwise.inference.fit_data import escape_variable_name
from trialwise.inference.mcmc.runner import MAX_R_HAT, MIN_ESS, meets_convergence_criteria
from trialwise.modeling.model import Model

_PRIOR_DOMINATED_THRESHOLD = 0.75  # in prior SDs: the minimum posterior SD and maximum mean shift


def describe_draws(values: Floats, *, diagnose: bool = True) -> dict[str, Floats]:
    """From [quantity, chain, draw]."""
    low, high = diagnostics.compute_hdi(values)
    result = {
        "mean": values.mean(axis=(1, 2)),
        "sd": values.std(axis=(1, 2), ddof=1),
        "hdi_low": low,
        "hdi_high": high,
    }
    if diagnose:
        result["ess_bulk"], result["r_hat"] = diagnostics.compute_ess_and_r_hat(values)
    return result


def build_population_table(plan: Plan, populations: Sequence[Floats]) -> pd.DataFrame:
    tables = []
    for group, population in zip(plan.members, populations, strict=True):
        typical = plan.compute_medians(population)
        values = np.concatenate([list(typical.values()), plan.convert_to_reported(population)])
        names = {"name": [*typical, *plan.names], **({} if group is None else {"group": group})}
        tables.append(pd.DataFrame(names | describe_draws(values)))
    return pd.concat(tables, ignore_index=True)


def compute_effect_draws(
    plan: Plan, contrasts: Sequence[Contrast], populations: Sequence[Floats]
) -> Floats:
    """[link or natural, effect, chain, draw]. An interaction has no natural scale."""
    result = np.full((2, len(contrasts), *populations[0].shape[:2]), np.nan)
    for k, contrast in enumerate(contrasts):
        result[0, k] = contrast.evaluate(populations)
        if contrast.base is not None:
            inverse = plan.model.declared[contrast.parameter].link.inverse
            base = contrast.evaluate(populations, contrast.base)
            result[1, k] = inverse(base + result[0, k]) - inverse(base)
    return result


def build_effects_table(
    plan: Plan, contrasts: Sequence[Contrast], populations: Sequence[Floats], draws: Floats
) -> pd.DataFrame:
    table = pd.DataFrame(
        [(c.parameter, c.term, c.label, c.group or "") for c in contrasts],
        columns=["parameter", "term", "contrast", "group"],
    )
    if not any(contrast.group for contrast in contrasts):
        table = table.drop(columns="group")
    table = table.assign(**describe_draws(draws[0]), p_above_zero=(draws[0] > 0).mean(axis=(1, 2)))
    scales = np.array([build_effect_scale(plan, c).evaluate(populations) for c in contrasts])
    derived = {"natural": draws[1]}
    if any(contrast.is_slope for contrast in contrasts):
        derived["correlation"] = np.array(
            [
                _compute_partial_correlation(plan, c, populations, slope)
                for c, slope in zip(contrasts, draws[0], strict=True)
            ]
        )
    for name, values in derived.items():
        result = describe_draws(values, diagnose=False)
        table[[name, f"{name}_low", f"{name}_high"]] = np.transpose(
            [result["mean"], result["hdi_low"], result["hdi_high"]]
        )
    # The median, since a ratio has no mean where the SD's posterior reaches 0.
    table["standardised"] = np.median(draws[0] / scales, axis=(1, 2))
    table["standardised_low"], table["standardised_high"] = diagnostics.compute_hdi(
        draws[0] / scales
    )
    table["prior"] = [str(select_effect_prior(plan, contrast)) for contrast in contrasts]
    return table


def _compute_partial_correlation(
    plan: Plan, contrast: Contrast, populations: Sequence[Floats], slope: Floats
) -> Floats:
    """Between a covariate and participants' link-scale values, given the other predictors."""
    if not contrast.is_slope:
        return np.full(slope.shape, np.nan)
    p, k = np.argwhere(contrast.weights)[0]
    design, mask = plan.designs[contrast.parameter], plan.members[contrast.group]
    is_observed = design.observed & mask[:, None]
    rows, column = design.matrix[is_observed], plan.get_column_indices(contrast.parameter).index(k)
    residual_variance = 1 / np.linalg.inv(rows.T @ rows)[column, column] / max(1, len(rows) - 1)
    structure = plan.hierarchical_prior
    sds = structure.sd_index[structure.group][:, plan.value_indices[contrast.parameter]][
        is_observed
    ]
    weights = np.bincount(sds, minlength=len(structure.sd_scale)) / len(sds)
    noise = populations[p][..., structure.sds] ** 2 @ weights
    correlation: Floats = slope * np.sqrt(
        residual_variance / (residual_variance * slope**2 + noise)
    )
    return correlation


def find_convergence_problems(plan: Plan, population: pd.DataFrame) -> list[str]:
    problems = []
    for row in population.to_dict("records"):
        if row["name"] not in plan.names or meets_convergence_criteria(
            row["ess_bulk"], row["r_hat"]
        ):
            continue
        reasons = []
        if not row["r_hat"] <= MAX_R_HAT:
            reasons.append(f"the chains disagree (R-hat {row['r_hat']:.3f}, above {MAX_R_HAT})")
        if not row["ess_bulk"] >= MIN_ESS:
            reasons.append(f"too few effective draws (ESS {row['ess_bulk']:.0f}, below {MIN_ESS})")
        problems.append(f"{_format_quantity(row['name'], row.get('group'))}: {'; '.join(reasons)}")
    return problems


def _format_quantity(name: str, group: str | None) -> str:
    return name if group is None else f"{name} in group {group}"


def find_prior_dominated(plan: Plan, populations: Sequence[Floats]) -> list[str]:
    """The coefficients and SDs whose posteriors are hardly different from their priors."""
    structure = plan.hierarchical_prior
    mean = np.concatenate([structure.prior_mean, structure.sd_scale * np.sqrt(2 / np.pi)])
    sd = np.concatenate([structure.prior_sd, structure.sd_scale * np.sqrt(1 - 2 / np.pi)])
    result = []
    for group, population in zip(plan.members, populations, strict=True):
        scores = (population[..., : len(mean)] - mean) / sd
        is_wide = scores.std(axis=(0, 1)) > _PRIOR_DOMINATED_THRESHOLD
        is_near = np.abs(scores.mean(axis=(0, 1))) < _PRIOR_DOMINATED_THRESHOLD
        result += [
            _format_quantity(plan.names[k], group) for k in np.flatnonzero(is_wide & is_near)
        ]
    return result


def to_natural_units(
    model: Model, participant_draws: NDArray[Any]
) -> tuple[Floats, Floats, Floats]:
    """Convert [parameter, chain, draw, participant] in place, and summarise each participant.

    The results are their means and SDs, as [participant, parameter], and their worst R-hat.
    """
    means, sds, r_hats = [], [], []
    for draws, parameter in zip(participant_draws, model.parameters.values(), strict=True):
        r_hats.append(
            diagnostics.compute_split_r_hat(diagnostics.split_chains(np.moveaxis(draws, -1, 0)))
        )
        draws[...] = parameter.link.inverse(draws)
        means.append(draws.mean(axis=(0, 1), dtype=float))
        sds.append(draws.std(axis=(0, 1), dtype=float, ddof=1))
    return np.transpose(means), np.transpose(sds), np.max(r_hats, axis=0).astype(float)


def build_posterior_dataset(
    plan: Plan, populations: Sequence[Floats], participant_draws: NDArray[Any], effects: Floats
) -> xr.Dataset:
    reported = np.stack(
        [plan.convert_to_reported(population) for population in populations], axis=-1
    )
    chains, draws = participant_draws.shape[1:3]
    coords = {
        "chain": np.arange(chains),
        "draw": np.arange(draws),
        "participant": plan.trials.participants.index.to_numpy(str),
    }
    dims = ["chain", "draw"]
    if None in plan.members:
        reported = reported[..., 0]
    else:
        dims, coords["group"] = [*dims, "group"], np.array(list(plan.members))
    variables = {name: (dims, values) for name, values in zip(plan.names, reported, strict=True)}
    for name, values in zip(plan.model.parameters, participant_draws, strict=True):
        variables[name] = (["chain", "draw", "participant"], values)
    if effects.size:
        for name, values in zip(("effect_link", "effect_natural"), effects, strict=True):
            variables[name] = (["chain", "draw", "effect"], np.moveaxis(values, 0, -1))
    return xr.Dataset({escape_variable_name(name): v for name, v in variables.items()}, coords)
