"""From fits and onsets to maps, on synthetic scans in fMRIPrep's layout."""

import json
import shutil

import brains
import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from brains import BRAIN, TR, create_blob, save_image
from numpy.testing import assert_allclose
from scipy import io, linalg, ndimage, signal, stats

import trialwise as tw
from trialwise.imaging.first_level import glm, regressors

REWARD_PEAK, AVOIDANCE_PEAK = (-10, 10, 2), (10, -14, -2)
VOLUME_COUNT, PARTICIPANT_COUNT = 190, 12


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Reward errors activate REWARD_PEAK, more in patients; avoidance errors AVOIDANCE_PEAK."""
    root, rng = tmp_path_factory.mktemp("bids"), np.random.default_rng(1)
    simulation = tw.simulate(tw.Reversal(trials=15), "rl2", PARTICIPANT_COUNT, seed=1)
    table = simulation.trials.table.astype({"participant": "str"})
    table.loc[[3, 50, 200], "choice"] = np.nan
    groups = pd.DataFrame(
        {"group": np.repeat(["control", "patient"], 6)}, simulation.parameters.index
    )
    trials = tw.read_trials(table, groups)
    true_signals = tw.signals(trials, "rl2", simulation.parameters)
    for (participant, run), participant_rows in true_signals.groupby(["participant", "session"]):
        events = brains.add_onsets(participant_rows, rng)
        reward, avoidance, neutral = (
            brains.convolve_hrf(
                events["outcome_onset"],
                participant_rows["prediction_error"] * (participant_rows["condition"] == name),
                VOLUME_COUNT,
            )
            for name in ("reward", "avoidance", "neutral")
        )
        amplitude = 90 if groups["group"][participant] == "patient" else 40
        activation = (
            amplitude * create_blob(REWARD_PEAK)[..., None] * reward
            + 60 * create_blob(AVOIDANCE_PEAK)[..., None] * avoidance
        )
        # The visual cortex responds to every picture; the contrast with neutral must cancel this.
        activation += 80 * create_blob((2, -22, 10))[..., None] * (reward - avoidance + neutral)
        scan = brains.simulate_scan(rng, VOLUME_COUNT, activation)
        brains.save_fmriprep_run(
            root, participant, run, events, scan, brains.simulate_confounds(rng, VOLUME_COUNT)
        )
    fits = {
        "reward": tw.fit(trials.select(condition="reward"), "rl2", method="em"),
        "avoidance": tw.fit(trials.select(condition="avoidance"), "rl3", method="em"),
    }
    return root, trials, fits, groups


@pytest.fixture(scope="module")
def baseline_result(study, tmp_path_factory):
    return tw.first_level(study[0], study[2], out=tmp_path_factory.mktemp("first"), workers=1)


@pytest.fixture
def single_dataset(study, tmp_path):
    """A modifiable copy of the first participant's files."""
    for part in ("sub-s01", "derivatives/fmriprep/sub-s01"):
        shutil.copytree(study[0] / part, tmp_path / "bids" / part)
    return tmp_path / "bids"


def read_map(result, contrast="reward", scale="native", kind="effect"):
    row = result.maps.query("contrast == @contrast and scale == @scale").iloc[0]
    return nib.load(result.folder / row[kind]).get_fdata()


def edit_table(root, pattern, change):
    (file,) = root.glob(f"**/*{pattern}.tsv")
    change(pd.read_csv(file, sep="\t")).to_csv(file, sep="\t", index=False, na_rep="n/a")


