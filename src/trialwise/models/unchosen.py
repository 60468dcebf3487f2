"""Q-learning that also changes the options which were not chosen."""

from typing import Any

import trialwise as tw
from trialwise.modeling.state import State
from trialwise.modeling.trial import Trial
from trialwise.models.parameters import START, unit
from trialwise.models.q_learning import ALPHA, BETA, apply_delta_rule, choose_by_softmax


@tw.model(
    task=tw.Drifting(),
    alpha=ALPHA,
    decay=unit("rate at which unchosen values return to the start", typical=0.2),
    beta=BETA,
    start=START,
)
def forgetting(p: Any, state: State, trial: Trial) -> None:
    """Q-learning in which unchosen options are gradually forgotten."""
    q = state.vector("q", size=trial.options, start=p.start)
    choice = choose_by_softmax(p, trial, q)
    apply_delta_rule(trial, q, choice, trial.outcome(choice), (p.alpha, p.alpha))
    for k in range(trial.options):
        q[k] += (choice != k) * p.decay * (p.start - q[k])


@tw.model(
    task="bandit",
    alpha=ALPHA,
    alpha_forgone=unit("learning rate for forgone outcomes", typical=0.3),
    beta=BETA,
    start=START,
)
def forgone(p: Any, state: State, trial: Trial) -> None:
    """Q-learning that also learns from what the other options would have given."""
    q = state.vector("q", size=trial.options, start=p.start)
    choice = choose_by_softmax(p, trial, q)
    apply_delta_rule(trial, q, choice, trial.outcome(choice), (p.alpha, p.alpha))
    errors = tw.vector([(choice != k) * (trial.outcome(k) - q[k]) for k in range(trial.options)])
    trial.record(forgone_prediction_error=tw.sum(errors) / (trial.options - 1))
    q += p.alpha_forgone * errors
