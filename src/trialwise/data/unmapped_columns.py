"""Detects unused columns that are sessions or stimulus pairs, and should have been mapped."""

import re
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from trialwise.core.arrays import Ints
from trialwise.core.errors import DataError
from trialwise.core.option_syntax import format_option
from trialwise.data.column_names import get_task_columns
from trialwise.data.learning_tests import ChoiceHistory, compute_pair_evidence
from trialwise.data.ordering import compute_group_ids
from trialwise.data.raw_table import find_name
from trialwise.data.stimuli import get_stimulus_columns
from trialwise.data.trials import Trials

_MAX_LEVEL_COUNT = 24
_MIN_TRIALS_PER_LEVEL = 8
_MAX_TESTED_LEVEL_COUNT = 200  # pairs can differ by session or participant
_MAX_BLANK_PROPORTION = 0.2
_PAIR_WORDS = {"pair", "condition", "cond", "cue", "context", "valence", "trialtype"}
_SESSION_WORDS = {"session", "sess", "ses", "visit", "day", "drug", "timepoint"}
_BLOCK_WORDS = {"block", "run", "phase", "game", "round"}
_PAIR_PATTERN = re.compile(r"pair|cond|cue|context|^state$|^stim(ulus|uli)?(_?set)?$", re.I)
_SESSION_PATTERN = re.compile("|".join(sorted(_SESSION_WORDS | _BLOCK_WORDS)), re.I)


def check_unused_columns(
    trials: Trials, history: ChoiceHistory, carry_over: Sequence[str] = ()
) -> list[str]:
    """Returns warnings. Raises for a column whose name, or whose effect on choices, is decisive."""
    columns = list(_find_partitioning_columns(trials, carry_over))
    is_blocked = {
        name: _is_blocked(trials.get_sequence_ids()[level >= 0], level[level >= 0])
        for name, level, _ in columns
    }
    # Stimulus-based models need no pairs, and the others reject stimuli that change.
    if trials.kind.has_stimulus_pairs and not get_stimulus_columns(trials.table):
        evidence = {
            name: compute_pair_evidence(
                history, level, is_suspected=_is_suspected_pair(trials, name, sizes)
            )
            for name, level, sizes in columns
            if not is_blocked[name]
        }
        if any(evidence.values()):
            name = max(evidence, key=evidence.__getitem__)
            advice = (
                f"{_format_pair_advice(trials, name)} An outcome affects the next choice with the "
                f"same {name}, and hardly the next with another."
            )
            raise DataError(f"{trials.raw.source}: {_format_message(name, advice)}")
    warnings = []
    for name, level, sizes in columns:
        if level.max() < _MAX_LEVEL_COUNT:
            warnings += (_check_as_session if is_blocked[name] else _check_as_pair)(
                trials, name, sizes
            )
    return warnings


def _find_partitioning_columns(
    trials: Trials, declared: Sequence[str]
) -> Iterator[tuple[str, Ints, Ints]]:
    """Unused columns that partition the sequences, with each row's level and the cell sizes.

    The level of a blank cell is -1.
    """
    table, step = trials.table, 1 + len(trials) // 2000
    used = get_task_columns(trials.kind, trials.options)
    if not trials.kind.state_count:
        used.remove("state")  # a common name for the stimulus pair
    for name in table.columns.difference([*used], sort=False):
        has_levels = 1 < table[name].iloc[::step].nunique() <= _MAX_TESTED_LEVEL_COUNT
        if not has_levels or "@" in name or find_name(name, declared):
            continue
        level = pd.factorize(table[name])[0]
        if np.mean(level < 0) > _MAX_BLANK_PROPORTION:
            continue
        sequence = trials.get_sequence_ids()
        sizes = np.bincount(pd.factorize((sequence * (level.max() + 1) + level)[level >= 0])[0])
        is_partition = len(sizes) >= 1.5 * (sequence.max() + 1)
        if (
            is_partition
            and np.median(sizes) >= _MIN_TRIALS_PER_LEVEL
            and not _is_transfer(table, level)
        ):
            yield name, level, sizes


def _is_transfer(table: pd.DataFrame, level: Ints) -> bool:
    """Whether `level` is the phase of a transfer task, across which learning carries over."""
    return (
        "no_feedback" in table
        and level.max() == 1
        and (table["no_feedback"] == level).nunique() == 1
    )


