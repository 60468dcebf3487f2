"""Model-free tests of how choices depend on earlier outcomes, for checking a table's coding."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd
from scipy.special import chdtrc

from trialwise.core.arrays import Floats, Ints
from trialwise.data.stimuli import get_display_ids
from trialwise.data.trials import Trials

MAX_ROW_COUNT = 200_000  # every test has ample power with fewer rows
_MIN_PAIR_COUNT = 500
_SIGNIFICANCE = 0.001
_CRITICAL_Z = 3.09  # one-sided, at that significance
_LENIENT_CRITICAL_Z = 1.64
_LAG_WEIGHTS = 0.8 ** np.arange(8)
# Under half the correlation of a learner with alpha = 0.2 and beta = 2 on 0/1 outcomes.
_EQUIVALENCE_BOUND = 0.11
_MAX_STAY_EXCESS = 0.1
_PAIR_LAG_COUNT = 3


@dataclass(frozen=True)
class ChoiceHistory:
    """Arrays with an entry for each of the first `MAX_ROW_COUNT` trials."""

    choice: Floats
    outcome: Floats
    participant_index: Ints
    sequence: Ints
    previous_row: Ints  # the last complete trial of the sequence with the same stimuli, or -1

    @classmethod
    def from_trials(cls, trials: Trials) -> ChoiceHistory:
        table, kind = trials.table.iloc[:MAX_ROW_COUNT], trials.kind
        choice, outcome = (
            table[kind.choices[0]].to_numpy(float),
            table[kind.outcome].to_numpy(float),
        )
        outcome = np.where(table["scored"], outcome, np.nan)
        sequence = _cross_codes(
            trials.get_sequence_ids()[: len(table)], get_display_ids(table, kind)
        )
        previous_row = _find_previous_rows(sequence, outcome)
        return cls(choice, outcome, trials.participant_index[: len(table)], sequence, previous_row)


def _cross_codes(first: Ints, second: Ints) -> Ints:
    return pd.factorize(first * (second.max() + 2) + second + 1)[0]


def _find_previous_rows(group: Ints, outcome: Floats) -> Ints:
    """For each row with an outcome, the last such row of its group, or -1."""
    rows = np.flatnonzero(~np.isnan(outcome))
    rows = rows[np.argsort(group[rows], kind="stable")]
    is_same_group = np.diff(group[rows]) == 0
    previous_row = np.full(len(group), -1)
    previous_row[rows[1:][is_same_group]] = rows[:-1][is_same_group]
    return previous_row


def _follow_links(previous_row: Ints, rows: Ints, lag_count: int) -> Ints:
    """[lag - 1, row]: the predecessors of `rows`, or -1 before the start of a sequence."""
    lagged = [previous_row[rows]]
    for _ in range(lag_count - 1):
        lagged.append(np.where(lagged[-1] >= 0, previous_row[lagged[-1]], -1))
    return np.array(lagged)


def _center(values: Floats, group: Ints) -> Floats:
    """Deviations from each group's mean, and 0 for NaN."""
    is_observed = ~np.isnan(values)
    means = np.bincount(group, np.where(is_observed, values, 0)) / np.bincount(
        group, is_observed
    ).clip(1)
    # Rounding keeps a constant such as 0.1 from leaving a residue that would be standardised.
    return np.where(is_observed, values - means[group], 0).round(12)


def _standardize(values: Floats, group: Ints) -> Floats:
    deviation = _center(values, group)
    variance = np.bincount(group, deviation**2) / np.bincount(group)
    return deviation / np.sqrt(np.where(variance > 0, variance, 1))[group]


def _compute_z(scores: Floats) -> float:
    """The score test of a zero mean."""
    return float(scores.sum() / (np.sqrt((scores**2).sum()) or 1))


def _compute_group_p(scores: Floats, group: Ints) -> float:
    """The p value of a zero mean in every group, whose effects may differ in sign."""
    sums, squares = np.bincount(group, scores), np.bincount(group, scores**2)
    statistics = sums[squares > 0] ** 2 / squares[squares > 0]
    return float(chdtrc(len(statistics), statistics.sum())) if len(statistics) else 1.0


