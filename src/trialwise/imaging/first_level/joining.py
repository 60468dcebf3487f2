"""Joins timing rows to a participant's fitted trials, and rejects any mismatch."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from trialwise.core.arrays import Bools, Ints
from trialwise.core.errors import DataError
from trialwise.core.option_syntax import format_option
from trialwise.data.column_names import STAGES
from trialwise.data.raw_table import RawTable
from trialwise.imaging.bids_entities import RunName, normalize_label
from trialwise.imaging.first_level.timing import Timing, format_match_hint, get_first_onsets


def _format_hint() -> str:
    return f"Check that the events and trials are of the same runs. {format_match_hint()}"


def _normalize_column(raw: RawTable, column: str) -> list[str]:
    codes, texts = raw.factorize_column(column)
    normalized = [normalize_label(text) for text in texts]
    return [normalized[code] for code in codes]


def _concatenate_timings(timings: Sequence[Timing]) -> RawTable:
    """A file's session and run columns take precedence over the entities in its name."""
    tables = [
        timing.rows.cells.assign(
            **{
                stage: label
                for stage, label in timing.name.get_stage_labels().items()
                if stage not in timing.rows.cells
            }
        )
        for timing in timings
    ]
    return RawTable(pd.concat(tables))


def _find_condition_column(timed: RawTable, fitted: RawTable) -> str | None:
    if "condition" not in fitted.cells:
        return None
    fitted_conditions = set(_normalize_column(fitted, "condition"))
    columns = [name for name in ("condition", "trial_type") if name in timed.cells]
    return next(
        (name for name in columns if fitted_conditions & set(_normalize_column(timed, name))), None
    )


def _select_join_columns(
    timed: RawTable, fitted: RawTable, match: Mapping[str, str]
) -> dict[str, str]:
    """The join key: maps each event column that identifies a trial to its fitted column."""
    join_columns = {stage: stage for stage in STAGES if stage not in match.values()} | dict(match)
    join_columns |= {column: column for stage, column in match.items() if stage not in timed.cells}
    join_columns = {a: b for a, b in join_columns.items() if a in timed.cells and b in fitted.cells}
    if "trial" in timed.cells:
        join_columns["trial"] = "trial"

    def is_ambiguous() -> bool:
        return bool(fitted.cells.duplicated([*{*join_columns.values(), "trial"}]).any())

    unused_stages = [
        s for s in ("block", "session") if s in fitted.cells and s not in join_columns.values()
    ]
    if unused_stages and "run" in timed.cells and "run" not in join_columns and is_ambiguous():
        join_columns["run"] = unused_stages[-1]
    if is_ambiguous() and (condition := _find_condition_column(timed, fitted)):
        join_columns[condition] = "condition"  # trials are numbered within each condition
    return join_columns


def _create_join_keys(raw: RawTable, columns: Mapping[str, str]) -> pd.DataFrame:
    """`columns` maps source to key names. A constant column ensures at least one key."""
    labels = {name: _normalize_column(raw, column) for column, name in columns.items()}
    return pd.DataFrame({"": np.zeros(len(raw.cells))} | labels)


def _format_first_key(keys: pd.DataFrame, is_invalid: Bools) -> str:
    return ", ".join(f"{name} {label}" for name, label in keys[is_invalid].iloc[0, 1:].items())


def _add_position_key(keys: pd.DataFrame) -> pd.DataFrame:
    return keys.assign(position=keys.groupby(list(keys)).cumcount() + 1).sort_index()


def _argsort_by_onset(timed: RawTable, timings: Sequence[Timing]) -> Ints:
    """Row indices sorted by run, then by first onset."""
    runs = np.repeat(range(len(timings)), [len(timing.rows.cells) for timing in timings])
    return np.lexsort([get_first_onsets(timed), runs])


def _require_known_order(keys: pd.DataFrame, timings: Sequence[Timing]) -> None:
    names = pd.DataFrame([timing.name for timing in timings for _ in range(len(timing.rows.cells))])
    group_keys = [*(keys[name] for name in keys), names["session"], names["run"]]
    if (unordered := names["direction"].groupby(group_keys).transform("nunique") > 1).any():
        raise DataError(
            f"Nothing says whether {RunName(*names[unordered].iloc[0])} came before its other "
            "direction. Add a column trial to the events, numbered as in the fit."
        )


