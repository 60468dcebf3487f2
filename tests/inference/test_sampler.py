"""The sampler against reference posteriors."""

import json

import numpy as np
import nutpie
import pandas as pd
import pytest
from arviz_stats.base import array_stats
from numpy.testing import assert_allclose
from nutpie.compiled_pyfunc import from_pyfunc

import trialwise as tw
from trialwise.compiler.instructions import DOUBLE
from trialwise.inference import diagnostics
from trialwise.modeling.binding import BoundModel


def assert_same_posterior(fit, reference):
    """Means within 4 combined Monte Carlo errors, and SDs within 15%."""
    assert fit.converged
    actual = fit.population.set_index("name").loc[reference.index]
    error = np.sqrt(sum(t["sd"] ** 2 / t["ess_bulk"] for t in (actual, reference)))
    assert ((actual["mean"] - reference["mean"]).abs() / error).max() < 4
    assert_allclose(actual["sd"], reference["sd"], rtol=0.15)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "data", "column", "value"),
    [
        ("rl2", "bavard2018", "condition", "gain_large"),
        ("rl3", "bavard2018", "condition", "loss_large"),
        ("rl4", "turi2017", "session", "baseline"),
    ],
)
def test_matches_stan(shared, real, model, data, column, value):
    saved = json.loads((shared / f"reference/stan/{model}_{data}_{value}.json").read_text())
    fit = tw.fit(real(data).select(**{column: value}), tw.MODELS[model].fix(start=0))
    assert_same_posterior(fit, pd.DataFrame(saved["posterior"]).T)


@pytest.fixture(scope="module")
def hybrid_fit(real):
    """mu_lam has a heavy tail, so at the default length its SD varies by 12% between seeds."""
    return tw.fit(real("wyckmans2019").select(group="gambler"), "hybrid", draws=20_000)


@pytest.mark.slow
def test_hybrid_matches_stan(shared, hybrid_fit):
    saved = json.loads((shared / "reference/stan/hybrid_wyckmans2019_gambler.json").read_text())
    assert_same_posterior(hybrid_fit, pd.DataFrame(saved["posterior"]).T)


def sample_nuts_reference(trials, model):
    """The population's summary by nutpie, on the non-centred log density in float64.

    Chains are added until every bulk ESS exceeds 400, and every SD has an error below 5%.
    """
    kernel = BoundModel(model, trials, linked=True).compile_likelihood(DOUBLE, gradient=True)
    size, participant_count = len(model.parameters), len(trials.participants)
    prior_sd = np.array([parameter.mean_prior[1] for parameter in model.parameters.values()])

    def compute_log_density(x):
        mu, log_sd, z = x[:size], x[size : 2 * size], x[2 * size :].reshape(participant_count, size)
        sd = np.exp(log_sd)
        totals = kernel.compute_totals(mu + sd * z)
        likelihood_gradient = totals[:, 1:]
        squares = np.sum((mu / prior_sd) ** 2) + sd @ sd + np.vdot(z, z)
        mu_gradient, log_sd_gradient = (
            likelihood_gradient.sum(0) - mu / prior_sd**2,
            sd * (likelihood_gradient * z).sum(0) - sd**2 + 1,
        )
        gradient = np.concatenate(
            [mu_gradient, log_sd_gradient, (sd * likelihood_gradient - z).ravel()]
        )
        return totals[:, 0].sum() + log_sd.sum() - squares / 2, gradient

    def extract_population(x):
        return {"population": np.concatenate([x[:size], np.exp(x[size : 2 * size])])}

    compiled = from_pyfunc(
        (participant_count + 2) * size,
        lambda: compute_log_density,
        lambda *seeds: extract_population,
        [np.dtype(float)],
        [(2 * size,)],
        ["population"],
        make_initial_point_fn=lambda seed: np.random.default_rng(seed).uniform(
            -0.5, 0.5, (participant_count + 2) * size
        ),
    )
    batches = []
    for seed in range(1, 9):
        trace = nutpie.sample(
            compiled, draws=3000, tune=500, chains=2, seed=seed, progress_bar=False
        )
        batches.append(np.moveaxis(trace.posterior["population"].to_numpy(), -1, 0))
        values = np.concatenate(batches, axis=1)
        sd_error = array_stats.mcse(values, method="sd") / values.std((1, 2))
        if array_stats.ess(values).min() > 400 and sd_error.max() < 0.05:
            break
    return pd.DataFrame(
        {
            "mean": values.mean((1, 2)),
            "sd": values.std((1, 2)),
            "ess_bulk": array_stats.ess(values),
        },
        [prefix + name for prefix in ("mu_", "sigma_") for name in model.parameters],
    )


