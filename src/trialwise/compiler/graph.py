"""The expression graph that a rule is traced into.

Nodes are hash-consed, which eliminates common subexpressions. Constants fold as the graph is built,
so a derivative that is always zero disappears.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from numbers import Real
from typing import Any, NamedTuple, NoReturn
from weakref import WeakValueDictionary

import numpy as np

from trialwise.compiler.primitives import PRIMITIVES
from trialwise.core.errors import RuleError

type Scalar = Expr | float

_interned: WeakValueDictionary[tuple[object, ...], Expr] = WeakValueDictionary()


class Symbol(NamedTuple):
    """An input's identity. A `level_count` above 0 guarantees an integer below it."""

    key: Any
    level_count: int


def _create_operator(combine: Callable[[Expr, Expr], Expr], swapped: bool = False) -> Any:
    def method(self: Expr, other: object) -> Any:
        if isinstance(other, list | tuple | np.ndarray):
            raise RuleError("To compute with a list or an array, wrap it in tw.vector(...).")
        if not isinstance(other, Expr | Real | np.bool_):
            return NotImplemented
        return combine(lift(other), self) if swapped else combine(self, lift(other))

    return method


class Expr:
    """A number, or a Boolean, that is known only when the kernel runs."""

    __slots__ = ("__weakref__", "args", "op", "payload")
    __array_ufunc__ = None
    op: str
    args: tuple[Expr, ...]
    payload: Any

    __add__ = __radd__ = _create_operator(lambda a, b: add(a, b))
    __sub__ = _create_operator(lambda a, b: subtract(a, b))
    __rsub__ = _create_operator(lambda a, b: subtract(a, b), swapped=True)
    __mul__ = __rmul__ = _create_operator(lambda a, b: multiply(a, b))
    __truediv__ = _create_operator(lambda a, b: divide(a, b))
    __rtruediv__ = _create_operator(lambda a, b: divide(a, b), swapped=True)
    __pow__ = _create_operator(lambda a, b: power(a, b))
    __rpow__ = _create_operator(lambda a, b: power(a, b), swapped=True)
    __lt__ = _create_operator(lambda a, b: apply("lt", a, b))
    __gt__ = _create_operator(lambda a, b: apply("lt", b, a))
    __le__ = _create_operator(lambda a, b: apply("le", a, b))
    __ge__ = _create_operator(lambda a, b: apply("le", b, a))
    __eq__ = _create_operator(lambda a, b: apply("eq", a, b))
    __ne__ = _create_operator(lambda a, b: ~apply("eq", a, b))
    __and__ = __rand__ = _create_operator(lambda a, b: _apply_logical("and", a, b))
    __or__ = __ror__ = _create_operator(lambda a, b: _apply_logical("or", a, b))

    def __hash__(self) -> int:
        return id(self)

    def __neg__(self) -> Expr:
        return self.args[0] if self.op == "neg" else apply("neg", self)

    def __pos__(self) -> Expr:
        return self

    def __abs__(self) -> Expr:
        return apply("abs", self)

    def __invert__(self) -> Expr:
        value = to_boolean(self)
        if value.op == "bool":
            return lift(not value.payload)
        return value.args[0] if value.op == "not" else create_node("not", value)

    def __bool__(self) -> NoReturn:
        raise RuleError(
            "Python cannot branch on a value that changes by trial or participant. "
            "Use tw.where(condition, a, b) for `if`; &, | and ~ for `and`, `or` and `not`; "
            "and tw.max or tw.min for `max` or `min`."
        )

    def __float__(self) -> NoReturn:
        raise RuleError(
            "This value changes by trial or participant, so it is not a Python number. "
            "Use tw.exp, tw.log and tw.sqrt rather than `math` or `numpy`."
        )

    def __index__(self) -> NoReturn:
        raise RuleError(
            "This value changes by trial or participant, so it cannot index a Python list or set "
            "the length of a loop. To pick from a list, write tw.vector([a, b])[choice]."
        )

    @property
    def is_boolean(self) -> bool:
        if self.op in PRIMITIVES:
            return PRIMITIVES[self.op].derivative is None
        return self.op == "bool"

    def select(self, if_true: Scalar, if_false: Scalar) -> Expr:
        return where(self, if_true, if_false)

    def is_constant(self, value: float) -> bool:
        return self.op == "const" and bool(self.payload == value)


def create_node(op: str, *args: Expr, payload: object = None) -> Expr:
    key = (op, repr(payload), *map(id, args))
    node = _interned.get(key)
    if node is None:
        node = _interned[key] = Expr()
        node.op, node.args, node.payload = op, args, payload
    return node


def create_symbol(key: Hashable, level_count: int = 0) -> Expr:
    """Symbols are equal if the `repr` of their keys is."""
    return create_node("symbol", payload=Symbol(key, level_count))


def lift(value: object) -> Expr:
    if isinstance(value, Expr):
        return value
    if isinstance(value, bool | np.bool_):
        return create_node("bool", payload=bool(value))
    if isinstance(value, Real):
        return create_node("const", payload=float(value) + 0.0)
    raise RuleError(f"Expected one number here, but got a {type(value).__name__}.")


