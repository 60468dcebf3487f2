"""Runs each population's chains through warm-up, and then until they converge."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trialwise.core.arrays import Bools, Floats, Ints
from trialwise.core.errors import require_count
from trialwise.execution.threads import Job, Progress, WorkerPool
from trialwise.inference.diagnostics import compute_ess_and_r_hat
from trialwise.inference.mcmc import state, warmup
from trialwise.inference.mcmc.chain import Chain
from trialwise.inference.mcmc.noncentered_posterior import NoncenteredPosterior
from trialwise.inference.mcmc.proposal_adaptation import adapt_proposals
from trialwise.inference.mcmc.state import Tuning
from trialwise.options.fitting import FitOptions

MAX_R_HAT = 1.01
MIN_ESS = 400
WARMUP_ITERATIONS = sum(length for length, _ in warmup.WINDOWS)
_TRIALS_PER_BATCH = 4_000_000  # about 0.2 s


@dataclass(frozen=True)
class Sampling:
    """Each chain keeps `draws` evenly spaced draws, however long it has to run."""

    chains: int = FitOptions.chains
    draws: int = FitOptions.draws
    max_iterations: int = FitOptions.max_iterations

    def __post_init__(self) -> None:
        FitOptions.validate_arguments({"chains": self.chains})
        # With fewer than about 1,000 draws in all, no chain length would meet the criteria.
        require_count("draws", self.draws, max(50, -(-1000 // self.chains)), 100_000)
        FitOptions.validate_arguments(vars(self))


@dataclass(frozen=True)
class Draws:
    population: Floats  # [chain, draw, M]
    participants: NDArray[Any]  # [D, chain, draw, participant]
    iterations: int


@dataclass(frozen=True)
class TrajectoryStatistics:
    """After warm-up. A draw's statistics cover every iteration since the previous kept draw."""

    by_draw: dict[str, NDArray[Any]]  # [chain, draw], by their names in `sample_stats`
    participant_divergences: Ints  # [participant]
    participant_step_sizes: Floats  # [participant]


def merge_participant_draws(draws: Sequence[Draws], members: Sequence[Bools]) -> NDArray[Any]:
    """Merge the `participants` draws of several populations, in the order of all participants."""
    if len(draws) == 1:
        return draws[0].participants
    participants = np.empty((*draws[0].participants.shape[:3], len(members[0])), np.float32)
    for group, mask in zip(draws, members, strict=True):
        participants[..., mask] = group.participants
    return participants


MonitoredQuantities = Callable[[Floats], Floats]
"""From draws of the population to the [quantity, chain, draw] that must converge."""


