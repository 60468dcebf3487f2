"""Second-level defaults that prevent false positives when an assumption is violated."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from brains import save_image
from numpy.testing import assert_allclose
from scipy import special, stats

import trialwise as tw
from trialwise.imaging.second_level.statistic import TStatistic, compute_robust_estimates

REGIONS = {"all": (22, -26, -18, 9)}


def save_grey_matter(directory, ids, values):
    """A morphometry directory with one map per ID. Returns the intracranial volumes."""
    rng = np.random.default_rng(0)
    files = [f"{participant}.nii" for participant in ids]
    for name, value in zip(files, values, strict=True):
        save_image(directory / name, value + rng.normal(0, 1e-3, (3, 3, 3)))
    for name in ("grey_mask.nii.gz", "mean_grey.nii.gz"):
        save_image(directory / name, np.ones((3, 3, 3)))
    volumes = pd.DataFrame({"participant": ids, "image": files, "smoothed": files})
    volumes["intracranial_ml"] = rng.normal(1500, 90, len(ids))
    volumes.to_csv(directory / "volumes.csv", index=False)
    (directory / "quality.csv").write_text(f"image,error\n{files[0]},\n")
    (directory / "morphometry.json").write_text('{"trialwise_format": 1}')
    return volumes["intracranial_ml"].to_numpy()


@pytest.fixture(scope="module")
def ageing_dataset(tmp_path_factory):
    """Grey matter is quadratic in age, and the patients' ages have the wider range."""
    directory, rng = tmp_path_factory.mktemp("grey"), np.random.default_rng(1)
    table = pd.DataFrame({"participant": [f"p{index:02}" for index in range(40)]}).assign(
        group=np.repeat(["control", "patient"], 20),
        age=np.concatenate([rng.uniform(35, 50, 20), rng.uniform(20, 80, 20)]),
        sex=rng.choice(["F", "M"], 40),
    )
    values = 0.8 - 2e-4 * (table["age"] - 45) ** 2 + rng.normal(0, 0.02, 40)
    return directory, table, save_grey_matter(directory, table["participant"], values)


def test_a_quadratic_age_effect_is_not_a_group_difference(ageing_dataset):
    directory, table, icv = ageing_dataset
    result = tw.regions(directory, table, areas=REGIONS)
    data = table.assign(y=result.values["effect"], icv=icv)
    expected = smf.ols("y ~ group + icv + sex + age + I(age**2)", data).fit()
    assert result.tests["estimate"][0] == pytest.approx(expected.params["group[T.patient]"])
    linear = tw.regions(
        directory, table, areas=REGIONS, formula="group + intracranial_ml + age + sex", adjust=False
    )
    assert linear.tests["p"][0] < 0.05 < result.tests["p"][0]


@pytest.mark.parametrize(
    ("formula", "has_square"),
    [("group + age", True), ("age + group", False), ("group + age + I(age^2)", False)],
)
def test_age_is_squared_only_as_a_linear_nuisance(ageing_dataset, formula, has_square):
    result = tw.regions(*ageing_dataset[:2], areas=REGIONS, formula=formula)
    assert ("age_squared" in result.settings["formula"]) == has_square


@pytest.mark.parametrize(
    ("age", "sex"), [("Age_at_MRI", "biological_sex"), ("interviewAge", "Geschlecht")]
)
def test_age_and_sex_are_found_under_other_names(ageing_dataset, age, sex):
    directory, table, _ = ageing_dataset
    renamed = table.rename(columns={"age": age, "sex": sex})
    renamed.insert(1, "age_of_onset", range(40))
    renamed.insert(1, "dosage", np.sin(range(40)))
    expected, actual = (
        tw.regions(directory, participants, areas=REGIONS) for participants in (table, renamed)
    )
    assert_allclose(actual.tests["t"], expected.tests["t"])


def test_robust_degrees_of_freedom_match_the_closed_form():
    """For two groups, from Imbens and Kolesár 2016. The statistic is then Welch's."""
    n0, n1 = 27, 3
    matrix = np.column_stack([np.ones(30), np.repeat([0, 1], [n0, n1])])
    values = np.random.default_rng(0).normal(size=(1, 30))
    statistic = TStatistic(matrix, np.array([0.0, 1]), np.zeros(30, int))
    _, t, df = compute_robust_estimates(statistic, values)
    assert_allclose(t, stats.ttest_ind(values[0, n0:], values[0, :n0], equal_var=False).statistic)
    assert_allclose(df, 30**2 * (n0 - 1) * (n1 - 1) / (n1**2 * (n1 - 1) + n0**2 * (n0 - 1)))


