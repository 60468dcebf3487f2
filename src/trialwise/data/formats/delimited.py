"""Reads delimited text, detecting the encoding, separator and header row."""

import csv
import io
import re
import warnings
from itertools import islice
from pathlib import Path

import charset_normalizer
import numpy as np
import pandas as pd

from trialwise.core.arrays import Ints
from trialwise.core.errors import DataError
from trialwise.data.raw_table import (
    HEADER_SEARCH_ROWS,
    MAX_ROW_COUNT,
    RawTable,
    ReaderHints,
    check_row_count,
    normalize_name,
)

_SEPARATORS = ",;\t| "
_MIN_RAGGED_ROWS, _MIN_REPEATS = 3, 10
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\n|\r|$)")


def decode_file(path: Path) -> str:
    encodings = ["utf_8", "utf_16", "cp1252"]
    matches = charset_normalizer.from_path(path, cp_isolation=encodings, threshold=1.1)
    # Prefer valid UTF-8, which a few minus signs can rank below cp1252.
    utf8 = (m for m in matches if m.encoding == "utf_8" and "\0" not in str(m))
    match = next(utf8, matches.best())
    text = "\0" if match is None else str(match)
    if "\0" in text:
        raise DataError(
            f"{path} is not a text file, or has an unusual encoding. Save it as CSV, in UTF-8."
        )
    return text


def read_delimited(path: Path, hints: ReaderHints) -> RawTable:
    text = decode_file(path)
    if len(text) > MAX_ROW_COUNT:
        check_row_count(str(path), text.count("\n") or text.count("\r"))
    lines = [line.group() for line in islice(_LINE.finditer(text), HEADER_SEARCH_ROWS)]
    candidates = [
        (row, separator, _split_line(line, separator))
        for row, line in enumerate(lines, start=1)
        for separator in _SEPARATORS
        if line.strip() and (separator in line or separator == ",")
    ]
    # Spaces also occur in titles, so they are a separator only in a row with expected names.
    candidates = [c for c in candidates if c[1] != " " or hints.score_header(c[2])[0]]
    if not candidates:
        raise DataError(f"{path} is empty.")
    header, separator, names = max(candidates, key=lambda c: hints.score_header(c[2]))
    body = text[sum(map(len, lines[:header])) :]
    if separator != ",":
        first = _split_line(lines[header], separator) if header < len(lines) else []
        if body.startswith('"') and len(first) == len(names) + 1 and first[-1]:
            names = ["", *names]  # R's write.table gives its row names no heading
        _reject_ambiguous_dots(path, body, separator, header)
    cells = _parse_body(
        path, body, separator, header, [normalize_name(n) in hints.text for n in names]
    )
    named_cells = cells.iloc[:, : max(k + 1 for k, name in enumerate(names) if name or not k)]
    if (truncated_row := _find_truncated_row(named_cells, body, separator)) is not None:
        raise DataError(
            f"{path}, row {header + 1 + truncated_row} is truncated, so data may be lost. "
            "Copy the file "
            f"again, or complete or delete that row. An empty cell needs its '{separator}' too."
        )
    rows = range(header + 1, header + 1 + len(cells))
    return RawTable.from_cells(cells.set_axis(names, axis=1), str(path), rows)


def _parse_body(
    path: Path, body: str, separator: str, header: int, is_text: list[bool]
) -> pd.DataFrame:
    def create_overflow_error(row: int) -> DataError:
        return DataError(
            f"{path}, row {row} has more cells than the header has names. "
            f"Put quotes around cells with '{separator}'."
        )

    # A dummy row replaces the header. Its extra cell allows a trailing separator on each row.
    dummy_header = separator.join("0" * (len(is_text) + 1)) + "\n"
    try:
        # A column can mix numbers and text, which `RawTable` parses later.
        with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
            cells = pd.read_csv(
                io.BytesIO((dummy_header + body).encode()),
                sep=separator,
                header=None,
                dtype={k: "str" for k, text in enumerate(is_text) if text},
                keep_default_na=False,
                na_values=[""],
                skip_blank_lines=False,
                skipinitialspace=" " in body,
            ).iloc[1:]
    except pd.errors.ParserError as error:
        if line := re.search(r"in line (\d+)", str(error)):
            raise create_overflow_error(header - 1 + int(line[1])) from None
        raise DataError(f"{path} has a quotation mark that is never closed. Remove it.") from None
    if (has_extra_cell := cells.iloc[:, -1].notna()).any():
        raise create_overflow_error(header + 1 + int(has_extra_cell.argmax()))
    return cells.iloc[:, :-1]


