"""Metropolis-Hastings proposals for all participants at once, to regions that HMC rarely visits."""

import math

from numpy.random import Generator

from trialwise.inference.mcmc.jit import jit_inline
from trialwise.inference.mcmc.participant_hmc import accept_proposal
from trialwise.inference.mcmc.state import Point, Scratch, Target
from trialwise.inference.mcmc.whitening import (
    add_log_prior,
    add_prior_gradient,
    clear,
    copy,
    evaluate_likelihood,
    unwhiten,
)

_RIDGE_PROBABILITY = 0.7


@jit_inline
def sample_participants_metropolis(
    target: Target, point: Point, scratch: Scratch, rng: Generator
) -> None:
    if len(target.log_indices) and rng.random() < _RIDGE_PROBABILITY:
        _propose_along_ridge(target, point, scratch, rng)
    else:
        _propose_from_prior(target, point, scratch, rng)
    metropolis_accept(target, point, scratch, rng)


@jit_inline
def metropolis_accept(target: Target, point: Point, scratch: Scratch, rng: Generator) -> None:
    """Accept or reject. `scratch.log_density` holds the log ratios without the likelihoods."""
    proposal = scratch.proposal
    evaluate_likelihood(target, proposal)
    for i in range(target.participant_count):
        is_finite = True
        for d in range(len(proposal.likelihood)):
            is_finite &= math.isfinite(proposal.likelihood[d, i])
        log_ratio = scratch.log_density[i] + proposal.likelihood[0, i] - point.likelihood[0, i]
        if is_finite and rng.standard_exponential() > -log_ratio:
            accept_proposal(point, proposal, i)


@jit_inline
def _propose_from_prior(target: Target, point: Point, scratch: Scratch, rng: Generator) -> None:
    """Propose one parameter per participant from its conditional prior, to move between modes."""
    proposal, size = scratch.proposal, len(point.theta)
    copy(point.theta, proposal.theta)
    clear(scratch.buffer)
    add_prior_gradient(target, scratch.conditional, point.theta, scratch.buffer)
    for i in range(target.participant_count):
        d = int(rng.random() * size)
        variance = 1 / scratch.conditional.precision[d, d, i]
        noise = math.sqrt(variance) * rng.standard_normal()
        proposal.theta[d, i] += variance * scratch.buffer[d, i] + noise
        scratch.log_density[i] = 0


@jit_inline
def _propose_along_ridge(target: Target, point: Point, scratch: Scratch, rng: Generator) -> None:
    """Propose a step along the curved ridge on which beta times a bonus is constant.

    A positive parameter is shifted, and the others change by their regression on it, except that an
    unbounded one that is inversely proportional is divided by it. HMC with a constant metric cannot
    enter such a ridge's high-curvature end.
    """
    conditional, proposal, log_ratio = scratch.conditional, scratch.proposal, scratch.log_density
    size, participant_count = len(point.theta), target.participant_count
    pivot = target.log_indices[int(rng.random() * len(target.log_indices))]
    clear(scratch.whitened)
    for d in range(pivot, size):
        copy(conditional.root[d, pivot : pivot + 1], scratch.whitened[d:])
    covariance = scratch.buffer
    unwhiten(conditional.root, scratch.whitened, covariance)
    for i in range(participant_count):
        shift = 1.5 * math.sqrt(covariance[pivot, i]) * rng.standard_normal()
        log_ratio[i] = 0
        for d in range(size):
            slope = covariance[d, i] / covariance[pivot, i]
            if target.is_unbounded[d] and slope / conditional.centre[d, i] < -0.5:
                proposal.theta[d, i] = point.theta[d, i] * math.exp(-shift)
                log_ratio[i] -= shift
            else:
                proposal.theta[d, i] = point.theta[d, i] + slope * shift
    add_log_prior(target, conditional, point.theta, -1.0, log_ratio)
    add_log_prior(target, conditional, proposal.theta, 1.0, log_ratio)
