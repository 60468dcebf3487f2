"""Vectors that a rule can index by a choice."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from typing import Any, NoReturn

import numpy as np

from trialwise.compiler import graph
from trialwise.compiler.graph import FALSE, TRUE, ZERO, Expr
from trialwise.core.errors import RuleError


class Cell:
    """A mutable scalar. A masked write becomes a `select`."""

    def __init__(self, value: Expr) -> None:
        self.value = value

    def read(self) -> Expr:
        return self.value

    def write(self, value: Expr, mask: Expr) -> None:
        self.value = graph.where(mask, value, self.value)


class OptionalIndex(Expr):
    """An index that is -1 until there is one, such as the previous choice on a first trial."""

    __slots__ = ()

    def __mul__(self, other: object) -> NoReturn:
        raise RuleError(
            "trial.previous_choice is an index, not a bonus. Multiply by trial.repeat, "
            "which is 1 for the option chosen last and 0 for the others."
        )

    __rmul__ = __mul__

    @classmethod
    def from_index(cls, index: Expr) -> OptionalIndex:
        wrapped = cls()
        wrapped.op, wrapped.args, wrapped.payload = "add", (index, ZERO), None
        return wrapped


class IndexedCell(Cell):
    """The cell at a run-time index, lowered to a chain of `select` operations."""

    def __init__(self, index: Expr, cells: Sequence[Cell]) -> None:
        self.cells = cells
        self.is_optional = isinstance(index, OptionalIndex)
        index = index.args[0] if self.is_optional else index
        level_count = index.payload.level_count if index.op == "symbol" else 0
        if level_count > len(cells):
            raise RuleError(
                f"This index takes {level_count} values, but the vector has {len(cells)} entries. "
                "Give the vector size=trial.options."
            )
        self.matches: list[Expr] = [index == k for k in range(len(cells))]
        # Any other index may be out of bounds. It then reads as NaN, which is reported.
        self.is_out_of_bounds = (
            FALSE if level_count or self.is_optional else ~reduce(operator.or_, self.matches)
        )

    def read(self) -> Expr:
        value = (
            ZERO
            if self.is_optional
            else graph.where(self.is_out_of_bounds, np.nan, self.cells[-1].read())
        )
        candidate_count = len(self.cells) if self.is_optional else len(self.cells) - 1
        for k in reversed(range(candidate_count)):
            value = graph.where(self.matches[k], self.cells[k].read(), value)
        return value

    def write(self, value: Expr, mask: Expr) -> None:
        for match, cell in zip(self.matches, self.cells, strict=True):
            cell.write(value, mask & match)
        self.cells[0].write(graph.lift(np.nan), mask & self.is_out_of_bounds)


def select_by_index(index: Expr, items: Sequence[Any]) -> Any:
    """The cell, or the row of cells, that `index` points to."""
    if isinstance(items[0], Vector):
        columns = zip(*(row.items for row in items), strict=True)
        return Vector([select_by_index(index, column) for column in columns])
    return IndexedCell(index, items)


def _create_elementwise_operator(combine: Callable[[Any, Any], Any], swapped: bool = False) -> Any:
    def method(self: Vector, other: object) -> Any:
        return broadcast(combine, *((other, self) if swapped else (self, other)))

    return method


def _create_operator_pair(combine: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    """An elementwise operator and its reflected form, as in `__add__` and `__radd__`."""
    return _create_elementwise_operator(combine), _create_elementwise_operator(combine, True)


def _create_inplace_operator(combine: Callable[[Any, Any], Any]) -> Any:
    def method(self: Vector, other: object) -> Vector:
        self.write(broadcast(combine, self, other), TRUE)
        return self

    return method


class Vector:
    """A fixed number of values, or of rows. Arithmetic is elementwise, as in NumPy."""

    __array_ufunc__ = None

    def __init__(self, items: Sequence[Any]) -> None:
        self.items = items

    __add__, __radd__ = _create_operator_pair(operator.add)
    __sub__, __rsub__ = _create_operator_pair(operator.sub)
    __mul__, __rmul__ = _create_operator_pair(operator.mul)
    __truediv__, __rtruediv__ = _create_operator_pair(operator.truediv)
    __pow__, __rpow__ = _create_operator_pair(operator.pow)
    __lt__, __le__ = (
        _create_elementwise_operator(operator.lt),
        _create_elementwise_operator(operator.le),
    )
    __gt__, __ge__ = (
        _create_elementwise_operator(operator.gt),
        _create_elementwise_operator(operator.ge),
    )
    __eq__, __ne__ = (
        _create_elementwise_operator(operator.eq),
        _create_elementwise_operator(operator.ne),
    )
    __and__ = __rand__ = _create_elementwise_operator(operator.and_)
    __or__ = __ror__ = _create_elementwise_operator(operator.or_)
    __iadd__, __isub__ = (
        _create_inplace_operator(operator.add),
        _create_inplace_operator(operator.sub),
    )
    __imul__, __itruediv__ = (
        _create_inplace_operator(operator.mul),
        _create_inplace_operator(operator.truediv),
    )
    __bool__ = Expr.__bool__

    def __neg__(self) -> Any:
        return broadcast(operator.neg, self)

    def __abs__(self) -> Any:
        return broadcast(abs, self)

    def __invert__(self) -> Any:
        return broadcast(operator.invert, self)

    def __matmul__(self, other: Any) -> Any:
        if self.is_matrix:
            return vector(row @ other for row in self)
        pairs = zip(self, broadcast_to_size(other, len(self)), strict=True)
        return reduce(operator.add, (weight * entry for weight, entry in pairs))

    def __rmatmul__(self, other: Any) -> Any:
        return vector(other) @ self

    @property
    def is_matrix(self) -> bool:
        return isinstance(self.items[0], Vector)

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[Any]:
        return (item.read() for item in self.items)

    def __getitem__(self, index: object) -> Any:
        return self._locate(index).read()

    def __setitem__(self, index: object, value: object) -> None:
        write_masked(self._locate(index), value, TRUE)

    def read(self) -> Vector:
        return self

    def copy(self) -> Vector:
        """The values as they are now, unaffected by later writes."""
        return vector(self)

    def write(self, value: object, mask: Expr) -> None:
        for item, entry in zip(self.items, broadcast_to_size(value, len(self)), strict=True):
            write_masked(item, entry, mask)

    def _locate(self, index: object) -> Any:
        if isinstance(index, tuple):
            if not self.is_matrix:
                raise RuleError("This vector takes one index. For two, use size=(rows, columns).")
            rows, rest = self._locate(index[0]), index[1] if len(index) == 2 else index[1:]
            if isinstance(index[0], slice):
                return Vector([row._locate(rest) for row in rows.items])
            return rows._locate(rest)
        if isinstance(index, Expr):
            return select_by_index(index, self.items)
        if isinstance(index, slice):
            return Vector(self.items[index])
        if not isinstance(index, int | np.integer) or not -len(self) <= index < len(self):
            raise RuleError(
                f"Index {index!r} is not one of 0 to {len(self) - 1}; counting starts at 0."
            )
        return self.items[int(index)]


def write_masked(target: Cell | Vector, value: object, mask: Expr) -> None:
    target.write(value if isinstance(target, Vector) else graph.to_number(value), mask)  # type: ignore[arg-type]


def is_vector(value: object) -> bool:
    return isinstance(value, Vector | list | tuple | np.ndarray)


def broadcast_to_size(value: Any, size: int) -> list[Any]:
    if not is_vector(value):
        return [value] * size
    if len(value) != size:
        raise RuleError(f"Vectors of {size} and {len(value)} entries cannot be combined.")
    return list(vector(value))


def broadcast(function: Callable[..., Any], *values: Any) -> Any:
    """Apply a function of numbers to each entry of any vectors among `values`."""
    vectors = [vector(value) for value in values if is_vector(value)]
    if not vectors:
        return function(*map(graph.lift, values))
    if len({v.is_matrix for v in vectors}) > 1:
        raise RuleError("A matrix and a vector cannot be combined elementwise. Use one row, or @.")
    columns = (broadcast_to_size(value, len(vectors[0])) for value in values)
    return vector(broadcast(function, *entry) for entry in zip(*columns, strict=True))


def vector(values: Iterable[Any]) -> Vector:
    """A vector of these values, or a matrix of these rows, that a choice can index."""
    items = [vector(value) if is_vector(value) else Cell(graph.lift(value)) for value in values]
    if not items:
        raise RuleError("A vector needs at least one entry.")
    return Vector(items)
