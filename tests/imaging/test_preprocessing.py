"""One synthetic participant from raw scans to a first-level map, and input validation."""

import json
import shutil

import heads
import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from brains import MOTION, save_image
from nilearn.glm.first_level import compute_regressor
from numpy.testing import assert_allclose

import trialwise as tw
from trialwise.imaging.bids_entities import RunName
from trialwise.imaging.grid import Grid
from trialwise.imaging.preprocessing.acquisition import read_acquisition, select_t1
from trialwise.imaging.preprocessing.derivatives import build_run_table
from trialwise.imaging.preprocessing.external_tools import open_tool_runner
from trialwise.imaging.preprocessing.normalisation import register_with_fallback
from trialwise.imaging.scans import find_scans

ACTIVATION_CENTRES, VOLUME_COUNT = [(-24, 6, 3)], 45
ONSETS = np.array([4, 17, 27, 42, 53, 68.0])
SAMPLE_TIMES = np.arange(0, 95, 0.05)
TIME_COURSE = compute_regressor(
    [ONSETS, np.ones(6), np.ones(6)], "spm", SAMPLE_TIMES, oversampling=1
)[0][:, 0]


@pytest.fixture(scope="module")
def preprocessed(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("raw"), np.random.default_rng(1)
    steps = rng.normal(size=(VOLUME_COUNT, 6)) * np.repeat([0.05, 0.001], 3)
    steps[0], steps[22] = 0, [1.5, -1, 2, 0.03, -0.02, 0.025]
    heads.save_t1(root / "sub-01/anat/sub-01_T1w.nii.gz", rng)
    run = root / "sub-01/func/sub-01_task-a_run-1_bold.nii.gz"
    heads.save_run(
        run,
        rng,
        steps.cumsum(axis=0),
        lambda t: 500 * np.interp(t, SAMPLE_TIMES, TIME_COURSE),
        ACTIVATION_CENTRES[0],
    )
    events = pd.DataFrame({"onset": ONSETS, "duration": 1, "trial_type": "flash"})
    events.to_csv(root / "sub-01/func/sub-01_task-a_run-1_events.tsv", sep="\t", index=False)
    run.with_name("sub-01_task-a_run-2_bold.nii.gz").write_bytes(run.read_bytes()[:500_000])
    shutil.copy(
        run.with_name("sub-01_task-a_run-1_bold.json"),
        run.with_name("sub-01_task-a_run-2_bold.json"),
    )
    (root / "sub-02/func").mkdir(parents=True)
    shutil.copy(run, root / "sub-02/func/sub-02_task-a_bold.nii.gz")
    before = {file: file.read_bytes() for file in root.rglob("*.*")}
    result = tw.preprocess(root, out=tmp_path_factory.mktemp("out"), workers=1)
    assert {file: file.read_bytes() for file in root.rglob("*.*")} == before
    return root, result, steps.cumsum(axis=0)


@pytest.mark.slow
def test_motion_is_recovered(preprocessed):
    _, result, motion = preprocessed
    confounds = pd.read_csv(next(result.folder.rglob("*timeseries.tsv")), sep="\t")
    assert (np.abs(confounds[MOTION] - motion) * np.repeat([1, 50], 3)).max().max() < 0.2


@pytest.mark.slow
def test_simulated_activation_keeps_its_location_and_timing(preprocessed, tmp_path):
    first_level = tw.first_level(preprocessed[1], out=tmp_path, confounds="none", high_pass=0)
    assert first_level.runs["smoothing"].tolist() == [0]
    effect = nib.load(tmp_path / first_level.maps["effect"][0])
    peak = np.unravel_index(np.nanargmax(effect.get_fdata()), effect.shape)
    assert (
        np.linalg.norm(nib.affines.apply_affine(effect.affine, peak) - ACTIVATION_CENTRES[0]) <= 3
    )

    (file,) = preprocessed[1].folder.rglob("*preproc_bold.nii.gz")
    start = json.loads(file.with_name(file.name.replace("nii.gz", "json")).read_text())["StartTime"]
    series, times = nib.load(file).get_fdata()[peak], np.arange(VOLUME_COUNT) * heads.TR + start
    delays = np.linspace(-1, 1, 41)
    correlations = [
        np.corrcoef(series, np.interp(times + delay, SAMPLE_TIMES, TIME_COURSE))[0, 1]
        for delay in delays
    ]
    assert abs(delays[np.argmax(correlations)]) <= 0.1
    assert max(correlations) > 0.98


@pytest.mark.slow
def test_invalid_scans_are_reported_and_skipped(preprocessed):
    errors = preprocessed[1].quality.set_index("image")["error"]
    assert "damaged" in errors["sub-01_task-a_run-2_bold.nii.gz"]
    assert errors.notna().tolist() == [False, True, True]
    page = (preprocessed[1].folder / "quality.html").read_text()
    assert (page.count("<img"), page.count("Left out."), str(preprocessed[0]) in page) == (
        3,
        2,
        False,
    )


@pytest.mark.slow
def test_only_listed_runs_reach_the_first_level(preprocessed, tmp_path):
    directory = shutil.copytree(preprocessed[1].folder, tmp_path / "out")
    (listed_run,) = directory.rglob("*preproc_bold.nii.gz")
    shutil.copy(listed_run, listed_run.with_name(listed_run.name.replace("run-1", "run-9")))
    assert [scan.path for scan in find_scans(directory, {})] == [listed_run]


def test_derivative_paths(tmp_path):
    image = save_image(tmp_path / "task-a_dir-AP_bold.nii", np.zeros((4, 5, 4, 12)), tr=2)
    (tmp_path / "times.csv").touch()
    (tmp_path / "runs.csv").write_text(
        f"participant,run,image,events\nA_01,2,{image.name},times.csv"
    )
    (row,) = build_run_table(find_scans(tmp_path / "runs.csv", {}), tmp_path / "out").itertuples()
    assert row.image.startswith("sub-A-01/func/sub-A-01_task-a_dir-AP_run-2_space-")
    assert (row.participant, row.events) == ("A_01", "../times.csv")
    assert RunName.from_path(tmp_path / row.image).is_compatible_with(RunName("A_01", "", "2"))


def test_t1_selection(tmp_path):
    scan = find_scans(save_image(tmp_path / "sub-1_ses-3_bold.nii", np.zeros((4, 5, 4, 12))), {})[0]
    parts = ["ses-10", "ses-2", "ses-3_acq-localizer"]
    assert select_t1(scan, [tmp_path / f"sub-1_{p}_T1w.nii" for p in parts]).name[6:11] == "ses-2"


@pytest.mark.slow
def test_preprocessed_input_is_rejected(preprocessed, cli, tmp_path):
    status, _, errors = cli("preprocess", preprocessed[1].folder, "--out", tmp_path)
    assert (status, "preprocessed or smoothed already" in errors) == (1, True)


def test_slice_times(tmp_path):
    file = save_image(tmp_path / "sub-1_bold.nii", np.zeros((4, 5, 4, 12)), tr=2)

    def read_slice_timing(order=None, **sidecar):
        (tmp_path / "sub-1_bold.json").write_text(json.dumps(sidecar))
        parsed = read_acquisition(find_scans(file, {})[0], None, order)
        return parsed.slice_axis, parsed.slice_times

    assert (
        read_slice_timing() == read_slice_timing("none", SliceTiming=[0, 0.5, 1, 1.5]) == (2, None)
    )
    assert read_slice_timing("interleaved") == (2, (0, 1, 0.5, 1.5))
    assert read_slice_timing("interleaved-even") == (2, (1, 0, 1.5, 0.5))
    slice_times = [0, 0.4, 0.8, 1.2, 1.6]
    assert read_slice_timing(SliceTiming=slice_times, SliceEncodingDirection="j-") == (
        1,
        tuple(slice_times[::-1]),
    )
    for invalid in (slice_times, [0, 500, 1000, 1500]):
        with pytest.raises(tw.DataError, match="needs 4 times"):
            read_slice_timing(SliceTiming=invalid)


def test_a_failed_registration_falls_back_to_the_next_method():
    def raise_data_error():
        raise tw.DataError("It crashed.")

    methods = {
        "first": lambda: 0.1,
        "second": raise_data_error,
        "third": lambda: 0.7,
        "fourth": lambda: 0.9,
    }
    assert register_with_fallback("It", methods, float, 0.5) == (0.7, "third", 0.7)
    with pytest.raises(tw.DataError, match=r"first scored 0.10; It crashed; third scored 0.70"):
        register_with_fallback("It", methods, float, 0.95)


@pytest.mark.slow
def test_a_write_error_is_not_a_data_error():
    with open_tool_runner() as runner:
        image_name = runner.write_volume("head.nii", Grid((8, 8, 8), np.eye(4)), np.ones((8, 8, 8)))
        (runner.directory / "result.nii").mkdir()
        methods = {
            "first": lambda: runner.run_niimath(image_name, "-add", 1, "result.nii"),
            "next": lambda: 1,
        }
        with pytest.raises(tw.TrialwiseError, match="niimath cannot write in"):
            register_with_fallback("It", methods, float, 0.5)


@pytest.mark.slow
def test_ants_affines_are_in_world_coordinates():
    expected = heads.create_rigid_transform(np.array([5, -3, 4, 0.06, 0, -0.05]))
    grids = [
        Grid((45, 55, 48), nib.affines.from_matvec(4 * np.eye(3), [-86, -114, -100])),
        Grid(
            (44, 48, 40),
            heads.create_rigid_transform(np.array([-90, -90, -115, 0.2, 0, 0]))
            @ np.diag([4.2, 4.6, 5, 1]),
        ),
    ]
    worlds = [
        heads.compute_world_coordinates(g.shape, m @ g.affine)
        for g, m in zip(grids, [np.eye(4), np.linalg.inv(expected)], strict=True)
    ]
    images = [
        (g, heads.simulate_head(w, [150, 600, 900, 700]))
        for g, w in zip(grids, worlds, strict=True)
    ]
    with open_tool_runner() as runner:
        actual = runner.register_with_ants("Rigid", *images)
    assert_allclose((actual - expected) * [50, 50, 50, 1], 0, atol=1)
