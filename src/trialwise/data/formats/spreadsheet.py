"""Reads Excel and OpenDocument workbooks."""

import zipfile
from pathlib import Path

import pandas as pd

from trialwise.core.errors import DataError, format_list, format_unknown
from trialwise.core.option_syntax import format_option
from trialwise.data.raw_table import (
    HEADER_SEARCH_ROWS,
    MAX_INPUT_BYTES,
    RawTable,
    ReaderHints,
    format_cell,
    normalize_name,
)


def read_spreadsheet(path: Path, hints: ReaderHints) -> RawTable:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if sum(part.file_size for part in archive.infolist()) > MAX_INPUT_BYTES:
                raise DataError(f"{path} unpacks to more than the limit of 1 GiB. Save it as CSV.")
    sheets = pd.read_excel(
        path,
        None,
        header=None,
        dtype=object,
        engine="calamine",
        keep_default_na=False,
        na_values=[""],
    )
    if hints.sheet is not None:
        if hints.sheet not in sheets:
            raise DataError(f"{path}: {format_unknown('sheet', hints.sheet, sheets)}")
        sheets = {hints.sheet: sheets[hints.sheet]}
    headers = {
        name: _find_header(cells, hints) for name, cells in sheets.items() if not cells.empty
    }
    if not headers:
        raise DataError(f"{path} is empty.")
    max_score = max(score[0] for score, _, _ in headers.values())
    candidates = [
        name
        for name, (score, _, names) in headers.items()
        if score[0] == max_score or len({*map(normalize_name, names)} & hints.numeric) > 1
    ]
    if len(candidates) > 1:
        option = format_option("sheet")
        raise DataError(
            f"{path} has several data sheets: {format_list(candidates)}. Pick one with {option}."
        )
    _, row, names = headers[candidates[0]]
    cells = sheets[candidates[0]].iloc[row + 1 :].infer_objects().set_axis(names, axis=1)
    return RawTable.from_cells(cells, str(path), range(row + 2, row + 2 + len(cells)))


def _find_header(cells: pd.DataFrame, hints: ReaderHints) -> tuple[tuple[int, int], int, list[str]]:
    top = cells.head(HEADER_SEARCH_ROWS).dropna(how="all").fillna("").map(format_cell)
    rows = zip(top.index, top.to_numpy().tolist(), strict=True)
    return max(((hints.score_header(names), row, names) for row, names in rows), key=lambda h: h[0])
