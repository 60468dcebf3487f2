"""Windowed adaptation of the metrics (mass matrices) and step sizes, pooled over all chains."""

from collections.abc import Sequence

import numpy as np

from trialwise.core.arrays import Floats, matrix_power
from trialwise.inference.hierarchical_prior import HierarchicalPrior
from trialwise.inference.mcmc.simd import aligned_zeros
from trialwise.inference.mcmc.state import Moments, Target, Tuning, get_dimensions

# Each window's length and step-size adaptation rate. The last window adapts only the step sizes.
# The one before it does not adapt the participants' metrics, since the joint move's metric
# depends on them.
WINDOWS = ((25, 0.5), (25, 0.3), (50, 0.2), (100, 0.1), (80, 0.1), (40, 0.04))
_PARTICIPANT_TRAJECTORY_LENGTH, _JOINT_TRAJECTORY_LENGTH = 2.5, 2.6  # in posterior SDs
_MAX_LEAPFROG_STEPS = 16


def create_initial_tuning(target: Target) -> Tuning:
    size, population_size, lanes = get_dimensions(target)
    curvature = aligned_zeros(size, size, lanes)
    curvature[..., target.participant_count :] = np.eye(size)[..., None]  # padding has no prior
    return Tuning(
        curvature=curvature,
        information=aligned_zeros(size, lanes),
        participant_step_size=np.full(lanes, 0.1),
        joint_inverse_mass_root=np.eye(population_size) / np.sqrt(target.participant_count),
        joint_step_size=np.array([0.1]),
        participant_leapfrog_steps=4,
        joint_leapfrog_steps=2,
    )


def adapt_tuning(
    window: int,
    tunings: Sequence[Tuning],
    moments: Sequence[Moments],
    population: Floats,
    structure: HierarchicalPrior,
    target: Target,
) -> Tuning:
    """The tuning after a window. `population` holds its draws, as [draw, M]."""
    participant_count = target.participant_count
    participant_step_size = np.exp(
        np.mean([np.log(t.participant_step_size) for t in tunings], axis=0)
    )
    joint_step_size = np.exp(np.mean([np.log(t.joint_step_size) for t in tunings], axis=0))
    tuning = tunings[0]._replace(
        participant_step_size=participant_step_size, joint_step_size=joint_step_size
    )
    remaining = len(WINDOWS) - 1 - window
    if remaining > 1:
        products = np.sum(
            [m.participants[..., :participant_count] for m in moments], axis=0
        ).transpose(2, 0, 1)
        prior = np.linalg.inv(structure.compute_covariances(population).mean(axis=0))[target.group]
        curvature, information = approximate_likelihoods(products / len(population), prior)
        tuning.curvature[..., :participant_count], tuning.information[:, :participant_count] = (
            curvature.transpose(1, 2, 0),
            information.T,
        )
    if remaining > 0:
        products = np.sum([m.joint for m in moments], axis=0) / len(population)
        positions = population.copy()
        positions[:, structure.sds] **= 0.5
        tuning = tuning._replace(
            joint_inverse_mass_root=_estimate_inverse_mass_root(
                products, positions, is_stationary=window > 1
            )
        )
    if window == 0:
        return tuning._replace(joint_step_size=np.array([0.5]))
    return tuning._replace(
        participant_leapfrog_steps=_count_leapfrog_steps(
            _PARTICIPANT_TRAJECTORY_LENGTH,
            float(np.median(participant_step_size[:participant_count])),
        ),
        joint_leapfrog_steps=min(
            4, _count_leapfrog_steps(_JOINT_TRAJECTORY_LENGTH, joint_step_size[0])
        ),
    )


def _count_leapfrog_steps(trajectory_length: float, step_size: float) -> int:
    return min(_MAX_LEAPFROG_STEPS, max(2, round(trajectory_length / step_size)))


def _estimate_precision(covariance: Floats, gradient_covariance: Floats) -> Floats:
    """The geometric mean of two precision estimates that agree for a normal density.

    The inverse covariance of draws reflects heavy tails, and the covariance of gradients high
    curvature.
    """
    root, inverse_root = matrix_power(covariance, 0.5), matrix_power(covariance, -0.5)
    return inverse_root @ matrix_power(root @ gradient_covariance @ root, 0.5) @ inverse_root


def approximate_likelihoods(products: Floats, prior: Floats) -> tuple[Floats, Floats]:
    """Curvatures and information vectors, from `Moments.participants` and prior precisions."""
    size = prior.shape[1]
    mean = products[:, -1, :-1]
    covariance = products[:, :-1, :-1] - mean[:, :, None] * mean[:, None, :]
    covariance += 1e-10 * np.eye(2 * size)  # a participant may not have moved
    posterior_gradient = np.concatenate([-prior, np.broadcast_to(np.eye(size), prior.shape)], 2)
    gradients = posterior_gradient @ covariance @ posterior_gradient.swapaxes(1, 2)
    curvature = matrix_power(_estimate_precision(covariance[:, :size, :size], gradients) - prior, 1)
    return curvature, mean[:, size:] + (curvature @ mean[:, :size, None])[..., 0]


def _estimate_inverse_mass_root(
    gradient_products: Floats, positions: Floats, *, is_stationary: bool
) -> Floats:
    scale = matrix_power(_shrink_to_diagonal(gradient_products, 0.1), -0.5)
    if not is_stationary:  # early draws are transient, so their covariance is misleading
        return scale
    covariance = _shrink_to_diagonal(np.cov(positions.T, dtype=float), 0.2)
    # Move toward the draws' covariance, keeping the determinant so that the step size stays valid.
    inverse_scale = np.linalg.inv(scale)
    correction = matrix_power(inverse_scale @ covariance @ inverse_scale, 0.3)
    result: Floats = scale @ correction / np.exp(np.linalg.slogdet(correction)[1] / len(correction))
    return result


def _shrink_to_diagonal(matrix: Floats, weight: float) -> Floats:
    return (1 - weight) * matrix + weight * np.diag(np.diag(matrix))
