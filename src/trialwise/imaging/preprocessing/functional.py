"""One functional run: slice timing, realignment, coregistration, and a single resampling."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
import pandas as pd
from scipy import linalg, ndimage
from scipy.spatial.transform import Rotation

from trialwise.core.arrays import Bools, Floats, Singles
from trialwise.core.errors import DataError
from trialwise.imaging.files import ImageFile, write_run
from trialwise.imaging.first_level.confounds import MOTION_COLUMNS, compute_framewise_displacement
from trialwise.imaging.grid import Grid
from trialwise.imaging.preprocessing.external_tools import ExternalToolRunner
from trialwise.imaging.preprocessing.normalisation import (
    NormalisedT1,
    ScoredRegistration,
    apply_affine,
    interpolate_trilinear,
    register_with_fallback,
)
from trialwise.imaging.smoothing import Smoother, resample_volume
from trialwise.imaging.template import load_mni_template

MIN_COREGISTRATION_SCORE = 1.3  # an upside-down run scores about 1.2
_PERTURBATION_MM, _HISTOGRAM_BIN_COUNT = 8, 24
_MIN_SIGNAL_FRACTION = 0.2  # of the brain median; mask voxels exceed it in every volume
_MAX_NON_STEADY_STATE_VOLUMES = 10


@dataclass(frozen=True)
class Acquisition:
    path: Path
    tr: float
    slice_axis: int
    slice_times: tuple[float, ...] | None  # in seconds, in the order that the slices are stored
    start_time: float | None  # the slice-timing reference time within each TR, in seconds
    was_corrected: bool = False  # whether the input was already slice-time corrected

    @property
    def is_output_corrected(self) -> bool:
        return self.was_corrected or bool(self.slice_times)


@dataclass(frozen=True, eq=False)
class ResampledRun:
    file: ImageFile  # in MNI space, not yet smoothed
    max_intensity: float
    motion: Floats
    coregistration: ScoredRegistration[Floats]
    reference: Singles  # the first volume, on the template's grid


def resample_to_mni(
    run: Acquisition, t1: NormalisedT1, target: Grid, runner: ExternalToolRunner
) -> ResampledRun:
    source = ImageFile.open(run.path)
    order = [*(axis for axis in range(3) if axis != run.slice_axis), run.slice_axis]
    grid = Grid(tuple(source.grid.shape[k] for k in order), source.grid.affine[:, [*order, 3]])
    volume_maxima = []

    def iterate_transposed_volumes() -> Iterator[Singles]:
        for volume in source.read_volumes():
            volume_maxima.append((volume := np.nan_to_num(volume, posinf=0, neginf=0)).max())
            yield volume.transpose(order)

    write_run(
        grid,
        iterate_transposed_volumes(),
        source.volume_count,
        run.tr,
        runner.directory / "run.nii",
    )
    first_volume = next(ImageFile.open(runner.directory / "run.nii").read_volumes())
    # Realignment precedes slice-timing correction, which interpolates between volumes.
    runner.run_niimath("run.nii", "-moco", "-estimate", "motion.1D")
    ras = grid.to_canonical()
    coregistration = _coregister(ras, grid.reorient(first_volume, ras, ("", "")), t1, runner)

    # ITK displacement field: LPS millimetres, with the components along the fifth axis.
    coordinates = apply_affine(coregistration.result, t1.warp.map_to_native(target))
    field = (coordinates - apply_affine(target.affine, np.indices(target.shape, np.float32))).T * [
        -1,
        -1,
        1,
    ]
    warp = target.create_image(field.transpose(2, 1, 0, 3)[:, :, :, None].astype(np.float32))
    warp.header.set_intent("vector")
    nib.save(warp, runner.directory / "warp.nii")
    np.savetxt(runner.directory / "identity.mat", np.eye(4))
    slice_timing_options = (
        ["-stc", "--slicetiming", ",".join(map(str, run.slice_times)), "-tzero", run.start_time]
        if run.slice_times
        else []
    )
    resampling_options = [
        "-resample",
        runner.write_volume("target.nii", target, np.zeros(target.shape)),
        "-hmc",
        "motion.1D",
    ]
    runner.run_niimath(
        "run.nii",
        *slice_timing_options,
        *resampling_options,
        "-warp",
        "warp.nii",
        "identity.mat",
        "mni.nii",
    )

    reference_indices = apply_affine(
        np.linalg.solve(grid.affine, coregistration.result),
        t1.warp.map_to_native(load_mni_template().grid),
    )
    motion = _convert_motion_parameters(np.loadtxt(runner.directory / "motion.1D", ndmin=2), grid)
    return ResampledRun(
        ImageFile.open(runner.directory / "mni.nii"),
        float(max(volume_maxima)),
        motion,
        coregistration,
        interpolate_trilinear(first_volume, reference_indices),
    )


def _convert_motion_parameters(corrections: Floats, grid: Grid) -> Floats:
    """Realignment parameters: RAS mm, and radians about x, y and then z at the image centre.

    niimath returns corrections in AFNI's convention: roll, pitch and yaw in degrees, and superior,
    left and posterior translations, along the axes of the possibly oblique grid.
    """
    canonical = grid.to_canonical()
    obliquity = Rotation.from_matrix(linalg.polar(canonical.affine[:3, :3])[0])
    rotations = Rotation.from_euler("zxy", corrections[:, :3] * [1, -1, -1], degrees=True).inv()
    translations = -rotations.apply(corrections[:, [4, 5, 3]] * [-1, -1, 1])
    return np.column_stack(
        [obliquity.apply(translations), (obliquity * rotations * obliquity.inv()).as_euler("xyz")]
    )


def _coregister(
    grid: Grid, first_volume: Singles, t1: NormalisedT1, runner: ExternalToolRunner
) -> ScoredRegistration[Floats]:
    """The rigid-body transform from the T1's world coordinates (mm) to the run's."""
    brain = (
        interpolate_trilinear(
            load_mni_template().brain.astype(np.float32), t1.warp.map_to_template(t1.grid)
        )
        > 0.5
    )
    dilated_brain = ndimage.binary_dilation(brain, iterations=3)
    points = t1.grid.to_world(np.argwhere(dilated_brain)).T.astype(np.float32)
    centre = points.mean(axis=1)

    def project_to_rigid(matrix: Floats) -> Floats:
        """Remove the scaling and shear of niimath's affine, by polar decomposition."""
        nearest = matrix.copy()
        nearest[:3, :3] = linalg.polar(matrix[:3, :3])[0]
        nearest[:3, 3] += (matrix - nearest)[:3, :3] @ centre
        return nearest

    def score_coregistration(matrix: Floats) -> float:
        """Mutual information, divided by its mean under translations. 1 for unrelated images."""
        perturbations = _PERTURBATION_MM * np.vstack([np.zeros(3), np.eye(3), -np.eye(3)]).astype(
            np.float32
        )
        coordinates = [
            apply_affine(np.linalg.solve(grid.affine, matrix), points + n[:, None])
            for n in perturbations
        ]
        last_indices = np.array(grid.shape)[:, None] - 1
        in_field_of_view = np.all(
            [((p >= 0) & (p <= last_indices)).all(axis=0) for p in coordinates], axis=0
        )
        if in_field_of_view.mean() < 0.1:
            return 0.0
        information, *perturbed = (
            _compute_mutual_information(
                t1.corrected[dilated_brain][in_field_of_view],
                interpolate_trilinear(first_volume, p[:, in_field_of_view]),
            )
            for p in coordinates
        )
        return information / max(float(np.mean(perturbed)), 1e-3)

    moving = runner.write_volume("first.nii", grid, first_volume)
    stripped = t1.corrected * dilated_brain
    fixed = (
        runner.write_volume("t1.nii", t1.grid, t1.corrected),
        runner.write_volume("t1_brain.nii", t1.grid, stripped),
    )
    methods: dict[str, Callable[[], Any]] = {
        "niimath": lambda: project_to_rigid(runner.register_with_niimath(moving, fixed[0])),
        "niimath on the brain": lambda: project_to_rigid(
            runner.register_with_niimath(moving, fixed[1], registration_options=["-com"])
        ),
        "ANTs": lambda: runner.register_with_ants(
            "Rigid", (t1.grid, stripped), (grid, first_volume)
        ),
    }
    return register_with_fallback(
        "Coregistration to the T1", methods, score_coregistration, MIN_COREGISTRATION_SCORE
    )


