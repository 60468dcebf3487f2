"""Wins, missing codes and predictors coded 1, 2, 3, in the analyses that need no learning model."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from real_data import load_table, read_real_trials
from scipy import stats

import trialwise as tw


def test_iowa_wins_are_net_gains(shared):
    path = "iowa/steingroever2015/trials.csv.gz"
    table = load_table(shared, path)
    following = table.groupby("participant")["deck"].shift(-1)
    pairs = table.assign(stayed=following == table["deck"])[following.notna()]
    expected = pairs[pairs["outcome"] > 0].groupby("participant")["stayed"].agg(["mean", "size"])
    result = tw.win_stay_lose_shift(read_real_trials(shared, path))
    assert_allclose(result[["win_stay", "wins"]], expected)


def test_small_gain_beside_losses_is_a_win():
    table = pd.DataFrame({"participant": "a", "choice": 1, "outcome": [-5, 5, 100] * 10 + [5]})
    result = tw.win_stay_lose_shift(tw.read_trials(table))
    assert_allclose(result[["wins", "losses"]], [[20, 10]])


@pytest.fixture(scope="module")
def participant_table():
    arm = np.tile([1, 2, 3], 6)
    score = np.random.default_rng(1).normal(3.0 * (arm == 2))
    ids = [f"s{index + 1:02}" for index in range(18)]
    return pd.DataFrame({"participant": ids, "group": ["a", "b"] * 9, "arm": arm, "score": score})


@pytest.mark.filterwarnings("ignore::trialwise.ConvergenceWarning")
def test_stay_regression_needs_a_declaration(participant_table):
    table = tw.simulate(tw.TwoStep(60), "hybrid", 18, seed=1).trials.table

    def get_terms(**settings):
        trials = tw.read_trials(table, participant_table, **settings)
        return set(tw.stay_regression(trials, None, "arm", random="intercepts").coefficients.index)

    with pytest.raises(tw.DataError, match=r"--factor arm.*--confirm arm"):
        get_terms()
    assert {"arm2", "arm3"} <= get_terms(factor="arm")
    assert "arm" in get_terms(confirm="arm")


@pytest.mark.filterwarnings("ignore::trialwise.ConvergenceWarning")
def test_glmm_needs_a_declaration(participant_table):
    rows = participant_table.loc[participant_table.index.repeat(20)].reset_index(drop=True)
    rows["y"] = np.random.default_rng(1).integers(2, size=len(rows))
    with pytest.raises(tw.DataError, match=r"factor\(arm\).*I\(arm\)"):
        tw.glmm("y ~ arm + (1 | participant)", rows)
    for term, expected in (("factor(arm)", 3), ("I(arm)", 2), ("arm + I(arm^2)", 3)):
        assert len(tw.glmm(f"y ~ {term} + (1 | participant)", rows).coefficients) == expected


def test_table_commands_refuse_a_missing_code_until_declared(
    participant_table, write, cli, tmp_path
):
    coded = participant_table.assign(iq=[-999, *range(90, 107)])
    path = write(coded.to_csv(index=False))
    command = ["test", "pearson", path, "--columns", "score", "--against", "iq"]
    for arguments in (command, ["demographics", path]):
        status, _, error = cli(*arguments)
        assert (status, "iq = -999" in error) == (1, True)
        assert cli(*arguments, "--confirm", "iq")[0] == 0
    assert cli(*command, "--missing", "-999", "--out", tmp_path / "out")[0] == 0
    expected = stats.pearsonr(coded["score"][1:], coded["iq"][1:]).statistic
    assert_allclose(pd.read_csv(tmp_path / "out/pearson.csv")["r"], expected)


def test_ancova_adjusts_for_each_level(participant_table):
    expected = smf.ols("score ~ group + C(arm)", participant_table).fit().pvalues["group[T.b]"]
    assert_allclose(tw.ancova(participant_table, "score", covariates="arm")["p"], expected)


def test_demographics_counts_each_level(participant_table):
    table = tw.demographics(participant_table, columns="arm")
    assert list(table["category"]) == list("112233")
    assert list(table["count"]) == [3] * 6


@pytest.mark.filterwarnings("ignore::trialwise.ConvergenceWarning")
@pytest.mark.parametrize(
    "analyse",
    [
        lambda table, **options: tw.t_test(table, "iq", **options),
        lambda table, **options: tw.levene(table, "iq", **options),
        lambda table, **options: tw.normality(table, "iq", **options),
        lambda table, **options: tw.square_root_rule(table, "iq", **options),
        lambda table, **options: tw.correlate(table, "score", "iq", **options),
        lambda table, **options: tw.ancova(table, "score", covariates="scale(iq)", **options),
        lambda table, **options: tw.manova(table, ["score", "iq"], **options),
        lambda table, **options: tw.demographics(table, **options),
        lambda table, **options: tw.match_controls(
            table, controls="a", exact=(), nearest="iq", **options
        ),
        lambda table, **options: tw.glmm(
            "y ~ iq + (1 | participant)",
            pd.concat([table.assign(y=0), table.assign(y=1)]),
            **options,
        ),
    ],
)
def test_dataframe_with_a_missing_code_is_rejected_until_confirmed(participant_table, analyse):
    coded = participant_table.assign(iq=[-999, *range(90, 107)])
    with pytest.raises(tw.DataError, match=r"s01 has iq = -999.*confirm='iq'"):
        analyse(coded)
    analyse(coded, confirm="iq")


@pytest.mark.parametrize("analyse", [tw.t_test, tw.levene, tw.ancova, tw.demographics])
def test_missing_code_is_not_a_group(participant_table, analyse):
    with pytest.raises(tw.DataError, match="group = -999"):
        analyse(participant_table.assign(group=[-999, -999, *[1, 2] * 8]), columns="score")
