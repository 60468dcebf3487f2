"""Handles the columns `stimulus1`, `stimulus2` and so on, which hold each trial's stimuli."""

from dataclasses import replace
from itertools import takewhile
from typing import Any

import numpy as np
import pandas as pd

from trialwise.core.arrays import Ints
from trialwise.core.errors import DataError, format_list
from trialwise.core.option_syntax import format_option
from trialwise.data.column_names import STIMULUS_COLUMNS
from trialwise.data.raw_table import (
    MISSED_RESPONSE_TEXTS,
    RawTable,
    compute_label_sort_key,
    normalize_label,
)
from trialwise.data.task_spec import TaskSpec


def get_stimulus_columns(table: pd.DataFrame) -> list[str]:
    names = list(takewhile(table.__contains__, STIMULUS_COLUMNS))
    return names if len(names) > 1 else []


def _encode_columns(raw: RawTable, names: list[str]) -> tuple[Ints, list[str]]:
    """[row, column]: each label's index among the labels of all `names`, or -1 for a blank."""
    columns = [raw.read_labels(name, blanks=MISSED_RESPONSE_TEXTS) for name in names]
    spelling = {normalize_label(text): text for c in columns[::-1] for text in c.categories}
    texts = sorted(spelling.values(), key=compute_label_sort_key)
    index_by_key = {normalize_label(text): k for k, text in enumerate(texts)}
    numbers = [
        np.array([*(index_by_key[normalize_label(t)] for t in c.categories), -1]) for c in columns
    ]
    return np.stack([n[c.codes] for n, c in zip(numbers, columns, strict=True)], axis=1), texts


def get_stimulus_ids(table: pd.DataFrame) -> Ints:
    """[trial, option]: each stimulus's ID, or -1 for a blank. It may have no columns."""
    names = get_stimulus_columns(table)
    return (
        _encode_columns(RawTable(table), names)[0] if names else np.empty((len(table), 0), np.int64)
    )


def get_display_ids(table: pd.DataFrame, kind: TaskSpec) -> Ints:
    """An ID that two trials share unless their options showed different stimuli."""
    numbers = np.zeros(len(table), np.int64)
    if not kind.has_stimulus_pairs:  # `stimulus1` and `stimulus2` may be those of two stages
        return numbers
    for stimulus_ids in get_stimulus_ids(table).T:
        numbers = pd.factorize(numbers * (stimulus_ids.max() + 2) + stimulus_ids + 1)[0]
    return numbers


def encode_stimulus_choices(raw: RawTable) -> RawTable:
    """Recode choices that name a stimulus as the number of that stimulus's column.

    Each row's stimuli are sorted first, so that a pair's option 1 is always the same one.
    """
    names = get_stimulus_columns(raw.cells)
    if not names or "choice" not in raw.cells:
        return raw
    response_columns = [name for name in ("choice", "better") if name in raw.cells]
    numbers, texts = _encode_columns(raw, [*names, *response_columns])
    stimulus_ids, response_ids = numbers[:, : len(names)], numbers[:, len(names) :]
    is_unmatched = (response_ids >= 0) & (response_ids[:, :, None] != stimulus_ids[:, None]).all(
        axis=2
    )
    chosen = response_ids[response_ids[:, 0] >= 0, 0]
    codes = {normalize_label(texts[k]) for k in np.unique(chosen)}
    could_be_indices = any(codes <= set(range(k, k + len(names))) for k in (0, 1))
    if (is_unmatched[:, 0].any() and could_be_indices) or is_unmatched[:, 0].sum() >= len(
        chosen
    ) / 2:
        return raw

    order = np.argsort(np.where(stimulus_ids < 0, len(texts), stimulus_ids), axis=1, kind="stable")
    if "side1" in raw.cells and (order[:, 0] != 0).any():
        raise DataError(
            f"{raw.source} has side1, but its stimuli change columns, so that it could be the side "
            "of either. Give the side of each response in choice_side instead."
        )
    stimulus_ids = np.take_along_axis(stimulus_ids, order, axis=1)
    columns: dict[str, Any] = {}
    for name, values, is_invalid in zip(
        response_columns, response_ids.T, is_unmatched.T, strict=True
    ):
        option = format_option("missing")
        hint = f" If it marks a miss, declare it with {option}." * (name == "choice")
        raw.reject_rows(is_invalid, name, f"That is not in this row's {format_list(names)}.{hint}")
        columns[name] = np.where(
            values < 0, np.nan, (stimulus_ids == values[:, None]).argmax(axis=1) + 1
        )
    for group in (names, [f"outcome{k + 1}" for k in range(len(names))]):
        if all(name in raw.cells for name in group):
            permuted = np.take_along_axis(raw.cells[group].to_numpy(), order, axis=1)
            columns |= dict(zip(group, permuted.T, strict=True))
    return replace(raw, cells=raw.cells.assign(**columns))
