"""Each distribution's density against SciPy, and its sampler against that density."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit, gammaln, softmax

import trialwise as tw

RATINGS = tw.TaskSpec(name="ratings", choices=(), measurements={"rating": tw.Quantity()})


class RatingTask:
    kind = RATINGS

    def schedule(self, participants, rng):
        return pd.DataFrame({"participant": np.repeat(range(participants), 50)})


def create_discrete(probabilities, first_code=1):
    return stats.rv_discrete(values=(first_code + np.arange(len(probabilities)), probabilities))


def create_ordered(location, cutpoints):
    return create_discrete(np.diff([0, *expit(np.subtract(cutpoints, location)), 1]))


# By name: the distribution of the parameters a and b, and SciPy's.
CASES = {
    "normal": (tw.Normal, stats.norm),
    "gamma": (tw.Gamma, lambda a, b: stats.gamma(a, scale=1 / b)),
    "beta": (tw.Beta, stats.beta),
    "logits": (
        lambda a, b: tw.Categorical([0, a, -b]),
        lambda a, b: create_discrete(softmax([0, a, -b])),
    ),
    "probabilities": (
        lambda a, b: tw.Categorical(probabilities=[1, a, b]),
        lambda a, b: create_discrete(np.array([1, a, b]) / (1 + a + b)),
    ),
    "bernoulli": (lambda a, b: tw.Bernoulli(a - b), lambda a, b: stats.bernoulli(expit(a - b))),
    "bernoulli probability": (
        lambda a, b: tw.Bernoulli(probability=a / (a + b)),
        lambda a, b: stats.bernoulli(a / (a + b)),
    ),
    "ordered": (
        lambda a, b: tw.OrderedLogistic(a, [0, b, b + 1]),
        lambda a, b: create_ordered(a, [0, b, b + 1]),
    ),
    "lapse": (
        lambda a, b: tw.Mixture([tw.Categorical([0, a]), tw.Categorical([0, 0])], [b, 1]),
        lambda a, b: create_discrete((b * softmax([0, a]) + 0.5) / (b + 1)),
    ),
}


def create_model(distribution):
    @tw.model(task=RatingTask(), a=tw.positive(typical=1.5), b=tw.positive(typical=2))
    def rate(p, state, trial):
        trial.observe(distribution(p.a, p.b))

    return rate


def read_ratings(values):
    table = pd.DataFrame({"participant": "p1", "trial": range(len(values)), "rating": values})
    return tw.read_trials(table, kind=RATINGS, confirm="*")


def compute_log_densities(model, values, a, b):
    parameters = pd.DataFrame({"a": a, "b": b}, ["p1"])
    return tw.signals(read_ratings(values), model, parameters)["log_likelihood"]


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("a", "b"), [(0.3, 0.6), (1.5, 2.0), (9.0, 12.0)])
def test_density_and_draws_match_scipy(name, a, b):
    distribution, reference = CASES[name]
    model, expected = create_model(distribution), reference(a, b)
    draws = tw.simulate(RatingTask(), model, 400, {"a": a, "b": b}, seed=1).trials.table["rating"]
    is_discrete = hasattr(expected, "pmf") and hasattr(getattr(expected, "dist", expected), "pmf")
    values = draws.unique()[:40]
    log_density = expected.logpmf if is_discrete else expected.logpdf
    assert_allclose(compute_log_densities(model, values, a, b), log_density(values), 1e-9, 1e-11)
    grid = np.unique(draws) if is_discrete else expected.ppf(np.linspace(0.02, 0.98, 49))
    empirical = np.searchsorted(np.sort(draws), grid, side="right") / len(draws)
    assert np.abs(empirical - expected.cdf(grid)).max() < 1.95 / np.sqrt(len(draws))  # p = .001


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_distribution_passes_the_conformance_checks(name):
    assert len(tw.check_model(create_model(CASES[name][0]), recovery=False).checks) == 6


@pytest.mark.slow
def test_mixture_of_different_supports():
    model = create_model(lambda a, b: tw.Mixture([tw.Gamma(a, b), tw.Uniform(-1, 3)], [0.9, 0.1]))
    values = np.array([-0.5, 0.0, 0.7, 9.0])
    expected = 0.9 * stats.gamma.pdf(values, 2, scale=0.5) + 0.1 * stats.uniform.pdf(values, -1, 4)
    assert_allclose(compute_log_densities(model, values, 2.0, 2.0), np.log(expected), 1e-12)
    tw.check_model(model, recovery=False)


def test_lapse_gradient_is_right_where_logits_tie():
    model = create_model(
        lambda a, b: tw.Mixture([tw.Categorical([1, a]), tw.Categorical([0, 0])], [b, 1])
    )
    gradient = tw.gradient(read_ratings([2]), model, pd.DataFrame({"a": 1.0, "b": 3.0}, ["p1"]))
    assert_allclose(gradient.iloc[0], [0.75 * 0.25 / 0.5, 0], atol=1e-14)


def test_ordered_logistic_is_accurate_in_the_tail():
    model = create_model(lambda a, b: tw.OrderedLogistic(a, [0, b]))
    expected = [-80, -78 + np.log1p(-np.exp(-2)), 0]
    assert_allclose(compute_log_densities(model, [1, 2, 3], 80.0, 2.0), expected, 1e-12, 1e-12)


@pytest.mark.parametrize(("function", "reference"), [(tw.lgamma, gammaln), (tw.log1p, np.log1p)])
def test_special_functions_match_scipy(function, reference):
    @tw.model(task=RatingTask(), a=tw.real())
    def evaluate(p, state, trial):
        trial.record(result=function(trial.observe(tw.Normal(p.a, 1))))

    values = np.geomspace(1e-18, 1e9, 60)
    actual = tw.signals(read_ratings(values), evaluate, pd.DataFrame({"a": 0.0}, ["p1"]))["result"]
    assert_allclose(actual, reference(values), rtol=1e-12)


def test_absent_response_adds_no_likelihood():
    for name in ("gamma", "ordered"):
        model, trials = create_model(CASES[name][0]), read_ratings([1, np.nan, 2])
        parameters = pd.DataFrame({"a": 1.5, "b": 2.0}, ["p1"])
        expected = tw.gradient(read_ratings([1, 2]), model, parameters)
        assert_allclose(tw.gradient(trials, model, parameters), expected, 1e-13)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("beta", 1.0, "strictly between 0 and 1"),
        ("gamma", 0.0, "above 0"),
        ("ordered", 0.0, "whole number from 1 to 4"),
        ("ordered", 1.5, "whole number from 1 to 4"),
    ],
)
def test_value_outside_the_support_is_refused_by_row(name, value, message):
    with pytest.raises(tw.DataError, match=f"row 0: rating is .*{message}"):
        compute_log_densities(create_model(CASES[name][0]), [value], 1.0, 1.0)


class Laplace(tw.Distribution):
    def __init__(self, location, scale):
        self.location, self.scale = location, scale

    def log_density(self, value):
        return -tw.abs(value - self.location) / self.scale - tw.log(2 * self.scale)

    def sample(self, random):
        return self.location + self.scale * tw.log(random.draw_uniform() / random.draw_uniform())


def test_check_model_accepts_a_users_distribution_and_finds_a_wrong_sampler():
    class WrongSampler(Laplace):
        def sample(self, random):
            return self.location + self.scale * random.draw_normal()

    tw.check_model(create_model(Laplace), recovery=False)
    with pytest.raises(tw.TrialwiseError, match="simulation against the likelihood, for b"):
        tw.check_model(create_model(WrongSampler), recovery=False)


def test_check_model_finds_a_missing_jacobian():
    class LogNormal(tw.Normal):
        support = tw.Support(0, np.inf, is_open=True)

        def log_density(self, value):
            return super().log_density(tw.log(value))

        def sample(self, random):
            return tw.exp(super().sample(random))

    with pytest.raises(tw.TrialwiseError, match="integrates to 1"):
        tw.check_model(create_model(LogNormal), recovery=False)


def test_large_mean_is_not_flagged_as_a_ridge():
    @tw.model(task=RatingTask(), mean=tw.real())
    def locate(p, state, trial):
        trial.observe(tw.Normal(p.mean, 20))

    estimates = tw.fit(read_ratings([130, 140, 160, 170]), locate, method="mle").participants
    assert_allclose(estimates[["mean", "mean_se"]].iloc[0], [150, 10], 1e-3)


def test_check_model_finds_a_wrong_derivative_and_float32_cancellation():
    class WrongPartials(tw.Normal):
        def build_log_density(self, value):
            density = super().build_log_density(value)
            return type(density)(density.log_numerator, [(2 * w, x) for w, x in density.partials])

    with pytest.raises(tw.TrialwiseError, match="gradient against finite differences"):
        tw.check_model(create_model(WrongPartials), recovery=False)
    with pytest.raises(tw.TrialwiseError, match="float32 against float64"):
        tw.check_model(create_model(lambda a, b: tw.Normal(a + 1e7 - 1e7, b)), recovery=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("low", "high", "mean"), [(2, 5, 4), (-3, np.inf, 4), (-np.inf, 5, 4), (-9, -1, -2)]
)
def test_interval_parameter_is_estimated_within_its_range(low, high, mean, tmp_path):
    @tw.model(task=RatingTask(), a=tw.interval(low, high))
    def locate(p, state, trial):
        trial.observe(tw.Normal(p.a, 1))

    tw.check_model(locate, recovery=False)
    fit = tw.fit(read_ratings(mean + np.array([-1.0, -0.5, 0.5, 1.0])), locate, method="mle")
    assert_allclose(fit.participants[["a", "a_se"]].iloc[0], [mean, 0.5], 1e-4)
    outside, end = (high + 3, high) if np.isfinite(high) else (low - 3, low)
    bounded = tw.fit(read_ratings([outside] * 4), locate, method="mle").participants
    assert bounded["at_bound"].all()
    assert_allclose(bounded["a"], end, 1e-4)
    fit.save(tmp_path)
    assert tw.load(tmp_path).trials.kind == RATINGS
    assert tw.load(tmp_path, locate).plan.model.parameters["a"].link.low == low
