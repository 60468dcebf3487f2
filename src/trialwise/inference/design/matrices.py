"""One parameter's design matrix, with a row per participant and within-participant cell."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from trialwise.core.arrays import Bools, Floats, Ints
from trialwise.core.errors import DataError, format_list
from trialwise.data.raw_table import format_cell
from trialwise.inference.design.formulas import Predictors
from trialwise.inference.design.variables import MIN_GROUP_SIZE, Variable, Variables, standardise
from trialwise.modeling.splits import Split

MAX_CELLS = 12
WITHIN_SUFFIX, _BETWEEN_SUFFIX = " (within)", " (between)"
_MAX_COLUMNS, _MAX_SD_GROUPS = 60, 8


class ColumnFactor(NamedTuple):
    """One variable in a design matrix column: a covariate, or a level of a factor."""

    variable: Variable
    level: str = ""
    is_contrast: bool = True  # from the reference level


@dataclass(frozen=True)
class Design:
    split: Split | None
    columns: Sequence[Sequence[ColumnFactor]]  # the intercept is first, and has no parts
    matrix: Floats  # [participant, cell, column]
    observed: Bools  # [participant, cell]
    reference_grid: dict[str, Floats]  # a row per combination of levels, at mean covariates
    sd_groups: "pd.Categorical[str]"  # each participant's variance group
    within: Sequence[Variable]
    scales: dict[str, tuple[float, float]]  # each covariate's mean and SD


def build_design(predictors: Predictors, variables: Variables) -> Design:
    participant_count = len(variables.rows.participants)
    used = {name: variables[name] for name in predictors.variables}
    within = {
        n: v
        for n, v in used.items()
        if v.collapse_by_unit(variables.participant_index, participant_count) is None
    }
    for name in set(predictors.random) - within.keys():
        raise DataError(
            f"{name} never changes within a participant. Remove ({name} | participant)."
        )
    for variable in within.values():
        _reject_sporadic_variation(variable, variables)
    split, cell, cell_values = _build_split(within, variables)
    cell_count = len(split.cells) if split else 1
    unit_index = variables.participant_index * cell_count + cell
    observed = (
        np.bincount(unit_index, minlength=participant_count * cell_count).reshape(
            participant_count, cell_count
        )
        > 0
    )

    grid, scales, terms = {}, {}, list(predictors.terms)
    for name in dict.fromkeys(name for term in predictors.terms for name in term):
        variable = used[name]
        values = np.asarray(
            variable.collapse_by_unit(unit_index, participant_count * cell_count)
        ).reshape(participant_count, cell_count)
        if name not in within:
            values = np.fmax.reduce(values, axis=1, keepdims=True)
        components = {name: cell_values.get(name, values)}
        if not variable.levels:
            components = {}
            for suffix, part in _decompose_covariate(
                variable.name, variable.transform(values)
            ).items():
                key = name + suffix * (suffix == _BETWEEN_SUFFIX)
                used[key] = replace(variable, name=variable.name + suffix)
                scales[used[key].name] = float(np.nanmean(part)), float(np.nanstd(part, ddof=1))
                components[key] = standardise(part)
                if key != name:
                    terms += [tuple(key if n == name else n for n in t) for t in terms if name in t]
        for key, part in components.items():
            # A cell without trials does not affect the fit, whatever its mean.
            grid[key] = np.broadcast_to(np.nan_to_num(part), observed.shape).ravel()
    frame = pd.DataFrame(grid, pd.RangeIndex(observed.size))

    factors = [name for name in grid if used[name].levels]
    combinations = frame[observed.ravel()][factors].drop_duplicates().sort_values(factors)
    combinations = combinations.iloc[: 4 * MAX_CELLS * bool(factors)]
    grid_rows = combinations.reindex(columns=frame.columns, fill_value=0.0)
    columns, matrix = _build_model_matrix(
        terms, pd.concat([frame, grid_rows], ignore_index=True), used
    )
    labels = [
        ", ".join(used[str(name)].levels[int(code)] for name, code in row.items())
        for row in combinations.to_dict("records")
    ]
    between = [
        (used[name].levels, values.reshape(participant_count, cell_count)[:, 0].astype(int))
        for name, values in grid.items()
        if name in factors and name not in within
    ]
    return Design(
        split=split,
        columns=columns,
        matrix=matrix[: len(frame)].reshape(participant_count, cell_count, -1),
        observed=observed,
        reference_grid=dict(zip(labels, matrix[len(frame) :], strict=True)),
        sd_groups=_assign_sd_groups(between, participant_count),
        within=list(within.values()),
        scales=scales,
    )


def _reject_sporadic_variation(variable: Variable, variables: Variables) -> None:
    varies = pd.Series(variable.values).groupby(variables.participant_index).nunique() > 1
    if varies.mean() < 0.2:
        varying_ids = variables.rows.participants.index[varies.index[varies]]
        raise DataError(
            f"{variable.column} changes within participant {format_list(varying_ids, 5)}, but "
            "is constant within the others. If that is a data entry error, correct it. Otherwise "
            "select one visit per participant."
        )


def _decompose_covariate(name: str, values: Floats) -> dict[str, Floats]:
    """Split a covariate [participant, cell] into within- and between-participant components.

    If it varies in both ways, a single slope would confound the two effects.
    """
    if not np.nanstd(values) > 0:
        raise DataError(f"{name} is constant, so its effect cannot be estimated.")
    means = pd.DataFrame(values).mean(axis=1).to_numpy()[:, None]
    if values.shape[1] == 1 or np.nanvar(means) < 0.05 * np.nanvar(values):
        return {"": values}
    return {WITHIN_SUFFIX: values - means, _BETWEEN_SUFFIX: means}


def _build_split(
    within: dict[str, Variable], variables: Variables
) -> tuple[Split | None, Ints, dict[str, Floats]]:
    """The coarsest cells that hold each variable constant per participant, and each trial's."""
    participant_index, cell = (
        variables.participant_index,
        np.zeros(len(variables.participant_index), np.int64),
    )
    split_variables: dict[str, Variable] = {}
    combinations = np.zeros((1, 0))
    for name, variable in sorted(within.items(), key=lambda item: not item[1].levels):
        unit_count = (int(participant_index.max()) + 1) * len(combinations)
        if (
            variable.collapse_by_unit(participant_index * len(combinations) + cell, unit_count)
            is None
        ):
            split_variables[name] = variable
            values = np.stack([v.values for v in split_variables.values()], axis=1)
            combinations, cell = np.unique(values, axis=0, return_inverse=True)
            if len(combinations) > MAX_CELLS:
                raise DataError(
                    f"{variable.name} changes within participants, and would give each of them "
                    f"more than the limit of {MAX_CELLS} values of a parameter. If it is measured "
                    "once a visit, add the visit's column to the formula. If it changes by trial, "
                    "write its effect into the model's rule."
                )
    if not split_variables:
        return None, cell, {}
    labels = tuple(
        tuple(
            variable.levels[int(value)] if variable.levels else format_cell(value)
            for variable, value in zip(split_variables.values(), row, strict=True)
        )
        for row in combinations
    )
    split = Split(tuple(variable.column for variable in split_variables.values()), labels)
    return split, cell, dict(zip(split_variables, combinations.T, strict=True))


