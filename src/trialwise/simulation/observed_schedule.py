"""Converts a real study's trials to a schedule for free simulation.

Simulated choices differ from the observed ones, so every option needs an outcome.
"""

from dataclasses import replace

import numpy as np
import pandas as pd

from trialwise.core.arrays import Floats, Ints
from trialwise.core.errors import DataError, format_list
from trialwise.core.option_syntax import format_option, get_syntax
from trialwise.data.column_names import LABEL_COLUMNS
from trialwise.data.ordering import compute_group_ids
from trialwise.data.stimuli import get_display_ids
from trialwise.data.task_spec import Task
from trialwise.data.trials import Trials
from trialwise.modeling.input_values import get_input_values, get_outcomes
from trialwise.modeling.inputs import ColumnInput
from trialwise.simulation.participants import create_participant_ids
from trialwise.simulation.simulator import create_blank_trials, is_adaptive
from trialwise.tasks.lookup import get_task
from trialwise.tasks.measures.accuracy import find_reversals


class ObservedSchedule:
    """`trials` are the complete ones. A missed trial updates no state, so it is dropped.

    `outcome_source` describes the source of simulated outcomes. If there is none, and
    `allow_one_step_ahead`, responses must be predicted from the observed history.
    """

    def __init__(
        self, trials: Trials, task: str | Task | None, *, allow_one_step_ahead: bool = False
    ) -> None:
        is_complete = trials.table[trials.kind.responses[-1]].notna().to_numpy()
        if not is_complete.any():
            raise DataError("No trial is complete, so there is no schedule to simulate.")
        self.trials = trials = replace(trials.take_rows(is_complete), subset_of=None)
        self.task, table, kind = None if task is None else get_task(task), trials.table, trials.kind
        self.outcome_columns = kind.get_scheduled_columns(trials.options)
        self.probability_columns = kind.get_scheduled_columns(
            trials.options, kind.probability_prefix
        )
        self.is_one_step_ahead, self.is_approximate = False, False
        if self.task is not None:
            if not (kind.outcome or is_adaptive(self.task)):
                raise DataError(
                    f"{kind.name} trials have no outcomes for a task to supply, and the real "
                    f"offers are used as they are. Leave out {format_option('task')}."
                )
            self.outcome_source = f"the task {type(self.task).__name__}"
            self.outcome_source += ", which also replaces the real offers" * is_adaptive(self.task)
            self._generate_outcomes = self._draw_from_task
        elif set(self.outcome_columns) <= set(table) or _has_forgone(trials):
            self.outcome_source = "the outcomes in the file" * bool(self.outcome_columns)
            self._generate_outcomes = self._get_recorded_outcomes
        elif kind.probability_prefix and set(self.probability_columns) <= set(table):
            self.outcome_source = "the file's reward probabilities"
            self._generate_outcomes = self._draw_from_probabilities
        elif kind.create_stand_in:
            self.task, self.is_approximate = kind.create_stand_in(trials), True
            first, *_, last = self.probability_columns
            self.outcome_source = f"the standard task, since the file has no {first} to {last}"
            self._generate_outcomes = self._draw_from_task
        elif "better" in table and len(kind.choices) == 1:
            self.outcome_source = (
                "those that people got from the better and from the other options of each "
                "condition, since the file has no schedule. That assumes fixed chances"
            )
            self._generate_outcomes, self.is_approximate = self._resample_outcomes, True
        elif kind.simulate_trial:
            self.outcome_source, self._generate_outcomes = "the kind's simulator", lambda rng: {}
        elif allow_one_step_ahead:
            self.outcome_source, self.is_one_step_ahead = "", True
        else:
            raise DataError(
                "Simulation needs every option's outcome, and the trials do not say what the "
                "unchosen ones would have given. Add the columns "
                f"{format_list(self.outcome_columns)}, forgone or better; or name the task with "
                f"{format_option('task')}."
            )

    def draw(self, rng: np.random.Generator) -> Trials:
        trials, table, kind = self.trials, self.trials.table, self.trials.kind
        if self.is_one_step_ahead:
            return trials
        added: dict[str, Floats] = self._generate_outcomes(rng)
        added |= kind.complete_schedule(trials, rng) if kind.complete_schedule else {}
        if "choice_side" in table and table["choice_side"].nunique() == 2:
            added["side1"] = get_input_values(trials, ColumnInput("side1", 0))[0]
        # Drop columns that depend on the observed choices, which a model could otherwise read.
        rt_columns = [name for name in kind.rt_columns.values() if name not in kind.measurements]
        added |= {
            f"{n}_asked": np.asarray(table[n].notna(), np.float64) for n in rt_columns if n in table
        }
        retained = table.drop(columns=["choice_side", "forgone", *rt_columns], errors="ignore")
        if self.task is not None and "better" not in added:
            retained = retained.drop(columns="better", errors="ignore")
        return replace(trials, table=retained.assign(**added))

    def _get_recorded_outcomes(self, rng: np.random.Generator) -> dict[str, Floats]:
        return {name: get_outcomes(self.trials, name) for name in self.outcome_columns}

    def _draw_from_probabilities(self, rng: np.random.Generator) -> dict[str, Floats]:
        trials, columns = self.trials, {}
        worst, best = self._get_binary_outcomes()
        for name, column in zip(self.outcome_columns, self.probability_columns, strict=True):
            probability = trials.raw.read_numbers(column)
            trials.raw.reject_rows(
                ~((probability >= 0) & (probability <= 1)),
                column,
                "Give a probability from 0 to 1.",
            )
            columns[name] = np.where(rng.random(len(probability)) < probability, best, worst)
        return columns

    def _get_binary_outcomes(self) -> Floats:
        values = np.unique(self.trials.table[self.trials.kind.outcome].dropna())
        if len(values) != 2:
            raise DataError(
                "Reward probabilities require an outcome with exactly two values. "
                f"Add the columns {format_list(self.outcome_columns)}, "
                f"or name the task with {format_option('task')}."
            )
        return values

    def _resample_outcomes(self, rng: np.random.Generator) -> dict[str, Floats]:
        table, kind = self.trials.table, self.trials.kind
        outcome, better = table[kind.outcome].to_numpy(), table["better"].fillna(0).to_numpy()
        context_keys = [
            compute_group_ids(table, ["condition"]),
            get_display_ids(table, kind),
            better > 0,
        ]
        context = pd.Series(outcome).groupby(context_keys).ngroup().to_numpy()
        has_feedback, chose_better = ~np.isnan(outcome), table[kind.choices[0]].to_numpy() == better
        columns = {name: np.full(len(table), np.nan) for name in self.outcome_columns}
        for context_id in np.unique(context[has_feedback]):
            is_in_context = has_feedback & (context == context_id)
            for is_better in np.unique([False, better[is_in_context][0] > 0]):
                if not len(
                    observed_outcomes := outcome[is_in_context & (chose_better == is_better)]
                ):
                    raise DataError(
                        f"{self.trials.raw.format_location(int(is_in_context.argmax()))}: nobody "
                        f"chose the {'better' if is_better else 'worse'} option of this "
                        "condition, so its outcomes are unknown. Name the task with "
                        f"{format_option('task')}."
                    )
                for option, name in enumerate(self.outcome_columns, start=1):
                    rows = is_in_context & ((better == option) == is_better)
                    columns[name][rows] = rng.choice(observed_outcomes, rows.sum())
        return columns

    def _draw_from_task(self, rng: np.random.Generator) -> dict[str, Floats]:
        """Match each observed sequence to one of the task's, by condition and position."""
        assert self.task is not None
        trials, sequence = self.trials, self.trials.get_sequence_ids()
        simulated = create_blank_trials(
            self.task, create_participant_ids(int(sequence.max()) + 1), rng
        )
        _require_same_design(trials, simulated)
        keys = pd.DataFrame(
            {
                "person": simulated.participant_index,
                "condition": _get_conditions(simulated),
                "at": simulated.position,
            }
        )
        first = keys.drop_duplicates()
        requested_keys = [sequence, self._match_conditions(simulated), trials.position]
        rows: Ints = pd.MultiIndex.from_frame(first).get_indexer(
            pd.MultiIndex.from_arrays(requested_keys)
        )
        if (rows < 0).any():
            raise DataError("The task has too few trials for some condition of these data.")
        table = simulated.table.iloc[first.index[rows]]
        if not self.outcome_columns or is_adaptive(self.task):
            labels = [*LABEL_COLUMNS, "trial", "scored", *trials.kind.recorded_columns]
            return {name: table[name].to_numpy() for name in table.columns if name not in labels}
        outcomes = table[self.outcome_columns].to_numpy(float) / simulated.outcome_scale
        if trials.kind.state_count and set(np.unique(outcomes)) <= {0, 1}:
            outcomes = self._get_binary_outcomes()[outcomes.astype(int)]
        else:
            outcomes = outcomes * self._compute_scale_factors(outcomes)[:, None]
        columns = dict(zip(self.outcome_columns, outcomes.T, strict=True))
        return columns | ({"better": table["better"].to_numpy(float)} if "better" in table else {})

    def _match_conditions(self, simulated: Trials) -> "np.typing.NDArray[np.str_]":
        observed, available = _get_conditions(self.trials), np.unique(_get_conditions(simulated))
        if set(observed) <= set(available):
            return observed
        if len(available) > 1:
            example = _format_task_setting("conditions", [available[-1]])
            raise DataError(
                f"The task's conditions are {format_list(available)}, but the data's are "
                f"{format_list(np.unique(observed)) or 'unnamed'}. "
                f"Give the task one condition, as in {example}."
            )
        return np.full(len(observed), available[0])

    def _compute_scale_factors(self, scheduled: Floats) -> Floats:
        """Per-trial factors that rescale `scheduled` to the observed outcomes of each condition."""
        table = self.trials.table
        condition = compute_group_ids(table, ["condition"])
        outcomes = pd.DataFrame(
            {"real": table[self.trials.kind.outcome], "task": scheduled.mean(axis=1)}
        )
        means = outcomes.groupby(condition).mean()
        if (means["real"] * means["task"] < 0).any():
            raise DataError("The task gives gains where the data have losses, or the reverse.")
        max_magnitude = pd.Series(np.abs(scheduled).max(axis=1)).groupby(condition).transform("max")
        return (
            outcomes["real"].abs().groupby(condition).transform("max") / max_magnitude
        ).to_numpy(float)


