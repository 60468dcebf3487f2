"""Family-wise error (FWE) p values from random field theory (RFT), by SPM12's conventions.

Worsley et al. 1996 (Human Brain Mapping 4:58) give the resel counts and Euler characteristic (EC)
densities, Friston et al. 1994 (1:210) the cluster extents, and Kiebel et al. 1999 (NeuroImage
10:756) the smoothness.
"""

from dataclasses import dataclass
from itertools import combinations, product

import numpy as np
from scipy import special

from trialwise.core.arrays import Bools, Floats, Ints, Singles
from trialwise.core.errors import DataError
from trialwise.core.option_syntax import format_option
from trialwise.imaging.second_level.statistic import compute_critical_t, compute_upper_tail_p

_UNIT_FWHM_ROUGHNESS = 4 * np.log(2)
_MIN_EC_DENSITY = np.finfo(float).eps
_CHUNK_SIZE = 2048


def estimate_smoothness(residuals: Singles, mask: Bools) -> Floats:
    """The FWHM along each axis, in voxels, from unit-norm `residuals` [voxel, participant]."""
    axes = [axis for axis in range(3) if mask.shape[axis] > 1]
    row = np.full(mask.shape, -1)
    row[mask] = range(len(residuals))
    row = np.pad(row, (0, 1), mode="edge")  # as in SPM, the gradient at the last slice is 0

    def get_neighbour_rows(offset: tuple[int, ...]) -> Ints:
        return row[tuple(slice(k, k + n) for k, n in zip(offset, mask.shape, strict=True))][mask]

    is_interior = np.all(
        [get_neighbour_rows(offset) >= 0 for offset in product((0, 1), repeat=3)], axis=0
    )
    interior_rows = np.flatnonzero(is_interior)
    neighbour_rows = np.array(
        [get_neighbour_rows(tuple(np.eye(3, dtype=int)[axis]))[is_interior] for axis in axes]
    )
    resel_density, axis_roughness = 0.0, np.zeros(len(axes))
    for start in range(0, len(interior_rows), _CHUNK_SIZE):
        chunk = slice(start, start + _CHUNK_SIZE)
        gradients = residuals[neighbour_rows[:, chunk].T] - residuals[interior_rows[chunk], None]
        roughness = (gradients @ gradients.swapaxes(1, 2)).astype(float) / _UNIT_FWHM_ROUGHNESS
        resel_density += np.sqrt(np.maximum(np.linalg.det(roughness), 0)).sum()
        axis_roughness += np.sqrt(np.einsum("vaa->va", roughness)).sum(axis=0)
    if not (axes and resel_density > 0):
        raise DataError(
            "The mask has too few interior voxels to estimate smoothness. Use "
            f"{format_option('correction', 'permutation')}."
        )
    fwhm = np.ones(3)
    fwhm[axes] = (axis_roughness.prod() * len(interior_rows) / resel_density) ** (
        1 / len(axes)
    ) / axis_roughness
    return fwhm


def count_resels(mask: Bools, fwhm: Floats) -> Floats:
    """Resel counts in 0 to 3 dimensions, from the mask's points, edges, faces and cubes."""
    spans = [span for size in range(4) for span in combinations(range(3), size)]
    counts = np.zeros(4)
    for span in spans:
        cells = mask
        for axis in span:
            cells = np.delete(cells, 0, axis) & np.delete(cells, -1, axis)
        for face in (face for face in spans if set(face) <= set(span)):
            sign = (-1) ** (len(span) - len(face))
            counts[len(face)] += sign * np.count_nonzero(cells) / fwhm[list(face)].prod()
    return counts


@dataclass(frozen=True)
class RandomField:
    """A t field over a search volume."""

    resels: Floats
    voxel_count: int
    df: float

    def compute_ec_densities(self, t: Floats) -> Floats:
        """EC densities of the excursion set above `t`, per resel, in 0 to 3 dimensions."""
        df = self.df
        decay = np.exp((1 - df) / 2 * np.log1p(t**2 / df))
        ratio = np.exp(special.gammaln((df + 1) / 2) - special.gammaln(df / 2)) / np.sqrt(df / 2)
        shapes = [decay, decay * ratio * t, decay * ((df - 1) / df * t**2 - 1)]
        scales = [_UNIT_FWHM_ROUGHNESS ** (d / 2) / (2 * np.pi) ** ((d + 1) / 2) for d in (1, 2, 3)]
        return np.array(
            [compute_upper_tail_p(t, df), *(a * b for a, b in zip(scales, shapes, strict=True))]
        )

    def compute_expected_ec(self, t: Floats) -> Floats:
        return self.resels @ np.maximum(self.compute_ec_densities(t), _MIN_EC_DENSITY)

    def compute_peak_p(self, t: Floats) -> Floats:
        """Peak-level FWE p: min(RFT, Bonferroni), and at least the uncorrected p."""
        uncorrected_p = compute_upper_tail_p(t, self.df)
        return np.clip(
            -np.expm1(-self.compute_expected_ec(t)),
            uncorrected_p,
            np.minimum(uncorrected_p * self.voxel_count, 1),
        )

    def compute_height_threshold(self, alpha: float) -> float:
        """The t whose peak-level FWE p is `alpha`, or the Bonferroni threshold if that is lower."""
        from scipy.optimize import brentq

        low, high = compute_critical_t(np.array([alpha, alpha / self.voxel_count]), self.df)

        def compute_excess_ec(t: float) -> float:
            return float(self.compute_expected_ec(np.array(t))) + np.log1p(-alpha)

        return float(
            high
            if compute_excess_ec(high) >= 0
            else low
            if compute_excess_ec(low) <= 0
            else brentq(compute_excess_ec, low, high)
        )

    def compute_extent_p(self, resels: Floats, forming_t: float) -> Floats:
        """The uncorrected probability that a cluster's extent is at least `resels`."""
        dimensions = np.flatnonzero(self.resels).max()
        if not dimensions:
            return np.ones_like(resels)
        densities = np.maximum(self.compute_ec_densities(np.array(forming_t)), _MIN_EC_DENSITY)
        expected_extent = densities[0] / densities[dimensions]
        return np.exp(
            -((special.gamma(dimensions / 2 + 1) * resels / expected_extent) ** (2 / dimensions))
        )

    def compute_cluster_p(self, resels: Floats, forming_t: float) -> Floats:
        expected = self.compute_expected_ec(np.array(forming_t)) * self.compute_extent_p(
            resels, forming_t
        )
        return -np.expm1(-expected)


@dataclass(frozen=True)
class RandomFieldCorrection:
    """Peak heights are one-sided p values, since Welch's degrees of freedom vary by voxel."""

    field: RandomField
    voxels_per_resel: float
    forming_p: float

    def correct_peak_p(self, p: Floats) -> Floats:
        return self.field.compute_peak_p(compute_critical_t(np.maximum(p, 1e-100), self.field.df))

    def compute_cluster_p(self, cluster_sizes: Ints) -> Floats:
        forming_t = float(compute_critical_t(self.forming_p, self.field.df))
        return self.field.compute_cluster_p(cluster_sizes / self.voxels_per_resel, forming_t)

    def compute_peak_threshold(self, alpha: float) -> float:
        return float(
            compute_upper_tail_p(
                np.array(self.field.compute_height_threshold(alpha)), self.field.df
            )
        )
