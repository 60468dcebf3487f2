"""Normal scores without sampling error, so that a small group has exactly its mean and SD."""

import numpy as np
import pandas as pd
from scipy import special, stats

from trialwise.core.arrays import Floats


def draw_normal_scores(size: int, rng: np.random.Generator) -> Floats:
    return rng.permutation(stats.zscore(special.ndtri((np.arange(size) + 0.5) / size)))


def draw_group_scores(groups: "pd.Series[str]", rng: np.random.Generator) -> "pd.Series[float]":
    return (
        pd.Series(0.0, groups.index)
        .groupby(groups)
        .transform(lambda g: draw_normal_scores(len(g), rng))
    )


def draw_correlated_scores(values: Floats, r: float, rng: np.random.Generator) -> Floats:
    """Scores whose sample correlation with `values` is exactly `r`."""
    standardized, noise = stats.zscore(values), draw_normal_scores(len(values), rng)
    return r * standardized + np.sqrt(1 - r**2) * stats.zscore(
        noise - standardized * (standardized * noise).mean()
    )
