"""Likelihoods and trial-wise signals at given parameters, in float64."""

from dataclasses import replace
from typing import NamedTuple, NoReturn

import numpy as np
import pandas as pd

from trialwise.compiler.instructions import DOUBLE
from trialwise.core.arrays import Floats, Ints
from trialwise.core.errors import RuleError, TrialwiseError, format_list
from trialwise.data.column_names import LABEL_COLUMNS
from trialwise.data.conversion import convert_trials
from trialwise.data.raw_table import format_cell
from trialwise.data.trials import Trials, require_trials
from trialwise.modeling.binding import BoundModel
from trialwise.modeling.model import Model
from trialwise.modeling.splits import Split
from trialwise.models import get_model


class LikelihoodEvaluator:
    """Evaluates a compiled model on recorded trials, at each participant's parameters."""

    def __init__(self, model: Model, trials: Trials) -> None:
        bound_model = BoundModel(model, trials, linked=False)
        self.model, self.trials = model, bound_model.trials
        self.observed_columns = list(bound_model.trace.observations)
        self._outputs = bound_model.trace.signals | {
            "log_likelihood": bound_model.trace.log_likelihood
        }
        self._kernel = bound_model.compile_trial_outputs(self._outputs.values())

    def compute_signals(self, values: Floats) -> pd.DataFrame:
        table, kind = self.trials.table, self.trials.kind
        columns = [
            name for name in (*LABEL_COLUMNS, "trial", *kind.recorded_columns) if name in table
        ]
        computed = dict(zip(self._outputs, self._kernel.compute_trial_outputs(values), strict=True))
        return pd.DataFrame({name: table[name] for name in columns} | computed)

    def compute_log_likelihoods(self, values: Floats) -> Floats:
        pointwise = self._kernel.compute_trial_outputs(values)[-1]
        return np.bincount(self.trials.participant_index, pointwise).astype(float)

    def require_finite(self) -> None:
        """Check the likelihood at the typical values, which every estimator evaluates."""
        typical = [parameter.typical for parameter in self.model.parameters.values()]
        values = np.tile(np.array(typical, float), (len(self.trials.participants), 1))
        if not np.isfinite(self.compute_log_likelihoods(values)).all():
            self.raise_nonfinite_error(values)

    def raise_nonfinite_error(self, values: Floats) -> NoReturn:
        """Raise a `RuleError` that locates the first non-finite log-likelihood at `values`."""
        is_nonfinite = ~np.isfinite(self._kernel.compute_trial_outputs(values)[-1])
        description = "a likelihood whose gradient is not finite"
        if is_nonfinite.any():
            row = int(is_nonfinite.argmax())
            pairs = zip(
                self.model.parameters, values[self.trials.participant_index[row]], strict=True
            )
            values_text = format_list((f"{name} = {value:.3g}" for name, value in pairs), 20)
            location = self.trials.raw.format_location(row)
            description = f"no finite likelihood at {location}, with {values_text}"
        raise RuleError(
            f"Model {self.model.name} gives {description}. Look for a log or root of a number at "
            "or below 0, a division by 0, or an index outside its vector (counting starts at 0). "
            "Declare a parameter that must be above 0 as tw.positive()."
        )


def restore_history(model: Model, trials: Trials) -> Trials:
    """Convert `trials` to the model's kind, and restore a subset's earlier trials as unscored.

    Without them, a later block would start from the initial state, and state that spans pairs would
    miss the other pairs' trials.
    """
    trials = convert_trials(trials, model.kind, model.name)
    if trials.subset_of is None:
        return trials
    parent, rows = trials.subset_of
    sequence = BoundModel(replace(model, splits={}), trials, linked=False).get_sequence_ids(parent)
    last = np.full(sequence.max() + 1, -1)
    np.maximum.at(last, sequence[rows], rows)
    is_required = np.arange(len(parent)) <= last[sequence]
    if is_required.sum() == len(rows):
        return trials
    scored = np.zeros(len(parent), bool)
    scored[rows] = trials.table["scored"]
    return replace(parent, table=parent.table.assign(scored=scored)).take_rows(is_required)


