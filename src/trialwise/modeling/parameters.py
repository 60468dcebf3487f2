"""A parameter's range, prior and meaning, declared in one place."""

import math
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np

from trialwise.core.errors import RuleError
from trialwise.modeling.links import IDENTITY, LOG, LOGIT, Link

# By link family. A parameter that declares no prior can have any scale, such as a rate per day or a
# time in milliseconds, so its default must leave the estimate to the data.
_VAGUE_PRIORS: dict[str, dict[str, Any]] = {
    "logit": {"mean_prior": (0, 4), "sd_prior": 2.5},
    "log": {"mean_prior": (0, 7), "sd_prior": 2.5},
    "identity": {"mean_prior": (0, 1000), "sd_prior": 300},
}
_UNIT_SCALE_PRIORS: dict[str, dict[str, Any]] = {
    "logit": {"mean_prior": (0, 3), "sd_prior": 1},
    "log": {"mean_prior": (0, 1), "sd_prior": 1},
    "identity": {"mean_prior": (0, 3), "sd_prior": 1},
}


@dataclass(frozen=True)
class Parameter:
    """`mean_prior` is the mean and SD of a normal prior for the population mean, and `sd_prior`
    the scale of a half-normal prior for the population SD; both are on the link scale.
    Simulation draws participants around `typical` (natural units) with SD `spread` (link scale).
    With a `fixed` value it is not estimated, unless `free_in_fits`: that value is then only the
    default for simulations and likelihoods. With `in_outcome_units`, fits without a population
    bound it to the range of the scaled outcomes.
    """

    link: Link
    meaning: str
    mean_prior: tuple[float, float]
    typical: float
    spread: float
    sd_prior: float = 1
    fixed: float | None = None
    free_in_fits: bool = False
    in_outcome_units: bool = False

    def __post_init__(self) -> None:
        prior_mean, prior_sd = self.mean_prior
        if not (
            math.isfinite(prior_mean) and 0 < prior_sd < math.inf and 0 < self.sd_prior < math.inf
        ):
            raise RuleError(
                f"mean_prior={self.mean_prior} and sd_prior={self.sd_prior} must be finite, "
                "with SDs above 0."
            )
        if not self.link.low < self.typical < self.link.high:
            raise RuleError(f"typical must lie between {self.link.low} and {self.link.high}.")
        fixed, link = self.fixed, self.link
        if fixed is not None and not (math.isfinite(fixed) and link.low <= fixed <= link.high):
            raise RuleError(f"A fixed value must be from {link.low} to {link.high}, not {fixed}.")

    def with_unit_scale_priors(self) -> Parameter:
        """Replace vague default priors, for uses that need plausible values."""
        vague, narrow = _VAGUE_PRIORS[self.link.family], _UNIT_SCALE_PRIORS[self.link.family]
        return replace(self, **{k: narrow[k] for k in vague if getattr(self, k) == vague[k]})


def _create_parameter(link: Link, meaning: str, typical: float, spread: float) -> Parameter:
    return Parameter(link, meaning, typical=typical, spread=spread, **_VAGUE_PRIORS[link.family])


def unit(meaning: str = "", **settings: Any) -> Parameter:
    """A rate or weight between 0 and 1, with a logit link. `Parameter` lists the settings."""
    return replace(_create_parameter(LOGIT, meaning, typical=0.5, spread=1), **settings)


def positive(meaning: str = "", **settings: Any) -> Parameter:
    """A parameter above 0, such as an inverse temperature, with a log link."""
    return replace(_create_parameter(LOG, meaning, typical=3.5, spread=0.4), **settings)


def real(meaning: str = "", **settings: Any) -> Parameter:
    """A parameter of either sign, such as a perseveration bonus."""
    return replace(_create_parameter(IDENTITY, meaning, typical=0.2, spread=0.2), **settings)


def interval(low: float, high: float, meaning: str = "", **settings: Any) -> Parameter:
    """A parameter between `low` and `high`. Either can be infinite, as in `interval(1, math.inf)`.

    Its link is a scaled logit, or a shifted log if one end is infinite.
    """
    if not all(isinstance(end, Real) for end in (low, high)):
        raise RuleError(f"tw.interval takes two numbers, not {low!r} and {high!r}.")
    link = Link(float(low), float(high))
    typical = float(link.inverse(np.zeros(())))
    return replace(_create_parameter(link, meaning, typical=typical, spread=0.5), **settings)
