"""The models beyond RL1 to RL4 and the hybrid, against reference implementations."""

import longhand
import longhand_models
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import trialwise as tw

pytestmark = pytest.mark.filterwarnings("ignore:These choices show no learning")


def create_mixed_table(options=2):
    """Gains and losses, with misses, sides, forgone outcomes and some trials without feedback."""
    table = longhand.draw_bandit_trials(4, 3, 90, options, ("reward", "avoidance", "neutral"))
    rng, size = np.random.default_rng(4), len(table)
    is_hidden, sign = rng.random(size) < 0.15, np.where(table["condition"] == "avoidance", -1, 1)
    others = ["forgone"] if options == 2 else [f"outcome{k + 1}" for k in range(options)]
    for name in ("outcome", *others):
        table[name] = np.where(is_hidden, np.nan, sign * rng.integers(0, 2, size))
    return table.assign(no_feedback=is_hidden * 1, choice_side=rng.choice(["f", "j"], size))


def draw_parameter_values(model):
    rng = np.random.default_rng(1)
    return {name: rng.uniform(0.2, 0.9) for name in tw.MODELS[model].declared} | {"beta": 3.0}


def assert_matches_reference(model, table, options=2, **changes):
    values = draw_parameter_values(model) | changes
    trials = tw.read_trials(table, options=options)
    actual = tw.log_likelihood(trials, model, longhand.repeat_parameters(table, **values))
    learner = longhand_models.LEARNERS[model]
    assert_allclose(
        actual, longhand_models.compute_log_likelihood(learner, table, options, values), 1e-11
    )


@pytest.mark.slow
@pytest.mark.parametrize("model", longhand_models.LEARNERS)
def test_two_options_match_reference(model):
    assert_matches_reference(model, create_mixed_table())


@pytest.mark.slow
@pytest.mark.parametrize("model", sorted(longhand_models.LEARNERS.keys() - {"motor"}))
def test_three_options_match_reference(model):
    assert_matches_reference(model, create_mixed_table(3), 3)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["transfer", "adaptation", "relative"])
def test_values_follow_stimuli_into_a_transfer_phase(model):
    table = tw.simulate(tw.Transfer(2, gains=(0.8,), losses=(0.7,)), model, 3, seed=1).trials.table
    table = table.astype({"condition": str, "participant": str})
    table = table.replace({"condition": {"CD": "avoidance"}})
    table.loc[::7, "choice"] = np.nan
    assert_matches_reference(model, table)


def test_pearce_hall_stays_finite_with_outcomes_of_both_signs():
    table = longhand.draw_bandit_trials(1, trials=400)
    table["outcome"] = np.where(table["outcome"] > 0, 1, -1)
    assert_matches_reference("pearce_hall", table, kappa=1.0, eta=1.0)


@pytest.mark.parametrize(
    ("model", "values", "as_hybrid"),
    [
        (
            "model_free",
            {"alpha1": 0.6, "alpha2": 0.3, "beta1": 4, "lam": 0.7, "p": 0.2},
            (0.6, 0.3, 4, 2, 0.7, 0, 0.2),
        ),
        ("model_based", {"alpha2": 0.3, "beta1": 4, "p": 0.2}, (0.9, 0.3, 4, 2, 0.1, 1, 0.2)),
        (
            "hybrid_one_rate",
            {"alpha": 0.3, "beta1": 4, "lam": 0.7, "w": 0.4, "p": 0.2},
            (0.3, 0.3, 4, 2, 0.7, 0.4, 0.2),
        ),
        (
            "hybrid_betas",
            {
                "alpha1": 0.6,
                "alpha2": 0.3,
                "beta_mb": 1,
                "beta_mf": 3,
                "lam": 0.7,
                "stickiness": 0.8,
            },
            (0.6, 0.3, 4, 2, 0.7, 0.25, 0.2),
        ),
    ],
)
def test_two_step_variants_match_reference(model, values, as_hybrid):
    table, rng = tw.simulate("two-step", "hybrid", 1, seed=1).trials.table, np.random.default_rng(1)
    for name in ("choice1", "state", "choice2"):
        table.loc[rng.random(len(table)) < 0.08, name] = np.nan
    parameters = longhand.repeat_parameters(table, beta2=2, **values)
    actual = tw.log_likelihood(tw.read_trials(table), model, parameters)
    assert_allclose(actual, longhand.compute_hybrid(table, *as_hybrid), 1e-12)