def _split_words(name: str) -> set[str]:
    """Both `visit_2` and `VisitNr` have the word "visit", and `trial_type` has "trialtype"."""
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]
    return {*words, "".join(words)}


def _check_as_session(trials: Trials, name: str, sizes: Ints) -> list[str]:
    # If the table has sessions, a column that partitions them can only be a block.
    option = (
        f"{format_option('columns', {'block': name})} and {format_option('restart', 'block')}"
        if "session" in trials.table
        else format_option("columns", {"session": name})
    )
    advice = f"looks like a session. If learning starts afresh in each, add {option}."
    error_words = _SESSION_WORDS | (
        set() if trials.kind.blocks_are_pauses else _BLOCK_WORDS | _PAIR_WORDS
    )
    is_likely = _SESSION_PATTERN.search(name) or _PAIR_PATTERN.search(name)
    is_balanced = sizes.std() < 0.1 * sizes.mean()
    return _warn_or_raise(
        trials, name, advice, error_words, is_likely=bool(is_likely or is_balanced)
    )


def _check_as_pair(trials: Trials, name: str, sizes: Ints) -> list[str]:
    table = trials.table
    if not trials.kind.has_stimulus_pairs:
        return []
    distinct_counts = (
        table.dropna(subset=trials.kind.choices[0])
        .groupby(name)[[*trials.kind.choices, trials.kind.outcome]]
        .nunique()
    )
    if len(distinct_counts) < 2 or (distinct_counts < 2).all().any():
        return []  # it only recodes a miss, the choice or the outcome
    is_balanced = _is_balanced(sizes) and "condition" not in table
    is_likely = _PAIR_PATTERN.search(name) or _split_words(name) & _PAIR_WORDS
    error_words = set() if get_stimulus_columns(table) else _PAIR_WORDS
    advice = _format_pair_advice(trials, name)
    return _warn_or_raise(
        trials, name, advice, error_words, is_likely=bool(is_likely or is_balanced)
    )


def _is_balanced(sizes: Ints) -> bool:
    """Whether the levels are equally frequent, allowing for some deleted rows."""
    return bool(np.mean(sizes == np.median(sizes)) >= 0.8)


def _is_suspected_pair(trials: Trials, name: str, sizes: Ints) -> bool:
    """Whether the column is named like a pair, or is balanced with level-specific outcomes."""
    if _PAIR_PATTERN.search(name):
        return True
    ranges = trials.table.groupby(name)[str(trials.kind.outcome)].agg(["min", "max", "nunique"])
    is_discrete = ranges["nunique"].max() <= 3  # continuous outcomes' ranges differ by chance
    return _is_balanced(sizes) and bool(is_discrete) and len(ranges.drop_duplicates()) > 1


def _format_pair_advice(trials: Trials, name: str) -> str:
    table = trials.table
    option = format_option("columns", {"condition": name})
    advice = f"looks like a stimulus pair. If each is learned separately, add {option}."
    if "condition" in table and _is_blocked(
        trials.participant_index, compute_group_ids(table, ["condition"])
    ):
        advice += (
            " The file's own 'condition' comes in blocks, so it looks like the session: "
            f"{format_option('columns', {'session': 'condition'})}."
        )
    return advice


def _format_message(name: str, advice: str) -> str:
    return (
        f"Column '{name}' is not used, but {advice} If learning goes on across its values, add "
        f"{format_option('carry_over', name)}."
    )


def _warn_or_raise(
    trials: Trials, name: str, advice: str, error_words: set[str], *, is_likely: bool
) -> list[str]:
    message = _format_message(name, advice)
    if _split_words(name) & error_words:
        raise DataError(f"{trials.raw.source}: {message}")
    return [message] if is_likely else []


def _is_blocked(sequence: Ints, level: Ints) -> bool:
    """Whether each level is nearly always one contiguous run within a sequence."""
    order = np.argsort(sequence, kind="stable")
    combined = (sequence * (level.max() + 1) + level)[order]
    return bool(1 + np.count_nonzero(np.diff(combined)) <= 1.1 * len(np.unique(combined)))
