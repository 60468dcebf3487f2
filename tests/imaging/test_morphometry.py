"""One real T1 image end to end, and Voon et al.'s analyses on synthetic grey-matter maps."""

import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from brains import save_image
from heads import compute_world_coordinates
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage, special

import trialwise as tw
from trialwise.imaging.atlases import read_atlas
from trialwise.imaging.preprocessing import quality
from trialwise.imaging.preprocessing.normalisation import T1Image
from trialwise.imaging.template import create_mni_grid, load_mni_template

T1_STEM = "IXI034-HH-1260-T1_ds"  # on which ANTs' own affine fails
CAUDATE = (-12, 12, 8)


@pytest.fixture(scope="module")
def ixi(shared):
    return shared / "data/imaging/ixi"


@pytest.fixture(scope="module")
def morphometry_run(ixi, tmp_path_factory):
    directory = tmp_path_factory.mktemp("heads")
    shutil.copy(ixi / f"nifti/{T1_STEM}.nii.gz", directory)
    save_image(directory / "<b>blank.nii", np.zeros((60, 60, 60)), np.diag([2, 2, 2, 1]))
    (directory / "cut.nii.gz").write_bytes((directory / f"{T1_STEM}.nii.gz").read_bytes()[:9000])
    return directory, tw.morphometry(directory, out=directory / "out", workers=1)


@pytest.mark.slow
def test_a_real_t1_matches_dlmuse(ixi, morphometry_run):
    result = morphometry_run[1]
    (row,) = pd.read_csv(result.folder / "volumes.csv").to_dict("records")
    expected = pd.read_csv(ixi / "dlmuse/IXI_dlmuse.csv").iloc[5]
    assert T1_STEM.startswith(expected["MRID"][:6])
    assert row["intracranial_ml"] == pytest.approx(expected["702"] / 1000, rel=0.1)
    assert row["grey_matter_ml"] == pytest.approx(expected["601"] / 1000, rel=0.12)
    for kind in ("modulated", "smoothed"):
        total = nib.load(result.folder / row[kind]).get_fdata().sum() * 8 / 1000
        assert total == pytest.approx(row["grey_matter_ml"], rel=0.02)
    labels = nib.load(ixi / f"dlmuse/{T1_STEM}_DLMUSE.nii.gz")
    tissues = nib.load(result.folder / T1_STEM / f"{T1_STEM}_native_tissues.nii.gz")
    assert_allclose(tissues.affine, labels.affine, atol=1e-4)
    for nucleus in (36, 37, 57, 58):  # each caudate and putamen
        assert (tissues.get_fdata()[labels.get_fdata() == nucleus] == 2).mean() > 0.8


@pytest.mark.slow
def test_failures_are_reported_and_a_rerun_resumes(morphometry_run, cli):
    directory, result = morphometry_run
    page = (result.folder / "quality.html").read_text()
    assert ("&lt;b&gt;blank.nii is blank" in page, "<b>" in page, str(directory) in page) == (
        True,
        False,
        False,
    )
    smoothed_path = result.folder / result.volumes["smoothed"][0]
    mtime_ns = smoothed_path.stat().st_mtime_ns
    status, output, _ = cli("morphometry", directory, "--out", result.folder, "--workers", 1)
    assert (status, smoothed_path.stat().st_mtime_ns, "cut.nii.gz is left out" in output) == (
        3,
        mtime_ns,
        True,
    )


@pytest.mark.slow
def test_t1_is_invariant_to_stored_orientation(ixi, tmp_path):
    file = ixi / f"nifti/{T1_STEM}.nii.gz"
    image = nib.load(file)
    reoriented = nib.Nifti1Image(image.get_fdata(dtype="f4"), image.affine).as_reoriented(
        [[1, -1], [2, 1], [0, -1]]
    )
    nib.save(reoriented, tmp_path / "reoriented.nii")
    first, second = T1Image.read(file), T1Image.read(tmp_path / "reoriented.nii")
    assert_allclose(first.values, second.values, rtol=1e-6)
    assert_allclose(first.grid.affine, second.grid.affine, atol=1e-4)
    assert_array_equal(np.sign(np.diag(first.grid.affine)), 1)


