"""Aligns the fits to be compared, trial by trial."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from trialwise.core.arrays import Bools
from trialwise.core.errors import DataError, TrialwiseError, format_list
from trialwise.data.column_names import LABEL_COLUMNS
from trialwise.data.raw_table import compute_label_sort_key
from trialwise.inference.results import Fit

type Candidate = Fit | Mapping[str, Fit] | Sequence[Fit]
"""One fit, or several that each cover a part of the trials, as `fit_each` gives."""

type Candidates = Mapping[str, Candidate] | Sequence[Candidate]
OVERALL_SCOPE = "all"


def _are_parts(fits: Mapping[str, Any]) -> bool:
    """Whether `fits` is the result of one `fit_each` call."""
    return all(
        isinstance(fit, Fit) and fit.settings.get("part", {}).get("value") == key
        for key, fit in fits.items()
    )


def collect_candidates(fits: Fit | Candidates) -> dict[str, list[Fit]]:
    """Each candidate's fits, by its key or else by its model's name."""
    if isinstance(fits, Fit) or (isinstance(fits, Mapping) and _are_parts(fits)):
        fits = [fits]  # type: ignore[list-item]
    candidates: dict[str, list[Fit]] = {}
    for key, candidate in fits.items() if isinstance(fits, Mapping) else enumerate(fits):
        values: Any = candidate.values() if isinstance(candidate, Mapping) else candidate
        parts = list(values) if isinstance(candidate, Mapping | list | tuple) else [values]
        if not parts or not all(isinstance(part, Fit) for part in parts):
            raise TrialwiseError("fits must be results of tw.fit, tw.fit_each or tw.load.")
        name = str(key) if isinstance(fits, Mapping) else parts[0].settings["model"]
        if name in candidates:
            raise TrialwiseError(
                f"Two fits are of {name}. Name them, as in {{'first': a, 'second': b}}."
            )
        candidates[name] = parts
    return candidates


def align_trials(candidates: Mapping[str, list[Fit]]) -> tuple[pd.DataFrame, dict[str, Any]]:
    """The scored trials in canonical order, and each candidate's permutation into that order."""
    tables, orders, observed = {}, {}, {}
    kinds = {parts[0].trials.kind for parts in candidates.values()}
    for name, parts in candidates.items():
        kind = parts[0].trials.kind
        observed[name] = sorted(parts[0].settings.get("observed", kind.responses))
        outcomes = filter(None, [kind.outcome] * (len(kinds) == 1))
        columns = list(
            dict.fromkeys(
                [*LABEL_COLUMNS, "trial", *kind.coded_columns, *outcomes, *observed[name]]
            )
        )
        table = pd.concat([p.trials.table.filter(columns)[p.plan.variables.scored] for p in parts])
        table = table.astype(dict.fromkeys(table.columns.intersection(list(LABEL_COLUMNS)), "str"))
        keys = list(table.columns.intersection([*LABEL_COLUMNS, "trial"]))
        if table.duplicated(keys).any():
            raise DataError(f"The fits given for {name} overlap. Each trial must be in just one.")
        table = table.reset_index(drop=True).sort_values(keys)
        tables[name], orders[name] = table.reset_index(drop=True), table.index.to_numpy()
    (first, reference), *others = tables.items()
    for name, table in others:
        if observed[name] != observed[first]:
            raise DataError(
                f"{first} is a model of {format_list(observed[first])}, and {name} of "
                f"{format_list(observed[name])}. Only models of the same responses can be compared."
            )
        if not table.equals(reference):
            sizes = [
                f"{len(t):,} scored trials from {t['participant'].nunique()} participants"
                for t in (reference, table)
            ]
            detail = f"{first} has {sizes[0]}, and {name} {sizes[1]}"
            raise DataError(
                f"{first} and {name} were fitted to different data, so they cannot be compared: "
                f"{detail if sizes[0] != sizes[1] else 'their labels, choices or outcomes differ'}."
            )
    return reference, orders


def collect_scope_labels(
    candidates: Mapping[str, list[Fit]], orders: Mapping[str, Any], columns: Sequence[str]
) -> pd.DataFrame:
    """Read each column from any candidate that has it: a saved fit keeps only those it used."""
    table = pd.DataFrame(index=range(len(next(iter(orders.values())))))
    for column in columns:
        for offset, (name, parts) in enumerate(candidates.items(), start=1 - len(candidates)):
            try:
                labels = [
                    np.asarray(p.trials.get_labels(column))[p.plan.variables.scored] for p in parts
                ]
            except DataError:
                if offset == 0:
                    raise
                continue
            table[column] = np.concatenate(labels)[orders[name]]
            break
        if table[column].isna().any() or (table[column] == OVERALL_SCOPE).any():
            raise DataError(
                f"Every trial needs a {column}, and none may be called '{OVERALL_SCOPE}'."
            )
    return table


def iterate_scopes(labels: pd.DataFrame) -> Iterator[tuple[dict[str, str], Bools]]:
    overall = dict.fromkeys(labels.columns, OVERALL_SCOPE)
    yield overall, np.ones(len(labels), bool)
    for depth in range(1, labels.shape[1] + 1):
        for columns in map(list, combinations(labels.columns, depth)):
            present = labels[columns].drop_duplicates().to_numpy().tolist()
            for values in sorted(present, key=lambda row: list(map(compute_label_sort_key, row))):
                in_scope = (labels[columns] == values).all(axis=1).to_numpy()
                yield overall | dict(zip(columns, values, strict=True)), in_scope
