"""Joins each image to its row of the participants table and to its fitted parameters."""

from pathlib import Path

import pandas as pd

from trialwise.core.errors import DataError, format_list
from trialwise.data.raw_table import format_cell, normalize_name
from trialwise.imaging.bids_entities import (
    index_by_normalized_label,
    infer_participant_ids,
    normalize_label,
)
from trialwise.imaging.files import get_image_stem, is_image
from trialwise.imaging.second_level.fit_predictors import get_parameter_links
from trialwise.inference.design.formulas import list_formula_columns
from trialwise.inference.fit_data import HIERARCHICAL_METHODS
from trialwise.inference.results import Fit
from trialwise.stats import dataframes

FILE_COLUMNS = ("image", "file", "filename", "file_name", "path")
FIT_PARTICIPANT = "fit_participant"  # the column of IDs as the fit spells them


def join_participants(
    images: pd.DataFrame, participant_table: pd.DataFrame, notices: list[str]
) -> pd.DataFrame:
    file_columns = [name for name in participant_table if normalize_name(name) in FILE_COLUMNS]
    if images["volume"].any():
        if len(participant_table) != len(images):
            raise DataError(
                f"The table has {len(participant_table)} rows, for {len(images)} volumes."
            )
        rows = list(range(len(participant_table)))
        notices.append("The file's volumes are assumed to be in the order of the table's rows.")
    elif file_columns:
        rows = _match_rows_by_file(_get_sources(images), participant_table[file_columns[0]])
    else:
        participant_table, rows = _match_rows_by_id(images, participant_table)
    if len(unmatched := participant_table.drop(index=rows)):
        unmatched_ids = (
            unmatched["participant"] if "participant" in unmatched else unmatched.iloc[:, 0]
        )
        notices.append(
            f"The table lists {format_list(unmatched_ids, 5)}, for whom there is no image."
        )
    matched = (
        participant_table.iloc[rows]
        .reset_index(drop=True)
        .drop(columns=[*file_columns, "volume"], errors="ignore")
    )
    matched_columns = set(map(normalize_name, matched.columns))
    return matched.join(
        images[[name for name in images if normalize_name(name) not in matched_columns]]
    )


def _match_rows_by_file(images: "pd.Series[str]", file_column: "pd.Series[str]") -> list[int]:
    """Match each image to the row that holds a suffix of its path, with or without the extension.

    Morphometry stores truncated paths, so there the row's path may also be the longer one.
    """
    rows_by_path: dict[tuple[str, ...], list[int]] = {}
    rows_by_suffix: dict[tuple[str, ...], list[int]] = {}
    for row, text in enumerate(file_column):
        path = Path(format_cell(text).replace("\\", "/"))
        parts = (*path.parts[:-1], get_image_stem(path) if is_image(path) else path.name)
        rows_by_path.setdefault(parts, []).append(row)
        for k in range(1, len(parts)):
            rows_by_suffix.setdefault(parts[k:], []).append(row)
    rows = []
    for image in images:
        is_truncated = images.name == "source"
        path = Path(image) if is_truncated else Path(image).absolute()
        parts = (*path.parts[:-1], get_image_stem(path))
        matches = [row for k in range(len(parts)) for row in rows_by_path.get(parts[k:], [])]
        matches += rows_by_suffix.get(parts, []) * is_truncated
        if len(matches) != 1 or matches[0] in rows:
            raise DataError(
                f"{image} must match exactly one unshared row of column {file_column.name}."
            )
        rows += matches
    return rows


def _match_rows_by_id(
    images: pd.DataFrame, participant_table: pd.DataFrame
) -> tuple[pd.DataFrame, list[int]]:
    """Without a `participant` column, the first column holds the IDs."""
    if "participant" not in participant_table:
        participant_table = participant_table.assign(
            participant=participant_table.iloc[:, 0].map(format_cell)
        )
    ids = participant_table["participant"]
    id_by_label = index_by_normalized_label(ids.unique())
    matched_ids = [id_by_label.get(normalize_label(name)) for name in images["participant"]]
    if not any(matched_ids):
        matched_ids = infer_participant_ids(
            [Path(name) for name in _get_sources(images)], ids.unique()
        )
    if None in matched_ids:
        raise DataError(
            f"The table has no row for {_get_sources(images).iloc[matched_ids.index(None)]}. "
            f"Its IDs are {format_list(ids.unique(), 3)}. Put the ID in the file's name, or add "
            "a column `image` that names each file."
        )
    # With several rows per participant, match on session and run too.
    common_columns = [
        name for name in ("session", "run") if name in participant_table and name in images
    ]
    key_columns = common_columns if ids.duplicated().any() else []
    keys = pd.MultiIndex.from_arrays(
        [
            ids,
            *(
                dataframes.read_labels(participant_table, n).map(normalize_label)
                for n in key_columns
            ),
        ]
    )
    if keys.has_duplicates:
        raise DataError(
            f"Participant {ids[keys.duplicated()].iloc[0]} has several rows. Add a column `image` "
            "that names each row's file."
        )
    rows = keys.get_indexer(
        pd.MultiIndex.from_arrays(
            [matched_ids, *(images[n].map(normalize_label) for n in key_columns)]
        )
    )
    if (rows < 0).any():
        raise DataError(
            f"The table has no row for the session of {_get_sources(images)[rows < 0].iloc[0]}."
        )
    return participant_table, list(rows)


def _get_sources(images: pd.DataFrame) -> "pd.Series[str]":
    """The paths of the user's input files: for morphometry, the T1 images."""
    return images["source" if "source" in images else "image"]


def join_parameters(images: pd.DataFrame, fit: Fit, notices: list[str]) -> pd.DataFrame:
    """`images` with a column per parameter, which is NaN for participants not in `fit`."""
    estimates = fit.participants[list(get_parameter_links(fit))]
    if duplicate_columns := [
        name for name in images if normalize_name(name) in map(normalize_name, estimates.columns)
    ]:
        raise DataError(
            f"Both the table and the fit have {format_list(duplicate_columns)}. Keep only one."
        )
    id_by_label = index_by_normalized_label(estimates.index)
    matched_ids = [id_by_label.get(normalize_label(name)) for name in images["participant"]]
    if not any(matched_ids):
        matched_ids = infer_participant_ids(
            [Path(name) for name in _get_sources(images)], estimates.index
        )
    if not any(matched_ids):
        raise DataError(
            "No image matches the fit, whose participant IDs are "
            f"{format_list(estimates.index, 3)}."
        )
    if not fit.converged:
        notices.append("The fit did not converge, so its estimates are unreliable.")
    return images.join(estimates.reindex(matched_ids).reset_index(names=FIT_PARTICIPANT))


def find_population_predictors(fit: Fit) -> list[str]:
    """The between-subject predictors toward which a hierarchical fit shrank its estimates."""
    if fit.settings["method"] not in HIERARCHICAL_METHODS:
        return []
    parts = [part for text in fit.settings["formula"] for part in text.split(";") if part.strip()]
    columns = filter(
        None, [fit.settings["by"], *(c for part in parts for c in list_formula_columns(part))]
    )
    participant_index = fit.trials.participant_index
    return [
        column
        for column in dict.fromkeys(columns)
        if pd.Series(fit.trials.get_labels(column)).groupby(participant_index).nunique().max() == 1
    ]
