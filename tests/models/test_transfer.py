"""Trials without feedback, and stimuli that are recombined in new pairs."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import trialwise as tw

BY_STIMULUS = ("transfer", "adaptation", "relative")
PER_PAIR = [n for n, m in tw.MODELS.items() if m.kind.name == "bandit" and n not in BY_STIMULUS]
NO_FEEDBACK_OPTIONS = {"no_feedback": {"phase": "test"}}


@pytest.fixture(scope="module")
def study():
    return tw.simulate("transfer", "transfer", 12, seed=1)


@pytest.fixture
def lab_table(study):
    """The study as a lab would save it: stimuli on random sides, and the choice by its name."""
    table = study.trials.table
    shown = table[["stimulus1", "stimulus2"]].to_numpy(str)
    left, right = np.random.default_rng(1).permuted(shown, axis=1).T
    return table[["participant", "trial", "condition", "outcome"]].assign(
        phase=np.where(table["no_feedback"], "test", "learn"),
        stimulus1=left,
        stimulus2=right,
        choice=np.where(table["choice"] == 1, *shown.T),
        better=pd.Series(np.where(table["better"] == 1, *shown.T)).where(table["better"].notna()),
    )


def compute_log_likelihood(trials, model):
    values = {name: p.typical for name, p in tw.MODELS[model].parameters.items()}
    return tw.log_likelihood(trials, model, pd.DataFrame(values, trials.participants.index))


def test_the_schedule_shows_every_pairing_without_feedback(study):
    table = study.trials.table
    transfer_rows = table[table["condition"] == "transfer"]
    counts = transfer_rows.groupby(["participant", "stimulus1", "stimulus2"]).size()
    assert (len(counts), set(counts)) == (12 * 28, {4})
    assert_array_equal(table["outcome"].isna(), table["condition"] == "transfer")
    means = table.groupby("condition")[["outcome1", "outcome2"]].mean()
    assert_allclose(means.loc[["AB", "EF"]], [[0.75, 0.25], [-0.75, -0.25]], atol=0.07)
    assert tw.accuracy(study.trials).groupby("condition")["accuracy"].mean()["transfer"] > 0.65


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("placeholder", [np.nan, 0, 999, "none shown"])
def test_a_labs_file_reads_as_the_study_whatever_fills_the_hidden_outcomes(
    study, lab_table, placeholder
):
    outcome = lab_table["outcome"].astype(object).where(lab_table["phase"] == "learn", placeholder)
    trials = tw.read_trials(lab_table.assign(outcome=outcome), **NO_FEEDBACK_OPTIONS)
    for name in ("choice", "better", "outcome", "stimulus1", "no_feedback"):
        assert_array_equal(trials.table[name], study.trials.table[name])
    assert_allclose(
        compute_log_likelihood(trials, "transfer"), compute_log_likelihood(study.trials, "transfer")
    )


def test_forgone_outcomes_move_with_their_stimuli():
    columns = {"stimulus1": ["b", "a"], "stimulus2": ["a", "b"], "choice": "b", "outcome": 1}
    table = pd.DataFrame({"participant": 1, **columns, "outcome1": [1, 0], "outcome2": [0, 1]})
    read = tw.read_trials(table).table
    assert read[["choice", "outcome1", "outcome2"]].to_numpy().tolist() == [[2, 0, 1]] * 2


def test_a_saved_simulation_and_the_command_line(study, lab_table, cli, tmp_path):
    study.save(tmp_path)
    assert_allclose(
        compute_log_likelihood(tw.read_trials(tmp_path / "trials.csv"), "relative"),
        compute_log_likelihood(study.trials, "relative"),
    )
    lab_table.to_csv(tmp_path / "lab.csv", index=False)
    status, out, err = cli("check", tmp_path / "lab.csv", "--no-feedback", "phase=test")
    assert (status, err) == (0, "")
    assert f"{12 * 112:,} trials" in out


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        (lambda t: t, {}, "outcome is empty.*--no-feedback"),
        (
            lambda t: t.assign(outcome=t["outcome"].mask(t.index == 5)),
            NO_FEEDBACK_OPTIONS,
            "outcome is empty",
        ),
        (lambda t: t, {"no_feedback": {"phase": "tset"}}, "Did you mean 'test'"),
        (lambda t: t.assign(no_feedback=2), {}, "no_feedback is '2'"),
        (
            lambda t: t.assign(choice=t["choice"].mask(t.index == 5, "Z")),
            NO_FEEDBACK_OPTIONS,
            "choice is 'Z'",
        ),
        (lambda t: t.assign(block=t["phase"]), NO_FEEDBACK_OPTIONS, "--carry-over block"),
    ],
)
def test_ambiguous_files_are_rejected(lab_table, change, settings, message):
    with pytest.raises(tw.DataError, match=message):
        tw.read_trials(change(lab_table), **settings)


@pytest.mark.slow
@pytest.mark.parametrize("model", PER_PAIR)
def test_pair_scoped_models_reject_a_transfer_phase_unless_it_is_unscored(lab_table, model):
    lab_table = lab_table.assign(
        forgone=lab_table["outcome"], choice_side=lab_table["trial"] % 3 == 0
    )
    with pytest.raises(tw.DataError, match=r"no trial of this pair has feedback.*--unscored"):
        compute_log_likelihood(tw.read_trials(lab_table, **NO_FEEDBACK_OPTIONS), model)
    learning = tw.read_trials(lab_table, keep={"phase": "learn"})
    unscored = tw.read_trials(lab_table, unscored="transfer", **NO_FEEDBACK_OPTIONS)
    assert_allclose(
        compute_log_likelihood(unscored, model), compute_log_likelihood(learning, model)
    )


@pytest.mark.filterwarnings("ignore::trialwise.DataWarning")
@pytest.mark.parametrize(
    ("change", "model", "message"),
    [
        (lambda t: t.drop(columns="condition"), "rl1", "show other stimuli"),
        (lambda t: t.assign(session=t["phase"]), "transfer", "no trial of this session"),
        (
            lambda t: t.assign(choice=np.where(t["choice"] == t["stimulus1"], "z", "m")).drop(
                columns="better"
            ),
            "transfer",
            "--side choice:m",
        ),
        (
            lambda t: t.assign(choice=1 + t["trial"] % 2).drop(
                columns=["better", "stimulus1", "stimulus2"]
            ),
            "transfer",
            "no trial of this pair",
        ),
    ],
)
def test_tables_that_would_lose_the_values_are_rejected(lab_table, change, model, message):
    trials = tw.read_trials(change(lab_table), **NO_FEEDBACK_OPTIONS)
    with pytest.raises(tw.DataError, match=message):
        compute_log_likelihood(trials, model)


def test_a_trial_without_feedback_has_a_value_but_no_error(study):
    signals = tw.signals(study.trials, "transfer", study.parameters)
    assert_array_equal(signals["prediction_error"].isna(), signals["condition"] == "transfer")
    assert (signals["log_likelihood"] < 0).all()
    assert signals["value"].notna().all()


def test_model_free_analyses_take_no_outcome_from_a_transfer_phase(study):
    trials = study.trials
    learning = trials.take_rows(trials.table["no_feedback"].to_numpy() == 0)
    pd.testing.assert_frame_equal(tw.win_stay_lose_shift(trials), tw.win_stay_lose_shift(learning))
    assert_array_equal(tw.history_rows(trials, 2), tw.history_rows(learning, 2))
    assert (tw.exclusions(trials)["most_missed"] == 0).all()
    with pytest.raises(tw.DataError, match="never reverses"):
        tw.reversal_curve(trials)


@pytest.mark.filterwarnings("ignore::trialwise.DataWarning")
def test_staying_is_counted_only_between_trials_with_the_same_stimuli(lab_table):
    rows = tw.history_rows(
        tw.read_trials(lab_table.drop(columns="condition"), **NO_FEEDBACK_OPTIONS)
    )
    learning = lab_table[lab_table["phase"] == "learn"]
    repeats = learning["condition"] == learning.groupby("participant")["condition"].shift()
    assert (rows["trial"] <= 96).sum() == repeats.sum()


def test_two_step_stimulus_columns_are_not_read_as_options():
    without_stimuli = tw.simulate("two-step", "hybrid", 2, seed=1).trials
    with_stimuli = tw.read_trials(
        without_stimuli.table.eval("stimulus1 = choice1\nstimulus2 = 2 + state")
    )
    assert_array_equal(tw.stay_rows(with_stimuli), tw.stay_rows(without_stimuli))
    assert_allclose(
        compute_log_likelihood(with_stimuli, "hybrid"),
        compute_log_likelihood(without_stimuli, "hybrid"),
    )


def test_typeset_minus_signs_are_read_as_losses(lab_table, write):
    first = lab_table.head(208)
    path = write(first.to_csv(index=False).replace("-1", "\N{MINUS SIGN}1"))
    assert_array_equal(
        tw.read_trials(path, **NO_FEEDBACK_OPTIONS).table["outcome"], first["outcome"]
    )
