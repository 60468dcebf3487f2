"""Loading a saved fit refuses a damaged file, and a model that has changed."""

import warnings
from dataclasses import replace

import pytest
import xarray as xr

import trialwise as tw


def create_model(alpha=None, signal_name="error", signal_scale=1, rate_scale=1):
    @tw.model(task="bandit", alpha=alpha or tw.unit(), beta=tw.positive())
    def delta_rule(p, state, trial):
        q = state.vector("q", size=2)
        choice = trial.choose(p.beta * q)
        error = trial.outcome(choice) - q[choice]
        trial.record(**{signal_name: signal_scale * error})
        q[choice] += rate_scale * p.alpha * error

    return delta_rule


@pytest.fixture(scope="module")
def trials():
    return tw.simulate(tw.Reversal(trials=20), "rl1", 6, seed=1).trials


@pytest.fixture(scope="module")
def archive(trials, tmp_path_factory):
    directory = tmp_path_factory.mktemp("fit")
    tw.fit(trials, create_model(), draws=250).save(directory)
    return directory / "posterior.nc"


def test_any_damage_is_refused_by_name(archive, tmp_path):
    """With no manifest beside it. HDF5 never returns from some of these files."""
    content, file = archive.read_bytes(), tmp_path / "posterior.nc"
    size = len(content)
    ranges = [(start, start + 4096) for start in range(0, size, 4096)]
    ranges += [(start, start + 512) for start in range(0, 16_384, 512)]
    ranges += [(start, size) for start in (0, 2048, 4096, 6144, 8192, size // 2, size - 8)]
    for start, end in [*ranges, (0, size // 2)]:
        damaged = content[:start] + bytes(len(content[start:end])) + content[end:]
        if damaged != content:
            file.write_bytes(damaged)
            with pytest.raises(tw.TrialwiseError, match=r"posterior\.nc is damaged"):
                tw.load(tmp_path)


@pytest.mark.slow
def test_an_intact_archive_opens_anywhere(archive, trials, tmp_path):
    tw.fit(trials, "rl1", draws=250).save(tmp_path)
    archive.copy(tmp_path / "posterior.nc")  # the manifest there is now of another fit
    with xr.open_datatree(archive) as tree:
        xr.testing.assert_equal(tree["posterior"].to_dataset(), tw.load(tmp_path).posterior)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"alpha": tw.positive(typical=0.5)}, "the link of alpha is log, and was logit"),
        ({"signal_name": "surprise"}, "the signal error, surprise was added or removed"),
        ({"signal_scale": -1}, "the signal error has different values"),
        ({"rate_scale": 0.5}, "a different log-likelihood"),
    ],
)
def test_a_changed_model_is_refused(archive, change, message):
    assert tw.load(archive, create_model()).model.name == "delta_rule"
    with pytest.raises(tw.TrialwiseError, match=message):
        tw.load(archive, create_model(**change))


def test_a_fit_keeps_its_priors_when_the_models_change(archive):
    fit = tw.load(archive, create_model(tw.unit(mean_prior=(2, 0.1), sd_prior=5)))
    assert fit.plan.prior_texts["mu_alpha"] == "normal(0, 4)"
    assert fit.plan.prior_texts["sigma_alpha"] == "half-normal(2.5)"


def test_a_changed_built_in_model_still_gives_the_saved_results(trials, tmp_path, monkeypatch):
    (fit := tw.fit(trials, "rl1", method="map")).save(tmp_path)
    monkeypatch.setitem(tw.MODELS, "rl1", replace(create_model(), name="rl1"))
    with pytest.warns(UserWarning, match="has changed since: it has no parameter start"):
        loaded = tw.load(tmp_path)
    assert loaded.participants.equals(fit.participants)
    with pytest.raises(tw.TrialwiseError, match="rl1 has changed since this fit"):
        _ = loaded.plan


def test_a_column_that_the_user_adds_is_no_change(archive, tmp_path):
    fit = tw.load(archive, create_model())
    fit.signals["squared_error"] = fit.signals["error"] ** 2
    fit.save(tmp_path)
    assert "squared_error" in tw.load(tmp_path, create_model()).signals


def test_participants_with_blank_estimates_are_no_change(trials, tmp_path):
    table = trials.table.assign(scored=trials.table["participant"] != "s1")
    fit = tw.fit(tw.read_trials(table), "rl1", method="map")
    assert fit.participants["alpha"].isna().sum() == 1
    fit.save(tmp_path)
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert tw.load(tmp_path).model is not None
