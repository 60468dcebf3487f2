"""Integrates the coefficients out of each draw (Rao-Blackwellisation).

Given the participants' values and covariance, the coefficients' likelihood is normal. So each draw
has a closed-form marginal likelihood under any normal prior of an effect, including the point null.
For the encompassing prior, this is the Savage-Dickey density ratio.
"""

from dataclasses import dataclass

import numpy as np

from trialwise.core.arrays import Floats, invert_matrices
from trialwise.inference.bayes_factors.encompassing import EncompassingModel
from trialwise.inference.hierarchical_prior import HierarchicalPrior
from trialwise.inference.mcmc.runner import Draws

_MAX_CHUNK_VALUES = 1_000_000


@dataclass(frozen=True)
class EffectLikelihood:
    """An effect x has log-likelihood `score * x - precision * x**2 / 2` in each [chain, draw].

    Log marginal likelihoods are relative to that of x = 0.
    """

    score: Floats
    precision: Floats
    scale: Floats  # the SD that standardises x
    log_encompassing: Floats  # the log marginal likelihood of the encompassing model
    log_estimation: Floats  # and that under the estimation priors

    def integrate(self, mean: Floats | float, sd: Floats | float) -> Floats:
        """The log marginal likelihood under x ~ normal(mean, sd)."""
        information, score = self.precision * sd**2, self.score - self.precision * mean
        at_mean = mean * (self.score + score) / 2
        result: Floats = (
            at_mean + ((sd * score) ** 2 / (1 + information) - np.log1p(information)) / 2
        )
        return result


def collapse_draws(
    model: EncompassingModel, draws: Draws, weights: Floats, scales: Floats
) -> list[EffectLikelihood]:
    """One for each row of `weights` [effect, K] and of `scales` [effect, chain, draw]."""
    prior, shape = model.hierarchical_prior, draws.population.shape[:2]
    population = draws.population.reshape(-1, prior.size)
    theta = draws.participants.reshape(len(draws.participants), len(population), -1)
    regression = _Regression(prior)
    prior_precision, estimation = (
        invert_matrices(model.prior_covariance),
        np.diag(prior.prior_sd**-2.0),
    )
    means, variances = np.empty((2, len(population), len(weights)))
    log_ratio = np.zeros(len(population))
    for start in range(0, len(population), regression.chunk_size):
        chunk = slice(start, start + regression.chunk_size)
        # Centring on the draw's coefficients avoids cancellation when an SD is near 0.
        centre = population[chunk, prior.coefficients]
        information, score = regression.compute_statistics(population[chunk], theta[:, chunk])
        offset = prior.prior_mean - centre
        right_sides = np.broadcast_to(weights.T, (len(centre), *weights.T.shape))
        right_sides = np.dstack([score + offset @ prior_precision, right_sides])
        solved = np.linalg.solve(information + prior_precision, right_sides)
        means[chunk] = (centre + solved[..., 0]) @ weights.T
        variances[chunk] = np.einsum("rke,ek->re", solved[..., 1:], weights)
        if not np.allclose(prior_precision, estimation, rtol=1e-9, atol=0):
            log_ratio[chunk] = _integrate_coefficients(information, score, offset, estimation)
            log_ratio[chunk] -= _integrate_coefficients(information, score, offset, prior_precision)
    likelihoods = []
    for row, mean, variance, scale in zip(weights, means.T, variances.T, scales, strict=True):
        prior_mean, prior_variance = row @ prior.prior_mean, row @ model.prior_covariance @ row
        log_savage_dickey = mean**2 / variance - prior_mean**2 / prior_variance
        log_savage_dickey = (log_savage_dickey + np.log(variance / prior_variance)) / 2
        likelihoods.append(
            EffectLikelihood(
                score=(mean / variance - prior_mean / prior_variance).reshape(shape),
                precision=np.maximum(1 / variance - 1 / prior_variance, 0).reshape(shape),
                scale=scale,
                log_encompassing=log_savage_dickey.reshape(shape),
                log_estimation=(log_savage_dickey + log_ratio).reshape(shape),
            )
        )
    return likelihoods


def _integrate_coefficients(
    information: Floats, score: Floats, prior_mean: Floats, prior_precision: Floats
) -> Floats:
    """Each draw's log marginal likelihood, up to a term that is independent of the prior."""
    prior_score, precision = prior_mean @ prior_precision, information + prior_precision
    mean = np.linalg.solve(precision, (score + prior_score)[..., None])[..., 0]
    squares = ((score + prior_score) * mean - prior_score * prior_mean).sum(axis=1)
    log_volume = np.linalg.slogdet(prior_precision)[1] - np.linalg.slogdet(precision)[1]
    result: Floats = (squares + log_volume) / 2
    return result


class _Regression:
    """Regresses `theta` on the design. Its T terms are the non-zero (value, coefficient) pairs."""

    def __init__(self, prior: HierarchicalPrior) -> None:
        self.hierarchical_prior = prior
        self.values, coefficients = np.nonzero(prior.design.any(axis=0))
        self.loadings = prior.design[:, self.values, coefficients]  # [N, T]
        self.to_coefficients = np.eye(len(prior.prior_mean))[coefficients]  # [T, K]
        self.members = {int(g): prior.group == g for g in np.unique(prior.group)}
        values_per_draw = max(
            len(self.values) ** 2,
            len(prior.links) * len(prior.group),
            len(prior.links) ** 2 * len(prior.sd_index),
        )
        self.chunk_size = max(1, _MAX_CHUNK_VALUES // values_per_draw)

    def compute_statistics(self, population: Floats, theta: Floats) -> tuple[Floats, Floats]:
        """The coefficients' information [R, K, K], and their score [R, K] at `population`."""
        prior, values = self.hierarchical_prior, self.values
        residuals = theta.transpose(1, 2, 0) - prior.compute_means(population)
        sds = population[:, prior.sds][:, prior.sd_index]
        inverse_correlations = np.eye(len(prior.links))
        if len(prior.pairs):
            inverse_correlations = invert_matrices(prior.compute_correlations(population))
        information = np.zeros((len(population), len(values), len(values)))
        score = np.zeros((len(population), len(values)))
        for group, members in self.members.items():
            precision = inverse_correlations / (sds[:, group, :, None] * sds[:, group, None, :])
            loadings = self.loadings[members]
            information += precision[:, *np.ix_(values, values)] * (loadings.T @ loadings)
            score += (precision[:, values] * (loadings.T @ residuals[:, members])).sum(axis=2)
        mapping = self.to_coefficients
        return mapping.T @ information @ mapping, score @ mapping
