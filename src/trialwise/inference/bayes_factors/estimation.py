"""Bayes factors for a plan's effects, each sampled until its Monte Carlo error is small.

A factor is a ratio of two marginal likelihoods within the `encompassing` model. Draws are
`collapsed` over the coefficients and reweighted to both hypotheses (`mbar`). Where the fit's own
draws are not enough, a `ladder` of `umbrella` runs adds more.
"""

import math
from functools import cached_property

import numpy as np

from trialwise.compiler.instructions import Precision
from trialwise.compiler.kernel import Kernel
from trialwise.core.arrays import Floats
from trialwise.execution.threads import WorkerPool
from trialwise.inference.bayes_factors.collapsed import EffectLikelihood, collapse_draws
from trialwise.inference.bayes_factors.encompassing import build_encompassing_model
from trialwise.inference.bayes_factors.ladder import Estimate, Ladder, join_batches
from trialwise.inference.bayes_factors.umbrella import Restraint, UmbrellaRun
from trialwise.inference.design.contrasts import build_contrasts
from trialwise.inference.design.plan import Plan
from trialwise.inference.design.standardisation import build_effect_scale, select_effect_prior
from trialwise.inference.estimator_result import EstimatorOptions
from trialwise.inference.mcmc.runner import Draws, merge_participant_draws
from trialwise.modeling.binding import BoundModel

_EVIDENCE_THRESHOLDS = ((150, "very strong"), (20, "strong"), (3, "positive"))
_MIN_RELATIVE_ESS = 0.2  # of the fit's draws, once reweighted to the encompassing model
_BASE_BATCH_COUNT = 4
_SEED_KEY = 1_000_003  # distinct from the spawn keys that seed the fit's populations


def classify_evidence(factor: float) -> str:
    """The evidence categories of Kass and Raftery (1995)."""
    for threshold, strength in _EVIDENCE_THRESHOLDS:
        if factor > threshold or factor < 1 / threshold:
            return f"{strength} for {'an' if factor > 1 else 'no'} effect"
    return "unknown" if math.isnan(factor) else "inconclusive"


def compute_bayes_factors(
    plan: Plan, draws: list[Draws], precision: Precision, options: EstimatorOptions
) -> list[dict[str, object]]:
    """A row for each of the plan's contrasts. `draws` are those of each `by` group."""
    if not build_contrasts(plan):
        return []
    with WorkerPool(options.workers) as pool:
        estimates = _Estimator(plan, draws, precision, options, pool).estimate_all()
    return [
        {
            "bayes_factor": estimate.factors[0],
            "bf_is_bound": estimate.is_bound,
            "bf_error": estimate.error,
            "evidence": classify_evidence(estimate.factors[0]),
            "bf_half_prior": estimate.factors[1],
            "bf_double_prior": estimate.factors[2],
        }
        for estimate in estimates
    ]


class _Estimator:
    def __init__(
        self,
        plan: Plan,
        draws: list[Draws],
        precision: Precision,
        options: EstimatorOptions,
        pool: WorkerPool,
    ) -> None:
        self.plan, self.precision, self.options, self.pool = plan, precision, options, pool
        self.model, self.contrasts = build_encompassing_model(plan), build_contrasts(plan)
        self.weights: Floats = np.array([c.weights.ravel() for c in self.contrasts])
        self.scales = [build_effect_scale(plan, contrast) for contrast in self.contrasts]
        self.draws = Draws(
            self.model.merge([part.population for part in draws]),
            merge_participant_draws(draws, list(plan.members.values())),
            max(part.iterations for part in draws),
        )
        self.finished_count = 0

    @cached_property
    def kernel(self) -> Kernel:
        bound_model = BoundModel(self.plan.model, self.plan.trials, linked=True)
        return bound_model.compile_likelihood(self.precision, gradient=True)

    def estimate_all(self) -> list[Estimate]:
        self._report_progress()
        effects = list(range(len(self.contrasts)))
        bases = self._reuse_fit(effects)
        uses_fit_draws = bool(bases)
        if not bases:
            run = self._start_run(None, 0)
            batches = [self._collapse(self._sample(run), effects) for _ in range(_BASE_BATCH_COUNT)]
            bases = [join_batches(effect_batches) for effect_batches in zip(*batches, strict=True)]
        estimates = []
        for index, (contrast, base) in enumerate(zip(self.contrasts, bases, strict=True)):
            prior = select_effect_prior(self.plan, contrast)
            estimates.append(self._refine(index, Ladder(prior, base, is_estimation=uses_fit_draws)))
            self.finished_count += 1
        return estimates

    def _reuse_fit(self, effects: list[int]) -> list[EffectLikelihood]:
        """Empty if the fit's draws cannot be reweighted to the encompassing model."""
        has_group_correlations = (
            len(self.plan.members) > 1 and len(self.plan.hierarchical_prior.pairs) > 0
        )
        if self.options.method != "mcmc" or has_group_correlations:
            return []
        bases = self._collapse(self.draws, effects)
        log_weights = bases[0].log_encompassing - bases[0].log_estimation
        weights = np.exp(log_weights - log_weights.max())
        return bases if weights.mean() ** 2 / np.mean(weights**2) >= _MIN_RELATIVE_ESS else []

    def _refine(self, index: int, ladder: Ladder) -> Estimate:
        """An effect's runs together get `max_iterations` for each chain."""
        runs: dict[float, UmbrellaRun] = {}
        while (width := (estimate := ladder.estimate()).next_width) is not None:
            if sum(run.iterations for run in runs.values()) >= self.options.sampling.max_iterations:
                break
            if width not in runs:
                restraint = Restraint(self.weights[index], *ladder.get_rung_prior(width))
                runs[width] = self._start_run(restraint, 1 + index, len(runs))
            # Longer extensions keep the cost of reweighting below that of sampling.
            for _ in range(1 + runs[width].batch_count // 4):
                ladder.add_draws(width, self._collapse(self._sample(runs[width]), [index])[0])
        return estimate

    def _start_run(self, restraint: Restraint | None, *key: int) -> UmbrellaRun:
        seed = np.random.SeedSequence(self.options.seed, spawn_key=(_SEED_KEY, *key))
        return UmbrellaRun(self.model, restraint, self.kernel, self.draws, seed)

    def _sample(self, run: UmbrellaRun) -> Draws:
        for jobs in run.schedule_batch():
            self.pool.run(jobs, self._report_progress)
        return run.take_draws()

    def _collapse(self, draws: Draws, effects: list[int]) -> list[EffectLikelihood]:
        populations = self.model.split(draws.population)
        scales = np.array([self.scales[index].evaluate(populations) for index in effects])
        return collapse_draws(self.model, draws, self.weights[effects], scales)

    def _report_progress(self) -> None:
        self.options.progress("Finding Bayes factors", self.finished_count / len(self.contrasts))
