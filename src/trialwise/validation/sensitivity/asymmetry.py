"""Checks whether a difference between two learning rates has another cause."""

from typing import Any

import numpy as np
import pandas as pd

from trialwise.core.errors import TrialwiseError
from trialwise.inference import summaries
from trialwise.inference.refitting import match_fixed_parameters, refit
from trialwise.inference.results import Fit
from trialwise.modeling.model import Model
from trialwise.models import get_model
from trialwise.validation.sensitivity.variants import (
    AS_FITTED,
    Robustness,
    compare_variants,
    require_posterior_draws,
)

RATES = ("alpha_pos", "alpha_neg")
_WITH_PERSEVERATION = {"rl2": "rl4", "rl4": "trace2", "trace2": "rl4"}
_SHIFT_THRESHOLD = 2.0  # of the original's posterior SD; another model always moves it somewhat


def asymmetry(fit: Fit, perseveration: str | Model | None = None, **options: Any) -> Robustness:
    """`alpha_pos - alpha_neg` as fitted, with perseveration, and with a free starting value.

    Leaving out either can cause a spurious asymmetry. For a model of your own, give its counterpart
    with `perseveration`. `options` go to `fit`.
    """
    require_posterior_draws(fit)
    model = fit.plan.model
    if not has_asymmetry(model):
        raise TrialwiseError(f"{model.name} does not estimate both {' and '.join(RATES)}.")
    alternatives, skipped = {}, []
    if perseveration is None and fit.settings["built_in"]:
        perseveration = _WITH_PERSEVERATION.get(model.name)
    if perseveration is None:
        skipped.append(f"Perseveration was not checked. Name a model that adds it to {model.name}.")
    elif not has_asymmetry(alternative := get_model(perseveration)):
        raise TrialwiseError(f"{alternative.name} does not estimate both {' and '.join(RATES)}.")
    else:
        alternatives[alternative.name] = match_fixed_parameters(alternative, fit)
    if "start" in model.fixed:
        alternatives["free start"] = model.free("start")
    elif "start" not in model.declared:
        skipped.append(f"A wrong start was not checked, since {model.name} has no `start` to free.")
    versions = {AS_FITTED: fit} | {
        name: refit(fit, variant, bayes_factors=False, **options)
        for name, variant in alternatives.items()
    }
    tables = [
        tabulate_asymmetries(version).assign(version=name) for name, version in versions.items()
    ]
    table, changes = compare_variants(pd.concat(tables, ignore_index=True), _SHIFT_THRESHOLD)
    return Robustness(table, (*changes, *skipped))


def has_asymmetry(model: Model) -> bool:
    return all(name in model.estimated for name in RATES)


def tabulate_asymmetries(fit: Fit) -> pd.DataFrame:
    """In natural units, for the typical participant of each group and level, then contrasts."""
    plan, differences = fit.plan, {}
    shape = (fit.posterior.sizes["chain"], fit.posterior.sizes["draw"])
    levels = [list(plan.designs[name].reference_grid) for name in RATES]
    if all(levels) and levels[0] != levels[1]:
        raise TrialwiseError(f"Give {' and '.join(RATES)} the same factors in the formula.")
    groups = (
        plan.variables.order_levels(pd.Series(list(plan.members), name=plan.request.by))
        if plan.labels is not None
        else [None]
    )
    draws = dict(zip(plan.members, fit.get_population_draws(), strict=True))
    for group in groups:
        typical = plan.compute_medians(draws[group])
        for level in max(levels, key=len) or [""]:
            high, low = (typical.get(f"{name}[{level}]", typical[name]) for name in RATES)
            differences[", ".join(filter(None, [group, level]))] = (high - low).reshape(shape)
    (reference, first), *others = differences.items()
    differences |= {f"({name}) - ({reference})": values - first for name, values in others}
    summary = summaries.describe_draws(np.array(list(differences.values())), diagnose=False)
    labels = {"group": list(differences), "quantity": " - ".join(RATES), "is_effect": True}
    return pd.DataFrame(labels | summary).assign(converged=fit.converged)
