"""Reading a random study is invariant to the format of its trials and participants files."""

import csv
import io
import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import trialwise as tw

IDS = ["007", "7", "1e3", "Zoë", "O'Neil, J", "a;b", 'the "pilot"', "sub 1", "NA", "Šárka"]


def generate_study(seed):
    """Trials in the order presented, and participants."""
    rng = np.random.default_rng(seed)
    ids = sorted(rng.choice(IDS, rng.integers(1, 5), replace=False).tolist())
    levels = [ids, ["1", "2", "10"][: rng.integers(1, 4)], range(1, rng.integers(2, 7))]
    keys = pd.MultiIndex.from_product(levels, names=["participant", "session", "trial"])
    trials, size = keys.to_frame(index=False), len(keys)
    answered = np.where(rng.random(size) < 0.2, np.nan, 1)
    trials["condition"] = rng.choice(["gain", "perte sèche"], size)
    trials["choice"] = answered * rng.integers(1, 3, size)
    trials["outcome"] = answered * rng.choice([-1, 0, 0.5, 1], size)
    trials["rt"] = answered * (rng.uniform(0.2, 2, size).round(3) + 0.0001)
    participant_table = pd.DataFrame(
        {"participant": ids, "group": rng.choice(["TOC", "témoin"], len(ids))}
    )
    return trials, participant_table.assign(age=rng.choice([19, 20.5, np.nan], len(ids)))


@st.composite
def text_writers(draw):
    separator, ending = draw(st.sampled_from(",;\t|")), draw(st.sampled_from(["\n", "\r\n", "\r"]))
    quoting = draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
    encoding = draw(st.sampled_from(["utf-8", "utf-8-sig", "cp1252", "utf-16"]))
    decimal_mark, blank = (
        draw(st.sampled_from(".,")),
        draw(st.sampled_from(["", "NA", "NaN", "#N/A"])),
    )
    title = draw(st.sampled_from([[], [["Étude 3"], []]]))
    trailing, has_final_newline = [""] * draw(st.booleans()), draw(st.booleans())

    def format_cell(value):
        if isinstance(value, str):
            return value
        return blank if np.isnan(value) else f"{value:g}".replace(".", decimal_mark)

    def save(table, stem):
        rows = [
            [*map(format_cell, row), *trailing] for row in [list(table), *table.to_numpy().tolist()]
        ]
        writer = csv.writer(
            text := io.StringIO(), delimiter=separator, lineterminator=ending, quoting=quoting
        )
        writer.writerows(title + rows)
        content = text.getvalue().removesuffix("" if has_final_newline else ending)
        (path := stem.with_suffix(".csv")).write_bytes(content.encode(encoding))
        return path

    return save


@st.composite
def excel_writers(draw):
    offsets = {"startrow": draw(st.integers(0, 3)), "startcol": draw(st.integers(0, 2))}
    has_index = draw(st.booleans())

    def save(table, stem):
        table.to_excel(path := stem.with_suffix(".xlsx"), index=has_index, **offsets)
        return path

    return save


@st.composite
def json_writers(draw):
    suffix, is_sparse = draw(st.sampled_from([".json", ".jsonl", ".txt"])), draw(st.booleans())
    options = {"indent": draw(st.sampled_from([None, 2])), "ensure_ascii": draw(st.booleans())}
    encoding = draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
    split_records = draw(
        st.sampled_from([lambda r: [r], lambda r: r, lambda r: [r[:2], {"trials": r[2:]}]])
    )

    def save(table, stem):
        first, *remaining = json.loads(table.to_json(orient="records"))
        remaining = [
            {k: x for k, x in r.items() if x is not None or not is_sparse} for r in remaining
        ]
        text = "\n".join(json.dumps(part, **options) for part in split_records([first, *remaining]))
        (path := stem.with_suffix(suffix)).write_text(text, encoding)
        return path

    return save


@pytest.mark.slow
@pytest.mark.parametrize("writers", [text_writers, excel_writers, json_writers])
@given(seed=st.integers(0, 10**6), case=st.sampled_from([str.lower, str.upper]), data=st.data())
def test_reading_is_invariant_to_format_and_order(tmp_path_factory, writers, seed, case, data):
    trials, participant_table = generate_study(seed)
    directory, paths = tmp_path_factory.mktemp("données"), []
    for name, table in {"essais": trials, "sujets": participant_table}.items():
        shuffled = table.sample(frac=1, random_state=seed).sample(frac=1, random_state=seed, axis=1)
        paths.append(data.draw(writers())(shuffled.rename(columns=case), directory / name))
    loaded = tw.read_trials(*paths)
    # Only the order of participants may follow the file.
    table = loaded.table.iloc[np.argsort(loaded.table["participant"].astype("str"), kind="stable")]
    actual_participants = loaded.participants.sort_index().reset_index().rename(columns=str.lower)
    for actual, expected in ((table, trials), (actual_participants, participant_table)):
        for name, values in expected.items():
            if values.dtype == "str":
                assert list(actual[name]) == list(values)
            else:
                assert_allclose(actual[name].astype(float), values, rtol=1e-12)
