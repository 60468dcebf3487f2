"""BIDS file names, sidecars and events, and first-level models with degenerate inputs."""

import json
import unicodedata
from pathlib import Path

import brains
import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from brains import TR, save_image
from numpy.testing import assert_allclose

import trialwise as tw
from trialwise.imaging.bids_entities import RunName
from trialwise.imaging.preprocessing.acquisition import read_acquisition, select_t1
from trialwise.imaging.preprocessing.derivatives import build_run_table, get_output_location
from trialwise.imaging.scans import find_scans

VOLUME_COUNT = 60
EVENTS = pd.DataFrame({"onset": np.arange(10) * 10.0, "duration": 1.5, "trial_type": "a"})


def add_run(root, name, events=EVENTS, amplitude=50, **sidecar):
    """A preprocessed run that responds to its events."""
    time_course = amplitude * brains.convolve_hrf(
        events["onset"], np.ones(len(events)), VOLUME_COUNT
    )
    scan = 1000 + time_course + np.random.default_rng(0).normal(size=(3, 3, 3, VOLUME_COUNT))
    directory = root / name.split("_")[0] / "func"
    file = save_image(directory / f"{name}_desc-preproc_bold.nii", scan, tr=TR)
    file.with_suffix(".json").write_text(json.dumps(sidecar))
    events.to_csv(directory / f"{name}_events.tsv", sep="\t", index=False, na_rep="n/a")
    return file


def run_first_level(root, *fits, **options):
    return tw.first_level(root, *fits, out=root / "out", workers=1, **options)


def create_scans(root, *names):
    return [
        save_image(root / f"sub-1_{name}_bold.nii", np.zeros((2, 2, 4, 12)), tr=2) for name in names
    ]


def test_each_direction_is_a_run_with_separate_events(tmp_path):
    add_run(tmp_path, "sub-1_task-a_dir-AP_run-1", amplitude=20)
    add_run(tmp_path, "sub-1_task-a_dir-PA_run-1", EVENTS.assign(onset=EVENTS["onset"] + 5), 60)
    result = run_first_level(tmp_path)
    assert result.runs["direction"].tolist() == ["AP", "PA"]
    (effect,) = result.maps["effect"]
    assert_allclose(nib.load(result.folder / effect).get_fdata(), 4, rtol=0.08)
    tw.fmri_events(tmp_path).save(tmp_path / "export", ["fsl"])
    assert np.loadtxt(tmp_path / "export/fsl/sub-1_dir-PA_run-1_a.txt")[0, 0] == 5


def test_preprocessed_directions_remain_distinct(tmp_path):
    raw = find_scans(create_scans(tmp_path, "task-x_dir-AP", "task-x_dir-PA"), {}, raw=True)
    runs = build_run_table(raw, tmp_path)
    for name in runs["image"]:
        save_image(tmp_path / name, np.zeros((2, 2, 2, 12)))
    runs.to_csv(tmp_path / "runs.csv", index=False)
    listed_scans = find_scans(tmp_path / "runs.csv", {})
    assert [scan.name for scan in listed_scans] == [
        RunName("sub-1", direction=d) for d in ("AP", "PA")
    ]


@pytest.mark.slow
def test_trials_are_joined_in_the_order_of_the_runs(tmp_path):
    trial_table = tw.simulate(tw.TwoStep(trials=30), "hybrid", 2, seed=1).trials.table
    columns = ["participant", "trial", "choice1", "state", "choice2", "reward"]
    fit = tw.fit(tw.read_trials(trial_table[columns]), "hybrid", method="pooled")
    design = {"own_means": False, "events": {"b": {"onset": "onset", "modulators": {"t": "trial"}}}}
    events = EVENTS.drop(columns="trial_type")
    for name in ("dir-AP_run-1", "dir-PA_run-2", "dir-AP_run-3"):
        add_run(tmp_path, f"sub-s1_{name}", events)
    runs = tw.fmri_events(tmp_path, fit, design=design).runs
    assert {name.run: run_events["t"].min() for name, run_events in runs.items()} == {
        "1": 1,
        "2": 11,
        "3": 21,
    }

    with pytest.raises(tw.DataError, match="would serve several runs"):
        run_first_level(
            tmp_path, fit, design=design, events=pd.concat([events] * 3).assign(onset=range(30))
        )
    (last,) = tmp_path.rglob("*run-3_events.tsv")
    last.rename(last.with_name(last.name.replace("run-3", "run-2")))
    with pytest.raises(tw.DataError, match="whether sub-s1, run 2, direction AP came before"):
        tw.fmri_events(tmp_path, fit, design=design)


