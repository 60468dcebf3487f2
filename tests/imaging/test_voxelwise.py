"""Group statistics on synthetic maps, against SciPy, statsmodels and brute-force permutations."""

from itertools import product

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from brains import (
    AFFINE,
    SHAPE,
    WORLD,
    create_blob,
    create_participants,
    draw_smooth_noise,
    save_image,
    save_maps,
)
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage, stats

import trialwise as tw
from trialwise.execution.threads import ignore_progress
from trialwise.imaging.atlases import read_atlas
from trialwise.imaging.bids_entities import infer_participant_ids
from trialwise.imaging.second_level.clusters import VoxelLattice
from trialwise.imaging.second_level.permutation import PermutationSet, PermutationTest
from trialwise.imaging.second_level.statistic import TStatistic

CONNECTIVITY_18 = ndimage.generate_binary_structure(3, 2)
LEFT, RIGHT, FRONT = (-14, -6, 2), (14, -6, 2), (2, 22, 2)
GROUPS = np.repeat(["control", "ocd", "gambling"], [14, 10, 6])


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """Bilateral activation in all participants, and a frontal effect in the OCD group."""
    rng = np.random.default_rng(1)
    maps = draw_smooth_noise(rng, 30) * np.where(GROUPS == "gambling", 2, 1)[:, None, None, None]
    maps += 3 * (create_blob(LEFT) + create_blob(RIGHT)) - 5 * np.multiply.outer(
        GROUPS == "ocd", create_blob(FRONT)
    )
    medicated = np.where(GROUPS == "ocd", np.tile(["yes", "no"], 15), None)
    table = create_participants(
        group=GROUPS, age=rng.normal(35, 9, 30), sex=rng.choice(["f", "m"], 30), ssri=medicated
    )
    return (
        save_maps(tmp_path_factory.mktemp("maps"), maps),
        table,
        maps.astype(np.float32).astype(float),
    )


def run_voxelwise_rft(*arguments, **options):
    return tw.voxelwise(*arguments, correction="rft", **options)


def get_t_map(result, contrast=None):
    return result.image("t", contrast).get_fdata()


def test_welch_and_student(dataset):
    files, table, maps = dataset
    for equal_variances in (False, True):
        selection = {"group": ["control", "gambling"]}
        result = run_voxelwise_rft(
            files, table, formula="group", select=selection, equal_variances=equal_variances
        )
        expected = stats.ttest_ind(maps[24:], maps[:14], equal_var=equal_variances)
        assert_allclose(get_t_map(result, "gambling - control"), expected.statistic, atol=1e-5)
        z = np.sign(expected.statistic) * stats.norm.isf(expected.pvalue / 2)
        assert_allclose(result.image("z").get_fdata(), z, atol=1e-5)


def test_each_group_is_compared_with_the_controls_in_both_directions(dataset):
    files, table, maps = dataset
    result = tw.voxelwise(
        files[::-1], table.sample(frac=1, random_state=1), formula="~ group", permutations=500
    )
    expected = stats.ttest_ind(maps[14:24], maps[:14], equal_var=False).statistic
    assert_allclose(get_t_map(result, "ocd - control"), expected, atol=1e-5)
    (cluster,) = result.clusters.query("p_fwe < 0.05").itertuples()
    assert (cluster.contrast, np.sign(cluster.peak_t)) == ("ocd - control", -1)
    assert np.linalg.norm(np.subtract([cluster.x, cluster.y, cluster.z], FRONT)) <= 6


def test_groups_are_weighted_equally(dataset):
    files, table, maps = dataset
    result = run_voxelwise_rft(files, table, formula="group", test="mean")
    parts = [maps[name == GROUPS] for name in set(GROUPS)]
    mean = np.mean([part.mean(axis=0) for part in parts], axis=0)
    error = np.sqrt(sum(stats.sem(part) ** 2 for part in parts)) / 3
    assert_allclose(result.image("effect").get_fdata(), mean, atol=1e-5)
    assert_allclose(get_t_map(result), mean / error, atol=1e-4)


