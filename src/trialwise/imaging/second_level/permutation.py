"""Family-wise error (FWE) p values by Freedman-Lane permutation (Winkler et al. 2014).

The nulls are those of the maximum statistic and cluster extent, as in FSL's randomise or SnPM. Few
voxels exceed the cluster-forming threshold in any permutation, so one float32 matrix product
screens for candidates, and only those get the exact statistic and are clustered.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trialwise.core.arrays import Floats, Ints, Singles, compute_orthonormal_basis
from trialwise.execution.threads import Job, Progress, WorkerPool
from trialwise.imaging.second_level.clusters import VoxelLattice
from trialwise.imaging.second_level.statistic import (
    TStatistic,
    compute_critical_t,
    compute_residuals,
    compute_unit_residuals,
    compute_upper_tail_p,
)

_BATCH_SIZE, _TILE_SIZE = 512, 512  # permutations and voxels per block, to fit the CPU cache
_MAX_BATCH_CANDIDATES = 200_000  # expected count per batch
_MIN_PEAK_CANDIDATES = 30  # expected count per permutation
_TIE_FACTOR = 1 + 1e-4  # p values within this ratio are tied, up to rounding error


@dataclass(frozen=True)
class PermutationSet:
    """Each row of `transforms` holds a sign or a destination index per participant's residual.

    Row 0 is the identity. A row of signs also represents its negation, whose t map is the negated
    one and needs no computation.
    """

    transforms: NDArray[Any]
    is_sign_flip: bool

    @classmethod
    def generate(
        cls, participant_count: int, count: int, seed: int, *, is_sign_flip: bool
    ) -> PermutationSet:
        """`count` includes the observed data."""
        rng = np.random.default_rng(seed)
        if not is_sign_flip:
            transforms: NDArray[Any] = np.tile(np.arange(participant_count), (count, 1))
            transforms[1:] = rng.permuted(transforms[1:], axis=1)
        elif 2**participant_count <= count:  # exhaustive enumeration
            transforms = 1.0 - 2 * (
                np.arange(2 ** (participant_count - 1))[:, None] >> np.arange(participant_count) & 1
            )
        else:
            transforms = np.vstack(
                [
                    np.ones(participant_count),
                    rng.choice([-1, 1], ((count - 1) // 2, participant_count)),
                ]
            )
        return cls(transforms, is_sign_flip)

    @property
    def count(self) -> int:
        return len(self) * (1 + self.is_sign_flip)

    def __len__(self) -> int:
        return len(self.transforms)

    def __getitem__(self, rows: slice) -> PermutationSet:
        return PermutationSet(self.transforms[rows], self.is_sign_flip)

    def permute_weights(self, weights: Floats) -> Singles:
        """[..., permutation, participant]: weights equivalent to `weights` on the permuted data."""
        permuted = (
            weights[..., None, :] * self.transforms
            if self.is_sign_flip
            else weights[..., self.transforms]
        )
        return permuted.astype(np.float32, order="C")

    def permute_data(
        self, values: Singles, voxels: Ints, permutation_indices: Ints
    ) -> Floats | Singles:
        if self.is_sign_flip:
            return values[voxels] * self.transforms[permutation_indices]
        sources = np.argsort(self.transforms, axis=1)[permutation_indices]
        return values.take(voxels[:, None] * values.shape[1] + sources)


@dataclass(frozen=True)
class PermutationCorrection:
    """The null distributions of the minimum p value and the maximum cluster extent."""

    min_p: Floats
    max_cluster_size: Ints

    def _compute_p(self, exceedance_count: Ints) -> Floats:
        return (exceedance_count + 1) / (len(self.max_cluster_size) + 1)  # + 1: observed data

    def correct_peak_p(self, p: Floats) -> Floats:
        return self._compute_p(np.searchsorted(np.sort(self.min_p), p * _TIE_FACTOR, side="right"))

    def compute_cluster_p(self, cluster_sizes: Ints) -> Floats:
        return self._compute_p(
            len(self.max_cluster_size)
            - np.searchsorted(np.sort(self.max_cluster_size), cluster_sizes)
        )

    def compute_peak_threshold(self, alpha: float) -> float:
        """0 if there are too few permutations for any peak to reach `alpha`."""
        rank = int(alpha * (len(self.max_cluster_size) + 1) + 1e-9)
        return float(np.sort(self.min_p)[rank - 1] / _TIE_FACTOR) if rank else 0.0


@dataclass(frozen=True)
class ConservativeCorrection:
    """The maximum p value of several corrections, which is valid if any one's assumptions hold."""

    corrections: Sequence[PermutationCorrection]

    def correct_peak_p(self, p: Floats) -> Floats:
        return np.stack([correction.correct_peak_p(p) for correction in self.corrections]).max(
            axis=0
        )

    def compute_cluster_p(self, cluster_sizes: Ints) -> Floats:
        return np.stack(
            [correction.compute_cluster_p(cluster_sizes) for correction in self.corrections]
        ).max(axis=0)

    def compute_peak_threshold(self, alpha: float) -> float:
        return min(correction.compute_peak_threshold(alpha) for correction in self.corrections)


