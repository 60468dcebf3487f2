"""Detects numeric codes for a missing value, such as -999, from a column's distribution."""

import re
from collections.abc import Sequence
from itertools import takewhile

import numpy as np
import pandas as pd

from trialwise.core.arrays import Floats
from trialwise.core.errors import DataError
from trialwise.core.option_syntax import format_option
from trialwise.data.options import is_confirmed
from trialwise.data.raw_table import parse_number

# The conventions of SPSS, Qualtrics and surveys: 9, 99, 999.9, 998, 777, -1, -8 and the like.
_CODE_PATTERN = re.compile(r"-[178]|-?(9+|99+\.9+|9+[78]|77+|88+)")
_AGE_PATTERN = re.compile(r"age([\W_]*(in)?[\W_]*(years?|yrs?|months?)\W*)?", re.IGNORECASE)
_MAX_CODE_COUNT = 8  # at each end of a column's range
_MIN_DISTINCT_VALUES = 5


def _matches_code_pattern(value: float) -> bool:
    return bool(_CODE_PATTERN.fullmatch(f"{value:.10g}"))


def find_missing_codes(values: Floats) -> list[float]:
    """The conventional codes among `values` that are separated from all other values.

    An IQ of 99 lies inside its column's range and is not a code. An age of 99 is one.
    """
    distinct = np.sort(pd.unique(values[np.isfinite(values)]))
    ascending = [float(value) for value in distinct[:_MAX_CODE_COUNT]]
    descending = [float(value) for value in distinct[::-1][:_MAX_CODE_COUNT]]
    low = list(takewhile(lambda value: value < 0 and _matches_code_pattern(value), ascending))
    high = list(takewhile(lambda value: value > 0 and _matches_code_pattern(value), descending))
    codes: list[float] = []
    # A code at one end inflates the range that the other end is compared with, so iterate.
    for candidates in (low, high, low):
        for count in range(len(candidates), 0, -1):
            if candidates[count - 1] in codes:
                break
            excluded = [*codes, *candidates[:count], *(v for v in high if v >= 999)]
            others = values[np.isfinite(values) & ~np.isin(values, excluded)]
            if len(others) and _is_separated(candidates[count - 1], others):
                codes += [code for code in candidates[:count] if code not in codes]
                break
    # Among multiples of 5, as in the Iowa task, -999 is a code even inside the range.
    irregular = distinct[distinct % 5 != 0]
    if len(irregular) == 1 < len(distinct) and abs(irregular[0]) in (999, 9999, 99999):
        codes.append(float(irregular[0]))
    return sorted(set(codes))


def find_column_codes(name: object, values: Floats, *, is_rating: bool = False) -> list[float]:
    """`find_missing_codes`, plus the only negative value of ages or ratings, however near 0."""
    codes = find_missing_codes(values)
    negative = [float(value) for value in pd.unique(values[values < 0]) if value not in codes]
    if (is_rating or _AGE_PATTERN.fullmatch(str(name))) and len(negative) == 1:
        others = values[(values >= 0) & ~np.isin(values, codes)]
        # An age with few distinct values may be a contrast code or centred: -1, 0, 1.
        if _matches_code_pattern(negative[0]) and len(pd.unique(others)) >= _MIN_DISTINCT_VALUES:
            return sorted([*codes, *negative])
    return codes


def _is_separated(code: float, others: Floats) -> bool:
    minimum, maximum = float(others.min()), float(others.max())
    distance, value_range = max(minimum - code, code - maximum), maximum - minimum
    if value_range == 0:  # a binary coding, such as 1 and 9, is valid
        return code <= -99 or code >= 999
    if code < 0 <= minimum and len(pd.unique(others)) >= _MIN_DISTINCT_VALUES:
        # The only negative value, and not merely the lower tail of a signed score.
        return distance >= 7 or (distance >= 4 and distance > 1.5 * float(others.std()))
    # One digit is a likelier real value, and a small sample's range is too narrow.
    min_ratio = max(1.0 if abs(code) < 10 else 0.5, 10 / len(others))
    return distance >= max(min_ratio * value_range, 4)


def parse_codes(missing: Sequence[str]) -> list[float]:
    """The numbers among the codes of the `missing` setting."""
    return [number for code in missing if (number := parse_number(code)) is not None]


def resolve_missing_codes(
    table: pd.DataFrame,
    row_labels: pd.Index,
    missing: Sequence[str],
    confirm: Sequence[str],
    *,
    is_rating: bool = False,
) -> pd.DataFrame:
    """`table` with the detected codes blanked. Raises for one that `missing` does not declare.

    A declared code is blanked only where it is detected, so that `missing=-1` for choices leaves
    a gender coded -1 and 1 alone. `row_labels` name the rows in the error message.
    """
    declared, cleaned = parse_codes(missing), table.copy()
    for name in table.select_dtypes("number"):
        if is_confirmed(name, confirm):
            continue
        values = table[name].to_numpy(float, na_value=np.nan)
        codes = find_column_codes(name, values, is_rating=is_rating)
        is_code = np.isin(values, codes)
        for code in codes:
            if code not in declared:
                rows = np.flatnonzero(values == code)
                others = values[~is_code]
                count_note = f" (as do {len(rows) - 1:,} more)" * (len(rows) > 1)
                raise DataError(
                    f"{row_labels[rows[0]]} has {name} = {code:g}{count_note}, which "
                    "looks like a code "
                    f"for a missing value: the other values are {np.nanmin(others):g} to "
                    f"{np.nanmax(others):g}. If it is one, add {format_option('missing', code)}. "
                    f"If it is a real value, add {format_option('confirm', str(name))}."
                )
        if codes:
            cleaned[name] = np.where(is_code, np.nan, values)
    return cleaned
