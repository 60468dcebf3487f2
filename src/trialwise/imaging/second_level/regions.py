"""Region-of-interest analysis: participants' mean effects, and group comparisons."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from trialwise.core.arrays import Bools, Floats
from trialwise.core.errors import DataError, TrialwiseError, format_list
from trialwise.core.option_syntax import format_option
from trialwise.data.options import to_strings
from trialwise.data.participant_rows import ParticipantRows
from trialwise.data.raw_table import normalize_name
from trialwise.data.sources import Source
from trialwise.imaging.atlases import Atlases, read_atlases
from trialwise.imaging.files import PathLike, Paths, write_image
from trialwise.imaging.grid import Grid
from trialwise.imaging.roi import Areas, RoiMaskBuilder, normalize_areas
from trialwise.imaging.second_level import region_tests
from trialwise.imaging.second_level.outcome_conjunction import check_regions
from trialwise.imaging.second_level.peak_regions import define_peak_regions
from trialwise.imaging.second_level.sample import collect_sample
from trialwise.imaging.second_level.shrinkage import require_unshrunk_groups
from trialwise.imaging.second_level.voxelwise_results import Voxelwise
from trialwise.inference.design.formulas import list_formula_columns
from trialwise.inference.results import Fit
from trialwise.options.base import document_options
from trialwise.options.second_level import RegionOptions, SampleOptions
from trialwise.stats import dataframes
from trialwise.storage.results import Results
from trialwise.storage.writers import create_file_stems

_MAX_REGIONS = 500


@dataclass(frozen=True, eq=False, repr=False)
class Regions(Results):
    """values     each participant's mean in each region or, for morphometry, its ml of grey matter
    means      each group's, with its standard error, 95% interval and Cohen's d from 0
    tests      Welch's tests between groups, or the test of a formula

    subgroups  the same within each group, between the levels of `subgroup`
    sizes      each region's voxels and centre
    """

    NAME: ClassVar = "regions"
    SHOWN: ClassVar = ("means", "tests", "subgroups")
    FIGURES: ClassVar = ("regions", "subgroups")

    values: pd.DataFrame
    means: pd.DataFrame
    tests: pd.DataFrame
    subgroups: pd.DataFrame
    sizes: pd.DataFrame
    grid: Grid
    masks: dict[str, Bools]

    def format_heading(self) -> str:
        participant_count = self.values["participant"].nunique()
        measure = "Grey matter (ml)" if self.settings["grey_matter"] else "Mean effects"
        model = (
            f", by ~ {formula.rpartition('~')[2].strip()}"
            if (formula := self.settings["formula"])
            else ""
        )
        return f"{measure} of {participant_count} people in {format_list(self.masks)}{model}."

    def get_extra_file_writers(self) -> dict[str, Callable[[Path], object]]:
        stems = create_file_stems(self.masks, "region-")
        return {
            f"{stems[n]}.nii.gz": partial(write_image, self.grid, m) for n, m in self.masks.items()
        }

    def get_figure_factories(self) -> dict[str, Callable[[], Any]]:
        from trialwise.plots.imaging import plot_region_bars, plot_region_slopes

        values, repeat_columns = _use_adjusted_effects(self.values), self.settings["each"]
        label = "Grey matter, ml" if self.settings["grey_matter"] else "Effect"
        label += ", adjusted" * ("+" in (self.settings["formula"] or ""))
        figures: dict[str, Any] = {
            "regions": partial(plot_region_bars, values, repeat_columns, label)
        }
        if "predictor" in values:
            figures["regions"] = partial(
                plot_region_slopes, values, repeat_columns, label, self.tests["contrast"][0]
            )
        if len(self.subgroups):
            figures["subgroups"] = partial(
                plot_region_bars, values, repeat_columns, label, subgroups=True
            )
        return figures


@document_options(RegionOptions, SampleOptions)
def regions(
    images: Paths,
    participants: Source | None = None,
    *,
    areas: Areas = None,
    peaks: PathLike | Voxelwise | None = None,
    radius: float = SampleOptions.radius,
    hemispheres: str = RegionOptions.hemispheres,
    atlas: Atlases = (),
    by: str | None = None,
    subgroup: str | None = None,
    formula: str | None = None,
    fit: Fit | None = None,
    parameter_scale: str = SampleOptions.parameter_scale,
    adjust: bool = SampleOptions.adjust,
    equal_variances: bool = SampleOptions.equal_variances,
    confirm: str | Sequence[str] = (),
    reference: str | None = None,
    select: Mapping[str, object] | None = None,
    contrast: str | None = None,
) -> Regions:
    """Average participants' maps within regions, and compare groups by Welch's test.

    `images` is as for `voxelwise`. `areas` is by name: a mask's file, an atlas's label, a sphere's
    centre, or a list of them. Native and z-normalised effects are both reported.
    `p_corrected` is Bonferroni's over all regions and pairs, and `p_in_region` over the pairs.
    """
    arguments = dict(locals())  # for the companion test, which must have the same settings
    RegionOptions.validate_arguments(arguments)
    SampleOptions.validate_arguments(arguments)
    sample = collect_sample(images, participants, select, contrast, fit=fit)
    rows, notices, is_morphometry = (
        sample.rows,
        sample.notices,
        sample.morphometry_directory is not None,
    )
    group_columns = (
        n for n in rows.table if normalize_name(n) == "group" and rows.table[n].nunique() > 1
    )
    by, repeat_columns = (
        by or next(map(str, group_columns), None),
        _find_repeated_measure_columns(rows),
    )
    if is_morphometry and adjust and (formula or by or subgroup):
        sample, formula = sample.adjust_model(formula or f"`{by or subgroup}`", None)
    sample = sample.convert_parameters(formula, parameter_scale)
    rows = sample.rows
    sample.require_no_missing_codes(formula, to_strings(confirm))
    sample.require_population_predictors(formula)
    if equal_variances and not formula:
        raise TrialwiseError(
            f"{format_option('equal_variances')} applies to a formula. "
            f"Add one, as in {format_option('formula', 'group')}."
        )
    participant_table = _build_participant_table(rows, repeat_columns, by, subgroup)
    if adjust and (formula or (by and participant_table["group"].nunique() > 1)):
        require_unshrunk_groups(sample, formula or f"`{by}`", None)
    requested_areas, peak_areas = normalize_areas(areas), {}
    if peaks is not None:
        compared_columns = [by, subgroup, *list_formula_columns(formula or None)[:1]]
        peak_areas = define_peak_regions(
            peaks, participant_table, compared_columns, radius * (hemispheres == "joined"), notices
        )
    if not 0 < len(requested_areas | peak_areas) <= _MAX_REGIONS:
        options = f"{format_option('areas')} or {format_option('peaks')}"
        raise TrialwiseError(f"Name from 1 to {_MAX_REGIONS} regions, by {options}.")
    stack = sample.read_images()
    mask_builder = RoiMaskBuilder(stack.grid, stack.mask, read_atlases(atlas, stack.grid), radius)
    peak_masks = mask_builder.build_masks(peak_areas)
    masks = peak_masks | mask_builder.build_masks(requested_areas, split=hemispheres == "split")

    def summarize_region(mask: Bools) -> Floats:
        means = stack.values[mask[stack.mask]].mean(axis=0, dtype=float)
        return means * mask.sum() * stack.grid.voxel_mm3 / 1000 if is_morphometry else means

    region_tables = [
        participant_table.assign(region=name, effect=summarize_region(mask))
        for name, mask in masks.items()
    ]
    values, tests = pd.concat(region_tables, ignore_index=True), pd.DataFrame()
    if formula:
        tests, values = region_tests.fit_region_models(
            rows,
            values,
            repeat_columns,
            formula,
            to_strings(reference or ()),
            equal_variances=equal_variances,
        )
    elif by:
        tests = region_tests.compare_groups(values, repeat_columns, reference)
    tested_values = _use_adjusted_effects(values)
    centres = [
        stack.grid.to_world(np.argwhere(mask)).mean(axis=0).round(1) for mask in masks.values()
    ]
    sizes = pd.DataFrame({"region": list(masks), "voxels": [mask.sum() for mask in masks.values()]})
    means = region_tests.compute_region_means(tested_values, repeat_columns, list(peak_masks))
    result = Regions(
        settings={
            "radius": radius,
            "hemispheres": hemispheres,
            "by": by,
            "subgroup": subgroup,
            "formula": formula,
            "parameter_scale": parameter_scale if fit else None,
            "equal_variances": equal_variances,
            "each": repeat_columns,
            "first_level_contrast": contrast,
            "grey_matter": is_morphometry,
            "at_peaks": list(peak_masks),
        },
        notices=(*notices, *stack.notices, *mask_builder.notices),
        values=values,
        means=means.drop(columns=["cohens_d", "p"] * is_morphometry),
        tests=tests,
        subgroups=region_tests.compare_subgroups(tested_values, repeat_columns, subgroup)
        if subgroup
        else pd.DataFrame(),
        sizes=sizes.join(pd.DataFrame(centres, columns=["x", "y", "z"])),
        grid=stack.grid,
        masks=masks,
    )
    if sample.companion_contrast is None:
        return result
    arguments["contrast"] = sample.companion_contrast
    return check_regions(result, lambda: regions(**arguments))


def _use_adjusted_effects(values: pd.DataFrame) -> pd.DataFrame:
    return values.assign(effect=values.get("adjusted", values["effect"]))


def _find_repeated_measure_columns(rows: ParticipantRows) -> list[str]:
    """The columns that distinguish a participant's images. Each level is analysed separately."""
    table, repeat_columns = rows.table, list[str]()

    def count_duplicates(names: list[str]) -> int:
        return int(table.duplicated(["participant", *names]).sum())

    labels = table.filter(regex="^(?!(participant|image|source|volume|.*_ml)$)")
    for name in labels.nunique().sort_values(kind="stable").index:
        repeat_columns += [name] * (
            count_duplicates([*repeat_columns, name]) < count_duplicates(repeat_columns)
        )
    if count_duplicates(repeat_columns):
        duplicates = table[table.duplicated(["participant", *repeat_columns], keep=False)]
        raise DataError(
            f"{format_list(duplicates['image'][:2])} are of the same participant. Use only one."
        )
    return repeat_columns


def _build_participant_table(
    rows: ParticipantRows, repeat_columns: list[str], by: str | None, subgroup: str | None
) -> pd.DataFrame:
    participant_table = rows.table[["participant", *repeat_columns]].astype("str")
    for output_column, column in (("group", by), ("subgroup", subgroup)):
        if column is not None:
            participant_table[output_column] = dataframes.read_labels(rows.table, column)
    if by and (is_missing := participant_table["group"].isna()).any():
        raise DataError(
            f"Participant {format_list(participant_table['participant'][is_missing], 5)} has no "
            f"{by}."
        )
    return participant_table
