"""Bayes factors against quadrature, by every estimator and specification."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from gaussian import PRIORS, create_measurement_trials, normal
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from quadrature import integrate_paired, integrate_slope, integrate_two_groups
from scipy import stats
from scipy.special import log_expit, logsumexp

import trialwise as tw
from trialwise.inference.bayes_factors.encompassing import build_encompassing_model
from trialwise.inference.bayes_factors.estimation import classify_evidence
from trialwise.inference.bayes_factors.mbar import Mixture
from trialwise.inference.design.contrasts import build_contrasts
from trialwise.inference.design.plan import Plan, Request
from trialwise.inference.design.standardisation import build_effect_scale

IS_PATIENT = np.arange(44) < 16
NOISE = 0.7
BY, FORMULA = {"by": "group"}, {"formula": "a ~ group"}


def simulate_groups(effect, noise=NOISE):
    x = np.where(IS_PATIENT, 1.1, 0.8) * np.random.default_rng(0).standard_normal(44)
    x += effect * IS_PATIENT - np.where(IS_PATIENT, x[IS_PATIENT].mean(), x[~IS_PATIENT].mean())
    return x, create_measurement_trials(x, noise, group=np.where(IS_PATIENT, "patient", "control"))


def assert_matches(row, expected):
    assert row["bf_error"] < 0.05
    # The quadrature is accurate to 0.1%.
    assert abs(np.log(row["bayes_factor"] / expected)) < 4 * row["bf_error"] + 0.001


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [BY, FORMULA, BY | {"method": "vi"}, FORMULA | {"method": "vi"}]
)
@pytest.mark.parametrize("effect", [0, 0.7, 1.2, 1.6])
@pytest.mark.filterwarnings("ignore::trialwise.ConvergenceWarning")
def test_every_estimator_matches_quadrature(effect, options):
    x, trials = simulate_groups(effect)
    # A variational fit sometimes fails its own check, and then has no factor.
    fits = (tw.fit(trials, normal, seed=seed, **options) for seed in range(10))
    row = next(fit for fit in fits if fit.converged).effects.iloc[0]
    assert row["prior"] == "standardised normal(0, 1)"
    assert_matches(row, integrate_two_groups(x, NOISE, IS_PATIENT))


@pytest.mark.slow
@pytest.mark.parametrize("effect", [0, 0.5, 1.2, 1.6])
def test_the_factors_under_half_and_double_priors_match_quadrature(effect):
    x, trials = simulate_groups(effect)
    rows = pd.concat([tw.fit(trials, normal, seed=seed, **FORMULA).effects for seed in range(6)])
    expected = [integrate_two_groups(x, NOISE, IS_PATIENT, sd) for sd in (0.5, 2)]
    assert_allclose(rows[["bf_half_prior", "bf_double_prior"]].mean(), expected, rtol=0.12)


@pytest.mark.slow
def test_a_factor_near_100_is_unbiased_and_its_error_is_calibrated():
    x, trials = simulate_groups(1.25)
    expected = integrate_two_groups(x, NOISE, IS_PATIENT)
    assert 70 < expected < 150
    rows = pd.concat([tw.fit(trials, normal, seed=seed, **BY).effects for seed in range(30)])
    ratio = rows["bayes_factor"] / expected
    assert abs(ratio.mean() - 1) < 0.03
    assert (rows["bf_error"] < 0.05).all()
    scores = np.log(ratio) / rows["bf_error"]
    assert (scores.abs() < 4).all()
    assert 0.001 < stats.chi2(30).cdf(np.square(scores).sum()) < 0.999
    assert set(rows["evidence"]) == {"strong for an effect"}


@pytest.mark.slow
@pytest.mark.parametrize(("noise", "effect"), [(0.1, 1.47), (1.1, 2.05)])
def test_a_factor_near_1000_with_precise_participants_or_sds_near_zero(noise, effect):
    x, trials = simulate_groups(effect, noise)
    expected = integrate_two_groups(x, noise, IS_PATIENT)
    assert 800 < expected < 1000
    assert_matches(tw.fit(trials, normal, **FORMULA).effects.iloc[0], expected)


@pytest.mark.parametrize("effect", [2.5, 9])
def test_an_extreme_factor_is_reported_as_a_bound(effect):
    x, trials = simulate_groups(effect)
    assert integrate_two_groups(x, NOISE, IS_PATIENT) > 10_000
    row = tw.fit(trials, normal, **BY).effects.iloc[0]
    assert (row["bayes_factor"], row["bf_is_bound"]) == (1000, True)


def test_the_factor_is_invariant_to_the_parameter_unit():
    x, _ = simulate_groups(1.0)
    trials = create_measurement_trials(
        x / 100, NOISE / 100, group=np.where(IS_PATIENT, "patient", "control")
    )
    priors = {"mu_a": "normal(0, 0.03)", "sigma_a": "half-normal(0.01)"}
    row = tw.fit(trials, normal, priors=priors, **FORMULA).effects.iloc[0]
    assert_matches(row, integrate_two_groups(x, NOISE, IS_PATIENT))


def test_a_covariate_by_formula_and_as_a_symptom():
    rng = np.random.default_rng(2)
    score = rng.normal(20, 5, 100)
    x = 0.02 * (20 - score) + rng.normal(0, 0.32, 100)
    trials, expected = (
        create_measurement_trials(x, 0.15, score=score),
        integrate_slope(x, 0.15, score),
    )
    row = tw.fit(trials, normal, formula="~ score").effects.iloc[0]
    assert_matches(row, expected)
    slope, residual_variance = (
        stats.linregress(stats.zscore(score, ddof=1), x).slope,
        x.var() - 0.15**2,
    )
    standardised = slope / np.sqrt(residual_variance - slope**2)
    assert row["standardised"] == pytest.approx(standardised, abs=0.03)
    symptom = tw.symptom_correlations(trials, normal, "score").iloc[0]
    assert symptom["bayes_factor"] == pytest.approx(row["bayes_factor"])


@pytest.mark.slow
@pytest.mark.parametrize("effect", [0.1, 0.6])
def test_a_within_participant_effect_matches_quadrature(effect):
    rng = np.random.default_rng(0)
    x = rng.normal(0, 0.8, (20, 1)) + rng.normal(0, 0.5, (20, 2))
    x += [0, effect] - x.mean(axis=0)
    participant_index, session = np.divmod(np.arange(40), 2)
    trials = create_measurement_trials(
        x.ravel(), 0.3, participant=participant_index, session=session
    )
    row = tw.fit(trials, normal, formula="a ~ session").effects.iloc[0]
    assert_matches(row, integrate_paired(x, 0.3))


@pytest.mark.slow
def test_by_and_an_interaction_agree_for_three_groups_and_two_sessions():
    rng = np.random.default_rng(0)
    participant_index, session = np.divmod(np.arange(60), 2)
    x = (
        rng.normal(0, 0.7, 30)[participant_index]
        + rng.normal(0, 0.5, 60)
        + 0.3 * session * (participant_index % 3)
    )
    group = np.array(["control", "ocd", "pg"])[participant_index % 3]
    trials = create_measurement_trials(
        x, 0.3, participant=participant_index, session=session, group=group
    )
    by_effects = tw.fit(trials, normal, by="group", formula="~ session").effects
    formula_effects = tw.fit(trials, normal, formula="~ group * session").effects
    by_effects["contrast"] += (by_effects["group"] == "control").map(
        {True: ", at control", False: ""}
    )
    pairs = by_effects.merge(formula_effects, on="contrast")
    assert len(pairs) == 6
    difference = np.log(pairs["bayes_factor_x"] / pairs["bayes_factor_y"])
    assert (difference.abs() < 4 * np.hypot(pairs["bf_error_x"], pairs["bf_error_y"])).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "priors", "expected", "text"),
    [
        (BY, {"effect": "normal(0, 0.3)"}, {"prior_sd": 0.3}, "standardised normal(0, 0.3)"),
        (
            FORMULA,
            {"effect_a": "normal(0, 3)", "b": "normal(0, 0.2)"},
            {"prior_sd": 3},
            "standardised normal(0, 3)",
        ),
        (
            FORMULA,
            {"b": "normal(0, 0.5)"},
            {"prior_sd": 0.5, "standardised": False, "formula": True},
            "normal(0, 0.5)",
        ),
        (
            BY,
            {"b_a": "normal(0, 4.24)"},
            {"prior_sd": 4.24, "standardised": False},
            "normal(0, 4.24)",
        ),
    ],
)
def test_a_users_prior_is_the_one_tested(options, priors, expected, text):
    x, trials = simulate_groups(0.9)
    row = tw.fit(trials, normal, priors=priors, **options).effects.iloc[0]
    assert row["prior"] == text
    assert_matches(row, integrate_two_groups(x, NOISE, IS_PATIENT, **expected))


@pytest.mark.slow
def test_a_skewed_posterior_with_a_plateau_matches_simulation_from_the_priors():
    """Patients never choose option 1, so their likelihood is flat toward minus infinity."""

    @tw.model(task="bandit", a=tw.real(**PRIORS))
    def bias(p, state, trial):
        trial.choose([p.a, 0])

    counts, is_patient = np.array([0, 0, 0, 0, 2, 3, 4, 3]), np.arange(8) < 4
    participant_index, trial = np.divmod(np.arange(48), 6)
    group = np.where(is_patient, "patient", "control")[participant_index]
    table = pd.DataFrame({"participant": participant_index, "group": group, "outcome": 1})
    trials = tw.read_trials(
        table.assign(choice=np.where(trial < counts[participant_index], 1, 2)), options=2
    )

    rng, count = np.random.default_rng(0), 400_000
    nodes, weights = np.polynomial.hermite_e.hermegauss(15)
    mean, sds = rng.normal(0, 3 / np.sqrt(2), count), np.abs(rng.standard_normal((2, count)))

    def integrate(difference):
        total = np.zeros(count)
        for successes, index in zip(counts, is_patient.astype(int), strict=True):
            a = mean + (index - 0.5) * difference + nodes[:, None] * sds[index]
            total += np.log(weights @ np.exp(successes * a + 6 * log_expit(-a)))
        return logsumexp(total)

    difference = rng.standard_normal(count) * np.sqrt(np.mean(sds**2, axis=0))
    expected = integrate(difference) - integrate(0)
    for options in (BY, FORMULA):
        row = tw.fit(trials, bias, **options).effects.iloc[0]
        assert abs(np.log(row["bayes_factor"]) - expected) < 4 * np.hypot(row["bf_error"], 0.015)


@pytest.mark.slow
def test_on_real_choices_a_link_scale_factor_is_the_density_of_many_draws_at_zero(real):
    trials = real("bavard2018").select(condition=["gain_large", "loss_large"])
    model = tw.MODELS["rl1"].fix(start=0)
    options = {"formula": "alpha ~ condition", "adjust": False, "priors": {"b": "normal(0, 1)"}}
    row = tw.fit(trials, model, **options).effects.iloc[0]
    draws = tw.fit(trials, model, draws=15_000, bayes_factors=False, **options).posterior[
        "effect_link"
    ]
    near_zero_count = int((abs(draws) < 0.1 * row["sd"]).sum())
    assert near_zero_count > 400
    density_ratio = stats.norm.pdf(0) / (near_zero_count / draws.size / (0.2 * row["sd"]))
    assert row["bayes_factor"] == pytest.approx(density_ratio, rel=0.15)


def test_results_are_independent_of_the_worker_count():
    trials = simulate_groups(1.2)[1]
    assert_frame_equal(
        *(tw.fit(trials, normal, workers=count, **BY).effects for count in (1, 3)), check_exact=True
    )


def test_a_factor_that_reaches_the_iteration_cap_reports_its_error():
    fit = tw.fit(simulate_groups(2.05, 1.1)[1], normal, max_iterations=2000, **FORMULA)
    assert fit.effects["bf_error"].item() > 0.05
    assert any("Monte Carlo error above 5%" in notice for notice in fit.notices)


@pytest.mark.slow
@pytest.mark.parametrize("options", [BY, FORMULA])
@pytest.mark.parametrize("is_link_scale", [False, True])
def test_prior_sensitivity_widens_the_prior_that_the_fit_tested(options, is_link_scale):
    x, trials = simulate_groups(0.9)
    fit = tw.fit(trials, normal, **options)
    if is_link_scale:  # as in a fit that was saved before effects were standardised
        fit = replace(fit, effects=fit.effects.drop(columns="standardised"))
    rows = tw.prior_sensitivity(fit).table.query("version == 'flattest'")
    sd = 9 * np.sqrt(2) if is_link_scale and options is BY else 3
    expected = integrate_two_groups(
        x,
        NOISE,
        IS_PATIENT,
        sd,
        standardised=not is_link_scale,
        formula=is_link_scale and options is FORMULA,
        nuisance_multiple=3,
    )
    assert rows["bayes_factor"].dropna().item() == pytest.approx(expected, rel=0.16)


def build_plan(formula):
    participant_index, session = np.divmod(np.arange(48), 2)
    columns = {
        "group": np.array(["control", "control", "ocd", "pg"])[participant_index % 4],
        "drug": np.where((participant_index // 4 + session) % 2, "active", "placebo"),
        "age": participant_index * 1.5 + 20,
    }
    trials = create_measurement_trials(
        np.zeros(48), 1, participant=participant_index, session=session, **columns
    )
    return Plan(trials, normal, Request(formula=[formula]))


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        # Each group's SD is 1, 2 and 3, and the controls are half of the participants.
        ("~ group + age", [(1 + 4) / 2, (1 + 9) / 2, (4 + 9) / 2, (2 + 4 + 9) / 4]),
        # The two levels' SDs are 1 and 2, with a correlation of 0.5.
        ("~ drug + session", [1 + 4 - 2, 1 + 4 - 2]),
        # The first session's SDs are 1, 2 and 3, and the second's 4, 5 and 6.
        ("~ group * session", [2.5, 5, 6.5, 13, (13 + 19) / 2, (13 + 27) / 2]),
    ],
)
def test_the_variance_that_standardises_each_effect(formula, expected):
    plan = build_plan(formula)
    structure = plan.hierarchical_prior
    population = np.full(structure.size, np.arcsin(0.5))
    population[structure.sds] = 1 + np.arange(len(structure.sd_scale))
    scales = [build_effect_scale(plan, c).evaluate([population]) for c in build_contrasts(plan)]
    assert_allclose(np.square(scales), expected)


def test_a_formulas_groups_are_independent_in_the_encompassing_model():
    covariance = build_encompassing_model(build_plan("~ group")).prior_covariance
    to_means = np.array([[1, 0, 0], [1, 1, 0], [1, 0, 1]])
    assert_allclose(to_means @ covariance @ to_means.T, 9 * np.eye(3), atol=1e-12)


def test_mbar_and_its_error_on_autocorrelated_normal_draws():
    rng, centres, scores = np.random.default_rng(0), np.array([0, 1.5, 3.5]), []
    for _ in range(100):
        x = (centres[:, None] + rng.standard_normal((3, 400)).repeat(3, axis=1)).ravel()
        mixture = Mixture(np.outer(centres, x) - x**2 / 2, [(4, 300)] * 3)
        ratio = mixture.estimate_ratio(3 * x - x**2 / 2, -(x**2))
        scores.append((ratio.log_value - 3**2 / 2 - np.log(2) / 2) / ratio.error)
    assert abs(np.mean(scores)) < 0.4
    assert 0.75 < np.std(scores) < 1.25


def test_evidence_categories():
    assert classify_evidence(float("nan")) == "unknown"
    labels = [classify_evidence(factor) for factor in (151, 149, 19, 2.9, 0.34, 0.3, 0.006)]
    assert labels == [
        *(f"{strength} for an effect" for strength in ("very strong", "strong", "positive")),
        *("inconclusive", "inconclusive", "positive for no effect", "very strong for no effect"),
    ]
