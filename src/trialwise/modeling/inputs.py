"""The per-trial inputs of a kernel. `input_values` supplies their values from a table."""

from dataclasses import dataclass
from typing import Literal

from trialwise.distributions.base import Support


@dataclass(frozen=True)
class CodeInput:
    """A choice or state, as an index from 0, or -1 after a miss."""

    column: str


@dataclass(frozen=True)
class ObservationInput:
    """Any other response, or NaN if it is absent. A discrete one is an index from 0."""

    column: str
    support: Support


@dataclass(frozen=True)
class AskedInput:
    """1 on the trials where a simulated participant is asked for this response."""

    column: str


@dataclass(frozen=True)
class ColumnInput:
    """A numeric column, which the rule reads after `stage` responses."""

    column: str
    stage: int


@dataclass(frozen=True)
class OutcomeInput:
    """A scaled outcome. With `is_binary`, 1 for the better of its condition's two, and else 0."""

    column: str
    is_binary: bool = False


@dataclass(frozen=True)
class ScoredCountInput:
    """How many of the trial's responses add to the likelihood."""


@dataclass(frozen=True)
class PairInput:
    """The index of the trial's pair within its session."""


@dataclass(frozen=True)
class StimulusInput:
    """The index, within the session, of the stimulus that `option` shows."""

    option: int


@dataclass(frozen=True)
class CellInput:
    """The index of the value that a split parameter has on this trial."""

    parameter: str


@dataclass(frozen=True)
class RandomInput:
    index: int
    family: Literal["uniform", "normal"]


type TableInput = (
    CodeInput
    | ObservationInput
    | AskedInput
    | ColumnInput
    | OutcomeInput
    | ScoredCountInput
    | PairInput
    | StimulusInput
)
type Input = TableInput | CellInput | RandomInput