def test_a_trace_that_keeps_only_the_last_choice_is_rl4():
    table = create_mixed_table()
    trials, values = (
        tw.read_trials(table),
        longhand.repeat_parameters(table, **draw_parameter_values("rl4")),
    )
    expected = tw.log_likelihood(trials, "trace2", values.assign(tau=1))
    assert_allclose(tw.log_likelihood(trials, "rl4", values), expected, 1e-12)


def test_the_binary_filter_learns_from_avoided_losses_as_from_rewards():
    study = tw.simulate(tw.Reversal(conditions=("avoidance",)), "vkf", 20, seed=1)
    shifted = tw.read_trials(study.trials.table.eval("outcome = 10 * (outcome + 1)"))
    likelihoods = (
        tw.log_likelihood(trials, "vkf", study.parameters) for trials in (study.trials, shifted)
    )
    assert_allclose(*likelihoods)
    assert tw.accuracy(study.trials)["accuracy"].mean() > 0.53


def test_sides_from_keys_give_the_simulated_likelihood():
    study = tw.simulate("reversal", "motor", 6, {"gamma_side": 1}, seed=1)
    table = study.trials.table
    is_left = table["choice"] == table["side1"]
    assert (is_left == is_left.shift()).mean() > 0.8
    keys = table[["participant", "session", "trial", "condition", "outcome"]].assign(
        choice=np.where(is_left, "f", "j"), left=table["side1"], right=3 - table["side1"]
    )
    read = tw.read_trials(keys, sides={"choice": {"f": "left", "j": "right"}})
    likelihoods = (
        tw.log_likelihood(trials, "motor", study.parameters) for trials in (study.trials, read)
    )
    assert_allclose(*likelihoods)


@pytest.mark.parametrize(
    ("model", "change", "message"),
    [
        ("motor", lambda t: t.drop(columns="choice_side"), "--column choice_side=NAME"),
        (
            "motor",
            lambda t: t.assign(choice_side=t["choice_side"].mask(t.index < 3, "k")),
            "two sides are f, j",
        ),
        (
            "motor",
            lambda t: t.assign(choice_side=t["choice_side"].mask(t.index < 3)),
            "choice_side is empty",
        ),
        ("motor", lambda t: create_mixed_table(3), "Sides need two options"),
        ("forgone", lambda t: t.assign(forgone=t["forgone"].mask(t.index < 9)), "forgone is empty"),
        ("vkf", lambda t: t.drop(columns="condition"), "needs just two"),
        ("adaptation", lambda t: t.assign(outcome=t["outcome"].clip(lower=0)), "no other outcome"),
    ],
)
def test_tables_that_a_model_cannot_use_are_rejected(model, change, message):
    table = change(create_mixed_table())
    with pytest.raises(tw.TrialwiseError, match=message):
        tw.log_likelihood(
            tw.read_trials(table),
            model,
            longhand.repeat_parameters(table, **draw_parameter_values(model)),
        )


def test_a_model_names_its_task():
    def declare(task):
        return tw.model(task=task, beta=tw.positive())(lambda p, state, trial: None)

    assert declare("bandit").task == tw.Reversal()
    assert declare("two-step").task == tw.TwoStep()
    assert declare(tw.Drifting(arms=5)).fix(beta=None).task == tw.Drifting(arms=5)
    with pytest.raises(tw.TrialwiseError, match="Expected a task"):
        declare(pd.DataFrame())
