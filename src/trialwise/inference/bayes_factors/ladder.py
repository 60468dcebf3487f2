"""One effect's Bayes factor from a ladder of umbrella runs, and the choice of the next run.

The rung at `width` has the effect's prior multiplied by that width, so 0 is the null hypothesis.
Rungs are added from 0 upward, each the widest that overlaps the last, until one overlaps
the alternative hypothesis or the factor is known to exceed `BOUND`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np

from trialwise.core.arrays import Floats
from trialwise.inference.bayes_factors.collapsed import EffectLikelihood
from trialwise.inference.bayes_factors.mbar import Mixture, Ratio
from trialwise.inference.design.effect_priors import EffectPrior

MAX_ERROR = 0.05
BOUND = 1000.0
_TARGET_ERROR = 0.9 * MAX_ERROR  # a margin, since the error is itself an estimate
_SD_MULTIPLES = (1, 0.5, 2)  # the prior as set, and the two of the sensitivity columns
_TOLERANCES = np.array([1, 2, 2]) * _TARGET_ERROR
_BOUND_MARGIN = 4  # standard errors
_MIN_OVERLAP = 0.3  # the overlap of two normals 2 SDs apart
_NEW_RUNG_DISCOUNT = 0.6  # for the cost of its warm-up
_MAX_WIDTH = 2.0
_WIDTHS = _MAX_WIDTH * 2 ** (-np.arange(48)[::-1] / 3)


@dataclass(frozen=True)
class Estimate:
    """`next_width` is the rung to add or extend, or None if the estimate is final."""

    factors: Sequence[float]  # under the prior, and priors half and twice as wide
    error: float
    is_bound: bool = False
    next_width: float | None = None


class Ladder:
    """`base` holds draws under the estimation priors, or else those of the encompassing model."""

    def __init__(self, prior: EffectPrior, base: EffectLikelihood, *, is_estimation: bool) -> None:
        self.prior, self.base, self.is_estimation = prior, base, is_estimation
        self.rms_scale = float(np.sqrt(np.mean(base.scale**2))) if prior.is_standardised else 1
        self.rungs: dict[float, EffectLikelihood] = {}
        self.is_connected = False  # whether overlapping rungs reach the alternative

    def get_rung_prior(self, width: float) -> tuple[float, float]:
        """The mean and SD on the link scale."""
        scale = self.rms_scale
        return min(width, 1) * scale * self.prior.mean, width * scale * self.prior.sd

    def add_draws(self, width: float, batch: EffectLikelihood) -> None:
        self.rungs[width] = (
            join_batches([self.rungs[width], batch]) if width in self.rungs else batch
        )

    def estimate(self) -> Estimate:
        mixture, draws = self._pool_draws(include_base=True)
        null = np.zeros(len(draws.score))
        alternatives = [self._integrate_alternative(draws, multiple) for multiple in _SD_MULTIPLES]
        ratios = [mixture.estimate_ratio(alternative, null) for alternative in alternatives]
        factors = [math.exp(min(ratio.log_value, 700)) for ratio in ratios]
        error_ratios = np.array([ratio.error for ratio in ratios]) / _TOLERANCES

        def compute_overlap(width: float, other: Floats) -> float:
            return mixture.compute_overlap(self._integrate_rung(draws, width), other)

        if not self.rungs:
            is_resolved = error_ratios.max() < 1 and _has_ess(mixture, null)
            return Estimate(factors, ratios[0].error, next_width=None if is_resolved else 0.0)
        # Unless adjacent rungs overlap, the estimate is biased and its error underestimated.
        max_width = max(self.rungs)
        if max_width == _MAX_WIDTH or compute_overlap(max_width, alternatives[0]) >= _MIN_OVERLAP:
            self.is_connected = True
        if self.is_connected and error_ratios.max() < 1:
            return Estimate(factors, ratios[0].error)
        if _exceeds_bound(ratios[0] if self.is_connected else self._estimate_lower_bound()):
            return Estimate([BOUND, math.nan, math.nan], math.nan, is_bound=True)
        if not self.is_connected:
            last, wider = (
                self._integrate_rung(draws, max_width),
                _WIDTHS[max_width < _WIDTHS].tolist(),
            )
            overlapping = (w for w in wider[::-1] if compute_overlap(w, last) >= _MIN_OVERLAP)
            return Estimate([math.nan] * 3, math.nan, next_width=next(overlapping, wider[0]))
        width = self._select_rung(mixture, draws, ratios[int(error_ratios.argmax())])
        return Estimate(factors, ratios[0].error, next_width=width)

    def _select_rung(self, mixture: Mixture, draws: EffectLikelihood, ratio: Ratio) -> float:
        """The width at which another draw reduces the variance of `ratio` most."""
        times = ratio.autocorrelation_times
        gains = dict.fromkeys(_WIDTHS[::-2].tolist(), np.median(times) * _NEW_RUNG_DISCOUNT)
        gains |= dict(zip(self.rungs, times[1:], strict=True))
        for width in gains:
            log_density = self._integrate_rung(draws, width)
            gains[width] *= mixture.compute_variance(ratio.influence, log_density)
        return max(gains, key=gains.__getitem__)

    def _estimate_lower_bound(self) -> Ratio:
        """The ratio with the alternative's density truncated at a multiple of the widest rung's."""
        mixture, draws = self._pool_draws(include_base=False)
        max_width = max(self.rungs)
        log_ratios = self._integrate_alternative(self.rungs[max_width], 1)
        log_cutoff = np.quantile(
            log_ratios - self._integrate_rung(self.rungs[max_width], max_width), 0.98
        )
        truncated = np.minimum(
            self._integrate_alternative(draws, 1),
            self._integrate_rung(draws, max_width) + log_cutoff,
        )
        return mixture.estimate_ratio(truncated, np.zeros(len(truncated)))

    def _pool_draws(self, *, include_base: bool) -> tuple[Mixture, EffectLikelihood]:
        runs = [self.base] * include_base + list(self.rungs.values())
        draws = EffectLikelihood(
            *(np.concatenate([getattr(run, f.name).ravel() for run in runs]) for f in _FIELDS)
        )
        base = draws.log_estimation if self.is_estimation else draws.log_encompassing
        densities = [base] * include_base + [self._integrate_rung(draws, w) for w in self.rungs]
        return Mixture(np.array(densities), [run.score.shape for run in runs]), draws

    def _integrate_rung(self, draws: EffectLikelihood, width: float) -> Floats:
        return draws.integrate(*self.get_rung_prior(width))

    def _integrate_alternative(self, draws: EffectLikelihood, sd_multiple: float) -> Floats:
        scale = draws.scale if self.prior.is_standardised else 1.0
        return draws.integrate(scale * self.prior.mean, scale * self.prior.sd * sd_multiple)


_FIELDS = fields(EffectLikelihood)


def join_batches(batches: Sequence[EffectLikelihood]) -> EffectLikelihood:
    """Concatenate consecutive batches of the same chains."""
    return EffectLikelihood(*(np.hstack([getattr(b, f.name) for b in batches]) for f in _FIELDS))


def _has_ess(mixture: Mixture, null: Floats) -> bool:
    """Whether ESS > 100. If a few draws dominate both hypotheses, the error is underestimated."""
    return bool(np.square(mixture.reweight(null)[1]).sum() < 1 / 100)


def _exceeds_bound(ratio: Ratio) -> bool:
    return ratio.log_value - _BOUND_MARGIN * ratio.error > math.log(BOUND)
