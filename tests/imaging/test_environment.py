"""The separate environment of antspyx and niimath."""

import os
import subprocess
import sys
import tempfile

import numpy as np
import pytest

import trialwise as tw
from trialwise.imaging.preprocessing import environment
from trialwise.imaging.preprocessing.external_tools import open_tool_runner


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRIALWISE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.slow
def test_concurrent_runs_install_once_and_later_runs_need_no_installer(cache, monkeypatch):
    command = [sys.executable, "-m", "trialwise", "install-preprocessing"]
    processes = [subprocess.Popen(command, stderr=subprocess.PIPE, text=True) for _ in range(3)]
    messages = "".join(process.communicate()[1] for process in processes)
    assert [process.returncode for process in processes] == [0, 0, 0], messages
    assert messages.count("Downloading niimath 1.0.20261016 and antspyx 0.6.3") == 1

    with monkeypatch.context() as patch:
        patch.setattr(environment, "_run_step", lambda *_: pytest.fail("uv ran again"))
        installed = environment.ensure_environment()
    source = "import ants, sys; print(ants.__version__, *sys.version_info[:2])"
    versions = subprocess.check_output([installed.python, "-c", source], text=True)
    assert versions.split() == [environment.get_program_versions()["antspyx"], "3", "13"]

    installed.niimath.unlink()  # simulates an HPC cluster's purge of old files
    assert environment.ensure_environment().niimath.is_file()


@pytest.mark.parametrize(
    ("interpreter", "cause"),
    [(sys.executable, "The interpreter is Python 3.14"), ("missing/python", "missing")],
    ids=["version", "missing"],
)
def test_an_invalid_interpreter_is_reported(cache, monkeypatch, cli, interpreter, cause):
    monkeypatch.setenv("TRIALWISE_PREPROCESSING_PYTHON", interpreter)
    status, _, errors = cli("install-preprocessing")
    assert (status, cause in errors) == (1, True)
    assert "Set TRIALWISE_PREPROCESSING_PYTHON to the path of a Python 3.13" in errors
    assert not list(cache.glob("preprocessing-*/"))


def test_offline_installation_names_the_remedy_and_is_not_a_data_error(
    cache, tmp_path, monkeypatch
):
    monkeypatch.setenv("UV_OFFLINE", "1")
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "empty"))
    (image := tmp_path / "sub-01_T1w.nii").touch()
    with pytest.raises(tw.TrialwiseError, match="run `trialwise install-preprocessing`") as raised:
        tw.morphometry(image, out=tmp_path / "out")
    assert not isinstance(raised.value, tw.DataError)
    assert not (tmp_path / "out").exists()


def test_a_node_without_the_interpreter_keeps_the_shared_environment(monkeypatch):
    installed = environment.ensure_environment()
    monkeypatch.setattr(environment.Environment, "is_complete", lambda _: False)
    monkeypatch.setenv("TRIALWISE_PREPROCESSING_PYTHON", "missing/python")
    with pytest.raises(tw.TrialwiseError, match="TRIALWISE_PREPROCESSING_PYTHON"):
        tw.install_preprocessing()
    assert installed.niimath.is_file()


def test_an_unwritable_cache_names_the_setting(cache):
    cache.write_text("a file, so that not even root can create the directory")
    with pytest.raises(tw.TrialwiseError, match="Set TRIALWISE_CACHE to a writable directory"):
        tw.install_preprocessing()


@pytest.mark.slow
def test_segmentation_in_a_temporary_path_with_punctuation(tmp_path, monkeypatch):
    (directory := tmp_path / "Müller, Jo [lab] 100%d").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", os.fspath(directory))
    is_bright = np.indices((12, 12, 12))[0] >= 6
    with open_tool_runner() as runner:
        probabilities = runner.run_ants(
            "segment_atropos",
            image=100 + 100 * is_bright + np.random.default_rng(0).normal(0, 5, is_bright.shape),
            mask=np.ones(is_bright.shape),
            priors=np.array([0.8 - 0.6 * is_bright, 0.2 + 0.6 * is_bright]),
            spacing=np.ones(3),
            prior_weight=0.25,
        )
    assert (probabilities.argmax(axis=0) == is_bright).all()
