"""The Laplace approximation of the marginal likelihood, its exact gradient, and its maximum.

Group g's random effects are `cholesky @ u_g`, with u_g standard normal. The signs of that lower
triangular factor are unconstrained, so a zero variance is an interior optimum and not a boundary.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy.linalg import block_diag
from scipy.optimize import minimize
from scipy.special import expit

from trialwise.core.arrays import Bools, Floats, Ints

_MODE_TOLERANCE = 1e-8
_DIFFERENCE_STEP = 1e-3


class LaplaceApproximation:
    """A point holds the fixed effects, and then the `free` entries of the Cholesky factor."""

    def __init__(
        self, x: Floats, z: Floats, free: Bools, successes: Floats, counts: Floats, group: Ints
    ) -> None:
        self.x, self.z, self.free, self.group = x, z, free, group
        self.successes, self.counts = successes, counts
        self.group_starts = np.flatnonzero(np.diff(group, prepend=-1))
        self.identity = np.eye(z.shape[1])
        self.modes = np.zeros((len(self.group_starts), z.shape[1]))

    def unpack(self, point: Floats) -> tuple[Floats, Floats]:
        cholesky = np.zeros(self.free.shape)
        cholesky[self.free] = point[self.x.shape[1] :]
        return point[: self.x.shape[1]], cholesky

    def sum_by_group(self, values: Floats) -> Floats:
        return np.add.reduceat(values, self.group_starts)

    def _compute_joint_density(
        self, offset: Floats, v: Floats, modes: Floats
    ) -> tuple[Floats, Floats]:
        """Each row's logit, and each group's joint log density."""
        logit = offset + np.einsum("rq,rq->r", v, modes[self.group])
        row_log_likelihood = self.successes * logit - self.counts * np.logaddexp(0, logit)
        return logit, self.sum_by_group(row_log_likelihood) - 0.5 * np.einsum(
            "gq,gq->g", modes, modes
        )

    def _find_modes(self, offset: Floats, v: Floats) -> tuple[Floats, Floats, Floats]:
        """Warm-started Newton's method. Returns probabilities, log densities and precisions."""
        products = v[:, :, None] * v[:, None, :]
        logit, density = self._compute_joint_density(offset, v, self.modes)
        for _ in range(200):
            probability = expit(logit)
            weight = self.counts * probability * (1 - probability)
            precision = self.identity + self.sum_by_group(weight[:, None, None] * products)
            score = (
                self.sum_by_group((self.successes - self.counts * probability)[:, None] * v)
                - self.modes
            )
            step = np.linalg.solve(precision, score[..., None])[..., 0]
            if not np.abs(step).max() > _MODE_TOLERANCE:
                break
            for _ in range(60):
                logit, new_density = self._compute_joint_density(offset, v, self.modes + step)
                is_worse = new_density < density - 1e-9 * (1 + np.abs(density))
                if not is_worse.any():
                    break
                step[is_worse] /= 2
            self.modes, density = self.modes + step, new_density
        return probability, density, precision

    def compute_loss(self, point: Floats) -> tuple[float, Floats]:
        """The negative log-likelihood, and its gradient."""
        fixed, cholesky = self.unpack(point)
        v = self.z @ cholesky
        probability, density, precision = self._find_modes(self.x @ fixed, v)
        value = density.sum() - 0.5 * np.linalg.slogdet(precision)[1].sum()

        # The log determinant depends on the weights, directly and through the conditional modes.
        weight, residual = (
            self.counts * probability * (1 - probability),
            self.successes - self.counts * probability,
        )
        solved = np.einsum("rpq,rq->rp", np.linalg.inv(precision)[self.group], v)
        direct = -0.5 * np.einsum("rq,rq->r", solved, v) * weight * (1 - 2 * probability)
        shift = self.sum_by_group(direct[:, None] * solved)[self.group]
        effective = residual + direct - weight * np.einsum("rq,rq->r", v, shift)
        v_gradient = effective[:, None] * self.modes[self.group] + residual[:, None] * shift
        cholesky_gradient = self.z.T @ (v_gradient - weight[:, None] * solved)
        return -value, -np.concatenate([self.x.T @ effective, cholesky_gradient[self.free]])

    def approximate_covariance(self, point: Floats) -> Floats:
        """The covariance of `point` with fixed weights, which preconditions the optimiser."""
        fixed, cholesky = self.unpack(point)
        v = self.z @ cholesky
        probability, _, precision = self._find_modes(self.x @ fixed, v)
        weighted = (self.counts * np.maximum(probability * (1 - probability), 1e-4))[
            :, None
        ] * self.x
        cross_information = np.stack(
            [self.sum_by_group(column[:, None] * weighted) for column in v.T], axis=1
        )
        information = self.x.T @ weighted - np.einsum(
            "gqa,gqb->ab", cross_information, np.linalg.solve(precision, cross_information)
        )
        eigenvalues, eigenvectors = np.linalg.eigh(information)
        inverse = (
            eigenvectors / np.maximum(eigenvalues, 1e-8 * eigenvalues.max())
        ) @ eigenvectors.T
        cholesky_covariance = np.eye(self.free.sum()) * 0.3 / len(self.group_starts)
        return block_diag((inverse + inverse.T) / 2, cholesky_covariance)


@dataclass(frozen=True)
class Optimum:
    point: Floats
    log_likelihood: float
    covariance: Floats
    converged: bool


def _compute_rescaled_loss(
    model: LaplaceApproximation, origin: Floats, scale: Any, shift: Floats
) -> tuple[float, Floats]:
    value, gradient = model.compute_loss(origin + scale @ shift)
    return value, scale.T @ gradient


def maximize_likelihood(model: LaplaceApproximation) -> Optimum:
    fixed_count = model.x.shape[1]
    point = np.concatenate([np.zeros(fixed_count), 0.5 * model.identity[model.free]])
    for _ in range(2):  # initialise the fixed effects by Fisher scoring
        point[:fixed_count] -= (model.approximate_covariance(point) @ model.compute_loss(point)[1])[
            :fixed_count
        ]
    for _ in range(4):
        # In these coordinates a unit is roughly a standard error.
        scale, origin = np.linalg.cholesky(model.approximate_covariance(point)), point

        loss = partial(_compute_rescaled_loss, model, origin, scale)
        result = minimize(
            loss,
            np.zeros(len(point)),
            jac=True,
            method="BFGS",
            options={"gtol": 1e-4, "maxiter": 1000},
        )
        steps = _DIFFERENCE_STEP * np.eye(len(point))
        hessian = np.array([loss(result.x + step)[1] - result.jac for step in steps]) / steps[0, 0]
        eigenvalues, eigenvectors = np.linalg.eigh((hessian + hessian.T) / 2)
        point = origin + scale @ result.x
        converged = bool(np.abs(result.jac).max() < 1e-2 and eigenvalues[0] > -1e-2)
        if converged:
            break
        point = point + scale @ eigenvectors[:, 0] * (eigenvalues[0] < 0)  # escape a saddle point
    # A singular fit has flat directions that only rotate the Cholesky factor.
    covariance_factor = scale @ eigenvectors / np.sqrt(np.maximum(eigenvalues, 1e-4))
    return Optimum(
        point, -model.compute_loss(point)[0], covariance_factor @ covariance_factor.T, converged
    )
