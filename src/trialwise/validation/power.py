"""Simulation-based power analysis, over a grid of participant and trial counts."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from trialwise.core.errors import TrialwiseError, format_unknown, require_count
from trialwise.core.option_syntax import format_option
from trialwise.data.task_spec import Task
from trialwise.execution.batches import Batch, Resources, run_batches
from trialwise.execution.threads import Progress, ignore_progress, resolve_seed
from trialwise.inference.fit_data import HIERARCHICAL_METHODS
from trialwise.inference.results import Fit
from trialwise.modeling.model import Model
from trialwise.models import get_model
from trialwise.options.base import document_options
from trialwise.options.fitting import FitOptions
from trialwise.options.validation import PowerOptions, SimulationOptions
from trialwise.simulation.participants import Distributions, to_link_normal
from trialwise.storage.checkpoints import compute_cache_key
from trialwise.tasks.lookup import describe_task
from trialwise.validation import runs as shared
from trialwise.validation.effect_studies import DESIGNS, EffectStudyGenerator
from trialwise.validation.study_generators import collect_user_code, simulate_example


@dataclass(frozen=True, eq=False, repr=False)
class Power(shared.RunResults):
    """power  a row per study size: power, false-positive rate, and their standard errors
    fits   a row per fit, with its estimate of the effect
    """

    NAME = "power"
    SHOWN = FIGURES = ("power",)

    power: pd.DataFrame
    fits: pd.DataFrame

    def get_figure_factories(self) -> dict[str, Callable[[], Any]]:
        from trialwise.plots import validation

        participants_label = (
            "Participants in each group" if self.settings["design"] == "groups" else "Participants"
        )
        return {"power": lambda: validation.plot_power(self.power, participants_label)}


@document_options(PowerOptions, SimulationOptions)
def power(
    task: str | Task,
    model: str | Model,
    effect: Mapping[str, float | tuple[float, float]],
    *,
    design: str = PowerOptions.design,
    participants: int | Sequence[int] = PowerOptions.participants,
    trials: int | Sequence[int] = (),
    parameters: Distributions | None = None,
    reliability: float = PowerOptions.reliability,
    runs: int = PowerOptions.runs,
    seed: int | None = SimulationOptions.seed,
    folder: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Progress = ignore_progress,
    **options: Any,
) -> Power:
    """How often the 95% HDI excludes 0: with the true sign given an effect, and under the null.

    `effect` is {parameter of `model`: (first typical value, second)}, or a link-scale difference;
    for a correlation, r with the latent link-scale values. `options` are passed to each fit.
    """
    PowerOptions.validate_arguments(locals())
    task, seed, fit_options = (
        shared.resolve_task(task),
        resolve_seed(seed),
        shared.resolve_fit_options(options),
    )
    if fit_options.get("method", FitOptions.method) not in HIERARCHICAL_METHODS:
        option = format_option("method", "mcmc")
        raise TrialwiseError(f"Power analysis requires a hierarchical method: {option}, em or vi.")
    base_generator = _create_effect_generator(
        task, get_model(model), effect, design, dict(parameters or {}), reliability
    )
    trial_counts: list[Any] = [*_validate_sizes("trials", trials, 1)] or [
        getattr(task, "trials", None)
    ]
    cells = {
        (participant_count, trial_count, has_effect): replace(
            base_generator,
            task=_replace_trial_count(task, trial_count),
            participants=participant_count,
            effect=base_generator.effect * has_effect,
        )
        for trial_count in trial_counts
        for participant_count in _validate_sizes("participants", participants, 4)
        for has_effect in (True, False)
    }
    if not cells:
        raise TrialwiseError("Give at least one number of participants.")
    fit_options["formula"] = f"{base_generator.parameter} ~ {DESIGNS[design]}"
    progress("Checking the model (the sampler compiles once, on first use)", 0)
    shared.validate_fit_options(
        simulate_example(replace(base_generator, participants=4))[0],
        base_generator.model,
        fit_options,
    )
    digests = {
        cell: [simulate_example(generator)[1], generator.effect]
        for cell, generator in cells.items()
    }

    def generate_batches() -> Iterator[Batch]:
        for run in range(1, runs + 1):
            for cell, digest in digests.items():
                yield cell, {compute_cache_key("power", seed, run, digest, fit_options): run}

    worker, resources = (
        _PowerWorker(cells, fit_options, seed),
        Resources(folder, workers, scheduler, progress),
    )
    with run_batches(
        worker, generate_batches, resources, "Fitting", collect_user_code([base_generator])
    ) as store:
        fits = pd.DataFrame(
            {
                "participants": participant_count,
                "trials": trial_count,
                "has_effect": has_effect,
                "run": run,
            }
            | {
                name: (result := store[key]).get(name, np.nan)
                for name in ("mean", "hdi_low", "hdi_high")
            }
            | shared.get_diagnostics(result)
            for (participant_count, trial_count, has_effect), items in generate_batches()
            for key, run in items.items()
        )
    settings = {
        "task": describe_task(task),
        "model": base_generator.model.name,
        "design": design,
        "parameter": base_generator.parameter,
        "effect": base_generator.effect,
        "link_mean": base_generator.mean,
        "link_sd": base_generator.sd,
        **({"reliability": reliability} if design == "within" else {}),
        "parameters": dict(base_generator.other_distributions),
        "runs": runs,
        "seed": seed,
        "fitting": fit_options,
    }
    notices = [
        base_generator.describe() + _describe_trials(task),
        *shared.summarize_fit_failures(fits, "count as detecting nothing"),
    ]
    return Power(settings, tuple(notices), _summarize_power(fits, base_generator.effect), fits)


def _create_effect_generator(
    task: Task,
    model: Model,
    effect: Mapping[str, Any],
    design: str,
    parameters: dict[str, Any],
    reliability: float,
) -> EffectStudyGenerator:
    if not isinstance(effect, Mapping) or len(effect) != 1:
        raise TrialwiseError("State the effect on one parameter, as in alpha=0.3,0.45.")
    ((name, size),) = effect.items()
    if name not in model.parameters:
        raise TrialwiseError(format_unknown("parameter", name, model.parameters))
    parameter = model.parameters[name]
    mean, sd = to_link_normal(
        name, parameter, parameters.pop(name, (parameter.typical, parameter.spread))
    )
    if isinstance(size, tuple | list) and design != "correlation":
        mean, second_mean = (to_link_normal(name, parameter, (value, sd))[0] for value in size)
        size = second_mean - mean
    limit = 1 if design == "correlation" else 100
    if not (isinstance(size, int | float) and 0 < abs(size) < limit):
        raise TrialwiseError(
            f"The effect must be one number between -{limit} and {limit}, and not 0."
        )
    if design == "correlation" and not sd:
        raise TrialwiseError(f"A correlation with {name} is undefined if its SD is 0.")
    return EffectStudyGenerator(
        task, model, 4, parameters, design, name, mean, sd, float(size), reliability
    )


def _validate_sizes(name: str, values: int | Sequence[int], minimum: int) -> list[int]:
    sizes = np.atleast_1d(values).tolist()
    for size in sizes:
        require_count(name, size, minimum, 100_000)
    return sorted(set(map(int, sizes)))


def _describe_trials(task: Task) -> str:
    sessions = getattr(task, "sessions", 1)
    return f" `trials` counts each of {sessions} sessions." * (sessions > 1)


def _replace_trial_count(task: Any, trials: int | None) -> Any:
    if trials == getattr(task, "trials", None):
        return task
    if "trials" not in getattr(task, "__dataclass_fields__", ()):
        raise TrialwiseError(f"{type(task).__name__} has no setting called trials to vary.")
    return replace(task, trials=trials)


@dataclass(frozen=True)
class _PowerWorker:
    cells: Mapping[Any, EffectStudyGenerator]
    fit_options: Mapping[str, Any]
    seed: int

    def __call__(self, cell: Any, runs: Sequence[int]) -> list[Any]:
        return [shared.run_measurement(partial(self._estimate_effect, cell, run)) for run in runs]

    def _estimate_effect(self, cell: Any, run: int) -> tuple[Fit, dict[str, Any]]:
        generator, rng = self.cells[cell], shared.create_rng(self.seed, run, *cell)
        fit = shared.fit_without_warnings(
            generator.simulate_study(rng)[0], generator.model, rng, self.fit_options
        )
        return fit, {name: fit.effects[name].item() for name in ("mean", "hdi_low", "hdi_high")}


def _summarize_power(fits: pd.DataFrame, effect: float) -> pd.DataFrame:
    above, below = fits["hdi_low"] > 0, fits["hdi_high"] < 0
    fits = fits.assign(
        power=(above if effect > 0 else below).astype(float).where(fits["has_effect"]),
        false_positive_rate=(above | below).astype(float).where(~fits["has_effect"]),
        failed=fits["error"] != "",
        unconverged=~fits["converged"] & (fits["error"] == ""),
    )
    cells = fits.groupby(["participants", "trials"], dropna=False)
    table, run_counts = pd.DataFrame(), cells["power"].count()
    for name in ("power", "false_positive_rate"):
        table[name] = cells[name].mean()
        # Agresti-Coull standard error, which is positive at proportions of 0 and 1.
        proportion = (cells[name].sum() + 2) / (run_counts + 4)
        table[f"{name}_se"] = np.sqrt(proportion * (1 - proportion) / (run_counts + 4))
    return table.assign(runs=run_counts).join(cells[["unconverged", "failed"]].sum()).reset_index()
