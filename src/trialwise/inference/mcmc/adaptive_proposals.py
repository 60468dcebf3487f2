"""Extra Metropolis-Hastings moves for unconverged chains, adapted by `proposal_adaptation`."""

import math

from numpy.random import Generator

from trialwise.core.arrays import Floats
from trialwise.inference.mcmc.covariance import update_covariance
from trialwise.inference.mcmc.jit import jit_inline
from trialwise.inference.mcmc.metropolis import metropolis_accept
from trialwise.inference.mcmc.noncentered import compute_log_prior
from trialwise.inference.mcmc.state import AdaptiveProposals, Point, Scratch, Target
from trialwise.inference.mcmc.whitening import (
    add_log_prior,
    compute_prior_means,
    copy,
    copy_vector,
    evaluate_likelihood,
)

_MAX_STEP_SCALE = 0.8


@jit_inline
def _compute_mixture_log_density(
    proposals: AdaptiveProposals, theta: Floats, i: int, work: Floats
) -> float:
    total = 1e-300
    for k in range(proposals.mixture_means.shape[1]):
        cholesky, density, squares = proposals.mixture_cholesky[i, k], 1.0, 0.0
        for a in range(len(theta)):
            residual = theta[a, i] - proposals.mixture_means[i, k, a]
            for b in range(a):
                residual -= cholesky[a, b] * work[b, i]
            work[a, i] = residual / cholesky[a, a]
            density /= cholesky[a, a]
            squares += work[a, i] ** 2
        total += density * math.exp(-squares / 2)
    return math.log(total)


@jit_inline
def sample_independence_proposal(
    target: Target, proposals: AdaptiveProposals, point: Point, scratch: Scratch, rng: Generator
) -> None:
    """Propose from a mixture fitted to all chains' draws, to move between distant modes."""
    theta, work = scratch.proposal.theta, scratch.whitened
    for i in range(target.participant_count):
        k = int(rng.random() * proposals.mixture_means.shape[1])
        for a in range(len(theta)):
            work[a, i], theta[a, i] = rng.standard_normal(), proposals.mixture_means[i, k, a]
            for b in range(a + 1):
                theta[a, i] += proposals.mixture_cholesky[i, k, a, b] * work[b, i]
        scratch.log_density[i] = _compute_mixture_log_density(proposals, point.theta, i, work)
        scratch.log_density[i] -= _compute_mixture_log_density(proposals, theta, i, work)
    add_log_prior(target, scratch.conditional, point.theta, -1.0, scratch.log_density)
    add_log_prior(target, scratch.conditional, theta, 1.0, scratch.log_density)
    metropolis_accept(target, point, scratch, rng)


@jit_inline
def _compute_log_posterior(target: Target, point: Point, scratch: Scratch) -> float:
    """A density over the SDs, whereas `compute_log_prior` is over their square roots."""
    population, log_densities = point.population, scratch.log_density
    compute_prior_means(target, population, scratch.conditional.prior_mean)
    update_covariance(target, population, scratch.covariance, scratch.conditional.precision)
    for i in range(target.participant_count):
        log_densities[i] = (
            point.likelihood[0, i] - scratch.covariance.log_root_determinant[target.group[i]]
        )
    add_log_prior(target, scratch.conditional, point.theta, 1.0, log_densities)
    total = compute_log_prior(target, population)
    for s in range(len(target.sd_scale)):
        total -= 0.5 * math.log(population[len(target.prior_mean) + s])
    for i in range(target.participant_count):
        total += log_densities[i]
    return total


@jit_inline
def sample_scaling_proposal(
    target: Target, proposals: AdaptiveProposals, point: Point, scratch: Scratch, rng: Generator
) -> None:
    """Multiply beta, and divide small learning rates and any bonus, for the whole population.

    The likelihood is nearly constant along this ridge, which is too curved for the other moves.
    """
    proposal, step = scratch.proposal, _MAX_STEP_SCALE * rng.random() ** 2 * rng.standard_normal()
    log_ratio = -_compute_log_posterior(target, point, scratch)
    for a in range(len(point.population)):
        log_scale = step * proposals.population_log_scale[a]
        value = point.population[a] * math.exp(log_scale) + step * proposals.population_shift[a]
        proposal.population[a] = value
        log_ratio += log_scale
    copy(point.theta, proposal.theta)  # for the padding lanes
    for d in range(len(point.theta)):
        for i in range(target.participant_count):
            change = step * proposals.ridge_direction[d, i]
            if target.is_unbounded[d]:
                proposal.theta[d, i] = point.theta[d, i] * math.exp(change)
                log_ratio += change
            else:
                proposal.theta[d, i] = point.theta[d, i] + change
    evaluate_likelihood(target, proposal)
    log_ratio += _compute_log_posterior(target, proposal, scratch)
    for d in range(len(proposal.likelihood)):
        for i in range(target.participant_count):
            log_ratio += 0 * proposal.likelihood[d, i]  # NaN unless it is finite
    if rng.standard_exponential() > -log_ratio:
        copy_vector(proposal.population, point.population)
        copy(proposal.theta, point.theta)
        copy(proposal.likelihood, point.likelihood)
