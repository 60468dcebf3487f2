"""Long jobs give the same results however they are run, stopped or resumed."""

import importlib
import os
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from io import StringIO

import pandas as pd
import psutil
import pytest
from distributed import LocalCluster

from trialwise.core.errors import TrialwiseError
from trialwise.execution import batches, pools
from trialwise.storage import checkpoints

USER_MODEL_SOURCE = """
import trialwise as tw

def error(trial, choice, q):
    return trial.outcome(choice) - q[choice]

@tw.model(task="bandit", alpha=tw.unit(), beta=tw.positive())
def mine(p, state, trial):
    q = state.vector("q", size=2)
    choice = trial.choose(p.beta * q)
    q[choice] += p.alpha * tw.abs(error(trial, choice, q)) * error(trial, choice, q)
"""
RUN_COUNT = 12
TABLES = ("fits", "parameters", "confusion", "inversion", "estimates")


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    file = tmp_path_factory.mktemp("user") / "user_model.py"
    file.write_text(USER_MODEL_SOURCE)
    return [
        "recover",
        "--models",
        f"rl1,{file}:mine",
        "--runs",
        str(RUN_COUNT),
        "--participants",
        "8",
    ]


def read_tables(directory):
    return [(directory / f"{name}.csv").read_text() for name in TABLES]


@pytest.fixture(scope="module")
def expected(command, tmp_path_factory):
    from trialwise.cli import run

    directory = tmp_path_factory.mktemp("expected")
    assert run([*command, "--workers", "1", "--out", str(directory)]) == 0
    return read_tables(directory)


def count_checkpoints(directory):
    try:
        with closing(
            sqlite3.connect(
                f"file:{directory / checkpoints.CHECKPOINT_FILE_NAME}?mode=ro", uri=True
            )
        ) as database:
            return database.execute("SELECT count(*) FROM results").fetchone()[0]
    except sqlite3.Error:
        return 0


def start_and_wait_for_checkpoints(arguments, directory):
    process = subprocess.Popen([sys.executable, "-m", "trialwise", *arguments, "--out", directory])
    while count_checkpoints(directory) < 4:
        assert process.poll() is None
        time.sleep(0.02)
    return process


@pytest.mark.slow
def test_a_killed_job_resumes_to_the_same_result(command, expected, cli, tmp_path):
    process = start_and_wait_for_checkpoints([*command, "--workers", "1"], tmp_path)
    process.kill()
    process.wait()
    checkpoint_count = count_checkpoints(tmp_path)
    assert checkpoint_count < 4 * RUN_COUNT
    status, _, progress = cli(*command, "--workers", 2, "--out", tmp_path)
    assert status == 0
    assert f"Fitting: {checkpoint_count} of {4 * RUN_COUNT} done" in progress
    assert read_tables(tmp_path) == expected


@pytest.mark.slow
def test_a_cluster_that_loses_a_worker_gives_the_same_result(command, expected, tmp_path):
    cluster_options = {"host": "127.0.0.1", "dashboard_address": None, "protocol": "tcp"}
    with LocalCluster(n_workers=0, **cluster_options) as cluster:
        address = cluster.scheduler_address
        worker = [sys.executable, "-m", "distributed.cli.dask_worker", address, "--nthreads", "1"]
        worker += ["--no-nanny", "--no-dashboard", "--host", "127.0.0.1"]
        workers = [subprocess.Popen(worker, cwd=tmp_path, stderr=subprocess.DEVNULL) for _ in "ab"]
        try:
            cluster.wait_for_workers(2, timeout=120)
            process = start_and_wait_for_checkpoints(
                [*command, "--scheduler", address], tmp_path / "out"
            )
            workers[0].kill()
            assert count_checkpoints(tmp_path / "out") < 4 * RUN_COUNT
            assert process.wait(300) == 0
        finally:
            for worker_process in workers:
                worker_process.kill()
                worker_process.wait()
    assert read_tables(tmp_path / "out") == expected


@pytest.mark.slow
def test_a_stopped_scheduler_is_reported(command, cli, tmp_path, monkeypatch):
    with LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address=None) as cluster:
        address = cluster.scheduler_address
    monkeypatch.setattr("trialwise.execution.pools._CONNECT_TIMEOUT_SECONDS", 1)
    status, _, errors = cli(*command, "--scheduler", address, "--out", tmp_path)
    assert (status, "There is no Dask scheduler" in errors) == (1, True)


