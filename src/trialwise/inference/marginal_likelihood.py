"""Each participant's marginal likelihood given the population, by importance sampling."""

import math

import numpy as np
from scipy.special import gammaln

from trialwise.core.arrays import Floats, log_sum_exp
from trialwise.inference.mcmc.noncentered_posterior import (
    NoncenteredEvaluation,
    NoncenteredPosterior,
)

_PROPOSAL_DF = 8  # the proposal's degrees of freedom


def sample_proposals(
    posterior: NoncenteredPosterior,
    population_count: int,
    proposal_count: int,
    rng: np.random.Generator,
) -> Floats:
    """Non-centered draws [R, J, D, N] from a Student's t, whose heavy tails bound the weights."""
    dimension, participant_count = (
        len(posterior.structure.links),
        posterior.target.participant_count,
    )
    noncentered = rng.standard_normal(
        (population_count, proposal_count, dimension, participant_count)
    )
    noncentered /= np.sqrt(
        rng.chisquare(_PROPOSAL_DF, (population_count, proposal_count, 1, participant_count))
        / _PROPOSAL_DF
    )
    return noncentered


def compute_log_importance_weights(
    posterior: NoncenteredPosterior, populations: Floats, noncentered: Floats
) -> tuple[Floats, NoncenteredEvaluation]:
    """Log weights [R, J, N]. A participant's mean weight estimates their marginal likelihood."""
    evaluation, dimension = posterior.evaluate(populations, noncentered), noncentered.shape[2]
    log_constant = (
        gammaln((_PROPOSAL_DF + dimension) / 2)
        - gammaln(_PROPOSAL_DF / 2)
        - dimension / 2 * math.log(_PROPOSAL_DF / 2)
    )
    squares = np.einsum("rjdn,rjdn->rjn", noncentered, noncentered)
    log_proposal = log_constant - (_PROPOSAL_DF + dimension) / 2 * np.log1p(squares / _PROPOSAL_DF)
    return np.where(
        np.isfinite(evaluation.log_density), evaluation.log_density - log_proposal, -np.inf
    ), evaluation


def estimate_log_marginal_likelihoods(
    posterior: NoncenteredPosterior,
    populations: Floats,
    proposal_count: int,
    rng: np.random.Generator,
    posterior_theta: Floats | None = None,
) -> tuple[Floats, Floats, Floats]:
    """Log marginal likelihoods [R, N], the log priors [R], and resampled values [R, D, N].

    The likelihoods are unbiased. With `posterior_theta`, a posterior draw of the participants for
    each population, their reciprocals are unbiased instead.
    """
    noncentered = sample_proposals(posterior, len(populations), proposal_count, rng)
    if posterior_theta is not None:
        noncentered[:, 0] = posterior.to_noncentered(populations, posterior_theta)
    log_weights, evaluation = compute_log_importance_weights(posterior, populations, noncentered)
    resampled_index = (log_weights + rng.gumbel(size=log_weights.shape)).argmax(axis=1)
    theta = np.take_along_axis(evaluation.theta, resampled_index[:, None, None, :], axis=1)[:, 0]
    return log_sum_exp(log_weights, axis=1) - math.log(proposal_count), evaluation.log_prior, theta
