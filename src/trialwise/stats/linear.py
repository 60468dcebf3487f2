"""ANCOVA, MANOVA and correlation. `classical` describes the arguments that tests share."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtri, stdtr

from trialwise.core.errors import DataError, format_list
from trialwise.data.options import to_strings
from trialwise.stats import dataframes
from trialwise.stats.classical import (
    Names,
    Row,
    has_residual_variance,
    list_group_pairs,
    tabulate_tests,
)
from trialwise.stats.estimates import Scale


def _build_design(
    table: pd.DataFrame, outcomes: Sequence[str], by: str | None, covariates: Sequence[str]
) -> tuple[Any, Any, dict[str, Any]]:
    """The complete rows' outcomes and design, and the contrast that tests each term."""
    columns = {name: dataframes.read_numbers(table, name) for name in outcomes}
    terms: dict[str, Any] = {} if by is None else {by: dataframes.read_labels(table, by)}
    for name in covariates:
        terms[name] = dataframes.read_covariate(table, name)
    is_complete = np.all(
        [values.notna() for values in (*columns.values(), *terms.values())], axis=0
    )
    if not is_complete.any():
        raise DataError(f"No row has all of {format_list([*columns, *terms])}.")
    if by is not None:
        list_group_pairs(terms[by][is_complete], None)
    blocks = {}
    for name, values in terms.items():
        complete_values = values[is_complete]
        is_numeric = pd.api.types.is_numeric_dtype(complete_values)
        block = (
            (complete_values - complete_values.mean()) / (complete_values.std() or 1)
            if is_numeric
            else pd.get_dummies(complete_values, drop_first=True)
        )
        blocks[name] = pd.DataFrame(block).to_numpy(float)
    design = np.hstack([np.ones((is_complete.sum(), 1)), *blocks.values()])
    column_terms = np.array(["", *(name for name, block in blocks.items() for _ in block.T)])
    if len(design) < design.shape[1] + len(outcomes):
        raise DataError(f"{len(design)} complete rows are too few for this model.")
    if set(blocks) - set(column_terms) or np.linalg.matrix_rank(design) < design.shape[1]:
        raise DataError(
            f"One of {format_list(terms)} is constant, or follows from the others. Remove it."
        )
    y = np.stack([values[is_complete] for values in columns.values()], axis=1)
    return y, design, {name: np.eye(len(column_terms))[column_terms == name] for name in terms}


def ancova(
    table: pd.DataFrame,
    columns: Names,
    by: str = "group",
    covariates: Names = (),
    *,
    each: Names = (),
    correction: str = "holm",
    scale: Scale = "link",
    confirm: Names = (),
) -> pd.DataFrame:
    """The F test of the groups on each column, adjusted for the covariates."""
    from statsmodels.regression.linear_model import OLS

    def run_test(part: pd.DataFrame) -> Iterator[Row]:
        for name in to_strings(columns):
            y, design, contrasts = _build_design(part, [name], by, to_strings(covariates))
            fit = OLS(y[:, 0], design).fit()
            result = fit.f_test(contrasts[by])
            df, error_df = result.df_num, result.df_denom
            f, p = (
                float(x) if has_residual_variance(fit.resid, y) else np.nan
                for x in (result.fvalue, result.pvalue)
            )
            identifiers = {"measure": name, "n": len(y), "f": f, "df": df, "df_error": error_df}
            yield identifiers | {"partial_eta_squared": f * df / (f * df + error_df), "p": p}

    numeric = [*to_strings(columns), by, *to_strings(covariates)]
    return tabulate_tests(
        table, each, correction, run_test, numeric=numeric, scale=scale, confirm=confirm
    )


def manova(
    table: pd.DataFrame,
    columns: Names,
    by: str = "group",
    covariates: Names = (),
    *,
    each: Names = (),
    correction: str = "holm",
    scale: Scale = "link",
    confirm: Names = (),
) -> pd.DataFrame:
    """The test of the groups on all the columns together, by Pillai's trace."""
    from statsmodels.multivariate.manova import MANOVA

    names = to_strings(columns)
    if len(names) < 2:
        raise DataError("A MANOVA needs at least two columns. For one, use ancova.")

    def run_test(part: pd.DataFrame) -> Iterator[Row]:
        y, design, contrasts = _build_design(part, names, by, to_strings(covariates))
        y = (y - y.mean(axis=0)) / np.where(np.ptp(y, axis=0), y.std(axis=0), 1)
        if np.linalg.matrix_rank(np.hstack([design, y])) < design.shape[1] + len(names):
            raise DataError(f"One of {format_list(names)} is constant, or follows from the others.")
        statistics = MANOVA(y, design).mv_test([(by, contrasts[by])])[by]["stat"].astype(float)
        trace, df, error_df, f, p = statistics.loc["Pillai's trace"]
        yield {
            "measure": ", ".join(names),
            "n": len(y),
            "pillai": trace,
            "wilks": statistics.loc["Wilks' lambda", "Value"],
            "f": f,
            "df": df,
            "df_error": error_df,
            "partial_eta_squared": trace / min(len(names), len(contrasts[by])),
            "p": p,
        }

    numeric = [*names, by, *to_strings(covariates)]
    return tabulate_tests(
        table, each, correction, run_test, numeric=numeric, scale=scale, confirm=confirm
    )


def correlate(
    table: pd.DataFrame,
    columns: Names,
    others: Names,
    *,
    covariates: Names = (),
    each: Names = (),
    correction: str = "holm",
    scale: Scale = "link",
    confirm: Names = (),
) -> pd.DataFrame:
    """Pearson's r between each of `columns` and each of `others`, with its 95% interval.

    With `covariates`, it is the partial correlation.
    """
    pairs = [
        (name, other)
        for name in to_strings(columns)
        for other in to_strings(others)
        if name != other
    ]
    if not pairs:
        raise DataError("Name two different columns to correlate.")

    def run_test(part: pd.DataFrame) -> Iterator[Row]:
        for name, other in pairs:
            y, design, _ = _build_design(part, [name, other], None, to_strings(covariates))
            if (df := len(y) - design.shape[1] - 1) < 2:
                raise DataError(f"{name} has {len(y)} value(s) paired with {other}; too few.")
            residuals = y - design @ np.linalg.lstsq(design, y)[0]
            r = (
                np.corrcoef(residuals.T)[0, -1]
                if all(map(has_residual_variance, residuals.T, y.T, strict=True))
                else np.nan
            )
            low, high = np.tanh(np.arctanh(r) + ndtri([0.025, 0.975]) / np.sqrt(df - 1))
            p = 2 * stdtr(df, -abs(r) * np.sqrt(df / (1 - r**2)))
            identifiers = {"measure": name, "with": other, "n": len(y)}
            yield identifiers | {"r": r, "ci_low": low, "ci_high": high, "p": p}

    numeric = [*to_strings(columns), *to_strings(others), *to_strings(covariates)]
    return tabulate_tests(
        table, each, correction, run_test, numeric=numeric, scale=scale, confirm=confirm
    )
