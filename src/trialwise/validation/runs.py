"""Seeding, fitting, failure reporting and results shared by recovery, power and calibration."""

import warnings
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from trialwise.core.errors import ConvergenceWarning, TrialwiseError, format_unknown
from trialwise.core.option_syntax import format_option
from trialwise.data.task_spec import Task
from trialwise.data.trials import Trials
from trialwise.inference.fitting import fit
from trialwise.inference.results import Fit
from trialwise.modeling.model import Model
from trialwise.options.fitting import SIMULATION_SAMPLING, EstimatorOptions
from trialwise.options.validation import SimulationOptions
from trialwise.storage.results import Results
from trialwise.tasks.lookup import get_task, get_validation_task

_FIT_OPTIONS = [name for name in EstimatorOptions.OPTIONS if name not in SimulationOptions.OPTIONS]


def resolve_task(task: str | Task | None) -> Task:
    """Resolve a task name to its validation design. A `Task` is used unchanged."""
    return get_validation_task(get_task(task)) if isinstance(task, str) else get_task(task)


def resolve_fit_options(options: Mapping[str, Any]) -> dict[str, Any]:
    for name in options.keys() - set(_FIT_OPTIONS):
        if name in ("by", "formula", "reference"):
            option = format_option(name)
            raise TrialwiseError(f"Simulated data have no groups or covariates for {option}.")
        raise TrialwiseError(format_unknown("option for simulated fits", name, _FIT_OPTIONS))
    return dict(sorted({**SIMULATION_SAMPLING, **options}.items()))


def create_rng(seed: int, run: int, *names: object) -> np.random.Generator:
    """A generator that depends only on `seed`, `run` and `names`, not on the other runs."""
    return np.random.default_rng([seed, run, *(zlib.crc32(str(name).encode()) for name in names)])


def fit_without_warnings(
    trials: Trials, model: Model, rng: np.random.Generator, options: Mapping[str, Any]
) -> Fit:
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        seed = int(rng.integers(2**31))
        return fit(trials, model, seed=seed, workers=1, bayes_factors=False, **options)


def validate_fit_options(trials: Trials, model: Model, options: Mapping[str, Any]) -> None:
    """Reject invalid `options` with one short fit, before any run starts."""
    overrides = (
        {"max_iterations": 10} if options.get("method", EstimatorOptions.method) == "mcmc" else {}
    )
    fit_without_warnings(trials, model, np.random.default_rng(0), {**options, **overrides})


def run_measurement(measure: Callable[[], tuple[Fit, dict[str, Any]]]) -> dict[str, Any]:
    """The metrics from `measure` with the fit's diagnostics, or its error message."""
    try:
        result, metrics = measure()
    except (TrialwiseError, ArithmeticError, np.linalg.LinAlgError) as error:
        return {"converged": False, "error": str(error) or type(error).__name__}
    diagnostics = {"converged": result.converged, "error": ""}
    if result.settings["method"] == "mcmc":
        rows = result.population[result.population["name"].str.match("mu_|b_|sigma_|cor_")]
        diagnostics |= {"ess_bulk": rows["ess_bulk"].min(), "r_hat": rows["r_hat"].max()}
    return metrics | diagnostics


def get_diagnostics(result: Mapping[str, Any]) -> dict[str, Any]:
    return {name: result.get(name, np.nan) for name in ("ess_bulk", "r_hat", "converged", "error")}


def summarize_fit_failures(fits: pd.DataFrame, failure_consequence: str) -> list[str]:
    failed = fits["error"] != ""
    notices = []
    if failed.any():
        notices.append(
            f"{failed.sum():,} of {len(fits):,} fits failed, and {failure_consequence}. "
            f"The first said: {fits['error'][failed].iloc[0]}"
        )
    if (unconverged := ~fits["converged"] & ~failed).any():
        notices.append(
            f"{unconverged.sum():,} of {len(fits):,} fits did not converge or failed their check. "
            "They are included, and marked in the table of fits. "
            f"A higher {format_option('max_iterations')} may help."
        )
    return notices


@dataclass(frozen=True, eq=False, repr=False)
class RunResults(Results):
    def format_heading(self) -> str:
        settings = self.settings
        task = settings.get("task", "the real trials")
        return (
            f"{settings['runs']:,} runs of {settings['model']} on {task} (seed {settings['seed']})"
        )
