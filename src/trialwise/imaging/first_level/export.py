"""Writes a run's events in the BIDS, FSL and SPM formats."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from trialwise.imaging.first_level.design import Design
from trialwise.imaging.first_level.regressors import group_by_trial_type
from trialwise.storage.writers import create_file_stems, write_table

_FSL_IMPULSE_DURATION = 0.1  # seconds. FSL ignores events of zero duration.


def write_bids(events: pd.DataFrame, directory: Path, stem: str, design: Design) -> None:
    write_table(events, directory / f"{stem}_events.tsv")


def write_fsl(events: pd.DataFrame, directory: Path, stem: str, design: Design) -> None:
    """Write a three-column EV file for each regressor."""
    tables: dict[str, pd.DataFrame] = {}
    for name, rows, modulators in group_by_trial_type(events):
        times = rows[["onset", "duration"]].replace({"duration": {0: _FSL_IMPULSE_DURATION}})
        amplitudes: dict[Any, Any] = {name: 1.0, **dict(modulators.items())}
        tables |= {
            str(n): times.assign(height=amplitude).dropna() for n, amplitude in amplitudes.items()
        }
    for name, regressor_stem in create_file_stems(tables).items():
        np.savetxt(directory / f"{stem}_{regressor_stem}.txt", tables[name], "%.10g", "\t")


def write_spm(events: pd.DataFrame, directory: Path, stem: str, design: Design) -> None:
    """Write a "multiple conditions" file in seconds, with parametric modulators in `pmod`."""
    from scipy.io import savemat

    def create_cell_array(values: list[object]) -> object:
        row = np.empty((1, len(values)), object)
        for k, value in enumerate(values):
            row[0, k] = value
        return row

    trial_types = list(group_by_trial_type(events))
    pmod = np.empty((1, len(trial_types)), [("name", object), ("param", object), ("poly", object)])
    for k, (_, _, modulators) in enumerate(trial_types):
        amplitudes = [values.fillna(0).to_numpy() for _, values in modulators.items()]
        pmod[0, k] = (
            create_cell_array(list(modulators)),
            create_cell_array(list(amplitudes)),
            create_cell_array([1.0] * len(amplitudes)),
        )
    conditions = {
        "names": create_cell_array([name for name, _, _ in trial_types]),
        "onsets": create_cell_array([rows["onset"].to_numpy(float) for _, rows, _ in trial_types]),
        "durations": create_cell_array(
            [rows["duration"].to_numpy(float) for _, rows, _ in trial_types]
        ),
        "pmod": pmod,
        "orth": create_cell_array([float(design.orthogonalise)] * len(trial_types)),
    }
    savemat(directory / f"{stem}_conditions.mat", conditions, oned_as="column")


WRITERS = {"bids": write_bids, "fsl": write_fsl, "spm": write_spm}
