"""The non-centred parameterisation: the population's posterior at fixed whitened participants.

It is a density over the coefficients, the angles, and the square roots of the SDs, whose posteriors
are closer to normal than those of their logs. All functions require a prior `update_conditional`.
"""

import math

from trialwise.core.arrays import Floats
from trialwise.inference.mcmc.covariance import backpropagate_covariance
from trialwise.inference.mcmc.jit import jit_inline
from trialwise.inference.mcmc.simd import as_vectors
from trialwise.inference.mcmc.state import Point, Scratch, Target
from trialwise.inference.mcmc.whitening import (
    add_log_density,
    add_prior_gradient,
    clear,
    compute_whitened_gradient,
    dot,
    evaluate_likelihood,
    unwhiten,
)


@jit_inline
def _add(source: Floats, out: Floats) -> None:
    vectors, total = as_vectors(source), as_vectors(out)
    for d in range(len(vectors)):
        for i in range(vectors.shape[1]):
            total[d, i] += vectors[d, i]


@jit_inline
def set_participant_positions(target: Target, point: Point, scratch: Scratch) -> None:
    """Set theta from `scratch.noncentered`, and evaluate the likelihood there."""
    unwhiten(scratch.conditional.root, scratch.noncentered, point.theta)
    _add(scratch.conditional.centre, point.theta)
    evaluate_likelihood(target, point)


@jit_inline
def compute_log_prior(target: Target, population: Floats) -> float:
    total, coefficient_count, sd_count = 0.0, len(target.prior_mean), len(target.sd_scale)
    for k in range(coefficient_count):
        total -= 0.5 * target.prior_precision[k] * (population[k] - target.prior_mean[k]) ** 2
    for s in range(sd_count):
        sd = population[coefficient_count + s]
        total += 0.5 * math.log(sd) - 0.5 * (sd / target.sd_scale[s]) ** 2
    for a in range(len(target.pairs)):
        total += target.pair_powers[a] * math.log(
            math.cos(population[coefficient_count + sd_count + a])
        )
    return total


@jit_inline
def compute_participant_log_densities(target: Target, point: Point, scratch: Scratch) -> None:
    """Each participant's log density in non-centred coordinates, into `scratch.log_density`.

    Adding half their squares gives the log of an unbiased estimate of the marginal likelihood.
    """
    values, root, determinant = (
        scratch.log_density,
        as_vectors(scratch.conditional.root),
        as_vectors(scratch.log_density),
    )
    for i in range(len(determinant)):
        product = 1.0
        for d in range(len(root)):
            product *= root[d, d, i]
        determinant[i] = product
    for i in range(target.participant_count):
        values[i] = math.log(values[i]) - scratch.covariance.log_root_determinant[target.group[i]]
    add_log_density(target, scratch.conditional, point, 1.0, values)


@jit_inline
def compute_joint_gradient(target: Target, point: Point, scratch: Scratch) -> None:
    """The gradient of the joint log density, into `scratch.joint_gradient`."""
    conditional, out = scratch.conditional, scratch.joint_gradient
    centre_shift = scratch.buffer  # the inverse metric times the gradient
    compute_whitened_gradient(target, point, scratch)
    unwhiten(conditional.root, scratch.whitened, centre_shift)
    for k in range(len(target.nonzero_entries)):
        _compute_precision_gradient(
            target, point, scratch, target.nonzero_entries[k, 0], target.nonzero_entries[k, 1]
        )
    backpropagate_covariance(target, point.population, scratch.covariance, out)

    prior_gradient = scratch.whitened
    _add(point.theta, centre_shift)
    clear(prior_gradient)
    add_prior_gradient(target, conditional, centre_shift, prior_gradient)
    for k in range(len(target.prior_mean)):
        out[k] = target.prior_precision[k] * (target.prior_mean[k] - point.population[k])
    for t in range(len(target.terms)):
        out[target.terms[t, 1]] -= dot(target.loadings[t], prior_gradient[target.terms[t, 0]])


@jit_inline
def _compute_precision_gradient(
    target: Target, point: Point, scratch: Scratch, d: int, e: int
) -> None:
    """One entry of the precision acts through the population's density, the centre and the root."""
    conditional, theta, values = (
        scratch.conditional,
        as_vectors(point.theta),
        as_vectors(scratch.log_density),
    )
    root, prior_mean, centre = (
        as_vectors(conditional.root),
        as_vectors(conditional.prior_mean),
        as_vectors(conditional.centre),
    )
    centre_shift, noncentered = as_vectors(scratch.buffer), as_vectors(scratch.noncentered)
    whitened = as_vectors(scratch.whitened)
    for i in range(len(values)):
        derivative, partial = centre_shift[d, i] * (prior_mean[e, i] - centre[e, i]), 0.0
        derivative -= 0.5 * (theta[d, i] - prior_mean[d, i]) * (theta[e, i] - prior_mean[e, i])
        for a in range(e, len(theta)):
            term = root[a, e, i] * whitened[a, i]
            if a >= d:  # the root is lower triangular
                displacement = noncentered[a, i] * (partial + 0.5 * term)
                derivative -= root[a, d, i] * (displacement + 0.5 * root[a, e, i])
            partial += term
        values[i] = derivative
    for g in range(len(target.membership)):
        scratch.covariance.precision_gradient[g, d, e] = dot(
            target.membership[g], scratch.log_density
        )
