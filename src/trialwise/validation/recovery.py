"""Parameter and model recovery."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd

from trialwise.comparison.criteria import compute_scores, select_criteria
from trialwise.core.arrays import Floats, Ints
from trialwise.core.errors import TrialwiseError, format_unknown
from trialwise.core.option_syntax import format_option
from trialwise.data.task_spec import Task
from trialwise.data.trials import Trials
from trialwise.execution.batches import Batch, Resources, run_batches
from trialwise.execution.threads import Progress, ignore_progress, resolve_seed
from trialwise.inference import diagnostics
from trialwise.inference.design.plan import Plan, Request
from trialwise.inference.fit_data import HIERARCHICAL_METHODS
from trialwise.inference.refitting import drop_parameter_options, match_fixed_parameters, refit
from trialwise.inference.results import Fit
from trialwise.modeling.model import Model
from trialwise.models import get_model
from trialwise.options.base import document_options
from trialwise.options.fitting import FitOptions
from trialwise.options.validation import RecoveryOptions, SimulationOptions
from trialwise.simulation.observed_schedule import ObservedSchedule
from trialwise.simulation.participants import Distributions
from trialwise.storage.checkpoints import compute_cache_key
from trialwise.tasks import KINDS
from trialwise.tasks.lookup import DEFAULT_KIND, describe_task, get_kind
from trialwise.validation import runs as shared
from trialwise.validation.recovery_results import Recovery, tabulate_recovery
from trialwise.validation.study_generators import (
    ObservedStudyGenerator,
    StudyGenerator,
    TaskStudyGenerator,
    collect_user_code,
    compute_model_digest,
    simulate_example,
)


@document_options(RecoveryOptions, SimulationOptions)
def recover(
    task: str | Task | None = None,
    models: str | Model | Sequence[str | Model] = (),
    *,
    runs: int = RecoveryOptions.runs,
    participants: int | None = None,
    parameters: Distributions | None = None,
    like: Fit | Sequence[Fit] = (),
    criterion: str | None = None,
    seed: int | None = SimulationOptions.seed,
    folder: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Progress = ignore_progress,
    **options: Any,
) -> Recovery:
    """Simulate `runs` studies under each model, and fit every model to each.

    `parameters` is as for `simulate`; on the reversal task, the default is the paper's. With
    `like`, any other `models` are first fitted to the same data. `options`, such as `method`,
    `priors` and `draws`, are passed to each fit.
    """
    resolved_models = [
        get_model(m) for m in ([models] if isinstance(models, str | Model) else models)
    ]
    fits, seed = [like] if isinstance(like, Fit) else list(like), resolve_seed(seed)
    RecoveryOptions.validate_arguments(locals())
    common_options = shared.resolve_fit_options(options)
    if fits:
        if participants or parameters:
            raise TrialwiseError(
                f"The fit in {format_option('like')} sets the participants and their parameters. "
                "Give neither."
            )
        generators, fit_options, design_settings = _create_observed_generators(
            fits, resolved_models, task, common_options, workers, progress
        )
    else:
        participant_count = RecoveryOptions.participants if participants is None else participants
        generators, design_settings = _create_task_generators(
            task or get_default_task(resolved_models),
            resolved_models,
            participant_count,
            parameters or {},
        )
        estimated = {n: s.model.for_fitting().estimated.keys() for n, s in generators.items()}
        all_estimated = {name for names in estimated.values() for name in names}
        fit_options = {
            name: drop_parameter_options(common_options, all_estimated - model_estimated)
            for name, model_estimated in estimated.items()
        }
    criterion = select_criteria(
        {f.get("method", FitOptions.method) for f in fit_options.values()}, criterion
    )[0]

    progress("Checking the models (the sampler compiles once, on first use)", 0)
    examples = {name: simulate_example(generator) for name, generator in generators.items()}
    trials = next(iter(examples.values()))[0]
    for name, generator in generators.items():
        shared.validate_fit_options(trials, generator.model, fit_options[name])
    fit_signatures = {
        name: [compute_model_digest(s.model, trials), fit_options[name]]
        for name, s in generators.items()
    }

    def generate_batches() -> Iterator[Batch]:
        for run in range(1, runs + 1):
            for name, (_, digest) in examples.items():
                keys = {
                    compute_cache_key(
                        "recovery", seed, run, digest, criterion, fit_signatures[m]
                    ): m
                    for m in generators
                }
                yield (name, run), keys

    worker, resources = (
        _RecoveryWorker(generators, fit_options, criterion, seed),
        Resources(folder, workers, scheduler, progress),
    )
    settings = design_settings | {
        "models": list(generators),
        "runs": runs,
        "criterion": criterion,
        "seed": seed,
        "fitting": fit_options,
    }
    with run_batches(
        worker, generate_batches, resources, "Fitting", collect_user_code(generators.values())
    ) as store:
        results = (
            (batch_id[0], batch_id[1], {m: store[key] for key, m in keys.items()})
            for batch_id, keys in generate_batches()
        )
        names = {name: list(generator.model.parameters) for name, generator in generators.items()}
        participant_table = trials.participants.index.to_frame(index=False)
        if fits and (by := fits[0].settings["by"] or "group" * ("group" in trials.participants)):
            participant_table["group"] = trials.get_groups(by).to_numpy()
        strata = {
            name: _compute_strata(generator.plan, trials.participants.index)
            for name, generator in generators.items()
            if isinstance(generator, ObservedStudyGenerator)
        }
        return tabulate_recovery(results, names, participant_table, settings, strata)


def _compute_strata(plan: Plan, ids: pd.Index) -> Ints:
    """Each participant's stratum index: a distinct combination of groups and factor levels."""
    all_ids, variables = plan.trials.participants.index, plan.variables
    factors = (variable for variable in variables.cache.values() if variable.levels)
    levels = (
        factor.collapse_by_unit(variables.participant_index, len(all_ids)) for factor in factors
    )
    membership = np.column_stack([*plan.members.values(), *(x for x in levels if x is not None)])
    return np.unique(
        np.nan_to_num(membership[all_ids.get_indexer(ids)]), axis=0, return_inverse=True
    )[1]


