"""A finished fit."""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING

from trialwise.inference.fit_data import FitData

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False)
class Fit(FitData):
    """population    a row per population quantity (and group); empty for mle and map
    effects       a row per difference or slope; empty without groups or a formula
    participants  estimates in natural units, indexed by participant
    signals       what the rule recorded on each trial, at those estimates
    posterior     the draws, as ArviZ expects them; empty without a population
    sample_stats  divergences, acceptance rates and step sizes; None unless sampled by mcmc
    settings      everything that the fit assumed
    problems      why it did not converge, if it did not
    notices       what else limits its conclusions
    model         None if it is a user's own, and was not given to `load`
    """

    def plot(self) -> "Figure":
        """The typical parameters' posteriors by group and level, or participants' estimates."""
        from trialwise.inference import figures

        return figures.plot_estimates(self)

    def plot_effects(self) -> "Figure":
        """The posterior of each difference and slope."""
        from trialwise.inference import figures

        return figures.plot_effects(self)

    def save(self, folder: str | os.PathLike[str], *, plot: bool = False) -> None:
        """Write the tables, the archive and any figures. They replace only an earlier fit's."""
        from trialwise.inference.archive import save_fit

        save_fit(self, folder, plot=plot)
