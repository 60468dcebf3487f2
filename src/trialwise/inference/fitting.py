"""Fits a model to trials."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd

from trialwise.core.errors import ConvergenceWarning, DataError, TrialwiseError
from trialwise.core.option_syntax import format_option
from trialwise.core.version import __version__
from trialwise.data.raw_table import compute_label_sort_key
from trialwise.data.trials import Trials, require_trials
from trialwise.execution.threads import Progress, ignore_progress, limit_blas_threads, resolve_seed
from trialwise.inference import hierarchical, individual
from trialwise.inference.design.adjustment import CONDITION_FACTOR
from trialwise.inference.design.plan import Plan, Request
from trialwise.inference.estimator_result import EstimatorOptions, EstimatorResult
from trialwise.inference.estimators.parameter_bounds import Bounds
from trialwise.inference.fit_data import HIERARCHICAL_METHODS, select_reported_fixed_values
from trialwise.inference.likelihood import LikelihoodEvaluator, restore_history
from trialwise.inference.mcmc.runner import Sampling
from trialwise.inference.results import Fit
from trialwise.modeling.model import Model
from trialwise.models import MODELS, get_model
from trialwise.options.base import document_options
from trialwise.options.fitting import FitOptions
from trialwise.tasks import KINDS

METHODS: dict[str, Callable[[Plan, LikelihoodEvaluator, EstimatorOptions], EstimatorResult]] = {
    "mcmc": hierarchical.fit_mcmc,
    "vi": hierarchical.fit_variational,
    "em": hierarchical.fit_em,
    **dict.fromkeys(["map", "mle", "pooled"], individual.fit_point_estimates),
}


@document_options(FitOptions)
@limit_blas_threads()
def fit(
    trials: Trials,
    model: str | Model,
    *,
    method: str = FitOptions.method,
    by: str | None = None,
    formula: str | Sequence[str] | Mapping[str, str] | None = None,
    adjust: bool | str = FitOptions.adjust,
    correlated: bool | Sequence[str] = FitOptions.correlated,
    reference: str | Sequence[str] | None = None,
    priors: Mapping[str, str] | None = None,
    bayes_factors: bool = FitOptions.bayes_factors,
    bounds: Bounds | None = None,
    starts: int = FitOptions.starts,
    seed: int | None = FitOptions.seed,
    chains: int = FitOptions.chains,
    draws: int = FitOptions.draws,
    max_iterations: int = FitOptions.max_iterations,
    workers: int | None = None,
    progress: Progress = ignore_progress,
) -> Fit:
    """Estimate a model's parameters. By default, sample the hierarchical posterior to convergence.

    `model` is fitted to `trials`. `adjust` also takes predictors, as in "age + site", which are
    adjusted for and not reported. `seed=None` draws a random seed. A fit that reaches
    `max_iterations` warns and has `converged == False`.
    """
    require_trials(trials)
    model, seed = get_model(model).for_fitting(), resolve_seed(seed)
    sampling = Sampling(chains, draws, max_iterations)
    FitOptions.validate_arguments(locals())
    options = EstimatorOptions(
        method, seed, sampling, starts, bounds or {}, bayes_factors, workers, progress
    )
    request = Request.from_options(by, formula, correlated, reference, priors, adjust)
    trials = restore_history(model, trials)
    plan = Plan(trials, model, request)
    if method in HIERARCHICAL_METHODS:
        if bounds:
            methods = f"{format_option('method', 'mle')}, map and pooled"
            raise TrialwiseError(f"Bounds are for {methods}. Use priors instead.")
        hierarchical.check_storage_limit(plan, options)

    progress("Compiling the model", 0)
    evaluator = LikelihoodEvaluator(plan.model, trials)
    evaluator.require_finite()
    estimator_result = METHODS[method](plan, evaluator, options)
    signals = evaluator.compute_signals(estimator_result.values)
    result = Fit(
        population=estimator_result.population,
        effects=estimator_result.effects,
        participants=_build_participant_table(
            plan, estimator_result, signals, has_population=method in HIERARCHICAL_METHODS
        ),
        signals=signals,
        posterior=estimator_result.posterior,
        settings=_build_settings(plan, options, evaluator.observed_columns)
        | estimator_result.settings
        | {"signal_columns": list(signals)},
        problems=tuple(estimator_result.problems),
        notices=(*estimator_result.notices, *plan.notices),
        trials=trials,
        model=plan.model,
        sample_stats=estimator_result.sample_stats,
    )
    vars(result)["plan"] = plan  # prepopulate the cached property
    if not result.converged:
        warnings.warn(result.verdict(), ConvergenceWarning, stacklevel=2)
    return result


def validate_fit_request(
    trials: Trials, model: Model, method: str = FitOptions.method, **options: Any
) -> None:
    """Raise, without fitting, for a model, formula or prior that `fit` would reject."""
    request_options = {
        name: options.get(name, default) for name, default in asdict(Request()).items()
    }
    plan = Plan(
        restore_history(model, trials), model.for_fitting(), Request.from_options(**request_options)
    )
    LikelihoodEvaluator(plan.model, plan.trials).require_finite()
    if method in HIERARCHICAL_METHODS:
        _ = plan.names


def fit_each(
    trials: Trials, model: str | Model, each: str = "condition", **options: Any
) -> dict[str, Fit]:
    """A separate `fit` for each value of the column `each` that has scored trials."""
    fits = {}
    for name, subset in split_trials(trials, each).items():
        fits[name] = fit(subset, model, **options)
        fits[name].settings["part"] = {"column": trials.locate_column(each)[1], "value": name}
    return fits


def split_trials(trials: Trials, each: str) -> dict[str, Trials]:
    require_trials(trials)
    labels, scored = trials.get_labels(each), trials.count_scored_responses() > 0
    if (is_missing := labels.isna() & scored).any():
        raise DataError(
            f"{trials.raw.format_location(int(is_missing.argmax()))}: {each} is empty. Fill it in."
        )
    if not scored.any():
        raise DataError("Every trial is missed or unscored, so there is nothing to fit.")
    names = sorted(labels[scored].unique(), key=compute_label_sort_key)
    return {name: trials.take_rows(labels == name) for name in names}


def _build_participant_table(
    plan: Plan, estimator_result: EstimatorResult, signals: pd.DataFrame, *, has_population: bool
) -> pd.DataFrame:
    trials, names = plan.trials, list(plan.model.parameters)
    # A value with no trials is reported only under a population model without predictors.
    has_formula = [
        bool(
            set(plan.predictors[name].variables)
            - ({CONDITION_FACTOR} if name == "start" else set())
        )
        for name, value_indices in plan.value_indices.items()
        for _ in value_indices
    ]
    is_missing = ~plan.observed & (has_formula if has_population else True)
    values, uncertainties = (
        np.where(is_missing, np.nan, x)
        for x in (estimator_result.values, estimator_result.uncertainty[1])
    )
    columns: dict[str, Any] = {} if plan.labels is None else {"group": plan.labels.to_numpy()}
    for name, indices in plan.value_indices.items():
        if name in plan.model.splits:
            columns[name] = pd.DataFrame(values[:, indices]).mean(axis=1).to_numpy()
        columns |= {names[k]: values[:, k] for k in indices}
    # Include fixed values, which functions such as `tw.signals` read from this table.
    columns |= select_reported_fixed_values(plan.model.fixed)
    columns |= {
        f"{name}_{estimator_result.uncertainty[0]}": uncertainties[:, k]
        for k, name in enumerate(names)
    }
    columns["log_likelihood"] = np.bincount(trials.participant_index, signals["log_likelihood"])
    columns["trials_scored"] = np.bincount(trials.participant_index, plan.variables.scored).astype(
        int
    )
    return pd.DataFrame(columns | estimator_result.columns, trials.participants.index)


def _build_settings(
    plan: Plan, options: EstimatorOptions, observed_columns: list[str]
) -> dict[str, Any]:
    model, trials = plan.model, plan.trials
    settings = {
        "trialwise": __version__,
        "model": model.name,
        "built_in": model.name in MODELS and MODELS[model.name].rule is model.rule,
        "task": trials.kind.name,
        "links": {name: model.declared[name].link.name for name in model.estimated},
        "fixed": model.fixed,
        "options": trials.options,
        "outcome_scale": float(trials.outcome_scale),
        "restarts": list(trials.restarts),
        "constants": trials.constants,
        **({} if trials.kind in KINDS.values() else {"task_schema": trials.kind.get_schema()}),
        "observed": observed_columns,
        "method": options.method,
        "seed": options.seed,
        **asdict(plan.request),
        "unreported_splits": plan.find_unreported_splits(),
        **{name: int(value) for name, value in asdict(options.sampling).items()},
        "starts": int(options.starts),
        "bounds": {
            name: [x if x is None else float(x) for x in limits]
            for name, limits in options.bounds.items()
        },
        "covariates": {
            name: {"mean": mean, "sd": sd}
            for design in plan.designs.values()
            for name, (mean, sd) in design.scales.items()
        },
    }
    if options.method in HIERARCHICAL_METHODS:
        settings["population_priors"] = plan.prior_texts
    return settings
