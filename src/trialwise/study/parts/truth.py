"""For simulated data: each estimate's true value, from the generating parameters."""

import numpy as np
import pandas as pd

from trialwise.core.arrays import Floats
from trialwise.inference.design.contrasts import build_contrasts
from trialwise.inference.results import Fit
from trialwise.inference.summaries import compute_effect_draws
from trialwise.study.inputs import Study


def get_true_parameters(study: Study, fit: Fit, *, link_scale: bool = False) -> pd.DataFrame:
    """By participant, the fit's parameters that have a true value for every participant.

    They are in natural units, or on the link scale if `link_scale`.
    """
    if (table := study.truth) is None:
        return pd.DataFrame(index=fit.participants.index)
    if (subset := fit.settings.get("part")) and subset["column"] in table:
        table = table[table[subset["column"]].astype("str") == subset["value"]]
    table = table.drop_duplicates("participant", keep=False).set_index("participant")
    values = table.filter(list(fit.plan.model.parameters)).select_dtypes("number")
    values = values.reindex(fit.participants.index).dropna(axis=1)
    for name in values.columns if link_scale else ():
        link = fit.plan.model.parameters[name].link
        values[name] = link.forward(link.clip(values[name]))
    return values


def _fit_coefficients(fit: Fit, participants: pd.DataFrame) -> list[Floats]:
    """Each group's coefficients, by least squares on the link scale, as a single draw."""
    plan, coefficients = fit.plan, []
    parameters = plan.model.parameters
    values = participants.reindex(columns=list(parameters))
    link_values = np.transpose(
        [p.link.forward(p.link.clip(values[n])) for n, p in parameters.items()]
    )
    for members in plan.members.values():
        design = plan.hierarchical_prior.design[members].reshape(-1, len(plan.columns))
        coefficients.append(
            np.linalg.lstsq(design, np.nan_to_num(link_values[members]).ravel())[0][None, None]
        )
    return coefficients


def add_true_values(study: Study, fit: Fit) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The fit's population and effects. An effect's truth is in natural units, if it has any."""
    participants, plan = get_true_parameters(study, fit), fit.plan
    parameters = [
        name
        for name, components in plan.model.estimated.items()
        if set(components) <= set(participants)
    ]
    if not parameters:
        return fit.population, fit.effects
    populations = _fit_coefficients(fit, participants)
    names = {
        *parameters,
        *(f"{name}[{level}]" for name in parameters for level in plan.designs[name].reference_grid),
    }
    typical = {
        (group, name): value.item()
        for group, population in zip(plan.members, populations, strict=True)
        for name, value in plan.compute_medians(population).items()
        if name in names
    }
    rows = fit.population.to_dict("records")
    population = fit.population.assign(
        truth=[typical.get((row.get("group"), row["name"]), np.nan) for row in rows]
    )
    if fit.effects.empty:
        return population, fit.effects
    link_values, natural = compute_effect_draws(plan, build_contrasts(plan), populations)[
        :, :, 0, 0
    ]
    values = pd.Series(natural).fillna(pd.Series(link_values))
    return population, fit.effects.assign(
        truth=values.where(fit.effects["parameter"].isin(parameters))
    )
