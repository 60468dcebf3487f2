"""Delay discounting: reading, the likelihood, adaptive offers and the published estimates."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import log_expit

import trialwise as tw


@pytest.fixture(scope="module")
def study():
    return tw.simulate("discounting", "hyperbolic", 12, seed=1)


@pytest.fixture
def table(study):
    return study.trials.table.drop(columns=["scored", "delay_sooner"])


@pytest.mark.parametrize(
    ("model", "discount"),
    [("hyperbolic", lambda x: 1 / (1 + x)), ("exponential", lambda x: np.exp(-x))],
)
def test_likelihood_matches_reference(study, table, model, discount):
    table["delay_sooner"] = 2.0
    k, beta = study.parameters.loc[table["participant"]].to_numpy().T
    later = table["amount_later"] * discount(k * table["delay_later"])
    logit = beta * (later - table["amount_sooner"] * discount(k * 2))
    expected = log_expit(logit * (2 * table["choice"] - 3)).groupby(table["participant"]).sum()
    actual = tw.log_likelihood(tw.read_trials(table), model, study.parameters)
    assert_allclose(actual, expected, 1e-12)


@pytest.mark.parametrize(
    ("column", "sooner", "later"),
    [
        ("chose_later", 0, 1),
        ("Chose Later", False, True),
        ("choice", "sooner", "later"),
        ("choice", "SS", "LL"),
        ("choice", "immediate", "delayed"),
        ("choice", "early", "wait"),
    ],
)
def test_choice_codes_give_the_same_trials(study, table, column, sooner, later):
    table[column] = table.pop("choice").map({1: sooner, 2: later})
    assert_allclose(tw.read_trials(table).table["choice"], study.trials.table["choice"])


def test_miscoded_tables_are_rejected(table):
    with pytest.raises(tw.DataError, match="rarer as that option pays more"):
        tw.read_trials(table.assign(choice=3 - table["choice"]))
    tw.read_trials(table.assign(choice=3 - table["choice"]), confirm="choice")
    with pytest.raises(tw.DataError, match="does not say which is the later"):
        tw.read_trials(table.assign(choice=table["choice"].map({1: "left", 2: "right"})))
    with pytest.raises(tw.DataError, match="row 3: amount_later is '-999'"):
        tw.read_trials(
            table.assign(amount_later=table["amount_later"].mask(table.index == 3, -999))
        )
    with pytest.raises(tw.DataError, match="no column delay_later"):
        tw.read_trials(table.drop(columns="delay_later"))


@pytest.mark.slow
def test_table_with_an_outcome_column_reads_as_before_and_still_fits(study, table):
    trials = tw.read_trials(table.assign(outcome=0), confirm="*")
    assert trials.kind.name == "bandit"
    expected = tw.log_likelihood(study.trials, "hyperbolic", study.parameters)
    assert_allclose(tw.log_likelihood(trials, "hyperbolic", study.parameters), expected)
    check = tw.predictive_check(tw.fit(trials, "hyperbolic", method="map"), runs=40, workers=1)
    assert set(check.checks["measure"]) == {"later_choices", "later_choices_by_delay"}
    with pytest.raises(tw.DataError, match="without column outcome"):
        tw.fit(study.trials, "rl1")


@pytest.mark.parametrize("name", ["sooner_delay", "delaySooner", "delay_ss", "SSdelay"])
def test_unmapped_sooner_delay_is_refused(table, name):
    with pytest.raises(tw.DataError, match=f"--column delay_sooner={name}"):
        tw.read_trials(table.assign(**{name: 1}))


def test_model_that_reads_no_outcome_needs_none(study, table):
    declared = tw.MODELS["hyperbolic"].declared
    model = tw.model(task="bandit", **declared)(tw.MODELS["hyperbolic"].rule)
    expected = tw.log_likelihood(study.trials, "hyperbolic", study.parameters)
    assert_allclose(tw.log_likelihood(study.trials, model, study.parameters), expected)
    trials = tw.read_trials(table.assign(outcome=table["choice"], delay_sooner=0), confirm="*")
    with pytest.raises(tw.DataError, match="no model-free analysis"):
        tw.predictive_check(tw.fit(trials, model, method="map"), runs=40)


def test_a_task_cannot_replace_the_real_offers(study):
    with pytest.raises(tw.DataError, match="real offers"):
        tw.predictive_check(tw.fit(study.trials, "hyperbolic", method="map"), task="discounting")


def test_adaptive_offers_follow_the_staircase():
    table = tw.simulate("adaptive-discounting", "hyperbolic", 3, seed=1).trials.table
    log_rate = np.log((table["amount_later"] / table["amount_sooner"] - 1) / table["delay_later"])
    steps = log_rate.groupby(table["participant"]).diff().shift(-1).dropna()
    assert_allclose(steps, np.where(table["choice"][steps.index] == 2, -0.5, 0.5), atol=1e-9)


@pytest.mark.slow
def test_units_change_no_estimate(table):
    rescaled = table.assign(delay_later=table["delay_later"] / 30)
    rescaled[["amount_sooner", "amount_later"]] *= 100
    means = [
        tw.fit(tw.read_trials(t), "hyperbolic").population.set_index("name")
        for t in (table, rescaled)
    ]
    shift = (means[1]["mean"] - means[0]["mean"])[["mu_k", "mu_beta"]] - np.log([30, 0.01])
    assert (shift.abs() < 0.2 * means[0]["sd"][shift.index]).all()


@pytest.mark.slow
def test_estimates_agree_with_schurr2024(real, shared):
    published = pd.read_csv(shared / "data/discounting/schurr2024/published.csv")
    expected = np.log(published["k"]).groupby(published["participant"]).mean()
    fit = tw.fit(real("schurr2024"), "hyperbolic", draws=250)
    assert fit.converged
    assert np.log(fit.participants["k"]).corr(expected) > 0.98
    assert fit.population.set_index("name")["mean"]["mu_k"] == pytest.approx(-4.775, abs=0.2)
