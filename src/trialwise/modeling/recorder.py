"""Collects what a rule reads, observes and records while it is traced."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from trialwise.compiler import graph
from trialwise.compiler.graph import Expr
from trialwise.compiler.likelihood import LogDensity
from trialwise.data.task_spec import Task, TaskSpec
from trialwise.distributions.base import Distribution
from trialwise.modeling.inputs import Input, PairInput, RandomInput, StimulusInput
from trialwise.modeling.state import SessionScopeRequired, StateStore

type Mode = Literal["replay", "simulate", "one_step_ahead"]
"""Responses are the recorded ones; or drawn; or drawn while the state follows the recorded ones."""


@dataclass(frozen=True)
class TraceConfig:
    """What a trace depends on, besides the model.

    `pair_count` is 0 where sequences are split by pair. `task` is the one being simulated.
    """

    kind: TaskSpec
    option_count: int
    constants: Mapping[str, float]
    outcome_scale: float
    mode: Mode = "replay"
    task: Task | None = None
    pair_count: int = 0
    stimulus_count: int = 0


@dataclass(frozen=True)
class Observation:
    """One call of `trial.observe`. `value` is what it returned."""

    value: Expr
    distribution: Distribution
    log_density: LogDensity
    dependencies: list[Expr]


class Recorder:
    def __init__(self, config: TraceConfig) -> None:
        self.config = config
        self.state_store = StateStore()
        self.inputs: dict[Input, None] = {}
        self.observations: dict[str, Observation] = {}  # by column
        self.signals: dict[str, Expr] = {}
        self.simulated_columns: dict[str, Expr] = {}  # in the table's units and codes

    def add_input(self, key: Input, level_count: int = 0) -> Expr:
        self.inputs[key] = None
        return graph.create_symbol(key, level_count)

    def draw_uniform(self) -> Expr:
        """A random number from 0 to 1."""
        return self.add_input(RandomInput(self._count_random_inputs(), "uniform"))

    def draw_normal(self) -> Expr:
        """A standard normal random number."""
        return self.add_input(RandomInput(self._count_random_inputs(), "normal"))

    def _count_random_inputs(self) -> int:
        return sum(isinstance(key, RandomInput) for key in self.inputs)

    def resolve_scope(self, scope: str) -> tuple[list[Expr], int]:
        """The indices that select the current copy of state in `scope`, and the copy count."""
        pairs, stimuli = self.config.pair_count, self.config.stimulus_count
        if (scope == "session" and not pairs) or (scope == "stimulus" and not stimuli):
            raise SessionScopeRequired(scope)
        if scope == "stimulus":
            options = range(self.config.option_count)
            return [self.add_input(StimulusInput(k), stimuli) for k in options], stimuli
        if scope == "pair" and pairs > 1:
            return [self.add_input(PairInput(), pairs)], pairs
        return [], 1
