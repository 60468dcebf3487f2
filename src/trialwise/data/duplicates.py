"""Detects duplicate rows in tables without trial numbers."""

import numpy as np
import pandas as pd

from trialwise.core.arrays import Ints
from trialwise.core.errors import DataError
from trialwise.core.option_syntax import format_option
from trialwise.data.raw_table import RawTable

_MIN_ROW_COUNT = 40
_REMEDY = "Delete the copies or, if they are real trials, add a trial column that numbers them."


def reject_duplicate_rows(raw: RawTable, segment: Ints, answered_rows: Ints) -> None:
    """`segment` identifies each row's participant and session. Compares only `answered_rows`."""
    file_codes = raw.cells.index.codes[0]  # type: ignore[attr-defined]
    first_row = np.unique(segment, return_index=True)[1][segment]
    if (is_in_other_file := file_codes != file_codes[first_row]).any():
        row = int(is_in_other_file.argmax())
        raise DataError(
            f"{raw.format_location(row)}: participant {raw.cells['participant'].iloc[row]} "
            "is also in "
            f"{raw.format_location(first_row[row])}. Remove one file or, if they "
            "are sessions, say so, as in "
            f"{format_option('file_name', '{participant}_{session}')}."
        )
    rows = answered_rows[np.argsort(segment[answered_rows], kind="stable")]
    row_hashes = pd.factorize(pd.util.hash_pandas_object(raw.cells.iloc[rows], index=False))[0]
    boundaries = np.flatnonzero(np.diff(segment[rows])) + 1
    for row_indices, values in zip(
        np.split(rows, boundaries), np.split(row_hashes, boundaries), strict=True
    ):
        row_count, counts = len(values), np.unique(values, return_counts=True)[1]
        # Mostly equal rows, or a short cycle, can repeat legitimately.
        if row_count >= _MIN_ROW_COUNT and row_count % 2 == 0 and counts.max() < 0.75 * row_count:
            half = row_count // 2
            splits = [(values[:half], values[half:], half), (values[::2], values[1::2], 1)]
            for original, copy, copy_offset in splits:
                if (original == copy).all() and not _has_cycle(original):
                    raise DataError(
                        f"{raw.format_location(row_indices[copy_offset])} repeats "
                        f"{raw.format_location(row_indices[0])}, and all of "
                        f"that participant's rows appear twice. {_REMEDY}"
                    )
    # If a column such as the response time makes rows unique, one equal pair is a duplicate.
    adjacent = np.flatnonzero(np.diff(row_hashes) == 0)
    duplicate_count = len(row_hashes) - len(np.unique(row_hashes))
    if (
        len(adjacent)
        and duplicate_count == len(adjacent) < 0.05 * len(row_hashes)
        and len(row_hashes) >= _MIN_ROW_COUNT
    ):
        raise DataError(
            f"{raw.format_location(rows[adjacent[0] + 1])} repeats the row before it. {_REMEDY}"
        )


def _has_cycle(values: Ints) -> bool:
    return any((values[k:] == values[:-k]).all() for k in range(1, len(values) // 2 + 1) if k <= 12)
