"""Rejects well-formed tables whose values indicate a coding error."""

import difflib
from typing import Any

import numpy as np
import pandas as pd

from trialwise.core.arrays import Floats
from trialwise.core.option_syntax import format_option
from trialwise.data.raw_table import RawTable, parse_number

_OUTLIER_RATIO = 20


def check_spelling(raw: RawTable, column: str, labels: Any) -> None:
    """Reject a singleton label that resembles a frequent one: it would form its own sequence."""
    counts = pd.Series(labels).value_counts()
    common = [name for name in counts.index[counts >= 10][:100] if parse_number(name) is None]
    for name in counts.index[counts == 1][:100]:
        close_matches = difflib.get_close_matches(name, common, 1, 0.8) or [
            c for c in common if len(c) > 2 and c in name
        ]
        if close_matches:
            raw.reject_rows(
                labels == name, column, f"No other row has that. Did you mean '{close_matches[0]}'?"
            )


def check_extreme_outcomes(raw: RawTable, column: str, outcomes: Floats) -> None:
    """Reject a rare outlying outcome, which may be a missing-value code of any value."""
    magnitudes = np.abs(np.nan_to_num(outcomes))
    largest = float(magnitudes.max())
    is_extreme = magnitudes == largest
    other_magnitudes = magnitudes[~is_extreme]
    other_maximum = float(other_magnitudes.max(initial=0))
    # The outlier threshold is lower if the other outcomes have at most 3 magnitudes.
    ratio = 2 if len(pd.unique(other_magnitudes)) <= 3 else _OUTLIER_RATIO
    if (
        0 < other_maximum * ratio < largest
        and is_extreme.sum() < 0.02 * np.isfinite(outcomes).sum()
    ):
        raw.reject_rows(
            is_extreme,
            column,
            f"No other outcome is larger than {other_maximum:g}. If it marks a missed trial, "
            "leave that trial's choice empty. If it is real, confirm it with "
            f"{format_option('outcome_scale', largest)}.",
        )
