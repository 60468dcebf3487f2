"""An option's declaration, and the range checks and docstrings that derive from it."""

import inspect
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from trialwise.core.errors import require_count, require_in_range, require_one_of
from trialwise.core.option_syntax import Syntax, format_option

type Compound = Literal[
    "texts",  # a list of strings
    "names",  # a list of strings, which commas can separate in a command
    "counts",  # a list of integers
    "paths",
    "pairs",  # {name: string}
    "lists",  # {name: list of strings}
    "nested",  # {column: {code: string}}
    "numbers",  # {name: number}
    "intervals",  # {name: (low, high)}
    "distributions",
    "areas",
    "fit",
]


@dataclass(frozen=True)
class Option[Value]:
    """A class attribute of an `OptionModel`. Reading the attribute gives `default`.

    value_type  a scalar type, a tuple of choices or a `Compound`; None for a Python-only option
    limits      the inclusive range of an int or a float
    example     a value, which each front end shows in its own syntax
    flag        the keyword that the flag derives from, if it is not the attribute's name
    allow_none  whether None is valid although it is not the default
    """

    value_type: type | tuple[str, ...] | Compound | None
    default: Value
    description: str
    limits: tuple[Any, Any] | None = None
    example: Any = None
    flag: str | None = None
    allow_none: bool = False

    def __get__(self, instance: object, owner: type) -> Value:
        return self.default

    def validate_value(self, name: str, value: object) -> None:
        if value is None and (self.default is None or self.allow_none):
            return
        if isinstance(self.value_type, tuple):
            require_one_of(name.replace("_", " "), value, self.value_type)
        elif self.limits:
            require_range = require_count if self.value_type is int else require_in_range
            require_range(name, value, *self.limits)

    def format_help(self, keyword: str, syntax: Syntax) -> str:
        text = self.description
        if self.example is not None:
            text += f" Example: {format_option(keyword, self.example, syntax)}"
        if syntax == "python" and isinstance(self.value_type, tuple):
            text += f" [choices: {', '.join(self.value_type)}]"
        if self.limits and self.limits[1] <= 10**9:
            text += " [range: {:,} to {:,}]".format(*self.limits)
        return text if self.default is None else f"{text} [default: {self.default}]"


class OptionModel:
    """The options of one analysis. A subclass inherits its bases' options, after its own."""

    OPTIONS: ClassVar[dict[str, Option[Any]]] = {}

    def __init_subclass__(cls) -> None:
        declared = {name: x for name, x in vars(cls).items() if isinstance(x, Option)}
        cls.OPTIONS = declared | merge_options(*cls.__bases__) | declared

    @classmethod
    def validate_arguments(cls, arguments: Mapping[str, object]) -> None:
        """Raise a `TrialwiseError` for a value outside its option's limits or choices."""
        for name, option in cls.OPTIONS.items():
            if name in arguments:
                option.validate_value(name, arguments[name])


def merge_options(*models: type[OptionModel]) -> dict[str, Option[Any]]:
    """If several models declare a name, the first has priority."""
    options: dict[str, Option[Any]] = {}
    for model in models:
        options |= {name: x for name, x in model.OPTIONS.items() if name not in options}
    return options


def document_options[Function: Callable[..., Any]](
    model: type[OptionModel], *shared_models: type[OptionModel]
) -> Callable[[Function], Function]:
    """Append to a docstring all of `model`, and the parameters that `shared_models` declare."""

    def extend_docstring(function: Function) -> Function:
        parameters = inspect.signature(function).parameters
        options = {
            name: option
            for name, option in merge_options(model, *shared_models).items()
            if name in parameters or name in model.OPTIONS
        }
        width = max(map(len, options)) + 2
        lines = (
            textwrap.fill(
                f"{name:{width}}{option.format_help(name, 'python')}",
                96,
                subsequent_indent=" " * width,
            )
            for name, option in options.items()
        )
        function.__doc__ = "\n".join([inspect.getdoc(function) or "", "", *lines])
        vars(function)["OPTIONS"] = options
        return function

    return extend_docstring
