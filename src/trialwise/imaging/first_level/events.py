"""Builds a run's BIDS event table: onset, duration, trial_type and parametric modulators."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from trialwise.core.arrays import Bools, Floats
from trialwise.core.errors import DataError, format_unknown
from trialwise.core.option_syntax import format_option
from trialwise.data.raw_table import RawTable, normalize_name, parse_number
from trialwise.imaging.first_level.design import (
    MISSED,
    NUISANCE_PREFIX,
    Design,
    Event,
    list_alternatives,
)
from trialwise.imaging.first_level.regressors import SPEED_PREFIX
from trialwise.imaging.first_level.timing_formats import (
    create_missing_column_error,
    sort_conditions,
    to_regressor_name,
)

_RECTIFIER_PATTERN = re.compile(r"\s*(positive|negative)\((.+)\)\s*")
_RECTIFIER_BOUNDS = {"": (None, None), "positive": (0, None), "negative": (None, 0)}
_MIN_RT = 0.2  # seconds. It limits the weight of an anticipatory response
_MIN_LOG_RT_SD = 0.05  # below it, a duration is constant but for timing jitter
_TrialType = tuple[str, Bools, dict[str, Floats]]  # name, trial mask, columns over all trials


class TimedTrials:
    """A run's timing rows (`timed`), aligned with the same trials' signals (`fitted`)."""

    def __init__(self, timed: RawTable, fitted: pd.DataFrame | None) -> None:
        rows = timed.cells.index
        self.timed = timed
        self.fitted = RawTable(
            pd.DataFrame(index=rows) if fitted is None else fitted.set_axis(rows)
        )
        answered = timed.cells["answered"].fillna(1) if fitted is None else fitted["answered"]
        self.answered: Bools = answered.to_numpy() == 1
        choice_counts = 0 if fitted is None else fitted["choices"].fillna(0)
        self.choice_counts = np.where(self.answered, np.inf, choice_counts)

    def create_events(self, design: Design) -> pd.DataFrame:
        conditions = self._get_conditions() if design.by_condition else None
        trial_types, nuisance_types, trial_onsets = list[_TrialType](), list[_TrialType](), None
        # Without this column, use the onset of the first event that was missed.
        missed_onsets = self._evaluate_term(f"{MISSED}_onset")
        missed_onsets = np.where(
            self.answered, np.nan, np.nan if missed_onsets is None else missed_onsets
        )
        for name, event in design.events.items():
            occurred = (
                self.answered if event.choices is None else self.choice_counts >= event.choices
            )
            onset = self._evaluate_time(event.onset, f"the onset of {name}", occurred)
            duration = self._evaluate_time(
                event.duration, f"the duration of {name}", occurred, minimum=0
            )
            missed_onsets = np.where(np.isnan(missed_onsets) & ~occurred, onset, missed_onsets)
            trial_onsets = (
                np.where(occurred, onset, np.nan) if trial_onsets is None else trial_onsets
            )
            self._require_within_trial(name, onset, duration, trial_onsets, occurred)
            for suffix, selected, signals in self._get_parametric_modulators(
                event, occurred, conditions
            ):
                columns = {"onset": onset, "duration": duration} | signals
                if (
                    event.typical_rt
                    and (speed := _compute_speed(duration, selected, event)) is not None
                ):
                    impulses = {"onset": onset, "duration": np.zeros(len(onset))}
                    nuisance_types.append(
                        (f"{NUISANCE_PREFIX}impulse_{name}{suffix}", selected, impulses)
                    )
                    columns |= {
                        f"{SPEED_PREFIX}{modulator}": (values - values[selected].mean()) * speed
                        for modulator, values in signals.items()
                    }
                trial_types.append((name + suffix * design.own_means, selected, columns))
        missed_durations = np.full(len(missed_onsets), float(design.missed))
        trial_types.append(
            (
                MISSED,
                ~np.isnan(missed_onsets),
                {"onset": missed_onsets, "duration": missed_durations},
            )
        )
        return _stack_trial_types(
            [trial_type for trial_type in (*trial_types, *nuisance_types) if trial_type[1].any()]
            or trial_types
        )

    def _get_conditions(self) -> "pd.Series[str] | None":
        sources = [
            (self.fitted, "condition"),
            (self.timed, "condition"),
            (self.timed, "trial_type"),
        ]
        for raw, name in sources:
            if name in raw.cells:
                labels = raw.read_labels(name)
                raw.reject_rows(labels.isna() & self.answered, name, "Fill it in.")
                return pd.Series(labels).astype("str").str.casefold()
        return None

    def _get_parametric_modulators(
        self, event: Event, occurred: Bools, conditions: "pd.Series[str] | None"
    ) -> Iterator[_TrialType]:
        expressions = {
            **event.modulators,
            **{NUISANCE_PREFIX + n: t for n, t in event.covariates.items()},
        }
        signals = {
            name: self._evaluate_signal(expression) for name, expression in expressions.items()
        }
        masks_by_suffix = {"": occurred}
        if signals and conditions is not None:
            labels = conditions.to_numpy()
            masks_by_suffix = {
                f"_{to_regressor_name(label)}": occurred & (labels == label)
                for label in sort_conditions(labels[occurred])
            }
        for suffix, selected in masks_by_suffix.items():
            # Another condition's model may record a signal that this one's does not.
            recorded = {n: x for n, x in signals.items() if not np.isnan(x[selected]).all()}
            for name, values in recorded.items():
                self._reject_trials(
                    selected & np.isnan(values), f"has no value for {expressions[name]}"
                )
            yield suffix, selected, {name + suffix: values for name, values in recorded.items()}

    def _reject_trials(self, is_invalid: Bools, problem: str) -> None:
        if is_invalid.any():
            raise DataError(
                f"{self.timed.format_location(int(is_invalid.argmax()))}: this trial {problem}."
            )

    def _evaluate_signal(self, expression: str) -> Floats:
        rectifier, name = (
            match.groups()
            if (match := _RECTIFIER_PATTERN.fullmatch(expression))
            else ("", expression)
        )
        for raw in (self.fitted, self.timed):
            if normalize_name(name) in raw.cells:
                return np.clip(
                    raw.read_numbers(normalize_name(name)), *_RECTIFIER_BOUNDS[rectifier]
                )
        available = [*self.fitted.cells.columns, *self.timed.cells.columns.drop("answered")]
        hint = f" Add that column, or give {format_option('fits')}."
        raise DataError(
            format_unknown("signal", name, available) + hint * self.fitted.cells.columns.empty
        )

    def _evaluate_time(
        self, options: Any, description: str, is_required: Bools, minimum: float = -np.inf
    ) -> Floats:
        missing = []
        for option in list_alternatives(options):
            terms = {
                term: self._evaluate_term(term)
                for term in map(normalize_name, str(option).split("+"))
            }
            if len(term_values := [x for x in terms.values() if x is not None]) == len(terms):
                total: Floats = np.sum(term_values, axis=0)
                self._reject_trials(
                    is_required & ~(total >= minimum), f"has no usable {option}, {description}"
                )
                return total
            missing += [term for term, values in terms.items() if values is None]
        raise create_missing_column_error(self.timed, missing[0])

    def _evaluate_term(self, term: str) -> Floats | None:
        if (number := parse_number(term)) is not None:
            return np.full(len(self.answered), number)
        tables = (raw for raw in (self.timed, self.fitted) if term in raw.cells)
        return next((raw.read_numbers(term) for raw in tables), None)

    def _require_within_trial(
        self, name: str, onset: Floats, duration: Floats, trial_onsets: Floats, occurred: Bools
    ) -> None:
        """Reject events outside their trial, which indicate milliseconds or another clock."""
        order, next_onsets = np.argsort(trial_onsets), np.empty(len(trial_onsets))
        next_onsets[order] = np.append(trial_onsets[order][1:], np.inf)
        self._reject_trials(
            occurred & ((onset < trial_onsets - 1e-3) | (onset + duration / 2 >= next_onsets)),
            f"has its {name} before its start, or into the next trial. Give all times in seconds "
            "from the first volume. If blocks are runs, use "
            + format_option("match", {"run": "block"}),
        )


def _compute_speed(durations: Floats, selected: Bools, event: Event) -> Floats | None:
    """The amplitude that, added to 1, gives a boxcar the area of one that lasts `typical_rt`.

    None if the durations are constant, since the regressors would then be collinear.
    """
    clipped = np.maximum(durations, _MIN_RT)
    if not selected.any() or np.log(clipped[selected]).std() < _MIN_LOG_RT_SD:
        return None
    return event.typical_rt / clipped - 1


def _stack_trial_types(trial_types: Sequence[_TrialType]) -> pd.DataFrame:
    """One table, sorted by onset. A modulator is NaN in the rows of other trial types."""
    nan_column = np.full(len(trial_types[0][1]), np.nan)
    table: dict[str, Any] = {
        name: np.concatenate(
            [columns.get(name, nan_column)[selected] for _, selected, columns in trial_types]
        )
        for name in dict.fromkeys(name for *_, columns in trial_types for name in columns)
    }
    types = np.repeat(
        [name for name, *_ in trial_types], [selected.sum() for _, selected, _ in trial_types]
    )
    times = {name: table.pop(name) for name in ("onset", "duration")}
    table = times | {"trial_type": pd.Categorical(types, pd.unique(types))} | table
    order = np.argsort(table["onset"], kind="stable")
    return pd.DataFrame({name: values[order] for name, values in table.items()})
