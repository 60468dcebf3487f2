"""What every response distribution provides: its support, log density and sampler."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Protocol

from trialwise.compiler import graph
from trialwise.compiler.graph import ONE, Expr
from trialwise.compiler.likelihood import LogDensity


@dataclass(frozen=True)
class Support:
    """The values that a response can take in a table.

    A discrete response takes the integers from `low` to `high`. Distributions and rules see it as
    an index from 0.
    """

    low: float = -math.inf
    high: float = math.inf
    is_discrete: bool = False
    is_open: bool = False  # whether `low` and `high` are excluded

    @property
    def category_count(self) -> int:
        return int(self.high - self.low) + 1 if self.is_discrete else 0

    def contains(self, value: Any) -> Any:
        """For arrays and for expressions."""
        if self.is_open:
            return (value > self.low) & (value < self.high)
        return (value >= self.low) & (value <= self.high)

    def __str__(self) -> str:
        if self.is_discrete:
            return f"a whole number from {self.low:g} to {self.high:g}"
        if math.isinf(self.high):
            return f"a number {'above' if self.is_open else 'of at least'} {self.low:g}"
        return f"a number {'strictly ' * self.is_open}between {self.low:g} and {self.high:g}"


class RandomSource(Protocol):
    """Each call gives a new independent random number for every trial."""

    def draw_uniform(self) -> Any: ...

    def draw_normal(self) -> Any: ...


class Distribution(ABC):
    """The base class of response distributions. Subclasses compute with `tw`'s functions.

    Define `sample` and `log_density`, and set `support` unless it is the real line.
    """

    support = Support()

    @abstractmethod
    def sample(self, random: RandomSource) -> Any:
        """One draw."""

    def log_density(self, value: Any) -> Any:
        """The log density or log probability at `value`. It is differentiated automatically."""
        raise NotImplementedError(f"{type(self).__name__} must define log_density(value).")

    def build_log_density(self, value: Expr) -> LogDensity:
        """Override this in place of `log_density` to supply analytic partial derivatives."""
        result = graph.to_number(self.log_density(value))
        return LogDensity(result, [(ONE, result)])

    def get_dependencies(self, value: Expr) -> list[Expr]:
        """The expressions through which a parameter can affect the density."""
        return [expr for _, expr in self.build_log_density(value).partials]
