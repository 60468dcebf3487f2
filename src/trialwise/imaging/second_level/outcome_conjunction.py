"""Decides whether an effect of a prediction-error contrast is specific to the prediction error.

A conjunction (intersection-union) test: the contrast and its outcome-adjusted companion must both
be significant, with the same sign and correction. Testing the companion only at the selected peaks
would be biased, since the two estimates have correlated errors.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from trialwise.core.errors import DataError
from trialwise.imaging.second_level.voxelwise_results import ALPHA, Voxelwise

if TYPE_CHECKING:
    from trialwise.imaging.second_level.regions import Regions

PREDICTION_ERROR, AMBIGUOUS = "prediction error", "outcome or prediction error"
_NOTICE = (
    f"A significant effect is a {PREDICTION_ERROR} only where the column `signal` says so. Where "
    f"it says '{AMBIGUOUS}', the effect does not pass once it is adjusted for the outcome, and the "
    "data do not tell the two apart."
)
_KEYS = ("region", "group", "versus", "within", "contrast")


def classify_signal(p: Any, adjusted_p: Any, has_same_sign: Any = True) -> Any:
    """The label of each effect; empty if `p` is not significant. NaN is not significant."""
    is_specific = (np.asarray(adjusted_p) <= ALPHA) & np.asarray(has_same_sign)
    return np.where(np.asarray(p) <= ALPHA, np.where(is_specific, PREDICTION_ERROR, AMBIGUOUS), "")


def _run_companion[T: (Voxelwise, Regions)](
    result: T, analyse: Callable[[], T]
) -> tuple[T | None, tuple[str, ...]]:
    """The companion analysis (None if it raises `DataError`), and the updated notices."""
    try:
        return analyse(), (*result.notices, _NOTICE)
    except DataError as error:
        return None, (*result.notices, _NOTICE, f"The outcome-adjusted test failed. {error}")


def check_clusters(result: Voxelwise, analyse: Callable[[], Voxelwise]) -> Voxelwise:
    """With the companion's corrected p value and a `signal` for each cluster and small volume."""
    companion, notices = _run_companion(result, analyse)

    def find_cluster_p(row: dict[Any, Any]) -> float:
        """The smallest p among the companion's clusters of the same sign that overlap this one."""
        if companion is None or (maps := companion.volumes.get(row["contrast"])) is None:
            return np.nan
        overlap = result.volumes[row["contrast"]]["clusters"] == row["cluster"]
        cluster_ids = maps["clusters"][overlap & (maps["t"] * row["peak_t"] > 0)]
        return float(
            companion.clusters["p_fwe"][companion.clusters["cluster"].isin(cluster_ids)].min()
        )

    def find_peak_p(row: dict[Any, Any]) -> float:
        if companion is None:
            return np.nan
        table = companion.small_volumes
        matches = (table["volume"] == row["volume"]) & (table["contrast"] == row["contrast"])
        return float(table["peak_p_fwe"][matches & (table["peak_t"] * row["peak_t"] > 0)].min())

    def add_signal_columns(
        table: pd.DataFrame, column: str, find_p: Callable[..., float]
    ) -> pd.DataFrame:
        if column not in table:
            return table
        adjusted_p = np.array([find_p(row) for row in table.to_dict("records")], float)
        signal = classify_signal(table[column], adjusted_p)
        return table.assign(p_outcome_adjusted=adjusted_p, signal=signal)

    return replace(
        result,
        notices=notices,
        clusters=add_signal_columns(result.clusters, "p_fwe", find_cluster_p),
        small_volumes=add_signal_columns(result.small_volumes, "peak_p_fwe", find_peak_p),
    )


def check_regions(result: Regions, analyse: Callable[[], Regions]) -> Regions:
    """With the companion's effect and p value, and a `signal`, for each mean and test."""
    companion, notices = _run_companion(result, analyse)
    tables: dict[str, Any] = {}
    for name, p in (("means", "p"), ("tests", "p_corrected"), ("subgroups", "p_corrected")):
        if (table := getattr(result, name)).empty:
            continue
        effect = next(column for column in ("estimate", "difference", "mean") if column in table)
        keys = [key for key in dict.fromkeys([*result.settings["each"], *_KEYS]) if key in table]
        companion_table = getattr(companion, name, pd.DataFrame())
        adjusted = pd.DataFrame(np.nan, table.index, [effect, p])
        if {*keys, effect, p} <= set(companion_table):
            adjusted = table[keys].merge(companion_table, "left", keys).set_axis(table.index)
        tables[name] = table.assign(
            effect_outcome_adjusted=adjusted[effect],
            p_outcome_adjusted=adjusted[p],
            signal=classify_signal(table[p], adjusted[p], table[effect] * adjusted[effect] > 0),
        )
    return replace(result, notices=notices, **tables)