def match_fitted_rows(
    timings: Sequence[Timing], signals: pd.DataFrame, match: Mapping[str, str]
) -> list[Ints]:
    """For each run, each trial's row index in `signals`; -1 for a missed trial absent from it."""
    timed, fitted, participant = (
        _concatenate_timings(timings),
        RawTable(signals),
        signals["participant"].iloc[0],
    )
    join_columns = _select_join_columns(timed, fitted, match)
    timed_keys, fitted_keys = (
        _create_join_keys(timed, join_columns),
        _create_join_keys(fitted, {n: n for n in join_columns.values()}),
    )
    if "trial" not in join_columns:  # join by position, which requires equal counts
        _require_known_order(timed_keys, timings)
        stages = [pd.factorize(signals[stage])[0] for stage in STAGES[::-1] if stage in signals]
        order = np.lexsort([signals["trial"].to_numpy(), *stages])
        timed_keys = _add_position_key(timed_keys.iloc[_argsort_by_onset(timed, timings)])
        fitted_keys = _add_position_key(fitted_keys.iloc[order])
    if (is_duplicate := fitted_keys.duplicated().to_numpy()).any():
        raise DataError(
            f"Participant {participant} has several trials with "
            f"{_format_first_key(fitted_keys, is_duplicate)}, and {timed.source} does not "
            "distinguish them. Add a column session, run or block to it."
        )
    if (is_duplicate := timed_keys.duplicated().to_numpy()).any():
        location = timed.format_location(int(is_duplicate.argmax()))
        raise DataError(
            f"{location} repeats {_format_first_key(timed_keys, is_duplicate)}. {_format_hint()}"
        )
    rows = pd.MultiIndex.from_frame(fitted_keys).get_indexer(pd.MultiIndex.from_frame(timed_keys))
    if (is_unmatched := (rows < 0) & (timed.cells["answered"].to_numpy() != 0)).any():
        row, hint = int(is_unmatched.argmax()), _format_hint()
        column = _find_condition_column(timed, fitted)
        if not column or _normalize_column(timed, column)[row] not in _normalize_column(
            fitted, "condition"
        ):
            hint += (
                f" If the fits lack its condition, add it to {format_option('fits')}, "
                f"or for neutral set {format_option('trials')}."
            )
        raise DataError(
            f"{timed.format_location(row)}: the fits have no "
            f"{_format_first_key(timed_keys, is_unmatched)} for participant {participant}. {hint}"
        )
    _require_all_timed(signals, rows[rows >= 0], timed)
    _require_agreement(timed.take_rows(rows >= 0), RawTable(signals.iloc[rows[rows >= 0]]))
    return np.split(rows, np.cumsum([len(timing.rows.cells) for timing in timings])[:-1])


def _require_all_timed(signals: pd.DataFrame, rows: Ints, timed: RawTable) -> None:
    """Each session, run or block must have timing for all of its answered trials or for none."""
    stages = [stage for stage in STAGES if stage in signals]
    is_timed = pd.Series(np.isin(np.arange(len(signals)), rows), signals.index)
    is_scanned = is_timed.groupby([signals[name] for name in ("participant", *stages)]).transform(
        "any"
    )
    if len(untimed := signals[is_scanned & ~is_timed & signals["answered"]]):
        first = untimed.sort_values("trial").iloc[0]
        location = ", ".join(f"{name} {first[name]}" for name in ("participant", *stages, "trial"))
        raise DataError(
            f"{timed.source} lacks {len(untimed)} trial(s), the first being {location}. "
            + _format_hint()
        )


def _require_agreement(timed: RawTable, fitted: RawTable) -> None:
    """Compare misses, conditions and outcomes, since trial numbers match the wrong session too."""
    answered = fitted.cells["answered"].to_numpy()
    mismatches = {"whether the trial was missed": timed.cells["answered"].to_numpy() == ~answered}
    conditions = _normalize_column(fitted, "condition") if "condition" in fitted.cells else 0
    if column := _find_condition_column(timed, fitted):
        mismatches[f"the {column}"] = np.not_equal(_normalize_column(timed, column), conditions)
    for name in {"outcome", "reward"} & {*fitted.cells.columns} & {*timed.cells.columns}:
        # Under any coding, each (code, condition) pair must map to a single outcome.
        outcomes = pd.Series(np.where(answered, fitted.cells[name], np.nan))
        cells = pd.DataFrame({"code": _normalize_column(timed, name), "condition": conditions})
        median_outcomes = outcomes.groupby([cells["code"], cells["condition"]]).transform("median")
        mismatches[f"the {name}"] = (outcomes - median_outcomes).abs().to_numpy() > 1e-9
    for description, is_invalid in mismatches.items():
        if is_invalid.any():
            raise DataError(
                f"{timed.format_location(int(is_invalid.argmax()))}: the events and the fit "
                f"disagree on {description}, in {is_invalid.sum()} trial(s) of "
                f"{fitted.cells['participant'].iloc[0]}. {_format_hint()}"
            )
