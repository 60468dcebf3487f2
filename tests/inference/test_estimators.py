"""Maximum likelihood, MAP, pooled fits, EM and variational Bayes."""

import json

import numpy as np
import pandas as pd
import pytest
from gaussian import OFFSET, create_measurement_trials, normal
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy import optimize, stats
from scipy.special import logit

import trialwise as tw


def read_published_fits(shared, name):
    (file,) = shared.glob(f"data/*/{name}/published_fits.csv")
    table = pd.read_csv(file, dtype={"participant": str}, index_col="participant")
    return table.rename(columns={"lambda": "lam"})


def read_complete_trials(shared, name):
    table = pd.read_csv(shared / f"data/two_step/{name}/trials.csv")
    return table.dropna(subset=["choice1", "state", "choice2"])


def test_no_worse_than_bavards_published_fits(shared, real):
    reference = read_published_fits(shared, "bavard2018")
    fit = tw.fit(real("bavard2018"), tw.MODELS["rl1"].fix(start=0), method="mle")
    actual = fit.participants.loc[reference.index]
    assert (actual["log_likelihood"] >= reference["log_likelihood"] - 1e-7).all()
    regular = reference.index.drop(["201", "202", "203", "211", "216"])
    assert_allclose(
        actual.loc[regular, ["alpha", "beta"]], reference.loc[regular, ["alpha", "beta"]], rtol=2e-3
    )
    ridge = actual.loc[["201", "202", "203", "211"]]
    assert ridge["on_ridge"].all()
    assert ridge[["alpha_se", "beta_se"]].isna().all(axis=None)
    assert not actual.loc[regular, "on_ridge"].any()
    assert "of 20 participants have an estimate at a bound or on a ridge" in fit.notices[0]


def update_values(p, trial, model_free, q, first, second_logits):
    second_state = trial.state(first)
    second = trial.choose(second_logits(q[second_state]))
    delta = trial.outcome(second) - q[second_state, second]
    model_free[first] += p.alpha * (q[second_state, second] - model_free[first] + p.lam * delta)
    q[second_state, second] += p.alpha * delta
    return second_state


@tw.model(
    task="two-step",
    alpha=tw.unit(),
    beta=tw.positive(),
    lam=tw.unit(),
    w=tw.unit(),
    stickiness=tw.real(),
)
def kool(p, state, trial):
    model_free, q = state.vector("model_free", size=2), state.vector("q", size=(2, 2))
    lead = state.scalar("lead")
    common = 0.5 + 0.2 * (1 * (lead > 0) - 1 * (lead < 0))
    model_based = tw.vector([[common, 1 - common], [1 - common, common]]) @ [
        tw.max(q[0]),
        tw.max(q[1]),
    ]
    first = trial.choose(
        p.beta * (p.w * model_based + (1 - p.w) * model_free + p.stickiness * trial.repeat)
    )
    second_state = update_values(p, trial, model_free, q, first, lambda values: p.beta * values)
    state.lead = lead + tw.where(second_state == first, 1, -1)


@pytest.mark.slow
def test_kools_variant(shared):
    reference, trials = (
        read_published_fits(shared, "kool2016"),
        tw.read_trials(read_complete_trials(shared, "kool2016")),
    )
    assert_allclose(
        tw.log_likelihood(trials, kool, reference), reference["log_likelihood"], atol=1e-8
    )
    actual = tw.fit(trials, kool, method="mle").participants.loc[reference.index]
    assert (actual["log_likelihood"] >= reference["log_likelihood"] - 1e-6).all()


@tw.model(
    task="two-step",
    alpha=tw.unit(),
    lam=tw.unit(),
    stickiness=tw.real(),
    **dict.fromkeys(["beta_mb", "beta_mf", "beta2"], tw.positive()),
)
def nussenbaum(p, state, trial):
    model_free, q = state.vector("model_free", size=2), state.vector("q", size=(2, 2))
    started = state.scalar("started")
    model_based = trial.transitions @ [tw.max(q[0]), tw.max(q[1])]
    repeat = tw.where(started, trial.repeat, [trial.column("ninth") == k for k in (1, 2)])
    first = trial.choose(p.beta_mb * model_based + p.beta_mf * model_free + p.stickiness * repeat)
    update_values(p, trial, model_free, q, first, lambda values: p.beta2 * values)
    state.started = 1