@pytest.mark.slow
def test_hybrid_matches_nuts(hybrid_fit):
    reference = sample_nuts_reference(hybrid_fit.trials, tw.MODELS["hybrid"])
    assert reference["ess_bulk"].min() > 400
    assert_same_posterior(hybrid_fit, reference)


@pytest.mark.slow
def test_long_sequences_converge_despite_the_ridge_between_beta_and_gamma(real):
    fit = tw.fit(
        real("dezfouli2019").select(group="bipolar"),
        tw.MODELS["rl4"].fix(start=0),
        max_iterations=16_000,
    )
    assert fit.converged


@pytest.mark.slow
def test_a_bimodal_participant_converges(real):
    """Without the adaptive proposals, the ESS is 23 at 100,000 iterations."""
    fit = tw.fit(
        real("dezfouli2019").select(group="bipolar"),
        tw.MODELS["rl3"].fix(start=0),
        max_iterations=64_000,
    )
    assert fit.converged


@pytest.mark.slow
def test_an_estimated_start_converges_with_small_learning_rates(real):
    assert tw.fit(
        real("dezfouli2019").select(group="bipolar"), "rl3", max_iterations=16_000
    ).converged


@pytest.mark.slow
@pytest.mark.parametrize("use_adaptive_proposals", [False, True])
def test_without_information_the_posterior_is_the_prior(use_adaptive_proposals, monkeypatch):
    """Forced non-convergence with small learning rates enables both adaptive proposals."""
    first_trials = pd.DataFrame({"participant": range(12), "choice": 1, "outcome": 1})
    centre, options = 0, {}
    if use_adaptive_proposals:
        monkeypatch.setattr("trialwise.inference.mcmc.runner.PopulationSampler.converged", False)
        centre, options = -5, {"priors": {"mu_alpha": "normal(-5, 3)"}, "max_iterations": 64_000}
    fit = tw.fit(tw.read_trials(first_trials), "rl3", draws=4000, **options)
    half_normal = [np.sqrt(2 / np.pi), np.sqrt(1 - 2 / np.pi), np.inf]
    exact = {"mu_alpha": [centre, 3, np.inf], "mu_beta": [0, 1, np.inf], "mu_gamma": [0, 3, np.inf]}
    exact |= {f"sigma_{name}": half_normal for name in ("alpha", "beta", "gamma")}
    assert_same_posterior(fit, pd.DataFrame(exact, ["mean", "sd", "ess_bulk"]).T)


@pytest.mark.parametrize("length", [10, 101, 1000])
def test_diagnostics_match_arviz(length):
    rng = np.random.default_rng(length)
    noise = rng.standard_normal((4, length))
    autocorrelated = np.repeat(noise, 3, axis=1)[:, :length]
    alternating = np.diff(noise, prepend=0) + 0.3 * rng.standard_normal((4, length))
    draws = np.stack(
        [noise, noise.cumsum(1), autocorrelated, alternating, np.exp(noise) + np.arange(4)[:, None]]
    )
    ess, r_hat = diagnostics.compute_ess_and_r_hat(draws)
    assert_allclose(ess, array_stats.ess(draws), rtol=1e-9)
    assert_allclose(r_hat, array_stats.rhat(draws), rtol=1e-9)
    expected = array_stats.hdi(draws.reshape(5, -1), 0.95)
    assert_allclose(np.transpose(diagnostics.compute_hdi(draws)), expected)
