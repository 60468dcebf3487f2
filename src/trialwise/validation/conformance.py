"""Conformance checks for models and tasks, whether built in or a user's own."""

import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from trialwise.behaviour.measures import evaluate_measure
from trialwise.compiler import graph
from trialwise.compiler.instructions import DOUBLE, SINGLE
from trialwise.core.arrays import Floats
from trialwise.core.display import Displayable
from trialwise.core.errors import ConvergenceWarning, DataError, TrialwiseError, require_count
from trialwise.data.task_spec import Task, TaskSpec
from trialwise.inference.fitting import fit
from trialwise.inference.likelihood import LikelihoodEvaluator
from trialwise.modeling.binding import BoundModel
from trialwise.modeling.inputs import ColumnInput
from trialwise.modeling.model import Model
from trialwise.models import get_model
from trialwise.simulation.observed_schedule import ObservedSchedule
from trialwise.simulation.participants import create_participant_ids
from trialwise.simulation.simulator import Simulation, create_blank_trials, simulate
from trialwise.tasks import KINDS
from trialwise.tasks.lookup import create_default_task, describe_task, get_kind, get_task
from trialwise.tasks.reading import read_trials

_PARTICIPANT_COUNT = 40
_SCORE_TEST_PARTICIPANT_COUNT = 1000
_FINITE_DIFFERENCE_STEP = 1e-6
_MAX_Z = 4.5  # standard errors
_PROBE_COLUMN = "density probe"


class _Check(NamedTuple):
    """It passes if `error` is at most `tolerance`. `cause` explains a failure."""

    check: str
    error: float
    tolerance: float
    cause: str


@dataclass(frozen=True, eq=False, repr=False)
class Conformance(Displayable):
    """checks    a row for each check, with its error and tolerance
    recovery  a row for each parameter, from one simulated study; it is not required to be good
    """

    subject: str
    checks: pd.DataFrame
    recovery: pd.DataFrame

    def format_heading(self) -> str:
        return f"{self.subject} passed {len(self.checks)} checks"

    def get_display_tables(self) -> dict[str, pd.DataFrame]:
        return {"checks": self.checks, "recovery": self.recovery}


def check_model(
    model: str | Model, task: str | Task | None = None, *, recovery: bool = True, seed: int = 1
) -> Conformance:
    """Test a model on data that it simulates, and raise `TrialwiseError` if a check fails.

    The gradient must match finite differences, float32 must match float64, simulated responses
    must follow the likelihood, and each density must integrate to 1.

    task      to simulate (default: the model's own)
    recovery  False skips the fit whose recovery of the parameters is reported
    """
    require_count("seed", seed, 0, 2**62)
    model = get_model(model)
    task = get_task(task or model.task)
    study = simulate(task, model, _PARTICIPANT_COUNT, seed=seed)
    checks = [*_check_numerics(model, study), *_check_simulation(model, task, seed + 1)]
    subject = f"Model {model.name}"
    table = _require_passed(subject, checks)
    return Conformance(
        subject, table, _measure_recovery(model, study) if recovery else pd.DataFrame()
    )


def check_task(
    task: str | Task | TaskSpec, model: str | Model | None = None, *, seed: int = 1
) -> Conformance:
    """Test a task, or a kind's default task, and raise `TrialwiseError` if a check fails.

    Its schedule must be valid and depend on the seed alone. A model must be able to play it, its
    saved trials must read back unchanged, and the kind's measures must work on them.

    model  to play it (default: the first that its kind lists); without one, only the schedule is
           checked
    """
    require_count("seed", seed, 0, 2**62)
    if isinstance(task, TaskSpec) or (isinstance(task, str) and task in KINDS):
        task = get_task(create_default_task(get_kind(task)) or getattr(model, "task", None))
    task = get_task(task)
    ids, kind = create_participant_ids(_PARTICIPANT_COUNT), get_kind(task.kind)
    first, second = (create_blank_trials(task, ids, np.random.default_rng(seed)) for _ in range(2))
    cause = "the schedule must draw all its random numbers from its argument rng"
    checks = [_Check("reproducible schedule", 1 - first.table.equals(second.table), 0, cause)]
    if model := model or next(iter(kind.models), None):
        checks += _check_round_trip(get_model(model), task, seed)
        checks += _check_simulation(get_model(model), task, seed + 1)
    subject = f"Task {describe_task(task)}"
    return Conformance(subject, _require_passed(subject, checks), pd.DataFrame())


def _require_passed(subject: str, checks: list[_Check]) -> pd.DataFrame:
    if failures := [c for c in checks if not c.error <= c.tolerance]:
        lines = (
            f"  {c.check}: the error is {c.error:.3g}, and the limit {c.tolerance:g}; {c.cause}."
            for c in failures
        )
        raise TrialwiseError("\n".join([f"{subject} failed {len(failures)} check(s):", *lines]))
    return pd.DataFrame(checks).drop(columns="cause")


def _compute_relative_error(actual: Floats, expected: Floats, scale: Floats) -> float:
    return float(np.max(np.abs(actual - expected) / np.maximum(scale, 1)))


def _get_link_values(model: Model, study: Simulation) -> Floats:
    links = {name: parameter.link for name, parameter in model.parameters.items()}
    return np.column_stack([x.forward(x.clip(study.parameters[n])) for n, x in links.items()])


