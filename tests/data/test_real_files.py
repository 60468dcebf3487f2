"""Labs' files as they were saved, each read through a mapping alone."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import trialwise as tw

TWO_STEP = ["participant", "trial", "choice1", "state", "choice2", "reward"]
TURI = """
missing = -1
columns = { session = "condition", condition = "pair", choice = "ACC", outcome = "reward" }
recode.choice = { 0 = 2 }
recode.condition = { 1 = "p80", 2 = "p70", 3 = "p60" }
recode.session = { N = "baseline", A = "placebo_a", B = "placebo_b" }
"""
JSPSYCH = """
keep.practice_trial = "real"
stage_column = "trial_stage"

[columns]
participant = "subject_id"
choice1 = "choice@1"
choice2 = "choice@2"
"""


def convert_categories_to_text(table, columns):
    return table[columns].astype(dict.fromkeys(table[columns].select_dtypes("category"), "str"))


def assert_same_rows(trials, reference, columns):
    expected = reference.table[reference.table["participant"].isin(trials.participants.index)]
    keys = [name for name in ("participant", "session", "trial") if name in columns]
    actual, expected_rows = (
        convert_categories_to_text(t, columns).sort_values(keys, ignore_index=True)
        for t in (trials.table, expected)
    )
    pd.testing.assert_frame_equal(actual, expected_rows)


def test_turis_export(shared, real, write):
    raw = tw.read_trials(
        shared / "data/bandit/turi2017/raw_export.csv", mapping=write(TURI, "map.toml")
    )
    assert_same_rows(
        raw, real("turi2017"), ["participant", "session", "trial", "condition", "choice", "outcome"]
    )


def test_turis_export_without_its_mapping(shared, cli):
    command = [
        "check",
        shared / "data/bandit/turi2017/raw_export.csv",
        "--column",
        "choice=ACC",
        "--column",
        "outcome=reward",
    ]
    status, _, err = cli(*command)
    assert status == 1
    assert "row 4: choice is '-1'" in err
    status, _, error_text = cli(*command, "--missing", "-1")
    assert status == 1
    assert "--column condition=pair" in error_text
    assert "--column session=condition" in error_text


def test_nussenbaums_jspsych_files(shared, real, write):
    directory = shared / "data/two_step/nussenbaum2020/raw_jspsych"
    raw = tw.read_trials(directory, mapping=write(JSPSYCH, "map.toml"))
    assert len(raw.participants) == 3
    assert_same_rows(raw, real("nussenbaum2020"), TWO_STEP)


def test_nussenbaums_matlab_files(shared, real):
    files = shared / "data/two_step/nussenbaum2020/raw_mat/*.mat"
    raw = tw.read_trials(
        files, columns={"reward": "money"}, missing=0, file_name="{participant}_onsets"
    )
    assert len(raw.participants) == 3
    assert_same_rows(raw, real("nussenbaum2020"), TWO_STEP)


def test_feher_da_silvas_psychopy_files(shared):
    directory = shared / "data/two_step/feherdasilva2020/raw_psychopy"
    trials = tw.read_trials(
        directory, columns={"state": "final_state"}, missing=-1, file_name="{participant}_game"
    )
    assert len(trials.participants) == 24
    assert "03187" in trials.participants.index
    assert np.nanmin(trials.table[["rt1", "rt2"]]) > 0
    stay = (
        tw.stay_probabilities(trials, both_complete=True)
        .groupby(["reward", "transition"])["stay"]
        .mean()
    )
    assert_allclose(stay, [0.8013, 0.4732, 0.4804, 0.8245], atol=5e-5)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("bavard2018", 3200),
        ("dezfouli2019", 132_251),
        ("turi2017", 31_320),
        ("gillan2016", 109_600),
        ("kool2016", 24_625),
        ("nussenbaum2020", 30_200),
    ],
)
def test_valid_data_are_read_without_warnings(real, name, rows):
    assert len(real(name)) == rows
