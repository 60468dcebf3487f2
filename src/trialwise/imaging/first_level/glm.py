"""Voxelwise GLM by generalised least squares (GLS): AR(1) prewhitening, one rho per voxel.

The AR(1) precision matrix is tridiagonal. So the prewhitened fit is the OLS fit plus a correction
that needs only the residuals' lag-1 products, and no whitened copy of the data.
"""

from typing import NamedTuple

import numpy as np
from scipy import fft

from trialwise.core.arrays import Floats, Singles, compute_orthonormal_basis

AR1_COEFFICIENTS = np.arange(-90, 96) / 100
_CHUNK_VOXELS = 512  # sized to fit in the CPU cache


class ContrastEstimates(NamedTuple):
    effect: Floats  # [contrast, voxel]
    variance: Floats
    df: int


def _sum_adjacent_rows(columns: Floats) -> Floats:
    """Row t of the result is columns[t - 1] + columns[t + 1], zero-padded."""
    padded = np.pad(columns, ((1, 1), (0, 0)))
    return padded[:-2] + padded[2:]


def _sum_diagonals(left: Floats, right: Floats) -> Floats:
    """The sum of each diagonal of left @ right.T by lag, with lags k and -k combined."""
    size = 2 * len(left)
    spectrum = (fft.rfft(left, size, axis=0) * fft.rfft(right, size, axis=0).conj()).real
    sums = 2 * fft.irfft(spectrum.sum(axis=1), size)[: len(left)]
    sums[0] /= 2
    return sums


def compute_expected_autocorrelations(basis: Floats) -> Floats:
    """Expected residual lag-1 autocorrelation at each rho. Its downward bias would inflate t."""
    scan_count, adjacent_sums = len(basis), _sum_adjacent_rows(basis)
    sum_squares = -_sum_diagonals(basis, basis)
    lag_products = _sum_diagonals(basis @ (basis.T @ adjacent_sums) - 2 * adjacent_sums, basis)
    sum_squares[0] += scan_count
    lag_products[1] += 2 * (scan_count - 1)
    powers = AR1_COEFFICIENTS[:, None] ** np.arange(scan_count)
    return np.maximum.accumulate(powers @ lag_products / (2 * powers @ sum_squares))


def _shrink_autocorrelations(autocorrelations: Floats, df: int) -> Floats:
    """Empirical Bayes shrinkage to the run's mean, by the fraction of variance due to sampling."""
    mean, variance = autocorrelations.mean(), autocorrelations.var()
    sampling_variance = np.mean(1 - autocorrelations**2) / df
    return mean + (autocorrelations - mean) * (
        1 - sampling_variance / max(variance, sampling_variance)
    )


def fit_glm(
    series: Singles, design_matrix: Floats, contrasts: Floats, noise: str
) -> ContrastEstimates:
    """`series` is demeaned, [scan, voxel]; `contrasts` is [contrast, column]."""
    basis = compute_orthonormal_basis(design_matrix)
    scan_count, rank = basis.shape
    column_norms = np.linalg.norm(design_matrix, axis=0)
    column_norms[column_norms == 0] = 1
    weights = contrasts / column_norms @ np.linalg.pinv(basis.T @ (design_matrix / column_norms))
    adjacent_sums, basis_endpoints = _sum_adjacent_rows(basis), basis[[0, -1]]

    basis_float32, lag_projector = basis.astype(np.float32), adjacent_sums.T.astype(np.float32)
    voxel_count = series.shape[1]
    ols_coefficients, lag_projections = np.empty((2, voxel_count, rank), np.float32)
    sum_squares, lag_products, *endpoint_rows = np.empty((4, voxel_count))
    for start in range(0, voxel_count, _CHUNK_VOXELS):
        chunk = slice(start, start + _CHUNK_VOXELS)
        coefficients = basis_float32.T @ series[:, chunk]
        residuals = series[:, chunk] - basis_float32 @ coefficients
        ols_coefficients[chunk], lag_projections[chunk] = (
            coefficients.T,
            (lag_projector @ residuals).T,
        )
        sum_squares[chunk] = np.einsum("sv,sv->v", residuals, residuals)
        lag_products[chunk] = np.einsum("sv,sv->v", residuals[1:], residuals[:-1])
        endpoint_rows[0][chunk], endpoint_rows[1][chunk] = residuals[0], residuals[-1]

    expected, observed = (
        AR1_COEFFICIENTS,
        lag_products / np.maximum(sum_squares, 1e-30) * (noise != "ols"),
    )
    if noise == "ar1":
        expected, observed = (
            compute_expected_autocorrelations(basis),
            _shrink_autocorrelations(observed, scan_count - rank),
        )
    rho_index = np.searchsorted((expected[1:] + expected[:-1]) / 2, observed)
    effect, variance = np.empty((2, len(contrasts), voxel_count))
    order = np.argsort(rho_index.astype(np.uint8), kind="stable")
    residual_endpoints, lag_gram, interior_gram = (
        np.column_stack(endpoint_rows),
        basis.T @ adjacent_sums,
        np.eye(rank) - basis_endpoints.T @ basis_endpoints,
    )
    for voxel_indices in np.split(order, np.flatnonzero(np.diff(rho_index[order])) + 1):
        rho = AR1_COEFFICIENTS[rho_index[voxel_indices[0]]]
        covariance = np.linalg.inv(np.eye(rank) - rho * lag_gram + rho**2 * interior_gram)
        score = (
            -rho * lag_projections[voxel_indices]
            - rho**2 * residual_endpoints[voxel_indices] @ basis_endpoints
        )
        gls_correction = score @ covariance
        whitened_rss = (1 + rho**2) * sum_squares[voxel_indices] - 2 * rho * lag_products[
            voxel_indices
        ]
        whitened_rss -= rho**2 * np.square(residual_endpoints[voxel_indices]).sum(
            axis=1
        ) + np.einsum("vc,vc->v", score, gls_correction)
        effect[:, voxel_indices] = weights @ (ols_coefficients[voxel_indices] + gls_correction).T
        contrast_variance = np.einsum("ac,cd,ad->a", weights, covariance, weights)
        variance[:, voxel_indices] = np.outer(
            contrast_variance, np.maximum(whitened_rss, 0) / (scan_count - rank)
        )
    return ContrastEstimates(effect, variance, scan_count - rank)
