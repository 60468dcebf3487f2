"""The loop-carried state of a rule, which persists between trials."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn

from trialwise.compiler import graph, vectors
from trialwise.compiler.graph import TRUE, Expr
from trialwise.compiler.vectors import Cell, Vector
from trialwise.core.errors import RuleError, format_unknown

MAX_STATE_SIZE = 512
SCOPES = ("pair", "session", "stimulus")


class SessionScopeRequired(Exception):
    """The rule has state of this scope, which a trace of one pair at a time cannot hold."""


class _StaleEntries:
    """A sentinel for the entries of a vector that has since been reassigned."""

    def __init__(self, name: str) -> None:
        self.name = name

    def _raise_stale_error(self, *_: object) -> NoReturn:
        raise RuleError(
            f"state.{self.name} was replaced after this variable was taken from it. Write "
            f"state.{self.name} for the new values, or take a .copy() first for the old ones."
        )

    __iter__ = __len__ = __getitem__ = _raise_stale_error


@dataclass
class StateStore:
    """The state of a trace. `is_answered` is false after a miss or a hidden outcome."""

    slots: list[Slot] = field(default_factory=list)
    is_answered: Expr = TRUE
    declaring_frames: dict[str, Any] = field(default_factory=dict)  # by name

    @property
    def rule_slots(self) -> list[Slot]:
        """The rule's own state, without the previous choice or the task's state."""
        return [slot for slot in self.slots if not slot.is_internal]

    def revert_if_missed(self) -> None:
        """An incomplete trial changes no state, even by writes before its last response."""
        for slot in self.rule_slots:
            slot.value = graph.where(self.is_answered, slot.value, slot.symbol)


class Slot(Cell):
    """One scalar of state. Writes after a missed choice have no effect."""

    def __init__(
        self, state_store: StateStore, name: str, start: object, is_internal: bool
    ) -> None:
        if len(state_store.slots) == MAX_STATE_SIZE:
            raise RuleError(
                f"Model state exceeds the maximum of {MAX_STATE_SIZE} values a session."
            )
        self.name, self.state_store, self.start = name, state_store, graph.to_number(start)
        self.symbol = graph.create_symbol(("state", len(state_store.slots)))
        super().__init__(self.symbol)
        self.is_internal = is_internal
        state_store.slots.append(self)

    def write(self, value: Expr, mask: Expr) -> None:
        super().write(value, self.state_store.is_answered & mask)


class State:
    """A rule's second argument. Each state variable is declared by name, with its `start`.

    `per` is its scope: the current "pair", the whole "session", or, for a vector with
    an entry per option, the "stimulus" that each option shows.
    """

    _declared: dict[str, Cell | Vector]

    def __init__(
        self,
        memory: StateStore,
        resolve_scope: Callable[[str], tuple[list[Expr], int]],
        *,
        is_internal: bool = False,
    ) -> None:
        vars(self).update(
            _memory=memory, _resolve_scope=resolve_scope, _declared={}, _is_internal=is_internal
        )

    def scalar(self, name: str, *, start: Any = 0, per: str = "pair") -> Any:
        """One number. Change it by assigning to `state.<name>`."""
        return self._declare(name, (), start, per)

    def vector(
        self, name: str, size: int | tuple[int, int], *, start: Any = 0, per: str = "pair"
    ) -> Any:
        """`size` numbers, or a matrix if `size` is (rows, columns). Change it in place."""
        shape = size if isinstance(size, tuple) else (size,)
        if not all(isinstance(length, int) and length > 0 for length in shape):
            raise RuleError(
                f"size must be a fixed integer above 0, like trial.options, not {size}."
            )
        return self._declare(name, shape, start, per)

    def __getattr__(self, name: str) -> Any:
        return self._find(name).read()

    def __setattr__(self, name: str, value: object) -> None:
        target = self._find(name)
        vectors.write_masked(target, value, TRUE)
        if isinstance(target, Vector) and value is not target:
            # An earlier alias could mean the old values or the new, so invalidate it.
            self._declared[name] = Vector(target.items)
            target.items = _StaleEntries(name)  # type: ignore[assignment]

    def _find(self, name: str) -> Cell | Vector:
        if name not in self._declared:
            hint = "Declare it first with state.scalar or state.vector."
            raise RuleError(f"{format_unknown('state', name, self._declared)} {hint}")
        return self._declared[name]

    def _declare(self, name: str, shape: tuple[int, ...], start: Any, per: str) -> Any:
        if per not in SCOPES:
            raise RuleError(format_unknown("scope", per, SCOPES))
        if name in self._declared or hasattr(State, name):
            raise RuleError(f"The name '{name}' is in use. Declare each state variable once.")
        if not self._is_internal:
            self._memory.declaring_frames[name] = inspect.currentframe().f_back.f_back  # type: ignore[union-attr]
        indices, count = self._resolve_scope(per)
        if per == "stimulus":
            if shape != (len(indices),) or vectors.is_vector(start):
                raise RuleError('State per="stimulus" needs size=trial.options and one start.')
            shared = self._allocate(name, (count,), start)
            self._declared[name] = Vector(
                [vectors.select_by_index(index, shared.items) for index in indices]
            )
        else:
            copies = [self._allocate(name, shape, start) for _ in range(count)]
            self._declared[name] = (
                vectors.select_by_index(indices[0], copies) if indices else copies[0]
            )
        return self._declared[name].read()

    def _allocate(self, name: str, shape: tuple[int, ...], start: Any) -> Any:
        if not shape:
            return Slot(self._memory, name, start, self._is_internal)
        starts = vectors.broadcast_to_size(start, shape[0])
        return Vector([self._allocate(name, shape[1:], entry) for entry in starts])
