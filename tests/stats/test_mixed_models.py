import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats
from scipy.special import expit, log_expit

import trialwise as tw

pytestmark = pytest.mark.filterwarnings("ignore:.*Singular fit")


def fit_real_data(real, name):
    match name:
        case "bavard2018_loss_large":
            trials = real("bavard2018").select(condition="loss_large")
            return tw.history_regression(trials, random="intercepts").fits["loss_large", None]
        case "dezfouli2019":
            result = tw.history_regression(
                real(name), "group", differences=True, random="intercepts"
            )
            return result.fits[None, None]
        case "wyckmans2019":
            return tw.stay_regression(real(name), "group")
    covariates = ["age"] if name == "nussenbaum2020" else ["oci_total", "iq", "age", "gender"]
    return tw.stay_regression(real(name), covariates=covariates)


@pytest.mark.slow
@pytest.mark.parametrize("case", range(5))
def test_built_in_models_match_lme4(shared, real, case):
    saved = json.loads((shared / "reference/lme4.json").read_text())[case]
    fit, expected_fixed = fit_real_data(real, saved["name"]), pd.DataFrame(saved["fixed"]).T
    assert (fit.formula, fit.rows, fit.singular) == (
        saved["formula"],
        saved["rows"],
        saved["singular"],
    )
    assert list(fit.coefficients.index) == list(expected_fixed.index)
    assert (
        (fit.coefficients["estimate"] - expected_fixed["estimate"]).abs() / expected_fixed["se"]
    ).max() < 0.1
    assert_allclose(fit.coefficients["se"], expected_fixed["se"], rtol=0.06)
    assert saved["log_likelihood"] - 0.01 < fit.log_likelihood < saved["log_likelihood"] + 0.1
    assert_allclose(fit.random_sd, list(saved["random_sd"].values()), rtol=0.03)


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(1)
    participant_index = np.repeat(np.arange(16), rng.integers(30, 70, 16))
    x, random_effects = (
        rng.normal(size=len(participant_index)),
        rng.normal(0, [0.8, 0.7], (16, 2))[participant_index],
    )
    arm = np.array(["b", "a", "C", "a"])[participant_index % 4]
    logit = 0.3 + random_effects[:, 0] + (0.8 + random_effects[:, 1]) * x + 0.5 * (arm == "b")
    return pd.DataFrame(
        {
            "participant": participant_index,
            "x": x,
            "arm": arm,
            "y": 1 * (rng.random(len(x)) < expit(logit)),
        }
    )


def compute_reference_laplace(frame, fixed, covariance):
    """The centered Laplace approximation, computed per participant, and the conditional modes."""
    total, modes, prior = 0, [], stats.multivariate_normal(cov=covariance)
    for _, rows in frame.groupby("participant"):
        z, sign = np.c_[np.ones(len(rows)), rows["x"]], 2 * rows["y"].to_numpy() - 1

        def loss(b, z=z, sign=sign):
            return -log_expit(sign * (z @ (fixed + b))).sum() - prior.logpdf(b)

        modes.append(optimize.minimize(loss, np.zeros(2), jac="3-point", tol=1e-9).x)
        probability = expit(z @ (fixed + modes[-1]))
        hessian = z.T * (probability * (1 - probability)) @ z + np.linalg.inv(covariance)
        total += np.log(2 * np.pi) - loss(modes[-1]) - np.linalg.slogdet(hessian)[1] / 2
    return total, np.array(modes)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("random", "parameters"),
    [
        ("(x | participant)", 5),
        ("(x || participant)", 4),
        ("(1 | participant) + (0 + x | participant)", 4),
    ],
)
def test_fit_maximizes_reference_laplace_approximation(frame, random, parameters):
    fit = tw.glmm(f"y ~ x + {random}", frame)
    fixed = fit.coefficients["estimate"].to_numpy()
    covariance = fit.random_correlation.to_numpy() * np.outer(fit.random_sd, fit.random_sd)
    value, modes = compute_reference_laplace(frame, fixed, covariance)
    assert_allclose([fit.log_likelihood, fit.aic], [value, 2 * parameters - 2 * value], atol=1e-5)
    assert_allclose(fit.person_effects, fixed + modes, atol=1e-5)
    assert (covariance[0, 1] == 0) == (parameters == 4)
    for step in (-0.02, 0.02):
        assert compute_reference_laplace(frame, fixed + step, covariance)[0] < value
        assert compute_reference_laplace(frame, fixed, covariance * (1 + step))[0] < value


