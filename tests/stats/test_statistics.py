"""Classical tests against their textbook formulas, and matching against brute force."""

from itertools import permutations
from math import comb

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import trialwise as tw


@pytest.fixture
def participant_table():
    rng, sizes = np.random.default_rng(1), [24, 9, 12]
    table = pd.DataFrame({"participant": [f"p{k:02}" for k in range(45)]})
    table["group"] = np.repeat(["HC", "OCD", "PG"], sizes)
    table["age"] = rng.uniform(20, 60, 45).round(1)
    table["gender"] = np.resize(["f", "m", "f"], 45)
    table["w"] = (
        rng.normal(np.repeat([0, 1, 0.3], sizes), np.repeat([1, 2, 1], sizes)) + table["age"] / 20
    )
    table["beta"] = rng.exponential(2, 45) ** 2
    return table


def test_welch_and_student(participant_table):
    a, b = (
        participant_table.loc[participant_table["group"] == group, "w"] for group in ("OCD", "HC")
    )
    parts, difference = np.array([a.var() / 9, b.var() / 24]), a.mean() - b.mean()
    df, se = parts.sum() ** 2 / (parts**2 / [8, 23]).sum(), np.sqrt(parts.sum())
    pooled = np.sqrt((8 * a.var() + 23 * b.var()) / 31)
    welch = tw.t_test(participant_table, "w", reference="hc", correction="bonferroni")
    assert list(welch["group"]) == ["OCD", "PG"]
    p = 2 * stats.t.sf(abs(difference) / se, df)
    expected = [difference / se, df, difference - stats.t.ppf(0.975, df) * se, p, min(1, 2 * p)]
    assert_allclose(welch.loc[0, ["t", "df", "ci_low", "p", "p_corrected"]].astype(float), expected)
    assert_allclose(
        welch.loc[0, "hedges_g"], difference / pooled * (1 - 3 / (4 * 31 - 1)), rtol=1e-4
    )
    student = tw.t_test(participant_table, "w", equal_variances=True)
    assert_allclose(student.loc[0, "t"], difference / pooled / np.sqrt(1 / 9 + 1 / 24))
    p = np.sort(student["p"])
    assert_allclose(
        np.sort(student["p_corrected"]), np.maximum.accumulate(p * [3, 2, 1]).clip(max=1)
    )


def test_paired_t_on_students_sleep_data():
    """The differences in Student (1908), for which R's t.test gives t = 4.0621 and p = 0.002833."""
    change = np.array([1.2, 2.4, 1.3, 1.3, 0.0, 1.0, 1.8, 0.8, 4.6, 1.4])
    table = pd.DataFrame(
        {
            "participant": [*range(10)] * 2,
            "drug": np.repeat([1, 2], 10),
            "hours": np.r_[0:10, np.arange(10) + change],
        }
    )
    result = tw.paired_t_test(table.sample(frac=1, random_state=0), "hours", "drug")
    assert_allclose(
        result[["difference", "t", "df", "p"]], [[1.58, 4.0621, 9, 0.002833]], rtol=1e-4
    )
    with pytest.raises(tw.DataError, match="several rows"):
        tw.t_test(table.rename(columns={"participant": "Subject"}), "hours", "drug")


def test_counts_on_the_tea_tasting_table():
    table = pd.DataFrame({"group": list("aaaabbbb"), "guess": list("mmmtmttt")})
    fisher = tw.count_test(table, "guess")
    assert_allclose(fisher[["p", "odds_ratio", "cramers_v"]], [[2 * 17 / comb(8, 4), 9, 0.5]])
    assert_allclose(tw.count_test(table, "guess", method="chi-square")["chi_square"], 2)


def test_fisher_with_three_categories():
    table = pd.DataFrame({"group": list("aaaabbbb"), "kind": list("xxxyyzzz")})
    assert_allclose(tw.count_test(table, "kind")["p"], 4 / comb(8, 4), atol=0.002)


def compute_residuals(y, *columns):
    design = np.column_stack([np.ones(len(y)), *columns]).astype(float)
    return y - design @ np.linalg.lstsq(design, y)[0]


