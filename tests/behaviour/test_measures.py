"""Descriptive measures and exclusions, on tables small enough to compute by hand."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import trialwise as tw

MISS = np.nan


@pytest.fixture
def trials():
    gain = {
        "choice": [1, 1, MISS, 1, 2, 2],
        "outcome": [1, 0, 1, 0, 1, 1],
        "better": [1, 1, 1, 2, 2, 2],
    }
    loss = {"choice": [2, 2, 1, 1, 1, 1], "outcome": [0, -1, 0, -1, 0, 0], "better": 1}
    parts = [
        pd.DataFrame(
            gain | {"condition": "gain", "trial": range(1, 13, 2), "rt": [1, 1, 9, 1, 2, 5]}
        ),
        pd.DataFrame(loss | {"condition": "loss", "trial": range(2, 13, 2), "rt": 0.5}),
    ]
    return tw.read_trials(pd.concat(parts).assign(participant="a", arm="x"))


def test_accuracy_and_response_times_leave_out_misses(trials):
    accuracy = tw.accuracy(trials, by="arm")
    assert accuracy.to_numpy().tolist() == [
        ["a", "x", "gain", 0.8, 5],
        ["a", "x", "loss", 4 / 6, 6],
    ]
    assert_allclose(tw.response_times(trials)[["rt", "median_rt"]], [[2, 1], [0.5, 0.5]])


def test_an_avoided_loss_is_a_win_and_pairs_do_not_cross_a_miss(trials):
    table = tw.win_stay_lose_shift(trials)
    assert_allclose(
        table[["win_stay", "lose_shift", "wins", "losses"]], [[1, 1, 2, 1], [1, 0.5, 3, 2]]
    )


def test_curves_count_each_pairs_own_trials(trials):
    curve = tw.reversal_curve(trials, window=2)
    assert curve[["position", "accuracy"]].to_numpy().tolist() == [[-2, 1], [0, 0], [1, 1], [2, 1]]
    assert list(tw.learning_curve(trials).query("condition == 'loss'")["accuracy"]) == [
        0,
        0,
        1,
        1,
        1,
        1,
    ]


def test_history_rows_use_suzukis_coding(trials):
    rows = tw.history_rows(trials).query("condition == 'loss'")
    assert_array_equal(
        rows[["chose_first", "past_outcome", "past_choice"]].T,
        [[0, 1, 1, 1, 1], [0, -1, 0, 1, 0], [-1, -1, 1, 1, 1]],
    )
    two_back = tw.history_rows(trials, lags=2).query("condition == 'gain'")
    assert two_back.filter(like="past").to_numpy().tolist() == [[-1, 0, -1, 1]]


def test_wins_and_losses_in_one_condition_keep_their_sign():
    table = pd.DataFrame({"participant": "a", "choice": [1, 1, 2], "outcome": [1, -1, 1]})
    assert list(tw.history_rows(tw.read_trials(table))["past_outcome"]) == [1, -1]


def test_stay_rows_skip_incomplete_and_deleted_trials():
    table = pd.DataFrame(
        {
            "participant": "a",
            "trial": [1, 2, 3, 4, 6, 7],
            "choice1": [1, 1, 2, 2, 1, 2],
            "state": [2, 1, 2, 2, 1, 2],
            "choice2": [1, MISS, 1, 1, 1, 1],
            "reward": [1, 0, 0, 1, 1, 0],
        }
    ).assign(p11=0.3, p12=0.4, p21=0.7, p22=0.2)
    rows = tw.stay_rows(tw.read_trials(table))
    expected = [[2, 1, 1, -1, -1], [4, 1, -1, 1, 1], [7, 0, 1, 1, -1]]
    assert rows.drop(columns="participant").to_numpy().tolist() == expected


class TestExclusions:
    @pytest.fixture
    def table(self):
        table = tw.simulate("reversal", "rl1", 6, seed=1).trials.table.copy()

        def find_cell_rows(subject, condition, sessions=("1",)):
            return table.query(
                "participant == @subject and condition == @condition and session in @sessions"
            ).index

        table.loc[find_cell_rows("s1", "reward")[:7], "choice"] = MISS
        table.loc[find_cell_rows("s2", "reward")[:6], "choice"] = MISS
        table.loc[find_cell_rows("s3", "neutral"), "choice"] = MISS
        table.loc[find_cell_rows("s4", "avoidance", ("1", "2")), "choice"] = 2
        table.loc[find_cell_rows("s5", "avoidance"), "choice"] = 2
        return table

    def list_excluded(self, table, **rules):
        return list(tw.exclusions(tw.read_trials(table), **rules).query("excluded")["participant"])

    def test_the_papers_rules(self, table):
        trials = tw.read_trials(table)
        reasons = tw.exclusions(trials).query("excluded").set_index("participant")["reason"]
        assert reasons.to_dict() == {
            "s1": "missed 23.3% of trials in session 1 condition reward",
            "s4": "chose only one option in 2 cell(s)",
        }
        assert list(tw.exclude(trials).participants.index) == ["s2", "s3", "s5", "s6"]

    def test_thresholds_are_configurable(self, table):
        assert self.list_excluded(table, max_missed=0.1, max_one_option=0) == [
            "s1",
            "s2",
            "s4",
            "s5",
        ]
        assert self.list_excluded(table, one_option=False) == ["s1"]

    def test_perfect_performers_are_retained_without_reversals(self, table):
        assert self.list_excluded(table.assign(better=2)) == ["s1"]
        assert self.list_excluded(table.drop(columns="better"), one_option=True) == ["s1", "s4"]


def test_deleted_rows_count_as_misses_and_subsets_make_no_new_neighbours():
    table = tw.simulate(tw.Reversal(1, 40, ("reward",)), "rl1", 2, seed=1).trials.table
    is_deleted = table["trial"] % 4 == 2
    blanked, deleted = (
        tw.read_trials(table.assign(choice=table["choice"].mask(is_deleted))),
        tw.read_trials(table[~is_deleted]),
    )
    for analysis in (tw.history_rows, tw.learning_curve, tw.exclusions):
        pd.testing.assert_frame_equal(analysis(deleted), analysis(blanked))
    with pytest.raises(tw.DataError, match="No answered trial follows"):
        tw.history_rows(tw.read_trials(table.assign(odd=table["trial"] % 2)).select(odd=1))


def test_rare_large_outcome_leaves_other_rewards_as_wins():
    table = pd.DataFrame(
        {"participant": "a", "trial": range(100), "choice": 1, "outcome": [0, 1] * 49 + [50, 0]}
    )
    result = tw.win_stay_lose_shift(tw.read_trials(table, outcome_scale=1))
    assert_array_equal(result[["wins", "losses"]], [[50, 49]])


def test_a_negative_response_time_is_rejected_only_where_it_matters():
    trials = tw.read_trials(
        pd.DataFrame({"participant": "a", "choice": 1, "outcome": 1, "rt": [1, -999]})
    )
    with pytest.raises(tw.DataError, match="row 1: rt is '-999'"):
        tw.response_times(trials)


@pytest.mark.parametrize(
    "measure", ["accuracy", "response_times", "learning_curve", "reversal_curve"]
)
def test_a_measure_needs_an_answered_trial(trials, measure):
    with pytest.raises(tw.DataError, match="No trial counts"):
        getattr(tw, measure)(tw.read_trials(trials.table.assign(choice=MISS)))


@pytest.mark.slow
def test_curve_is_drawn_while_half_of_participants_remain():
    rows = [
        (participant, k + 1, 1.0)
        for participant, last in enumerate([3, 4, 5, 9])
        for k in range(last)
    ]
    table = pd.DataFrame(rows, columns=["participant", "position", "accuracy"])
    assert list(tw.plots.curve(table).axes[0].lines[0].get_xdata()) == [1, 2, 3, 4, 5]
