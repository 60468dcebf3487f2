"""The manual's examples run as written."""

import numpy as np
import pandas as pd
import pytest
from manual import PAGES, find_code_blocks, find_commands

import trialwise as tw


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*Singular fit")
@pytest.mark.parametrize("page", [page for page in PAGES if find_code_blocks(page, "python")])
def test_python_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    exec("\n".join(find_code_blocks(page, "python")), namespace)
    assert namespace["tw"] is tw


# The tutorial's commands need its file, and run in test_user_files.py.
@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if find_commands(p) and p != "tutorial.md"])
def test_commands(page, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    task, model = ("two-step", "hybrid") if page == "README.md" else ("reversal", "rl4")
    study = tw.simulate(task, model, 16, seed=1)
    study.save(tmp_path)
    participants = pd.DataFrame(
        np.random.default_rng(0).normal(size=(16, 3)), study.parameters.index
    )
    participants = participants.set_axis(["oci", "sds", "age"], axis=1).assign(group=["a", "b"] * 8)
    participants.to_csv("participants.csv")
    assert [cli(*command)[0] for command in find_commands(page)] == [0] * len(find_commands(page))
