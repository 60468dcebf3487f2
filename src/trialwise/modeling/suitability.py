"""Rejects trials whose choices a rule's state cannot explain, such as a transfer phase."""

import numpy as np
import pandas as pd

from trialwise.core.errors import DataError
from trialwise.core.option_syntax import format_option
from trialwise.data.stimuli import get_display_ids, get_stimulus_columns, get_stimulus_ids
from trialwise.data.trials import Trials
from trialwise.modeling.input_values import get_no_feedback_mask, get_session_ids


def _format_remedy() -> str:
    return (
        "Use a model whose values belong to stimuli, such as transfer, with the columns stimulus1 "
        "and stimulus2; or leave these trials out of the likelihood with "
        f"{format_option('unscored', 'CONDITION')}."
    )


def require_learnable(trials: Trials, model: str, *, by_stimulus: bool) -> None:
    """`by_stimulus` is true if the model has state with per="stimulus", shared between pairs."""
    table, is_hidden = trials.table, get_no_feedback_mask(trials)
    has_stimuli = bool(get_stimulus_columns(table))
    if not (has_stimuli or is_hidden.any()):
        return
    is_stimulus_scoped = by_stimulus and has_stimuli
    sequence = get_session_ids(trials) if is_stimulus_scoped else trials.get_sequence_ids()
    is_scored = table["scored"].to_numpy()
    lacks_feedback = is_scored & (np.bincount(sequence, ~is_hidden) == 0)[sequence]
    if lacks_feedback.any():
        scope, remedy = "pair", _format_remedy()
        if is_stimulus_scoped:
            scope = "session"
            option = format_option("carry_over", "NAME")
            remedy = f"Keep its learning trials and, if they came earlier, add {option}."
        raise DataError(
            f"{trials.raw.format_location(int(lacks_feedback.argmax()))}: no trial of this "
            f"{scope} has feedback, so {model} would learn nothing to explain its choices with. "
            f"{remedy}"
        )
    if has_stimuli and not is_stimulus_scoped:
        has_all_stimuli = (get_stimulus_ids(table) >= 0).all(axis=1)
        rows = np.flatnonzero(has_all_stimuli & (np.bincount(sequence, is_scored) > 0)[sequence])
        display = pd.Series(get_display_ids(table, trials.kind)[rows])
        is_changed = (display != display.groupby(sequence[rows]).transform("first")).to_numpy()
        if is_changed.any():
            raise DataError(
                f"{trials.raw.format_location(rows[is_changed.argmax()])}: the options show other "
                f"stimuli than earlier in this condition, but {model} keeps one value for each "
                "option. If the pairs are fixed, give each its own condition, and write choices "
                f"as stimuli. {_format_remedy()}"
            )
