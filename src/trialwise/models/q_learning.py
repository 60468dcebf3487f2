"""RL1 to RL4 of Suzuki et al. 2023 (PLoS Biology), and the steps that other models share."""

from typing import Any

import trialwise as tw
from trialwise.modeling.state import State
from trialwise.modeling.trial import Trial
from trialwise.models.parameters import START, positive, real, unit

ALPHA = unit("learning rate")
ALPHA_POS = unit("learning rate for positive prediction errors")
ALPHA_NEG = unit("learning rate for negative prediction errors")
BETA = positive("inverse temperature", spread=0.15)
GAMMA = real("perseveration bonus", typical=0.4)
# With two rates, the standard task barely identifies individual differences in beta.
LONG_TASK = tw.Reversal(sessions=10, conditions=("reward", "avoidance"))


def choose_by_softmax(p: Any, trial: Trial, q: Any, bonus: Any = 0) -> Any:
    choice = trial.choose(p.beta * (q + bonus))
    trial.record(value=q[choice])
    return choice


def apply_delta_rule(
    trial: Trial, q: Any, choice: Any, outcome: Any, rates: tuple[Any, Any]
) -> Any:
    """The delta rule, with rates for positive and negative errors. Returns the error."""
    delta = outcome - q[choice]
    trial.record(prediction_error=delta)
    q[choice] += tw.where(delta >= 0, *rates) * delta
    return delta


def run_q_learning_trial(
    p: Any, state: State, trial: Trial, rates: tuple[Any, Any], gamma: Any, per: str = "pair"
) -> None:
    q = state.vector("q", size=trial.options, start=p.start, per=per)
    choice = choose_by_softmax(p, trial, q, gamma * trial.repeat)
    apply_delta_rule(trial, q, choice, trial.outcome(choice), rates)


@tw.model(task="bandit", alpha=ALPHA, beta=BETA, start=START)
def rl1(p: Any, state: State, trial: Trial) -> None:
    """Q-learning with one learning rate."""
    run_q_learning_trial(p, state, trial, (p.alpha, p.alpha), gamma=0)


@tw.model(task=LONG_TASK, alpha_pos=ALPHA_POS, alpha_neg=ALPHA_NEG, beta=BETA, start=START)
def rl2(p: Any, state: State, trial: Trial) -> None:
    """Q-learning with separate rates for positive and negative errors."""
    run_q_learning_trial(p, state, trial, (p.alpha_pos, p.alpha_neg), gamma=0)


@tw.model(task="bandit", alpha=ALPHA, beta=BETA, gamma=GAMMA, start=START)
def rl3(p: Any, state: State, trial: Trial) -> None:
    """Q-learning with one learning rate and perseveration."""
    run_q_learning_trial(p, state, trial, (p.alpha, p.alpha), p.gamma)


@tw.model(
    task=LONG_TASK, alpha_pos=ALPHA_POS, alpha_neg=ALPHA_NEG, beta=BETA, gamma=GAMMA, start=START
)
def rl4(p: Any, state: State, trial: Trial) -> None:
    """Q-learning with separate rates and perseveration."""
    run_q_learning_trial(p, state, trial, (p.alpha_pos, p.alpha_neg), p.gamma)


@tw.model(task=tw.Transfer(), alpha=ALPHA, beta=BETA, start=START)
def transfer(p: Any, state: State, trial: Trial) -> None:
    """Q-learning whose values belong to stimuli, and go with them into new pairs."""
    run_q_learning_trial(p, state, trial, (p.alpha, p.alpha), gamma=0, per="stimulus")
