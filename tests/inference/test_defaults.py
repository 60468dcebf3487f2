"""Defaults that guard against false positives: adjustment, the starting value, and vague priors."""

import longhand
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy.special import expit

import trialwise as tw
from trialwise.inference.design.formulas import list_formula_columns
from trialwise.inference.design.plan import Plan, Request

TASK = tw.Reversal(conditions=("reward",))


@pytest.fixture(scope="module")
def trials():
    """Two groups that differ only in beta. `block` changes within a sequence."""
    is_patient = np.arange(120) >= 60
    logit_alpha, log_beta, gamma = (
        np.random.default_rng(0).normal([0, 0, 0.4], [0.7, 0.25, 0.15], (120, 3)).T
    )
    beta = np.where(is_patient, 2.5, 6) * np.exp(log_beta)
    truth = pd.DataFrame({"alpha": expit(logit_alpha), "beta": beta, "gamma": gamma})
    table = tw.simulate(TASK, "rl3", parameters=truth, seed=1).trials.table
    participants = {
        "participant": range(120),
        "group": np.where(is_patient, "patient", "control"),
        "medicated": np.where(is_patient, "yes", "no"),
        "age": np.random.default_rng(1).normal(40, 10, 120),
    }
    table = table.assign(block=(table["trial"] - 1) // 15, stage=(table["trial"] - 1) // 3)
    return tw.read_trials(table, pd.DataFrame(participants), carry_over=["block", "stage"])


def get_predictors(trials, formula, model="rl3", **options):
    plan = Plan(trials, tw.MODELS[model].for_fitting(), Request(formula=[formula], **options))
    assert plan.names  # which rejects a design that cannot be estimated
    return {name: predictors.variables for name, predictors in plan.predictors.items()}


@pytest.mark.slow
def test_a_named_effect_is_that_of_the_fully_adjusted_model(trials, tmp_path):
    options = {"draws": 250, "bayes_factors": False}
    named, full = (
        tw.fit(trials, "rl3", formula=f, **options) for f in ("gamma ~ group", "~ group")
    )
    assert_frame_equal(
        named.effects, full.effects.query("parameter == 'gamma'").reset_index(drop=True)
    )
    restricted = tw.fit(trials, "rl3", formula="gamma ~ group", adjust=False, **options)
    assert abs(named.effects["mean"].item()) < 3 * named.effects["sd"].item()
    assert restricted.effects["mean"].item() < -4 * restricted.effects["sd"].item()
    for fit in (named, restricted):
        fit.save(tmp_path)
        assert tw.load(tmp_path).plan.names == fit.plan.names


@pytest.mark.filterwarnings("ignore::trialwise.ConvergenceWarning")
def test_only_the_named_terms_are_reported(trials):
    formula = "gamma ~ group; beta ~ age"
    fit = tw.fit(trials, "rl3", formula=formula, max_iterations=10)
    assert fit.effects[["parameter", "term"]].to_numpy().tolist() == [
        ["beta", "age"],
        ["gamma", "group"],
    ]
    assert {"b_alpha_age", "b_gamma_age", "b_beta_grouppatient"} <= set(fit.population["name"])


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("gamma ~ group; beta ~ 1", {"alpha": ["group"], "beta": [], "start": ["group"]}),
        ("alpha ~ session", {"beta": ["session"], "start": ["session"]}),
        ("alpha ~ group * block", {"beta": ["group", "block"], "start": ["group"]}),
        ("~ block + age", {"alpha": ["block", "age"], "start": ["age"]}),
        # These two columns are the same, so no parameter can have both.
        ("alpha ~ group; beta ~ medicated", {"beta": ["medicated"], "gamma": ["group"]}),
    ],
)
def test_which_predictors_adjust_each_parameter(trials, formula, expected):
    assert expected.items() <= get_predictors(trials, formula).items()


def test_adjustment_is_skipped_at_the_size_limit(trials):
    predictors = get_predictors(trials, "gamma ~ factor(stage)", "trace2", correlated=True)
    assert [len(variables) for variables in predictors.values()] == [1, 1, 1, 1, 1, 0]
    request = Request(formula=["alpha ~ factor(stage); beta ~ session"])
    notices = Plan(trials, tw.MODELS["rl1"], request).notices
    assert any(text.startswith("alpha is not adjusted for session") for text in notices)


@pytest.mark.slow
def test_an_estimated_start_gives_no_spurious_asymmetry():
    parameters = {"alpha_pos": (0.3, 0.3), "alpha_neg": (0.3, 0.3), "start": 1}
    trials = tw.simulate(TASK, "rl2", 200, parameters, seed=1).trials
    z_scores = []
    for model in ("rl2", tw.MODELS["rl2"].fix(start=0)):
        posterior = tw.fit(trials, model, draws=250).posterior
        difference = posterior["mu_alpha_pos"] - posterior["mu_alpha_neg"]
        z_scores.append(abs(difference.mean() / difference.std()))
    assert z_scores[0] < 3 < 5 < z_scores[1]


def test_likelihoods_and_simulations_start_at_0_by_default():
    table = longhand.draw_bandit_trials(1, participant_count=1)
    parameters = longhand.repeat_parameters(table, alpha=0.4, beta=2.0)
    expected = longhand.compute_q_learning(table, 0.4, 0.4, 2.0, 0)[0]
    assert tw.log_likelihood(tw.read_trials(table), "rl1", parameters).item() == pytest.approx(
        expected
    )
    assert list(tw.simulate(TASK, "rl1", 2, seed=1).parameters) == ["alpha", "beta"]


