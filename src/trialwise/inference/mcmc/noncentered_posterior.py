"""Evaluates the posterior of `noncentered` at any population, for the other estimators."""

from typing import NamedTuple

import numpy as np

from trialwise.compiler.kernel import Kernel
from trialwise.core.arrays import Floats
from trialwise.inference.hierarchical_prior import HierarchicalPrior
from trialwise.inference.mcmc import state, warmup
from trialwise.inference.mcmc.jit import jit_entry_point
from trialwise.inference.mcmc.noncentered import (
    compute_joint_gradient,
    compute_log_prior,
    compute_participant_log_densities,
    set_participant_positions,
)
from trialwise.inference.mcmc.state import Point, Scratch, Target, Tuning
from trialwise.inference.mcmc.whitening import (
    copy_participants,
    copy_vector,
    transform_to_noncentered,
    update_conditional,
)

_VALUES_PER_BATCH, _TRIALS_PER_BATCH = 500_000, 20_000_000


class NoncenteredEvaluation(NamedTuple):
    """For R populations, each with J samples of every participant."""

    theta: Floats  # [R, J, D, N]
    likelihood: Floats  # [R, J, 1 + D, N]: the log-likelihood, then its gradient
    log_density: Floats  # [R, J, N], from `compute_participant_log_densities`
    log_prior: Floats  # [R]
    gradient: Floats  # [R, M], at the last sample; [0, M] unless requested


@jit_entry_point
def _evaluate_posterior(
    target: Target,
    tuning: Tuning,
    point: Point,
    scratch: Scratch,
    populations: Floats,
    noncentered: Floats,
    out: NoncenteredEvaluation,
    inverse: bool,
) -> None:
    for r in range(len(populations)):
        copy_vector(populations[r], point.population)
        update_conditional(target, tuning, point.population, scratch)
        if inverse:
            copy_participants(out.theta[r, 0], point.theta, target.participant_count)
            transform_to_noncentered(scratch.conditional, point.theta, scratch.noncentered)
            copy_participants(scratch.noncentered, noncentered[r, 0], target.participant_count)
            continue
        out.log_prior[r] = compute_log_prior(target, point.population)
        for j in range(noncentered.shape[1]):
            copy_participants(noncentered[r, j], scratch.noncentered, target.participant_count)
            set_participant_positions(target, point, scratch)
            compute_participant_log_densities(target, point, scratch)
            copy_vector(scratch.log_density[: target.participant_count], out.log_density[r, j])
            copy_participants(point.theta, out.theta[r, j], target.participant_count)
            copy_participants(point.likelihood, out.likelihood[r, j], target.participant_count)
        if len(out.gradient):
            compute_joint_gradient(target, point, scratch)
            copy_vector(scratch.joint_gradient, out.gradient[r])


class NoncenteredPosterior:
    """Participants are in the order of the kernel's lanes. Thread-safe."""

    def __init__(self, kernel: Kernel, structure: HierarchicalPrior) -> None:
        self.kernel, self.structure = kernel, structure
        self.target = state.new_target(kernel, structure)
        self.tuning = warmup.create_initial_tuning(self.target)

    def set_likelihood_approximation(self, curvature: Floats, information: Floats) -> None:
        """Set the normal approximations to the likelihoods, as [N, D, D] and [N, D]."""
        self.tuning.curvature[..., : len(information)] = curvature.transpose(1, 2, 0)
        self.tuning.information[:, : len(information)] = information.T

    def split_into_batches(self, population_count: int, sample_count: int) -> list[slice]:
        """Slices of the populations that bound each batch's memory and time."""
        value_count, trial_count = self.tuning.information.size, len(self.kernel.layout.rows)
        size = max(
            1,
            min(_VALUES_PER_BATCH // value_count, _TRIALS_PER_BATCH // trial_count) // sample_count,
        )
        return [slice(start, start + size) for start in range(0, population_count, size)]

    def to_noncentered(self, populations: Floats, theta: Floats) -> Floats:
        """The non-centred coordinates of `theta`, which is [R, D, N]."""
        noncentered = np.empty((len(theta), 1, *theta.shape[1:]))
        out = self._allocate_result(noncentered, gradient=False)
        out.theta[:, 0] = theta
        self._run(populations, noncentered, out, inverse=True)
        return noncentered[:, 0]

    def evaluate(
        self, populations: Floats, noncentered: Floats, *, gradient: bool = False
    ) -> NoncenteredEvaluation:
        """`populations` is [R, M], and `noncentered` [R, J, D, N]."""
        out = self._allocate_result(noncentered, gradient=gradient)
        self._run(populations, np.ascontiguousarray(noncentered), out, inverse=False)
        return out

    def _allocate_result(self, noncentered: Floats, *, gradient: bool) -> NoncenteredEvaluation:
        population_count, sample_count, size, participant_count = noncentered.shape
        return NoncenteredEvaluation(
            np.empty(noncentered.shape),
            np.empty((population_count, sample_count, 1 + size, participant_count)),
            np.empty((population_count, sample_count, participant_count)),
            np.empty(population_count),
            np.empty((population_count * gradient, self.structure.size)),
        )

    def _run(
        self, populations: Floats, noncentered: Floats, out: NoncenteredEvaluation, *, inverse: bool
    ) -> None:
        target, populations = self.target, np.array(populations, float, order="C")
        point, scratch = state.new_point(target), state.new_scratch(target)
        _evaluate_posterior(
            target, self.tuning, point, scratch, populations, noncentered, out, inverse
        )
