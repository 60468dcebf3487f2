"""Trial-wise model signals for parametric modulators, each condition's from its fit."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from trialwise.core.errors import DataError, TrialwiseError, format_list, require_one_of
from trialwise.core.option_syntax import format_option
from trialwise.data.column_names import LABEL_COLUMNS
from trialwise.data.task_spec import TaskSpec
from trialwise.data.trials import Trials, require_trials
from trialwise.imaging.second_level.matching import find_population_predictors
from trialwise.inference.fit_data import HIERARCHICAL_METHODS
from trialwise.inference.likelihood import signals
from trialwise.inference.results import Fit
from trialwise.stats.estimates import apply_link

type Fits = Fit | Sequence[Fit | tuple[str, Fit]] | Mapping[str, Fit]
PARAMETER_MODES = ("individual", "group", "common")
_FALLBACK_CONDITION = "reward"  # as in neutral trials, outcome 1 means a picture


def get_task_kind(fits: Fits) -> TaskSpec:
    return _list_condition_fits(fits)[0][1].trials.kind


def fmri_signals(
    fits: Fits, trials: Trials | None = None, *, parameters: str = "individual"
) -> pd.DataFrame:
    """One row per trial, with the models' recorded signals and the number of `choices` made.

    fits        a fit, a sequence of fits, or a mapping from condition to fit
    trials      all trials, if the fits lack an unscored condition such as neutral. Such a
                condition uses the reward condition's parameters, unless `fits` names it
    parameters  individual (each participant's estimates), group (the group's median) or common
                (the median of all participants)
    """
    require_one_of("kind of parameters", parameters, PARAMETER_MODES)
    if trials is not None:
        require_trials(trials)
    condition_fits = _list_condition_fits(fits)
    tables = [
        _compute_scored_signals(fit, name, parameters)
        for name, fit in condition_fits
        if name in _list_scored_conditions(fit)
    ]
    unscored_fits = {
        name: fit for name, fit in condition_fits if name not in _list_scored_conditions(fit)
    }
    assigned_conditions = {name for name, _ in condition_fits}
    fallback_fits = [
        fit for name, fit in condition_fits if name.casefold() == _FALLBACK_CONDITION
    ] or [f for _, f in condition_fits]
    parent_trials = (
        [trials] if trials is not None else [_get_parent_trials(fit) for _, fit in condition_fits]
    )
    for name in dict.fromkeys(
        n
        for parent in parent_trials
        for n in _list_conditions(parent)
        if n not in _list_scored_conditions(parent)
    ):
        if name not in assigned_conditions:
            if any(fit is not fallback_fits[0] for fit in fallback_fits):
                raise TrialwiseError(
                    f"Specify the fit whose parameters {name} trials use, as in "
                    f"{format_option('fits', {name: 'FOLDER'})}."
                )
            unscored_fits[name] = fallback_fits[0]
    for name, fit in unscored_fits.items():
        candidates = [parent for parent in parent_trials if name in _list_conditions(parent)]
        if not candidates:
            raise DataError(
                f"There are no {name} trials in the fits. Set {format_option('trials')}."
            )
        tables.append(_compute_unscored_signals(fit, max(candidates, key=len), name, parameters))
    table = pd.concat(tables, ignore_index=True)
    keys = [name for name in (*LABEL_COLUMNS, "trial") if name in table]
    if (is_duplicate := table.duplicated(keys)).any():
        raise DataError(
            "Two fits hold the same trials of participant "
            f"{table['participant'][is_duplicate].iloc[0]}. "
            f"Name each fit's condition, as in {format_option('fits', {'reward': 'FOLDER'})}."
        )
    return table


def collect_fit_warnings(fits: Fits) -> list[str]:
    messages: list[str] = []
    for _, fit in _list_condition_fits(fits):
        name, method = fit.settings["model"], fit.settings["method"]
        messages += fit.trials.warnings
        if not fit.converged:
            messages.append(f"The fit of {name} did not converge, so its signals are in doubt.")
        if method in ("mle", "map"):
            messages.append(f"The fit of {name} is by {method}, which is noisy. Prefer mcmc.")
    return list(dict.fromkeys(messages))


def collect_pooled_estimates(fits: Fits) -> dict[str, dict[str, float]]:
    """Link-scale estimates by parameter and participant, from fits with a single population."""
    estimates = {}
    for condition, fit in _list_condition_fits(fits):
        if fit.settings["method"] in HIERARCHICAL_METHODS and not find_population_predictors(fit):
            for name, link in fit.settings["links"].items():
                values = fit.participants[name].dropna()
                label = f"{name} in {condition} trials" if condition else name
                link_values = apply_link(values, link)
                estimates[label] = dict(zip(values.index, map(float, link_values), strict=True))
    return estimates


def _get_condition_labels(trials: Trials) -> "pd.Series[str]":
    return trials.table.get("condition", pd.Series("", trials.table.index)).astype("str")


def _list_conditions(trials: Trials) -> list[str]:
    return list(_get_condition_labels(trials).unique())


def _list_scored_conditions(source: Fit | Trials) -> list[str]:
    trials = source.trials if isinstance(source, Fit) else source
    return list(_get_condition_labels(trials)[trials.count_scored_responses() > 0].unique())


def _get_parent_trials(fit: Fit) -> Trials:
    return fit.trials.subset_of[0] if fit.trials.subset_of else fit.trials


def _list_condition_fits(fits: Fits) -> list[tuple[str, Fit]]:
    """(condition, fit) pairs. A condition repeats if `fit_each` split by another column."""
    fit_list = (
        fits.items()
        if isinstance(fits, Mapping)
        else fits
        if isinstance(fits, Sequence)
        else [fits]
    )
    named_fits = [item if isinstance(item, tuple) else ("", item) for item in fit_list]
    if not named_fits or not all(isinstance(fit, Fit) for _, fit in named_fits):
        raise TrialwiseError("Give fits from tw.fit or tw.load.")
    condition_fits = []
    for name, fit in named_fits:
        part = fit.settings.get("part", {})
        is_condition = name and (part.get("value") != name or part["column"] == "condition")
        spelling = {
            condition.casefold(): condition
            for condition in _list_conditions(_get_parent_trials(fit))
        }
        names = (
            [spelling.get(name.casefold(), name)] if is_condition else _list_scored_conditions(fit)
        )
        condition_fits += [(condition, fit) for condition in names]
    return condition_fits


def _get_estimates(fit: Fit, names: Sequence[str], parameters: str) -> pd.DataFrame:
    table = fit.participants[list(names)]
    if parameters == "individual":
        return table.fillna(table.median())  # NaN only for missed visits, so never used
    groups: Any = np.zeros(len(table))
    if parameters == "group":
        column = fit.settings["by"] or "group"
        groups = fit.trials.get_groups(column).to_numpy()
    return table.groupby(groups).transform("median")


def _add_trial_columns(table: pd.DataFrame, trials: Trials) -> pd.DataFrame:
    """Add `choices`, `answered` and the columns of `trials` to the row-aligned `table`."""
    choice_counts = trials.table[list(trials.kind.responses)].notna().cumprod(axis=1).sum(axis=1)
    if trials.kind.state_count:
        choice_counts = choice_counts.where(
            trials.table["state"].notna(), choice_counts.clip(upper=1)
        )
    other_columns = trials.table.drop(columns=table.columns, errors="ignore")
    table = table.join(other_columns).assign(
        choices=choice_counts, answered=choice_counts == len(trials.kind.responses)
    )
    return table.astype({name: "str" for name in LABEL_COLUMNS if name in table})


def _compute_scored_signals(fit: Fit, condition: str, parameters: str) -> pd.DataFrame:
    table = fit.signals
    if parameters != "individual":
        model = fit.plan.model
        table = signals(fit.trials, model, _get_estimates(fit, list(model.parameters), parameters))
    in_condition = (_get_condition_labels(fit.trials) == condition).to_numpy()
    if part := fit.settings.get("part"):
        in_condition = in_condition & (fit.trials.get_labels(part["column"]) == part["value"])
    return _add_trial_columns(table, fit.trials)[in_condition]


def _compute_unscored_signals(
    fit: Fit, trials: Trials, condition: str, parameters: str
) -> pd.DataFrame:
    if condition in _list_scored_conditions(trials):
        scored = format_list(_list_scored_conditions(fit))
        raise DataError(f"The fit given for {condition} was fitted to {scored} trials.")
    model = replace(fit.plan.model, splits={})
    columns = [
        next(n for n in (f"{name}[{_FALLBACK_CONDITION}]", name) if n in fit.participants)
        for name in model.parameters
    ]
    estimates = _get_estimates(fit, columns, parameters).set_axis(list(model.parameters), axis=1)
    in_condition = (_get_condition_labels(trials) == condition).to_numpy()
    fitted_outcomes = fit.trials.table[trials.kind.outcome][fit.trials.count_scored_responses() > 0]
    outcomes = trials.table[trials.kind.outcome][in_condition]
    if "start" in estimates and fitted_outcomes.max() <= 0 <= outcomes.min():
        # An expected loss of 0.4 is a picture expected with probability 0.4.
        estimates = estimates.assign(start=-estimates["start"])
    # The outcomes of `condition` are in different units, so they need a separate scale.
    scale = outcomes.abs().max()
    rescaled_trials = replace(trials, outcome_scale=scale if scale > 0 else 1.0, subset_of=None)
    has_estimates = rescaled_trials.participants.index.isin(estimates.index)
    if not has_estimates.any():
        raise DataError(
            f"No ID in the trials is in the fit, whose IDs are {format_list(estimates.index, 3)}."
        )
    rescaled_trials = replace(
        rescaled_trials.take_rows(has_estimates[rescaled_trials.participant_index]), subset_of=None
    )
    table = signals(rescaled_trials, model, estimates.loc[rescaled_trials.participants.index])
    return _add_trial_columns(table, rescaled_trials)[
        _get_condition_labels(rescaled_trials) == condition
    ]