@pytest.mark.slow
def test_nussenbaums_variant(shared):
    reference = read_published_fits(shared, "nussenbaum2020")
    table = pd.read_csv(shared / "data/two_step/nussenbaum2020/trials.csv")
    ninth = (
        table[table["trial"] <= 9].groupby("participant")["choice1"].last()
    )  # skips a missed trial
    table = read_complete_trials(shared, "nussenbaum2020").query("trial >= 10")
    trials = tw.read_trials(table.assign(ninth=table["participant"].map(ninth)))

    def log_prior(values):
        return (
            stats.beta.logpdf(values[["alpha", "lam"]], 1.1, 1.1).sum(1)
            + stats.gamma.logpdf(values[["beta_mb", "beta_mf", "beta2"]], 3).sum(1)
            + stats.norm.logpdf(values["stickiness"], 0, 10)
        )

    reference_log_posterior = tw.log_likelihood(trials, nussenbaum, reference) + log_prior(
        reference
    )
    assert_allclose(
        reference_log_posterior, -reference["neg_log_posterior"], atol=1e-4
    )  # the reference is rounded
    priors = dict.fromkeys(["alpha", "lam"], "beta(1.1, 1.1)") | {"stickiness": "normal(0, 10)"}
    priors |= dict.fromkeys(["beta_mb", "beta_mf", "beta2"], "gamma(3, 1)")
    actual = tw.fit(trials, nussenbaum, method="map", priors=priors).participants.loc[
        reference.index
    ]
    assert_allclose(actual["log_posterior"], actual["log_likelihood"] + log_prior(actual))
    assert (actual["log_posterior"] >= reference_log_posterior - 1e-6).all()


@pytest.fixture(scope="module")
def study():
    return tw.simulate(tw.Reversal(4, 60, ("reward",)), "rl1", 6, {"alpha": (0.4, 0.3)}, seed=1)


def test_standard_errors_are_those_of_the_observed_information(study):
    fit = tw.fit(study.trials, tw.MODELS["rl1"].fix(start=0), method="mle").participants
    best, step = fit[["alpha", "beta"]], 1e-4 * np.eye(2)

    def evaluate_at(shift):
        return tw.log_likelihood(study.trials, "rl1", best + shift).to_numpy()

    hessian = [
        [
            evaluate_at(a + b) - evaluate_at(a - b) - evaluate_at(b - a) + evaluate_at(-a - b)
            for a in step
        ]
        for b in step
    ]
    covariance = np.linalg.inv(-np.transpose(hessian) / 4e-8)
    assert_allclose(
        fit[["alpha_se", "beta_se"]], np.sqrt(np.einsum("paa->pa", covariance)), rtol=1e-3
    )
    assert not fit["at_bound"].any()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("priors", "log_prior"),
    [
        ({}, lambda a, b: stats.norm.logpdf([logit(a), np.log(b)], 0, [10**0.5, 2**0.5]).sum()),
        (
            {"alpha": "beta(5, 2)", "beta": "gamma(2, scale=0.5)"},
            lambda a, b: stats.beta.logpdf(a, 5, 2) + stats.gamma.logpdf(b, 2, scale=0.5),
        ),
        (
            {"logit(alpha)": "normal(1, 0.3)", "beta": "lognormal(0.5, 0.2)"},
            lambda a, b: (
                stats.norm.logpdf(logit(a), 1, 0.3)
                + stats.lognorm.logpdf(b, 0.2, scale=np.exp(0.5))
            ),
        ),
        (
            {"alpha": "uniform(0.001, 0.999)", "beta": "half-normal(2)"},
            lambda a, b: -np.log(0.998) + stats.halfnorm.logpdf(b, scale=2),
        ),
    ],
)
def test_map_matches_scipy(study, priors, log_prior):
    trials = study.trials.select(participant="s1")

    def compute_loss(x):
        values = pd.DataFrame([x], ["s1"], ["alpha", "beta"])
        return -tw.log_likelihood(trials, "rl1", values).item() - log_prior(*x)

    expected = optimize.minimize(
        compute_loss, [0.5, 3], bounds=[(0.01, 0.99), (0.1, 20)], tol=1e-12
    )
    actual = tw.fit(
        trials, tw.MODELS["rl1"].fix(start=0), method="map", priors=priors
    ).participants.iloc[0]
    assert_allclose(actual[["alpha", "beta"]].astype(float), expected.x, rtol=1e-4)
    assert actual["log_posterior"] == pytest.approx(-expected.fun)


def test_bounds_hold_and_are_flagged(study):
    fit = tw.fit(study.trials, "rl1", method="mle", bounds={"beta": (0, 1.5)}).participants
    assert_allclose(fit["beta"], 1.5)
    assert (fit["unresolved"] == "beta").all()
    assert fit["at_bound"].all()
    fixed_fit = tw.fit(study.trials, tw.MODELS["rl1"].fix(beta=1.5), method="mle").participants
    assert_allclose(fit[["alpha", "alpha_se"]], fixed_fit[["alpha", "alpha_se"]], rtol=1e-4)


def test_an_estimate_is_independent_of_other_participants(study):
    table = study.trials.table.copy()
    table.loc[table["participant"] == "s2", "choice"] = np.nan
    joint_fit = tw.fit(tw.read_trials(table), "rl4", method="mle").participants
    single_fit = tw.fit(
        study.trials.select(participant="s3"), "rl4", method="mle", workers=1
    ).participants
    assert_frame_equal(joint_fit.loc[["s3"]], single_fit)
    assert joint_fit.loc["s2", ["alpha_pos", "beta"]].isna().all()


