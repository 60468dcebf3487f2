"""Builds a run's design matrix as SPM12 does: HRF convolution, parametric modulators, drifts."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from scipy import fft, special

from trialwise.core.arrays import Floats, Ints, compute_orthonormal_basis
from trialwise.core.errors import DataError
from trialwise.imaging.first_level.design import NUISANCE_PREFIX, Design

EVENT_COLUMNS = ("onset", "duration", "trial_type")
SPEED_PREFIX = f"{NUISANCE_PREFIX}speed_"  # for a modulator's interaction with response speed
_HRF_LENGTH_SECONDS = 32


def compute_canonical_hrf(dt: float) -> Floats:
    """The canonical double-gamma haemodynamic response function (HRF; spm_hrf). Sums to 1."""
    seconds = np.arange(int(_HRF_LENGTH_SECONDS / dt) + 1) * dt
    peak, undershoot = (seconds ** (k - 1) * np.exp(-seconds) / special.gamma(k) for k in (6, 16))
    return (peak - undershoot / 6) / (peak - undershoot / 6).sum()


def compute_dct_basis(scan_count: int, tr: float, cutoff_period: float) -> Floats:
    """The orthonormal discrete cosine (DCT) high-pass filter basis, as in spm_filter."""
    orders = np.arange(1, int(2 * scan_count * tr / cutoff_period + 1) if cutoff_period else 1)
    return np.sqrt(2 / scan_count) * np.cos(
        np.pi * np.outer(np.arange(scan_count) + 0.5, orders) / scan_count
    )


def group_by_trial_type(events: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame, pd.DataFrame]]:
    """Yield each trial type, its rows and its parametric modulators (NaN where inapplicable)."""
    modulators = events.drop(columns=list(EVENT_COLUMNS))
    for name, rows in events.groupby("trial_type"):
        yield str(name), rows, modulators.loc[rows.index].dropna(axis=1, how="all")


def centre_modulators(events: pd.DataFrame) -> pd.DataFrame:
    modulators = events.drop(columns=list(EVENT_COLUMNS))
    return events[list(EVENT_COLUMNS)].join(modulators - modulators.mean())


def compute_modulator_sds(runs: Sequence[pd.DataFrame]) -> "pd.Series[float]":
    """Each modulator's within-run SD, pooled over one participant's `runs`."""
    values = pd.concat([centre_modulators(events) for events in runs]).drop(
        columns=list(EVENT_COLUMNS)
    )
    df = values.count() - sum(values.columns.isin(events.columns) for events in runs)
    return pd.Series(np.sqrt(np.square(values).sum() / df.clip(lower=1)))


def find_constant_modulators(events: pd.DataFrame) -> list[str]:
    """Modulators whose regressors would be zero, or collinear with the unmodulated regressor."""
    modulators = events.drop(columns=list(EVENT_COLUMNS)).dropna(axis=1, how="all")
    value_range = modulators.max() - modulators.min()
    return list(modulators.columns[value_range <= 1e-9 * modulators.abs().max()])


def _round_to_microtime(seconds: "pd.Series[float]", dt: float) -> Ints:
    bins = seconds.to_numpy(float) / dt
    return np.trunc(bins + np.copysign(0.5, bins)).astype(np.int64)


def _orthogonalise_columns(columns: Floats) -> Floats:
    result = columns.copy()
    for k in range(1, columns.shape[1]):
        preceding_basis = compute_orthonormal_basis(result[:, :k])
        result[:, k] -= preceding_basis @ (preceding_basis.T @ result[:, k])
        result[:, k] *= np.linalg.norm(result[:, k]) > 1e-9 * np.linalg.norm(columns[:, k])
    return result


def build_task_regressors(
    events: pd.DataFrame,
    scan_count: int,
    tr: float,
    design: Design,
    start_time: float | None = None,
) -> pd.DataFrame:
    dt = tr / design.bins
    hrf = compute_canonical_hrf(dt)
    if design.reference_bin is None and start_time is not None:
        microtime_onset = round(start_time / dt)
    else:
        microtime_onset = (design.reference_bin or -(-design.bins // 2)) - 1
    padding = len(hrf)  # for responses to events before the first scan
    length = padding + scan_count * design.bins + microtime_onset
    fft_size = fft.next_fast_len(length + padding, real=True)
    hrf_spectrum, derivative_spectrum = (
        fft.rfft(k, fft_size)[:, None] for k in (hrf, np.gradient(hrf, dt))
    )
    scan_rows = padding + microtime_onset + design.bins * np.arange(scan_count)
    columns: dict[str, Floats] = {}
    derivatives: dict[str, Floats] = {}
    for name, rows, modulators in group_by_trial_type(events):
        amplitudes = np.column_stack([np.ones(len(rows)), modulators.fillna(0)])
        amplitudes = _orthogonalise_columns(amplitudes) if design.orthogonalise else amplitudes
        amplitudes /= 1 if rows["duration"].any() else dt  # stick functions have unit area
        start = _round_to_microtime(rows["onset"], dt) + padding
        stop = start + _round_to_microtime(rows["duration"], dt) + 1
        increments = np.zeros((length + 1, amplitudes.shape[1]))
        np.add.at(increments, start.clip(0, length), amplitudes)
        np.subtract.at(increments, stop.clip(0, length), amplitudes)
        stimulus_spectrum = fft.rfft(increments.cumsum(axis=0)[:-1], fft_size, axis=0)
        signal = fft.irfft(stimulus_spectrum * hrf_spectrum, fft_size, axis=0)[scan_rows]
        signal[np.abs(signal) < 1e-13 * np.abs(amplitudes).max(axis=0)] = 0  # FFT rounding error
        signal = _orthogonalise_columns(signal) if design.orthogonalise else signal
        columns |= dict(zip([name, *modulators], signal.T, strict=True))
        if design.derivatives:
            temporal_derivatives = fft.irfft(
                stimulus_spectrum[:, 1:] * derivative_spectrum, fft_size, axis=0
            )[scan_rows]
            derivatives |= {
                f"{NUISANCE_PREFIX}derivative_{str(modulator).removeprefix(NUISANCE_PREFIX)}": row
                for modulator, row in zip(modulators, temporal_derivatives.T, strict=True)
                if not str(modulator).startswith(SPEED_PREFIX)
            }
    return pd.DataFrame(columns | derivatives)


def assemble_design_matrix(
    task: pd.DataFrame, confounds: pd.DataFrame, tr: float, cutoff_period: float
) -> pd.DataFrame:
    drift_regressors = pd.DataFrame(compute_dct_basis(len(task), tr, cutoff_period)).rename(
        columns=lambda k: f"drift_{k + 1}"
    )
    constant = pd.Series(1.0, task.index, name="constant")
    design_matrix = pd.concat(
        [task, confounds - confounds.mean(), drift_regressors, constant], axis=1
    )
    if len(duplicates := design_matrix.columns[design_matrix.columns.duplicated()]):
        raise DataError(f"Two regressors are called {duplicates[0]}. Rename one.")
    return design_matrix


def compute_vif(design_matrix: Floats) -> Floats:
    """Each column's variance inflation factor (VIF). Infinite if it is not estimable."""
    column_norms = np.linalg.norm(design_matrix, axis=0)
    _, singular_values, right_vectors = np.linalg.svd(
        design_matrix / np.where(column_norms, column_norms, 1), full_matrices=False
    )
    row_space = right_vectors[singular_values > 1e-9]
    variances = np.square(row_space / singular_values[: len(row_space), None]).sum(axis=0)
    centred_sum_squares = (
        len(design_matrix)
        * design_matrix.var(axis=0)
        / np.where(column_norms, column_norms, 1) ** 2
    )
    return np.where(
        np.square(row_space).sum(axis=0) > 1 - 1e-8, variances * centred_sum_squares, np.inf
    )
