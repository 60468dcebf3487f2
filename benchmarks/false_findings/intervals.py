"""Simulates and fits studies, and scores their 95% HDIs against the truth."""

import warnings

import numpy as np
import pandas as pd

import trialwise as tw

TASK = tw.Reversal(conditions=("reward",))  # 60 trials, with outcomes of 0 or 1


def simulate_table(model, parameters, rng, task=TASK):
    seed = int(rng.integers(2**31))
    return tw.simulate(task, model, parameters=pd.DataFrame(parameters), seed=seed).trials.table


def fit_study(trials, model, rng, **options):
    """The default fit, except that it keeps fewer draws. The convergence targets are the same."""
    with warnings.catch_warnings(action="ignore", category=tw.ConvergenceWarning):
        seed = int(rng.integers(2**31))
        return tw.fit(
            trials, model, seed=seed, draws=250, workers=1, bayes_factors=False, **options
        )


def score_intervals(run_study, truth, study_count):
    """`run_study` takes a generator, and returns an interval's bounds and whether it converged."""
    results = [run_study(np.random.default_rng([run, truth != 0])) for run in range(study_count)]
    low, high, converged = np.transpose(results)
    rates = {"excludes 0": (low > 0) | (high < 0), "converged": converged}
    if truth:
        rates["covers the truth"] = (low <= truth) & (truth <= high)
    return {name: np.mean(values) for name, values in rates.items()}
