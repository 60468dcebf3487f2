"""The companion model, which adjusts each prediction error for the outcome that it contains.

A pure outcome response loads on the unadjusted prediction error, but not on the adjusted one.
"""

import re
from collections.abc import Mapping
from dataclasses import replace

import pandas as pd

from trialwise.core.errors import TrialwiseError
from trialwise.data.raw_table import normalize_name
from trialwise.imaging.first_level.design import NUISANCE_PREFIX, Design, Event

COMPANION_SUFFIX = "_outcome_adjusted"
_COVARIATE_PREFIX = "companion_"
# The first-stage error's outcome is the value of the second-stage choice.
_OUTCOME_BY_ERROR = {
    "prediction_error": "outcome",
    "prediction_error1": "value2",
    "prediction_error2": "reward",
}


def _find_unadjusted_errors(event: Event) -> dict[str, str]:
    """Map each prediction-error modulator to its outcome signal, unless `event` includes it."""
    included = set(map(normalize_name, [*event.modulators.values(), *event.covariates.values()]))
    outcomes = {
        name: _OUTCOME_BY_ERROR.get(normalize_name(re.sub(r".*\((.+)\)\s*", r"\1", signal)))
        for name, signal in event.modulators.items()
    }
    return {name: x for name, x in outcomes.items() if x and x not in included}


def add_outcome_covariates(design: Design) -> Design:
    """A copy of `design` with the companion model's covariates added to its events."""
    if not design.outcome_check:
        return design
    events = {}
    for name, event in design.events.items():
        outcomes = _find_unadjusted_errors(event).values()
        added = {f"{_COVARIATE_PREFIX}{name}_{outcome}": outcome for outcome in outcomes}
        events[name] = replace(event, covariates={**event.covariates, **added})
    return replace(design, events=events)


def drop_outcome_covariates(events: pd.DataFrame) -> pd.DataFrame:
    return events.drop(columns=events.filter(like=NUISANCE_PREFIX + _COVARIATE_PREFIX).columns)


def name_companion_contrasts(
    design: Design, contrasts: Mapping[str, Mapping[str, float]]
) -> dict[str, str]:
    """Map each contrast on a prediction error to the name of its outcome-adjusted companion."""
    events = design.events.values() if design.outcome_check else ()
    errors = {name for event in events for name in _find_unadjusted_errors(event)}
    declared = [name for event in events for name in event.modulators]

    def is_error(regressor: str) -> bool:
        stems = [stem for stem in declared if f"{regressor}_".startswith(f"{stem}_")]
        return max(stems, key=len, default=None) in errors

    companions = {
        name: name + COMPANION_SUFFIX
        for name, weights in contrasts.items()
        if any(map(is_error, weights))
    }
    if reserved := [name for name in companions.values() if name in contrasts]:
        raise TrialwiseError(
            f"The contrast name {reserved[0]} is reserved for an outcome-adjusted map. Rename it."
        )
    return companions
