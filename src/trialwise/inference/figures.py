"""Converts a fit's draws to the tables that `plots` takes."""

import re

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from trialwise import plots
from trialwise.core.errors import TrialwiseError
from trialwise.core.option_syntax import format_option
from trialwise.inference.fit_data import HIERARCHICAL_METHODS, FitData


def plot_estimates(fit: FitData) -> Figure:
    if fit.settings["method"] not in HIERARCHICAL_METHODS:
        links = fit.settings["links"]
        # On a linear axis, one estimate on a ridge would compress all the others.
        logs = {f"log10 {n}": np.log10(fit.participants[n]) for n in links if links[n] == "log"}
        names = [f"log10 {name}" if link == "log" else name for name, link in links.items()]
        return plots.measure(fit.participants.assign(**logs), names)
    tables = []
    for group, population in zip(fit.plan.members, fit.get_population_draws(), strict=True):
        medians = fit.plan.compute_medians(population)
        for name, design in fit.plan.designs.items():
            factors = {part.variable.name: None for c in design.columns for part in c if part.level}
            for level in design.reference_grid or [""]:
                values = medians[f"{name}[{level}]" if level else name]
                is_coded = re.fullmatch(r"[-\d., ]+", level) and list(factors) != ["group"]
                level_label = f"{', '.join(factors)} = {level}" if is_coded else level
                label = ", ".join(filter(None, [group, level_label]))
                tables.append(pd.DataFrame({"parameter": name, "group": label, "value": values}))
    return plots.posteriors(pd.concat(tables))


def plot_effects(fit: FitData, table: pd.DataFrame | None = None) -> Figure:
    """`table` is `fit.effects` with a column `level`, which sets each difference's colour."""
    if fit.effects.empty:
        raise TrialwiseError(
            f"This fit has no effects. Refit with {format_option('by')} or "
            f"{format_option('formula')}."
        )
    link_draws, natural_draws = (
        fit.posterior[f"effect_{scale}"].to_numpy() for scale in ("link", "natural")
    )
    draws = np.where(np.isnan(natural_draws), link_draws, natural_draws)
    table = fit.effects if table is None else table
    return plots.differences(table, draws.reshape(-1, len(table)).T)
