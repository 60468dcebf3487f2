"""Results as files: tables, figures and records, with their names and digests."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pandas as pd

from trialwise.storage.listing import list_directory
from trialwise.storage.staging import stage_files

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def save_results(
    directory: Path,
    tables: Mapping[str, pd.DataFrame],
    figures: Mapping[str, Callable[[], Any] | None],
    records: Mapping[str, object] | None = None,
    maps: Mapping[str, Callable[[Path], object]] | None = None,
) -> list[str]:
    """Write CSV files, figures, JSON files and others, such as images, and return their names.

    A table without columns, or a figure that is None, only removes an earlier result's file.
    """
    names = [f"{name}.csv" for name in tables] + list_figure_files(figures)
    with stage_files(directory, names, superseding_glob="*.nii.gz" if maps else None) as scratch:
        for name, write in (maps or {}).items():
            write(scratch / name)
        for name, table in tables.items():
            if table.shape[1]:
                write_table(table, scratch / f"{name}.csv")
        write_figures(scratch, {name: draw for name, draw in figures.items() if draw})
        for name, record in (records or {}).items():
            (scratch / f"{name}.json").write_text(serialize_json(record), encoding="utf-8")
        return sorted(path.name for path in list_directory(scratch))


def create_file_stems(
    labels: Iterable[str], prefix: str = "", shorten: Callable[[str], str] = str
) -> dict[str, str]:
    """A valid and unique file stem for each label, whatever characters it contains."""
    stems = {label: re.sub(r"[^\w-]+", "_", prefix + shorten(label))[:80] for label in labels}
    if len({stem.casefold() for stem in stems.values()}) < len(stems):
        stems = {label: f"{stem}-{k}" for k, (label, stem) in enumerate(stems.items(), start=1)}
    return stems


def compute_digest(parts: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, pd.DataFrame):
            digest.update(repr(list(part)).encode())
            part = pd.util.hash_pandas_object(part).to_numpy()
        digest.update(part.tobytes() if isinstance(part, np.ndarray) else repr(part).encode())
    return digest.hexdigest()


def serialize_json(record: object) -> str:
    """Serializes NumPy scalars and arrays as Python numbers and lists."""
    return json.dumps(record, indent=1, default=lambda value: value.tolist())


def list_figure_files(names: Iterable[str]) -> list[str]:
    return [f"{name}.{suffix}" for name in names for suffix in ("png", "svg")]


def write_figures(directory: Path, figures: Mapping[str, Callable[[], Any]]) -> None:
    for name, draw in figures.items():
        figure = draw()
        for file in list_figure_files([name]):
            figure.savefig(directory / file)


def write_table(table: pd.DataFrame, path: Path, stream: BinaryIO | None = None) -> None:
    """Write a CSV or BIDS .tsv file, escaping text against spreadsheet formula injection."""
    escaped = table.rename(columns=_escape_formula)
    for name in escaped.select_dtypes(exclude=["number", "bool"]):
        escaped[name] = escaped[name].astype("category").map(_escape_formula, na_action="ignore")
    separator, missing_text = ("\t", "n/a") if path.suffix == ".tsv" else (",", "")
    escaped.to_csv(
        stream or path,
        sep=separator,
        na_rep=missing_text,
        index=False,
        lineterminator="\n",
        float_format="%.12g",
    )


def _escape_formula(value: object) -> object:
    is_formula = isinstance(value, str) and value.startswith(_FORMULA_PREFIXES)
    return (
        f"'{value}" if is_formula and pd.isna(pd.to_numeric(str(value), errors="coerce")) else value
    )
