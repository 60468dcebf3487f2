"""Errors that users can act on. The command line prints these without a traceback."""

import difflib
import importlib.util
import os
from collections.abc import Iterable
from numbers import Real
from pathlib import Path


class TrialwiseError(ValueError):
    """Invalid data, model or setting. The message gives the cause and remedy."""


class DataError(TrialwiseError):
    """A table is invalid or ambiguous."""


class RuleError(TrialwiseError):
    """A model's rule cannot be compiled."""


class DataWarning(UserWarning):
    """A table was read, but shows signs of a coding mistake."""


class ConvergenceWarning(UserWarning):
    """A fit did not converge, or its estimates are unreliable."""


def format_list(items: Iterable[object], max_count: int = 8, separator: str = ", ") -> str:
    """The first `max_count` items, and a count of the rest."""
    texts = [str(item) for item in items]
    suffix = f" and {len(texts) - max_count} more" if len(texts) > max_count else ""
    return separator.join(texts[:max_count]) + suffix


def format_unknown(kind: str, name: object, available: Iterable[str]) -> str:
    """The message for a `name` that is not in `available`, with the closest match."""
    names = list(available)
    close_matches = difflib.get_close_matches(str(name), names, n=1)
    hint = f" Did you mean '{close_matches[0]}'?" if close_matches else ""
    return f"There is no {kind} '{name}'.{hint} Available: {format_list(names, 20) or 'none'}."


def require_count(name: str, value: object, minimum: int, maximum: int) -> None:
    """Raise unless `value` is an integer from `minimum` to `maximum`."""
    integer = value.__index__() if hasattr(value, "__index__") else None
    if integer is None or isinstance(value, bool) or not minimum <= integer <= maximum:
        raise TrialwiseError(
            f"{name} must be a whole number from {minimum:,} to {maximum:,}, not {value!r}."
        )


def require_extra(extra: str, purpose: str, modules: Iterable[str]) -> None:
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        raise TrialwiseError(
            f'{purpose} needs {format_list(missing)}: pip install "trialwise[{extra}]".'
        )


def require_in_range(name: str, value: object, minimum: float, maximum: float) -> None:
    """Raise unless `value` is a real number from `minimum` to `maximum`."""
    if (
        isinstance(value, bool)
        or not isinstance(value, Real)
        or not minimum <= float(value) <= maximum
    ):
        raise TrialwiseError(
            f"{name} must be a number from {minimum:g} to {maximum:g}, not {value!r}."
        )


def require_one_of(kind: str, name: object, available: Iterable[str]) -> None:
    if name not in (names := list(available)):
        raise TrialwiseError(format_unknown(kind, name, names))


def strip_directories(message: str, paths: Iterable[Path | None]) -> str:
    """Remove the parents of `paths` from a saved message, since they can contain user names."""
    for directory in sorted({f"{path.parent}{os.sep}" for path in paths if path}, reverse=True):
        message = message.replace(directory, "")
    return message