@pytest.mark.slow
def test_simulated_activations_and_group_difference_are_detected(study, baseline_result):
    for contrast, peak, formula in [
        ("reward", REWARD_PEAK, None),
        ("avoidance", AVOIDANCE_PEAK, None),
        ("reward", REWARD_PEAK, "group"),
    ]:
        result = tw.voxelwise(
            baseline_result,
            study[3],
            contrast=contrast,
            formula=formula,
            forming_p=0.005,
            permutations=500,
        )
        assert (result.clusters["p_fwe"] < 0.05).sum() == 1
        # Between-participant SD scales with the signal, so t is flat: locate the effect's peak.
        maps = next(iter(result.volumes.values()))
        peak_index = np.where(maps["significant"] > 0, maps["effect"], 0).argmax()
        assert brains.WORLD.reshape(-1, 3)[peak_index].tolist() == list(peak)
    areas = {"reward": REWARD_PEAK, "visual": (2, -22, 10, 5)}
    tests = tw.regions(baseline_result, study[3], contrast="reward", areas=areas).tests
    assert set(tests.query("p_corrected < 0.05")[["scale", "region"]].itertuples(index=False)) == {
        ("native", "reward"),
        ("z", "reward"),
    }


@pytest.mark.slow
def test_signals_come_from_each_conditions_fit(study):
    _, trials, fits, _ = study
    actual = tw.fmri_signals(fits).set_index("condition")
    for condition, fit_name in [
        ("reward", "reward"),
        ("avoidance", "avoidance"),
        ("neutral", "reward"),
    ]:
        fit = fits[fit_name]
        expected = tw.signals(trials.select(condition=condition), fit.model, fit.participants)
        assert_allclose(actual.loc[condition, "prediction_error"], expected["prediction_error"])
    neutral = trials.select(condition="neutral")
    other = tw.fmri_signals(fits | {"neutral": fits["avoidance"]}).query("condition == 'neutral'")
    fallback_parameters = fits["avoidance"].participants
    fallback_parameters = fallback_parameters.assign(start=-fallback_parameters.get("start", 0))
    assert_allclose(other["value"], tw.signals(neutral, "rl3", fallback_parameters)["value"])

    estimates = fits["reward"].participants.filter(["alpha_pos", "alpha_neg", "beta", "start"])
    for parameters, by in (("group", study[3]["group"]), ("common", np.zeros(PARTICIPANT_COUNT))):
        shared = tw.fmri_signals(fits, parameters=parameters).query("condition == 'neutral'")
        expected = tw.signals(neutral, "rl2", estimates.groupby(by).transform("median"))
        assert_allclose(shared["value"], expected["value"])


@pytest.mark.slow
def test_neutral_errors_are_invariant_to_outcome_scale(study):
    table = study[1].table.astype({"participant": "str"})
    points = table.assign(
        outcome=table["outcome"] * np.where(table["condition"] == "neutral", 1, 50)
    )
    fit = tw.fit(
        tw.read_trials(
            points.filter(["participant", "session", "trial", "condition", "choice", "outcome"])
        ),
        tw.MODELS["rl1"].fix(start=0),
        method="pooled",
    )
    assert tw.fmri_signals(fit).groupby("condition")["prediction_error"].max()["neutral"] == 1


@pytest.mark.parametrize("rho", [0, 0.3, 0.7])
def test_ar1_prewhitening_is_exact_and_unbiased(rho):
    rng = np.random.default_rng(0)
    task = np.sin(np.arange(150) / 4) + 0.3 * rng.normal(size=150)
    matrix = np.column_stack(
        [
            task,
            rng.normal(size=(150, 8)).cumsum(axis=0),
            regressors.compute_dct_basis(150, 2, 128),
            np.ones(150),
        ]
    )
    noise = signal.lfilter([1], [1, -rho], rng.normal(size=(250, 8000)), axis=0)[100:]
    noise = (noise - noise.mean(axis=0)).astype(np.float32)
    actual = glm.fit_glm(noise, matrix, np.eye(matrix.shape[1])[:1], "ar1")
    t = (actual.effect / np.sqrt(actual.variance))[0]
    assert 0.04 < np.mean(np.abs(t) > stats.t.isf(0.025, actual.df)) < 0.065
    candidates = [
        sm.GLS(noise[:, 0].astype(float), matrix, linalg.toeplitz(r ** np.arange(150))).fit()
        for r in np.arange(-25, 26) / 100 + rho
    ]
    differences = [
        abs(fit.tvalues[0] - t[0]) + abs(fit.params[0] - actual.effect[0, 0]) for fit in candidates
    ]
    assert min(differences) < 1e-5


