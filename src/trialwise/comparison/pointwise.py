"""WAIC and PSIS-LOO for each observation, streaming over the log-likelihood matrix."""

import math
from collections.abc import Generator

import numpy as np
from numpy.typing import NDArray

from trialwise.compiler.kernel import Kernel
from trialwise.core.arrays import Floats, log_sum_exp
from trialwise.data.trials import Trials
from trialwise.execution.threads import Job, Progress, WorkerPool
from trialwise.modeling.binding import BoundModel
from trialwise.modeling.model import Model
from trialwise.stats import psis

_VALUES_PER_CHUNK = 4_000_000
_ROWS_PER_PASS = 64  # few enough to stay in the processor's cache


class ElpdAccumulator:
    """Running sums over draws and, for LOO, each observation's lowest log-likelihoods."""

    def __init__(self, observation_count: int, draw_count: int, *, loo: bool) -> None:
        self.draw_count, self.added_count = draw_count, 0
        self.mean, self.squared_deviations = np.zeros((2, observation_count))
        self.log_likelihood_sum, self.log_weight_sum = np.full((2, observation_count), -np.inf)
        self.tail = np.empty((observation_count, (psis.compute_tail_length(draw_count) + 1) * loo))

    def add(self, log_likelihood: Floats) -> None:
        """[observation, draw]. The first call needs more draws than the tail is long."""
        count, tail_size = log_likelihood.shape[1], self.tail.shape[1]
        for first in range(0, len(log_likelihood), _ROWS_PER_PASS):
            rows = slice(first, first + _ROWS_PER_PASS)
            part = np.ascontiguousarray(log_likelihood[rows])
            self.log_likelihood_sum[rows] = np.logaddexp(
                self.log_likelihood_sum[rows], log_sum_exp(part)
            )
            mean = part.mean(axis=1)
            centred, delta = part - mean[:, None], mean - self.mean[rows]
            fraction = count / (self.added_count + count)
            self.squared_deviations[rows] += (
                np.einsum("od,od->o", centred, centred) + delta**2 * self.added_count * fraction
            )
            self.mean[rows] += delta * fraction
            if tail_size:
                part = np.partition(
                    np.hstack([self.tail[rows], part]) if self.added_count else part, tail_size - 1
                )
                self.tail[rows] = part[:, :tail_size]
                self.log_weight_sum[rows] = np.logaddexp(
                    self.log_weight_sum[rows], log_sum_exp(-part[:, tail_size:])
                )
        self.added_count += count

    def compute_estimates(self) -> dict[str, Floats]:
        lpd, p_waic = (
            self.log_likelihood_sum - math.log(self.draw_count),
            self.squared_deviations / (self.draw_count - 1),
        )
        estimates = {"elpd_waic": lpd - p_waic, "p_waic": p_waic}
        if self.tail.shape[1]:
            log_ratios = np.sort(-self.tail)
            cutoff, tail = log_ratios[:, 0], log_ratios[:, 1:]
            chunks = [
                slice(k, k + 8 * _ROWS_PER_PASS)
                for k in range(0, len(log_ratios), 8 * _ROWS_PER_PASS)
            ]
            fitted = [psis.psis_smooth_tail(tail[rows], cutoff[rows]) for rows in chunks]
            smoothed, k = (np.concatenate(parts) for parts in zip(*fitted, strict=True))
            # Outside the tail, a weight times its likelihood is 1.
            log_numerator = np.logaddexp(
                math.log(self.draw_count - tail.shape[1]), log_sum_exp(smoothed - tail)
            )
            elpd = log_numerator - np.logaddexp(
                np.logaddexp(self.log_weight_sum, cutoff), log_sum_exp(smoothed)
            )
            estimates |= {"elpd_loo": elpd, "p_loo": lpd - elpd, "pareto_k": k}
        return estimates


def compute_pointwise_elpd(
    model: Model,
    trials: Trials,
    participant_draws: NDArray[np.float32],
    workers: int | None,
    progress: Progress,
    *,
    loo: bool,
) -> dict[str, Floats]:
    """Per trial. `participant_draws` is [parameter, draw, participant], in natural units."""
    bound_model = BoundModel(model, trials, linked=False)
    kernel = bound_model.compile_trial_outputs([bound_model.trace.log_likelihood])
    estimates: dict[str, Floats] = {}
    finished: list[int] = []

    def run_block(block: int) -> Job:
        for name, values in (
            yield from _score_block(kernel, block, participant_draws, loo=loo)
        ).items():
            estimates.setdefault(name, np.empty(len(trials)))[
                kernel.layout.get_block_rows(block)[0]
            ] = values
        finished.append(block)

    blocks = kernel.layout.block_count
    with WorkerPool(workers) as pool:
        pool.run(
            map(run_block, range(blocks)),
            lambda: progress("Scoring trials", len(finished) / blocks),
        )
    return estimates


def _score_block(
    kernel: Kernel, block: int, participant_draws: NDArray[np.float32], *, loo: bool
) -> Generator[None, None, dict[str, Floats]]:
    layout, draw_count = kernel.layout, participant_draws.shape[1]
    lane_participants = np.resize(
        np.argsort(layout.participant_lanes)[block * layout.lane_count :][: layout.lane_count],
        layout.lane_count,
    )
    values, row_indices = (
        participant_draws[:, :, lane_participants].swapaxes(0, 1),
        layout.get_block_rows(block)[1],
    )
    accumulator = ElpdAccumulator(int(row_indices.max()) + 1, draw_count, loo=loo)
    chunk_count = min(
        draw_count * (row_indices.max() + 1) // _VALUES_PER_CHUNK + 1,
        draw_count // (accumulator.tail.shape[1] + 2),
    )
    for chunk in np.array_split(values, chunk_count):
        accumulator.add(kernel.compute_block_outputs(block, chunk).T[: row_indices.max() + 1])
        yield
    return {name: values[row_indices] for name, values in accumulator.compute_estimates().items()}
