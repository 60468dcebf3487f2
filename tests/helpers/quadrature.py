"""Bayes factors of the model in `gaussian`, as ratios of marginal likelihoods by quadrature."""

import numpy as np
from gaussian import compute_regression_posterior, create_half_normal_grid
from scipy.special import logsumexp

MEAN_PRIOR_SD = 3


def integrate_ratio(x, nuisance, nuisance_sd, effect, variances, effect_sd, log_prior):
    """The rows of `variances`, and the entries of `effect_sd` and `log_prior`, are grid points."""
    log_null, mean, _ = compute_regression_posterior(
        x, nuisance, np.asarray(nuisance_sd, float), variances
    )
    # The effect's column adds a rank-one term to the covariance of x under the null.
    fitted = compute_regression_posterior(
        effect, nuisance, np.asarray(nuisance_sd, float), variances
    )[1]
    score = (effect * (x - mean @ nuisance.T) / variances).sum(axis=1)
    information = effect_sd**2 * (effect * (effect - fitted @ nuisance.T) / variances).sum(axis=1)
    log_gain = ((effect_sd * score) ** 2 / (1 + information) - np.log1p(information)) / 2
    return np.exp(logsumexp(log_prior + log_null + log_gain) - logsumexp(log_prior + log_null))


def integrate_two_groups(
    x, noise, is_second, prior_sd=1.0, *, standardised=True, formula=False, nuisance_multiple=1
):
    """With `formula`, the first group's mean has the mean's prior, and otherwise each group's."""
    sds, weights = create_half_normal_grid(60 * nuisance_multiple, nuisance_multiple)
    first, second = (grid.ravel() for grid in np.meshgrid(sds, sds))
    variances = noise**2 + np.where(is_second, second[:, None], first[:, None]) ** 2
    scale = np.sqrt((first**2 + second**2) / 2) if standardised else 1.0
    return integrate_ratio(
        x,
        np.ones((len(x), 1)),
        [nuisance_multiple * MEAN_PRIOR_SD / (1 if formula else np.sqrt(2))],
        is_second - (0.0 if formula else 0.5),
        variances,
        prior_sd * scale,
        np.log(np.outer(weights, weights).ravel()),
    )


def integrate_slope(x, noise, covariate, prior_sd=1.0):
    sds, weights = create_half_normal_grid(400)
    scores = (covariate - covariate.mean()) / covariate.std(ddof=1)
    variances = np.broadcast_to(noise**2 + sds[:, None] ** 2, (len(sds), len(x)))
    intercept = np.ones((len(x), 1))
    return integrate_ratio(
        x, intercept, [MEAN_PRIOR_SD], scores, variances, prior_sd * sds, np.log(weights)
    )


def integrate_paired(x, noise):
    """`x` is [person, 2]. The two levels have their own SDs, and a uniform correlation."""
    sds, weights = create_half_normal_grid(50)
    angles = (np.arange(40) + 0.5) / 40 * np.pi
    first, second, angle = (grid.ravel() for grid in np.meshgrid(sds, sds, angles, indexing="ij"))
    log_prior = np.log(np.einsum("i,j,k->ijk", weights, weights, np.sin(angles))).ravel()
    cross = first * second * np.cos(angle)
    covariance = np.array([[first**2, cross], [cross, second**2]]).T + noise**2 * np.eye(2)
    count, mean = len(x), x.mean(axis=0)
    scatter = np.einsum("gde,de->g", np.linalg.inv(covariance), (x - mean).T @ (x - mean))
    log_prior -= (scatter + (count - 1) * np.linalg.slogdet(covariance)[1]) / 2

    def integrate(effect_variance):
        total = covariance / count + MEAN_PRIOR_SD**2
        total[:, 1, 1] += effect_variance
        squares = np.einsum("d,gde,e->g", mean, np.linalg.inv(total), mean)
        return logsumexp(log_prior - (squares + np.linalg.slogdet(total)[1]) / 2)

    return np.exp(integrate(first**2 + second**2 - 2 * cross) - integrate(0))
