"""Leave-one-participant-out (leave-one-group-out) cross-validation by integrated PSIS-LOO."""

import numpy as np
from numpy.typing import NDArray

from trialwise.comparison.pointwise import ElpdAccumulator
from trialwise.compiler.instructions import DOUBLE
from trialwise.core.arrays import Floats
from trialwise.execution.threads import Job, Progress, WorkerPool
from trialwise.inference.design.plan import Plan
from trialwise.inference.estimators.mcmc import build_noncentered_posteriors
from trialwise.inference.marginal_likelihood import estimate_log_marginal_likelihoods
from trialwise.inference.mcmc.noncentered_posterior import NoncenteredPosterior
from trialwise.inference.mcmc.warmup import approximate_likelihoods

_PROPOSAL_COUNT = 6
_MAX_DRAWS, _ADAPTATION_DRAWS = 2000, 250


def compute_participant_loo(
    plan: Plan,
    populations: list[Floats],
    participant_draws: NDArray[np.float32],
    seed: int,
    workers: int | None,
    progress: Progress,
) -> dict[str, Floats]:
    """`populations`: [draw, M] per group. `participant_draws`: [parameter, draw, participant]."""
    thinning = slice(None, None, -(-participant_draws.shape[1] // _MAX_DRAWS))
    participant_draws, log_marginals = (
        participant_draws[:, thinning],
        np.empty((participant_draws.shape[2], participant_draws[:, thinning].shape[1])),
    )
    jobs: list[Job] = []
    finished: list[None] = []

    def get_link_draws(draws: slice, indices: NDArray[np.int64]) -> Floats:
        """[draw, D, participant]. Stored rates can have been rounded to 0 or 1."""
        parts = zip(
            plan.model.parameters.values(), participant_draws[:, draws][..., indices], strict=True
        )
        return np.stack([p.link.forward(p.link.clip(values)) for p, values in parts], axis=1)

    def integrate_chunk(
        posterior: NoncenteredPosterior,
        draws: Floats,
        chunk: slice,
        indices: NDArray[np.int64],
        key: int,
    ) -> Job:
        rng = np.random.default_rng([seed, key])
        log_marginals[indices, chunk] = estimate_log_marginal_likelihoods(
            posterior, draws[chunk], _PROPOSAL_COUNT, rng, get_link_draws(chunk, indices)
        )[0].T
        finished.append(None)
        yield

    pairs = zip(
        build_noncentered_posteriors(plan, DOUBLE),
        build_noncentered_posteriors(plan, DOUBLE, gradient=False),
        strict=True,
    )
    for (gradient_posterior, value_posterior), draws, is_member in zip(
        pairs, populations, plan.members.values(), strict=True
    ):
        indices = np.flatnonzero(is_member)[
            np.argsort(value_posterior.kernel.layout.participant_lanes)
        ]
        adaptation_slice = slice(
            None, None, max(1, participant_draws.shape[1] // _ADAPTATION_DRAWS)
        )
        value_posterior.set_likelihood_approximation(
            *_fit_gaussian_approximation(
                gradient_posterior, draws[thinning], get_link_draws(adaptation_slice, indices)
            )
        )
        for chunk in value_posterior.split_into_batches(
            participant_draws.shape[1], _PROPOSAL_COUNT
        ):
            jobs.append(
                integrate_chunk(value_posterior, draws[thinning], chunk, indices, len(jobs))
            )
    with WorkerPool(workers) as pool:
        pool.run(jobs, lambda: progress("Leaving out each participant", len(finished) / len(jobs)))
    accumulator = ElpdAccumulator(*log_marginals.shape, loo=True)
    accumulator.add(log_marginals)
    return accumulator.compute_estimates()


def _fit_gaussian_approximation(
    posterior: NoncenteredPosterior, populations: Floats, theta: Floats
) -> tuple[Floats, Floats]:
    participant_lanes = posterior.kernel.layout.participant_lanes
    products = np.zeros((theta.shape[2], *(2 * theta.shape[1] + 1,) * 2))
    for draw in theta:
        values = draw.T[participant_lanes]
        gradients = np.nan_to_num(
            posterior.kernel.compute_totals(values)[:, 1:], posinf=0, neginf=0
        )
        features = np.hstack([values, gradients, np.ones((len(values), 1))])
        products[participant_lanes] += features[:, :, None] * features[:, None, :]
    covariance = posterior.structure.compute_covariances(populations).mean(axis=0)
    return approximate_likelihoods(
        products / len(theta), np.linalg.inv(covariance)[posterior.target.group]
    )
