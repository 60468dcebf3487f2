"""The MNI template bundled with nilearn: ICBM152 2009a symmetric, skull-stripped."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy import ndimage

from trialwise.core.arrays import Bools, Singles
from trialwise.imaging.grid import Grid
from trialwise.imaging.smoothing import resample_volume

SPACE = "MNI152NLin2009aSym"
XFORM_MNI = 4  # NIFTI_XFORM_MNI_152
_ORIGIN_MM, _EXTENT_MM = np.array([-82, -116, -82]), np.array([164, 200, 174])  # brain + 10 mm


def create_mni_grid(voxel_mm: float) -> Grid:
    """An isotropic grid with a voxel centred on (0, 0, 0)."""
    affine = np.diag([voxel_mm, voxel_mm, voxel_mm, 1.0])
    affine[:3, 3] = np.ceil(_ORIGIN_MM / voxel_mm) * voxel_mm
    shape = (_ORIGIN_MM + _EXTENT_MM - affine[:3, 3]) // voxel_mm + 1
    return Grid(tuple(map(int, shape)), affine, XFORM_MNI)


@dataclass(frozen=True, eq=False)
class Template:
    grid: Grid
    t1: Singles
    grey: Singles
    white: Singles
    brain: Bools


@cache
def load_mni_template() -> Template:
    """The template, resampled to 2 mm."""
    from nilearn import datasets

    grid = create_mni_grid(2)
    loaders = (
        datasets.load_mni152_template,
        datasets.load_mni152_gm_template,
        datasets.load_mni152_wm_template,
    )
    images = (load(resolution=1) for load in loaders)
    t1, grey, white = (
        resample_volume(i.get_fdata(dtype=np.float32), Grid.from_image(i), grid) for i in images
    )
    return Template(grid, t1, grey, white, ndimage.binary_fill_holes(t1 > 0.15))
