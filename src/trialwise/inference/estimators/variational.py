"""Variational Bayes, checked and corrected by Pareto-smoothed importance sampling (PSIS).

The approximation is a full-rank normal over the population, and a normal for each participant given
the population. Both are fitted by natural-gradient ascent on the evidence lower bound (ELBO).
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr, ndtri

from trialwise.core.arrays import Floats, matrix_power
from trialwise.execution.threads import Job
from trialwise.inference.marginal_likelihood import estimate_log_marginal_likelihoods
from trialwise.inference.mcmc.noncentered_posterior import NoncenteredPosterior
from trialwise.inference.mcmc.runner import Draws, Sampling
from trialwise.modeling.model import Model
from trialwise.stats import psis

MIN_ESS = 100
_LEARNING_RATES = (0.3,) * 50 + tuple(1 / np.arange(4, 44))  # the last steps average out the noise
_PROPOSAL_COUNT = 8
_PROPOSAL_DF, _PROPOSAL_SCALE = 7, 1.15


@dataclass(frozen=True)
class PsisDiagnostic:
    pareto_k: float
    ess: float

    @property
    def passed(self) -> bool:
        return self.pareto_k <= psis.MAX_PARETO_K and self.ess >= MIN_ESS


class VariationalApproximation:
    """Its coordinates are the coefficients, and normal scores of the SDs and correlations."""

    def __init__(
        self,
        posterior: NoncenteredPosterior,
        model: Model,
        sampling: Sampling,
        seed: np.random.SeedSequence,
    ) -> None:
        self.posterior, self.sampling, self.rng = posterior, sampling, np.random.default_rng(seed)
        prior, participant_count = posterior.structure, posterior.target.participant_count
        typical = np.array([p.link.forward(np.array(p.typical)) for p in model.parameters.values()])
        self.mean = np.zeros(prior.size)
        self.mean[prior.coefficients] = prior.solve_coefficients(typical)
        self.covariance_root = 0.3 * np.eye(prior.size) / math.sqrt(participant_count)
        self.curvature = np.tile(4 * np.eye(len(typical)), (participant_count, 1, 1))
        self.information_vector = self.curvature @ typical
        self.draws: Draws
        self.diagnostic: PsisDiagnostic

    def _convert_coordinates(self, x: Floats) -> Floats:
        """To `NoncenteredPosterior` coordinates. Normal scores suit SDs near 0 better than logs."""
        prior, coordinates = self.posterior.structure, x.copy()
        scores = np.clip(x[..., prior.sds], -7, 30)
        coordinates[..., prior.sds] = np.sqrt(-prior.sd_scale * ndtri(ndtr(-scores) / 2))
        coordinates[..., prior.angles] = np.arcsin(
            2 * ndtr(np.clip(x[..., prior.angles], -6, 6)) - 1
        )
        return coordinates

    def _transform(self, x: Floats) -> tuple[Floats, Floats, Floats]:
        """The populations, and the first and second derivatives of `_convert_coordinates`."""
        below, middle, above = (self._convert_coordinates(x + shift) for shift in (-1e-3, 0, 1e-3))
        first, second = (above - below) / 2e-3, (above - 2 * middle + below) / 1e-6
        middle[..., self.posterior.structure.sds] **= 2
        return middle, np.maximum(first, 1e-300), second

    def fit(self) -> Job:
        dimension, participant_count = self.information_vector.shape[::-1]
        pair_count = max(16, 2 * len(self.mean), 2 * dimension)
        for learning_rate in _LEARNING_RATES:
            noise = self.rng.standard_normal((pair_count, len(self.mean)))
            noncentered = self.rng.standard_normal((pair_count, 1, dimension, participant_count))
            noise, noncentered = (
                np.concatenate([noise, -noise]),
                np.concatenate([noncentered, -noncentered]),
            )
            populations, first, second = self._transform(self.mean + noise @ self.covariance_root.T)
            self.posterior.set_likelihood_approximation(self.curvature, self.information_vector)
            evaluation = self.posterior.evaluate(populations, noncentered, gradient=True)
            self._update_population(
                noise, evaluation.gradient * first + second / first, learning_rate
            )
            self._update_participants(
                evaluation.theta[:, 0], evaluation.likelihood[:, 0, 1:], learning_rate
            )
            yield
        self.posterior.set_likelihood_approximation(self.curvature, self.information_vector)
        yield from self._sample_draws()

    def _update_population(self, noise: Floats, gradient: Floats, learning_rate: float) -> None:
        """The gradient's regression on the draws estimates the mean Hessian."""
        whitened = np.clip(np.nan_to_num(gradient @ self.covariance_root), -1e3, 1e3)
        hessian = np.linalg.lstsq(noise, whitened)[0]
        eigenvalues, eigenvectors = np.linalg.eigh(-(hessian + hessian.T) / 2)
        eigenvalues = 1 - learning_rate + learning_rate * np.clip(eigenvalues, 0, 10)
        step = learning_rate * eigenvectors.T @ whitened.mean(axis=0) / np.sqrt(eigenvalues)
        self.covariance_root = self.covariance_root @ eigenvectors / np.sqrt(eigenvalues)
        self.mean += self.covariance_root @ np.clip(step, -1.5, 1.5)

    def _update_participants(self, theta: Floats, gradient: Floats, learning_rate: float) -> None:
        """The same update for each participant's likelihood, in steps of at most about 1 SD."""
        theta, gradient = theta.T, np.clip(np.nan_to_num(gradient), -1e12, 1e12).T
        mean = theta.mean(axis=2, keepdims=True)
        centred = theta - mean
        covariance = centred @ centred.swapaxes(1, 2) / theta.shape[2]
        root, inverse_root = matrix_power(covariance, 0.5), matrix_power(covariance, -0.5)
        hessian = inverse_root @ centred @ gradient.swapaxes(1, 2) @ root / theta.shape[2]
        eigenvalues, eigenvectors = np.linalg.eigh(
            -(hessian + hessian.swapaxes(1, 2)) / 2 - root @ self.curvature @ root
        )
        eigenvectors = inverse_root @ eigenvectors
        change = (
            eigenvectors * np.clip(learning_rate * eigenvalues, -0.4, 3)[:, None, :]
        ) @ eigenvectors.swapaxes(1, 2)
        at_mean = self.information_vector[..., None] - self.curvature @ mean
        step = learning_rate * root @ (gradient.mean(axis=2, keepdims=True) - at_mean)
        step /= np.maximum(1, np.linalg.norm(step, axis=1, keepdims=True))
        self.curvature = matrix_power(self.curvature + change, 1)
        self.information_vector = (at_mean + inverse_root @ step + self.curvature @ mean)[..., 0]

    def _sample_draws(self) -> Job:
        """Draws, with systematic importance resampling if the PSIS diagnostic passes."""
        posterior, rng, shape = (
            self.posterior,
            self.rng,
            (self.sampling.chains, self.sampling.draws),
        )
        draw_count = math.prod(shape)
        noise = rng.standard_normal((draw_count, len(self.mean)))
        # The approximation tends to be underdispersed, so the proposal is a wider Student's t.
        student_noise = noise * np.sqrt(_PROPOSAL_DF / rng.chisquare(_PROPOSAL_DF, (draw_count, 1)))
        populations, first, _ = self._transform(
            self.mean + _PROPOSAL_SCALE * student_noise @ self.covariance_root.T
        )
        log_weights = np.log(first).sum(axis=1)
        log_weights += (
            (_PROPOSAL_DF + len(self.mean))
            / 2
            * np.log1p((student_noise**2).sum(axis=1) / _PROPOSAL_DF)
        )
        theta = np.empty((draw_count, *self.information_vector.shape[::-1]), np.float32)
        for chunk in posterior.split_into_batches(draw_count, _PROPOSAL_COUNT):
            log_marginal, log_prior, theta[chunk] = estimate_log_marginal_likelihoods(
                posterior, populations[chunk], _PROPOSAL_COUNT, rng
            )
            log_weights[chunk] += log_marginal.sum(axis=1) + log_prior
            yield
        weights, k = psis.psis_smooth_log_weights(
            np.where(np.isfinite(log_weights), log_weights, -1e300)
        )
        self.diagnostic = PsisDiagnostic(k, float(1 / np.sum(weights**2)))
        resampled_indices = np.arange(draw_count)
        if self.diagnostic.passed:
            # Duplicates stay adjacent, so that an ESS from autocorrelation counts them as one.
            resampled_indices = np.searchsorted(
                weights.cumsum(), (resampled_indices + rng.random()) / draw_count
            ).clip(max=draw_count - 1)
        else:
            populations = self._transform(self.mean + noise @ self.covariance_root.T)[0]
            for chunk in posterior.split_into_batches(draw_count, 1):
                noncentered = rng.standard_normal(theta[chunk, None].shape)
                theta[chunk] = posterior.evaluate(populations[chunk], noncentered).theta[:, 0]
                yield
        participant_draws = theta[resampled_indices][
            ..., posterior.kernel.layout.participant_lanes
        ].swapaxes(0, 1)
        self.draws = Draws(
            populations[resampled_indices].reshape(*shape, -1),
            participant_draws.reshape(len(participant_draws), *shape, -1),
            len(_LEARNING_RATES),
        )
