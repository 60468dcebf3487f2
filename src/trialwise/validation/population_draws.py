"""Draws a population from its hierarchical prior, and participants from a population."""

import numpy as np

from trialwise.core.arrays import Floats
from trialwise.inference.hierarchical_prior import HierarchicalPrior


def draw_population(prior: HierarchicalPrior, rng: np.random.Generator) -> Floats:
    shape = (prior.lkj_exponents + 1) / 2
    coefficients = rng.normal(prior.prior_mean, prior.prior_sd)
    sds = np.abs(rng.normal(0, prior.sd_scale))
    return np.concatenate([coefficients, sds, np.arcsin(2 * rng.beta(shape, shape) - 1)])


def draw_link_values(
    prior: HierarchicalPrior, population: Floats, rng: np.random.Generator
) -> Floats:
    """[participant, value], on the link scale."""
    cholesky_factors = np.linalg.cholesky(prior.compute_covariances(population))[prior.group]
    noise = rng.standard_normal(prior.design.shape[:2])
    link_values: Floats = prior.compute_means(population) + np.einsum(
        "nab,nb->na", cholesky_factors, noise
    )
    return link_values
