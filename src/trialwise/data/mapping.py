"""Applies a mapping from a lab's layout to the standard columns, with a row per trial."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from trialwise.core.arrays import Bools
from trialwise.core.errors import DataError, format_list, format_unknown
from trialwise.core.option_syntax import format_option
from trialwise.data.column_names import detect_kind, find_column, match_kind_columns, rename_columns
from trialwise.data.options import ReadingSettings
from trialwise.data.raw_table import (
    MISSED_RESPONSE_TEXTS,
    RawTable,
    compute_label_sort_key,
    find_name,
    normalize_label,
)
from trialwise.data.task_spec import TaskSpec


def apply_mapping(
    raw: RawTable, reading: ReadingSettings, kinds: Sequence[TaskSpec]
) -> tuple[RawTable, TaskSpec]:
    """The table with standard columns, and the best-matching one of `kinds`."""
    raw = _filter_rows(raw, reading)
    if reading.stage_column is not None:
        raw = _join_stages(raw, find_column(raw, reading.stage_column))
    is_feedback_hidden = _match_any_column(raw, reading, reading.no_feedback)
    raw = rename_columns(raw, reading.columns)
    kind = detect_kind(raw.cells.columns, kinds)
    raw = raw.rename(match_kind_columns(raw.cells.columns, kind))
    if reading.no_feedback:
        if "no_feedback" in raw.cells:
            option = format_option("no_feedback")
            raise DataError(f"{raw.source} has a column no_feedback, so leave out {option}.")
        raw = raw.assign(no_feedback=is_feedback_hidden.astype(int))
    if reading.missing:
        for name in raw.cells.columns.intersection([*kind.coded_columns, *kind.markers]):
            raw = recode_column(raw, name, dict.fromkeys(reading.missing, ""))
    for name, replacements in reading.recode.items():
        raw = recode_column(raw, find_column(raw, name), replacements)
    for name, stimulus_columns in reading.sides.items():
        raw = _convert_side_to_stimulus(raw, find_column(raw, name), stimulus_columns)
    return kind.prepare(raw, reading.missing) if kind.prepare else raw, kind


def recode_column(raw: RawTable, column: str, codes: Mapping[str, str]) -> RawTable:
    indices, texts = raw.factorize_column(column)
    replacements = {normalize_label(old): text for old, text in codes.items()}
    recoded = pd.Categorical(
        [replacements.get(normalize_label(text), text) or None for text in texts]
    )
    return raw.assign(**{column: recoded[indices]})


def _match_rows(raw: RawTable, column: str, values: Sequence[str], *, required: bool) -> Bools:
    """The mask of rows with one of `values`. "*" matches any non-blank value."""
    indices, texts = raw.factorize_column(column)
    matched = np.zeros(len(texts), bool)
    for value in values:
        is_match = np.array([text.casefold() == value.casefold() for text in texts])
        if value == "*":
            is_match = np.array([text.casefold() not in MISSED_RESPONSE_TEXTS for text in texts])
        elif not is_match.any():
            is_match = np.array([normalize_label(text) == normalize_label(value) for text in texts])
        if required and not is_match.any():
            raise DataError(f"{raw.source}: {format_unknown(column, value, filter(None, texts))}")
        matched |= is_match
    return matched[indices]


def _match_any_column(
    raw: RawTable, reading: ReadingSettings, criteria: Mapping[str, Sequence[str]]
) -> Bools:
    """The mask of rows that match any of `criteria`, keyed by source or standard column name."""
    is_match = np.zeros(len(raw.cells), bool)
    for name, values in criteria.items():
        source_name = find_name(name, raw.cells.columns)
        column = source_name or find_column(raw, reading.columns.get(name, name))
        is_match |= _match_rows(raw, column, values, required=True)
    return is_match


def _filter_rows(raw: RawTable, reading: ReadingSettings) -> RawTable:
    is_kept = np.ones(len(raw.cells), bool)
    for name, values in reading.keep.items():
        is_kept &= _match_any_column(raw, reading, {name: values})
    is_kept &= ~_match_any_column(raw, reading, reading.drop)
    if not is_kept.any():
        filters = f"{format_option('keep')} and {format_option('drop')}"
        raise DataError(f"No row of {raw.source} is left after {filters}.")
    raw = raw if is_kept.all() else raw.take_rows(is_kept)
    is_bids = "task" in raw.cells and raw.cells.index[0][0].endswith("_events.tsv")
    if is_bids and len(tasks := raw.cells["task"].unique()) > 1:
        option = format_option("keep", {"task": "NAME"})
        raise DataError(f"{raw.source} has several tasks: {format_list(tasks)}. Add {option}.")
    return raw


def _join_stages(raw: RawTable, column: str) -> RawTable:
    """Pivot each trial's rows into one: `rt@2` is the rt of the row whose stage is 2."""
    stages = raw.read_labels(column)
    option = format_option("keep", {column: "*"})
    raw.reject_rows(stages.isna(), column, f"Leave out rows that are not trials: {option}.")
    stages = stages.reorder_categories(sorted(stages.categories, key=compute_label_sort_key))
    if len(stages.categories) > 10:
        raise DataError(
            f"The stage column {column} has {len(stages.categories)} values; the maximum is 10."
        )
    file_codes = raw.cells.index.codes[0]  # type: ignore[attr-defined]
    is_first_stage = stages.codes == stages.codes[0]
    trial = is_first_stage.cumsum() - 1
    is_orphan = ~is_first_stage & (np.diff(file_codes, prepend=-1) != 0)
    is_duplicate = pd.Index(trial * 10 + stages.codes).duplicated()
    raw.reject_rows(
        is_orphan | is_duplicate, column, f"No row for stage {stages[0]} comes before it."
    )
    # The unsuffixed column has the last non-blank value among the trial's rows.
    filled = raw.cells.mask(raw.cells.isin(_find_blank_spellings(raw)))
    parts = [filled.groupby(trial).last()]
    for k, stage in enumerate(stages.categories):
        rows = stages.codes == k
        parts.append(raw.cells[rows].set_axis(trial[rows]).add_suffix(f"@{stage}"))
    return replace(raw, cells=pd.concat(parts, axis=1).set_axis(raw.cells.index[is_first_stage]))


def _find_blank_spellings(raw: RawTable) -> list[str]:
    text = raw.cells.select_dtypes(exclude=["number", "bool", "category"])
    return [
        v
        for name in text
        for v in text[name].unique()
        if str(v).strip().casefold() in MISSED_RESPONSE_TEXTS
    ]


def _convert_side_to_stimulus(
    raw: RawTable, column: str, stimulus_columns: Mapping[str, str]
) -> RawTable:
    """`stimulus_columns` maps each side's code to the column of the stimulus on that side."""
    side = raw.read_labels(column, blanks=MISSED_RESPONSE_TEXTS)
    chosen = np.full(len(side), None, object)
    for code, source in stimulus_columns.items():
        rows = side.isin(
            [text for text in side.categories if normalize_label(text) == normalize_label(code)]
        )
        name = find_column(raw, source)
        stimuli = raw.read_labels(name)
        raw.reject_rows(rows & stimuli.isna(), name, "That side was chosen, so give its stimulus.")
        chosen[rows] = stimuli[rows]
    option = format_option("missing")
    remedy = (
        f"The declared sides are {format_list(stimulus_columns)}. If it marks a miss, add {option}."
    )
    raw.reject_rows(side.notna() & pd.isna(chosen), column, remedy)
    return raw.assign(**{column: chosen, f"{column}_side": side})
