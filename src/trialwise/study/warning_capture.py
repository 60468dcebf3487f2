"""Collects the library's warnings for the report."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from trialwise.core.errors import ConvergenceWarning, DataWarning


@contextmanager
def collect_warnings(messages: list[str]) -> Iterator[None]:
    """Append library warnings to `messages`. Non-convergence is reported from the fit instead."""
    with warnings.catch_warnings(record=True) as caught:
        for category in (DataWarning, ConvergenceWarning):
            warnings.simplefilter("always", category)
        warnings.filterwarnings("ignore", "Not converged")
        yield
    library_warnings = (
        w for w in caught if issubclass(w.category, DataWarning | ConvergenceWarning)
    )
    messages += [str(warning.message) for warning in library_warnings]
