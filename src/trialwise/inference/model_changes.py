"""Compares a model with the one that a saved fit used. An archive holds results, but no code."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from trialwise.core.errors import TrialwiseError, format_list
from trialwise.data.conversion import convert_trials
from trialwise.inference.estimators.point_estimates import build_participant_priors
from trialwise.inference.likelihood import LikelihoodEvaluator
from trialwise.inference.results import Fit
from trialwise.modeling.model import Model


class ModelChangedError(TrialwiseError):
    """The message names the difference."""


def attach_model(fit: Fit, model: Model) -> Fit:
    """Return `fit` with `model`, set to the fit's fixed values and priors."""
    links, fixed = fit.settings["links"], fit.settings["fixed"]
    if missing := sorted({*links, *fixed} - model.declared.keys()):
        raise ModelChangedError(f"it has no parameter {format_list(missing)}")
    for name, link in links.items():
        if (current := model.declared[name].link.name) != link:
            raise ModelChangedError(f"the link of {name} is {current}, and was {link}")
    model = model.free(*links).fix(**fixed)
    if list(model.estimated) != list(links):
        raise ModelChangedError(
            f"it estimates {format_list(model.estimated)}, and estimated {format_list(links)}"
        )
    fit = replace(fit, model=model, trials=convert_trials(fit.trials, model.kind, model.name))
    _require_same_outputs(fit)
    return _restore_priors(fit)


def _require_same_outputs(fit: Fit) -> None:
    model = fit.plan.model
    estimates = fit.participants[list(model.parameters)]
    evaluator = LikelihoodEvaluator(model, fit.trials)
    values = estimates.fillna(0.5).to_numpy()
    if not _are_close(
        evaluator.compute_log_likelihoods(values), fit.participants["log_likelihood"]
    ):
        raise ModelChangedError("it gives a different log-likelihood")
    signals = evaluator.compute_signals(values)
    # A user can add columns to the table. Format version 1 did not list the model's own.
    recorded = fit.settings.get("signal_columns", fit.signals.columns)
    if renamed := sorted(set(signals.columns) ^ set(recorded)):
        raise ModelChangedError(f"the signal {format_list(renamed)} was added or removed")
    # A blank estimate was not stored, so that participant's signals cannot be recomputed.
    rows = estimates.notna().all(axis=1).to_numpy()[fit.trials.participant_index]
    for name in signals.select_dtypes("number").columns.intersection(fit.signals.columns):
        if not _are_close(signals[name][rows], fit.signals[name][rows]):
            raise ModelChangedError(f"the signal {name} has different values")


def _are_close(actual: ArrayLike, expected: ArrayLike) -> bool:
    actual, expected = (np.asarray(values, float) for values in (actual, expected))
    return bool(np.allclose(actual, expected, rtol=1e-8, atol=1e-8, equal_nan=True))


def _restore_priors(fit: Fit) -> Fit:
    """A changed default prior must not reach the refits and checks of an earlier fit."""
    settings, changed = fit.settings, {}
    if stored := settings.get("population_priors"):
        current = fit.plan.prior_texts
        for name, text in stored.items():
            if current.get(name, text) != text:
                changed[name.partition("[")[0] if name.startswith("sigma_") else name] = text
    elif stored := settings.get("person_priors"):
        declared, priors = fit.plan.model.declared, build_participant_priors(fit.plan)
        for text, (name, prior) in zip(stored, priors.items(), strict=True):
            link = declared[name].link
            if text != prior.describe(name, link):  # so it was the default, on the link scale
                changed[f"{link.name}({name})"] = text.rpartition(" ~ ")[2]
    if not changed:
        return fit
    return replace(fit, settings=settings | {"priors": (settings["priors"] or {}) | changed})
