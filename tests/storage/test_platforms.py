"""The behaviour of Windows, macOS and shared drives, emulated on any system."""

import errno
import os
import re
import stat
from collections import Counter
from pathlib import Path

import filelock
import pytest
from numpy.testing import assert_allclose

import trialwise as tw
from trialwise.compiler import jit
from trialwise.compiler.instructions import DOUBLE
from trialwise.compiler.likelihood import build_likelihood_program
from trialwise.modeling.binding import BoundModel
from trialwise.storage import access, locks
from trialwise.storage.staging import stage_files


@pytest.fixture(scope="module")
def study():
    return tw.simulate(tw.Reversal(trials=20), "rl1", 4, seed=1)


@pytest.fixture(scope="module")
def fits(study):
    return [tw.fit(study.trials, name, method="map") for name in ("rl1", "rl2")]


def create_windows_error(winerror):
    error = PermissionError(errno.EACCES, "Permission denied")
    error.winerror = winerror
    return error


def test_results_inherit_their_directorys_permissions(fits, tmp_path, monkeypatch):
    """On Windows, mode 0o700 gives an owner-only ACL, which files keep when they are moved."""
    modes, mkdir = [], os.mkdir
    monkeypatch.setattr(
        os, "mkdir", lambda path, mode=0o777: (modes.append(mode), mkdir(path, mode))
    )
    fits[0].save(tmp_path / "fit")
    assert set(modes) == {0o777}
    (tmp_path / "ordinary").touch()
    expected = stat.S_IMODE((tmp_path / "ordinary").stat().st_mode)
    assert all(file.stat().st_mode & expected == expected for file in tmp_path.glob("fit/*"))


@pytest.mark.slow
@pytest.mark.parametrize("winerror", [5, 32, 33])
def test_saves_retry_on_transient_locks(fits, tmp_path, monkeypatch, winerror):
    fits[0].save(tmp_path)
    attempts, replace = Counter(), os.replace

    def replace_on_third_attempt(source, target):
        attempts[source] += 1
        if attempts[source] % 3:
            raise create_windows_error(winerror)
        replace(source, target)

    monkeypatch.setattr(os, "replace", replace_on_third_attempt)
    fits[1].save(tmp_path)
    assert len(attempts) > 6
    assert tw.load(tmp_path).settings["model"] == "rl2"


def emulate_open_file(monkeypatch, path):
    replace = os.replace

    def replace_unless_open(source, target):
        if path in (Path(source), Path(target)):
            raise create_windows_error(32)
        replace(source, target)

    monkeypatch.setattr(os, "replace", replace_unless_open)
    monkeypatch.setattr(access, "RETRY_TIMEOUT_SECONDS", 0.05)


def test_a_persistent_lock_loses_neither_fit(study, fits, tmp_path, monkeypatch, cli):
    study.save(tmp_path / "data")
    fits[0].save(output_directory := tmp_path / "fit")
    emulate_open_file(monkeypatch, output_directory / "signals.csv")
    options = ["--model", "rl2", "--method", "map", "--out", output_directory]
    status, _, errors = cli("fit", tmp_path / "data/trials.csv", *options)
    assert status == 1
    assert f"{output_directory / 'signals.csv'}: Access denied. Close any program" in errors
    assert f"saved in {output_directory / 'recovered'}" in errors
    assert tw.load(output_directory).settings["model"] == "rl1"
    assert tw.load(output_directory / "recovered").settings["model"] == "rl2"


@pytest.mark.slow
def test_a_persistent_lock_in_one_part_loses_no_other_part(study, tmp_path, monkeypatch, cli):
    study.save(tmp_path / "data")
    emulate_open_file(monkeypatch, tmp_path / "condition-avoidance/signals.csv")
    options = ["--model", "rl1", "--method", "map", "--each", "condition", "--out", tmp_path]
    assert cli("fit", tmp_path / "data/trials.csv", *options)[0] == 1
    for name in ("avoidance/recovered", "reward"):
        assert len(tw.load(tmp_path / f"condition-{name}").participants) == 4


def test_another_users_lock_file_is_rejected_before_fitting(fits, tmp_path, monkeypatch):
    def deny_lock(*_, **__):
        raise PermissionError(errno.EACCES, "Permission denied")

    fits[0].save(tmp_path)
    (tmp_path / locks.SAVE_LOCK_NAME).touch()  # as a killed run leaves it
    monkeypatch.setattr(filelock.FileLock, "acquire", deny_lock)
    with pytest.raises(tw.TrialwiseError, match=r"another user owns \.trialwise-lock"):
        tw.Recovery.require_output_directory(tmp_path)


