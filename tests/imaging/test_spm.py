"""Designs, random field theory and real maps, against SPM12 and nilearn."""

import json
from dataclasses import replace

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import trialwise as tw
from trialwise.imaging.first_level import regressors
from trialwise.imaging.first_level.design import PRESETS
from trialwise.imaging.second_level.random_fields import RandomField


@pytest.fixture
def spm(shared):
    return lambda name: pd.read_csv(shared / f"reference/spm12/{name}.tsv", sep="\t")


def build_design_matrix(spm, events, design):
    task = regressors.build_task_regressors(events, 479, 2.0, design)
    return regressors.assemble_design_matrix(task, spm("motion"), 2.0, 0)


@pytest.mark.parametrize(
    ("name", "preset", "changes"),
    [
        ("glm1_orth_off", "glm1-paper", {}),
        ("glm2_orth_off", "glm2-paper", {}),
        ("glm1_orth_on", "glm1-paper", {"orthogonalise": True}),
        ("glm1_orth_off_T34_T017", "glm1-paper", {"bins": 34, "reference_bin": 17}),
        ("glm1_orth_off_precentred", "glm1-paper", {}),
        ("glm1_orth_off_filtered", "glm1-paper", {}),
    ],
)
def test_design_matrices_from_trials(shared, spm, name, preset, changes):
    design = replace(PRESETS[preset], **changes)
    file = shared / "reference/spm12/trials.tsv"
    (events,) = tw.fmri_events(file, design=design, columns={"value": "chosen_value"}).runs.values()
    if "precentred" in name:
        for kind, names in (("decision", "value_"), ("outcome", "pe_")):
            modulators = events.filter(like=names)[events["trial_type"] == kind].fillna(0)
            events[modulators.columns] = modulators - modulators.mean()  # over all conditions
    matrix = build_design_matrix(spm, events, design)
    if "filtered" in name:
        dct_basis = regressors.compute_dct_basis(479, 2.0, 128)
        matrix -= dct_basis @ (dct_basis.T @ matrix.to_numpy())
    expected = spm(f"design_{name}")
    assert list(matrix) == list(expected)
    assert_allclose(matrix, expected, atol=1e-8, rtol=0)


def test_every_reference_design_is_covered(shared):
    assert len(list(shared.glob("reference/spm12/design_*.tsv"))) == 6


def test_design_from_listed_events(shared, spm):
    design = tw.Design(modulators=list(spm("events"))[3:], own_means=False)
    (events,) = tw.fmri_events(shared / "reference/spm12/events.tsv", design=design).runs.values()
    expected = spm("design_glm1_orth_off")
    assert_allclose(
        build_design_matrix(spm, events, design)[list(expected)], expected, atol=1e-8, rtol=0
    )


def test_canonical_hrf_and_dct_high_pass_basis(spm):
    assert_allclose(regressors.compute_canonical_hrf(0.125), spm("hrf_dt0.125")["hrf"], atol=1e-12)
    assert_allclose(
        regressors.compute_dct_basis(479, 2.0, 128), spm("dct_highpass_128"), atol=1e-12
    )


def iterate_fields(table):
    for row in table.itertuples():
        resels = np.array([row.R0, row.R1, row.R2, row.R3])
        yield row, RandomField(resels, getattr(row, "n_voxels", 1), row.df)


def assert_close(actual, expected):
    """SPM's 1 - exp(-x) loses all precision below about 1e-15."""
    assert_allclose(actual, expected, rtol=1e-4, atol=1e-15)


def test_peak_p_values(spm):
    for row, field in iterate_fields(spm("rft_peak_p")):
        t = np.array(row.t)
        assert_close(field.compute_ec_densities(t), [row.ec0, row.ec1, row.ec2, row.ec3])
        assert_close(field.compute_expected_ec(t), row.expected_ec)
        # For a single voxel SPM's p is slightly below the exact p, which is our lower bound.
        expected = row.p_spm
        if row.ec0 < 1e-11 or expected < 1e-11:  # SPM's subtraction from 1 loses precision
            expected = min(-np.expm1(-row.expected_ec), row.n_voxels * stats.t.sf(row.t, row.df))
        assert_close(field.compute_peak_p(t), max(expected, row.ec0))


def test_peak_thresholds(spm):
    for row, field in iterate_fields(spm("rft_peak_threshold")):
        assert_close(field.compute_height_threshold(row.alpha), row.t_spm)


