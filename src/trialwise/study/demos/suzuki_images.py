"""Small fMRI runs in which the regions of the study file carry their true effects."""

from pathlib import Path

import numpy as np
import pandas as pd

import trialwise as tw
from trialwise.core.arrays import Bools, Floats
from trialwise.imaging.files import write_run
from trialwise.imaging.first_level.design import Design
from trialwise.imaging.first_level.regressors import build_task_regressors
from trialwise.imaging.template import SPACE, create_mni_grid, load_mni_template
from trialwise.storage.staging import stage_files
from trialwise.storage.writers import write_table
from trialwise.study.demos.effect_locations import make_sphere_mask
from trialwise.study.demos.scores import draw_group_scores
from trialwise.study.schema import StudyFile

_VOXEL_MM, _EFFECT_RADIUS_MM, _TR = 10, 15, 2.0
_BASELINE, _NOISE_SD, _PARTICIPANT_SD = 200, 1.0, 0.6  # SDs in percent
_MODELS = {"reward": "rl2", "avoidance": "rl3"}


def write_images(
    study: StudyFile,
    tables: dict[str, pd.DataFrame],
    data_directory: Path,
    rng: np.random.Generator,
) -> None:
    assert study.fmri is not None
    grid = create_mni_grid(_VOXEL_MM)
    brain: Bools = load_mni_template().grid.resample_nearest(load_mni_template().brain, grid)
    trials = tw.read_trials(tables["trials"], tables["participants"])
    trials = tw.exclude(trials)
    signals = _compute_signals(trials, tables["truth"])
    groups = trials.participants["group"]
    true_effects = [
        (
            test.contrast,
            make_sphere_mask(grid, region, _EFFECT_RADIUS_MM)[brain],
            test.truth[name],
            draw_group_scores(groups, rng),
        )
        for test in study.fmri.tests
        if isinstance(test.regions, dict)
        for name, region in test.regions.items()
    ]
    for participant, participant_rows in signals.groupby("participant"):
        group = groups[participant]
        weights: dict[str, Floats] = {}
        for contrast, mask, truth, scores in true_effects:
            assert isinstance(truth, dict)
            amplitude = truth[group] + _PARTICIPANT_SD * scores[participant]
            weights[contrast] = weights.get(contrast, 0) + amplitude * mask
        with stage_files(
            data_directory / "scans" / f"sub-{participant}" / "func"
        ) as temporary_directory:
            for session, rows in participant_rows.groupby("session"):
                timing = _simulate_timing(rows, rng)
                volume_count = int((timing["onset"].max() + 16) / _TR)
                regressors = build_task_regressors(
                    _build_events(rows, timing), volume_count, _TR, Design()
                )
                percent = regressors[list(weights)].to_numpy() @ np.array(list(weights.values()))
                percent += _NOISE_SD * rng.standard_normal(percent.shape, np.float32)
                volumes = np.zeros((volume_count, *grid.shape), np.float32)
                volumes[:, brain] = _BASELINE * (1 + percent / 100)
                stem = f"sub-{participant}_task-simulated_run-{session}"
                write_table(timing, temporary_directory / f"{stem}_events.tsv")
                file = temporary_directory / f"{stem}_space-{SPACE}_desc-preproc_bold.nii.gz"
                write_run(grid, volumes, volume_count, _TR, file, max_value=2**15 - 1)


def _compute_signals(trials: tw.Trials, truth: pd.DataFrame) -> pd.DataFrame:
    table = trials.table.assign(value=np.nan, prediction_error=np.nan)
    for condition, model in _MODELS.items():
        parameters = truth[truth["condition"] == condition].set_index("participant").dropna(axis=1)
        signals = tw.signals(trials, model, parameters.loc[trials.participants.index])
        for name in ("value", "prediction_error"):
            table[name] = table[name].mask(table["condition"] == condition, signals[name])
    return table


def _simulate_timing(rows: pd.DataFrame, rng: np.random.Generator) -> pd.DataFrame:
    """Faster than the real task, to keep the files small."""
    outcome_delays, intertrial_intervals = rng.uniform(0.5, 2, (2, len(rows)))
    durations = rows["rt"].fillna(2).to_numpy() + outcome_delays + 1.5 + intertrial_intervals
    onsets = 2 + durations.cumsum() - durations
    times = {
        "onset": onsets,
        "duration": durations - intertrial_intervals,
        "response_time": rows["rt"],
    }
    times["outcome_onset"] = onsets + rows["rt"] + outcome_delays
    return rows[["trial"]].assign(**times).round(3)


def _build_events(rows: pd.DataFrame, timing: pd.DataFrame) -> pd.DataFrame:
    """With a modulator named after each contrast that it drives."""
    error, condition = rows["prediction_error"], rows["condition"]
    outcomes = {
        "trial_type": "outcome",
        "onset": timing["outcome_onset"],
        "duration": 1.5,
        "reward_pos": error.clip(lower=0).where(condition == "reward"),
        "reward_neg": error.clip(upper=0).where(condition == "reward"),
        "avoidance": error.where(condition == "avoidance"),
    }
    decisions = {
        "trial_type": "decision",
        "onset": timing["onset"],
        "duration": rows["rt"],
        "value_pooled": rows["value"],
    }
    answered = (pd.DataFrame(part)[rows["rt"].notna()] for part in (outcomes, decisions))
    return pd.concat(answered, ignore_index=True)
