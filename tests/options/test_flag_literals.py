"""Library code names an option with `format_option`, and never spells a flag."""

import ast
import re
from pathlib import Path

import pytest

import trialwise as tw

ROOT = Path(tw.__file__).parent
EXEMPT_PATHS = ("cli/", "core/option_syntax.py")
FLAG = re.compile(r"(?<![\w-])--[a-z][\w-]*")


def find_flag_literals(source):
    """A string that is only a flag, in a list or a tuple, is an external program's argument."""
    nodes = list(ast.walk(ast.parse(source)))
    arguments = {x for node in nodes if isinstance(node, ast.List | ast.Tuple) for x in node.elts}
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    for node in nodes:
        if isinstance(node, ast.JoinedStr) and re.search(r"(?<![\w-])--\{", ast.unparse(node)):
            yield node.lineno, "--{...}"
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            is_argument = node in arguments and FLAG.fullmatch(node.value)
            if not is_argument and node not in docstrings:
                yield from ((node.lineno, flag) for flag in FLAG.findall(node.value))


@pytest.mark.parametrize(
    ("source", "expected_count"),
    [
        ('raise Error("Give --by.")', 1),
        ('raise Error(f"Give --{name}.")', 1),
        ('raise Error(f"{name} needs --tr or --task.")', 2),
        ('require_extra("cluster", "--scheduler")', 1),
        ('run(["uv", "--quiet"])', 0),
        ('rule = "-----"', 0),
    ],
)
def test_flag_literals_are_detected(source, expected_count):
    assert len(list(find_flag_literals(source))) == expected_count


@pytest.mark.slow
def test_library_code_has_no_flag_literal():
    files = {path.relative_to(ROOT).as_posix(): path for path in ROOT.rglob("[!.]*.py")}
    matches = [
        f"{name}:{line_number}: {flag}"
        for name, path in files.items()
        if not name.startswith(EXEMPT_PATHS)
        for line_number, flag in find_flag_literals(path.read_text(encoding="utf-8"))
    ]
    assert not matches, "\n".join(matches)
