"""Fits with a population: by sampling, variational Bayes or EM."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd

from trialwise.compiler.instructions import DOUBLE
from trialwise.core.errors import TrialwiseError, format_list
from trialwise.core.option_syntax import format_option
from trialwise.execution.threads import WorkerPool
from trialwise.inference import sample_stats, summaries
from trialwise.inference.bayes_factors.estimation import compute_bayes_factors
from trialwise.inference.bayes_factors.ladder import MAX_ERROR
from trialwise.inference.design.contrasts import build_contrasts
from trialwise.inference.design.plan import Plan
from trialwise.inference.estimator_result import EstimatorOptions, EstimatorResult
from trialwise.inference.estimators import em
from trialwise.inference.estimators.mcmc import build_noncentered_posteriors, sample_groups
from trialwise.inference.estimators.variational import MIN_ESS, VariationalApproximation
from trialwise.inference.likelihood import LikelihoodEvaluator
from trialwise.inference.mcmc.runner import WARMUP_ITERATIONS, Draws, merge_participant_draws
from trialwise.stats import psis

MAX_STORED_VALUES = 10**9

BayesFactors = Sequence[dict[str, object]]


def check_storage_limit(plan: Plan, options: EstimatorOptions) -> None:
    value_count = len(plan.trials.participants) * len(plan.model.parameters)
    value_count *= options.sampling.chains * options.sampling.draws
    if value_count > MAX_STORED_VALUES:
        raise TrialwiseError(
            f"chains x draws x participants x parameters is {value_count:,}, above the limit of "
            f"{MAX_STORED_VALUES:,} stored values. Lower {format_option('draws')}."
        )


def fit_mcmc(
    plan: Plan, evaluator: LikelihoodEvaluator, options: EstimatorOptions
) -> EstimatorResult:
    populations, precision = sample_groups(
        plan, evaluator, options.sampling, options.seed, options.workers, options.progress
    )
    draws = [population.take_draws() for population in populations]
    statistics = [population.collect_statistics() for population in populations]
    converged = all(population.converged for population in populations)
    populations.clear()  # and with them the kernels' copies of the trials
    factors: BayesFactors = []
    if options.bayes_factors and converged:
        factors = compute_bayes_factors(plan, draws, precision, options)
    result = _summarise(plan, draws, factors, options)
    result.settings |= {"warmup": WARMUP_ITERATIONS}
    result.sample_stats = sample_stats.build_dataset(plan, statistics)
    result.notices += sample_stats.describe_excess_divergences(plan, statistics)
    result.problems += summaries.find_convergence_problems(plan, result.population)
    return result


def fit_variational(
    plan: Plan, _: LikelihoodEvaluator, options: EstimatorOptions
) -> EstimatorResult:
    seeds = np.random.SeedSequence(options.seed).spawn(len(plan.members))
    estimators = [
        VariationalApproximation(posterior, plan.model, options.sampling, seed)
        for posterior, seed in zip(build_noncentered_posteriors(plan, DOUBLE), seeds, strict=True)
    ]
    with WorkerPool(options.workers) as pool:
        pool.run(
            [estimator.fit() for estimator in estimators],
            lambda: options.progress("Approximating", 0.5),
        )
    draws, checks = (
        [estimator.draws for estimator in estimators],
        [estimator.diagnostic for estimator in estimators],
    )
    passed = all(check.passed for check in checks)
    factors: BayesFactors = []
    if options.bayes_factors and passed:
        factors = compute_bayes_factors(plan, draws, DOUBLE, options)
    result = _summarise(plan, draws, factors, options)
    _clear_diagnostics(result, ["r_hat"] if passed else ["r_hat", "ess_bulk"])
    k, ess = max(check.pareto_k for check in checks), min(check.ess for check in checks)
    result.settings["accuracy"] = {"passed": passed, "pareto_k": min(k, 99), "ess": ess}
    if not passed:
        result.problems.append(
            f"the variational approximation failed its check (Pareto k {k:.2f}, at most "
            f"{psis.MAX_PARETO_K}; ESS {ess:.0f}, at least {MIN_ESS}), so its intervals may be "
            "too narrow"
        )
    return result


def fit_em(plan: Plan, _: LikelihoodEvaluator, options: EstimatorOptions) -> EstimatorResult:
    structure, rngs = (
        plan.hierarchical_prior,
        np.random.default_rng(options.seed).spawn(len(plan.members)),
    )
    pairs = zip(
        build_noncentered_posteriors(plan, DOUBLE, gradient=False),
        build_noncentered_posteriors(plan, DOUBLE),
        rngs,
        strict=True,
    )
    estimators = [
        em.ExpectationMaximisation(value_posterior, gradient_posterior, plan.model, rng)
        for value_posterior, gradient_posterior, rng in pairs
    ]
    with WorkerPool(options.workers) as pool:
        pool.run(
            [estimator.run(options.starts, options.seed) for estimator in estimators],
            lambda: options.progress(
                "Expectation-maximisation", 1 - 0.98 ** estimators[0].iteration_count
            ),
        )
    shape = (options.sampling.chains, options.sampling.draws)
    result = _summarise(
        plan, [estimator.sample_draws(shape) for estimator in estimators], [], options
    )
    evidence = result.columns["log_evidence"] = np.empty(len(structure.group))
    for estimator, mask in zip(estimators, plan.members.values(), strict=True):
        evidence[mask] = estimator.moments.log_evidence[estimator.participant_lanes]
    _clear_diagnostics(result, ["r_hat", "ess_bulk"])
    is_point = result.population["name"].isin(plan.names[structure.sds.start :])
    result.population.loc[is_point, ["sd", "hdi_low", "hdi_high"]] = np.nan
    if any(estimator.iteration_count == em.MAX_ITERATIONS for estimator in estimators):
        result.problems.append(f"EM was still moving after {em.MAX_ITERATIONS:,} steps")
    max_sds = np.max([estimator.population[structure.sds] for estimator in estimators], axis=0)
    if (at_limit := max_sds > 0.9 * em.MAX_SD_MULTIPLE * structure.sd_scale).any():
        names = format_list(np.array(plan.names[structure.sds])[at_limit])
        result.problems.append(
            f"{names} ran to EM's limit, {em.MAX_SD_MULTIPLE} times its prior's scale"
        )
    table = result.population
    collapsed = table[table["name"].isin(plan.names[structure.sds]) & (table["mean"] < 0.08)]
    if len(collapsed):
        result.notices.append(
            f"EM takes {format_list(collapsed['name'].unique())} to be nearly 0, so people get "
            "nearly the same estimate and the intervals are too narrow. "
            f"Use {format_option('method', 'mcmc')}."
        )
    return result


def _clear_diagnostics(result: EstimatorResult, diagnostics: list[str]) -> None:
    """Diagnostics of chains say nothing about independent draws from an approximation."""
    del result.columns["r_hat"]
    result.population[diagnostics] = math.nan
    if len(result.effects):
        result.effects[diagnostics] = math.nan


def _summarise(
    plan: Plan, draws: Sequence[Draws], factors: BayesFactors, options: EstimatorOptions
) -> EstimatorResult:
    options.progress("Summarising", 1)
    participant_draws = merge_participant_draws(draws, list(plan.members.values()))
    means, sds, r_hat = summaries.to_natural_units(plan.model, participant_draws)
    populations, effect_contrasts = [group.population for group in draws], build_contrasts(plan)
    effects = summaries.compute_effect_draws(plan, effect_contrasts, populations)
    result = EstimatorResult(
        values=means,
        uncertainty=("sd", sds),
        columns={"r_hat": r_hat},
        population=summaries.build_population_table(plan, populations),
        posterior=summaries.build_posterior_dataset(plan, populations, participant_draws, effects),
        settings={"iterations": [int(group.iterations) for group in draws]},
    )
    if effect_contrasts:
        table = summaries.build_effects_table(plan, effect_contrasts, populations, effects)
        result.effects = table.join(pd.DataFrame(factors)) if factors else table
    if factors and (is_imprecise := result.effects["bf_error"] > MAX_ERROR).any():
        names = format_list(result.effects["parameter"][is_imprecise].unique())
        result.notices.append(
            f"The Bayes factor for {names} has a Monte Carlo error above {MAX_ERROR:.0%}. "
            f"Raise {format_option('max_iterations')}."
        )
    if factors and (is_missing := result.effects["bayes_factor"].isna()).any():
        names = format_list(result.effects["parameter"][is_missing].unique())
        result.notices.append(
            f"A Bayes factor for {names} is missing: its umbrella runs reached the iteration cap. "
            f"Raise {format_option('max_iterations')}."
        )
    if prior_dominated := summaries.find_prior_dominated(plan, populations):
        names = format_list(prior_dominated, 12)
        result.notices.append(f"The data say little about {names}: the result is mostly the prior.")
    return result
