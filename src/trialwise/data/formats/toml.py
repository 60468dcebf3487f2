"""Reads TOML, the format of mapping, study and experiment files."""

import tomllib
from pathlib import Path
from typing import Any

from trialwise.core.errors import TrialwiseError
from trialwise.data.formats.delimited import decode_file

_MAX_BYTES = 2**20


def read_text(path: Path) -> str:
    if not path.is_file():
        raise TrialwiseError(f"There is no file {path}. Check the path.")
    if path.stat().st_size > _MAX_BYTES:
        raise TrialwiseError(f"{path.name} exceeds 1 MiB, the maximum for a settings file.")
    return decode_file(path)


def parse_toml(text: str, name: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise TrialwiseError(
            f'{name} is not valid TOML: {error}. Text needs straight "quotes", and paths need / '
            "between their folders."
        ) from None
