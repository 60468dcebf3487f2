"""Hierarchical and two-stage correlations between a model's parameters and symptoms."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from trialwise.core.errors import DataError, TrialwiseError, require_one_of
from trialwise.core.option_syntax import format_option
from trialwise.data.options import EVERY_COLUMN, to_strings
from trialwise.data.raw_table import normalize_name
from trialwise.data.trials import Trials, require_trials
from trialwise.inference.design.variables import Variables
from trialwise.inference.fit_data import HIERARCHICAL_METHODS
from trialwise.inference.fitting import fit
from trialwise.inference.results import Fit
from trialwise.modeling.model import Model
from trialwise.options.base import document_options
from trialwise.options.fitting import SymptomOptions
from trialwise.stats.classical import adjust_p_values
from trialwise.stats.estimates import Scale, rescale_estimates

_POPULATION_PRIOR_PATTERN = re.compile(r"(mu|sigma|b|effect)(_|$)")
_COLUMN_RENAMES = {"correlation": "r", "correlation_low": "low", "correlation_high": "high"}


@document_options(SymptomOptions)
def symptom_correlations(
    trials: Trials,
    model: str | Model,
    symptoms: str | Sequence[str],
    *,
    covariates: str | Sequence[str] = (),
    parameters: str | Sequence[str] = (),
    hierarchical: bool = SymptomOptions.hierarchical,
    first_stage: str | Fit = SymptomOptions.first_stage,
    correction: str = SymptomOptions.correction,
    scale: str = SymptomOptions.scale,
    **options: Any,
) -> pd.DataFrame:
    """A row per symptom, parameter and `approach`, for the participants with complete data.

    `symptoms` are columns of `trials`. "hierarchical" is their correlation with the latent
    link-scale parameters of `model`, with a 95% HDI and a Bayes factor. "two-stage" is Pearson's r
    with non-hierarchical estimates, which estimation error attenuates. `first_stage` can also be
    such a fit. `options` are passed to `fit`; `bounds` and participant-level `priors` apply to the
    first stage.
    """
    from trialwise.stats.linear import correlate

    require_trials(trials)
    SymptomOptions.validate_arguments(locals())
    method = first_stage.settings["method"] if isinstance(first_stage, Fit) else first_stage
    if method not in ("map", "mle"):
        raise TrialwiseError(
            f"The first stage must be map or mle, not {method}: shrinkage biases correlations."
        )
    if (
        options.keys() & {"by", "formula"}
        or options.get("method", "mcmc") not in HIERARCHICAL_METHODS
    ):
        raise TrialwiseError(
            "Symptom correlations set their own formula, in a hierarchical fit. Add the group to "
            "the covariates, or select one group."
        )
    if not to_strings(symptoms):
        raise TrialwiseError("Name at least one symptom's column.")
    if {normalize_name(name) for name in to_strings(symptoms)} & set(
        map(normalize_name, to_strings(covariates))
    ):
        raise TrialwiseError("A column cannot be both a symptom and a covariate.")
    for name in (*to_strings(symptoms), *to_strings(covariates)):
        trials.locate_column(name)
    priors = options.pop("priors", None) or {}
    options["priors"] = {
        key: prior for key, prior in priors.items() if _POPULATION_PRIOR_PATTERN.match(key)
    }
    participant_priors = {
        key: prior for key, prior in priors.items() if key not in options["priors"]
    }
    shared_options = {
        key: options[key] for key in ("seed", "starts", "workers", "progress") if key in options
    }
    bounds = options.pop("bounds", None)
    estimates = (
        first_stage
        if isinstance(first_stage, Fit)
        else fit(
            trials, model, method=method, priors=participant_priors, bounds=bounds, **shared_options
        )
    )
    tested = list(to_strings(parameters) or list_default_parameters(estimates))
    for name in tested:
        require_one_of("parameter", name, estimates.settings["links"])
    samples = []
    for symptom in to_strings(symptoms):  # reject estimates at a bound before any hierarchical fit
        columns = [trials.locate_column(name)[1] for name in (symptom, *to_strings(covariates))]
        complete_cases = trials.select(**dict.fromkeys(columns, "*"))
        predictors = build_participant_variables(complete_cases, columns)
        values, scales = rescale_estimates(
            estimates.participants.loc[predictors.index], tested, get_scale(estimates, scale)
        )
        samples.append((symptom, columns, complete_cases, predictors, values[tested]))
    tables = []
    for symptom, columns, complete_cases, predictors, values in samples:
        if hierarchical:
            formula = f"{' + '.join(tested)} ~ {' + '.join(f'`{name}`' for name in columns)}"
            joint_fit = fit(complete_cases, model, formula=formula, **options)
            joint_effects = joint_fit.effects[joint_fit.effects["term"] == columns[0]].rename(
                columns=_COLUMN_RENAMES
            )
            joint_effects = joint_effects.assign(n=len(predictors), converged=joint_fit.converged)
            joint_effects["scale"] = joint_effects["parameter"].map(joint_fit.settings["links"])
            tables.append(joint_effects.assign(symptom=symptom, approach="hierarchical"))
        rows = values.join(predictors.add_prefix("the "))
        symptom_column, *covariate_columns = (f"the {name}" for name in columns)
        two_stage = correlate(
            rows,
            tested,
            symptom_column,
            covariates=covariate_columns,
            correction="none",
            confirm=EVERY_COLUMN,
        )
        two_stage = two_stage.rename(
            columns={"measure": "parameter", "ci_low": "low", "ci_high": "high"}
        )
        two_stage["scale"] = two_stage["parameter"].map(scales)
        tables.append(two_stage.assign(symptom=symptom, approach="two-stage", converged=True))
    table = pd.concat(tables, ignore_index=True)
    table["p_corrected"] = adjust_p_values(table["p"], correction)
    column_order = (
        "symptom parameter approach n r low high p p_corrected bayes_factor bf_is_bound evidence"
    )
    return table.filter([*column_order.split(), "converged", "scale"])


def list_default_parameters(estimates: Fit) -> list[str]:
    """`start` is a nuisance parameter, which individual fits often estimate at a bound."""
    names = list(estimates.settings["links"])
    return [name for name in names if name != "start"] or names


def get_scale(estimates: Fit, scale: str) -> Scale:
    """The `scale` argument of `rescale_estimates` for a fit of a built-in or custom model."""
    return dict(estimates.settings["links"]) if scale == "link" else scale


def build_participant_variables(trials: Trials, columns: Sequence[str]) -> pd.DataFrame:
    variables, values_by_column = Variables(trials, ()), {}
    if variables[columns[0]].levels:
        formula = format_option("formula", f"~ {columns[0]}")
        raise DataError(f"{columns[0]} is categorical, not numeric. Use {formula}.")
    for name in columns:
        variable = variables[name]
        values = variable.collapse_by_unit(variables.participant_index, len(trials.participants))
        if values is None:
            formula = format_option("formula")
            raise DataError(f"{name} changes within participants. Put it in {formula} instead.")
        values_by_column[name] = pd.Categorical(values) if variable.levels else values
    return pd.DataFrame(values_by_column, trials.participants.index)[
        np.bincount(variables.participant_index, minlength=len(trials.participants)) > 0
    ]
