"""Link functions, between a parameter's range and the real line, where populations are normal."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from scipy.special import expit, logit

from trialwise.compiler import functions
from trialwise.core.arrays import Floats
from trialwise.core.errors import RuleError, TrialwiseError, format_unknown

type Family = Literal["logit", "log", "identity"]
_STANDARD_RANGES = {"logit": (0, 1), "log": (0, math.inf), "identity": (-math.inf, math.inf)}
_FORWARD: dict[str, Callable[..., Floats]] = {
    "logit": logit,
    "log": np.log,
    "identity": np.positive,
}
_INVERSE: dict[str, Callable[..., Floats]] = {
    "logit": expit,
    "log": np.exp,
    "identity": np.positive,
}


@dataclass(frozen=True)
class Link:
    """An increasing map from the interval (`low`, `high`) to the real line."""

    low: float
    high: float

    def __post_init__(self) -> None:
        if not self.low < self.high:
            raise RuleError(f"An interval needs low below high, not {self.low} and {self.high}.")

    @property
    def family(self) -> Family:
        families: tuple[Family, ...] = ("identity", "log", "logit")
        return families[math.isfinite(self.low) + math.isfinite(self.high)]

    @property
    def name(self) -> str:
        """The family, followed by the interval unless that is the family's standard one."""
        is_standard = (self.low, self.high) == _STANDARD_RANGES[self.family]
        return self.family if is_standard else f"{self.family}({self.low:.15g}, {self.high:.15g})"

    @classmethod
    def from_name(cls, name: str) -> Link:
        if name in _STANDARD_RANGES:
            return cls(*_STANDARD_RANGES[name])
        try:
            return cls(*map(float, name.removesuffix(")").partition("(")[2].split(",")))
        except TypeError, ValueError:
            raise TrialwiseError(format_unknown("link", name, _STANDARD_RANGES)) from None

    @property
    def _affine_map(self) -> tuple[float, float, int]:
        """value = offset + scale * standard_inverse(sign * x)"""
        if self.family == "logit":
            return self.low, self.high - self.low, 1
        if math.isfinite(self.high):
            return self.high, -1, -1
        return self.low if self.family == "log" else 0, 1, 1

    def from_standard(self, values: Any) -> Any:
        """From the family's standard range to this interval."""
        offset, scale, _ = self._affine_map
        return values if (offset, scale) == (0, 1) else offset + scale * values

    def forward(self, values: Floats) -> Floats:
        offset, scale, sign = self._affine_map
        return sign * _FORWARD[self.family]((values - offset) / scale)

    def inverse(self, x: Floats) -> Floats:
        return self.from_standard(_INVERSE[self.family](x if self._affine_map[2] > 0 else -x))

    def traced_inverse(self, x: Any) -> Any:
        """`inverse`, on an expression."""
        function = {"logit": functions.sigmoid, "log": functions.exp}.get(self.family)
        return x if function is None else self.from_standard(function(self._affine_map[2] * x))

    def inverse_derivative(self, x: Floats) -> Floats:
        _, scale, sign = self._affine_map
        if self.family == "logit":
            return scale * expit(x) * expit(-x)
        return np.exp(sign * x) if self.family == "log" else np.ones_like(x)

    def clip(self, values: Any) -> Floats:
        """`values` in float64, moved off an end of the interval that float32 rounded them to."""
        low, high = (
            end + direction * max(1e-38, 3e-8 * abs(end)) if math.isfinite(end) else end
            for end, direction in ((self.low, 1), (self.high, -1))
        )
        return np.clip(np.asarray(values, float), low, high)


LOGIT, LOG, IDENTITY = map(Link.from_name, _STANDARD_RANGES)
