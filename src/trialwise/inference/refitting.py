"""Refits an analysis with other options or another model."""

import re
from collections.abc import Collection, Mapping
from dataclasses import asdict
from typing import Any

from trialwise.inference.design.formulas import extend_adjustment
from trialwise.inference.design.plan import Request
from trialwise.inference.fitting import fit
from trialwise.inference.mcmc.runner import Sampling
from trialwise.inference.results import Fit
from trialwise.modeling.model import Model


def refit(original: Fit, model: Model | None = None, **changes: Any) -> Fit:
    """`changes` are keywords of `fit`. Another `model` gets the settings that apply to it."""
    settings = original.settings
    keywords = (*asdict(Request()), *asdict(Sampling()), "method", "seed", "starts", "bounds")
    options = {key: settings[key] for key in keywords}
    if model is not None:
        model = model.for_fitting()
        dropped_parameters = original.plan.model.estimated.keys() - model.estimated.keys()
        options = drop_parameter_options(options, dropped_parameters) | {
            "formula": _transfer_formulas(original, model)
        }
        dropped_predictors = [
            p.text
            for name, p in original.plan.stated_predictors.items()
            if name in dropped_parameters
        ]
        options["adjust"] = extend_adjustment(options["adjust"], dropped_predictors)
    refitted = fit(original.trials, model or original.plan.model, **options | changes)
    refitted.settings.update({key: settings[key] for key in ["part"] if key in settings})
    return refitted


def match_fixed_parameters(model: Model, original: Fit) -> Model:
    """`model` with each shared parameter fixed or free as in `original`."""
    fitted_model = original.plan.model
    return model.fix(
        **{n: fitted_model.fixed.get(n) for n in fitted_model.declared if n in model.declared}
    )


def drop_parameter_options(
    options: Mapping[str, Any], parameters: Collection[str]
) -> dict[str, Any]:
    """Keywords of `fit`, without the priors, bounds and correlations of `parameters`."""

    def is_dropped(key: str) -> bool:
        patterns = (
            rf"(mu_|sigma_)?{n}|\w+\({n}\)|(b|effect)_{n}(_.*)?" for n in map(re.escape, parameters)
        )
        return any(re.fullmatch(pattern, key) for pattern in patterns)

    filtered = dict(options)
    for name in filtered.keys() & {"priors", "bounds"}:
        filtered[name] = {
            key: x for key, x in (filtered[name] or {}).items() if not is_dropped(key)
        }
    if isinstance(filtered.get("correlated"), list | tuple):
        filtered["correlated"] = [name for name in filtered["correlated"] if name not in parameters]
    return filtered


def _transfer_formulas(original: Fit, model: Model) -> list[str]:
    """A new parameter inherits the formula of its stem (alpha for alpha_pos), or a shared one."""
    texts = {name: predictors.text for name, predictors in original.plan.stated_predictors.items()}
    texts_by_stem = {name.partition("_")[0]: text for name, text in texts.items() if text}
    shared_text = next(iter(texts.values())) if len(set(texts.values())) == 1 else ""
    transferred = {
        name: texts.get(name, texts_by_stem.get(name.partition("_")[0], shared_text))
        for name in model.estimated
    }
    return [f"{name} ~ {text}" for name, text in transferred.items() if text]
