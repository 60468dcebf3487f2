"""Sorts trials into presentation order, and resolves where learning restarts."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from trialwise.core.arrays import Bools, Ints
from trialwise.core.errors import DataError
from trialwise.core.option_syntax import format_option
from trialwise.data.column_names import STAGES
from trialwise.data.options import ReadingSettings
from trialwise.data.raw_table import RawTable, find_name, parse_number
from trialwise.data.stimuli import get_stimulus_ids
from trialwise.data.task_spec import TaskSpec


def compute_group_ids(table: pd.DataFrame, columns: Sequence[str]) -> Ints:
    """An ID for each combination of the categorical `columns` that are in `table`.

    For a single column, the IDs are its category codes.
    """
    present = [table[name].cat for name in columns if name in table]
    numbers = np.asarray(present[0].codes if present else np.zeros(len(table)), np.int64)
    for labels in present[1:]:
        numbers = pd.factorize(numbers * len(labels.categories) + labels.codes.to_numpy())[0]
    return numbers


def compute_sequence_ids(table: pd.DataFrame, restarts: Sequence[str]) -> Ints:
    """An ID for each learning sequence: one participant and condition, between restarts."""
    return compute_group_ids(table, ["participant", *restarts, "condition"])


def compute_presentation_order(raw: RawTable, table: pd.DataFrame) -> Ints:
    """Row indices sorted by participant, stage and trial. File order breaks ties."""
    participant_index = compute_group_ids(table, ["participant"])
    stages = [name for name in STAGES if name in table]
    trial = table["trial"].to_numpy() if "trial" in table else np.arange(len(table))
    if (
        not stages
        and (
            (np.diff(participant_index) > 0)
            | (np.diff(participant_index) == 0) & (np.diff(trial) > 0)
        ).all()
    ):
        return np.arange(len(table))
    keys, segment = [participant_index], participant_index
    for depth, name in enumerate(stages):
        parent, segment = segment, compute_group_ids(table, ["participant", *stages[: depth + 1]])
        # Segments are sorted by trial number if that is continuous, or else by their labels.
        if "trial" in table and not _find_duplicates(parent, trial).any():
            keys.append(pd.Series(trial).groupby(segment).transform("min").to_numpy())
        numbers = [parse_number(label) for label in table[name].cat.categories]
        keys.append(segment if None in numbers else np.array(numbers)[table[name].cat.codes])
    if not _find_duplicates(segment, trial).any():
        return np.lexsort([trial, *keys[::-1]])

    # Trials may be numbered within each pair. Each pair then keeps its row indices in the file.
    pair = compute_sequence_ids(table, stages)
    _reject_duplicate_trials(raw, table, pair, trial)
    order = np.empty(len(table), np.int64)
    order[np.argsort(pair, kind="stable")] = np.lexsort([trial, pair])
    return order[np.lexsort(keys[::-1])]


def _find_duplicates(group: Ints, trial: Ints) -> Bools:
    rank, distinct = pd.factorize(trial)
    return pd.Index(group * len(distinct) + rank).duplicated()


def _reject_duplicate_trials(raw: RawTable, table: pd.DataFrame, pair: Ints, trial: Ints) -> None:
    is_duplicate = _find_duplicates(pair, trial)
    if is_duplicate.any():
        second = int(is_duplicate.argmax())
        first = int(((pair == pair[second]) & (trial == trial[second])).argmax())
        raw.reject_rows(
            is_duplicate,
            "trial",
            f"Participant {table['participant'].iloc[second]} already has that trial at "
            f"{raw.format_location(first)}. Delete repeated rows or, if the numbers start "
            "again in each session or block, name that column, as in "
            f"{format_option('columns', {'session': 'NAME'})}.",
        )


def resolve_restarts(
    raw: RawTable, table: pd.DataFrame, kind: TaskSpec, reading: ReadingSettings
) -> tuple[str, ...]:
    """The stages at which learning restarts. `table` is in presentation order."""
    for name in (*reading.restart, *reading.carry_over):
        if find_name(name, table.columns) is None:
            raise DataError(f"{raw.source} has no column {name} to restart or carry over at.")
    if find_name("condition", reading.carry_over):
        raise DataError(
            "Each condition is learned separately. If that column names blocks across which "
            f"learning continues, add {format_option('columns', {'block': 'condition'})} and "
            f"{format_option('carry_over', 'block')}."
        )
    is_continuous = kind.blocks_are_pauses or kind.outcome is None
    restart_stages: list[str] = []
    outer = ["participant"]
    for name in (stage for stage in STAGES if stage in table):
        parent, segment = compute_group_ids(table, outer), compute_group_ids(table, [*outer, name])
        outer.append(name)
        if name in reading.carry_over or (
            is_continuous and name != "session" and name not in reading.restart
        ):
            continue
        if name not in reading.restart and segment.max() > parent.max():
            remedy = (
                f"Say whether learning starts afresh in each ({format_option('restart', name)}) "
                f"or goes on ({format_option('carry_over', name)})."
            )
            if name != "session" and not _has_disjoint_stimuli(table, outer):
                raise DataError(f"{raw.source} has several {name}s in a session. {remedy}")
            if kind.blocks_are_pauses and _has_continuous_numbering(table, parent, segment):
                raise DataError(
                    f"{raw.source} has trial numbers that run on across sessions. {remedy}"
                )
        restart_stages = outer[1:] if name in reading.restart else [*restart_stages, name]
    return tuple(restart_stages)


def _has_disjoint_stimuli(table: pd.DataFrame, columns: list[str]) -> bool:
    """Whether no condition or stimulus spans segments, which makes a restart irrelevant."""
    stimulus_ids = get_stimulus_ids(table)
    rows, stimulus = np.nonzero(stimulus_ids >= 0)[0], stimulus_ids[stimulus_ids >= 0]
    parent, segment = (compute_group_ids(table, names)[rows] for names in (columns[:-1], columns))
    if (pd.Series(segment).groupby([parent, stimulus]).nunique() > 1).any():
        return False
    within, across = ([*names, "condition"] for names in (columns, columns[:-1]))
    return (
        "condition" in table
        and compute_group_ids(table, within).max() == compute_group_ids(table, across).max()
    )


def _has_continuous_numbering(table: pd.DataFrame, parent: Ints, segment: Ints) -> bool:
    if "trial" not in table:
        return False
    is_boundary = (np.diff(segment) != 0) & (np.diff(parent) == 0)
    return bool((np.diff(table["trial"].to_numpy())[is_boundary] > 0).any())


def reject_ambiguous_order(
    raw: RawTable, table: pd.DataFrame, order: Ints, restarts: Sequence[str]
) -> None:
    """If learning carries over between segments, their numbers must agree with the row order."""
    stages = [name for name in STAGES if name in table]
    if len(stages) == len(restarts):
        return
    session, segment = (
        compute_group_ids(table, ["participant", *names]) for names in (restarts, stages)
    )
    if np.count_nonzero(np.diff(segment[np.argsort(order)])) > segment.max():
        return  # the rows are shuffled, so their order is uninformative
    is_conflict = (np.diff(session) == 0) & (np.diff(segment) != 0) & (np.diff(order) < 0)
    if "trial" in table:
        is_conflict &= np.diff(table["trial"].to_numpy()) <= 0
    if is_conflict.any():
        raise DataError(
            f"{raw.format_location(order[is_conflict.argmax() + 1])}: the file's rows "
            "and its numbers for "
            f"{' and '.join(stages)} give different orders, and learning carries over. Number the "
            "trials straight through each session, or number those parts as they were presented."
        )


def compute_positions(table: pd.DataFrame, restarts: Sequence[str]) -> tuple[Ints, Ints]:
    """Each trial's position in its learning sequence, and the count of deleted rows before it.

    Skipped trial numbers count only if most increments are 1 and the session has one pair.
    """
    session = compute_group_ids(table, ["participant", *restarts])
    steps = np.diff(table["trial"].to_numpy(), prepend=0)
    is_continuation = np.diff(session, prepend=-1) == 0
    sequence = compute_sequence_ids(table, restarts)
    if "condition" in table:
        is_continuation &= (
            np.bincount(session[np.unique(sequence, return_index=True)[1]])[session] == 1
        )
    is_consecutive = np.count_nonzero(steps[is_continuation] == 1) > 0.6 * np.count_nonzero(
        is_continuation
    )
    skipped = np.where(is_continuation & is_consecutive, np.maximum(steps - 1, 0), 0)
    return pd.Series(1 + skipped).groupby(sequence).cumsum().to_numpy(), skipped
