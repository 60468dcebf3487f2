"""Values relative to their context, after Palminteri et al. 2015 (Nature Communications).

This is the form for partial feedback, where unchosen values substitute for unobserved outcomes.
"""

from typing import Any

import trialwise as tw
from trialwise.modeling.state import State
from trialwise.modeling.trial import Trial
from trialwise.models.parameters import START, unit
from trialwise.models.q_learning import ALPHA, BETA, apply_delta_rule, choose_by_softmax


@tw.model(
    task=tw.Transfer(sessions=2, trials=12, repeats=2),
    alpha=ALPHA,
    alpha_context=unit("learning rate of the pair's context value", typical=0.15),
    beta=BETA,
    start=START,
)
def relative(p: Any, state: State, trial: Trial) -> None:
    """Q-learning from outcomes relative to a learned value of the pair."""
    q = state.vector("q", size=trial.options, start=p.start, per="stimulus")
    context = state.scalar("context")
    choice = choose_by_softmax(p, trial, q)
    trial.record(context_value=context)
    outcome = trial.outcome(choice)
    average = (outcome + tw.sum(q) - q[choice]) / trial.options
    state.context += p.alpha_context * (average - context)
    apply_delta_rule(trial, q, choice, outcome - context, (p.alpha, p.alpha))