def _compute_mutual_information(first: Singles, second: Singles) -> float:
    ranges = [np.percentile(values, [0.5, 99.5]) for values in (first, second)]
    joint = np.histogram2d(first, second, _HISTOGRAM_BIN_COUNT, ranges)[0]
    joint /= joint.sum()
    independent = np.outer(joint.sum(axis=1), joint.sum(axis=0))
    return float(np.sum(joint[joint > 0] * np.log(joint[joint > 0] / independent[joint > 0])))


def write_smoothed_run(
    run: ResampledRun, tr: float, fwhm: float, path: Path
) -> tuple[Bools, pd.DataFrame]:
    """Write the smoothed run. Returns the brain mask and confounds, computed in the same pass."""
    atlas, grid = load_mni_template(), run.file.grid
    brain = (resample_volume(atlas.brain.astype(np.float32), atlas.grid, grid) > 0.5).T
    smoother, min_signal = Smoother.from_fwhm(grid, fwhm), np.full(brain.sum(), np.inf, np.float32)
    global_signal, dvars = [], []

    def iterate_smoothed_volumes() -> Iterator[Singles]:
        previous = None
        for block in run.file.read_blocks(1):
            np.minimum(min_signal, brain_values := block[0][brain], out=min_signal)
            global_signal.append(brain_values.mean(dtype=float))
            dvars.append(
                np.nan if previous is None else np.sqrt(np.square(brain_values - previous).mean())
            )
            previous = brain_values
            yield smoother(block)[0].T

    write_run(
        grid,
        iterate_smoothed_volumes(),
        run.file.volume_count,
        tr,
        path,
        max_value=1.5 * run.max_intensity,
    )
    if not (min_signal > 0).any():
        raise DataError("No brain voxel has signal in every volume.")
    mask = brain.copy()
    mask[brain] = min_signal > _MIN_SIGNAL_FRACTION * np.median(
        min_signal[min_signal > 0.05 * min_signal.max()]
    )
    return mask.T, _build_confounds(run.motion, np.array(global_signal), np.array(dvars, float))


def _build_confounds(motion: Floats, means: Floats, dvars: Floats) -> pd.DataFrame:
    """The confounds table, with fMRIPrep's column names."""
    table = pd.DataFrame(motion, columns=MOTION_COLUMNS).assign(global_signal=means)
    table = table.join(table.diff().add_suffix("_derivative1"))
    table = table.join((table**2).add_suffix("_power2"))
    excess = means - np.median(means)
    is_bright = excess > max(5 * 1.4826 * np.median(np.abs(excess)), 0.01 * np.median(means))
    non_steady_indices = range(int(np.cumprod(is_bright[:_MAX_NON_STEADY_STATE_VOLUMES]).sum()))
    return table.assign(
        framewise_displacement=np.append(np.nan, compute_framewise_displacement(motion)),
        dvars=dvars,
        std_dvars=dvars / max(float(np.nanmedian(dvars)), 1e-30),
        **{f"non_steady_state_outlier{k:02}": 1 * (table.index == k) for k in non_steady_indices},
    )
