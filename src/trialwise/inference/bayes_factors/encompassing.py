"""The encompassing model: the one population model within which every effect is tested.

A Bayes factor depends on the nuisance priors too, and `by` and a formula estimate under different
ones. Here both get independent priors for the groups' coefficients, as `by` has, and correlations
that the groups share, as a formula has.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from trialwise.core.arrays import Floats, invert_matrices
from trialwise.inference.design.effect_priors import find_effect_prior
from trialwise.inference.design.matrices import ColumnFactor
from trialwise.inference.design.plan import Plan, format_coefficient_name
from trialwise.inference.design.standardisation import is_within_participant
from trialwise.inference.hierarchical_prior import HierarchicalPrior


@dataclass(frozen=True)
class EncompassingModel:
    """`hierarchical_prior` has the estimation priors of all `by` groups' coefficients and SDs."""

    hierarchical_prior: HierarchicalPrior
    prior_covariance: Floats  # [K, K], of the coefficients; their mean is `prior_mean`
    population_count: int

    def merge(self, populations: Sequence[Floats]) -> Floats:
        """From [..., M] of each `by` group to [..., M] here, with the first's correlations."""
        coefficient_count = len(self.hierarchical_prior.prior_mean) // self.population_count
        sd_count = len(self.hierarchical_prior.sd_scale) // self.population_count
        bounds = [coefficient_count, coefficient_count + sd_count]
        coefficients, sds, angles = zip(
            *(np.split(population, bounds, axis=-1) for population in populations), strict=True
        )
        return np.concatenate([*coefficients, *sds, angles[0]], axis=-1)

    def split(self, population: Floats) -> list[Floats]:
        """The inverse of `merge`."""
        prior = self.hierarchical_prior
        coefficients, sds = (
            np.split(population[..., part], self.population_count, axis=-1)
            for part in (prior.coefficients, prior.sds)
        )
        return [
            np.concatenate([*group_values, population[..., prior.angles]], axis=-1)
            for group_values in zip(coefficients, sds, strict=True)
        ]


def build_encompassing_model(plan: Plan) -> EncompassingModel:
    prior, count = plan.hierarchical_prior, len(plan.members)
    membership = np.array(list(plan.members.values()))
    merged = replace(
        prior,
        design=np.concatenate([prior.design * m[:, None, None] for m in membership], axis=2),
        prior_mean=np.tile(prior.prior_mean, count),
        prior_sd=np.tile(prior.prior_sd, count),
        group=prior.group + len(prior.sd_index) * membership.argmax(axis=0),
        sd_index=np.concatenate(
            [prior.sd_index + index * len(prior.sd_scale) for index in range(count)]
        ),
        sd_scale=np.tile(prior.sd_scale, count),
    )
    covariance = np.asarray(np.kron(np.eye(count), _build_prior_covariance(plan)), float)
    return EncompassingModel(merged, covariance, count)


def _build_prior_covariance(plan: Plan) -> Floats:
    """Each group's intercept or slope gets the reference group's prior, independently.

    Coefficients that differ only by between-participant factors form a family. One in which the
    user has set a link-scale prior for a difference keeps its estimation priors.
    """
    families: dict[object, dict[int, list[ColumnFactor]]] = {}
    for index, (parameter, column) in enumerate(plan.columns):
        design = plan.designs[parameter]
        is_factor = [bool(p.level) and not is_within_participant(p, design) for p in column]
        pairs = list(zip(column, is_factor, strict=True))
        key = parameter, frozenset((p.variable.name, p.level) for p, flag in pairs if not flag)
        families.setdefault(key, {})[index] = [p for p, flag in pairs if flag]
    prior_sd = plan.hierarchical_prior.prior_sd
    covariance = np.diag(prior_sd**2)
    for family in families.values():
        indices, factors = list(family), list(family.values())
        if len(family) > 1 and not any(_has_link_prior(plan, k) for k in family if family[k]):
            gram = np.array([[_compute_cell_fraction([*a, *b]) for a in factors] for b in factors])
            base = min(family, key=lambda index: len(family[index]))
            covariance[np.ix_(indices, indices)] = prior_sd[base] ** 2 * invert_matrices(
                len(gram) * gram
            )
    return covariance


def _has_link_prior(plan: Plan, index: int) -> bool:
    parameter, column = plan.columns[index]
    name = format_coefficient_name(parameter, column)
    return not find_effect_prior(plan.priors, parameter, name).is_standardised


def _compute_cell_fraction(parts: Sequence[ColumnFactor]) -> float:
    """The fraction of all combinations of levels at which every one of `parts` is 1."""
    level_counts = {part.variable.name: len(part.variable.levels) for part in parts}
    is_possible = len({(part.variable.name, part.level) for part in parts}) == len(level_counts)
    return is_possible / math.prod(level_counts.values())
