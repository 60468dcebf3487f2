"""Posterior and prior predictive checks: simulated behaviour beside the real data."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pandas as pd

from trialwise.core.errors import DataError, TrialwiseError
from trialwise.data.task_spec import Measure, Task
from trialwise.data.trials import Trials, require_trials
from trialwise.execution.batches import Batch, Resources, run_batches
from trialwise.execution.threads import Progress, ignore_progress, limit_blas_threads, resolve_seed
from trialwise.execution.user_code import load_reference, split_reference
from trialwise.inference.design.plan import Plan, Request
from trialwise.inference.likelihood import restore_history
from trialwise.inference.results import Fit
from trialwise.modeling.binding import BoundModel
from trialwise.modeling.inputs import OutcomeInput
from trialwise.modeling.model import Model
from trialwise.modeling.tracing import Trace
from trialwise.models import get_model
from trialwise.options.base import document_options
from trialwise.options.fitting import FitOptions
from trialwise.options.validation import PredictiveOptions, SimulationOptions
from trialwise.simulation.observed_schedule import ObservedSchedule
from trialwise.storage.checkpoints import compute_cache_key
from trialwise.storage.writers import compute_digest
from trialwise.tasks.measures.history import HISTORY_MEASURES
from trialwise.validation import runs as shared
from trialwise.validation.predictive_results import (
    RESULT_COLUMNS,
    PredictiveCheck,
    tabulate_predictions,
)
from trialwise.validation.predictive_statistics import Grouping, Statistic, compute_statistic
from trialwise.validation.study_generators import (
    ObservedStudyGenerator,
    collect_user_code,
    simulate_example,
)

type Statistics = str | Statistic | Sequence[str | Statistic] | Mapping[str, str | Statistic]
_RUNS_PER_BATCH = 5


@document_options(PredictiveOptions, SimulationOptions)
def predictive_check(
    fit: Fit,
    *,
    by: str | Literal[False] | None = None,
    each: str | Literal[False] | None = None,
    statistics: Statistics = (),
    task: str | Task | None = None,
    runs: int = PredictiveOptions.runs,
    seed: int | None = SimulationOptions.seed,
    folder: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Progress = ignore_progress,
) -> PredictiveCheck:
    """Simulate the fit's own people, at draws of their parameters, and compare the kind's measures.

    They play the real trials freely. Where the unchosen options' outcomes are unknown, each
    response is instead predicted one step ahead, from the real trials before it.

    `by` is a column of groups (default: the fit's, or `group`). False pools it, as it does `each`.
    `statistics` is a list, or a dict by name, and also takes functions and `tw.Measure`s. `task`
    supplies outcomes in place of the file's schedule.
    """
    if not isinstance(fit, Fit):
        raise TrialwiseError(
            "Give the result of tw.fit. Without one, use tw.prior_predictive_check."
        )
    schedule = ObservedSchedule(fit.plan.trials, task, allow_one_step_ahead=True)
    cautions = [] if fit.converged else ["The fit did not converge, so these checks may mislead."]
    return _run_check(
        ObservedStudyGenerator.from_fit(fit, schedule, same_participants=True),
        _resolve_grouping(schedule.trials, fit.settings["by"] if by is None else by, each),
        _resolve_statistics(statistics),
        runs,
        seed,
        Resources(folder, workers, scheduler, progress),
        [*fit.trials.warnings, *cautions],
    )


@document_options(PredictiveOptions, SimulationOptions, FitOptions)
def prior_predictive_check(
    trials: Trials,
    model: str | Model,
    *,
    priors: Mapping[str, str] | None = None,
    by: str | None = None,
    formula: str | Sequence[str] | None = None,
    adjust: bool = FitOptions.adjust,
    correlated: bool | Sequence[str] = FitOptions.correlated,
    reference: str | Sequence[str] | None = None,
    each: str | Literal[False] | None = None,
    statistics: Statistics = (),
    task: str | Task | None = None,
    runs: int = PredictiveOptions.runs,
    seed: int | None = SimulationOptions.seed,
    folder: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Progress = ignore_progress,
) -> PredictiveCheck:
    """As `predictive_check`, for `trials`, with populations drawn from the priors of `model`."""
    require_trials(trials)
    trials = restore_history(model := get_model(model).for_fitting(), trials)
    plan = Plan(
        trials, model, Request.from_options(by, formula, correlated, reference, priors, adjust)
    )
    schedule = ObservedSchedule(trials, task, allow_one_step_ahead=True)
    return _run_check(
        ObservedStudyGenerator(plan, schedule),
        _resolve_grouping(schedule.trials, by, each),
        _resolve_statistics(statistics),
        runs,
        seed,
        Resources(folder, workers, scheduler, progress),
        [*trials.warnings],
    )


def _resolve_grouping(
    trials: Trials, by: str | Literal[False] | None, each: str | Literal[False] | None
) -> Grouping:
    if by is None and "group" in trials.participants and trials.get_labels("group").notna().all():
        by = "group"
    if by:
        trials.get_groups(by)
    if each is None and "condition" in trials.table:
        each = "condition"
    if each:
        each = trials.locate_column(each)[1]
        if each in (*trials.kind.recorded_columns, *RESULT_COLUMNS):
            raise DataError(f"each must be a factor of the design, which {each} is not.")
    return Grouping(by or None, each or None)


def _resolve_statistics(statistics: Statistics) -> dict[str, Statistic]:
    is_collection = isinstance(statistics, Mapping | list | tuple)
    listed: Any = statistics if is_collection else [statistics]
    resolved: dict[str, Statistic] = {}
    for key, entry in listed.items() if isinstance(listed, Mapping) else ((0, x) for x in listed):
        if isinstance(entry, str):
            key, hint = key or split_reference(entry)[1], "Define a function of the trials."
            entry = load_reference(entry, "statistic", _is_statistic, hint)
        if not _is_statistic(entry):
            raise TrialwiseError(f"A statistic is a function of the trials, not {entry!r}.")
        name = str(key or getattr(entry, "name", getattr(entry, "__name__", ""))).strip("<>")
        if not name or name in resolved:
            raise TrialwiseError("Give statistics as a dict, with a different name for each.")
        resolved[name] = entry
    return resolved


def _is_statistic(value: object) -> bool:
    return isinstance(value, Measure) or callable(value)


def _select_predicted(trials: Trials, trace: Trace) -> Trials:
    """The scored trials, without the measurements that the traced model does not predict."""
    blanks = {name: np.nan for name in trials.kind.measurements if name not in trace.observations}
    return replace(trials, table=trials.table.assign(**blanks)).select_scored()


def _select_measures(trials: Trials, trace: Trace) -> dict[str, Measure]:
    """A model that reads no outcome is not tested by the measures of learning from outcomes."""
    reads_outcomes = any(isinstance(key, OutcomeInput) for key in trace.inputs)
    measures = trials.kind.measures
    return {m.name: m for m in measures if reads_outcomes or m not in HISTORY_MEASURES}


@limit_blas_threads()
def _run_check(
    source: ObservedStudyGenerator,
    grouping: Grouping,
    user_statistics: Mapping[str, Statistic],
    runs: int,
    seed: int | None,
    resources: Resources,
    notices: list[str],
) -> PredictiveCheck:
    PredictiveOptions.validate_arguments({"runs": runs})
    trace = BoundModel(source.model, source.schedule.trials, linked=False).trace
    real, seed = _select_predicted(source.schedule.trials, trace), resolve_seed(seed)
    measures = _select_measures(real, trace)
    statistics, labels = {**measures, **user_statistics}, grouping.label_trials(real)
    observed, skipped = {}, {}
    for name, statistic in statistics.items():
        try:
            observed[name] = compute_statistic(name, statistic, real, labels).dropna()
        except DataError as error:
            skipped[name] = str(error)
    if not observed:
        reason = next(iter(skipped.values()), "Give your own as `statistics`.")
        raise DataError(f"These trials allow no model-free analysis. {reason}")
    job = _SimulationJob(source, statistics, observed, labels, seed)
    # A statistic's code can change between runs, so its results on one study are part of the key.
    digest = compute_digest(
        [
            simulate_example(source)[1],
            pd.concat(observed.values()).reset_index(),
            *job(None, [runs]),
        ]
    )

    def create_batches() -> Iterator[Batch]:
        for first in range(0, runs, _RUNS_PER_BATCH):
            indices = range(first, min(runs, first + _RUNS_PER_BATCH))
            yield None, {compute_cache_key("predictive", seed, run, digest): run for run in indices}

    code = [*collect_user_code([source]), *(getattr(s, "compute", s) for s in statistics.values())]
    with run_batches(job, create_batches, resources, "Simulating", code) as store:
        simulated = np.array([store[key] for _, keys in create_batches() for key in keys], float)
    settings = {
        "model": source.model.name,
        "from_prior": source.participant_draws is None,
        "by": grouping.by,
        "each": grouping.each,
        "runs": runs,
        "seed": seed,
        "one_step_ahead": source.schedule.is_one_step_ahead,
        "outcomes_from": source.schedule.outcome_source,
        "approximate_schedule": source.schedule.is_approximate,
        "skipped": skipped,
        "axis_labels": {
            name: [
                measure.position_label,
                measure.description + "\n(log odds)" * bool(measure.formula),
            ]
            for name, measure in statistics.items()
            if isinstance(measure, Measure) and name in observed
        },
    }
    return tabulate_predictions(
        pd.concat(observed.values()), simulated, list(user_statistics), settings, notices
    )


@dataclass(frozen=True)
class _SimulationJob:
    source: ObservedStudyGenerator
    statistics: Mapping[str, Statistic]
    observed: Mapping[str, "pd.Series[float]"]
    labels: pd.DataFrame
    seed: int

    def __call__(self, _: None, runs: Sequence[int]) -> list[Any]:
        return [list(self._simulate(run)) for run in runs]

    def _simulate(self, run: int) -> Iterator[float]:
        trials = self.source.simulate_study(shared.create_rng(self.seed, run))[0].select_scored()
        for name, observed in self.observed.items():
            try:
                values = compute_statistic(name, self.statistics[name], trials, self.labels)
                yield from values.reindex(observed.index)
            except DataError:  # as when everybody always repeats
                yield from [np.nan] * len(observed)
