"""Flags shared by the commands that fit models."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cyclopts import Group, Parameter

import trialwise as tw
from trialwise.cli.flags import FlagGroup
from trialwise.cli.terminal import display_progress
from trialwise.options.fitting import EstimatorOptions, ModelOptions, PredictorOptions

EXIT_NOT_CONVERGED = 3


_FITTING = Parameter(name="*", group=Group("Fitting", sort_key=0))


@_FITTING
class EstimatorFlags(FlagGroup, models=(EstimatorOptions, ModelOptions)):
    def build_model(self, name: str) -> "tw.Model":
        from trialwise.models import get_model

        flags = self.parse_flags(*ModelOptions.OPTIONS)
        return get_model(name).free(*flags.get("free", ())).fix(**flags.get("fix", {}))

    def parse_keywords(self) -> dict[str, Any]:
        """The keyword arguments of `tw.fit` whose flags were set."""
        return self.parse_flags(*(k for k in self.OPTIONS if k not in ModelOptions.OPTIONS))


class _PredictorFlags(FlagGroup, models=(PredictorOptions,)):
    """A base class, so that the help lists these flags first."""


@_FITTING
class FittingFlags(
    EstimatorFlags, _PredictorFlags, models=(PredictorOptions, EstimatorOptions, ModelOptions)
):
    def requires_refit(self) -> bool:
        """Whether any flag is set that cannot apply to a saved fit."""
        return bool(self.parse_flags().keys() - {"by", "seed", "workers"})


DEFAULT_ESTIMATOR, DEFAULT_FITTING = EstimatorFlags(), FittingFlags()


@contextmanager
def display_fitting_progress() -> Iterator[Any]:
    """Display progress and suppress ConvergenceWarning, which the command's summary repeats."""
    with display_progress() as progress, warnings.catch_warnings():
        warnings.simplefilter("ignore", tw.ConvergenceWarning)
        yield progress
