"""Rules of the layout that import-linter cannot express."""

import ast
import graphlib
import re
from pathlib import Path

import grimp
import pytest

import trialwise as tw
from trialwise.tasks import KINDS
from trialwise.tasks.lookup import TASKS

ROOT = Path(tw.__file__).parent
TASK_SPECIFIC = ("tasks/", "models/", "experiment/", "cli/experiment.py", "study/demos/")
# These also have a general meaning, as in the transfer phase or the reversal curve of any task.
GENERIC_TERMS = {"reversal", "transfer"}


def find_task_names(source):
    """Identifiers, imports and strings that name a registered kind or task."""
    identifiers = {task.__name__ for task in TASKS.values()}
    identifiers |= {name.upper().replace("-", "_") for name in KINDS}
    modules = {task.__module__ for task in TASKS.values()}
    words = (name.replace("-", "[-_ ]") for name in {*KINDS, *TASKS} - GENERIC_TERMS)
    pattern = re.compile(rf"(?<![a-z])({'|'.join(words)})(?![a-z])", re.IGNORECASE)
    for node in ast.walk(ast.parse(source)):
        for field in ("id", "attr", "name", "module", "arg", "value"):
            text = getattr(node, field, None)
            if isinstance(text, str) and (
                text in {*identifiers, *modules, *TASKS} or pattern.search(text)
            ):
                yield f"line {node.lineno}: {text[:60]!r}"


@pytest.mark.parametrize(
    "source",
    [
        'if kind.name == "two-step": pass',
        "from trialwise.tasks.bandit import BANDIT",
        "isinstance(task, tw.Reversal)",
        "def is_two_step(): pass",
        'task = "reversal"',
    ],
)
def test_find_task_names_detects_each_form(source):
    assert list(find_task_names(source))


@pytest.mark.slow
def test_generic_code_names_no_task():
    files = {path.relative_to(ROOT).as_posix(): path for path in ROOT.rglob("[!.]*.py")}
    matches = [
        f"{name}, {match}"
        for name, path in files.items()
        if not name.startswith(TASK_SPECIFIC)
        for match in find_task_names(path.read_text(encoding="utf-8"))
    ]
    assert matches == []


def test_package_root_has_only_entry_modules():
    assert {path.name for path in ROOT.glob("[!.]*.py")} == {"__init__.py", "__main__.py"}


def test_modules_have_no_import_cycle():
    graph = grimp.build_graph("trialwise", exclude_type_checking_imports=True, cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 300
