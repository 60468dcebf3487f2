"""Simulation-based calibration (Talts et al. 2018).

For data simulated from the prior, the true value's rank among correct posterior draws is uniform.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import chdtrc

from trialwise.compiler.instructions import DOUBLE
from trialwise.core.arrays import Floats
from trialwise.core.errors import TrialwiseError, format_list
from trialwise.core.option_syntax import format_option
from trialwise.data.task_spec import Task
from trialwise.execution.batches import Batch, Resources, run_batches
from trialwise.execution.threads import Progress, ignore_progress, resolve_seed
from trialwise.inference.design.plan import Plan, Request
from trialwise.inference.results import Fit
from trialwise.modeling.binding import BoundModel
from trialwise.modeling.model import Model
from trialwise.models import get_model
from trialwise.options.base import document_options
from trialwise.options.fitting import FitOptions
from trialwise.options.validation import CalibrationOptions, SimulationOptions
from trialwise.simulation.simulator import create_blank_trials, simulate_responses
from trialwise.stats.classical import adjust_p_values
from trialwise.storage.checkpoints import compute_cache_key
from trialwise.tasks.lookup import describe_task
from trialwise.validation import runs as shared
from trialwise.validation.population_draws import draw_link_values, draw_population
from trialwise.validation.study_generators import (
    TaskStudyGenerator,
    collect_user_code,
    simulate_example,
)

THINNED_DRAW_COUNT = 99  # so that ranks run from 0 to 99


@dataclass(frozen=True, eq=False, repr=False)
class Calibration(shared.RunResults):
    """uniformity  a row per quantity: a chi-square test of its ranks, and its intervals' coverage
    ranks       a row per run and quantity
    fits        a row per fit, with its diagnostics
    """

    NAME = "calibration"
    SHOWN, FIGURES = ("uniformity",), ("ranks",)

    uniformity: pd.DataFrame
    ranks: pd.DataFrame
    fits: pd.DataFrame

    @property
    def passed(self) -> bool:
        return bool(
            (self.uniformity["p_corrected"] > 0.05).all() and (self.fits["error"] == "").all()
        )

    def get_figure_factories(self) -> dict[str, Callable[[], Any]]:
        from trialwise.plots import validation

        return {
            "ranks": lambda: validation.plot_rank_histograms(
                self.ranks, _select_bin_count(len(self.fits)), THINNED_DRAW_COUNT + 1
            )
        }


@document_options(CalibrationOptions, SimulationOptions)
def calibrate(
    model: str | Model,
    task: str | Task | None = None,
    *,
    runs: int = CalibrationOptions.runs,
    participants: int = CalibrationOptions.participants,
    seed: int | None = SimulationOptions.seed,
    folder: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Progress = ignore_progress,
    **options: Any,
) -> Calibration:
    """Check the sampler on a model, by default on the task that the model names.

    It ranks the population parameters, the first participant's parameters, and the log-likelihood,
    which also detects a sampler that ignores the data. `options` are passed to each fit.
    """
    model, seed = get_model(model).for_fitting(), resolve_seed(seed)
    # Simulated participants have one `start` for all conditions, and the fitted model must match.
    fit_options = shared.resolve_fit_options(options) | {"adjust": False}
    # A vague default prior would generate participants who choose deterministically or at random.
    declared = {name: p.with_unit_scale_priors() for name, p in model.declared.items()}
    model = replace(model, declared=declared)
    CalibrationOptions.validate_arguments(locals())
    if fit_options.get("method", FitOptions.method) not in ("mcmc", "vi"):
        option = format_option("method", "mcmc")
        raise TrialwiseError(f"Only a posterior can be calibrated: {option} or vi.")
    generator = TaskStudyGenerator(shared.resolve_task(task or model.task), model, participants, {})
    progress("Checking the model (the sampler compiles once, on first use)", 0)
    trials, digest = simulate_example(generator)
    shared.validate_fit_options(trials, model, fit_options)
    request = Request.from_options(
        None,
        None,
        fit_options.get("correlated", False),
        None,
        fit_options.get("priors"),
        adjust=False,
    )
    plan = Plan(trials, model, request)

    def generate_batches() -> Iterator[Batch]:
        return (
            (None, {compute_cache_key("calibration", seed, run, digest, fit_options): run})
            for run in range(1, runs + 1)
        )

    worker, resources = (
        _CalibrationWorker(generator, plan, fit_options, seed),
        Resources(folder, workers, scheduler, progress),
    )
    with run_batches(
        worker, generate_batches, resources, "Fitting", collect_user_code([generator])
    ) as store:
        results = {run: store[key] for _, items in generate_batches() for key, run in items.items()}
    fits = pd.DataFrame(
        {"run": run} | shared.get_diagnostics(result) for run, result in results.items()
    )
    names = [*plan.names, *(f"one person's {name}" for name in model.parameters), "log_likelihood"]
    ranks = pd.DataFrame(
        [
            (run, *pair)
            for run, result in results.items()
            for pair in zip(names, result.get("ranks", ()), strict=False)
        ],
        columns=["run", "quantity", "rank"],
    )
    notices = shared.summarize_fit_failures(fits, "have no ranks")
    if ranks.empty:
        raise TrialwiseError(notices[0])
    uniformity = _test_uniformity(ranks, _select_bin_count(runs))
    if len(nonuniform := uniformity["quantity"][uniformity["p_corrected"] <= 0.05]):
        notices.insert(
            0, f"The ranks of {format_list(nonuniform)} are not uniform. Do not trust these fits."
        )
    settings = {
        "model": model.name,
        "task": describe_task(generator.task),
        "participants": participants,
    }
    settings |= {"runs": runs, "seed": seed, "fitting": fit_options}
    return Calibration(settings, tuple(notices), uniformity, ranks, fits)


@dataclass(frozen=True)
class _CalibrationWorker:
    generator: TaskStudyGenerator
    plan: Plan
    fit_options: Mapping[str, Any]
    seed: int

    def __call__(self, _: None, runs: Sequence[int]) -> list[Any]:
        return [shared.run_measurement(partial(self._fit_and_rank, run)) for run in runs]

    def _fit_and_rank(self, run: int) -> tuple[Fit, dict[str, Any]]:
        plan, model, rng = self.plan, self.generator.model, shared.create_rng(self.seed, run)
        population = draw_population(plan.hierarchical_prior, rng)
        true_values = model.to_natural_scale(
            draw_link_values(plan.hierarchical_prior, population, rng)
        )
        trials = create_blank_trials(self.generator.task, plan.trials.participants.index, rng)
        trials = simulate_responses(model, trials, true_values, rng, self.generator.task)
        fit = shared.fit_without_warnings(trials, model, rng, self.fit_options)

        population_draws = fit.get_population_draws()[0]
        thinned_indices = np.linspace(0, len(population_draws) - 1, THINNED_DRAW_COUNT).astype(int)
        # Round true values to float32, as the draws are, so they can tie with draws equal to 1.
        participant_values = np.concatenate(
            [
                true_values.T[:, None].astype(np.float32),
                fit.get_participant_draws()[:, thinned_indices],
            ],
            axis=1,
        )
        kernel = BoundModel(model, trials, linked=False).compile_likelihood(DOUBLE, gradient=False)
        log_likelihoods = [
            kernel.compute_totals(values).sum() for values in participant_values.transpose(1, 2, 0)
        ]
        population_values = plan.convert_to_reported(
            np.vstack([population, population_draws[thinned_indices]])
        )
        values = np.vstack([population_values, participant_values[..., 0], log_likelihoods])
        return fit, {"ranks": _compute_ranks(values[:, :1], values[:, 1:], rng)}


def _compute_ranks(true_values: Floats, draws: Floats, rng: np.random.Generator) -> list[int]:
    ranks = (draws < true_values).sum(axis=1) + rng.integers((draws == true_values).sum(axis=1) + 1)
    return list(map(int, ranks))


def _select_bin_count(run_count: int) -> int:
    return next((bin_count for bin_count in (20, 10, 5) if run_count >= 20 * bin_count), 4)


def _test_uniformity(ranks: pd.DataFrame, bin_count: int) -> pd.DataFrame:
    rows = []
    for quantity, values in ranks.groupby("quantity", sort=False)["rank"]:
        counts = np.bincount(values * bin_count // (THINNED_DRAW_COUNT + 1), minlength=bin_count)
        statistic = np.sum((counts - counts.mean()) ** 2) / counts.mean()
        summary = {
            "quantity": quantity,
            "runs": len(values),
            "coverage_90": values.between(5, 94).mean(),
        }
        rows.append(
            summary
            | {"chi_square": statistic, "df": bin_count - 1, "p": chdtrc(bin_count - 1, statistic)}
        )
    table = pd.DataFrame(rows)
    return table.assign(p_corrected=adjust_p_values(table["p"], "holm"))
