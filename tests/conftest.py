import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

# Set before trialwise loads, so that the tests neither use nor fill the user's cache.
_cache = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
os.environ.setdefault("TRIALWISE_CACHE", _cache.name)
# Test files run side by side, and idle BLAS threads would spin against each other.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

# uv cannot see pyenv's interpreters, and would download another for the preprocessing environment.
if pyenv := shutil.which("pyenv"):
    _prefix = subprocess.run([pyenv, "prefix", "3.13"], capture_output=True, text=True).stdout
    if (_interpreter := Path(_prefix.strip(), "bin/python3.13")).is_file():
        os.environ.setdefault("TRIALWISE_PREPROCESSING_PYTHON", str(_interpreter))

settings.register_profile("seeded", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("seeded")


# These files start first, so that no worker is left with a long one at the end.
LONGEST_FILES = ("sampler", "demos", "docs", "validation", "experiment", "preprocessing", "cache")


def pytest_collection_modifyitems(items):
    ranks = {f"test_{name}.py": rank for rank, name in enumerate(LONGEST_FILES)}
    items.sort(key=lambda item: ranks.get(item.path.name, len(ranks)))


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail any test that is skipped")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome = "failed"
    return report


@pytest.fixture(scope="session", autouse=True)
def command_syntax():
    """Tests match options in messages by their flags. core/test_option_syntax.py has the others."""
    from trialwise.core.option_syntax import use_syntax

    with use_syntax("command"):
        yield


@pytest.fixture(scope="session")
def shared():
    directory = Path(os.environ.get("TRIALWISE_SHARED", Path(__file__).parents[2] / "shared"))
    if not (directory / "reference").is_dir():
        pytest.skip("needs the directory of real data and reference answers, ../shared")
    return directory


@pytest.fixture(scope="session")
def real(shared):
    """Reads a real data set by its directory's name, with its participants table if it has one."""
    import trialwise as tw

    def read_data_set(name):
        (directory,) = shared.glob(f"data/*/{name}")
        participants_path = directory / "participants.csv"
        return tw.read_trials(
            directory / "trials.csv", participants_path if participants_path.exists() else None
        )

    return read_data_set


@pytest.fixture
def write(tmp_path):
    """Saves text as a file, and gives its path."""

    def write_file(text, name="trials.csv", encoding="utf-8"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode(encoding))
        return path

    return write_file


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process, and gives its status, output and errors."""
    from trialwise.cli import run

    def run_command(*arguments):
        status = run([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run_command


@pytest.fixture(scope="module")
def chromium():
    from playwright.sync_api import sync_playwright

    names = (os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome")
    if not (program := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip("needs Chromium, on the PATH or named by CHROMIUM")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)
