"""The volatile Kalman filter, after Piray and Daw 2020 (PLoS Computational Biology).

Each option has its own filter, which is updated only when that option is chosen.
"""

from typing import Any

import trialwise as tw
from trialwise.modeling.state import State
from trialwise.modeling.trial import Trial
from trialwise.models.parameters import positive, real, unit
from trialwise.models.q_learning import choose_by_softmax

START = real("starting mean of every option", fixed=0, free_in_fits=True, in_outcome_units=True)
LAM = unit("learning rate of the volatility", typical=0.2, spread=1.5)


def run_vkf_trial(p: Any, state: State, trial: Trial, noise: Any, *, binary: bool) -> None:
    mean = state.vector("mean", size=trial.options, start=p.start)
    variance = state.vector("variance", size=trial.options, start=noise)
    volatility = state.vector("volatility", size=trial.options, start=p.v0)
    expected = tw.sigmoid(mean) if binary else mean
    choice = choose_by_softmax(p, trial, expected)
    w, v = variance[choice], volatility[choice]
    gain = (w + v) / (w + v + noise)
    rate = tw.sqrt(w + v) if binary else gain
    trial.record(volatility=v, learning_rate=rate)

    delta = (trial.won(choice) if binary else trial.outcome(choice)) - expected[choice]
    trial.record(prediction_error=delta)
    mean[choice] += rate * delta
    variance[choice] = gain * noise
    # The paper's w' + w - 2 cov - v is gain * (w - v), which does not cancel in single precision.
    volatility[choice] += p.lam * ((rate * delta) ** 2 + gain * (w - v))


@tw.model(
    task=tw.Reversal(sessions=8, trials=40, conditions=("reward", "avoidance"), high=0.8, low=0.2),
    lam=LAM,
    v0=positive("starting volatility", typical=0.3, spread=1.2),
    omega=positive("noise, and starting variance", typical=1, spread=0.8),
    beta=positive("inverse temperature", typical=6, spread=0.15),
    start=START,
)
def vkf(p: Any, state: State, trial: Trial) -> None:
    """The volatile Kalman filter for pairs with two outcomes."""
    run_vkf_trial(p, state, trial, p.omega, binary=True)


@tw.model(
    task=tw.Drifting(arms=2, sessions=20, trials=40, drift=0.1, noise=0.5),
    lam=LAM,
    v0=positive("starting volatility", typical=0.03, spread=1.5, mean_prior=(-3, 2)),
    noise=positive("variance of outcomes", typical=0.1, spread=0.8, mean_prior=(-3, 2)),
    beta=positive("inverse temperature", typical=15, spread=0.15),
    start=START,
)
def vkf_linear(p: Any, state: State, trial: Trial) -> None:
    """The volatile Kalman filter for continuous outcomes."""
    run_vkf_trial(p, state, trial, p.noise, binary=False)
