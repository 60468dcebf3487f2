"""Joins the participants table to the participants in the trials."""

from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from trialwise.core.errors import DataError, format_list
from trialwise.data.column_names import ID_NAMES, LABEL_COLUMNS, rename_columns, require_columns
from trialwise.data.raw_table import RawTable, ReaderHints, find_name, normalize_name
from trialwise.data.sources import Source, open_table


def read_participant_ids(raw: RawTable) -> Any:
    ids = raw.read_labels("participant", exact=True, blanks=[""])
    raw.reject_rows(ids.isna(), "participant", "Every row needs its participant's ID.")
    casefolded = ids.categories.str.casefold()
    remedy = (
        "Another ID differs from it only in letter case. Make them the same, or clearly different."
    )
    raw.reject_rows(casefolded.duplicated()[ids.codes], "participant", remedy)
    return ids


def _open_with_ids(source: Source, names: Iterable[str], id_name: str | None) -> RawTable:
    """The table, with the first column that is named like an ID as `participant`."""
    id_names = [*ID_NAMES] if id_name is None else [normalize_name(id_name), *ID_NAMES]
    expected = {*id_names, *map(normalize_name, names)}
    raw = open_table(
        source, ReaderHints(expected, {*id_names, *LABEL_COLUMNS}, set(), set(id_names))
    )
    present = {normalize_name(name) for name in raw.cells.columns}
    id_columns = [name for name in id_names if name in present]
    return rename_columns(raw, {"participant": id_columns[0]} if id_columns else {})


def _infer_columns(raw: RawTable, names: Iterable[str]) -> pd.DataFrame:
    """Numeric or text columns. With categoricals, row order would decide a reference level."""
    table = pd.DataFrame({name: raw.infer_column(name) for name in names}, range(len(raw.cells)))
    return table.astype(dict.fromkeys(table.select_dtypes("category"), "str"))


def read_participants(
    source: Source, requested_ids: pd.Index, columns: Mapping[str, str]
) -> pd.DataFrame:
    """A row for each of `requested_ids`. `source` may also list participants without trials."""
    raw = _open_with_ids(source, [], columns.get("participant"))
    require_columns(raw, ["participant"])
    ids = pd.Index(read_participant_ids(raw).astype("str")).str.casefold()
    raw.reject_rows(
        ids.duplicated(), "participant", "That ID is listed twice. Keep one row for each."
    )
    rows = ids.get_indexer(requested_ids.str.casefold())
    if (rows < 0).any():
        unmatched_ids = raw.cells["participant"][~ids.isin(requested_ids.str.casefold())]
        hint = (
            f" It does list {format_list(unmatched_ids, 3)}, who have no trials."
            if len(unmatched_ids)
            else ""
        )
        raise DataError(
            f"{raw.source} has no row for participant "
            f"{format_list(requested_ids[rows < 0], 5)}.{hint} "
            "Add the rows, or correct the IDs, which are text: 007 is not 7."
        )
    raw = raw.take_rows(rows)
    return _infer_columns(raw, raw.cells.columns.drop("participant")).set_axis(requested_ids)


def read_unchecked_table(
    source: Source, participants: Source | None = None, names: Iterable[str] = ()
) -> pd.DataFrame:
    """`reader.read_table` without its check for missing-value codes."""
    raw = _open_with_ids(source, names, None)
    table = _infer_columns(raw, raw.cells.columns)
    if participants is not None:
        require_columns(raw, ["participant"])
    if "participant" in table:
        ids = read_participant_ids(raw)
        table["participant"] = pd.Series(ids).astype("str")
        if participants is not None:
            participant_table = read_participants(participants, ids.categories, {})
            new_columns = [
                name for name in participant_table.columns if find_name(name, table.columns) is None
            ]
            table[new_columns] = (
                participant_table[new_columns].iloc[ids.codes].reset_index(drop=True)
            )
    return table
