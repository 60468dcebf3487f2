"""A bandit with any number of arms, whose payoffs drift."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd

from trialwise.core.errors import require_count
from trialwise.data.task_spec import MAX_OPTION_COUNT
from trialwise.tasks.schedules import (
    draw_reflecting_walks,
    require_probability,
    require_random_walk,
)


@dataclass(frozen=True)
class Drifting:
    """Each arm's mean takes normal steps of SD `drift`, and reflects at `low` and `high`.

    Outcomes are 1 or 0 or, if `noise` is given, normal around the mean with that SD. Every session
    has new walks.
    """

    kind: ClassVar[str] = "bandit"
    arms: int = 4
    sessions: int = 1
    trials: int = 200
    low: float = 0.1
    high: float = 0.9
    drift: float = 0.05
    noise: float | None = None

    def __post_init__(self) -> None:
        require_count("arms", self.arms, 2, MAX_OPTION_COUNT)
        require_count("sessions", self.sessions, 1, 1000)
        require_count("trials", self.trials, 1, 1_000_000)
        require_random_walk(self.low, self.high, self.drift)
        if self.noise is not None:
            require_probability("noise", self.noise, "is an SD on the scale of the means")

    def schedule(self, participants: int, rng: np.random.Generator) -> pd.DataFrame:
        shape = (participants * self.sessions, self.trials, self.arms)
        walks = draw_reflecting_walks(rng, shape, self.low, self.high, self.drift)
        means = walks.reshape(-1, self.arms).T
        outcomes = rng.binomial(1, means) if self.noise is None else rng.normal(means, self.noise)
        participant, session, trial = np.indices((participants, self.sessions, self.trials))
        return pd.DataFrame(
            {
                "participant": participant.ravel(),
                "session": session.ravel() + 1,
                "trial": trial.ravel() + 1,
                "better": means.argmax(axis=0) + 1,
                **{f"mean{k + 1}": values for k, values in enumerate(means)},
                **{f"outcome{k + 1}": values for k, values in enumerate(outcomes)},
            }
        )
