"""`trialwise recover`, `predict`, `power` and `calibrate`"""

from dataclasses import field
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Group, Parameter

import trialwise as tw
from trialwise.cli.fitting_flags import (
    DEFAULT_ESTIMATOR,
    DEFAULT_FITTING,
    EstimatorFlags,
    FittingFlags,
    display_fitting_progress,
)
from trialwise.cli.flags import (
    FlagGroup,
    ModelName,
    Repeatable,
    ResumableDirectory,
    add_flags,
    parse_assignments,
    parse_names,
    parse_numbers,
)
from trialwise.cli.output import report_results
from trialwise.cli.reading_flags import DEFAULT_READING, ReadingFlags
from trialwise.cli.saved_fits import find_saved_fits, load_fits
from trialwise.cli.simulate import apply_task_settings
from trialwise.options.fitting import ModelOptions
from trialwise.options.validation import (
    CalibrationOptions,
    PowerOptions,
    PredictiveOptions,
    RecoveryOptions,
    SimulationOptions,
)

EXIT_NOT_CALIBRATED = 3
_POPULATION_OPTIONS = ("adjust", "by", "formula", "correlated", "reference", "priors")


@Parameter(name="*", group=Group("Running", sort_key=-1))
class RunFlags(FlagGroup, models=(SimulationOptions,), keywords=("task", "scheduler")):
    settings: Annotated[Repeatable, Parameter(name="--set")] = field(default_factory=list)
    "NAME=VALUE: one of the task's settings, as in trials=40."

    def resolve_task(self, default: Any = None, *, full_design: bool = False) -> Any:
        from trialwise.tasks.lookup import get_task
        from trialwise.validation.runs import resolve_task

        task = self.parse_flags().get("task") or default
        if task is None:
            if self.settings:
                raise tw.TrialwiseError("--set requires --task.")
            return None
        base = get_task(task) if full_design else resolve_task(task)
        return apply_task_settings(
            base, type(base).__name__, parse_assignments("--set", self.settings)
        )


DEFAULT_RUNNING = RunFlags()


def _build_run_keywords(running: RunFlags, fitting: EstimatorFlags, out: Path) -> dict[str, Any]:
    return fitting.parse_keywords() | running.parse_flags("scheduler") | {"folder": out}


@add_flags(RecoveryOptions)
def recover(
    *,
    models: Repeatable = [],  # noqa: B006
    out: ResumableDirectory = Path("recovery"),
    running: RunFlags = DEFAULT_RUNNING,
    fitting: EstimatorFlags = DEFAULT_ESTIMATOR,
    **options: Any,
) -> None:
    """Check that parameters and models can be recovered. The defaults are Suzuki's study.

    Parameters
    ----------
    models
        Each generates data and is fitted to all. By default, rl1,rl2,rl3.
    """
    from trialwise.validation.recovery import get_default_models, get_default_task

    tw.Recovery.require_output_directory(out)
    like = options.pop("like", [])
    fits = [part for parts in load_fits(like, parse_names(models)).values() for part in parts]
    if len(fits) > len(like):
        raise tw.TrialwiseError("--like takes one condition's fit. Name its subdirectory.")
    if fits and fitting.parse_flags(*ModelOptions.OPTIONS):
        raise tw.TrialwiseError("--fix and --free are invalid with --like, whose fit sets them.")
    resolved_models = [fitting.build_model(name) for name in parse_names(models)]
    task = running.resolve_task(
        None if fits else get_default_task(resolved_models), full_design=bool(fits)
    )
    options |= _build_run_keywords(running, fitting, out)
    with display_fitting_progress() as progress:
        results = tw.recover(
            task,
            resolved_models
            if resolved_models or fits
            else [fitting.build_model(name) for name in get_default_models(task)],
            like=fits,
            progress=progress,
            **options,
        )
    report_results(results, out)


