"""Design matrices with R's names. Rows with the same group and predictors are aggregated."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from formulaic import Formula
from formulaic.errors import FormulaicError
from scipy.linalg import block_diag
from scipy.special import gammaln

from trialwise.core.arrays import Bools, Floats, Ints, find_dependent_columns
from trialwise.core.errors import DataError, TrialwiseError, format_list, format_unknown
from trialwise.data.raw_table import RawTable, compute_label_sort_key, format_cell
from trialwise.stats import dataframes
from trialwise.stats.mixed.formula import MixedFormula

MAX_FIXED_EFFECTS, MAX_RANDOM_EFFECTS = 300, 30


@dataclass(frozen=True)
class Design:
    """Rows are sorted by group. `free` marks the entries of the covariance's Cholesky factor."""

    fixed: pd.DataFrame
    random: pd.DataFrame
    free: Bools
    successes: Floats
    counts: Floats
    group: Ints
    groups: pd.Index
    rows: int
    constant: float  # the binomial coefficients' term in the log-likelihood


def build_design(
    formula: MixedFormula, frame: pd.DataFrame, reference: Mapping[str, str]
) -> Design:
    predictor_names = formula.predictors
    for name in reference.keys() - predictor_names:
        raise TrialwiseError(format_unknown("predictor", name, predictor_names))
    predictors = {
        name: _read_predictor(frame, name, reference.get(name)) for name in sorted(predictor_names)
    }
    _check_ambiguous_predictors(formula, frame, predictor_names - reference.keys())
    successes, counts = _read_response(frame, formula.response)
    group, groups = pd.factorize(dataframes.get_column(frame, formula.group), sort=True)
    complete_rows = np.flatnonzero(
        np.all([counts > 0, group >= 0, *(pd.notna(v) for v in predictors.values())], axis=0)
    )
    group, present = pd.factorize(group[complete_rows], sort=True)
    if len(present) < 2:
        raise DataError(
            f"A mixed model needs complete rows from two or more levels of {formula.group}."
        )
    successes, counts = successes[complete_rows], counts[complete_rows]
    table = pd.DataFrame(
        {name: values[complete_rows] for name, values in predictors.items()},
        pd.RangeIndex(len(complete_rows)),
    )
    for name in table.select_dtypes("category").columns:
        table[name] = table[name].cat.remove_unused_categories()
        if len(table[name].cat.categories) < 2:
            raise DataError(f"{name} has the same value in every row, so its effect is unknown.")

    cell, first_rows = _aggregate_rows(group, table)
    # A transform such as scale() depends on every row, so it is evaluated before aggregation.
    input_rows, output_rows = (
        (table, first_rows) if formula.has_transforms else (table.iloc[first_rows], slice(None))
    )
    matrices = [
        _build_model_matrix(part, input_rows, formula.text).iloc[output_rows]
        for part in formula.parts
    ]
    blocks = [
        np.tri(m.shape[1]) if correlated else np.eye(m.shape[1])
        for m, (_, correlated) in zip(matrices[1:], formula.random, strict=True)
    ]
    fixed, random = matrices[0], pd.concat(matrices[1:], axis=1)
    _require_estimable(fixed, "fixed", MAX_FIXED_EFFECTS)
    _require_estimable(random, "random", MAX_RANDOM_EFFECTS)
    return Design(
        fixed=fixed,
        random=random,
        free=block_diag(*blocks) > 0,
        successes=np.bincount(cell, successes)[cell[first_rows]].astype(float),
        counts=np.bincount(cell, counts)[cell[first_rows]].astype(float),
        group=group[first_rows],
        groups=pd.Index(groups[present], name=formula.group),
        rows=len(complete_rows),
        constant=_sum_log_binomial_coefficients(successes[counts > 1], counts[counts > 1]),
    )


def _aggregate_rows(group: Ints, predictors: pd.DataFrame) -> tuple[Ints, Ints]:
    """Each row's cell (group and covariate pattern), and each cell's first row, by group."""
    cell = group
    for _, values in predictors.items():
        codes, distinct = pd.factorize(values)
        cell = pd.factorize(cell * len(distinct) + codes)[0]
    first_rows = np.flatnonzero(~pd.Index(cell).duplicated())
    return cell, first_rows[np.argsort(group[first_rows], kind="stable")]


def _sum_log_binomial_coefficients(successes: Floats, counts: Floats) -> float:
    failures = counts - successes
    return float(np.sum(gammaln(counts + 1) - gammaln(successes + 1) - gammaln(failures + 1)))


def _check_ambiguous_predictors(
    formula: MixedFormula, frame: pd.DataFrame, names: set[str]
) -> None:
    """A predictor coded 1, 2, 3 must be in a call that shows its meaning, such as factor(x)."""
    factors = {str(f) for part in formula.parts for term in part for f in term.factors}
    calls = " ".join(factors - names)
    for name in sorted(names & factors):
        is_in_call = re.search(rf"(?<![\w.]){re.escape(name)}(?![\w.])", calls)
        if not is_in_call and dataframes.is_ambiguous_predictor(frame, name):
            remedies = f"write factor({name})", f"write I({name})"
            raise DataError(dataframes.format_ambiguity(frame, name, *remedies))


