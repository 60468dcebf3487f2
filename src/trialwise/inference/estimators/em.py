"""Empirical Bayes by expectation-maximisation.

The E-step uses importance sampling (Monte Carlo EM). A Laplace approximation uses each posterior's
mode, which on a ridge is far from its mean, and can bias a population mean by several SDs.
"""

import math
from dataclasses import dataclass

import numpy as np

from trialwise.core.arrays import Floats, Ints, invert_matrices, matrix_power
from trialwise.core.errors import RuleError
from trialwise.execution.threads import Job
from trialwise.inference.estimators import parameter_bounds
from trialwise.inference.estimators.optimiser import compute_hessians, minimise_multistart
from trialwise.inference.estimators.point_estimates import build_likelihood_objective
from trialwise.inference.hierarchical_prior import HierarchicalPrior
from trialwise.inference.marginal_likelihood import compute_log_importance_weights, sample_proposals
from trialwise.inference.mcmc.noncentered_posterior import NoncenteredPosterior
from trialwise.inference.mcmc.runner import Draws
from trialwise.modeling.model import Model

MAX_ITERATIONS = 1000
_MIN_SD = 1e-3
MAX_SD_MULTIPLE = 4  # of its prior's scale. With participants on a ridge, an SD can diverge.
_PROPOSAL_COUNT, _FINAL_PROPOSAL_COUNT = 128, 4096
_WINDOW = 15  # the minimum iterations in each window of the convergence test
_TOLERANCE = 0.05  # of a mean's standard error


@dataclass(frozen=True)
class _ParticipantMoments:
    """Each participant's posterior moments given a population, in lane order."""

    means: Floats  # [N, D]
    covariances: Floats  # [N, D, D]
    log_evidence: Floats  # [N]
    ess: Floats
    gradient_covariances: Floats  # [N, D, D]: with the likelihood's gradient, if computed


