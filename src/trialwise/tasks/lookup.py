"""Resolves task kinds and tasks from a built-in name, a user's file, or the object itself."""

import inspect
from dataclasses import is_dataclass

from trialwise.core.errors import TrialwiseError, format_unknown
from trialwise.data.task_spec import Task, TaskSpec
from trialwise.execution.user_code import (
    get_source_file,
    is_file_reference,
    load_reference,
    report_user_errors,
)
from trialwise.tasks import KINDS

TASKS = {name: create for kind in KINDS.values() for name, create in kind.tasks.items()}
DEFAULT_KIND = next(iter(KINDS.values()))
_TASK_HINT = "A task has an attribute kind, and a method schedule(participants, rng)."


def get_kind(kind: str | TaskSpec) -> TaskSpec:
    if isinstance(kind, TaskSpec):
        return kind
    if not isinstance(kind, str):
        raise TrialwiseError(f"A kind is a name or a tw.TaskSpec, not a {type(kind).__name__}.")
    if is_file_reference(kind):
        hint = "Define it with tw.TaskSpec(...)."
        return get_kind(load_reference(kind, "task kind", lambda x: isinstance(x, TaskSpec), hint))
    if kind.casefold() not in KINDS:
        raise TrialwiseError(
            f"{format_unknown('kind of task', kind, KINDS)} Give your own as FILE.py:NAME."
        )
    return KINDS[kind.casefold()]


def get_task(task: str | Task | None) -> Task:
    if task is None:
        raise TrialwiseError(f"This kind has no default task to simulate. Give one. {_TASK_HINT}")
    if isinstance(task, str):
        if task in TASKS:
            return TASKS[task]()
        if not is_file_reference(task):
            raise TrialwiseError(
                f"{format_unknown('task', task, TASKS)} Give your own as FILE.py:NAME."
            )
        return get_task(load_reference(task, "task", _is_task, _TASK_HINT))
    if not _is_task(task):
        raise TrialwiseError(f"Expected a task, not a {type(task).__name__}. {_TASK_HINT}")
    if isinstance(task, type):
        with report_user_errors(
            get_source_file(task.schedule), f"Making a {task.__name__} with no settings"
        ):
            return task()
    return task


def create_default_task(kind: TaskSpec) -> Task | None:
    return next((get_task(create()) for create in kind.tasks.values()), None)


def get_validation_task(task: Task) -> Task:
    """The design that validation studies use by default: a task can name a shorter variant."""
    return getattr(task, "create_validation_task", lambda: task)()


def describe_task(task: Task) -> str:
    return repr(task) if is_dataclass(task) else type(task).__name__


def _is_task(task: object) -> bool:
    return hasattr(task, "kind") and inspect.isroutine(getattr(task, "schedule", None))
