"""Bayes factors, model comparison, symptom correlations and robustness checks."""

import itertools

import numpy as np
import pandas as pd
import pytest
from gaussian import (
    OFFSET,
    compute_regression_posterior,
    create_half_normal_grid,
    create_measurement_trials,
    normal,
)
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy import stats
from scipy.special import gammaln, log_expit, logsumexp, ndtri

import trialwise as tw
from trialwise.comparison import pointwise
from trialwise.comparison.model_selection import run_random_effects_bms
from trialwise.compiler.instructions import DOUBLE
from trialwise.inference.likelihood import LikelihoodEvaluator
from trialwise.modeling.binding import BoundModel
from trialwise.validation.sensitivity import asymmetry, priors

FAST_OPTIONS = {"draws": 250, "bayes_factors": False}
IS_PATIENT = np.arange(44) < 16
NOISE = 0.7


def simulate_two_groups(effect):
    x = np.where(IS_PATIENT, 1.1, 0.8) * np.random.default_rng(0).standard_normal(44)
    x += effect * IS_PATIENT - np.where(IS_PATIENT, x[IS_PATIENT].mean(), x[~IS_PATIENT].mean())
    return x, create_measurement_trials(x, NOISE, group=np.where(IS_PATIENT, "patient", "control"))


@pytest.fixture(scope="module")
def trials():
    study = tw.simulate(tw.Reversal(1, 30), "rl3", 12, {"gamma": (0.5, 0.1)}, seed=1)
    table = study.trials.table.assign(name="private", p2="private")
    table.loc[::17, "choice"] = np.nan
    participants = {
        "participant": study.parameters.index,
        "group": ["a", "b"] * 6,
        "address": "private",
    }
    return tw.read_trials(table, pd.DataFrame(participants))


@pytest.fixture(scope="module")
def fits(trials):
    return [tw.fit(trials, model, by="group", **FAST_OPTIONS) for model in ("rl1", "rl3")]


@pytest.mark.parametrize("chunk_count", [1, 3])
def test_waic_and_loo_match_r(chunk_count):
    """Expected values are from loo 2.5.1 on this matrix, with r_eff = 1."""
    scores = ndtri(np.outer(np.sqrt([2, 3, 5, 7, 11, 13]), np.arange(1, 1001)) % 1)
    accumulator = pointwise.ElpdAccumulator(6, 1000, loo=True)
    for part in np.array_split(
        log_expit(1 + scores * np.c_[[0.1, 0.5, 1, 2, 3, 5]]), chunk_count, 1
    ):
        accumulator.add(part)
    expected = {
        "elpd_waic": [
            -0.314636092,
            -0.347545112,
            -0.46841839,
            -1.082057667,
            -2.31382224,
            -6.762870793,
        ],
        "p_waic": [0.000726301, 0.020301125, 0.107199742, 0.648701834, 1.826150144, 6.210064413],
        "elpd_loo": [
            -0.314639494,
            -0.347731592,
            -0.472541236,
            -1.22325013,
            -3.022751598,
            -7.681449202,
        ],
        "p_loo": [0.000729703, 0.020487605, 0.111322588, 0.789894297, 2.535079501, 7.128642822],
        "pareto_k": [-0.010776861, 0.062152079, 0.280735791, 0.626267199, 0.994997994, 1.682728189],
    }
    assert_frame_equal(
        pd.DataFrame(accumulator.compute_estimates()), pd.DataFrame(expected), atol=1e-9, rtol=0
    )


@pytest.mark.slow
def test_streamed_scores_match_the_full_matrix(trials, fits, monkeypatch):
    scored = (trials.table["scored"] & trials.table["choice"].notna()).to_numpy()
    deviances = []
    for fit in fits:
        evaluator, draws = (
            LikelihoodEvaluator(fit.model, trials),
            fit.get_participant_draws().astype(float).transpose(1, 2, 0),
        )
        log_likelihoods = np.array(
            [evaluator.compute_signals(values)["log_likelihood"][scored] for values in draws]
        )
        deviances.append(
            -2
            * (logsumexp(log_likelihoods, axis=0, b=1 / 1000) - log_likelihoods.var(axis=0, ddof=1))
        )
    monkeypatch.setattr(pointwise, "_VALUES_PER_CHUNK", 200_000)  # so that the draws come in chunks
    actual, unchunked = (
        tw.pointwise(fits[1]),
        pointwise.ElpdAccumulator(scored.sum(), 1000, loo=True),
    )
    unchunked.add(log_likelihoods.T)
    assert_allclose(actual["elpd_loo"], unchunked.compute_estimates()["elpd_loo"], rtol=1e-10)
    assert (actual["pareto_k"][log_likelihoods.std(axis=0) < 1e-12] == -np.inf).all()

    worse = tw.compare(fits, criteria="waic", by=[]).table.iloc[1]
    difference = deviances[0] - deviances[1]
    by_participant = np.bincount(trials.participant_index[scored], difference)
    assert_allclose(
        worse[["value", "difference", "difference_se", "difference_se_people"]].astype(float),
        [
            deviances[0].sum(),
            difference.sum(),
            *(np.sqrt(len(x)) * x.std(ddof=1) for x in (difference, by_participant)),
        ],
    )


