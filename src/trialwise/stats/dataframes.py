"""Reads validated columns from users' DataFrames."""

import re
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd

from trialwise.core.errors import DataError, format_list, format_unknown
from trialwise.core.option_syntax import format_option
from trialwise.data.column_names import ID_NAMES
from trialwise.data.missing_codes import find_column_codes
from trialwise.data.options import is_confirmed, to_strings
from trialwise.data.participant_rows import ParticipantRows
from trialwise.data.raw_table import (
    RawTable,
    compute_label_sort_key,
    find_name,
    format_cell,
    normalize_name,
    parse_number,
)
from trialwise.data.trials import Trials

_CONTROL_PATTERN = re.compile(
    r"(healthy ?)?(controls?|volunteers?)|healthy|hcs?|hvs?|ctrl|ctl|placebo"
)
_CATEGORICAL_NAME_PATTERN = re.compile(
    r"(study|scan|test)?(site|cent(re|er)|scanner|cohort|group|diagnosis|dx|ethnicity|race|gender"
    r"|sex|country|experimenter)(id|code|no|number)?"
)


def get_column(table: pd.DataFrame, name: str) -> pd.Series:
    """A column, or the index, by its name in any letter case."""
    if not isinstance(table, pd.DataFrame):
        raise DataError(f"Expected a DataFrame, not a {type(table).__name__}.")
    if (column_name := find_name(name, table.columns)) is not None:
        return table[column_name]
    if name in table.index.names:
        return pd.Series(table.index.get_level_values(name), table.index, name=name)
    raise DataError(format_unknown("column", name, map(str, table.columns)))


def get_participant_ids(table: pd.DataFrame, *, required: bool = False) -> Any:
    """The first column, or index, that is named like an ID. Otherwise None, unless `required`."""
    present = {normalize_name(name): str(name) for name in (*table.index.names, *table.columns)}
    for name in ID_NAMES:
        if name in present:
            return get_column(table, present[name])
    return get_column(table, "participant") if required else None


def is_control_label(label: str) -> bool:
    return bool(_CONTROL_PATTERN.fullmatch(label.casefold()))


def read_numbers(table: pd.DataFrame, name: str) -> "pd.Series[float]":
    cells = get_column(table, name)
    if (
        pd.api.types.is_numeric_dtype(cells)
        and not np.isinf(values := cells.to_numpy(float, na_value=np.nan)).any()
    ):
        return pd.Series(values, table.index, name=name)
    ids = get_participant_ids(table)
    rows = table.index if ids is None else ids.map("of participant {}".format)
    raw = RawTable.from_cells(cells.to_frame(name), "The table", rows)
    return pd.Series(raw.read_numbers(name), table.index, name=name)


def check_missing_codes(
    table: pd.DataFrame, names: Sequence[str], confirm: str | Sequence[str] = ()
) -> None:
    """Raises for a code such as -999 in a numeric column of `names` that `confirm` omits."""
    for term in names:
        call = None if term in table else re.fullmatch(r"(scale|factor)\((.+)\)", term)
        name = call[2] if call else term
        is_factor = bool(call and call[1] == "factor")
        is_numeric = get_column(table, name).dtype.kind in "iuf" or is_numeric_column(table, name)
        if is_factor or is_confirmed(name, to_strings(confirm)) or not is_numeric:
            continue
        values = np.asarray(read_numbers(table, name), np.float64)
        if codes := find_column_codes(name, values):
            row, ids = int(np.argmax(values == codes[0])), get_participant_ids(table)
            label = f"Row {table.index[row]}" if ids is None else f"Participant {ids.iloc[row]}"
            others = values[~np.isin(values, codes)]
            raise DataError(
                f"{label} has {name} = {codes[0]:g}, which looks like a code for a missing value: "
                f"the other values are {np.nanmin(others):g} to {np.nanmax(others):g}. If it is "
                f"one, replace it with NaN. If it is a real value, pass confirm={name!r}."
            )


def read_labels(table: pd.DataFrame, name: str) -> "pd.Series[str]":
    cells = get_column(table, name).to_frame(name)
    return pd.Series(RawTable(cells).read_labels(name), table.index, name=name).astype("str")


def has_category_codes(table: pd.DataFrame, name: str) -> bool:
    """Whether numbers in the column are category codes, such as sites 1, 2 and 3."""
    has_categorical_name = _CATEGORICAL_NAME_PATTERN.fullmatch(
        re.sub(r"[\W_]", "", name.casefold())
    )
    return bool(has_categorical_name) and get_column(table, name).nunique() > 2


