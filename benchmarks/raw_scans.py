"""Preprocessing and morphometry against antspyx baselines, on one core each.

python benchmarks/raw_scans.py [VOLUMES]

The T1 is a real head resampled to 1 mm. The BOLD run is simulated from it, at the size of Suzuki's.
"""

import json
import os
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import nibabel as nib
import numpy as np
import psutil
from common import DATA
from scipy import ndimage
from scipy.spatial.transform import Rotation

TR, SHAPE = 2.0, (76, 76, 34)
SLICE_TIMES = np.argsort(np.r_[0:34:2, 1:34:2]) * TR / 34


def write_inputs(directory, volume_count):
    from nilearn import datasets

    for name in ("template", "gm_template", "wm_template"):
        getattr(datasets, f"load_mni152_{name}")(resolution=2).to_filename(
            directory / f"{name}.nii"
        )
    rng = np.random.default_rng(1)
    t1 = nib.load(DATA / "imaging/ixi/nifti/IXI013-HH-1212-T1_ds.nii.gz")  # ANTs registers it
    values = t1.get_fdata(dtype="f4")
    upsampled = ndimage.affine_transform(
        values, [0.5] * 3, output_shape=np.multiply(values.shape, 2)
    ).clip(0)
    nib.save(
        nib.Nifti1Image(upsampled, t1.affine @ np.diag([0.5, 0.5, 0.5, 1])), directory / "t1.nii.gz"
    )

    brain_mask = (
        nib.load(DATA / "imaging/ixi/dlmuse/IXI013-HH-1212-T1_ds_DLMUSE.nii.gz").get_fdata() > 0
    )
    contrast = ndimage.gaussian_filter(
        np.where(brain_mask, 2.5 * values[brain_mask].mean() - values, values / 8), 0.7
    )
    centre = nib.affines.apply_affine(t1.affine, ndimage.center_of_mass(brain_mask))
    affine = nib.affines.from_matvec(np.diag([3.03, 3.03, 3.6]), centre - [113, 113, 55])
    run = []
    for motion in (rng.normal(size=(volume_count, 6)) * np.repeat([0.03, 5e-4], 3)).cumsum(axis=0):
        pose = nib.affines.from_matvec(Rotation.from_rotvec(motion[3:]).as_matrix(), motion[:3] + 2)
        mapping = np.linalg.solve(t1.affine, pose @ affine)
        volume = ndimage.affine_transform(contrast, mapping, output_shape=SHAPE, order=1)
        run.append(np.abs(volume + rng.normal(0, 15, SHAPE)).astype("i2"))
    nib.save(nib.Nifti1Image(np.stack(run, axis=-1), affine), directory / "bold.nii.gz")
    (directory / "bold.json").write_text(
        json.dumps({"RepetitionTime": TR, "SliceTiming": SLICE_TIMES.tolist()})
    )


def run_trialwise_morphometry(directory):
    import trialwise as tw

    tw.morphometry(directory / "t1.nii.gz", out=directory / "grey")


def run_trialwise_preprocessing(directory):
    import trialwise as tw

    tw.preprocess(directory / "bold.nii.gz", t1=directory / "t1.nii.gz", out=directory / "run")


def measure_process(program, name, directory):
    """Seconds, and the peak memory of the process with all its children, in MiB."""
    threads = dict.fromkeys(["ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS", "OPENBLAS_NUM_THREADS"], "1")
    env = os.environ | threads | {"TMPDIR": directory}
    start, peak = time.perf_counter(), 0
    process = psutil.Popen([*program, name, directory], env=env)
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            peak = max(peak, sum(p.memory_info().rss for p in [process, *process.children(True)]))
        time.sleep(0.05)
    assert process.returncode == 0
    return time.perf_counter() - start, peak / 2**20


def main(volume_count):
    from trialwise.imaging.preprocessing.environment import ensure_environment

    programs = {
        "trialwise": [sys.executable, __file__],
        "baseline": [ensure_environment().python, Path(__file__).with_name("antspyx_peer.py")],
    }
    with tempfile.TemporaryDirectory() as directory:
        write_inputs(Path(directory), volume_count)
        for job in ("morphometry", "preprocessing"):
            trialwise_usage, baseline_usage = (
                measure_process(p, f"run_{tool}_{job}", directory) for tool, p in programs.items()
            )
            print(
                f"{job}: trialwise {trialwise_usage[0]:.0f} s, {trialwise_usage[1]:.0f} MiB; "
                f"antspyx {baseline_usage[0]:.0f} s, "
                f"{baseline_usage[1]:.0f} MiB; {baseline_usage[0] / trialwise_usage[0]:.1f} times",
                flush=True,
            )


if __name__ == "__main__":
    if len(sys.argv) == 3:
        globals()[sys.argv[1]](Path(sys.argv[2]))
    else:
        main(int(sys.argv[1]) if sys.argv[1:] else 479)
