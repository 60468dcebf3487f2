"""What a release stored still opens, and its public names remain.

`releases/COMMIT.tar.xz` holds what that commit wrote from simulated input: a finished study, and
each browser task's data directory, with participant 01 finished and participant 02 interrupted.
"""

import inspect
import json
import shutil
import tarfile
from pathlib import Path

import h5py
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal

import trialwise as tw
from trialwise.experiment.records import TrialStore
from trialwise.experiment.server import create_app
from trialwise.experiment.settings import read_settings
from trialwise.experiment.site import Site

ARCHIVES = sorted(Path(__file__).with_name("releases").glob("[!.]*.tar.xz"))


@pytest.fixture
def releases(shared):
    directories = sorted(shared.glob("releases/*/"))
    assert directories
    return directories


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name.partition(".")[0])
def release_directory(request, tmp_path):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path)
    return tmp_path


def assert_equal_to_csv(table, file):
    expected = pd.read_csv(file, dtype="str", keep_default_na=False)
    assert list(table.columns) == list(expected.columns)
    for name, cells in expected.items():
        if pd.api.types.is_float_dtype(table[name]):
            assert_allclose(table[name], cells.replace("", "nan").astype(float), rtol=1e-11)
        else:
            actual = table[name].astype("str").fillna("")
            assert actual.tolist() == cells.str.removeprefix("'").tolist()


def assert_fit_loads_completely(directory):
    fit = tw.load(directory)
    for file in directory.glob("*.csv"):
        table = getattr(fit, file.stem)
        assert_equal_to_csv(table.reset_index() if table.index.name else table, file)
    (archive,) = directory.glob("*.nc")
    with h5py.File(archive) as raw:
        assert {*fit.posterior.variables, *fit.posterior.dims} == set(raw["posterior"])
        for name, draws in fit.posterior.data_vars.items():
            assert_array_equal(draws, raw["posterior"][name])
    recomputed = tw.log_likelihood(fit.trials, fit.model, fit.participants)
    assert_allclose(recomputed, fit.participants["log_likelihood"], rtol=1e-9)
    return fit


@pytest.mark.slow
def test_released_fits_open_and_save_again(releases, tmp_path):
    directories = [directory for release in releases for directory in release.glob("fit-*")]
    assert len(directories) >= 4
    for index, directory in enumerate(directories):
        fit = assert_fit_loads_completely(directory)
        fit.save(tmp_path / str(index))
        assert assert_fit_loads_completely(tmp_path / str(index)).settings == fit.settings


@pytest.mark.slow
def test_released_fits_keep_their_likelihood_and_priors(releases):
    for archive in (file for release in releases for file in release.glob("fit-*/posterior.nc")):
        fit = tw.load(archive)
        assert fit.plan.prior_texts == fit.settings["population_priors"]
        assert tw.pointwise(fit).notna().all(axis=None)


@pytest.mark.slow
def test_released_study_files_run(releases, tmp_path):
    for release in releases:
        report = tw.run_study(release / "study.toml", out=tmp_path / release.name)
        assert report.is_complete
        assert {"behaviour", "models", "per_person"} <= set(report.computed)


def test_public_names_keep_their_parameters(releases):
    for release in releases:
        for name, expected in json.loads((release / "public_names.json").read_text()).items():
            value = getattr(tw, name)
            if expected is None:
                continue
            parameters = inspect.signature(value).parameters
            assert [n for n in parameters if n in expected] == expected, name
            # A new parameter must neither be required nor displace a positional argument.
            for index, parameter in enumerate(parameters.values()):
                if parameter.name in expected or parameter.kind.name.startswith("VAR_"):
                    continue
                assert parameter.default is not parameter.empty, name
                assert parameter.kind.name == "KEYWORD_ONLY" or index >= len(expected), name


def test_every_public_signature_can_be_inspected():
    """`help` and editors evaluate annotations, which fails for a name that only mypy imports."""
    values = [getattr(tw, name) for name in tw.__all__]
    classes = [v for v in values if inspect.isclass(v) and not issubclass(v, Exception)]
    methods = [method for c in classes for _, method in inspect.getmembers(c, inspect.isfunction)]
    signatures = [inspect.signature(f) for f in (*filter(inspect.isfunction, values), *methods)]
    assert len(signatures) > 100


@pytest.mark.slow
def test_a_finished_study_opens_and_runs_again_in_place(release_directory):
    results = release_directory / "study/results"
    fits = [assert_fit_loads_completely(directory) for directory in results.glob("fits/*/")]
    assert len(fits) == 2
    expected = {file: pd.read_csv(file) for file in results.glob("behaviour/*.csv")}
    assert expected
    (results / "models/notes.txt").write_text("the user's own")
    assert tw.run_study(release_directory / "study/study.toml").is_complete
    assert (results / "models/notes.txt").read_text() == "the user's own"
    for file, table in expected.items():
        assert_frame_equal(pd.read_csv(file)[table.columns], table, rtol=1e-3, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("task", "trial_count"), [("reversal", 24), ("two-step", 18)])
def test_task_data_read_and_resume(release_directory, task, trial_count):
    directory = release_directory / task
    finished, interrupted = (
        json.loads((directory / f"progress/sub-{name}.json").read_text()) for name in ("01", "02")
    )
    completed_count = len(interrupted["rows"])
    assert 0 < completed_count < len(finished["rows"]) == trial_count
    assert len(tw.read_trials(directory)) == trial_count + completed_count

    # The server rewrites deleted tables from the journals, and a new browser can take over.
    tables = {file: file.read_bytes() for file in directory.rglob("*.[ct]sv")}
    for file in (*tables, *directory.glob("progress/*.browser")):
        file.unlink()
    site = Site(read_settings(task, directory / "progress/settings-1.toml", None), is_served=True)
    (records := TrialStore(site, directory)).prepare_directory()
    client = create_app(records, ["localhost"]).test_client()
    request = {"token": "ab" * 16, "schedule": 1, "identity": site.identity}
    for journal in (finished, interrupted):
        reply = client.post("/start", json=request | {"participant": journal["participant"]}).json
        assert (reply["done"], reply["schedule"]) == (len(journal["rows"]), journal["schedule"])
    assert {file: file.read_bytes() for file in tables} == tables
    assert len(list(directory.glob("progress/settings-*"))) == 1

    next_trial = {
        "participant": "02",
        "index": completed_count,
        "row": finished["rows"][completed_count],
    }
    assert client.post("/trial", json=request | next_trial).status_code == 200
    assert len(pd.read_csv(next(directory.glob("sub-02_*.csv")))) == completed_count + 1


def test_manifest_detects_a_corrupt_version_1_fit(shared, tmp_path):
    directory = shutil.copytree(
        shared / "releases/496ce9f/fit-hybrid", tmp_path / "fit", copy_function=shutil.copyfile
    )
    with (directory / "posterior.nc").open("r+b") as file:
        file.seek(100_000)
        file.write(bytes(4096))
    with pytest.raises(tw.TrialwiseError, match=r"posterior\.nc is damaged"):
        tw.load(directory)
