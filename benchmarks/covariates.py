"""The cost of covariates and their Bayes factors, in minimum bulk ESS per CPU second."""

import numpy as np
import pandas as pd
from common import DATA, measure_cpu_time

import trialwise as tw


def read_dataset(name):
    (directory,) = DATA.glob(f"*/{name}")
    return tw.read_trials(directory / "trials.csv", directory / "participants.csv")


def simulate_dataset():
    study, rng = (
        tw.simulate(tw.Reversal(conditions=("reward",)), "rl2", 60, seed=1),
        np.random.default_rng(1),
    )
    participants = {"participant": study.parameters.index, "group": ["control", "patient"] * 30}
    covariates = {"age": rng.normal(35, 9, 60), "iq": rng.normal(100, 15, 60)}
    return tw.read_trials(study.trials.table, pd.DataFrame(participants | covariates))


def measure_ess_rate(trials, model, seed_count, **options):
    rates = []
    for seed in range(seed_count):
        fit, seconds = measure_cpu_time(
            lambda seed=seed: tw.fit(trials, model, seed=seed, **options)
        )
        rows = fit.population[fit.population["name"].str.match("mu_|b_|sigma_")]
        rates.append(rows["ess_bulk"].min() / seconds)
    return np.exp(np.mean(np.log(rates)))


def main():
    tw.fit(simulate_dataset(), "rl2", formula="~ age")  # compiles
    for name, trials, model, formula, seed_count in (
        ("simulated, 60 x 60", simulate_dataset(), "rl2", "~ age + iq", 5),
        ("simulated, 60 x 60", simulate_dataset(), "rl2", "~ group + age + iq", 5),
        ("Nussenbaum", read_dataset("nussenbaum2020"), "hybrid", "~ age + gender", 1),
    ):
        base_rate = measure_ess_rate(trials, model, seed_count)
        full_rate, no_bf_rate = (
            measure_ess_rate(trials, model, seed_count, formula=formula, bayes_factors=b)
            for b in (True, False)
        )
        print(
            f"{model}, {name}, {formula}: {base_rate:.0f} ESS/s without, {full_rate:.0f} with "
            f"({full_rate / base_rate:.0%}), {no_bf_rate:.0f} without Bayes factors "
            f"({no_bf_rate / base_rate:.0%})",
            flush=True,
        )


if __name__ == "__main__":
    main()
