"""Studies with too few participants or constant data give a correct result or one error."""

import re
import tomllib

import numpy as np
import pandas as pd
import pytest

import trialwise as tw

MODEL = "[models]\nnames = 'rl1'\nmethod = 'vi'\nbayes_factors = false\n"
BEHAVIOUR = "[behaviour]\nrandom = 'intercepts'\n"


@pytest.fixture(scope="module")
def trials():
    study = tw.simulate(tw.Reversal(1, 20, ("reward",)), "rl1", 16, seed=1)
    return study.trials.table.drop(columns="scored").astype({"participant": "str"})


@pytest.fixture
def participants(trials):
    columns = {"group": ["control"] * 8 + ["ocd"] * 8, "age": np.arange(16) * 7 % 16 + 20}
    return pd.DataFrame({"participant": trials["participant"].unique(), **columns})


@pytest.fixture
def run_study(tmp_path):
    def write_and_run(trials, participants, tables):
        (directory := tmp_path / "étude 研究").mkdir(exist_ok=True)
        trials.to_csv(directory / "~trials.csv", index=False)
        participants.to_csv(directory / "people.csv", index=False)
        data = "[data]\ntrials = '~trials.csv'\nparticipants = 'people.csv'\n"
        (directory / "study.toml").write_text(data + tables)
        return tw.run_study(directory / "study.toml", workers=1)

    return write_and_run


def mark_missed(trials, rows):
    return trials.assign(choice=trials["choice"].mask(rows), outcome=trials["outcome"].mask(rows))


def test_all_trials_missed(run_study, trials, participants, tmp_path):
    with pytest.raises(tw.DataError, match=r"In \[data\]: .*missed"):
        run_study(mark_missed(trials, trials["trial"] > 0), participants, BEHAVIOUR)
    with pytest.raises(tw.TrialwiseError, match="missed"):
        tw.starter_study(next(tmp_path.glob("*/~trials.csv")), file=tmp_path)


def test_a_fully_excluded_group_is_reported(run_study, trials, participants):
    trials = mark_missed(trials, trials["participant"] > "s08")
    with pytest.raises(tw.DataError, match="Every trial of group ocd is missed"):
        run_study(trials, participants, BEHAVIOUR)
    report = run_study(trials, participants, "[exclusions]")
    assert "Everybody in ocd was excluded, so no result is about that group." in report.cautions
    assert "8 ocd" in report.findings[1]


@pytest.mark.parametrize(
    ("changes", "tables", "message"),
    [
        ({"group": ["a"] * 15 + ["b"]}, "[per_person]", "needs 2 participants in b, which has 1"),
        (
            {"age": [30, 31] * 4 + [None] * 8},
            "[per_person]\ncovariates = 'age'",
            "needs 2 participants with age in ocd, which has 0",
        ),
        ({"beta": range(16)}, "[per_person]\ncovariates = 'beta'", "both a parameter and a column"),
        ({"age": None}, "[demographics]\ncolumns = 'age'", "age is empty for all participants"),
        ({}, "select.participant = 's01'\n[recovery]", "needs at least 3 participants"),
        ({}, "[predictive]\ntask = 'two-step'", "That task is not a bandit one"),
    ],
)
def test_unanalysable_data_are_rejected_before_fitting(
    run_study, trials, participants, tmp_path, changes, tables, message
):
    with pytest.raises(tw.DataError, match=message):
        run_study(trials, participants.assign(**changes), f"{tables}\n{MODEL}")
    assert not list(tmp_path.glob("*/results"))


@pytest.mark.slow
def test_constant_values_are_not_tested(run_study, trials, participants):
    tables = f"[matching]\nexact = []\n{BEHAVIOUR}"
    text = " ".join(run_study(trials.assign(rt=0.3), participants.assign(age=30), tables).findings)
    assert ("accuracy" in text, "response time" in text) == (True, False)
    assert not {"nan", "undefined"} & set(text.replace(")", " ").split())


@pytest.mark.slow
def test_with_one_trial_each_rounding_errors_are_not_tested(run_study, trials, participants):
    tables = f"{MODEL}[per_person]\n[symptoms]\ncolumns = 'age'\nhierarchical = false"
    report = run_study(trials[trials["trial"] == 1], participants, tables)
    assert sum("Everybody has the same estimate" in text for text in report.cautions) == 2
    assert not any("95% CI" in text for text in report.findings)


@pytest.mark.slow
def test_numeric_group_codes_are_labelled_in_separate_fits(run_study, trials, participants):
    tables = f"{BEHAVIOUR}{MODEL}each = 'group'\n[symptoms]\ncolumns = 'age'\nhierarchical = false"
    text = " ".join(run_study(trials, participants.assign(group=[0, 1] * 8), tables).findings)
    assert "(8 in group 0 and 8 in group 1)" in text
    assert "In group 1, the learning rate" in text
    assert not re.search(r"(from|than in|between) [01] ", text)


@pytest.mark.slow
def test_predictive_check_skips_undefined_statistics(trials, participants):
    """The outcome never varies, so there are no wins and losses to reproduce."""
    always_rewarded = tw.read_trials(trials.assign(outcome=1, outcome1=1, outcome2=1), participants)
    fit = tw.fit(always_rewarded, "rl1", method="map", starts=1)
    checks = tw.predictive_check(fit, by=False, runs=40, workers=1).checks
    assert (checks["item"].tolist(), "group" in checks) == (["accuracy"], False)


def test_a_starter_file_keeps_settings_with_numeric_keys(tmp_path):
    tw.simulate("reversal", "rl1", 4, seed=1).save(tmp_path)
    recode = {"choice": {1: 2, 2: 1}}
    file = tw.starter_study(tmp_path / "trials.csv", file=tmp_path, recode=recode, sheet=None)
    assert tomllib.loads(file.read_text())["data"]["recode"] == {"choice": {"1": 2, "2": 1}}
