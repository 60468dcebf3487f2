"""Parameter declarations with the priors of Suzuki et al. 2023, which suit scaled outcomes."""

from collections.abc import Callable

import trialwise as tw
from trialwise.modeling.parameters import Parameter


def _with_unit_scale_priors(declare: Callable[..., Parameter]) -> Callable[..., Parameter]:
    return lambda meaning, **settings: declare(meaning, **settings).with_unit_scale_priors()


unit, positive, real = map(_with_unit_scale_priors, (tw.unit, tw.positive, tw.real))

# A wrong fixed value mimics a difference between two learning rates, so fits estimate it.
START = real("starting value of every option", fixed=0, free_in_fits=True, in_outcome_units=True)