def _read_predictor(frame: pd.DataFrame, name: str, reference: str | None) -> Any:
    values = dataframes.get_column(frame, name)
    is_category = isinstance(values.dtype, pd.CategoricalDtype)
    if reference is None and not is_category and dataframes.is_numeric_column(frame, name):
        return dataframes.read_numbers(frame, name).to_numpy()
    labels = values.array if is_category else RawTable(values.to_frame(name)).read_labels(name)
    labels = pd.Categorical(labels)
    if pd.api.types.is_bool_dtype(values):
        labels = labels.rename_categories(lambda value: str(value).upper())
    labels = labels.rename_categories(format_cell) if labels.categories.dtype != "str" else labels
    order = (
        list(labels.categories)
        if is_category
        else sorted(labels.categories, key=compute_label_sort_key)
    )
    if reference is not None:
        reference_level = dataframes.list_levels(pd.Series(order, name=name), reference)[0]
        order = [reference_level, *(label for label in order if label != reference_level)]
    return labels.reorder_categories(order).as_unordered()


def _read_response(frame: pd.DataFrame, names: list[str]) -> tuple[Floats, Floats]:
    values: list[Any] = [dataframes.read_numbers(frame, name).to_numpy() for name in names]
    for name, column in zip(names, values, strict=True):
        is_invalid = (column < 0) | (column % 1 > 0) | ((column > 1) & (len(names) == 1))
        if is_invalid.any():
            raise DataError(
                f"The response {name} is {column[is_invalid][0]:g} in row "
                f"{frame.index[is_invalid][0]}. "
                "It must be 0 or 1, or counts given as cbind(successes, failures)."
            )
    return values[0], np.sum(values, axis=0) if len(names) > 1 else 1.0 * ~np.isnan(values[0])


def _convert_to_factor(values: Any) -> Any:
    labels = pd.Series(values).map(format_cell)
    is_ordered = isinstance(getattr(values, "dtype", None), pd.CategoricalDtype)
    return (
        values
        if is_ordered
        else labels.astype(pd.CategoricalDtype(sorted(labels.unique(), key=compute_label_sort_key)))
    )


def _build_model_matrix(part: Formula, table: pd.DataFrame, text: str) -> pd.DataFrame:
    context = {"factor": _convert_to_factor, "sqrt": np.sqrt, "abs": np.abs}
    try:
        with np.errstate(all="ignore"):
            matrix = part.get_model_matrix(
                table, context=context, na_action="ignore", output="numpy"
            )
    except (FormulaicError, ValueError, TypeError) as error:
        raise TrialwiseError(f"The formula '{text}' cannot be used: {error}") from None
    categories = (table[name].cat.categories for name in table.select_dtypes("category"))
    levels = sorted(
        {level for factor_levels in categories for level in factor_levels}, key=len, reverse=True
    )
    names = [_format_r_name(name, text, levels) for name in matrix.model_spec.column_names]
    values = pd.DataFrame(np.asarray(matrix, float), columns=names)
    if not (is_finite := np.isfinite(values.to_numpy()).all(axis=0)).all():
        raise DataError(
            f"{format_list(values.columns[~is_finite])} is not a finite number in every row."
        )
    return values


def _format_r_name(name: str, text: str, levels: list[str]) -> str:
    """R joins a factor to its level, and orders an interaction's parts as in the formula.

    `levels`, longest first, are masked while `name` is split, as they may contain : or brackets.
    """
    if name == "Intercept":
        return "(Intercept)"
    if levels:
        level_pattern = rf"\[(?:T\.)?({'|'.join(map(re.escape, levels))})\](?=:|$)"
        name = re.sub(level_pattern, lambda match: f"[\0{levels.index(match[1])}\0]", name)
    parts = [
        re.fullmatch(r"(.*?)(?:\[(?:T\.)?(.*)\])?", part)
        for part in re.split(r":(?![^\[]*\])", name)
    ]

    def find_offset(variable: str) -> int:
        occurrence = re.search(rf"(?<![\w.]){re.escape(variable)}(?![\w.])", text.partition("~")[2])
        return occurrence.start() if occurrence else len(text)

    pairs = sorted(
        ((part[1], part[2] or "") for part in parts if part), key=lambda p: find_offset(p[0])
    )
    masked = ":".join(variable.replace(" ** ", "^") + level for variable, level in pairs)
    return re.sub(r"\0(\d+)\0", lambda match: levels[int(match[1])], masked)


def _require_estimable(matrix: pd.DataFrame, kind: str, max_count: int) -> None:
    if not 0 < matrix.shape[1] <= max_count:
        raise DataError(
            f"The model has {matrix.shape[1]} {kind} effects. It can have 1 to {max_count}."
        )
    if (redundant := find_dependent_columns(matrix.to_numpy())).any():
        raise DataError(
            f"The {kind} effect {matrix.columns[redundant][0]} is constant, or follows from the "
            "others, so it cannot be estimated. Remove it from the formula."
        )
