"""The intermediate representation: a loop over trials, independent of the back end."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from trialwise.compiler import graph
from trialwise.compiler.graph import ONE, Expr


@dataclass
class Program:
    """A loop over the trials of each participant's sequences.

    `loop_state` maps each loop-carried symbol to its initial and next values. `trial_outputs` are
    stored for every trial, and `sums` are accumulated for every participant. The log of the
    product of `divisor`, which is from 1 to `divisor_bound`, is subtracted from the first sum.
    """

    parameters: list[Expr]
    loop_state: dict[Expr, tuple[Expr, Expr]]
    trial_outputs: Sequence[Expr] = ()
    sums: Sequence[Expr] = ()
    divisor: Expr = ONE
    divisor_bound: int = 1
    inputs: list[Expr] = field(init=False)

    def __post_init__(self) -> None:
        nodes = find_dependencies([*self.trial_outputs, *self.sums, self.divisor], self.loop_state)
        bound_symbols = {*self.parameters, *self.loop_state}
        self.inputs = [e for e in nodes if e.op == "symbol" and e not in bound_symbols]
        self.loop_state = {e: self.loop_state[e] for e in nodes if e in self.loop_state}

    def serialize(self) -> str:
        state = [e for symbol, pair in self.loop_state.items() for e in (symbol, *pair)]
        parts = (self.parameters, self.inputs, state, self.trial_outputs, self.sums, [self.divisor])
        sizes = [len(part) for part in parts]
        return f"{sizes} {self.divisor_bound} {graph.serialize([e for p in parts for e in p])}"


def find_dependencies(
    roots: Sequence[Expr], loop_state: Mapping[Expr, tuple[Expr, Expr]]
) -> list[Expr]:
    """Every expression that `roots` depend on, in this trial or through `loop_state`."""
    nodes, previous_count = graph.topological_sort(roots), 0
    while previous_count < len(nodes):
        previous_count = len(nodes)
        updates = (e for node in nodes if node in loop_state for e in loop_state[node])
        nodes = graph.topological_sort([*roots, *updates])
    return nodes
