"""A model whose likelihood is exactly normal in its parameters, so that answers have closed forms.

Each trial's log-likelihood is -OFFSET - ((a - x)^2 + (b - y)^2) / (2 noise^2), to within 1e-13.
"""

import numpy as np
import pandas as pd

import trialwise as tw

OFFSET = 30
PRIORS = {"mean_prior": (0, 3), "sd_prior": 1}


@tw.model(task="bandit", a=tw.real(**PRIORS), b=tw.real(fixed=0, **PRIORS))
def normal(p, state, trial):
    squares = (p.a - trial.column("x")) ** 2 + (p.b - trial.column("y")) ** 2
    trial.choose([-OFFSET - squares / (2 * trial.column("noise") ** 2), 0])


def create_measurement_trials(x, noise, y=0.0, participant=None, **columns):
    """Trials with one measurement each."""
    ids = np.arange(len(x)) if participant is None else participant
    table = pd.DataFrame({"participant": ids, "x": x, "y": y, "noise": noise} | columns)
    return tw.read_trials(table.assign(choice=1, outcome=1), options=2)


def create_half_normal_grid(points=120, scale=1.0):
    """SDs, and their prior weights."""
    sds = (np.arange(points) + 0.5) / points * 4.5 * scale
    weights = np.exp(-0.5 * (sds / scale) ** 2)
    return sds, weights / weights.sum()


def compute_regression_posterior(x, design, prior_sd, variances):
    """For each row of `variances`: the log evidence, and the coefficients' mean and covariance."""
    precision = np.einsum("nk,gn,nl->gkl", design, 1 / variances, design) + np.diag(prior_sd**-2.0)
    covariance, information = np.linalg.inv(precision), (x / variances) @ design
    mean = np.einsum("gkl,gl->gk", covariance, information)
    squares = (x**2 / variances).sum(1) - (mean * information).sum(1)
    log_determinant = np.log(2 * np.pi * variances).sum(1) + np.linalg.slogdet(precision)[1]
    return -0.5 * (squares + log_determinant) - np.log(prior_sd).sum(), mean, covariance


def compute_two_group_posterior(x, noise, design, prior_sd, second):
    """The regression over a grid of two groups' SDs, with each point's log prior added."""
    sds, weights = create_half_normal_grid(60)
    first_sd, second_sd = (grid.ravel()[:, None] for grid in np.meshgrid(sds, sds))
    variances = noise**2 + np.where(second, second_sd, first_sd) ** 2
    evidence, mean, covariance = compute_regression_posterior(
        x, design, np.array(prior_sd, float), variances
    )
    return evidence + np.log(np.outer(weights, weights).ravel()), mean, covariance
