"""One Markov chain: its random number generator, its position, and its stored draws."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from trialwise.core.arrays import Floats, Ints
from trialwise.execution.threads import Job
from trialwise.inference.hierarchical_prior import HierarchicalPrior
from trialwise.inference.mcmc import state
from trialwise.inference.mcmc.state import Target, Tuning
from trialwise.inference.mcmc.transition import run_transitions


class Chain:
    def __init__(
        self, target: Target, capacity: int, batch_size: int, rng: np.random.Generator
    ) -> None:
        """`batch_size` is the number of iterations between checks for cancellation."""
        size, population_size, _ = state.get_dimensions(target)
        self.target, self.batch_size, self.rng = target, batch_size, rng
        self.point, self.scratch = state.new_point(target), state.new_scratch(target)
        self.moments = state.new_moments(target)
        self.population_draws: Floats = np.empty((capacity, population_size))
        self.participant_draws: NDArray[Any] = np.empty(
            (capacity, size, target.participant_count), np.float32
        )
        self.counters = state.Counters(
            np.zeros((capacity, state.COUNTER_COUNT)), np.zeros(target.participant_count, np.int64)
        )
        self.iterations, self.proposals = 0, state.NO_ADAPTIVE_PROPOSALS

    def initialize_position(self, structure: HierarchicalPrior, lane_of: Ints) -> None:
        """Draw dispersed initial values near the prior means, so that R-hat is informative."""
        population, uniform = self.point.population, self.rng.uniform
        # Scale by the number of effects, so that their sum stays moderate.
        effect_count = np.square(structure.design).sum(axis=2).mean(axis=0).max()
        radius = np.minimum(1, structure.prior_sd) / np.sqrt(effect_count)
        population[structure.coefficients] = structure.prior_mean + radius * uniform(
            -1, 1, len(radius)
        )
        sds = np.minimum(1, structure.sd_scale) * uniform(0.5, 1.5, len(structure.sd_scale))
        population[structure.sds] = sds
        population[structure.angles] = uniform(-0.3, 0.3, len(structure.pairs))
        noise = uniform(-1, 1, structure.design.shape[:2])[lane_of]
        theta = (
            structure.compute_means(population) + sds[structure.sd_index[structure.group]] * noise
        )
        self.point.theta[:, lane_of] = theta.T

    def run_iterations(
        self, tuning: Tuning, adaptation_rate: float, thin: int, begin: int, end: int
    ) -> None:
        draws = self.population_draws[begin:end], self.participant_draws[begin:end]
        run_transitions(
            self.target,
            tuning,
            self.proposals,
            self.point,
            self.scratch,
            self.moments,
            adaptation_rate,
            thin,
            *draws,
            self.counters._replace(by_draw=self.counters.by_draw[begin:end]),
            self.rng,
        )
        self.iterations += thin * (end - begin)

    def create_job(
        self, tuning: Tuning, adaptation_rate: float, thin: int, begin: int, end: int
    ) -> Job:
        """Fill the draws from `begin` to `end`, yielding after each batch."""
        self.counters.by_draw[begin:end] = 0
        if begin == 0:  # the earlier draws, such as those of warm-up, are discarded
            self.counters.participant_divergences[:] = 0
        if thin > self.batch_size:
            for draw in (draw for draw in range(begin, end) for _ in range(thin)):
                self.run_iterations(tuning, adaptation_rate, 1, draw, draw + 1)
                yield
            return
        for start in range(begin, end, self.batch_size // thin):
            self.run_iterations(
                tuning, adaptation_rate, thin, start, min(end, start + self.batch_size // thin)
            )
            yield

    def thin_by_two(self, count: int) -> None:
        """Keep every second one of the first `count` draws, and the counters of both."""
        by_draw = self.counters.by_draw
        by_draw[: count // 2] = by_draw[:count:2] + by_draw[1:count:2]
        self.population_draws[: count // 2] = self.population_draws[1:count:2]
        self.participant_draws[: count // 2] = self.participant_draws[1:count:2]
