"""Random-effects Bayesian model selection (BMS; Stephan et al. 2009), as in `spm_BMS`.

It includes the Bayesian omnibus risk and protected exceedance probabilities (Rigoux et al. 2014).
"""

import numpy as np
from scipy.special import digamma, entr, expit, gammainc, gammaincinv, gammaln, softmax

from trialwise.core.arrays import Floats, log_sum_exp

_QUANTILE_COUNT = 4000


def run_random_effects_bms(log_evidence: Floats) -> dict[str, Floats]:
    """From [participant, model], under a uniform prior on the models' frequencies."""
    model_count = log_evidence.shape[1]
    evidence = log_evidence - log_evidence.max(axis=1, keepdims=True)
    counts = np.ones(model_count)
    for _ in range(10_000):
        responsibilities = softmax(evidence + digamma(counts), axis=1)
        counts, previous_counts = 1 + responsibilities.sum(axis=0), counts
        if np.abs(counts - previous_counts).max() < 1e-9:
            break
    # The free energy at the fixed point, against the null hypothesis of equal frequencies.
    log_beta = gammaln(counts).sum() - gammaln(counts.sum()) + gammaln(model_count)
    free_energy = log_beta + np.sum(responsibilities * evidence + entr(responsibilities))
    omnibus_risk = expit(np.sum(log_sum_exp(evidence) - np.log(model_count)) - free_energy)
    exceedance = _compute_exceedance_probabilities(counts)
    return {
        "frequency": counts / counts.sum(),
        "exceedance": exceedance,
        "protected_exceedance": (1 - omnibus_risk) * exceedance + omnibus_risk / model_count,
        "omnibus_risk": np.full(model_count, omnibus_risk),
    }


def _compute_exceedance_probabilities(counts: Floats) -> Floats:
    """A Dirichlet's largest component is the largest of independent gammas: a 1-D integral."""
    quantiles = (np.arange(_QUANTILE_COUNT) + 0.5) / _QUANTILE_COUNT
    probabilities = [
        gammainc(np.delete(counts, k)[:, None], gammaincinv(count, quantiles)).prod(axis=0).mean()
        for k, count in enumerate(counts)
    ]
    normalised: Floats = np.array(probabilities) / np.sum(probabilities)
    return normalised
