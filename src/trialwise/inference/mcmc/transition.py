"""The sampler's inner loop."""

from typing import Any

from numpy.random import Generator
from numpy.typing import NDArray

from trialwise.core.arrays import Floats
from trialwise.inference.mcmc.adaptive_proposals import (
    sample_independence_proposal,
    sample_scaling_proposal,
)
from trialwise.inference.mcmc.gibbs import gibbs_update_population
from trialwise.inference.mcmc.jit import jit_entry_point, jit_inline
from trialwise.inference.mcmc.joint_hmc import sample_joint_hmc
from trialwise.inference.mcmc.metropolis import sample_participants_metropolis
from trialwise.inference.mcmc.participant_hmc import sample_participants_hmc
from trialwise.inference.mcmc.simd import as_vectors
from trialwise.inference.mcmc.state import (
    AdaptiveProposals,
    Counters,
    Moments,
    Point,
    Scratch,
    Target,
    Tuning,
)
from trialwise.inference.mcmc.whitening import (
    copy,
    copy_participants,
    copy_vector,
    evaluate_likelihood,
    update_conditional,
)


@jit_inline
def _add_moments(point: Point, features: Floats, products: Floats) -> None:
    copy(point.theta, features)
    copy(point.likelihood[1:], features[len(point.theta) :])
    vectors, sums = as_vectors(features), as_vectors(products)
    for a in range(len(vectors)):
        for b in range(len(vectors)):
            for i in range(vectors.shape[1]):
                sums[a, b, i] += vectors[a, i] * vectors[b, i]


@jit_entry_point
def run_transitions(
    target: Target,
    tuning: Tuning,
    proposals: AdaptiveProposals,
    point: Point,
    scratch: Scratch,
    moments: Moments,
    adaptation_rate: float,
    thin: int,
    population_draws: Floats,
    participant_draws: NDArray[Any],
    counters: Counters,
    rng: Generator,
) -> None:
    """Fill the draws, with `thin` iterations each. `adaptation_rate` is 0 after warm-up."""
    evaluate_likelihood(target, point)
    for draw in range(len(population_draws)):
        row = counters.by_draw[draw]
        for _ in range(thin):
            if len(proposals.ridge_direction):
                sample_scaling_proposal(target, proposals, point, scratch, rng)
            gibbs_update_population(target, point, scratch, rng)
            update_conditional(target, tuning, point.population, scratch)
            sample_participants_metropolis(target, point, scratch, rng)
            if len(proposals.mixture_means):
                sample_independence_proposal(target, proposals, point, scratch, rng)
            sample_participants_hmc(
                target,
                tuning,
                point,
                scratch,
                adaptation_rate,
                row,
                counters.participant_divergences,
                rng,
            )
            sample_joint_hmc(
                target, tuning, point, scratch, adaptation_rate, moments.joint, row, rng
            )
            if adaptation_rate > 0:
                _add_moments(point, scratch.features, moments.participants)
        copy_vector(point.population, population_draws[draw])
        copy_participants(point.theta, participant_draws[draw], target.participant_count)
