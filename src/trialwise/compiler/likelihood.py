"""Builds the program that sums a trial's log densities, and their gradient."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from trialwise.compiler import graph
from trialwise.compiler.autodiff import create_state_tangents, differentiate
from trialwise.compiler.graph import ONE, TRUE, ZERO, Expr, where
from trialwise.compiler.program import Program


@dataclass(frozen=True)
class LogDensity:
    """The value is `log_numerator - log(divisor)`, with `divisor` from 1 to `divisor_bound`.

    The kernel multiplies many trials' divisors and takes one log. The derivative is the sum over
    `partials` of the first expression times the derivative of the second.
    """

    log_numerator: Expr
    partials: Sequence[tuple[Expr, Expr]]
    divisor: Expr = ONE
    divisor_bound: int = 1
    is_scored: Expr = TRUE

    @property
    def value(self) -> Expr:
        return self.log_numerator - graph.apply("log", self.divisor)

    def mask(self, is_scored: Expr) -> LogDensity:
        """A log density that is 0 unless `is_scored`."""
        return replace(
            self,
            log_numerator=where(is_scored, self.log_numerator, ZERO),
            divisor=where(is_scored, self.divisor, ONE),
            is_scored=is_scored,
        )


def build_likelihood_program(
    terms: Sequence[LogDensity],
    parameters: list[Expr],
    loop_state: Mapping[Expr, tuple[Expr, Expr]],
    *,
    gradient: bool,
    loop_invariants: Sequence[Expr] = (),
) -> Program:
    """Each participant's log-likelihood and, with `gradient`, its derivative by each parameter.

    `loop_invariants` are functions of the parameters that are constant within a sequence. One
    tangent is carried for each of them, instead of one for each parameter under it.
    """
    sums, all_state = [graph.add_all(term.log_numerator for term in terms)], dict(loop_state)
    roots = [expr for term in terms for _, expr in term.partials]
    nodes = graph.topological_sort([*roots, *(e for pair in loop_state.values() for e in pair)])
    # An unavailable option has an infinite logit, whose tangent may be infinite too.
    has_masks = any(expr.is_constant(-math.inf) for expr in nodes)
    is_finite = {expr: abs(expr) < math.inf if has_masks else TRUE for expr in roots}
    invariant_of = {e: value for value in loop_invariants for e in graph.topological_sort([value])}
    seeds = {p: invariant_of.get(p, p) for p in parameters} if gradient else {}
    derivatives = {}
    for index, seed in enumerate(dict.fromkeys(seeds.values())):
        state_tangents = create_state_tangents(loop_state, seed, index)
        tangents = differentiate(nodes, {seed: ONE, **state_tangents})
        for state, tangent in state_tangents.items():
            initial, updated = loop_state[state]
            all_state[tangent] = tangents[initial], tangents[updated]
        derivatives[seed] = graph.add_all(
            where(
                term.is_scored,
                graph.add_all(where(is_finite[e], w * tangents[e], ZERO) for w, e in term.partials),
                ZERO,
            )
            for term in terms
        )
    for parameter, seed in seeds.items():
        inner = differentiate(graph.topological_sort([seed]), {parameter: ONE})[seed]
        sums.append(derivatives[seed] * inner)
    return Program(
        parameters,
        all_state,
        sums=sums,
        divisor=math.prod((term.divisor for term in terms), start=ONE),
        divisor_bound=math.prod(term.divisor_bound for term in terms),
    )