def test_outliers():
    table = pd.DataFrame({"fit": np.linspace(0.68, 0.7, 12), "size": np.linspace(1300, 1600, 12)})
    table.loc[2, "fit"], table.loc[3, "fit"], table.loc[4, "size"] = 0.56, 0.9, 2400
    assert quality.find_outliers(table, ["fit"], ["size"]).dropna().to_dict() == {
        2: "fit",
        4: "size",
    }


@pytest.fixture(scope="module")
def grey_dataset(tmp_path_factory):
    """A morphometry directory where left caudate volume rises with w, which is low in patients."""
    directory, rng, grid = (
        tmp_path_factory.mktemp("grey"),
        np.random.default_rng(1),
        create_mni_grid(5),
    )
    fit = tw.fit(
        tw.simulate(tw.TwoStep(trials=100), "hybrid", 30, seed=1).trials,
        "hybrid",
        method="map",
        starts=2,
    )
    w = special.logit(fit.participants["w"].to_numpy())
    is_patient = w + rng.normal(0, 0.3 * w.std(), 30) < np.median(w)
    table = pd.DataFrame({"MRID": fit.participants.index, "Age": rng.normal(40, 9, 30)})
    table = table.assign(
        group=np.where(is_patient, "bed", "control"), Sex=rng.choice(["F", "M"], 30)
    )
    icv = rng.normal(1500, 80, 30) - 150 * is_patient
    mean = 0.15 + load_mni_template().grid.resample_nearest(load_mni_template().grey, grid) / 2
    caudate_weight = np.exp(
        -np.square(compute_world_coordinates(grid.shape, grid.affine) - CAUDATE).sum(axis=-1) / 60
    )
    for k in range(30):
        noise = ndimage.gaussian_filter(rng.normal(0, 0.1, grid.shape), 1)
        grey_map = (
            mean * icv[k] / 1500 + 0.07 * caudate_weight * (w[k] - w.mean()) / w.std() + noise
        )
        nib.save(grid.create_image(grey_map.astype("f4")), directory / f"map{k}.nii")
    nib.save(grid.create_image(mean), directory / "mean_grey.nii.gz")
    nib.save(grid.create_image((mean > 0.2).astype("u1")), directory / "grey_mask.nii.gz")
    volumes = pd.DataFrame({"image": table["MRID"] + "_T1.nii", "intracranial_ml": icv})
    volumes.assign(smoothed=[f"map{k}.nii" for k in range(30)]).to_csv(
        directory / "volumes.csv", index=False
    )
    (directory / "quality.csv").write_text("image,error\ns99_T1.nii,It is blank.\n")
    (directory / "morphometry.json").write_text('{"trialwise_format": 1}')
    return directory, table, fit, icv


@pytest.fixture(scope="module")
def aal():
    file = Path("/usr/share/mricron/templates/aal.nii.gz")
    if not file.exists():
        pytest.skip("needs the atlases of Debian's mricron-data")
    return file


@pytest.mark.slow
def test_caudate_grey_matter_correlates_with_w(grey_dataset, aal, cli, tmp_path):
    directory, table, fit, _ = grey_dataset
    table.to_csv(tmp_path / "participants.csv", index=False)
    fit.save(tmp_path / "fit")
    options = [
        "--participants",
        tmp_path / "participants.csv",
        "--fit",
        tmp_path / "fit",
        "--formula",
        "w",
    ]
    options += [
        "--atlas",
        aal,
        "--atlas",
        aal.with_name("brodmann.nii.gz"),
        "--small-volume",
        "voon",
    ]
    status, output, _ = cli(
        "voxelwise", directory, *options, "--permutations", 200, "--plot", "--out", tmp_path / "v"
    )
    assert status == 0
    assert "w + intracranial_ml + Age + Sex" in output
    assert "left out: s99_T1.nii" in output
    (cluster,) = pd.read_csv(tmp_path / "v/clusters.csv").query("p_fwe < 0.05").to_dict("records")
    assert cluster["aal_label"] == "Caudate_L"
    small_volume_p = (
        pd.read_csv(tmp_path / "v/small_volumes.csv").groupby("volume")["peak_p_fwe"].min()
    )
    assert (
        len(small_volume_p),
        small_volume_p["caudate"] < 0.01,
        small_volume_p["area 46"] > 0.01,
    ) == (6, True, True)
    assert (tmp_path / "v/surface.png").exists()


