"""The effects that a plan implies: differences between groups and levels, and slopes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from trialwise.core.arrays import Floats
from trialwise.inference.design.matrices import WITHIN_SUFFIX, ColumnFactor
from trialwise.inference.design.plan import Plan

_MAX_LEVELS_FOR_ALL_PAIRS = 5


@dataclass(frozen=True)
class Contrast:
    """`weights` and `base` are [population, K]. `base` is the natural-scale baseline.

    `label` is for display only: levels may contain any text, so code reads the other fields.
    `levels` is the pair that a difference subtracts, and is None for a slope or an interaction.
    `at` has each other factor and the level at which the effect holds.
    """

    parameter: str
    term: str
    label: str
    weights: Floats
    base: Floats | None
    group: str | None = None
    is_slope: bool = False
    levels: tuple[str, str] | None = None
    at: tuple[tuple[str, str], ...] = ()

    def evaluate(self, populations: Sequence[Floats], weights: Floats | None = None) -> Floats:
        weights = self.weights if weights is None else weights
        coefficient_count = weights.shape[1]
        return np.sum(
            [p[..., :coefficient_count] @ w for p, w in zip(populations, weights, strict=True)],
            axis=0,
        )

    def compute_prior(self, plan: Plan) -> tuple[float, float]:
        mean = (self.weights * plan.hierarchical_prior.prior_mean).sum()
        return float(mean), float(np.linalg.norm(self.weights * plan.hierarchical_prior.prior_sd))


def build_contrasts(plan: Plan) -> list[Contrast]:
    groups, contrasts = list(plan.members), []
    selectors = np.eye(len(groups))[:, :, None]
    for parameter in plan.designs:
        intercept = np.eye(len(plan.columns))[plan.get_column_indices(parameter)[0]]
        population_contrasts = list(_iterate_population_contrasts(plan, parameter, intercept))
        ordered_groups = (
            plan.variables.order_levels(pd.Series(groups, name=plan.request.by))
            if plan.labels is not None
            else []
        )
        for first, second in _list_level_pairs(ordered_groups):
            first_selector, second_selector = (
                selectors[groups.index(first)],
                selectors[groups.index(second)],
            )
            term, label = str(plan.request.by), f"{second} - {first}"
            factors = [p for column in plan.designs[parameter].columns for p in column if p.level]
            weights, base = (
                (second_selector - first_selector) * intercept,
                first_selector * intercept,
            )
            at = _get_reference_levels(factors)
            fields: dict[str, Any] = {"levels": (second, first), "at": at}
            contrasts.append(
                Contrast(parameter, term, label + _format_at(at), weights, base, **fields)
            )
            for c in population_contrasts:
                term_and_label = f"{term}:{c.term}", f"({label}) x ({c.label})"
                contrasts.append(
                    Contrast(
                        parameter,
                        *term_and_label,
                        (second_selector - first_selector) * c.weights,
                        None,
                    )
                )
        for group, selector in zip(groups, selectors, strict=True):
            for c in population_contrasts:
                group_base = None if c.base is None else selector * c.base
                contrasts.append(
                    replace(c, weights=selector * c.weights, base=group_base, group=group)
                )
    return contrasts


def _list_level_pairs(levels: Sequence[str]) -> list[tuple[str, str]]:
    pairs = list(combinations(levels, 2))
    return pairs if len(levels) <= _MAX_LEVELS_FOR_ALL_PAIRS else pairs[: len(levels) - 1]


def _iterate_population_contrasts(
    plan: Plan, parameter: str, intercept: Floats
) -> Iterator[Contrast]:
    """The contrasts within one population, with weights of shape [K]."""
    columns, identity = plan.designs[parameter].columns, np.eye(len(plan.columns))
    rows = identity[plan.get_column_indices(parameter)]
    main_effects = {
        (c[0].variable.name, c[0].level): r
        for c, r in zip(columns, rows, strict=True)
        if len(c) == 1
    }
    for column, row in list(zip(columns, rows, strict=True))[1:]:
        if not plan.is_reported(parameter, column):
            continue
        names = [part.variable.name for part in column]
        # With an interaction, this is a simple effect at the other factors' reference levels.
        interactions = [c for c in columns if set(names) < {part.variable.name for part in c}]
        at = _get_reference_levels(
            [p for c in interactions for p in c if p.level and p.variable.name not in names]
        )
        suffix = _format_at(at)
        if len(column) > 1:
            label = " x ".join(f"({_format_term(part)})" for part in column)
            yield Contrast(parameter, ":".join(names), label + suffix, row, None, at=at)
        elif not (part := column[0]).level:
            label = _format_term(part) + suffix
            is_slope = not interactions and not names[0].endswith(WITHIN_SUFFIX)
            yield Contrast(parameter, names[0], label, row, intercept, is_slope=is_slope, at=at)
        else:
            for first in (a for a, b in _list_level_pairs(part.variable.levels) if b == part.level):
                first_row = main_effects.get((names[0], first), 0 * row)
                label, pair = f"{part.level} - {first}{suffix}", (part.level, first)
                weights, base = row - first_row, intercept + first_row
                yield Contrast(parameter, names[0], label, weights, base, levels=pair, at=at)


def _format_term(part: ColumnFactor) -> str:
    if not part.level:
        return "+1 SD"
    return f"{part.level} - {part.variable.levels[0]}" if part.is_contrast else f"in {part.level}"


def _get_reference_levels(factors: Sequence[ColumnFactor]) -> tuple[tuple[str, str], ...]:
    return tuple({part.variable.name: part.variable.levels[0] for part in factors}.items())


def _format_at(at: Sequence[tuple[str, str]]) -> str:
    return f", at {', '.join(level for _, level in at)}" if at else ""
