"""Generators of simulated studies: participants' parameters and their schedule."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from trialwise.compiler import graph
from trialwise.core.arrays import Floats
from trialwise.data.task_spec import Task
from trialwise.data.trials import Trials
from trialwise.inference.design.plan import Plan
from trialwise.inference.fit_data import HIERARCHICAL_METHODS
from trialwise.inference.results import Fit
from trialwise.modeling.binding import BoundModel
from trialwise.modeling.model import Model
from trialwise.simulation.observed_schedule import ObservedSchedule
from trialwise.simulation.participants import Distributions, draw_participants
from trialwise.simulation.simulator import create_blank_trials, simulate_responses
from trialwise.storage.writers import compute_digest
from trialwise.validation.population_draws import draw_link_values, draw_population


class StudyGenerator(Protocol):
    @property
    def model(self) -> Model: ...

    def simulate_study(self, rng: np.random.Generator) -> tuple[Trials, Floats]:
        """Simulated trials, and the true [participant, parameter] in natural units."""


@dataclass(frozen=True)
class TaskStudyGenerator:
    """Participants drawn from `distributions`, on `task`."""

    task: Task
    model: Model
    participants: int
    distributions: Distributions

    def simulate_study(self, rng: np.random.Generator) -> tuple[Trials, Floats]:
        true_parameters = draw_participants(self.model, self.participants, self.distributions, rng)
        values = self.model.extract_values(true_parameters)
        trials = create_blank_trials(self.task, true_parameters.index, rng)
        return simulate_responses(self.model, trials, values, rng, self.task), values


@dataclass(frozen=True)
class ObservedStudyGenerator:
    """Simulated participants on a real study's trials.

    With `participant_draws` [draw, participant, parameter], one draw of the real participants is
    used. Otherwise they are new, from a draw of each group's `populations`, or from the prior.
    """

    plan: Plan
    schedule: ObservedSchedule
    participant_draws: Any = None
    populations: list[Floats] = field(default_factory=list)

    @classmethod
    def from_fit(
        cls, fit: Fit, schedule: ObservedSchedule, *, same_participants: bool
    ) -> ObservedStudyGenerator:
        plan = fit.plan
        if fit.settings["method"] not in HIERARCHICAL_METHODS:
            estimates = fit.participants[list(plan.model.parameters)]
            typical = {name: p.typical for name, p in plan.model.parameters.items()}
            return cls(plan, schedule, estimates.fillna(typical).to_numpy()[None])
        if not same_participants:
            return cls(plan, schedule, populations=fit.get_population_draws())
        draws = fit.get_participant_draws()
        return cls(plan, schedule, draws[:, :: -(-draws.shape[1] // 1000)].transpose(1, 2, 0))

    @property
    def model(self) -> Model:
        return self.plan.model

    def simulate_study(self, rng: np.random.Generator) -> tuple[Trials, Floats]:
        trials, plan = self.schedule.draw(rng), self.plan
        if self.participant_draws is not None:
            values = self.participant_draws[rng.integers(len(self.participant_draws))].astype(float)
        else:
            linked = np.empty(plan.hierarchical_prior.design.shape[:2])
            for k, members in enumerate(plan.members.values()):
                prior = plan.hierarchical_prior.select_participants(members)
                population = (
                    self.populations[k][rng.integers(len(self.populations[k]))]
                    if self.populations
                    else draw_population(prior, rng)
                )
                linked[members] = draw_link_values(prior, population, rng)
            values = self.model.to_natural_scale(linked)
        values = values[plan.trials.participants.index.get_indexer(trials.participants.index)]
        task, is_one_step = self.schedule.task, self.schedule.is_one_step_ahead
        return simulate_responses(
            self.model, trials, values, rng, task, one_step_ahead=is_one_step
        ), values

    def compute_digest(self) -> str:
        return compute_digest(
            [
                self.participant_draws,
                *self.populations,
                self.plan.trials.table,
                self.plan.trials.participants,
            ]
        )


def compute_model_digest(model: Model, trials: Trials) -> str:
    """Hashes the traced graph and its covariates, so that editing a helper changes the digest."""
    trace = BoundModel(model, trials, linked=False).trace
    state = [expr for pair in trace.loop_state.values() for expr in pair]
    declared = [
        (
            name,
            p.link.name,
            p.mean_prior,
            p.sd_prior,
            p.typical,
            p.spread,
            p.fixed,
            p.free_in_fits,
            p.in_outcome_units,
        )
        for name, p in model.declared.items()
    ]
    signals = trace.signals
    serialized_graph = graph.serialize([trace.log_likelihood, *state, *signals.values()])
    covariates = trials.participants.filter(sorted(trace.column_names))
    return compute_digest(
        [model.name, declared, model.splits, serialized_graph, list(signals), covariates]
    )


def simulate_example(generator: StudyGenerator) -> tuple[Trials, str]:
    """Simulate one study, to fail early on errors, and hash all of the generator's inputs."""
    trials, true_parameters = generator.simulate_study(np.random.default_rng(0))
    parts: list[Any] = [
        trials.table,
        true_parameters,
        trials.outcome_scale,
        trials.restarts,
        trials.constants,
        compute_model_digest(generator.model, trials),
    ]
    if isinstance(generator, ObservedStudyGenerator):
        parts.append(generator.compute_digest())
    return trials, compute_digest([*parts, *map(compute_task_digest, get_tasks(generator))])


def get_tasks(generator: StudyGenerator) -> list[Task]:
    task = (
        generator.schedule.task
        if isinstance(generator, ObservedStudyGenerator)
        else getattr(generator, "task", None)
    )
    return [] if task is None else [task]


def compute_task_digest(task: Task) -> str:
    """Hashes 50 schedules, since a small change of a probability may not alter one example."""
    settings = {
        name: value
        for name, value in getattr(task, "__dict__", {}).items()
        if " at 0x" not in repr(value)
    }
    return compute_digest([settings, task.schedule(50, np.random.default_rng(0))])


def collect_user_code(generators: Iterable[StudyGenerator]) -> list[object]:
    """The rules, task classes and hooks that may be user-defined."""
    generators = list(generators)
    models = [generator.model for generator in generators]
    tasks = [
        *(model.task for model in models),
        *(t for generator in generators for t in get_tasks(generator)),
    ]
    hooks = (hook for model in models for hook in vars(model.kind).values() if callable(hook))
    return [*(model.rule for model in models), *map(type, filter(None, tasks)), *hooks]
