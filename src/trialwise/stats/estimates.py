"""Prepares individual estimates for two-stage tests: the link transform and the bound check.

A table of estimates is one with the columns of a per-person fit: `at_bound`, and `NAME_se` for
each parameter.
"""

from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd

from trialwise.core.arrays import Floats
from trialwise.core.errors import DataError, format_list, require_one_of
from trialwise.core.option_syntax import format_option
from trialwise.modeling.links import IDENTITY, Link
from trialwise.models import MODELS
from trialwise.options.fitting import PARAMETER_SCALES
from trialwise.stats import dataframes

type Scale = str | Mapping[str, str]
"""One of `PARAMETER_SCALES`, or each parameter's link by name, as in `fit.settings["links"]`."""

_DIVERGENCE_RATIO = 100  # of a flagged estimate to the median, in absolute values
_RANGE_TOLERANCE = 1e-6


def rescale_estimates(
    table: pd.DataFrame, columns: Iterable[str], scale: Scale
) -> tuple[pd.DataFrame, dict[str, str]]:
    """The table with the estimates among `columns` on `scale`, and the scale of each by name.

    The result has no `at_bound` column, so it is never transformed twice.
    """
    if isinstance(scale, str):
        require_one_of("scale", scale, PARAMETER_SCALES)
    if "at_bound" not in getattr(table, "columns", ()):
        return table, {}
    rescaled, scales = table.drop(columns="at_bound"), {}
    for requested in columns:
        name = str(dataframes.get_column(table, requested).name)
        if not _is_estimate(table, name):
            continue
        if problem := describe_unresolved(table, name, scale):
            raise DataError(problem)
        scales[requested] = "natural"
        if scale != "natural":
            values = dataframes.read_numbers(table, name)
            scales[requested] = _find_link(name, values, scale)
            rescaled[name] = apply_link(values, scales[requested])
    return rescaled, scales


def apply_link(values: "pd.Series[float]", link_name: str) -> Floats:
    link = Link.from_name(link_name)
    return link.forward(link.clip(values))


def describe_unresolved(table: pd.DataFrame, name: str, scale: Scale) -> str:
    """Why the estimates in the column `name` cannot be tested on `scale`; empty if they can."""
    values, is_flagged = dataframes.read_numbers(table, name), _find_unresolved(table, name)
    if scale == "natural":
        # The papers' tests include rates of 0 or 1 and values at a finite bound.
        is_flagged &= values.abs() > max(1, _DIVERGENCE_RATIO * values.abs().median())
    if not is_flagged.any():
        return ""
    ids = dataframes.get_participant_ids(table)
    examples = "" if ids is None else f" (participant {format_list(ids[is_flagged].unique(), 3)})"
    remedy = (
        "Fit by MAP with the default priors and bounds, or test"
        if "log_posterior" in table
        else f"Fit by MAP ({format_option('method', 'map')}), or test"
    )
    return (
        f"{is_flagged.sum()} of {values.count()} estimates of {name} are at a bound or on a ridge"
        f"{examples}, so their values are arbitrary and would decide a test. Excluding those "
        f"participants would bias it. {remedy} inside the hierarchy with a formula."
    )


def label_on_scale(name: str, scale: str) -> str:
    """Such as "log beta". `scale` is a value from `rescale_estimates`."""
    return name if scale in (IDENTITY.name, "natural") else f"{scale} {name}"


def _find_error_columns(table: pd.DataFrame, name: str) -> list[str]:
    """A parameter that a within-subject factor splits has one for each level."""
    errors = [column for column in map(str, table.columns) if column.endswith("_se")]
    return [c for c in errors if c == f"{name}_se" or c.startswith(f"{name}[")]


def _is_estimate(table: pd.DataFrame, name: str) -> bool:
    if any(str(column).endswith("_se") for column in table.columns):
        return bool(_find_error_columns(table, name))
    return bool(_find_built_in_links(name))


def _read_flag(table: pd.DataFrame, name: str) -> "pd.Series[bool]":
    cells = table.get(name, pd.Series(False, table.index))
    return cells.astype("str").str.casefold().isin(["true", "1", "1.0"])


def _find_unresolved(table: pd.DataFrame, name: str) -> "pd.Series[bool]":
    """`at_bound` and `on_ridge` flag a participant; a blank standard error, the parameter."""
    values = dataframes.read_numbers(table, name)
    at_bound, on_ridge = _read_flag(table, "at_bound"), _read_flag(table, "on_ridge")
    is_flagged = at_bound | on_ridge
    if "log_posterior" in table:
        # A MAP estimate on a ridge lies near the prior's mode, so it is not flagged.
        is_extreme = np.minimum(values.abs(), (1 - values).abs()) < _RANGE_TOLERANCE
        is_flagged = at_bound & (~on_ridge | is_extreme)
    if errors := _find_error_columns(table, name):
        is_estimated = table.reindex(columns=[c.removesuffix("_se") for c in errors]).notna()
        is_flagged &= (table[errors].isna() & is_estimated.to_numpy()).any(axis=1)
    return is_flagged & values.notna()


def _find_built_in_links(parameter: str) -> set[str]:
    return {m.declared[parameter].link.name for m in MODELS.values() if parameter in m.declared}


def _find_link(name: str, values: "pd.Series[float]", scale: Scale) -> str:
    parameter = name.partition("[")[0]  # an identifier, before any level
    if isinstance(scale, str):
        candidates = _find_built_in_links(parameter)
    else:
        candidates = {scale[parameter]} if parameter in scale else set()
    if len(candidates) == 1:
        link = Link.from_name(candidates.pop())
        if values.dropna().between(link.low, link.high).all():
            return link.name
    raise DataError(
        f"The link of {name} is unknown. Test the participants.csv in its fit's own folder, or in "
        "Python pass scale=fit.settings['links']. To test the values as they are, use "
        f"{format_option('scale', 'natural')}."
    )