def _check_numerics(model: Model, study: Simulation) -> Iterator[_Check]:
    bound, values = BoundModel(model, study.trials, linked=True), _get_link_values(model, study)
    kernel, replay = (
        bound.compile_likelihood(DOUBLE, gradient=True),
        LikelihoodEvaluator(model, study.trials),
    )
    exact = kernel.compute_totals(values)
    if not np.isfinite(exact).all():
        replay.raise_nonfinite_error(model.to_natural_scale(values))
    scale = np.abs(exact).max(axis=1, keepdims=True)
    steps = _FINITE_DIFFERENCE_STEP * np.eye(values.shape[1])
    differences = [
        (kernel.compute_totals(values + h) - kernel.compute_totals(values - h))[:, 0] for h in steps
    ]
    expected = np.column_stack(differences) / (2 * _FINITE_DIFFERENCE_STEP)
    yield _Check(
        "gradient against finite differences",
        _compute_relative_error(exact[:, 1:], expected, np.abs(expected) + 0.01 * scale),
        1e-4,
        "look for a jump in the likelihood, or a wrong analytic partial derivative",
    )
    yield _Check(
        "float32 against float64",
        _compute_relative_error(
            bound.compile_likelihood(SINGLE, gradient=True).compute_totals(values), exact, scale
        ),
        1e-3,
        "look for a difference of nearly equal numbers, or for overflow",
    )
    yield _Check(
        "trials sum to the total",
        _compute_relative_error(
            replay.compute_log_likelihoods(model.to_natural_scale(values)), exact[:, 0], scale[:, 0]
        ),
        1e-9,
        "the trial-wise and the summed log-likelihoods differ",
    )


def _check_simulation(model: Model, task: Task, seed: int) -> Iterator[_Check]:
    """The score test: the expected gradient at the true parameters is 0 if the two agree."""
    study = simulate(task, model, _SCORE_TEST_PARTICIPANT_COUNT, seed=seed)
    kernel = BoundModel(model, study.trials, linked=True).compile_likelihood(DOUBLE, gradient=True)
    scores = kernel.compute_totals(_get_link_values(model, study))[:, 1:]
    norms = np.linalg.norm(scores, axis=0)
    for name, z in zip(model.parameters, scores.sum(axis=0) / (norms + (norms == 0)), strict=True):
        yield _Check(
            f"simulation against the likelihood, for {name}",
            abs(z),
            _MAX_Z,
            "a distribution's sample and log_density must describe the same distribution",
        )
    yield from _check_normalisation(model, study, seed)


def _check_normalisation(model: Model, study: Simulation, seed: int) -> Iterator[_Check]:
    """The density's mass on an interval, by Monte Carlo, must be the share of responses in it.

    The score test cannot detect a missing constant or Jacobian, which would decide a comparison.
    """
    trials, rng = study.trials, np.random.default_rng(seed)
    probe = graph.create_symbol(ColumnInput(_PROBE_COLUMN, 0))
    for name, observation in BoundModel(model, trials, linked=False).trace.observations.items():
        responses, distribution = trials.table[name], observation.distribution
        width: float = distribution.support.category_count
        if width:
            points, is_inside = np.floor(rng.uniform(0, width, len(trials))), responses.notna()
        else:
            low, high = responses.quantile([0.25, 0.75])
            points, width = rng.uniform(low, high, len(trials)), high - low
            is_inside = responses.between(low, high)
        probed = replace(trials, table=trials.table.assign(**{_PROBE_COLUMN: points}))
        log_density = distribution.build_log_density(probe).value
        kernel = BoundModel(model, probed, linked=False).compile_trial_outputs([log_density])
        mass = width * np.exp(kernel.compute_trial_outputs(study.parameters.to_numpy())[0])
        errors = (mass - is_inside)[responses.notna()].to_numpy()
        yield _Check(
            f"the density of {name} integrates to 1",
            abs(errors.sum()) / max(float(np.linalg.norm(errors)), 1e-6),
            _MAX_Z,
            "log_density needs its constant terms, and the Jacobian of any transform",
        )


def _check_round_trip(model: Model, task: Task, seed: int) -> Iterator[_Check]:
    study = simulate(task, model, _PARTICIPANT_COUNT, seed=seed)
    trials, values = study.trials, study.parameters.to_numpy()
    with tempfile.TemporaryDirectory() as directory:
        study.save(directory)
        loaded = read_trials(
            Path(directory, "trials.csv"),
            kind=trials.kind,
            constants=trials.constants,
            outcome_scale=trials.outcome_scale,
            options=trials.options or None,
        )
    expected, actual = (
        LikelihoodEvaluator(model, table).compute_log_likelihoods(values)
        for table in (trials, loaded)
    )
    yield _Check(
        "saved trials give the same likelihood",
        _compute_relative_error(actual, expected, np.abs(expected)),
        1e-9,
        "the kind's prepare or validate changes simulated trials",
    )
    ObservedSchedule(loaded, None, allow_one_step_ahead=True).draw(np.random.default_rng(seed))
    usable_count = 0
    for measure in trials.kind.measures:
        try:
            usable_count += len(evaluate_measure(loaded, measure)) > 0
        except DataError:
            continue  # a measure need not apply to every task of its kind
    cause = "none of the kind's measures gives a value"
    yield _Check("measures", bool(trials.kind.measures) and not usable_count, 0, cause)


def _measure_recovery(model: Model, study: Simulation) -> pd.DataFrame:
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        result = fit(study.trials, model, bayes_factors=False, draws=250, max_iterations=2000)
    truth = _get_link_values(model, study)
    estimates = _get_link_values(model, replace(study, parameters=result.participants))
    table = pd.DataFrame({"parameter": list(model.parameters)})
    return table.assign(
        correlation=pd.DataFrame(truth).corrwith(pd.DataFrame(estimates)),
        bias=(estimates - truth).mean(axis=0),
        converged=result.converged,
    )