def test_ancova_and_manova(participant_table):
    y, covariates = (
        participant_table[["w", "beta"]].to_numpy(),
        (participant_table["age"], participant_table["gender"] == "f"),
    )
    full = compute_residuals(
        y, *covariates, participant_table["group"] == "OCD", participant_table["group"] == "PG"
    )
    error, total = (
        full.T @ full,
        compute_residuals(y, *covariates).T @ compute_residuals(y, *covariates),
    )
    effect = np.diag(total - error)
    ancova = tw.ancova(participant_table, ["w", "beta"], covariates=["age", "gender"])
    assert_allclose(ancova["f"], effect / 2 / (np.diag(error) / 40))
    assert_allclose(ancova["partial_eta_squared"], effect / np.diag(total))
    manova = tw.manova(participant_table, ["w", "beta"], covariates=["age", "gender"])
    pillai = np.trace((total - error) @ np.linalg.inv(total))
    f = pillai / (2 - pillai) * 80 / 4
    expected = [pillai, np.linalg.det(error) / np.linalg.det(total), f, stats.f.sf(f, 4, 80)]
    assert_allclose(manova.loc[0, ["pillai", "wilks", "f", "p"]].astype(float), expected)


def test_levene_is_an_anova_on_distances_from_the_mean(participant_table):
    distance = (
        participant_table["w"] - participant_table.groupby("group")["w"].transform("mean")
    ).abs()
    expected = stats.f_oneway(*(part for _, part in distance.groupby(participant_table["group"])))
    assert_allclose(tw.levene(participant_table, "w")[["f", "p"]], [expected])


def test_pearson_leaves_out_incomplete_pairs(participant_table):
    participant_table.loc[0, "age"] = participant_table.loc[1, "w"] = np.nan
    r = participant_table["w"].corr(participant_table["age"])
    low = np.tanh(np.arctanh(r) - stats.norm.ppf(0.975) / np.sqrt(40))
    p = 2 * stats.t.sf(abs(r) * np.sqrt(41 / (1 - r**2)), 41)
    assert_allclose(
        tw.correlate(participant_table, "w", "age")[["n", "r", "ci_low", "p"]], [[43, r, low, p]]
    )
    assert_allclose(tw.correlate(participant_table, "w", ["w", "age"])["r"], [r])


def test_the_square_root_rule(participant_table):
    participant_table["normal"] = 5 + stats.norm.ppf(np.linspace(0.02, 0.98, 45))
    participant_table["signed"] = participant_table["beta"] - 1
    names = ["beta", "normal", "signed"]
    assert list(tw.normality(participant_table, names)["square_root"]) == [True, False, False]
    assert_allclose(
        tw.square_root_rule(participant_table, names)[names],
        participant_table[names].assign(beta=np.sqrt(participant_table["beta"])),
    )


def test_demographics(participant_table):
    table = tw.demographics(
        participant_table.assign(name=participant_table["participant"] + " Smith")
    )
    assert list(table["measure"].unique()) == ["age", "gender", "w", "beta"]
    row = table.query("measure == 'age' and group == 'PG'")
    ages = participant_table["age"].groupby(participant_table["group"])
    p = stats.ttest_ind(ages.get_group("PG"), ages.get_group("HC"), equal_var=False).pvalue
    assert_allclose(row[["n", "mean", "sd", "p"]], [[12, ages.mean()["PG"], ages.std()["PG"], p]])
    assert list(table.query("category == 'm'")["count"]) == [8, 3, 4]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: tw.t_test(t, "ww"), "Did you mean 'w'"),
        (lambda t: tw.t_test(t[:25], "w"), r"1 value\(s\) in group OCD"),
        (lambda t: tw.t_test(t[:9], "w"), "fewer than two groups"),
        (
            lambda t: tw.ancova(t.assign(age=[*t["age"][1:], "3O"]), "w", covariates="age"),
            "p44: age is '3O'",
        ),
        (lambda t: tw.ancova(t.assign(site=1), "w", covariates="site"), "is constant"),
        (lambda t: tw.manova(t.assign(v=2 * t["w"]), ["w", "v"]), "follows from the others"),
        (
            lambda t: tw.match_controls(t, controls="HC", ratio=3),
            "needs 18 controls with gender f, but there are 16",
        ),
    ],
)
def test_invalid_input_is_rejected(participant_table, call, message):
    with pytest.raises(tw.TrialwiseError, match=message):
        call(participant_table)


