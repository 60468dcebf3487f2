"""Simulates a model's rule on a task."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from trialwise.core.arrays import Floats
from trialwise.core.display import Displayable
from trialwise.core.errors import RuleError, TrialwiseError, format_list
from trialwise.core.version import __version__
from trialwise.data.options import ReadingSettings
from trialwise.data.raw_table import MAX_ROW_COUNT, RawTable, format_cell
from trialwise.data.task_spec import Task
from trialwise.data.trials import HISTORY_PREFIX, Trials
from trialwise.data.validation import build_trials
from trialwise.execution.threads import resolve_seed
from trialwise.execution.user_code import get_source_file, report_user_errors
from trialwise.modeling.binding import BoundModel
from trialwise.modeling.input_values import get_input_values
from trialwise.modeling.inputs import AskedInput
from trialwise.modeling.model import Model
from trialwise.modeling.recorder import Mode
from trialwise.modeling.trial import DEFAULT_OUTCOME_RANGE
from trialwise.models import get_model
from trialwise.simulation.participants import Distributions, draw_participants
from trialwise.storage.writers import save_results
from trialwise.tasks.lookup import describe_task, get_kind, get_task

FORMAT_VERSION = 1


@dataclass(frozen=True, eq=False, repr=False)
class Simulation(Displayable):
    """`parameters` holds each participant's true values, in natural units."""

    trials: Trials
    parameters: pd.DataFrame
    settings: dict[str, object]

    def format_heading(self) -> str:
        return f"{self.trials!r} simulated by {self.settings['model']}"

    def get_display_tables(self) -> dict[str, pd.DataFrame]:
        return {"parameters": self.parameters}

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write `trials.csv`, `parameters.csv` and `simulation.json`."""
        tables = {
            "trials": self.trials.table.drop(columns="scored"),
            "parameters": self.parameters.reset_index(),
        }
        record = {"trialwise_format": FORMAT_VERSION, **self.settings}
        save_results(Path(folder), tables, {}, {"simulation": record})


def simulate(
    task: str | Task,
    model: str | Model,
    participants: int = 30,
    parameters: pd.DataFrame | Distributions | None = None,
    *,
    seed: int | None = None,
) -> Simulation:
    """Simulate participants on a task, with each choice conditional on their earlier ones.

    `parameters` is a table with a row per participant, which then sets their number, or a mapping.
    A mapping gives a name one constant value, (typical value, SD on the link scale), or a
    distribution in natural units, such as "beta(2, 2)". Names that it leaves out vary around the
    model's own typical values.
    """
    task, model, seed = get_task(task), get_model(model), resolve_seed(seed)
    model = model if parameters is None else model.free_if_listed(parameters)
    parameter_rng, schedule_rng, response_rng = np.random.default_rng(seed).spawn(3)
    if isinstance(parameters, pd.DataFrame):
        true_parameters = (
            parameters.set_index("participant") if "participant" in parameters else parameters
        )
    else:
        true_parameters = draw_participants(model, participants, parameters or {}, parameter_rng)
    ids = pd.Index([format_cell(name) for name in true_parameters.index], name="participant")
    if ids.has_duplicates or ids.empty:
        raise TrialwiseError("The parameter table needs exactly one row for each participant.")
    values = model.extract_values(true_parameters)

    trials = create_blank_trials(task, ids, schedule_rng)
    return Simulation(
        simulate_responses(model, trials, values, response_rng, task),
        pd.DataFrame(values, ids, list(model.parameters)),
        {
            "trialwise": __version__,
            "task": describe_task(task),
            "model": model.name,
            "fixed": model.fixed,
            "outcome_scale": trials.outcome_scale,
            "seed": seed,
        },
    )


def simulate_responses(
    model: Model,
    trials: Trials,
    values: Floats,
    rng: np.random.Generator,
    task: Task | None = None,
    *,
    one_step_ahead: bool = False,
) -> Trials:
    """The same trials with new responses, given `values` [participant, parameter].

    `task` supplies any `simulate_trial`. With `one_step_ahead`, the state follows the recorded
    responses, which stay available through `Trials.get_history`.
    """
    mode: Mode = "one_step_ahead" if one_step_ahead else "simulate"
    bound = BoundModel(model, trials, linked=False, mode=mode, task=task)
    kind, table, outputs = bound.trials.kind, bound.trials.table, bound.trace.simulated_columns
    kernel = bound.compile_trial_outputs(outputs.values(), rng)
    columns: dict[str, Any] = dict(zip(outputs, kernel.compute_trial_outputs(values), strict=True))
    if any(np.isnan(columns[name]).any() for name in kind.responses):
        raise RuleError(f"Model {model.name} gives response probabilities that are not numbers.")
    for name in bound.trace.observations.keys() - set(kind.responses):
        is_asked = get_input_values(bound.trials, AskedInput(name))[0] > 0
        if np.isnan(columns[name][is_asked]).any():
            raise RuleError(
                f"Model {model.name} draws a {name} that is not a number. An absent response is "
                "NaN, so store it as tw.where(value == value, value, previous)."
            )
    if one_step_ahead:
        columns |= {HISTORY_PREFIX + name: table[name] for name in bound.trace.observations}
    unpredicted = dict.fromkeys(kind.measurements, np.nan)
    return replace(bound.trials, table=table.assign(**(unpredicted | columns)))


def _create_schedule(task: Task, participant_count: int, rng: np.random.Generator) -> pd.DataFrame:
    """A task's schedule, if it has the form that `Task` describes."""
    kind, name = get_kind(task.kind), type(task).__name__
    with report_user_errors(get_source_file(task.schedule), f"The schedule of {name}"):
        schedule = task.schedule(participant_count, rng)
    required = ["participant"]
    if not is_adaptive(task):
        required += [column for column in kind.required_columns if column in kind.inputs]
        required += kind.get_scheduled_columns(2) * (
            kind.simulate_trial is None or kind.state_count > 0
        )
    if not isinstance(schedule, pd.DataFrame) or not set(required) <= set(schedule):
        raise TrialwiseError(
            f"The schedule of {name} must be a DataFrame with {format_list(required)}."
        )
    if set(schedule["participant"].unique()) != set(range(participant_count)):
        raise TrialwiseError(
            f"The schedule of {name} must have trials for every participant, numbered from 0."
        )
    return schedule