@pytest.mark.slow
def test_maps_match_a_reference_ols_fit(study, single_dataset, tmp_path):
    """Smoothing, scaling, the mean over runs, and z-normalising by refitting."""
    for design in ("glm2", "glm1-paper"):
        result = tw.first_level(
            single_dataset, study[2], out=tmp_path / design, design=design, noise="ols"
        )
        name, weights = next(iter(result.settings["contrasts"].items()))
        normalised = list(
            tw.fmri_events(single_dataset, study[2], design=design, scale="z").runs.values()
        )
        effects = {"native": [], "z": []}
        for k, file in enumerate(sorted(single_dataset.glob("**/*MNI*bold.nii.gz"))):
            sd = 8 / 4 / np.sqrt(8 * np.log(2))
            values = ndimage.gaussian_filter(nib.load(file).get_fdata(), (sd, sd, sd, 0))[BRAIN].T
            native = result.design_matrix(run=k + 1)
            z = native.assign(
                **regressors.build_task_regressors(normalised[k], VOLUME_COUNT, TR, tw.Design())
            )
            for scale, matrix in (("native", native), ("z", z)):
                betas = pd.DataFrame(
                    np.linalg.lstsq(matrix, 100 * values / values.mean())[0], matrix.columns
                )
                effects[scale].append(
                    sum(weight * betas.loc[term] for term, weight in weights.items())
                )
        for scale, runs in effects.items():
            assert_allclose(read_map(result, name, scale)[BRAIN], np.mean(runs, axis=0), atol=2e-4)
        assert pd.concat(normalised)["value_reward"].std() == pytest.approx(1, abs=0.03)


@pytest.mark.slow
def test_mean_response_to_a_condition_is_not_a_modulator_effect(study, single_dataset, tmp_path):
    for file in single_dataset.glob("**/*MNI*bold.nii.gz"):
        events = pd.read_csv(
            next(single_dataset.glob(f"**/{file.name.split('_space')[0]}_events.tsv")), sep="\t"
        )
        time_course = brains.convolve_hrf(
            events["outcome_onset"], 1.0 * (events["trial_type"] == "reward"), VOLUME_COUNT
        )
        save_image(
            file,
            brains.simulate_scan(np.random.default_rng(0), VOLUME_COUNT, 50 * time_course),
            tr=TR,
        )
    default_effect, paper = (
        np.nanmean(
            read_map(
                tw.first_level(single_dataset, study[2], out=tmp_path / name, design=name),
                "reward_pos",
            )
        )
        for name in ("glm2", "glm2-paper")
    )
    assert abs(default_effect) < 0.1 * paper


def test_constant_modulator_is_inestimable_rather_than_zero(tmp_path):
    rng = np.random.default_rng(0)
    for participant, run in [(1, 1), (1, 2), (2, 1)]:
        gain = rng.normal(size=20) if run == 2 else np.full(20, 0.7)
        events = pd.DataFrame(
            {"onset": np.arange(20) * 9.5, "duration": 1.5, "trial_type": "win", "gain": gain}
        )
        events.to_csv(tmp_path / f"sub-{participant}_run-{run}_events.tsv", sep="\t", index=False)
        time_course = 30 * brains.convolve_hrf(events["onset"], gain, 100)
        save_image(
            tmp_path / f"sub-{participant}_run-{run}_bold.nii",
            brains.simulate_scan(rng, 100, time_course),
            tr=TR,
        )
    for own_means in (True, False):
        design = tw.Design(modulators=["gain"], own_means=own_means, smoothing=0)
        result = tw.first_level(
            tmp_path / "*bold.nii", out=tmp_path / "out", design=design, workers=1
        )
        assert np.nanmean(read_map(result, "gain")) == pytest.approx(3, rel=0.12)
        assert set(result.maps["participant"]) == {"sub-1"}
        assert any("No run can estimate gain for sub-2" in notice for notice in result.notices)
        assert np.isinf(result.collinearity.query("regressor == 'gain'")["vif"]).tolist() == [
            True,
            False,
            True,
        ]