def test_design_matrices_are_in_natural_run_order(tmp_path):
    for run in (2, 10):
        add_run(tmp_path, f"sub-1_run-{run}", EVENTS.assign(trial_type=f"in{run}"))
    assert "in10" in run_first_level(tmp_path).design_matrix(run=2)


def test_entities_select_among_variants_of_a_run(tmp_path):
    magnitude, _ = create_scans(tmp_path / "a", "part-mag", "part-phase")
    assert [scan.path for scan in find_scans(tmp_path / "a", {})] == [magnitude]
    uncorrected, _ = files = create_scans(tmp_path / "b", "task-x", "task-x_rec-moco")
    with pytest.raises(tw.DataError, match="--entity rec=none"):
        find_scans(files, {})
    assert [scan.path for scan in find_scans(files, {"rec": "none"})] == [uncorrected]
    files = create_scans(tmp_path / "c", *(f"task-x_ce-y_dir-AP_run-1_echo-{k}" for k in (1, 2)))
    with pytest.raises(tw.DataError, match="--entity echo=1"):
        find_scans(files, {})
    (scan,) = find_scans(files, {"echo": "2"})
    assert get_output_location(scan) == ("sub-1/func", files[1].name.removesuffix("_bold.nii"))
    t1_entities = ["ce-gad_run-1", "run-1_part-imag", "run-1_part-mag"]
    assert (
        "part-mag" in select_t1(scan, [Path(f"sub-1_{name}_T1w.nii") for name in t1_entities]).name
    )


def test_events_match_the_selected_entities(tmp_path):
    add_run(tmp_path, "sub-1_task-a")
    add_run(tmp_path, "sub-1_task-a_rec-moco", EVENTS.assign(trial_type="b"))
    for version, contrast in (("none", "a"), ("moco", "b")):
        planned = run_first_level(tmp_path, entities={"rec": version}, dry_run=True)
        assert list(planned.settings["contrasts"]) == [contrast]


def test_confounds_come_from_the_file_that_is_listed(tmp_path):
    scan, rng = add_run(tmp_path, "sub-1"), np.random.default_rng(0)
    for directory in (scan.parent, tmp_path):
        table = brains.simulate_confounds(rng, VOLUME_COUNT)
        table.to_csv(
            file := directory / "sub-1_desc-confounds_timeseries.tsv", sep="\t", index=False
        )
    runs = pd.DataFrame({"participant": [1], "image": scan, "motion": file})
    runs.to_csv(tmp_path / "runs.csv", index=False)
    result = tw.first_level(tmp_path / "runs.csv", out=tmp_path / "out", confounds="wm_csf")
    assert_allclose(result.design_matrix()["csf"], table["csf"] - table["csf"].mean(), atol=1e-9)


def test_sidecars_are_inherited(tmp_path):
    (file,) = create_scans(tmp_path / "sub-1/ses-2/func", "ses-2_task-x_acq-y")
    sidecars = {
        "bold.json": {"a": 1, "b": 1, "c": 1},
        "task-x_bold.json": {"b": 2, "c": 2},
        "sub-1/sub-1_task-x_bold.json": {"c": 3},
        "task-x_acq-z_bold.json": {"a": 0},
        "task-x_cbv.json": {"a": 0},
    }
    for name, values in sidecars.items():
        (tmp_path / name).write_text(json.dumps(values), "utf-8-sig")
    assert find_scans(file, {})[0].sidecar == {"a": 1, "b": 2, "c": 3}


