"""Traces a task's `simulate_trial` beside the rule, so that trials can depend on responses."""

import inspect
from collections.abc import Generator, Mapping
from contextlib import suppress
from typing import Any

from trialwise.compiler import graph
from trialwise.compiler.graph import Expr
from trialwise.core.errors import RuleError, format_unknown
from trialwise.modeling.inputs import ColumnInput
from trialwise.modeling.recorder import Recorder
from trialwise.modeling.state import State


class Environment:
    """The `trial` argument of `simulate_trial`. `columns` holds what has been yielded so far."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, config = recorder, recorder.config
        self.options = config.option_count
        self.draw_uniform, self.draw_normal = recorder.draw_uniform, recorder.draw_normal
        self.columns: dict[str, Expr] = {}
        self._generators: list[Generator[Any, Any]] = []
        self._stage = 0

    def start(self) -> None:
        recorder, config = self._recorder, self._recorder.config
        for owner in (config.task, config.kind):
            if simulate_trial := getattr(owner, "simulate_trial", None):
                if not inspect.isgeneratorfunction(simulate_trial):
                    raise RuleError("simulate_trial must be a generator: `choice = yield {...}`.")
                state = State(recorder.state_store, recorder.resolve_scope, is_internal=True)
                self._generators.append(simulate_trial(state, self))
        self._resume(None)

    def send_response(self, response: Expr) -> None:
        self._stage += 1
        self._resume(response)

    def _resume(self, response: Expr | None) -> None:
        for generator in self._generators:
            with suppress(StopIteration):
                shown = generator.send(response) or {}
                if not isinstance(shown, Mapping):
                    raise RuleError("simulate_trial must yield a dict of columns, or nothing.")
                self.columns |= {name: graph.to_number(value) for name, value in shown.items()}

    def column(self, name: str) -> Any:
        """The value that was yielded for this trial, or else the table's."""
        if name in self.columns:
            return self.columns[name]
        return self._recorder.add_input(ColumnInput(name, self._stage))

    def constant(self, name: str) -> float:
        """One of the kind's constants."""
        constants = self._recorder.config.constants
        if name not in constants:
            raise RuleError(format_unknown("constant", name, constants))
        return constants[name]
