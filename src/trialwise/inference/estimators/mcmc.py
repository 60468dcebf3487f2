"""Samples each group's population, in the precision that its rule needs."""

from collections.abc import Iterable, Sequence

import numpy as np

from trialwise.compiler.instructions import DOUBLE, SINGLE, Precision
from trialwise.core.arrays import Bools, Floats
from trialwise.execution.threads import Progress
from trialwise.inference.design.plan import Plan
from trialwise.inference.likelihood import LikelihoodEvaluator
from trialwise.inference.mcmc.noncentered_posterior import NoncenteredPosterior
from trialwise.inference.mcmc.runner import PopulationSampler, Sampling, sample_populations
from trialwise.modeling.binding import BoundModel


def build_noncentered_posteriors(
    plan: Plan, precision: Precision, *, gradient: bool = True
) -> list[NoncenteredPosterior]:
    """One for each of the plan's groups."""
    return [
        NoncenteredPosterior(
            BoundModel(plan.model, plan.select_group_trials(group), linked=True).compile_likelihood(
                precision, gradient=gradient
            ),
            plan.hierarchical_prior.select_participants(mask),
        )
        for group, mask in plan.members.items()
    ]


def sample_groups(
    plan: Plan,
    evaluator: LikelihoodEvaluator,
    sampling: Sampling,
    seed: int,
    workers: int | None,
    progress: Progress,
) -> tuple[list[PopulationSampler], Precision]:
    """Sample in float32 if that matches float64 where the chains start and end, else in float64."""
    members = plan.members.values()
    for precision in (SINGLE, DOUBLE):
        seeds = np.random.SeedSequence(seed).spawn(len(members))
        populations = [
            PopulationSampler(posterior, plan.convert_to_reported, sampling, child)
            for posterior, child in zip(
                build_noncentered_posteriors(plan, precision), seeds, strict=True
            )
        ]
        inaccurate = _find_inaccurate_position(evaluator, populations, members)
        if inaccurate is None:
            sample_populations(populations, workers, progress)
            if (
                precision is DOUBLE
                or _find_inaccurate_position(evaluator, populations, members) is None
            ):
                break
        elif precision is DOUBLE:
            evaluator.raise_nonfinite_error(inaccurate)
    return populations, precision


def _find_inaccurate_position(
    evaluator: LikelihoodEvaluator,
    populations: Sequence[PopulationSampler],
    members: Iterable[Bools],
) -> Floats | None:
    """A chain's current parameters, if the sampler's kernel is not finite and accurate there."""
    shape = (len(evaluator.trials.participants), len(evaluator.model.parameters))
    for positions in zip(*(population.get_positions() for population in populations), strict=True):
        linked, kernel_totals = np.empty(shape), np.empty((shape[0], 1 + shape[1]))
        for population, theta, mask in zip(populations, positions, members, strict=True):
            linked[mask], kernel_totals[mask] = (
                theta,
                population.posterior.kernel.compute_totals(theta),
            )
        natural = evaluator.model.to_natural_scale(linked)
        is_accurate = np.allclose(
            kernel_totals[:, 0], evaluator.compute_log_likelihoods(natural), rtol=1e-5, atol=0.01
        )
        if not (is_accurate and np.isfinite(kernel_totals).all()):
            return natural
    return None
