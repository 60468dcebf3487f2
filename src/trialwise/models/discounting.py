"""Delay discounting. `k` is per unit of the table's delays, and `beta` per unit of its amounts.

The default priors are vague on the log scale, so those units change no conclusion.
"""

from collections.abc import Callable
from typing import Any

import trialwise as tw
from trialwise.modeling.state import State
from trialwise.modeling.trial import Trial

K = tw.positive("discount rate per unit of delay", typical=0.01, spread=1.2)
BETA = tw.positive("inverse temperature per unit of amount", typical=0.35, spread=0.6)


def choose_amount(p: Any, trial: Trial, discount: Callable[[Any], Any]) -> None:
    values = tw.vector(
        trial.column(f"amount_{option}") * discount(trial.column(f"delay_{option}"))
        for option in ("sooner", "later")
    )
    choice = trial.choose(p.beta * values)
    trial.record(value=values[choice], value_sooner=values[0], value_later=values[1])


@tw.model(task="discounting", k=K, beta=BETA)
def hyperbolic(p: Any, state: State, trial: Trial) -> None:
    """Hyperbolic discounting: value = amount / (1 + k delay)."""
    choose_amount(p, trial, lambda delay: 1 / (1 + p.k * delay))


@tw.model(task="discounting", k=K, beta=BETA)
def exponential(p: Any, state: State, trial: Trial) -> None:
    """Exponential discounting: value = amount exp(-k delay)."""
    choose_amount(p, trial, lambda delay: tw.exp(-p.k * delay))