ZERO, ONE, TRUE, FALSE = lift(0), lift(1), lift(True), lift(False)


def to_number(value: object) -> Expr:
    expr = lift(value)
    return where(expr, ONE, ZERO) if expr.is_boolean else expr


def to_boolean(value: object) -> Expr:
    expr = lift(value)
    return expr if expr.is_boolean else ~apply("eq", expr, ZERO)


def apply(op: str, *values: Scalar) -> Expr:
    args = [to_number(value) for value in values]
    if all(arg.op == "const" for arg in args):
        with np.errstate(all="ignore"):
            return lift(PRIMITIVES[op].evaluate(*(arg.payload for arg in args)))
    return create_node(op, *args)


def where(condition: Scalar, if_true: Scalar, if_false: Scalar) -> Expr:
    test, a, b = to_boolean(condition), to_number(if_true), to_number(if_false)
    if test.op == "bool":
        return a if test.payload else b
    if test.op == "not":
        test, a, b = test.args[0], b, a
    a = a.args[1] if a.op == "where" and a.args[0] is test else a
    b = b.args[2] if b.op == "where" and b.args[0] is test else b
    return a if a is b else create_node("where", test, a, b)


def add(a: Expr, b: Expr) -> Expr:
    if a is ZERO or b is ZERO:
        return to_number(b if a is ZERO else a)
    if a.op == "neg" or b.op == "neg":
        return subtract(a, b.args[0]) if b.op == "neg" else subtract(b, a.args[0])
    return apply("add", a, b)


def subtract(a: Expr, b: Expr) -> Expr:
    if b is ZERO:
        return to_number(a)
    if a is ZERO:
        return -b
    return add(a, b.args[0]) if b.op == "neg" else apply("sub", a, b)


def multiply(a: Expr, b: Expr) -> Expr:
    if b.op == "const" and a.op != "const":
        a, b = b, a
    if a is ZERO or a is ONE:
        return ZERO if a is ZERO else to_number(b)
    if a.is_boolean or b.is_boolean:
        return where(a, b, ZERO) if a.is_boolean else where(b, a, ZERO)
    if a.is_constant(-1):
        return -b
    if a.op == "neg" or b.op == "neg":
        return -(multiply(a.args[0], b) if a.op == "neg" else multiply(a, b.args[0]))
    return apply("mul", a, b)


def divide(a: Expr, b: Expr) -> Expr:
    return to_number(a) if a is ZERO or b is ONE else apply("div", a, b)


def power(base: Expr, exponent: Expr) -> Expr:
    if exponent.is_constant(0.5):
        return apply("sqrt", base)
    if exponent.op == "const" and exponent.payload.is_integer() and abs(exponent.payload) <= 64:
        product = ONE
        for _ in range(int(abs(exponent.payload))):
            product = multiply(product, base)
        return product if exponent.payload >= 0 else divide(ONE, product)
    at_zero = where(exponent > 0, ZERO, where(exponent == 0, ONE, np.inf))
    return where(base == 0, at_zero, apply("exp", exponent * apply("log", base)))


def _apply_logical(op: str, left: Expr, right: Expr) -> Expr:
    a, b = to_boolean(left), to_boolean(right)
    identity = TRUE if op == "and" else FALSE
    if a is identity or b is identity or a is b:
        return b if a is identity else a
    return ~identity if a.op == "bool" or b.op == "bool" else create_node(op, a, b)


def add_all(terms: Iterable[Expr]) -> Expr:
    result: Expr = sum(terms, ZERO)
    return result


def subtract_simplified(a: Expr, b: Expr) -> Expr:
    """`a - b`, with common terms and factors extracted, which saves work and rounding error."""
    if a is b:
        return ZERO
    if a.op == b.op and a.op in ("add", "sub"):
        combine = operator.add if a.op == "add" else operator.sub
        result: Expr = combine(*map(subtract_simplified, a.args, b.args, strict=True))
        return result
    if a.op == b.op == "mul":
        for k in (0, 1):
            if a.args[k] is b.args[k]:
                return multiply(a.args[k], subtract_simplified(a.args[1 - k], b.args[1 - k]))
    return subtract(a, b)


def topological_sort(roots: Iterable[Expr]) -> list[Expr]:
    """Every expression under `roots`, each after its arguments."""
    visited: dict[Expr, None] = {}
    stack = list(roots)[::-1]
    while stack:
        pending = [arg for arg in stack[-1].args if arg not in visited]
        if pending:
            stack.extend(reversed(pending))
        else:
            visited[stack.pop()] = None
    return list(visited)


def serialize(roots: Sequence[Expr]) -> str:
    """Text that is equal for two lists of expressions only if they are the same computation."""
    indices = {expr: k for k, expr in enumerate(topological_sort(roots))}
    lines = [(e.op, e.payload, [indices[arg] for arg in e.args]) for e in indices]
    return repr((lines, [indices[root] for root in roots]))
