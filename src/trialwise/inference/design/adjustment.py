"""Extends each formula's predictors to the other parameters.

A group difference in one parameter is absorbed by a correlated one if only that one has the
predictor, and is then reported as its effect.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache

from trialwise.core.errors import DataError
from trialwise.data.trials import Trials
from trialwise.inference.design.formulas import Predictors
from trialwise.inference.design.matrices import Design
from trialwise.modeling.binding import BoundModel
from trialwise.modeling.model import Model
from trialwise.modeling.splits import is_constant_within

CONDITION_FACTOR = "factor(condition)"


def needs_start_per_condition(model: Model, trials: Trials) -> bool:
    """Whether `model` estimates one `start` for both gain and loss conditions.

    Initial values differ between those conditions, and learning rates would absorb the difference.
    """
    table = trials.table
    is_start_estimated = "start" in model.estimated and model.declared["start"].in_outcome_units
    if not is_start_estimated or "condition" not in table or not trials.kind.outcome:
        return False
    scored = table[trials.count_scored_responses() > 0]
    outcomes = scored.groupby("condition", observed=True)[trials.kind.outcome]
    has_gain, has_loss = outcomes.max() > 0, outcomes.min() < 0
    return bool((has_gain & ~has_loss).any() and (has_loss & ~has_gain).any())


def adjust_predictors(
    stated: Mapping[str, Predictors],
    model: Model,
    trials: Trials,
    build_design: Callable[[Predictors], Design],
    is_estimable: Callable[[Design], bool],
    *,
    adjust: bool,
    nuisance: Predictors,
    split_start: bool,
) -> tuple[dict[str, Predictors], list[str]]:
    """Return each parameter's predictors, and notices about those that exceed a design's limits.

    `nuisance` are further predictors to adjust for, which no parameter's formula states.
    With `split_start`, `start` is also adjusted for the condition.
    Whatever `adjust` is, a parameter that initialises state takes a predictor that changes within
    a sequence only if its formula names it.
    """
    trace = cache(lambda: BoundModel(replace(model, splits={}), trials, linked=False))
    notices: dict[str, None] = {}

    def is_applicable(name: str, predictors: Predictors) -> bool:
        split = build_design(predictors).split
        if split is None or is_constant_within(
            split.get_cell_indices(trials), trace().sequence_ids
        ):
            return True
        step = trace().trace
        inputs = dict(zip(model.estimated, step.parameters, strict=True))
        return inputs[name] not in step.initial_dependencies

    def is_valid(name: str, predictors: Predictors) -> bool:
        return is_applicable(name, predictors) and is_estimable(build_design(predictors))

    def extend(name: str, predictors: Predictors, additions: list[Predictors]) -> Predictors:
        for addition in additions:
            try:
                if is_valid(name, candidate := predictors.union(addition)):
                    predictors = candidate
            except DataError as error:
                variables = ", ".join(addition.variables)
                notices[f"{name} is not adjusted for {variables}. {error}"] = None
        return predictors

    shared_terms = [
        term for source in (*stated.values(), nuisance) for term in source.separate_terms()
    ]
    adjusted = {}
    for name, predictors in stated.items():
        is_restricted = predictors.names_parameter and not predictors.variables  # `beta ~ 1`
        if not (predictors.names_parameter or is_applicable(name, predictors)):
            predictors = extend(name, Predictors(), predictors.separate_terms())
        if adjust and not is_restricted:
            predictors = extend(name, predictors, list(dict.fromkeys(shared_terms)))
            if name == "start" and split_start and "condition" not in predictors.variables:
                predictors = extend(name, predictors, [Predictors(terms=((CONDITION_FACTOR,),))])
        adjusted[name] = predictors
    return adjusted, list(notices)
