"""Delay discounting: a choice between a smaller, sooner amount and a larger, later one."""

import re
from collections.abc import Generator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from trialwise.compiler.functions import exp, where
from trialwise.core.arrays import Floats
from trialwise.core.errors import (
    DataError,
    TrialwiseError,
    require_count,
    require_in_range,
)
from trialwise.core.option_syntax import format_option
from trialwise.data.task_spec import Measure, Quantity, TaskSpec
from trialwise.data.trials import Trials
from trialwise.tasks.coding import reject_reversed_choices, require_numeric_codes

_SOONER_LABELS = {"sooner", "soon", "ss", "immediate", "now", "early", "today", "false", "no"}
_LATER_LABELS = {"later", "late", "ll", "delayed", "delay", "wait", "true", "yes"}
_RATE_BIN_COUNT = 5
_SOONER_DELAY_PATTERN = re.compile(
    r"(?=.*(delay|time|day))(?=.*(soon|earl|immediate|(?<![a-z])ss|(?-i:SS)))", re.IGNORECASE
)


@dataclass(frozen=True)
class Discounting:
    """Immediate amounts against later ones of `min_amount` to `max_amount`, within `max_delay`.

    Each offer is worth the same as its immediate amount at some hyperbolic rate. Those rates are
    log-spaced from `min_rate` to `max_rate`, after the questionnaire of Kirby et al. 1999.
    """

    kind: ClassVar[str] = "discounting"
    trials: int = 81
    sessions: int = 1
    min_amount: float = 25
    max_amount: float = 85
    max_delay: float = 180
    min_rate: float = 0.0002
    max_rate: float = 0.25

    def __post_init__(self) -> None:
        require_count("trials", self.trials, 1, 1_000_000)
        require_count("sessions", self.sessions, 1, 1000)
        for name in ("min_amount", "max_amount", "max_delay", "min_rate", "max_rate"):
            require_in_range(name, getattr(self, name), 1e-9, 1e9)
        if self.max_amount < self.min_amount or self.max_rate < self.min_rate:
            raise TrialwiseError("max_amount and max_rate must be at least their minimums.")

    def schedule(self, participants: int, rng: np.random.Generator) -> pd.DataFrame:
        participant, session, trial = np.indices((participants, self.sessions, self.trials))
        rates = np.geomspace(self.min_rate, self.max_rate, self.trials)
        rate = rates[rng.permuted(trial, axis=-1).ravel()]
        amount = rng.uniform(self.min_amount, self.max_amount, len(rate))
        delay = self.max_delay * rng.uniform(0.04, 1, len(rate))
        return pd.DataFrame(
            {
                "participant": participant.ravel(),
                "session": session.ravel() + 1,
                "trial": trial.ravel() + 1,
                "amount_sooner": amount / (1 + rate * delay),
                "amount_later": amount,
                "delay_later": delay,
            }
        )


@dataclass(frozen=True)
class AdaptiveDiscounting(Discounting):
    """A staircase: the offered rate falls by a factor of exp(`step`) after each later choice."""

    step: float = 0.5

    def simulate_trial(self, state: Any, trial: Any) -> Generator[dict[str, Any], Any]:
        log_rate = state.scalar("log_rate", start=np.log(self.min_rate * self.max_rate) / 2)
        discount = 1 + exp(log_rate) * trial.column("delay_later")
        choice = yield {"amount_sooner": trial.column("amount_later") / discount}
        state.log_rate = log_rate + where(choice == 1, -self.step, self.step)


def _compute_later_choices(trials: Trials) -> Floats:
    return trials.table["choice"].to_numpy() - 1


def _compute_rate_quantiles(trials: Trials) -> "pd.Series[float]":
    """Each offer's rank, from 0 to 1, by its relative gain per unit of extra delay."""
    table = trials.table
    gain = table["amount_later"] / table["amount_sooner"] - 1
    return (gain / (table["delay_later"] - table["delay_sooner"])).rank(pct=True)


def _compute_choice_curve(trials: Trials) -> pd.DataFrame:
    position = np.ceil(_RATE_BIN_COUNT * _compute_rate_quantiles(trials))
    return pd.DataFrame({"position": position, "value": _compute_later_choices(trials)})


def _compute_choices_by_delay(trials: Trials) -> pd.DataFrame:
    labels = ["short delays", "medium delays", "long delays"]
    item = pd.cut(trials.table["delay_later"].rank(pct=True), [0, 1 / 3, 2 / 3, 1], labels=labels)
    return pd.DataFrame({"item": item, "value": _compute_later_choices(trials)})


def _validate(trials: Trials) -> Trials:
    """Option 2 must be the later amount."""
    table, labels = trials.table, trials.labels["choice"]
    is_swapped = table["choice"].notna() & (table["delay_later"] < table["delay_sooner"])
    trials.raw.reject_rows(
        is_swapped.to_numpy(), "delay_later", "It must be at least delay_sooner."
    )
    first, second = (label.casefold() for label in labels)
    if first in _LATER_LABELS or second in _SOONER_LABELS:
        table = table.assign(choice=3 - table["choice"])
        trials = replace(trials, table=table, labels={"choice": labels[::-1]})
        first, second = second, first
    if first not in _SOONER_LABELS and second not in _LATER_LABELS:
        require_numeric_codes(trials, "sooner", "the later amount")
    reject_reversed_choices(trials, _compute_rate_quantiles(trials), "the later amount")
    for name in table.select_dtypes("number") if not table["delay_sooner"].any() else ():
        if _SOONER_DELAY_PATTERN.search(str(name)) and table[name].any():
            raise DataError(
                f"{trials.raw.source}: {name} looks like the sooner amount's delay. If it is, add "
                f"{format_option('columns', {'delay_sooner': str(name)})}. If not, rename it."
            )
    return trials


_SHARE = "share of choices of the later amount"
DISCOUNTING = TaskSpec(
    name="discounting",
    option_count=2,
    inputs={
        "amount_sooner": Quantity("the sooner amount", low=0),
        "amount_later": Quantity("the later amount", low=0),
        "delay_later": Quantity("the later amount's delay", low=0),
        "delay_sooner": Quantity("the sooner amount's delay", low=0, default=0),
    },
    aliases={"chose_later": "choice"},
    validate=_validate,
    describe=lambda trials: {"Later amount": f"choice {trials.labels['choice'][1]}"},
    tasks={"discounting": Discounting, "adaptive-discounting": AdaptiveDiscounting},
    measures=(
        Measure("later_choices", _SHARE, _compute_later_choices),
        Measure("later_choices_by_delay", _SHARE, _compute_choices_by_delay, is_reported=False),
        Measure(
            "choice_curve", _SHARE, _compute_choice_curve, "fifth of offers, by return per delay"
        ),
    ),
    models=("hyperbolic", "exponential"),
    focus="k",
)
