"""A recovery study's CPU time per fit against one Stan fit, and its speedup from a second worker.

    python benchmarks/recovery.py [stan|workers]

The first needs cmdstanpy and CmdStan, and the second two idle cores.
"""

import sys
import time

import numpy as np
from common import measure_cpu_time
from sampling import run_stan

import trialwise as tw

MODELS = ("rl1", "rl2", "rl3")


def compare_with_stan(run_count=20):
    """Stan fits each model to its own data. trialwise's time also covers simulating and WAIC."""
    stan_seconds = []
    for name in MODELS:
        distributions = {
            key: tw.Reversal.recovery_distributions[key] for key in tw.MODELS[name].parameters
        }
        trials = tw.simulate(
            tw.Reversal(conditions=("reward",)), name, 30, distributions, seed=1
        ).trials
        stan_seconds.append(run_stan(name, trials)["cpu_seconds"])
    models = [tw.MODELS[name].fix(start=0) for name in MODELS]  # as in Stan's programs
    study, seconds = measure_cpu_time(lambda: tw.recover(models=models, runs=run_count, workers=1))
    seconds_per_fit = seconds / len(study.fits)
    print(
        f"Stan {stan_seconds} s, mean {np.mean(stan_seconds):.1f}; "
        f"trialwise {seconds_per_fit:.3f} s a fit, with a least ESS "
        f"of {study.fits['ess_bulk'].min():.0f}: "
        f"{np.mean(stan_seconds) / seconds_per_fit:.0f} times"
    )


def benchmark_workers(run_count=100):
    seconds = []
    for worker_count in (1, 2):
        start = time.perf_counter()
        tw.recover(runs=run_count, workers=worker_count)
        seconds.append(time.perf_counter() - start)
    print(f"One worker {seconds[0]:.1f} s, two {seconds[1]:.1f} s: {np.divide(*seconds):.2f} times")


if __name__ == "__main__":
    tw.recover(runs=1, workers=1)  # compiles
    for name in sys.argv[1:] or ["stan", "workers"]:
        {"stan": compare_with_stan, "workers": benchmark_workers}[name]()
