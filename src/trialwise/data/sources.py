"""Opens a file, directory, glob or DataFrame as one raw table."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
from pandas.api.types import is_scalar

from trialwise.core.errors import DataError
from trialwise.data.column_names import STANDARD_COLUMNS
from trialwise.data.files import are_names_ids, find_files, parse_name_fields
from trialwise.data.formats import read_file
from trialwise.data.raw_table import RawTable, ReaderHints, check_row_count, normalize_name

type Source = str | os.PathLike[str] | pd.DataFrame


def open_table(source: Source, hints: ReaderHints, file_name: str | None = None) -> RawTable:
    """All files of `source`, concatenated, without blank rows or unnamed columns."""
    if isinstance(source, pd.DataFrame):
        index_names = [n for n in source.index.names if n is not None and n not in source.columns]
        cells = source.reset_index(index_names) if index_names else source
        check_row_count("the DataFrame", len(cells))
        return _trim_table(RawTable.from_cells(cells, "the DataFrame", range(len(cells))))
    if not isinstance(source, str | os.PathLike):
        raise DataError(
            f"Expected a file, folder, glob or DataFrame, not a {type(source).__name__}."
        )
    paths = find_files(Path(source).expanduser())
    use_names = file_name is None and are_names_ids(paths)
    parts, rows = [], 0
    for path in paths:
        raw, fields = _trim_table(read_file(path, hints)), parse_name_fields(path, file_name)
        present = {normalize_name(name) for name in raw.cells.columns}
        if use_names and not present & hints.participant:
            fields.setdefault("participant", path.stem)
        # A pattern overrides the file's columns. Without one, the name only adds missing ones.
        fields = {name: value for name, value in fields.items() if file_name or name not in present}
        unused = {n: f"{n} (unused)" for n in raw.cells.columns if normalize_name(n) in fields}
        parts.append(RawTable(raw.cells.rename(columns=unused).assign(**fields)) if fields else raw)
        rows += len(raw.cells)
        check_row_count(str(source), rows)
    return parts[0] if len(parts) == 1 else _concatenate_tables(parts)


def _trim_table(raw: RawTable) -> RawTable:
    names = [str(name).strip() for name in raw.cells.columns]
    for k, name in enumerate(names):
        if name and normalize_name(name) in map(normalize_name, names[:k]):
            if normalize_name(name) in STANDARD_COLUMNS:
                raise DataError(
                    f"{raw.source} has two columns called '{name.lower()}'. Rename one."
                )
            names[k] = f"{name} (column {k + 1})"
    cells = raw.cells.set_axis(names, axis=1).loc[:, [bool(name) for name in names]]
    for name in cells.columns[cells.dtypes == "object"]:
        cells[name] = cells[name].map(lambda cell: cell if is_scalar(cell) else str(cell))
    raw = RawTable(cells)
    blank_rows = np.flatnonzero(raw.cells.iloc[:, :1].isna().to_numpy().all(axis=1))
    blank_rows = (
        blank_rows[raw.cells.iloc[blank_rows].isna().all(axis=1)] if len(blank_rows) else blank_rows
    )
    if len(blank_rows) == len(raw.cells):
        raise DataError(f"{raw.source} has no rows of data.")
    return (
        raw.take_rows(np.delete(np.arange(len(raw.cells)), blank_rows)) if len(blank_rows) else raw
    )


def _concatenate_tables(parts: list[RawTable]) -> RawTable:
    """Align columns by name. Missing ones are recorded, since blanks would be read as misses."""
    spelling: dict[str, str] = {}
    tables = [
        part.cells.rename(columns=lambda name: spelling.setdefault(normalize_name(name), name))
        for part in parts
    ]
    missing_columns = {
        part.source: set(spelling.values()) - set(t.columns)
        for part, t in zip(parts, tables, strict=True)
    }
    return RawTable(pd.concat(tables), missing_columns)
