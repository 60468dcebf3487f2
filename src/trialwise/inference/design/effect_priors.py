"""The prior under which an effect is tested, and the names by which users set it."""

from collections.abc import Sequence
from dataclasses import dataclass

from trialwise.stats.priors import Priors

STANDARDISED_PREFIX = "effect"


@dataclass(frozen=True)
class EffectPrior:
    """A normal prior on the standardised effect, or else on the link-scale effect."""

    mean: float = 0.0
    sd: float = 1.0
    is_standardised: bool = True

    def __str__(self) -> str:
        return "standardised " * self.is_standardised + f"normal({self.mean:g}, {self.sd:.3g})"


def list_prior_names(parameter: str, coefficient: str) -> Sequence[str]:
    """In order of precedence: the most specific first, and `effect` before `b`."""
    suffixes = [f"_{parameter}", ""]
    if coefficient.startswith("b_"):
        suffixes.insert(0, coefficient.removeprefix("b"))
    return [prefix + suffix for suffix in suffixes for prefix in (STANDARDISED_PREFIX, "b")]


def find_effect_prior(priors: Priors, parameter: str, coefficient: str) -> EffectPrior:
    """An intercept as `coefficient` stands for the differences between `by` groups."""
    names = list_prior_names(parameter, coefficient)
    selected = next((name for name in names if name in priors.by_name), STANDARDISED_PREFIX)
    mean, sd = priors.get_normal(*names, default=(EffectPrior.mean, EffectPrior.sd))
    return EffectPrior(mean, sd, selected.startswith(STANDARDISED_PREFIX))
