"""Umbrella sampling: short runs of the encompassing model, with another prior on one effect."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from trialwise.compiler.kernel import Kernel
from trialwise.core.arrays import Floats
from trialwise.execution.threads import Job
from trialwise.inference.bayes_factors.encompassing import EncompassingModel
from trialwise.inference.hierarchical_prior import HierarchicalPrior
from trialwise.inference.mcmc.noncentered_posterior import NoncenteredPosterior
from trialwise.inference.mcmc.proposal_adaptation import adapt_proposals
from trialwise.inference.mcmc.runner import Draws, PopulationSampler, Sampling
from trialwise.inference.mcmc.state import NO_ADAPTIVE_PROPOSALS

BATCH_DRAWS = 1000  # over all chains
_MIN_CHAIN_DRAWS = 50
_MIN_THINNING_FOR_ADAPTIVE_PROPOSALS = (
    4  # a fit whose draws are thinned by more needed adaptive proposals
)


@dataclass(frozen=True)
class Restraint:
    """The prior `weights @ coefficients ~ normal(mean, sd)`. An `sd` of 0 fixes that effect."""

    weights: Floats
    mean: float
    sd: float


def apply_restraint(
    model: EncompassingModel, restraint: Restraint | None
) -> tuple[HierarchicalPrior, Floats]:
    """A prior with independent coefficients, and the basis that maps them to `model`'s.

    The sampler takes only independent priors, so the prior is whitened and rotated until the
    effect is one coordinate. The others keep their prior given the effect.
    """
    prior, basis = model.hierarchical_prior, np.linalg.cholesky(model.prior_covariance)
    if restraint is not None:
        direction = restraint.weights @ basis
        axis = int(np.abs(direction).argmax())
        normal = direction.copy()
        normal[axis] += np.copysign(np.linalg.norm(direction), direction[axis])
        basis = basis - 2 * np.outer(basis @ normal, normal) / (normal @ normal)  # Householder
    # Warm-up starts from a metric that suits coefficients of about the original size.
    prior_sd = np.linalg.norm(basis, axis=0)
    basis = basis / prior_sd
    prior_mean = np.linalg.solve(basis, prior.prior_mean)
    if restraint is not None and restraint.sd > 0:
        slope = restraint.weights @ basis[:, axis]
        prior_mean[axis], prior_sd[axis] = restraint.mean / slope, restraint.sd / abs(slope)
    elif restraint is not None:
        basis[:, axis], prior_mean[axis], prior_sd[axis] = 0, 0, 1
    design = prior.design @ basis
    return replace(prior, design=design, prior_mean=prior_mean, prior_sd=prior_sd), basis


class UmbrellaRun:
    """Chains that start from the last of the fit's `draws`, and sample in batches."""

    def __init__(
        self,
        model: EncompassingModel,
        restraint: Restraint | None,
        kernel: Kernel,
        draws: Draws,
        seed: np.random.SeedSequence,
    ) -> None:
        prior, self.basis = apply_restraint(model, restraint)
        chain_count, draw_count, _ = draws.population.shape
        sampling = Sampling(chain_count, max(_MIN_CHAIN_DRAWS, -(-BATCH_DRAWS // chain_count)))
        self.population = PopulationSampler(
            NoncenteredPosterior(kernel, prior), np.asarray, sampling, seed
        )
        # A fit converges after about 100 autocorrelation times, so a batch spans at least 3.
        fit_thin = draws.iterations / draw_count
        self.population.thin, self.batch_count = max(1, round(fit_thin / 8)), 0
        adaptive_proposals = NO_ADAPTIVE_PROPOSALS
        if fit_thin > _MIN_THINNING_FOR_ADAPTIVE_PROPOSALS:
            participant_draws = draws.participants.reshape(
                len(draws.participants), chain_count * draw_count, -1
            )
            lane_draws = participant_draws.swapaxes(0, 1)[
                ..., np.argsort(kernel.layout.participant_lanes)
            ]
            adaptive_proposals = adapt_proposals(lane_draws, prior, self.population.chains[0].rng)
        for index, chain in enumerate(self.population.chains):
            theta, point = draws.participants[:, index, -1].astype(float), chain.point
            point.theta[:, kernel.layout.participant_lanes], chain.proposals = (
                theta,
                adaptive_proposals,
            )
            point.population[:] = draws.population[index, -1]
            point.population[prior.coefficients] = _estimate_coefficients(
                prior, theta, point.population
            )

    @property
    def iterations(self) -> int:
        return self.population.chains[0].iterations

    def schedule_batch(self) -> Iterator[list[Job]]:
        """Lists of jobs, each to be finished before the next is requested."""
        if not self.batch_count:
            yield from self.population.warm_up()
            if self.population.thin > 1:  # warm-up alone is too short a burn-in
                yield self.population.create_resampling_jobs()
        yield self.population.create_resampling_jobs()
        self.batch_count += 1

    def take_draws(self) -> Draws:
        """The last batch, in the model's coefficients."""
        draws, coefficients = self.population.take_draws(), slice(0, len(self.basis))
        draws.population[..., coefficients] = draws.population[..., coefficients] @ self.basis.T
        return draws


def _estimate_coefficients(prior: HierarchicalPrior, theta: Floats, population: Floats) -> Floats:
    """The coefficients' posterior mean given `theta` [D, N], ignoring correlations."""
    sds = population[prior.sds][prior.sd_index[prior.group]]
    rows = (prior.design / sds[..., None]).reshape(sds.size, -1)
    matrix = np.vstack([rows, np.diag(1 / prior.prior_sd)])
    values = np.append(theta.T / sds, prior.prior_mean / prior.prior_sd)
    return np.asarray(np.linalg.lstsq(matrix, values)[0], float)
