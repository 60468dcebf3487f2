"""Validates the numeric columns and the constants that a task kind declares."""

from collections.abc import Mapping
from numbers import Real

import numpy as np
import pandas as pd

from trialwise.core.arrays import Bools, Floats
from trialwise.core.errors import TrialwiseError
from trialwise.data.raw_table import RawTable
from trialwise.data.task_spec import Quantity, TaskSpec


def read_quantities(raw: RawTable, kind: TaskSpec, is_answered: Bools) -> dict[str, Floats]:
    """The kind's measurements, and its inputs, which every answered trial must have."""
    columns = {}
    for name, quantity in kind.measurements.items():
        columns[name] = raw.read_numbers(name)
        _check_range(raw, name, quantity, columns[name], ~np.isnan(columns[name]))
    if not kind.choices:
        is_answered = ~np.isnan(columns[kind.responses[0]])
    for name, quantity in kind.inputs.items():
        if name in raw.cells:
            columns[name] = raw.read_numbers(name, is_answered)
            _check_range(raw, name, quantity, columns[name], is_answered)
        else:
            columns[name] = np.full(len(is_answered), quantity.default, float)
    return columns


def _check_range(raw: RawTable, name: str, quantity: Quantity, values: Floats, rows: Bools) -> None:
    meaning = f": {quantity.meaning}" * bool(quantity.meaning)
    remedy = f"Give a number that is {quantity.describe_range()}{meaning}."
    raw.reject_rows(rows & ~quantity.contains(values), name, remedy)


def resolve_constants(
    kind: TaskSpec, overrides: Mapping[str, object], table: pd.DataFrame
) -> dict[str, float]:
    """Each of the kind's constants, from `overrides` or else from its default."""
    constants = {}
    for name, quantity in kind.constants.items():
        value = overrides.get(name, quantity.default)
        value = value(table) if name not in overrides and callable(value) else value
        if not isinstance(value, Real) or not quantity.contains(float(value)):
            raise TrialwiseError(f"{name} must be {quantity.describe_range()}, not {value!r}.")
        constants[name] = float(value)
    return constants
