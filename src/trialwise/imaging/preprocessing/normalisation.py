"""Spatial normalisation of a T1 image to MNI space: N4 bias correction, affine and SyN warp."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from trialwise.core.arrays import Floats, Singles
from trialwise.core.errors import DataError
from trialwise.imaging.files import ImageFile
from trialwise.imaging.grid import Grid
from trialwise.imaging.preprocessing.external_tools import ExternalToolRunner
from trialwise.imaging.smoothing import antialias, resample_volume
from trialwise.imaging.template import load_mni_template

MIN_AFFINE_CORRELATION, MIN_WARP_CORRELATION = 0.4, 0.55  # correlations with the template
_MIN_BRAIN_COVERAGE = 0.98
_MAX_VOXEL_SIZE_MM = 3.0
_PLAUSIBLE_SCALES = (0.6, 1.25)  # relative to the template, which is larger than average


class ScoredRegistration[Result](NamedTuple):
    score: float
    method: str
    result: Result


def register_with_fallback[Result](
    step_name: str,
    methods: Mapping[str, Callable[[], Result]],
    score: Callable[[Result], float],
    min_score: float,
) -> ScoredRegistration[Result]:
    """The first of `methods` whose result reaches `min_score`. Registration can fail silently."""
    failures = []
    for method, register in methods.items():
        try:
            if (value := score(result := register())) >= min_score:
                return ScoredRegistration(value, method, result)
            failures.append(f"{method} scored {value:.2f}")
        except DataError as error:
            failures.append(str(error).rstrip("."))
    raise DataError(f"{step_name} failed (minimum score {min_score:g}): {'; '.join(failures)}.")


def apply_affine(matrix: NDArray[Any], points: NDArray[Any]) -> Singles:
    """`points` has shape [3, ...]."""
    linear, translation = matrix[:3, :3].astype(np.float32), matrix[:3, 3].astype(np.float32)
    return np.tensordot(linear, points, 1) + translation.reshape(3, *[1] * (points.ndim - 1))


def interpolate_trilinear(
    volume: NDArray[Any], indices: Singles, mode: str = "constant"
) -> Singles:
    return ndimage.map_coordinates(volume, indices, np.float32, order=1, mode=mode)


@dataclass(frozen=True, eq=False)
class Warp:
    """The deformation between MNI and native space. Displacements are in template voxels."""

    affine: Floats  # from MNI to native world coordinates (mm)
    forward: Singles  # on the template grid; added before `affine`
    inverse: Singles  # on the template grid; added after the inverse of `affine`

    def map_to_native(self, grid: Grid) -> Singles:
        """[axis, x, y, z]: native world coordinates (mm) at each voxel of an MNI-space `grid`."""
        template_affine = load_mni_template().grid.affine
        coordinates = apply_affine(
            np.linalg.solve(template_affine, grid.affine), np.indices(grid.shape, np.float32)
        )
        coordinates += [
            interpolate_trilinear(axis, coordinates, "nearest") for axis in self.forward
        ]
        return apply_affine(self.affine @ template_affine, coordinates)

    def map_to_template(self, grid: Grid) -> Singles:
        """[axis, x, y, z]: template voxel indices at each voxel of a native-space `grid`."""
        mapping = np.linalg.solve(self.affine @ load_mni_template().grid.affine, grid.affine)
        coordinates = apply_affine(mapping, np.indices(grid.shape, np.float32))
        coordinates += [
            interpolate_trilinear(axis, coordinates, "nearest") for axis in self.inverse
        ]
        return coordinates

    def resample_to_template(self, volume: Singles, grid: Grid) -> Singles:
        """A native-space `volume`, resampled to the template grid."""
        target = load_mni_template().grid
        indices = apply_affine(np.linalg.inv(grid.affine), self.map_to_native(target))
        return interpolate_trilinear(antialias(volume, grid, target.voxel_sizes.min()), indices)

    def compute_jacobian_determinant(self) -> Singles:
        """Native volume per unit of template volume, including the affine's determinant."""
        gradients = np.array([np.gradient(axis) for axis in self.forward])
        local = np.linalg.det(
            np.moveaxis(gradients, (0, 1), (-2, -1)) + np.eye(3, dtype=np.float32)
        )
        return local * np.float32(np.linalg.det(self.affine))


