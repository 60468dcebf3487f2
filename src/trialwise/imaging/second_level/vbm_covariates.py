"""Nuisance covariates for voxel-based morphometry (VBM): intracranial volume, age and sex."""

import re

import pandas as pd

from trialwise.data.raw_table import normalize_name
from trialwise.imaging.second_level.fit_predictors import find_function_arguments
from trialwise.inference.design.formulas import list_formula_columns, parse_right_hand_side
from trialwise.stats import dataframes

AGE_SQUARED = "age_squared"
_MIN_PARTICIPANTS_FOR_SQUARE = 15
_STANDARD_NAMES = {
    "intracranial volume": "intracranialml",
    "age": "age((in)?(y|yrs|years)|atscan)?",
    "sex": "(sex|gender)(m|f|male|female|[012])*",
}
# Tokens that mark an age other than the participant's at the scan.
_OTHER_AGE_TOKENS = re.compile(
    "onset|diagnos.*|dx|first|start.*|gestation.*|birth|[mp]aternal|mother.*|father.*|parent.*|"
    "mental|reading|brain|sq.*|gap|diff.*"
)
_SEX_LABELS = ({"m", "f"}, {"male", "female"}, {"man", "woman"}, {"men", "women"}, {"boy", "girl"})


def adjust_formula(
    formula: str, test: str | None, table: pd.DataFrame, notices: list[str]
) -> tuple[str, pd.DataFrame]:
    """`formula` with the missing covariates added, and `table` with any derived column."""
    terms, formula_columns = [formula], set(map(normalize_name, list_formula_columns(formula)))
    age_column = None
    for covariate in _STANDARD_NAMES:
        candidates = _find_columns(table, covariate)
        in_formula = [name for name in candidates if normalize_name(name) in formula_columns]
        if not candidates:
            notices.append(f"The model has no {covariate}, as the table has no such column.")
            continue
        column = (in_formula or candidates)[0]
        if table.groupby("participant")[column].nunique().max() > 1:
            if not in_formula:
                notices.append(f"The model has no {covariate}, as it varies within participants.")
            continue
        if not in_formula and table[column].nunique() > 1:
            terms.append(column if column.isidentifier() else f"`{column}`")
        if covariate == "age" and _is_linear_nuisance(column, formula, test):
            age_column = column
    # Otherwise a nonlinear age effect is confounded with groups that have unequal age ranges.
    if age_column and _supports_square(table, age_column):
        ages = dataframes.read_numbers(table, age_column)
        table = table.assign(**{AGE_SQUARED: (ages - ages.mean()) ** 2})
        terms.append(AGE_SQUARED)
    return " + ".join(terms), table


def _split_tokens(name: str) -> list[str]:
    return [token.casefold() for token in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def _find_columns(table: pd.DataFrame, covariate: str) -> list[str]:
    """Columns with a standard name for `covariate`, or else those matching by tokens and values."""
    names, pattern = list(map(str, table)), _STANDARD_NAMES[covariate]
    if standard := [n for n in names if re.fullmatch(pattern, re.sub(r"[\W_]", "", n), re.I)]:
        return standard
    matches = {"age": _is_age_column, "sex": _is_sex_column}.get(covariate)
    return [name for name in names if matches and matches(table, name)]


def _is_age_column(table: pd.DataFrame, column: str) -> bool:
    tokens = _split_tokens(column)
    return (
        "age" in tokens
        and not any(map(_OTHER_AGE_TOKENS.fullmatch, tokens))
        and table[column].nunique() > 3  # with fewer, it is probably a grouping factor
    )


def _is_sex_column(table: pd.DataFrame, column: str) -> bool:
    labels = {str(label).strip().casefold() for label in table[column].dropna()}
    has_sex_token = not {"sex", "gender", "male", "female"}.isdisjoint(_split_tokens(column))
    return labels in _SEX_LABELS or (has_sex_token and 1 < len(labels) <= 3)


def _is_linear_nuisance(column: str, formula: str, test: str | None) -> bool:
    """Whether age is untested and untransformed, and `formula` has no other age column."""
    predictors = parse_right_hand_side(formula.rpartition("~")[2], formula, "group + age")
    formula_columns = list_formula_columns(formula)
    column_by_variable = dict(zip(predictors.variables, formula_columns, strict=True))
    first_term = next(iter(predictors.terms), ())
    tested = (
        list_formula_columns(test) if test else [column_by_variable[name] for name in first_term]
    )
    other_age_columns = [
        n
        for n in formula_columns
        if "age" in _split_tokens(n) and normalize_name(n) != normalize_name(column)
    ]
    is_transformed = normalize_name(column) in find_function_arguments(formula)
    return not (
        normalize_name(column) in map(normalize_name, tested) or other_age_columns or is_transformed
    )


def _supports_square(table: pd.DataFrame, column: str) -> bool:
    return (
        table["participant"].nunique() >= _MIN_PARTICIPANTS_FOR_SQUARE
        and table[column].nunique() > 3
        and dataframes.is_numeric_column(table, column)
    )
