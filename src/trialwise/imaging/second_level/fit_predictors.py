"""A fit's per-participant estimates, as predictors of images."""

import re
from collections.abc import Container, Iterable

import pandas as pd

from trialwise.core.errors import DataError
from trialwise.data.raw_table import normalize_name
from trialwise.inference.design.formulas import list_formula_columns, parse_right_hand_side
from trialwise.inference.results import Fit
from trialwise.stats.estimates import apply_link, describe_unresolved, label_on_scale


def get_parameter_links(fit: Fit) -> dict[str, str]:
    """The link of each parameter column of `fit.participants`: one per within-subject level."""
    return {
        column: link
        for name, link in fit.settings["links"].items()
        for column in map(str, fit.participants)
        if re.fullmatch(rf"{re.escape(name)}(\[.*\])?", column)
    }


def find_formula_names(formula: str) -> set[str]:
    return set(map(normalize_name, list_formula_columns(formula or None)))


def _find_variables(formula: str) -> list[str]:
    return parse_right_hand_side(formula.rpartition("~")[2], formula, "group + age").variables


def find_function_arguments(formula: str, functions: Container[str] | None = None) -> set[str]:
    """The simplified columns that the formula passes to one of `functions` (default: any)."""
    calls = zip(_find_variables(formula), list_formula_columns(formula), strict=True)
    return {
        normalize_name(column)
        for variable, column in calls
        if variable != column and (functions is None or variable.partition("(")[0] in functions)
    }


def convert_estimates(
    table: pd.DataFrame,
    fit: Fit,
    participants: Iterable[str],
    formula: str,
    scale: str,
) -> tuple[pd.DataFrame, list[str]]:
    """The table with the estimates in `formula` converted to `scale`, and a notice for each.

    Only `participants` are checked for bounds.
    """
    formula_names, notices = find_formula_names(formula), []
    # These functions take natural-scale values.
    arguments = find_function_arguments(formula, ("log", "sqrt"))
    estimates = fit.participants[fit.participants.index.isin(list(participants))].reset_index()
    for column, link in get_parameter_links(fit).items():
        if normalize_name(column) not in formula_names:
            continue
        if "at_bound" in estimates and (message := describe_unresolved(estimates, column, scale)):
            raise DataError(message)
        label = label_on_scale(column, link)
        if scale == "link" and label != column and normalize_name(column) not in arguments:
            table = table.assign(**{column: apply_link(table[column], link)})
            notices.append(f"{column} is on its link scale, so its slope is per unit of {label}.")
    return table, notices
