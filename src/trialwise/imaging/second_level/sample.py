"""The images of a group analysis, matched to participants."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd

from trialwise.core.arrays import Bools, Singles
from trialwise.core.errors import DataError, format_list, require_one_of
from trialwise.core.option_syntax import format_option
from trialwise.data.files import parse_entities
from trialwise.data.missing_codes import find_column_codes
from trialwise.data.options import is_confirmed
from trialwise.data.participant_rows import ParticipantRows
from trialwise.data.participants import read_unchecked_table
from trialwise.data.raw_table import normalize_name
from trialwise.data.sources import Source
from trialwise.imaging.bids_entities import RunName
from trialwise.imaging.files import (
    ImageFile,
    PathLike,
    Paths,
    expand_paths,
    find_images,
    get_image_stem,
)
from trialwise.imaging.grid import Grid
from trialwise.imaging.listed_maps import GREY_MASK, read_listed_maps
from trialwise.imaging.second_level.fit_predictors import (
    convert_estimates,
    find_formula_names,
    get_parameter_links,
)
from trialwise.imaging.second_level.matching import (
    FILE_COLUMNS,
    FIT_PARTICIPANT,
    find_population_predictors,
    join_parameters,
    join_participants,
)
from trialwise.imaging.second_level.vbm_covariates import adjust_formula
from trialwise.inference.results import Fit
from trialwise.options.fitting import PARAMETER_SCALES

MAX_VALUE_COUNT = 2**30


@dataclass(frozen=True, eq=False)
class Sample:
    """`rows` has one row per image, with its file as `image` and its index in it as `volume`."""

    rows: ParticipantRows
    notices: list[str]
    morphometry_directory: Path | None = None  # set for grey-matter maps
    fit: Fit | None = None
    pooled_estimates: dict[str, dict[str, float]] = field(default_factory=dict)
    companion_contrast: str | None = None
    table_columns: Sequence[str] = ()  # the columns of the participants table

    def adjust_model(self, formula: str | None, test: str | None) -> tuple[Sample, str | None]:
        """For grey matter, add intracranial volume, age and sex to `formula`, where available."""
        if self.morphometry_directory is None:
            return self, formula
        if formula is None:
            raise DataError(
                f"Grey matter requires a formula, such as {format_option('formula', 'group')}."
            )
        formula, table = adjust_formula(formula, test, self.rows.table, self.notices)
        return replace(self, rows=replace(self.rows, table=table)), formula

    def require_no_missing_codes(self, formula: str | None, confirm: Sequence[str]) -> None:
        """Checks the participants table's numeric columns that the formula uses."""
        table, formula_names = self.rows.table, find_formula_names(formula or "")
        for column in table.filter(list(self.table_columns)).select_dtypes("number"):
            if normalize_name(column) not in formula_names or is_confirmed(column, confirm):
                continue
            values = table[column].to_numpy(float, na_value=np.nan)
            for code in find_column_codes(column, values):
                raise DataError(
                    f"Participant {table['participant'][values == code].iloc[0]} has {column} = "
                    f"{code:g}, which looks like a code for a missing value. If it is one, leave "
                    "that cell empty. If it is a real value, add "
                    f"{format_option('confirm', str(column))}."
                )

    def convert_parameters(self, formula: str | None, scale: str) -> Sample:
        """A copy with the fitted parameters in `formula` on `scale` (link or natural)."""
        require_one_of("parameter_scale", scale, PARAMETER_SCALES)
        if self.fit is None or formula is None:
            return self
        participants = self.rows.table[FIT_PARTICIPANT]
        table, notices = convert_estimates(self.rows.table, self.fit, participants, formula, scale)
        self.notices.extend(notices)
        return replace(self, rows=replace(self.rows, table=table))

    def require_population_predictors(self, formula: str | None) -> None:
        """Omitting one would confound a group difference with the effect of the parameter."""
        formula_names, table = find_formula_names(formula or ""), self.rows.table
        if self.fit is None or not formula_names & set(
            map(normalize_name, get_parameter_links(self.fit))
        ):
            return
        constant = {normalize_name(name) for name in table if table[name].nunique() < 2}
        predictors = find_population_predictors(self.fit)
        if missing_predictors := [
            name for name in predictors if normalize_name(name) not in formula_names | constant
        ]:
            raise DataError(
                f"The fit shrank the estimates toward what {format_list(missing_predictors)} "
                "predicts. Add that to the formula, or use a fit without it."
            )

    def read_images(self, mask: PathLike | None = None) -> ImageStack:
        table = self.rows.table
        files = {name: ImageFile.open(name) for name in table["image"].unique()}
        first = next(iter(files.values()))
        for file in files.values():
            file.grid.require_same(first.grid, (str(file.path), str(first.path)))
        if mask := mask or (self.morphometry_directory and self.morphometry_directory / GREY_MASK):
            analysis_mask = ImageFile.open(mask).read_mask(first.grid)
        else:
            analysis_mask = _has_data(next(first.read_volumes()))
        if analysis_mask.sum() * len(table) > MAX_VALUE_COUNT:
            raise DataError(
                f"The images exceed the maximum of {MAX_VALUE_COUNT:,} values. Give a mask."
            )
        values = np.empty((len(table), analysis_mask.sum()), np.float32)
        pairs = zip(table["image"], table["volume"], strict=True)
        row_by_volume = {pair: row for row, pair in enumerate(pairs)}
        for name, file in files.items():
            for k, volume in enumerate(file.read_volumes()):
                if (name, k) in row_by_volume:
                    values[row_by_volume[name, k]] = file.grid.reorient(
                        volume, first.grid, ("", "")
                    )[analysis_mask]
        names = [
            f"{n}, volume {k + 1}" if files[n].volume_count > 1 else n for n, k in row_by_volume
        ]
        _reject_masks_and_duplicates(values, names)
        implicit_mask, notices = _compute_implicit_mask(values, names)
        analysis_mask[analysis_mask] = implicit_mask
        if unoriented := [file.path.name for file in files.values() if not file.has_orientation]:
            notices.append(
                f"{format_list(unoriented, 2)} do not record their orientation. They are read as "
                "in SPM, with x running from right to left. Check that left and right are correct."
            )
        return ImageStack(
            first.grid, analysis_mask, np.ascontiguousarray(values[:, implicit_mask].T), notices
        )


