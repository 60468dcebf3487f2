"""Made-up raw scans with a known truth: a head from the template, and runs that move."""

import json
from functools import cache

import nibabel as nib
import numpy as np
from nilearn import datasets
from scipy import ndimage
from scipy.spatial.transform import Rotation

TR, SLICES = 2.0, 34
SLICE_TIMES = np.argsort(np.r_[0:SLICES:2, 1:SLICES:2]) * TR / SLICES


def create_rigid_transform(motion, centre=(0, 0, 0)):
    """From millimetres along, and radians about, x, y and z."""
    turn = Rotation.from_euler("xyz", motion[3:]).as_matrix()
    return nib.affines.from_matvec(turn, motion[:3] + np.subtract(centre, turn @ centre))


POSE = create_rigid_transform(np.array([4, 12, -9, 0.2, -0.05, 0.08])) @ np.diag(
    [0.93, 0.96, 0.9, 1]
)


def transform_to_mni(world, seed=0):
    """Where each point of the head lies in the template: an affine, and a bend of up to 3 mm."""
    points = nib.affines.apply_affine(np.linalg.inv(POSE), world)
    phases = np.random.default_rng(seed).uniform(0, 6, 3)
    return points + 3 * np.sin(np.roll(points, 1, axis=-1) / 35 + phases)


@cache
def _load_tissue_maps():
    loaders = (
        datasets.load_mni152_template,
        datasets.load_mni152_gm_template,
        datasets.load_mni152_wm_template,
    )
    t1, grey, white = (load(resolution=1) for load in loaders)
    grey, white = (np.pad(image.get_fdata(dtype="f4"), 16) for image in (grey, white))
    depth = ndimage.distance_transform_edt(np.pad(t1.get_fdata(), 16)[::2, ::2, ::2] < 0.1) * 2
    affine = t1.affine @ nib.affines.from_matvec(np.eye(3), [-16] * 3)
    grey, white = (ndimage.gaussian_filter(tissue, 0.7)[::2, ::2, ::2] for tissue in (grey, white))
    return grey, white, depth, affine @ np.diag([2, 2, 2, 1])


def simulate_head(world, levels, signal=None, seed=0):
    """At these points, with the levels of fluid, grey matter, white matter and scalp."""
    grey, white, depth, affine = _load_tissue_maps()
    fluid = np.clip((depth == 0) - grey - white, 0, 1)
    head = np.tensordot(levels, [fluid, grey, white, (depth > 6) & (depth < 13)], 1)
    mni_coordinates = transform_to_mni(world, seed)
    indices = nib.affines.apply_affine(np.linalg.inv(affine), mni_coordinates)
    values = ndimage.map_coordinates(
        ndimage.gaussian_filter(head, 0.5), np.moveaxis(indices, -1, 0), order=1
    )
    return values if signal is None else values + signal(mni_coordinates)


def compute_world_coordinates(shape, affine):
    return nib.affines.apply_affine(affine, np.moveaxis(np.indices(shape), 0, -1))


def save_t1(path, rng):
    shape, affine = (90, 110, 96), nib.affines.from_matvec(2 * np.eye(3), [-86, -114, -100])
    world = compute_world_coordinates(shape, affine)
    values = simulate_head(world, [150, 600, 900, 700]) * np.exp(world[..., 1] / 500)
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(np.abs(values + rng.normal(0, 15, shape)).astype("i2"), affine), path)


def save_run(path, rng, motion, course, place, offset=(3, -4, 2, 0.03, 0.02, -0.04)):
    """Oblique interleaved slices. `course(seconds)` is the signal at `place`, in MNI space."""
    shape = (76, 76, SLICES)
    affine = create_rigid_transform(np.array([0, 0, 0, 0.25, 0, 0])) @ nib.affines.from_matvec(
        np.diag([-3.03, 3.03, 3.6]), [115, -118, -62]
    )
    centre = nib.affines.apply_affine(affine, np.subtract(shape, 1) / 2)
    world, volumes = compute_world_coordinates(shape, affine), []
    for k, moved in enumerate(motion):
        heights = course(k * TR + SLICE_TIMES)

        def signal(mni_coordinates, heights=heights):
            return heights * np.exp(-np.square(mni_coordinates - place).sum(axis=-1) / (2 * 5**2))

        still = np.linalg.inv(
            create_rigid_transform(moved, centre) @ create_rigid_transform(np.array(offset))
        )
        values = simulate_head(
            nib.affines.apply_affine(still, world), [1300, 1000, 750, 150], signal
        )
        volumes.append(np.abs(values + rng.normal(0, 10, shape)).astype("i2"))
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(np.stack(volumes, axis=-1), affine), path)
    sidecar = {"RepetitionTime": TR, "SliceTiming": SLICE_TIMES.tolist()}
    path.with_name(path.name.split(".")[0] + ".json").write_text(json.dumps(sidecar))
