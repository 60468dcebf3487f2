"""The t statistic of a contrast, with a variance for each group as in Welch's test."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import linalg, special

from trialwise.core.arrays import Floats, Ints, Singles, compute_orthonormal_basis

_CHUNK_SIZE = 2**17  # values per chunk, to fit the CPU cache


class Estimates(NamedTuple):
    effect: Floats
    t: Floats
    df: Floats


def compute_upper_tail_p(t: Floats, df: Floats | float) -> Floats:
    return special.stdtr(df, -t)


def compute_critical_t(p: Floats | float, df: Floats | float) -> Floats:
    """The t whose upper-tail probability is `p`."""
    return -special.stdtrit(df, p)


def convert_t_to_z(t: Floats, df: Floats | float) -> Floats:
    tail = np.maximum(compute_upper_tail_p(np.abs(t), df), np.finfo(float).tiny)
    return -np.sign(t) * special.ndtri(tail)


class TStatistic:
    """A least-squares effect over its standard error, with Satterthwaite's degrees of freedom.

    With one variance group this is Student's t, and with two groups and no covariates Welch's.
    """

    def __init__(self, design_matrix: Floats, contrast: Floats, variance_groups: Ints) -> None:
        norms = np.linalg.norm(design_matrix, axis=0)
        design_matrix, contrast = design_matrix / norms, contrast / norms
        self.basis = compute_orthonormal_basis(design_matrix)
        self.weights: Floats = contrast @ np.linalg.pinv(design_matrix)  # per participant
        self.nuisance = compute_orthonormal_basis(design_matrix @ linalg.null_space(contrast[None]))
        self.group_indicators: Floats = np.eye(variance_groups.max() + 1)[variance_groups]
        self.group_df: Floats = (1 - np.square(self.basis).sum(axis=1)) @ self.group_indicators
        self.variance_weights: Floats = (
            np.square(self.weights) @ self.group_indicators / self.group_df
        )
        self.df = len(design_matrix) - self.basis.shape[1]  # upper bound of Satterthwaite's

    @property
    def tests_mean(self) -> bool:
        """Whether adding a constant changes the effect, so that permutation cannot test it."""
        return bool(abs(self.weights.sum()) > 1e-8 * np.abs(self.weights).sum())

    def __call__(self, values: Floats | Singles) -> Estimates:
        """`values` is [voxel, participant]."""
        chunk_results = []
        for chunk in iterate_chunks(values):
            variance_components = np.square(compute_residuals(chunk, self.basis)) @ (
                self.group_indicators * self.variance_weights
            )
            effect, variance = chunk @ self.weights, variance_components.sum(axis=1)
            with np.errstate(divide="ignore", invalid="ignore"):
                df = 1 / (np.square(variance_components / variance[:, None]) @ (1 / self.group_df))
                chunk_results.append(
                    [effect, effect / np.sqrt(variance), np.where(variance, df, self.df)]
                )
        return Estimates(*np.concatenate(chunk_results, axis=1))


def compute_robust_estimates(statistic: TStatistic, values: Floats) -> Estimates:
    """HC2 standard errors and Bell-McCaffrey degrees of freedom; `values` is [voxel, participant].

    They allow heteroscedasticity in a covariate, and limit the influence of high-leverage points.
    """
    projection = np.eye(len(statistic.basis)) - statistic.basis @ statistic.basis.T
    weights = np.square(statistic.weights) / np.maximum(np.diag(projection), 1e-10)
    df = (weights @ np.diag(projection)) ** 2 / (weights @ np.square(projection) @ weights)
    effect = values @ statistic.weights
    t = effect / np.sqrt(np.square(values @ projection) @ weights)
    return Estimates(effect, t, np.full(len(t), df))


def iterate_chunks(values: Floats | Singles) -> Iterator[Floats]:
    return (part.astype(float) for part in np.array_split(values, values.size // _CHUNK_SIZE + 1))


def compute_residuals(values: Floats, basis: Floats) -> Floats:
    return values - (values @ basis) @ basis.T


def compute_unit_residuals(values: Floats | Singles, basis: Floats) -> Singles:
    """Residuals with unit norm at each voxel; NaN where they are only rounding error."""
    chunk_results = []
    for chunk in iterate_chunks(values):
        chunk_residuals = compute_residuals(chunk, basis)
        residual_norm, data_norm = (
            np.sqrt(np.einsum("vp,vp->v", a, a)) for a in (chunk_residuals, chunk)
        )
        chunk_results.append(
            (
                chunk_residuals
                / np.where(residual_norm > 1e-6 * data_norm, residual_norm, np.nan)[:, None]
            ).astype(np.float32)
        )
    return np.concatenate(chunk_results)
