"""Formats a table for the page: rounded, with each interval in one column."""

import re
from typing import Any

import pandas as pd

from trialwise.report.formatting import (
    format_bayes_factor,
    format_number,
    format_p_digits,
    format_range,
)

MAX_ROWS = 60
_P_COLUMN_PATTERN = re.compile(r"(^|_)p($|_corrected|_fwe|_in_region)")
_INTERVAL_HEADINGS = {
    "hdi_": "95% HDI",
    "natural_": "Natural 95% HDI",
    "link_": "Link-scale 95% HDI",
    "ci_": "95% CI",
}
_HEADINGS = {
    **{name: name for name in ("n", "p", "r", "t", "x", "y", "z", "df")},
    **{name: name.upper() for name in ("f", "sd", "se", "rmse")},
    "bayes_factor": "Bayes factor",
    "cohens_d": "Cohen's d",
    "ess_bulk": "Bulk ESS",
    "hedges_g": "Hedges' g",
    "link_mean": "Link-scale mean",
    "natural": "Natural difference",
    "p_corrected": "Corrected p",
    "p_in_region": "Corrected in region",
    "p_fwe": "Cluster p, FWE",
    "peak_p_fwe": "Peak p, FWE",
    "peak_z": "Peak Z",
    "r_hat": "R-hat",
}


def _format_heading(name: str) -> str:
    """A `name` with a capital or a trailing space is returned unchanged."""
    return _HEADINGS.get(name) or (
        name.replace("_", " ").capitalize() if re.fullmatch(r"[a-z_]+( [a-z]+)*", name) else name
    )


def _format_cells(name: str, values: pd.Series) -> list[str]:
    non_missing = values.dropna()
    is_number = pd.api.types.is_numeric_dtype(values) and not pd.api.types.is_bool_dtype(values)
    is_integer = is_number and bool((non_missing % 1 == 0).all())

    def format_cell(value: Any) -> str:
        if not is_number:
            return ("yes" if value else "no") if pd.api.types.is_bool(value) else str(value)
        if _P_COLUMN_PATTERN.search(name):
            return format_p_digits(value)
        if name == "r_hat":
            return f"{value:.3f}"
        return (
            f"{value:,.0f}".replace("-", "\N{MINUS SIGN}") if is_integer else format_number(value)
        )

    return ["" if pd.isna(value) else format_cell(value) for value in values]


def format_table(table: pd.DataFrame) -> dict[str, Any]:
    """The first `MAX_ROWS` rows as JSON-serializable headings and cells."""
    displayed, columns = table.head(MAX_ROWS).dropna(axis=1, how="all"), []
    for name in map(str, displayed.columns):
        heading, prefix = _format_heading(name), name.removesuffix("low")
        if name == "bf_is_bound" or (name.endswith("high") and f"{name[:-4]}low" in displayed):
            continue
        if prefix != name and f"{prefix}high" in displayed:
            limits = zip(displayed[name], displayed[f"{prefix}high"], strict=True)
            heading = _INTERVAL_HEADINGS.get(prefix, "95% interval")
            cells = ["" if pd.isna(low) else format_range(low, high) for low, high in limits]
        elif name == "bayes_factor":
            rows = displayed.to_dict("records")
            cells = ["" if pd.isna(row[name]) else format_bayes_factor(row) for row in rows]
        else:
            cells = _format_cells(name, displayed[name])
        columns.append((heading, pd.api.types.is_numeric_dtype(displayed[name]), cells))
    return {
        "headings": [heading for heading, _, _ in columns],
        "numeric": [is_numeric for _, is_numeric, _ in columns],
        "rows": list(zip(*(cells for _, _, cells in columns), strict=True)),
        "more": len(table) - len(displayed),
    }