def get_default_task(models: Sequence[Model]) -> str | Task | None:
    kind = models[0].kind if models else DEFAULT_KIND
    return next(iter(kind.tasks)) if kind in KINDS.values() else models[0].task


def get_default_models(task: Task) -> Sequence[str]:
    kind = get_kind(task.kind)
    if not (names := kind.recovery_models or kind.models):
        raise TrialwiseError(f"The kind {kind.name} has no default models. Name the models.")
    return names


def _index_models_by_name(models: Sequence[Model]) -> dict[str, Model]:
    models_by_name = {model.name: model for model in models}
    if len(models_by_name) < len(models):
        raise TrialwiseError("Model names must be unique. Give each model once.")
    return models_by_name


def _create_task_generators(
    task: str | Task | None, models: Sequence[Model], participants: int, parameters: Distributions
) -> tuple[dict[str, StudyGenerator], dict[str, Any]]:
    task = shared.resolve_task(task)
    models_by_name = _index_models_by_name(
        models or [get_model(name) for name in get_default_models(task)]
    )
    parameter_names = {name for model in models_by_name.values() for name in model.parameters}
    for name in parameters.keys() - parameter_names:
        raise TrialwiseError(format_unknown("estimated parameter", name, sorted(parameter_names)))
    distributions = {**getattr(task, "recovery_distributions", {}), **parameters}
    distributions_by_model = {
        name: {
            key: distributions.get(key, (p.typical, p.spread))
            for key, p in model.parameters.items()
        }
        for name, model in models_by_name.items()
    }
    design_settings = {
        "task": describe_task(task),
        "participants": participants,
        "parameters": distributions_by_model,
    }
    return {
        name: TaskStudyGenerator(
            task, models_by_name[name], participants, distributions_by_model[name]
        )
        for name in models_by_name
    }, design_settings


