"""Made-up maps and scans. Signals are convolved by nilearn, so that they owe nothing to ours."""

import json

import nibabel as nib
import numpy as np
import pandas as pd
from nilearn.glm.first_level import compute_regressor
from scipy import ndimage

SHAPE, TR = (14, 16, 12), 2.0
AFFINE = np.array([[-4.0, 0, 0, 26], [0, 4, 0, -30], [0, 0, 4, -22], [0, 0, 0, 1]])
MOTION = [f"{kind}_{axis}" for kind in ("trans", "rot") for axis in "xyz"]
WORLD = nib.affines.apply_affine(AFFINE, np.moveaxis(np.indices(SHAPE), 0, -1))
BRAIN = np.square(WORLD / [27, 31, 23]).sum(axis=-1) < 1


def create_blob(centre, sd=5):
    return np.exp(-np.square(WORLD - centre).sum(axis=-1) / (2 * sd**2))


def draw_smooth_noise(rng, count, sd=1.2):
    fields = ndimage.gaussian_filter(rng.normal(size=(count, *SHAPE)), (0, sd, sd, sd), mode="wrap")
    return fields / fields.std()


def save_image(path, values, affine=AFFINE, tr=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = nib.Nifti1Image(np.asarray(values, np.float32), affine)
    if tr:
        image.header["pixdim"][4] = tr
        image.header.set_xyzt_units("mm", "sec")
    nib.save(image, path)
    return path


def save_maps(directory, maps):
    return [
        save_image(directory / f"sub-{k + 1:02}_con.nii", values) for k, values in enumerate(maps)
    ]


def create_participants(**columns):
    table = pd.DataFrame(columns)
    return table.assign(participant=[f"sub-{k + 1:02}" for k in range(len(table))])


def add_onsets(trials, rng):
    """A run's trials with Suzuki's timing, somewhat hurried."""
    rt = np.where(trials["choice"].isna(), np.nan, rng.uniform(0.4, 1.4, len(trials)).round(3))
    onset = (4 + np.arange(len(trials)) * 8 + rng.uniform(0, 2, len(trials))).round(3)
    return pd.DataFrame(
        {
            "onset": onset,
            "duration": 2.0,
            "trial_type": trials["condition"].to_numpy(),
            "trial": trials["trial"].to_numpy(),
            "response_time": rt,
            "outcome_onset": onset + rt + 3,
        }
    )


def convolve_hrf(onsets, heights, volumes, duration=1.5):
    known = ~np.isnan(np.asarray(onsets) * np.asarray(heights))
    events = np.array([onsets, np.full(len(onsets), duration), heights], float)[:, known]
    return compute_regressor(events, "spm", (np.arange(volumes) + 0.4375) * TR)[0][:, 0]


def simulate_scan(rng, volumes, signal=0):
    return 1000 * BRAIN[..., None] + signal + 10 * rng.normal(size=(*SHAPE, volumes))


def simulate_confounds(rng, volumes, movement=0.02):
    """As fMRIPrep writes them, with nothing in the first row of a derivative."""
    steps = rng.normal(size=(volumes, 6)) * movement * np.repeat([1, 0.02], 3)
    table = pd.DataFrame(steps.cumsum(axis=0), columns=MOTION)
    table = table.join(table.diff().add_suffix("_derivative1"))
    table = table.join((table**2).add_suffix("_power2"))
    moved = table[MOTION].diff().abs() @ np.repeat([1, 50], 3)
    table = table.assign(framewise_displacement=moved, std_dvars=moved * 0 + 1)
    for name in ("csf", "white_matter", *(f"a_comp_cor_{k:02}" for k in range(8))):
        table[name] = rng.normal(size=volumes)
    table["cosine00"] = np.cos(np.pi * (np.arange(volumes) + 0.5) / volumes)
    return table.assign(non_steady_state_outlier00=1 * (np.arange(volumes) == 0))


def save_fmriprep_run(root, participant, run, events, scan, table):
    name = f"sub-{participant}_task-learn_run-{run}"
    (root / f"sub-{participant}/func").mkdir(parents=True, exist_ok=True)
    events.to_csv(
        root / f"sub-{participant}/func/{name}_events.tsv", sep="\t", index=False, na_rep="n/a"
    )
    directory = root / f"derivatives/fmriprep/sub-{participant}/func"
    space = f"{name}_space-MNI152NLin2009cAsym"
    save_image(directory / f"{space}_desc-preproc_bold.nii.gz", scan, tr=TR)
    save_image(directory / f"{space}_desc-brain_mask.nii.gz", BRAIN)
    save_image(directory / f"{name}_space-T1w_desc-preproc_bold.nii.gz", np.zeros((2, 2, 2, 2)))
    (directory / f"{space}_desc-preproc_bold.json").write_text(json.dumps({"RepetitionTime": TR}))
    file = directory / f"{name}_desc-confounds_timeseries.tsv"
    table.to_csv(file, sep="\t", index=False, na_rep="n/a")
    components = {n: {"Mask": "combined", "Retained": True} for n in table.filter(like="a_comp")}
    file.with_suffix(".json").write_text(json.dumps(components))
