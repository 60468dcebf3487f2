"""The `trial` argument of a rule, which replays recorded responses or simulates new ones."""

import math
from typing import Any

from trialwise.compiler import graph, vectors
from trialwise.compiler.graph import Expr
from trialwise.compiler.vectors import OptionalIndex
from trialwise.core.errors import RuleError
from trialwise.data.column_names import LABEL_COLUMNS, RESPONSE_COLUMNS
from trialwise.data.task_spec import STATE_COLUMN
from trialwise.distributions.base import Distribution
from trialwise.distributions.categorical import Categorical
from trialwise.modeling.environment import Environment
from trialwise.modeling.inputs import (
    AskedInput,
    CodeInput,
    ObservationInput,
    OutcomeInput,
    ScoredCountInput,
)
from trialwise.modeling.recorder import Observation, Recorder
from trialwise.modeling.state import State

DEFAULT_OUTCOME_RANGE = (0, 1)  # of a task whose `simulate_trial` yields the outcomes


class OutcomeRequired(Exception):
    """The rule reads an outcome, which this kind of trial lacks."""


class Trial:
    """A rule's third argument. Options and states are counted from 0."""

    def __init__(self, recorder: Recorder, environment: Environment) -> None:
        self._recorder, self._environment = recorder, environment
        self._config, self._kind = recorder.config, recorder.config.kind
        self._is_simulating = self._config.mode == "simulate"
        self._responses: list[Expr] = []  # the values of `kind.responses` so far
        self._history = State(recorder.state_store, recorder.resolve_scope, is_internal=True)
        self._previous_choice: Expr = self._history.scalar("previous_choice", start=-1)

    @property
    def options(self) -> int:
        """The number of options at each choice."""
        return self._config.option_count

    @property
    def previous_choice(self) -> Any:
        """This pair's last real (first-stage) choice, or -1 if there has been none."""
        return OptionalIndex.from_index(self._previous_choice)

    @property
    def repeat(self) -> Any:
        """A vector that is 1 for the previous choice, and 0 for the other options."""
        return vectors.vector(self._previous_choice == k for k in range(self.options))

    @property
    def transitions(self) -> Any:
        """The probability of each state (columns) after each first choice (rows)."""
        if self._kind.transitions is None:
            raise RuleError(f"A {self._kind.name} trial has no states, and no trial.transitions.")
        return vectors.vector(self._kind.transitions(self._config.constants))

    def choose(self, logits: Any) -> Any:
        """Choose by softmax over one logit per option, and return the option's index."""
        choices = self._kind.choices
        if len(self._responses) >= len(choices):
            raise RuleError(f"A {self._kind.name} trial has only {len(choices)} choice(s).")
        if not vectors.is_vector(logits) or len(logits) != self.options:
            raise RuleError(f"choose needs a vector of {self.options} logits, one for each option.")
        return self.observe(Categorical(logits))

    def observe(self, distribution: Distribution, column: str | None = None) -> Any:
        """Score the response in `column` under `distribution`, and return it.

        By default that is the next choice for a discrete distribution, and otherwise the kind's
        next measurement. A discrete response is returned as an index from 0. An absent
        measurement is NaN, and adds no likelihood.
        """
        if not isinstance(distribution, Distribution):
            raise RuleError("trial.observe takes a distribution, such as tw.Normal(mean, sd).")
        recorder, kind, stage = self._recorder, self._kind, len(self._responses)
        column = self._resolve_column(distribution, column)
        is_response = column in kind.responses
        is_scored = recorder.add_input(ScoredCountInput()) > max(stage - (not is_response), 0)
        if column in kind.choices:
            value = self._observe_choice(distribution, column)
        else:
            value = self._observe_measurement(distribution, column)
            is_scored &= value == value
        # An absent category must still be a valid index.
        is_category = distribution.support.is_discrete and column not in kind.choices
        argument = graph.where(value == value, value, 0) if is_category else value
        recorder.observations[column] = Observation(
            value,
            distribution,
            distribution.build_log_density(argument).mask(is_scored),
            distribution.get_dependencies(argument),
        )
        if is_response:
            self._accept_response(column, value)
        return value

    def _resolve_column(self, distribution: Distribution, column: str | None) -> str:
        kind, observed = self._kind, self._recorder.observations
        next_choice = kind.choices[len(self._responses) :][:1]
        if column is None:
            measurements = [name for name in kind.measurements if name not in observed]
            candidates = [*next_choice * distribution.support.is_discrete, *measurements]
            if not candidates:
                raise RuleError(
                    f"A {kind.name} trial has no further response of this type. Name the column, "
                    'as in trial.observe(distribution, "rating").'
                )
            column = candidates[0]
        if column in observed:
            raise RuleError(f"'{column}' is observed twice in one trial.")
        is_fixed = column in (
            *LABEL_COLUMNS,
            "trial",
            *kind.inputs,
            *kind.coded_columns,
            kind.outcome,
        )
        if is_fixed and column not in next_choice:
            raise RuleError(f"'{column}' is not the next response of a {kind.name} trial.")
        if column in next_choice and distribution.support.category_count != self.options:
            raise RuleError(
                f"'{column}' needs a discrete distribution over {self.options} options."
            )
        return column

    def _observe_choice(self, distribution: Distribution, column: str) -> Expr:
        recorder = self._recorder
        if self._config.mode != "replay":
            draw = graph.to_number(distribution.sample(recorder))
            recorder.simulated_columns[column] = draw + 1
            if self._is_simulating:
                return draw
        return recorder.add_input(CodeInput(column), self.options)

    def _observe_measurement(self, distribution: Distribution, column: str) -> Expr:
        recorder, support = self._recorder, distribution.support
        if self._config.mode != "replay":
            is_asked = recorder.add_input(AskedInput(column))
            draw = graph.where(is_asked, distribution.sample(recorder), math.nan)
            recorder.simulated_columns[column] = draw + (support.low if support.is_discrete else 0)
            if self._is_simulating:
                return draw
        return recorder.add_input(ObservationInput(column, support))

    def _accept_response(self, column: str, value: Expr) -> None:
        state_store, kind = self._recorder.state_store, self._kind
        if not self._is_simulating:
            state_store.is_answered = value >= 0 if kind.choices else value == value
        if column in kind.choices[:1]:
            self._history.previous_choice = value
        self._responses.append(value)
        self._environment.send_response(value)
        if len(self._responses) == len(kind.responses):
            state_store.revert_if_missed()

    def state(self, choice: Any) -> Any:
        """The state that the first choice led to, in a kind with states."""
        if not self._kind.state_count:
            raise RuleError(f"A {self._kind.name} trial has no states, and no trial.state.")
        if not self._responses or choice is not self._responses[0]:
            raise RuleError("Give trial.state the result of the first trial.choose.")
        if self._is_simulating:
            return self._environment.column(STATE_COLUMN) - 1
        state = self._recorder.add_input(CodeInput(STATE_COLUMN), self._kind.state_count)
        if len(self._responses) == 1:
            self._recorder.state_store.is_answered = state >= 0
        return state

    def outcome(self, option: Any) -> Any:
        """The outcome of the last choice or, where the table has it, of another option.

        A trial without feedback ends here: nothing later is written or recorded.
        """
        return self._receive_feedback(option, is_binary=False)

    def won(self, choice: Any) -> Any:
        """1 if the last choice gave the better of its condition's two outcomes, and 0 if not."""
        won = self._receive_feedback(choice, is_binary=True)
        if choice is not self._responses[-1]:
            raise RuleError("Give trial.won the result of the last trial.choose.")
        return won

    def _receive_feedback(self, option: Any, *, is_binary: bool) -> Any:
        kind = self._kind
        if kind.outcome is None:
            raise OutcomeRequired
        if len(self._responses) < len(kind.choices):
            raise RuleError("An outcome is known only after the trial's last trial.choose.")
        if kind.has_stimulus_pairs:
            # The outcome is NaN after a miss too, so this one test covers both.
            obtained = self._select_outcome(self._responses[-1], is_binary)
            self._recorder.state_store.is_answered = obtained == obtained
        return self._select_outcome(option, is_binary)

    def _select_outcome(self, option: Any, is_binary: bool) -> Any:
        kind, count = self._kind, self.options
        is_recorded = not self._is_simulating or kind.outcome in self._environment.columns
        if option is self._responses[-1] and is_recorded:
            return self._read_outcome(str(kind.outcome), is_binary)
        outcomes = [self._read_outcome(n, is_binary) for n in kind.get_scheduled_columns(count)]
        by_state = vectors.vector(outcomes[k : k + count] for k in range(0, len(outcomes), count))
        return by_state[self.state(self._responses[0]) if kind.state_count else 0][option]

    def _read_outcome(self, column: str, is_binary: bool) -> Expr:
        if (value := self._environment.columns.get(column)) is None:
            return self._recorder.add_input(OutcomeInput(column, is_binary))
        if not is_binary:
            return value / self._config.outcome_scale
        midpoint = sum(getattr(self._config.task, "outcome_range", DEFAULT_OUTCOME_RANGE)) / 2
        return graph.where(value == value, value > midpoint, math.nan)

    def column(self, name: str) -> Any:
        """This trial's value in any numeric column of the table, unscaled."""
        if name in self._kind.recorded_columns:
            raise RuleError(
                f"Get '{name}' from trial.choose, trial.observe, trial.state or trial.outcome."
            )
        return self._environment.column(name)

    def constant(self, name: str) -> float:
        """One of the kind's constants, as a Python number."""
        return self._environment.constant(name)

    def record(self, **signals: Any) -> None:
        """Keep values for the signals table. A vector gives a column for each entry."""
        recorder = self._recorder
        reserved = (
            *LABEL_COLUMNS,
            "trial",
            *RESPONSE_COLUMNS,
            *self._kind.recorded_columns,
            "log_likelihood",
        )
        for name, value in signals.items():
            if vectors.is_vector(value):
                self.record(**{f"{name}_{k}": entry for k, entry in enumerate(value, start=1)})
            elif name in reserved or name in recorder.signals:
                raise RuleError(f"The signals table already has '{name}'. Choose another name.")
            else:
                recorder.signals[name] = graph.where(
                    recorder.state_store.is_answered, value, math.nan
                )
