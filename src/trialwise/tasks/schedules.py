"""Random generators and validation that task schedules share."""

import numpy as np

from trialwise.core.arrays import Floats, Ints
from trialwise.core.errors import TrialwiseError


def draw_interleaved_pairs(
    rng: np.random.Generator, run_count: int, pair_count: int, repeat_count: int
) -> Ints:
    """[run, trial]: pair indices, each `repeat_count` times in a random order."""
    return rng.permuted(np.tile(np.arange(pair_count), (run_count, repeat_count)), axis=1)


def require_probability(name: str, value: float, reason: str = "is a probability") -> None:
    if not 0 <= value <= 1:
        raise TrialwiseError(f"{name} {reason}, so it must be from 0 to 1, not {value}.")


def require_random_walk(low: float, high: float, drift: float) -> None:
    for name, value in (("low", low), ("high", high), ("drift", drift)):
        require_probability(name, value)
    if high <= low:
        raise TrialwiseError(f"high ({high}) must be above low ({low}).")


def draw_reflecting_walks(
    rng: np.random.Generator, shape: tuple[int, int, int], low: float, high: float, drift: float
) -> Floats:
    """[walk, trial, arm]: normal steps of SD `drift` from a uniform start between the bounds."""
    steps, width = rng.normal(0, drift, shape), high - low
    steps[:, 0] = rng.uniform(0, width, (shape[0], shape[2]))
    # Folding a free walk into the range is the same as reflecting it at each step.
    return high - np.abs(steps.cumsum(axis=1) % (2 * width) - width)
