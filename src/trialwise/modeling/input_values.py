"""Reads the per-trial inputs of a traced rule from a table."""

import numpy as np
import pandas as pd

from trialwise.core.arrays import Bools, Floats, Ints
from trialwise.core.errors import DataError, format_list, format_unknown
from trialwise.core.option_syntax import format_option
from trialwise.data.column_names import STIMULUS_COLUMNS
from trialwise.data.ordering import compute_group_ids
from trialwise.data.raw_table import RawTable, find_name
from trialwise.data.stimuli import get_stimulus_ids
from trialwise.data.trials import Trials
from trialwise.distributions.base import Support
from trialwise.modeling.inputs import (
    AskedInput,
    CodeInput,
    ColumnInput,
    ObservationInput,
    OutcomeInput,
    PairInput,
    ScoredCountInput,
    StimulusInput,
    TableInput,
)

_REQUIRED_MESSAGE = "The model needs it on every answered trial."


def get_session_ids(trials: Trials) -> Ints:
    return compute_group_ids(trials.table, ["participant", *trials.restarts])


def get_pair_indices(trials: Trials) -> Ints:
    """Each trial's pair, counted from 0 within its session."""
    return _rank_within_group(
        get_session_ids(trials), compute_group_ids(trials.table, ["condition"])
    )


def get_stimulus_indices(trials: Trials) -> Ints:
    """[trial, option]: the stimulus shown, counted from 0 within the session."""
    names = STIMULUS_COLUMNS[: trials.options]
    if not any(name in trials.table for name in names):
        return get_pair_indices(trials)[:, None] * trials.options + np.arange(trials.options)
    raw, is_answered = trials.raw, trials.table[trials.kind.choices[0]].notna().to_numpy()
    for name in names:
        _resolve_column(raw, name)
    codes = trials.labels.get("choice", [])
    if codes and codes not in ([str(k + j) for j in range(len(codes))] for k in (0, 1)):
        example = format_option("sides", {"choice": {codes[0]: names[0]}})
        raise DataError(
            f"The choices of {raw.source} are {format_list(codes)}, which does not say which of "
            f"{format_list(names)} was chosen. Map each code, as in {example}."
        )
    stimulus_ids = get_stimulus_ids(trials.table)[:, : trials.options]
    for name, stimulus in zip(names, stimulus_ids.T, strict=True):
        raw.reject_rows((stimulus < 0) & is_answered, name, _REQUIRED_MESSAGE)
    sessions = np.repeat(get_session_ids(trials), trials.options)
    return _rank_within_group(sessions, stimulus_ids.ravel()).reshape(-1, trials.options)


def _rank_within_group(group: Ints, item: Ints) -> Ints:
    return pd.Series(item).groupby(group).rank(method="dense").to_numpy(np.int64) - 1


def get_no_feedback_mask(trials: Trials) -> Bools:
    """The trials that are declared to have shown no outcome."""
    table = trials.table
    return (
        table["no_feedback"].to_numpy() == 1
        if "no_feedback" in table
        else np.zeros(len(table), bool)
    )


def get_input_values(trials: Trials, key: TableInput) -> tuple[Floats, float]:
    """An input's value on each trial, and the value that pads its lanes."""
    table = trials.table
    match key:
        case CodeInput(column):
            return np.nan_to_num(table[column].to_numpy()) - 1, -1
        case ScoredCountInput():
            return trials.count_scored_responses(), 0
        case PairInput():
            return get_pair_indices(trials).astype(float), 0
        case StimulusInput(option):
            return get_stimulus_indices(trials)[:, option].astype(float), 0
        case AskedInput(column):
            return _get_asked_flags(trials, column), 0
        case ObservationInput(column, support):
            values = _get_observations(trials, column, support)
        case OutcomeInput(column, is_binary=True):
            values = _binarize_outcomes(trials, column)
        case OutcomeInput(column):
            values = get_outcomes(trials, column) / trials.outcome_scale
        case ColumnInput(column, stage):
            read = _get_first_option_side if column == "side1" else _read_numeric_column
            values = read(trials, column, _get_answered_mask(trials, stage))
    return values, np.nan  # only on trials that are neither scored nor learned from


def _get_answered_mask(trials: Trials, stage: int) -> Bools:
    """A mask of the trials that require an input that is read after `stage` responses."""
    responses = trials.kind.responses
    is_answered = trials.table[responses[min(stage, len(responses) - 1)]].notna()
    return is_answered.to_numpy()


def _get_asked_flags(trials: Trials, column: str) -> Floats:
    """From the schedule's `COLUMN_asked`, or else the trials with a recorded response."""
    raw, flag_column = trials.raw, f"{column}_asked"
    if flag_column in raw.cells:
        return raw.read_numbers(flag_column)
    is_present = raw.cells[column].notna().to_numpy() if column in raw.cells else np.zeros(0)
    return is_present.astype(float) if is_present.any() else np.ones(len(trials))


