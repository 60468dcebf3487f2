"""Settings for reading a table, from Python, the command line or a TOML file."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Real
from pathlib import Path
from typing import Any

from trialwise.core.errors import TrialwiseError, format_unknown, require_count
from trialwise.data.column_names import STAGES
from trialwise.data.formats.toml import parse_toml, read_text
from trialwise.data.raw_table import find_name, format_cell
from trialwise.data.task_spec import MAX_OPTION_COUNT, TaskSpec
from trialwise.options.reading import ReadingOptions

EVERY_COLUMN = "*"


def to_strings(values: Any) -> tuple[str, ...]:
    """Convert a scalar or an iterable to a tuple of strings."""
    is_iterable = isinstance(values, Iterable) and not isinstance(values, str)
    return tuple(map(format_cell, values if is_iterable else [values]))


def is_confirmed(column: object, confirm: Sequence[str]) -> bool:
    """Whether the `confirm` setting exempts `column` from the checks for miscoding."""
    return EVERY_COLUMN in confirm or find_name(column, confirm) is not None


@dataclass(frozen=True)
class ReadingSettings:
    """The keywords of `read_trials`, which documents them."""

    kind: str | TaskSpec | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    recode: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    sides: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    keep: Mapping[str, Sequence[str]] = field(default_factory=dict)
    drop: Mapping[str, Sequence[str]] = field(default_factory=dict)
    no_feedback: Mapping[str, Sequence[str]] = field(default_factory=dict)
    file_name: str | None = None
    stage_column: str | None = None
    sheet: str | None = None
    missing: Sequence[str] = ()
    options: int | None = None
    restart: Sequence[str] = ()
    carry_over: Sequence[str] = ()
    unscored: Sequence[str] | None = None
    outcome_scale: float | None = None
    constants: Mapping[str, object] = field(default_factory=dict)
    confirm: Sequence[str] = ()
    factor: Sequence[str] = ()

    def __post_init__(self) -> None:
        for name in self.restart:
            if name not in STAGES:
                raise TrialwiseError(format_unknown("stage to restart at", name, STAGES))
            if name in self.carry_over:
                raise TrialwiseError(f"Learning cannot both restart and carry over at each {name}.")
        if self.options is not None:
            require_count("options", self.options, 2, MAX_OPTION_COUNT)
        scale = self.outcome_scale
        if scale is not None and not (isinstance(scale, Real) and 0 < scale < math.inf):
            raise TrialwiseError(f"outcome_scale must be a number above 0, not {scale!r}.")


def resolve_reading_settings(
    mapping: str | os.PathLike[str] | None,
    overrides: Mapping[str, Any],
    constant_names: Sequence[str] = (),
) -> ReadingSettings:
    """Merge `overrides` into the TOML file `mapping`. `constant_names` are valid keys too."""
    settings: dict[str, Any] = {}
    file_settings = (
        {} if mapping is None else parse_toml(read_text(Path(mapping).expanduser()), str(mapping))
    )
    for source in (file_settings, overrides):
        for key, value in source.items():
            name = key.replace("-", "_")
            if name not in (
                valid_keys := [*(f.name for f in fields(ReadingSettings)), *constant_names]
            ):
                raise TrialwiseError(format_unknown("reading setting", key, valid_keys))
            if value is not None and name in constant_names:
                name, value = "constants", {name: value}
            if value is not None:
                value = _normalize_setting(name, value)
                settings[name] = (
                    settings.get(name, {}) | value if isinstance(value, dict) else value
                )
    return ReadingSettings(**settings)


def _normalize_setting(name: str, value: Any) -> Any:
    def convert_table(entries: Any, convert: Any, example: str) -> dict[str, Any]:
        if not isinstance(entries, Mapping):
            raise TrialwiseError(f"{name} must be a table, such as {example}, not {entries!r}.")
        return {format_cell(key): convert(entry) for key, entry in entries.items()}

    match ReadingOptions.OPTIONS[name].value_type:
        case "numbers":
            return convert_table(value, lambda entry: entry, '{"name": 1}')
        case "pairs":
            return convert_table(value, format_cell, '{"choice": "key"}')
        case "lists":
            return convert_table(value, to_strings, '{"phase": "main"}')
        case "nested":
            example = '{"choice": {"left": ...}}'
            return convert_table(
                value, lambda inner: convert_table(inner, format_cell, example), example
            )
        case "texts":
            return to_strings(value)
        case value_type:
            return format_cell(value) if value_type is str and name != "kind" else value
