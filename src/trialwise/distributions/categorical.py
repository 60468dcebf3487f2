"""Distributions over options: categorical and Bernoulli."""

from itertools import accumulate
from typing import Any

from trialwise.compiler import functions, graph, vectors
from trialwise.compiler.graph import ONE, ZERO, Expr, where
from trialwise.compiler.likelihood import LogDensity
from trialwise.core.errors import RuleError
from trialwise.distributions.base import Distribution, RandomSource, Support


class Categorical(Distribution):
    """One of several options, by the softmax of `logits` or in proportion to `probabilities`."""

    def __init__(self, logits: Any = None, *, probabilities: Any = None) -> None:
        if (logits is None) == (probabilities is None):
            raise RuleError("tw.Categorical takes either logits or probabilities.")
        self.has_logits = probabilities is None
        entries = logits if self.has_logits else probabilities
        if not vectors.is_vector(entries) or len(entries) < 2:
            raise RuleError("tw.Categorical needs a vector with an entry for each option.")
        self.entries = [graph.to_number(entry) for entry in entries]
        self.support = Support(1, len(self.entries), is_discrete=True)

    def sample(self, random: RandomSource) -> Expr:
        weights = vectors.vector(self.entries)
        if self.has_logits:
            weights = functions.exp(weights - functions.max(self.entries))
        *thresholds, total = accumulate(weights)
        uniform = random.draw_uniform()
        # The last term propagates NaN, which would otherwise select the first option.
        return graph.add_all(uniform * total >= x for x in thresholds) + (total - total)

    def build_log_density(self, value: Expr) -> LogDensity:
        if not self.has_logits:
            probability = vectors.vector(self.entries)[value] / graph.add_all(self.entries)
            return LogDensity(functions.log(probability), [(1 / probability, probability)])
        if len(self.entries) == 2:
            return _build_logistic(graph.subtract_simplified(*self.entries), value == 0)
        return _build_softmax(self.entries, value)

    def get_dependencies(self, value: Expr) -> list[Expr]:
        if not self.has_logits:
            return self.entries
        # The softmax is invariant to a term that all logits share.
        return [graph.subtract_simplified(x, self.entries[0]) for x in self.entries[1:]]


class Bernoulli(Categorical):
    """1 with the given `logit` or `probability`, and otherwise 0. For a choice, 1 is option 2."""

    def __init__(self, logit: Any = None, *, probability: Any = None) -> None:
        if (logit is None) == (probability is None):
            raise RuleError("tw.Bernoulli takes either a logit or a probability.")
        if probability is None:
            super().__init__([0, logit])
        else:
            super().__init__(probabilities=[1 - probability, probability])
        self.support = Support(0, 1, is_discrete=True)


def _build_logistic(logit: Expr, is_success: Expr) -> LogDensity:
    margin = where(is_success, logit, -logit)
    tail = graph.create_node("exp_nonpositive", -abs(logit))
    divisor = 1 + tail
    complement = where(margin < 0, ONE, tail) / divisor
    partials = [(where(is_success, complement, -complement), logit)]
    return LogDensity(functions.min(ZERO, margin), partials, divisor, 2)


def _build_softmax(logits: list[Expr], index: Expr) -> LogDensity:
    largest = functions.max(logits)
    weights = [graph.create_node("exp_nonpositive", logit - largest) for logit in logits]
    divisor = graph.add_all(weights)
    partials = [
        ((index == option) - weight * (1 / divisor), logit)
        for option, (weight, logit) in enumerate(zip(weights, logits, strict=True))
    ]
    return LogDensity(vectors.vector(logits)[index] - largest, partials, divisor, len(logits))