def _find_truncated_row(cells: pd.DataFrame, body: str, separator: str) -> int | None:
    """The index of the first truncated row. Its absent cells would otherwise be misses."""
    is_unterminated = not body.endswith(("\n", "\r"))
    is_blank = cells.iloc[:, -1].isna().to_numpy()
    rows = np.flatnonzero(is_blank)
    rows = rows[cells.iloc[rows].notna().any(axis=1)]
    if len(rows):
        widths = _count_cells(body, separator, rows)
        short_rows, end = (
            rows[widths < cells.shape[1]],
            max([rows[-1], *np.flatnonzero(~is_blank)[-1:]]),
        )
        # Some programs omit empty last cells.
        is_ragged = len(short_rows) == len(rows) >= _MIN_RAGGED_ROWS
        is_footer = len(short_rows) > 1 and short_rows[0] == end - len(short_rows) + 1
        if len(short_rows) and not (is_ragged or is_footer):
            return int(short_rows[0])
        if (
            is_unterminated
            and rows[-1] == len(cells) - 1
            and is_ragged
            and widths[-1] < widths[:-1].min()
        ):
            return len(cells) - 1
    return (
        len(cells) - 1
        if is_unterminated and _is_last_cell_truncated(cells, body, separator)
        else None
    )


def _count_cells(body: str, separator: str, rows: Ints) -> Ints:
    """The cell count of each of `rows`."""
    if '"' in body:
        body = re.sub(rf'(?<![^{re.escape(separator)}\r\n]) *+"[^"]*+(?:""[^"]*+)*+"', "x", body)
    lines, delimiter = body.encode().splitlines(), separator.encode()
    if separator == " ":
        return np.array([len(lines[row].split()) for row in rows])
    return np.array([lines[row].count(delimiter) + 1 for row in rows])


def _is_last_cell_truncated(cells: pd.DataFrame, body: str, separator: str) -> bool:
    """Whether `body` ends in a proper prefix of one of the last column's few repeated values."""
    end = body[body.rfind(separator) :]
    if len(end) < 2 or _MIN_REPEATS * cells.iloc[:-1, -1].nunique() > len(cells):
        return False
    completions = set(re.findall(rf"{re.escape(end)}([^{re.escape(separator)}\s]*)[\r\n]", body))
    return bool(completions) and "" not in completions


def _reject_ambiguous_dots(path: Path, body: str, separator: str, header: int) -> None:
    def search_cell(pattern: str) -> re.Match[str] | None:
        boundary = rf'[{re.escape(separator)}"\r\n]'
        return re.search(rf"(?<={boundary})-?{pattern}(?={boundary}|$)", body)

    if (
        "," in body
        and "." in body
        and search_cell(r"\d+,\d+")
        and not search_cell(r"(0\.\d+|\d+\.(\d\d?|\d{4,}))")
    ):
        match = search_cell(r"[1-9]\d{0,2}\.\d{3}")
        if match:
            row = header + 1 + body.count("\n", 0, match.start())
            raise DataError(
                f"{path}, row {row} has '{match[0]}' among decimal commas, so its dot could mark "
                "decimals or thousands. Save the numbers without it."
            )


def _split_line(line: str, separator: str) -> list[str]:
    rows = csv.reader([line.strip("\r\n")[:100_000]], delimiter=separator, skipinitialspace=True)
    return next(rows, [])
