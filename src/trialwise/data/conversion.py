"""Converts validated trials to another task kind whose columns they contain."""

from dataclasses import replace

import numpy as np

from trialwise.core.errors import DataError, format_list
from trialwise.data.column_names import match_kind_columns
from trialwise.data.quantities import read_quantities, resolve_constants
from trialwise.data.task_spec import TaskSpec
from trialwise.data.trials import Trials


def convert_trials(trials: Trials, kind: TaskSpec, model_name: str) -> Trials:
    """The same trials as `kind`, so that any model whose columns are present can fit them."""
    if trials.kind == kind:
        return trials if trials.kind is kind else replace(trials, kind=kind)
    table = trials.table.rename(columns=match_kind_columns(trials.table.columns, kind))
    if kind.outcome and trials.kind.outcome and kind.outcome not in table:
        table = table.assign(**{kind.outcome: table[trials.kind.outcome]})
    missing = [name for name in kind.required_columns if name not in table]
    if missing == [kind.outcome] and kind.choices == trials.kind.choices:
        return trials  # enough for a rule that reads no outcome; tracing rejects any other
    missing = missing or [name for name in kind.coded_columns if name not in trials.labels]
    if missing or kind.option_count not in (None, trials.options):
        requirement = (
            f"column {format_list(missing)}" if missing else f"exactly {kind.option_count} options"
        )
        raise DataError(
            f"Model {model_name} is for {kind.name} tasks, but these are {trials.kind.name} "
            f"trials, without {requirement}. `trialwise models` lists the models for each kind."
        )
    raw = replace(trials, table=table).raw
    is_answered = table[kind.responses[0]].notna().to_numpy()
    table = table.assign(**read_quantities(raw, kind, is_answered))
    outcome_scale = trials.outcome_scale
    if kind.outcome:
        is_complete = table[trials.kind.outcome or kind.responses[-1]].notna().to_numpy()
        outcomes = np.where(is_complete, raw.read_numbers(kind.outcome, is_complete), np.nan)
        raw.reject_rows(
            is_complete & np.isnan(outcomes), kind.outcome, "Give the choice's outcome."
        )
        if not np.array_equal(outcomes, table.get(trials.kind.outcome, ()), equal_nan=True):
            outcome_scale = float(np.abs(np.nan_to_num(outcomes)).max()) or 1.0
        table = table.assign(**{kind.outcome: outcomes})
    converted = replace(
        trials,
        table=table,
        kind=kind,
        outcome_scale=outcome_scale,
        constants=resolve_constants(kind, trials.constants, table),
    )
    if trials.subset_of is not None:
        parent = convert_trials(trials.subset_of[0], kind, model_name)
        converted = replace(
            converted,
            subset_of=(parent, trials.subset_of[1]),
            constants=parent.constants,
            outcome_scale=parent.outcome_scale,
        )
    return converted.validate_kind()
