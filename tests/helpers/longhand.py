"""The papers' equations in plain Python, sharing nothing with the compiler."""

import numpy as np
import pandas as pd
from scipy.special import log_softmax

import trialwise as tw


def compute_q_learning(rows, alpha_pos, alpha_neg, beta, gamma, options=2):
    """One participant's log-likelihood, and the prediction error of each trial."""
    values, last, total, errors = {}, {}, 0.0, []
    for row in rows.to_dict("records"):
        if pd.isna(row["choice"]):
            errors.append(np.nan)
            continue
        pair, choice = (row.get("session"), row.get("condition")), int(row["choice"]) - 1
        q = values.setdefault(pair, np.zeros(options))
        if row.get("condition") != "neutral":
            total += log_softmax(beta * (q + gamma * (np.arange(options) == last.get(pair))))[
                choice
            ]
        errors.append(row["outcome"] - q[choice])
        q[choice] += (alpha_pos if errors[-1] >= 0 else alpha_neg) * errors[-1]
        last[pair] = choice
    return total, errors


def compute_hybrid(rows, alpha1, alpha2, beta1, beta2, lam, w, p, common=0.7):
    first, second, last, total = np.zeros(2), np.zeros((2, 2)), None, 0.0
    transitions = np.array([[common, 1 - common], [1 - common, common]])
    for row in rows.itertuples():
        if pd.isna(row.choice1):
            continue
        a = int(row.choice1) - 1
        net = w * transitions @ second.max(axis=1) + (1 - w) * first
        total += log_softmax(beta1 * (net + p * (np.arange(2) == last)))[a]
        last = a
        if pd.isna(row.choice2) or pd.isna(row.state):
            continue
        s, b = int(row.state) - 1, int(row.choice2) - 1
        total += log_softmax(beta2 * second[s])[b]
        first[a] += alpha1 * (second[s, b] - first[a])
        error = row.reward - second[s, b]
        second[s, b] += alpha2 * error
        first[a] += alpha1 * lam * error
    return total


def draw_bandit_trials(
    seed, participant_count=3, trials=40, options=2, conditions=("reward", "avoidance", "neutral")
):
    """Sessions of unequal length, with interleaved pairs, and misses that carry an outcome."""
    rng = np.random.default_rng(seed)
    parts = []
    for participant, session in np.ndindex(participant_count, 2):
        size = int(rng.integers(trials // 2, trials + 1))
        choice = np.where(rng.random(size) < 0.1, np.nan, rng.integers(1, options + 1, size))
        columns = {"participant": f"p{participant}", "session": session, "trial": np.arange(size)}
        columns |= {"condition": rng.choice(conditions, size), "choice": choice}
        parts.append(pd.DataFrame(columns | {"outcome": rng.integers(-1, 2, size)}))
    return pd.concat(parts, ignore_index=True)


def repeat_parameters(table, **parameters):
    return pd.DataFrame(parameters, index=pd.unique(table["participant"]))


def compute_finite_differences(trials, model, parameters, step=1e-6):
    def compute_shifted(name, shift):
        return tw.log_likelihood(
            trials, model, parameters.assign(**{name: parameters[name] + shift})
        )

    return pd.DataFrame(
        {
            name: (compute_shifted(name, step) - compute_shifted(name, -step)) / (2 * step)
            for name in parameters
        }
    )
