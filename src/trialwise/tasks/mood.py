"""Choices between two gambles, of which exactly one wins, with ratings of momentary happiness."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import pandas as pd

from trialwise.core.arrays import Floats
from trialwise.core.errors import DataError, require_count, require_in_range
from trialwise.core.option_syntax import format_option
from trialwise.data.ordering import compute_group_ids
from trialwise.data.task_spec import Measure, Quantity, TaskSpec
from trialwise.data.trials import Trials
from trialwise.tasks.coding import reject_reversed_choices, require_numeric_codes
from trialwise.tasks.measures.history import WIN_STAY_LOSE_SHIFT, find_lagged_rows

_MAGNITUDES = ["magnitude1", "magnitude2"]


@dataclass(frozen=True)
class Mood:
    """After Blain and Rutledge 2020: a stable half, then a half with regular reversals.

    The likelier option wins with `probability`, and changes every `reversal_interval` trials of
    the second half. Happiness is rated after every `rating_interval` trials.
    """

    kind: ClassVar[str] = "mood"
    trials: int = 160
    probability: float = 0.8
    reversal_interval: int = 20
    rating_interval: int = 3

    def __post_init__(self) -> None:
        for name in ("trials", "reversal_interval", "rating_interval"):
            require_count(name, getattr(self, name), 1, 1_000_000)
        require_in_range("probability", self.probability, 0.5, 1)

    def schedule(self, participants: int, rng: np.random.Generator) -> pd.DataFrame:
        participant, trial = np.indices((participants, self.trials)).reshape(2, -1)
        reversal_count = np.maximum((trial - self.trials // 2) // self.reversal_interval + 1, 0)
        is_first_likelier = (reversal_count + rng.integers(2, size=participants)[participant]) % 2
        first_wins = is_first_likelier ^ (rng.random(len(trial)) > self.probability)
        return pd.DataFrame(
            {
                "participant": participant,
                "trial": trial + 1,
                **{name: rng.choice([10, 20, 40, 60, 80], len(trial)) for name in _MAGNITUDES},
                "won1": first_wins,
                "won2": 1 - first_wins,
                "happiness_asked": ((trial + 1) % self.rating_interval == 0).astype(int),
            }
        )


def _validate(trials: Trials) -> Trials:
    """Checks the coding, and adds each option's result, which follows from the chosen one's."""
    table = trials.table
    is_invalid = table["won"].notna() & ~table["won"].isin([0, 1])
    trials.raw.reject_rows(
        is_invalid.to_numpy(), "won", "Give 1 if the chosen option won, or else 0."
    )
    require_numeric_codes(trials, "the option with magnitude1", "the option with magnitude2")
    advantage = table["magnitude2"] - table["magnitude1"]
    reject_reversed_choices(trials, advantage, "the option with magnitude2")
    sessions = compute_group_ids(table, ["participant", *trials.restarts])
    if trials.get_sequence_ids().max() > sessions.max() and not trials.is_confirmed("condition"):
        mapping = format_option("columns", {"block": "condition"})
        raise DataError(
            f"{trials.raw.source}: beliefs would start afresh in each condition. If it names "
            f"blocks across which learning continues, add {mapping}. If each has its own options, "
            f"add {format_option('confirm', 'condition')}."
        )
    first_won = table["won"].where(table["choice"] == 1, 1 - table["won"])
    return replace(
        trials, table=table.assign(won1=first_won, won2=1 - first_won), outcome_scale=1.0
    )


def _compute_larger_choices(trials: Trials) -> Floats:
    table = trials.table
    advantage = (table["magnitude1"] - table["magnitude2"]) * (3 - 2 * table["choice"])
    return np.where(advantage.abs() > 0, advantage > 0, np.nan)


def _compute_happiness_by_outcome(trials: Trials) -> pd.DataFrame:
    item = pd.Categorical(trials.table["won"].map({1: "after a win", 0: "after a loss"}))
    return pd.DataFrame({"item": item, "value": trials.table["happiness"]})


def _compute_happiness_by_history(trials: Trials) -> pd.DataFrame:
    current, previous = find_lagged_rows(trials)
    results = np.where(trials.table["won"] == 1, "win", "loss")
    item = np.char.add(np.char.add(results[previous], " then "), results[current])
    return pd.DataFrame({"item": item, "value": trials.table["happiness"].array[current]}, current)


MOOD = TaskSpec(
    name="mood",
    option_count=2,
    outcome="won",
    measurements={"happiness": Quantity("a rating, on any scale")},
    inputs={name: Quantity("the points that the option can win", low=0) for name in _MAGNITUDES},
    constants={
        "max_magnitude": Quantity(
            "what models divide magnitudes by",
            low=0,
            exclusive_low=True,
            default=lambda table: np.nanmax(table[_MAGNITUDES].to_numpy(float)),
        )
    },
    aliases={"magnitude_1": "magnitude1", "magnitude_2": "magnitude2"},
    blocks_are_pauses=True,
    validate=_validate,
    tasks={"mood": Mood},
    measures=(
        Measure("happiness", "happiness", _compute_happiness_by_outcome),
        Measure("happiness_history", "happiness", _compute_happiness_by_history, is_reported=False),
        Measure(
            "larger_choices", "share of choices of the larger magnitude", _compute_larger_choices
        ),
        WIN_STAY_LOSE_SHIFT,
    ),
    models=("happiness_surprise", "happiness_outcome"),
    focus="baseline",
)
