"""The ordered logistic distribution, for Likert ratings and confidence levels."""

from itertools import pairwise
from typing import Any

from trialwise.compiler import functions, graph, vectors
from trialwise.compiler.graph import Expr
from trialwise.compiler.likelihood import LogDensity
from trialwise.core.errors import RuleError
from trialwise.distributions.base import Distribution, RandomSource, Support
from trialwise.distributions.categorical import Bernoulli


class OrderedLogistic(Distribution):
    """The number of increasing `cutpoints` that `location` plus logistic noise exceeds."""

    def __init__(self, location: Any, cutpoints: Any) -> None:
        if not vectors.is_vector(cutpoints):
            raise RuleError("tw.OrderedLogistic needs a vector of increasing cutpoints.")
        self.location, self.cutpoints = graph.to_number(location), list(vectors.vector(cutpoints))
        self.support = Support(1, len(self.cutpoints) + 1, is_discrete=True)

    def sample(self, random: RandomSource) -> Expr:
        uniform = random.draw_uniform()
        latent = self.location + functions.log(uniform / (1 - uniform))
        is_valid = latent == latent
        for lower, upper in pairwise(self.cutpoints):
            is_valid &= lower <= upper
        return is_valid.select(graph.add_all(latent > x for x in self.cutpoints), float("nan"))

    def build_log_density(self, value: Expr) -> LogDensity:
        """sigmoid(a) - sigmoid(b) = sigmoid(a) sigmoid(-b) (1 - exp(b - a)), which is stable."""
        cutpoints = self.cutpoints
        lower = vectors.vector([cutpoints[0], *cutpoints])[value]
        upper = vectors.vector([*cutpoints, cutpoints[-1]])[value]
        has_lower, has_upper = value > 0, value < len(cutpoints)
        factors = [
            Bernoulli(logit).build_log_density(graph.ONE).mask(applies)
            for logit, applies in (
                (self.location - lower, has_lower),
                (upper - self.location, has_upper),
            )
        ]
        width = (has_lower & has_upper).select(functions.log1p(-functions.exp(lower - upper)), 0)
        partials = [(f.is_scored.select(w, 0), x) for f in factors for w, x in f.partials]
        return LogDensity(
            width + graph.add_all(factor.log_numerator for factor in factors),
            [(graph.ONE, width), *partials],
            factors[0].divisor * factors[1].divisor,
            4,
        )