def is_numeric_column(table: pd.DataFrame, name: str) -> bool:
    """Also true if a few cells are mistyped, so that they raise instead of forming a factor."""
    cells = get_column(table, name)
    if pd.api.types.is_bool_dtype(cells) or isinstance(cells.dtype, pd.CategoricalDtype):
        return False
    if has_category_codes(table, name):
        return False
    if pd.api.types.is_numeric_dtype(cells):
        return True
    is_number = [parse_number(format_cell(value)) is not None for value in cells.dropna().unique()]
    return len(is_number) >= 5 and bool(np.mean(is_number) > 0.7)


def is_ambiguous_predictor(table: pd.DataFrame, name: str) -> bool:
    """Whether a numeric column could equally name groups: 3 to 6 repeated one-digit values."""
    if not is_numeric_column(table, name):
        return False
    values = read_numbers(table, name).dropna()
    distinct = values.unique()
    return 3 <= len(distinct) <= min(6, len(values) / 2) and set(distinct) <= set(range(10))


def format_ambiguity(table: pd.DataFrame, name: str, as_factor: str, as_number: str) -> str:
    values = format_list(f"{value:g}" for value in np.unique(read_numbers(table, name).dropna()))
    return (
        f"{name} has the values {values}, which could be groups or amounts. To compare them as "
        f"groups, {as_factor}. For one slope, {as_number}."
    )


def is_numeric_predictor(rows: ParticipantRows, name: str) -> bool:
    """Whether the column gets one slope. Raises if that is ambiguous and not declared."""
    table, name = rows.locate_column(name)
    is_declared = isinstance(rows, Trials) and is_confirmed(name, rows.confirmed_columns)
    if not is_declared and is_ambiguous_predictor(table, name):
        as_factor, as_number = f"write factor({name})", f"write scale({name})"
        if isinstance(rows, Trials):
            as_factor = f"add {format_option('factor', name)}, or in a formula {as_factor}"
            as_number = f"add {format_option('confirm', name)}, or in a formula {as_number}"
        raise DataError(format_ambiguity(table, name, as_factor, as_number))
    return is_numeric_column(table, name)


def read_covariate(table: pd.DataFrame, name: str) -> pd.Series:
    """Numbers or labels, for a covariate that is only adjusted for. `scale(x)` forces one slope.

    One coded 1, 2, 3 gives labels: a factor adjusts for it whether it is groups or amounts.
    """
    if (call := re.fullmatch(r"(scale|factor)\((.+)\)", name)) and name not in table:
        return (read_numbers if call[1] == "scale" else read_labels)(table, call[2])
    is_numeric = is_numeric_column(table, name) and not is_ambiguous_predictor(table, name)
    return read_numbers(table, name) if is_numeric else read_labels(table, name)


def list_levels(values: "pd.Series[str]", reference: str | None = None) -> list[str]:
    """The labels in order, starting with the reference: by default, one that names controls."""
    present = sorted(values.dropna().unique(), key=compute_label_sort_key)
    pattern = (
        _CONTROL_PATTERN
        if reference is None
        else re.compile(re.escape(format_cell(reference).casefold()))
    )
    first = [label for label in present if pattern.fullmatch(label.casefold())][:1]
    if reference is not None and not first:
        raise DataError(format_unknown(str(values.name), reference, present))
    return first + [label for label in present if label not in first]


def require_unique_participants(table: pd.DataFrame, within: Sequence[str] = ()) -> None:
    """Rows of one participant are not independent, and would inflate the type I error rate."""
    if (ids := get_participant_ids(table)) is not None:
        keys = pd.DataFrame(
            {"participant": ids.to_numpy()} | {n: get_column(table, n).to_numpy() for n in within}
        )
        if (is_duplicate := keys.duplicated()).any():
            raise DataError(
                f"Participant {keys['participant'][is_duplicate].iloc[0]} has several rows, "
                "which are "
                "not independent. Name the column that tells them apart, as in "
                f"{format_option('each', 'condition')}."
            )


def build_plot_table(
    table: pd.DataFrame, measures: Sequence[str], by: str | None, each: Sequence[str]
) -> pd.DataFrame:
    """The tested values, with the column names that figures group by."""
    columns: dict[str, object] = {name: read_numbers(table, name) for name in measures}
    if by is not None:
        columns["group"] = read_labels(table, by)
    if each:
        columns["condition"] = reduce(
            lambda a, b: a + ", " + b, (read_labels(table, n) for n in each)
        )
    return pd.DataFrame(columns)
