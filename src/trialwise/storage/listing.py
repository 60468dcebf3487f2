"""Lists directories without the AppleDouble files that macOS adds on exFAT drives and shares."""

from collections.abc import Iterable
from pathlib import Path


def list_directory(directory: Path) -> list[Path]:
    """Like `Path.iterdir`, which raises if `directory` is missing or unreadable."""
    return _drop_apple_double(directory.iterdir())


def find_paths(directory: Path, pattern: str) -> list[Path]:
    """Like `Path.glob`."""
    return _drop_apple_double(directory.glob(pattern))


def _drop_apple_double(paths: Iterable[Path]) -> list[Path]:
    # `._name` holds the extended attributes of `name`, and macOS moves and deletes it with `name`.
    return [path for path in paths if not path.name.startswith("._")]
