"""Runs a rule once on symbols, and reports its errors by line.

Rules are traced on every use, which takes about a millisecond. Kernels are cached by the traced
program, so a changed helper or constant cannot meet a stale kernel.
"""

import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trialwise.compiler import graph
from trialwise.compiler.graph import Expr
from trialwise.compiler.likelihood import LogDensity
from trialwise.compiler.program import find_dependencies
from trialwise.compiler.vectors import Cell, Vector, vector
from trialwise.core.errors import DataError, RuleError, format_unknown
from trialwise.modeling.environment import Environment
from trialwise.modeling.inputs import CellInput, ColumnInput, Input
from trialwise.modeling.model import Model
from trialwise.modeling.recorder import Observation, Recorder, TraceConfig
from trialwise.modeling.state import SessionScopeRequired, State, StateStore
from trialwise.modeling.trial import OutcomeRequired, Trial

_LIBRARY_DIRECTORIES = [
    Path(__file__).parents[1] / name for name in ("compiler", "distributions", "modeling")
]


@dataclass(frozen=True)
class Trace:
    """One trial as expressions.

    `loop_state` maps each state value to its initial and next values. `split_values` has the value
    of each split parameter on this trial.
    """

    parameters: list[Expr]
    loop_state: dict[Expr, tuple[Expr, Expr]]
    observations: dict[str, Observation]
    signals: dict[str, Expr]
    simulated_columns: dict[str, Expr]
    split_values: dict[str, Expr]
    inputs: list[Input]

    @property
    def log_densities(self) -> list[LogDensity]:
        return [observation.log_density for observation in self.observations.values()]

    @property
    def log_likelihood(self) -> Expr:
        return graph.add_all(density.value for density in self.log_densities)

    @property
    def column_names(self) -> set[str]:
        """The columns that the rule reads by name, or observes."""
        return {*self.observations, *(x.column for x in self.inputs if isinstance(x, ColumnInput))}

    @property
    def initial_dependencies(self) -> set[Expr]:
        """Every expression that the state's initial values depend on."""
        return set(graph.topological_sort(initial for initial, _ in self.loop_state.values()))


class Parameters:
    """A rule's first argument: each parameter, in natural units, as an attribute."""

    def __init__(self, values: dict[str, Expr]) -> None:
        vars(self).update(values)

    def __getattr__(self, name: str) -> Any:
        raise RuleError(
            f"{format_unknown('parameter', name, vars(self))} Declare it in @tw.model(...)."
        )


def trace_rule(model: Model, config: TraceConfig, *, linked: bool) -> Trace:
    """The parameters' symbols are on the link scale if `linked`, and else in natural units."""
    symbols = [graph.create_symbol(("parameter", k)) for k in range(len(model.parameters))]
    values = {
        name: parameter.link.traced_inverse(value) if linked else value
        for (name, parameter), value in zip(model.parameters.items(), symbols, strict=True)
    }
    recorder, kind = Recorder(config), config.kind
    split_values = {
        name: vector(map(values.pop, parts))[recorder.add_input(CellInput(name), len(parts))]
        for name, parts in model.estimated.items()
        if name in model.splits
    }
    values |= split_values | {name: graph.lift(value) for name, value in model.fixed.items()}
    environment = Environment(recorder)
    trial = Trial(recorder, environment)
    try:
        if config.mode == "simulate":
            environment.start()
        model.rule(Parameters(values), State(recorder.state_store, recorder.resolve_scope), trial)
    except SessionScopeRequired:
        raise
    except OutcomeRequired:
        raise DataError(
            f"Model {model.name} reads outcomes, but these are {kind.name} trials, without column "
            f"{model.kind.outcome or 'outcome'}."
        ) from None
    except Exception as error:
        raise RuleError(_format_rule_error(model, error)) from None
    is_complete = recorder.observations.keys() >= set(kind.responses)
    if config.mode == "simulate" and kind.outcome and is_complete:
        outcome = trial.outcome(recorder.observations[kind.choices[-1]].value)
        recorder.simulated_columns[kind.outcome] = outcome * config.outcome_scale
    trace = Trace(
        symbols,
        {slot.symbol: (slot.start, slot.value) for slot in recorder.state_store.slots},
        recorder.observations,
        recorder.signals,
        recorder.simulated_columns | environment.columns,
        split_values,
        list(recorder.inputs),
    )
    if not is_complete:
        method = "choose" if kind.choices else "observe"
        message = f"must call trial.{method} {len(kind.responses)} time(s) in a {kind.name} trial."
    else:
        message = _find_silent_error(model, recorder.state_store, trace)
    if message:
        code = model.rule.__code__
        raise RuleError(
            f"Model {model.name} ({code.co_filename}, line {code.co_firstlineno}) {message}"
        )
    return trace


def _find_silent_error(model: Model, state_store: StateStore, trace: Trace) -> str:
    """An error that raises no exception, but would fit a model that the author did not intend."""
    slots = state_store.rule_slots
    changed = {slot.name for slot in slots if slot.value is not slot.symbol}
    allowed = {*trace.parameters, *graph.topological_sort(trace.split_values.values())}
    dependencies = [e for item in trace.observations.values() for e in item.dependencies]
    discarded = _find_discarded_updates(state_store, trace)
    for slot in slots:
        if slot.name not in changed or slot.name in discarded:
            return (
                f"does not store its state '{slot.name}'. A plain `{slot.name} = ...` only renames "
                f"a Python variable: write `state.{slot.name} = ...`, or assign to an entry."
            )
        if any(e.op == "symbol" and e not in allowed for e in graph.topological_sort([slot.start])):
            return f"starts '{slot.name}' from a trial's value. Use numbers and parameters only."
    used = set(find_dependencies(dependencies, trace.loop_state))
    for name, parameter in zip(model.parameters, trace.parameters, strict=True):
        if parameter not in used:
            return f"has a parameter, {name}, that affects no response. Use it or remove it."
    return ""


def _find_discarded_updates(state_store: StateStore, trace: Trace) -> set[str]:
    """State whose local variable of the same name ended as a new value that nothing uses."""
    roots = [updated for _, updated in trace.loop_state.values()] + list(trace.signals.values())
    for item in trace.observations.values():
        roots += [*item.dependencies, item.log_density.log_numerator]
    used = set(graph.topological_sort(roots))

    def is_discarded(value: object) -> bool:
        if isinstance(value, Vector) and isinstance(value.items, list):
            return all(is_discarded(item) for item in value.items)
        value = value.value if type(value) is Cell else value
        return isinstance(value, Expr) and value not in used

    frames = state_store.declaring_frames
    return {name for name, frame in frames.items() if is_discarded(frame.f_locals.get(name))}


def _format_rule_error(model: Model, error: Exception) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    user_frames = [f for f in frames if Path(f.filename).parent not in _LIBRARY_DIRECTORIES]
    message = str(error) if isinstance(error, RuleError) else f"{type(error).__name__}: {error}"
    if not user_frames:
        if isinstance(error, RuleError):
            return message
        return f"Model {model.name} must be a function of (p, state, trial). {message}"
    rule_frames = [f for f in user_frames if f.filename == model.rule.__code__.co_filename]
    frame = (user_frames if isinstance(error, RuleError) else rule_frames or user_frames)[-1]
    if "ufunc" in message or "numpy" in message.lower():
        message += " In a rule, use tw.exp, tw.log, tw.sqrt, tw.max, tw.min, tw.sum and tw.where."
    return (
        f"Model {model.name} ({frame.filename}, line {frame.lineno}):\n    {frame.line}\n{message}"
    )
