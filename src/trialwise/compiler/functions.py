"""The functions that rules call. Each takes numbers or vectors."""

import math
import operator
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

from trialwise.compiler import graph
from trialwise.compiler.vectors import Vector, broadcast, is_vector, vector
from trialwise.core.errors import RuleError

_STIRLING_THRESHOLD = 8
# B(2n) / (2n (2n - 1)), where B are the Bernoulli numbers.
_STIRLING_COEFFICIENTS = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)


def where(condition: Any, if_true: Any, if_false: Any) -> Any:
    """`if_true` where the condition holds, and `if_false` elsewhere."""
    return broadcast(graph.where, condition, if_true, if_false)


def exp(x: Any) -> Any:
    """e to the power x."""
    return broadcast(lambda value: graph.apply("exp", value), x)


def log(x: Any) -> Any:
    """The natural logarithm."""
    return broadcast(lambda value: graph.apply("log", value), x)


def log1p(x: Any) -> Any:
    """log(1 + x), accurate for small x."""
    return broadcast(lambda value: graph.apply("log1p", value), x)


def lgamma(x: Any) -> Any:
    """The logarithm of the gamma function, for x above 0."""
    # The recurrence moves a small argument to where Stirling's series has double precision.
    is_small = x < _STIRLING_THRESHOLD
    small_x = where(is_small, x, 1)
    product = math.prod(small_x + offset for offset in range(_STIRLING_THRESHOLD))
    z = where(is_small, x + _STIRLING_THRESHOLD, x)
    series = reduce(lambda tail, c: c + tail * (1 / (z * z)), _STIRLING_COEFFICIENTS[::-1]) / z
    stirling = (z - 0.5) * log(z) - z + 0.5 * math.log(2 * math.pi) + series
    return stirling - where(is_small, log(product), 0)


def sqrt(x: Any) -> Any:
    """The square root."""
    return broadcast(lambda value: graph.apply("sqrt", value), x)


def abs(x: Any) -> Any:
    """The absolute value."""
    return broadcast(operator.abs, x)


def sigmoid(x: Any) -> Any:
    """1 / (1 + exp(-x)), with a finite gradient however large x is."""
    tail = exp(-abs(x))
    return where(x < 0, tail, 1) / (1 + tail)


def _require_flat(values: Iterable[Any]) -> Vector:
    entries = vector(values)
    if entries.is_matrix:
        raise RuleError("Give one row or column at a time, as in [tw.max(row) for row in q].")
    return entries


def _reduce_extremum(op: str, values: Sequence[Any]) -> Any:
    candidates = _require_flat(values[0]) if len(values) == 1 and is_vector(values[0]) else values
    return reduce(lambda a, b: broadcast(lambda x, y: graph.apply(op, x, y), a, b), candidates)


def max(*values: Any) -> Any:
    """The largest entry of one vector, or the largest of several arguments."""
    return _reduce_extremum("max", values)


def min(*values: Any) -> Any:
    """The smallest entry of one vector, or the smallest of several arguments."""
    return _reduce_extremum("min", values)


def sum(values: Iterable[Any]) -> Any:
    """The sum of a vector's entries."""
    return reduce(operator.add, _require_flat(values))
