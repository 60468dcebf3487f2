"""The sampler's arrays. Participants lie along the last axis, for SIMD (`as_vectors`).

The axes are those of `hierarchical_prior`, with T terms of the design, and lanes, of which the
first `participant_count` are in use. A padding lane has no trials, group or loadings, and stays at
0.
"""

from typing import Any, NamedTuple

import numpy as np

from trialwise.compiler.kernel import Kernel
from trialwise.core.arrays import Bools, Floats, Ints
from trialwise.inference.hierarchical_prior import HierarchicalPrior
from trialwise.inference.mcmc.simd import aligned_zeros

# The columns of `Counters.by_draw`.
COUNTER_COUNT = 4
JOINT_DIVERGENCES, JOINT_ACCEPTANCE, PARTICIPANT_DIVERGENCES, PARTICIPANT_ACCEPTANCE = range(4)


class Target(NamedTuple):
    """A `HierarchicalPrior` and a kernel. A term adds coefficient times loading to one mean."""

    kernel: Any
    trials_address: int  # addresses of the kernel's arrays
    starts_address: int
    spans_address: int
    block_count: int
    participant_count: int
    terms: Ints  # [T, 2]: the value whose mean it adds to, and its coefficient
    loadings: Floats  # [T, lanes]
    gram: Floats  # [G, T, T]: the loadings' products within each group
    prior_mean: Floats  # [K]
    prior_precision: Floats  # [K]
    group: Ints  # [N]
    membership: Floats  # [G, lanes]: 1 for those in the group, else 0
    sd_index: Ints  # [G, D]: each SD's index in the population vector
    sd_scale: Floats  # [S]
    sd_participant_counts: Floats  # [S]: the number of participants with each SD
    sd_is_uncorrelated: Bools  # [S]: whether its value is correlated with no other
    pairs: Ints  # [A, 2]
    pair_powers: Floats  # [A]
    nonzero_entries: Ints  # [D + 2A, 2]: of the precision matrix
    log_indices: Ints  # of the values with a log link
    is_unbounded: Bools  # [D]: whether each has no link


class Point(NamedTuple):
    population: Floats  # [M]
    theta: Floats  # [D, lanes]
    likelihood: Floats  # [1 + D, lanes]: the log-likelihood at theta, then its gradient


class Tuning(NamedTuple):
    """The adapted metrics (mass matrices) and step sizes.

    A participant's log-likelihood is near `information @ theta - theta @ curvature @ theta / 2`.
    """

    curvature: Floats  # [D, D, lanes]
    information: Floats  # [D, lanes]
    participant_step_size: Floats  # [lanes]
    joint_inverse_mass_root: Floats  # [M, M]: a square root of the inverse mass matrix
    joint_step_size: Floats  # [1]
    participant_leapfrog_steps: int  # per trajectory
    joint_leapfrog_steps: int


class AdaptiveProposals(NamedTuple):
    """The parameters of `adaptive_proposals`. A move is disabled while its first array is empty."""

    mixture_means: Floats  # [N, clusters, D], of a normal mixture fitted to the draws
    mixture_cholesky: Floats  # [N, clusters, D, D], of its covariances
    ridge_direction: Floats  # [D, N]; for an unbounded value, on the log scale
    population_shift: Floats  # [M]
    population_log_scale: Floats  # [M]


NO_ADAPTIVE_PROPOSALS = AdaptiveProposals(*(np.zeros((0,) * axes) for axes in (3, 4, 2, 1, 1)))


class PopulationCovariance(NamedTuple):
    """The population's covariance, in the forms that the moves need."""

    cholesky: Floats  # [D, D]: the correlations' Cholesky factor
    inverse_cholesky: Floats
    inverse: Floats  # [D, D], of the correlations
    precision: Floats  # [G, D, D]
    log_root_determinant: Floats  # [G], of the covariance
    precision_gradient: Floats  # [G, D, D]: scratch
    work: Floats  # [2, D, D]


class ConditionalNormal(NamedTuple):
    """Given the population, theta is near normal(centre, root.T @ root): the inverse metric."""

    prior_mean: Floats  # [D, lanes]: the population's mean for each participant
    precision: Floats  # [D, D, lanes]: and its precision
    root: Floats  # [D, D, lanes], lower triangular; the upper triangle is scratch
    centre: Floats  # [D, lanes]


class Scratch(NamedTuple):
    proposal: Point
    covariance: PopulationCovariance
    conditional: ConditionalNormal
    buffer: Floats  # [D, lanes]
    whitened: Floats  # [D, lanes]
    noncentered: Floats  # [D, lanes]
    features: Floats  # [2D + 1, lanes]: what `Moments.participants` multiplies
    log_density: Floats  # [lanes]
    step_size: Floats  # [lanes]
    joint_gradient: Floats  # [M]
    joint_momentum: Floats  # [M]
    system: Floats  # [K, K]


