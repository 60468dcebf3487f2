import longhand
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import trialwise as tw

RL4 = {"alpha_pos": 0.6, "alpha_neg": 0.2, "beta": 3.0, "gamma": -0.3}


@pytest.mark.parametrize(("model", "data"), [("rl4", "turi2017"), ("hybrid", "wyckmans2019")])
def test_matches_the_reference_on_real_data(shared, real, model, data):
    reference = pd.read_csv(shared / f"reference/loglik_{model}_{data}.csv", index_col=0)
    actual = tw.log_likelihood(real(data), model, reference)
    pd.testing.assert_series_equal(actual, reference["log_likelihood"], rtol=1e-12)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:These choices show no learning")
@given(seed=st.integers(0, 999), options=st.integers(2, 4), participant_count=st.integers(1, 20))
def test_rl4_matches_longhand_on_ragged_interleaved_trials(seed, options, participant_count):
    table = longhand.draw_bandit_trials(seed, participant_count, options=options)
    trials, parameters = (
        tw.read_trials(table, options=options),
        longhand.repeat_parameters(table, **RL4),
    )
    expected = [
        longhand.compute_q_learning(rows, **RL4, options=options)
        for _, rows in table.groupby("participant", sort=False)
    ]
    assert_allclose(tw.log_likelihood(trials, "rl4", parameters), [e[0] for e in expected], 1e-12)
    errors = tw.signals(trials, "rl4", parameters)["prediction_error"]
    assert_allclose(errors, np.concatenate([e[1] for e in expected]), atol=1e-12)


@pytest.mark.parametrize(
    ("model", "parameters", "as_rl4"),
    [
        ("rl1", {"alpha": 0.3, "beta": 4}, (0.3, 0.3, 4, 0)),
        ("rl2", {"alpha_pos": 1, "alpha_neg": 0, "beta": 4}, (1, 0, 4, 0)),
        ("rl3", {"alpha": 0.3, "beta": 4, "gamma": 0.5}, (0.3, 0.3, 4, 0.5)),
    ],
)
def test_simpler_models_match_longhand(model, parameters, as_rl4):
    table = longhand.draw_bandit_trials(1, participant_count=1)
    actual = tw.log_likelihood(
        tw.read_trials(table), model, longhand.repeat_parameters(table, **parameters)
    )
    assert_allclose(actual, longhand.compute_q_learning(table, *as_rl4)[0], 1e-12)


@pytest.mark.parametrize("common", [0.7, 0.8])
def test_hybrid_matches_longhand_with_every_missing_response_pattern(common):
    study = tw.simulate(tw.TwoStep(common_transition=common), "hybrid", 3, seed=1)
    table, rng = study.trials.table.copy(), np.random.default_rng(1)
    for name in ("choice1", "state", "choice2"):
        table.loc[rng.random(len(table)) < 0.08, name] = np.nan
    trials = tw.read_trials(table, common_transition=common)
    expected = [
        longhand.compute_hybrid(rows, **study.parameters.loc[name], common=common)
        for name, rows in table.groupby("participant")
    ]
    assert_allclose(tw.log_likelihood(trials, "hybrid", study.parameters), expected, 1e-12)


def test_extreme_logits_are_not_clamped():
    table = longhand.draw_bandit_trials(2, participant_count=1)
    extreme = RL4 | {"beta": 1e6}
    actual = tw.log_likelihood(
        tw.read_trials(table), "rl4", longhand.repeat_parameters(table, **extreme)
    )
    assert_allclose(actual, longhand.compute_q_learning(table, **extreme)[0], 1e-12)


def test_a_subset_keeps_the_scale_of_the_full_table():
    table = longhand.draw_bandit_trials(3, participant_count=1, conditions=("small", "large"))
    table["outcome"] *= np.where(table["condition"] == "large", 500, 50)
    small = table[table["condition"] == "small"]
    trials = tw.read_trials(table).select(condition="small")
    expected = longhand.compute_q_learning(small.assign(outcome=small["outcome"] / 500), **RL4)[0]
    assert_allclose(
        tw.log_likelihood(trials, "rl4", longhand.repeat_parameters(table, **RL4)), expected
    )


def test_results_follow_the_order_of_the_parameters():
    study = tw.simulate("reversal", "rl1", 5, seed=1)
    full = tw.log_likelihood(study.trials, "rl1", study.parameters)
    subset = tw.log_likelihood(study.trials, "rl1", study.parameters.iloc[[3, 0]])
    pd.testing.assert_series_equal(subset, full.iloc[[3, 0]])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda p: p.drop(columns="beta"), "lacks beta"),
        (lambda p: p.assign(alpha=1.5), "s1 has alpha = 1.5"),
        (lambda p: p.assign(beta=np.nan), "s1 has beta = nan"),
        (lambda p: p.reset_index(drop=True), "no trials for participant 0"),
        (lambda p: p.iloc[[0, 0]], "two rows"),
    ],
)
def test_bad_parameters_are_rejected(change, message):
    study = tw.simulate("reversal", "rl1", 2, seed=1)
    with pytest.raises(tw.TrialwiseError, match=message):
        tw.log_likelihood(study.trials, "rl1", change(study.parameters))