def test_fit_is_invariant_to_units_row_order_and_missing_rows(frame):
    baseline = tw.glmm("y ~ x + (x | participant)", frame)
    extra = frame[:5].assign(x=np.nan)
    transformed = pd.concat([frame.assign(x=1e4 * frame["x"] + 1e6), extra]).sample(
        frac=1, random_state=1
    )
    other = tw.glmm("y ~ x + (x | participant)", transformed)
    assert other.rows == baseline.rows
    assert_allclose(
        other.coefficients.loc["x", "z"], baseline.coefficients.loc["x", "z"], rtol=2e-3
    )
    assert_allclose(other.log_likelihood, baseline.log_likelihood, atol=1e-6)


def test_terms_are_named_as_in_r(frame):
    def list_terms(formula, **settings):
        table = frame.assign(
            **{
                "key.rt": frame["x"],
                "late": frame.index % 2 == 0,
                "dose": 5 * (1 + frame.index % 3),
            }
        )
        return list(
            tw.glmm(f"y ~ {formula} + (1 | participant)", table, **settings).coefficients.index
        )

    assert list_terms("arm * x") == ["(Intercept)", "armb", "armC", "x", "armb:x", "armC:x"]
    assert list_terms("x + arm:x", reference={"arm": "b"})[2:] == ["x:arma", "x:armC"]
    assert list_terms("0 + arm") == ["arma", "armb", "armC"]
    assert list_terms("key.rt + late + I(x^2) + factor(dose)")[1:] == [
        "key.rt",
        "lateTRUE",
        "I(x^2)",
        "factor(dose)10",
        "factor(dose)15",
    ]


def test_counts_and_transforms_use_unaggregated_rows(frame):
    coarse = frame.assign(x=frame["x"].round())
    rows = tw.glmm("y ~ scale(x) + (1 | participant)", coarse)
    cells = coarse.groupby(["participant", "x"])["y"].agg(s="sum", n="size").reset_index()
    counts = tw.glmm("cbind(s, f) ~ x + (1 | participant)", cells.eval("f = n - s"))
    assert_allclose(
        rows.coefficients["estimate"].iloc[1] / coarse["x"].std(),
        counts.coefficients["estimate"].iloc[1],
        rtol=1e-4,
    )
    log_binomial = np.log(stats.binom.pmf(cells["s"], cells["n"], 0.5) * 2.0 ** cells["n"]).sum()
    assert_allclose(counts.log_likelihood, rows.log_likelihood + log_binomial)


def test_a_hypothesis_equals_the_coefficient_under_another_reference(frame):
    formula = "y ~ x * arm + (x | participant)"
    fit, recoded = tw.glmm(formula, frame), tw.glmm(formula, frame, reference={"arm": "b"})
    assert_allclose(
        fit.test("x + x:armb")[["estimate", "se", "p"]].iloc[0],
        recoded.coefficients.loc["x", ["estimate", "se", "p"]],
        rtol=5e-3,
    )
    joint = fit.test(["armb", "armC = 0"]), recoded.test(["arma", "armC - arma"])
    assert_allclose(*(table[["chi_square", "df"]] for table in joint), rtol=2e-3)
    with pytest.raises(tw.TrialwiseError, match="The terms are"):
        fit.test("x + armz")


