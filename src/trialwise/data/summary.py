"""Summarises how a table was interpreted, so that users can detect a misreading."""

import numpy as np
import pandas as pd

from trialwise.core.errors import format_list
from trialwise.data.column_names import LABEL_COLUMNS, STANDARD_COLUMNS
from trialwise.data.raw_table import find_name
from trialwise.data.stimuli import get_stimulus_columns, get_stimulus_ids
from trialwise.data.trials import Trials


def summarize_trials(trials: Trials) -> dict[str, str]:
    """The summary's statements, by heading."""
    table, kind = trials.table, trials.kind
    summary = {
        "Task": kind.name + f", {trials.options} options" * bool(kind.choices),
        "Participants": f"{len(trials.participants):,}",
    }
    if find_name("group", [*trials.participants.columns, *table.columns]):
        groups = table.groupby(trials.get_labels("group"), dropna=False)["participant"].nunique()
        summary["Groups"] = format_list(
            f"{name} ({participant_count})"
            for name, participant_count in sorted(groups.items(), key=str)
        )
    for name in LABEL_COLUMNS[1:]:
        if name in table:
            summary[f"{name.capitalize()}s"] = format_list(table[name].cat.categories, 12)
    participant_index = trials.participant_index
    trial_counts = np.bincount(participant_index)
    count_range = f"{trial_counts.min():,}" + (
        f" to {trial_counts.max():,}" if trial_counts.max() > trial_counts.min() else ""
    )
    summary["Trials"] = f"{len(table):,} ({count_range} a participant)"
    is_missed = table[kind.responses[0]].isna().to_numpy()
    summary["Missed"] = f"{is_missed.sum():,} ({is_missed.mean():.1%})"
    if len(kind.choices) > 1:
        incomplete_count = table[kind.choices[-1]].isna().sum() - is_missed.sum()
        summary["Missed"] += f", and {incomplete_count:,} at the second stage"
    summary |= kind.describe(trials) if kind.describe else {}
    if (
        has_no_response := np.bincount(participant_index[is_missed], minlength=len(trial_counts))
        == trial_counts
    ).any():
        summary["Never answered"] = format_list(trials.participants.index[has_no_response])
    if trials.skipped.any():
        summary["Rows absent"] = (
            f"{trials.skipped.sum():,}, by the trial numbers; they count as misses"
        )
    if not table["scored"].all():
        summary["Unscored"] = f"{(~table['scored']).sum():,} trials"
    if "no_feedback" in table:
        summary["Without feedback"] = f"{table['no_feedback'].sum():,} trials"
    if stimuli := get_stimulus_columns(table):
        summary["Stimuli"] = f"{get_stimulus_ids(table).max() + 1:,}, in {format_list(stimuli)}"
    for name, labels in trials.labels.items():
        summary[f"Codes of {name}"] = format_list(labels)
    for name in (*kind.inputs, *kind.measurements):
        summary[name.replace("_", " ").capitalize()] = _format_values(table[name])
    if kind.outcome:
        scale = f"divided by {trials.outcome_scale:g} for models"
        summary["Outcomes"] = f"{_format_values(table[kind.outcome])} ({scale})"
        parts = ["participant", *trials.restarts, *(["condition"] if "condition" in table else [])]
        summary["Learning restarts"] = f"for each {format_list(parts)}"
    used = {*STANDARD_COLUMNS, *kind.recorded_columns, *kind.inputs}
    if unused := [name for name in table.columns if name not in used and "@" not in name]:
        summary["Other columns"] = format_list(unused, 12)
    return summary


def _format_values(column: "pd.Series[float]") -> str:
    values = np.sort(column.dropna().unique())
    if len(values) > 8:
        return f"{values[0]:g} to {values[-1]:g}"
    return format_list(f"{value:g}" for value in values) or "none"
