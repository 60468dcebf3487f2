"""The results of a voxelwise analysis: tables, statistical maps and figures."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from trialwise.core.arrays import Bools, Singles
from trialwise.core.errors import require_one_of
from trialwise.imaging.files import write_image
from trialwise.imaging.grid import Grid
from trialwise.storage.results import Results
from trialwise.storage.writers import create_file_stems

ALPHA = 0.05


@dataclass(frozen=True, eq=False, repr=False)
class Voxelwise(Results):
    """clusters       a row for each cluster above the forming threshold, significant or not
    peaks          up to three local peaks of each, more than 8 mm apart
    small_volumes  each small volume's clusters, or its highest voxel if it has none
    images         the images that were analysed, and their participants
    volumes        by contrast, arrays on `grid`: effect, t, z, clusters and significant
    background     for morphometry, the mean grey matter
    """

    NAME: ClassVar = "voxelwise"
    SHOWN: ClassVar = ("clusters", "small_volumes")
    FIGURES: ClassVar = ("glass_brain", "slices", "surface")

    clusters: pd.DataFrame
    peaks: pd.DataFrame
    small_volumes: pd.DataFrame
    images: pd.DataFrame
    volumes: dict[str, dict[str, Any]]
    grid: Grid
    mask: Bools
    background: Singles | None

    def image(self, kind: str = "t", contrast: str | None = None) -> Any:
        """One of the maps, as a nibabel image; by default of the first contrast."""
        require_one_of("contrast", contrast := contrast or next(iter(self.volumes)), self.volumes)
        require_one_of("map", kind, self.volumes[contrast])
        return self.grid.create_image(self.volumes[contrast][kind])

    def format_heading(self) -> str:
        settings, significant_count = self.settings, int((self.clusters["p_fwe"] <= ALPHA).sum())
        sides = {"both": "in both directions"}.get(settings["tail"], f"{settings['tail']} only")
        weighting = "".join(
            f", each {name} weighing equally" for name in settings["weighs_equally"]
        )
        model = (
            f", by ~ {settings['formula'].rpartition('~')[2].strip()}"
            if settings["formula"]
            else ""
        )
        method = "random field theory"
        if settings["correction"] == "permutation":
            method = (
                f"{settings['permutations']:,} {settings['shuffled']} (seed {settings['seed']})"
            )
        return (
            f"{'; '.join(self.volumes)} ({sides}{weighting}) in {settings['people']} people and "
            f"{settings['voxels']:,} voxels{model}.\n{significant_count} of "
            f"{len(self.clusters)} clusters formed at p < {settings['forming_p']:g} pass "
            f"family-wise correction by {method}."
        )

    def format_for_display(self, table: pd.DataFrame) -> pd.DataFrame:
        table = table.filter(regex="^(?!(peak_p|peak_effect|df|mm3|.*covers)$)")
        return table.drop(columns=["contrast"] * (len(self.volumes) == 1), errors="ignore")

    def get_extra_file_writers(self) -> dict[str, Callable[[Path], object]]:
        stems = create_file_stems(name.replace(" - ", " minus ") for name in self.volumes).values()
        volumes = {"mask": self.mask} | {
            f"{kind}_{stem}" if len(stems) > 1 else kind: volume
            for stem, contrast_volumes in zip(stems, self.volumes.values(), strict=True)
            for kind, volume in contrast_volumes.items()
        }
        return {f"{name}.nii.gz": partial(write_image, self.grid, v) for name, v in volumes.items()}

    def create_panels(self, prefix: str = "") -> list[Any]:
        """One figure panel per contrast."""
        from trialwise.plots.brains import Panel

        panels, forming_p = [], self.settings["forming_p"]
        for name, volumes in self.volumes.items():
            clusters = self.clusters[self.clusters["contrast"] == name]
            significant = clusters[clusters["p_fwe"] <= ALPHA]
            caption, displayed = f"clusters with corrected p < {ALPHA:g}", volumes["significant"]
            if not len(significant):
                caption = f"no cluster passes correction; uncorrected p < {forming_p:g}"
                displayed = np.where(volumes["clusters"] > 0, volumes["t"], 0)
            peaks = (significant if len(significant) else clusters)[["x", "y", "z"]].to_numpy()
            image = self.grid.create_image(np.nan_to_num(displayed))
            panels.append(Panel(f"{prefix}{name}: {caption}", image, peaks))
        return panels

    def get_figure_factories(self) -> dict[str, Callable[[], Any]]:
        from trialwise.plots import brains

        panels, is_grey = self.create_panels(), self.background is not None
        background = None if self.background is None else self.grid.create_image(self.background)
        figures: dict[str, Callable[[], Any]] = {
            "glass_brain": partial(brains.plot_glass_brain, panels),
            "slices": partial(brains.plot_slices, panels, background),
        }
        return figures | ({"surface": partial(brains.plot_surface, panels)} if is_grey else {})
