"""Regions of interest (ROIs): spheres, mask files and atlas labels."""

import os
import re
from collections.abc import Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from trialwise.core.arrays import Bools, Floats
from trialwise.core.errors import DataError, TrialwiseError, format_unknown, require_in_range
from trialwise.core.option_syntax import format_option
from trialwise.imaging.atlases import Atlas
from trialwise.imaging.files import ImageFile, get_image_stem, is_image
from trialwise.imaging.grid import Grid

type Areas = Mapping[str, Any] | Sequence[Any] | str | os.PathLike[str] | None
"""ROIs, named by key or by their text. Each is a component or a list of them (their union): a
mask file, an atlas label, or a sphere's centre (x, y, z) with an optional radius."""

VOON = "voon"
# Atlas labels, and fallback spheres. Those of area 46 are centred on the paper's peaks.
_VOON_REGIONS: dict[str, tuple[list[str], list[tuple[int, ...]]]] = {
    "caudate": (["Caudate"], []),
    "putamen": (["Putamen"], []),
    "ventral striatum": (["Accumbens", "N_Acc"], [(-10, 10, -8, 8), (10, 10, -8, 8)]),
    "medial orbitofrontal": (["Frontal_Med_Orb", "Rectus"], []),
    "area 46": (["46", "BA46", "Brodmann area 46"], [(-45, 20, 27, 12), (53, 23, 26, 12)]),
    "parietal": (["Parietal_Sup", "Parietal_Inf"], []),
}
_NUMBER_PATTERN = r"\s*-?\d+(\.\d*)?\s*"


def normalize_areas(areas: Areas) -> dict[str, Any]:
    if isinstance(areas, Mapping):
        return dict(areas)
    area_list = (
        [areas] if isinstance(areas, str | os.PathLike) or _is_centre(areas) else areas or []
    )
    areas_by_name = {
        get_image_stem(Path(str(a))) if is_image(str(a)) else str(a): a for a in area_list
    }
    if len(areas_by_name) < len(area_list):
        raise TrialwiseError("Two regions have the same name. Give each its own, as in NAME=FILE.")
    return areas_by_name


def _is_centre(component: Any) -> bool:
    is_list = isinstance(component, tuple | list | np.ndarray)
    return is_list and len(component) in (3, 4) and all(isinstance(x, Real) for x in component)


def _parse_components(area: Any) -> list[Any]:
    if isinstance(area, str) and not Path(area).is_file():
        text = re.sub(r"(^|[,+])\s*\+", r"\1", area.replace("\N{MINUS SIGN}", "-"))
        parts = [part.strip() for part in text.split("+")]
        centre = re.compile(rf"{_NUMBER_PATTERN}(,{_NUMBER_PATTERN}){{2,3}}")
        return [tuple(map(float, p.split(","))) if centre.fullmatch(p) else p for p in parts]
    if _is_centre(area) or not isinstance(area, tuple | list):
        return [area]
    return [component for part in area for component in _parse_components(part)]


class RoiMaskBuilder:
    """Builds ROI masks on `grid`, intersected with the analysis `mask`."""

    def __init__(self, grid: Grid, mask: Bools, atlases: Sequence[Atlas], radius: float) -> None:
        self.grid, self.mask, self.radius = grid, mask, radius
        self.atlases = [(atlas, atlas.resample_codes(grid)) for atlas in atlases]
        self.notices: list[str] = []
        self._world_coordinates: Floats = grid.to_world(np.moveaxis(np.indices(grid.shape), 0, -1))

    def build_masks(self, areas: Mapping[str, Any], *, split: bool = False) -> dict[str, Bools]:
        masks: dict[str, Bools] = {}
        if isinstance(areas.get(VOON), str) and areas[VOON] == VOON:
            areas = self._get_voon_regions() | {
                name: area for name, area in areas.items() if name != VOON
            }
        for name, area in areas.items():
            roi_mask = np.any(
                [self._build_component_mask(component) for component in _parse_components(area)],
                axis=0,
            )
            x = self._world_coordinates[..., 0]
            hemispheres = {
                f"{name} (left)": roi_mask & (x < -0.01),
                f"{name} (right)": roi_mask & (x > 0.01),
            }
            # Split only if each hemisphere has over a fifth of the voxels.
            is_bilateral = split and all(
                hemisphere.sum() > roi_mask.sum() / 5 for hemisphere in hemispheres.values()
            )
            masks |= hemispheres if is_bilateral else {name: roi_mask}
        return {name: self._intersect_with_mask(name, roi_mask) for name, roi_mask in masks.items()}

    def _get_voon_regions(self) -> dict[str, Any]:
        def has_label(label: str) -> bool:
            # A bare number is a Brodmann area only in an atlas of that name.
            matching_atlases = [atlas for atlas, _ in self.atlases if atlas.find_codes(label)]
            return bool(matching_atlases) and (
                not label.isdecimal() or "brodmann" in matching_atlases[0].name.lower()
            )

        if not all(
            spheres or any(map(has_label, labels)) for labels, spheres in _VOON_REGIONS.values()
        ):
            raise TrialwiseError(
                f"Voon's regions need the AAL atlas, as in {format_option('atlas', 'aal')}."
            )
        areas: dict[str, Any] = {}
        for name, (labels, fallback) in _VOON_REGIONS.items():
            if available_labels := [label for label in labels if has_label(label)]:
                areas[name] = available_labels
            else:
                areas[f"{name} (spheres)"] = fallback
        return areas

    def _intersect_with_mask(self, name: str, roi_mask: Bools) -> Bools:
        intersection: Bools = roi_mask & self.mask
        if not intersection.any():
            raise DataError(f"The region {name} has no voxel with data from all participants.")
        if (coverage := intersection.sum() / roi_mask.sum()) < 0.5:
            self.notices.append(f"Only {coverage:.0%} of {name} has data from everybody.")
        return intersection

    def _build_component_mask(self, component: Any) -> Bools:
        if _is_centre(component):
            radius = component[3] if len(component) > 3 else self.radius
            require_in_range("A sphere's radius", radius, 0.1, 200)
            squared_distance = np.square(
                self._world_coordinates - np.array(component[:3], float)
            ).sum(axis=-1)
            return squared_distance <= radius**2 + 1e-4
        if is_image(str(component)):
            return ImageFile.open(component).read_mask(self.grid)
        for atlas, codes in self.atlases:
            if label_codes := atlas.find_codes(str(component)):
                return np.isin(codes, label_codes)
        if not self.atlases:
            raise TrialwiseError(
                f"'{component}' is not a mask's file or a centre such as 10,12,-4. "
                f"If it is a label, give its {format_option('atlas')}."
            )
        labels = [label for atlas, _ in self.atlases for label in atlas.labels.values()]
        raise TrialwiseError(format_unknown("label", component, labels))
