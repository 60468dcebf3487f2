"""Motor perseveration, after Suzuki et al. 2023 (PLoS Biology)."""

from typing import Any

import trialwise as tw
from trialwise.modeling.state import State
from trialwise.modeling.trial import Trial
from trialwise.models.parameters import START, real
from trialwise.models.q_learning import ALPHA, BETA, GAMMA, apply_delta_rule, choose_by_softmax


@tw.model(
    task="bandit",
    alpha=ALPHA,
    beta=BETA,
    gamma=GAMMA,
    gamma_side=real("bonus for the side of the last response"),
    start=START,
)
def motor(p: Any, state: State, trial: Trial) -> None:
    """Q-learning with perseveration on the stimulus, and on the side across pairs."""
    if trial.options != 2:
        raise tw.RuleError(f"Sides need two options, but these trials have {trial.options}.")
    q = state.vector("q", size=2, start=p.start)
    last_side = state.scalar("last_side", per="session")  # 0, neither side, at first
    first_side = trial.column("side1")
    sides = tw.vector([first_side, 3 - first_side])
    choice = choose_by_softmax(
        p, trial, q, p.gamma * trial.repeat + p.gamma_side * (sides == last_side)
    )
    state.last_side = sides[choice]
    apply_delta_rule(trial, q, choice, trial.outcome(choice), (p.alpha, p.alpha))