@pytest.mark.parametrize(("denied", "name"), [("mkdir", "share/new/fit"), ("open", "share")])
def test_an_unwritable_output_is_rejected_before_fitting(
    study, tmp_path, monkeypatch, cli, denied, name
):
    study.save(tmp_path / "data")
    (share := tmp_path / "share").mkdir()
    allowed = getattr(os, denied)

    def deny_in_share(path, *arguments, **options):
        if Path(path).parent == share:
            raise create_windows_error(5)
        return allowed(path, *arguments, **options)

    monkeypatch.setattr(os, denied, deny_in_share)
    monkeypatch.setattr(os, "access", lambda *_: True)
    monkeypatch.setattr(tw, "fit", lambda *_, **__: pytest.fail("the fit started"))
    status, _, errors = cli(
        "fit", tmp_path / "data/trials.csv", "--model", "rl1", "--out", tmp_path / name
    )
    assert (status, f"Cannot write in {share} (Permission denied)" in errors) == (1, True)
    assert not list(share.iterdir())


def get_apple_double(path):
    return Path(path).with_name(f"._{Path(path).name}")


@pytest.fixture
def exfat(monkeypatch):
    """macOS gives each new file an AppleDouble file, and moves the two together."""
    replace, open_path = os.replace, Path.open

    def replace_both(source, target):
        replace(source, target)
        if get_apple_double(source).exists():
            replace(get_apple_double(source), get_apple_double(target))

    def open_with_apple_double(path, mode="r", *arguments, **options):
        if set(mode) & set("wx"):
            with open_path(get_apple_double(path), "wb") as file:
                file.write(b"\0\5\26\7" + os.urandom(8))
        return open_path(path, mode, *arguments, **options)

    monkeypatch.setattr(os, "replace", replace_both)
    monkeypatch.setattr(Path, "open", open_with_apple_double)


def test_saving_on_exfat(fits, tmp_path, exfat):
    for fit in fits:
        fit.save(tmp_path)
        assert tw.load(tmp_path).settings["model"] == fit.settings["model"]
    assert (tmp_path / "._estimates.nc").exists()


@pytest.mark.slow
def test_a_study_on_exfat_is_up_to_date_on_its_second_run(study, tmp_path, exfat):
    study.save(tmp_path)
    (tmp_path / "study.toml").write_text('[data]\ntrials = "trials.csv"\n[behaviour]\n')
    assert tw.run_study(tmp_path / "study.toml").computed == ("data", "behaviour")
    assert tw.run_study(tmp_path / "study.toml").computed == ()


def test_only_one_module_lists_directories():
    """It drops AppleDouble files. `glob.iglob`, for users' patterns, skips every dot file."""
    pattern = re.compile(r"\.(r?glob|iterdir|walk|listdir|scandir)\(")
    sources = Path(tw.__file__).parent.rglob("[!.]*.py")
    assert [f.name for f in sources if pattern.search(f.read_text("utf-8"))] == ["listing.py"]


@pytest.mark.slow
def test_a_drive_without_file_locks_still_excludes_a_second_run(tmp_path, monkeypatch):
    def fail_to_lock(*_, **__):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(filelock.FileLock, "acquire", fail_to_lock)
    with locks.lock_directory(tmp_path):
        with stage_files(tmp_path) as scratch:
            (scratch / "a").touch()
        with pytest.raises(tw.TrialwiseError, match="Another run"), locks.lock_directory(tmp_path):
            pass
    assert [path.name for path in tmp_path.iterdir() if path.name != ".trialwise-files"] == ["a"]


@pytest.fixture(scope="module")
def large_study():
    return tw.simulate(tw.Drifting(arms=20, trials=30), "rl1", 2, seed=1)


@pytest.mark.slow
def test_a_kernel_with_a_large_stack_frame_runs(large_study):
    """On Windows it calls `__chkstk`, and would crash if that were not resolved."""
    trials, parameters = large_study.trials, large_study.parameters
    above, below = (
        tw.log_likelihood(trials, "rl1", parameters.assign(beta=parameters["beta"] + step))
        for step in (1e-5, -1e-5)
    )
    assert_allclose(tw.gradient(trials, "rl1", parameters)["beta"], (above - below) / 2e-5, 1e-6)


@pytest.mark.skipif("x86" not in jit.get_host_cpu().triple, reason="needs LLVM's x86 back end")
def test_a_windows_kernel_needs_only_chkstk(large_study):
    step = BoundModel(tw.MODELS["rl1"], large_study.trials, linked=True).trace
    windows = jit.TargetCpu("x86_64-pc-windows-msvc-elf", "haswell", "")
    code = jit.compile_object(
        build_likelihood_program(
            step.log_densities, step.parameters, step.loop_state, gradient=True
        ),
        DOUBLE,
        windows,
    )
    sections = jit.llvm.ObjectFileRef.from_data(code).sections()
    (strings,) = (section.data() for section in sections if section.name() == b".strtab")
    symbols = {name for name in strings.split(b"\0") if re.fullmatch(rb"\w+", name)}
    assert symbols == {b"kernel", b"__chkstk"}
