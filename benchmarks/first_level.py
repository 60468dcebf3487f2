"""A first level at the size of Suzuki's, against nilearn: time and peak memory, in new processes.

python benchmarks/first_level.py
"""

import json
import resource
import sys
import tempfile
import time
import warnings
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
from common import run_python

SHAPE, VOLUME_COUNT, RUN_COUNT, REPEAT_COUNT = (76, 76, 34), 479, 2, 2
CONTRASTS = {
    "reward": "pe_reward - pe_neutral",
    "avoidance": "pe_avoidance + pe_neutral",
    "pe_pooled": "(pe_reward + pe_avoidance) / 2",
    "value_pooled": "(value_reward + value_avoidance) / 2",
}


def write_inputs(directory, suffix, dtype):
    import trialwise as tw

    rng, affine = np.random.default_rng(1), np.diag([3.03, 3.03, 3, 1])
    coordinates = np.moveaxis(np.indices(SHAPE), 0, -1) - np.array(SHAPE) / 2
    brain = np.square(coordinates / [25, 31, 20]).sum(axis=-1) < 1
    nib.save(nib.Nifti1Image(brain.astype(np.uint8), affine), directory / "mask.nii.gz")
    simulated = tw.simulate("reversal", "rl4", 1, seed=1)
    for run, signals in tw.signals(simulated.trials, "rl4", simulated.parameters).groupby(
        "session"
    ):
        name, onset = f"sub-1_run-{run}", 6 + np.arange(90) * 10.3 + rng.uniform(0, 3, 90)
        events = signals.drop(columns=["participant", "session"]).assign(
            onset=onset, rt=rng.uniform(0.4, 1.5, 90)
        )
        events["outcome_onset"] = onset + events["rt"] + 3.5
        events.to_csv(directory / f"{name}_events.tsv", sep="\t", index=False)
        np.savetxt(
            directory / f"rp_{name}_bold.txt", rng.normal(0, 3e-4, (VOLUME_COUNT, 6)).cumsum(axis=0)
        )
        noise = rng.standard_normal((VOLUME_COUNT, *SHAPE[::-1]), np.float32).T
        image = nib.Nifti1Image(
            (15 * noise + np.float32(50 + 950 * brain[..., None])).astype(dtype), affine
        )
        image.header["pixdim"][4] = 2
        nib.save(image, directory / f"{name}_bold{suffix}")


def run_trialwise(directory, output_directory):
    from trialwise import first_level

    start = time.perf_counter()
    first_level(
        directory / "sub-*bold.nii*",
        out=output_directory,
        design="glm1",
        mask=directory / "mask.nii.gz",
        workers=1,
    )
    return start


def run_nilearn(directory, output_directory):
    """Uses trialwise's design matrices, and computes the native contrasts only."""
    from nilearn.glm.first_level import FirstLevelModel

    start = time.perf_counter()
    designs = [
        pd.read_csv(file, sep="\t") for file in sorted(directory.glob("trialwise0/*/*design.tsv"))
    ]
    model = FirstLevelModel(mask_img=directory / "mask.nii.gz", smoothing_fwhm=8, noise_model="ar1")
    model.fit(sorted(directory.glob("sub-*bold.nii*")), design_matrices=designs)
    output_directory.mkdir()
    for name, text in CONTRASTS.items():
        maps = model.compute_contrast([text] * RUN_COUNT, output_type="all")
        for kind in ("effect_size", "stat"):
            maps[kind].to_filename(output_directory / f"{name}_{kind}.nii.gz")
    return start


def measure_program(program, directory, output_directory):
    warnings.simplefilter("ignore")
    start = program(Path(directory), Path(directory, output_directory))
    seconds = time.perf_counter() - start
    status = Path("/proc/self/status")  # getrusage would include the parent's peak
    peak = status.read_text().split("VmHWM:")[1].split()[0] if status.exists() else None
    print(
        json.dumps(
            [seconds, int(peak or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss) / 1024]
        )
    )


def main():
    for suffix, dtype in [(".nii", np.int16), (".nii.gz", np.int16), (".nii.gz", np.float32)]:
        with tempfile.TemporaryDirectory() as directory:
            write_inputs(Path(directory), suffix, dtype)
            a, b = (
                np.median(
                    [
                        json.loads(run_python(__file__, name, directory, f"{name}{k}"))
                        for k in range(REPEAT_COUNT)
                    ],
                    axis=0,
                )
                for name in ("trialwise", "nilearn")
            )
            print(
                f"{np.dtype(dtype)} {suffix}: trialwise {a[0]:.2f} s, {a[1]:.0f} MiB; nilearn "
                f"{b[0]:.2f} s, {b[1]:.0f} MiB; {b[0] / a[0]:.1f} times, in {a[1] / b[1]:.0%}"
            )
            if suffix == ".nii":
                for participant_count in (2, 12):
                    for file in Path(directory).glob("*sub-1_*"):
                        for k in range(2, participant_count + 1):
                            if not (
                                link := file.with_name(file.name.replace("sub-1", f"sub-{k}"))
                            ).exists():
                                link.symlink_to(file)
                    seconds, peak = json.loads(
                        run_python(__file__, "trialwise", directory, f"many{participant_count}")
                    )
                    print(f"  {participant_count} people: {seconds:.1f} s, {peak:.0f} MiB")


if __name__ == "__main__":
    main() if len(sys.argv) == 1 else measure_program(
        globals()[f"run_{sys.argv[1]}"], *sys.argv[2:]
    )