@dataclass(frozen=True, eq=False)
class ImageStack:
    grid: Grid
    mask: Bools
    values: Singles  # [voxel, image]
    notices: list[str]


def _has_data(values: Singles) -> Bools:
    """Voxels outside a participant's brain are NaN in SPM, and 0 in other programs."""
    return np.isfinite(values) & (values != 0)


def _compute_implicit_mask(values: Singles, names: Sequence[str]) -> tuple[Bools, list[str]]:
    has_data = _has_data(values)
    missing_counts = len(has_data) - has_data.sum(axis=0)
    counts = has_data.sum(axis=1)
    if missing_counts.all():
        raise DataError(
            f"No voxel has data in every image. {names[int(counts.argmin())]} has the fewest, "
            f"{counts.min():,}. Zeros and NaNs count as no data."
        )
    excluded_fractions = (~has_data[:, missing_counts == 1]).sum(axis=1) / (
        missing_counts <= 1
    ).sum()
    notices = [
        f"{name} alone lacks {fraction:.0%} of the voxels, which are excluded for all participants."
        for name, fraction in zip(names, excluded_fractions, strict=True)
        if fraction > 0.1
    ]
    return missing_counts == 0, notices


def _reject_masks_and_duplicates(values: Singles, names: Sequence[str]) -> None:
    name_by_digest: dict[bytes, str] = {}
    for row, name in zip(values, names, strict=True):
        valid_values = row[_has_data(row)]
        if len(valid_values) > 1 and valid_values.min() == valid_values.max():
            raise DataError(
                f"{name} has a constant value, like a mask. Give only participants' maps."
            )
        original = name_by_digest.setdefault(
            hashlib.sha1(row.data, usedforsecurity=False).digest(), name
        )
        if original != name and len(valid_values):
            raise DataError(f"{name} and {original} hold the same values. One is a copy.")


def collect_sample(
    images: Paths,
    participants: Source | None,
    select: Mapping[str, object] | None = None,
    contrast: str | None = None,
    scale: str | None = None,
    fit: Fit | None = None,
) -> Sample:
    """Match images to the table by file name or ID; by order only for a single 4D file."""
    paths = expand_paths(images)
    participant_table = (
        None if participants is None else read_unchecked_table(participants, names=FILE_COLUMNS)
    )
    listed = read_listed_maps(paths, contrast, scale)
    table = _build_image_table(find_images(paths)) if listed is None else listed.table
    notices = [] if listed is None else listed.notices
    if participant_table is not None:
        table = join_participants(table, participant_table, notices)
    if fit is not None:
        table = join_parameters(table, fit, notices)
    ids = pd.Categorical(table["participant"], table["participant"].unique())
    participant_frame = pd.DataFrame(index=pd.Index(ids.categories, name="participant"))
    rows = ParticipantRows(table.assign(participant=ids), participant_frame)
    selected_rows = rows.subset_rows(rows.match_rows(select)) if select else rows
    columns = [] if participant_table is None else list(participant_table.columns)
    if listed is None:
        return Sample(selected_rows, notices, None, fit, table_columns=columns)
    return Sample(
        selected_rows,
        notices,
        listed.morphometry_directory,
        fit,
        listed.pooled_estimates,
        listed.companion_contrast,
        columns,
    )


def _build_image_table(paths: Sequence[Path]) -> pd.DataFrame:
    if (is_duplicate := pd.Index([path.resolve() for path in paths]).duplicated()).any():
        raise DataError(f"{paths[int(is_duplicate.argmax())]} is listed twice.")
    counts = [ImageFile.open(path).volume_count for path in paths]
    if len(paths) > 1 and max(counts) > 1:
        raise DataError(
            f"{paths[counts.index(max(counts))]} holds {max(counts)} volumes. Give one map for "
            "each participant, or one 4D file for all of them. For scans, run `trialwise "
            "first-level` first."
        )
    if counts[0] > 1:
        volumes = np.arange(counts[0])
        ids = [f"volume {k + 1}" for k in volumes]
        return pd.DataFrame({"participant": ids, "image": str(paths[0]), "volume": volumes})
    runs = [RunName.from_path(path) for path in paths]
    unnamed = [path for path, run in zip(paths, runs, strict=True) if not run.participant]
    if 0 < len(unnamed) < len(paths):
        raise DataError(
            f"{unnamed[0]} has no sub- in its name, unlike the others. Is it a participant's map?"
        )
    table = pd.DataFrame(
        [parse_entities(p) | run.get_stage_labels() for p, run in zip(paths, runs, strict=True)]
    )
    table = table.loc[:, table.nunique() > 1].drop(columns=["sub", "ses"], errors="ignore")
    stems = [get_image_stem(path) for path in paths]
    names = stems if len(set(stems)) == len(stems) else map(str, paths)
    ids = [run.participant or name for run, name in zip(runs, names, strict=True)]
    return table.reindex(range(len(paths))).assign(
        participant=ids, image=list(map(str, paths)), volume=0
    )
