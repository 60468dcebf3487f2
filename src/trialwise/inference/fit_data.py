"""The contents of a fit. Saving and plotting depend on this, and `results.Fit` on them."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from trialwise.core.arrays import Floats
from trialwise.core.display import Displayable
from trialwise.core.errors import TrialwiseError
from trialwise.core.option_syntax import format_option
from trialwise.data.trials import Trials
from trialwise.inference.design.plan import Plan, Request
from trialwise.modeling.model import Model

if TYPE_CHECKING:
    import xarray as xr

HIERARCHICAL_METHODS = ("mcmc", "vi", "em")
_BETWEEN_LEVELS = r"^cor_(?P<parameter>\w+)\[(?P<first>.*)\]_(?P=parameter)\[(?P<second>.*)\]$"
_METHOD_DESCRIPTIONS = {
    "mcmc": "hierarchical sampling",
    "vi": "variational Bayes",
    "em": "empirical-Bayes EM",
    "map": "per-person MAP",
    "mle": "per-person maximum likelihood",
    "pooled": "pooled maximum likelihood",
}


def escape_variable_name(name: str) -> str:
    """NetCDF treats a slash as a group separator."""
    return name.replace("/", "\N{DIVISION SLASH}")


def select_reported_fixed_values(fixed: dict[str, float]) -> dict[str, float]:
    """Fixed parameters, apart from the start at 0 that is every model's convention."""
    return {name: value for name, value in fixed.items() if (name, value) != ("start", 0)}


@dataclass(frozen=True, eq=False, repr=False)
class FitData(Displayable):
    """The fields of `Fit`, which documents them, and what follows from those alone."""

    population: pd.DataFrame
    effects: pd.DataFrame
    participants: pd.DataFrame
    signals: pd.DataFrame
    posterior: "xr.Dataset"
    settings: dict[str, Any]
    problems: tuple[str, ...]
    notices: tuple[str, ...]
    trials: Trials
    model: Model | None
    sample_stats: "xr.Dataset | None" = None

    @property
    def converged(self) -> bool:
        return not self.problems

    @property
    def reliability(self) -> pd.DataFrame:
        """The correlation of a parameter between each two levels of a within-person factor."""
        names = self.population.get("name", pd.Series(dtype="str")).astype("str")
        table = names.str.extract(_BETWEEN_LEVELS).dropna()
        table = table[~table["parameter"].isin(self.settings.get("unreported_splits", []))]
        table = table.join(self.population.drop(columns="name", errors="ignore"))
        counts = []
        for row in table.to_dict("records"):
            estimates = self.participants[
                [f"{row['parameter']}[{row[k]}]" for k in ("first", "second")]
            ]
            in_group = self.participants["group"] == row["group"] if "group" in row else True
            counts.append(int((estimates.notna().all(axis=1) & in_group).sum()))
        # With no participant at both levels, the correlation is only its prior.
        return table.assign(people=counts).query("people > 0").reset_index(drop=True)

    @cached_property
    def plan(self) -> Plan:
        if self.model is None:
            if self.settings["built_in"]:
                raise TrialwiseError(
                    f"The model {self.settings['model']} has changed since this fit. Fit it again."
                )
            example = format_option("model", "FILE.py:NAME")
            raise TrialwiseError(
                f"{self.settings['model']} is not a built-in model, and a saved fit holds no code. "
                f"Give it again, as in {example} or tw.load(path, model)."
            )
        request = Request(**{name: self.settings[name] for name in Request.__dataclass_fields__})
        return Plan(self.trials, self.model, request)

    def get_population_draws(self) -> list[Floats]:
        """Each group's, as [draw, M] in the form of the plan's structure."""
        self._require_posterior()
        values = np.array([self.posterior[escape_variable_name(name)] for name in self.plan.names])
        by_group = values.reshape(len(values), -1, len(self.plan.members))
        return [self.plan.convert_from_reported(part) for part in np.moveaxis(by_group, -1, 0)]

    def get_participant_draws(self) -> NDArray[np.float32]:
        """[parameter, draw, participant], in natural units."""
        self._require_posterior()
        values = np.array(
            [self.posterior[escape_variable_name(n)] for n in self.plan.model.parameters]
        )
        return values.reshape(len(values), -1, values.shape[-1])

    def _require_posterior(self) -> None:
        if self.settings["method"] not in HIERARCHICAL_METHODS:
            method = format_option("method", self.settings["method"])
            raise TrialwiseError(f"A fit by {method} has no posterior.")

    def format_heading(self) -> str:
        settings, scored_count = self.settings, self.participants["trials_scored"].sum()
        constants = "".join(
            f"{name} = {x:g}, "
            for name, x in select_reported_fixed_values(settings["fixed"]).items()
        )
        if self.trials.kind.outcome:
            constants += f"outcomes divided by {settings['outcome_scale']:g}, "
        method = _METHOD_DESCRIPTIONS[settings["method"]]
        return (
            f"{settings['model']} fitted to {scored_count:,} scored trials from "
            f"{len(self.participants):,} participants by {method} "
            f"({constants}seed {settings['seed']})"
        )

    def verdict(self) -> str:
        """Whether the estimates can be trusted, and then the reading warnings and notices."""
        lines, accuracy = [], self.settings.get("accuracy", {})
        if self.problems:
            limit_text = f" at the cap of {self.settings['max_iterations']:,} iterations"
            is_sampled = self.settings["method"] == "mcmc"
            remedy = (
                f"Raise {format_option('max_iterations')}"
                if is_sampled
                else f"Use {format_option('method', 'mcmc')}"
            )
            lines = [
                f"Not converged{limit_text * is_sampled}:",
                *(f"  {text}" for text in self.problems),
            ]
            lines.append(f"Do not report these estimates. {remedy}, or try a simpler model.")
        elif self.settings["method"] == "mcmc":
            r_hat, ess = self.population["r_hat"].max(), self.population["ess_bulk"].min()
            lines = [f"Converged: worst R-hat {r_hat:.3f}, least bulk ESS {ess:,.0f}."]
        elif accuracy.get("passed"):
            lines = [
                f"The approximation passed its check (Pareto k {accuracy['pareto_k']:.2f}, ESS "
                f"{accuracy['ess']:,.0f}), and is corrected by importance sampling."
            ]
        notices = (*self.trials.warnings, *self.notices)
        return "\n".join([*lines, *(f"Note: {notice}" for notice in notices)])

    def get_display_tables(self) -> dict[str, pd.DataFrame]:
        columns = ["parameter", "term", "contrast", "group", "mean", "hdi_low", "hdi_high"]
        effects = self.effects.filter([*columns, "bayes_factor", "bf_is_bound", "evidence"])
        if not len(self.population):
            return {"participants": self.participants}
        return {"population": self.population, "effects": effects}

    def get_display_notes(self) -> list[str]:
        return [self.verdict()]