@pytest.mark.slow
def test_leaving_out_a_participant_matches_exact_refits():
    rng = np.random.default_rng(2)
    x = rng.normal(0.3, 1, 25)

    def estimate_elpd(seed):
        pairs = (("a", 0.6), ("b", 1.5))
        fits = {
            name: tw.fit(create_measurement_trials(x, noise), normal, seed=seed)
            for name, noise in pairs
        }
        return tw.compare(fits, criteria="participant-loo", seed=seed).participants

    actual = [estimate_elpd(seed) for seed in range(1, 17)]
    sds, weights = create_half_normal_grid()
    for name, noise in (("a", 0.6), ("b", 1.5)):

        def compute_evidence(values, noise=noise):
            variances = np.tile(noise**2 + sds[:, None] ** 2, len(values))
            return logsumexp(
                compute_regression_posterior(
                    values, np.ones((len(values), 1)), np.array([3.0]), variances
                )[0],
                b=weights,
            )

        exact = np.array(
            [compute_evidence(x) - compute_evidence(np.delete(x, i)) for i in range(25)]
        )
        exact += 0.5 * np.log(2 * np.pi * noise**2) - OFFSET
        estimates = np.array([result[name][[str(i) for i in range(25)]] for result in actual])
        # One fit's estimate for the most extreme participant has a Monte Carlo error of 0.08.
        assert_allclose(*(np.delete(v, exact.argmin()) for v in (estimates[0], exact)), atol=0.06)
        assert_allclose(estimates.mean(axis=0), exact, atol=0.06)
        assert estimates[0].sum() == pytest.approx(exact.sum(), abs=0.2)


@pytest.mark.slow
def test_leaving_out_a_participant_matches_a_refit_on_choices(trials):
    fits = [tw.fit(trials, tw.MODELS[model].fix(start=0)) for model in ("rl1", "rl3")]
    actual = tw.compare(fits, criteria="participant-loo").participants.loc["s01", "rl3"]
    population_draws = (
        tw.fit(trials.take_rows(trials.participant_index > 0), fits[1].model)
        .get_population_draws()[0]
        .repeat(50, axis=0)
    )
    participants = fits[1].model.to_natural_scale(
        np.random.default_rng(0).normal(population_draws[:, :3], population_draws[:, 3:])
    )
    held_out = BoundModel(
        fits[1].model, trials.take_rows(trials.participant_index == 0), linked=False
    )
    kernel = held_out.compile_likelihood(DOUBLE, gradient=False)
    log_likelihoods = kernel.compute_totals(participants, np.zeros(len(participants), int))[:, 0]
    assert actual == pytest.approx(
        logsumexp(log_likelihoods) - np.log(len(log_likelihoods)), abs=0.15
    )


def test_selection_matches_enumeration():
    """With evidence this strong, the variational solution is exact."""
    evidence = np.array([[0, -40, -40]] * 6 + [[-40, 0, -40]] * 2 + [[-40, -40, 0]], float)
    actual = run_random_effects_bms(evidence - 1000)
    assert_allclose(actual["frequency"], np.array([7, 3, 2]) / 12)
    largest = np.random.default_rng(0).dirichlet([7, 3, 2], 400_000).argmax(1)
    assert_allclose(actual["exceedance"], np.bincount(largest) / len(largest), atol=0.002)
    terms = [
        evidence[range(9), z].sum()
        + gammaln(1 + np.bincount(z, minlength=3)).sum()
        + gammaln(3)
        - gammaln(12)
        for z in itertools.product(range(3), repeat=9)
    ]
    risk = 1 / (1 + np.exp(logsumexp(terms) + 9 * np.log(3)))
    assert_allclose(actual["omnibus_risk"], risk)
    assert_allclose(actual["protected_exceedance"], (1 - risk) * actual["exceedance"] + risk / 3)
    assert_allclose(run_random_effects_bms(np.zeros((20, 4)))["protected_exceedance"], 0.25)