@pytest.mark.slow
def test_damaged_checkpoints_or_a_users_file_stop_the_job_before_it_starts(command, cli, tmp_path):
    (tmp_path / checkpoints.CHECKPOINT_FILE_NAME).write_bytes(os.urandom(4096))
    assert "If the file is damaged, delete it" in cli(*command, "--out", tmp_path)[2]
    (tmp_path / "fits.csv").write_text("mine")
    status, _, errors = cli(*command, "--out", tmp_path)
    assert (status, errors.startswith("Error:")) == (1, True)
    assert (tmp_path / "fits.csv").read_text() == "mine"


@pytest.mark.slow
def test_the_confusion_matrix_is_in_proportions_with_generating_models_as_rows(expected):
    fits, _, confusion, *_ = (pd.read_csv(StringIO(text)) for text in expected)
    wins = fits[fits["best"]].groupby(["generating", "fitted"]).size() / RUN_COUNT
    assert confusion.set_index("generating").loc["mine", "rl1"] == pytest.approx(
        wins.get(("mine", "rl1"), 0)
    )
    assert list(confusion) == ["generating", "rl1", "mine"]


def test_an_imported_model_is_pickled_with_sibling_modules(write, tmp_path, monkeypatch):
    write("def twice(x):\n    return 2 * x\n", "code/user_helper.py")
    write(
        "import user_helper\n\ndef work(x):\n    return user_helper.twice(x)\n", "code/user_work.py"
    )
    monkeypatch.syspath_prepend(tmp_path / "code")
    work = importlib.import_module("user_work").work
    program = "import pickle, sys; print(pickle.load(sys.stdin.buffer)(4))"
    completed = subprocess.run(
        [sys.executable, "-c", program],
        input=batches._serialize_work(work, [work]),
        capture_output=True,
    )
    assert completed.stdout.strip() == b"8"


def double_items(_, numbers):
    return [2 * number for number in numbers]


@pytest.mark.slow
def test_a_scheduler_that_stops_midway_gives_one_message(tmp_path, monkeypatch, caplog):
    def generate_batches():
        return ((None, {str(number): number}) for number in range(3))

    def stop_when_waiting(activity, fraction):
        if activity.startswith("Waiting for workers"):
            cluster.close()

    monkeypatch.setattr("trialwise.execution.pools._CONNECT_TIMEOUT_SECONDS", 1)
    with LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address=None) as cluster:
        resources = batches.Resources(tmp_path, None, cluster.scheduler_address, stop_when_waiting)
        with (
            pytest.raises(TrialwiseError, match="Run this again to resume"),
            batches.run_batches(double_items, generate_batches, resources, "Doubling"),
        ):
            pass
    # The scheduler runs in this process only here. A user sees the client's log alone.
    records = [record for record in caplog.records if record.name != "distributed.scheduler"]
    assert not [record for record in records if record.exc_info]


@pytest.mark.slow
def test_workers_exit_when_the_parent_is_killed():
    """They inherit its stdout, so reading it to EOF would otherwise hang."""
    program = (
        "import os, time, trialwise.execution.pools\n"
        "with trialwise.execution.pools.open_local_pool(2, 2) as pool:\n"
        "    pool.submit(time.sleep, 600)\n"
        "    print(pool.submit(abs, -7).result(), flush=True)\n"
        "    os._exit(9)\n"
    )
    completed = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=300)
    assert (completed.returncode, completed.stdout.strip()) == (9, b"7")


def test_workers_ignore_sigint_during_startup():
    with pools.open_local_pool(2, 2) as pool:
        time.sleep(0.1)  # they are now loading their libraries
        children = [c for c in psutil.Process().children() if c.status() != psutil.STATUS_ZOMBIE]
        workers = [child for child in children if "LokyProcess" in " ".join(child.cmdline())]
        assert len(workers) == 2
        for worker in workers:
            worker.send_signal(signal.SIGINT)
        assert pool.submit(abs, -3).result() == 3