def _build_model_matrix(
    terms: Sequence[Sequence[str]], frame: pd.DataFrame, used: dict[str, Variable]
) -> tuple[list[list[ColumnFactor]], Floats]:
    """Variables reach formulaic as placeholder tokens, so labels need no escaping."""
    if not terms:
        return [[]], np.ones((len(frame), 1))
    from formulaic import model_matrix

    widths = ([max(1, len(used[name].levels) - 1) for name in term] for term in terms)
    if sum(np.prod(width, dtype=float) for width in widths) > _MAX_COLUMNS:
        raise DataError(f"A parameter can have at most {_MAX_COLUMNS} effects. Use fewer terms.")
    names = list(frame.columns)
    tokens = {
        f"v{k}": pd.Categorical(frame[name].astype(int), range(len(used[name].levels)))
        if used[name].levels
        else frame[name]
        for k, name in enumerate(names)
    }
    text = " + ".join(":".join(f"v{names.index(n)}" for n in term) for term in terms)
    matrix = model_matrix(text, pd.DataFrame(tokens), output="numpy", context={})
    columns = []
    for column in matrix.model_spec.column_names:
        parts = []
        for k, contrast, code in re.findall(r"v(\d+)(?:\[(T\.)?(\d+)\])?", column):
            variable = used[names[int(k)]]
            level = variable.levels[int(code)] if code else ""
            parts.append(ColumnFactor(variable, level, bool(contrast) or not code))
        columns.append(parts)
    return columns, np.asarray(matrix, float)


def _assign_sd_groups(
    factors: Sequence[tuple[Sequence[str], Ints]], participant_count: int
) -> "pd.Categorical[str]":
    """Unequal variances, as in Welch's test, within `_MAX_SD_GROUPS` and `MIN_GROUP_SIZE`."""
    labels = pd.Series([""] * participant_count)
    for levels, codes in factors:
        refined_labels = (labels + ", " + np.array(levels)[codes]).str.removeprefix(", ")
        sizes = refined_labels.value_counts()
        if len(sizes) <= _MAX_SD_GROUPS and sizes.min() >= MIN_GROUP_SIZE:
            labels = refined_labels
    return pd.Categorical(labels)
