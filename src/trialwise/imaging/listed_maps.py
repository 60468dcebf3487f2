"""The maps that an upstream analysis lists in its output. Only these enter a group analysis."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from trialwise.core.errors import DataError, TrialwiseError, format_list, require_one_of
from trialwise.core.option_syntax import format_option
from trialwise.data.participants import read_unchecked_table
from trialwise.storage.results import get_unfinished_marker, read_settings

PREPROCESS, FIRST_LEVEL, MORPHOMETRY = "preprocess", "first_level", "morphometry"
MEAN_GREY, GREY_MASK = "mean_grey.nii.gz", "grey_mask.nii.gz"
SCALES = ("native", "z")


@dataclass(frozen=True)
class MapListing:
    table: pd.DataFrame
    notices: list[str]
    morphometry_directory: Path | None = None
    pooled_estimates: dict[str, dict[str, float]] = field(default_factory=dict)
    companion_contrast: str | None = None  # the outcome-adjusted one, for a prediction error


def is_output_directory(directory: Path, command: str) -> bool:
    """Whether `command` wrote to `directory`, even if it did not finish."""
    return (directory / f"{command}.json").is_file() or get_unfinished_marker(
        directory, command
    ).exists()


def read_listed_maps(
    paths: Sequence[Path], contrast: str | None, scale: str | None
) -> MapListing | None:
    """None unless `paths` is one such output directory. If `scale` is None, all scales."""
    if len(paths) == 1 and is_output_directory(paths[0], FIRST_LEVEL):
        return _read_first_level_maps(paths[0], contrast, scale)
    if contrast is not None:
        raise TrialwiseError(
            f"{format_option('contrast')} requires the output directory of `trialwise first-level`."
        )
    if len(paths) == 1 and is_output_directory(paths[0], MORPHOMETRY):
        return _read_morphometry_maps(paths[0])
    return None


def _read_morphometry_maps(directory: Path) -> MapListing:
    read_settings(directory, MORPHOMETRY)
    table, quality = (
        read_unchecked_table(directory / f"{name}.csv") for name in ("volumes", "quality")
    )
    failed = quality["image"][quality["error"].notna()]
    notices = [f"These failed quality control, and are left out: {format_list(failed)}."] * bool(
        len(failed)
    )
    participants = table.get("participant", table["image"]).fillna(table["image"])
    rows = table.drop(columns=["modulated", "smoothed"], errors="ignore").assign(
        participant=participants,
        intracranial_ml=table["intracranial_ml"].groupby(participants).transform("mean"),
        source=table["image"],
        image=[str(directory / name) for name in table["smoothed"]],
        volume=0,
    )
    return MapListing(rows, notices, directory)


def _read_first_level_maps(directory: Path, contrast: str | None, scale: str | None) -> MapListing:
    settings = read_settings(directory, FIRST_LEVEL)
    names = list(settings["contrasts"])
    if contrast is None and len(names) > 1:
        raise TrialwiseError(f"Say which {format_option('contrast')}: {format_list(names, 20)}.")
    companions = settings.get("companion_contrasts", {})
    if (contrast := contrast or names[0]) not in companions.values():
        require_one_of("contrast", contrast, names)
    table = read_unchecked_table(directory / "maps.csv")
    table = table[table["contrast"].astype("str") == contrast]
    if not len(table):
        raise DataError(f"No participant in {directory} has a map of {contrast}.")
    if scale is not None:
        require_one_of("scale", scale, table["scale"].unique())
        table = table[table["scale"] == scale]
    missing = [
        participant
        for participant in settings["participants"]
        if participant not in set(table["participant"])
    ]
    notices = [f"The first level has no map of {contrast} for {format_list(missing, 5)}."] * bool(
        missing
    )
    rows = table.filter(["participant", "session", "scale"]).assign(
        image=[str(directory / name) for name in table["effect"]], volume=0
    )
    estimates = settings.get("pooled_estimates", {})
    return MapListing(
        rows.reset_index(drop=True), notices, None, estimates, companions.get(contrast)
    )