class Moments(NamedTuple):
    """Sums over a warm-up window."""

    participants: Floats  # [2D + 1, 2D + 1, lanes]: products among theta, the gradient and 1
    joint: Floats  # [M, M]: products among the joint move's gradient


class Counters(NamedTuple):
    """Sums over Hamiltonian trajectories. A draw's row covers every iteration since the last."""

    by_draw: Floats  # [draw, COUNTER_COUNT]
    participant_divergences: Ints  # [N], over all draws


def new_target(kernel: Kernel, structure: HierarchicalPrior) -> Target:
    """The target points into `kernel`, which must outlive it."""
    layout, links, pairs = kernel.layout, structure.links, structure.pairs
    lane_order = np.argsort(layout.participant_lanes)
    terms = np.argwhere(structure.design.any(axis=0))
    group, sd_index = structure.group[lane_order], structure.sd_index
    loadings = aligned_zeros(len(terms), layout.block_count * layout.lane_count)
    loadings[:, : len(group)] = structure.design[:, *terms.T][lane_order].T
    membership = aligned_zeros(len(sd_index), loadings.shape[1])
    membership[group, np.arange(len(group))] = 1
    sd_count = len(structure.sd_scale)
    diagonal = np.arange(len(links)).repeat(2).reshape(-1, 2)
    return Target(
        kernel=kernel.function,
        trials_address=kernel.data.ctypes.data,
        starts_address=layout.starts.ctypes.data,
        spans_address=layout.spans.ctypes.data,
        block_count=layout.block_count,
        participant_count=len(group),
        terms=_as_int64(terms),
        loadings=loadings,
        gram=np.array([mask * loadings @ loadings.T for mask in membership]),
        prior_mean=np.array(structure.prior_mean, float),
        prior_precision=1 / np.array(structure.prior_sd, float) ** 2,
        group=_as_int64(group),
        membership=membership,
        sd_index=_as_int64(structure.sds.start + sd_index),
        sd_scale=np.array(structure.sd_scale, float),
        sd_participant_counts=np.bincount(sd_index[group].ravel(), minlength=sd_count).astype(
            float
        ),
        sd_is_uncorrelated=~np.isin(np.arange(sd_count), sd_index[:, pairs.ravel()]),
        pairs=_as_int64(pairs),
        pair_powers=structure.lkj_exponents,
        nonzero_entries=_as_int64(np.concatenate([diagonal, pairs, pairs[:, ::-1]])),
        log_indices=np.flatnonzero([link == "log" for link in links]),
        is_unbounded=np.array([link == "identity" for link in links]),
    )


def _as_int64(values: Ints) -> Ints:
    """One dtype and memory order, since Numba would recompile for any other."""
    return np.array(values, np.int64, order="C")


def get_dimensions(target: Target) -> tuple[int, int, int]:
    """D, M and the number of lanes."""
    population_size = len(target.prior_mean) + len(target.sd_scale) + len(target.pairs)
    return len(target.is_unbounded), population_size, target.membership.shape[1]


def new_point(target: Target) -> Point:
    size, population_size, lanes = get_dimensions(target)
    return Point(
        np.zeros(population_size), aligned_zeros(size, lanes), aligned_zeros(1 + size, lanes)
    )


def new_scratch(target: Target) -> Scratch:
    (size, population_size, lanes), group_count = get_dimensions(target), len(target.gram)
    rows = [aligned_zeros(size, lanes) for _ in range(5)]
    features = aligned_zeros(2 * size + 1, lanes)
    features[-1] = 1
    return Scratch(
        proposal=new_point(target),
        covariance=PopulationCovariance(
            cholesky=np.eye(size),
            inverse_cholesky=np.eye(size),
            inverse=np.eye(size),
            precision=np.zeros((group_count, size, size)),
            log_root_determinant=np.zeros(group_count),
            precision_gradient=np.zeros((group_count, size, size)),
            work=np.zeros((2, size, size)),
        ),
        conditional=ConditionalNormal(
            rows[0], aligned_zeros(size, size, lanes), aligned_zeros(size, size, lanes), rows[1]
        ),
        buffer=rows[2],
        whitened=rows[3],
        noncentered=rows[4],
        features=features,
        log_density=aligned_zeros(lanes),
        step_size=aligned_zeros(lanes),
        joint_gradient=np.zeros(population_size),
        joint_momentum=np.zeros(population_size),
        system=np.zeros((len(target.prior_mean),) * 2),
    )


def new_moments(target: Target) -> Moments:
    size, population_size, lanes = get_dimensions(target)
    return Moments(
        aligned_zeros(2 * size + 1, 2 * size + 1, lanes), np.zeros((population_size,) * 2)
    )
