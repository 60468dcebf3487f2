"""Rank-normalised split R-hat and bulk ESS (Vehtari et al. 2021), and highest-density intervals.

They give arviz-stats' figures, but for all quantities at once: its loop over quantities costs
more than a small fit. Draws are [quantity, chain, draw].
"""

from functools import lru_cache

import numpy as np
from scipy.special import ndtri

from trialwise.core.arrays import Floats

HDI_MASS = 0.95


def split_chains(draws: Floats) -> Floats:
    half = draws.shape[-1] // 2
    return np.concatenate([draws[..., :half], draws[..., -half:]], axis=-2)


@lru_cache(maxsize=4)
def _tabulate_normal_scores(count: int) -> Floats:
    scores: Floats = ndtri((np.arange(2, 2 * count + 1) / 2 - 3 / 8) / (count + 1 / 4))
    return scores


def _compute_normal_scores(sorted_values: Floats) -> Floats:
    tie_starts = np.flatnonzero(np.diff(sorted_values, prepend=-np.inf))
    tie_counts = np.diff(tie_starts, append=len(sorted_values))
    return np.repeat(
        _tabulate_normal_scores(len(sorted_values))[2 * tie_starts + tie_counts - 1], tie_counts
    )


def _rank_normalize(draws: Floats) -> Floats:
    """The normal scores of the draws, and those of their distances from the median."""
    flat = draws.reshape(len(draws), -1)
    scores, middle = np.empty((2, *flat.shape)), flat.shape[1] // 2
    for k, values in enumerate(flat):
        order = values.argsort()
        sorted_values = values[order]
        scores[0, k, order] = _compute_normal_scores(sorted_values)
        distances = np.abs(sorted_values - (sorted_values[middle - 1] + sorted_values[middle]) / 2)
        merged = distances.argsort(kind="stable")  # quick, since they are two sorted runs
        scores[1, k, order[merged]] = _compute_normal_scores(distances[merged])
    return scores.reshape(2, *draws.shape)


def compute_split_r_hat(draws: Floats) -> Floats:
    """R-hat of chains that are already split, without ranks."""
    length = draws.shape[-1]
    within = draws.var(axis=-1, ddof=1).mean(axis=-1)
    with np.errstate(divide="ignore", invalid="ignore"):
        ratio: Floats = draws.mean(axis=-1).var(axis=-1, ddof=1) / within
    return np.sqrt(ratio + (length - 1) / length)


def compute_split_ess(scores: Floats) -> Floats:
    """The ESS of the mean of chains that are already split."""
    _, chains, length = scores.shape
    means = scores.mean(axis=-1, keepdims=True)
    power = np.abs(np.fft.rfft(scores - means, 2 * length)) ** 2
    covariance = np.fft.irfft(power.mean(axis=1))[:, :length] / length
    within = covariance[:, :1] * length / (length - 1)
    correlation = 1 - (within - covariance) / (covariance[:, :1] + means.var(axis=1, ddof=1))
    correlation[:, 0] = 1
    # Geyer's initial monotone sequence estimator, over sums of pairs of lags.
    count = (length - 1) // 2
    pairs = correlation[:, : 2 * count].reshape(-1, count, 2)
    sums = pairs.sum(axis=-1)
    is_positive = np.logical_and.accumulate(sums > 0, axis=1)
    is_positive[:, -1] = False
    rows, end = np.arange(len(pairs)), is_positive.sum(axis=1)
    last = np.where(sums[rows, end] >= 0, pairs[rows, end, 0], np.maximum(pairs[rows, end, 0], 0))
    autocorrelation_time = (
        2 * (np.minimum.accumulate(sums, axis=1) * is_positive).sum(axis=1) - 1 + last
    )
    ess: Floats = chains * length / np.maximum(autocorrelation_time, 1 / np.log10(chains * length))
    return ess


def compute_ess_and_r_hat(draws: Floats) -> tuple[Floats, Floats]:
    scores, folded = _rank_normalize(split_chains(draws))
    with np.errstate(divide="ignore", invalid="ignore"):
        return compute_split_ess(scores), np.maximum(
            compute_split_r_hat(scores), compute_split_r_hat(folded)
        )


def compute_hdi(draws: Floats) -> tuple[Floats, Floats]:
    """The shortest interval that holds 95% of each quantity's draws."""
    sorted_values = np.sort(draws.reshape(len(draws), -1))
    span = int(HDI_MASS * sorted_values.shape[1])
    rows, low = (
        np.arange(len(draws)),
        (sorted_values[:, span:] - sorted_values[:, :-span]).argmin(axis=1),
    )
    return sorted_values[rows, low], sorted_values[rows, low + span]
