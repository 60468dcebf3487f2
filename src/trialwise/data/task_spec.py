"""The declaration of a task kind: what its tables hold, and how it is simulated and summarised."""

import math
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import pandas as pd

from trialwise.core.errors import TrialwiseError, format_list

if TYPE_CHECKING:
    from trialwise.data.raw_table import RawTable
    from trialwise.data.trials import Trials

MAX_OPTION_COUNT = 32
STATE_COLUMN = "state"
_RESERVED_COLUMNS = ("participant", "session", "run", "block", "condition", "trial", "scored")

type Simulator = Callable[[Any, Any], Generator[Mapping[str, Any] | None, Any]]
"""`simulate_trial(state, trial)` yields the columns to show, and receives each response in turn."""


class Task(Protocol):
    """One design of a kind, which simulated participants can play.

    It can also have `simulate_trial(state, trial)`, if its trials depend on earlier responses.
    """

    @property
    def kind(self) -> "str | TaskSpec": ...

    def schedule(self, participants: int, rng: np.random.Generator) -> pd.DataFrame:
        """A row per trial, in order: `participant` from 0, the inputs and each option's outcome."""


@dataclass(frozen=True)
class Quantity:
    """A numeric column or constant of a task kind.

    It lies from `low` to `high`, and strictly above `low` with `exclusive_low`. `default` is used
    if it is absent. A constant's default can be a function of the table of trials.
    """

    meaning: str = ""
    low: float = -math.inf
    high: float = math.inf
    default: float | Callable[[pd.DataFrame], float] | None = None
    exclusive_low: bool = False

    def contains(self, values: Any) -> Any:
        is_above = values > self.low if self.exclusive_low else values >= self.low
        return np.isfinite(values) & is_above & (values <= self.high)

    def describe_range(self) -> str:
        low = f"{'above' if self.exclusive_low else 'at least'} {self.low:g}"
        limits = [low] * math.isfinite(self.low) + [f"at most {self.high:g}"] * (
            self.high < math.inf
        )
        return " and ".join(limits) or "finite"


@dataclass(frozen=True)
class Measure:
    """A summary of behaviour, for reports and predictive checks.

    `compute(trials)` returns a value for each trial, with NaN where a trial does not count. For
    several results it returns a DataFrame, indexed by the trials' row numbers, of `value` and an
    `item` (a label) or a `position` (a point of a curve, which `position_label` describes).
    Values are averaged within participants, and then over them.

    With a `formula`, the DataFrame has its variables, and the results are the slopes of that
    logistic mixed model. `is_reported` is False for a measure that only predictive checks use.
    """

    name: str
    description: str
    compute: "Callable[[Trials], Any]"
    position_label: str = ""
    formula: str = ""
    is_reported: bool = True


