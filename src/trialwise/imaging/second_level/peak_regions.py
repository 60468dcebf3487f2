"""Regions of interest (ROIs) at the peaks of a voxelwise analysis. Rejects circular analyses."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from trialwise.core.errors import DataError, TrialwiseError
from trialwise.core.option_syntax import format_option
from trialwise.data.participants import read_unchecked_table
from trialwise.data.raw_table import normalize_name
from trialwise.imaging.bids_entities import normalize_label
from trialwise.imaging.files import PathLike
from trialwise.imaging.second_level.voxelwise_results import ALPHA, Voxelwise
from trialwise.storage.results import read_settings


def define_peak_regions(
    source: PathLike | Voxelwise,
    participants: pd.DataFrame,
    compared_columns: Sequence[str | None],
    mirror_tolerance_mm: float,
    notices: list[str],
) -> dict[str, Any]:
    """Sphere centres at the significant clusters. Two mirrored peaks form one bilateral region."""
    if isinstance(source, Voxelwise):
        settings, clusters, analysed = source.settings, source.clusters, source.images
    else:
        settings = read_settings(Path(source), Voxelwise.NAME)
        clusters, analysed = (
            pd.read_csv(Path(source, "clusters.csv")),
            read_unchecked_table(Path(source, "images.csv")),
        )
    ids = [table["participant"].map(normalize_label) for table in (participants, analysed)]
    if ids[0].isin(ids[1]).any():
        # Detect groupings that were renamed or merged.
        tested = (
            analysed.set_axis(ids[1])
            .filter(like="tested_")
            .groupby(level=0)
            .first()
            .reindex(ids[0])
        )
        names = {normalize_name(name) for name in compared_columns if name} | {
            normalize_name(name.removeprefix("tested_"))
            for name in tested.columns
            for entry in participants.columns.intersection(["group", "subgroup"])
            if _is_nested(tested[name].to_numpy(), participants[entry].to_numpy())
        }
        if circular := [name for name in settings["tested"] if normalize_name(name) in names]:
            raise TrialwiseError(
                f"Those peaks were chosen for an effect of {circular[0]}, so testing it there is "
                "circular. Use the peaks of the average, from voxelwise with "
                f"{format_option('test', 'mean')}."
            )
        if (
            settings["weighs_equally"]
            and "group" in participants
            and np.ptp(participants["group"].value_counts())
        ):
            notices.append(
                "The peaks come from an average that weighs unequal groups equally, which favours "
                "a larger effect in the smaller group. Check with the peaks of the plain mean."
            )
    significant = clusters[clusters["p_fwe"] <= ALPHA]
    if not len(significant):
        raise DataError("No cluster in that analysis passes correction, so it gives no regions.")
    centres_by_region: dict[str, list[Any]] = {}
    for row in significant.to_dict("records"):
        centre = np.array([row["x"], row["y"], row["z"]])
        mirror = centre * [-1, 1, 1]
        contralateral = [
            entry
            for entry in centres_by_region.values()
            if len(entry) == 1
            and entry[0][0] * centre[0] < 0
            and np.linalg.norm(entry[0] - mirror) <= mirror_tolerance_mm
        ]
        label = next((f" {row[key]}" for key in row if str(key).endswith("label")), "")
        entry = (
            contralateral[0]
            if contralateral
            else centres_by_region.setdefault(f"{row['cluster']}{label}", [])
        )
        entry.append(centre)
    return {
        f"{name} ({_format_coordinates(entry)})": entry for name, entry in centres_by_region.items()
    }


def _is_nested(first: Any, second: Any) -> bool:
    """Whether one grouping is nested in the other."""
    table = pd.crosstab(first, second) > 0
    is_grouping = min(table.shape) > 1 and max(table.shape) <= len(first) / 2
    return is_grouping and int(table.to_numpy().sum()) == max(table.shape)


def _format_coordinates(centres: Sequence[Any]) -> str:
    x, y, z = (round(mm) for mm in centres[0])
    return f"±{abs(x)}, {y}, {z}" if len(centres) > 1 else f"{x}, {y}, {z}"
