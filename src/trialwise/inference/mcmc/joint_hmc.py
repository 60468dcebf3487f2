"""Hamiltonian Monte Carlo for the population, with participants' non-centred coordinates fixed.

A participant with weak data moves with the population, and one with strong data does not, so this
mixes where the centred updates are slow. Positions are in the coordinates of `noncentered`.
"""

import math

from numpy.random import Generator

from trialwise.core.arrays import Floats
from trialwise.inference.mcmc.jit import jit_inline
from trialwise.inference.mcmc.noncentered import (
    compute_joint_gradient,
    compute_log_prior,
    compute_participant_log_densities,
    set_participant_positions,
)
from trialwise.inference.mcmc.participant_hmc import (
    adapt_step_size,
    compute_acceptance_probability,
    is_divergent,
)
from trialwise.inference.mcmc.state import (
    JOINT_ACCEPTANCE,
    JOINT_DIVERGENCES,
    Point,
    Scratch,
    Target,
    Tuning,
)
from trialwise.inference.mcmc.whitening import (
    copy,
    copy_vector,
    transform_to_noncentered,
    update_conditional,
)


@jit_inline
def _compute_log_density(target: Target, point: Point, scratch: Scratch) -> float:
    compute_participant_log_densities(target, point, scratch)
    total = compute_log_prior(target, point.population)
    for i in range(target.participant_count):
        total += scratch.log_density[i]
    return total


@jit_inline
def _leapfrog_update_momentum(
    inverse_mass_root: Floats, gradient: Floats, momentum: Floats, step_size: float
) -> None:
    for a in range(len(inverse_mass_root)):
        for b in range(len(inverse_mass_root)):
            momentum[b] += step_size * inverse_mass_root[a, b] * gradient[a]


@jit_inline
def _leapfrog_update_position(
    target: Target,
    inverse_mass_root: Floats,
    momentum: Floats,
    population: Floats,
    step_size: float,
) -> None:
    for a in range(len(population)):
        shift = 0.0
        for b in range(len(inverse_mass_root)):
            shift += step_size * inverse_mass_root[a, b] * momentum[b]
        if 0 <= a - len(target.prior_mean) < len(target.sd_scale):
            sd_root = math.sqrt(population[a]) + shift
            population[a] = sd_root**2 if sd_root > 0 else math.nan
        else:
            population[a] += shift


@jit_inline
def _compute_kinetic_energy(momentum: Floats) -> float:
    total = 0.0
    for a in range(len(momentum)):
        total += 0.5 * momentum[a] ** 2
    return total


@jit_inline
def _is_in_support(scratch: Scratch) -> bool:
    """An SD below 0, or an angle beyond pi / 2, makes the covariance's determinant NaN."""
    total = 0.0
    for g in range(len(scratch.covariance.log_root_determinant)):
        total += scratch.covariance.log_root_determinant[g]
    return not math.isnan(total)


@jit_inline
def sample_joint_hmc(
    target: Target,
    tuning: Tuning,
    point: Point,
    scratch: Scratch,
    adaptation_rate: float,
    gradient_products: Floats,
    counters: Floats,
    rng: Generator,
) -> None:
    """One leapfrog trajectory. In warm-up, sum the initial gradient's outer product."""
    conditional, proposal = scratch.conditional, scratch.proposal
    gradient, momentum = scratch.joint_gradient, scratch.joint_momentum
    inverse_mass_root = tuning.joint_inverse_mass_root
    transform_to_noncentered(conditional, point.theta, scratch.noncentered)
    log_ratio = -_compute_log_density(target, point, scratch)
    compute_joint_gradient(target, point, scratch)
    for a in range(len(momentum)):
        momentum[a] = rng.standard_normal()
        log_ratio += 0.5 * momentum[a] ** 2
        for b in range(len(momentum) if adaptation_rate > 0 else 0):
            gradient_products[a, b] += gradient[a] * gradient[b]
    step_size = tuning.joint_step_size[0] * (0.6 + 0.8 * rng.random())
    copy_vector(point.population, proposal.population)
    in_support, kinetic_energy_at_exit = True, 0.0
    for step in range(tuning.joint_leapfrog_steps):
        _leapfrog_update_momentum(
            inverse_mass_root, gradient, momentum, step_size if step else step_size / 2
        )
        _leapfrog_update_position(
            target, inverse_mass_root, momentum, proposal.population, step_size
        )
        update_conditional(target, tuning, proposal.population, scratch)
        if in_support and not _is_in_support(scratch):
            in_support, kinetic_energy_at_exit = False, _compute_kinetic_energy(momentum)
        set_participant_positions(target, proposal, scratch)
        compute_joint_gradient(target, proposal, scratch)
    _leapfrog_update_momentum(inverse_mass_root, gradient, momentum, step_size / 2)
    log_ratio += _compute_log_density(target, proposal, scratch)
    for a in range(len(momentum)):
        log_ratio -= 0.5 * momentum[a] ** 2
    probability = compute_acceptance_probability(log_ratio)
    counters[JOINT_ACCEPTANCE] += probability
    # A stable trajectory can cross the boundary of the support, which is an ordinary rejection.
    # It is divergent only if the kinetic energy was already far above its expected value.
    counters[JOINT_DIVERGENCES] += is_divergent(
        -log_ratio if in_support else kinetic_energy_at_exit - len(momentum) / 2
    )
    if rng.random() < probability:
        copy_vector(proposal.population, point.population)
        copy(proposal.theta, point.theta)
        copy(proposal.likelihood, point.likelihood)
    tuning.joint_step_size[0] = adapt_step_size(
        tuning.joint_step_size[0], probability, adaptation_rate
    )
