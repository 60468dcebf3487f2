"""Gibbs update of the population. Correlations and correlated SDs are left to `joint_hmc`."""

import math

from numpy.random import Generator

from trialwise.core.arrays import Floats
from trialwise.inference.mcmc.covariance import update_covariance
from trialwise.inference.mcmc.jit import jit_inline
from trialwise.inference.mcmc.simd import as_vectors
from trialwise.inference.mcmc.state import Point, Scratch, Target
from trialwise.inference.mcmc.whitening import add_prior_gradient, clear, compute_prior_means, dot

_SD_PROPOSAL_COUNT = 3
_OVERRELAXATION = 0.8


@jit_inline
def gibbs_update_population(target: Target, point: Point, scratch: Scratch, rng: Generator) -> None:
    _draw_coefficients(target, point, scratch, rng)
    _update_sds(target, point, scratch, rng)


@jit_inline
def _draw_coefficients(target: Target, point: Point, scratch: Scratch, rng: Generator) -> None:
    """A block update, since collinear covariates mix slowly one at a time."""
    population, system, information = point.population, scratch.system, scratch.joint_gradient
    terms, prior_gradient = target.terms, scratch.buffer
    update_covariance(target, population, scratch.covariance, scratch.conditional.precision)
    clear(scratch.conditional.prior_mean)
    clear(prior_gradient)
    add_prior_gradient(target, scratch.conditional, point.theta, prior_gradient)
    for k in range(len(system)):
        for j in range(len(system)):
            system[k, j] = 0
        system[k, k] = target.prior_precision[k]
        information[k] = target.prior_precision[k] * target.prior_mean[k]
    for t in range(len(terms)):
        d, k = terms[t, 0], terms[t, 1]
        information[k] -= dot(target.loadings[t], prior_gradient[d])
        for g in range(len(target.gram)):
            precision = scratch.covariance.precision[g, d]
            for u in range(len(terms)):
                system[k, terms[u, 1]] += target.gram[g, t, u] * precision[terms[u, 0]]
    _draw_overrelaxed_normal(system, information, population, rng)


@jit_inline
def _draw_overrelaxed_normal(
    precision: Floats, information: Floats, out: Floats, rng: Generator
) -> None:
    """Update `out` under normal(inv(precision) @ information, inv(precision)), overwriting both.

    Overrelaxation (Adler 1981) mixes faster than an independent draw.
    """
    size = len(precision)
    for a in range(size):
        pivot = precision[a, a] = math.sqrt(precision[a, a])
        information[a] /= pivot
        for b in range(a + 1, size):
            precision[a, b] /= pivot
        for b in range(a + 1, size):
            multiplier = precision[a, b]
            if multiplier != 0:
                information[b] -= multiplier * information[a]
                for c in range(b, size):
                    precision[b, c] -= multiplier * precision[a, c]
    for a in range(size):
        deviation = -information[a]
        for b in range(a, size):
            deviation += precision[a, b] * out[b]
        information[a] -= _OVERRELAXATION * deviation
    for a in range(size - 1, -1, -1):
        total = information[a] + math.sqrt(1 - _OVERRELAXATION**2) * rng.standard_normal()
        for b in range(a + 1, size):
            total -= precision[a, b] * out[b]
        out[a] = total / precision[a, a]


@jit_inline
def _update_sds(target: Target, point: Point, scratch: Scratch, rng: Generator) -> None:
    population, prior_mean, squares = (
        point.population,
        scratch.conditional.prior_mean,
        scratch.joint_gradient,
    )
    compute_prior_means(target, population, prior_mean)
    for a in range(len(squares)):
        squares[a] = 0
    theta, means, squared_residuals = (
        as_vectors(point.theta),
        as_vectors(prior_mean),
        as_vectors(scratch.log_density),
    )
    for d in range(len(theta)):
        for i in range(len(squared_residuals)):
            squared_residuals[i] = (theta[d, i] - means[d, i]) * (theta[d, i] - means[d, i])
        for g in range(len(target.membership)):
            squares[target.sd_index[g, d]] += dot(target.membership[g], scratch.log_density)
    for s in range(len(target.sd_scale)):
        index = len(target.prior_mean) + s
        # Propose from the exact posterior under a 1/sd prior, and correct for the half-normal.
        for _ in range(
            _SD_PROPOSAL_COUNT
            if target.sd_is_uncorrelated[s] and target.sd_participant_counts[s]
            else 0
        ):
            current = population[index]
            proposed = math.sqrt(
                squares[index] / (2 * rng.standard_gamma(target.sd_participant_counts[s] / 2))
            )
            prior_ratio = math.exp((current**2 - proposed**2) / (2 * target.sd_scale[s] ** 2))
            if rng.random() < proposed / current * prior_ratio:
                population[index] = proposed
