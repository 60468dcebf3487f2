"""Streams a run in blocks of volumes, and keeps the smoothed time series of in-mask voxels."""

from contextlib import closing
from dataclasses import dataclass
from itertools import islice

import numpy as np

from trialwise.core.arrays import Bools, Singles
from trialwise.core.errors import DataError
from trialwise.core.option_syntax import format_option
from trialwise.execution.threads import prefetch_items
from trialwise.imaging.files import ImageFile
from trialwise.imaging.smoothing import Smoother, compute_bounding_box, smooth_volume

_BLOCK_VALUES = 2**19
_MASK_VOLUME_COUNT = 8
_MASKING_THRESHOLD = 0.5  # of the global mean. SPM's 0.8 excludes orbitofrontal cortex.


@dataclass(frozen=True)
class MaskedTimeSeries:
    """Voxels are in the order of `mask`, which is [z, y, x] like the file."""

    values: Singles  # [scan, voxel], with each voxel's mean removed
    means: Singles
    mask: Bools


def read_time_series(file: ImageFile, mask: Bools | None, fwhm: float) -> MaskedTimeSeries:
    with closing(file.read_blocks(1)) as blocks:
        initial_volumes = (block[0] for block in islice(blocks, _MASK_VOLUME_COUNT))
        initial_sum = sum(initial_volumes).T  # type: ignore[union-attr]
    is_nonfinite = ~np.isfinite(initial_sum)
    if mask is None:
        mask = _compute_implicit_mask(
            file, smooth_volume(np.where(is_nonfinite, 0, initial_sum), file.grid, fwhm)
        )
    if (series := _read_masked(file, mask.T, is_nonfinite.T, fwhm)) is None:
        # Exclude a voxel that is ever non-finite from all volumes, or smoothing spreads a spike.
        for block in file.read_blocks(1):
            is_nonfinite |= ~np.isfinite(block[0]).T
        series = _read_masked(file, mask.T, is_nonfinite.T, fwhm)
    if series is None:
        raise DataError(f"{file.path} holds values too large to be a scan.")
    return series


def _compute_implicit_mask(file: ImageFile, volume: Singles) -> Bools:
    if not volume.mean() > 0.5 * np.abs(volume).mean():
        raise DataError(
            f"The brain cannot be found in {file.path}, as its mean is near 0. "
            f"Set {format_option('mask')}."
        )
    return volume > _MASKING_THRESHOLD * volume[volume > volume.mean() / 8].mean()


def _read_masked(
    file: ImageFile, mask: Bools, is_nonfinite: Bools, fwhm: float
) -> MaskedTimeSeries | None:
    """None if a voxel outside `is_nonfinite` has a non-finite value."""
    if not (mask := mask & ~is_nonfinite).any():
        raise DataError(f"In {file.path}, every voxel of the brain is NaN in some volume.")
    box = compute_bounding_box(mask)
    smoother = Smoother.from_fwhm(file.grid, fwhm, box)
    voxel_indices, is_zeroed = np.flatnonzero(mask[box]), is_nonfinite[smoother.support]
    values, row = np.empty((file.volume_count, len(voxel_indices)), np.float32), 0
    has_nonfinite = is_zeroed.any()
    for block in prefetch_items(
        file.read_blocks(max(1, _BLOCK_VALUES // mask.size), smoother.support)
    ):
        if has_nonfinite:
            np.copyto(block, 0, where=is_zeroed)
        with np.errstate(invalid="ignore", over="ignore"):
            smoothed = smoother(block).reshape(len(block), -1)
        smoothed.take(voxel_indices, axis=1, out=values[row : row + len(block)], mode="clip")
        row += len(block)
    # Subtract the first volume, so that the sum is accurate in float32.
    means = values[0].copy()
    with np.errstate(invalid="ignore", over="ignore"):
        values -= means
        offsets = np.full(len(values), 1 / len(values), np.float32) @ values
    if not np.isfinite(offsets).all():
        return None
    values -= offsets
    return MaskedTimeSeries(values, means + offsets, mask)
