"""Reads trials of any registered kind."""

import os
import warnings
from collections.abc import Mapping
from typing import Any

from trialwise.core.errors import DataWarning, TrialwiseError, format_unknown
from trialwise.data.options import resolve_reading_settings
from trialwise.data.reader import load_trials
from trialwise.data.sources import Source
from trialwise.data.task_spec import TaskSpec
from trialwise.data.trials import Trials
from trialwise.options.base import document_options
from trialwise.options.reading import ReadingOptions
from trialwise.tasks import KINDS
from trialwise.tasks.lookup import get_kind

BUILT_IN_CONSTANTS = [name for kind in KINDS.values() for name in kind.constants]


@document_options(ReadingOptions)
def read_trials(
    source: Source,
    participants: Source | None = None,
    columns: Mapping[str, str] | None = None,
    *,
    kind: str | TaskSpec | None = None,
    mapping: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> Trials:
    """Read and check trials from `source`: a file, a directory, a glob or a DataFrame.

    `kind` can also be a model's `.kind`. The built-in kinds' constants are `settings` too.
    """
    overrides = {"columns": columns, "kind": kind, **settings}
    reading = resolve_reading_settings(mapping, overrides, BUILT_IN_CONSTANTS)
    kinds = list(KINDS.values()) if reading.kind is None else [get_kind(reading.kind)]
    for name in reading.constants.keys() - {*BUILT_IN_CONSTANTS, *kinds[0].constants}:
        raise TrialwiseError(
            format_unknown("constant", name, [n for k in kinds for n in k.constants])
        )
    trials = load_trials(source, participants, reading, kinds)
    for message in trials.warnings:
        warnings.warn(message, DataWarning, stacklevel=2)
    return trials