def test_variance_inflation():
    from statsmodels.stats.outliers_influence import variance_inflation_factor

    matrix = np.random.default_rng(0).normal(3, 1, (40, 4)).cumsum(axis=1)
    matrix[:, 3] = 1
    expected = [variance_inflation_factor(matrix, k) for k in range(3)]
    assert_allclose(regressors.compute_vif(matrix)[:3], expected)


@pytest.mark.slow
def test_confound_strategies_and_motion(study, single_dataset, tmp_path):
    edit_table(
        single_dataset,
        "run-1_desc-confounds_timeseries",
        lambda t: t.assign(
            framewise_displacement=t["framewise_displacement"].mask(t.index == 40, 2)
        ),
    )
    edit_table(
        single_dataset,
        "run-2_desc-confounds_timeseries",
        lambda t: brains.simulate_confounds(np.random.default_rng(0), VOLUME_COUNT, 0.2),
    )
    result = tw.first_level(
        single_dataset,
        study[2],
        out=tmp_path / "out",
        confounds=["motion24", "compcor", "wm_csf", "scrub"],
    )
    matrix = result.design_matrix()
    assert list(matrix.filter(like="volume_")) == ["volume_1", "volume_41"]
    assert [
        matrix.filter(regex=name).shape[1] for name in ("trans|rot", "a_comp", "csf|white")
    ] == [24, 6, 2]
    assert np.isfinite(read_map(result)[BRAIN]).all()
    assert result.runs["excluded"].str.contains("framewise").tolist() == [False, True]
    expected = pd.read_csv(next(single_dataset.glob("**/*run-2*timeseries.tsv")), sep="\t")[
        "framewise_displacement"
    ]
    assert result.runs["mean_fd"][1] == pytest.approx(expected.mean())


@pytest.mark.slow
def test_run_table_with_spm_and_fsl_motion_files(study, baseline_result, single_dataset, tmp_path):
    """Also covers a reoriented run and a single table of onsets."""
    rows, timings = [], []
    for run, file in enumerate(sorted(single_dataset.glob("**/*MNI*bold.nii.gz")), start=1):
        image = nib.load(file)
        nib.save(
            image.as_reoriented([[2, -1], [0, 1], [1, -1]]) if run == 2 else image,
            tmp_path / f"wrscan{run}.nii",
        )
        table = pd.read_csv(next(single_dataset.glob(f"**/*run-{run}*timeseries.tsv")), sep="\t")
        rows.append(
            {"Participant": "s01", "Run": run, "Image": f"wrscan{run}.nii", "motion": f"m{run}.tsv"}
        )
        table.mask(np.outer(table.index == 0, table.columns.isin(brains.MOTION))).to_csv(
            tmp_path / f"m{run}.tsv", sep="\t", index=False
        )
        events = pd.read_csv(next(single_dataset.glob(f"**/*run-{run}_events.tsv")), sep="\t")
        timings.append(
            events.drop(columns=["trial", "duration"]).assign(session=run, participant="s01")
        )
    pd.DataFrame(rows).to_csv(tmp_path / "runs.csv", index=False)
    timing = pd.concat(timings).rename(columns={"outcome_onset": "Feedback"})
    options = {
        "events": timing,
        "columns": {"outcome_onset": "feedback"},
        "mask": next(single_dataset.glob("**/*mask.nii.gz")),
    }
    result = tw.first_level(tmp_path / "runs.csv", study[2], out=tmp_path / "a", **options)
    assert_allclose(
        read_map(result), read_map(baseline_result), atol=5e-3
    )  # motion row 1 is imputed

    np.savetxt(tmp_path / "rp_scan1.txt", table[brains.MOTION])
    np.savetxt(tmp_path / "wrscan2.par", table[brains.MOTION[3:] + brains.MOTION[:3]])
    pd.DataFrame(rows).drop(columns="motion").to_csv(tmp_path / "runs.csv", index=False)
    result = tw.first_level(tmp_path / "runs.csv", study[2], out=tmp_path / "b", **options)
    for run in (1, 2):
        assert_allclose(
            result.design_matrix(run=run)["rot_y"],
            table["rot_y"] - table["rot_y"].mean(),
            atol=1e-9,
        )