@pytest.mark.parametrize(
    ("formula", "test", "reference_formula", "term"),
    [
        ("age + sex + group", None, "age + sex + group", "age"),
        ("age + sex", "sex", "age + sex", "sex[T.m]"),
        ("sex * age", "age:sex", "sex * age", "sex[T.m]:age"),
        ("sex * age", "sex", "sex * center(age)", "sex[T.m]"),
        ("sex * age", "age", "C(sex, Sum) * age", "age"),
    ],
)
def test_regression(dataset, formula, test, reference_formula, term):
    files, table, maps = dataset
    result = run_voxelwise_rft(files, table, formula=formula, test=test, equal_variances=True)
    expected = smf.ols(f"y ~ {reference_formula}", table.assign(y=maps[:, 3, 4, 5])).fit()
    assert get_t_map(result)[3, 4, 5] == pytest.approx(expected.tvalues[term], abs=1e-5)
    assert result.image("effect").get_fdata()[3, 4, 5] == pytest.approx(
        expected.params[term], rel=1e-4
    )


def test_paired(dataset, tmp_path):
    maps = dataset[2][:24].reshape(12, 2, *SHAPE)
    for k, (visit, name) in product(range(12), enumerate(["pre", "post"])):
        save_image(tmp_path / f"sub-{k + 1:02}_ses-{name}_con.nii", maps[k, visit])
    difference = maps[:, 1] - maps[:, 0]
    result = run_voxelwise_rft(tmp_path, formula="session")
    assert_allclose(
        get_t_map(result, "post - pre"), stats.ttest_1samp(difference, 0).statistic, atol=1e-4
    )
    table = create_participants(group=["a"] * 5 + ["b"] * 7)
    for test, values in (("group:session", difference), ("group", maps.mean(axis=1))):
        result = run_voxelwise_rft(tmp_path, table, formula="session * group", test=test)
        expected = stats.ttest_ind(values[5:], values[:5], equal_var=False).statistic
        assert_allclose(get_t_map(result), expected, atol=1e-4)
    with pytest.raises(tw.DataError, match="sub-01 has several images"):
        run_voxelwise_rft(tmp_path)
    (tmp_path / "sub-03_ses-pre_con.nii").unlink()
    with pytest.raises(tw.DataError, match="participant sub-03 does not have"):
        run_voxelwise_rft(tmp_path, formula="session")


def test_cluster_labels_match_scipy():
    rng = np.random.default_rng(0)
    masks = rng.random((3, 7, 6, 5)) < 0.15
    map_indices, voxels = np.nonzero(masks.reshape(3, -1))
    actual = VoxelLattice(np.ones((7, 6, 5), bool)).label_clusters(voxels, map_indices)
    expected = np.concatenate(
        [ndimage.label(m, CONNECTIVITY_18)[0][m] + 100 * k for k, m in enumerate(masks)]
    )
    assert_array_equal(pd.factorize(actual)[0], pd.factorize(expected)[0])


