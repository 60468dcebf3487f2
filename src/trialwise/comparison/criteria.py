"""One fit's expected log predictive density (elpd), by each criterion for its estimator."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from trialwise.comparison.leave_one_participant_out import compute_participant_loo
from trialwise.comparison.pointwise import compute_pointwise_elpd
from trialwise.core.arrays import Bools, Floats, Ints
from trialwise.core.errors import TrialwiseError, format_list, format_unknown
from trialwise.core.option_syntax import format_option
from trialwise.data.column_names import LABEL_COLUMNS
from trialwise.data.options import to_strings
from trialwise.execution.threads import Progress, ignore_progress
from trialwise.inference.results import Fit
from trialwise.stats.psis import MAX_PARETO_K

_POSTERIOR_CRITERIA, _POINT_ESTIMATE_CRITERIA = ("waic", "loo", "participant-loo"), ("aic", "bic")
CRITERIA = {
    "mcmc": _POSTERIOR_CRITERIA,
    "vi": _POSTERIOR_CRITERIA,
    "em": ("ibic",),
    **dict.fromkeys(["map", "mle", "pooled"], _POINT_ESTIMATE_CRITERIA),
}
MAX_P_WAIC = 0.4  # the posterior variance of a trial's log-likelihood


@dataclass(frozen=True)
class Scores:
    """Pointwise values for the scored trials. A unit's score is divided evenly among its trials."""

    elpd: Floats
    parameters: Floats
    doubtful: Floats | Bools  # a unit counts as 1 if its diagnostic fails
    unit: Ints  # the index of the indivisible unit: a trial, a participant, or a group
    evidence: Floats | None = None  # a participant's log model evidence


def select_criteria(methods: Collection[str], requested: str | Sequence[str] | None) -> list[str]:
    """The `requested` criteria, or else all that every one of `methods` supports."""
    for method in set(methods) - CRITERIA.keys():
        raise TrialwiseError(format_unknown("method", method, CRITERIA))
    first = min(methods)
    shared = [name for name in CRITERIA[first] if all(name in CRITERIA[m] for m in methods)]
    if not shared:
        raise TrialwiseError(
            f"Fits by {format_list(sorted(methods))} share no criterion. Use one method."
        )
    selected = (
        list(dict.fromkeys(name.casefold() for name in to_strings(requested)))
        if requested
        else shared
    )
    for name in set(selected) - set(shared):
        option = format_option("method", first)
        raise TrialwiseError(format_unknown(f"criterion for {option} called", name, shared))
    return selected


def pointwise(
    fit: Fit, *, workers: int | None = None, progress: Progress = ignore_progress
) -> pd.DataFrame:
    """Each scored trial's WAIC and PSIS-LOO, in log probability, with its Pareto k."""
    scores = compute_pointwise_elpd(
        fit.plan.model, fit.trials, fit.get_participant_draws(), workers, progress, loo=True
    )
    return fit.trials.table.filter([*LABEL_COLUMNS, "trial"]).assign(**scores)[
        fit.plan.variables.scored
    ]


def compute_scores(
    fit: Fit, criteria: Sequence[str], seed: int, workers: int | None, progress: Progress
) -> dict[str, Scores]:
    plan, scores = fit.plan, {}
    scored, participant_index = plan.variables.scored, plan.variables.participant_index
    if {"waic", "loo"} & set(criteria):
        estimates = compute_pointwise_elpd(
            plan.model,
            fit.trials,
            fit.get_participant_draws(),
            workers,
            progress,
            loo="loo" in criteria,
        )
        estimates = {name: values[scored] for name, values in estimates.items()}
        trial = np.arange(len(participant_index))
        scores["waic"] = Scores(
            estimates["elpd_waic"], estimates["p_waic"], estimates["p_waic"] > MAX_P_WAIC, trial
        )
        if "loo" in criteria:
            scores["loo"] = Scores(
                estimates["elpd_loo"],
                estimates["p_loo"],
                estimates["pareto_k"] > MAX_PARETO_K,
                trial,
            )
    if "participant-loo" in criteria:
        estimates = compute_participant_loo(
            plan, fit.get_population_draws(), fit.get_participant_draws(), seed, workers, progress
        )
        elpd, has_high_k = (
            _distribute_over_trials(x, participant_index)
            for x in (estimates["elpd_loo"], estimates["pareto_k"] > MAX_PARETO_K)
        )
        # Only the likelihoods' reciprocals are unbiased, so p_loo is unavailable.
        scores["participant-loo"] = Scores(
            elpd, np.full(len(elpd), np.nan), has_high_k, participant_index, elpd
        )
    return (
        scores | _compute_information_criteria(fit)
        if fit.settings["method"] not in ("mcmc", "vi")
        else scores
    )


def _distribute_over_trials(values: Floats | Ints | Bools, unit: Ints) -> Floats:
    per_trial: Floats = values[unit] / np.bincount(unit)[unit]
    return per_trial


def _compute_information_criteria(fit: Fit) -> dict[str, Scores]:
    """AIC and BIC. For EM, the integrated BIC (iBIC), which counts the population values."""
    plan, method, participant_index = (
        fit.plan,
        fit.settings["method"],
        fit.plan.variables.participant_index,
    )
    members = np.array(list(plan.members.values()))
    log_likelihood = fit.participants[
        "log_evidence" if method == "em" else "log_likelihood"
    ].to_numpy()
    log_likelihood, unit, counts = (
        _distribute_over_trials(log_likelihood, participant_index),
        participant_index,
        plan.observed.sum(axis=1),
    )
    if method in ("pooled", "em"):
        unit, counts = (
            members.argmax(axis=0)[participant_index],
            (members @ plan.observed).sum(axis=1),
        )
    parameter_count = _distribute_over_trials(
        np.full(len(members), plan.hierarchical_prior.size) if method == "em" else counts, unit
    )
    bic = log_likelihood - parameter_count * np.log(np.bincount(unit)[unit]) / 2
    if method == "em":
        return {"ibic": Scores(bic, parameter_count, 0 * parameter_count, unit, log_likelihood)}
    return {
        "aic": Scores(log_likelihood - parameter_count, parameter_count, 0 * parameter_count, unit),
        "bic": Scores(
            bic, parameter_count, 0 * parameter_count, unit, None if method == "pooled" else bic
        ),
    }
