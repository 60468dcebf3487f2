"""Separable Gaussian smoothing, as a matrix product along each axis."""

from dataclasses import dataclass

import numpy as np
from scipy.ndimage import affine_transform, gaussian_filter1d

from trialwise.core.arrays import Bools, Floats, Singles
from trialwise.imaging.grid import Grid

_FWHM_PER_SD = np.sqrt(8 * np.log(2))


def compute_bounding_box(mask: Bools) -> tuple[slice, ...]:
    reduced_axes = ((1, 2), (0, 2), (0, 1))
    nonzero = (np.flatnonzero(mask.any(axis=axes)) for axes in reduced_axes)
    return tuple(slice(indices[0], indices[-1] + 1) for indices in nonzero)


@dataclass(frozen=True)
class Smoother:
    """Maps blocks [volume, z, y, x] cropped to `support` to smoothed blocks cropped to `box`."""

    kernels: list[Singles]
    support: tuple[slice, ...]
    is_identity: bool

    @classmethod
    def from_fwhm(
        cls, grid: Grid, fwhm: float, box: tuple[slice, ...] = (slice(None),) * 3
    ) -> Smoother:
        kernels, support = [], []
        for length, size, output_slice in zip(
            grid.shape[::-1], grid.voxel_sizes[::-1], box, strict=True
        ):
            sd = max(fwhm / _FWHM_PER_SD / size, 1e-3)
            kernel = gaussian_filter1d(np.eye(length), sd, axis=0)[output_slice]
            nonzero = np.flatnonzero(kernel.any(axis=0))
            support.append(slice(nonzero[0], nonzero[-1] + 1))
            kernels.append(np.ascontiguousarray(kernel[:, support[-1]], np.float32))
        return cls(kernels, tuple(support), not fwhm)

    def __call__(self, block: Singles) -> Singles:
        if self.is_identity:
            return block
        z, y, x = self.kernels
        volume_count, slice_count, row_count, column_count = block.shape
        block = (block.reshape(-1, column_count) @ x.T).reshape(-1, row_count, len(x))
        block = z @ (y @ block).reshape(volume_count, slice_count, -1)
        return block.reshape(volume_count, len(z), len(y), len(x))


def smooth_volume(volume: Singles, grid: Grid, fwhm: float) -> Singles:
    return Smoother.from_fwhm(grid, fwhm)(np.ascontiguousarray(volume.T[None], np.float32))[0].T


def antialias(volume: Singles, grid: Grid, voxel_mm: float) -> Singles:
    """Low-pass filter `volume` before downsampling it to a spacing of `voxel_mm`."""
    fwhm = np.sqrt(max(voxel_mm**2 - grid.voxel_sizes.min() ** 2, 0))
    return smooth_volume(volume, grid, fwhm) if fwhm > 0.1 else volume


def resample_volume(
    volume: Singles, grid: Grid, target: Grid, transform: Floats | None = None
) -> Singles:
    """Trilinear resampling. `transform` maps world coordinates from `target` to `grid`."""
    target_affine = target.affine if transform is None else transform @ target.affine
    return affine_transform(
        antialias(volume, grid, target.voxel_sizes.min()),
        np.linalg.solve(grid.affine, target_affine).round(9),
        output_shape=target.shape,
        order=1,
    )