class PopulationSampler:
    """The chains of one population."""

    def __init__(
        self,
        posterior: NoncenteredPosterior,
        monitor: MonitoredQuantities,
        sampling: Sampling,
        seed: np.random.SeedSequence,
    ) -> None:
        self.posterior, self.monitor, self.sampling = posterior, monitor, sampling
        target, layout = posterior.target, posterior.kernel.layout
        self._participant_lanes = layout.participant_lanes
        self.draw_count = min(sampling.draws, sampling.max_iterations)
        capacity = max(2 * self.draw_count, WARMUP_ITERATIONS)
        batch_size = max(1, _TRIALS_PER_BATCH // (len(layout.rows) + 50 * target.participant_count))
        self.chains = [
            Chain(target, capacity, batch_size, np.random.default_rng(child))
            for child in seed.spawn(sampling.chains)
        ]
        for chain in self.chains:
            chain.initialize_position(posterior.structure, layout.participant_lanes)
        self.thin = 2 if 2 * self.draw_count <= sampling.max_iterations else 1
        self.stored_count = 0
        self.planned_iterations = WARMUP_ITERATIONS + self.thin * self.draw_count
        self.ess: Floats = np.empty(0)
        self.r_hat: Floats = np.empty(0)

    @property
    def tuning(self) -> Tuning:
        return self.posterior.tuning

    @property
    def converged(self) -> bool:
        return bool(meets_convergence_criteria(self.ess, self.r_hat).all())

    def get_positions(self) -> list[Floats]:
        """Each chain's position, as [participant, D]."""
        return [chain.point.theta[:, self._participant_lanes].T for chain in self.chains]

    def schedule_jobs(self) -> Iterator[list[Job]]:
        """Yield lists of jobs. Each list must finish before the next is requested."""
        yield from self.warm_up()
        target_count = self.draw_count
        while target_count > self.stored_count:
            self.planned_iterations = (
                self.chains[0].iterations + (target_count - self.stored_count) * self.thin
            )
            yield [
                c.create_job(self.tuning, 0.0, self.thin, self.stored_count, target_count)
                for c in self.chains
            ]
            self.stored_count = target_count
            self.ess, self.r_hat = compute_ess_and_r_hat(self.monitor(self._get_population_draws()))
            if self.converged:
                return
            if self.stored_count == 2 * self.draw_count:
                self._adapt_proposals()
                for chain in self.chains:
                    chain.thin_by_two(self.stored_count)
                self.stored_count, self.thin = self.draw_count, 2 * self.thin
            max_count = self.sampling.max_iterations // self.thin
            target_count = min(
                self.stored_count + -(-self.draw_count // 4), 2 * self.draw_count, max_count
            )

    def warm_up(self) -> Iterator[list[Job]]:
        for window, (length, adaptation_rate) in enumerate(warmup.WINDOWS):
            step_sizes = self.tuning.participant_step_size, self.tuning.joint_step_size
            tunings = [
                self.tuning._replace(
                    participant_step_size=step_sizes[0].copy(), joint_step_size=step_sizes[1].copy()
                )
                for _ in self.chains
            ]
            for chain in self.chains:
                chain.moments = state.new_moments(chain.target)
            yield [
                c.create_job(t, adaptation_rate, 1, 0, length)
                for c, t in zip(self.chains, tunings, strict=True)
            ]
            moments = [chain.moments for chain in self.chains]
            draws = np.concatenate([chain.population_draws[:length] for chain in self.chains])
            structure, target = self.posterior.structure, self.posterior.target
            self.posterior.tuning = warmup.adapt_tuning(
                window, tunings, moments, draws, structure, target
            )

    def _adapt_proposals(self) -> None:
        """Runs at each doubling of the chain length, so adaptation diminishes."""
        draws = np.concatenate(
            [chain.participant_draws[: self.stored_count] for chain in self.chains]
        )
        proposals = adapt_proposals(draws, self.posterior.structure, self.chains[0].rng)
        for chain in self.chains:
            chain.proposals = proposals

    def _select_draw_indices(self) -> NDArray[np.int64]:
        return np.arange(1, self.draw_count + 1) * self.stored_count // self.draw_count - 1

    def _get_population_draws(self) -> Floats:
        return np.stack(
            [chain.population_draws[self._select_draw_indices()] for chain in self.chains]
        )

    def collect_statistics(self) -> TrajectoryStatistics:
        lane_of, bounds = self._participant_lanes, np.append(0, self._select_draw_indices() + 1)
        counters = np.stack(
            [chain.counters.by_draw[: self.stored_count].T for chain in self.chains], 1
        )
        sums = np.add.reduceat(counters, bounds[:-1], axis=-1)
        iteration_counts = np.tile(np.diff(bounds) * self.thin, (len(self.chains), 1))
        by_draw = {
            "diverging": sums[state.JOINT_DIVERGENCES] > 0,
            "divergence_count": sums[state.JOINT_DIVERGENCES].astype(np.int64),
            "acceptance_rate": sums[state.JOINT_ACCEPTANCE] / iteration_counts,
            "step_size": np.full(iteration_counts.shape, self.tuning.joint_step_size[0]),
            "iteration_count": iteration_counts,
            "participant_divergence_count": sums[state.PARTICIPANT_DIVERGENCES].astype(np.int64),
            "participant_acceptance_rate": sums[state.PARTICIPANT_ACCEPTANCE]
            / (iteration_counts * len(lane_of)),
        }
        totals = np.sum([chain.counters.participant_divergences for chain in self.chains], axis=0)
        return TrajectoryStatistics(
            by_draw, totals[lane_of], self.tuning.participant_step_size[lane_of]
        )

    def create_resampling_jobs(self) -> list[Job]:
        """Jobs that replace the draws with the chains' next ones."""
        self.stored_count = self.draw_count
        return [
            chain.create_job(self.tuning, 0.0, self.thin, 0, self.draw_count)
            for chain in self.chains
        ]

    def take_draws(self) -> Draws:
        """Release each chain's draws once copied, so that memory never holds two copies."""
        size, lane_of = len(self.posterior.structure.links), self._participant_lanes
        participants = np.empty((size, len(self.chains), self.draw_count, len(lane_of)), np.float32)
        indices = self._select_draw_indices()
        for k, chain in enumerate(self.chains):
            participants[:, k] = chain.participant_draws[indices].take(lane_of, 2).swapaxes(0, 1)
            chain.participant_draws = np.empty_like(chain.participant_draws)
        return Draws(self._get_population_draws(), participants, self.stored_count * self.thin)


def meets_convergence_criteria(ess: Any, r_hat: Any) -> Any:
    return (ess >= MIN_ESS) & (r_hat <= MAX_R_HAT)


def sample_populations(
    populations: Sequence[PopulationSampler], workers: int | None, progress: Progress
) -> None:
    def report_progress() -> None:
        completed_iterations = sum(chain.iterations for p in populations for chain in p.chains)
        planned_iterations = sum(p.planned_iterations * len(p.chains) for p in populations)
        diagnosed = [p for p in populations if p.ess.size]
        activity = (
            "Sampling" if populations[0].chains[0].iterations > WARMUP_ITERATIONS else "Warming up"
        )
        if diagnosed:
            ess, r_hat = min(p.ess.min() for p in diagnosed), max(p.r_hat.max() for p in diagnosed)
            activity = f"Sampling until converged (least ESS {ess:.0f}, worst R-hat {r_hat:.3f})"
        progress(activity, completed_iterations / planned_iterations)

    with WorkerPool(workers) as pool:
        # Compiling in this thread lets Ctrl-C interrupt it.
        progress("Loading the sampler (it compiles once, on first use)", 0)
        populations[0].chains[0].run_iterations(populations[0].tuning, 0.0, 1, 0, 0)
        schedules = [population.schedule_jobs() for population in populations]
        while jobs := [job for schedule in schedules for job in next(schedule, [])]:
            pool.run(jobs, report_progress)
