"""One small study, saved in every format and layout, must give the same table."""

import json
import zipfile

import h5py
import numpy as np
import pandas as pd
import pyreadstat
import pytest
from numpy.testing import assert_array_equal
from scipy.io import savemat

import trialwise as tw

STUDY = pd.DataFrame(
    {
        "participant": ["007", "007", "007", "12", "12"],
        "choice": [1, np.nan, 2, 2, 1],
        "outcome": [0.5, np.nan, -1, 0, 1],
    }
)
ROWS_BY_PARTICIPANT = {
    name: rows.drop(columns="participant").assign(trial=rows.index)
    for name, rows in STUDY.groupby("participant")
}


def assert_is_study(trials, prefix=""):
    assert list(trials.table["participant"]) == [prefix + name for name in STUDY["participant"]]
    assert_array_equal(trials.table[["choice", "outcome"]], STUDY[["choice", "outcome"]])


def test_excel_with_a_title_and_other_sheets(tmp_path):
    path = tmp_path / "study.xlsx"
    with pd.ExcelWriter(path) as workbook:
        pd.DataFrame({"notes": ["pilot"]}).to_excel(workbook, sheet_name="Notes")
        STUDY.to_excel(workbook, sheet_name="Data", startrow=3, startcol=1, index=False)
        workbook.sheets["Data"]["A1"] = "Study 1"
    assert_is_study(tw.read_trials(path))

    with pd.ExcelWriter(path, mode="a") as workbook:
        STUDY.assign(outcome="x", rt=1).to_excel(workbook, sheet_name="Retest", index=False)
    with pytest.raises(tw.DataError, match=r"Data, Retest.*--sheet"):
        tw.read_trials(path)
    assert_is_study(tw.read_trials(path, sheet="Data"))
    with pytest.raises(tw.DataError, match="row 2: outcome is 'x'"):
        tw.read_trials(path, sheet="Retest")


def test_spss_labels_and_declared_misses(tmp_path):
    pyreadstat.write_sav(
        STUDY.fillna({"choice": 9}).assign(group=[1, 1, 1, 2, 2]),
        tmp_path / "study.sav",
        variable_value_labels={"choice": {1: "z", 2: "a"}, "group": {1: "OCD", 2: "control"}},
        missing_ranges={"choice": [9]},
    )
    trials = tw.read_trials(tmp_path / "study.sav")
    assert_is_study(trials)
    assert list(trials.get_groups("group")) == ["OCD", "control"]


def test_matlab_layouts(tmp_path):
    def read(variables, **settings):
        savemat(tmp_path / "study.mat", variables)
        return tw.read_trials(tmp_path / "study.mat", **settings)

    vectors = {name: STUDY[name].to_numpy() for name in STUDY}
    assert_is_study(read(vectors | {"settings": np.arange(9)}))
    assert_is_study(read({"data": vectors}))
    participant_structs = [
        (name, rows["choice"].to_numpy(), rows["outcome"].to_numpy())
        for name, rows in ROWS_BY_PARTICIPANT.items()
    ]
    assert_is_study(
        read({"data": np.array(participant_structs, [(name, object) for name in STUDY])})
    )
    trial_structs = [
        (name, [] if np.isnan(choice) else choice, outcome)
        for name, choice, outcome in STUDY.to_numpy()
    ]
    assert_is_study(read({"data": np.array(trial_structs, [(name, object) for name in STUDY])}))
    matrix = {"participant": vectors["participant"], "log": STUDY[["outcome", "choice"]].to_numpy()}
    assert_is_study(read(matrix, columns={"choice": "log.2", "outcome": "log.1"}))
    letters = read({"participant": "abc", "choice": "LRR", "outcome": [1, 0, 1]})
    assert list(letters.table["choice"]) == [1, 2, 2]
    with pytest.raises(tw.DataError, match="condition 9"):
        read(vectors | {"condition": np.ones(9)})
    with pytest.raises(tw.DataError, match="choice 2x3"):
        read({"choice": np.ones((2, 3)), "outcome": np.ones((2, 3))})


