"""The rate of misleading default Bayes factors, and their agreement across fit options."""

import warnings
from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy.special import expit

import trialwise as tw

TASK = tw.Reversal(conditions=("reward",))
GROUP_SIZE = 25
# The link-scale mean and SD of each parameter, and the inverse of its link.
POPULATION = {
    "alpha": (-0.5, 0.7, expit),
    "beta": (1.25, 0.3, np.exp),
    "gamma": (0.2, 0.2, np.positive),
}
BY, FORMULA = {"by": "group"}, {"formula": "~ group"}
# The model, the parameter that differs, and the variants. Each is compared with the first.
DESIGNS = (
    ("rl3", "gamma", {"by": BY, "formula": FORMULA}),
    ("rl1", "beta", {"by": BY, "formula": FORMULA, "vi": FORMULA | {"method": "vi"}}),
)


def simulate_study(model: str, parameter: str, effect_size: float, seed: int) -> tw.Trials:
    rng = np.random.default_rng([seed, effect_size != 0])
    is_patient = np.arange(2 * GROUP_SIZE) < GROUP_SIZE
    truth = {}
    for name, (mean, sd, inverse_link) in POPULATION.items():
        scores = rng.standard_normal(len(is_patient)) + effect_size * is_patient * (
            name == parameter
        )
        if name in tw.MODELS[model].declared:
            truth[name] = inverse_link(mean + sd * scores)
    study = tw.simulate(TASK, model, parameters=pd.DataFrame(truth), seed=int(rng.integers(2**31)))
    participants = {
        "participant": study.parameters.index,
        "group": np.where(is_patient, "patient", "control"),
    }
    return tw.read_trials(study.trials.table, pd.DataFrame(participants))


def estimate_factor(
    trials: tw.Trials, model: str, parameter: str, seed: int, options: dict[str, str]
) -> tuple[float, float]:
    """With its relative error. Both are NaN for a fit that did not converge."""
    with warnings.catch_warnings(action="ignore", category=tw.ConvergenceWarning):
        fit = tw.fit(trials, model, seed=seed, workers=1, **options)
    row = fit.effects.set_index("parameter").loc[parameter]
    return row.get("bayes_factor", np.nan), row.get("bf_error", np.nan)


def run_checks(study_count: int) -> Iterator[tuple[str, int, dict[str, float]]]:
    """Proportions are of the studies that have a factor; 5% should differ by chance."""
    for model, parameter, variants in DESIGNS:
        for effect_size in (0.9, 0):
            results = np.empty((2, len(variants), study_count))
            for seed in range(study_count):
                trials = simulate_study(model, parameter, effect_size, seed)
                for index, options in enumerate(variants.values()):
                    results[:, index, seed] = estimate_factor(
                        trials, model, parameter, seed, options
                    )
            factors, errors = results
            scores = np.log(factors / factors[0]) / np.hypot(errors, errors[0])
            for index, variant in enumerate(variants):
                valid_factors = pd.Series(factors[index]).dropna()
                measures = {
                    "factor below 1/3": (valid_factors < 1 / 3).mean(),
                    "factor above 3": (valid_factors > 3).mean(),
                }
                if index:
                    distances = pd.Series(scores[index]).dropna().abs()
                    measures["over 1.96 errors from by"] = (distances > 1.96).mean()
                description = f"{model}, d = {effect_size:g} in {parameter}, {variant}"
                yield (
                    description,
                    len(valid_factors),
                    {name: float(x) for name, x in measures.items()},
                )
