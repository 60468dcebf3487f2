"""The built-in models. They use only the interface that users' own models do."""

from dataclasses import replace

from trialwise.core.errors import TrialwiseError, format_unknown
from trialwise.execution.user_code import is_file_reference, load_reference, split_reference
from trialwise.modeling.model import Model
from trialwise.models.adaptation import adaptation
from trialwise.models.choice_trace import trace, trace2
from trialwise.models.discounting import exponential, hyperbolic
from trialwise.models.hybrid import hybrid, hybrid_betas, hybrid_one_rate, model_based, model_free
from trialwise.models.mood import additive, happiness_outcome, happiness_surprise
from trialwise.models.motor import motor
from trialwise.models.pearce_hall import pearce_hall
from trialwise.models.q_learning import rl1, rl2, rl3, rl4, transfer
from trialwise.models.relative import relative
from trialwise.models.unchosen import forgetting, forgone
from trialwise.models.volatile_kalman import vkf, vkf_linear

MODELS = {
    model.name: model
    for model in (
        *(rl1, rl2, rl3, rl4, trace, trace2, motor, forgetting, forgone),
        *(transfer, adaptation, relative, pearce_hall, vkf, vkf_linear),
        *(hybrid, hybrid_one_rate, hybrid_betas, model_free, model_based),
        *(hyperbolic, exponential),
        *(additive, happiness_surprise, happiness_outcome),
    )
}


def get_model(model: str | Model) -> Model:
    """A built-in model by its name, a user's by `file.py:name`, or the model itself."""
    if isinstance(model, Model):
        return model
    if not isinstance(model, str):
        raise TrialwiseError("Give a model's name, or a function decorated with @tw.model(...).")
    if is_file_reference(model):
        remedy = "Put @tw.model(...) above its function."
        loaded: Model = load_reference(
            model, "model", lambda value: isinstance(value, Model), remedy
        )
        # A variant made by .fix would otherwise be reported under its parent's name.
        return replace(loaded, name=split_reference(model)[1])
    if model.casefold() not in MODELS:
        raise TrialwiseError(
            f"{format_unknown('model', model, MODELS)} Give your own as FILE.py:NAME."
        )
    return MODELS[model.casefold()]