def select_permutation_schemes(statistic: TStatistic, *, equal_variances: bool) -> list[bool]:
    """`is_sign_flip` for each scheme to run.

    Permutation assumes exchangeable errors, and sign flipping symmetric errors. Exchangeability
    fails, even under Welch's t, if the variance depends on a group or a covariate.
    """
    if statistic.tests_mean:
        return [True]
    return [False] if equal_variances else [False, True]


class _VoxelScreen:
    """Finds where abs(t) may exceed a threshold, by bounding a low-rank quadratic form."""

    def __init__(
        self, statistic: TStatistic, values: Floats | Singles, p: float, *, is_sign_flip: bool
    ) -> None:
        self.residuals = compute_unit_residuals(values, statistic.nuisance)
        squared_threshold = float(compute_critical_t(min(p, 0.5), statistic.df)) ** 2 * (1 - 1e-3)
        basis, variance_weights = (
            statistic.basis,
            statistic.group_indicators @ statistic.variance_weights,
        )
        span = np.column_stack([basis, variance_weights[:, None] / variance_weights.max() * basis])
        if not is_sign_flip:  # the residuals sum to 0 under every permutation
            span = span - span.mean(axis=0)
        span = compute_orthonormal_basis(span[:, np.linalg.norm(span, axis=0) > 1e-9], 1e-7)
        residual_span, effect = compute_residuals(span.T, basis), statistic.weights @ span
        form = np.outer(effect, effect) - squared_threshold * (
            (residual_span * variance_weights) @ residual_span.T
            - (span.T * variance_weights) @ span
        )
        scale = variance_weights.max()  # keeps float32 in range for any scale of a covariate
        eigenvalues, eigenvectors = np.linalg.eigh(form / scale)
        # Negative eigenvalues are small, and dropping them only admits a few more candidates.
        is_positive = eigenvalues > 0
        self._factors = (span @ eigenvectors[:, is_positive] * np.sqrt(eigenvalues[is_positive])).T
        # The sign of t, which is known only for a rank-1 form.
        self._sign = np.sign(effect @ eigenvectors[:, 0]) if len(eigenvalues) == 1 else 0
        self._variance_weights = squared_threshold * variance_weights / scale
        self._bound: Singles | None = None
        if is_sign_flip or len(statistic.variance_weights) == 1:
            self._bound = np.einsum(
                "vp,vp,p->v", *[self.residuals] * 2, self._variance_weights.astype(np.float32)
            )
        else:
            self._squares = np.square(self.residuals)

    def find_candidates(
        self, permutations: PermutationSet, sides: Sequence[int]
    ) -> tuple[Ints, Ints]:
        """The voxel and permutation indices of the candidates."""
        side = self._sign * sides[0] if len(sides) == 1 else 0  # nonzero only for a rank-1 form
        factors, variance_weights = (
            permutations.permute_weights(self._factors * (side or 1)),
            permutations.permute_weights(self._variance_weights),
        )
        chunk_results = []
        for start in range(0, len(self.residuals), _TILE_SIZE):
            tile = slice(start, start + _TILE_SIZE)
            total, *projections = self.residuals[tile] @ factors.swapaxes(1, 2)
            bound = (
                self._squares[tile] @ variance_weights.T
                if self._bound is None
                else self._bound[tile, None]
            )
            if side:
                bound = np.sqrt(bound)
            else:
                np.square(total, out=total)
                for projection in projections:
                    total += np.square(projection, out=projection)
            chunk_results.append(np.flatnonzero(total >= bound) + start * len(permutations))
        return np.divmod(np.concatenate(chunk_results), len(permutations))