@pytest.mark.slow
def test_long_format_events_match_wide_format(study, single_dataset):
    expected = tw.fmri_events(single_dataset, study[2]).runs
    for numbered, file in zip(
        [True, False], sorted(single_dataset.glob("**/*events.tsv")), strict=True
    ):
        wide = pd.read_csv(file, sep="\t")
        answered = wide.dropna()
        parts = [
            answered.assign(trial_type="decision", duration=answered["response_time"]),
            answered.assign(trial_type="outcome", onset=answered["outcome_onset"], duration=1.5),
            wide.drop(answered.index).assign(trial_type="missed"),
            answered.assign(trial_type="fixation", onset=answered["onset"] - 1),
        ]
        long = pd.concat(parts).filter(["onset", "duration", "trial_type", *["trial"] * numbered])
        (actual,) = tw.fmri_events(
            long.assign(participant="s01", run=2 - numbered), study[2]
        ).runs.values()
        pd.testing.assert_frame_equal(actual, list(expected.values())[1 - numbered])


@pytest.mark.slow
def test_nans_do_not_propagate(study, single_dataset, tmp_path):
    file = next(single_dataset.glob("**/*run-1*MNI*bold.nii.gz"))
    values = nib.load(file).get_fdata()
    values[~BRAIN], values[7, 8, 6, 100] = np.nan, np.nan
    save_image(file, values, tr=TR)
    once = read_map(tw.first_level(single_dataset, study[2], out=tmp_path / "out"))
    values[7, 8, 6] = np.nan
    save_image(file, values, tr=TR)
    assert np.isfinite(once).sum() == BRAIN.sum() - 1
    assert_allclose(read_map(tw.first_level(single_dataset, study[2], out=tmp_path / "out")), once)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "pattern"),
    [
        (lambda t: t[:-1], "lacks 1 trial.*session 1, trial 45"),
        (lambda t: t.assign(trial=t["trial"] - 1), "no trial 0, session 1"),
        (lambda t: pd.concat([t, t[:1]]), "repeats"),
        (
            lambda t: t.assign(trial_type=t["trial_type"][::-1].to_numpy()),
            "disagree on the trial_type",
        ),
        (lambda t: t.fillna(0.5), "row 5.*whether the trial was missed"),
        (lambda t: t.assign(response_time=t["response_time"] * 1000), "into the next trial"),
        (
            lambda t: t.assign(onset=t["onset"] + 60, outcome_onset=t["outcome_onset"] + 60),
            "lasts 380 s.*come later",
        ),
        (lambda t: t.drop(columns="outcome_onset"), "no column 'outcome_onset'"),
        (
            lambda t: t.assign(outcome_onset=t["outcome_onset"].mask(t.index == 7)),
            "row 9.*outcome_onset",
        ),
    ],
)
def test_mismatched_events_are_rejected(study, single_dataset, tmp_path, change, pattern):
    edit_table(single_dataset, "run-1_events", change)
    with pytest.raises(tw.DataError, match=pattern):
        tw.first_level(single_dataset, study[2], out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_inconsistent_inputs_are_rejected(study, single_dataset, tmp_path):
    def assert_rejected(pattern, **options):
        with pytest.raises(tw.TrialwiseError, match=pattern):
            tw.first_level(single_dataset, study[2], out=tmp_path / "out", **options)

    assert_rejected("--tr says 2.5 s, its sidecar says 2 s", tr=2.5)
    assert_rejected("in seconds", tr=2000)
    assert_rejected("T1w.* has 2 volume", space="T1w")
    assert_rejected("no space 'MNI'", space="MNI")
    assert_rejected("Cannot read the contrast", contrasts={"a": "pe_reward - pe_nuetral"})
    sidecar = next(single_dataset.glob("**/*run-2*bold.json"))
    sidecar.write_text(json.dumps({"RepetitionTime": 3}))
    assert_rejected("run-2.* sidecar says 3 s, its header says 2 s")
    edit_table(single_dataset, "run-1_desc-confounds_timeseries", lambda t: t[:-4])
    assert_rejected("186 rows, but its run has 190")


@pytest.mark.slow
def test_smoothed_scans_and_slice_times(study, single_dataset, tmp_path):
    for file in single_dataset.glob("**/*bold.json"):
        file.write_text(json.dumps({"SmoothingFWHM": 4, "StartTime": 0}))
    actual = tw.first_level(single_dataset, study[2], out=tmp_path / "a")
    for file in single_dataset.glob("**/*bold.json"):
        file.unlink()
    design = {"preset": "glm1", "smoothing": 0, "reference_bin": 1}
    assert_allclose(
        read_map(actual),
        read_map(tw.first_level(single_dataset, study[2], out=tmp_path / "b", design=design)),
    )


@pytest.mark.slow
def test_command_resumes_and_tolerates_a_corrupt_scan(
    study, baseline_result, single_dataset, tmp_path, cli
):
    root, trials, fits, _ = study
    for part in ("sub-s02", "derivatives/fmriprep/sub-s02"):
        shutil.copytree(root / part, single_dataset / part)
    corrupt_file = next(single_dataset.glob("**/sub-s02*run-2*MNI*bold.nii.gz"))
    corrupt_file.write_bytes(corrupt_file.read_bytes()[:-5000])
    options = ["--out", tmp_path / "out", "--workers", 1]
    for name, fit in fits.items():
        fit.save(tmp_path / name)
        options += ["--fit", f"{name}={tmp_path / name}"]
    assert "--trials" in cli("first-level", single_dataset, *options)[2]
    trials.table.to_csv(tmp_path / "trials.csv", index=False)
    options += ["--trials", tmp_path / "trials.csv"]
    status, stdout, _ = cli("first-level", single_dataset, *options, "--plot")
    assert (status, corrupt_file.name in stdout) == (3, True)
    assert str(tmp_path) not in (tmp_path / "out/failures.csv").read_text()
    effect_map = tmp_path / "out/sub-s01/sub-s01_reward_native_effect.nii.gz"
    assert_allclose(nib.load(effect_map).get_fdata(), read_map(baseline_result))

    mtime_ns = effect_map.stat().st_mtime_ns
    shutil.copy(root / corrupt_file.relative_to(single_dataset), corrupt_file)
    assert cli("first-level", single_dataset, *options)[0] == 0
    assert effect_map.stat().st_mtime_ns == mtime_ns
    assert (
        cli("first-level", single_dataset, *options, "--smoothing", 0)[0]
        == cli("first-level", single_dataset, *options)[0]
        == 0
    )
    assert_allclose(nib.load(effect_map).get_fdata(), read_map(baseline_result))


@pytest.mark.slow
def test_exports_reproduce_the_design_matrix(study, baseline_result, single_dataset, tmp_path):
    tw.fmri_events(single_dataset, study[2]).save(tmp_path)
    expected = baseline_result.design_matrix()
    exported_events = pd.read_csv(tmp_path / "bids/sub-s01_run-1_events.tsv", sep="\t")
    rebuilt = regressors.build_task_regressors(exported_events, VOLUME_COUNT, TR, tw.Design())
    assert_allclose(rebuilt, expected[list(rebuilt)], atol=1e-9)

    onsets, _, amplitudes = np.loadtxt(tmp_path / "fsl/sub-s01_run-1_pe_reward.txt").T
    assert (
        np.corrcoef(brains.convolve_hrf(onsets, amplitudes, VOLUME_COUNT), expected["pe_reward"])[
            0, 1
        ]
        > 0.995
    )
    spm = io.loadmat(tmp_path / "spm/sub-s01_run-1_conditions.mat")
    k = [name.item() for name in spm["names"][0]].index("outcome_reward")
    assert spm["pmod"][0, k]["name"][0, 0].item() == "pe_reward"
    assert_allclose(
        [spm["onsets"][0, k][:, 0], spm["pmod"][0, k]["param"][0, 0][:, 0]],
        [onsets, amplitudes],
        atol=1e-7,
    )
    assert spm["orth"][0, k].item() == 0


def test_two_step_signals_with_blocks_as_runs(write):
    table = tw.simulate(tw.TwoStep(trials=60), "hybrid", 2, seed=1).trials.table.astype(
        {"participant": "str"}
    )
    table.loc[25, ["choice2", "reward"]] = np.nan
    fit = tw.fit(tw.read_trials(table), "hybrid", method="pooled")
    onset = table.groupby(["participant", "block"]).cumcount() * 10.0
    timing = table[["participant", "block", "trial", "reward"]].assign(
        onset=onset,
        rt1=0.5,
        rt2=table["choice2"] * 0.4,
        stage2_onset=onset + 3,
        outcome_onset=onset + 6,
    )
    with pytest.raises(tw.DataError, match="run=block"):
        tw.fmri_events(timing, fit)
    design = write(
        'preset = "two-step"\n[events.stage1.modulators]\nplan = "model_based_value"\n', "d.toml"
    )
    runs = tw.fmri_events(timing, fit, design=design, match={"run": "block"}).runs
    events = runs["s1", "", "2", ""]
    participant_rows = fit.signals[20:40]
    for modulator, expected_signal in (
        ("pe2", participant_rows["prediction_error2"].drop(25)),
        ("plan", participant_rows["model_based_value"]),
    ):
        assert_allclose(
            events[modulator].dropna(), expected_signal - expected_signal.mean(), atol=1e-12
        )
    assert events.query("trial_type == 'missed'")["onset"].tolist() == [53]
    with pytest.raises(tw.DataError, match="disagree on the reward"):
        tw.fmri_events(
            timing.assign(reward=timing["reward"].shift(fill_value=0)), fit, match={"run": "block"}
        )


@pytest.mark.slow
def test_single_event_table_for_all_participants(study, baseline_result, tmp_path):
    files = sorted(study[0].glob("sub-s0[12]/func/*events.tsv"))
    table = pd.concat(
        pd.read_csv(file, sep="\t").assign(Subject=file.name[4:7], run=file.name[-12])
        for file in files
    )
    scans = sorted(study[0].glob("derivatives/**/sub-s0[12]*MNI*bold.nii.gz"))[:3]
    options = {"out": tmp_path, "workers": 1}
    shuffled = table.drop(columns=["trial", "trial_type"]).sample(frac=1, random_state=0)
    result = tw.first_level(scans, study[2], events=shuffled, **options)
    assert_allclose(read_map(result), read_map(baseline_result))
    assert "There are events but no scans for s02, run 2." in result.notices
    with pytest.raises(tw.DataError, match="its onsets start again"):
        tw.first_level(scans, events=table.rename(columns={"Subject": "PID"}), **options)


@pytest.mark.slow
def test_raw_scans_are_rejected(single_dataset, tmp_path):
    save_image(
        single_dataset / "sub-s01/func/sub-s01_task-learn_run-1_bold.nii", np.ones((2, 2, 2, 20))
    )
    shutil.rmtree(single_dataset / "derivatives")
    with pytest.raises(tw.DataError, match="only raw scans"):
        tw.first_level(single_dataset, out=tmp_path / "out")
