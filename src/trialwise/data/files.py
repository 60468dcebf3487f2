"""Resolves a path, directory or glob to data files, and parses IDs from their names."""

import glob
import re
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from trialwise.core.errors import DataError, format_list
from trialwise.data.formats import READERS
from trialwise.data.raw_table import MAX_INPUT_BYTES
from trialwise.storage.listing import find_paths, list_directory

MAX_FILE_COUNT = 100_000
_BIDS_ENTITIES = {"sub": "participant", "ses": "session", "task": "task", "run": "run"}


def find_files(source: Path) -> list[Path]:
    """In natural order, so that day2 comes before day10."""
    if source.is_file():
        paths = [source]
    else:
        if source.is_dir():
            candidates = _list_data_files(source)
        else:
            candidates = list(filter(_is_data_file, expand_glob(source)))
        paths = sorted(candidates, key=lambda path: compute_natural_key(str(path)))
    if not paths:
        raise DataError(f"There is no data file at {source}. Check the path.")
    if len(paths) > MAX_FILE_COUNT:
        raise DataError(f"{source} names more than the limit of {MAX_FILE_COUNT:,} files.")
    if sum(path.stat().st_size for path in paths) > MAX_INPUT_BYTES:
        raise DataError(f"{source} is larger than the limit of 1 GiB. Remove unused columns.")
    return paths


def expand_glob(pattern: Path) -> list[Path]:
    """At most `MAX_FILE_COUNT + 1` paths. Brackets in an existing directory's name are literal."""
    base = next((base for base in pattern.parents if base.is_dir()), Path())
    suffix = pattern.relative_to(base) if base.parts else pattern
    paths = glob.iglob(str(glob.escape(str(base)) / suffix), recursive=True)  # noqa: PTH207
    return list(map(Path, islice(paths, MAX_FILE_COUNT + 1)))


def compute_natural_key(text: str) -> list[str]:
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", text)]


def _is_data_file(path: Path) -> bool:
    is_auxiliary = path.name.startswith((".", "~$")) or path.stem.lower() in (
        "participants",
        "readme",
    )
    return path.is_file() and not is_auxiliary


def _list_data_files(directory: Path) -> list[Path]:
    if events := find_paths(directory, "sub-*/**/sub-*_events.tsv"):
        return events
    files = [
        path
        for path in list_directory(directory)
        if _is_data_file(path) and path.suffix.lower() in READERS
    ]
    if len(suffixes := sorted({path.suffix.lower() for path in files})) > 1:
        raise DataError(
            f"{directory} has several kinds of file: {format_list(suffixes)}. "
            f'Name one kind, as in "{directory / ("*" + suffixes[0])}".'
        )
    return files


def find_participants_file(source: Path) -> Path | None:
    """The participants table in the directory `source`, as in BIDS."""
    tables = [
        p
        for p in find_paths(source, "participants.*")
        if p.suffix.lower() in READERS.keys() - {".json"}
    ]
    return tables[0] if source.is_dir() and len(tables) == 1 else None


def parse_entities(path: Path) -> dict[str, str]:
    """The BIDS entities of a file name such as sub-01_run-2_bold.nii."""
    parts = (part.partition("-") for part in path.name.partition(".")[0].split("_"))
    return {key: value for key, _, value in parts if value}


def parse_name_fields(path: Path, pattern: str | None) -> dict[str, str]:
    """Columns parsed from a file name, by `pattern` ("{participant}_{session}") or as BIDS."""
    if pattern is None:
        if not (path.name.startswith("sub-") and path.name.endswith("_events.tsv")):
            return {}
        return {
            _BIDS_ENTITIES[key]: f"sub-{value}" if key == "sub" else value
            for key, value in parse_entities(path).items()
            if key in _BIDS_ENTITIES
        }
    parts = re.split(r"\{(\w+)\}", pattern)
    names = parts[1::2]
    if not 0 < len(names) == len(set(names)) or len(names) + pattern.count("*") > 6:
        raise DataError(f"'{pattern}' needs 1 to 6 distinct fields, as in {{participant}}_*.")
    expression = "([^/]+?)".join(re.escape(text).replace(r"\*", "[^/]*") for text in parts[::2])
    tail = "/".join(path.absolute().parts[-1 - pattern.count("/") :])
    match = re.fullmatch(expression, tail.removesuffix(path.suffix)) or re.fullmatch(
        expression, tail
    )
    if match is None:
        raise DataError(f"The name {path} does not match '{pattern}'. Use * for parts that vary.")
    return dict(zip(names, match.groups(), strict=True))


def are_names_ids(paths: Sequence[Path]) -> bool:
    """Whether the names differ in exactly one token. With two, one may be a session."""
    parts = [re.findall(r"\d+|[^\W\d_]+", path.stem) for path in paths]
    if (
        len(paths) < 2
        or len({len(p) for p in parts}) > 1
        or len({p.stem for p in paths}) < len(paths)
    ):
        return False
    return sum(len(set(column)) > 1 for column in zip(*parts, strict=True)) == 1
