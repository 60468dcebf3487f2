"""Generates a command's flags from option models, and parses their values.

Every generated flag defaults to None and is then not passed on, so the library's default applies.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from cyclopts import Parameter

import trialwise as tw
from trialwise.core.option_syntax import format_flag_name
from trialwise.options.base import Option, OptionModel, merge_options

type Options = Mapping[str, Option[Any]]
_REPEATABLE = Parameter(negative=(), show_default=False, allow_leading_hyphen=True)
Repeatable = Annotated[list[str], _REPEATABLE]
TrialsPath = Annotated[Path, Parameter(help="A file, a directory or a quoted glob.")]
ModelName = Annotated[str, Parameter(help="See `trialwise models`; or FILE.py:NAME.")]
OutputDirectory = Annotated[Path, Parameter(help="The directory for the results.")]
ResumableDirectory = Annotated[Path, Parameter(help="For the results. A rerun resumes there.")]
ReportDirectory = Annotated[Path | None, Parameter(help="A directory for tables and figures.")]
Hypotheses = Annotated[
    Repeatable, Parameter(help='Such as "a + b = 0". Join several with ; to test them jointly.')
]


def parse_assignments(flag: str, items: Iterable[str]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for item in items:
        name, equals, value = (part.strip() for part in item.partition("="))
        if not (name and equals and value):
            raise tw.TrialwiseError(f"{flag} takes NAME=VALUE, not '{item}'.")
        if name in pairs:
            raise tw.TrialwiseError(f"{flag} sets {name} twice.")
        pairs[name] = value
    return pairs


def parse_names(items: Iterable[str]) -> list[str]:
    """Split the comma-separated values of a repeatable flag."""
    return [name.strip() for item in items for name in item.split(",") if name.strip()]


def parse_numbers(name: str, text: str, max_count: int = 2) -> Any:
    """Parse one number, or a tuple of up to `max_count` comma-separated numbers."""
    try:
        values = [
            int(part) if part.strip().isdecimal() else float(part) for part in text.split(",")
        ]
    except ValueError:
        raise tw.TrialwiseError(f"{name} takes a number, not '{text}'.") from None
    if len(values) > max_count:
        raise tw.TrialwiseError(f"{name} takes at most {max_count} number(s), not '{text}'.")
    return values[0] if len(values) == 1 else tuple(values)


def parse_value_lists(flag: str, items: Iterable[str]) -> dict[str, list[str]]:
    return {name: parse_names([text]) for name, text in parse_assignments(flag, items).items()}


def _parse_nested(flag: str, items: Iterable[str]) -> dict[str, dict[str, str]]:
    tables: dict[str, dict[str, str]] = {}
    for name, value in parse_assignments(flag, items).items():
        column, colon, code = name.partition(":")
        if not colon:
            raise tw.TrialwiseError(f"{flag} takes COLUMN:CODE=VALUE, not '{name}={value}'.")
        tables.setdefault(column, {})[code] = value
    return tables


def parse_distributions(flag: str, items: list[str]) -> dict[str, Any]:
    texts = parse_assignments(flag, items)
    return {
        name: text if "(" in text else parse_numbers(name, text) for name, text in texts.items()
    }


def _parse_areas(flag: str, items: list[str]) -> dict[str, Any]:
    from trialwise.imaging.roi import normalize_areas

    unnamed = [text for text in items if "=" not in text or Path(text).exists()]
    return normalize_areas(unnamed) | parse_assignments(
        flag, [text for text in items if text not in unnamed]
    )


_PARSERS: dict[object, Callable[[str, Any], Any]] = {
    "names": lambda _, items: parse_names(items),
    "counts": lambda flag, items: [parse_numbers(flag, text) for text in parse_names(items)],
    "paths": lambda _, paths: paths or None,
    "pairs": parse_assignments,
    "lists": parse_value_lists,
    "nested": _parse_nested,
    "numbers": lambda flag, x: {
        k: parse_numbers(k, text, 1) for k, text in parse_assignments(flag, x).items()
    },
    "intervals": lambda flag, x: {
        k: parse_numbers(k, text) for k, text in parse_assignments(flag, x).items()
    },
    "distributions": parse_distributions,
    "areas": _parse_areas,
    "fit": lambda _, path: tw.load(path),
}


def _select_options(options: Options, keywords: Iterable[str]) -> Options:
    return {name: options[name] for name in keywords or options if options[name].value_type}


def _annotate_flag(name: str, option: Option[Any], **settings: Any) -> Any:
    keyword, hint = option.flag or name, option.value_type
    parameter = Parameter(
        name=format_flag_name(keyword), help=option.format_help(keyword, "command"), **settings
    )
    if isinstance(hint, tuple):
        return Annotated[Literal[hint] | None, parameter]
    if isinstance(hint, str) and hint not in ("paths", "fit"):
        return Annotated[list[str] | None, _REPEATABLE, parameter]
    value_type: Any = {"paths": list[Path], "fit": Path}.get(str(hint), hint)
    return Annotated[value_type | None, parameter]


def _parse_values(options: Options, values: Mapping[str, Any]) -> dict[str, Any]:
    parsed = {}
    for name, value in values.items():
        if value is not None and name in options and options[name].value_type in _PARSERS:
            parse_value = _PARSERS[options[name].value_type]
            value = parse_value(format_flag_name(options[name].flag or name), value)
        parsed[name] = value
    return {name: x for name, x in parsed.items() if x is not None or name not in options}


def add_flags[Result](
    model: type[OptionModel], *keywords: str, **settings: Any
) -> Callable[[Callable[..., Result]], Callable[..., Result]]:
    """Add flags for `keywords` (default: all of `model`). The command's `**options` gets them.

    `settings` are those of `cyclopts.Parameter`.
    """
    options = _select_options(model.OPTIONS, keywords)

    def decorate_command(command: Callable[..., Result]) -> Callable[..., Result]:
        @wraps(command)
        def run_command(*arguments: Any, **values: Any) -> Result:
            return command(*arguments, **_parse_values(options, values))

        signature = inspect.signature(command)
        parameters = [p for p in signature.parameters.values() if p.kind != p.VAR_KEYWORD]
        for name, option in options.items():
            parameter = inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None)
            parameters += [parameter.replace(annotation=_annotate_flag(name, option, **settings))]
        vars(run_command)["__signature__"] = signature.replace(parameters=parameters)
        run_command.__annotations__ = {p.name: p.annotation for p in parameters}
        return run_command

    return decorate_command


class FlagGroup:
    """A dataclass with a field for each option of `models`, for flags that commands share."""

    OPTIONS: ClassVar[Options]

    def __init_subclass__(
        cls, models: Iterable[type[OptionModel]], keywords: Iterable[str] = ()
    ) -> None:
        cls.OPTIONS = _select_options(merge_options(*models), keywords)
        generated = {name: _annotate_flag(name, x) for name, x in cls.OPTIONS.items()}
        cls.__annotations__ = generated | cls.__annotations__
        for name in generated:
            setattr(cls, name, None)
        dataclass(kw_only=True)(cls)

    def parse_flags(self, *keywords: str) -> dict[str, Any]:
        """The values of those of `keywords` (default: all) that are set."""
        return _parse_values(self.OPTIONS, {k: getattr(self, k) for k in keywords or self.OPTIONS})
