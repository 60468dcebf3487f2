"""Names an option in a message as the current front end spells it.

Library code calls `format_option` with the option's keyword, and never writes a flag or a key.
"""

import json
import os
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal

type Syntax = Literal["python", "command", "study"]

# By keyword, where a front end has another name.
_FLAGS = {
    "areas": "region",
    "columns": "column",
    "constants": "constant",
    "contrasts": "contrast",
    "entities": "entity",
    "event_columns": "event-column",
    "fits": "fit",
    "folder": "out",
    "modulators": "modulator",
    "priors": "prior",
    "select_images": "select",
    "sides": "side",
    "small_volumes": "small-volume",
    "statistics": "statistic",
}
_STUDY_KEYS = {
    "areas": "regions",
    "by": "group",
    "controls": "reference",
    "event_columns": "columns",
    "select_images": "select",
}
_KEYWORDS = {"event_columns": "columns", "select_images": "select"}
_METHODS = {"fix": "model.fix", "free": "model.free", "select": "trials.select"}

# Not a context variable, which neither the threads nor the processes of a pool would inherit.
_SYNTAX_VARIABLE = "TRIALWISE_OPTION_SYNTAX"


@contextmanager
def use_syntax(syntax: Syntax) -> Iterator[None]:
    previous = get_syntax()
    os.environ[_SYNTAX_VARIABLE] = syntax
    try:
        yield
    finally:
        os.environ[_SYNTAX_VARIABLE] = previous


def get_syntax() -> Syntax:
    syntaxes: dict[str | None, Syntax] = {"command": "command", "study": "study"}
    return syntaxes.get(os.environ.get(_SYNTAX_VARIABLE), "python")


def format_option(keyword: str, value: Any = None, syntax: Syntax | None = None) -> str:
    """The option, with `value` unless that is None.

    `format_option("columns", {"choice": "NAME"})` is `--column choice=NAME` in a command,
    `columns.choice = "NAME"` in a study file, and `columns={"choice": "NAME"}` in Python.
    """
    formatters = {"python": _format_keyword, "command": _format_flag, "study": _format_key}
    return formatters[syntax or get_syntax()](keyword, value)


def _format_keyword(keyword: str, value: Any) -> str:
    if keyword in _METHODS:
        entries = value.items() if isinstance(value, Mapping) else ()
        arguments = ", ".join(f"{key}={_format_literal(entry)}" for key, entry in entries)
        return f"{_METHODS[keyword]}({arguments or (_format_literal(value) if value else '...')})"
    keyword = _KEYWORDS.get(keyword, keyword)
    return f"`{keyword}`" if value is None else f"{keyword}={_format_literal(value)}"


def format_flag_name(keyword: str) -> str:
    return f"--{_FLAGS.get(keyword, keyword.replace('_', '-'))}"


def _format_flag(keyword: str, value: Any) -> str:
    flag = format_flag_name(keyword)
    if value is None or isinstance(value, bool):
        return flag.replace("--", "--no-") if value is False else flag
    path, value = _flatten(value)
    text = (
        ",".join(map(_format_scalar, value)) if isinstance(value, list) else _format_scalar(value)
    )
    text = f"{':'.join(path)}={text}" if path else text or "none"
    # Double quotes work in the shells of Windows too.
    return f"{flag} {text if shlex.quote(text) == text else f'"{text}"'}"


def _format_key(keyword: str, value: Any) -> str:
    key = _STUDY_KEYS.get(keyword, keyword)
    if value is None:
        return f"the key {key}"
    path, value = _flatten(value)
    parts = (part if part.replace("-", "_").isidentifier() else json.dumps(part) for part in path)
    text = str(value).lower() if isinstance(value, bool) else _format_literal(value)
    return f"{'.'.join([key, *parts])} = {text}"


def _flatten(value: Any) -> tuple[list[str], Any]:
    """The keys and the innermost value of nested mappings with one entry each."""
    path = []
    while isinstance(value, Mapping):
        ((key, value),) = value.items()
        path.append(_format_scalar(key))
    return path, value


def _format_scalar(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)


def _format_literal(value: Any) -> str:
    if isinstance(value, Mapping):
        entries = (f"{_format_literal(key)}: {_format_literal(x)}" for key, x in value.items())
        return f"{{{', '.join(entries)}}}"
    is_json = isinstance(value, str | list)
    return json.dumps(value, ensure_ascii=False) if is_json else _format_scalar(value)