def _create_observed_generators(
    fits: list[Fit],
    models: Sequence[Model],
    task: str | Task | None,
    options: Mapping[str, Any],
    workers: int | None,
    progress: Progress,
) -> tuple[dict[str, StudyGenerator], dict[str, Mapping[str, Any]], dict[str, Any]]:
    fitted_models = _index_models_by_name([fit.plan.model for fit in fits])
    shared_options = {"bayes_factors": False, "workers": workers, "progress": progress}
    unfitted_models = [
        match_fixed_parameters(model, fits[0])
        for model in models
        if model.name not in fitted_models
    ]
    fits = [*fits, *(refit(fits[0], model, **shared_options) for model in unfitted_models)]
    for fit in fits:
        if not fit.converged:
            raise TrialwiseError(
                f"The fit of {fit.plan.model.name} did not converge, so its population estimates "
                f"are unreliable. Refit it with a higher {format_option('max_iterations')}, and "
                f"add it to {format_option('like')}."
            )
    if any(
        len(fit.trials) != len(fits[0].trials)
        or not fit.participants.index.equals(fits[0].participants.index)
        for fit in fits
    ):
        raise TrialwiseError("The fits must be of the same trials.")
    generators = {
        fit.plan.model.name: ObservedStudyGenerator.from_fit(
            fit, ObservedSchedule(fit.plan.trials, task), same_participants=False
        )
        for fit in fits
    }
    inherited_keys = (*asdict(Request()), "method", "bounds", "starts")
    fit_options: dict[str, Mapping[str, Any]] = {
        fit.plan.model.name: {key: fit.settings[key] for key in inherited_keys} | dict(options)
        for fit in fits
    }
    design_settings = {
        "outcomes_from": next(iter(generators.values())).schedule.outcome_source,
        "participants": len(fits[0].participants),
    }
    return dict(generators), fit_options, design_settings


@dataclass(frozen=True)
class _RecoveryWorker:
    generators: Mapping[str, StudyGenerator]
    fit_options: Mapping[str, Mapping[str, Any]]
    criterion: str
    seed: int

    def __call__(self, batch_id: tuple[str, int], model_names: Sequence[str]) -> list[Any]:
        generating_model, run = batch_id
        get_study = cache(
            lambda: self.generators[generating_model].simulate_study(
                shared.create_rng(self.seed, run, generating_model)
            )
        )
        return [
            shared.run_measurement(
                partial(self._fit_and_score, get_study, generating_model, run, name)
            )
            for name in model_names
        ]

    def _fit_and_score(
        self,
        get_study: Callable[[], tuple[Trials, Floats]],
        generating_model: str,
        run: int,
        name: str,
    ) -> tuple[Fit, dict[str, Any]]:
        trials, true_values = get_study()
        rng = shared.create_rng(self.seed, run, generating_model, name)
        generator, options = self.generators[name], dict(self.fit_options[name])
        if isinstance(generator, TaskStudyGenerator) and "start" in generator.model.parameters:
            options["adjust"] = False  # one `start` is simulated and scored, for all conditions
        fit = shared.fit_without_warnings(trials, generator.model, rng, options)
        scores = compute_scores(fit, [self.criterion], self.seed, 1, ignore_progress)[
            self.criterion
        ]
        metrics: dict[str, Any] = {"score": -2 * scores.elpd.sum()}
        if name == generating_model:
            # A parameter that is simulated as a constant, such as `start`, is not scored.
            names = list(self.generators[name].model.parameters)
            metrics["people"] = np.array(
                [true_values, *_compute_interval_estimates(fit, names)]
            ).tolist()
        return fit, metrics


def _compute_interval_estimates(fit: Fit, names: list[str]) -> list[Floats]:
    """Estimates and their lower and upper 95% limits, each [participant, parameter]."""
    parameters = fit.plan.model.parameters
    values = fit.participants[names].to_numpy()
    if fit.settings["method"] not in HIERARCHICAL_METHODS:
        limits = []
        for name in names:
            link, standard_errors = parameters[name].link, fit.participants[f"{name}_se"].to_numpy()
            centre = link.forward(link.clip(fit.participants[name]))
            with np.errstate(over="ignore"):
                limits.append(
                    link.inverse(
                        centre
                        + np.c_[[-1.96, 1.96]] * standard_errors / link.inverse_derivative(centre)
                    )
                )
        return [values, *np.stack(limits, axis=-1)]
    draws = fit.get_participant_draws()[list(map(list(parameters).index, names))].transpose(2, 0, 1)
    interval = diagnostics.compute_hdi(draws.reshape(values.size, -1).astype(float))
    return [values, *(limit.reshape(values.shape) for limit in interval)]
