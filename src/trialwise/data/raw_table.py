"""An unvalidated table: its cells, and each row's source file and row number."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd

from trialwise.core.arrays import Bools, Floats, Ints
from trialwise.core.errors import DataError

BLANK_TEXTS = frozenset({"", "na", "n/a", "nan", "#n/a", "<na>", "null", ".", "[]"})
MISSED_RESPONSE_TEXTS = BLANK_TEXTS - {"."} | {"none"}  # "." can be a response key
MAX_INPUT_BYTES = 2**30
MAX_ROW_COUNT = 20_000_000
HEADER_SEARCH_ROWS = 60
_DECIMAL_COMMA = re.compile(r"[+-]?\d*,\d+(e[+-]?\d+)?")
_AMBIGUOUS_COMMA = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_INTEGRAL_FLOAT = re.compile(r"^(-?\d+)\.0$")  # as pandas saves a column that has a blank
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?")


@lru_cache(maxsize=4096)
def normalize_name(name: object) -> str:
    """A column name with letter case, whitespace and underscores normalised."""
    return re.sub(r"[\s_]+", "_", str(name).strip().casefold())


def find_name(requested: object, names: Iterable[Any]) -> Any:
    """The entry of `names` that matches `requested`, or None. An exact match takes priority."""
    matches = [name for name in names if normalize_name(name) == normalize_name(requested)]
    return requested if requested in matches else next(iter(matches), None)


def format_cell(value: object) -> str:
    """A cell as normalised text: 7.0 from a numeric column is "7"."""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    text = " ".join(unicodedata.normalize("NFKC", str(value)).split())
    # Undo the escaping of spreadsheet formulas by `write_table`.
    return text[1:] if text.startswith(("'=", "'+", "'-", "'@")) else text


def parse_number(text: str) -> float | None:
    text = text.casefold().replace("\N{MINUS SIGN}", "-").strip("[]")  # PsychoPy writes [0.53]
    if _DECIMAL_COMMA.fullmatch(text):
        text = text.replace(",", ".")
    return float(text) if _NUMBER.fullmatch(text) else {"true": 1.0, "false": 0.0}.get(text)


def normalize_label(text: str) -> float | str:
    """A key that is equal for equivalent labels: "1" and "1.0", or "Left" and "left"."""
    number = parse_number(text)
    is_integer = number is not None and number.is_integer()  # but block 1.1 is not block 1.10
    return (
        number if number is not None and is_integer else text.casefold().removesuffix(".") or text
    )


def compute_label_sort_key(label: str) -> tuple[bool, Any]:
    """A sort key: numbers in ascending order, then text."""
    number = parse_number(label)
    return number is None, label.casefold() if number is None else number


def check_row_count(source: str, rows: int) -> None:
    if rows > MAX_ROW_COUNT:
        raise DataError(f"{source} has more than the limit of {MAX_ROW_COUNT:,} rows.")


@dataclass(frozen=True)
class ReaderHints:
    """The columns that a format reader should expect, by normalised name."""

    expected: set[str]
    text: set[str]  # these keep their leading zeros
    numeric: set[str]  # these have a number for each trial
    participant: set[str]
    sheet: str | None = None

    def score_header(self, names: list[str]) -> tuple[int, int]:
        """Expected names take priority, so that a long title is not detected as the header."""
        matches = {normalize_name(name) for name in names} & self.expected
        return len(matches), sum(bool(name.strip()) for name in names)


@dataclass(frozen=True)
class RawTable:
    """`cells` is indexed by file and row, numbered as in the program that saved the file."""

    cells: pd.DataFrame
    missing_columns: Mapping[str, set[str]] = field(default_factory=dict)  # by file

    @classmethod
    def from_cells(cls, cells: pd.DataFrame, source: str, rows: Iterable[object]) -> RawTable:
        levels: Any = [[source], pd.Index(rows)]
        codes: Any = [np.zeros(len(cells), np.int8), np.arange(len(cells))]
        index = pd.MultiIndex(levels, codes, names=["file", "row"], verify_integrity=False)
        return cls(cells.set_axis(index))

    @property
    def source(self) -> str:
        files = self.cells.index.levels[0]  # type: ignore[attr-defined]
        return str(files[0]) + (f" and {len(files) - 1} more files" if len(files) > 1 else "")

    def take_rows(self, rows: Bools | Ints) -> RawTable:
        return replace(self, cells=self.cells.iloc[rows])

    def assign(self, **columns: Any) -> RawTable:
        return replace(self, cells=self.cells.assign(**columns))

    def rename(self, names: Mapping[str, str]) -> RawTable:
        missing_columns = {
            file: {names.get(n, n) for n in absent} for file, absent in self.missing_columns.items()
        }
        return RawTable(self.cells.rename(columns=names), missing_columns)

    def format_location(self, row_index: int) -> str:
        file, row = self.cells.index[row_index]
        return f"{file}, row {row}"

    def reject_rows(self, is_invalid: Bools, column: str, remedy: str) -> None:
        """Raise `DataError` for the first row where `is_invalid` is true, if there is one."""
        if is_invalid.any():
            row_index, other_count = int(is_invalid.argmax()), int(is_invalid.sum()) - 1
            cell = self.cells[column].iloc[row_index]
            cell_text = (
                "empty" if pd.isna(cell) or not format_cell(cell) else f"'{format_cell(cell)[:60]}'"
            )
            count_note = (
                f" ({other_count:,} more {'rows are' if other_count > 1 else 'row is'} like it)"
                * (other_count > 0)
            )
            raise DataError(
                f"{self.format_location(row_index)}: {column} is {cell_text}{count_note}. {remedy}"
            )

    def factorize_column(self, column: str) -> tuple[Ints, list[str]]:
        """Each row's index into the column's distinct texts. Blanks get -1, the empty text."""
        codes, values = pd.factorize(self.cells[column].array)
        return codes, [*map(format_cell, values.tolist()), ""]

    def read_labels(
        self, column: str, *, exact: bool = False, blanks: Iterable[str] = BLANK_TEXTS
    ) -> Any:
        """A categorical in order of first appearance. Unless `exact`, spellings are merged."""
        codes, texts = self.factorize_column(column)
        key = str if exact else normalize_label
        blank_keys = {key(text) for text in blanks}
        spelling: dict[float | str, str] = {}
        for text in texts:
            if key(text) not in blank_keys:
                spelling.setdefault(key(text), text if exact else _INTEGRAL_FLOAT.sub(r"\1", text))
        index_by_key = {k: n for n, k in enumerate(spelling)}
        recoded = np.array([index_by_key.get(key(text), -1) for text in texts], np.int32)
        return pd.Categorical.from_codes(
            recoded[codes], pd.Index([*spelling.values()], dtype="str"), validate=False
        )

    def read_numbers(self, column: str, is_required: Bools | None = None) -> Floats:
        """The column as floats, with NaN for blanks. Only `is_required` rows are validated."""
        cells = self.cells[column]
        is_required = np.ones(len(cells), bool) if is_required is None else is_required
        if pd.api.types.is_numeric_dtype(cells):
            values = cells.to_numpy(float, na_value=np.nan)
            self.reject_rows(np.isinf(values) & is_required, column, "Give a finite number.")
            return values
        codes, texts = self.factorize_column(column)
        values = np.array([parse_number(text) for text in texts], float)
        is_unparsed = ~np.isfinite(values) & np.array(
            [text.casefold() not in BLANK_TEXTS | MISSED_RESPONSE_TEXTS for text in texts]
        )
        self.reject_rows(
            is_unparsed[codes] & is_required, column, "Give a number, or leave the cell empty."
        )
        has_comma = np.array(["," in text for text in texts]) & ~is_unparsed
        is_ambiguous = np.array([bool(_AMBIGUOUS_COMMA.fullmatch(text)) for text in texts])
        if not (has_comma & ~is_ambiguous).any():
            remedy = "The comma could mark decimals or thousands. Save the numbers without it."
            self.reject_rows(is_ambiguous[codes] & is_required, column, remedy)
        return values[codes]

    def infer_column(self, column: str) -> Any:
        """An undeclared column: numbers if every cell parses as one, or else labels."""
        if pd.api.types.is_numeric_dtype(self.cells[column]):
            return self.cells[column].reset_index(drop=True)
        try:
            return self.read_numbers(column)
        except DataError:
            return self.read_labels(column)
