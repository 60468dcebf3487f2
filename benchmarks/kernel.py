"""The hybrid's value and gradient against the prototype, compile time against Stan, and memory.

    python benchmarks/kernel.py

Needs SymPy for the prototype, and cmdstanpy and CmdStan. Peak memory is read as Linux reports it.
"""

import os
import re
import shutil
import sys
import tempfile
import timeit
from pathlib import Path

import numpy as np
from common import DATA, SHARED, run_python

import trialwise as tw
from trialwise.compiler.instructions import SINGLE
from trialwise.modeling.binding import BoundModel

WYCKMANS = DATA / "two_step/wyckmans2019/trials.csv"
FIT_PROGRAM = """
import resource, sys, time, warnings, trialwise as tw
warnings.simplefilter("ignore")
trials, fit = tw.read_trials(sys.argv[1]), tw.fit
start = time.process_time()
result = fit(trials, sys.argv[2], max_iterations=int(sys.argv[3]))
print(time.process_time() - start, resource.getrusage(0).ru_maxrss / 1024, int(result.converged))
"""
COMPILE_PROGRAM = """
import sys, time, trialwise as tw
from trialwise.compiler.instructions import SINGLE
from trialwise.inference.likelihood import LikelihoodEvaluator
from trialwise.modeling.binding import BoundModel
trials, model = tw.read_trials(sys.argv[1]), tw.MODELS[sys.argv[2]]
start = time.process_time()
LikelihoodEvaluator(model, trials)
BoundModel(model, trials, linked=True).compile_likelihood(SINGLE, gradient=True)
print(time.process_time() - start)
"""


def benchmark_gradient():
    trials = tw.read_trials(WYCKMANS)
    kernel = BoundModel(tw.MODELS["hybrid"], trials, linked=True).compile_likelihood(
        SINGLE, gradient=True
    )
    parameters = np.random.default_rng(0).normal(size=(len(trials.participants), 7))
    seconds = timeit.timeit(lambda: kernel.compute_totals(parameters), number=2000) / 2000
    reference = SHARED / "reference/loglik_hybrid_wyckmans2019.csv"
    stdout = run_python(SHARED / "prototype/kernel.py", WYCKMANS, reference)
    baseline = float(re.search(r"([\d.]+) ns", stdout)[1])
    # The prototype counts its padding lanes as trials, and this does not.
    print(
        f"Value and gradient: {seconds / len(trials) * 1e9:.1f} ns a trial; prototype {baseline} ns"
    )


def benchmark_compilation():
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(SHARED / "peers"))
    import stan_baseline

    for model, trials in (("rl4", DATA / "bandit/bavard2018/trials.csv"), ("hybrid", WYCKMANS)):
        stan_baseline.compiled(model)  # CmdStan builds its shared parts once, which is not counted
        shutil.rmtree(Path(tempfile.gettempdir(), "stan-baseline"))
        start = stan_baseline.child_cpu_seconds()
        stan_baseline.compiled(model)
        baseline = stan_baseline.child_cpu_seconds() - start
        with tempfile.TemporaryDirectory() as cache:
            times = [
                run_python("-c", COMPILE_PROGRAM, trials, model, TRIALWISE_CACHE=cache)
                for _ in range(2)
            ]
            fits = [
                run_python("-c", FIT_PROGRAM, trials, model, 10, TRIALWISE_CACHE=cache)
                for _ in range(2)
            ]
        first, second = map(float, times)
        sampler = float(fits[0].split()[0]) - float(fits[1].split()[0])
        print(
            f"Compiling {model}: {first:.2f} s, then {second:.2f} s from the cache; "
            f"Stan {baseline:.1f} s. The sampler, once for all models: {sampler:.1f} s"
        )


def benchmark_memory():
    stdout = run_python(
        "-c", FIT_PROGRAM, DATA / "two_step/gillan2016/trials.csv", "hybrid", 100_000
    )
    seconds, megabytes, converged = map(float, stdout.split())
    print(f"Gillan: converged {bool(converged)}, {seconds:.0f} CPU s, peak {megabytes:.0f} MiB")


if __name__ == "__main__":
    print(f"{os.cpu_count()} cores")
    benchmark_gradient()
    benchmark_compilation()
    benchmark_memory()
