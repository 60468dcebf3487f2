"""Draws simulated participants' parameters from specified distributions."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from trialwise.core.arrays import Floats
from trialwise.core.errors import TrialwiseError, format_unknown, require_count
from trialwise.modeling.model import Model
from trialwise.modeling.parameters import Parameter
from trialwise.stats.priors import parse_prior

type Distribution = float | tuple[float, float] | str
type Distributions = Mapping[str, Distribution]
_MAX_REJECTION_ROUNDS = 200


def create_participant_ids(participant_count: int) -> pd.Index:
    require_count("participants", participant_count, 1, 1_000_000)
    return pd.Index(
        [f"s{k + 1:0{len(str(participant_count))}}" for k in range(participant_count)],
        name="participant",
    )


def draw_participants(
    model: Model, participant_count: int, distributions: Distributions, rng: np.random.Generator
) -> pd.DataFrame:
    ids = create_participant_ids(participant_count)
    for name in distributions:
        if name not in model.parameters:
            raise TrialwiseError(format_unknown("parameter", name, model.parameters))
    columns = {
        name: _draw_parameter(
            name,
            parameter,
            distributions.get(name, (parameter.typical, parameter.spread)),
            participant_count,
            rng,
        )
        for name, parameter in model.parameters.items()
    }
    return pd.DataFrame(columns, ids)


def to_link_normal(
    name: str, parameter: Parameter, specification: Distribution
) -> tuple[float, float]:
    """Convert (typical value, SD) to a mean and SD on the link scale."""
    link = parameter.link
    if (
        not isinstance(specification, tuple | list)
        or len(specification) != 2
        or not (link.low < specification[0] < link.high and specification[1] >= 0)
    ):
        raise TrialwiseError(
            f"Give {name} a typical value between {link.low} and {link.high}, "
            f"and an SD of at least 0, not {specification}."
        )
    return float(link.forward(np.array(specification[0]))), specification[1]


def _draw_parameter(
    name: str,
    parameter: Parameter,
    specification: Distribution,
    participant_count: int,
    rng: np.random.Generator,
) -> Floats:
    noise, link = rng.standard_normal(participant_count), parameter.link
    if isinstance(specification, tuple | list):
        mean, sd = to_link_normal(name, parameter, specification)
        with np.errstate(over="ignore"):  # an infinite value is rejected later, by name
            return link.inverse(mean + sd * noise)
    if not isinstance(specification, str):
        return np.full(participant_count, specification)
    distribution, values = parse_prior(name, specification), np.full(participant_count, np.nan)
    for _ in range(_MAX_REJECTION_ROUNDS):  # rejection sampling truncates it to the range
        if not (is_rejected := ~((link.low < values) & (values < link.high))).any():
            return values
        values[is_rejected] = distribution.draw(int(is_rejected.sum()), rng)
    raise TrialwiseError(
        f"{specification} lies mostly outside {name}'s range, {link.low} to {link.high}."
    )
