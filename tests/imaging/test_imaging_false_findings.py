"""Group-level defaults against outcome responses, skewed errors and missing-value codes."""

import brains
import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import trialwise as tw
from trialwise.imaging.second_level.outcome_conjunction import (
    AMBIGUOUS,
    PREDICTION_ERROR,
    classify_signal,
)
from trialwise.study.parts.maps import _describe_signal

PARTICIPANT_COUNT, TRIAL_COUNT, VOLUME_COUNT = 12, 40, 175
AFFINE = np.diag([2.0, 2, 2, 1])
SPHERES = {"outcome": (2, 2, 2, 2), "error": (18, 2, 2, 2)}


def save_image(path, values):
    image = nib.Nifti1Image(np.float32(values), AFFINE)
    nib.save(image, path)
    return path


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """One region codes the outcome and one the error. Both are weaker in patients."""
    directory, rng = tmp_path_factory.mktemp("scans"), np.random.default_rng(1)
    ids = [f"p{index:02}" for index in range(PARTICIPANT_COUNT)]
    participants = pd.DataFrame({"participant": ids, "group": ["control", "patient"] * 6})
    scans, tables = [], []
    for participant, group in participants.to_numpy():
        value = rng.uniform(0.1, 0.9, TRIAL_COUNT)
        outcome = 1.0 * (rng.random(TRIAL_COUNT) < value)
        onset = 4 + 8.0 * np.arange(TRIAL_COUNT)
        feedback = onset + rng.uniform(2.5, 5, TRIAL_COUNT)
        timing = {"participant": participant, "onset": onset, "rt": 0.8, "outcome_onset": feedback}
        signals = {"value": value, "outcome": outcome, "prediction_error": outcome - value}
        tables.append(pd.DataFrame(timing | signals))
        series = rng.normal(100, 0.3, (11, 3, 3, VOLUME_COUNT))
        amplitude = 3 if group == "control" else 1
        series[:3] += amplitude * brains.convolve_hrf(feedback, outcome, VOLUME_COUNT)
        series[-3:] += amplitude * brains.convolve_hrf(feedback, outcome - value, VOLUME_COUNT)
        scans.append(save_image(directory / f"sub-{participant}_bold.nii", series))
    return scans, pd.concat(tables), participants


def fit_first_level(study, directory, design, drop=()):
    scans, events, _ = study
    events = events.drop(columns=list(drop))
    return tw.first_level(
        scans, events=events, out=directory, design=design, tr=brains.TR, smoothing=0, workers=1
    )


@pytest.mark.slow
@pytest.mark.parametrize(("design", "contrast"), [("glm1", "pe"), ("glm2", "pe_pos")])
def test_only_a_prediction_error_is_labelled_as_one(study, tmp_path, design, contrast):
    first_level, participants = fit_first_level(study, tmp_path, design), study[2]
    expected = {"outcome": {AMBIGUOUS}, "error": {PREDICTION_ERROR}}
    regions = tw.regions(first_level, participants, contrast=contrast, areas=SPHERES)
    for table in (regions.means, regions.tests):
        assert table.groupby("region")["signal"].agg(set).to_dict() == expected
    result = tw.voxelwise(
        first_level, contrast=contrast, small_volumes=SPHERES, permutations=200, workers=1
    )
    assert result.small_volumes.groupby("volume")["signal"].agg(set).to_dict() == expected
    clusters = result.clusters.query("p_fwe <= 0.05").sort_values("x")
    assert clusters["signal"].tolist() == [AMBIGUOUS, PREDICTION_ERROR]
    assert "signal" not in tw.regions(first_level, contrast="value", areas=SPHERES).means


@pytest.mark.slow
def test_without_an_outcome_column_no_prediction_error_is_claimed(study, tmp_path):
    first_level = fit_first_level(study, tmp_path, "glm1", drop=["outcome"])
    assert any("cannot be adjusted for the outcome" in text for text in first_level.notices)
    means = tw.regions(first_level, contrast="pe", areas=SPHERES).means
    assert set(means["signal"]) == {AMBIGUOUS}


@pytest.mark.slow
def test_the_paper_presets_have_no_companion(study, tmp_path):
    first_level = fit_first_level(study, tmp_path, "glm1-paper")
    assert set(first_level.maps["contrast"]) == {"value", "pe"}
    assert "signal" not in tw.regions(first_level, contrast="pe", areas=SPHERES).means


def test_classification_requires_both_tests_and_the_same_sign():
    labels = classify_signal(
        [0.01, 0.01, 0.01, 0.01, 0.2], [0.01, 0.2, np.nan, 0.01, 0.01], np.arange(5) != 3
    )
    assert labels.tolist() == [PREDICTION_ERROR, AMBIGUOUS, AMBIGUOUS, AMBIGUOUS, ""]


@pytest.mark.slow
@pytest.mark.parametrize("skewness", [0, -1])
def test_skewed_errors_do_not_inflate_false_positives(tmp_path, skewness):
    maps = stats.pearson3.rvs(skewness, size=(500, 5, 5, 30), random_state=1)
    spheres = {f"sphere {index}": (4 + 10 * index, 4, 4, 4) for index in range(100)}
    images = save_image(tmp_path / "maps.nii", maps)
    result = tw.voxelwise(images, small_volumes=spheres, permutations=100, workers=1)
    assert result.settings["skewness"] == pytest.approx(skewness, rel=0.2)
    assert (result.small_volumes.groupby("volume")["peak_p_fwe"].min() <= 0.05).mean() <= 0.1


@pytest.mark.parametrize("column", ["age", "Age (years)"])
def test_missing_value_code_in_a_covariate_is_rejected(tmp_path, column):
    rng = np.random.default_rng(1)
    images = save_image(tmp_path / "maps.nii", rng.normal(size=(3, 3, 3, 20)))
    table = pd.DataFrame({column: [-1, *range(20, 77, 3)], "score": rng.normal(size=20)})
    areas, formula = {"centre": SPHERES["outcome"]}, f"score + `{column}`"
    with pytest.raises(tw.DataError, match="= -1, which looks like a code"):
        tw.regions(images, table, formula=formula, areas=areas)
    with pytest.raises(tw.DataError, match="= -1, which looks like a code"):
        tw.voxelwise(images, table, formula=formula)
    assert len(tw.regions(images, table, formula=formula, areas=areas, confirm=column).tests) == 1
    assert len(tw.regions(images, table, formula="score", areas=areas).tests) == 1


@pytest.mark.slow
def test_the_report_says_which_differences_are_specific(study, tmp_path):
    first_level = fit_first_level(study, tmp_path, "glm1")
    tests = tw.regions(first_level, study[2], contrast="pe", areas=SPHERES).tests
    native = tests.query("scale == 'native'").set_index("region")
    assert "do not tell them apart" in _describe_signal(native.loc[["outcome"]])
    assert "indicates prediction-error coding" not in _describe_signal(native.loc[["outcome"]])
    assert _describe_signal(native.loc[["error"]]).endswith("indicates prediction-error coding.")