def test_zero_random_variance_gives_singular_logistic_fit():
    table = pd.DataFrame(
        {
            "participant": np.repeat(range(10), 8),
            "x": [0, 0, 0, 0, 1, 1, 1, 1] * 10,
            "y": [0, 0, 1, 1, 0, 1, 1, 1] * 10,
        }
    )
    with pytest.warns(tw.ConvergenceWarning, match="Singular fit"):
        fit = tw.glmm("y ~ x + (x | participant)", table)
    assert fit.singular
    expected = [np.log(3), np.sqrt(1 / 20 + 1 / 20 + 1 / 10 + 1 / 30)]
    assert_allclose(fit.coefficients.loc["x", ["estimate", "se"]], expected, rtol=1e-3)


def test_separation_names_the_term_and_withholds_its_test(frame):
    with pytest.warns(tw.ConvergenceWarning, match="Separation: armC predicts"):
        fit = tw.glmm(
            "y ~ x + arm + (1 | participant)", frame.assign(y=frame["y"] | (frame["arm"] == "C"))
        )
    reduced = tw.glmm("y ~ x + arm + (1 | participant)", frame.query("arm != 'C'"))
    assert np.isnan(fit.coefficients.loc["armC", "p"])
    assert_allclose(fit.coefficients.drop("armC"), reduced.coefficients, rtol=0.01, atol=1e-4)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ x", "no random term"),
        ("y ~ x + (1 | participant) + (1 | arm)", "exactly one grouping factor"),
        ("x + (1 | participant)", "needs one response"),
        ("y ~ x + 1 | participant", "own brackets"),
        ("y ~ x * + (1 | participant)", "cannot be read"),
        ("y ~ xx + (1 | participant)", "Did you mean 'x'"),
        ("x ~ y + (1 | participant)", "must be 0 or 1"),
        ("y ~ x + I(2 * x) + (1 | participant)", "follows from the others"),
        ("y ~ log(x) + (1 | participant)", "not a finite number"),
    ],
)
def test_bad_formulas(frame, formula, message):
    with pytest.raises(tw.TrialwiseError, match=message):
        tw.glmm(formula, frame)


@pytest.mark.slow
def test_history_regression_finds_suzukis_pattern():
    study = tw.simulate("reversal", "rl3", 60, seed=1)
    participant_table = pd.DataFrame(
        {"participant": study.parameters.index, "group": ["HC", "OCD", "PG"] * 20}
    )
    trials = tw.read_trials(study.trials.table, participant_table)
    result = tw.history_regression(trials, "group", lags=2)
    effects = result.effects.set_index(["predictor", "condition", "group"]).sort_index()
    assert len(result.fits) == 9
    assert (effects.loc["past_outcome", "reward"]["estimate"] > 0.5).all()
    assert (effects.loc["past_outcome", "avoidance"]["estimate"] < -0.5).all()
    assert_allclose(effects["p_corrected"], (2 * effects["p"]).clip(upper=1))
    lags = result.fits["reward", "PG"].coefficients["estimate"].filter(like="past_choice")
    assert_allclose(effects.loc[("past_choice", "reward", "PG"), "estimate"], lags.sum())
    assert list(result.models["random"][:2]) == ["slopes", "intercepts"]
    differences = tw.history_regression(trials, "group", differences=True).effects
    assert set(differences["versus"]) == {"HC"}
    assert len(differences) == 3 * 2 * 2


def test_fit_is_invariant_to_binary_covariate_coding():
    study = tw.simulate("two-step", "hybrid", 20, seed=1)
    participant_table = pd.DataFrame({"participant": study.parameters.index})
    first, second = (
        tw.stay_regression(
            tw.read_trials(study.trials.table, participant_table.assign(sex=codes * 10)),
            covariates="sex",
        )
        for codes in ([1, 2], [-1, 1])
    )
    pd.testing.assert_frame_equal(first.coefficients, second.coefficients)