@pytest.mark.parametrize("sides", [(1,), (-1,), (1, -1)])
@pytest.mark.parametrize(
    ("column", "column_count", "is_sign_flip"),
    [(0, 1, True), (0, 4, True), (1, 2, False), (1, 4, False), (1, 4, True), (3, 4, False)],
)
@pytest.mark.parametrize("variance_groups", [np.zeros(30, int), pd.factorize(GROUPS)[0]])
def test_permutations_match_brute_force(
    dataset, sides, column, column_count, is_sign_flip, variance_groups
):
    """The float32 screen must not drop a suprathreshold voxel, in any design."""
    _, table, maps = dataset
    matrix = np.column_stack(
        [np.ones(30), GROUPS == "ocd", GROUPS == "gambling", table["age"] * 1e3]
    )[:, :column_count]
    values, statistic = (
        maps.reshape(30, -1),
        TStatistic(matrix, np.eye(column_count)[column], variance_groups),
    )
    permutations = PermutationSet.generate(30, 26, 1, is_sign_flip=is_sign_flip)
    transforms = np.vstack([permutations.transforms, -permutations.transforms])[1:]
    assert statistic.tests_mean == (column == 0)
    permutation_test = PermutationTest([statistic], permutations, sides, 0.01, 1, ignore_progress)
    correction = permutation_test.compute_correction(
        values.T, VoxelLattice(np.ones(SHAPE, bool)), 0.3
    )

    nuisance = np.delete(matrix, column, axis=1)
    fitted = nuisance @ np.linalg.lstsq(nuisance, values)[0]
    for k in range(25):
        permuted = np.empty_like(values)
        if not is_sign_flip:
            permuted[transforms[k]] = values - fitted
        else:
            permuted = (values - fitted) * transforms[k][:, None]
        _, t, df = statistic((fitted + permuted).T)
        p = [stats.t.sf(side * t, df).reshape(SHAPE) for side in sides]
        sizes = [
            np.bincount(ndimage.label(side_p < 0.01, CONNECTIVITY_18)[0].ravel())[1:]
            for side_p in p
        ]
        assert correction.max_cluster_size[k] == max(size.max(initial=0) for size in sizes)
        assert correction.min_p[k] == pytest.approx(np.min(p), rel=1e-4)
    strictly_screened = permutation_test.compute_correction(
        values.T, VoxelLattice(np.ones(SHAPE, bool)), 1e-9
    )
    assert_array_equal(strictly_screened.max_cluster_size, correction.max_cluster_size)


@pytest.mark.parametrize("radius", [1, 5, 9])
def test_small_samples_use_exhaustive_sign_flips(dataset, radius):
    files, _, maps = dataset
    result = tw.voxelwise(
        files[:7], forming_p=0.005, small_volumes={"quiet": (2, -22, -14, radius)}
    )
    signs = np.array(list(product([1, -1], repeat=7)))
    t = stats.ttest_1samp(signs[..., None, None, None] * maps[:7], 0, axis=1).statistic
    max_t = t.max(axis=(1, 2, 3))
    for row in result.clusters.itertuples():
        assert row.peak_p_fwe == np.mean(max_t >= row.peak_t - 1e-6)
    max_t = t[:, np.linalg.norm(WORLD - (2, -22, -14), axis=-1) <= radius].max(axis=1)
    assert result.small_volumes["peak_p_fwe"][0] == np.mean(max_t >= max_t[0])


def test_results_depend_on_the_seed_and_not_the_worker_count(dataset):
    runs = [
        tw.voxelwise(
            dataset[0], dataset[1], formula="age", forming_p=0.01, permutations=600, **o
        ).clusters
        for o in ({"workers": 1}, {"workers": 3}, {"seed": 2})
    ]
    assert runs[0].equals(runs[1])
    assert not runs[0].equals(runs[2])


def test_results_are_invariant_to_image_format(dataset, tmp_path):
    files, table, maps = dataset
    expected = run_voxelwise_rft(files, table, formula="age").peaks
    for k, values in enumerate(maps):
        image = nib.Nifti1Image(values.astype(">f4"), AFFINE)
        if k % 3 == 1:
            image = image.as_reoriented([[1, -1], [2, 1], [0, -1]])
        kind, suffix = [
            (nib.Nifti2Image, "nii.gz"),
            (nib.Nifti1Pair, "img"),
            (nib.Spm2AnalyzeImage, "img"),
        ][k % 3]
        (directory := tmp_path / "mixed" / f"{k + 1}").mkdir(parents=True)
        nib.save(kind(image.get_fdata()[..., None], image.affine), directory / f"con_0001.{suffix}")
    pd.testing.assert_frame_equal(
        run_voxelwise_rft(tmp_path / "mixed/*/con*", table, formula="age").peaks, expected
    )
    stacked = save_image(tmp_path / "all.nii.gz", np.moveaxis(maps, 0, -1))
    pd.testing.assert_frame_equal(run_voxelwise_rft(stacked, table, formula="age").peaks, expected)
    table_with_files = table.drop(columns="participant").assign(File=[f.stem for f in files])[::-1]
    pd.testing.assert_frame_equal(
        run_voxelwise_rft(files, table_with_files, formula="age").peaks, expected
    )


