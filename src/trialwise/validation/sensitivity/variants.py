"""Compares variants of an analysis, and describes their disagreements."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from trialwise.core.display import Displayable
from trialwise.core.errors import TrialwiseError, format_list
from trialwise.core.option_syntax import format_option
from trialwise.inference.results import Fit

AS_FITTED = "as fitted"


@dataclass(frozen=True, eq=False, repr=False)
class Robustness(Displayable):
    """`changes` says in words where the versions disagree, and which could not be run."""

    table: pd.DataFrame
    changes: tuple[str, ...]
    comparison: pd.DataFrame = field(default_factory=pd.DataFrame)

    def verdict(self) -> str:
        return "\n".join(self.changes) or "Every version gives the same conclusions."

    def get_display_tables(self) -> dict[str, pd.DataFrame]:
        return {"table": self.table}

    def get_display_notes(self) -> list[str]:
        return [self.verdict()]


def require_posterior_draws(fit: Fit) -> None:
    if fit.settings["method"] not in ("mcmc", "vi"):
        raise TrialwiseError(f"This check needs a fit by {format_option('method', 'mcmc')} or vi.")


def compare_variants(table: pd.DataFrame, shift_threshold: float) -> tuple[pd.DataFrame, list[str]]:
    """Compare every row with its original: an effect's sign, its evidence, and the mean."""
    keys = [name for name in ("model", "part", "group", "quantity") if name in table]
    table = table.fillna(dict.fromkeys([*keys, "evidence"], ""))
    table = table.assign(
        side=np.select(
            [table["hdi_low"] > 0, table["hdi_high"] < 0], ["above 0", "below 0"], "across 0"
        )
    )
    changes = [
        f"The {version} version did not converge. Do not rely on it."
        for version in table["version"][~table["converged"]].unique()
    ]
    parts = []
    for key, rows in table.groupby(keys, sort=False):
        rows = rows.assign(shift=(rows["mean"] - rows["mean"].iloc[0]) / rows["sd"].iloc[0])
        name = ", ".join(filter(None, map(str, key)))
        differences = list(_describe_differences(rows, shift_threshold))
        changes += [f"{name}: {'; '.join(differences)}."] * bool(differences)
        parts.append(rows.assign(changed=bool(differences)))
    table = pd.concat(parts, ignore_index=True).drop(columns=["side", "is_effect"])
    leading_columns = [name for name in keys if (table[name] != "").any()] + ["version"]
    return table[
        leading_columns + [name for name in table if name not in (*keys, "version")]
    ], changes


def _describe_differences(rows: pd.DataFrame, shift_threshold: float) -> Iterator[str]:
    def format_by_version(column: str) -> str:
        return format_list(
            f"{value} ({version})"
            for value, version in zip(rows[column], rows["version"], strict=True)
        )

    if rows["is_effect"].iloc[0] and rows["side"].nunique() > 1:
        yield f"its 95% HDI is {format_by_version('side')}"
    if "evidence" in rows and rows["evidence"][rows["evidence"] != ""].nunique() > 1:
        yield f"the evidence is {format_by_version('evidence')}"
    if (max_shift := rows["shift"].abs().max()) > shift_threshold:
        yield f"its mean moves by {max_shift:.1f} posterior SDs"
