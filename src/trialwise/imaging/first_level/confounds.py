"""Confounds: realignment (motion) parameters and the other nuisance regressors of a run."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from trialwise.core.arrays import Floats
from trialwise.core.errors import DataError, require_one_of
from trialwise.data.column_names import create_hints
from trialwise.data.formats.delimited import decode_file
from trialwise.data.raw_table import RawTable, ReaderHints, normalize_name
from trialwise.data.sources import open_table
from trialwise.imaging.files import get_image_stem
from trialwise.imaging.metadata import Scan, find_inherited_files
from trialwise.storage.listing import find_paths

MOTION_COLUMNS = [f"{kind}_{axis}" for kind in ("trans", "rot") for axis in "xyz"]
STRATEGIES = ("motion", "motion24", "compcor", "wm_csf", "global_signal", "scrub")
_HEAD_RADIUS_MM = 50
_MAX_ROTATION_RADIANS = 0.35
_COMPCOR_COMPONENT_COUNT = 6


def compute_framewise_displacement(motion: Floats) -> Floats:
    """Power's framewise displacement (FD) in mm, for each volume after the first."""
    return np.abs(np.diff(motion, axis=0)) @ np.repeat([1, _HEAD_RADIUS_MM], 3)


def find_motion_file(scan: Scan) -> Path | None:
    """The confounds file of fMRIPrep, or the realignment parameter file of SPM or FSL."""
    if "motion" in scan.listed_paths:
        return scan.listed_paths["motion"]
    directory, name = scan.path.parent, get_image_stem(scan.path)
    confounds_path = scan.path.with_name(name.replace("_desc-preproc", "") + "_desc-confounds")
    for suffix in ("desc-confounds_timeseries.tsv", "desc-confounds_regressors.tsv"):
        if inherited := find_inherited_files(confounds_path, suffix):
            return inherited[-1]
    # At each step, SPM adds a prefix to the file name and FSL a suffix.
    candidates = [
        file for file in find_paths(directory, "rp_*.txt") if name.endswith(file.stem[3:])
    ]
    candidates += [
        file for file in find_paths(directory, "*.par") if f"{name}_".startswith(f"{file.stem}_")
    ]
    return max(candidates, key=lambda file: len(file.name), default=None)


def read_motion(path: Path, volume_count: int) -> pd.DataFrame:
    """The six motion parameters in mm and radians, and fMRIPrep's non-steady-state flags."""
    if path.suffix.lower() in (".txt", ".par") and "trans_x" not in (text := decode_file(path)):
        try:
            values = np.array([line.split() for line in text.splitlines() if line.strip()], float)
            names = (
                MOTION_COLUMNS[3:] + MOTION_COLUMNS[:3]
                if path.suffix.lower() == ".par"
                else MOTION_COLUMNS
            )
            table = pd.DataFrame(values, columns=names)[MOTION_COLUMNS]
        except ValueError:
            raise DataError(
                f"{path} needs six numbers on each line, as SPM and FSL write."
            ) from None
    else:
        raw = open_table(
            path, ReaderHints({*create_hints({}).expected, *MOTION_COLUMNS}, set(), set(), set())
        )
        raw = RawTable(raw.cells.rename(columns=normalize_name))
        if not set(MOTION_COLUMNS) <= set(raw.cells.columns):
            raise DataError(f"{path} needs the columns {', '.join(MOTION_COLUMNS)}.")
        non_steady_columns = raw.cells.filter(like="non_steady_state").columns
        table = pd.DataFrame(
            {name: raw.read_numbers(name) for name in (*MOTION_COLUMNS, *non_steady_columns)}
        )
        if len(table) == volume_count - 1 and not decode_file(path).splitlines()[1].strip(
            "n/a\t ,"
        ):
            table = table.set_axis(range(1, volume_count)).reindex(range(volume_count))
        table.iloc[:2] = table.iloc[:2].bfill()
    _require_complete(table, path, volume_count)
    if np.ptp(table[MOTION_COLUMNS[3:]], axis=0).max() > _MAX_ROTATION_RADIANS:
        raise DataError(f"The rotations in {path} are too large to be radians. Check the columns.")
    return table


def _require_complete(table: pd.DataFrame, path: Path, volume_count: int) -> None:
    if len(table) != volume_count:
        raise DataError(f"{path} has {len(table)} rows, but its run has {volume_count} volumes.")
    if len(missing := np.argwhere(~np.isfinite(table.to_numpy(float)))):
        raise DataError(
            f"{path} has no {table.columns[missing[0, 1]]} for volume {missing[0, 0] + 1}."
        )


def read_confounds(path: Path, motion: pd.DataFrame, strategies: Sequence[str]) -> pd.DataFrame:
    """Nuisance regressors. A censored volume gets a spike regressor, which preserves timing."""
    for name in strategies:
        require_one_of("kind of confound", name, (*STRATEGIES, "none"))
    is_censored = motion.filter(like="non_steady_state").any(axis=1).to_numpy()
    table = motion[MOTION_COLUMNS if "motion" in strategies else []]
    if set(strategies) - {"motion"}:
        table, sample_mask = _load_fmriprep_confounds(path, strategies)
        _require_complete(table, path, len(motion))
        is_censored = (
            is_censored if sample_mask is None else ~np.isin(range(len(motion)), sample_mask)
        )
    spikes = {f"volume_{k + 1}": 1.0 * (motion.index == k) for k in np.flatnonzero(is_censored)}
    return pd.concat([table, pd.DataFrame(spikes, motion.index)], axis=1)


def _load_fmriprep_confounds(
    path: Path, strategies: Sequence[str]
) -> tuple[pd.DataFrame, Floats | None]:
    from nilearn.interfaces.fmriprep import load_confounds  # slow to import

    nilearn_strategies = {name.removesuffix("24") for name in strategies}
    # CompCor components assume high-pass filtering.
    nilearn_strategies |= {"high_pass"} if "compcor" in nilearn_strategies else set()
    # nilearn takes a BOLD path, which it uses only to derive the confounds path.
    name = path.name.rpartition("_desc-confounds")[0]
    if not name:
        raise DataError(f"{path} gives only motion. The other confounds need fMRIPrep's file.")
    try:
        with warnings.catch_warnings(action="ignore"):
            table, sample_mask = load_confounds(
                str(path.with_name(f"{name}_desc-preproc_bold.nii.gz")),
                tuple(sorted(nilearn_strategies)),
                motion="full" if "motion24" in strategies else "basic",
                n_compcor=_COMPCOR_COMPONENT_COUNT,
                scrub=0,
                fd_threshold=0.5,
                std_dvars_threshold=1.5,
                demean=False,
            )
    except (ValueError, KeyError) as error:
        raise DataError(
            f"{path} cannot give the confounds {', '.join(strategies)}: {error}"
        ) from None
    return table, sample_mask
