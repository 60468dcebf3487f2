"""A gradual choice trace, which can mimic asymmetric learning rates (after Katahira 2018)."""

from typing import Any

import trialwise as tw
from trialwise.modeling.state import State
from trialwise.modeling.trial import Trial
from trialwise.models.parameters import START, unit
from trialwise.models.q_learning import (
    ALPHA,
    ALPHA_NEG,
    ALPHA_POS,
    BETA,
    GAMMA,
    LONG_TASK,
    apply_delta_rule,
    choose_by_softmax,
)

TAU = unit("rate at which the trace follows choices", typical=0.4)


def run_trace_trial(p: Any, state: State, trial: Trial, rates: tuple[Any, Any]) -> None:
    q = state.vector("q", size=trial.options, start=p.start)
    habit = state.vector("habit", size=trial.options)
    choice = choose_by_softmax(p, trial, q, p.gamma * habit)
    trial.record(trace=habit[choice])
    habit *= 1 - p.tau
    habit[choice] += p.tau
    apply_delta_rule(trial, q, choice, trial.outcome(choice), rates)


@tw.model(task=LONG_TASK, alpha=ALPHA, beta=BETA, gamma=GAMMA, tau=TAU, start=START)
def trace(p: Any, state: State, trial: Trial) -> None:
    """Q-learning with one learning rate and a gradual choice trace."""
    run_trace_trial(p, state, trial, (p.alpha, p.alpha))


@tw.model(
    task=LONG_TASK,
    alpha_pos=ALPHA_POS,
    alpha_neg=ALPHA_NEG,
    beta=BETA,
    gamma=GAMMA,
    tau=TAU,
    start=START,
)
def trace2(p: Any, state: State, trial: Trial) -> None:
    """Q-learning with separate rates and a gradual choice trace."""
    run_trace_trial(p, state, trial, (p.alpha_pos, p.alpha_neg))
