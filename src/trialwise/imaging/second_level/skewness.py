"""Adjusts the t of a mean for skewed errors, under which sign flips reject too often in one tail.

One voxel's skewness is too noisy to use, so it is pooled over the mask. The t is then corrected by
Hall's monotone cubic transformation, which removes the first term of its Edgeworth expansion.
"""

import numpy as np

from trialwise.core.arrays import Floats, Singles
from trialwise.imaging.second_level.statistic import (
    TStatistic,
    compute_unit_residuals,
    compute_upper_tail_p,
    iterate_chunks,
)

_ALPHA = 0.01  # for the test of symmetry. If it is not rejected, sign flips stay exact.


def estimate_skewness(statistic: TStatistic, values: Floats | Singles) -> float:
    """The error skewness pooled over voxels, or 0 if it does not differ significantly from 0."""
    basis, participant_count = statistic.basis, values.shape[1]
    cubes = np.zeros(participant_count)
    for chunk in iterate_chunks(values):
        residuals = compute_unit_residuals(chunk, basis)
        cubes += np.einsum("vp,vp,vp->p", residuals, residuals, residuals)
    # Residuals have unit norm, and fitting shrinks their third moment.
    shrinkage = np.power(np.eye(participant_count) - basis @ basis.T, 3).sum()
    if shrinkage < 1e-6:
        return 0.0
    contributions = cubes / len(values) * statistic.df**1.5 * participant_count / shrinkage
    skewness, standard_error = (
        contributions.mean(),
        contributions.std(ddof=1) / np.sqrt(participant_count),
    )
    is_skewed = (
        2
        * compute_upper_tail_p(np.abs(skewness) / max(standard_error, 1e-12), participant_count - 1)
        < _ALPHA
    )
    return float(skewness) if is_skewed else 0.0


def adjust_t(statistic: TStatistic, t: Floats, skewness: float) -> Floats:
    """Each t shrunk toward 0 where the skewness inflates it, and otherwise unchanged."""
    weights = statistic.weights
    gamma = skewness * np.sum(weights**3) / np.sum(weights**2) ** 1.5
    transformed = t + gamma * t**2 / 3 + gamma**2 * t**3 / 27 + gamma / 6
    return np.clip(transformed, np.minimum(t, 0), np.maximum(t, 0))