@add_flags(PredictiveOptions)
def predict(
    source: Path,
    /,
    *,
    model: str | None = None,
    from_prior: bool = False,
    out: Path = Path("predictions"),
    running: RunFlags = DEFAULT_RUNNING,
    fitting: FittingFlags = DEFAULT_FITTING,
    reading: ReadingFlags = DEFAULT_READING,
    **options: Any,
) -> None:
    """Simulate a model on your trials, and compare its behaviour with the observed data.

    Parameters
    ----------
    source
        A saved fit; or trials, to which --model is fitted first.
    model
        With a saved fit, give only a model of your own, as FILE.py:NAME.
    from_prior
        Draw participants from the priors, without fitting.
    out
        The directory for the results, and for any fit that is made.
    """
    tw.PredictiveCheck.require_output_directory(out)
    PredictiveOptions.validate_arguments(options)
    task = running.resolve_task(full_design=True)
    common_options = (
        options | fitting.parse_flags("seed", "workers") | running.parse_flags("scheduler")
    )
    common_options |= {"task": task, "folder": out}
    options = fitting.parse_keywords()
    with display_fitting_progress() as progress:
        if find_saved_fits(source):
            if fitting.requires_refit() or reading != DEFAULT_READING:
                raise tw.TrialwiseError(
                    "A saved fit is used as it is. For these options, give trials."
                )
            fit = _load_single_fit(source, model)
            trials, resolved_model, options = fit.trials, fit.plan.model, fit.settings
        elif model is None:
            raise tw.TrialwiseError(f"{source} is not a saved fit. For trials, give a --model.")
        else:
            trials = reading.read_trials(source, resolved_model := fitting.build_model(model))
            if not from_prior:
                fit = _fit_for_prediction(
                    trials, resolved_model, task, out / "fit", options | {"progress": progress}
                )
        if from_prior:
            population_options = {
                name: options[name] for name in _POPULATION_OPTIONS if name in options
            }
            results = tw.prior_predictive_check(
                trials, resolved_model, progress=progress, **common_options, **population_options
            )
        else:
            results = tw.predictive_check(
                fit, progress=progress, **common_options, **fitting.parse_flags("by")
            )
    report_results(results, out)


def _load_single_fit(directory: Path, model: str | None) -> "tw.Fit":
    (parts,) = load_fits([directory], [model] if model else []).values()
    if len(parts) > 1:
        raise tw.TrialwiseError(
            f"{directory} contains several fits. Name one of its subdirectories."
        )
    return parts[0]


def _fit_for_prediction(
    trials: "tw.Trials", model: "tw.Model", task: Any, directory: Path, options: dict[str, Any]
) -> "tw.Fit":
    """Fit and save `model`, after checking that its predictions can be simulated."""
    import numpy as np

    from trialwise.inference.archive import require_fit_directory
    from trialwise.inference.likelihood import restore_history
    from trialwise.simulation.observed_schedule import ObservedSchedule

    require_fit_directory(directory)
    schedule = ObservedSchedule(restore_history(model, trials), task, allow_one_step_ahead=True)
    schedule.draw(np.random.default_rng(0))
    fit = tw.fit(trials, model, bayes_factors=False, **options)
    fit.save(directory)
    return fit


@add_flags(PowerOptions)
def power(
    *,
    model: ModelName,
    effect: Annotated[str, Parameter(allow_leading_hyphen=True)],
    out: ResumableDirectory = Path("power"),
    running: RunFlags = DEFAULT_RUNNING,
    fitting: EstimatorFlags = DEFAULT_ESTIMATOR,
    **options: Any,
) -> None:
    """Estimate the power to detect an effect, over a grid of participant and trial counts.

    Parameters
    ----------
    effect
        NAME=FIRST,SECOND: two typical values. Or one number: a link-scale difference, or r.
    """
    from trialwise.tasks.lookup import get_validation_task

    tw.Power.require_output_directory(out)
    resolved_model = fitting.build_model(model)
    options |= _build_run_keywords(running, fitting, out)
    with display_fitting_progress() as progress:
        results = tw.power(
            running.resolve_task(resolved_model.task and get_validation_task(resolved_model.task)),
            resolved_model,
            {
                name: parse_numbers(name, text)
                for name, text in parse_assignments("--effect", [effect]).items()
            },
            progress=progress,
            **options,
        )
    report_results(results, out)


@add_flags(CalibrationOptions)
def calibrate(
    *,
    model: ModelName,
    out: ResumableDirectory = Path("calibration"),
    running: RunFlags = DEFAULT_RUNNING,
    fitting: EstimatorFlags = DEFAULT_ESTIMATOR,
    **options: Any,
) -> int:
    """Check the sampler on a model, by simulation-based calibration."""
    tw.Calibration.require_output_directory(out)
    resolved_model = fitting.build_model(model)
    options |= _build_run_keywords(running, fitting, out)
    with display_fitting_progress() as progress:
        results = tw.calibrate(
            resolved_model, running.resolve_task(resolved_model.task), progress=progress, **options
        )
    report_results(results, out)
    return 0 if results.passed else EXIT_NOT_CALIBRATED
