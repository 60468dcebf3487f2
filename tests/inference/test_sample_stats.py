"""Divergences and acceptance rates: their counts, their storage, and the alarm."""

from dataclasses import replace

import arviz_base
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import trialwise as tw
from trialwise.inference.mcmc import runner


@tw.model(task="bandit", alpha=tw.unit(), beta=tw.positive())
def discontinuous(p, state, trial):
    q = state.vector("q", size=2)
    choice = trial.choose(tw.where(p.alpha > 0.4, p.beta, -300 * p.beta) * q)
    q[choice] += p.alpha * (trial.outcome(choice) - q[choice])


@pytest.fixture(scope="module")
def trials():
    study = tw.simulate("reversal", "rl1", 12, seed=1)
    groups = pd.DataFrame({"participant": study.parameters.index, "group": ["b", "a"] * 6})
    return tw.read_trials(study.trials.table, groups)


@pytest.fixture(scope="module")
def fit(trials):
    return tw.fit(trials, "rl1", by="group", bayes_factors=False)


def test_a_built_in_model_raises_no_alarm(fit):
    stats = fit.sample_stats
    assert fit.converged
    assert "diverg" not in fit.verdict()
    assert stats["divergence_count"].sum() < 0.02 * stats["iteration_count"].sum()
    for name in ("acceptance_rate", "participant_acceptance_rate"):
        assert stats[name].mean(["chain", "draw"]).to_numpy() == pytest.approx(0.72, abs=0.12)


@pytest.mark.filterwarnings("ignore::trialwise.ConvergenceWarning")
def test_a_discontinuous_model_raises_the_alarm(trials):
    fit = tw.fit(trials, discontinuous, max_iterations=2000)
    stats, verdict = fit.sample_stats, fit.verdict()
    counts = stats["divergences_by_participant"].to_series()
    assert "Note: Too many trajectories diverged" in verdict
    assert f"Of 8,000 after warm-up, {stats['divergence_count'].sum().item():,} diverged" in verdict
    assert f"limit 15%), and {counts.max():,} for the worst participant, " in verdict
    assert f"{counts.idxmax()} ({counts.max() / 8000:.1%}; limit 25%)" in verdict
    assert "Make the rule smooth" in verdict


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::trialwise.ConvergenceWarning")
def test_thinning_and_batching_lose_no_counts(trials, monkeypatch):
    """A seed gives the same trajectories however they are thinned, until proposals are adapted."""

    def sample(draws, max_iterations):
        fit = tw.fit(trials, discontinuous, draws=draws, max_iterations=max_iterations)
        stats = fit.sample_stats
        assert stats["iteration_count"].sum() == 4 * fit.settings["iterations"][0]
        assert (stats["diverging"] == (stats["divergence_count"] > 0)).all()
        assert stats["participant_divergence_count"].sum() == (
            stats["divergences_by_participant"].sum()
        )
        rates = ["acceptance_rate", "participant_acceptance_rate"]
        return stats.assign(stats[rates] * stats["iteration_count"])

    monkeypatch.setattr("trialwise.inference.mcmc.runner.PopulationSampler.converged", False)
    monkeypatch.setattr(runner.PopulationSampler, "_adapt_proposals", lambda _: None)
    unthinned, thinned = sample(1300, 1300), sample(250, 1300)
    monkeypatch.setattr(runner, "_TRIALS_PER_BATCH", 1)
    xr.testing.assert_identical(sample(250, 1300), thinned)
    assert set(np.unique(thinned["iteration_count"])) == {4, 8}
    for name in ("divergence_count", "acceptance_rate", "participant_acceptance_rate"):
        ends = thinned["iteration_count"][0].cumsum().to_numpy() - 1
        expected = unthinned[name].cumsum("draw")[:, ends]
        np.testing.assert_allclose(thinned[name].cumsum("draw"), expected)


@pytest.mark.slow
def test_arviz_reads_the_group(fit, tmp_path):
    fit.save(tmp_path)
    with arviz_base.convert_to_datatree(str(tmp_path / "posterior.nc")) as tree:
        diverging = arviz_base.extract(tree, "sample_stats", var_names="diverging", combined=False)
        assert (diverging.dims, diverging.dtype) == (("chain", "draw", "group"), bool)
        xr.align(diverging, tree["posterior"]["mu_alpha"], join="exact")
        xr.testing.assert_equal(diverging, fit.sample_stats["diverging"])
    xr.testing.assert_identical(tw.load(tmp_path).sample_stats, fit.sample_stats)


def test_a_fit_without_the_group_loads_as_none(fit, trials, tmp_path):
    replace(fit, sample_stats=None).save(tmp_path)
    assert tw.load(tmp_path).sample_stats is None
    assert tw.fit(trials, "rl1", method="map").sample_stats is None
