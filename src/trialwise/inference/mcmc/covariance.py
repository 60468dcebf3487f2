"""The population's precision matrix from its SDs and angles, and gradients back through it."""

import math

from trialwise.core.arrays import Floats
from trialwise.inference.mcmc.jit import jit_inline
from trialwise.inference.mcmc.simd import as_vectors
from trialwise.inference.mcmc.state import PopulationCovariance, Target


@jit_inline
def _multiply_transposed(left: Floats, right: Floats, out: Floats) -> None:
    """out = left.T @ right"""
    for a in range(len(out)):
        for b in range(len(out)):
            out[a, b] = 0
        for c in range(len(out)):
            if left[c, a] != 0:
                for b in range(len(out)):
                    out[a, b] += left[c, a] * right[c, b]


@jit_inline
def _set_correlations(target: Target, angles: Floats, covariance: PopulationCovariance) -> None:
    cholesky, inverse_cholesky = covariance.cholesky, covariance.inverse_cholesky
    for d in range(len(cholesky)):
        cholesky[d, d] = 1
    for a in range(len(angles)):
        d, e = target.pairs[a, 0], target.pairs[a, 1]
        cholesky[d, e] = cholesky[d, d] * math.sin(angles[a])
        cholesky[d, d] *= math.cos(angles[a]) if abs(angles[a]) < math.pi / 2 else math.nan
    for d in range(len(cholesky)):
        inverse_cholesky[d, d] = 1 / cholesky[d, d]
        for e in range(d):
            total = 0.0
            for c in range(e, d):
                total -= cholesky[d, c] * inverse_cholesky[c, e]
            inverse_cholesky[d, e] = total / cholesky[d, d]
    _multiply_transposed(inverse_cholesky, inverse_cholesky, covariance.inverse)


@jit_inline
def update_covariance(
    target: Target,
    population: Floats,
    covariance: PopulationCovariance,
    participant_precision: Floats,
) -> None:
    if len(target.pairs):
        _set_correlations(target, population[len(population) - len(target.pairs) :], covariance)
    sd_index = target.sd_index
    for g in range(len(sd_index)):
        determinant = 1.0
        for d in range(sd_index.shape[1]):
            determinant *= population[sd_index[g, d]] * covariance.cholesky[d, d]
        covariance.log_root_determinant[g] = math.log(determinant)
    membership, out = as_vectors(target.membership), as_vectors(participant_precision)
    for k in range(len(target.nonzero_entries)):
        d, e = target.nonzero_entries[k, 0], target.nonzero_entries[k, 1]
        for g in range(len(sd_index)):
            sds = population[sd_index[g, d]] * population[sd_index[g, e]]
            covariance.precision[g, d, e] = covariance.inverse[d, e] / sds
        for i in range(membership.shape[1]):
            total = 0.0
            for g in range(len(sd_index)):
                total += covariance.precision[g, d, e] * membership[g, i]
            out[d, e, i] = total


@jit_inline
def backpropagate_covariance(
    target: Target, population: Floats, covariance: PopulationCovariance, out: Floats
) -> None:
    """Backpropagate `precision_gradient` to the SDs' square roots and the angles.

    It includes the priors and every participant's normalising constant.
    """
    sd_index, offset = target.sd_index, len(target.prior_mean)
    inverse_gradient, cholesky_product = covariance.work[0], covariance.work[1]
    for s in range(len(target.sd_scale)):
        out[offset + s] = (
            0.5
            - target.sd_participant_counts[s]
            - (population[offset + s] / target.sd_scale[s]) ** 2
        )
    for d in range(len(inverse_gradient)):
        for e in range(len(inverse_gradient)):
            inverse_gradient[d, e] = 0
    for k in range(len(target.nonzero_entries)):
        d, e = target.nonzero_entries[k, 0], target.nonzero_entries[k, 1]
        for g in range(len(sd_index)):
            derivative = covariance.precision_gradient[g, d, e] / (
                population[sd_index[g, d]] * population[sd_index[g, e]]
            )
            out[sd_index[g, d]] -= derivative * covariance.inverse[d, e]
            out[sd_index[g, e]] -= derivative * covariance.inverse[d, e]
            inverse_gradient[d, e] += derivative
            inverse_gradient[e, d] += derivative
    for s in range(len(target.sd_scale)):
        out[offset + s] *= 2 / math.sqrt(population[offset + s])
    if len(target.pairs):
        _multiply_transposed(inverse_gradient, covariance.inverse, cholesky_product)
        _compute_angle_gradients(target, population, covariance, cholesky_product, out)


@jit_inline
def _compute_angle_gradients(
    target: Target,
    population: Floats,
    covariance: PopulationCovariance,
    product: Floats,
    out: Floats,
) -> None:
    """The gradient with respect to the Cholesky factor is `-(inverse_cholesky @ product).T`."""
    cholesky, offset = covariance.cholesky, len(population) - len(target.pairs)
    for a in range(len(target.pairs)):
        d, e = target.pairs[a, 0], target.pairs[a, 1]
        trailing_sum, squares, leading_derivative = 0.0, 0.0, 0.0
        for j in range(e, d + 1):
            derivative = 0.0
            for c in range(j + 1):
                derivative -= covariance.inverse_cholesky[j, c] * product[c, d]
            if j == e:
                leading_derivative = derivative
            else:
                trailing_sum += derivative * cholesky[d, j]
                squares += cholesky[d, j] ** 2
        weight = target.participant_count - target.pair_powers[a] - trailing_sum
        out[offset + a] = leading_derivative * math.sqrt(squares) + weight * math.tan(
            population[offset + a]
        )