class _AlignedInputs(NamedTuple):
    model: Model
    trials: Trials  # of the participants in `parameters`
    values: Floats  # in the order of those trials' participants
    order: Ints  # from that order to that of `parameters`
    labels: pd.Index  # the index of `parameters`


def _is_unknown_level(column: str, model: Model) -> bool:
    return column.endswith("]") and column.partition("[")[0] not in model.splits


def _split_by_condition(model: Model, trials: Trials, parameters: pd.DataFrame) -> Model:
    """`model` with a value for each condition where `parameters` has them, as a fit's can."""
    if "condition" not in trials.table:
        return model
    conditions = list(trials.get_labels("condition").categories)
    splits = {}
    for name in model.estimated.keys() - model.splits.keys():
        if cells := tuple((label,) for label in conditions if f"{name}[{label}]" in parameters):
            splits[name] = Split(("condition",), cells)
    return replace(model, splits={**model.splits, **splits})


def _align_inputs(trials: Trials, model: str | Model, parameters: pd.DataFrame) -> _AlignedInputs:
    require_trials(trials)
    if not isinstance(parameters, pd.DataFrame) or parameters.empty:
        raise TrialwiseError("parameters must be a DataFrame with a row for each participant.")
    if "participant" in parameters.columns:
        parameters = parameters.set_index("participant")
    model = _split_by_condition(
        get_model(model).free_if_listed(parameters.columns), trials, parameters
    )
    if split := [n for n in map(str, parameters) if _is_unknown_level(n, model)]:
        raise TrialwiseError(
            f"The parameters have {split[0]}, but {model.name} has one value for all trials. "
            "Pass `fit.model` as the model, or use `fit.signals`."
        )
    ids = pd.Index([format_cell(name) for name in parameters.index])
    participant_ids = trials.participants.index
    if len(unknown_ids := ids.difference(participant_ids)):
        raise TrialwiseError(
            f"There are no trials for participant {format_list(unknown_ids, 5)}. Index the "
            "parameters by participant, with IDs as in the trials: "
            f"{format_list(participant_ids, 3)}."
        )
    if ids.has_duplicates:
        raise TrialwiseError(f"Participant {ids[ids.duplicated()][0]} has two rows of parameters.")
    if len(ids) < len(participant_ids):
        trials = trials.take_rows(participant_ids.isin(ids)[trials.participant_index])
    trials = restore_history(model, trials)
    participant_ids = trials.participants.index
    values = model.extract_values(parameters)[ids.get_indexer(participant_ids)]
    return _AlignedInputs(model, trials, values, participant_ids.get_indexer(ids), parameters.index)


def _compute_totals(aligned: _AlignedInputs, *, gradient: bool) -> Floats:
    model, trials, values, order, _ = aligned
    totals = (
        BoundModel(model, trials, linked=False)
        .compile_likelihood(DOUBLE, gradient=gradient)
        .compute_totals(values)
    )
    if np.isnan(totals).any() or np.isinf(totals[:, 1:]).any():
        LikelihoodEvaluator(model, trials).raise_nonfinite_error(values)
    return totals[order]


def log_likelihood(
    trials: Trials, model: str | Model, parameters: pd.DataFrame
) -> "pd.Series[float]":
    """Each participant's log-likelihood.

    `parameters` is indexed by participant, with a column per parameter in natural units.
    """
    aligned = _align_inputs(trials, model, parameters)
    return pd.Series(
        _compute_totals(aligned, gradient=False)[:, 0], aligned.labels, name="log_likelihood"
    )


def gradient(trials: Trials, model: str | Model, parameters: pd.DataFrame) -> pd.DataFrame:
    """The gradient of each participant's log-likelihood, in the parameters' natural units."""
    aligned = _align_inputs(trials, model, parameters)
    gradients = _compute_totals(aligned, gradient=True)[:, 1:]
    return pd.DataFrame(gradients, aligned.labels, list(aligned.model.parameters))


def signals(trials: Trials, model: str | Model, parameters: pd.DataFrame) -> pd.DataFrame:
    """What the rule records on every trial, and each trial's log-likelihood."""
    aligned = _align_inputs(trials, model, parameters)
    return LikelihoodEvaluator(aligned.model, aligned.trials).compute_signals(aligned.values)
