"""Morphometry of ten real T1s against an independent segmentation, and with simulated atrophy.

python benchmarks/ten_heads.py [DIRECTORY]

It exits with an error if a check fails. The results are kept in DIRECTORY, if given.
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

IXI = DATA / "imaging/ixi"
T1_FILES = sorted(IXI.glob("nifti/*.nii.gz"))
STRIATUM, CSF = [36, 37, 57, 58], [1, 4, 11, 49, 50, 51, 52]
# The labels to erode, all on the left, and a small volume around them.
ATROPHY_REGIONS = {
    "caudate": ([37], (-13, 10, 11, 12)),
    "orbitofrontal": ([125, 141, 147], (-8, 38, -20, 16)),
}


def load_labels(t1_file):
    return nib.load(IXI / "dlmuse" / t1_file.name.replace(".nii", "_DLMUSE.nii")).get_fdata()


def load_map(result, row, kind="modulated"):
    return nib.load(result.folder / result.volumes[kind][row])


def report_check(description, passed):
    print(("ok      " if passed else "MISSED  ") + description, flush=True)
    return bool(passed)


def check_agreement(result):
    actual, expected = result.volumes, pd.read_csv(IXI / "dlmuse/IXI_dlmuse.csv")
    yield report_check(f"{len(actual)} of 10 pass", len(actual) == 10)
    ratio = actual["intracranial_ml"] * 1000 / expected["702"]
    yield report_check(
        f"intracranial volume: {ratio.min():.3f} to {ratio.max():.3f} of theirs",
        (ratio - 1).abs().max() < 0.1,
    )
    grey = actual["grey_matter_ml"]
    r, ratio = grey.corr(expected["601"]), (grey * 1000 / expected["601"]).mean()
    yield report_check(f"grey matter: r = {r:.3f}, and {ratio:.2f} of theirs", r >= 0.9)
    tissues = [nib.load(file).get_fdata() for file in sorted(result.folder.glob("*/*tissues*"))]
    min_grey_fraction = min(
        (item[np.isin(load_labels(h), STRIATUM)] == 2).mean()
        for item, h in zip(tissues, T1_FILES, strict=True)
    )
    yield report_check(
        f"caudate and putamen: at least {min_grey_fraction:.0%} grey", min_grey_fraction >= 0.8
    )
    max_error = max(
        abs(load_map(result, k).get_fdata().sum() * 0.008 / grey[k] - 1) for k in range(10)
    )
    yield report_check(f"modulation conserves grey matter to {max_error:.2%}", max_error < 0.02)


def check_orientation(result, reoriented):
    names = ["grey_matter_ml", "white_matter_ml", "intracranial_ml"]
    max_error = (reoriented.volumes[names].iloc[0] / result.volumes[names].iloc[0] - 1).abs().max()
    first, second = (load_map(item, 0).get_fdata() for item in (result, reoriented))
    correlation, mirrored_correlation = (
        np.corrcoef(first.ravel(), item.ravel())[0, 1] for item in (second, second[::-1])
    )
    description = (
        f"turned: volumes within {max_error:.2%}; r = {correlation:.3f}, "
        f"or {mirrored_correlation:.2f} if mirrored"
    )
    yield report_check(description, max_error < 0.02 and correlation > mirrored_correlation)


def simulate_atrophy(t1_file, fraction, path):
    """Erode `fraction` of each structure to CSF, from its surface. Returns the loss in ml."""
    image, labels, lost_ml = nib.load(t1_file), load_labels(t1_file), {}
    values = image.get_fdata(dtype="f4")
    depth = ndimage.distance_transform_edt(~np.isin(labels, [0, *CSF]))
    for name, (codes, _) in ATROPHY_REGIONS.items():
        indices = np.flatnonzero(np.isin(labels, codes))
        removed = indices[
            np.argsort(depth.flat[indices], kind="stable")[: round(fraction * len(indices))]
        ]
        values.flat[removed] = np.median(values[np.isin(labels, [51, 52])])
        lost_ml[name] = len(removed) * 0.008
    if not path.exists():
        nib.save(nib.Nifti1Image(values, image.affine), path)
    return lost_ml


def check_atrophy(result, atrophied, participants, lost_ml):
    areas = {name: sphere for name, (_, sphere) in ATROPHY_REGIONS.items()}
    options = {"formula": "w + intracranial_ml", "adjust": False, "small_volumes": areas}
    before, after = (
        tw.voxelwise(item, participants, forming_p=0.005, **options) for item in (result, atrophied)
    )
    change = np.mean(
        [load_map(result, k).get_fdata() - load_map(atrophied, k).get_fdata() for k in range(10)],
        axis=0,
    )
    world = nib.affines.apply_affine(
        after.grid.affine, np.moveaxis(np.indices(change.shape), 0, -1)
    )
    for name, (*centre, radius) in areas.items():
        null_peak, peak = (
            item.small_volumes.set_index("volume").loc[[name]].iloc[0] for item in (before, after)
        )
        is_near = np.linalg.norm(world - centre, axis=-1) < radius + 12
        recovered_fraction = change[is_near].sum() * 0.008 / lost_ml[name].mean()
        yield report_check(
            f"atrophy in the left {name}: corrected p = {peak.peak_p_fwe:.4f} at ({peak.x:g}, "
            f"{peak.y:g}, {peak.z:g}), against {null_peak.peak_p_fwe:.2f} without; "
            f"{recovered_fraction:.0%} of the "
            "planted loss is measured",
            peak.peak_p_fwe < 0.05 and peak.x < 0,
        )


def main(directory):
    (directory / "inputs").mkdir(parents=True, exist_ok=True)
    result = tw.morphometry(T1_FILES, out=directory / "heads")
    checks = list(check_agreement(result))

    w = np.random.default_rng(0).permutation(np.linspace(0, 1, 10))
    participants = pd.DataFrame({"image": [t1_file.name for t1_file in T1_FILES], "w": w})
    atrophied_files = [directory / "inputs" / t1_file.name for t1_file in T1_FILES]
    lost_ml = pd.DataFrame(
        map(simulate_atrophy, T1_FILES, 0.5 * (1 - w), atrophied_files, strict=True)
    )
    checks += check_atrophy(
        result, tw.morphometry(atrophied_files, out=directory / "shrunk"), participants, lost_ml
    )

    if not (reoriented := directory / "inputs/turned.nii").exists():
        image = nib.load(T1_FILES[0])
        image = nib.Nifti1Image(image.get_fdata(dtype="f4"), image.affine)
        nib.save(image.as_reoriented([[1, -1], [2, 1], [0, -1]]), reoriented)
    checks += check_orientation(result, tw.morphometry(reoriented, out=directory / "turned"))
    return not all(checks)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(sys.argv[1] if sys.argv[1:] else scratch)))
