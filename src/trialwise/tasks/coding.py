"""Checks that choice codes name the intended options, in kinds whose options are not symmetric."""

import numpy as np
import pandas as pd

from trialwise.core.errors import DataError, format_list
from trialwise.core.option_syntax import format_option
from trialwise.data.trials import Trials

_CRITICAL_Z = 4


def require_numeric_codes(trials: Trials, first: str, second: str) -> None:
    """`first` and `second` describe options 1 and 2."""
    if (labels := trials.labels["choice"]) not in (["0", "1"], ["1", "2"]):
        raise DataError(
            f"{trials.raw.source}: the choices are {format_list(labels)}, which does not say which "
            f"is {second}. Recode {first} as 1 and {second} as 2, with {format_option('recode')}."
        )


def reject_reversed_choices(trials: Trials, advantage: "pd.Series[float]", second: str) -> None:
    """Option 2, which `second` describes, must not get rarer as its `advantage` grows."""
    rows = pd.DataFrame({"advantage": advantage, "choice": trials.table["choice"]})
    # Within participants, since an adaptive task offers more to those who reject more.
    rows = (rows - rows.groupby(trials.participant_index).transform("mean")).dropna()
    products = (rows["advantage"] * rows["choice"]).to_numpy()
    is_reversed = products.sum() < -_CRITICAL_Z * np.linalg.norm(products)
    if is_reversed and not trials.is_confirmed("choice"):
        raise DataError(
            f"{trials.raw.source}: choice {trials.labels['choice'][1]} should be {second}, but it "
            f"gets rarer as that option pays more. Swap the two codes with "
            f"{format_option('recode')}. If they are right, add "
            f"{format_option('confirm', 'choice')}."
        )