@pytest.mark.parametrize(
    ("names", "ids"),
    [
        (["s1_con.nii", "s10_con.nii", "s11_con.nii"], ["s1", "s10", "s11"]),
        (["s01/con_0001.nii", "s02/con_0001.nii"], ["1", "2"]),
        (["001_con_0001.nii", "002_con_0001.nii"], ["1", "2"]),
        (["con_0001_s01.nii", "con_0001_s02.nii"], ["1.0", "2.0"]),
        (["swsub-01_ses-1.nii", "swsub-02_ses-1.nii"], ["1", "2"]),
        (["mwp1HC01.nii", "mwp1OCD01.nii"], ["hc01", "ocd01"]),
        (["IXI012-HH-1211-T1.nii", "IXI013-HH-1212-T1.nii"], ["IXI012-HH-1211", "IXI013-HH-1212"]),
        (["sub-02_run-1.nii", "sub-01_run-2.nii"], ["2", "1"]),
    ],
)
def test_ids_in_names(tmp_path, names, ids):
    assert infer_participant_ids([tmp_path / name for name in names], sorted(ids)) == ids


def test_voxels_missing_in_any_image_are_excluded(dataset, tmp_path):
    maps = dataset[2][:8].copy()
    maps[2, :3], maps[5, :, 0], maps[:, 9, 9, 9] = np.nan, 0, 7
    result = run_voxelwise_rft(save_maps(tmp_path, maps))
    assert result.mask.sum() == 11 * 15 * 12 - 1
    assert "sub-03_con.nii alone lacks 20%" in result.notices[0]
    expected = stats.ttest_1samp(maps[:, result.mask], 0).statistic
    assert_allclose(get_t_map(result)[result.mask], expected, atol=1e-4)


def test_invalid_images_are_rejected_by_name(dataset, tmp_path, cli):
    files, table, maps = dataset
    shifted = AFFINE + np.eye(4, k=3)
    (tmp_path / "cut.nii.gz").write_bytes(
        save_image(tmp_path / "a.nii.gz", maps[0]).read_bytes()[:3000]
    )
    (tmp_path / "text.nii").write_text("not an image")
    for file, message in [
        (save_image(tmp_path / "shifted.nii", maps[20], shifted), "same space"),
        (save_image(tmp_path / "small.nii", maps[20, 1:]), "13 x 16 x 12"),
        (save_image(tmp_path / "empty.nii", maps[20] * np.nan), "No voxel has data"),
        (save_image(tmp_path / "mask.nii", maps[1] > 0), "like a mask"),
        (save_image(tmp_path / "copy.nii", maps[1]), "same values"),
        (save_image(tmp_path / "run.nii", maps[:3].T), "3 volumes"),
        (tmp_path / "cut.nii.gz", "damaged"),
        (tmp_path / "text.nii", "damaged"),
        (tmp_path / "absent.nii", "no file"),
    ]:
        file = file.rename(file.with_name(f"sub-99_{file.name}")) if file.exists() else file
        status, _, errors = cli("voxelwise", *files[:6], file, "--out", tmp_path / "out")
        assert (status, file.name in errors, message in errors) == (1, True, True), errors
    assert not (tmp_path / "out").exists()
    for invalid_table, formula, message in [
        (table[1:], "age", "no row for .*sub-01_con"),
        (table.assign(age=table["age"].mask(table.index == 4)), "age", "sub-05 has no age"),
        (table.assign(months=table["age"] * 12), "age + months", "months is collinear"),
        (
            table.replace({"group": {"gambling": "g"}}).assign(
                group=lambda t: t["group"].mask(t.index == 0, "contrl")
            ),
            "group",
            "contrl",
        ),
        (table, "age ~ group", "belongs after"),
    ]:
        with pytest.raises(tw.TrialwiseError, match=message):
            run_voxelwise_rft(files, invalid_table, formula=formula)


