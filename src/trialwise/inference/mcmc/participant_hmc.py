"""Hamiltonian Monte Carlo for all participants at once, each accepted or rejected separately."""

import math

from numpy.random import Generator

from trialwise.core.arrays import Floats, Ints
from trialwise.inference.mcmc.jit import jit_inline
from trialwise.inference.mcmc.simd import as_vectors
from trialwise.inference.mcmc.state import (
    PARTICIPANT_ACCEPTANCE,
    PARTICIPANT_DIVERGENCES,
    Point,
    Scratch,
    Target,
    Tuning,
)
from trialwise.inference.mcmc.whitening import (
    add_log_density,
    compute_whitened_gradient,
    copy,
    evaluate_likelihood,
    unwhiten,
)

_TARGET_ACCEPTANCE = 0.72
_MAX_ENERGY_ERROR = 1000.0  # as in Stan


@jit_inline
def is_divergent(energy_error: float) -> bool:
    """Whether the Hamiltonian rose by more than `_MAX_ENERGY_ERROR`, or became NaN."""
    return not energy_error <= _MAX_ENERGY_ERROR


@jit_inline
def compute_acceptance_probability(log_ratio: float) -> float:
    """The Metropolis acceptance probability, which is 0 for NaN."""
    return 1.0 if log_ratio >= 0 else math.exp(log_ratio) if log_ratio > -30 else 0.0


@jit_inline
def adapt_step_size(step_size: float, probability: float, adaptation_rate: float) -> float:
    """Step-size adaptation toward the target acceptance. Leapfrog is unstable beyond 1.5."""
    return min(
        1.5, max(1e-8, step_size * (1 + adaptation_rate * (probability - _TARGET_ACCEPTANCE)))
    )


@jit_inline
def accept_proposal(point: Point, proposal: Point, i: int) -> None:
    for d in range(len(point.theta)):
        point.theta[d, i] = proposal.theta[d, i]
    for d in range(len(point.likelihood)):
        point.likelihood[d, i] = proposal.likelihood[d, i]


@jit_inline
def _leapfrog_update(state: Floats, direction: Floats, step_size: Floats, fraction: float) -> None:
    """A leapfrog step of the position or momentum; `fraction` is 0.5 for a half step."""
    out, directions, step_sizes = as_vectors(state), as_vectors(direction), as_vectors(step_size)
    for d in range(len(out)):
        for i in range(len(step_sizes)):
            out[d, i] += fraction * step_sizes[i] * directions[d, i]


@jit_inline
def _add_kinetic_energy(momentum: Floats, sign: float, energy: Floats) -> None:
    momentum_vectors, out = as_vectors(momentum), as_vectors(energy)
    for d in range(len(momentum_vectors)):
        for i in range(len(out)):
            out[i] += 0.5 * sign * momentum_vectors[d, i] * momentum_vectors[d, i]


@jit_inline
def sample_participants_hmc(
    target: Target,
    tuning: Tuning,
    point: Point,
    scratch: Scratch,
    adaptation_rate: float,
    counters: Floats,
    divergence_counts: Ints,
    rng: Generator,
) -> None:
    """One leapfrog trajectory, with momentum in whitened coordinates (a dense metric)."""
    participant_count, conditional, proposal = (
        target.participant_count,
        scratch.conditional,
        scratch.proposal,
    )
    momentum, log_ratio, step_size = scratch.noncentered, scratch.log_density, scratch.step_size
    for i in range(participant_count):
        log_ratio[i] = 0
        # Jitter the step size, to handle high curvature and avoid periodic trajectories.
        step_size[i] = tuning.participant_step_size[i] * (1.6 * math.sqrt(rng.random()))
        for d in range(len(momentum)):
            momentum[d, i] = rng.standard_normal()
    add_log_density(target, conditional, point, -1.0, log_ratio)
    _add_kinetic_energy(momentum, 1.0, log_ratio)
    copy(point.theta, proposal.theta)
    compute_whitened_gradient(target, point, scratch)
    for step in range(tuning.participant_leapfrog_steps):
        _leapfrog_update(momentum, scratch.whitened, step_size, 1.0 if step else 0.5)
        unwhiten(conditional.root, momentum, scratch.buffer)
        _leapfrog_update(proposal.theta, scratch.buffer, step_size, 1.0)
        evaluate_likelihood(target, proposal)
        compute_whitened_gradient(target, proposal, scratch)
    _leapfrog_update(momentum, scratch.whitened, step_size, 0.5)
    add_log_density(target, conditional, proposal, 1.0, log_ratio)
    _add_kinetic_energy(momentum, -1.0, log_ratio)
    for i in range(participant_count):
        if rng.standard_exponential() > -log_ratio[i]:
            accept_proposal(point, proposal, i)
            counters[PARTICIPANT_ACCEPTANCE] += 1
        elif is_divergent(-log_ratio[i]):
            counters[PARTICIPANT_DIVERGENCES] += 1
            divergence_counts[i] += 1
        if adaptation_rate > 0:
            tuning.participant_step_size[i] = adapt_step_size(
                tuning.participant_step_size[i],
                compute_acceptance_probability(log_ratio[i]),
                adaptation_rate,
            )
