"""Forward-mode automatic differentiation of the expression graph."""

from collections.abc import Mapping, Sequence

from trialwise.compiler.graph import ZERO, Expr, create_symbol, topological_sort
from trialwise.compiler.primitives import PRIMITIVES


def differentiate(nodes: Sequence[Expr], seeds: Mapping[Expr, Expr]) -> dict[Expr, Expr]:
    """The tangent of each of `nodes`, which are topologically sorted, given those in `seeds`."""
    tangents = dict(seeds)
    for expr in nodes:
        if expr not in tangents:
            inner = [tangents[arg] for arg in expr.args]
            is_constant = all(tangent is ZERO for tangent in inner)
            rule = None if is_constant else PRIMITIVES[expr.op].derivative
            tangents[expr] = ZERO if rule is None else rule(expr, *expr.args, *inner)
    return tangents


def create_state_tangents(
    loop_state: Mapping[Expr, tuple[Expr, Expr]], parameter: Expr, index: int
) -> dict[Expr, Expr]:
    """A new symbol for d(state)/d(parameter), for each state value that depends on `parameter`."""
    nodes = topological_sort(expr for pair in loop_state.values() for expr in pair)
    dependents = {parameter}
    previous_count = 0
    while previous_count < len(dependents):
        previous_count = len(dependents)
        for expr in nodes:
            if not expr.is_boolean and any(arg in dependents for arg in expr.args):
                dependents.add(expr)
        dependents.update(
            [state for state, pair in loop_state.items() if any(e in dependents for e in pair)]
        )
    return {
        state: create_symbol(("tangent", state.payload.key, index))
        for state in loop_state
        if state in dependents
    }