@pytest.fixture
def atlas(tmp_path):
    """An atlas with a finer grid than the maps, and the opposite x orientation."""
    affine = np.array([[2.0, 0, 0, -40], [0, 2, 0, -40], [0, 0, 2, -30], [0, 0, 0, 1]])
    x, y, _ = nib.affines.apply_affine(
        affine, np.moveaxis(np.indices((41, 41, 31)), 0, -1)
    ).transpose(3, 0, 1, 2)
    (tmp_path / "atlas.nii.txt").write_text(
        "1 Caudate_L 7001\r\n2 Caudate_R 7002\r\n5 =Frontal_Med 2\r\n"
    )
    return save_image(tmp_path / "atlas.nii.gz", np.where(y > 10, 5, np.where(x < 0, 1, 2)), affine)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "a.tsv",
            "index\tcolor\tname\n1\t#fff\tLeft area 4\n2\t#000\tLeft area 6\n5\t#111\tA, b 1",
        ),
        ("a.csv", ',Name,Index\r0,Left area 4,1.0\r1,Left area 6,2.0\r2,"A, b 1",5.0\r'),
        ("a.csv", '1,Left area 4\n2,Left area 6\n5,"A, b 1"\n'),
        ("a.txt", "1\tLeft area 4\n2\tLeft area 6\n5\tA, b 1\n"),
        ("a.txt", "# colours\n1  Left area 4  255 0\n2  Left area 6  255 0\n5  A, b 1  0 9\n"),
        ("a.txt", '1 9 0 1 "Left area 4"\n2 0 9 1 "Left area 6"\n5 0 0 1 "A, b 1"\n'),
        (
            "a.xml",
            '<atlas><type>Probabilistic</type><label index="0">Left area 4</label>'
            '<label index="1">Left area 6</label><label index="4">A, b 1</label></atlas>',
        ),
    ],
)
def test_atlas_labels(atlas, write, name, text):
    parsed = read_atlas(f"{atlas},{write(text, name)}")
    assert parsed.labels == {1: "Left area 4", 2: "Left area 6", 5: "A, b 1"}
    assert parsed.find_codes("AREA 6") == [2]
    with pytest.raises(tw.DataError, match="has codes 5, which its labels do not list"):
        read_atlas(f"{atlas},{write('0 a' + chr(10) + '1 b' + chr(10) + '2 c', 'b.txt')}")


@pytest.mark.slow
def test_command_writes_atlas_labels_and_figures(dataset, atlas, cli, tmp_path):
    options = ["--atlas", atlas, "--small-volume", "caudate", "--small-volume", "near=-14,-6,2,5"]
    out = tmp_path / "out"
    assert (
        cli("voxelwise", *dataset[0], *options, "--permutations", 200, "--plot", "--out", out)[0]
        == 0
    )
    clusters = pd.read_csv(out / "clusters.csv").query("p_fwe < 0.05").sort_values("x")
    assert clusters["label"].tolist() == ["Caudate_L", "Caudate_R"]
    assert_allclose(clusters[["x", "y", "z"]], [LEFT, RIGHT], atol=4)
    assert set(pd.read_csv(out / "small_volumes.csv")["volume"]) == {"caudate", "near"}
    assert (out / "glass_brain.png").exists()
    dataset[1].to_csv(tmp_path / "participants.csv")
    options = [
        "--participants",
        tmp_path / "participants.csv",
        "--formula",
        "group",
        "--correction",
        "rft",
    ]
    assert cli("voxelwise", *dataset[0], *options, "--out", out)[0] == 0
    assert {"t.nii.gz", "slices.png", "small_volumes.csv"}.isdisjoint(f.name for f in out.iterdir())
    assert (out / "t_ocd_minus_control.nii.gz").exists()


