"""The multistate Bennett acceptance ratio (MBAR), which is bridge sampling among many densities."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trialwise.core.arrays import Floats, log_sum_exp
from trialwise.inference import diagnostics


@dataclass(frozen=True)
class Ratio:
    """A ratio of two normalising constants."""

    log_value: float
    error: float  # the standard error of `log_value`
    influence: Floats  # each draw's first-order contribution to `log_value`
    autocorrelation_times: Floats  # of `influence`, in each run


class Mixture:
    """The pooled draws of several runs, as an importance sample for any density that they cover.

    `log_densities[k]` is run k's unnormalised density at every draw, with the runs' draws flattened
    in order, and `shapes[k]` is its (chains, draws).
    """

    def __init__(self, log_densities: Floats, shapes: Sequence[tuple[int, ...]]) -> None:
        self.shapes, self.counts = shapes, np.prod(shapes, axis=1)
        self.bounds = np.cumsum(self.counts)[:-1]
        shifted = log_densities - self._solve_log_constants(log_densities)[:, None]
        self.log_density = log_sum_exp(shifted + np.log(self.counts)[:, None], axis=0)
        self.weights = np.exp(shifted - self.log_density)

    def _solve_log_constants(self, log_densities: Floats) -> Floats:
        """Minimise MBAR's convex objective, with the first run's constant held at 1."""
        if len(self.counts) == 1:
            return np.zeros(1)
        from scipy.optimize import minimize

        relative, counts = log_densities - log_densities[0], self.counts
        medians = np.array([np.median(run, axis=1) for run in np.split(relative, self.bounds, 1)])
        start = (medians[0] + np.diag(medians)) / 2
        relative += (np.log(counts) - start)[:, None]
        relative -= relative.max(axis=0)

        def compute_responsibilities(offsets: Floats) -> tuple[Floats, Floats]:
            terms = relative - np.append(0, offsets)[:, None]
            total = log_sum_exp(terms, axis=0)
            return total, np.exp(terms[1:] - total)

        def compute_objective(offsets: Floats) -> tuple[float, Floats]:
            total, responsibilities = compute_responsibilities(offsets)
            return float(total.sum() + counts[1:] @ offsets), counts[1:] - responsibilities.sum(
                axis=1
            )

        def compute_hessian(offsets: Floats) -> Floats:
            responsibilities = compute_responsibilities(offsets)[1]
            return (
                np.diag(responsibilities.sum(axis=1) + 1e-6) - responsibilities @ responsibilities.T
            )

        solution = minimize(
            compute_objective,
            np.zeros(len(counts) - 1),
            method="trust-exact",
            jac=True,
            hess=compute_hessian,
            options={"gtol": 1e-3},
        )
        log_constants: Floats = start + np.append(0, solution.x)
        return log_constants

    def reweight(self, log_density: Floats) -> tuple[float, Floats]:
        """A density's log normalising constant, and its weights, which sum to 1."""
        log_weights = log_density - self.log_density
        log_constant = float(log_sum_exp(log_weights[None])[0])
        return log_constant, np.exp(log_weights - log_constant)

    def compute_overlap(self, first: Floats, second: Floats) -> float:
        """1 minus the total variation distance between two log densities."""
        return float(np.minimum(self.reweight(first)[1], self.reweight(second)[1]).sum())

    def estimate_ratio(self, numerator: Floats, denominator: Floats) -> Ratio:
        """The error includes estimated constants, autocorrelation and between-chain variance."""
        (log_numerator, numerator_weights), (log_denominator, denominator_weights) = map(
            self.reweight, (numerator, denominator)
        )
        influence = numerator_weights - denominator_weights
        weights, counts = self.weights[1:], self.counts[1:]
        jacobian = (1 + 1e-9) * np.eye(len(counts)) - weights @ weights.T * counts
        influence += np.linalg.solve(jacobian.T, weights @ influence * counts) @ weights
        runs = np.split(influence, self.bounds)
        times = np.array(list(map(_estimate_autocorrelation_time, runs, self.shapes, strict=True)))
        variance = np.sum([run.var(ddof=1) for run in runs] * self.counts * times)
        return Ratio(log_numerator - log_denominator, float(np.sqrt(variance)), influence, times)

    def compute_variance(self, values: Floats, log_density: Floats) -> float:
        """The variance of `values` under `log_density`."""
        weights = self.reweight(log_density)[1]
        return float(weights @ (values - weights @ values) ** 2)


def _estimate_autocorrelation_time(values: Floats, shape: tuple[int, ...]) -> float:
    """At least 1, and large where the chains disagree."""
    if not (value_range := np.ptp(values)) > 0:
        return 1.0
    split_chains = diagnostics.split_chains(
        ((values - values.min()) / value_range).reshape(1, *shape)
    )
    return max(1.0, float(values.size / diagnostics.compute_split_ess(split_chains)[0]))