@dataclass(frozen=True)
class PermutationTest:
    statistics: Sequence[TStatistic]  # the contrasts, which are corrected as one family
    permutations: PermutationSet
    sides: Sequence[int]
    forming_p: float
    workers: int | None
    progress: Progress

    def compute_correction(
        self, values: Floats | Singles, lattice: VoxelLattice, observed_p: float
    ) -> PermutationCorrection:
        """Peak p values are exact up to `observed_p` (the observed minimum) or `forming_p`."""
        # A permutation whose minimum p exceeds this cannot be as extreme as any observed peak.
        screening_p = max(
            self.forming_p, observed_p * _TIE_FACTOR**2, _MIN_PEAK_CANDIDATES / len(values)
        )
        screening_p, count = min(screening_p, 1), len(self.permutations)
        # [permutation, sign of t]
        min_p, max_cluster_size = (
            np.full((count, 2), screening_p * _TIE_FACTOR),
            np.zeros((count, 2), np.int64),
        )
        screened_sides = (
            (1, -1) if self.permutations.is_sign_flip or screening_p >= 0.5 else self.sides
        )
        batch_size = int(
            np.clip(_MAX_BATCH_CANDIDATES / (screening_p * len(values)), 1, _BATCH_SIZE)
        )
        batches = [slice(start, start + batch_size) for start in range(0, count, batch_size)]
        finished: list[slice] = []

        def run_batch(statistic: TStatistic, screen: _VoxelScreen, batch: slice) -> Job:
            permutations = self.permutations[batch]
            voxel, permutation = screen.find_candidates(permutations, screened_sides)
            t, df = _compute_permuted_t(
                statistic, screen.residuals, permutations, voxel, permutation
            )
            p, side = compute_upper_tail_p(np.abs(t), df), 2 * permutation + (t < 0)
            np.fmin.at(min_p[batch].reshape(-1), side, p)
            if screening_p >= 0.5:  # the maximum t may then have the opposite sign
                np.fmin.at(min_p[batch].reshape(-1), side ^ 1, 1 - p)
            if (is_suprathreshold := p < self.forming_p).any():
                cluster = lattice.label_clusters(voxel[is_suprathreshold], side[is_suprathreshold])
                np.maximum.at(
                    max_cluster_size[batch].reshape(-1),
                    side[is_suprathreshold],
                    np.bincount(cluster)[cluster],
                )
            finished.append(batch)
            yield

        def report_progress() -> None:
            self.progress("Permuting", len(finished) / len(batches) / len(self.statistics))

        with WorkerPool(self.workers) as workers:
            for statistic in self.statistics:
                screen = _VoxelScreen(
                    statistic, values, screening_p, is_sign_flip=self.permutations.is_sign_flip
                )
                workers.run(
                    (run_batch(statistic, screen, batch) for batch in batches), report_progress
                )
        return PermutationCorrection(
            self._reduce_over_tails(min_p, np.min),
            self._reduce_over_tails(max_cluster_size, np.max),
        )

    def _reduce_over_tails(self, by_sign: NDArray[Any], reduce: Callable[..., Any]) -> Any:
        """Each permutation's extreme over the tested tails, excluding the observed data."""
        columns = [int(side < 0) for side in self.sides]
        extremes = reduce(by_sign[:, columns], axis=1)[1:]
        if not self.permutations.is_sign_flip:
            return extremes
        return np.concatenate([extremes, reduce(by_sign[:, ::-1][:, columns], axis=1)])


def _compute_permuted_t(
    statistic: TStatistic,
    values: Singles,
    permutations: PermutationSet,
    voxel: Ints,
    permutation: Ints,
) -> Floats:
    """The t and degrees of freedom of each (`voxel`, `permutation`) pair."""
    index_chunks = np.array_split(np.arange(len(voxel)), len(voxel) * values.shape[1] // 2**18 + 1)
    chunk_results = [
        statistic(permutations.permute_data(values, voxel[chunk], permutation[chunk]))[1:]
        for chunk in index_chunks
    ]
    return np.concatenate(chunk_results, axis=1)
