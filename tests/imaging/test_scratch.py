"""Scratch copies of scans are removed however the process terminates."""

import os
import signal
import subprocess
import sys
import tempfile
import time

import heads
import numpy as np
import psutil
import pytest

from trialwise.storage import scratch

pytestmark = pytest.mark.skipif(os.name == "nt", reason="Windows cannot send these signals")

HOLD_SCRATCH = """
import sys, threading
from trialwise.storage.scratch import create_private_scratch_directory
def hold_scratch_directory():
    with create_private_scratch_directory() as directory:
        (directory / "head.nii").touch()
        print(directory, flush=True)
        sys.stdin.read()
thread = threading.Thread(target=hold_scratch_directory)
thread.run() if sys.argv[1] == "main" else thread.start()
"""


def wait_until(predicate, timeout=120):
    deadline = time.monotonic() + timeout
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def start_process(arguments, temporary_directory, on_hangup=signal.SIG_DFL):
    return subprocess.Popen(
        [sys.executable, *arguments],
        env=os.environ | {"TMPDIR": str(temporary_directory)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, on_hangup),
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "worker_count", "to_group"),
    [("SIGTERM", 1, False), ("SIGTERM", 2, False), ("SIGHUP", 2, True)],
)
def test_a_terminated_command_leaves_no_scan(tmp_path, name, worker_count, to_group):
    for index in range(2):
        heads.save_t1(tmp_path / f"heads/sub-{index}_T1w.nii", np.random.default_rng(index))
    (temporary := tmp_path / "tmp").mkdir()
    arguments = ["-m", "trialwise", "morphometry", tmp_path / "heads", "--out", tmp_path / "out"]
    with start_process([*arguments, "--workers", str(worker_count)], temporary) as process:
        wait_until(lambda: len(list(temporary.glob("*/head.nii"))) == worker_count, timeout=600)
        (os.killpg if to_group else os.kill)(process.pid, signal.Signals[name])
        assert process.wait() == -signal.Signals[name]
        assert not list(temporary.glob("trialwise-*/"))
        assert process.stderr.read().endswith("Stopped.\n")


@pytest.mark.parametrize(("thread", "name"), [("main", "SIGKILL"), ("worker", "SIGTERM")])
def test_the_watchdog_cleans_up_when_no_signal_handler_runs(tmp_path, thread, name):
    with start_process(["-c", HOLD_SCRATCH, thread], tmp_path) as process:
        assert os.stat(process.stdout.readline().strip()).st_mode & 0o777 == 0o700  # noqa: PTH116
        os.killpg(process.pid, signal.Signals[name])
        wait_until(lambda: not list(tmp_path.iterdir()))


def test_the_next_run_removes_only_stale_directories(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / "trialwise-analysis").mkdir()
    (tmp_path / "trialwise-scratch-other-host").mkdir()
    with start_process(["-c", HOLD_SCRATCH, "main"], tmp_path) as running:
        running.stdout.readline()
        expected = set(tmp_path.iterdir())
        with start_process(["-c", HOLD_SCRATCH, "main"], tmp_path) as killed:
            killed.stdout.readline()
            for watchdog in psutil.Process(killed.pid).children():  # simulates a power failure
                watchdog.kill()
            killed.kill()
        assert len(list(tmp_path.glob("*/head.nii"))) == 2
        with scratch.create_private_scratch_directory():
            pass
        assert set(tmp_path.iterdir()) == expected


def test_a_run_under_nohup_survives_a_hangup(tmp_path):
    with start_process(["-c", HOLD_SCRATCH, "main"], tmp_path, signal.SIG_IGN) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGHUP)
        process.communicate()
    assert (process.returncode, list(tmp_path.iterdir())) == (0, [])