@pytest.mark.slow
def test_aic_and_bic_match_their_formulas(trials):
    individual, pooled = (
        tw.fit(trials, "rl3", method=method, by="group") for method in ("mle", "pooled")
    )
    table = tw.compare({"each": individual, "pooled": pooled}).table.query("group == 'all'")
    actual, counts = (
        table.set_index(["criterion", "model"])["value"],
        individual.participants["trials_scored"],
    )
    # Five values: alpha, beta, gamma, and a start for reward and for avoidance.
    deviance = [-2 * fit.participants["log_likelihood"].sum() for fit in (individual, pooled)]
    assert actual["aic", "each"] == pytest.approx(deviance[0] + 2 * 5 * 12)
    assert actual["bic", "each"] == pytest.approx(deviance[0] + 5 * np.log(counts).sum())
    assert actual["aic", "pooled"] == pytest.approx(deviance[1] + 2 * 5 * 2)
    by_group = counts.groupby(individual.participants["group"]).sum()
    assert actual["bic", "pooled"] == pytest.approx(deviance[1] + 5 * np.log(by_group).sum())
    em = [tw.fit(trials, model, method="em") for model in ("rl1", "rl3")]
    best = tw.compare(em).table.iloc[0]  # five means, five SDs, and the two starts' correlation
    assert best["model"] == "rl3"
    assert best["value"] == pytest.approx(
        -2 * em[1].participants["log_evidence"].sum() + 11 * np.log(counts.sum())
    )


@pytest.mark.slow
def test_by_group_and_condition_with_shared_parameters(trials, fits):
    separate_fits = tw.fit_each(trials, "rl3", by="group", **FAST_OPTIONS)
    result = tw.compare({"rl1": fits[0], "shared": fits[1], "apart": separate_fits})
    waic = result.table.query("criterion == 'waic'").set_index(["model", "group", "condition"])[
        "value"
    ]
    pointwise_table = tw.pointwise(separate_fits["reward"])
    in_a = pointwise_table["participant"].map(trials.participants["group"]) == "a"
    assert waic["apart", "a", "reward"] == pytest.approx(
        -2 * pointwise_table["elpd_waic"][in_a].sum()
    )
    cells = [waic["shared", g, c] for g in "ab" for c in ("reward", "avoidance")]
    assert waic["shared", "all", "all"] == pytest.approx(sum(cells))
    assert waic["rl1", "all", "all"] > waic["shared", "all", "all"] + 20
    # A participant whose parameters span both conditions cannot be left out of one.
    assert set(result.table.query("unit == 'participant'")["condition"]) == {"all"}
    assert len(result.plot().axes) == 4


@pytest.mark.slow
def test_fits_of_different_data_are_rejected(trials):
    first = tw.fit(trials, "rl1", method="map")
    changed = trials.table.copy()
    changed.loc[changed.query("scored and choice == 1").index[0], "choice"] = 2
    for other, message in (
        (
            tw.fit(trials.select(group="a"), "rl3", method="map"),
            "from 12 participants, and rl3 .* from 6",
        ),
        (tw.fit(tw.read_trials(changed), "rl3", method="map"), "choices or outcomes differ"),
        ([first, first], "Two fits are of rl1"),
        ([tw.fit(trials, "rl3", method="map")] * 2, "overlap"),
        (tw.fit(trials, "rl3", method="em"), "share no criterion"),
    ):
        with pytest.raises(tw.TrialwiseError, match=message):
            tw.compare([first, other])
    shuffled = tw.read_trials(trials.table.sample(frac=1, random_state=0))
    same = tw.compare({"a": first, "b": tw.fit(shuffled, "rl1", method="map")})
    assert_allclose(same.table["difference_se"], 0, atol=1e-9)


@pytest.mark.slow
def test_saved_fits_compare_equal_and_omit_unused_columns(fits, tmp_path):
    for k, fit in enumerate(fits):
        fit.save(tmp_path / str(k))
        assert b"private" not in (tmp_path / str(k) / "posterior.nc").read_bytes()
    loaded = [tw.load(tmp_path / str(k)) for k in (0, 1)]
    assert_frame_equal(tw.compare(loaded, workers=1).table, tw.compare(fits).table)