def test_cluster_p_values(spm):
    for row, field in iterate_fields(spm("rft_cluster_p")):
        assert_close(
            field.compute_extent_p(np.array(row.k_resels), row.t_forming), row.p_uncorrected
        )
        assert_close(field.compute_cluster_p(np.array(row.k_resels), row.t_forming), row.p_fwe)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "formula"), [("onesample", []), ("regression", ["--formula", "Y_Reappraisal_Success"])]
)
def test_wager(shared, cli, tmp_path, name, formula):
    directory = shared / "data/imaging/wager2008"
    options = ["--participants", directory / "participants.tsv", "--correction", "rft", *formula]
    options += ["--forming-p", 0.0005, "--small-volume", directory / "svc_mask.nii.gz"]
    assert cli("voxelwise", *directory.glob("sub-*"), *options, "--out", tmp_path)[0] == 0

    spm_directory = directory / f"spm_{name}"
    for observed, reference in (("t", "spmT_0001"), ("mask", "mask")):
        maps = (
            nib.load(tmp_path / f"{observed}.nii.gz"),
            nib.load(spm_directory / f"{reference}.nii.gz"),
        )
        assert_allclose(maps[0].affine, maps[1].affine)
        assert_allclose(maps[0].get_fdata(), maps[1].get_fdata(), atol=1e-5)
    summary = json.loads((spm_directory / "summary.json").read_text())
    settings = json.loads((tmp_path / "voxelwise.json").read_text())
    assert_close(settings["fwhm_voxels"], summary["fwhm_voxels"])
    assert_close(settings["resels"], summary["resels"])
    assert_close(settings["peak_threshold_t"], summary["t_peak_fwe05"])
    small_volume = pd.read_csv(tmp_path / "small_volumes.csv").iloc[0]
    assert_close(
        [small_volume["peak_t"], small_volume["peak_p_fwe"]],
        [summary["svc"][n] for n in ("max_t", "p_fwe")],
    )

    table = pd.read_csv(spm_directory / "table.tsv", sep="\t")
    peaks, clusters = (pd.read_csv(tmp_path / f"{n}.csv") for n in ("peaks", "clusters"))
    assert clusters["voxels"].tolist() == table["cluster_voxels"].dropna().tolist()
    assert_close(clusters["p_fwe"], table["cluster_p_fwe"].dropna())
    assert_close(peaks[["x", "y", "z"]], table[["x", "y", "z_mm"]])
    assert_close(peaks[["peak_t", "peak_z", "peak_p_fwe"]], table[["t", "z", "peak_p_fwe"]])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("noise", "min_correlation"), [("ols", 0.999999), ("ar1-raw", 0.998), ("ar1", 0.99)]
)
@pytest.mark.parametrize("kind", ["1slice", "25mm"])
def test_haxby_matches_nilearn(shared, tmp_path, kind, noise, min_correlation):
    from nilearn.glm.first_level import FirstLevelModel
    from nilearn.maskers import NiftiMasker

    scans = sorted(shared.glob(f"data/imaging/haxby2001/*_{kind}.nii.gz"))
    contrasts = {"faces": "face - house", "tools": "scissors + shoe - 2 * scrambledpix"}
    masker = NiftiMasker(mask_strategy="epi", mask_args={"opening": 0}, standardize=None).fit(scans)
    masker.mask_img_.to_filename(mask := tmp_path / "brain.nii")
    options = {"contrasts": contrasts, "noise": noise, "smoothing": 0, "mask": mask}
    result = tw.first_level(scans, out=tmp_path, **options)
    scaled = [nib.load(path) for path in scans]
    scaled = [nib.Nifti1Image(i.get_fdata() / masker.transform(i).mean(), i.affine) for i in scaled]
    model = FirstLevelModel(mask_img=masker, noise_model=noise[:3], signal_scaling=False)
    model.fit(scaled, design_matrices=[result.design_matrix(run=k + 1) for k in range(12)])
    for row in result.maps.itertuples():
        expected = model.compute_contrast([contrasts[row.contrast]] * 12, output_type="stat")
        pair = [masker.transform(image).ravel() for image in (tmp_path / row.t, expected)]
        assert np.corrcoef(*pair)[0, 1] > min_correlation
        if noise != "ar1":  # whose t is smaller, as it corrects the residuals' autocorrelation
            assert pair[0].std() == pytest.approx(pair[1].std(), rel=0.03)
