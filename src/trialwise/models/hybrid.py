"""The two-step model of Voon et al. 2014 (Molecular Psychiatry), and its common variants.

Typical values are near the means of that paper's healthy volunteers (Table 1).
"""

from typing import Any

import trialwise as tw
from trialwise.modeling.state import State
from trialwise.modeling.trial import Trial
from trialwise.models.parameters import positive, real, unit

START = real("starting value of every option", fixed=0, in_outcome_units=True)
RATES = {
    "alpha1": unit("first-stage learning rate", typical=0.42),
    "alpha2": unit("second-stage learning rate", typical=0.40),
}
BETAS = {
    "beta1": positive("first-stage inverse temperature", typical=4.9),
    "beta2": positive("second-stage inverse temperature", typical=3.1),
}
LAM = unit("eligibility trace", typical=0.58)
W = unit("weight of model-based values", typical=0.34)
P = real("first-stage perseveration bonus", typical=0.19, spread=0.15)


def run_two_step_trial(
    p: Any,
    state: State,
    trial: Trial,
    rates: tuple[Any, Any],
    weights: tuple[Any, Any],
    beta1: Any,
    bonus: Any,
) -> None:
    """`weights` are model-based, then model-free. A first rate of None drops the latter system."""
    alpha1, alpha2 = rates
    q_mf = None if alpha1 is None else state.vector("model_free", size=2, start=p.start)
    q = state.vector("q", size=(2, 2), start=p.start)
    q_mb = trial.transitions @ [tw.max(q[0]), tw.max(q[1])]
    q_net = weights[0] * q_mb + (0 if q_mf is None else weights[1] * q_mf)

    choice1 = trial.choose(beta1 * (q_net + bonus * trial.repeat))
    trial.record(value1=q_net[choice1], model_based_value=q_mb[choice1])
    if q_mf is not None:
        trial.record(model_free_value=q_mf[choice1])
    second_state = trial.state(choice1)
    choice2 = trial.choose(p.beta2 * q[second_state])

    delta1 = q[second_state, choice2] - (q_mb if q_mf is None else q_mf)[choice1]
    delta2 = trial.outcome(choice2) - q[second_state, choice2]
    trial.record(
        value2=q[second_state, choice2], prediction_error1=delta1, prediction_error2=delta2
    )
    if q_mf is not None:
        q_mf[choice1] += alpha1 * (delta1 + p.lam * delta2)
    q[second_state, choice2] += alpha2 * delta2


@tw.model(task="two-step", **RATES, **BETAS, lam=LAM, w=W, p=P, start=START)
def hybrid(p: Any, state: State, trial: Trial) -> None:
    """A weighted mix of model-based planning and model-free SARSA(lambda)."""
    run_two_step_trial(p, state, trial, (p.alpha1, p.alpha2), (p.w, 1 - p.w), p.beta1, p.p)


@tw.model(
    task="two-step",
    alpha=unit("learning rate at both stages", typical=0.41),
    **BETAS,
    lam=LAM,
    w=W,
    p=P,
    start=START,
)
def hybrid_one_rate(p: Any, state: State, trial: Trial) -> None:
    """The hybrid with one learning rate for both stages."""
    run_two_step_trial(p, state, trial, (p.alpha, p.alpha), (p.w, 1 - p.w), p.beta1, p.p)


@tw.model(
    task="two-step",
    **RATES,
    beta_mb=positive("first-stage weight of model-based values", typical=1.7, spread=0.8),
    beta_mf=positive("first-stage weight of model-free values", typical=3.2),
    beta2=BETAS["beta2"],
    lam=LAM,
    stickiness=real("first-stage perseveration bonus, in logits", typical=0.9, spread=0.7),
    start=START,
)
def hybrid_betas(p: Any, state: State, trial: Trial) -> None:
    """The hybrid with separate model-based and model-free betas."""
    run_two_step_trial(
        p, state, trial, (p.alpha1, p.alpha2), (p.beta_mb, p.beta_mf), 1, p.stickiness
    )


@tw.model(task="two-step", **RATES, **BETAS, lam=LAM, p=P, start=START)
def model_free(p: Any, state: State, trial: Trial) -> None:
    """SARSA(lambda) alone: the hybrid with w = 0."""
    run_two_step_trial(p, state, trial, (p.alpha1, p.alpha2), (0, 1), p.beta1, p.p)


@tw.model(task="two-step", alpha2=RATES["alpha2"], **BETAS, p=P, start=START)
def model_based(p: Any, state: State, trial: Trial) -> None:
    """Planning alone: the hybrid with w = 1."""
    run_two_step_trial(p, state, trial, (None, p.alpha2), (1, 0), p.beta1, p.p)
