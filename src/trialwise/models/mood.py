"""Choices and momentary happiness, after Blain and Rutledge 2020 (eLife).

The parameters of happiness are in the ratings' own units, and have vague priors.
"""

from typing import Any

import trialwise as tw
from trialwise.modeling.state import State
from trialwise.modeling.trial import Trial
from trialwise.models.parameters import positive, unit

CHOICE_PARAMETERS = {
    "alpha": unit("learning rate", typical=0.35),
    "beta": positive("inverse temperature", typical=5),
    "phi": unit("weight of the win probability against the magnitudes", typical=0.6),
}
RATING_PARAMETERS = {
    "baseline": tw.real("baseline happiness", typical=0.5, spread=0.12),
    "weight": tw.real("effect of the latest outcome on happiness", typical=0.25, spread=0.12),
    "decay": unit("share of an effect on happiness that lasts a trial", typical=0.4),
    "noise": tw.positive("SD of ratings around the prediction", typical=0.13, spread=0.3),
}


def choose_and_learn(p: Any, state: State, trial: Trial) -> tuple[Any, Any]:
    """Returns the outcome, as 1 or 0, and the chosen option's believed probability of a win."""
    belief = state.scalar("belief", start=0.5)  # that option 1 wins
    probabilities = tw.vector([belief, 1 - belief])
    magnitudes = tw.vector([trial.column("magnitude1"), trial.column("magnitude2")])
    values = p.phi * probabilities + (1 - p.phi) * magnitudes / trial.constant("max_magnitude")
    choice = trial.choose(p.beta * values)
    won = trial.outcome(choice)
    error = won - probabilities[choice]
    trial.record(value=values[choice], prediction_error=error)
    state.belief += p.alpha * tw.where(choice == 0, error, -error)
    return won, probabilities[choice]


def rate_happiness(p: Any, state: State, trial: Trial, change: Any) -> None:
    state.mood = p.decay * state.scalar("mood") + change
    prediction = p.baseline + state.mood
    trial.record(predicted_happiness=prediction)
    trial.observe(tw.Normal(prediction, p.noise), "happiness")


@tw.model(task="mood", **CHOICE_PARAMETERS)
def additive(p: Any, state: State, trial: Trial) -> None:
    """Choices alone, by a weighted sum of learned probability and shown magnitude."""
    choose_and_learn(p, state, trial)


@tw.model(
    task="mood",
    **CHOICE_PARAMETERS,
    **RATING_PARAMETERS,
    weight_belief=tw.real("effect of the expected chance of a win", typical=0.15, spread=0.2),
)
def happiness_surprise(p: Any, state: State, trial: Trial) -> None:
    """Additive choices, and happiness that follows recent expectations and prediction errors."""
    won, belief = choose_and_learn(p, state, trial)
    rate_happiness(p, state, trial, p.weight * (won - belief) + p.weight_belief * (belief - 0.5))


@tw.model(task="mood", **CHOICE_PARAMETERS, **RATING_PARAMETERS)
def happiness_outcome(p: Any, state: State, trial: Trial) -> None:
    """Additive choices, and happiness that follows recent wins and losses, however expected."""
    won, _ = choose_and_learn(p, state, trial)
    rate_happiness(p, state, trial, p.weight * (won - 0.5))
