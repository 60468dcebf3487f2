"""The optimiser's box constraints and initial points, on the link scale."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from trialwise.core.arrays import Floats
from trialwise.core.errors import TrialwiseError, format_unknown
from trialwise.core.option_syntax import format_option
from trialwise.data.trials import Trials
from trialwise.inference.estimators.optimiser import BoxConstraints
from trialwise.modeling.model import Model

Bounds = Mapping[str, Sequence[Any]]  # None is the end of the parameter's range

# In natural units. They replace the ends of each range, which are infinite on the link scale.
_DEFAULT_BOUNDS = {"logit": (1e-9, 1 - 1e-9), "log": (1e-6, 1e6), "identity": (-1e3, 1e3)}
UNBOUNDED_THRESHOLD = 999


def get_outcome_bounds(model: Model, trials: Trials) -> dict[str, tuple[float, float]]:
    """The range of the scaled outcomes and 0, for each estimated parameter in their units."""
    if trials.kind.outcome is None:
        return {}
    outcomes = trials.table[trials.kind.outcome].dropna().to_numpy(float) / trials.outcome_scale
    low, high = float(outcomes.min(initial=0)), float(outcomes.max(initial=0))
    names = [name for name in model.estimated if model.declared[name].in_outcome_units]
    return dict.fromkeys(names, (low, high) if low < high else (0.0, 1.0))


def resolve_natural_bounds(model: Model, bounds: Bounds) -> dict[str, tuple[float, float]]:
    for name in bounds.keys() - model.estimated.keys():
        raise TrialwiseError(format_unknown("estimated parameter", name, model.estimated))
    resolved = {}
    for name in model.estimated:
        link = model.declared[name].link
        requested = bounds.get(name, (link.low, link.high))
        is_pair = np.ndim(requested) == 1 and len(requested) == 2
        if is_pair:
            requested = [
                e if w is None else w for w, e in zip(requested, (link.low, link.high), strict=True)
            ]
        if not is_pair or not link.low <= requested[0] < requested[1] <= link.high:
            raise TrialwiseError(
                f"The bounds of {name} must be a lower and a higher number from {link.low} to "
                f"{link.high}, not {requested}. To hold it constant, use {format_option('fix')}."
            )
        default_low, default_high = sorted(map(link.from_standard, _DEFAULT_BOUNDS[link.family]))
        low, high = requested
        if low == link.low:
            low = min(default_low, (low + high) / 2 if math.isfinite(low) else high - abs(high) / 2)
        if high == link.high:
            high = max(default_high, 2 * low) if math.isinf(high) else default_high
        resolved[name] = float(low), float(high)
    return resolved


def compute_link_bounds(model: Model, bounds: Bounds) -> BoxConstraints:
    limits = resolve_natural_bounds(model, bounds)
    link_limits = [
        model.declared[name].link.forward(np.array(limits[name]))
        for name, parts in model.estimated.items()
        for _ in parts
    ]
    return BoxConstraints(*np.transpose(link_limits))


def generate_initial_points(model: Model, box: BoxConstraints, count: int, seed: int) -> Floats:
    """[start, D], shared by all problems: the typical values, then a Latin hypercube sample."""
    rng, columns = np.random.default_rng(seed), []
    for parameter, low, high in zip(model.parameters.values(), *box, strict=True):
        typical = float(parameter.link.forward(np.array(parameter.typical)))
        centre, half_width = {"logit": (-0.5, 4.5), "log": (typical, 2.5)}.get(
            parameter.link.family, (typical, 4 * parameter.spread)
        )
        half_width = min(half_width, (high - low) / 2)
        centre = np.clip(centre, low + half_width, high - half_width)
        quantiles = (rng.permutation(count - 1) + rng.random(count - 1)) / max(1, count - 1)
        columns.append([np.clip(typical, low, high), *(centre + half_width * (2 * quantiles - 1))])
    return np.transpose(columns)
