"""Learning in fixed pairs, then a transfer phase that recombines their stimuli."""

from dataclasses import dataclass
from string import ascii_uppercase
from typing import ClassVar

import numpy as np
import pandas as pd

from trialwise.core.errors import TrialwiseError, require_count
from trialwise.tasks.schedules import draw_interleaved_pairs, require_probability

_MAX_PAIR_COUNT = len(ascii_uppercase) // 2


@dataclass(frozen=True)
class Transfer:
    """Interleaved pairs with feedback, then every pairing `repeats` times without it.

    Each entry of `gains` makes a pair whose first stimulus wins 1 with that probability, and
    whose second wins with its complement. `losses` does the same for losing 1.
    """

    kind: ClassVar[str] = "bandit"
    sessions: int = 1
    trials: int = 24
    repeats: int = 4
    gains: tuple[float, ...] = (0.75, 0.75)
    losses: tuple[float, ...] = (0.75, 0.75)

    def __post_init__(self) -> None:
        require_count("sessions", self.sessions, 1, 1000)
        require_count("trials", self.trials, 1, 100_000)
        require_count("repeats", self.repeats, 1, 1000)
        if not (isinstance(self.gains, tuple | list) and isinstance(self.losses, tuple | list)):
            raise TrialwiseError("gains and losses list a probability per pair, like (0.8, 0.7).")
        probabilities = [*self.gains, *self.losses]
        require_count(
            "The number of pairs in gains and losses", len(probabilities), 2, _MAX_PAIR_COUNT
        )
        for probability in probabilities:
            require_probability("Each of gains and losses", probability)

    def schedule(self, participants: int, rng: np.random.Generator) -> pd.DataFrame:
        run_count, pair_count = participants * self.sessions, len(self.gains) + len(self.losses)
        probability = np.ravel([(c, 1 - c) for c in (*self.gains, *self.losses)])
        valence = np.repeat([1, -1], [2 * len(self.gains), 2 * len(self.losses)])
        names = np.array(list(ascii_uppercase))
        learning_pairs = np.arange(2 * pair_count).reshape(pair_count, 2)
        transfer_pairs = np.transpose(np.triu_indices(2 * pair_count, 1))
        phases = (
            learning_pairs[draw_interleaved_pairs(rng, run_count, pair_count, self.trials)],
            transfer_pairs[
                draw_interleaved_pairs(rng, run_count, len(transfer_pairs), self.repeats)
            ],
        )
        stimuli = np.concatenate(phases, axis=1).reshape(-1, 2).T
        participant, session, trial = np.indices(
            (participants, self.sessions, stimuli.shape[1] // run_count)
        )
        is_transfer = trial.ravel() >= pair_count * self.trials
        outcomes = valence[stimuli] * (rng.random(stimuli.shape) < probability[stimuli])
        first_mean, second_mean = np.round(valence * probability, 12)[stimuli]
        return pd.DataFrame(
            {
                "participant": participant.ravel(),
                "session": session.ravel() + 1,
                "trial": trial.ravel() + 1,
                "condition": np.where(is_transfer, "transfer", np.char.add(*names[stimuli])),
                "stimulus1": names[stimuli[0]],
                "stimulus2": names[stimuli[1]],
                "no_feedback": is_transfer.astype(int),
                "better": np.select(
                    [first_mean > second_mean, first_mean < second_mean], [1, 2], np.nan
                ),
                "outcome1": np.where(is_transfer, np.nan, outcomes[0]),
                "outcome2": np.where(is_transfer, np.nan, outcomes[1]),
            }
        )
