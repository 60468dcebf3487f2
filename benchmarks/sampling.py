"""Hierarchical fitting against Stan and NumPyro at their defaults: minimum bulk ESS per CPU second.

    python benchmarks/sampling.py [CASE ...]

Needs cmdstanpy, CmdStan and NumPyro. The baselines take most of an hour of CPU time.
"""

import json
import sys
import tempfile
import warnings
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import numpyro_peer
from arviz_stats.base import array_stats
from common import DATA, SHARED, measure_cpu_time, run_python

import trialwise as tw

SEEDS = range(1, 6)


def read_dataset(directory, **selection):
    participants_file = DATA / directory / "participants.csv"
    trials = tw.read_trials(
        DATA / directory / "trials.csv", participants_file if participants_file.exists() else None
    )
    return trials.select(**selection)


CASES = {
    "simulated": lambda: (
        "rl2",
        tw.simulate(tw.Reversal(conditions=("reward",)), "rl2", 30, seed=1).trials,
    ),
    "bavard-gain": lambda: ("rl2", read_dataset("bandit/bavard2018", condition="gain_large")),
    "bavard-loss": lambda: ("rl3", read_dataset("bandit/bavard2018", condition="loss_large")),
    "turi": lambda: ("rl4", read_dataset("bandit/turi2017", session="baseline")),
    "wyckmans": lambda: ("hybrid", read_dataset("two_step/wyckmans2019", group="gambler")),
}


def run_stan(model, trials):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "trials.csv")
        trials.table.to_csv(path, index=False)
        return json.loads(run_python(SHARED / "peers/stan_baseline.py", model, path))


def compute_min_ess(draws):
    """The same ESS estimator for every tool."""
    return min(map(array_stats.ess, draws))


def run_trialwise(model, trials, seed):
    fit, seconds = measure_cpu_time(
        lambda: tw.fit(trials, tw.MODELS[model].fix(start=0), seed=seed)
    )
    if not fit.converged:
        sys.exit(fit.verdict())
    names = [name for name in fit.posterior if name.startswith(("mu_", "sigma_"))]
    return np.array([fit.posterior[name] for name in names]), seconds


def main(names):
    print(
        "| Case | Stan, s | ESS/s | NumPyro, s | ESS/s | trialwise, s | ESS/s (range over seeds) "
        "| Ratio to Stan | To NumPyro | Largest gap from each, in posterior SDs |"
    )
    ratios = []
    for name in names or CASES:
        model, trials = CASES[name]()
        with warnings.catch_warnings(action="ignore", category=tw.ConvergenceWarning):
            tw.fit(trials, tw.MODELS[model].fix(start=0), max_iterations=10)  # compiles
        stan_result, (numpyro_draws, numpyro_seconds) = (
            run_stan(model, trials),
            numpyro_peer.sample_posterior(model, trials),
        )
        draws, seconds = zip(*(run_trialwise(model, trials, seed) for seed in SEEDS), strict=True)
        rates = [
            compute_min_ess(seed_draws) / seed_seconds
            for seed_draws, seed_seconds in zip(draws, seconds, strict=True)
        ]
        baseline_rates = np.array(
            [
                stan_result["least_ess_per_cpu_second"],
                compute_min_ess(numpyro_draws) / numpyro_seconds,
            ]
        )
        ratios.append(geometric_mean(rates) / baseline_rates)
        means = [
            [row["mean"] for row in stan_result["posterior"].values()],
            numpyro_draws.mean(axis=(1, 2)),
        ]
        differences = np.abs(means - np.mean(draws, (0, 2, 3))) / np.std(draws, (0, 2, 3))
        print(
            f"| {name} | {stan_result['cpu_seconds']} | {baseline_rates[0]} "
            f"| {numpyro_seconds:.1f} "
            f"| {baseline_rates[1]:.3g} | {geometric_mean(seconds):.2f} "
            f"| {geometric_mean(rates):.0f} "
            f"({min(rates):.0f} to {max(rates):.0f}) | {ratios[-1][0]:.0f} | {ratios[-1][1]:.0f} "
            f"| {differences[0].max():.2f}, {differences[1].max():.2f} |",
            flush=True,
        )
    means = np.exp(np.log(ratios).mean(axis=0))
    print("Geometric mean: {:.0f} times Stan, and {:.0f} times NumPyro".format(*means))


if __name__ == "__main__":
    main(sys.argv[1:])
