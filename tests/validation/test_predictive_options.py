"""One-step-ahead checks, users' statistics, and reporting by another factor."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import trialwise as tw


@pytest.fixture(scope="module")
def fit():
    """Four cues of two valences, without the unchosen options' outcomes."""
    task = tw.Reversal(sessions=2, conditions=("reward", "avoidance"))
    table = tw.simulate(task, "rl1", 20, seed=1).trials.table
    table["valence"] = table["condition"].map({"reward": "win", "avoidance": "lose"})
    table["condition"] = table["condition"].astype(str) + table["session"].astype(str)
    columns = ["participant", "condition", "valence", "choice", "outcome"]
    trials = tw.read_trials(table[columns], carry_over="valence")
    return tw.fit(trials, tw.MODELS["rl1"].fix(start=0), method="map")


def compute_first_option_rate(trials):
    return (trials.table["choice"] == 1).mean()


@pytest.fixture(scope="module")
def check(fit):
    statistics = {
        "first": compute_first_option_rate,
        "earnings": lambda trials: trials.table["outcome"].mean(),
    }
    return tw.predictive_check(fit, each="valence", statistics=statistics, runs=60, workers=1)


@pytest.mark.slow
def test_fallback_is_labelled(check):
    assert check.settings["one_step_ahead"]
    assert "one step ahead" in check.format_heading()
    assert any("one step ahead" in notice for notice in check.notices)


@pytest.mark.slow
def test_one_step_predictions_equal_the_trialwise_probabilities(fit, check):
    table = fit.trials.table.assign(p_chosen=np.exp(fit.signals["log_likelihood"]))
    previous = table.groupby(["participant", "condition"])[["choice", "outcome"]].shift()
    table["p_first"] = table["p_chosen"].where(table["choice"] == 1, 1 - table["p_chosen"])
    table["p_stay"] = table["p_first"].where(previous["choice"] == 1, 1 - table["p_first"])
    won = previous["outcome"] == table["valence"].map({"win": 1, "lose": 0}).astype(float)
    win_stay = table[won].groupby(["valence", "participant"])["p_stay"].mean()
    predicted = check.checks.set_index(["item", "valence"])["predicted"]
    for item, expected in (
        ("win_stay", win_stay.groupby("valence").mean()),
        ("first", table.groupby("valence")["p_first"].mean()),
    ):
        assert_allclose(predicted[item][list(expected.index)], expected, atol=0.008)


@pytest.mark.slow
def test_results_are_by_the_chosen_factor(fit, check):
    assert "condition" not in check.checks
    assert check.checks.groupby("item")["valence"].agg(set).eq({"win", "lose"}).all()
    observed = check.checks.set_index(["item", "valence"])["observed"]["first", "win"]
    assert observed == pytest.approx(compute_first_option_rate(fit.trials.select(valence="win")))
    assert set(check.get_figure_factories()) == {
        "win_stay_lose_shift",
        "history_regression",
        "first",
    }
    with pytest.raises(tw.DataError, match="factor of the design"):
        tw.predictive_check(fit, each="choice")


@pytest.mark.slow
def test_statistic_that_cannot_fail_is_not_counted(check):
    assert "earnings" in check.settings["skipped"]
    assert "earnings" not in set(check.checks["measure"])


@pytest.mark.slow
def test_invalid_statistic_is_reported(fit):
    with pytest.raises(tw.TrialwiseError, match="must return a number"):
        tw.predictive_check(fit, statistics=lambda trials: "text")
    with pytest.raises(tw.TrialwiseError, match=r"(?s)line \d+.*KeyError"):
        tw.predictive_check(fit, statistics=lambda trials: trials.table["absent"])


@pytest.mark.slow
def test_recovery_still_needs_every_options_outcome(fit):
    with pytest.raises(tw.DataError, match="every option's outcome"):
        tw.recover(like=fit, runs=1)


@pytest.mark.slow
def test_response_times_are_simulated_only_where_they_were_recorded():
    @tw.model(task="bandit", rate=tw.positive())
    def timed(p, state, trial):
        trial.choose([0, 0])
        trial.observe(tw.Gamma(4, p.rate), "rt")

    table = tw.simulate(tw.Drifting(2, trials=20), timed, 4, seed=1).trials.table
    trials = tw.read_trials(table.assign(rt=table["rt"].where(table["trial"] <= 8)), confirm="*")
    statistics = {"count": lambda trials: trials.table["rt"].count()}
    fit = tw.fit(trials, timed, method="map")
    assert (
        "count"
        in tw.predictive_check(fit, statistics=statistics, runs=40, workers=1).settings["skipped"]
    )
