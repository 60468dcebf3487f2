"""Cluster permutations against nilearn's, from files to corrected maps, on one core each.

python benchmarks/permutations.py
"""

import tempfile
import time
import warnings
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
from common import DATA
from nilearn.glm.second_level import non_parametric_inference
from scipy import ndimage
from threadpoolctl import threadpool_limits

import trialwise as tw

PERMUTATION_COUNT, NILEARN_COUNTS = 5000, (20, 220)


def simulate_maps(directory):
    """Suzuki's 80 participants, on the paper's grid."""
    rng, shape = np.random.default_rng(1), (76, 76, 34)
    coordinates = np.moveaxis(np.indices(shape), 0, -1) - np.array(shape) / 2
    brain = np.square(coordinates / [25, 31, 20]).sum(axis=-1) < 1
    for k in range(80):
        values = ndimage.gaussian_filter(rng.normal(size=shape), 1.4) * brain
        nib.save(
            nib.Nifti1Image(np.float32(values), np.diag([3, 3, 3, 1])),
            directory / f"sub-{k}.nii.gz",
        )
    table = pd.DataFrame({"group": rng.permutation(80) < 34, "age": rng.normal(size=80)}) * 1.0
    return [directory / f"sub-{k}.nii.gz" for k in range(80)], table.rename_axis("participant")


def measure_wall_time(function, *arguments, **keywords):
    start = time.perf_counter()
    return function(*arguments, **keywords), time.perf_counter() - start


def compare_with_nilearn(name, files, table, terms):
    """With Student's t, as in nilearn, and for groups also with the default Welch's t."""
    options = {
        "formula": " + ".join(terms) or None,
        "permutations": PERMUTATION_COUNT,
        "workers": 1,
    }
    result, seconds = measure_wall_time(tw.voxelwise, files, table, equal_variances=True, **options)
    design = table[terms].reset_index(drop=True).assign(mean=1.0)
    settings = {
        "design_matrix": design,
        "second_level_contrast": design.columns[0],
        "mask": result.grid.create_image(result.mask.astype(np.uint8)),
        "two_sided_test": result.settings["tail"] == "both",
        "threshold": 0.0005,
        "random_state": 1,
    }
    short_seconds, long_seconds = (
        measure_wall_time(
            non_parametric_inference, list(map(str, files)), n_perm=count, **settings
        )[1]
        for count in NILEARN_COUNTS
    )
    nilearn_seconds = long_seconds + (long_seconds - short_seconds) / (
        NILEARN_COUNTS[1] - NILEARN_COUNTS[0]
    ) * (PERMUTATION_COUNT - NILEARN_COUNTS[1])
    print(f"{name}, {result.mask.sum():,} voxels: nilearn {nilearn_seconds:.0f} s")
    print(f"  trialwise {seconds:.2f} s, {nilearn_seconds / seconds:.0f} times")
    if "group" in terms:
        seconds = measure_wall_time(tw.voxelwise, files, table, **options)[1]
        print(
            f"  with Welch's t, permuted and flipped: {seconds:.2f} s, "
            f"{nilearn_seconds / seconds:.0f} times"
        )


def main():
    wager = DATA / "imaging/wager2008"
    files, table = sorted(wager.glob("sub-*")), pd.read_csv(wager / "participants.tsv", sep="\t")
    tw.voxelwise(files, table, formula="X_RVLPFC", permutations=20)  # imports
    compare_with_nilearn("Wager, one sample", files, table, [])
    compare_with_nilearn("Wager, regression", files, table, ["Y_Reappraisal_Success"])
    with tempfile.TemporaryDirectory() as directory:
        files, table = simulate_maps(Path(directory))
        compare_with_nilearn("80 people, one sample", files, table, [])
        compare_with_nilearn("80 people, two groups", files, table, ["group"])
        compare_with_nilearn("80 people, two groups and age", files, table, ["group", "age"])


if __name__ == "__main__":
    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        main()
