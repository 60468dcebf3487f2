"""First-level defaults that keep confounded responses from loading on a parametric modulator."""

import brains
import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import trialwise as tw
from trialwise.imaging.first_level.regressors import build_task_regressors

TRIAL_COUNT, VOLUME_COUNT = 60, 260


def estimate_effects(directory, design, mean_rt=0.8):
    """By contrast and simulated response, in noise-free scans. A true effect is 1."""
    rng = np.random.default_rng(1)
    value = rng.uniform(0.2, 0.8, TRIAL_COUNT)
    outcome = 1.0 * (rng.random(TRIAL_COUNT) < value)
    rt = mean_rt * np.exp(0.5 - value) * rng.lognormal(0, 0.2, TRIAL_COUNT)
    onset = 4 + 8 * np.arange(TRIAL_COUNT) + rng.uniform(0, 1.5, TRIAL_COUNT)
    feedback = onset + rt + rng.uniform(1.5, 3.5, TRIAL_COUNT)
    events = pd.DataFrame({"onset": onset, "rt": rt, "outcome_onset": feedback}).assign(
        value=value, outcome=outcome, prediction_error=outcome - value
    )
    responses = {
        "fixed decision": brains.convolve_hrf(onset, np.ones(TRIAL_COUNT), VOLUME_COUNT, 0.8),
        "fixed value": brains.convolve_hrf(onset, value - value.mean(), VOLUME_COUNT, 0.8),
        "late value": brains.convolve_hrf(onset + 1, value - value.mean(), VOLUME_COUNT, 0.8),
        "outcome": brains.convolve_hrf(feedback, outcome, VOLUME_COUNT),
        "error": brains.convolve_hrf(feedback, outcome - value, VOLUME_COUNT),
    }
    series = 100 + np.array(list(responses.values()))[:, None, None]
    scan = brains.save_image(directory / "sub-1_bold.nii", series, tr=brains.TR)
    output_directory = directory / f"first-{len(list(directory.iterdir()))}"
    result = tw.first_level(
        scan, events=events, out=output_directory, design=design, smoothing=0, workers=1
    )
    maps = result.maps.query("scale == 'native'").set_index("contrast")["effect"]
    effects = {name: nib.load(result.folder / f).get_fdata().ravel() for name, f in maps.items()}
    return pd.DataFrame(effects, index=list(responses))


@pytest.mark.slow
@pytest.mark.parametrize(("design", "error"), [("glm1", "pe"), ("glm2", "pe_pos")])
def test_confounded_responses_do_not_load_on_a_modulator(tmp_path, design, error):
    default, paper = (estimate_effects(tmp_path, name) for name in (design, f"{design}-paper"))
    companions = [f"{name}_outcome_adjusted" for name in paper if name != "value"]
    assert list(default) == [*paper, *companions]  # nuisance regressors get no contrast
    cell = "fixed decision", "value"
    assert abs(default.loc[cell]) < 0.05 < 0.2 < abs(paper.loc[cell])
    with_outcome = {"preset": design, "events": {"outcome": {"covariates": {"outcome": "outcome"}}}}
    adjusted = estimate_effects(tmp_path, with_outcome)
    assert abs(adjusted.loc["outcome", error]) < 0.05 < 0.2 < default.loc["outcome", error]
    assert_allclose(default[f"{error}_outcome_adjusted"], adjusted[error], atol=1e-4)
    for effects in (default, adjusted):
        assert effects.loc["error", error] == pytest.approx(1, abs=0.1)


def test_derivatives_reduce_bias_from_a_late_value_response(tmp_path):
    """The bias is large only where the prediction error is adjusted for the outcome."""
    design = {"preset": "glm1", "events": {"outcome": {"covariates": {"outcome": "outcome"}}}}
    default, without_derivatives = (
        estimate_effects(tmp_path, design | {"derivatives": flag}).loc["late value", "pe"]
        for flag in (True, False)
    )
    assert abs(default) < 0.6 * abs(without_derivatives)


def test_derivatives_match_finite_differences():
    rng = np.random.default_rng(0)
    onsets, amplitudes = 4 + 9.0 * np.arange(20), rng.normal(size=20)
    events = pd.DataFrame({"onset": onsets, "duration": 1.5, "trial_type": "cue", "x": amplitudes})
    columns = build_task_regressors(events, 100, brains.TR, tw.Design(derivatives=True))
    early, late = (brains.convolve_hrf(onsets + shift, amplitudes, 100) for shift in (-0.2, 0.2))
    assert np.corrcoef(columns["nuisance_derivative_x"], early - late)[0, 1] > 0.995


@pytest.mark.slow
def test_response_time_does_not_bias_the_value_effect(tmp_path):
    default, paper = (
        estimate_effects(tmp_path, design, 1.1).loc["fixed value", "value"]
        / estimate_effects(tmp_path, design, 0.7).loc["fixed value", "value"]
        for design in ("glm1", "glm1-paper")
    )
    assert paper < 0.75
    assert default == pytest.approx(1, abs=0.07)


def test_fallback_start_is_in_neutral_outcome_units():
    trials = tw.simulate(tw.Reversal(trials=15), "rl1", 4, seed=1).trials
    model = tw.MODELS["rl1"].free("start")
    for condition, sign in (("reward", 1), ("avoidance", -1)):
        fit = tw.fit(trials.select(condition=condition), model, method="map", starts=2)
        for parameters in ("individual", "common"):
            signals = tw.fmri_signals(fit, parameters=parameters)
            first_values = signals.groupby(["condition", "participant"])["value"].first()
            start = fit.participants["start"]
            expected = start if parameters == "individual" else start.median()
            assert_allclose(first_values[condition], expected)
            assert_allclose(first_values["neutral"], sign * expected)


@pytest.mark.slow
def test_groups_are_not_compared_on_estimates_shrunk_across_them(tmp_path):
    rng, ids = np.random.default_rng(1), pd.Index([f"p{k}" for k in range(10)], name="participant")
    groups = pd.DataFrame({"group": np.repeat(["control", "patient"], 5)}, ids)
    parameters = pd.DataFrame({"alpha": np.repeat([0.8, 0.1], 5), "beta": 8.0}, ids)
    task = tw.Reversal(trials=40, sessions=8, conditions=("reward",))
    table = tw.simulate(task, "rl1", parameters=parameters, seed=1).trials.table
    trials = tw.read_trials(table, groups)
    scanned = table[table["session"] == table["session"].iloc[0]]
    events = pd.concat(
        brains.add_onsets(rows, rng).assign(participant=participant, session=1)
        for participant, rows in scanned.groupby("participant")
    )
    scans = [
        brains.save_image(
            tmp_path / f"sub-{name}_ses-1_bold.nii", rng.normal(100, 1, (2, 2, 2, 170)), tr=2
        )
        for name in ids
    ]
    options = {"contrast": "value_reward", "areas": {"all": (26, -30, -22)}}
    for by in (None, "group"):
        fit = tw.fit(trials, "rl1", by=by, method="em")
        first_level = tw.first_level(scans, fit, events=events, out=tmp_path / str(by), workers=1)
        if by is None:
            with pytest.raises(tw.DataError, match=r"differ in alpha.*--by group"):
                tw.regions(first_level, groups, **options)
            with pytest.raises(tw.DataError, match=r"differ in alpha.*--by group"):
                tw.voxelwise(first_level, groups, contrast="value_reward", formula="group")
        assert len(tw.regions(first_level, groups, adjust=by is not None, **options).tests) == 2
