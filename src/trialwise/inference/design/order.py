"""Detects a within-participant factor that is confounded with presentation order."""

from itertools import combinations

import numpy as np
import pandas as pd

from trialwise.core.arrays import Ints
from trialwise.core.errors import format_list
from trialwise.data.raw_table import format_cell
from trialwise.inference.design.matrices import MAX_CELLS
from trialwise.inference.design.variables import Variable

_MIN_SAME_ORDER_FRACTION = 0.8


def detect_order_confound(variable: Variable, participant_index: Ints) -> str | None:
    """`participant_index` is aligned with `variable.values`, which are in presentation order."""
    if len(np.unique(variable.values)) > MAX_CELLS:
        return None
    row_indices = pd.Series(np.arange(len(participant_index))).groupby(
        [participant_index, variable.values]
    )
    first, last = row_indices.min().unstack(), row_indices.max().unstack()
    descriptions = []
    for pair in combinations(first.columns, 2):
        paired_count = int(first[list(pair)].notna().all(axis=1).sum())
        for earlier, later in (pair, pair[::-1]):
            count = int((last[earlier] < first[later]).sum())
            if (
                paired_count >= max(2, len(first) / 4)
                and count >= _MIN_SAME_ORDER_FRACTION * paired_count
            ):
                a, b = (
                    variable.levels[int(x)] if variable.levels else format_cell(x)
                    for x in (earlier, later)
                )
                descriptions.append(f"{a} before {b} ({count} of {paired_count} people)")
    if not descriptions:
        return None
    return (
        f"{variable.name} is confounded with order: the trials have "
        f"{format_list(descriptions, 3)}. If that is the order in which they were run, "
        "its effect includes practice and fatigue."
    )
