"""Adapts the moves of `adaptive_proposals` to the draws of unconverged chains."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from trialwise.core.arrays import Floats
from trialwise.inference.hierarchical_prior import HierarchicalPrior
from trialwise.inference.mcmc.state import AdaptiveProposals

_CLUSTER_COUNT, _KMEANS_ITERATIONS, _MAX_DRAWS, _SCALE_INFLATION = 8, 6, 2000, 1.3
_SMALL_RATE_LOGIT = -2.5  # below this, a rate's logit is nearly its log


def adapt_proposals(
    draws: NDArray[Any], structure: HierarchicalPrior, rng: np.random.Generator
) -> AdaptiveProposals:
    """`draws` is [draw, D, participant], in lane order."""
    draws = draws[:: -(-len(draws) // _MAX_DRAWS)].astype(float)
    mixture_means, mixture_cholesky = zip(
        *(_fit_mixture(values, rng) for values in draws.transpose(2, 0, 1)), strict=True
    )
    return AdaptiveProposals(
        np.array(mixture_means),
        np.array(mixture_cholesky),
        *_find_ridge(np.median(draws, axis=0), structure),
    )


def _fit_mixture(draws: Floats, rng: np.random.Generator) -> tuple[Floats, Floats]:
    """By k-means with k-means++ seeding, so that a rarely visited mode gets a cluster."""
    size, total_covariance = draws.shape[1], np.atleast_2d(np.cov(draws.T))
    total_covariance += 1e-10 * np.eye(size)
    whitened = np.linalg.solve(
        np.linalg.cholesky(total_covariance), (draws - draws.mean(axis=0)).T
    ).T
    means, squared_distances = np.empty((_CLUSTER_COUNT, size)), np.full(len(whitened), 1e30)
    for k in range(_CLUSTER_COUNT):
        means[k] = whitened[
            rng.choice(len(whitened), p=squared_distances / squared_distances.sum())
        ]
        squared_distances = np.minimum(
            squared_distances, np.square(whitened - means[k]).sum(axis=1) + 1e-12
        )
    for _ in range(_KMEANS_ITERATIONS):
        nearest = (whitened @ means.T - np.square(means).sum(axis=1) / 2).argmax(axis=1)
        membership = 1.0 * (nearest == np.arange(_CLUSTER_COUNT)[:, None])
        counts = membership.sum(axis=1, keepdims=True).clip(1)
        means = membership @ whitened / counts
    mixture_means = membership @ draws / counts
    residuals = draws - mixture_means[nearest]
    # Regularise with the total covariance, so that a small cluster is not singular.
    covariances = (
        (membership[:, None] * residuals.T) @ residuals + 0.05 * total_covariance
    ) / counts[..., None]
    return mixture_means, _SCALE_INFLATION * np.linalg.cholesky(covariances)


def _find_ridge(medians: Floats, structure: HierarchicalPrior) -> tuple[Floats, Floats, Floats]:
    """Only participants with small rates move along it. It is empty unless most have them."""
    links, design = np.array(structure.links), structure.design
    is_rate, is_unbounded = (
        (links == "logit") & (np.median(medians, axis=1) < _SMALL_RATE_LOGIT),
        links == "identity",
    )
    shift, log_scale = np.zeros((2, structure.size))
    if not (is_rate.any() and (links == "log").any()):
        return np.zeros((0, 0)), shift, log_scale
    link_shift = 1.0 * (links == "log") - is_rate
    rows = design.reshape(-1, design.shape[2])
    shift[structure.coefficients] = np.linalg.lstsq(rows, np.tile(link_shift, len(design)))[
        0
    ].round(9)
    log_scale[np.flatnonzero(design[:, is_unbounded].any(axis=(0, 1)))] = -1
    log_scale[structure.sds.start + structure.sd_index[:, is_unbounded]] = -1
    shift[log_scale != 0] = 0  # so that the move is reversible
    is_on_ridge = (medians[is_rate] < _SMALL_RATE_LOGIT).all(axis=0)
    return np.outer(link_shift - is_unbounded, is_on_ridge), shift, log_scale