@pytest.mark.parametrize(("condition", "bounds"), [("reward", (0, 1)), ("avoidance", (-1, 0))])
def test_a_participants_start_stays_in_the_outcomes_range(condition, bounds):
    trials = tw.simulate(tw.Reversal(conditions=(condition,)), "rl2", 30, seed=1).trials
    participants = tw.fit(trials, "rl2", method="map").participants
    assert participants["start"].between(*bounds).all()
    assert (participants["start"] == 0).any()
    assert not participants["at_bound"].any()
    unbounded = tw.fit(trials, "rl2", method="map", bounds={"start": (None, None)})
    assert not unbounded.participants["start"].between(*bounds).all()


@pytest.mark.parametrize("method", ["mcmc", "map"])
def test_recovery_scores_no_constant(method):
    result = tw.recover("reversal", "rl1", runs=1, participants=10, method=method, workers=1)
    assert result.parameters["parameter"].tolist() == ["alpha", "beta"]
    assert result.parameters["coverage"].min() > 0.5


@tw.model(task="bandit", k=tw.positive(), beta=tw.positive())
def hyperbolic(p, state, trial):
    later = trial.column("amount_later") / (1 + p.k * trial.column("delay_later"))
    trial.choose([p.beta * trial.column("amount_sooner"), p.beta * later])


def test_an_undeclared_prior_recovers_a_published_discount_rate(shared):
    directory = shared / "data/discounting/schurr2024"
    table, published = (pd.read_csv(directory / f"{n}.csv") for n in ("trials", "published"))
    ids = table["participant"].unique()[:20]
    table = table[table["participant"].isin(ids)].drop(columns="rt")
    fit = tw.fit(
        tw.read_trials(table.assign(choice=table["chose_later"] + 1, outcome=1)),
        hyperbolic,
        draws=250,
    )
    expected = np.log(published["k"]).groupby(published["participant"]).mean()[ids].mean()
    assert_allclose(fit.posterior["mu_k"].mean(), expected, atol=0.25)


def test_an_undeclared_prior_suits_a_parameter_in_milliseconds():
    @tw.model(task="bandit", threshold=tw.real(), slope=tw.positive())
    def bisection(p, state, trial):
        trial.choose([0, p.slope * (trial.column("duration") - p.threshold)])

    rng, is_patient = np.random.default_rng(1), np.arange(30) % 2
    threshold, duration = rng.normal(500 + 150 * is_patient, 80), rng.uniform(200, 1000, (100, 30))
    is_long = rng.random(duration.shape) < expit(0.02 * (duration - threshold))
    columns = {"participant": np.tile(range(30), 100), "duration": duration.ravel()}
    table = pd.DataFrame(columns).assign(choice=is_long.ravel() + 1, outcome=1)
    trials = tw.read_trials(table, pd.DataFrame({"participant": range(30), "group": is_patient}))
    fit = tw.fit(trials, bisection, formula="threshold ~ group", bayes_factors=False)
    means = pd.Series(threshold).groupby(is_patient).mean()
    assert fit.converged
    assert_allclose(fit.posterior["mu_threshold"].mean(), means[0], atol=15)
    assert_allclose(fit.effects["mean"], means[1] - means[0], atol=20)


@pytest.mark.slow
def test_a_beta_of_thousands_is_flagged(real):
    participants = tw.fit(real("wyckmans2019"), "hybrid", method="mle").participants
    extreme = participants[participants["beta1"] > 2000]
    assert len(extreme) > 5
    assert extreme["unresolved"].str.contains("beta1").all()


@pytest.mark.slow
def test_start_that_differs_by_condition_gives_no_asymmetry():
    blocks = []
    for seed, (condition, start) in enumerate([("reward", 0), ("avoidance", -1)]):
        parameters = {"alpha": 0.4, "beta": 4, "start": start}
        task = tw.Reversal(conditions=(condition,))
        table = tw.simulate(task, "rl1", 40, parameters, seed=seed).trials.table
        blocks.append(table.assign(trial=table["trial"] + 60 * seed))
    columns = ["participant", "session", "trial", "condition", "choice", "outcome"]
    trials = tw.read_trials(pd.concat(blocks)[columns])

    def compute_asymmetry_z(**options):
        posterior = tw.fit(trials, "rl2", draws=250, workers=1, **options).posterior
        difference = posterior["mu_alpha_pos"] - posterior["mu_alpha_neg"]
        return float(difference.mean() / difference.std())

    assert abs(compute_asymmetry_z()) < 2 < compute_asymmetry_z(formula="start ~ 1")


def test_estimates_with_a_start_per_condition_work_with_the_models_name():
    trials = tw.simulate("reversal", "rl1", 4, seed=1).trials
    fit = tw.fit(trials, "rl1", method="map")
    assert {"start[reward]", "start[avoidance]"} <= set(fit.participants)
    actual = tw.log_likelihood(trials, "rl1", fit.participants)
    np.testing.assert_allclose(actual, fit.participants["log_likelihood"], rtol=1e-10)


def test_formula_columns_can_have_parentheses():
    assert list_formula_columns("~ `Age (years)` + log(iq) + I(bdi**2)") == [
        "Age (years)",
        "iq",
        "bdi",
    ]
