"""The table that describes a study's groups."""

from functools import partial
from typing import Any

import pandas as pd

from trialwise.core.errors import DataError
from trialwise.core.option_syntax import format_option, get_syntax
from trialwise.data.column_names import ID_NAMES
from trialwise.data.options import to_strings
from trialwise.data.raw_table import normalize_name
from trialwise.stats import dataframes
from trialwise.stats.classical import Names, count_test, t_test

_MAX_CATEGORY_COUNT = 12


def demographics(
    participants: pd.DataFrame,
    by: str | None = "group",
    columns: Names | None = None,
    *,
    reference: str | None = None,
    correction: str = "holm",
    confirm: Names = (),
) -> pd.DataFrame:
    """A row per measure, category and group: `mean` and `sd`, or `count` and `percent`.

    Each group is tested against the reference, by Welch's t or Fisher's exact test, with the
    correction over one measure's tests. A column with only two values counts as categories, as
    does one coded 1, 2, 3, whose mean may have no meaning. A missing-value code such as -999 is
    rejected, unless `confirm` names its column.
    """
    dataframes.require_unique_participants(participants)
    dataframes.check_missing_codes(participants, [] if by is None else [by], confirm)
    groups = (
        pd.Series("all", participants.index)
        if by is None
        else dataframes.read_labels(participants, by)
    )
    if not (names := dataframes.list_levels(groups, reference)):
        option = "by=None" if get_syntax() == "python" else format_option("by", "none")
        raise DataError(f"Column {by} is empty. Fill it in, or omit groups with {option}.")
    skipped = (*ID_NAMES, normalize_name(by))
    rows = []
    for name in participants.columns if columns is None else to_strings(columns):
        distinct_count = dataframes.get_column(participants, name).nunique()
        is_numeric = dataframes.is_numeric_column(participants, name) and distinct_count > 2
        is_numeric &= not dataframes.is_ambiguous_predictor(participants, name)
        # Free text, such as names, notes and dates, is omitted by default.
        is_free_text = not is_numeric and distinct_count > min(
            _MAX_CATEGORY_COUNT, max(2, len(groups) / 2)
        )
        if columns is None and (normalize_name(name) in skipped or is_free_text):
            continue
        dataframes.check_missing_codes(participants, [name], confirm)
        values: Any = (
            dataframes.read_numbers(participants, name)
            if is_numeric
            else dataframes.read_labels(participants, name)
        )
        values_by_group = {group: values[groups == group].dropna() for group in names}
        tests = _run_group_tests(
            values, groups, [g for g in names if len(values_by_group[g]) > 1], names[0], correction
        )
        for level in [""] if is_numeric else dataframes.list_levels(values):
            for group, group_values in values_by_group.items():
                row = {"measure": name, "category": level, "group": group, "n": len(group_values)}
                if is_numeric:
                    row |= {"mean": group_values.mean(), "sd": group_values.std()}
                else:
                    row |= {
                        "count": (group_values == level).sum(),
                        "percent": 100 * (group_values == level).mean(),
                    }
                rows.append(row | tests.get(group, {}))
    order = ["measure", "category", "group", "n", "mean", "sd", "count", "percent"]
    return pd.DataFrame(rows, columns=[*order, "test", "versus", "effect_size", "p", "p_corrected"])


def _run_group_tests(
    values: pd.Series,
    groups: "pd.Series[str]",
    testable: list[str],
    reference: str,
    correction: str,
) -> dict[Any, dict[Any, Any]]:
    if reference not in testable or len(testable) < 2:
        return {}
    table = pd.DataFrame({"value": values, "group": groups}).reset_index(drop=True)
    is_numeric = pd.api.types.is_numeric_dtype(values)
    test, name, effect = (
        (partial(t_test, confirm=["value", "group"]), "Welch", "hedges_g")
        if is_numeric
        else (count_test, "Fisher", "cramers_v")
    )
    result = test(
        table[table["group"].isin(testable)], "value", reference=reference, correction=correction
    )
    result = result.assign(test=name, effect_size=result[effect]).set_index("group")
    return result[["test", "versus", "effect_size", "p", "p_corrected"]].to_dict("index")
