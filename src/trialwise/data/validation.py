"""Builds validated trials from a table with the standard columns."""

import numpy as np
import pandas as pd

from trialwise.core.arrays import Bools, Floats
from trialwise.core.errors import DataError, format_unknown
from trialwise.core.option_syntax import format_option
from trialwise.data import plausibility
from trialwise.data.choices import encode_like_choices, encode_options
from trialwise.data.column_names import LABEL_COLUMNS, STAGES, require_columns
from trialwise.data.duplicates import reject_duplicate_rows
from trialwise.data.missing_codes import find_missing_codes, parse_codes
from trialwise.data.options import ReadingSettings, is_confirmed
from trialwise.data.ordering import (
    compute_group_ids,
    compute_positions,
    compute_presentation_order,
    reject_ambiguous_order,
    resolve_restarts,
)
from trialwise.data.participants import read_participant_ids, read_participants
from trialwise.data.quantities import read_quantities, resolve_constants
from trialwise.data.raw_table import RawTable, find_name, normalize_label
from trialwise.data.sources import Source
from trialwise.data.task_spec import STATE_COLUMN, TaskSpec
from trialwise.data.trials import Trials


def build_trials(
    raw: RawTable, kind: TaskSpec, reading: ReadingSettings, participants: Source | None = None
) -> Trials:
    optional = raw.cells.columns.intersection(["better"])  # a file without it would lose accuracy
    require_columns(raw, ["participant", *kind.required_columns, *optional])
    table = _read_key_columns(raw)
    order = compute_presentation_order(raw, table)
    labels = _add_responses(raw, table, kind, reading)
    if "trial" not in table:
        answered_rows = np.flatnonzero(table[kind.outcome or kind.responses[-1]].notna())
        reject_duplicate_rows(
            raw, compute_group_ids(table, ["participant", *STAGES]), answered_rows
        )
    table["scored"] = _read_scored(raw, table, kind, reading)
    for name in raw.cells.columns.difference(table.columns, sort=False):
        table[name] = raw.infer_column(name)
    scale = reading.outcome_scale or 1.0
    if kind.outcome and reading.outcome_scale is None:
        outcomes = table[kind.outcome].to_numpy()
        if not _is_outcome_confirmed(kind.outcome, reading):
            plausibility.check_extreme_outcomes(raw, kind.outcome, outcomes)
        scale = float(np.abs(np.nan_to_num(outcomes)).max()) or 1.0

    table = table.take(order).reset_index(drop=True)
    stages = resolve_restarts(raw, table, kind, reading)
    reject_ambiguous_order(raw, table, order, stages)
    if "trial" not in table:
        numbers = table.groupby(compute_group_ids(table, ["participant", *stages])).cumcount() + 1
        table.insert(list(table).index(kind.responses[0]), "trial", numbers)
    ids = table["participant"].cat.categories.rename("participant")
    participant_table = pd.DataFrame(index=ids)
    if participants is not None:
        participant_table = read_participants(participants, ids, reading.columns)
    option_count = len(labels[kind.choices[0]]) if kind.choices else 0
    origin = raw.cells.index[order]
    return Trials(
        table,
        participant_table,
        kind,
        option_count,
        scale,
        origin,
        *compute_positions(table, stages),
        stages,
        resolve_constants(kind, reading.constants, table),
        labels,
    )


def _read_key_columns(raw: RawTable) -> pd.DataFrame:
    """The columns that identify each row: participant, stages, condition and trial."""
    columns = {"participant": read_participant_ids(raw)}
    filters = f"{format_option('keep')} or {format_option('drop')}"
    hint = f"Leave out rows that are not trials with {filters}."
    for name in LABEL_COLUMNS[1:]:
        if name in raw.cells:
            columns[name] = raw.read_labels(name)
            raw.reject_rows(columns[name].isna(), name, f"Every trial needs its {name}. {hint}")
            plausibility.check_spelling(raw, name, columns[name])
    if "trial" in raw.cells:
        trial = raw.read_numbers("trial")
        is_invalid = ~(abs(trial) < 1e15) | (trial != np.floor(trial))
        raw.reject_rows(is_invalid, "trial", f"Give a whole number. {hint}")
        columns["trial"] = trial.astype(np.int64)
    return pd.DataFrame(columns)


