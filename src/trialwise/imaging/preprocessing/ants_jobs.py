"""ANTs calls on NumPy arrays. `ExternalToolRunner.run_ants` runs this file as a subprocess."""

import os
import sys
import tempfile
from typing import Any

import ants
import numpy as np


def _create_image(values: Any, spacing: Any) -> Any:
    return ants.from_numpy(np.asarray(values, np.float32), spacing=tuple(map(float, spacing)))


def register_affine(transform_type: Any, fixed: Any, moving: Any, spacing: Any) -> Any:
    result = ants.registration(
        _create_image(fixed, spacing[0]), _create_image(moving, spacing[1]), str(transform_type)
    )
    transform = ants.read_transform(result["fwdtransforms"][0])
    origin, *axis_points = (np.array(transform.apply_to_point(p)) for p in 100 * np.eye(4, 3, -1))
    return np.vstack(
        [np.column_stack([*(np.array(axis_points) - origin) / 100, origin]), [0, 0, 0, 1]]
    )


def register_syn(fixed: Any, moving: Any, spacing: Any, metric: Any, iterations: Any) -> Any:
    """SyN displacements [direction, axis, x, y, z] in voxels: fixed to moving, and the inverse."""
    ants.registration(
        _create_image(fixed, spacing),
        _create_image(moving, spacing),
        "SyNOnly",
        outprefix="syn",
        syn_metric=str(metric),
        syn_sampling=2 if metric == "CC" else 32,
        reg_iterations=tuple(map(int, iterations)),
    )
    fields = [ants.image_read(f"syn1{name}.nii.gz").numpy() for name in ("Warp", "InverseWarp")]
    return np.moveaxis(np.array(fields) / spacing.astype(np.float32), -1, 1)


def segment_atropos(image: Any, mask: Any, priors: Any, spacing: Any, prior_weight: Any) -> Any:
    result = ants.atropos(
        _create_image(image, spacing),
        _create_image(mask, spacing),
        i=[_create_image(prior, spacing) for prior in priors],
        m="[0.1,1x1x1]",
        c="[3,0]",
        priorweight=float(prior_weight),
        p="Socrates[0]",  # estimated mixture proportions would suppress the small deep grey class
        r=0,
    )
    return np.array([probability.numpy() for probability in result["probabilityimages"]])


if __name__ == "__main__":
    # ANTs splits its arguments at commas and brackets, so its temporary paths must be relative.
    tempfile.tempdir = os.curdir
    np.save("output.npy", globals()[sys.argv[1]](**np.load("input.npz")))