def is_adaptive(task: Task | None) -> bool:
    return getattr(task, "simulate_trial", None) is not None


def create_blank_trials(task: Task, ids: pd.Index, rng: np.random.Generator) -> Trials:
    """The task's schedule, as trials without responses."""
    kind = get_kind(task.kind)
    if len(_create_schedule(task, 1, rng.spawn(1)[0])) * len(ids) > MAX_ROW_COUNT:
        raise TrialwiseError(f"The simulation would exceed the limit of {MAX_ROW_COUNT:,} trials.")
    schedule = _create_schedule(task, len(ids), rng)
    option_count = kind.option_count or getattr(task, "option_count", 2)
    while kind.outcome and kind.get_scheduled_columns(option_count + 1)[-1] in schedule:
        option_count += 1
    empty_columns = {name: np.nan for name in kind.required_columns if name not in schedule}
    empty_columns |= dict.fromkeys(kind.recorded_columns, np.nan)
    participant = pd.Categorical.from_codes(schedule["participant"].to_numpy(int), ids)
    table = schedule.assign(participant=participant, **empty_columns)
    raw = RawTable.from_cells(table, "the task's schedule", range(len(table)))
    has_feedback = (
        raw.read_numbers("no_feedback") != 1
        if "no_feedback" in table
        else np.ones(len(table), bool)
    )
    scheduled = table.columns.intersection(kind.get_scheduled_columns(option_count))
    outcome_range = getattr(task, "outcome_range", DEFAULT_OUTCOME_RANGE)
    max_magnitude = 0.0 if len(scheduled) else float(np.abs(outcome_range).max())
    for name in scheduled:
        outcomes = raw.read_numbers(name, has_feedback)
        raw.reject_rows(
            np.isnan(outcomes) & has_feedback, name, "Give an outcome, or 1 in no_feedback."
        )
        max_magnitude = max(max_magnitude, float(np.abs(outcomes[has_feedback]).max(initial=0)))
    constants = {name: getattr(task, name) for name in kind.constants if hasattr(task, name)}
    reading = ReadingSettings(
        options=option_count, outcome_scale=max_magnitude or 1.0, constants=constants
    )
    return build_trials(raw, kind, reading)
