"""The hierarchical prior: the population distribution of parameters on the link scale.

Axes: N participants, D values per participant, K coefficients, G variance groups, S SDs and A
correlations. A population is a vector of M = K + S + A values, in that order. Correlations are
stored as arcsines of canonical partial correlations, so any angles give a valid Cholesky factor.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from trialwise.core.arrays import Bools, Floats, Ints


@dataclass(frozen=True)
class HierarchicalPrior:
    """theta[i] ~ normal(`design[i] @ coefficients`, `sds[sd_index[group[i]]]`)."""

    # [D]. Ridge moves treat "identity", unlike "outcome", as a bonus that scales inversely to beta.
    links: Sequence[str]
    design: Floats  # [N, D, K]
    prior_mean: Floats  # [K], of the coefficients' normal priors
    prior_sd: Floats
    group: Ints  # [N]
    sd_index: Ints  # [G, D]
    sd_scale: Floats  # [S], of the SDs' half-normal priors
    blocks: Sequence[Sequence[int]] = ()  # of correlated values, each with a uniform (LKJ) prior

    @property
    def pairs(self) -> Ints:
        """[A, 2]: each correlation's row and column in the lower triangle."""
        pairs = [(d, e) for block in self.blocks for d in block for e in block if e < d]
        return np.array(sorted(pairs), np.int64).reshape(-1, 2)

    @property
    def lkj_exponents(self) -> Floats:
        """[A]: an angle's prior density is its cosine to this power."""
        later_counts = {e: sum(d > e for d in block) for block in self.blocks for e in block}
        return np.array([later_counts[e] for _, e in self.pairs], float)

    @property
    def coefficients(self) -> slice:
        return slice(0, len(self.prior_mean))

    @property
    def sds(self) -> slice:
        return slice(self.coefficients.stop, self.coefficients.stop + len(self.sd_scale))

    @property
    def angles(self) -> slice:
        return slice(self.sds.stop, self.sds.stop + len(self.pairs))

    @property
    def size(self) -> int:
        return int(self.angles.stop)

    def select_participants(self, participants: Bools | Ints) -> HierarchicalPrior:
        return replace(self, design=self.design[participants], group=self.group[participants])

    def compute_means(self, population: Floats) -> Floats:
        """From [..., M] to [..., N, D]."""
        means: Any = np.tensordot(population[..., self.coefficients], self.design, (-1, -1))
        return means

    def solve_coefficients(self, values: Floats) -> Floats:
        """The least-squares coefficients that give every participant the mean `values`."""
        rows = self.design.reshape(-1, len(self.prior_mean))
        return np.asarray(np.linalg.lstsq(rows, np.tile(values, len(self.group)))[0], float)

    def compute_correlations(
        self, population: Floats, values: Sequence[int] | None = None
    ) -> Floats:
        """From [..., M] to [..., D, D], or to the rows and columns of `values`."""
        values = range(len(self.links)) if values is None else values
        cholesky = np.tile(np.eye(len(self.links))[list(values)], (*population.shape[:-1], 1, 1))
        rows = {value: row for row, value in enumerate(values)}
        angles = np.moveaxis(population[..., self.angles], -1, 0)
        for (d, e), angle in zip(self.pairs, angles, strict=True):
            if d in rows:
                cholesky[..., rows[d], e] = cholesky[..., rows[d], d] * np.sin(angle)
                cholesky[..., rows[d], d] *= np.cos(angle)
        product: Floats = cholesky @ cholesky.swapaxes(-1, -2)
        return product

    def compute_angles(self, correlations: Floats) -> Floats:
        """From [..., D, D], which is 0 outside the blocks, to [..., A]."""
        cholesky, (d, e) = np.linalg.cholesky(correlations), self.pairs.T
        tail_norms = np.sqrt(np.cumsum(cholesky[..., ::-1] ** 2, axis=-1)[..., ::-1])
        angles: Floats = np.arcsin(cholesky[..., d, e] / tail_norms[..., d, e])
        return angles

    def compute_covariances(self, population: Floats) -> Floats:
        """From [..., M] to [..., G, D, D]."""
        sds = population[..., self.sds][..., self.sd_index]
        correlations = self.compute_correlations(population)[..., None, :, :]
        product: Floats = sds[..., :, None] * correlations * sds[..., None, :]
        return product
