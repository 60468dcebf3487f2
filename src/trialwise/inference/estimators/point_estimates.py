"""Maximum likelihood and MAP, per participant or pooled per group."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trialwise.compiler.instructions import DOUBLE
from trialwise.compiler.kernel import Kernel
from trialwise.core.arrays import Bools, Floats, Ints
from trialwise.core.errors import TrialwiseError
from trialwise.execution.threads import Job, Progress, WorkerPool
from trialwise.inference.design.plan import Plan
from trialwise.inference.estimators import parameter_bounds
from trialwise.inference.estimators.optimiser import (
    BoxConstraints,
    Objective,
    compute_hessians,
    minimise_multistart,
)
from trialwise.modeling.binding import BoundModel
from trialwise.modeling.links import IDENTITY, Link
from trialwise.modeling.model import Model
from trialwise.stats.priors import Prior

_ROWS_PER_CHUNK = 2000  # initial points optimised in one batch
_BOUND_TOLERANCE = 1e-3  # in log-likelihood
_RIDGE_PRIOR_SDS = 5  # above the mean of a participant's marginal prior
_LOGIT_SATURATION = 4.0


@dataclass(frozen=True)
class Optima:
    """Arrays are [problem, D], in natural units."""

    values: Floats
    standard_errors: Floats
    objective: Floats  # [problem]: the log-likelihood plus any log prior
    at_bound: Bools
    on_ridge: Bools
    prior_precision_fraction: Floats


@dataclass(frozen=True)
class ParticipantPrior:
    """A density over `link.inverse(x)`, with no Jacobian."""

    prior: Prior
    link: Link

    def describe(self, name: str, parameter_link: Link) -> str:
        scale = name if self.link is parameter_link else f"{parameter_link.name}({name})"
        return f"{scale} ~ {self.prior}"


def build_participant_priors(plan: Plan) -> dict[str, ParticipantPrior]:
    """By default, a normal with the hierarchical prior's marginal mean and SD."""
    participant_priors, priors = {}, plan.priors
    for name in plan.model.estimated:
        parameter = plan.model.declared[name]
        mean, sd = priors.get_normal(f"mu_{name}", default=parameter.mean_prior)
        sd_scale = priors.get_half_normal(f"sigma_{name}", parameter.sd_prior)
        link_moments = priors.get_normal(
            f"{parameter.link.name}({name})", default=(mean, math.hypot(sd, sd_scale))
        )
        natural_prior = priors.find_prior(name)
        participant_priors[name] = (
            ParticipantPrior(natural_prior, parameter.link)
            if natural_prior
            else ParticipantPrior(Prior("normal", link_moments), IDENTITY)
        )
    priors.reject_unused("")
    return participant_priors


def restrict_bounds_to_support(
    model: Model, bounds: parameter_bounds.Bounds, priors: dict[str, ParticipantPrior]
) -> parameter_bounds.Bounds:
    restricted = dict(bounds)
    parameter_bounds.resolve_natural_bounds(model, bounds)
    for name, entry in priors.items():
        link = model.declared[name].link
        if entry.link is link:
            low, high = bounds.get(name, (None, None))
            low, high = link.low if low is None else low, link.high if high is None else high
            support_low, support_high = entry.prior.support
            # A density may be 0 or infinite at the boundary of its support.
            margin = 0 if entry.prior.family in ("uniform", "normal") else 1e-9
            low, high = (
                max(low, support_low + margin * (support_low > link.low)),
                min(high, support_high - margin * (support_high < link.high)),
            )
            if low >= high:
                raise TrialwiseError(
                    f"The prior {entry.prior} allows no value that {name} can take."
                )
            restricted[name] = low, high
    return restricted


def build_likelihood_objective(kernel: Kernel) -> Objective:
    def objective(x: Floats, participant_index: Ints) -> tuple[Floats, Floats]:
        totals = -kernel.compute_totals(x, participant_index)
        return totals[:, 0], totals[:, 1:]

    return objective


def _build_pooled_objective(kernel: Kernel, members: Sequence[Bools]) -> Objective:
    def objective(x: Floats, group: Ints) -> tuple[Floats, Floats]:
        participant_index, row = np.nonzero(np.transpose(members)[:, group])
        totals = np.zeros((len(x), kernel.output_count))
        np.subtract.at(totals, row, kernel.compute_totals(x[row], participant_index))
        return totals[:, 0], totals[:, 1:]

    return objective


def _add_log_priors(likelihood: Objective, priors: Sequence[ParticipantPrior]) -> Objective:
    def objective(x: Floats, problem: Ints) -> tuple[Floats, Floats]:
        value, gradient = likelihood(x, problem)
        for d, entry in enumerate(priors):
            log_density, derivative = entry.prior.log_density(entry.link.inverse(x[:, d]))
            value -= log_density
            gradient[:, d] -= derivative * entry.link.inverse_derivative(x[:, d])
        return value, gradient

    return objective