def test_matching_is_optimal_where_greedy_matching_is_not():
    ages = [30, 33, 31, 32, 27, 26, 38, 60]
    table = pd.DataFrame(
        {
            "participant": list("abcdefgh"),
            "group": ["x"] * 2 + ["control"] * 6,
            "age": ages,
            "gender": "f",
        }
    )
    best = min(
        sum((c - p) ** 2 for c, p in zip(chosen, [30, 30, 33, 33], strict=True))
        for chosen in permutations(ages[2:], 4)
    )
    pairs = tw.match_controls(table, ratio=2).pairs
    assert_allclose((pairs["distance"] ** 2).sum() * table["age"].var(), best)
    assert pairs["control"].is_unique


def test_controls_are_shared_between_groups(participant_table):
    shared = tw.match_controls(participant_table, controls="HC", ratio=2)
    gender = participant_table.set_index("participant")["gender"]
    assert (
        gender[shared.pairs["patient"]].to_numpy() == gender[shared.pairs["control"]].to_numpy()
    ).all()
    assert shared.samples.groupby(["comparison", "group"]).size().tolist() == [18, 9, 24, 12]
    assert_allclose(shared.balance.query("variable != 'age'")["difference_after"], 0, atol=1e-12)
    disjoint = tw.match_controls(participant_table, controls="HC", reuse=False)
    assert disjoint.pairs["control"].nunique() == 21
    shuffled = tw.match_controls(
        participant_table[::-1].set_index("participant"), controls="HC", reuse=False
    )
    pd.testing.assert_frame_equal(shuffled.pairs, disjoint.pairs)


@pytest.mark.parametrize("method", ["holm", "bonferroni"])
def test_corrections_match_statsmodels(method):
    from statsmodels.stats.multitest import multipletests

    from trialwise.stats.classical import adjust_p_values

    p = np.array([0.04, 0.01, np.nan, 0.012, 0.7, 0.04, 0.3])
    adjusted, is_defined = adjust_p_values(p, method), ~np.isnan(p)
    np.testing.assert_allclose(adjusted[is_defined], multipletests(p[is_defined], method=method)[1])
    assert np.isnan(adjusted[2])


@pytest.mark.parametrize("step", [0, 0.6])
def test_rounding_error_is_not_tested(participant_table, step):
    """The mean of 0.1 is inexact, and a test of the rounding error gives an arbitrary p."""
    table = participant_table.assign(w=0.1 + step * (participant_table["group"] != "HC"))
    later = participant_table.assign(w=participant_table["w"] + step, condition="later")
    results = [
        tw.t_test(table, "w"),
        tw.t_test(table, "w", equal_variances=True),
        tw.levene(table, "w"),
        tw.levene(participant_table.groupby("group").head(2), "w"),
        tw.ancova(table, "w", covariates="age"),
        tw.ancova(
            participant_table.assign(w=participant_table["age"] * 0.3), "w", covariates="age"
        ),
        tw.paired_t_test(pd.concat([participant_table.assign(condition="first"), later]), "w"),
    ]
    assert pd.concat(results)[["p", "p_corrected", "t", "f", "hedges_g"]].isna().all(axis=None)
    assert_allclose(results[0]["difference"], [step, step, 0], atol=1e-12)
    balance = tw.match_controls(table, exact=[], nearest=["age", "w"]).balance
    assert list(balance["difference_after"].isna()) == [False, True] * 2


def test_empty_columns_are_named(participant_table):
    with pytest.raises(tw.DataError, match="Column group is empty"):
        tw.demographics(participant_table.assign(group=np.nan))
    with pytest.raises(tw.DataError, match="No row has all of w, group, age"):
        tw.ancova(participant_table.assign(age=np.nan), "w", covariates="age")


def test_sites_that_are_coded_as_numbers_are_categories(participant_table):
    coded = participant_table.assign(Site_ID=np.resize([1, 2, 3, 3], 45))
    named = coded.assign(Site_ID=coded["Site_ID"].map({1: "Leeds", 2: "York", 3: "Hull"}))
    actual, expected = (tw.ancova(t, "w", covariates="Site_ID") for t in (coded, named))
    pd.testing.assert_frame_equal(actual, expected)
    slope = tw.ancova(coded.rename(columns={"Site_ID": "dose"}), "w", covariates="scale(dose)")
    assert slope.loc[0, "df_error"] == actual.loc[0, "df_error"] + 1
