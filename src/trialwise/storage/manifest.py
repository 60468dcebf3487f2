"""The manifest of an output directory: the checksum of each file that trialwise wrote there."""

import hashlib
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path

from trialwise.core.errors import TrialwiseError, format_list
from trialwise.storage.access import remove_file, require_writable, retry_while_locked
from trialwise.storage.listing import find_paths
from trialwise.storage.locks import SAVE_LOCK_NAME, require_lockable

MANIFEST_NAME = ".trialwise-files"


def compute_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def verify_checksums(directory: Path, checksums: Mapping[str, str]) -> bool:
    return all(
        (directory / n).is_file() and compute_checksum(directory / n) == c
        for n, c in checksums.items()
    )


def compute_entry(path: Path) -> str:
    return f"{retry_while_locked(partial(compute_checksum, path), path)}  {path.name}"


def read_entries(manifest: Path) -> set[str]:
    if not manifest.is_file():
        return set()
    text = retry_while_locked(partial(manifest.read_text, "utf-8", "replace"), manifest)
    return set(filter(None, text.splitlines()))


def find_unchanged(directory: Path, entries: set[str], pattern: str = "*") -> list[str]:
    names = _get_names(entries)
    files = (f for f in find_paths(directory, pattern) if f.name in names and f.is_file())
    return sorted(file.name for file in files if compute_entry(file) in entries)


def differs_from_manifest(file: Path) -> bool:
    """False if the manifest beside `file` does not list its name."""
    entries = read_entries(file.with_name(MANIFEST_NAME))
    return file.name in _get_names(entries) and compute_entry(file) not in entries


def _get_names(entries: set[str]) -> set[str]:
    return {entry.partition("  ")[2] for entry in entries}


def list_managed_files(directory: Path, pattern: str = "*") -> list[str]:
    """The files that `stage_files` wrote in `directory`, and that are unchanged."""
    return find_unchanged(directory, read_entries(directory / MANIFEST_NAME), pattern)


def remove_managed_files(directory: Path, pattern: str = "*") -> None:
    """Remove only the unchanged files that the manifest lists."""
    for name in list_managed_files(directory, pattern):
        remove_file(directory / name)


def require_replaceable(directory: Path, names: Iterable[str]) -> None:
    """Raise if `directory` is unwritable, or if the user created or edited any of `names`."""
    require_writable(directory)
    require_lockable(directory / SAVE_LOCK_NAME)
    require_unedited(directory, names)


def require_unedited(directory: Path, names: Iterable[str]) -> None:
    present = {compute_entry(directory / n): n for n in names if (directory / n).exists()}
    if unlisted := present.keys() - read_entries(directory / MANIFEST_NAME):
        raise TrialwiseError(
            f"{directory} has {format_list(sorted(present[entry] for entry in unlisted))}, which "
            "trialwise did not write, or which has been edited since. Choose another folder for "
            "the output, so that nothing is lost."
        )