@dataclass(frozen=True, kw_only=True, repr=False)
class TaskSpec:
    """A task kind. Kinds with the same `name` and columns are equal.

    name                the kind's name
    choices             the columns of a trial's choices, in order
    measurements        other responses, such as ratings; any can be absent, except the first in
                        a kind without choices
    inputs              the columns that describe what a trial showed
    outcome             the column of the last choice's outcome, if there is feedback
    constants           numbers that hold for the whole table
    option_count        the number of options, or None to infer it from the data
    state_count         the number of states that the first choice can lead to, in `state`
    aliases             other names of the columns, as {alias: column}
    markers             columns that identify the kind, even if others are missing
    optional_columns    further columns that describe the task
    control_conditions  {condition: others}: it is unscored by default beside exactly the others
    blocks_are_pauses   whether learning continues across runs and blocks by default
    has_stimulus_pairs  whether each condition is a set of stimuli, which can be interleaved
    requires_learning   whether choices that ignore past outcomes indicate a coding error
    prepare             from the raw table and the codes of misses to the table to validate
    validate            checks read trials, and can return changed ones
    describe            further statements about read trials, by heading
    transitions         from the constants to each state's probability after each first choice
    simulate_trial      the mechanics that all the kind's tasks share; see `Simulator`
    complete_schedule   from real trials and a random generator to columns that simulation needs
    probability_prefix  starts the columns of each option's reward probability
    create_stand_in     from real trials to a task whose outcomes can replace unknown ones
    tasks               its designs by name; the first is the default
    measures            what reports and predictive checks summarise
    models              the names of its usual competing models
    recovery_models     those that `recover` compares by default, if they differ
    focus               the parameter of most interest
    fmri_designs        first-level designs by name, as their settings; the first is the default
    """

    name: str
    choices: tuple[str, ...] = ("choice",)
    measurements: Mapping[str, Quantity] = field(default_factory=dict)
    inputs: Mapping[str, Quantity] = field(default_factory=dict)
    outcome: str | None = None
    constants: Mapping[str, Quantity] = field(default_factory=dict)
    option_count: int | None = None
    state_count: int = 0

    aliases: Mapping[str, str] = field(default_factory=dict)
    markers: Sequence[str] = ()
    optional_columns: Sequence[str] = ()
    control_conditions: Mapping[str, Sequence[str]] = field(default_factory=dict)
    blocks_are_pauses: bool = False
    has_stimulus_pairs: bool = False
    requires_learning: bool = False
    prepare: "Callable[[RawTable, Sequence[str]], RawTable] | None" = None
    validate: "Callable[[Trials], Trials | None] | None" = None
    describe: "Callable[[Trials], Mapping[str, str]] | None" = None

    transitions: Callable[[Mapping[str, float]], Sequence[Sequence[float]]] | None = None
    simulate_trial: Simulator | None = None
    complete_schedule: "Callable[[Trials, np.random.Generator], Mapping[str, Any]] | None" = None
    probability_prefix: str = ""
    create_stand_in: "Callable[[Trials], Task] | None" = None
    tasks: Mapping[str, Callable[[], Task]] = field(default_factory=dict)

    measures: Sequence[Measure] = ()
    models: Sequence[str] = ()
    recovery_models: Sequence[str] = ()
    focus: str = ""
    fmri_designs: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        choices = (self.choices,) if isinstance(self.choices, str) else tuple(self.choices)
        object.__setattr__(self, "choices", choices)
        for name in ("measurements", "inputs", "constants"):
            entries = getattr(self, name)
            if not isinstance(entries, Mapping) or not all(
                isinstance(entry, Quantity) for entry in entries.values()
            ):
                raise TrialwiseError(f"Kind {self.name}: {name} must map names to tw.Quantity.")
        if not self.responses or (not self.choices and (self.outcome or self.state_count)):
            raise TrialwiseError(
                f"Kind {self.name} needs a choice, or else a measurement and no outcome or state."
            )
        columns = [*_RESERVED_COLUMNS, *self.recorded_columns, *self.inputs]
        if repeated := sorted({name for name in columns if columns.count(name) > 1}):
            raise TrialwiseError(
                f"Kind {self.name}: column {format_list(repeated)} is reserved, or declared twice."
            )

    def __repr__(self) -> str:
        return f"<task kind {self.name}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TaskSpec) and self.get_schema() == other.get_schema()

    def __hash__(self) -> int:
        return hash(self.name)

    def get_schema(self) -> dict[str, Any]:
        """The name and columns, as JSON values."""
        plain = {name: getattr(self, name) for name in ("name", "outcome", "state_count")}
        listed = ("choices", "measurements", "inputs", "constants")
        return plain | {name: list(getattr(self, name)) for name in listed}

    @classmethod
    def from_schema(cls, schema: Mapping[str, Any]) -> TaskSpec:
        """A kind with these columns and no code, which can hold a saved fit's trials."""
        mapped = ("measurements", "inputs", "constants")
        return cls(**{**schema, **{key: dict.fromkeys(schema[key], Quantity()) for key in mapped}})

    @property
    def responses(self) -> tuple[str, ...]:
        """The columns without which a trial is missed, in order."""
        return self.choices or tuple(self.measurements)[:1]

    @property
    def coded_columns(self) -> tuple[str, ...]:
        """The columns that hold an option or a state, in order."""
        states = (STATE_COLUMN,) * bool(self.state_count)
        return (*self.choices[:1], *states, *self.choices[1:])

    @property
    def recorded_columns(self) -> tuple[str, ...]:
        """The columns that depend on what a participant does."""
        return (*self.coded_columns, *filter(None, [self.outcome]), *self.measurements)

    @property
    def required_columns(self) -> tuple[str, ...]:
        inputs = (name for name, quantity in self.inputs.items() if quantity.default is None)
        return (*self.recorded_columns, *inputs)

    @property
    def rt_columns(self) -> dict[str, str]:
        """The column of each response's time."""
        is_single = len(self.responses) == 1
        return {name: "rt" if is_single else f"rt{n}" for n, name in enumerate(self.responses, 1)}

    def get_scheduled_columns(self, option_count: int, prefix: str | None = None) -> list[str]:
        """The columns of each option's outcome, by state and then option. `prefix` starts them."""
        states = [str(state + 1) for state in range(self.state_count)] or [""]
        suffixes = [f"{state}{option + 1}" for state in states for option in range(option_count)]
        return [f"{prefix or self.outcome}{suffix}" for suffix in suffixes if self.outcome]
