"""Finite mixtures, which also give lapses and contaminants."""

import math
from collections.abc import Sequence
from typing import Any

from trialwise.compiler import functions, vectors
from trialwise.compiler.graph import TRUE, Expr
from trialwise.compiler.likelihood import LogDensity
from trialwise.core.errors import RuleError
from trialwise.distributions.base import Distribution, RandomSource, Support
from trialwise.distributions.categorical import Categorical


class Mixture(Distribution):
    """A draw from one of `components`, selected in proportion to `weights`."""

    def __init__(self, components: Sequence[Distribution], weights: Any) -> None:
        if not all(isinstance(component, Distribution) for component in components):
            raise RuleError("tw.Mixture takes a list of distributions, and then their weights.")
        if not vectors.is_vector(weights) or not 2 <= len(components) == len(weights):
            raise RuleError("tw.Mixture needs two or more components, and a weight for each.")
        self.components = components
        self.weights = list(vectors.vector(weights) / functions.sum(weights))
        self.support = _merge_supports([component.support for component in components])

    def sample(self, random: RandomSource) -> Any:
        index = Categorical(probabilities=self.weights).sample(random)
        return vectors.vector(component.sample(random) for component in self.components)[index]

    def build_log_density(self, value: Expr) -> LogDensity:
        densities = [component.build_log_density(value) for component in self.components]
        log_values = [
            self._is_in_support(component, value).select(density.value, -math.inf)
            for component, density in zip(self.components, densities, strict=True)
        ]
        log_terms = [functions.log(w) + x for w, x in zip(self.weights, log_values, strict=True)]
        largest = functions.max(log_terms)
        shift = (largest == -math.inf).select(0, largest)
        total = functions.max(1, functions.sum(functions.exp(x - shift) for x in log_terms))
        partials = []
        for weight, log_value, density in zip(self.weights, log_values, densities, strict=True):
            ratio = functions.exp(log_value - shift) * (1 / total)
            responsibility = weight * ratio
            partials.append((ratio, weight))
            # Outside a component's support its tangent can be NaN, so it is masked, not scaled.
            is_active = responsibility > 0
            partials += [
                (is_active.select(responsibility * factor, 0), is_active.select(expr, 0))
                for factor, expr in density.partials
            ]
        return LogDensity(largest + functions.log(total), partials)

    def get_dependencies(self, value: Expr) -> list[Expr]:
        return [*self.weights, *(e for c in self.components for e in c.get_dependencies(value))]

    def _is_in_support(self, component: Distribution, value: Expr) -> Expr:
        if self.support.is_discrete or component.support == self.support:
            return TRUE
        return component.support.contains(value)


def _merge_supports(supports: Sequence[Support]) -> Support:
    if len({support.category_count for support in supports}) > 1:
        raise RuleError(
            "The components of tw.Mixture must all be continuous, or all have the same options."
        )
    if supports[0].is_discrete:
        return supports[0]
    low, high = min(s.low for s in supports), max(s.high for s in supports)
    includes_ends = any(not s.is_open and (s.low == low or s.high == high) for s in supports)
    return Support(low, high, is_open=not includes_ends)
