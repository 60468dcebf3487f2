"""An estimator's output, before `fit` adds the labels that all estimators share."""

from dataclasses import dataclass, field
from typing import Any

import pandas as pd
import xarray as xr

from trialwise.core.arrays import Floats
from trialwise.execution.threads import Progress
from trialwise.inference.estimators.parameter_bounds import Bounds
from trialwise.inference.mcmc.runner import Sampling


@dataclass(frozen=True)
class EstimatorOptions:
    """The keywords of `fit` that configure an estimator."""

    method: str
    seed: int
    sampling: Sampling
    starts: int
    bounds: Bounds
    bayes_factors: bool
    workers: int | None
    progress: Progress


@dataclass
class EstimatorResult:
    values: Floats  # [participant, parameter], in natural units
    uncertainty: tuple[str, Floats]  # the columns' suffix, and [participant, parameter]
    columns: dict[str, Any] = field(default_factory=dict)  # additional columns, by participant
    population: pd.DataFrame = field(default_factory=pd.DataFrame)
    effects: pd.DataFrame = field(default_factory=pd.DataFrame)
    posterior: xr.Dataset = field(default_factory=xr.Dataset)
    settings: dict[str, Any] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    sample_stats: "xr.Dataset | None" = None
