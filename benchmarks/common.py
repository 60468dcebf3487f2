"""What the benchmarks share: the directory of real data and baselines, and timers."""

import os
import subprocess
import sys
import time
from pathlib import Path

SHARED = Path(os.environ.get("TRIALWISE_SHARED", Path(__file__).parents[2] / "shared"))
DATA = SHARED / "data"


def measure_cpu_time(function):
    """The result of `function`, and the CPU time of all this process's threads."""
    start = time.process_time()
    result = function()
    return result, time.process_time() - start


def run_python(*arguments, **environment):
    """The stdout of a new Python process."""
    command = [sys.executable, "-B", *map(str, arguments)]
    env = os.environ | environment
    return subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE, text=True).stdout
