"""Simulated studies with a known effect on one parameter."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from trialwise.core.arrays import Floats
from trialwise.data.task_spec import Task
from trialwise.data.trials import Trials
from trialwise.modeling.model import Model
from trialwise.modeling.splits import Split
from trialwise.simulation.participants import Distributions, draw_participants
from trialwise.simulation.simulator import create_blank_trials, simulate_responses

DESIGNS = {"groups": "group", "within": "visit", "correlation": "score"}  # and their predictors


@dataclass(frozen=True)
class _TwoVisitTask:
    """A task that is run at two visits, with state reset between them."""

    task: Task

    def __getattr__(self, name: str) -> Any:
        """The task's kind, constants and simulator."""
        if name == "task":  # while unpickling
            raise AttributeError(name)
        return getattr(self.task, name)

    def schedule(self, participants: int, rng: np.random.Generator) -> pd.DataFrame:
        visits = [self.task.schedule(participants, rng).assign(visit=visit) for visit in (1, 2)]
        combined = pd.concat(visits, ignore_index=True)
        return combined.assign(
            session=combined.groupby(
                list(combined.columns.intersection(["visit", "session"]))[::-1], sort=False
            ).ngroup()
            + 1
        )


@dataclass(frozen=True)
class EffectStudyGenerator:
    """`mean`, `sd` and a difference `effect` are on the link scale of `parameter`."""

    task: Task
    model: Model
    participants: int
    other_distributions: Distributions
    design: str
    parameter: str
    mean: float
    sd: float
    effect: float
    reliability: float

    def describe(self) -> str:
        inverse = self.model.parameters[self.parameter].link.inverse
        first, second = inverse(np.array([self.mean, self.mean + self.effect]))
        sd_text = f"an SD between people of {self.sd:g} on the link scale"
        if self.design == "correlation":
            typical_text = f"The typical {self.parameter} is {first:.3g}"
            return f"{typical_text}, with {sd_text}, and r = {self.effect:g}."
        reliability_text = f" Its two values correlate {self.reliability:g}." * (
            self.design == "within"
        )
        return (
            f"The typical {self.parameter} goes from {first:.3g} to {second:.3g}: a difference of "
            f"{self.effect:.3g}, against {sd_text}.{reliability_text}"
        )

    def simulate_study(self, rng: np.random.Generator) -> tuple[Trials, Floats]:
        participant_count, name = (
            self.participants * (1 + (self.design == "groups")),
            self.parameter,
        )
        true_parameters, (first, second) = (
            draw_participants(self.model, participant_count, self.other_distributions, rng),
            rng.standard_normal((2, participant_count)),
        )
        inverse, model, task = self.model.parameters[name].link.inverse, self.model, self.task
        covariates = pd.DataFrame(index=true_parameters.index)
        true_parameters[name] = inverse(self.mean + self.sd * first)
        if self.design == "groups":
            covariates["group"] = np.arange(participant_count) % 2
            true_parameters[name] = inverse(
                self.mean + self.sd * first + self.effect * covariates["group"].to_numpy()
            )
        elif self.design == "correlation":
            covariates["score"] = _correlate_normals(first, second, self.effect)
        else:
            second_visit = inverse(
                self.mean
                + self.effect
                + self.sd * _correlate_normals(first, second, self.reliability)
            )
            true_parameters[f"{name}[1]"], true_parameters[f"{name}[2]"] = (
                true_parameters[name],
                second_visit,
            )
            model, task = (
                replace(model, splits={name: Split(("visit",), (("1",), ("2",)))}),
                _TwoVisitTask(task),
            )
        values = model.extract_values(true_parameters)
        return simulate_responses(
            model,
            replace(create_blank_trials(task, true_parameters.index, rng), participants=covariates),
            values,
            rng,
            task,
        ), values


def _correlate_normals(first: Floats, noise: Floats, r: float) -> Floats:
    return r * first + math.sqrt(1 - r**2) * noise