def save_as_hdf5(path, variables):
    """MATLAB's -v7.3: transposed arrays, text as code units, and cells as references."""

    def write_variable(group, name, value):
        if isinstance(value, dict):
            item, kind = group.create_group(name), "struct"
            for field, inner in value.items():
                write_variable(item, field, inner)
        elif isinstance(value, list):
            cells = [
                [write_variable(file["#refs#"], str(len(file["#refs#"])), x).ref] for x in value
            ]
            item, kind = group.create_dataset(name, data=cells, dtype=h5py.ref_dtype), "cell"
        elif isinstance(value, str):
            item, kind = group.create_dataset(name, data=np.uint16([[*map(ord, value)]]).T), "char"
        elif value is None:
            item, kind = group.create_dataset(name, data=np.uint64([0, 0])), "double"
            item.attrs["MATLAB_empty"] = np.uint8(1)
        else:
            item, kind = (
                group.create_dataset(name, data=np.atleast_2d(np.transpose(value))),
                "double",
            )
        item.attrs["MATLAB_class"] = np.bytes_(kind)
        return item

    with h5py.File(path, "w", userblock_size=512) as file:
        file.create_group("#refs#")
        for name, value in variables.items():
            write_variable(file, name, value)
    with path.open("r+b") as start:
        start.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")


def test_matlab_layouts_in_hdf5(tmp_path):
    def read(variables, **settings):
        save_as_hdf5(tmp_path / "study.mat", variables)
        return tw.read_trials(tmp_path / "study.mat", **settings)

    ids = {"participant": list(STUDY["participant"])}
    vectors = ids | {name: STUDY[name].to_numpy() for name in ("choice", "outcome")}
    assert_is_study(read(vectors | {"settings": np.arange(9.0)}))
    assert_is_study(read({"data": vectors}))
    assert_is_study(read({"data": vectors | {"choice": [1.0, None, 2.0, 2.0, 1.0]}}))
    cell_arrays = {
        name: [rows[name].to_numpy() for rows in ROWS_BY_PARTICIPANT.values()]
        for name in ("choice", "outcome")
    }
    assert_is_study(read({"data": cell_arrays | {"participant": list(ROWS_BY_PARTICIPANT)}}))
    matrix = ids | {"log": STUDY[["outcome", "choice"]].to_numpy()}
    assert_is_study(read(matrix, columns={"choice": "log.2", "outcome": "log.1"}))
    (tmp_path / "study.mat").write_bytes((tmp_path / "study.mat").read_bytes()[:-9])
    with pytest.raises(tw.DataError, match="is damaged"):
        tw.read_trials(tmp_path / "study.mat")


@pytest.mark.parametrize("is_concatenated", [True, False], ids=["JATOS", "a file each"])
def test_jspsych_json(write, tmp_path, is_concatenated):
    saved = []
    for name, rows in ROWS_BY_PARTICIPANT.items():
        trials = rows.assign(subject=name, task="choice").rename(columns={"choice": "response"})
        screens = [{"subject": name, "response": {"Q0": "yes"}, "view_history": [1, 2]}]
        saved.append(json.dumps(screens + json.loads(trials.to_json(orient="records"))))
    for k, text in enumerate(["\n".join(saved)] if is_concatenated else saved):
        write(text, f"result{k}.json")
    columns = {"participant": "subject", "choice": "response"}
    assert_is_study(tw.read_trials(tmp_path, columns=columns, keep={"task": "choice"}))


def test_lone_surrogate_in_json_is_replaced(write):
    rows = json.loads(STUDY.to_json(orient="records"))
    rows[0]["comment"], rows[3]["comment"] = "\ud83d", "\N{GRINNING FACE}"
    trials = tw.read_trials(write(json.dumps(rows), "study.json"))
    assert_is_study(trials)
    assert list(trials.table["comment"].dropna()) == ["?", "\N{GRINNING FACE}"]


def test_psychopy_files_with_choices_saved_as_sides(write, tmp_path, cli):
    header = "\ufeffleft_image,right_image,trials.thisN,key_resp.keys,points,\n,,,space,,\n"
    write(
        header + "a.png,b.png,0,f,0.5,\nb.png,a.png,1,None,,\nb.png,a.png,2,f,-1,\n",
        "007_task_10h02.csv",
    )
    write(header + "a.png,b.png,0,j,0,\nb.png,a.png,1,J,1,\n", "12_task_11h40.csv")
    write("not data", "12_task_11h40.log")
    mapping = """
        file_name = "{participant}_task_*"
        keep."trials.thisN" = "*"
        columns = { choice = "key_resp.keys", outcome = "points" }
        sides.choice = { f = "left_image", j = "right_image" }
    """
    assert_is_study(tw.read_trials(tmp_path, mapping=write(mapping, "mapping.toml")))
    options = "--file-name {participant}_task_* --keep trials.thisN=* --column choice=key_resp.keys"
    options += " --column outcome=points --side choice:f=left_image --side choice:j=right_image"
    from_options = cli("check", tmp_path, *options.split())
    assert from_options == cli("check", tmp_path, "--mapping", tmp_path / "mapping.toml")
    assert "a.png, b.png" in from_options[1]


