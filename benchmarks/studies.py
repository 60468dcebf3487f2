"""A study's time by phase, and the time of an unchanged rerun, through the command line.

python benchmarks/studies.py [DIRECTORY] [NAME...]

It runs the study files in `examples`, and the demos. The reports are kept in DIRECTORY, if given.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import DATA

EXAMPLES = Path(__file__).parents[1] / "examples"
NAMES = ["wyckmans2019", "gillan2016", "dezfouli2019", "suzuki", "voon"]
FIRST_RUN_PROGRAM = """
import json, sys, trialwise as tw
call = tw.run_study if sys.argv[1].endswith(".toml") else tw.demo
print(json.dumps(call(sys.argv[1], out=sys.argv[2]).seconds))
"""


def time_python(*arguments):
    start = time.perf_counter()
    process = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    assert process.returncode in (0, 3), process.stderr
    return time.perf_counter() - start, process.stdout


def main(directory, names):
    directory.mkdir(parents=True, exist_ok=True)
    time_python(
        "-c", "import trialwise as tw; tw.fit(tw.simulate('reversal', 'rl1').trials, 'rl1')"
    )
    for name in names:
        command, source = "demo", name
        if (example := EXAMPLES / f"{name}.toml").exists():
            command, source = "run", directory / example.name
            source.write_text(example.read_text().replace("../../shared/data", DATA.as_posix()))
        first_seconds, stdout = time_python("-c", FIRST_RUN_PROGRAM, source, directory / name)
        rerun_seconds, _ = time_python(
            "-m", "trialwise", command, source, "--out", directory / name
        )
        seconds = json.loads(stdout)
        overhead = sum(seconds[part] for part in ("planning", "figures", "page"))
        print(
            f"{name}: {first_seconds:.0f} s, of which fits {seconds['fits']:.0f} s, other analyses "
            f"{seconds['analyses'] - seconds['fits']:.0f} s, and planning, figures and the page "
            f"{overhead:.1f} s. A rerun takes {rerun_seconds:.1f} s "
            f"({rerun_seconds / first_seconds:.1%}).",
            flush=True,
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1] if sys.argv[1:] else scratch).absolute(), sys.argv[2:] or NAMES)