@pytest.mark.slow
def test_a_saved_fit_of_a_users_model_needs_that_same_model(tmp_path):
    trials = create_measurement_trials(np.arange(4.0), 1)
    tw.fit(trials, normal, draws=250).save(tmp_path)
    with pytest.raises(tw.TrialwiseError, match="holds no code"):
        tw.pointwise(tw.load(tmp_path))
    assert len(tw.pointwise(tw.load(tmp_path, normal))) == 4

    @tw.model(task="bandit", a=tw.real(), b=tw.real())
    def other(p, state, trial):
        trial.choose([p.a + p.b, 0])

    with pytest.raises(tw.TrialwiseError, match="is not the model"):
        tw.load(tmp_path, other)


@pytest.mark.slow
def test_symptom_correlations():
    rng = np.random.default_rng(1)
    age, specific, noise = rng.standard_normal((3, 300))
    symptom, truth = 20 + 5 * (age + specific), age + 0.6 * specific + 0.8 * noise
    x = truth + rng.standard_normal(300)
    symptom[0] = np.nan
    trials = create_measurement_trials(x, 1, oci=symptom, age=age)
    table = tw.symptom_correlations(trials, normal, "oci", covariates="age", first_stage="mle")
    joint, two_stage = table.iloc[0], table.iloc[1]
    residuals = [v[1:] - np.polyval(np.polyfit(age[1:], v[1:], 1), age[1:]) for v in (x, symptom)]
    r = np.corrcoef(residuals)[0, 1]
    assert (two_stage["n"], two_stage["r"]) == (299, pytest.approx(r, abs=1e-6))
    assert two_stage["p"] == pytest.approx(
        2 * stats.t.sf(r * np.sqrt(296 / (1 - r**2)), 296), rel=1e-3
    )
    assert two_stage["r"] < joint["r"] - 0.1
    assert joint["low"] < 0.6 < joint["high"]


@pytest.mark.slow
def test_flatter_priors_are_suzukis_and_changes_are_named():
    _, trials = simulate_two_groups(1.2)
    fit = tw.fit(trials, normal, by="group", priors={"b_a": "normal(0, 4.24)"})
    result = tw.prior_sensitivity(fit)
    row = result.table.query("quantity == 'a by group: patient - control'").set_index("version")
    assert list(row.index) == ["as fitted", "flatter", "flattest"]
    assert row["bayes_factor"].is_monotonic_decreasing
    assert row["changed"].all()
    assert "the evidence is" in result.verdict()
    flattest = priors._widen_priors(
        tw.fit(tw.simulate("reversal", "rl3", 3, seed=1).trials, "rl3", draws=250), 9, 3
    )
    assert flattest == {
        **dict.fromkeys(["mu_alpha", "mu_gamma", "mu_start"], "normal(0, 9)"),
        **dict.fromkeys(["mu_beta", "b_start_conditionreward"], "normal(0, 3)"),
        **dict.fromkeys(
            ["sigma_alpha", "sigma_beta", "sigma_gamma", "sigma_start"], "half-normal(3)"
        ),
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("truth", "corrected_by"),
    [({"gamma": (0.3, 0.05)}, "rl4"), ({"gamma": 0, "start": 1}, "free start")],
)
def test_a_false_asymmetry_is_detected(truth, corrected_by):
    task = tw.Reversal(6, 20, ("reward",))
    trials = tw.simulate(
        task, "rl3", 40, {"alpha": (0.3, 0.2), "beta": (5, 0.1)} | truth, seed=1
    ).trials
    result = tw.asymmetry(tw.fit(trials, tw.MODELS["rl2"].fix(start=0), draws=250))
    rows = result.table.set_index("version")
    assert rows.loc["as fitted", "hdi_low"] * rows.loc["as fitted", "hdi_high"] > 0
    assert abs(rows.loc[corrected_by, "mean"]) < 3 * rows.loc[corrected_by, "sd"]
    assert abs(rows.loc[corrected_by, "mean"]) < abs(rows.loc["as fitted", "mean"]) / 2
    assert result.changes


@pytest.mark.slow
def test_robustness_keeps_what_was_fixed_and_takes_each_condition(trials, monkeypatch):
    used, refit = [], asymmetry.refit
    monkeypatch.setattr(
        asymmetry,
        "refit",
        lambda fit, model=None, **options: used.append(model) or refit(fit, model, **options),
    )
    tw.asymmetry(tw.fit(trials, tw.MODELS["rl2"].fix(beta=2, start=0), draws=250))
    assert [model.fixed for model in used] == [{"beta": 2, "start": 0}, {"beta": 2}]
    table = tw.prior_sensitivity(tw.fit_each(trials, "rl1", draws=250)).table
    assert set(table["part"]) == {"avoidance", "reward"}