class ExpectationMaximisation:
    """Only initialisation and the final E-step need `gradient_posterior`."""

    def __init__(
        self,
        posterior: NoncenteredPosterior,
        gradient_posterior: NoncenteredPosterior,
        model: Model,
        rng: np.random.Generator,
    ) -> None:
        self.posterior, self.gradient_posterior, self.model, self.rng = (
            posterior,
            gradient_posterior,
            model,
            rng,
        )
        self.participant_lanes = posterior.kernel.layout.participant_lanes
        self.hierarchical_prior = posterior.structure.select_participants(
            np.argsort(self.participant_lanes)
        )
        self.population = np.zeros(self.hierarchical_prior.size)
        self.iteration_count = 0
        self.coefficient_covariance: Floats  # the coefficients' covariance
        self.moments: _ParticipantMoments

    def run(self, start_count: int, seed: int) -> Job:
        prior, history = self.hierarchical_prior, []
        means, covariances = self._initialise_moments(start_count, seed)
        while self.iteration_count < MAX_ITERATIONS:
            precision, prior_means = self._compute_precision(), prior.compute_means(self.population)
            curvature = matrix_power(invert_matrices(covariances) - precision, 1)
            information_vector = (curvature + precision) @ means[
                ..., None
            ] - precision @ prior_means[..., None]
            self.posterior.set_likelihood_approximation(curvature, information_vector[..., 0])
            moments = self._run_e_step(self.posterior, _PROPOSAL_COUNT)
            self.population, self.coefficient_covariance = _run_m_step(
                prior, self.population, precision, moments.means - prior_means, moments.covariances
            )
            # Damp the proposal's update where the importance weights have a low ESS.
            damping = (0.5 * moments.ess / (moments.ess + 4 * means.shape[1]))[:, None]
            mean_shift = moments.means - means
            target_covariances = (
                moments.covariances
                + (1 - damping[..., None]) * mean_shift[:, :, None] * mean_shift[:, None, :]
            )
            means, covariances = (
                means + damping * mean_shift,
                covariances + damping[..., None] * (target_covariances - covariances),
            )
            history.append(self.population)
            self.iteration_count += 1
            yield
            if (
                self.iteration_count % _WINDOW == 0
                and self.iteration_count > 2 * _WINDOW
                and self._has_converged(history)
            ):
                break
        self.population = np.mean(history[-max(_WINDOW, len(history) // 3) :], axis=0)
        self.gradient_posterior.tuning = self.posterior.tuning
        self.moments = self._run_e_step(self.gradient_posterior, _FINAL_PROPOSAL_COUNT)
        # By Stein's identity this is the weight in `_run_m_step`, but 0 for a flat likelihood.
        self.coefficient_covariance = _compute_coefficient_covariance(
            prior, -self._compute_precision() @ self.moments.gradient_covariances
        )

    def _compute_precision(self) -> Floats:
        return invert_matrices(self.hierarchical_prior.compute_covariances(self.population))[
            self.hierarchical_prior.group
        ]

    def _initialise_moments(self, start_count: int, seed: int) -> tuple[Floats, Floats]:
        """Each participant's mode and Laplace covariance, under a wide prior."""
        box, likelihood = (
            parameter_bounds.compute_link_bounds(self.model, {}),
            build_likelihood_objective(self.gradient_posterior.kernel),
        )
        points, participant_indices = (
            parameter_bounds.generate_initial_points(self.model, box, start_count, seed),
            np.arange(len(self.participant_lanes)),
        )
        self.population[self.hierarchical_prior.coefficients] = (
            self.hierarchical_prior.solve_coefficients(points[0])
        )
        self.population[self.hierarchical_prior.sds] = 1

        def objective(x: Floats, participant_index: Ints) -> tuple[Floats, Floats]:
            value, gradient = likelihood(x, participant_index)
            return value + 0.5 * ((x - points[0]) ** 2).sum(axis=1), gradient + x - points[0]

        modes, _ = minimise_multistart(
            objective,
            np.tile(points, (len(participant_indices), 1, 1)),
            participant_indices,
            box,
            1e-3,
        )
        identity, lane_order = np.eye(points.shape[1]), np.argsort(self.participant_lanes)
        curvature = (
            matrix_power(
                compute_hessians(objective, modes, participant_indices, 0.01) - identity, 1
            )
            + identity
        )
        return modes[lane_order], invert_matrices(curvature)[lane_order]

    def _run_e_step(
        self, posterior: NoncenteredPosterior, proposal_count: int
    ) -> _ParticipantMoments:
        """Streams over batches of proposals, so that memory does not grow with their number."""
        dimension, participant_count = (
            len(self.hierarchical_prior.links),
            len(self.participant_lanes),
        )
        feature_count = dimension + posterior.kernel.output_count
        max_log_weight, sums = (
            np.full(participant_count, -1e300),
            np.zeros((participant_count, 1 + dimension, feature_count)),
        )
        squares, centre = (
            np.zeros(participant_count),
            self.hierarchical_prior.compute_means(self.population),
        )
        for chunk in posterior.split_into_batches(proposal_count // 2, 2):
            antithetic = sample_proposals(
                posterior, 1, len(range(proposal_count // 2)[chunk]), self.rng
            )
            log_weights, evaluation = compute_log_importance_weights(
                posterior, self.population[None], np.hstack([antithetic, -antithetic])
            )
            previous_max, max_log_weight = (
                max_log_weight,
                np.maximum(max_log_weight, log_weights[0].max(axis=0)),
            )
            weights, rescaling = (
                np.exp(log_weights[0] - max_log_weight).T,
                np.exp(previous_max - max_log_weight),
            )
            features = np.ones((participant_count, feature_count, weights.shape[1]))
            features[:, 1 : 1 + dimension] = evaluation.theta[0].T - centre[..., None]
            features[:, 1 + dimension :] = np.nan_to_num(
                evaluation.likelihood[0, :, 1 : feature_count - dimension].T, posinf=0, neginf=0
            )
            weighted = features[:, : 1 + dimension] * weights[:, None]
            sums = rescaling[:, None, None] * sums + weighted @ features.swapaxes(1, 2)
            squares = rescaling**2 * squares + (weights**2).sum(axis=1)
        total = sums[:, 0, 0]
        if not total.all():
            raise RuleError(f"Model {self.model.name} has no finite likelihood for a participant.")
        means = sums[:, 0, 1:] / total[:, None]
        covariances = (
            sums[:, 1:, 1:] / total[:, None, None] - means[:, :dimension, None] * means[:, None]
        )
        return _ParticipantMoments(
            centre + means[:, :dimension],
            covariances[..., :dimension],
            max_log_weight + np.log(total / proposal_count),
            total**2 / squares,
            covariances[..., dimension:],
        )

    def _has_converged(self, history: list[Floats]) -> bool:
        """Whether the last two windows' means agree. Windows grow with the run, to reduce noise."""
        prior, window = self.hierarchical_prior, max(_WINDOW, len(history) // 3)
        change = np.mean(history[-window:], axis=0) - np.mean(
            history[-2 * window : -window], axis=0
        )
        errors = np.sqrt(np.diag(self.coefficient_covariance))
        scale = np.full(prior.size, 2 / math.sqrt(len(self.participant_lanes)))
        scale[prior.coefficients] = errors
        # An SD's standard error is about that of the corresponding mean.
        mean_errors = np.sqrt(
            np.einsum("ndk,k->d", prior.design**2, errors**2) / len(self.participant_lanes)
        )
        scale[prior.sds][prior.sd_index] = mean_errors
        return bool((np.abs(change) < _TOLERANCE * scale * window / _WINDOW).all())

    def sample_draws(self, shape: tuple[int, int]) -> Draws:
        """From normal approximations, with the SDs and correlations held at their estimates."""
        population, coefficient_count = (
            np.tile(self.population, (*shape, 1)),
            len(self.coefficient_covariance),
        )
        noise = self.rng.standard_normal((*shape, coefficient_count)) @ matrix_power(
            self.coefficient_covariance, 0.5
        )
        population[..., :coefficient_count] += noise - noise.mean(axis=(0, 1))
        means, roots = self.moments.means, matrix_power(self.moments.covariances, 0.5)
        participant_draws = np.empty((means.shape[1], *shape, len(means)), np.float32)
        for lane, i in enumerate(np.argsort(self.participant_lanes)):
            noise = self.rng.standard_normal((*shape, len(participant_draws))) @ roots[lane]
            participant_draws[..., i] = np.moveaxis(
                means[lane] + noise - noise.mean(axis=(0, 1)), -1, 0
            )
        return Draws(population, participant_draws, self.iteration_count)


def _compute_coefficient_covariance(prior: HierarchicalPrior, weight: Floats) -> Floats:
    """The coefficients' covariance, given each participant's Fisher information `weight`."""
    information = np.tensordot(prior.design, weight @ prior.design, ((0, 1), (0, 1)))
    return invert_matrices(
        np.diag(prior.prior_sd**-2.0) + matrix_power((information + information.T) / 2, 1)
    )


def _run_m_step(
    prior: HierarchicalPrior,
    population: Floats,
    precision: Floats,
    residuals: Floats,
    covariances: Floats,
) -> tuple[Floats, Floats]:
    """The next population, and its coefficients' covariance.

    The coefficients take a Newton step toward EM's fixed point, since plain EM converges slowly
    where the SDs are small. They keep their priors, so that they stay finite.
    """
    design, updated = prior.design, population.copy()
    prior_precision = prior.prior_sd**-2.0
    covariance = _compute_coefficient_covariance(
        prior, matrix_power(precision - precision @ covariances @ precision, 1)
    )
    score = np.tensordot(np.einsum("nab,nb->na", precision, residuals), design, 2)
    step = covariance @ (
        score + prior_precision * (prior.prior_mean - population[prior.coefficients])
    )
    updated[prior.coefficients] += step * min(0.7, 0.3 / max(np.abs(step).max(), 1e-30))

    moments = covariances + residuals[:, :, None] * residuals[:, None, :]
    sd_index = prior.sd_index[prior.group]
    count = np.bincount(sd_index.ravel(), minlength=len(prior.sd_scale))
    squares = np.bincount(sd_index.ravel(), np.einsum("naa->na", moments).ravel(), len(count))
    sds = np.sqrt(squares / np.maximum(count, 1)).clip(_MIN_SD, MAX_SD_MULTIPLE * prior.sd_scale)
    updated[prior.sds] = sds
    if len(prior.pairs):
        mean = (moments / (sds[sd_index][:, :, None] * sds[sd_index][:, None, :])).mean(axis=0)
        mean /= np.sqrt(np.outer(np.diag(mean), np.diag(mean)))
        correlations = np.eye(len(mean))
        for d, e in (prior.pairs.T, prior.pairs.T[::-1]):
            correlations[d, e] = 0.9999 * mean[d, e]
        updated[prior.angles] = prior.compute_angles(correlations)
    return updated, covariance
