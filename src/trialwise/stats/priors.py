"""Parses and evaluates priors such as `normal(0, 5)` and `beta(1.1, 1.1)`."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy.special import betaln, gammaln

from trialwise.core.arrays import Floats
from trialwise.core.errors import TrialwiseError, format_list, format_unknown

_MAX_ABS = 1e9
# Each family's arguments, and its support.
_FAMILIES = {
    "normal": (("mean", "sd"), (-math.inf, math.inf)),
    "half-normal": (("sd",), (0, math.inf)),
    "lognormal": (("mean", "sd"), (0, math.inf)),
    "gamma": (("shape", "rate"), (0, math.inf)),
    "beta": (("a", "b"), (0, 1)),
    "uniform": (("low", "high"), (-math.inf, math.inf)),
}


@dataclass(frozen=True)
class Prior:
    family: str
    arguments: tuple[float, ...]

    def __str__(self) -> str:
        arguments = [f"{value:g}" for value in self.arguments]
        if self.family == "gamma":
            arguments[1] = f"rate={arguments[1]}"
        return f"{self.family}({', '.join(arguments)})"

    @property
    def support(self) -> tuple[float, ...]:
        return self.arguments if self.family == "uniform" else _FAMILIES[self.family][1]

    def draw(self, count: int, rng: np.random.Generator) -> Floats:
        a, b = self.arguments[0], self.arguments[-1]
        if self.family == "half-normal":
            return np.abs(rng.normal(0, a, count))
        draws: Floats = getattr(rng, self.family)(a, 1 / b if self.family == "gamma" else b, count)
        return draws

    def log_density(self, x: Floats) -> tuple[Floats, Floats]:
        """The normalised log density within the support, and its derivative."""
        a, b = self.arguments[0], self.arguments[-1]
        match self.family:
            case "normal":
                return -0.5 * (((x - a) / b) ** 2 + math.log(2 * math.pi * b**2)), (a - x) / b**2
            case "half-normal":
                value, derivative = Prior("normal", (0, a)).log_density(x)
                return value + math.log(2), derivative
            case "lognormal":
                value, derivative = Prior("normal", (a, b)).log_density(np.log(x))
                return value - np.log(x), (derivative - 1) / x
            case "gamma":
                return (a - 1) * np.log(x) - b * x + a * math.log(b) - gammaln(a), (a - 1) / x - b
            case "beta":
                value = (a - 1) * np.log(x) + (b - 1) * np.log1p(-x) - betaln(a, b)
                return value, (a - 1) / x - (b - 1) / (1 - x)
        return np.full_like(x, -math.log(b - a)), np.zeros_like(x)


def parse_prior(name: str, text: object) -> Prior:
    def create_error(problem: str) -> TrialwiseError:
        return TrialwiseError(f"The prior '{text}' for {name} {problem}")

    call = re.fullmatch(r"\s*([\w-]+)\s*\((.*)\)\s*", str(text).casefold())
    if not call:
        raise create_error("should look like normal(0, 1).")
    family = {"n": "normal", "halfnormal": "half-normal"}.get(call[1], call[1].replace("_", "-"))
    if family not in _FAMILIES:
        raise TrialwiseError(format_unknown("family of priors", family, _FAMILIES))
    expected, argument_parts = (
        _FAMILIES[family][0],
        [part.rpartition("=") for part in call[2].split(",")],
    )
    keywords = [keyword.strip() for keyword, _, _ in argument_parts]
    try:
        values = [float(number) for _, _, number in argument_parts]
    except ValueError:
        values = []
    if family == "half-normal" and len(values) == 2 and values[0] == 0:
        values, keywords = values[1:], keywords[1:]
    if len(values) != len(expected) or not np.isfinite(values).all():
        raise create_error(f"needs numbers for {format_list(expected)}.")
    positive_arguments = values[-1:] if "normal" in family else values
    if not (values[0] < values[1] if family == "uniform" else min(positive_arguments) > 0):
        raise create_error("has no width, or an argument that must be above 0 is not.")
    if any(value and not 1 / _MAX_ABS <= abs(value) <= _MAX_ABS for value in values):
        raise create_error(
            f"needs numbers that are 0, or of a size from {1 / _MAX_ABS:g} to {_MAX_ABS:g}."
        )
    if family == "gamma" and keywords[1] == "scale":
        keywords[1], values[1] = "rate", 1 / values[1]
    elif family == "gamma" and not keywords[1] and values[1] != 1:
        raise create_error(
            "is ambiguous, since programs differ. Write rate= or scale= before the second."
        )
    if any(
        keyword not in ("", expected_keyword)
        for keyword, expected_keyword in zip(keywords, expected, strict=True)
    ):
        raise create_error(f"takes {format_list(expected)}, in that order.")
    return Prior(family, tuple(values))


class Priors:
    """The user's priors by name. Lookups are recorded, so that a misspelt name is detected."""

    def __init__(self, specifications: Mapping[str, object]) -> None:
        self.by_name = {
            name.strip(): parse_prior(name, text) for name, text in specifications.items()
        }
        self._requested: dict[str, None] = {}

    def find_prior(self, *names: str) -> Prior | None:
        """The prior of the first of these names that has one."""
        self._requested |= dict.fromkeys(names)
        return next((self.by_name[name] for name in names if name in self.by_name), None)

    def get_normal(self, *names: str, default: tuple[float, float]) -> tuple[float, float]:
        prior = self.find_prior(*names) or Prior("normal", default)
        if prior.family != "normal":
            raise TrialwiseError(f"The prior for {names[0]} must be normal(mean, sd), not {prior}.")
        return prior.arguments[0], prior.arguments[1]

    def get_half_normal(self, name: str, default: float) -> float:
        prior = self.find_prior(name) or Prior("half-normal", (default,))
        if prior not in (
            Prior("half-normal", prior.arguments[-1:]),
            Prior("normal", (0, prior.arguments[-1])),
        ):
            raise TrialwiseError(f"The prior for {name} must be half-normal(scale), not {prior}.")
        return prior.arguments[-1]

    def reject_unused(self, hint: str) -> None:
        for name in self.by_name.keys() - self._requested.keys():
            raise TrialwiseError(f"{format_unknown('prior', name, self._requested)} {hint}")
