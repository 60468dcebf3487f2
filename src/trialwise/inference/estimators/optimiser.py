"""Batched BFGS for many small box-constrained problems, with one kernel call per iteration.

SciPy's optimisers take one problem at a time, and would spend all their time in Python.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from trialwise.core.arrays import Bools, Floats, Ints

Objective = Callable[[Floats, Ints], tuple[Floats, Floats]]
"""Maps points [row, D] and their problem indices, ascending, to values and gradients."""

_MAX_ITERATIONS = 400
_MAX_TRUST_RADIUS = 2.0  # a longer step could stall where a link saturates


class BoxConstraints(NamedTuple):
    low: Floats
    high: Floats


def _evaluate_objective(objective: Objective, x: Floats, problem: Ints) -> tuple[Floats, Floats]:
    with np.errstate(all="ignore"):
        value, gradient = objective(x, problem)
        is_finite = np.isfinite(value + gradient.sum(axis=1))
    return np.where(is_finite, value, np.inf), np.where(is_finite[:, None], gradient, 0)


def minimise_bfgs(
    objective: Objective,
    start: Floats,
    problem: Ints,
    box: BoxConstraints,
    tolerance: float,
    hessian: Floats | None = None,
) -> tuple[Floats, Floats]:
    """Projected BFGS from each row of `start`, until its gradient is below `tolerance`."""
    x, identity = np.clip(start, *box), np.eye(start.shape[1])
    value, gradient = _evaluate_objective(objective, x, problem)
    best_x, best_value, rows = x.copy(), value.copy(), np.arange(len(x))
    hessian_estimate = np.tile(identity, (len(x), 1, 1)) if hessian is None else hessian.copy()
    trust_radius = np.full(len(x), _MAX_TRUST_RADIUS / 2)
    for _ in range(_MAX_ITERATIONS):
        is_free = ~(((x <= box.low) & (gradient > 0)) | ((x >= box.high) & (gradient < 0)))
        is_active = (np.abs(gradient * is_free).max(axis=1) > tolerance) & (trust_radius > 1e-9)
        if not is_active.all():
            best_x[rows], best_value[rows] = x, value
            rows, x, value, gradient = (
                rows[is_active],
                x[is_active],
                value[is_active],
                gradient[is_active],
            )
            hessian_estimate, trust_radius, is_free = (
                hessian_estimate[is_active],
                trust_radius[is_active],
                is_free[is_active],
            )
            if not len(rows):
                break
        system = np.where(is_free[:, :, None] & is_free[:, None, :], hessian_estimate, identity)
        system += 1e-13 * np.einsum("raa->r", system)[:, None, None] * identity
        step = -np.linalg.solve(system, (gradient * is_free)[..., None])[..., 0]
        step_scale = np.maximum(1, np.abs(x) / 10)  # relative, for large unbounded parameters
        length = np.abs(step / step_scale).max(axis=1)
        step = np.clip(x + step * np.minimum(1, trust_radius / length)[:, None], *box) - x
        new_value, new_gradient = _evaluate_objective(objective, x + step, problem[rows])
        decrease = value - new_value
        is_accepted = (decrease > 0) & (decrease >= -1e-4 * np.einsum("rd,rd->r", gradient, step))
        _update_bfgs_hessian(hessian_estimate, step, new_gradient - gradient, decrease > -10)
        trust_radius = np.where(
            is_accepted,
            np.minimum(2 * trust_radius, _MAX_TRUST_RADIUS),
            np.minimum(trust_radius, length) / 4,
        )
        trust_radius[np.abs(decrease) < 1e-5 * tolerance] = 0
        x[is_accepted] += step[is_accepted]
        value[is_accepted], gradient[is_accepted] = (
            new_value[is_accepted],
            new_gradient[is_accepted],
        )
    best_x[rows], best_value[rows] = x, value
    return best_x, best_value


def _update_bfgs_hessian(
    hessian: Floats, step: Floats, gradient_change: Floats, is_valid: Bools
) -> None:
    """BFGS with Powell's damping, which keeps `hessian` positive definite."""
    predicted_change = np.einsum("rab,rb->ra", hessian, step)
    predicted_curvature, observed_curvature = (
        np.einsum("rd,rd->r", step, v) for v in (predicted_change, gradient_change)
    )
    with np.errstate(all="ignore"):
        damping = np.where(
            observed_curvature < 0.2 * predicted_curvature,
            0.8 * predicted_curvature / (predicted_curvature - observed_curvature),
            1,
        )[:, None]
        gradient_change = damping * gradient_change + (1 - damping) * predicted_change
        added = (
            gradient_change
            / np.sqrt(np.maximum(observed_curvature, 0.2 * predicted_curvature))[:, None]
        )
        removed = predicted_change / np.sqrt(predicted_curvature)[:, None]
        update = added[:, :, None] * added[:, None, :] - removed[:, :, None] * removed[:, None, :]
    hessian += np.where((is_valid & (predicted_curvature > 1e-30))[:, None, None], update, 0)


def minimise_multistart(
    objective: Objective, starts: Floats, problems: Ints, box: BoxConstraints, tolerance: float
) -> tuple[Floats, Floats]:
    """The lowest minimum of each problem. `starts` is [problem, start, D]."""
    problem_count, start_count, dimension = starts.shape
    x, value = minimise_bfgs(
        objective, starts.reshape(-1, dimension), problems.repeat(start_count), box, tolerance
    )
    best = np.arange(problem_count) * start_count + value.reshape(
        problem_count, start_count
    ).argmin(axis=1)
    return x[best], value[best]


def compute_hessians(
    objective: Objective, x: Floats, problems: Ints, step_size: float = 1e-5
) -> Floats:
    """Central differences of the exact gradient."""
    dimension = x.shape[1]
    shifted = x[:, None, None, :] + step_size * np.stack([np.eye(dimension), -np.eye(dimension)])
    _, gradient = _evaluate_objective(
        objective, shifted.reshape(-1, dimension), problems.repeat(2 * dimension)
    )
    gradients = gradient.reshape(len(x), 2, dimension, dimension)
    jacobian = (gradients[:, 0] - gradients[:, 1]) / (2 * step_size)
    symmetric: Floats = (jacobian + jacobian.swapaxes(1, 2)) / 2
    return symmetric
