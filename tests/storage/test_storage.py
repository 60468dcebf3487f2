"""Saves are atomic, and saved results round-trip."""

import errno
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal

import trialwise as tw
from trialwise.storage import manifest, staging, writers
from trialwise.storage.results import Results, read_settings


def save_files(directory, text, names="abc"):
    with staging.stage_files(directory) as scratch:
        for name in names:
            (scratch / name).write_text(text)


def read_contents(directory):
    return {file.name: file.read_text() for file in directory.glob("[!.]*")}


def test_concurrent_saves_are_atomic_and_keep_the_manifest_complete(tmp_path):
    def run(k):
        save_files(tmp_path, str(k), ["a", "b", "c", f"own{k}"])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run, range(24)))
    assert len({read_contents(tmp_path)[name] for name in "abc"}) == 1
    assert len(manifest.list_managed_files(tmp_path)) == 27
    assert not list(tmp_path.glob(".unfinished*"))


@pytest.mark.parametrize("moves", range(9))
def test_a_kill_between_moves_mixes_no_results_and_is_rolled_back(tmp_path, monkeypatch, moves):
    save_files(tmp_path, "old")
    allowed, move = iter(range(moves)), Path.replace
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", lambda *paths: (next(allowed), move(*paths)))
        patch.setattr(staging, "_roll_back", lambda journal: None)  # a killed run cannot roll back
        with pytest.raises((StopIteration, RuntimeError)):
            save_files(tmp_path, "new")
    assert len(set(read_contents(tmp_path).values())) <= 1
    (tmp_path / ".unfinished-abcd1234").mkdir()
    os.utime(tmp_path / ".unfinished-abcd1234", (0, 0))
    (tmp_path / "c").write_text("edited since")
    save_files(tmp_path, "other", "d")
    assert read_contents(tmp_path) == {"a": "old", "b": "old", "c": "edited since", "d": "other"}
    assert not list(tmp_path.glob(".unfinished*"))


def test_files_that_a_rollback_restores_are_superseded_too(tmp_path, monkeypatch):
    def save_maps(*names):
        writers.save_results(tmp_path, {}, {}, maps={f"{n}.nii.gz": Path.touch for n in names})

    save_maps("age", "group")
    with monkeypatch.context() as patch:  # a kill once the old files are in the journal
        patch.setattr(staging, "_move_into", lambda *_: 1 / 0)
        patch.setattr(staging, "_roll_back", lambda journal: None)
        with pytest.raises(ZeroDivisionError):
            save_maps("iq")
    save_maps("iq")
    assert list(read_contents(tmp_path)) == ["iq.nii.gz"]


def test_the_manifest_keeps_over_a_thousand_entries(tmp_path):
    save_files(tmp_path, "", map(str, range(1010)))
    save_files(tmp_path, "")
    assert len(manifest.list_managed_files(tmp_path)) == 1013


def test_a_full_disk_is_named_and_loses_nothing(tmp_path, monkeypatch, cli, write):
    def raise_disk_full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    output_directory = tmp_path / "résultats"
    command = [
        "exclusions",
        write("participant,choice,outcome\na,1,1\n"),
        "--out",
        output_directory,
    ]
    cli(*command)
    before = read_contents(output_directory), sorted(output_directory.iterdir())
    monkeypatch.setattr(pd.DataFrame, "to_csv", raise_disk_full)
    assert cli(*command)[::2] == (1, f"Error: {output_directory}: No space left on device.\n")
    assert (read_contents(output_directory), sorted(output_directory.iterdir())) == before


@dataclass(frozen=True, eq=False, repr=False)
class Example(Results):
    NAME, SHOWN, FIGURES = "example", (), ()
    scores: pd.DataFrame


IDS = st.text("=+-@'\",;0.1eé脑", min_size=1, max_size=5).filter(lambda text: text[0] != "'")
VALUES = st.floats(-1e12, 1e12, allow_subnormal=False) | st.just(np.nan)


@pytest.mark.slow
@given(
    st.dictionaries(IDS, VALUES, min_size=1), st.dictionaries(st.text(), st.integers() | st.text())
)
def test_results_round_trip(tmp_path_factory, scores, settings):
    directory = tmp_path_factory.mktemp("résultats")
    table = pd.DataFrame({"participant": list(scores), "score": list(scores.values())})
    Example({"given": settings}, ("Ça va",), table.set_index("participant")).save(directory)
    loaded, metadata = tw.read_table(directory / "scores.csv"), read_settings(directory, "example")
    assert list(loaded["participant"]) == list(scores)
    assert_allclose(loaded["score"], table["score"], rtol=1e-11)
    assert (metadata["given"], metadata["notices"]) == (settings, ["Ça va"])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::trialwise.DataWarning")
@given(
    task=st.sampled_from(
        [
            (tw.Reversal(trials=3), "rl1"),
            (tw.TwoStep(trials=9), "hybrid"),
            (tw.Transfer(trials=2, repeats=1), "transfer"),
        ]
    ),
    suffix=st.sampled_from(["csv", "tsv"]),
    seed=st.integers(0, 99),
)
def test_trials_round_trip(tmp_path_factory, task, suffix, seed):
    table = tw.simulate(*task, 2, seed=seed).trials.table
    missed = np.random.default_rng(seed).random(len(table)) < 0.2
    first = table.filter(regex="^choice1?$").columns[0]
    trials = tw.read_trials(table.assign(**{first: table[first].mask(missed)}))
    path = tmp_path_factory.mktemp("saved") / f"trials.{suffix}"
    writers.write_table(trials.table, path)
    loaded = tw.read_trials(path)
    assert_frame_equal(loaded.table, trials.table, check_dtype=False, rtol=1e-11)
    assert_array_equal(loaded.position, trials.position)
    assert (loaded.restarts, loaded.labels) == (trials.restarts, trials.labels)
