import os
import signal
import subprocess
import sys

import pandas as pd
import pytest

import trialwise as tw


@pytest.fixture
def trials(cli, tmp_path):
    settings = ["--set", "trials=20", "--set", "conditions=reward,avoidance", "--seed", 1]
    cli("simulate", "--task", "reversal", "--model", "rl1", "--out", tmp_path / "data", *settings)
    return tmp_path / "data/trials.csv"


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}


@pytest.mark.slow
def test_wyckmans_groups_converge(cli, shared, tmp_path):
    directory = shared / "data/two_step/wyckmans2019"
    groups = [
        "--participants",
        directory / "participants.csv",
        "--by",
        "group",
        "--no-bayes-factors",
    ]
    status, out, _ = cli(
        "fit", directory / "trials.csv", "--model", "hybrid", *groups, "--out", tmp_path
    )
    assert status == 0
    assert "control (n = 33)" in out
    population = pd.read_csv(tmp_path / "population.csv")
    assert len(population) == 2 * 3 * 7
    assert population["r_hat"].max() <= 1.01
    assert population["ess_bulk"].min() >= 400
    assert len(pd.read_csv(tmp_path / "participants.csv")) == 78
    signals = pd.read_csv(tmp_path / "signals.csv")
    assert len(signals) == 15_600
    assert signals["prediction_error2"].isna().equals(signals["choice2"].isna())


@pytest.mark.slow
def test_fit_output_matches_the_library(cli, trials, tmp_path):
    status, out, _ = cli(
        "fit", trials, "--model", "rl1", "--select", "condition=reward", "--out", tmp_path / "fit"
    )
    expected = tw.fit(tw.read_trials(trials).select(condition="reward"), "rl1").population
    assert status == 0
    assert "1,200 scored trials from 30 participants" in out
    assert f"{expected['mean'][0]:.3f}" in out
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "fit/population.csv"), expected)


@pytest.mark.slow
def test_an_unconverged_fit_is_saved_without_overwriting(cli, trials, tmp_path):
    capped_command = [
        "fit",
        trials,
        "--model",
        "rl1",
        "--max-iterations",
        20,
        "--out",
        tmp_path / "fit",
    ]
    status, _, err = cli(*capped_command)
    assert status == 3
    assert "mu_alpha: " in err
    assert not tw.load(tmp_path / "fit").converged

    assert cli("fit", trials, "--model", "rl1", "--out", tmp_path / "fit")[0] == 0
    converged_files = read_files(tmp_path / "fit")
    assert cli(*capped_command)[0] == 3
    assert cli("fit", trials, "--model", "hybrid", "--out", tmp_path / "fit")[0] == 1
    assert read_files(tmp_path / "fit") == converged_files
    assert not tw.load(tmp_path / "fit/not-converged").converged


def test_user_files_are_never_overwritten(cli, trials, write, tmp_path):
    for name in ("participants.csv", "trials.csv"):
        write("user data", f"study/{name}")
    for command in (["fit", trials], ["simulate", "--task", "reversal"]):
        status, _, err = cli(*command, "--model", "rl1", "--out", tmp_path / "study")
        assert status == 1
        assert "Choose another folder" in err
    assert set(read_files(tmp_path / "study").values()) == {b"user data"}


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="Windows cannot send Ctrl-C to one process")
def test_sigint_exits_cleanly(trials, tmp_path):
    command = [
        sys.executable,
        "-m",
        "trialwise",
        "fit",
        trials,
        "--model",
        "rl4",
        "--draws",
        "100000",
    ]
    with subprocess.Popen(
        [*command, "--out", tmp_path / "fit"],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as process:
        next(line for line in process.stderr if line.startswith("Sampling"))
        process.send_signal(signal.SIGINT)
        assert process.stderr.read() == "Stopped.\n"
    assert process.returncode == 130
    assert not (tmp_path / "fit").exists()


def test_check_prints_a_data_summary(cli, write):
    path = write("ID,key,outcome\n007,f,10\n007,-1,0\n7,j,0\n")
    status, out, _ = cli(
        "check", path, "--column", "participant=ID", "--column", "choice=key", "--missing", "-1"
    )
    summary = dict(line.split("  ", 1) for line in out.splitlines())
    assert status == 0
    assert summary["Participants"].strip() == "2"
    assert summary["Missed"].strip() == "1 (33.3%)"
    assert summary["Outcomes"].strip() == "0, 10 (divided by 10 for models)"


def test_a_data_error_is_one_line_with_file_row_value_and_fix(cli, write):
    path = write("participant,choice,outcome\na,1,1\n\na,2,win\n")
    assert cli("check", path) == (
        1,
        "",
        f"Error: {path}, row 4: outcome is 'win'. Give a number, or leave the cell empty.\n",
    )


def test_models_lists_parameters_and_priors(cli):
    _, out, _ = cli("models")
    assert all(f"  {name} " in out for name in tw.MODELS)
    assert (
        len(out.splitlines()) == len(tw.MODELS) + 2 * len({m.kind for m in tw.MODELS.values()}) + 1
    )
    assert "mu ~ normal(0, 3)" in cli("models", "rl4")[1]


@pytest.mark.parametrize(
    "setting", ["trails=3", "trials=x", "trials", "trials=1,2", "high=2", "reversal_window=3"]
)
def test_invalid_task_settings_are_rejected(cli, setting, tmp_path):
    status, _, err = cli(
        "simulate", "--task", "reversal", "--model", "rl1", "--set", setting, "--out", tmp_path
    )
    assert status == 1
    assert setting.partition("=")[0] in err


def test_help_loads_no_numerical_library():
    script = "import sys, trialwise.cli as c; c.run(['--help']); print('numpy' in sys.modules)"
    stdout = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    assert stdout.split()[-1] == b"False"


@pytest.mark.slow
def test_parameters_can_be_fixed_and_freed(cli, trials, tmp_path):
    cli("fit", trials, "--model", "rl3", "--free", "start", "--fix", "gamma=0.1", "--out", tmp_path)
    fit = tw.load(tmp_path)
    assert list(fit.settings["links"]) == ["alpha", "beta", "start"]
    assert fit.settings["fixed"] == {"gamma": 0.1}