def find_optima(
    plan: Plan,
    priors: dict[str, ParticipantPrior],
    bounds: parameter_bounds.Bounds,
    start_count: int,
    seed: int,
    workers: int | None,
    progress: Progress,
    *,
    pooled: bool,
) -> Optima:
    model = plan.model
    kernel = BoundModel(model, plan.trials, linked=True).compile_likelihood(DOUBLE, gradient=True)
    objective, order = (
        build_likelihood_objective(kernel),
        np.argsort(kernel.layout.participant_lanes),
    )
    if pooled:
        objective = _build_pooled_objective(kernel, list(plan.members.values()))
        order = np.arange(len(plan.members))
    value_priors = [
        priors[name] for name, parts in model.estimated.items() for _ in parts if priors
    ]
    objective = _add_log_priors(objective, value_priors)
    box = parameter_bounds.compute_link_bounds(model, bounds)
    points = parameter_bounds.generate_initial_points(model, box, start_count, seed)
    x, value = np.empty((len(order), points.shape[1])), np.empty(len(order))
    lanes, finished_counts = kernel.layout.lane_count, []
    chunk_size = lanes * max(1, _ROWS_PER_CHUNK // (lanes * start_count))

    def optimise_chunk(problems: Ints) -> Job:
        x[problems], value[problems] = _minimise_with_restart(
            objective, model, points, problems, box
        )
        finished_counts.append(len(problems))
        yield

    with WorkerPool(workers) as pool:
        chunks = [
            np.sort(order[first : first + chunk_size]) for first in range(0, len(order), chunk_size)
        ]
        pool.run(
            map(optimise_chunk, chunks),
            lambda: progress("Optimising", sum(finished_counts) / len(order)),
        )
    prior_objective = _add_log_priors(
        lambda x, _: (np.zeros(len(x)), np.zeros(x.shape)), value_priors
    )
    return _diagnose_optima(objective, prior_objective, model, x, value, box, bounds)


def _minimise_with_restart(
    objective: Objective, model: Model, points: Floats, problems: Ints, box: BoxConstraints
) -> tuple[Floats, Floats]:
    starts = np.broadcast_to(points, (len(problems), *points.shape))
    x, _ = minimise_multistart(objective, starts, problems, box, 1e-4)
    # The gradient vanishes where the logit saturates, so restart from within `_LOGIT_SATURATION`.
    limits = np.array(
        [
            _LOGIT_SATURATION if p.link.family == "logit" else np.inf
            for p in model.parameters.values()
        ]
    )
    return minimise_multistart(
        objective, np.stack([x, np.clip(x, -limits, limits)], axis=1), problems, box, 1e-7
    )


def _diagnose_optima(
    objective: Objective,
    prior_objective: Objective,
    model: Model,
    x: Floats,
    value: Floats,
    box: BoxConstraints,
    bounds: parameter_bounds.Bounds,
) -> Optima:
    """An estimate is at a bound if the objective there is within `_BOUND_TOLERANCE`."""
    problems, parameters = np.arange(len(x)), list(model.parameters.values())
    nearest = np.where(x - box.low < box.high - x, box.low, box.high)
    at_bound = np.empty(x.shape, bool)
    with np.errstate(all="ignore"):
        for d in range(x.shape[1]):
            projected = np.where(np.arange(x.shape[1]) == d, nearest, x)
            value_at_bound, _ = objective(projected, problems)
            at_bound[:, d] = value_at_bound <= value + _BOUND_TOLERANCE
            x, value = (
                np.where((value_at_bound < value)[:, None], projected, x),
                np.fmin(value_at_bound, value),
            )

    # An estimate that diverges to infinity stays in the Hessian, since others can diverge with it.
    is_rate = np.array([p.link.family == "logit" for p in parameters])
    is_constrained = at_bound & (
        is_rate | (np.abs(model.to_natural_scale(x)) < parameter_bounds.UNBOUNDED_THRESHOLD)
    )
    is_free = ~is_constrained[:, :, None] & ~is_constrained[:, None, :]
    eigenvalues, eigenvectors = np.linalg.eigh(
        np.where(is_free, compute_hessians(objective, x, problems), np.eye(x.shape[1]))
    )
    link_errors = np.sqrt(
        (eigenvectors**2 / np.maximum(eigenvalues, 1e-12)[:, None, :]).sum(axis=2)
    )
    errors = link_errors * np.transpose(
        [p.link.inverse_derivative(c) for p, c in zip(parameters, x.T, strict=True)]
    )
    # On a ridge, a standard error exceeds a rate's range, or another parameter's prior SD.
    # An unbounded parameter is in the user's units, whose scale only its own prior indicates.
    max_errors = [
        max(3, (p if p.link.family == "identity" else p.with_unit_scale_priors()).mean_prior[1])
        for p in parameters
    ]
    on_ridge = ~at_bound & np.where(
        is_rate, (errors > 1) | (link_errors > 100), link_errors > max_errors
    )
    # A search can stall on a ridge too narrow for the Hessian to detect, at a beta of thousands.
    centres, sds = np.transpose([p.mean_prior for p in parameters])
    marginal_sds = np.hypot(sds, [p.sd_prior for p in parameters])
    on_ridge |= ~at_bound & ~is_rate & ((x - centres) / marginal_sds > _RIDGE_PRIOR_SDS)
    natural = parameter_bounds.resolve_natural_bounds(model, bounds)
    low, high = np.transpose([natural[n] for n, parts in model.estimated.items() for _ in parts])
    errors[at_bound | on_ridge] = np.nan
    prior_fraction = (
        np.einsum("pdd->pd", compute_hessians(prior_objective, x, problems)) * link_errors**2
    )
    return Optima(
        np.clip(model.to_natural_scale(x), low, high),
        errors,
        -value,
        at_bound,
        on_ridge,
        prior_fraction,
    )
