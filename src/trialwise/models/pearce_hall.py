"""The hybrid of Rescorla-Wagner and Pearce-Hall learning, after Li et al. 2011."""

from typing import Any

import trialwise as tw
from trialwise.modeling.state import State
from trialwise.modeling.trial import Trial
from trialwise.models.parameters import START, unit
from trialwise.models.q_learning import BETA, apply_delta_rule, choose_by_softmax


@tw.model(
    task=tw.Reversal(sessions=8, trials=20, conditions=("reward", "avoidance"), high=0.9, low=0.1),
    kappa=unit("learning rate at an associability of 1", typical=0.7),
    eta=unit("rate at which associability follows the absolute error", typical=0.4),
    beta=BETA,
    start=START,
)
def pearce_hall(p: Any, state: State, trial: Trial) -> None:
    """Q-learning whose rate follows each option's recent surprise."""
    q = state.vector("q", size=trial.options, start=p.start)
    associability = state.vector("associability", size=trial.options, start=1)
    choice = choose_by_softmax(p, trial, q)
    # Outcomes of both signs give errors up to 2, and a rate above 1 can make the values diverge.
    rate = tw.min(p.kappa * associability[choice], 1)
    trial.record(associability=associability[choice], learning_rate=rate)
    delta = apply_delta_rule(trial, q, choice, trial.outcome(choice), (rate, rate))
    associability[choice] += p.eta * (tw.abs(delta) - associability[choice])
