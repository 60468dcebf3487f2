"""Models and tasks named as file.py:name, and the tutorial that uses them."""

import json

import numpy as np
import pandas as pd
import pytest
from manual import find_code_blocks, find_commands

from trialwise.execution.user_code import split_reference
from trialwise.models import get_model

MODEL = 'import trialwise as tw\nmine = tw.MODELS["rl1"].fix(start={})\nnumber = 3\n'
TASK = """import pandas as pd
class Mine:
    kind = "bandit"
    def schedule(self, participants, rng):
        return {}
"""
SCHEDULE = 'pd.DataFrame({{"participant": {}, "outcome1": 1, "outcome2": {}}})'


@pytest.mark.slow
def test_the_tutorial_is_short_and_recovers_its_parameters(cli, write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = find_code_blocks("tutorial.md", "python")[0]
    assert len(source.splitlines()) < 40
    write(source, "go_nogo.py")
    for command in find_commands("tutorial.md"):
        status, _, err = cli(*command, *["--workers", 1] * (command[0] == "fit"))
        assert (status, "Warning" in err) == (0, False)
    truth = pd.read_csv("simulation/parameters.csv", index_col=0)
    estimates = pd.read_csv("fit/participants.csv", index_col=0)[truth.columns]
    assert list(truth) == ["alpha", "beta", "go", "pavlovian"]
    assert estimates.corrwith(truth).min() > 0.6
    assert ((estimates.mean() - truth.mean()).abs() < 0.5 * truth.std()).all()
    assert "trials=50" in json.loads((tmp_path / "simulation/simulation.json").read_text())["task"]


def test_the_tutorials_recoding_makes_no_go_a_choice(cli, write):
    path = write("participant,choice,outcome\na,space,1\na,,0\na,,1\n")
    _, out, _ = cli("check", path, "--recode", "choice:space=1", "--recode", "choice:=2")
    assert "0 (0.0%)" in out


def test_an_edited_file_is_loaded_again(write):
    for start in (0.1, 0.2):
        model = get_model(f"{write(MODEL.format(start), 'my models/mine.py')}:mine")
        assert (model.name, model.fixed) == ("mine", {"start": start})


def test_a_file_can_import_sibling_modules_and_sees_their_edits(write):
    path = write("from my_settings import START\n" + MODEL.format("START"), "mine.py")
    for start in (0.1, 0.25):
        write(f"START = {start}", "my_settings.py")
        assert get_model(f"{path}:mine").fixed == {"start": start}


@pytest.mark.parametrize(
    ("reference", "parts"),
    [
        (r"C:\study\mine.py:rule", (r"C:\study\mine.py", "rule")),
        (r"C:\study\mine.py", (r"C:\study\mine.py", "")),
        ("C:/study/mine.py", ("C:/study/mine.py", "")),
        ("C:mine.py", ("C:mine.py", "")),
    ],
)
def test_drive_letters_belong_to_the_file(reference, parts):
    assert split_reference(reference) == parts


@pytest.mark.parametrize(
    ("option", "source", "reference", "message"),
    [
        ("--model", "", "absent.py:mine", "There is no file absent.py"),
        ("--model", MODEL.format(0), "mine.py:mien", "Did you mean 'mine'"),
        ("--model", MODEL.format(0), "mine.py", "as in mine.py:mine"),
        ("--model", MODEL.format(0), "mine.py:number", "number in mine.py is not a model"),
        ("--model", "", "mine.py:mine", "defines no model"),
        ("--model", "\ndef f(:\n", "mine.py:f", "line 2):\n    def f(:\nSyntaxError"),
        ("--model", MODEL.format("1 / 0"), "mine.py:mine", "1 / 0)\nZeroDivisionError"),
        ("--model", "raise SystemExit(0)", "mine.py:mine", "line 1"),
        ("--model", "\0", "mine.py:mine", "null bytes"),
        ("--task", MODEL.format(0), "mine.py:mine", "is not a task"),
        ("--task", TASK.format("oops"), "mine.py:Mine", "line 5):\n    return oops\nNameError"),
        ("--task", TASK.format(None), "mine.py:Mine", "DataFrame with participant, outcome1"),
        ("--task", TASK.format(SCHEDULE.format([1], 0)), "mine.py:Mine", "numbered from 0"),
        (
            "--task",
            TASK.format(SCHEDULE.format("range(participants)", None)),
            "mine.py:Mine",
            "outcome2 is empty",
        ),
    ],
)
def test_user_code_errors_are_reported(
    cli, write, tmp_path, monkeypatch, option, source, reference, message
):
    monkeypatch.chdir(tmp_path)
    write(source, "mine.py")
    arguments = {"--task": "reversal", "--model": "rl1", option: reference}
    status, _, err = cli("simulate", *np.ravel(list(arguments.items())))
    assert status == 1
    assert message in err
