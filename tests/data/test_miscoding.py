"""Miscoded tables are rejected, each option resolves its error, and correct tables are read."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from real_data import LAYOUTS, load_table, read_real_trials

import trialwise as tw
from trialwise.data.missing_codes import find_missing_codes

COLUMNS = ["participant", "session", "trial", "condition", "choice", "outcome"]
WEAK_LEARNER = {"alpha": 0.2, "beta": 2}


def simulate_table(participant_count=12, parameters=None, seed=1, conditions=("reward",)):
    task = tw.Reversal(conditions=conditions)
    return tw.simulate(task, "rl1", participant_count, parameters, seed=seed).trials.table


@pytest.fixture(scope="module")
def table():
    return simulate_table()[COLUMNS]


@pytest.fixture(scope="module")
def participant_table(table):
    ids = table["participant"].cat.categories
    iq = [99, 104, 121, 88, 110, 97, 115, 93, 102, 108, 126, 100]
    return pd.DataFrame({"participant": ids, "iq": iq, "arm": [1, 2, 3] * 4, "sex": [-1, 1] * 6})


def replace_values(table, column, rows, value):
    return table.assign(**{column: table[column].mask(table.index.isin(rows), value)})


@pytest.mark.slow
@pytest.mark.parametrize("path", LAYOUTS)
def test_correct_real_trials_are_read_without_warnings(shared, path):
    trials = read_real_trials(shared, path)
    assert (len(trials), trials.warnings) == (len(load_table(shared, path)), ())


def test_real_participants_tables_are_read_unchanged(shared):
    paths = list(shared.glob("data/*/*/participants.csv"))
    assert len(paths) >= 13
    for path in paths:
        expected = pd.read_csv(path).select_dtypes("number")
        expected = expected.drop(columns="participant", errors="ignore")
        assert_allclose(tw.read_table(path)[expected.columns].astype(float), expected)


AGES = list(range(18, 66))


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([*AGES, -999], [-999]),
        ([*AGES, 99], [99]),
        ([*AGES, -1], [-1]),
        ([*range(4, 11), -1], [-1]),
        ([*range(4, 11), -9], [-9]),
        ([-1, *range(3, 30)], []),
        ([*AGES, -99, -88, 998, 999], [-99, -88, 998, 999]),
        ([*AGES, 999.9], [999.9]),
        ([*range(40), -9], [-9]),
        ([1, 2] * 10 + [9], [9]),
        ([0, 1] * 5 + [-999] * 20, [-999]),
        ([1] * 9 + [-999], [-999]),
        ([-1150, -250, -25, 50, 100, -999], [-999]),
        ([*range(80, 100)], []),
        ([85, 90, 99], []),
        ([*range(-9, 20)], []),
        ([*range(-1, 20)], []),
        ([-1, 0, 1] * 10, []),
        ([-1, 1] * 10, []),
        ([1, 9] * 10, []),
        ([*range(100, 900), 999], []),
        ([*AGES, 150], []),
        ([np.nan], []),
    ],
)
def test_missing_codes_are_detected_by_distribution(values, expected):
    assert find_missing_codes(np.array(values, float)) == expected


class TestCovariateCodes:
    def test_rejected_on_reading(self, table, participant_table):
        coded = replace_values(participant_table, "iq", [3], -999)
        participant = participant_table["participant"][3]
        message = rf"Participant {participant} has iq = -999.*--missing -999.*--confirm iq"
        with pytest.raises(tw.DataError, match=message):
            tw.read_trials(table, coded)
        with pytest.raises(tw.DataError, match=message):
            tw.read_trials(table.merge(coded))
        with pytest.raises(tw.DataError, match=message):
            tw.read_table(coded)
        with pytest.raises(tw.DataError, match=message):
            tw.read_table(participant_table[["participant"]], coded)

    def test_missing_blanks_only_detected_codes(self, table, participant_table):
        coded, codes = replace_values(participant_table, "iq", [3], -999), [-999, -1, 99]
        expected = replace_values(participant_table, "iq", [3], np.nan)[["iq", "sex"]]
        joined = tw.read_trials(table, coded, missing=codes).participants
        assert_array_equal(joined[["iq", "sex"]], expected)
        merged = tw.read_trials(table.merge(coded), missing=codes).table
        assert_array_equal(merged.drop_duplicates("participant")[["iq", "sex"]], expected)

    @pytest.mark.slow
    def test_confirmed_value_reaches_the_fit(self, table, participant_table):
        trials = tw.read_trials(
            table, replace_values(participant_table, "iq", [3], 999), confirm="IQ"
        )
        fit = tw.fit(trials, "rl1", formula="~ iq", method="em")
        assert fit.settings["covariates"]["iq"]["mean"] == pytest.approx(2174 / 12)

    @pytest.mark.parametrize("code", [-1, -9, -99])
    def test_negative_age_is_rejected_by_every_route(self, table, participant_table, code):
        coded = participant_table.assign(age=[code, *range(1, 12)])
        with pytest.raises(tw.DataError, match=f"age = {code}"):
            tw.read_trials(table, coded)
        trials = tw.read_trials(table, participant_table)
        trials.participants["age"] = coded["age"].to_numpy()
        with pytest.raises(tw.DataError, match=f"age = {code}"):
            tw.fit(trials, "rl1", formula="~ age", method="em")

    def test_unknown_confirmed_column_is_rejected(self, table, participant_table):
        with pytest.raises(tw.DataError, match="no column 'qi'"):
            tw.read_trials(table, participant_table, confirm="qi")


class TestUnmappedPair:
    @pytest.mark.parametrize("name", ["state", "x"])
    @pytest.mark.parametrize("defect", ["none", "deleted row", "blank cell"])
    def test_bavard_is_rejected_under_any_name(self, shared, name, defect):
        table = load_table(shared, "bandit/bavard2018/trials.csv")
        table = table.rename(columns={"condition": name})
        if defect == "deleted row":
            table = table.drop(index=5)
        elif defect == "blank cell":
            table = replace_values(table, name, [5], None)
        with pytest.raises(tw.DataError, match=f"--column condition={name}.*--carry-over {name}"):
            tw.read_trials(table)
        assert tw.read_trials(table, carry_over=name).position.max() == 80
        mapped = tw.read_trials(table.dropna(subset=name), columns={"condition": name})
        assert mapped.position.max() == 20

    def test_unbalanced_pairs_with_equal_outcomes_are_rejected(self, shared):
        table = load_table(shared, "bandit/turi2017/trials.csv").sample(frac=0.9, random_state=1)
        with pytest.raises(tw.DataError, match="--column condition=x"):
            tw.read_trials(table.rename(columns={"condition": "x"}))

    def test_design_and_response_columns_are_not_pairs(self):
        table = simulate_table(200, {"alpha": 0.5, "beta": 8})
        rng = np.random.default_rng(1)
        derived = {
            "jitter": rng.integers(4, size=len(table)),
            "key": table["choice"] == table["side1"],
            "accuracy": table["choice"] == table["better"],
            "switched": table["choice"].diff() != 0,
            "last_choice": table["choice"].shift(),
            "last_outcome": table["outcome"].shift(),
            "winner": table["outcome1"] - table["outcome2"],
            "picture": table["choice"] + 2 * table["outcome"],
        }
        assert tw.read_trials(table[COLUMNS].assign(**derived)).warnings == ()


class TestSideCoding:
    def test_stolz_is_rejected_until_confirmed(self, shared, cli):
        path = shared / "data/bandit/stolz2022/trials_side_coded.csv"
        status, _, error = cli("check", path)
        assert status == 1
        assert all(text in error for text in ("screen side", "too little", "--confirm choice"))
        assert cli("check", path, "--confirm", "choice")[::2] == (0, "")

    @pytest.mark.slow
    def test_weak_learners_are_not_rejected(self):
        for seed in range(20):
            table = simulate_table(20, WEAK_LEARNER, seed)
            assert tw.read_trials(table[COLUMNS]).warnings == ()

    @pytest.mark.filterwarnings("ignore::trialwise.DataWarning")
    def test_near_random_learners_are_rejected_only_if_side_coded(self):
        for seed in range(8):
            table = simulate_table(30, {"alpha": 0.1, "beta": 1}, seed, ("reward", "avoidance"))
            tw.read_trials(table[COLUMNS])
        side = np.where(table["choice"] == table["side1"], 1, 2)
        with pytest.raises(tw.DataError, match="no learning"):
            tw.read_trials(table[COLUMNS].assign(choice=side))

    def test_simulated_files_are_exempt_until_edited(self, tmp_path):
        tw.simulate("reversal", "rl1", 40, {"alpha": 0.2, "beta": 1e-3}, seed=1).save(tmp_path)
        path = tmp_path / "trials.csv"
        assert tw.read_trials(path).warnings == ()
        path.write_text(path.read_text() + "\n")
        with pytest.warns(tw.DataWarning, match="no learning"):
            tw.read_trials(path)


class TestChoiceAndOutcomeCodes:
    @pytest.mark.parametrize(("step", "outcome"), [(33, None), (33, 0), (5, 0)])
    def test_misses_coded_3(self, table, step, outcome):
        rows = table.index[::step]
        coded = replace_values(table, "choice", rows, 3)
        coded = coded if outcome is None else replace_values(coded, "outcome", rows, outcome)
        with pytest.raises(tw.DataError, match=r"row 0: choice is '3'.*--missing 3.*--options 3"):
            tw.read_trials(coded)
        expected = replace_values(table, "choice", rows, np.nan)["choice"]
        assert_array_equal(tw.read_trials(coded, missing=3).table["choice"], expected)
        assert tw.read_trials(coded, options=3).options == 3

    @pytest.mark.parametrize("step", [33, 3])
    def test_outcome_code(self, table, step):
        rows = table.index[::step]
        coded = replace_values(table, "outcome", rows, -999)
        for settings in ({}, {"outcome_scale": 1}):
            with pytest.raises(tw.DataError, match=r"'-999'.*--missing -999.*--confirm outcome"):
                tw.read_trials(coded, **settings)
        trials = tw.read_trials(coded, missing=-999, confirm="choice")
        assert trials.outcome_scale == 1
        for name in ("choice", "outcome"):
            assert_array_equal(trials.table[name], replace_values(table, name, rows, np.nan)[name])
        renamed = coded.rename(columns={"outcome": "points"})
        confirmed = tw.read_trials(
            renamed, None, {"outcome": "points"}, confirm=["points", "choice"]
        )
        assert confirmed.outcome_scale == 999

    def test_forgone_outcome_code(self, table):
        coded = replace_values(table.assign(forgone=1 - table["outcome"]), "forgone", [4], -999)
        with pytest.raises(tw.DataError, match=r"forgone = -999.*--confirm forgone"):
            tw.read_trials(coded)
        forgone = tw.read_trials(coded, missing=-999).table["forgone"]
        assert list(np.flatnonzero(forgone.isna())) == [4]

    def test_missing_choice_code_leaves_real_losses(self, table):
        losses = table.assign(outcome=table["outcome"] - 1)
        assert_array_equal(tw.read_trials(losses, missing=-1).table["outcome"], losses["outcome"])

    @pytest.mark.parametrize(
        "path",
        [
            "bandit/bavard2018/trials.csv",
            "bandit/bahrami2020/trials.csv.gz",
            "hbayesdm/igt_exampleData.txt",
            "hbayesdm/prl_exampleData.txt",
            "two_step/wyckmans2019/trials.csv",
        ],
    )
    def test_running_total(self, shared, path):
        table, settings = load_table(shared, path), LAYOUTS[path][0]
        name = "outcome" if "outcome" in table else "reward"
        table[name] = table[name].groupby(table.get("participant", table.get("subjID"))).cumsum()
        with pytest.raises(tw.DataError, match=r"running total.*--confirm"):
            tw.read_trials(table, **settings)
        responses = table.columns.intersection([name, "choice"])
        assert len(tw.read_trials(table, confirm=responses, **settings)) == len(table)


class TestAmbiguousPredictor:
    @pytest.mark.slow
    def test_formula_needs_a_declaration(self, table, participant_table):
        def count_effects(formula, **settings):
            trials = tw.read_trials(table, participant_table, **settings)
            return len(tw.fit(trials, "rl1", formula=formula, method="em").effects)

        with pytest.raises(tw.DataError, match=r"values 1, 2, 3.*factor\(arm\).*scale\(arm\)"):
            count_effects("~ arm")
        # Three parameters, with three pairs of groups or one slope.
        assert count_effects("~ factor(arm)") == count_effects("~ arm", factor="arm") == 9
        assert count_effects("~ scale(arm)") == count_effects("~ arm", confirm="arm") == 3

    @pytest.mark.slow
    def test_saved_fit_needs_no_new_declaration(self, table, participant_table, tmp_path):
        for name in ("confirm", "factor"):
            trials = tw.read_trials(table, participant_table, **{name: "arm"})
            fit = tw.fit(trials, "rl1", formula="~ arm", method="em")
            fit.save(tmp_path / name)
            assert tw.load(tmp_path / name).plan.names == fit.plan.names


class TestNeutralCondition:
    @pytest.fixture
    def faces(self):
        table = simulate_table(conditions=("reward", "avoidance", "neutral"))[COLUMNS]
        return table.astype({"condition": str}).replace({"reward": "happy", "avoidance": "angry"})

    def test_other_designs_need_a_declaration(self, faces):
        with pytest.raises(tw.DataError, match=r"33%.*--unscored neutral.*--unscored none"):
            tw.read_trials(faces)
        assert tw.read_trials(faces, unscored=[]).table["scored"].all()
        marked = faces.assign(scored=faces["condition"] != "neutral")
        assert_array_equal(tw.read_trials(marked).table["scored"], marked["scored"])
        with pytest.raises(tw.DataError, match="--unscored neutral"):
            tw.read_trials(faces.assign(scored=1))
        scored = tw.read_trials(faces, unscored="neutral").table["scored"]
        assert_array_equal(scored, faces["condition"] != "neutral")

    def test_suzuki_design_keeps_its_default(self, faces):
        table = faces.replace({"happy": "Reward", "angry": "Avoidance"})
        assert_array_equal(tw.read_trials(table).table["scored"], table["condition"] != "neutral")
        respelled = table.replace({"neutral": "Neutral."})
        assert tw.read_trials(respelled).table["scored"].mean() == pytest.approx(2 / 3)


@pytest.mark.slow
def test_reading_warnings_are_saved_with_results(table, write, cli, tmp_path):
    halves = table.rename(columns={"session": "half"}).drop(columns="trial")
    path, output = write(halves.to_csv(index=False)), tmp_path / "out"
    for command in (
        ["fit", path, "--model", "rl1", "--method", "map"],
        ["describe", "win-stay-lose-shift", path],
    ):
        assert cli(*command, "--out", output)[0] == 0
    (message,) = (fit := tw.load(output)).trials.warnings
    assert "--column session=half" in message
    assert message in fit.verdict()
    for name in ("warnings.csv", "win_stay_lose_shift_warnings.csv"):
        assert list(pd.read_csv(output / name)["warning"]) == [message]
    assert cli(*command, "--out", output, "--column", "session=half")[0] == 0
    assert not (output / name).exists()


@pytest.mark.slow
def test_study_file_resolves_each_error(table, participant_table, write):
    write(table.to_csv(index=False))
    write(replace_values(participant_table, "iq", [3], -999).to_csv(index=False), "people.csv")
    text = '[data]\ntrials = "trials.csv"\nparticipants = "people.csv"\n'
    with pytest.raises(tw.TrialwiseError, match=r'missing = -999\..*confirm = "iq"\.'):
        tw.run_study(write(text, "study.toml"))
    for setting in ("missing = -999", 'confirm = "iq"\nfactor = "arm"'):
        assert tw.run_study(write(text + setting, "study.toml")).is_complete