@pytest.mark.slow
def test_intracranial_volume_does_not_confound_the_group_difference(grey_dataset):
    directory, table, _, _ = grey_dataset
    options = {"formula": "group", "permutations": 100}
    unadjusted, adjusted = (
        tw.voxelwise(directory, table, adjust=a, **options).clusters for a in (False, True)
    )
    assert adjusted["voxels"].sum() < 100 < 2000 < unadjusted["voxels"].sum()


@pytest.mark.slow
def test_w_accounts_for_the_group_difference(grey_dataset, tmp_path):
    directory, table, fit, _ = grey_dataset
    options = {"fit": fit, "small_volumes": {"caudate": CAUDATE}, "permutations": 200}
    comparison = tw.with_and_without(directory, table, formula="group", covariate="w", **options)
    row = comparison.side_by_side.set_index("volume").loc["caudate"]
    assert row["peak_p_fwe"] < 0.05 < row["least_p_fwe_with"]
    assert abs(row["effect_with"]) < 0.4 * -row["effect"]
    assert "side_by_side.csv" in comparison.save(tmp_path, plot=False)
    assert len(comparison.plot().texts) == 2


@pytest.mark.slow
def test_estimates_shrunk_by_group_require_the_group_term(grey_dataset):
    directory, table, fit, _ = grey_dataset
    participants = table.rename(columns={"MRID": "participant"})
    trials = tw.read_trials(fit.trials.table, participants)
    with pytest.warns(tw.ConvergenceWarning):
        grouped = tw.fit(trials, "hybrid", by="group", max_iterations=10)
    options = {"fit": grouped, "areas": {"caudate": CAUDATE}}
    with pytest.raises(tw.DataError, match="toward what group predicts"):
        tw.regions(directory, table, formula="w", **options)
    with pytest.raises(tw.DataError, match="toward what group predicts"):
        tw.voxelwise(directory, table, formula="w", fit=grouped)
    assert len(tw.regions(directory, table, formula="w + group", **options).tests) == 1
    assert (
        len(tw.regions(directory, table, formula="w", select={"group": "bed"}, **options).tests)
        == 1
    )


def test_regional_volume_against_a_parameter(grey_dataset):
    directory, table, fit, icv = grey_dataset
    options = {"parameter_scale": "natural", "equal_variances": True}
    result = tw.regions(
        directory, table, fit=fit, formula="w", areas={"caudate": CAUDATE}, **options
    )
    mask = result.masks["caudate"]
    volumes = [
        nib.load(directory / f"map{k}.nii").get_fdata()[mask].sum() * 0.125 for k in range(30)
    ]
    assert_allclose(result.values["effect"], volumes, rtol=1e-5)
    data = table.assign(y=volumes, w=fit.participants["w"].to_numpy(), icv=icv)
    expected = smf.ols("y ~ w + icv + Age + I(Age**2) + Sex", data).fit()
    row = result.tests.iloc[0]
    assert_allclose(
        row[["estimate", "ci_low", "ci_high", "p"]].astype(float),
        [expected.params["w"], *expected.conf_int().loc["w"], expected.pvalues["w"]],
        rtol=1e-3,
    )
    x, y = result.plot().axes[0].lines[-1].get_data()
    assert np.diff(y) / np.diff(x) == pytest.approx(row["estimate"], rel=1e-4)


@pytest.mark.slow
def test_an_atlas_must_share_the_templates_space(grey_dataset, aal, tmp_path):
    image = nib.load(aal)
    shifted = save_image(
        tmp_path / "shifted.nii",
        image.get_fdata(),
        image.affine + 15 * np.eye(4, k=2) * [0, 0, 0, 1],
    )
    for atlas in (shifted, aal.with_name("inia19-NeuroMaps.nii.gz")):
        with pytest.raises(tw.DataError, match="not in MNI space"):
            tw.regions(grey_dataset[0], areas={"a": CAUDATE}, atlas=atlas)


