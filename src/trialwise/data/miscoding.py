"""Rejects trials whose choices, outcomes or conditions are probably miscoded."""

from dataclasses import replace

import numpy as np
import pandas as pd

from trialwise.core.errors import DataError, format_list
from trialwise.core.option_syntax import format_option
from trialwise.data.column_names import get_task_columns
from trialwise.data.learning_tests import ChoiceHistory, assess_learning, is_running_total
from trialwise.data.missing_codes import resolve_missing_codes
from trialwise.data.options import EVERY_COLUMN, ReadingSettings, is_confirmed
from trialwise.data.raw_table import RawTable, find_name, normalize_label
from trialwise.data.trials import Trials
from trialwise.data.unmapped_columns import check_unused_columns

_MIN_RATIO_TO_UNIFORM = 1 / 3
_MIN_CONSTANT_OUTCOME_COUNT = 10


def check_predictors(trials: Trials, reading: ReadingSettings) -> Trials:
    """`trials` with the `confirm`, `factor` and `missing` settings applied to their predictors."""
    confirm = tuple(
        name if name == EVERY_COLUMN else _resolve_column(trials, reading, name)
        for name in reading.confirm
    )
    trials = _resolve_covariate_codes(replace(trials, confirmed_columns=confirm), reading)
    return _convert_factors(trials, reading)


def check_responses(trials: Trials, reading: ReadingSettings, *, has_scored_column: bool) -> Trials:
    """`trials` with their reading warnings."""
    kind, confirm = trials.kind, trials.confirmed_columns
    if reading.unscored is None:
        for control in kind.control_conditions:
            _check_control_condition(trials, control, has_scored_column=has_scored_column)
    if not (reading.options or kind.option_count) and trials.options > 2:
        _check_last_option(trials)
    for name in kind.measurements:
        trials = _resolve_trial_codes(trials, [name], trials.table[name].notna(), reading)
    if (outcome := kind.outcome) is None:
        return trials
    if not is_confirmed(outcome, confirm):
        counterfactuals = ["forgone", *kind.get_scheduled_columns(trials.options)]
        trials = _resolve_trial_codes(
            trials, counterfactuals, trials.table[outcome].notna(), reading
        )
    history = ChoiceHistory.from_trials(trials)
    if not is_confirmed(outcome, confirm) and is_running_total(history):
        raise DataError(
            f"{trials.raw.source}: {outcome} looks like a running total, since it stays near its "
            "last value even when the choice changes. Name the column of each trial's own outcome "
            f"with {format_option('columns', {outcome: 'NAME'})}. If this is that column, add "
            f"{format_option('confirm', outcome)}."
        )
    warnings = check_unused_columns(trials, history, reading.carry_over)
    if kind.requires_learning and not is_confirmed(kind.choices[0], confirm):
        warnings += _check_learning(trials, history)
    return replace(trials, warnings=tuple(warnings))


def _resolve_column(trials: Trials, reading: ReadingSettings, name: str) -> str:
    """The column's name in `trials`, from either its standard name or its source name."""
    renamed = {source_name: standard_name for standard_name, source_name in reading.columns.items()}
    return renamed.get(find_name(name, renamed)) or trials.locate_column(name)[1]


def _convert_factors(trials: Trials, reading: ReadingSettings) -> Trials:
    for name in reading.factor:
        table, column = trials.locate_column(name)
        if table is trials.table and column in get_task_columns(trials.kind, trials.options):
            option = format_option("factor")
            raise DataError(f"{option} is for predictors, but {column} describes the task.")
        converted = table.assign(**{column: RawTable(table).read_labels(column)})
        if table is trials.table:
            trials = replace(trials, table=converted)
        else:
            trials = replace(trials, participants=converted)
    return trials


def _resolve_covariate_codes(trials: Trials, reading: ReadingSettings) -> Trials:
    """Check the participants table, and trial columns that are constant within participants."""
    table, participant_index = trials.table, trials.participant_index
    row_labels = "Participant " + trials.participants.index.astype("str")
    settings = (row_labels, reading.missing, trials.confirmed_columns)
    participants = resolve_missing_codes(trials.participants, *settings)
    task_column_names = get_task_columns(trials.kind, trials.options)
    # Rows are sorted by participant.
    first_rows = np.flatnonzero(np.diff(participant_index, prepend=-1))
    for name in table.select_dtypes("number").columns.difference([*task_column_names], sort=False):
        values = table[name].to_numpy(float, na_value=np.nan)
        if np.array_equal(values, values[first_rows][participant_index], equal_nan=True):
            cleaned = resolve_missing_codes(table[[name]].iloc[first_rows], *settings)[name]
            table = table.assign(**{name: cleaned.array.take(participant_index)})
    return replace(trials, table=table, participants=participants)


