"""One test with and without a covariate, as Voon et al. asked whether w explains a difference."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from trialwise.core.errors import TrialwiseError
from trialwise.core.option_syntax import format_option
from trialwise.data.sources import Source
from trialwise.imaging.files import Paths
from trialwise.imaging.second_level.voxelwise import voxelwise
from trialwise.imaging.second_level.voxelwise_results import Voxelwise
from trialwise.storage.results import Results

_WHOLE_BRAIN = "whole brain"


@dataclass(frozen=True, eq=False, repr=False)
class SideBySide(Results):
    """side_by_side  per search volume, the highest peak without the covariate; the same voxel
    with it; and the smallest FWE-corrected p in that volume with it
    """

    NAME: ClassVar = "side_by_side"
    SHOWN: ClassVar = ("side_by_side",)
    FIGURES: ClassVar = ("side_by_side",)

    side_by_side: pd.DataFrame
    without: Voxelwise
    adjusted: Voxelwise

    def format_heading(self) -> str:
        name = self.settings["covariate"]
        return (
            f"Without {name}: {self.without.format_heading()}\n"
            f"With {name}: {self.adjusted.format_heading()}"
        )

    def get_figure_factories(self) -> dict[str, Callable[[], Any]]:
        from trialwise.plots import brains

        name = self.settings["covariate"]
        pairs = zip(
            self.without.create_panels(f"Without {name}, "),
            self.adjusted.create_panels(f"With {name}, "),
            strict=True,
        )
        return {
            "side_by_side": partial(
                brains.plot_glass_brain, [panel for pair in pairs for panel in pair]
            )
        }

    def save(self, folder: str | os.PathLike[str], *, plot: bool = True) -> list[str]:
        for name, result in (("without", self.without), ("with", self.adjusted)):
            result.save(Path(folder, name), plot=plot)
        return [*super().save(folder, plot=plot), "with/", "without/"]


def with_and_without(
    images: Paths,
    participants: Source | None = None,
    *,
    covariate: str,
    formula: str,
    **options: Any,
) -> SideBySide:
    """Run `voxelwise` twice on the same participants, with and without `covariate` in `formula`."""
    if not formula:
        raise TrialwiseError(f"A formula is required, such as {format_option('formula', 'group')}.")
    adjusted = voxelwise(images, participants, formula=f"{formula} + `{covariate}`", **options)
    unadjusted = voxelwise(images, participants, formula=formula, **options)
    if adjusted.settings["columns"] == unadjusted.settings["columns"]:
        raise TrialwiseError(
            f"The model already includes {covariate}. Remove it from the formula, or use "
            f"{format_option('adjust', False)}."
        )
    rows, adjusted_p = (
        [],
        _get_highest_peaks(adjusted).set_index(["volume", "contrast"])["peak_p_fwe"],
    )
    for peak in _get_highest_peaks(unadjusted).to_dict("records"):
        voxel_coordinates = np.linalg.solve(
            unadjusted.grid.affine, [peak["x"], peak["y"], peak["z"], 1]
        )[:3]
        maps, voxel = (
            adjusted.volumes[peak["contrast"]],
            tuple(voxel_coordinates.round().astype(int)),
        )
        rows.append(
            {name: peak[name] for name in ("volume", "contrast", "x", "y", "z")}
            | {"effect": peak["peak_effect"], "t": peak["peak_t"], "peak_p_fwe": peak["peak_p_fwe"]}
            | {"effect_with": float(maps["effect"][voxel]), "t_with": float(maps["t"][voxel])}
            | {"least_p_fwe_with": adjusted_p.get((peak["volume"], peak["contrast"]), np.nan)}
        )
    notice = (
        f"A difference that stops being significant is not thereby explained by {covariate}. "
        "Compare the effects, which shrink a little by selection alone."
    )
    notices = tuple(dict.fromkeys([*unadjusted.notices, *adjusted.notices, notice]))
    return SideBySide({"covariate": covariate}, notices, pd.DataFrame(rows), unadjusted, adjusted)


def _get_highest_peaks(analysis: Voxelwise) -> pd.DataFrame:
    table = pd.concat([analysis.clusters.assign(volume=_WHOLE_BRAIN), analysis.small_volumes])
    return table.drop_duplicates(["volume", "contrast"])
