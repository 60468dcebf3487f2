import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal

import trialwise as tw


def test_reversal_has_the_papers_schedule():
    table = tw.simulate("reversal", "rl1", 400, seed=1).trials.table
    pairs = table.groupby(["participant", "session", "condition"])
    assert set(pairs.size()) == {30}
    assert pairs.ngroups == 400 * 2 * 3
    reversals = (pairs.cumcount() + 1)[pairs["better"].diff().abs() == 1]
    assert len(reversals) == pairs.ngroups
    assert set(reversals) == set(range(10, 21))
    assert_allclose((table["condition"] == table["condition"].shift()).mean(), 1 / 3, atol=0.02)

    is_first = table["better"] == 1
    better = table["outcome1"].where(is_first, table["outcome2"])
    worse = table["outcome2"].where(is_first, table["outcome1"])
    means = pd.concat([better, worse], axis=1).groupby(table["condition"]).mean()
    expected = [[0.7, 0.3], [-0.3, -0.7], [0.7, 0.3]]
    assert_allclose(means.loc[["reward", "avoidance", "neutral"]], expected, atol=0.012)
    is_reward = table["condition"] == "reward"
    assert abs(better[is_reward].corr(worse[is_reward])) < 0.025
    assert_array_equal(
        table["outcome"], table["outcome1"].where(table["choice"] == 1, table["outcome2"])
    )


def test_two_step_has_the_papers_schedule():
    table = tw.simulate("two-step", "hybrid", 200, seed=1).trials.table
    assert set(table.groupby(["participant", "block"]).size()) == {67}
    assert_allclose((table["choice1"] == table["state"]).mean(), 0.7, atol=0.01)
    walks = table[["p11", "p12", "p21", "p22"]].to_numpy().reshape(200, 201, 4)
    assert len(np.unique(walks, axis=0)) == 4
    assert 0.25 <= walks.min() < walks.max() <= 0.75
    assert_allclose(np.diff(walks[:4], axis=1).std(), 0.025, rtol=0.07)
    arm = (2 * table["state"] + table["choice2"] - 3).astype(int)
    probability = walks.reshape(-1, 4)[np.arange(len(table)), arm]
    assert_allclose(np.polyfit(probability, table["reward"], 1), [1, 0], atol=0.05)


@pytest.mark.parametrize(("w", "is_model_based"), [(0, False), (1, True)])
def test_only_model_based_agents_show_the_reward_by_transition_effect(w, is_model_based):
    table = tw.simulate("two-step", "hybrid", 400, {"w": w, "lam": 1}, seed=1).trials.table
    previous = table.groupby("participant")[["choice1", "reward", "common"]].shift()
    stay = (
        (table["choice1"] == previous["choice1"])
        .groupby([previous["reward"], previous["common"]])
        .mean()
    )
    interaction = stay[1, 1] - stay[1, 0] - stay[0, 1] + stay[0, 0]
    assert interaction > 0.15 if is_model_based else abs(interaction) < 0.04


def test_a_users_task_can_have_more_options_and_larger_outcomes():
    class FourArms:
        kind = "bandit"

        def schedule(self, participants, rng):
            points = {f"outcome{k}": rng.normal(20 * k, 5, 100 * participants) for k in range(1, 5)}
            return pd.DataFrame({"participant": np.repeat(range(participants), 100), **points})

    study = tw.simulate(FourArms(), "rl1", 300, {"alpha": 0.2}, seed=1)
    assert study.trials.table["choice"].value_counts().index.tolist() == [4, 3, 2, 1]
    score = tw.gradient(study.trials, "rl1", study.parameters)
    assert (score.mean().abs() < 4 * score.sem()).all()


def test_a_seed_repeats_a_simulation_and_files_keep_it(tmp_path):
    first = tw.simulate("two-step", "hybrid", 3)
    repeated = tw.simulate("two-step", "hybrid", 3, seed=first.settings["seed"])
    assert_frame_equal(first.trials.table, repeated.trials.table)
    first.save(tmp_path)
    truth = pd.read_csv(tmp_path / "parameters.csv")
    from_files = tw.log_likelihood(tw.read_trials(tmp_path / "trials.csv"), "hybrid", truth)
    assert_allclose(from_files, tw.log_likelihood(first.trials, "hybrid", first.parameters))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda: tw.Reversal(high=1.2), "high is a probability"),
        (lambda: tw.Reversal(trials=10, reversal_window=(10, 20)), "end of reversal_window"),
        (lambda: tw.TwoStep(trials=0), "trials must be"),
        (lambda: tw.simulate("two-step", "rl1"), "is for bandit tasks"),
        (lambda: tw.simulate("reversal", "rl1", 5, {"alfa": 0.1}), "Did you mean 'alpha'"),
        (lambda: tw.simulate("reversal", "rl1", 5, {"alpha": 2}), "alpha = 2"),
        (lambda: tw.simulate("reversal", "rl1", 500_000), "limit of 20,000,000"),
    ],
)
def test_invalid_settings_are_rejected(create, message):
    with pytest.raises(tw.TrialwiseError, match=message):
        create()


@pytest.mark.parametrize("noise", [None, 0.2])
def test_drifting_outcomes_follow_the_arm_means(noise):
    table = tw.simulate(tw.Drifting(5, drift=0.02, noise=noise), "rl1", 50, seed=1).trials.table
    means, outcomes = (table.filter(regex=rf"{name}\d").to_numpy() for name in ("mean", "outcome"))
    assert set(table["choice"]) == {1, 2, 3, 4, 5}
    assert 0.1 <= means.min() < means.max() <= 0.9
    assert_allclose(np.diff(means.reshape(50, 200, 5), axis=1).std(), 0.02, rtol=0.05)
    assert_allclose(np.polyfit(means.ravel(), outcomes.ravel(), 1), [1, 0], atol=0.03)
    assert_allclose(
        (outcomes - means).var(), noise**2 if noise else np.mean(means * (1 - means)), 0.03
    )
    assert_array_equal(means[table.index, table["better"].astype(int) - 1], means.max(axis=1))


@pytest.mark.parametrize(
    ("task", "settings", "recorded"),
    [
        ("drifting", ["arms=3", "noise=0.1"], "noise=0.1"),
        ("transfer", ["gains=0.8", "losses=0.9,0.7"], "gains=(0.8,), losses=(0.9, 0.7)"),
    ],
)
def test_further_tasks_from_the_command_line(cli, tmp_path, task, settings, recorded):
    options = [part for setting in settings for part in ("--set", setting)]
    assert (
        cli("simulate", "--task", task, "--model", "transfer", *options, "--out", tmp_path)[0] == 0
    )
    assert recorded in (tmp_path / "simulation.json").read_text()
    assert cli("check", tmp_path / "trials.csv")[::2] == (0, "")