def test_pooled_is_each_groups_weighted_mean():
    x, noise = np.array([0.1, 0.5, 0.9, -1, -2]), np.array([1, 0.5, 0.5, 1, 1])
    fit = tw.fit(
        create_measurement_trials(x, noise, group=list("aaabb")),
        normal,
        method="pooled",
        by="group",
    )
    assert_allclose(fit.population["estimate"], [5.7 / 9, -1.5], rtol=1e-6)
    assert_allclose(fit.population["se"], [1 / 3, 0.5**0.5], rtol=1e-5)
    assert_allclose(fit.participants["a"], np.repeat([5.7 / 9, -1.5], [3, 2]), rtol=1e-6)


@pytest.mark.slow
def test_em_finds_the_marginal_maximum():
    rng = np.random.default_rng(0)
    xy = rng.multivariate_normal([0.5, -0.3], [[1.2, 0.5], [0.5, 0.9]], 60)
    flat = dict.fromkeys(["mu_a", "mu_b"], "normal(0, 1000)")
    trials = create_measurement_trials(xy[:, 0], 0.5, xy[:, 1])
    fit = tw.fit(trials, normal.free("b"), method="em", correlated=True, priors=flat)
    total = np.cov(xy.T, ddof=0)
    population_covariance, actual = total - 0.25 * np.eye(2), fit.population.set_index("name")
    sds = np.sqrt(np.diag(population_covariance))
    expected = [*xy.mean(0), *sds, population_covariance[0, 1] / sds.prod()]
    assert_allclose(
        actual.loc[["mu_a", "mu_b", "sigma_a", "sigma_b", "cor_a_b"], "mean"], expected, atol=0.01
    )
    assert_allclose(actual.loc[["mu_a", "mu_b"], "sd"], np.sqrt(np.diag(total) / 60), rtol=0.04)
    shrunk = xy.mean(0) + (xy - xy.mean(0)) @ np.linalg.solve(total, population_covariance)
    assert_allclose(fit.participants[["a", "b"]], shrunk, atol=0.01)
    evidence = stats.multivariate_normal.logpdf(xy, xy.mean(0), total) + np.log(2 * np.pi * 0.25)
    assert_allclose(fit.participants["log_evidence"], evidence - OFFSET, atol=0.03)


@pytest.mark.slow
def test_em_is_not_biased_by_the_ridge_between_beta_and_gamma(shared, real):
    """A Laplace step gives 1.4 for mu_beta here, where Stan's mean is 0.8."""
    stan = json.loads((shared / "reference/stan/rl3_bavard2018_loss_large.json").read_text())
    fit = tw.fit(
        real("bavard2018").select(condition="loss_large"),
        tw.MODELS["rl3"].fix(start=0),
        method="em",
    )
    for row in fit.population.query("name.str.startswith('mu_')").itertuples():
        reference = stan["posterior"][row.name]
        assert row.mean == pytest.approx(reference["mean"], abs=0.4 * reference["sd"])


@pytest.mark.slow
def test_a_variational_fit_that_passes_agrees_with_sampling(real):
    trials = real("bavard2018")
    actual, exact = (tw.fit(trials, "rl1", method=method) for method in ("vi", "mcmc"))
    assert actual.settings["accuracy"]["passed"]
    assert_allclose(actual.population["sd"], exact.population["sd"], rtol=0.2)
    assert (
        (actual.population["mean"] - exact.population["mean"]).abs() < 0.25 * exact.population["sd"]
    ).all()


@pytest.mark.slow
def test_a_variational_fit_that_fails_gives_no_bayes_factor(real):
    with pytest.warns(tw.ConvergenceWarning, match="failed its check"):
        fit = tw.fit(real("wyckmans2019"), "hybrid", method="vi", by="group", draws=250)
    assert (len(fit.effects), fit.converged) == (7, False)
    assert "bayes_factor" not in fit.effects


@pytest.mark.slow
@pytest.mark.parametrize("method", ["mle", "map", "pooled", "em", "vi"])
def test_every_method_overwrites_an_earlier_fit_and_loads(study, method, tmp_path):
    tw.fit(study.trials, "rl1", formula="alpha ~ session", method="em").save(tmp_path)
    fit = tw.fit(study.trials, "rl1", method=method)
    fit.save(tmp_path)
    expected = {
        "participants.csv",
        "signals.csv",
        "posterior.nc" if method in ("em", "vi") else "estimates.nc",
    }
    assert {f.name for f in tmp_path.glob("*.*") if f.name[0] != "."} - {
        "population.csv"
    } == expected
    assert (tmp_path / "population.csv").exists() == (method not in ("mle", "map"))
    loaded = tw.load(tmp_path)
    assert_frame_equal(loaded.participants, fit.participants)
    assert repr(loaded) == repr(fit)
