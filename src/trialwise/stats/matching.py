"""Matched controls for each patient group, as in Voon et al. 2014."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from trialwise.core.display import Displayable
from trialwise.core.errors import DataError, format_list
from trialwise.core.option_syntax import format_option
from trialwise.data.options import to_strings
from trialwise.options.base import document_options
from trialwise.options.behaviour import MatchingOptions
from trialwise.stats import dataframes
from trialwise.stats.classical import Names, list_group_pairs

_MAX_COST_MATRIX_SIZE = 10**8


@dataclass(frozen=True, eq=False, repr=False)
class Matching(Displayable):
    """pairs    a row per patient and control, with their distance in SDs
    samples  the table's rows for each `comparison`: one patient group and its matched controls
    balance  each variable's means and standardised difference, before and after matching
    """

    pairs: pd.DataFrame
    samples: pd.DataFrame
    balance: pd.DataFrame

    def get_display_tables(self) -> dict[str, pd.DataFrame]:
        return {"balance": self.balance}


@document_options(MatchingOptions)
def match_controls(
    participants: pd.DataFrame,
    by: str = MatchingOptions.by,
    controls: str | None = None,
    *,
    ratio: int = MatchingOptions.ratio,
    exact: Names = MatchingOptions.exact,
    nearest: Names = MatchingOptions.nearest,
    reuse: bool = MatchingOptions.reuse,
    confirm: Names = (),
) -> Matching:
    """Assign each patient `ratio` controls, identical on `exact` and closest on `nearest`.

    The assignment minimises the total squared distance. Controls are matched without replacement
    within a patient group and, with `reuse`, with replacement across groups. A missing-value code
    such as -999 in `participants` is rejected, unless `confirm` names its column.
    """
    MatchingOptions.validate_arguments(locals())
    dataframes.require_unique_participants(participants)
    dataframes.check_missing_codes(
        participants, [by, *to_strings(exact), *to_strings(nearest)], confirm
    )
    ids = dataframes.get_participant_ids(participants, required=True).astype("str")
    order = ids.argsort().to_numpy()  # so that tie-breaking is independent of row order
    table = participants.iloc[order].reset_index(drop=ids.name in participants.columns)
    ids, groups = table[ids.name].astype("str"), dataframes.read_labels(table, by)
    categories = pd.DataFrame(
        {name: dataframes.read_labels(table, name) for name in to_strings(exact)}, table.index
    )
    measures = pd.DataFrame(
        {name: dataframes.read_numbers(table, name) for name in to_strings(nearest)}, table.index
    )
    for name, values in (*categories.items(), *measures.items(), (by, groups)):
        if values.isna().any():
            raise DataError(
                f"Participant {format_list(ids[values.isna()], 5)} has no {name!s}. Fill it in."
            )
    if measures.columns.empty:
        raise DataError("Name at least one numeric column to match on, such as age.")

    if controls is None and not dataframes.is_control_label(
        controls := dataframes.list_levels(groups)[0]
    ):
        raise DataError(
            f"Say which of {format_list(dataframes.list_levels(groups))} is the control group, "
            f"with {format_option('controls')}."
        )
    comparisons = list_group_pairs(groups, controls)
    patient_groups, is_control = [name for name, _ in comparisons], groups == comparisons[0][1]
    scaled = (measures / measures.std().replace(0, 1)).to_numpy()
    stratum = pd.Series("", table.index)
    for name, values in categories.items():
        stratum += f" with {name!s} " + values
    assignments = []
    for pooled_groups in [[name] for name in patient_groups] if reuse else [patient_groups]:
        for stratum_label in sorted(stratum[groups.isin(pooled_groups)].unique()):
            cases = np.repeat(
                np.flatnonzero(groups.isin(pooled_groups) & (stratum == stratum_label)), ratio
            )
            candidates = np.flatnonzero(is_control & (stratum == stratum_label))
            if len(candidates) < len(cases):
                raise DataError(
                    f"Matching {format_list(pooled_groups)} at {ratio} to 1 needs {len(cases)} "
                    f"controls{stratum_label}, but there are {len(candidates)}. "
                    f"Lower {format_option('ratio')}, or name fewer in {format_option('exact')}."
                )
            if len(cases) * len(candidates) > _MAX_COST_MATRIX_SIZE:
                raise DataError(
                    f"Patient-control pairings exceed the limit of {_MAX_COST_MATRIX_SIZE:,}."
                )
            cost = cdist(scaled[cases], scaled[candidates], "sqeuclidean")
            rows, columns = linear_sum_assignment(cost)
            assignments.append(
                pd.DataFrame(
                    {"case": cases, "control": candidates[columns], "cost": cost[rows, columns]}
                )
            )
    matched = pd.concat(assignments).sort_values(["case", "cost"])
    pairs = pd.DataFrame(
        {
            "comparison": groups[matched["case"]].to_numpy(),
            "patient": ids[matched["case"]].to_numpy(),
            "control": ids[matched["control"]].to_numpy(),
            "distance": np.sqrt(matched["cost"].to_numpy()),
        }
    )
    variables = (
        measures
        if categories.columns.empty
        else measures.join(pd.get_dummies(categories, prefix_sep=" ", dtype=float))
    )
    samples, balance = [], []
    for name in patient_groups:
        is_patient, is_matched = (
            groups == name,
            ids.isin(pairs["control"][pairs["comparison"] == name]),
        )
        samples.append(table[is_patient | is_matched].assign(comparison=name))
        balance.append(
            _compute_balance(
                name, variables[is_patient], variables[is_control], variables[is_matched]
            )
        )
    return Matching(pairs, *(pd.concat(parts, ignore_index=True) for parts in (samples, balance)))


def _compute_balance(
    name: str, patients: pd.DataFrame, all_controls: pd.DataFrame, matched_controls: pd.DataFrame
) -> pd.DataFrame:
    """Both mean differences are standardised by the pooled SD before matching."""
    pooled_sd = np.sqrt((patients.var() + all_controls.var()) / 2)
    # Rounding error can give a constant variable a nonzero SD.
    pooled_sd[(patients.nunique() < 2) & (all_controls.nunique() < 2)] = np.nan
    columns = {
        "comparison": name,
        "variable": patients.columns,
        "patients": patients.mean(),
        "all_controls": all_controls.mean(),
        "matched_controls": matched_controls.mean(),
        "difference_before": (patients.mean() - all_controls.mean()) / pooled_sd,
        "difference_after": (patients.mean() - matched_controls.mean()) / pooled_sd,
    }
    return pd.DataFrame(columns)