def test_bids(write, tmp_path):
    for name, rows in ROWS_BY_PARTICIPANT.items():
        events = rows.assign(onset=range(len(rows)), response_time=0.5).to_csv(
            sep="\t", index=False, na_rep="n/a"
        )
        write(events, f"sub-{name}/ses-1/func/sub-{name}_ses-1_task-learn_run-1_events.tsv")
        write(
            "onset\tduration\n0\t1\n",
            f"sub-{name}/ses-1/func/sub-{name}_ses-1_task-faces_events.tsv",
        )
    write("participant_id\tage\nsub-12\tn/a\nsub-007\t30\n", "participants.tsv")
    write("{}", "participants.json")
    with pytest.raises(tw.DataError, match="several tasks: faces, learn"):
        tw.read_trials(tmp_path)
    trials = tw.read_trials(tmp_path, keep={"task": "learn"})
    assert_is_study(trials, "sub-")
    assert_array_equal(trials.participants["age"], [30, np.nan])
    assert trials.table["rt"].max() == 0.5


def test_directory_or_glob_of_files_named_by_participant(write, tmp_path):
    write(ROWS_BY_PARTICIPANT["007"].to_csv(index=False), "007.csv")
    write(
        ROWS_BY_PARTICIPANT["12"].rename(columns=str.upper).to_csv(index=False, sep=";"), "12.csv"
    )
    write("participant,group\n12,a\n007,b\n", "participants.csv")
    assert_is_study(tw.read_trials(tmp_path / "*.csv"))
    assert list(tw.read_trials(tmp_path).get_groups("group")) == ["b", "a"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (
            {"p1_day1.csv": "choice,outcome\n1,1\n", "p2_day2.csv": "choice,outcome\n1,1\n"},
            "--file-name",
        ),
        (
            {"a.csv": "choice,outcome\n1,1\n", "b.csv": "key,outcome\n1,1\n"},
            "b.csv has no column choice",
        ),
        (
            {
                "a.csv": "subjID,choice,outcome\n1,1,1\n",
                "a copy.csv": "subjID,choice,outcome\n1,1,1\n",
            },
            "is also in",
        ),
        ({"a.csv": "choice,outcome\n1,1\n", "a.json": "[]"}, "several kinds"),
        ({"a.xlsx": "not a workbook"}, "a.xlsx is damaged"),
        ({"a.mat": "not MATLAB" * 20}, "a.mat is damaged"),
        ({"a.sav": "not SPSS"}, "a.sav is damaged"),
        ({"a.json": '[{"choice": 1'}, "a.json is damaged"),
        ({}, "no data file"),
    ],
)
def test_invalid_directories_are_rejected(write, tmp_path, files, message):
    for name, text in files.items():
        write(text, name)
    with pytest.raises(tw.DataError, match=message):
        tw.read_trials(tmp_path)


def test_hbayesdm_layouts(write):
    assert_is_study(
        tw.read_trials(
            write(STUDY.rename(columns={"participant": "subjID"}).to_csv(sep="\t", index=False))
        )
    )
    text = "subjID level1_choice level2_choice reward\n01 1 1 1\n01 1 2 0\n01 2 3 1\n01 1 4 0\n"
    table = tw.read_trials(write(text)).table
    assert_array_equal(
        table[["choice1", "state", "choice2"]], [[1, 1, 1], [1, 1, 2], [2, 2, 1], [1, 2, 2]]
    )


def test_two_rows_a_trial_with_the_state_as_common_or_rare(write):
    rows = [
        "a,1,L,,0",
        "a,2,L,Common,1",
        "a,1,R,,0",
        "a,2,L,rare,0",
        "a,1,,,0",
        "a,1,R,,0",
        "a,2,R,common,1",
    ]
    settings = {"stage_column": "step", "columns": {"choice1": "key@1", "choice2": "key@2"}}
    header = "participant,step,key,transition,reward"
    table = tw.read_trials(write("\n".join([header, *rows, ""])), **settings).table
    expected = [[1, 1, 1, 1], [2, 1, 1, 0], [np.nan] * 4, [2, 2, 2, 1]]
    assert_array_equal(table[["choice1", "state", "choice2", "reward"]], expected)
    with pytest.raises(tw.DataError, match="row 4: step is '2'"):
        tw.read_trials(write("\n".join([header, *rows[:2], *rows[3:], ""])), **settings)


def test_recoding_is_simultaneous_and_comes_after_misses():
    table = STUDY.assign(choice=[3, 1, 2, 2, 3], outcome=["half", "", "loss", "0", "1"])
    recode = {"choice": {3: 1}, "outcome": {"Half": 0.5, "loss": -1}}
    assert_is_study(tw.read_trials(table, missing=1, recode=recode))
    swapped = STUDY.assign(choice=3 - STUDY["choice"])
    assert_is_study(tw.read_trials(swapped, recode={"choice": {1: 2, 2: 1}}))