def test_events_are_inherited(tmp_path):
    for run in (1, 2):
        add_run(tmp_path, f"sub-1_task-a_run-{run}")
    first, second = sorted(tmp_path.rglob("*events.tsv"))
    first.rename(tmp_path / "sub-1/sub-1_task-a_events.tsv")
    second.unlink()
    result = run_first_level(tmp_path)
    pd.testing.assert_frame_equal(result.design_matrix(run=1), result.design_matrix(run=2))
    with pytest.raises(tw.DataError, match="would serve several runs"):
        run_first_level(tmp_path, events=EVENTS.assign(participant=1))


def test_non_fmri_events_are_ignored(tmp_path):
    add_run(tmp_path, "sub-1_task-a")
    (tmp_path / "sub-1/beh").mkdir()
    EVENTS.assign(trial_type="practice").to_csv(tmp_path / "sub-1/beh/sub-1_task-a_events.tsv")
    assert list(run_first_level(tmp_path, dry_run=True).settings["contrasts"]) == ["a"]


@pytest.mark.parametrize("sidecar", [{"DelayTime": 1.5}, {"SliceTiming": [0, 0.5, 0.25]}])
def test_a_sparse_scan_is_sampled_while_it_is_acquired(tmp_path, sidecar):
    add_run(tmp_path / "sparse", "sub-1", **sidecar)
    add_run(tmp_path / "stated", "sub-1", StartTime=0.25)
    sparse, explicit = (
        run_first_level(tmp_path / name).design_matrix() for name in ("sparse", "stated")
    )
    pd.testing.assert_frame_equal(sparse, explicit)


def test_timing_of_raw_sparse_and_corrected_runs(tmp_path):
    (file,) = create_scans(tmp_path, "task-x")

    def describe_acquisition(order, **sidecar):
        file.with_suffix(".json").write_text(json.dumps(sidecar))
        timing = read_acquisition(find_scans(file, {})[0], None, order)
        return timing.slice_times, timing.start_time, timing.is_output_corrected

    assert describe_acquisition("ascending", DelayTime=1) == ((0, 0.25, 0.5, 0.75), 0.375, True)
    assert describe_acquisition(None, DelayTime=1) == (None, 0.5, False)
    assert describe_acquisition("ascending", SliceTimingCorrected=True, StartTime=0) == (
        None,
        0,
        True,
    )
    with pytest.raises(tw.DataError, match="VolumeTiming"):
        describe_acquisition(None, VolumeTiming=[k**2 for k in range(12)])


@pytest.mark.parametrize(
    ("changes", "options", "pattern"),
    [
        ({"trial_type": "missed"}, {}, "Every trial was missed"),
        ({"gain": np.nan}, {"modulators": ["gain"]}, "gain has no value"),
        ({"gain": 1}, {"modulators": ["gain"]}, "Nobody has a map"),
        ({"duration": 150}, {}, "goes on until 240 s"),
        ({"trial_type": [1, 2] * 5}, {"contrasts": {"d": "1 - 2"}}, "They are `1`, `2`"),
    ],
)
def test_invalid_events_are_rejected(tmp_path, changes, options, pattern):
    add_run(tmp_path, "sub-1", EVENTS.assign(**changes))
    with pytest.raises(tw.TrialwiseError, match=pattern):
        run_first_level(tmp_path, **options)


def test_accents_and_brackets_in_paths(tmp_path):
    """macOS stores file names in Unicode NFD, whereas tables use NFC."""
    root = tmp_path / "数据 [old]"
    add_run(root, unicodedata.normalize("NFD", "sub-Zoë"))
    result = tw.first_level(
        root / "sub-*/func/*.nii", events=EVENTS.assign(participant="Zoë"), out=root / "é"
    )
    assert (result.folder / result.maps["effect"][0]).is_file()
    assert not RunName("Zoë").is_compatible_with(RunName("Zoe"))


@pytest.mark.slow
def test_concurrent_calls_cannot_share_an_output_directory(tmp_path):
    add_run(tmp_path, "sub-1")
    errors = []

    def start_concurrent_run(activity, _):
        if activity.startswith("Fitting"):
            with pytest.raises(tw.TrialwiseError, match="Another run is writing") as error:
                run_first_level(tmp_path, smoothing=0)
            errors.append(error)

    assert len(run_first_level(tmp_path, progress=start_concurrent_run).maps) == 1
    assert errors
    assert len(run_first_level(tmp_path, smoothing=0).maps) == 1
