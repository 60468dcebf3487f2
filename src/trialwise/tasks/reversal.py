"""The reward and avoidance task of Suzuki et al. 2023 (PLoS Biology)."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd

from trialwise.core.errors import TrialwiseError, format_unknown, require_count
from trialwise.tasks.schedules import draw_interleaved_pairs, require_probability

OUTCOMES = {"reward": 1, "avoidance": -1, "neutral": 1}


@dataclass(frozen=True)
class Reversal:
    """Interleaved pairs, in each of which the likelier outcome changes stimulus once a session.

    `trials` counts one pair's trials in one session. The reversal comes on a trial drawn
    uniformly from `reversal_window`, by default the middle third: 10 to 20 of 30. The stimuli take
    random sides.
    """

    kind: ClassVar[str] = "bandit"
    # The generating distributions of the paper's recovery study.
    recovery_distributions: ClassVar[dict[str, str]] = {
        **dict.fromkeys(["alpha", "alpha_pos", "alpha_neg"], "beta(1, 1)"),
        "beta": "normal(3.5, 0.5)",
        "gamma": "normal(0.4, 0.2)",
    }
    sessions: int = 2
    trials: int = 30
    conditions: tuple[str, ...] = tuple(OUTCOMES)
    high: float = 0.7
    low: float = 0.3
    reversal_window: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        require_count("sessions", self.sessions, 1, 1000)
        require_count("trials", self.trials, 1, 1_000_000)
        require_probability("high", self.high)
        require_probability("low", self.low)
        if self.high < self.low:
            raise TrialwiseError(f"high ({self.high}) must be at least low ({self.low}).")
        for name in self.conditions:
            if name not in OUTCOMES:
                raise TrialwiseError(format_unknown("condition", name, OUTCOMES))
        if not 0 < len(self.conditions) == len(set(self.conditions)):
            raise TrialwiseError(f"conditions must be non-empty and unique, not {self.conditions}.")
        if len(self.window) != 2:
            raise TrialwiseError("reversal_window takes two numbers: its first and last trials.")
        first, last = self.window
        require_count("The start of reversal_window", first, 1, self.trials)
        require_count("The end of reversal_window", last, first, self.trials)

    @staticmethod
    def create_validation_task() -> Reversal:
        """The paper's simulations have one condition."""
        return Reversal(conditions=("reward",))

    @property
    def window(self) -> tuple[int, int]:
        return self.reversal_window or (-(-self.trials // 3), -(-2 * self.trials // 3))

    def schedule(self, participants: int, rng: np.random.Generator) -> pd.DataFrame:
        run_count, pair_count = participants * self.sessions, len(self.conditions)
        length = pair_count * self.trials
        reversal = rng.integers(*self.window, size=(run_count, pair_count, 1), endpoint=True)
        is_reversed = np.arange(1, self.trials + 1) >= reversal
        likely_by_pair = (rng.integers(2, size=(run_count, pair_count, 1)) ^ is_reversed).reshape(
            run_count, length
        )

        # Shuffle which pair each trial shows, keeping every pair's own trials in order.
        shuffled = draw_interleaved_pairs(rng, run_count, pair_count, self.trials)
        pair_order = np.argsort(np.argsort(shuffled, axis=1, kind="stable"), axis=1)
        likely_option = np.take_along_axis(likely_by_pair, pair_order, axis=1).ravel()

        pair = shuffled.ravel()
        valence = np.array([OUTCOMES[name] for name in self.conditions])[pair]
        probability = np.where(likely_option == np.arange(2)[:, None], self.high, self.low)
        outcomes = valence * (rng.random(probability.shape) < probability)
        participant, session, trial = np.indices((participants, self.sessions, length)).reshape(
            3, -1
        )
        return pd.DataFrame(
            {
                "participant": participant,
                "session": session + 1,
                "trial": trial + 1,
                "condition": np.array(self.conditions)[pair],
                "better": np.where(valence > 0, likely_option, 1 - likely_option) + 1,
                "outcome1": outcomes[0],
                "outcome2": outcomes[1],
                "side1": rng.integers(1, 3, len(pair)),
            }
        )