def _resolve_trial_codes(
    trials: Trials, columns: list[str], rows: "pd.Series[bool]", reading: ReadingSettings
) -> Trials:
    """Check `rows` of those `columns` that the table has for missing-value codes."""
    table = trials.table
    names = table.columns.intersection(columns)
    if names.empty:
        return trials
    row_labels = table["participant"][rows].cat.rename_categories("Participant {}".format)
    values = table.loc[rows, names]
    cleaned = resolve_missing_codes(
        values,
        pd.Index(row_labels),
        reading.missing,
        trials.confirmed_columns,
        is_rating=names[0] in trials.kind.measurements,
    )
    is_blanked = (cleaned.isna() & values.notna()).reindex(table.index, fill_value=False)
    changes = {name: table[name].mask(is_blanked[name]) for name in names[is_blanked.any()]}
    return replace(trials, table=table.assign(**changes))


def _check_control_condition(trials: Trials, control: str, *, has_scored_column: bool) -> None:
    """Outside its standard design, `control` may be either unscored or an ordinary condition."""
    table = trials.table
    if "condition" not in table:
        return
    conditions = table["condition"].cat.categories
    names = {normalize_label(text): text for text in conditions}
    others = trials.kind.control_conditions[control]
    if control not in names or set(names) == {control, *others}:
        return
    label = names[control]
    is_control = table["condition"] == label
    if has_scored_column and not table["scored"][is_control].any():
        return
    raise DataError(
        f"{trials.raw.source}: {is_control.mean():.0%} of trials are in condition '{label}'. Only "
        f"beside {' and '.join(others)} is that known to be a control, and the conditions here "
        f"are {format_list(conditions)}. If participants had nothing to learn in it, add "
        f"{format_option('unscored', label)}. If it counts like the others, add "
        f"{format_option('unscored', [])}."
    )


def _check_last_option(trials: Trials) -> None:
    """A code for a miss that follows the last option would be read as another option."""
    kind, column = trials.kind, trials.kind.choices[-1]
    choice = trials.table[column].to_numpy()
    outcome = trials.table[kind.outcome].to_numpy() if kind.outcome else np.zeros(len(choice))
    is_last = choice == trials.options
    proportion = is_last.sum() / np.count_nonzero(choice > 0)
    last_outcomes, other_outcomes = (
        pd.unique(outcome[rows & ~np.isnan(outcome)]) for rows in (is_last, ~is_last)
    )
    if proportion < _MIN_RATIO_TO_UNIFORM / trials.options:
        evidence = f"only {proportion:.0%} of choices"
    elif (
        is_last.sum() >= _MIN_CONSTANT_OUTCOME_COUNT
        and len(last_outcomes) == 1 < len(other_outcomes)
        and (last_outcomes[0] == 0 or last_outcomes[0] <= other_outcomes.min())
    ):
        evidence = f"{proportion:.0%} of choices, and its outcome is always {last_outcomes[0]:g}"
    else:
        return
    trials.raw.reject_rows(
        is_last,
        column,
        f"That is {evidence}. If it marks a missed choice, add "
        f"{format_option('missing', trials.options)}. If it is an option, add "
        f"{format_option('options', trials.options)}.",
    )


def _check_learning(trials: Trials, history: ChoiceHistory) -> list[str]:
    """Raises on positive evidence of no learning. Returns a warning if the test is inconclusive."""
    table, choice = trials.table, trials.kind.choices[0]
    transition_sign = None
    if trials.kind.state_count:
        # A recorded state already reveals side coding, by contradicting the transition probability.
        if not find_name("transition", table.columns):
            return []
        transition_sign = np.where(table[choice] == table["state"], 1.0, -1.0)
    option = format_option("columns", {"condition": "NAME"})
    pair_hint = f", or interleaved pairs need {option}" * trials.kind.has_stimulus_pairs
    causes = (
        f"Either {choice} is miscoded: it holds the screen side, not the stimulus, which "
        f"{format_option('sides')} converts{pair_hint}. Or the coding is right and these "
        f"participants learned too little: then add {format_option('confirm', choice)}."
    )
    match assess_learning(history, trials.options, transition_sign):
        case "absent":
            raise DataError(
                f"{trials.raw.source}: these choices show no learning. Participants repeat a "
                "choice as often after good outcomes as after bad ones, and about as often as "
                f"chance. {causes}"
            )
        case "inconclusive":
            return [f"These choices show no learning that can be told from chance. {causes}"]
    return []