@pytest.mark.slow
def test_a_high_leverage_participant_does_not_inflate_false_positives(tmp_path):
    """With equal_variances, about a quarter of the regions and half of the peaks have p <= .05."""
    rng, region_count = np.random.default_rng(0), 60
    table = pd.DataFrame({"score": np.append(rng.normal(size=29), 4)})
    maps = rng.normal(size=(5 * region_count, 5, 5, 30)) * np.append(np.ones(29), 3)
    file = save_image(tmp_path / "maps.nii", maps, np.diag([2.0, 2, 2, 1]))
    spheres = {f"sphere {index}": (4 + 10 * index, 4, 4, 4) for index in range(region_count)}
    limit = stats.binom.ppf(0.99, region_count, 0.05)
    for equal_variances in (False, True):
        options = {"formula": "score", "equal_variances": equal_variances}
        regions = tw.regions(file, table, areas=spheres, **options).tests["p"]
        peaks = tw.voxelwise(
            file, table, small_volumes=spheres, permutations=100, workers=1, **options
        ).small_volumes.groupby("volume")["peak_p_fwe"]
        for p in (regions, peaks.min()):
            assert ((p <= 0.05).sum() > limit) == equal_variances


@pytest.fixture(scope="module")
def simulated_dataset(tmp_path_factory):
    directory = tmp_path_factory.mktemp("grey")
    trials = tw.simulate(tw.Reversal(trials=15), "rl1", 20, seed=1).trials
    ids = trials.participants.index
    icv = save_grey_matter(directory, ids, np.random.default_rng(2).normal(0.5, 0.05, 20))
    return directory, trials, icv


@pytest.mark.slow
@pytest.mark.parametrize(
    ("formula", "scale", "transform"),
    [
        ("beta", "link", np.log),
        ("log(beta)", "link", np.log),
        ("alpha", "link", special.logit),
        ("start", "link", None),
        ("alpha", "natural", np.positive),
    ],
)
def test_estimates_predict_on_the_link_scale(simulated_dataset, formula, scale, transform):
    directory, trials, icv = simulated_dataset
    model = tw.MODELS["rl1"].free("start")
    fit = tw.fit(trials, model, method="map", starts=2)
    options = {"fit": fit, "formula": formula, "parameter_scale": scale}
    result = tw.regions(directory, areas=REGIONS, **options)
    name = formula.removeprefix("log(").removesuffix(")")
    x = (transform or fit.model.declared[name].link.forward)(fit.participants[name].to_numpy())
    data = pd.DataFrame({"y": result.values["effect"], "x": x, "icv": icv})
    expected = smf.ols("y ~ x + icv", data).fit(cov_type="HC2")
    assert_allclose(
        result.tests.loc[0, ["estimate", "t"]].astype(float),
        [expected.params["x"], expected.tvalues["x"]],
        rtol=1e-6,
    )
    effect = tw.voxelwise(directory, permutations=20, **options).image("effect").get_fdata()
    assert effect.sum() * 0.064 == pytest.approx(expected.params["x"], rel=1e-3)


def test_maximum_likelihood_estimates_at_a_bound_are_rejected(simulated_dataset):
    directory, trials, _ = simulated_dataset
    fit = tw.fit(trials, "rl2", method="mle", starts=2)
    options = {"fit": fit, "areas": REGIONS}
    for formula, scale in (("alpha_pos", "link"), ("beta", "link"), ("log(beta)", "link")):
        with pytest.raises(tw.DataError, match=r"are at a bound or on a ridge.* MAP"):
            tw.regions(directory, formula=formula, parameter_scale=scale, **options)
    result = tw.regions(directory, formula="alpha_pos", parameter_scale="natural", **options)
    assert_allclose(result.values["predictor"], fit.participants["alpha_pos"])


def test_a_parameter_split_by_condition_is_a_predictor(simulated_dataset):
    directory, trials, _ = simulated_dataset
    fit = tw.fit(trials, "rl1", formula="~ condition", method="map", starts=2)
    result = tw.regions(directory, fit=fit, formula="`beta[reward]`", areas=REGIONS)
    assert_allclose(result.values["predictor"], np.log(fit.participants["beta[reward]"]))