def test_the_better_option_is_coded_as_the_choices_are():
    table = pd.DataFrame({"participant": "a", "choice": [0, 1], "better": [1, 1], "outcome": 1})
    assert list(tw.read_trials(table).table["better"]) == [2, 2]
    with pytest.raises(tw.DataError, match="better is '2'"):
        tw.read_trials(table.assign(better=2))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("colums.choice = 'key'", "Did you mean 'columns'"),
        ("columns.choice = key", "not valid TOML"),
        ("columns = 'key'", "must be a table"),
        ("keep.participant = 'x'", "no participant 'x'"),
        ("outcome_scale = 'ten'", "must be a number"),
    ],
)
def test_invalid_mappings_are_rejected(write, text, message):
    with pytest.raises(tw.TrialwiseError, match=message):
        tw.read_trials(STUDY, mapping=write(text, "mapping.toml"))


@pytest.mark.parametrize("copy", ["whole", "each row", "one row"])
def test_duplicate_rows_are_detected_without_trial_numbers(copy):
    table = tw.simulate(tw.Reversal(1, 60, ("reward",)), "rl1", 1, seed=1).trials.table
    table = table[["participant", "choice", "outcome"]]
    tw.read_trials(table)
    rows = np.arange(60)
    if copy == "one row":
        table = table.assign(rt=np.random.default_rng(1).random(60))
    order = {
        "whole": np.tile(rows, 2),
        "each row": np.repeat(rows, 2),
        "one row": np.r_[0:31, 30:60],
    }
    with pytest.raises(tw.DataError, match="repeats"):
        tw.read_trials(table.iloc[order[copy]])


@pytest.mark.filterwarnings("ignore:These choices show no learning")
def test_unmapped_design_columns_are_reported():
    table = tw.simulate("reversal", "rl1", 10, seed=1).trials.table
    with pytest.raises(tw.DataError, match="--column condition=kind"):
        tw.read_trials(table.rename(columns={"condition": "kind"}))
    with pytest.warns(tw.DataWarning, match="--column session=half"):
        tw.read_trials(table.rename(columns={"session": "half"}).drop(columns="trial"))


@pytest.mark.filterwarnings("error", "ignore:These choices show no learning")
@pytest.mark.parametrize(
    ("standard_name", "source_name"),
    [("session", "VisitNr"), ("session", "block_2"), ("condition", "trial_type")],
)
def test_column_with_design_name_and_layout_must_be_declared(standard_name, source_name):
    original = tw.simulate("reversal", "rl1", 3, seed=1).trials
    table = original.table.rename(columns={standard_name: source_name}).drop(columns="trial")
    with pytest.raises(
        tw.DataError, match=f"--column {standard_name}={source_name}.*--carry-over {source_name}"
    ):
        tw.read_trials(table)
    assert_array_equal(
        tw.read_trials(table, columns={standard_name: source_name}).position, original.position
    )
    pooled = tw.read_trials(table, carry_over=source_name.upper())
    assert pooled.position.max() == {"session": 60, "condition": 90}[standard_name]


@pytest.mark.filterwarnings("error", "ignore:These choices show no learning")
def test_recodings_of_choice_or_outcome_are_not_pairs():
    table = tw.simulate(tw.Reversal(1, 60, ("reward",)), "rl1", 3, seed=1).trials.table
    assert len(tw.read_trials(table.eval("chosen_cue = choice\nvalence = outcome > 0"))) == 180
    answered = table["trial"] % 7 > 0
    marked = table.assign(choice=table["choice"].where(answered), trial_type=answered)
    assert len(tw.read_trials(marked)) == 180


def test_size_limits_are_checked_before_parsing(tmp_path, monkeypatch, write):
    monkeypatch.setattr(pd, "read_csv", None)
    monkeypatch.setattr(pd, "read_excel", None)
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(2**30 + 1)
    with pytest.raises(tw.DataError, match="limit of 1 GiB"):
        tw.read_trials(tmp_path / "huge.csv")
    with pytest.raises(tw.DataError, match="limit of 20,000,000 rows"):
        tw.read_trials(write("a\n" * 20_000_002))
    monkeypatch.setattr("trialwise.data.formats.spreadsheet.MAX_INPUT_BYTES", 1000)
    with zipfile.ZipFile(tmp_path / "packed.xlsx", "w", zipfile.ZIP_DEFLATED) as workbook:
        workbook.writestr("sheet.xml", " " * 2000)
    with pytest.raises(tw.DataError, match="unpacks to more"):
        tw.read_trials(tmp_path / "packed.xlsx")
