"""Partial adaptation of outcomes to their context, after Burke et al. 2016 (J Neuroscience)."""

from typing import Any

import trialwise as tw
from trialwise.modeling.state import State
from trialwise.modeling.trial import Trial
from trialwise.models.parameters import START, unit
from trialwise.models.q_learning import ALPHA, BETA, apply_delta_rule, choose_by_softmax


@tw.model(
    task=tw.Transfer(),
    alpha=ALPHA,
    beta=BETA,
    w=unit("weight of the outcome's rank, against its absolute size"),
    start=START,
)
def adaptation(p: Any, state: State, trial: Trial) -> None:
    """Q-learning from a mix of the outcome and its rank within the pair."""
    q = state.vector("q", size=trial.options, start=p.start, per="stimulus")
    choice = choose_by_softmax(p, trial, q)
    adapted = (1 - p.w) * trial.outcome(choice) + p.w * trial.won(choice)
    apply_delta_rule(trial, q, choice, adapted, (p.alpha, p.alpha))