def _get_observations(trials: Trials, column: str, support: Support) -> Floats:
    raw, is_answered = trials.raw, _get_answered_mask(trials, 0)
    column = _resolve_column(raw, column)
    values = np.where(is_answered, raw.read_numbers(column, is_answered), np.nan)
    if np.isnan(values).all():
        raise DataError(f"The model observes {column}, which is empty throughout {raw.source}.")
    is_valid = support.contains(values) & (
        values == values.round() if support.is_discrete else True
    )
    remedy = f"The model's distribution needs {support}. For no response, leave the cell empty."
    raw.reject_rows(~is_valid & ~np.isnan(values), column, remedy)
    return values - support.low if support.is_discrete else values


def get_outcomes(trials: Trials, name: str) -> Floats:
    """The outcome, or what one option would have given. It is NaN where none was shown."""
    if name == trials.kind.outcome:
        return trials.table[name].to_numpy(float)
    is_hidden = get_no_feedback_mask(trials)
    is_required = _get_answered_mask(trials, len(trials.kind.choices)) & ~is_hidden
    return np.where(is_hidden, np.nan, _read_numeric_column(trials, name, is_required))


def _binarize_outcomes(trials: Trials, name: str) -> Floats:
    """An outcome as 1 or 0, by whether it is the better of its condition's two."""
    kind, raw = trials.kind, trials.raw
    scheduled = kind.get_scheduled_columns(trials.options)
    outcomes = {n: get_outcomes(trials, n) for n in ([name] if name == kind.outcome else scheduled)}
    values, condition = outcomes[name], compute_group_ids(trials.table, ["condition"])
    by_condition = pd.DataFrame(outcomes).groupby(condition)
    worst = by_condition.min().min(axis=1).reindex(condition).to_numpy()
    best = by_condition.max().max(axis=1).reindex(condition).to_numpy()
    raw.reject_rows(
        (worst < values) & (values < best),
        name,
        "That lies between this condition's worst and best outcomes, but the model needs just two. "
        "If gains and losses come from different pairs, give each pair its own condition.",
    )
    raw.reject_rows(
        (worst == best) & ~np.isnan(values) & trials.table["scored"].to_numpy(),
        name,
        "This condition has no other outcome, so it is not clear whether that is the better one.",
    )
    return np.where(np.isnan(values), np.nan, values > np.where(worst < best, worst, 0))


def _get_first_option_side(trials: Trials, name: str, is_required: Bools) -> Floats:
    """The side of option 1, as 1 or 2. The side of the response and the choice also imply it."""
    raw, source = trials.raw, name if name in trials.table else "choice_side"
    if source not in trials.table or "choice" not in trials.table:
        raise DataError(
            f"The model needs the side of each option, which {raw.source} lacks. Name the "
            f"column of the chosen side with {format_option('columns', {'choice_side': 'NAME'})}, "
            f"or use {format_option('sides')}."
        )
    labels = raw.read_labels(source)
    raw.reject_rows(labels.isna() & is_required, source, _REQUIRED_MESSAGE)
    counts = pd.Series(labels[is_required] if is_required.any() else labels).value_counts()
    sides = sorted(counts.index[:2])
    raw.reject_rows(
        is_required & ~labels.isin(sides), source, f"The two sides are {format_list(sides)}."
    )
    side = np.where(labels.isna(), np.nan, 2.0 - labels.isin(sides[:1]))
    return side if source == name else np.where(trials.table["choice"] == 1, side, 3 - side)


def _read_numeric_column(trials: Trials, name: str, is_required: Bools) -> Floats:
    """A numeric column, which may be blank unless `is_required`."""
    table, raw, scheduled = (
        trials.table,
        trials.raw,
        trials.kind.get_scheduled_columns(trials.options),
    )
    if name in scheduled and name not in table and "forgone" in table and trials.options == 2:
        is_chosen = table["choice"] == scheduled.index(name) + 1
        return np.where(
            is_chosen,
            table[trials.kind.outcome],
            _read_numeric_column(trials, "forgone", is_required),
        )
    if name in trials.participants and name not in table:
        raw = RawTable(
            raw.cells.assign(
                **{name: trials.participants[name].to_numpy()[trials.participant_index]}
            )
        )
    name = _resolve_column(raw, name)
    values = raw.read_numbers(name, is_required)
    raw.reject_rows(np.isnan(values) & is_required, name, _REQUIRED_MESSAGE)
    return values


def _resolve_column(raw: RawTable, name: str) -> str:
    """The table's spelling of the column `name`."""
    if (column_name := find_name(name, raw.cells.columns)) is None:
        raise DataError(
            f"The model needs a column that {raw.source} lacks. "
            f"{format_unknown('column', name, raw.cells.columns)}"
        )
    return column_name
