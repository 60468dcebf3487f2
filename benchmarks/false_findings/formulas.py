"""Effects in formulas, where participants also differ in parameters that the formula omits."""

from functools import partial

import numpy as np
import pandas as pd
from intervals import fit_study, score_intervals, simulate_table
from scipy.special import expit

import trialwise as tw

LINK_MEANS = {"alpha": 0, "alpha_pos": 0, "alpha_neg": 0, "beta": np.log(4), "gamma": 0.4}
LINK_SDS = {"alpha": 0.7, "alpha_pos": 0.7, "alpha_neg": 0.7, "beta": 0.25, "gamma": 0.15}
BETA_DIFFERENCE = np.log(3.0 / 5.5)


def draw_link_values(model, participant_count, rng):
    names = tw.MODELS[model].parameters
    return {n: rng.normal(LINK_MEANS[n], LINK_SDS[n], participant_count) for n in names}


def simulate_task(model, link_values, rng):
    inverses = {"beta": np.exp, "gamma": np.positive, "start": np.positive}
    natural = {name: inverses.get(name, expit)(values) for name, values in link_values.items()}
    return simulate_table(model, natural, rng)


def read_groups(table, is_patient, **covariates):
    groups = np.where(is_patient, "patient", "control")
    participants = {"participant": range(len(groups)), "group": groups} | covariates
    return tw.read_trials(table, pd.DataFrame(participants))


def simulate_beta_difference(model, parameter, effect, rng):
    """30 + 30 people, with betas of 5.5 and 3.0"""
    values, is_patient = draw_link_values(model, 60, rng), np.arange(60) >= 30
    values["beta"] += BETA_DIFFERENCE * (is_patient - 0.5)
    values[parameter] += effect * is_patient
    return read_groups(simulate_task(model, values, rng), is_patient)


def simulate_start_difference(model, parameter, effect, rng):
    """30 + 30 people, who start at 0.8 and 0.2"""
    values, is_patient = draw_link_values(model, 60, rng), np.arange(60) >= 30
    values["start"] = np.where(is_patient, 0.2, 0.8)
    values[parameter] += effect * is_patient
    return read_groups(simulate_task(model, values, rng), is_patient)


def simulate_unequal_groups(model, parameter, effect, rng):
    """12 patients with an SD of 1.2, and 36 controls with 0.4"""
    values, is_patient = draw_link_values(model, 48, rng), np.arange(48) < 12
    values[parameter] = rng.normal(effect * is_patient, np.where(is_patient, 1.2, 0.4))
    return read_groups(simulate_task(model, values, rng), is_patient)


def simulate_age_confound(model, parameter, effect, rng):
    """20 patients, 1.2 SDs older than 20 controls, where age raises alpha"""
    values, is_patient = draw_link_values(model, 40, rng), np.arange(40) < 20
    age = rng.normal(1.2 * (is_patient - 0.5))
    values[parameter] += effect * is_patient + 0.5 * age
    return read_groups(simulate_task(model, values, rng), is_patient, age=40 + 10 * age)


def simulate_crossover(model, parameter, effect, rng):
    """24 people on a drug that takes beta from 5.5 to 3.0, and whose other effect varies"""
    values, visits = draw_link_values(model, 24, rng), []
    change = rng.normal(effect, LINK_SDS[parameter], 24)
    for sign, drug in ((-0.5, "placebo"), (0.5, "active")):
        shifted = {"beta": values["beta"] + sign * BETA_DIFFERENCE}
        shifted[parameter] = values[parameter] + sign * change
        visits.append(simulate_task(model, values | shifted, rng).assign(drug=drug))
    visits[1]["session"] = visits[1]["session"].cat.rename_categories(["3", "4"])
    return tw.read_trials(pd.concat(visits))


# Simulator, model, formula, link-scale effects, and the fraction of the studies to run.
CASES = [
    (simulate_beta_difference, "rl3", "gamma ~ group", (0, 0.2), 1),
    (simulate_beta_difference, "rl2", "alpha_pos ~ group", (0, 0.8), 1),
    (simulate_start_difference, "rl1", "alpha ~ group", (0,), 0.4),
    (simulate_unequal_groups, "rl1", "alpha ~ group", (0,), 0.4),
    (simulate_age_confound, "rl1", "alpha ~ group + age", (0,), 0.4),
    (simulate_crossover, "rl3", "gamma ~ drug", (0,), 0.2),
]


def run_study(simulate, model, formula, effect, rng):
    trials = simulate(model, formula.split()[0], effect, rng)
    fit = fit_study(trials, model, rng, formula=formula)
    return *fit.effects.loc[0, ["hdi_low", "hdi_high"]], fit.converged


def run_checks(study_count):
    for simulate, model, formula, effects, fraction in CASES:
        for effect in effects:
            count = round(study_count * fraction)
            study = partial(run_study, simulate, model, formula, effect)
            description = f"{simulate.__doc__}: {model}, {formula}, effect {effect}"
            yield description, count, score_intervals(study, effect, count)
