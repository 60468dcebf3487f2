"""Options of first-level fMRI models."""

import math
from pathlib import Path

from trialwise.options.base import Option, OptionModel
from trialwise.options.execution import ClusterOptions
from trialwise.options.preprocessing import BIDS_TASK, ENTITIES, REPETITION_TIME, SMOOTHING

MODULATOR_SCALE = Option(
    ("native", "z"), "native", "Of the modulators: z gives each an SD of 1 in each person."
)


class DesignOptions(OptionModel):
    """The settings of a `Design` that an analysis can override."""

    contrasts = Option(
        "pairs", None, "Replace the design's own.", example={"reward": "pe_reward - pe_neutral"}
    )
    modulators = Option("names", None, "Without a fit: columns of the events that modulate them.")
    smoothing = SMOOTHING
    high_pass = Option(float, 128.0, "The filter's period in seconds, or 0 for no filter.")
    noise = Option(
        ("ar1", "ar1-raw", "ols"), "ar1", "ar1-raw takes the residuals' autocorrelation as it is."
    )


class EventOptions(OptionModel):
    fits = Option(
        "texts", None, "Fits whose signals modulate the events. A flag takes [CONDITION=]DIRECTORY."
    )
    trials = Option(Path, None, "All the trials, if the fits lack the neutral ones.")
    design = Option(
        str, None, "One that `trialwise models` lists (with a fit, its first), events, or TOML."
    )
    parameters = Option(
        ("individual", "group", "common"), "individual", "Whose parameters generate the signals."
    )
    task = BIDS_TASK
    columns = Option(
        "pairs",
        None,
        "The events' name for a column.",
        example={"outcome_onset": "feedback_time"},
        flag="event_columns",
    )
    match = Option("pairs", None, "The trials' name for the scans' runs.", example={"run": "block"})


class ExportOptions(OptionModel):
    scale = MODULATOR_SCALE


class FirstLevelOptions(ClusterOptions):
    events = Option("paths", None, "The onsets. By default, the BIDS events with the scans.")
    confounds = Option(
        "names",
        None,
        "Any of motion (the default), motion24, compcor, wm_csf, global_signal and scrub; or none.",
    )
    max_motion = Option(
        float, 0.5, "Exclude a run above this mean framewise displacement, in mm.", (0, math.inf)
    )
    tr = REPETITION_TIME
    mask = Option(Path, None, "The voxels to fit. By default, fMRIPrep's mask or the bright ones.")
    space = Option(str, None, "Which of fMRIPrep's spaces. By default, the one in MNI.")
    entities = ENTITIES
    drop_late_events = Option(bool, False, "Leave out events after the last volume.")
    dry_run = Option(None, False, "Only check the inputs, and return the runs and contrasts.")
    plot = Option(bool, False, "Also save a figure of the first design and its collinearity.")
