import os
import subprocess
import sys
from dataclasses import replace

import llvmlite.binding as llvm
import longhand
import pytest

import trialwise as tw
from trialwise.compiler import jit
from trialwise.compiler.instructions import DOUBLE, SINGLE
from trialwise.compiler.likelihood import build_likelihood_program
from trialwise.modeling.binding import BoundModel

TABLE = longhand.draw_bandit_trials(1, participant_count=1)
SCRIPT = """
import sys, trialwise as tw
study = tw.simulate("reversal", "rl1", 4, seed=1)
print(tw.fit(study.trials, "rl1").population["mean"].sum())
dispatcher = sys.modules["trialwise.inference.mcmc.transition"].run_transitions
print("compiled" if dispatcher.stats.cache_misses else "loaded")
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRIALWISE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(jit, "_loaded", {})
    return tmp_path / "cache"


def compute_likelihood(model="rl1"):
    jit._loaded.clear()  # as in a new process
    parameters = longhand.repeat_parameters(TABLE, alpha=0.4, beta=2.0)
    return tw.log_likelihood(tw.read_trials(TABLE), model, parameters).item()


def compute_expected(rate):
    return pytest.approx(longhand.compute_q_learning(TABLE, rate, rate, 2.0, 0)[0], rel=1e-12)


def test_a_changed_constant_or_helper_is_never_stale(cache):
    closure = {"factor": 1.0, "helper": lambda rate: rate}

    @tw.model(task="bandit", alpha=tw.unit(), beta=tw.positive())
    def rule(p, state, trial):
        q = state.vector("q", size=2)
        choice = trial.choose(p.beta * q)
        rate = closure["helper"](p.alpha) * closure["factor"]
        q[choice] += rate * (trial.outcome(choice) - q[choice])

    assert compute_likelihood(rule) == compute_expected(0.4)
    closure["factor"] = 0.5
    assert compute_likelihood(rule) == compute_expected(0.2)
    closure["helper"] = lambda rate: 1 - rate
    assert compute_likelihood(rule) == compute_expected(0.3)


def test_a_second_run_compiles_no_kernel(cache, monkeypatch):
    compute_likelihood()
    monkeypatch.setattr(jit, "compile_object", None)
    assert compute_likelihood() == compute_expected(0.4)


def test_another_processor_gets_its_own_kernel(cache, monkeypatch):
    compute_likelihood()
    generic_processor = replace(jit.get_host_cpu(), name="", features="")
    for module in (jit, sys.modules[BoundModel.__module__]):
        monkeypatch.setattr(module, "get_host_cpu", lambda: generic_processor)
    assert compute_likelihood() == compute_expected(0.4)
    assert len({path.read_bytes() for path in cache.rglob("*.kernel")}) == 2


@pytest.mark.slow
def test_sixteen_lanes_give_the_same_gradients(cache, monkeypatch):
    study = tw.simulate("two-step", "hybrid", 21, seed=1)
    gradients = []
    for lanes in (8, 16):
        monkeypatch.setenv("TRIALWISE_CACHE", str(cache / str(lanes)))
        monkeypatch.setattr(jit.TargetCpu, "lane_count", lanes)
        gradients.append(tw.gradient(study.trials, "hybrid", study.parameters).to_numpy())
    assert gradients[0] == pytest.approx(gradients[1], rel=1e-12)


def test_a_damaged_kernel_is_compiled_again(cache):
    compute_likelihood()
    (path,) = cache.rglob("*.kernel")
    content = path.read_bytes()
    path.write_bytes(content[:-100])
    assert compute_likelihood() == compute_expected(0.4)
    assert path.read_bytes() == content


def test_an_unwritable_cache_is_skipped(cache):
    cache.write_text("a file, so that not even root can create the directory")
    assert compute_likelihood() == compute_expected(0.4)


@pytest.mark.parametrize("precision", [SINGLE, DOUBLE])
def test_kernels_call_nothing_from_the_system(precision):
    """A library call would end vectorisation, and could be missing on some platform."""
    study = tw.simulate("two-step", "hybrid", 1, seed=1)
    step = BoundModel(tw.MODELS["hybrid"], study.trials, linked=True).trace
    module = jit.build_module(
        build_likelihood_program(
            step.log_densities, step.parameters, step.loop_state, gradient=True
        ),
        precision,
        8,
    )
    declared = [f.name for f in llvm.parse_assembly(str(module)).functions if f.is_declaration]
    assert {name.rsplit(".", 1)[0] for name in declared} == {"llvm.fabs"}


@pytest.mark.slow
def test_concurrent_first_runs_agree_and_a_later_one_compiles_nothing(tmp_path):
    def start_process():
        environment = os.environ | {"TRIALWISE_CACHE": str(tmp_path)}
        command = [sys.executable, "-c", SCRIPT]
        return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)

    def get_modification_times():
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*") if path.is_file()}

    first, second = (run.communicate()[0].split() for run in [start_process(), start_process()])
    cached = get_modification_times()
    assert start_process().communicate()[0].split() == [first[0], "loaded"]
    assert first[0] == second[0]
    assert "compiled" in (first[1], second[1])
    assert get_modification_times() == cached

    for path in tmp_path.rglob("*.nbc"):
        path.write_bytes(path.read_bytes()[:1000])
    assert start_process().communicate()[0].split() == [first[0], "compiled"]
