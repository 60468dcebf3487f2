"""Pareto-smoothed importance sampling (PSIS; Vehtari et al. 2024), as in R's loo."""

import math

import numpy as np

from trialwise.core.arrays import Floats, log_sum_exp

MAX_PARETO_K = 0.7
_FACTORS_PER_LOG = 8


def compute_tail_length(draw_count: int) -> int:
    return math.ceil(min(0.2 * draw_count, 3 * math.sqrt(draw_count)))


def _compute_mean_log(theta: Floats, x: Floats) -> Floats:
    """The mean of log(1 - theta * x) over x, which is [value, row]. Products save most logs."""
    total, factor = np.zeros(theta.shape), np.empty(theta.shape)
    for start in range(0, len(x), _FACTORS_PER_LOG):
        product = np.ones(theta.shape)
        for values in x[start : start + _FACTORS_PER_LOG]:
            product *= np.subtract(1, np.multiply(theta, values, out=factor), out=factor)
        total += np.log(product)
    return total / len(x)


def psis_smooth_tail(tail: Floats, cutoff: Floats) -> tuple[Floats, Floats]:
    """Smoothed log weights, and each row's Pareto k. `tail` is [row, weight], ascending.

    Fits a generalised Pareto distribution as in Zhang and Stephens (2009). A tail with too many
    ties is unchanged, with k = -inf if its weights are nearly equal, and otherwise k = inf.
    """
    tail_size, max_log_weight = tail.shape[1], tail[:, -1]
    threshold = np.exp(cutoff - max_log_weight)
    x = np.ascontiguousarray(np.exp(tail - max_log_weight[:, None]).T - threshold)
    grid_size = 30 + math.isqrt(tail_size)
    grid = 1 - np.sqrt(grid_size / (np.arange(grid_size)[:, None] + 0.5))
    with np.errstate(all="ignore"):
        theta = 1 / x[-1] + grid / (3 * x[int(tail_size / 4 + 0.5) - 1])
        k = _compute_mean_log(theta, x)
        profile = tail_size * (np.log(-theta / k) - k - 1)
        theta = (theta * np.exp(profile - log_sum_exp(profile, axis=0))).sum(axis=0)
        k = _compute_mean_log(theta, x)
        scale, k = -k / theta, (k * tail_size + 5) / (tail_size + 10)
        quantiles = np.expm1(-k[:, None] * np.log1p(-(np.arange(tail_size) + 0.5) / tail_size))
        smoothed = np.minimum(np.log((scale / k)[:, None] * quantiles + threshold[:, None]), 0)
    is_fitted = np.isfinite(k) & (max_log_weight - cutoff > 1e-12)
    k = np.where(is_fitted, k, np.where(max_log_weight - cutoff < 1, -np.inf, np.inf))
    return np.where(is_fitted[:, None], smoothed + max_log_weight[:, None], tail), k


def psis_smooth_log_weights(log_weights: Floats) -> tuple[Floats, float]:
    """Normalised PSIS weights, and their Pareto k."""
    order = np.argsort(log_weights)[-compute_tail_length(len(log_weights)) - 1 :]
    tail, k = psis_smooth_tail(log_weights[None, order[1:]], log_weights[order[:1]])
    smoothed = log_weights.copy()
    smoothed[order[1:]] = tail[0]
    return np.exp(smoothed - log_sum_exp(smoothed[None])), float(k[0])
