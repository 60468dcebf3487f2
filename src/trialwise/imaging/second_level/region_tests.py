"""Statistics on participants' values in regions of interest (ROIs)."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy import special

from trialwise.core.errors import DataError
from trialwise.data.participant_rows import ParticipantRows
from trialwise.imaging.second_level.model import build_model
from trialwise.imaging.second_level.statistic import (
    TStatistic,
    compute_critical_t,
    compute_robust_estimates,
    compute_upper_tail_p,
)
from trialwise.stats import dataframes
from trialwise.stats.classical import adjust_p_values, t_test


def compute_region_means(
    values: pd.DataFrame, stratifiers: list[str], peak_regions: list[str]
) -> pd.DataFrame:
    keys = [*stratifiers, "region", *values.columns.intersection(["group"])]
    table = values.groupby(keys, sort=False)["effect"].agg(n="size", mean="mean", se="sem")
    half_width = special.stdtrit(table["n"] - 1, 0.975) * table["se"]
    t = table["mean"] / table["se"]
    table = table.assign(
        ci_low=table["mean"] - half_width,
        ci_high=table["mean"] + half_width,
        cohens_d=t / np.sqrt(table["n"]),
        p=2 * special.stdtr(table["n"] - 1, -t.abs()),
    ).reset_index()
    table.loc[table["region"].isin(peak_regions), "p"] = np.nan  # a test would be circular
    return table


def _apply_bonferroni(tests: pd.DataFrame, stratifiers: list[str]) -> pd.DataFrame:
    """The two scales test the same hypothesis, so each is corrected as a separate family."""
    scale = tests.get("scale", pd.Series("", tests.index))
    families = {
        "p_corrected": [scale],
        "p_in_region": [tests[name] for name in (*stratifiers, "region")],
    }
    return tests.drop(columns="measure", errors="ignore").assign(
        **{
            name: tests["p"].groupby(keys).transform(adjust_p_values, "bonferroni")
            for name, keys in families.items()
        }
    )


def compare_groups(
    values: pd.DataFrame, stratifiers: list[str], reference: str | None
) -> pd.DataFrame:
    levels = dataframes.list_levels(values["group"], reference)
    if len(levels) < 2:
        return pd.DataFrame()
    versus = levels[0] if reference or dataframes.is_control_label(levels[0]) else None
    return _apply_bonferroni(
        t_test(values, "effect", reference=versus, each=[*stratifiers, "region"]), stratifiers
    )


def compare_subgroups(values: pd.DataFrame, stratifiers: list[str], column: str) -> pd.DataFrame:
    """Within each group, compare the subgroups that have at least two participants."""
    table = values.dropna(subset="subgroup")
    table = table.assign(within=table.get("group", "all"))
    table = table[table.groupby(["within", "subgroup"])["participant"].transform("nunique") > 1]
    table = table[table.groupby("within")["subgroup"].transform("nunique") > 1]
    if not len(table):
        raise DataError(f"No group has two levels of {column} with 2 or more participants each.")
    return _apply_bonferroni(
        t_test(table, "effect", "subgroup", each=[*stratifiers, "region", "within"]), stratifiers
    )


def fit_region_models(
    rows: ParticipantRows,
    values: pd.DataFrame,
    stratifiers: list[str],
    formula: str,
    references: Sequence[str],
    *,
    equal_variances: bool,
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The test of the formula's first term, and `values` adjusted for the other terms.

    `values` repeats the images of `rows` for each region.
    """
    tests, adjusted, predictor = [], np.empty(len(values)), {}
    for key, region_values in values.groupby([*stratifiers, "region"], sort=False):
        region_rows = rows.subset_rows(np.isin(range(len(rows)), region_values.index % len(rows)))
        model, effects = (
            build_model(region_rows, formula, None, references, equal_variances=equal_variances),
            region_values["effect"].to_numpy(),
        )
        for name, contrast in model.contrasts.items():
            statistic = TStatistic(model.design_matrix, contrast, model.variance_groups)
            (effect,), (t,), (df,) = (
                compute_robust_estimates(statistic, effects[None])
                if model.tests_slope and not equal_variances
                else statistic(effects[None])
            )
            half_width = compute_critical_t(0.025, df) * effect / t
            identifiers = dict(zip([*stratifiers, "region"], key, strict=True)) | {
                "contrast": name,
                "n": len(region_values),
            }
            interval = {
                "estimate": effect,
                "ci_low": effect - half_width,
                "ci_high": effect + half_width,
            }
            tests.append(
                identifiers
                | interval
                | {"t": t, "df": df, "p": 2 * compute_upper_tail_p(abs(t), df)}
            )
        is_nuisance = ~np.any(list(model.contrasts.values()), axis=0)
        nuisance_fit = (
            model.design_matrix[:, is_nuisance]
            @ np.linalg.lstsq(model.design_matrix, effects)[0][is_nuisance]
        )
        adjusted[region_values.index] = effects - nuisance_fit + nuisance_fit.mean()
        if len(model.tested_columns) == 1 and not model.compares_levels:
            slope = dataframes.read_numbers(rows.table, model.tested_columns[0]).to_numpy()
            predictor = {"predictor": np.resize(slope, len(values))}
    return _apply_bonferroni(pd.DataFrame(tests), stratifiers), values.assign(
        adjusted=adjusted, **predictor
    )
