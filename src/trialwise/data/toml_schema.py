"""Validates TOML settings files against a schema, and serialises their values."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, cast

import tomlkit
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from tomlkit.items import Item

from trialwise.core.errors import TrialwiseError, format_unknown
from trialwise.data.formats.toml import parse_toml
from trialwise.data.formats.toml import read_text as read_text
from trialwise.options.base import Option, OptionModel, merge_options


class _UnknownKeyError(ValueError):
    """Its arguments are the message and the key."""


class Table(BaseModel):
    """A key that one of the subclass's `models` declares gets that option's range and choices."""

    OPTIONS: ClassVar[dict[str, Option[Any]]] = {}
    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False)

    def __init_subclass__(cls, models: Iterable[type[OptionModel]] = (), **config: Any) -> None:
        super().__init_subclass__(**config)
        options = {key: x for key, x in merge_options(*models).items() if key in vars(cls)}
        cls.OPTIONS = cls.OPTIONS | options
        for key, option in options.items():
            low, high = option.limits or (None, None)
            setattr(
                cls, key, Field(vars(cls)[key], ge=low, le=high, description=option.description)
            )

    @field_validator("*")
    @classmethod
    def _validate_option(cls, value: Any, info: ValidationInfo) -> Any:
        if value is not None and (key := info.field_name) in cls.OPTIONS:
            cls.OPTIONS[key].validate_value(key, value)
        return value

    @classmethod
    def list_keys(cls) -> Iterable[str]:
        return cls.model_fields

    @model_validator(mode="before")
    @classmethod
    def _validate_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            raise ValueError("This must be a table, which starts with its name in [brackets].")
        normalized = {key.replace("-", "_"): value for key, value in data.items()}
        for key in normalized:
            if key not in cls.list_keys():
                raise _UnknownKeyError(format_unknown("key", key, cls.list_keys()), key)
        return normalized

    def get_keywords(self, *names: str) -> dict[str, Any]:
        """The keys in `names` whose values are not None, as keyword arguments."""
        return {name: x for name in names if (x := getattr(self, name)) is not None}


def parse_versioned_toml(text: str, name: str, format_version: int) -> dict[str, Any]:
    data = parse_toml(text, name)
    if isinstance(version := data.get("format"), int) and version > format_version:
        raise TrialwiseError(f"{name} is for a newer trialwise. Upgrade to use it.")
    return data


def validate_schema[Schema: Table](
    schema: type[Schema], data: Mapping[str, Any], name: str
) -> Schema:
    try:
        return schema.model_validate(data)
    except ValidationError as error:
        # A key with a union type has one error per member type. Keep the first.
        messages = {
            _format_location(detail["loc"]): _format_error(detail, schema)
            for detail in error.errors()[::-1]
        }
        lines = [f"{name}{location}: {message}" for location, message in messages.items()]
        raise TrialwiseError("\n".join(lines[::-1][:10])) from None


def _format_location(location: tuple[int | str, ...]) -> str:
    type_pattern = re.compile(r"str|bool|float|.*\[.*\]")
    segments = [str(s + 1) if isinstance(s, int) else s for s in location]
    segments = segments[
        : next((k for k, s in enumerate(segments) if type_pattern.fullmatch(s)), len(segments))
    ]
    return f", at {'.'.join(segments)}" if segments else ""


def _format_error(detail: Any, schema: type[Table]) -> str:
    if detail["type"] == "missing":
        return "This required key is missing."
    if detail["type"] == "value_error":
        error = detail["ctx"]["error"]
        if isinstance(error, _UnknownKeyError) and error.args[1] in schema.list_keys():
            return f"{error.args[1]} belongs at the top of the file, above the first [table]."
        return str(error.args[0])
    return f"{detail['msg'].replace('Input', 'It')}, not {str(detail['input'])[:60]!r}."


def format_toml_value(value: Any) -> str:
    """Format `value` on one line, with mappings as inline tables."""
    table = tomlkit.inline_table()
    table["value"] = _stringify_keys(value)
    return cast(Item, table.item("value")).as_string()


def _stringify_keys(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _stringify_keys(item) for key, item in value.items()}
    return value