def assess_learning(
    history: ChoiceHistory, option_count: int, transition_sign: Floats | None = None
) -> Literal["present", "inconclusive", "absent", "untestable"]:
    """Whether an option is chosen more often after higher recent outcomes.

    "absent" needs positive evidence: an equivalence test must bound the correlation, and choices
    must repeat at the chance rate, as they do when they record a randomised screen side, and
    outcomes must not depend on the recorded choice.
    `transition_sign` is +1 or -1 for a common or rare transition, for model-based learners.
    """
    choice, previous_row = history.choice, history.previous_row
    rows = np.flatnonzero(previous_row >= 0)
    outcome = _center(history.outcome, history.sequence)
    if len(rows) < _MIN_PAIR_COUNT or not outcome.any():
        return "untestable"
    lagged_rows, repeats = _follow_links(previous_row, rows, len(_LAG_WEIGHTS)), []
    for earlier in lagged_rows:
        is_repeat = np.where(earlier >= 0, choice[rows] == choice[earlier], np.nan)
        repeats.append(_center(is_repeat, history.participant_index[rows]))
    if not repeats[0].any():
        return "untestable"
    feedback = [outcome]
    if transition_sign is not None:
        feedback.append(outcome * transition_sign[: len(outcome)])
    upper_bound = 0.0
    for values in feedback:
        by_lag = np.array(repeats) * values[lagged_rows]
        # Lag 1 detects fast learners, and the discounted sum detects slow ones.
        for scores in (by_lag[0], _LAG_WEIGHTS @ by_lag):
            z = abs(_compute_z(scores))
            groups = history.participant_index[rows], history.sequence[rows]
            p_values = [chdtrc(1, z**2), *(_compute_group_p(scores, group) for group in groups)]
            if min(p_values) < _SIGNIFICANCE:
                return "present"
            upper_bound = max(upper_bound, (z + _CRITICAL_Z) / np.sqrt(len(rows)))
    stay_excess = np.mean(choice[rows] == choice[lagged_rows[0]]) - 1 / option_count
    is_random = upper_bound < _EQUIVALENCE_BOUND and abs(stay_excess) < _MAX_STAY_EXCESS
    # Outcomes that depend on the recorded choice rule out a randomised screen side, however little
    # participants learn: two outcomes then agree more when the same option gave both.
    agreement = (np.array(repeats) * outcome[lagged_rows]).sum(axis=0) * outcome[rows]
    has_contingency = _compute_z(agreement) > _CRITICAL_Z
    return "absent" if is_random and not has_contingency else "inconclusive"


def compute_pair_evidence(history: ChoiceHistory, level: Ints, *, is_suspected: bool) -> float:
    """The z of learning being specific to a column's levels, or 0 if that is not established.

    If the column is the stimulus pair, an outcome affects the next choice at the same level, and
    not the next choice at another. If it is irrelevant, both are affected. `level` is -1 if blank.
    A column that `is_suspected` on other grounds is tested at p < .05, and others at p < .001.
    """
    level, choice = level[: len(history.choice)], history.choice
    outcome = np.where(level >= 0, history.outcome, np.nan)
    cell = _cross_codes(history.sequence, level)
    previous_row = _find_previous_rows(history.sequence, outcome)
    rows = np.flatnonzero(previous_row >= 0)
    if not len(rows):
        return 0.0

    # A column that records the response, such as accuracy, reacts to outcomes. A design does not.
    last_level = level[previous_row[rows]]
    change = _center(1.0 * (level[rows] != last_level), last_level)
    reaction = change * _standardize(outcome, cell)[previous_row[rows]]
    if _compute_group_p(reaction, last_level) < _SIGNIFICANCE:
        return 0.0

    # Given the option, an outcome is random. Otherwise it would also reflect a preference that
    # the pairs share, as when option 1 is the better one in all of them.
    feedback = _standardize(outcome, _cross_codes(level, np.nan_to_num(choice).astype(np.int64)))

    def estimate_effect(links: Ints, *, same_level: bool) -> tuple[float, float]:
        """The covariance of repeating with an earlier outcome, and its standard error."""
        earlier = _follow_links(links, rows, _PAIR_LAG_COUNT).ravel()
        current = np.tile(rows, _PAIR_LAG_COUNT)
        is_valid = (earlier >= 0) & ((level[current] == level[earlier]) == same_level)
        current, earlier = current[is_valid], earlier[is_valid]
        if not len(current):
            return 0.0, np.inf
        repeat = _center(
            1.0 * (choice[current] == choice[earlier]), history.participant_index[current]
        )
        scores = np.bincount(earlier, repeat * feedback[earlier]) / len(current)
        return float(scores.sum()), float(np.linalg.norm(scores))

    within, within_error = estimate_effect(_find_previous_rows(cell, outcome), same_level=True)
    across, across_error = estimate_effect(previous_row, same_level=False)
    z = float((within - across) / (np.hypot(within_error, across_error) or 1))
    critical_z = _LENIENT_CRITICAL_Z if is_suspected else _CRITICAL_Z
    is_specific = within > critical_z * within_error and abs(across) < within / 2
    return z if is_specific and z > critical_z else 0.0


def is_running_total(history: ChoiceHistory) -> bool:
    """Whether the outcome stays near its last value even when the choice changes.

    Random-walk payoffs are also autocorrelated, but only within an option. Ranks keep a few
    large losses, or a total's resets, from dominating the statistic.
    """
    if len(pd.unique(history.outcome)) < 5:
        return False
    by_sequence = pd.Series(history.outcome).groupby(history.sequence)
    rank = _center(np.asarray(by_sequence.rank(pct=True), np.float64), history.sequence)
    rows = np.flatnonzero((history.previous_row >= 0) & (by_sequence.transform("nunique") >= 5))
    rows = rows[history.choice[rows] != history.choice[history.previous_row[rows]]]
    if len(rows) < 30:
        return False
    current, last = rank[rows], rank[history.previous_row[rows]]
    return bool(2 * current @ last > 0.65 * (current @ current + last @ last))
