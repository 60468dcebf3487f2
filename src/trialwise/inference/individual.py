"""Non-hierarchical fits: maximum likelihood, MAP, and complete pooling within each group."""

import numpy as np
import pandas as pd

from trialwise.core.arrays import Bools
from trialwise.core.errors import TrialwiseError, format_list
from trialwise.core.option_syntax import format_option
from trialwise.inference.design.plan import Plan
from trialwise.inference.estimator_result import EstimatorOptions, EstimatorResult
from trialwise.inference.estimators import parameter_bounds, point_estimates
from trialwise.inference.likelihood import LikelihoodEvaluator

_MAX_PRIOR_PRECISION_FRACTION = 0.75


def fit_point_estimates(
    plan: Plan, evaluator: LikelihoodEvaluator, options: EstimatorOptions
) -> EstimatorResult:
    _reject_population_options(plan, options.method)
    model, pooled = plan.model, options.method == "pooled"
    priors = point_estimates.build_participant_priors(plan) if options.method == "map" else {}
    outcome_bounds = parameter_bounds.get_outcome_bounds(model, plan.trials)
    bounds = point_estimates.restrict_bounds_to_support(
        model, {**outcome_bounds, **options.bounds}, priors
    )
    optima = point_estimates.find_optima(
        plan,
        priors,
        bounds,
        options.starts,
        options.seed,
        options.workers,
        options.progress,
        pooled=pooled,
    )
    members, names = np.array(list(plan.members.values())), np.array(list(model.parameters))
    problem_index = members.argmax(axis=0) if pooled else slice(None)
    if not np.isfinite(optima.objective).all():
        evaluator.raise_nonfinite_error(optima.values[problem_index])
    observed = members @ plan.observed if pooled else plan.observed
    at_bound, on_ridge = optima.at_bound & observed, optima.on_ridge & observed
    for name in outcome_bounds.keys() - options.bounds.keys():
        at_bound[:, plan.value_indices[name]] = False  # `start` may equal an extreme outcome
    flagged = at_bound | on_ridge
    result = EstimatorResult(
        optima.values[problem_index], ("se", optima.standard_errors[problem_index])
    )
    result.settings = {
        "limits": parameter_bounds.resolve_natural_bounds(model, bounds),
        "person_priors": [
            p.describe(name, model.declared[name].link) for name, p in priors.items()
        ],
    }
    result.columns = {
        **({"log_posterior": optima.objective} if priors else {}),
        "at_bound": at_bound[problem_index].any(axis=1),
        "on_ridge": on_ridge[problem_index].any(axis=1),
        "unresolved": np.array(["; ".join(names[row]) for row in flagged])[problem_index],
    }
    if pooled:
        result.population = _build_pooled_table(plan, optima, at_bound, on_ridge)
    if flagged.any():
        unit_name = "groups" if pooled else "participants"
        counts = (
            f"{name} {count}"
            for name, count in zip(names, flagged.sum(axis=0), strict=True)
            if count
        )
        result.notices.append(
            f"{flagged.any(axis=1).sum()} of {len(flagged)} {unit_name} "
            f"have an estimate at a bound or on a ridge ({format_list(counts, 12)}), where the "
            "data do not fix it. They are flagged, and have no standard error."
        )
    if (
        is_prior_dominated := np.median(optima.prior_precision_fraction, axis=0)
        > _MAX_PRIOR_PRECISION_FRACTION
    ).any():
        result.notices.append(
            f"The data say little about {format_list(names[is_prior_dominated])}: the result is "
            "mostly the prior."
        )
    return result


def _reject_population_options(plan: Plan, method: str) -> None:
    split_factors = {factor for entry in plan.model.splits.values() for factor in entry.factors}
    stated = (*plan.stated_predictors.values(), plan.nuisance_predictors)
    variables = {name: plan.variables[name] for entry in stated for name in entry.variables}
    option = format_option("method", method)
    if unsplit_names := [v.name for v in variables.values() if v.column not in split_factors]:
        raise TrialwiseError(
            f"{option} has no population for {format_list(unsplit_names)} to predict. Its formula "
            "can only split a parameter by a within-participant factor. "
            f"Use {format_option('method', 'mcmc')}, or test the estimates with `trialwise test`."
        )
    if plan.request.correlated:
        raise TrialwiseError(f"{option} has no population in which to correlate parameters.")
    if plan.request.priors and method != "map":
        raise TrialwiseError(f"{option} uses no priors. Use {format_option('method', 'map')}.")


def _build_pooled_table(
    plan: Plan,
    optima: point_estimates.Optima,
    at_bound: Bools,
    on_ridge: Bools,
) -> pd.DataFrame:
    value_count = len(plan.model.parameters)
    return pd.DataFrame(
        {
            "name": list(plan.model.parameters) * len(plan.members),
            **(
                {} if plan.labels is None else {"group": np.repeat(list(plan.members), value_count)}
            ),
            "estimate": optima.values.ravel(),
            "se": optima.standard_errors.ravel(),
            "at_bound": np.ravel(at_bound),
            "on_ridge": np.ravel(on_ridge),
        }
    )
