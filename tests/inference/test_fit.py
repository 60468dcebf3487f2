import arviz_stats
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import trialwise as tw


@pytest.fixture(scope="module")
def study():
    return tw.simulate("reversal", "rl3", 20, seed=1)


@pytest.fixture(scope="module")
def participants(study):
    return pd.DataFrame(
        {"participant": study.parameters.index, "group": ["b", "=a", "=a", "b"] * 5}
    )


@pytest.fixture(scope="module")
def fit(study, participants):
    return tw.fit(tw.read_trials(study.trials.table, participants), "rl3", by="group")


@pytest.mark.slow
def test_recovers_each_participants_parameters(study, fit):
    correlations = fit.participants[["alpha", "gamma"]].corrwith(study.parameters).dropna()
    assert (correlations > 0.6).all()


@pytest.mark.slow
def test_meets_convergence_criteria_according_to_arviz(fit):
    names = [name for name in fit.posterior if name.startswith(("mu_", "sigma_"))]
    ess = arviz_stats.ess(fit.posterior, var_names=names).to_dataarray("name").to_series()
    r_hat = arviz_stats.rhat(fit.posterior, var_names=names).to_dataarray("name").to_series()
    actual = fit.population.set_index(["name", "group"]).loc[ess.index]
    assert_allclose(actual[["ess_bulk", "r_hat"]], np.c_[ess, r_hat])
    assert ess.min() >= 400
    assert r_hat.max() <= 1.01


def test_tables_summarise_the_draws(study, fit):
    row = fit.population.query("name == 'beta' and group == 'b'")
    assert_allclose(row["mean"], np.exp(fit.posterior["mu_beta"].sel(group="b")).mean())
    means = fit.posterior["alpha"].astype(float).mean(["chain", "draw"]).to_series()
    assert_allclose(fit.participants["alpha"], means[fit.participants.index])
    at_means = tw.log_likelihood(study.trials, "rl3", fit.participants)
    assert_allclose(fit.participants["log_likelihood"], at_means)


@pytest.mark.slow
def test_each_group_gets_its_own_population():
    low, high = (
        tw.simulate("reversal", "rl1", 15, {"alpha": (a, 0.3)}, seed=1) for a in (0.1, 0.7)
    )
    parts = [s.trials.table.assign(arm=name) for name, s in (("low", low), ("high", high))]
    parts[1]["participant"] = parts[1]["participant"].cat.rename_categories(lambda name: f"x{name}")
    fit = tw.fit(tw.read_trials(pd.concat(parts)), "rl1", by="arm")
    typical = fit.population.query("name == 'alpha'").set_index("group")["mean"]
    assert_allclose(typical[["low", "high"]], [0.1, 0.7], atol=0.08)
    assert_allclose(fit.participants.groupby("group")["alpha"].mean(), [0.7, 0.1], atol=0.08)


@pytest.mark.slow
def test_units_row_order_and_workers_change_nothing(study, participants, fit):
    table = study.trials.table.assign(outcome=lambda t: 100 * t["outcome"])
    shuffled = tw.read_trials(table.sample(frac=1, random_state=1), participants[::-1])
    refit = tw.fit(shuffled, "rl3", by="group", workers=1)
    assert_frame_equal(refit.population, fit.population, check_exact=True)
    assert_frame_equal(refit.participants.sort_index(), fit.participants)
    assert refit.settings["outcome_scale"] == 100


@pytest.mark.slow
def test_another_seed_gives_other_draws(study):
    first, second = (tw.fit(study.trials, "rl1", seed=seed) for seed in (1, 2))
    assert (first.population["mean"] != second.population["mean"]).all()
    assert second.settings["seed"] == 2


@pytest.mark.slow
@pytest.mark.parametrize("model", ["rl1", "rl4"])
def test_participants_with_constant_or_missing_responses(study, model):
    table = study.trials.table.copy()
    table.loc[table["participant"] == "s01", "choice"] = 1
    table.loc[table["participant"] == "s02", "choice"] = np.nan
    fit = tw.fit(tw.read_trials(table), model)
    assert fit.converged
    assert np.isfinite(fit.participants).all(axis=None)
    assert fit.participants.loc["s02", "log_likelihood"] == 0


def test_one_participant(study):
    assert tw.fit(study.trials.select(participant="s03"), "rl4").converged


def test_max_iterations_keeps_the_draws_and_names_the_parameter(study):
    with pytest.warns(tw.ConvergenceWarning, match=r"sigma_alpha: .*ESS \d+, below 400"):
        fit = tw.fit(study.trials, "rl3", max_iterations=30)
    assert not fit.converged
    assert fit.posterior["mu_alpha"].shape == (4, 30)


def test_save_and_load_round_trip(fit, tmp_path):
    fit.save(tmp_path / "résultats")
    loaded = tw.load(tmp_path / "résultats")
    for name in ("population", "effects", "participants", "signals"):
        assert_frame_equal(getattr(loaded, name), getattr(fit, name), check_exact=True)
    xr.testing.assert_identical(loaded.posterior, fit.posterior)
    assert (loaded.settings, loaded.notices) == (fit.settings, fit.notices)
    assert_frame_equal(loaded.trials.table, fit.trials.table)


def test_arviz_opens_the_file_and_spreadsheets_see_no_formula(fit, tmp_path):
    fit.save(tmp_path)
    with xr.open_datatree(tmp_path / "posterior.nc") as tree:
        summary = arviz_stats.summary(tree, var_names=["mu_alpha"], round_to="none")
    assert_allclose(
        summary["mean"].astype(float), fit.population.query("name == 'mu_alpha'")["mean"]
    )
    assert set(pd.read_csv(tmp_path / "participants.csv")["group"]) == {"'=a", "b"}


def test_a_newer_or_damaged_file_is_refused(fit, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("trialwise.inference.archive_file.FORMAT_VERSION", 99)
        fit.save(tmp_path)
    with pytest.raises(tw.TrialwiseError, match="newer trialwise"):
        tw.load(tmp_path)
    file = tmp_path / "posterior.nc"
    file.write_bytes(file.read_bytes()[:5000])
    with pytest.raises(tw.TrialwiseError, match="damaged"):
        tw.load(file)


@pytest.mark.slow
def test_a_save_that_fails_halfway_restores_the_earlier_files(study, fit, tmp_path, monkeypatch):
    tw.fit(study.trials, "rl1").save(tmp_path)
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    original_replace = type(tmp_path).replace

    def fail_on_signals(path, target):
        if path == tmp_path / "signals.csv":
            raise OSError("input/output error")
        return original_replace(path, target)

    monkeypatch.setattr(type(tmp_path), "replace", fail_on_signals)
    with pytest.raises(OSError, match="input/output"):
        fit.save(tmp_path)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "hybrid"}, "is for two-step tasks"),
        ({"model": "rl5"}, "no model 'rl5'"),
        ({"by": "gruop"}, "no column 'gruop'"),
        ({"by": "condition"}, "changes to .* within participant s01"),
        ({"method": "nuts"}, "no method 'nuts'"),
        ({"seed": -1}, "seed must be a whole number"),
        ({"draws": 20}, "draws must be a whole number from 250"),
    ],
)
def test_invalid_settings_are_rejected(study, settings, message):
    with pytest.raises(tw.TrialwiseError, match=message):
        tw.fit(study.trials, **({"model": "rl1"} | settings))


def test_no_scored_trials_is_an_error(study):
    with pytest.raises(tw.DataError, match="missed or unscored"):
        tw.fit(study.trials.select(condition="neutral"), "rl1")
