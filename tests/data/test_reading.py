"""Reading is invariant to the file dialect, and rejects ambiguous tables."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from pandas.testing import assert_frame_equal

import trialwise as tw

ROWS = [
    ["participant", "trial", "choice", "outcome", "rt"],
    ["007", "1", "1", "0.5", "0.61"],
    ["007", "2", "", "", ""],
    ["007", "3", "2", "-1", "1.25"],
    ["7", "1", "2", "0", "0.7"],
    ["Zoë", "1", "1", "0.5", "0.9"],
]
HEADER = "participant,trial,choice,outcome\n"


def make_table(choices, **columns):
    return pd.DataFrame({"participant": "a", "choice": choices, "outcome": 1, **columns})


@given(
    separator=st.sampled_from([",", ";", "\t", "|", ", "]),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "cp1252", "utf-16"]),
    title=st.sampled_from([[], ["Study 3: participant, trial and more", ""], ["", ""]]),
    case=st.sampled_from([str.lower, str.upper, str.title]),
    blank=st.sampled_from(["", "NA", "NaN", "n/a"]),
    quoted=st.booleans(),
    decimal_comma=st.booleans(),
    has_blank_lines=st.booleans(),
)
def test_reading_is_invariant_to_text_dialect(
    tmp_path_factory,
    separator,
    ending,
    encoding,
    title,
    case,
    blank,
    quoted,
    decimal_comma,
    has_blank_lines,
):
    def format_line(cells):
        cells = [cell.replace(".", ",") if decimal_comma else cell for cell in cells]
        return separator.join(f'"{c}"' if quoted or "," in c else c or blank for c in cells)

    lines = [*title, format_line(map(case, ROWS[0])), *map(format_line, ROWS[1:])]
    path = tmp_path_factory.mktemp("saved") / "trials.txt"
    path.write_bytes((ending * (1 + has_blank_lines)).join([*lines, ""]).encode(encoding))
    table = tw.read_trials(path).table
    assert list(table["participant"]) == ["007", "007", "007", "7", "Zoë"]
    assert_array_equal(table["choice"], [1, np.nan, 2, 2, 1])
    assert_array_equal(table["outcome"], [0.5, np.nan, -1, 0, 0.5])
    assert_array_equal(table["rt"], [0.61, np.nan, 1.25, 0.7, 0.9])


@pytest.mark.parametrize(
    ("written", "settings", "expected"),
    [
        ([0, 1, 1], {}, [1, 2, 2]),
        ([2, 2, 2], {}, [2, 2, 2]),
        (["right", "Left", " left"], {}, [2, 1, 1]),
        ([39, 37, 37], {}, [2, 1, 1]),
        (["1.0", "2", "None"], {}, [1, 2, np.nan]),
        ([1, 2, -1.0], {"missing": -1}, [1, 2, np.nan]),
        ([1, 2, 0], {"missing": [0]}, [1, 2, np.nan]),
        ([0, 1, 2], {"options": 3}, [1, 2, 3]),
        ([1, 2, 3, 4], {}, [1, 2, 3, 4]),
        ([1, 4, 4], {"options": 4}, [1, 4, 4]),
    ],
)
def test_codes_of_choices(written, settings, expected):
    assert_array_equal(tw.read_trials(make_table(written), **settings).table["choice"], expected)


def test_pairs_can_have_disjoint_codes():
    trials = tw.read_trials(make_table([1, 2, 4, 3, 6, 5], condition=list("xxyyzz")))
    assert trials.options == 2
    assert list(trials.table["choice"]) == [1, 2, 2, 1, 2, 1]


@pytest.mark.parametrize(
    ("choices", "invalid_code"),
    [
        ([1, 2, 1, -1], "-1"),
        ([1, 2, 1, 999], "999"),
        ([1, 2, 1, 2, 0], "0"),
        ([1] * 30 + [-1], "-1"),
        ([1, 2] * 40 + [3], "3"),
        ([1, 2, 1, 1.5], "1.5"),
        (["l", "r", "l", "r", "timeout"], "timeout"),
    ],
)
def test_an_undeclared_code_is_rejected(choices, invalid_code):
    with pytest.raises(
        tw.DataError, match=rf"row {len(choices) - 1}: choice is '{invalid_code}'.*--missing"
    ):
        tw.read_trials(make_table(choices))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        (HEADER, "no rows"),
        ("\0\1\2PK", "not a text file"),
        ("id,key,outcome\n1,1,1\n", "no column participant, choice.*id, key, outcome.*--column"),
        ("participant,choice,Choice,outcome\na,1,2,1\n", "two columns called 'choice'"),
        (HEADER + "a,1,1,1\n,2,1,1\n", "row 3: participant is empty"),
        (HEADER + "a,1,1,1\nA,2,1,1\n", "row 3: participant is 'A'.*letter case"),
        (HEADER + "a,1,1,1\na,1,2,0\n", "row 3: trial is '1'.*already has that trial at .*row 2"),
        (HEADER + "a,1.5,1,1\n", "row 2: trial is '1.5'"),
        (HEADER + "a,1,1,\n", "row 2: outcome is empty"),
        (HEADER + "a,1,1,inf\n", "row 2: outcome is 'inf'"),
        (HEADER + 'a,1,1,"1,000"\n', "decimals or thousands"),
        (HEADER + "a,1,1,0,5\n", "row 2 has more cells"),
        (HEADER + "a,1,1,0,5,6\n", "row 2 has more cells"),
        (HEADER + "a,1,1,0\na,2,1,0,5,6\n", "row 3 has more cells"),
        (HEADER + 'a,1,1,"0\na,2,1,0\n', "never closed"),
        (HEADER + "a,1,1,1\na,2", "row 3 is truncated"),
        (HEADER + "a,1,1,1\na,2\n\n", "row 3 is truncated"),
        (HEADER + "a,1,1,1\n\na,2\na,3,1,1\n", "row 4 is truncated"),
        (HEADER + '"a,\nb",1,,\r\n"a,,",2\r\na,3,1,1\r\n', "row 3 is truncated"),
        (HEADER + "a,1\na,2\na,3\na,4,,\na,5,1,1\n", "row 2 is truncated"),
        (HEADER + "a,1\na,2,1,1\na,3\na,4\na", "row 6 is truncated"),
        ("subjID trial choice outcome\na 1 1 1\na  2  1\na 3 1 1\n", "row 3 is truncated"),
        (
            HEADER + "".join(f"a,{k},1,{k % 2 / 2:g}\n" for k in range(30))[:-2],
            "row 31 is truncated",
        ),
        (HEADER + "".join(f"a,{k},1,25\n" for k in range(20))[:-2], "row 21 is truncated"),
        (
            HEADER + "".join(f"a,{k},1,1\n" for k in range(99)) + "a,99,1,999\n",
            "row 101: outcome is '999'",
        ),
    ],
)
def test_bad_files_are_rejected_with_their_cause(write, text, message):
    with pytest.raises(tw.DataError, match=f"trials.csv.*{message}"):
        tw.read_trials(write(text))


def test_consistently_ragged_rows_and_footers_are_accepted(write):
    ragged = tw.read_trials(write(HEADER + "a,1\na,2,2,1\na,3\na,4"))
    assert_array_equal(ragged.table["choice"], [np.nan, 2, np.nan, np.nan])
    footer = write(HEADER + "a,1,,\na,2,2,1\n\nextraInfo\ndate,\n")
    assert len(tw.read_trials(footer, keep={"trial": "*"})) == 2


def test_an_outcome_on_a_missed_trial_is_ignored():
    trials = tw.read_trials(make_table([1, None, None], outcome=["2", "999", "too slow"]))
    assert trials.outcome_scale == 2


def test_mapped_column_overrides_standard_name():
    trials = tw.read_trials(make_table([1, 1], stimulus=[2, 1]), columns={"choice": "Stimulus"})
    assert list(trials.table["choice"]) == [2, 1]


def test_rows_are_sorted():
    ordered = make_table([1, 2, 2, 1, 1, 2], session=[2, 2, 2, 10, 10, 10], trial=[1, 2, 10] * 2)
    shuffled = tw.read_trials(ordered.iloc[[5, 2, 0, 4, 1, 3]]).table
    assert_frame_equal(shuffled, tw.read_trials(ordered).table, check_categorical=False)


def test_trials_numbered_within_each_pair_keep_their_interleaving():
    table = tw.read_trials(
        make_table([1, 2, 1, 2], condition=list("xxyy"), trial=[2, 1, 1, 2])
    ).table
    assert list(zip(table["condition"], table["trial"], strict=True)) == [
        ("x", 1),
        ("x", 2),
        ("y", 1),
        ("y", 2),
    ]


def compute_second_value(table, model, signal, **settings):
    """The learned value on the second of two rewarded trials: 0 only if learning restarted."""
    parameters = pd.DataFrame(0.5, ["a"], list(tw.MODELS[model].parameters))
    return tw.signals(tw.read_trials(table, **settings), model, parameters)[signal].iloc[1]


@pytest.mark.parametrize("stage", ["block", "run"])
def test_bandit_blocks_must_be_declared(stage):
    table = make_table([1, 1], trial=[1, 2], **{stage: [1, 2]})
    with pytest.raises(tw.DataError, match=f"--restart {stage}.*--carry-over {stage}"):
        tw.read_trials(table)
    assert compute_second_value(table, "rl1", "value", restart=stage) == 0
    assert compute_second_value(table, "rl1", "value", carry_over=stage) == 0.5


def test_two_step_blocks_are_pauses_and_sessions_may_need_declaring():
    table = pd.DataFrame(
        {"participant": "a", "choice1": [1, 1], "state": 1, "choice2": 1, "reward": 1}
    )
    assert compute_second_value(table.assign(block=[1, 2], trial=1), "hybrid", "value2") == 0.5
    assert compute_second_value(table.assign(session=[1, 2], trial=1), "hybrid", "value2") == 0
    continuous = table.assign(session=[1, 2], trial=[1, 2])
    with pytest.raises(tw.DataError, match="run on across sessions"):
        tw.read_trials(continuous)
    assert compute_second_value(continuous, "hybrid", "value2", carry_over="session") == 0.5
    assert compute_second_value(continuous, "hybrid", "value2", restart="session") == 0


def test_transitions_must_match_the_declared_structure():
    table = tw.simulate("two-step", "hybrid", 20, seed=1).trials.table
    by_side = table.assign(choice1=np.random.default_rng(1).integers(1, 3, len(table)))
    with pytest.raises(tw.DataError, match=r"(49|50|51)% of trials, not 70%.*screen side"):
        tw.read_trials(by_side)
    flipped = table.assign(
        state=table["state"].where(table["participant"] != "s07", 3 - table["state"])
    )
    with pytest.raises(tw.DataError, match="participant s07"):
        tw.read_trials(flipped)


def test_unscored_conditions():
    table = make_table([1, 1], condition=["Neutral", "gain"])
    assert list(tw.read_trials(table, unscored="neutral").table["scored"]) == [False, True]
    assert list(tw.read_trials(table, unscored=[]).table["scored"]) == [True, True]
    assert list(tw.read_trials(table, unscored="gain").table["scored"]) == [True, False]


class TestParticipants:
    trials = pd.DataFrame({"participant": ["007", "b"], "choice": 1, "outcome": 1})

    def test_join_by_id_and_merge_spellings(self, write):
        participant_table = write(
            "Participant;Group;age\nextra;x;1\nB;control ;20,5\n007;Control;31\n"
        )
        joined = tw.read_trials(self.trials, participant_table).participants
        assert joined.to_dict("list") == {"Group": ["Control", "Control"], "age": [31, 20.5]}

    @pytest.mark.parametrize(
        ("text", "message"),
        [
            ("participant,group\n7,x\nb,x\n", "no row for participant 007. It does list 7"),
            ("participant,group\n007,x\nb,x\nb,y\n", "row 4.*listed twice"),
            ("participant,group\n007,x\nb,NA\n", "Participant b has no group"),
        ],
    )
    def test_invalid_tables_are_rejected(self, write, text, message):
        with pytest.raises(tw.DataError, match=message):
            tw.read_trials(self.trials, write(text)).get_groups("group")


def test_ids_that_all_look_like_numbers_stay_text(write):
    trials = tw.read_trials(write("participant,choice,outcome\n007,1,1\n7,1,1\n1e3,1,1\n7.0,1,1\n"))
    assert list(trials.participants.index) == ["007", "7", "1e3", "7.0"]


@pytest.mark.parametrize("outlier", [9, 11, -99, 999])
def test_outlier_among_binary_outcomes_is_rejected(outlier):
    table = make_table([1, 2] * 100, trial=range(200), outcome=[0, 1] * 99 + [outlier] * 2)
    with pytest.raises(tw.DataError, match=f"row 198: outcome is '{outlier}'"):
        tw.read_trials(table)


def test_a_full_stop_is_a_key_among_letters_and_a_blank_among_numbers():
    assert_array_equal(tw.read_trials(make_table(["z", ".", "."])).table["choice"], [2, 1, 1])
    assert_array_equal(tw.read_trials(make_table(["1", ".", "2"])).table["choice"], [1, np.nan, 2])


def test_numerically_equal_decimal_labels_stay_distinct():
    table = tw.read_trials(make_table([1, 1, 1, 1], condition=["1.1", "1.10", "2.0", "2"])).table
    assert list(table["condition"]) == ["1.1", "1.10", "2", "2"]


def test_dot_among_decimal_commas_is_ambiguous(write):
    with pytest.raises(tw.DataError, match=r"row 3 has '1\.000'"):
        tw.read_trials(write("participant;choice;outcome;rt\na;1;500;0,5\na;1;1.000;0,7\n"))


def test_rs_write_table_and_cells_that_hold_lists(write):
    text = '"participant" "choice" "outcome"\n"1" "007" 2 1\n"2" "007" NA NA\n'
    assert_array_equal(tw.read_trials(write(text)).table["choice"], [2, np.nan])
    table = tw.read_trials(make_table([1, 2], keys=[["f"], []], rt=["[0.53]", "None"])).table
    assert_array_equal(table["rt"], [0.53, np.nan])


def test_unordered_blocks_are_ambiguous_only_with_carry_over():
    table = make_table([1, 2, 2, 1], block=[2, 2, 1, 1], trial=[1, 2, 1, 2])
    with pytest.raises(tw.DataError, match="different orders"):
        tw.read_trials(table, carry_over="block")
    assert list(tw.read_trials(table, restart="block").table["block"]) == list("1122")
    numbered = table.assign(trial=[1, 2, 3, 4])
    assert list(tw.read_trials(numbered, carry_over="block").table["block"]) == list("2211")


def test_state_is_derived_from_transition_column():
    table = tw.simulate("two-step", "hybrid", 20, seed=1).trials.table
    table = table[["participant", "trial", "choice1", "state", "choice2", "reward", "common"]]
    coded = tw.read_trials(table.drop(columns="state"), columns={"transition": "common"}, missing=0)
    assert_array_equal(coded.table["state"], table["state"])
    with pytest.raises(tw.DataError, match="transition is 'rare'"):
        tw.read_trials(table.assign(transition="rare"))
    by_side = table.assign(choice1=np.random.default_rng(1).integers(1, 3, len(table)))
    with pytest.raises(tw.DataError, match="screen side"):
        tw.read_trials(by_side.drop(columns="state"), columns={"transition": "common"})


def test_separator_is_detected_without_standard_names(write):
    table = tw.read_table(write("My sample\nSubject;arm;score\n007;a;1,5\n7;b;2,5\n"))
    assert table.to_dict("list") == {
        "participant": ["007", "7"],
        "arm": ["a", "b"],
        "score": [1.5, 2.5],
    }
    assert list(tw.read_table(write("arm\tscore\na\t1\n"))) == ["arm", "score"]
