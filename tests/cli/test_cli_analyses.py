"""Each model-free command saves what the library returns, with its figure."""

import pandas as pd
import pytest

import trialwise as tw

UNSAFE_GROUP_LABEL = "=$\\bad{$ <b>"


@pytest.fixture(scope="module")
def study_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("study")
    for task, model in (("reversal", "rl3"), ("two-step", "hybrid")):
        table = tw.simulate(task, model, 24, seed=1).trials.table
        table.assign(rt=0.4 + table.index % 7 / 10).to_csv(directory / f"{task}.csv", index=False)
    participants = {
        "participant": table["participant"].unique(),
        "group": ["control", "control", UNSAFE_GROUP_LABEL] * 8,
    }
    participants |= {
        "age": range(20, 44),
        "gender": ["f", "m"] * 12,
        "score": [3, 1, 4, 1, 5, 9, 2, 6] * 3,
    }
    pd.DataFrame(participants).to_csv(directory / "people.csv", index=False)
    return directory


def read_trials(task):
    return tw.read_trials(f"{task}.csv", "people.csv")


def read_participants():
    return tw.read_table("people.csv")


GROUP_FLAGS = "--participants people.csv --by group"
COMMANDS = {
    f"describe accuracy reversal.csv {GROUP_FLAGS}": (
        "accuracy",
        lambda: tw.accuracy(read_trials("reversal"), "group"),
    ),
    "describe response-times reversal.csv": (
        "response_times",
        lambda: tw.response_times(read_trials("reversal")),
    ),
    "describe learning-curve reversal.csv": (
        "learning_curve",
        lambda: tw.learning_curve(read_trials("reversal")),
    ),
    f"describe reversal-curve reversal.csv {GROUP_FLAGS} --window 3": (
        "reversal_curve",
        lambda: tw.reversal_curve(read_trials("reversal"), "group", 3),
    ),
    "describe win-stay-lose-shift two-step.csv": (
        "win_stay_lose_shift",
        lambda: tw.win_stay_lose_shift(read_trials("two-step")),
    ),
    f"describe stay-probabilities two-step.csv {GROUP_FLAGS}": (
        "stay_probabilities",
        lambda: tw.stay_probabilities(read_trials("two-step"), "group"),
    ),
    f"history reversal.csv {GROUP_FLAGS} --differences": (
        "history_differences",
        lambda: tw.history_regression(read_trials("reversal"), "group", differences=True).effects,
    ),
    f"stay two-step.csv {GROUP_FLAGS} --covariates age --correct": (
        "stay",
        lambda: (
            tw.stay_regression(read_trials("two-step"), "group", "age", correct=True).coefficients
        ),
    ),
    "glmm two-step.csv --formula reward~age+(1|participant) --participants people.csv": (
        "glmm",
        lambda: (
            tw.glmm(
                "reward ~ age + (1 | participant)", tw.read_table("two-step.csv", "people.csv")
            ).coefficients
        ),
    ),
    "match people.csv --ratio 2": (
        "balance",
        lambda: tw.match_controls(read_participants(), ratio=2).balance,
    ),
    "test welch people.csv --columns age,score --each gender": (
        "welch",
        lambda: tw.t_test(read_participants(), ["age", "score"], each="gender"),
    ),
    "test ancova people.csv --columns score --covariates age": (
        "ancova",
        lambda: tw.ancova(read_participants(), "score", covariates="age"),
    ),
    "test pearson people.csv --columns score --against age": (
        "pearson",
        lambda: tw.correlate(read_participants(), "score", "age"),
    ),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*Singular fit")
@pytest.mark.parametrize("command", COMMANDS)
def test_command_output_matches_the_library(cli, study_directory, command, tmp_path, monkeypatch):
    monkeypatch.chdir(study_directory)
    name, compute_expected = COMMANDS[command]
    assert cli(*command.split(), "--out", tmp_path)[0] == 0
    saved, expected = (
        pd.read_csv(tmp_path / f"{name}.csv"),
        compute_expected().select_dtypes("number"),
    )
    pd.testing.assert_frame_equal(
        saved[expected.columns], expected.reset_index(drop=True), check_dtype=False
    )
    assert not saved.isin([UNSAFE_GROUP_LABEL]).any(axis=None)
    assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")
    assert "<b>" not in (tmp_path / f"{name}.svg").read_text(encoding="utf-8").replace("<!--", "")


def test_edited_exclusions_are_used_and_never_overwritten(cli, study_directory, tmp_path):
    command = ["exclusions", study_directory / "reversal.csv", "--out", tmp_path]
    assert cli(*command)[0] == 0
    path = tmp_path / "exclusions.csv"
    table = pd.read_csv(path)
    table.assign(excluded=table.index < 4).to_csv(path, index=False)
    assert (
        "Participants       20"
        in cli("check", study_directory / "reversal.csv", "--exclude", path)[1]
    )
    assert "edited since" in cli(*command)[2]


@pytest.mark.slow
def test_a_saved_table_is_valid_input_to_another_command(
    cli, study_directory, tmp_path, monkeypatch
):
    monkeypatch.chdir(study_directory)
    cli("describe", "accuracy", "reversal.csv", *GROUP_FLAGS.split(), "--out", tmp_path)
    welch = ["test", "welch", tmp_path / "accuracy.csv", "--columns", "accuracy"]
    assert "--each condition" in cli(*welch)[2]
    assert len(cli(*welch, "--each", "condition")[1].splitlines()) == 1 + 3
    assert len(cli("test", "paired", *welch[2:])[1].splitlines()) == 1 + 3
    assert "Fisher" in cli("demographics", "people.csv")[1]


def test_an_id_escaped_against_csv_injection_round_trips(cli, write, tmp_path):
    trials = write("participant,choice,outcome\n=1+1,1,1\n@b,,\n")
    cli("exclusions", trials, "--out", tmp_path / "out")
    assert "'=1+1" in (tmp_path / "out/exclusions.csv").read_text()
    included = tw.exclude(tw.read_trials(trials), tw.read_table(tmp_path / "out/exclusions.csv"))
    assert list(included.participants.index) == ["=1+1"]
