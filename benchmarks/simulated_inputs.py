"""Seeded trials, tables, a fit, fMRI runs and maps, for everything.py.

python benchmarks/simulated_inputs.py DIRECTORY PARTICIPANT_COUNT SCANNED_COUNT
"""

import sys
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import trialwise as tw
from trialwise.imaging.files import write_image, write_run
from trialwise.imaging.listed_maps import GREY_MASK, MEAN_GREY, MORPHOMETRY
from trialwise.imaging.smoothing import smooth_volume
from trialwise.imaging.template import SPACE, create_mni_grid, load_mni_template
from trialwise.storage.results import FORMAT_VERSION
from trialwise.storage.writers import save_results

TR, RUN_MM, MAP_MM = 2.0, 10, 6


def write_trials(directory, participant_count, rng):
    """60 reversal trials and 200 two-step trials each. Patients learn less from bad outcomes."""
    is_patient = (
        np.arange(participant_count) % 3 == 0
    )  # which leaves controls to choose from in matching
    participants = pd.DataFrame(
        {
            "participant": [f"p{k:03}" for k in range(participant_count)],
            "group": np.where(is_patient, "patient", "control"),
            "gender": np.resize(["female", "male"], participant_count),
            "age": rng.integers(18, 66, participant_count),
            "symptom": rng.normal(10 + 8 * is_patient, 4).round(),
        }
    )
    participants.to_csv(directory / "people.csv", index=False)
    truth = participants[["participant"]].assign(
        alpha_pos=rng.beta(5, 5, participant_count),
        alpha_neg=rng.beta(4, 6 + 4 * is_patient),
        beta=rng.lognormal(1.4, 0.3, participant_count),
    )
    simulated = tw.simulate(tw.Reversal(conditions=("reward",)), "rl2", parameters=truth, seed=1)
    trials = simulated.trials.table.drop(columns="scored")
    trials["rt"] = rng.uniform(0.4, 1.4, len(trials)).round(3)
    trials.to_csv(directory / "trials.csv", index=False)
    tw.fit(tw.read_trials(trials, participants), "rl2", by="group").save(directory / "fit")

    truth = tw.simulate("two-step", "hybrid", participant_count, seed=1).parameters
    two_step = tw.simulate(
        "two-step", "hybrid", parameters=truth.set_axis(participants.participant), seed=1
    )
    two_step.trials.table.drop(columns="scored").round(3).to_csv(
        directory / "steps.csv", index=False
    )
    tw.stay_rows(two_step.trials).to_csv(directory / "stays.csv", index=False)
    return participants, trials


def sample_brain_mask(grid):
    return load_mni_template().grid.resample_nearest(load_mni_template().brain, grid)


def write_runs(directory, trials, rng):
    """Two runs of noise for each participant, of 100 volumes."""
    brain = sample_brain_mask(grid := create_mni_grid(RUN_MM))
    for (participant, run), rows in trials.groupby(["participant", "session"], observed=True):
        (func := directory / f"sub-{participant}/func").mkdir(parents=True, exist_ok=True)
        stem = f"sub-{participant}_task-learn_run-{run}"
        onset = 6 * np.arange(len(rows)) + rng.uniform(2, 3, len(rows))
        events = rows[["trial"]].assign(
            onset=onset, duration=2, response_time=rows["rt"], outcome_onset=onset + rows["rt"] + 2
        )
        events.round(3).to_csv(func / f"{stem}_events.tsv", sep="\t", index=False)
        volumes = np.zeros((100, *grid.shape), np.float32)
        volumes[:, brain] = rng.normal(1000, 10, (100, brain.sum()))
        write_run(grid, volumes, 100, TR, func / f"{stem}_space-{SPACE}_desc-preproc_bold.nii.gz")


def write_maps(directory, participants, rng):
    """Smooth noise, saved as morphometry saves it, since a study takes no other maps."""
    brain = sample_brain_mask(grid := create_mni_grid(MAP_MM))
    names = participants["participant"] + "_smoothed_grey.nii.gz"
    noise = (smooth_volume(rng.standard_normal(grid.shape, np.float32), grid, 12) for _ in names)
    maps = {name: (0.5 + 0.1 * field) * brain for name, field in zip(names, noise, strict=True)}
    maps |= {MEAN_GREY: np.float32(0.5) * brain, GREY_MASK: brain}
    images = pd.DataFrame({"image": participants["participant"] + "_T1.nii"})
    sizes = rng.normal(1450, 110, len(participants))
    volumes = images.assign(
        participant=participants.participant, intracranial_ml=sizes, smoothed=names
    )
    save_results(
        directory,
        {"volumes": volumes, "quality": images.assign(error=None)},
        {},
        {MORPHOMETRY: {"trialwise_format": FORMAT_VERSION, "smoothing": 12}},
        {name: partial(write_image, grid, values) for name, values in maps.items()},
    )


def main(directory, participant_count, scanned_count):
    directory.mkdir()
    rng = np.random.default_rng(1)
    participants, trials = write_trials(directory, participant_count, rng)
    write_runs(
        directory / "scans",
        trials[trials.participant.isin(participants.participant[:scanned_count])],
        rng,
    )
    write_maps(directory / "maps", participants, rng)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
