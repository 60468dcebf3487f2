"""A sample like that of Voon et al. 2014. The parameters' means and SDs are its Table 1's."""

import numpy as np
import pandas as pd
from scipy import optimize

import trialwise as tw
from trialwise.core.arrays import Floats
from trialwise.modeling.links import Link
from trialwise.study.demos.scores import draw_correlated_scores, draw_normal_scores

_PARAMETERS = ("w", "p", "beta1", "beta2", "alpha1", "alpha2", "lam")
# Each group's size, means and SDs. The controls' are those of the set that was matched with OCD.
TABLE_1 = {
    "HV": (
        96,
        (0.333, 0.173, 4.901, 3.196, 0.411, 0.398, 0.574),
        (0.243, 0.173, 3.922, 2.028, 0.304, 0.276, 0.290),
    ),
    "BED": (
        31,
        (0.242, 0.349, 3.578, 3.435, 0.469, 0.338, 0.588),
        (0.183, 0.360, 3.250, 2.820, 0.318, 0.273, 0.350),
    ),
    "Obese": (
        31,
        (0.312, 0.203, 5.573, 2.961, 0.435, 0.384, 0.678),
        (0.239, 0.191, 3.939, 1.959, 0.342, 0.295, 0.280),
    ),
    "OCD": (
        32,
        (0.239, 0.188, 4.937, 2.913, 0.398, 0.380, 0.502),
        (0.211, 0.211, 4.271, 1.780, 0.276, 0.306, 0.332),
    ),
    "Meth": (
        22,
        (0.224, 0.168, 4.667, 2.283, 0.314, 0.336, 0.480),
        (0.218, 0.236, 3.902, 1.598, 0.293, 0.322, 0.310),
    ),
    "EtOH": (
        30,
        (0.315, 0.201, 4.588, 3.562, 0.478, 0.229, 0.575),
        (0.269, 0.202, 3.940, 3.119, 0.312, 0.262, 0.312),
    ),
}
_SCANNED_COUNTS = {"HV": 33, "BED": 20, "Obese": 20}  # these controls are a further, younger set
# Each score's group, mean, SD and correlation with w (the square root of the paper's R squared).
_SCORES = {
    "binge_eating": ("BED", 25, 7, -(0.18**0.5)),
    "ybocs": ("OCD", 22, 5, 0.0),
    "weeks_abstinent": ("EtOH", 20, 7, 0.23**0.5),
}
_MEDICATED_COUNT = 19


def simulate_sample(rng: np.random.Generator) -> dict[str, pd.DataFrame]:
    groups = [_simulate_group(name, rng) for name in TABLE_1]
    table = pd.concat(groups, ignore_index=True)
    table.insert(0, "participant", [f"sim{k + 1:03}" for k in range(len(table))])
    truth = table[["participant", *_PARAMETERS]]
    simulation = tw.simulate("two-step", "hybrid", parameters=truth, seed=int(rng.integers(2**31)))
    return {
        "trials": simulation.trials.table.drop(columns="scored").round(3),
        "participants": table.drop(columns=list(_PARAMETERS)),
        "truth": truth,
    }


def _simulate_group(name: str, rng: np.random.Generator) -> pd.DataFrame:
    size, means, sds = TABLE_1[name]
    scanned_count = _SCANNED_COUNTS.get(name, 0)
    size += scanned_count * (name == "HV")
    is_scanned = np.arange(size) < scanned_count
    is_young = is_scanned & (name == "HV")
    ages = np.where(is_young, rng.normal(23, 2.75, size), rng.normal(40, 10, size))
    table = pd.DataFrame({"group": name, "age": ages.clip(18, 65).round()})
    table["gender"] = np.resize(["female", "male"], size)
    table["scanned"] = np.where(is_scanned, "yes", "no")
    for parameter, mean, sd in zip(_PARAMETERS, means, sds, strict=True):
        link = tw.MODELS["hybrid"].declared[parameter].link
        table[parameter] = _match_moments(link, draw_normal_scores(size, rng), mean, sd)
    for score, (group, mean, sd, r) in _SCORES.items():
        if group == name:
            table[score] = (
                (mean + sd * draw_correlated_scores(table["w"].to_numpy(), r, rng)).clip(2).round()
            )
    if name == "OCD":
        table["antidepressant"] = np.where(np.arange(size) < _MEDICATED_COUNT, "yes", "no")
    return table


def _match_moments(link: Link, scores: Floats, mean: float, sd: float) -> Floats:
    """Normal on the link scale, with this mean and SD in natural units."""

    def transform_scores(moments: Floats) -> Floats:
        return link.inverse(moments[0] + moments[1] * scores)

    def compute_residuals(moments: Floats) -> list[float]:
        return [transform_scores(moments).mean() - mean, transform_scores(moments).std(ddof=1) - sd]

    return transform_scores(
        optimize.fsolve(compute_residuals, [float(link.forward(np.array(mean))), 1.0])
    )
