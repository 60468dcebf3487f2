"""Reads JSON with a record per row, as jsPsych and JATOS save it."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from trialwise.core.errors import DataError
from trialwise.data.formats.delimited import decode_file
from trialwise.data.raw_table import RawTable, ReaderHints

_SUBMISSION_KEY = "trialwise_sent_as"  # exported tasks resend a trial unless JATOS confirms it
_WHITESPACE = re.compile(r"\s*")


def starts_as_json(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(400).replace(b"\0", b"")  # UTF-16 pads ASCII with NUL bytes
    return bool(re.match(rb'\W*?\{\s*"[^"]*"\s*:', start))


def read_json(path: Path, hints: ReaderHints) -> RawTable:
    """JATOS concatenates the participants' arrays, so a file can hold several JSON values."""
    text, decoder, records = decode_file(path).strip(), json.JSONDecoder(), []
    position = 0
    while position < len(text):
        value, position = decoder.raw_decode(text, position)
        position = _WHITESPACE.match(text, position).end()  # type: ignore[union-attr]
        records += _extract_records(value)
    if not all(isinstance(record, dict) for record in records):
        raise DataError(f"{path} is not a list of records, such as jsPsych saves.")
    if "\\ud" in text:  # a browser can save a lone surrogate, which is invalid Unicode
        records = json.loads(json.dumps(records, ensure_ascii=False).encode(errors="replace"))
    first_indices = {
        json.dumps(r) if _SUBMISSION_KEY in r else k: k for k, r in [*enumerate(records)][::-1]
    }
    raw = RawTable.from_cells(pd.json_normalize(records), str(path), range(1, len(records) + 1))
    return raw.take_rows(np.sort(np.array([*first_indices.values()], int)))


def _extract_records(value: Any) -> list[Any]:
    if isinstance(value, dict) and isinstance(value.get("trials"), list):
        shared = {name: entry for name, entry in value.items() if name != "trials"}
        return [shared | record for record in value["trials"]]
    return value if isinstance(value, list) else [value]