@dataclass(frozen=True, eq=False)
class T1Image:
    """A T1 image, reoriented to RAS so that results do not depend on its stored orientation."""

    file: ImageFile
    grid: Grid
    values: Singles

    @classmethod
    def read(cls, path: Path) -> T1Image:
        file = ImageFile.open(path)
        grid = file.grid.to_canonical()
        if (
            grid.voxel_sizes.max() > _MAX_VOXEL_SIZE_MM
            or (grid.voxel_sizes * grid.shape).min() < 90
        ):
            raise DataError(
                f"{path.name} has {grid}. A T1 needs the whole brain, at 3 mm or finer."
            )
        values = np.nan_to_num(
            file.grid.reorient(file.read_volume(), grid, ("", "")), posinf=0, neginf=0
        )
        low, high = np.percentile(values[::2, ::2, ::2], [1, 99])
        if low < -0.1 * high:
            raise DataError(f"{path.name} has many negative values. Give the unprocessed T1.")
        values = values.clip(0)
        if not values.max() > values.min():
            raise DataError(f"{path.name} is blank.")
        return cls(file, grid, np.ascontiguousarray(values))

    def downsample(self, voxel_mm: float) -> tuple[Grid, Singles]:
        """Resample to `voxel_mm`, unless the resolution is already about that or coarser."""
        if self.grid.voxel_sizes.min() > 0.85 * voxel_mm:
            return self.grid, self.values
        coarser = self.grid.rescale(np.maximum(self.grid.voxel_sizes, voxel_mm))
        return coarser, resample_volume(self.values, self.grid, coarser)


@dataclass(frozen=True, eq=False)
class NormalisedT1:
    """The bias-corrected image and its bias field are on `grid`: native space at about 2 mm."""

    grid: Grid
    corrected: Singles
    bias_field: Singles
    warp: Warp
    quality: dict[str, Any]


def _correlate_with_template(aligned: Singles) -> float:
    brain_values = aligned[load_mni_template().brain]
    return (
        float(np.corrcoef(brain_values, load_mni_template().t1[load_mni_template().brain])[0, 1])
        if np.ptp(brain_values)
        else 0.0
    )


def normalise_t1(t1: T1Image, runner: ExternalToolRunner) -> NormalisedT1:
    atlas, (grid, values) = load_mni_template(), t1.downsample(2)
    options = ["-n4", "-iter", "20x20x20", "-field", "bias.nii"]
    runner.run_niimath(runner.write_volume("head.nii", grid, values), *options, "corrected.nii")
    corrected, fixed = (
        runner.read_volume("corrected.nii"),
        runner.write_volume("template.nii", atlas.grid, atlas.t1),
    )

    def score_affine(matrix: Floats) -> float:
        scales = np.linalg.svd(matrix[:3, :3], compute_uv=False)
        low, high = _PLAUSIBLE_SCALES
        is_plausible = np.linalg.det(matrix) > 0 and low < scales.min() < scales.max() < high
        return (
            _correlate_with_template(resample_volume(corrected, grid, atlas.grid, matrix))
            * is_plausible
        )

    methods: dict[str, Callable[[], Any]] = {
        "niimath": lambda: runner.register_with_niimath("corrected.nii", fixed),
        "niimath without the neck": lambda: runner.register_with_niimath(
            "corrected.nii", fixed, ["-robustfov"], ["-com"]
        ),
        "ANTs": lambda: runner.register_with_ants(
            "Affine", (atlas.grid, atlas.t1), (grid, corrected)
        ),
    }
    affine = register_with_fallback(
        "The affine registration", methods, score_affine, MIN_AFFINE_CORRELATION
    )
    field_of_view = resample_volume(
        np.ones(grid.shape, np.float32), grid, atlas.grid, affine.result
    )
    if (coverage := field_of_view[atlas.brain].mean()) < _MIN_BRAIN_COVERAGE:
        raise DataError(f"The field of view covers only {coverage:.0%} of the brain.")

    # Skull-strip the image, since the template is skull-stripped.
    brain = resample_volume(corrected, grid, atlas.grid, affine.result) * ndimage.binary_dilation(
        atlas.brain
    )

    def estimate_warp(metric: str) -> Warp:
        images = {"fixed": atlas.t1, "moving": brain, "spacing": atlas.grid.voxel_sizes}
        return Warp(
            affine.result,
            *runner.run_ants("register_syn", **images, metric=metric, iterations=(25, 12, 0)),
        )

    def score_warp(warp: Warp) -> float:
        return _correlate_with_template(warp.resample_to_template(corrected, grid)) * bool(
            warp.compute_jacobian_determinant()[atlas.brain].min() > 0
        )

    methods = {
        "correlation": lambda: estimate_warp("CC"),
        "mutual information": lambda: estimate_warp("mattes"),
    }
    warp = register_with_fallback("The warp", methods, score_warp, MIN_WARP_CORRELATION)
    quality = {
        "affine_fit": affine.score,
        "fit": warp.score,
        "route": f"{affine.method}, {warp.method}",
    }
    return NormalisedT1(grid, corrected, runner.read_volume("bias.nii"), warp.result, quality)
