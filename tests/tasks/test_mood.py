"""Choices with happiness ratings."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit

import trialwise as tw


@pytest.fixture(scope="module")
def study():
    return tw.simulate(tw.Mood(trials=60), "happiness_surprise", 8, seed=1)


@pytest.fixture
def table(study):
    return study.trials.table.drop(columns=["scored", "won1", "won2", "happiness_asked"])


def compute_reference_likelihood(rows, p):
    belief, mood, total = 0.5, 0.0, 0.0
    for row in rows.dropna(subset="choice").itertuples():
        advantage = p.phi * (2 * belief - 1) + (1 - p.phi) * (row.magnitude1 - row.magnitude2) / 80
        chose_first = row.choice == 1
        total += np.log(expit(p.beta * (advantage if chose_first else -advantage)))
        expected = belief if chose_first else 1 - belief
        mood = p.decay * mood + p.weight * (row.won - expected) + p.weight_belief * (expected - 0.5)
        if not np.isnan(row.happiness):
            total += stats.norm.logpdf(row.happiness, p.baseline + mood, p.noise)
        belief += p.alpha * ((row.won if chose_first else 1 - row.won) - belief)
    return total


def test_joint_likelihood_matches_reference_with_missed_choices(study, table):
    assert table["happiness"].count() == len(table) // 3
    table.loc[::7, ["choice", "won"]] = np.nan
    expected = [
        compute_reference_likelihood(rows, study.parameters.loc[name])
        for name, rows in table.groupby("participant")
    ]
    actual = tw.log_likelihood(tw.read_trials(table), "happiness_surprise", study.parameters)
    assert_allclose(actual, expected, 1e-12)


def test_choice_likelihoods_match_blain2020(real, shared):
    published = pd.read_csv(shared / "data/mood/blain2020/published.csv", index_col="participant")
    actual = tw.log_likelihood(real("blain2020"), "additive", published)
    assert_allclose(actual, published["loglik"], atol=1e-6)


def test_bandit_and_mood_models_fit_each_others_tables(study, table):
    as_bandit = tw.read_trials(table, columns={"outcome": "won"}, confirm="*")
    assert as_bandit.kind.name == "bandit"
    for model, parameters in (("happiness_surprise", study.parameters), ("rl1", study.parameters)):
        expected = tw.log_likelihood(study.trials, model, parameters)
        assert_allclose(tw.log_likelihood(as_bandit, model, parameters), expected)


def test_missing_code_among_ratings_is_rejected_or_blanked(table):
    table.loc[2, "happiness"] = -999
    with pytest.raises(tw.DataError, match="-999"):
        tw.read_trials(table)
    assert np.isnan(tw.read_trials(table, missing=-999).table["happiness"][2])


@pytest.mark.slow
def test_only_predicted_responses_are_checked_and_compared(study):
    fits = [
        tw.fit(study.trials, n, method="map", starts=3) for n in ("additive", "happiness_outcome")
    ]
    choices, joint = (tw.predictive_check(fit, runs=40, workers=1) for fit in fits)
    assert "happiness" in set(joint.checks["measure"])
    assert "happiness" in choices.settings["skipped"]
    with pytest.raises(tw.DataError, match="same responses"):
        tw.compare(fits)


@pytest.mark.slow
def test_rating_scale_changes_no_estimate(table):
    fits = [
        tw.fit(tw.read_trials(table.assign(happiness=table["happiness"] * k)), "happiness_outcome")
        for k in (1, 100)
    ]
    names = ["baseline", "weight", "noise"]
    difference = fits[1].participants[names] / 100 - fits[0].participants[names]
    assert (difference.abs() < 0.3 * fits[0].participants[[f"{n}_sd" for n in names]].values).all(
        axis=None
    )


def test_miscoded_choices_and_conditions_are_refused(table):
    with pytest.raises(tw.DataError, match="rarer as that option pays more"):
        tw.read_trials(table.assign(choice=2 - table["choice"]))
    with pytest.raises(tw.DataError, match="does not say which"):
        tw.read_trials(table.assign(choice=table["choice"].map({1: "top", 2: "bottom"})))
    table["condition"] = np.where(table["trial"] > 30, "volatile", "stable")
    with pytest.raises(tw.DataError, match="--column block=condition"):
        tw.read_trials(table)
    with pytest.raises(tw.DataError, match="--carry-over block"):
        tw.read_trials(table, carry_over="condition")
    trials = tw.read_trials(table, columns={"block": "condition"}, outcome_scale=80)
    assert (len(set(trials.get_sequence_ids())), trials.outcome_scale) == (8, 1)


def test_minus_one_for_unrated_trials_is_refused(table):
    with pytest.raises(tw.DataError, match="--missing -1"):
        tw.read_trials(table.assign(happiness=table["happiness"].abs().fillna(-1)))


def test_absent_rating_in_the_state_gets_a_message():
    @tw.model(task="mood", weight=tw.unit())
    def anchored(p, state, trial):
        trial.choose([0, 0])
        state.last = trial.observe(tw.Normal(p.weight * state.scalar("last"), 1))

    with pytest.raises(tw.RuleError, match="absent response is NaN"):
        tw.simulate("mood", anchored, 2)
