"""The family-wise error rate of the default correction, for clusters and for peaks.

python benchmarks/family_wise.py [ANALYSES]
"""

import sys
import tempfile
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
from common import DATA
from scipy import ndimage

import trialwise as tw

PERMUTATION_COUNT = 500  # the error rate does not depend on it


def detect_significance(images, table, seed, **options):
    result = tw.voxelwise(
        images, table, permutations=PERMUTATION_COUNT, seed=seed, workers=1, **options
    )
    return [(result.clusters[name] <= 0.05).any() for name in ("p_fwe", "peak_p_fwe")]


def save_maps(file, maps, affine):
    nib.save(nib.Nifti1Image(np.float32(maps).transpose(1, 2, 3, 0), affine), file)


def print_error_rates(name, outcomes):
    cluster, peak = 100 * np.mean(outcomes, axis=0)
    print(f"{name}: cluster {cluster:.1f}%, peak {peak:.1f}% of {len(outcomes):,}", flush=True)


def main(file, analysis_count):
    rng = np.random.default_rng(1)
    images = [nib.load(path) for path in sorted(DATA.glob("imaging/wager2008/sub-*"))]
    save_maps(file, [image.get_fdata() for image in images], images[0].affine)
    tables = (pd.DataFrame({"group": rng.permutation(30) < 10}) for _ in range(analysis_count))
    print_error_rates(
        "Wager, shuffled into 20 and 10",
        [detect_significance(file, t, k, formula="group") for k, t in enumerate(tables)],
    )

    table = pd.DataFrame({"group": np.repeat(["control", "patient"], [34, 17])})
    for sd in (2, 0.5):
        outcomes = []
        for k in range(analysis_count):
            noise = rng.standard_normal((51, 28, 28, 20), np.float32)
            maps = ndimage.gaussian_filter(noise, (0, 1.3, 1.3, 1.3), mode="wrap")
            maps[34:] *= sd
            save_maps(file, maps, np.diag([3, 3, 3, 1]))
            outcomes.append(detect_significance(file, table, k, formula="group"))
        print_error_rates(f"34 and 17, the smaller with {sd} times the SD", outcomes)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(Path(directory, "maps.nii"), int(sys.argv[1]) if sys.argv[1:] else 1000)
