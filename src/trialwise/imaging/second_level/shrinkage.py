"""Rejects a group comparison whose regressors come from estimates shrunk across those groups.

A common population prior shrinks the groups' learning rates toward each other. The groups'
regressors are then mis-scaled in opposite directions, which mimics a difference in neural coding.
"""

import numpy as np
import pandas as pd

from trialwise.core.errors import DataError, format_list
from trialwise.core.option_syntax import format_option
from trialwise.imaging.bids_entities import normalize_label
from trialwise.imaging.second_level.model import build_model
from trialwise.imaging.second_level.sample import Sample
from trialwise.imaging.second_level.statistic import TStatistic, compute_upper_tail_p

_ALPHA = 0.01  # Bonferroni-adjusted. A difference too small to detect gives little bias.


def require_unshrunk_groups(sample: Sample, formula: str | None, test: str | None) -> None:
    """Applies if the tested term compares groups, and each participant has one map per scale."""
    rows, estimates = sample.rows, sample.pooled_estimates
    if "scale" in rows.table:
        rows = rows.subset_rows((rows.table["scale"] == rows.table["scale"].iloc[0]).to_numpy())
    if not estimates or formula is None or rows.table["participant"].duplicated().any():
        return
    model = build_model(rows, formula, test, (), equal_variances=True)
    if not model.compares_levels:
        return
    table = pd.DataFrame(estimates).rename(index=normalize_label)
    table = table.reindex([normalize_label(name) for name in rows.table["participant"]]).dropna(
        axis=1
    )
    table = table.loc[:, table.nunique() > 1]
    if table.empty:
        return
    for name, contrast in model.contrasts.items():
        _, t, df = TStatistic(model.design_matrix, contrast, model.variance_groups)(
            table.to_numpy(float).T
        )
        p = 2 * compute_upper_tail_p(np.abs(t), df) * len(t) * len(model.contrasts)
        if (is_significant := p < _ALPHA).any():
            raise DataError(
                f"The groups differ in {format_list(table.columns[is_significant])} ({name}), but "
                "the fit behind the regressors has one population for all groups, which biases the "
                f"comparison. Fit with {format_option('by', model.tested_columns[0])} and rerun "
                f"the first level, or use {format_option('adjust', False)}."
            )
