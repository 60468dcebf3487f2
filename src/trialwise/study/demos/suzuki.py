"""A sample like that of Suzuki et al. 2023.

Each difference between groups is the middle of the paper's 95% HDI for it, or 0 where the text
gives none. The paper gives the controls' own values only in figures, so those are round numbers.
"""

import numpy as np
import pandas as pd

import trialwise as tw
from trialwise.study.demos.scores import draw_group_scores

GROUP_SIZES = {"HC": 34, "OCD": 29, "PG": 17}
_OVERSAMPLE_COUNT = 6  # extra participants per group, to replace excluded ones
_INATTENTIVE_INDICES = [4, 45]  # these trigger the exclusion rules
_REWARD_MEDIANS = {
    "HC": {"alpha_pos": 0.45, "alpha_neg": 0.35},
    "OCD": {"alpha_pos": 0.45, "alpha_neg": 0.15},
    "PG": {"alpha_pos": 0.715, "alpha_neg": 0.14},
}
_AVOIDANCE_MEDIANS = {
    "HC": {"alpha": 0.5, "gamma": 0.15},
    "OCD": {"alpha": 0.41, "gamma": 0.27},
    "PG": {"alpha": 0.365, "gamma": 0.335},
}
_MODELS = {"reward": ("rl2", _REWARD_MEDIANS), "avoidance": ("rl3", _AVOIDANCE_MEDIANS)}
_SCORES: dict[str, dict[str, tuple[float, float]]] = {
    "oci_r": {"HC": (6, 5), "OCD": (30, 11), "PG": (13, 10)},
    "pgsi": {"HC": (0.3, 0.7), "OCD": (0.3, 0.7), "PG": (12, 6)},
}
_RT_MEAN, _RT_SD, _OCD_SLOWING = 0.85, 0.15, 0.11  # in avoidance trials: the paper's t of 2.95


def simulate_sample(rng: np.random.Generator) -> dict[str, pd.DataFrame]:
    participants = _simulate_participants(rng)
    truth = pd.concat(
        _simulate_parameters(participants, condition, medians, rng)
        for condition, (_, medians) in _MODELS.items()
    )
    simulated = []
    # Pairs are learned independently, so each condition is simulated alone on one schedule.
    seed = int(rng.integers(2**31))
    for condition in ("reward", "avoidance", "neutral"):
        source = condition if condition in _MODELS else "reward"
        rows = truth[truth["condition"] == source].drop(columns="condition").dropna(axis=1)
        rows = rows if condition in _MODELS else rows.assign(beta=1e-3)
        table = tw.simulate("reversal", _MODELS[source][0], parameters=rows, seed=seed).trials.table
        simulated.append(table[table["condition"] == condition])
    trials = pd.concat(simulated).sort_index().drop(columns="scored")

    trial_participants = participants.set_index("participant").loc[trials["participant"]]
    is_slow = (trial_participants["group"] == "OCD").to_numpy() & (
        trials["condition"] == "avoidance"
    )
    mean_rt = (_RT_MEAN + _RT_SD * draw_group_scores(participants["group"], rng).to_numpy())[
        trials["participant"].cat.codes
    ]
    times = (mean_rt + _OCD_SLOWING * is_slow) * rng.lognormal(0, 0.2, len(trials))
    trials["rt"] = times.clip(0.25, 2).round(3)
    # Simulated participants also learn on missed trials, so the baseline miss rate is low.
    is_inattentive = trials["participant"].isin(participants["participant"][_INATTENTIVE_INDICES])
    missed = rng.random(len(trials)) < np.where(is_inattentive, 0.35, 0.004)
    trials.loc[missed, ["choice", "outcome", "rt"]] = np.nan

    # As in a real study, recruit each group until its target size remains after exclusions.
    passed = 1 - tw.exclusions(tw.read_trials(trials))["excluded"].astype(int)
    previous_count = passed.groupby(participants["group"]).cumsum() - passed
    recruited = participants["participant"][previous_count < participants["group"].map(GROUP_SIZES)]
    tables = {"trials": trials, "participants": participants, "truth": truth}
    return {name: rows[rows["participant"].isin(recruited)] for name, rows in tables.items()}


def _simulate_participants(rng: np.random.Generator) -> pd.DataFrame:
    groups = pd.Series(
        np.repeat(list(GROUP_SIZES), [size + _OVERSAMPLE_COUNT for size in GROUP_SIZES.values()])
    )
    size = len(groups)
    table = pd.DataFrame({"participant": [f"sim{k + 1:02}" for k in range(size)], "group": groups})
    table["age"] = (34 + 10 * draw_group_scores(groups, rng)).clip(18, 60).round()
    table["sex"] = rng.choice(["female", "male"], size)
    table["iq"] = (114 + 11 * draw_group_scores(groups, rng)).round()
    for name, by_group in _SCORES.items():
        means, sds = np.transpose([by_group[group] for group in groups])
        table[name] = np.clip(rng.normal(means, sds), 0, None).round()
    table["ssri"] = pd.Series(np.resize(["yes", "no"], size)).where(groups == "OCD")
    return table


def _simulate_parameters(
    participants: pd.DataFrame,
    condition: str,
    medians: dict[str, dict[str, float]],
    rng: np.random.Generator,
) -> pd.DataFrame:
    table = participants[["participant"]].assign(condition=condition)
    model = tw.MODELS[_MODELS[condition][0]]
    for name, parameter in model.fix(start=0).parameters.items():
        centres = (
            participants["group"].map(lambda group, n=name: medians[group].get(n, 3.5)).to_numpy()
        )
        sd = {"beta": 0.3, "gamma": 0.15}.get(name, 0.6)
        link_values = (
            parameter.link.forward(centres)
            + sd * draw_group_scores(participants["group"], rng).to_numpy()
        )
        table[name] = parameter.link.inverse(link_values)
    return table
