"""Loads a model or a task from a user's Python file, referenced as `file.py:name`."""

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from trialwise.core.errors import TrialwiseError, format_list, format_unknown

_MODULE_NAME = "trialwise_user_file"


def is_file_reference(text: str) -> bool:
    return ":" in text or text.casefold().endswith(".py")


def split_reference(reference: str) -> tuple[str, str]:
    """The file and the name, which may be empty. A drive letter's colon belongs to the file."""
    file, colon, name = reference.rpartition(":")
    is_path = not colon or "/" in name or "\\" in name or name.casefold().endswith(".py")
    return (reference, "") if is_path else (file, name)


def load_reference(reference: str, kind: str, predicate: Callable[[Any], bool], remedy: str) -> Any:
    """Execute the file and return the named object, which must satisfy `predicate`."""
    file, name = split_reference(reference)
    path = Path(file).expanduser()
    if not path.is_file():
        raise TrialwiseError(f"There is no file {file}. Name a {kind} as FILE.py:NAME.")
    namespace = _execute_file(path.resolve())
    candidates = [key for key, value in namespace.items() if predicate(value)]
    if name in candidates:
        return namespace[name]
    if name in namespace:
        raise TrialwiseError(f"{name} in {file} is not a {kind}. {remedy}")
    if not candidates:
        raise TrialwiseError(f"{file} defines no {kind}. {remedy}")
    if not name:
        raise TrialwiseError(
            f"Specify a {kind}, as in {file}:{candidates[0]}. That file has "
            f"{format_list(candidates, 20)}."
        )
    raise TrialwiseError(f"{file}: {format_unknown(kind, name, candidates)}")


def get_source_file(function: object) -> str:
    """The file that defines `function`, or "" for a callable without Python code."""
    return getattr(getattr(function, "__code__", None), "co_filename", "")


@contextmanager
def report_user_errors(file: str, activity: str) -> Iterator[None]:
    """Convert an exception in a user's code to a `TrialwiseError` with its line in `file`."""
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == file]
        location = f" ({file}, line {frames[-1].lineno}):\n    {frames[-1].line}" if frames else ":"
        description = f"{type(error).__name__}: " * (not isinstance(error, TrialwiseError)) + str(
            error
        )
        if isinstance(error, SyntaxError) and error.lineno:
            location = (
                f" ({error.filename}, line {error.lineno}):\n    {(error.text or '').strip()}"
            )
            description = f"{type(error).__name__}: {error.msg}"
        raise TrialwiseError(f"{activity} failed{location}\n{description}") from None


def _execute_file(path: Path) -> dict[str, Any]:
    """Execute the source directly, since `import` would return a stale module after an edit."""
    module, preloaded_modules = ModuleType(_MODULE_NAME), set(sys.modules)
    module.__file__ = str(path)
    sys.modules[_MODULE_NAME] = module  # dataclasses look their module up
    sys.path.insert(0, str(path.parent))  # as for a script, so that it can import sibling modules
    try:
        with report_user_errors(str(path), f"Loading {path.name}"):
            exec(compile(path.read_bytes(), str(path), "exec"), vars(module))
    finally:
        sys.path.remove(str(path.parent))
        for name in sys.modules.keys() - preloaded_modules:
            if Path(getattr(sys.modules[name], "__file__", None) or "").parent == path.parent:
                del sys.modules[name]
    return vars(module)