def _format_task_setting(name: str, value: object) -> str:
    is_command = get_syntax() == "command"
    return format_option("set", {name: value}) if is_command else format_option(name, value)


def _has_forgone(trials: Trials) -> bool:
    """On every trial with feedback, since some designs show it only in some conditions."""
    table = trials.table
    if "forgone" not in table or len(trials.kind.choices) != 1 or trials.options != 2:
        return False
    return bool(table["forgone"][table[trials.kind.outcome].notna()].notna().all())


def _require_same_design(observed: Trials, simulated: Trials) -> None:
    """A task that differs from the observed design would make the true model misfit."""
    if (simulated.kind, simulated.options) != (observed.kind, observed.options):
        raise DataError(
            f"That task is not a {observed.kind.name} one with {observed.options} options."
        )
    if any("stimulus1" in trials.table for trials in (observed, simulated)):
        raise DataError("A task's stimuli cannot be matched to the file's. Give `better` instead.")
    for name, value in observed.constants.items():
        is_inferred = callable(observed.kind.constants[name].default)
        if simulated.constants[name] != value and not is_inferred:
            raise DataError(
                f"The task's {name} is {simulated.constants[name]:g}, but the data were read with "
                f"{value:g}. Make them agree."
            )
    observed_length, scheduled_length = observed.position.max(), simulated.position.max()
    if not observed_length <= scheduled_length <= 1.1 * observed_length:
        raise DataError(
            f"The task has {scheduled_length} trials in a sequence, but these data have "
            f"{observed_length}. Make them agree, as in "
            f"{_format_task_setting('trials', observed_length)}."
        )
    if all("better" in trials.table for trials in (observed, simulated)):
        has_reversals = [bool(find_reversals(trials).any()) for trials in (observed, simulated)]
        if has_reversals[0] != has_reversals[1]:
            with_reversals, without_reversals = (
                ("data", "task") if has_reversals[0] else ("task", "data")
            )
            raise DataError(
                f"The better option changes in the {with_reversals}, but never in the "
                f"{without_reversals}."
            )


def _get_conditions(trials: Trials) -> "np.typing.NDArray[np.str_]":
    if "condition" not in trials.table:
        return np.full(len(trials), "")
    return trials.table["condition"].str.casefold().to_numpy(str)