def _add_responses(
    raw: RawTable, table: pd.DataFrame, kind: TaskSpec, reading: ReadingSettings
) -> dict[str, list[str]]:
    """Add the kind's columns. Choices, states and outcomes after a miss are blanked."""
    is_reached = np.ones(len(table), bool)
    pair = compute_group_ids(table, ["condition"])
    labels = {}
    option_count = kind.option_count or reading.options
    for name in kind.coded_columns:
        count = kind.state_count if name == STATE_COLUMN else option_count
        encoded = encode_options(raw, name, is_reached, pair, count)
        labels[name], is_reached = encoded.labels, encoded.numbers > 0
        table[name] = np.where(is_reached, encoded.numbers, np.nan)
        if (rt_column := kind.rt_columns.get(name)) in raw.cells:
            table[rt_column] = pd.Series(raw.infer_column(str(rt_column))).where(is_reached)
        if kind.choices == (name,) and "better" in raw.cells:
            table["better"] = encode_like_choices(raw, "better", encoded)
        if name == STATE_COLUMN:
            pair = encoded.numbers  # each state has its own options
    if kind.outcome:
        _add_outcomes(raw, table, kind, kind.outcome, is_reached, reading)
    is_answered = table[kind.choices[0]].notna().to_numpy() if kind.choices else is_reached
    for name, values in read_quantities(raw, kind, is_answered).items():
        table[name] = values
    return labels


def _add_outcomes(
    raw: RawTable,
    table: pd.DataFrame,
    kind: TaskSpec,
    column: str,
    is_reached: Bools,
    reading: ReadingSettings,
) -> None:
    if "no_feedback" in raw.cells:
        is_feedback_hidden = _read_flags(
            raw, "no_feedback", "Give 1 if the trial showed no outcome, or else 0."
        )
        if not kind.has_stimulus_pairs:
            raw.reject_rows(
                is_feedback_hidden, "no_feedback", f"Every {kind.name} trial needs feedback."
            )
        table["no_feedback"] = is_feedback_hidden.astype(int)
        # A recorded but hidden outcome causes no learning.
        is_reached = is_reached & ~is_feedback_hidden
    outcomes = raw.read_numbers(column, is_reached)
    remedy = (
        "A choice was made, so give its outcome, or 0 for none. For a miss, leave the choice empty."
    )
    if kind.has_stimulus_pairs:
        option = format_option("no_feedback", {"phase": "test"})
        remedy += f" If the task showed no outcome, say where, as in {option}."
    raw.reject_rows(np.isnan(outcomes) & is_reached, column, remedy)
    table[column] = outcomes = np.where(is_reached, outcomes, np.nan)
    if (is_missed := _find_coded_misses(raw, column, outcomes, reading)).any():
        blanked = [kind.choices[-1], kind.rt_columns[kind.choices[-1]], column]
        table.loc[is_missed, table.columns.intersection(blanked)] = np.nan


def _is_outcome_confirmed(column: str, reading: ReadingSettings) -> bool:
    file_name = reading.columns.get(column)
    return is_confirmed(column, reading.confirm) or bool(find_name(file_name, reading.confirm))


def _find_coded_misses(
    raw: RawTable, column: str, outcomes: Floats, reading: ReadingSettings
) -> Bools:
    """The trials whose outcome is a declared code for a miss. Raises for an undeclared code."""
    codes = [] if _is_outcome_confirmed(column, reading) else find_missing_codes(outcomes)
    declared = [code for code in codes if code in parse_codes(reading.missing)]
    for code in codes:
        if code not in declared and abs(code) != reading.outcome_scale:
            others = outcomes[~np.isin(outcomes, codes)]
            raw.reject_rows(
                outcomes == code,
                column,
                f"The other outcomes are {np.nanmin(others):g} to {np.nanmax(others):g}. If it "
                f"marks a missed trial, add {format_option('missing', code)}. If it is real, add "
                f"{format_option('confirm', column)}.",
            )
    return np.isin(outcomes, declared)


def _read_flags(raw: RawTable, name: str, remedy: str) -> Bools:
    flags = raw.read_numbers(name)
    raw.reject_rows((flags != 0) & (flags != 1), name, remedy)
    return flags == 1


def _read_scored(
    raw: RawTable, table: pd.DataFrame, kind: TaskSpec, reading: ReadingSettings
) -> Bools:
    scored = np.ones(len(table), bool)
    if "scored" in raw.cells:
        scored = _read_flags(raw, "scored", "Give 1, or 0 for an unscored trial.")
    conditions = (
        table["condition"].cat.categories if "condition" in table else pd.Index([], dtype="str")
    )
    # Built-in tasks can simulate a subset of a design. `miscoding` checks subsets in real data.
    names, default = set(map(normalize_label, conditions)), []
    for control, others in kind.control_conditions.items():
        design = {control, *others}
        if names == design or (names < design and "scored" not in raw.cells):
            default.append(control)
    for name in default if reading.unscored is None else reading.unscored:
        matches = np.array(
            [normalize_label(text) == normalize_label(name) for text in conditions], bool
        )
        if matches.any():
            scored &= ~matches[table["condition"].cat.codes]
        elif reading.unscored is not None:
            raise DataError(format_unknown("condition", name, conditions))
    return scored
