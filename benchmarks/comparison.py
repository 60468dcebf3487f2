"""WAIC and LOO against R's loo on equal draws, and the peak memory of `compare` on Gillan's data.

python benchmarks/comparison.py [r|gillan]
"""

import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from common import DATA, measure_cpu_time

import trialwise as tw
from trialwise.inference.likelihood import LikelihoodEvaluator

R_PROGRAM = """
suppressMessages(library(loo)); options(warn = -1)
ll <- matrix(readBin("ll.bin", "double", file.size("ll.bin") / 8), nrow = 4000)
time <- system.time({ w <- waic(ll); l <- loo(ll, r_eff = rep(1, ncol(ll))) })
write.csv(cbind(w$pointwise, l$pointwise, seconds = time[[1]] + time[[2]]), "pointwise.csv")
"""


def compare_with_r():
    trials = tw.read_trials(DATA / "bandit/bavard2018/trials.csv")
    fit = tw.fit(trials, "rl3")
    tw.pointwise(fit)  # compiles
    actual, seconds = measure_cpu_time(lambda: tw.pointwise(fit))
    evaluator, draws = (
        LikelihoodEvaluator(fit.model, trials),
        fit.get_participant_draws().astype(float).transpose(1, 2, 0),
    )
    log_likelihoods = np.array(
        [evaluator.compute_signals(values)["log_likelihood"][actual.index] for values in draws]
    )
    with tempfile.TemporaryDirectory() as directory:
        log_likelihoods.T.tofile(Path(directory, "ll.bin"))
        subprocess.run(["Rscript", "-"], input=R_PROGRAM, text=True, cwd=directory, check=True)
        expected = pd.read_csv(Path(directory, "pointwise.csv")).rename(
            columns={"influence_pareto_k": "pareto_k"}
        )
    names = ["elpd_waic", "p_waic", "elpd_loo", "p_loo", "pareto_k"]
    differences = np.abs(actual[names].to_numpy() - expected[names].to_numpy())
    differences[expected["p_waic"] < 1e-20, -1] = 0  # a constant has no tail
    print(f"{len(actual):,} trials. Largest difference: {differences.max():.0e}")
    print(f"R {expected['seconds'][0]:.1f} s, given the matrix; trialwise {seconds:.2f} s, with it")


def benchmark_gillan():
    """Through the command line, which fits three models and compares them by every criterion."""
    trials, models = DATA / "two_step/gillan2016/trials.csv", "hybrid,model_free,model_based"
    subprocess.run(
        [sys.executable, "-m", "trialwise", "compare", trials, "--models", models], check=True
    )
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(f"{usage.ru_utime + usage.ru_stime:.0f} CPU s, peak {usage.ru_maxrss / 1024:.0f} MiB")


if __name__ == "__main__":
    for name in sys.argv[1:] or ["gillan", "r"]:
        {"r": compare_with_r, "gillan": benchmark_gillan}[name]()
