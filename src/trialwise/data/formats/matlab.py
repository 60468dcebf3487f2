"""Reads MATLAB files of any version: vectors, matrices and structs with a row per trial."""

import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from trialwise.core.errors import DataError, format_list
from trialwise.data.raw_table import RawTable, ReaderHints, normalize_name


def read_matlab(path: Path, hints: ReaderHints) -> RawTable:
    from pymatreader import read_mat

    with warnings.catch_warnings(action="ignore"):  # it warns of every object that it skips
        fields = dict(_flatten_struct(read_mat(path), ""))
    # A field keeps its struct prefix only if its name is ambiguous or the mapping uses the prefix.
    leaf_counts = Counter(name.rpartition(".")[2] for name in fields)
    variables = {}
    for name, value in fields.items():
        leaf = name.rpartition(".")[2]
        variables[
            name if leaf_counts[leaf] > 1 or normalize_name(name) in hints.expected else leaf
        ] = value

    tables = [_build_table(path, entry, hints) for entry in _split_struct_array(variables, hints)]
    cells = pd.concat(tables, ignore_index=True)
    return RawTable.from_cells(cells, str(path), range(1, len(cells) + 1))


def _flatten_struct(struct: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in struct.items():
        if isinstance(value, dict):
            yield from _flatten_struct(value, f"{prefix}{name}.")
        elif not name.startswith("_") and name != "None":
            yield prefix + name, value


def _split_struct_array(variables: dict[str, Any], hints: ReaderHints) -> list[dict[str, Any]]:
    """A struct array with an element per participant has a list of vectors in each field."""
    for name, value in variables.items():
        is_nested = isinstance(value, list) and any(np.size(item) > 1 for item in value)
        if is_nested and normalize_name(name) in hints.numeric:
            lists = {
                n: v for n, v in variables.items() if isinstance(v, list) and len(v) == len(value)
            }
            return [{n: v[k] for n, v in lists.items()} for k in range(len(value))]
    return [variables]


def _build_table(path: Path, variables: dict[str, Any], hints: ReaderHints) -> pd.DataFrame:
    arrays = {}
    for name, value in variables.items():
        if isinstance(value, list):  # a cell array, or one field of a struct per trial
            items = [None if np.size(item) != 1 else np.ravel(item)[0] for item in value]
            arrays[name] = np.array(items, object)
        elif np.asarray(value).dtype.kind in "biufU" and np.size(value):
            arrays[name] = np.asarray(value)
    candidates = {name: array for name, array in arrays.items() if array.ndim in (1, 2)}
    matrices = {name.rpartition(".")[0] for name in hints.expected}
    expected = {
        n: a for n, a in candidates.items() if normalize_name(n) in hints.numeric | hints.text
    }
    mapped = {n: a for n, a in candidates.items() if normalize_name(n) in matrices and a.ndim == 2}
    if not candidates:
        raise DataError(
            f"{path} has no vectors of trials. If they are in a MATLAB table, which only MATLAB "
            "can open, save it with writetable."
        )
    if len({array.shape for array in expected.values()}) > 1 or any(
        a.ndim > 1 for a in expected.values()
    ):
        shapes = format_list(
            f"{name} {'x'.join(map(str, a.shape))}" for name, a in expected.items()
        )
        raise DataError(f"{path} needs vectors with one entry per trial, but has {shapes}.")
    length = max(len(array) for array in (expected or mapped or candidates).values())
    columns: dict[str, Any] = {}
    for name, array in arrays.items():
        if array.ndim == 0 and normalize_name(name) in hints.numeric and array.dtype.kind == "U":
            array = np.array(list(array.item()))  # a letter for each trial
        if array.ndim == 0 or array.shape == (length,):
            columns[name] = array.item() if array.ndim == 0 else array
        elif array.ndim == 2 and len(array) == length:
            columns |= {f"{name}.{k + 1}": column for k, column in enumerate(array.T)}
    return pd.DataFrame(columns)
