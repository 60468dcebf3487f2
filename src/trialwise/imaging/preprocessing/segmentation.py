"""Tissue segmentation of a T1 image into CSF, grey and white matter, with ANTs Atropos."""

from dataclasses import dataclass

import numpy as np

from trialwise.core.arrays import Bools, Singles
from trialwise.imaging.grid import Grid
from trialwise.imaging.preprocessing.external_tools import ExternalToolRunner
from trialwise.imaging.preprocessing.normalisation import (
    NormalisedT1,
    T1Image,
    apply_affine,
    interpolate_trilinear,
)
from trialwise.imaging.smoothing import compute_bounding_box, resample_volume
from trialwise.imaging.template import load_mni_template

TISSUES = ("csf", "grey_matter", "white_matter")
_PRIOR_WEIGHT, _MIN_PRIOR = 0.25, 0.01
_CSF_PRIOR_ODDS = 0.2  # CSF's wide intensity distribution would otherwise absorb the cortical edge
# This superellipsoid contains the basal ganglia and thalamus, and excludes the insula.
_DEEP_GREY_CENTRE, _DEEP_GREY_HALF_WIDTHS = np.array([0, -5, 6]), np.array([36, 34, 19])


@dataclass(frozen=True, eq=False)
class Segmentation:
    grid: Grid  # native space, cropped to the brain
    intracranial_mask: Bools
    probabilities: Singles  # [tissue, x, y, z]

    def compute_volumes(self) -> dict[str, float]:
        voxel_ml = self.grid.voxel_mm3 / 1000
        sums = self.probabilities.sum(axis=(1, 2, 3), dtype=float) * voxel_ml
        tissue_volumes = dict(zip((f"{name}_ml" for name in TISSUES), sums, strict=True))
        return tissue_volumes | {"intracranial_ml": self.intracranial_mask.sum() * voxel_ml}


def _compute_deep_grey_weight() -> Singles:
    grid = load_mni_template().grid
    world = np.moveaxis(apply_affine(grid.affine, np.indices(grid.shape, np.float32)), 0, -1)
    distance = (((world - _DEEP_GREY_CENTRE) / _DEEP_GREY_HALF_WIDTHS) ** 4).sum(axis=-1) ** 0.25
    return np.clip((1.05 - distance) / 0.1, 0, 1).astype(np.float32)


def _compute_tissue_priors(grey: Singles, white: Singles, deep: Singles) -> Singles:
    """Tissue probability maps for CSF, cortex, white matter and deep grey matter.

    The putamen is almost as bright as white matter, so it needs a separate class and a sharper
    prior. The template's intensity-based map gives it a grey-matter probability of only about 0.6.
    """
    csf = np.clip(1 - grey - white, 0, 1)
    sharpened_grey = deep * np.clip((grey - 0.15) / 0.35, 0, 1) + (1 - deep) * grey
    non_grey_scale = (1 - sharpened_grey) / np.maximum(csf + white, 1e-3)
    odds = np.array([csf * non_grey_scale, sharpened_grey, white * non_grey_scale]) + _MIN_PRIOR
    odds[0] *= deep + (1 - deep) * _CSF_PRIOR_ODDS
    odds **= 1 + 2 * deep
    priors = np.array([odds[0], odds[1] * (1 - deep), odds[2], odds[1] * deep])
    return priors / priors.sum(axis=0)


def segment_tissues(
    t1: T1Image, normalised: NormalisedT1, runner: ExternalToolRunner
) -> Segmentation:
    """Segment at 1 mm, or at the native resolution if that is coarser."""
    atlas, (full_grid, values) = load_mni_template(), t1.downsample(1)
    brain = atlas.brain.astype(np.float32)
    coarse_mask = (
        interpolate_trilinear(brain, normalised.warp.map_to_template(normalised.grid)) > 0.01
    )
    box = compute_bounding_box(normalised.grid.resample_nearest(coarse_mask, full_grid))
    grid = full_grid.crop(box)
    template_indices = normalised.warp.map_to_template(grid)
    mask = interpolate_trilinear(brain, template_indices) > 0.5
    grey, white, deep = (
        interpolate_trilinear(volume, template_indices)
        for volume in (atlas.grey, atlas.white, _compute_deep_grey_weight())
    )

    # Whole-head N4 also removes the contrast between deep grey and white matter.
    bias = resample_volume(normalised.bias_field, normalised.grid, grid)
    corrected_file = runner.write_volume(
        "brain.nii", grid, values[box] / np.where(bias > 0, bias, 1)
    )
    weight_file = runner.write_volume("white.nii", grid, mask & (white > 0.7))
    shrink_factor = max(1, round(4 / grid.voxel_sizes.mean()))
    options = [
        "-weight",
        weight_file,
        "-shrink",
        shrink_factor,
        "-bspline",
        200,
        "-iter",
        "30x30x30",
    ]
    runner.run_niimath(corrected_file, "-n4", *options, "brain_corrected.nii")
    csf, cortex, white, nuclei = mask * runner.run_ants(
        "segment_atropos",
        image=runner.read_volume("brain_corrected.nii"),
        mask=mask,
        priors=_compute_tissue_priors(grey, white, deep) * mask,
        spacing=grid.voxel_sizes,
        prior_weight=_PRIOR_WEIGHT,
    )
    return Segmentation(grid, mask, np.nan_to_num(np.array([csf, cortex + nuclei, white])))
