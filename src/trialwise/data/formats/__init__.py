"""One reader for each file format. Each returns the cells unvalidated."""

from collections.abc import Callable
from pathlib import Path

from trialwise.core.errors import DataError, TrialwiseError
from trialwise.data.formats.delimited import read_delimited
from trialwise.data.formats.matlab import read_matlab
from trialwise.data.formats.records import read_json, starts_as_json
from trialwise.data.formats.spreadsheet import read_spreadsheet
from trialwise.data.formats.spss import read_spss
from trialwise.data.raw_table import RawTable, ReaderHints

READERS: dict[str, Callable[[Path, ReaderHints], RawTable]] = {
    **dict.fromkeys([".csv", ".tsv", ".txt", ".dat"], read_delimited),
    **dict.fromkeys([".xlsx", ".xlsm", ".xls", ".ods"], read_spreadsheet),
    **dict.fromkeys([".json", ".jsonl"], read_json),
    ".sav": read_spss,
    ".mat": read_matlab,
}


def read_file(path: Path, hints: ReaderHints) -> RawTable:
    try:
        reader = READERS.get(path.suffix.lower(), read_delimited)
        is_json = path.suffix.lower() == ".txt" and starts_as_json(path)  # as JATOS exports it
        return (read_json if is_json else reader)(path, hints)
    except TrialwiseError, MemoryError, PermissionError:
        raise
    except Exception as error:  # each library has its own errors for a damaged file
        raise DataError(
            f"{path} is damaged, or is not a {path.suffix} file ({error}). Save it again."
        ) from None
