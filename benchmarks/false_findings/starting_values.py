"""The initial value's effect on rl2's asymmetry, per-participant fits, and the two-step w."""

from functools import partial

import numpy as np
import pandas as pd
from intervals import TASK, fit_study, score_intervals, simulate_table
from scipy.special import expit

import trialwise as tw
from trialwise.inference.diagnostics import compute_hdi

CASES = [(0, 0), (0.5, 0), (1, 0), (0.5, 1.2)]  # start, and the difference between logit rates
CONDITION_STARTS = [(0, -1), (1, 0), (1, -1)]  # in reward and avoidance trials


def simulate_conditions(parameters, starts, rng):
    """A reward block and then an avoidance block, each with its own start."""
    blocks = [
        simulate_table("rl2", parameters | {"start": start}, rng, tw.Reversal(conditions=(name,)))
        for name, start in zip(("reward", "avoidance"), starts, strict=True)
    ]
    blocks[1] = blocks[1].assign(trial=blocks[1]["trial"] + blocks[0]["trial"].max())
    return pd.concat(blocks)[["participant", "session", "trial", "condition", "choice", "outcome"]]


def run_study(start, asymmetry, rng):
    parameters = {
        "alpha_pos": expit(rng.normal(-0.4 + asymmetry / 2, 0.6, 40)),
        "alpha_neg": expit(rng.normal(-0.4 - asymmetry / 2, 0.6, 40)),
        "beta": np.exp(rng.normal(np.log(4), 0.3, 40)),
        "start": start,
    }
    if isinstance(start, tuple):
        table = simulate_conditions(parameters, start, rng)
    else:
        table = simulate_table("rl2", parameters, rng)
    fit = fit_study(tw.read_trials(table), "rl2", rng)
    difference = fit.posterior["mu_alpha_pos"] - fit.posterior["mu_alpha_neg"]
    low, high = compute_hdi(difference.to_numpy().reshape(1, -1))
    return low.item(), high.item(), fit.converged


def measure_recovery(start, study_count):
    """Mean correlations of 60 participants' MAP alpha_neg with the truth, by start setting."""
    model, rows = tw.MODELS["rl2"], []
    rates = dict.fromkeys(["alpha_pos", "alpha_neg"], "beta(1, 1)")
    for seed in range(study_count):
        study = tw.simulate(
            TASK, model, 60, rates | {"beta": "normal(3.5, 0.5)", "start": start}, seed=seed
        )
        fit = partial(tw.fit, study.trials, method="map", starts=6, workers=1)
        grid = [fit(model.fix(start=value)).participants for value in np.linspace(0, 1, 5)]
        estimates = {
            "fixed at 0": grid[0],
            "unbounded": fit(model, bounds={"start": (None, None)}).participants,
            "bounded": fit(model).participants,
            "shared": max(grid, key=lambda table: table["log_posterior"].sum()),
        }
        truth = study.parameters["alpha_neg"]
        rows.append({name: table["alpha_neg"].corr(truth) for name, table in estimates.items()})
    return pd.DataFrame(rows).mean().to_dict()


def measure_two_step_shift(study_count):
    """How far link-scale means move if 160 participants start at 0.5, and the fit assumes 0."""
    shifts, model = [], tw.MODELS["hybrid"]
    for seed in range(study_count):
        trials = tw.simulate("two-step", model, 160, {"start": 0.5}, seed=seed).trials
        fixed, free = (
            fit_study(
                trials, variant, np.random.default_rng(seed), max_iterations=500
            ).population.set_index("name")["mean"][["mu_w", "mu_lam", "mu_alpha1", "mu_alpha2"]]
            for variant in (model, model.free("start"))
        )
        shifts.append(fixed - free)
    return pd.DataFrame(shifts).mean().to_dict()


def run_checks(study_count):
    for start, asymmetry in [*CASES, *((starts, 0) for starts in CONDITION_STARTS)]:
        rates = score_intervals(partial(run_study, start, asymmetry), asymmetry, study_count)
        yield f"Starting at {start}, with an asymmetry of {asymmetry}", study_count, rates
    for start in (0, 0.5, "beta(2, 2)"):
        yield f"Recovery of alpha_neg, starting at {start}", 4, measure_recovery(start, 4)
    yield "Shift of two-step means", 3, measure_two_step_shift(3)
