"""The exclusion rules of Suzuki et al. 2023."""

import numpy as np
import pandas as pd

from trialwise.core.errors import DataError, format_list
from trialwise.data.raw_table import format_cell
from trialwise.data.trials import Trials, require_trials
from trialwise.options.base import document_options
from trialwise.options.behaviour import ExclusionOptions
from trialwise.stats.dataframes import get_column, read_numbers
from trialwise.tasks.measures.accuracy import find_reversals


@document_options(ExclusionOptions)
def exclusions(
    trials: Trials,
    *,
    max_missed: float = ExclusionOptions.max_missed,
    max_one_option: int = ExclusionOptions.max_one_option,
    one_option: bool | None = None,
) -> pd.DataFrame:
    """A row per participant, with the columns `excluded` and `reason`.

    The rules apply to each scored condition of `trials` between restarts. The one-option rule
    counts only conditions whose better option reverses: elsewhere it removes perfect performers.
    """
    require_trials(trials)
    ExclusionOptions.validate_arguments(locals())
    table = trials.table
    cell_columns = [*trials.restarts, *(["condition"] if "condition" in table else [])]
    is_rule_applicable = pd.Series(bool(one_option), table.index)
    if one_option is None and "better" in table:
        is_rule_applicable = (
            find_reversals(trials).groupby(trials.get_sequence_ids()).transform("any")
        )
    rows = table.assign(
        answered=table[trials.kind.responses[-1]].notna(),
        shown=1 + trials.skipped,
        counts=is_rule_applicable,
    )[table["scored"]]
    cells = rows.groupby(["participant", *cell_columns]).agg(
        answered=("answered", "sum"),
        shown=("shown", "sum"),
        options=(trials.kind.responses[0], "nunique"),
        counts=("counts", "any"),
    )
    cells = cells.reset_index().assign(where="", missed=lambda c: 1 - c["answered"] / c["shown"])
    for name in cell_columns:
        cells["where"] += f" {name} " + cells[name].astype("str")
    cells["is_fixed"] = (cells["options"] == 1) & cells["counts"]

    participant_ids = trials.participants.index
    by_participant = cells.groupby(cells["participant"].astype("str"))
    max_missed_cells = (
        cells.loc[by_participant["missed"].idxmax()]
        .set_index(by_participant.size().index)
        .reindex(participant_ids)
    )
    one_option_counts = by_participant["is_fixed"].sum().reindex(participant_ids, fill_value=0)
    reasons = []
    for missed, location, count in zip(
        max_missed_cells["missed"], max_missed_cells["where"], one_option_counts, strict=True
    ):
        violations = []
        if missed > max_missed + 1e-12:
            violations.append(f"missed {missed:.1%} of trials" + f" in{location}" * bool(location))
        if count > max_one_option:
            violations.append(f"chose only one option in {count} cell(s)")
        reasons.append("; ".join(violations))
    return pd.DataFrame(
        {
            "participant": participant_ids,
            "excluded": [bool(reason) for reason in reasons],
            "reason": reasons,
            "most_missed": max_missed_cells["missed"].to_numpy(),
            "one_option_cells": one_option_counts.to_numpy(),
        }
    )


def exclude(trials: Trials, table: pd.DataFrame | None = None) -> Trials:
    """Drop the participants that `table` marks as excluded (default: `exclusions(trials)`)."""
    table = exclusions(trials) if table is None else table
    ids, flags = get_column(table, "participant").map(format_cell), read_numbers(table, "excluded")
    participant_ids = trials.participants.index
    if len(missing_ids := participant_ids.difference(pd.Index(ids[flags.notna()], dtype="str"))):
        raise DataError(
            f"The table of exclusions has no decision for participant {format_list(missing_ids)}."
        )
    is_included = ~participant_ids.isin(ids[flags != 0])
    if not np.any(is_included):
        raise DataError("Every participant is excluded. Check the reasons, and adjust the rules.")
    return trials.take_rows(is_included[trials.participant_index])