def test_regions(dataset, atlas):
    files, table, maps = dataset
    areas = {"front": FRONT, "sides": [LEFT, RIGHT], "caudate": "Caudate"}
    result = tw.regions(files, table, areas=areas, atlas=atlas, subgroup="ssri")
    front = maps[:, np.linalg.norm(WORLD - FRONT, axis=-1) <= 9].mean(axis=1)
    assert_allclose(result.values.query("region == 'front'")["effect"], front, atol=1e-6)
    assert_array_equal(result.masks["caudate"], WORLD[..., 1] <= 10)
    test = result.tests.query("region == 'front' and group == 'ocd'").iloc[0]
    p = stats.ttest_ind(front[14:24], front[:14], equal_var=False).pvalue
    assert_allclose(
        test[["p", "p_in_region", "p_corrected"]].astype(float), [p, 2 * p, 6 * p], rtol=1e-4
    )
    within = result.subgroups.query("region == 'front'").iloc[0]
    expected = stats.ttest_ind(front[14:24:2], front[15:24:2], equal_var=False).statistic
    assert (within["within"], within["t"]) == ("ocd", pytest.approx(expected, abs=1e-4))
    assert len(result.plot("subgroups").axes[0].patches) == 4

    split = tw.regions(files, areas={"sides": [LEFT, RIGHT]}, hemispheres="split")
    assert split.sizes[["region", "x"]].values.tolist() == [
        ["sides (left)", -14],
        ["sides (right)", 14],
    ]


@pytest.mark.slow
def test_regions_at_peaks(dataset, cli, tmp_path):
    files, table, _ = dataset
    run_voxelwise_rft(files, table, formula="group", test="mean").save(
        tmp_path / "mean", plot=False
    )
    table.to_csv(tmp_path / "participants.csv")
    options = ["--participants", tmp_path / "participants.csv", "--peaks", tmp_path / "mean"]
    for hemispheres, count in (("joined", 1), ("split", 2)):
        assert (
            cli("regions", *files, *options, "--hemispheres", hemispheres, "--out", tmp_path / "r")[
                0
            ]
            == 0
        )
        means = pd.read_csv(tmp_path / "r/means.csv")
        assert means["region"].nunique() == count == len(list(tmp_path.glob("r/region-*")))
        assert means["p"].isna().all()
    renamed = table.assign(participant=range(1, 31), patient=GROUPS != "control")
    with pytest.raises(tw.TrialwiseError, match="circular"):
        tw.regions(
            files, renamed, by="patient", peaks=run_voxelwise_rft(files, table, formula="group")
        )


@pytest.mark.slow
def test_a_small_high_variance_group_does_not_inflate_the_fwe_rate(tmp_path):
    """Without sign flips, the family-wise error rate is about 1/6."""
    rng, false_positive_count = np.random.default_rng(0), 0
    table = pd.DataFrame({"group": np.repeat(["control", "patient"], [20, 8])})
    for seed in range(150):
        maps = rng.normal(size=(10, 10, 10, 28)) * np.repeat([1, 3], [20, 8])
        file = save_image(tmp_path / "maps.nii", maps)
        result = tw.voxelwise(file, table, formula="group", permutations=100, seed=seed, workers=1)
        false_positive_count += (result.clusters["peak_p_fwe"] <= 0.05).any()
    assert false_positive_count <= stats.binom.ppf(0.99, 150, 0.05)
