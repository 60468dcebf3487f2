"""Continuous distributions: normal, gamma, beta and uniform."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any

from trialwise.compiler.functions import exp, lgamma, log, log1p, max, min, sqrt, where
from trialwise.core.errors import RuleError
from trialwise.distributions.base import Distribution, RandomSource, Support

# Each attempt is accepted with a probability above 0.95, so all fail less than once in 10^10.
_REJECTION_ATTEMPT_COUNT = 8
# Draws stay inside an open support, even after rounding to float32.
_MIN_POSITIVE = 1e-30
_MAX_BELOW_ONE = 1 - 1e-7


@dataclass(eq=False)
class Normal(Distribution):
    """The normal distribution."""

    mean: Any
    sd: Any

    def log_density(self, value: Any) -> Any:
        z = (value - self.mean) * (1 / self.sd)
        return -0.5 * z * z - log(self.sd) - 0.5 * math.log(2 * math.pi)

    def sample(self, random: RandomSource) -> Any:
        return self.mean + self.sd * random.draw_normal()


@dataclass(eq=False)
class Gamma(Distribution):
    """The gamma distribution, whose mean is `shape / rate`."""

    shape: Any
    rate: Any
    support = Support(0, math.inf, is_open=True)

    def log_density(self, value: Any) -> Any:
        scaled = self.rate * value
        return self.shape * log(scaled) - scaled - log(value) - lgamma(self.shape)

    def sample(self, random: RandomSource) -> Any:
        return max(_MIN_POSITIVE, exp(_sample_log_gamma(self.shape, random)) / self.rate)


@dataclass(eq=False)
class Beta(Distribution):
    """The beta distribution, whose mean is `a / (a + b)`."""

    a: Any
    b: Any
    support = Support(0, 1, is_open=True)

    def log_density(self, value: Any) -> Any:
        a, b = self.a, self.b
        log_beta = lgamma(a) + lgamma(b) - lgamma(a + b)
        return (a - 1) * log(value) + (b - 1) * log1p(-value) - log_beta

    def sample(self, random: RandomSource) -> Any:
        log_odds = _sample_log_gamma(self.a, random) - _sample_log_gamma(self.b, random)
        return min(_MAX_BELOW_ONE, max(_MIN_POSITIVE, 1 / (1 + exp(-log_odds))))


class Uniform(Distribution):
    """The uniform distribution between two constants, for lapses in a continuous response."""

    def __init__(self, low: float, high: float) -> None:
        if not all(isinstance(x, Real) and math.isfinite(x) for x in (low, high)) or low >= high:
            raise RuleError("tw.Uniform needs two finite constants, with low below high.")
        self.support, self.width = Support(low, high), high - low

    def log_density(self, value: Any) -> float:
        return -math.log(self.width)

    def sample(self, random: RandomSource) -> Any:
        return self.support.low + self.width * random.draw_uniform()


def _sample_log_gamma(shape: Any, random: RandomSource) -> Any:
    """Rejection sampling (Marsaglia and Tsang 2000) at `shape` + 1, unrolled for SIMD lanes."""
    d = shape + 2 / 3
    log_v = 0
    for _ in range(_REJECTION_ATTEMPT_COUNT):
        normal = random.draw_normal()
        proposal = 3 * log1p(normal / sqrt(9 * d))  # NaN below -1, which is then rejected
        log_acceptance = 0.5 * normal * normal + d * (1 - exp(proposal) + proposal)
        log_v = where(log(random.draw_uniform()) < log_acceptance, proposal, log_v)
    return log(d) + log_v + log(random.draw_uniform()) / shape