def test_standard_atlases_are_fetched_with_nilearn(monkeypatch, tmp_path):
    from types import SimpleNamespace

    maps = save_image(tmp_path / "a.nii", np.reshape([0, 7001] * 4, (2, 2, 2)))
    lut = pd.DataFrame({"index": [0, 7001], "name": ["Background", "Caudate_L"]})
    monkeypatch.setattr(
        "nilearn.datasets.fetch_atlas_aal",
        lambda version, verbose: SimpleNamespace(maps=maps, lut=lut),
    )
    assert read_atlas("aal").labels == {7001: "Caudate_L"}


def test_covariates_are_detected_by_standard_names(grey_dataset):
    directory, table, fit, _ = grey_dataset
    options = {"fit": fit, "formula": "w", "areas": {"caudate": CAUDATE}}
    renamed = table.rename(columns={"Age": "Age (years)", "Sex": "Sex (M/F)"})
    expected, actual = (
        tw.regions(directory, participants, **options) for participants in (table, renamed)
    )
    assert_allclose(actual.tests["t"], expected.tests["t"])
    without_age = tw.regions(directory, table.drop(columns="Age"), **options)
    assert "The model has no age, as the table has no such column." in without_age.notices
    one_group = tw.regions(directory, table, select={"group": "bed"}, areas=options["areas"])
    assert (len(one_group.means), len(one_group.tests)) == (1, 0)


def test_two_sessions_are_each_adjusted(grey_dataset, tmp_path):
    directory = shutil.copytree(grey_dataset[0], tmp_path / "grey")
    volumes = pd.read_csv(directory / "volumes.csv")
    volumes = volumes.assign(participant=np.arange(30) // 2, session=np.arange(30) % 2)
    volumes.to_csv(directory / "volumes.csv", index=False)
    participants = pd.DataFrame({"participant": range(15), "score": np.sin(range(15))})
    result = tw.regions(directory, participants, formula="score", areas={"caudate": CAUDATE})
    data = result.values.assign(
        icv=volumes.groupby("participant")["intracranial_ml"].transform("mean")
    )
    models = [smf.ols("effect ~ predictor + icv", data[k::2]) for k in (0, 1)]
    expected = [model.fit(cov_type="HC2").tvalues for model in models]
    assert_allclose(result.tests["t"], [t["predictor"] for t in expected], rtol=1e-3)


def test_directory_names_identify_participants(grey_dataset, tmp_path):
    from trialwise.imaging.preprocessing.morphometry import _format_image_names

    names = _format_image_names([Path(f"/data/{k}/mprage_{29 - k}.nii") for k in range(30)])
    assert names[0] == "0/mprage_29.nii"
    directory = shutil.copytree(grey_dataset[0], tmp_path / "grey")
    pd.read_csv(directory / "volumes.csv").assign(image=names).to_csv(
        directory / "volumes.csv", index=False
    )
    participants = pd.DataFrame(
        {"image": [f"C:\\data\\{name}" for name in names], "score": range(30)}
    )
    result = tw.regions(directory, participants[::-1], formula="score", areas={"caudate": CAUDATE})
    assert result.values["predictor"].tolist() == list(range(30))


def test_an_unfinished_rerun_is_not_analysed(grey_dataset, tmp_path):
    directory = tmp_path / "grey"
    values = np.random.default_rng(0).normal(size=(60, 60, 60))
    standardised = save_image(tmp_path / "t1.nii", values, np.diag([2, 2, 2, 1]))
    with pytest.raises(tw.DataError, match="many negative values"):
        tw.morphometry(standardised, out=directory, workers=1)
    shutil.copytree(grey_dataset[0], directory, dirs_exist_ok=True)
    with pytest.raises(tw.TrialwiseError, match="did not finish"):
        tw.regions(directory, areas={"caudate": CAUDATE})
