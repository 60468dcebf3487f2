"""Runs a job in .venv, which uv creates with the Python version in .python-version.

python scripts/run.py demo    simulate a paper's study and write its report, in the directory demo
python scripts/run.py test    run the tests; further arguments go to pytest, as in -m "not slow"
python scripts/run.py lint    run ruff, mypy and import-linter
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
JOBS = {
    "demo": ["trialwise demo suzuki --out demo"],
    # tests/conftest.py orders the files by duration, which xdist's reordering would undo.
    "test": ["python -m pytest -n auto --maxprocesses=4 --dist=loadfile --no-loadscope-reorder"],
    "lint": ["ruff check", "ruff format --check", "mypy", "lint-imports"],
}


def run_command(*command: object) -> None:
    # The job belongs in .venv, even if the caller has activated another environment.
    environment = {name: value for name, value in os.environ.items() if name != "VIRTUAL_ENV"}
    if status := subprocess.call([*map(str, command)], cwd=ROOT, env=environment):
        sys.exit(status)


def find_uv() -> str:
    """Return the uv on PATH, or else a private copy that pip installs in .uv."""
    target = ROOT / ".uv"
    search_path = os.pathsep.join([os.environ.get("PATH", ""), str(target / "bin")])
    if not shutil.which("uv", path=search_path):
        print("Installing uv into .uv", flush=True)
        options = ["--quiet", "--upgrade", "--only-binary=:all:", "--target", target]
        subprocess.call([sys.executable, "-m", "pip", "install", *map(str, options), "uv"])
    return shutil.which("uv", path=search_path) or sys.exit(
        "pip could not install uv. Install it from https://docs.astral.sh/uv/ and run this again."
    )


def main(job: str = "", *arguments: str) -> None:
    if job not in JOBS:
        sys.exit(__doc__)
    uv_run = [find_uv(), "run", "--extra", "all" if job == "demo" else "dev"]
    for command in JOBS[job]:
        print(f"$ {command}", flush=True)
        run_command(*uv_run, *command.split(), *(arguments if job == "test" else ()))


if __name__ == "__main__":
    main(*sys.argv[1:])
