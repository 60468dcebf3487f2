"""Accuracy and its curves, for tables that name the `better` option."""

import numpy as np
import pandas as pd

from trialwise.core.errors import DataError, require_count
from trialwise.core.option_syntax import format_option
from trialwise.data.stimuli import get_display_ids
from trialwise.data.task_spec import Measure
from trialwise.data.trials import Trials
from trialwise.tasks.measures.history import require_single_choice


def compute_accuracy(trials: Trials, analysis: str = "Accuracy") -> pd.DataFrame:
    """`value` is 1 if the better option was chosen, and NaN for a miss or where neither was."""
    require_single_choice(trials, analysis)
    table = trials.table
    if "better" not in table:
        raise DataError(
            f"{analysis} needs the better option on each trial, written as the choices are. "
            f"Name that column with {format_option('columns', {'better': 'NAME'})}."
        )
    choice = table[trials.kind.choices[0]]
    is_known = choice.notna() & table["better"].notna()
    return pd.DataFrame({"value": np.where(is_known, choice == table["better"], np.nan)})


def compute_learning_curve(trials: Trials) -> pd.DataFrame:
    return compute_accuracy(trials, "The learning curve").assign(position=trials.position)


def find_reversals(trials: Trials) -> "pd.Series[bool]":
    """Whether each trial is the first of its pair after the better option changed."""
    better = trials.table["better"]
    sequence = [trials.get_sequence_ids(), get_display_ids(trials.table, trials.kind)]
    if "no_feedback" in trials.table:
        better = better.mask(trials.table["no_feedback"] == 1)  # a change there is unobservable
    previous = better.groupby(sequence).ffill().groupby(sequence).shift()
    return better.notna() & previous.notna() & (better != previous)


def compute_reversal_curve(trials: Trials, window: int = 9) -> pd.DataFrame:
    rows = compute_accuracy(trials, "The reversal curve")
    require_count("window", window, 1, 10_000)
    sequence, is_reversal = trials.get_sequence_ids(), find_reversals(trials)
    if not is_reversal.any():
        raise DataError("The better option never reverses. Use the learning curve instead.")
    position = pd.Series(trials.position)
    reversals = position.where(is_reversal).groupby(sequence)
    previous_and_next = reversals.ffill(), reversals.shift(-1).groupby(sequence).bfill()
    rows = pd.concat([rows.assign(position=position - origin) for origin in previous_and_next])
    return rows[rows["position"].abs() <= window].astype({"position": int})


_DESCRIPTION = "share of choices of the better option"
# The report has its own text for these three.
ACCURACY = Measure("accuracy", _DESCRIPTION, compute_accuracy, is_reported=False)
LEARNING_CURVE = Measure(
    "learning_curve", _DESCRIPTION, compute_learning_curve, "trial of the pair", is_reported=False
)
REVERSAL_CURVE = Measure(
    "reversal_curve",
    _DESCRIPTION,
    compute_reversal_curve,
    "trials since the reversal",
    is_reported=False,
)
