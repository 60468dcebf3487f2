"""Compares models on the same trials: overall, and by group and condition."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from trialwise.comparison.candidates import (
    OVERALL_SCOPE,
    Candidates,
    align_trials,
    collect_candidates,
    collect_scope_labels,
    iterate_scopes,
)
from trialwise.comparison.criteria import MAX_P_WAIC, compute_scores, select_criteria
from trialwise.comparison.model_selection import run_random_effects_bms
from trialwise.core.arrays import Floats
from trialwise.core.display import Displayable
from trialwise.core.errors import TrialwiseError, format_list, format_unknown
from trialwise.data.options import to_strings
from trialwise.execution.threads import Progress, ignore_progress, limit_blas_threads, resolve_seed
from trialwise.inference.results import Fit
from trialwise.stats.psis import MAX_PARETO_K

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_UNITS = {"waic": "trial", "loo": "trial"}
_DIAGNOSTIC_FAILURES = {
    "waic": f"trials whose log-likelihood has a variance above {MAX_P_WAIC} (prefer loo)",
    "loo": f"trials with a Pareto k above {MAX_PARETO_K}",
    "participant-loo": f"participants with a Pareto k above {MAX_PARETO_K}",
}


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Displayable):
    """table         a row per criterion, model and scope, on the deviance scale: lower is better
    selection     random-effects selection, a row per model and scope
    participants  each participant's log evidence for each model
    """

    table: pd.DataFrame
    selection: pd.DataFrame
    participants: pd.DataFrame
    by: tuple[str, ...]
    notices: tuple[str, ...]
    seed: int

    def get_display_tables(self) -> dict[str, pd.DataFrame]:
        return {"table": self.table, "selection": self.selection}

    def plot(self, criterion: str | None = None) -> "Figure":
        """Each model's distance from the best, by default in the first criterion."""
        from trialwise.plots import comparison

        available = list(self.table["criterion"].unique())
        if (criterion := criterion or available[0]) not in available:
            raise TrialwiseError(format_unknown("criterion", criterion, available))
        rows = self.table[self.table["criterion"] == criterion]
        depth = (rows[list(self.by)] != OVERALL_SCOPE).sum(axis=1)
        return comparison(rows[depth == depth.max()], self.by)


@limit_blas_threads()
def compare(
    fits: Candidates,
    *,
    by: str | Sequence[str] | None = None,
    criteria: str | Sequence[str] | None = None,
    seed: int | None = 1,
    workers: int | None = None,
    progress: Progress = ignore_progress,
) -> Comparison:
    """Compare fits of the same trials.

    by        columns to compare within, as well as overall (default: those that the fits used)
    criteria  of waic, loo and participant-loo for mcmc and vi; aic and bic for mle, map and
              pooled; ibic for em (default: all that suit the fits)
    """
    candidates, seed = collect_candidates(fits), resolve_seed(seed)
    if len(candidates) < 2:
        raise TrialwiseError("A comparison needs at least two fits.")
    all_fits = [part for parts in candidates.values() for part in parts]
    selected_criteria, columns = (
        select_criteria({f.settings["method"] for f in all_fits}, criteria),
        _select_scope_columns(all_fits, by),
    )
    trials, orders = align_trials(candidates)
    labels = collect_scope_labels(candidates, orders, columns)
    participant_index, ids = pd.factorize(trials["participant"], sort=True)

    scores: dict[str, dict[str, pd.DataFrame]] = {criterion: {} for criterion in selected_criteria}
    for name, parts in candidates.items():
        part_scores = [
            compute_scores(part, selected_criteria, seed, workers, progress) for part in parts
        ]
        for criterion in selected_criteria:
            table = pd.concat(
                dict(enumerate(pd.DataFrame(vars(f[criterion])) for f in part_scores))
            )
            table["unit"] = table["unit"] * len(parts) + table.index.get_level_values(0)
            scores[criterion][name] = table.iloc[orders[name]].reset_index(drop=True)

    rows, selections, participant_evidence = [], [], pd.DataFrame()
    for criterion, tables in scores.items():
        has_evidence = all(table["evidence"].notna().all() for table in tables.values())
        for scope, in_scope in iterate_scopes(labels):
            if any(t["unit"][in_scope].isin(t["unit"][~in_scope]).any() for t in tables.values()):
                continue
            row_labels = scope | {
                "criterion": criterion,
                "unit": _UNITS.get(criterion, "participant"),
            }
            rows.append(
                _rank_models(
                    row_labels,
                    {name: t[in_scope] for name, t in tables.items()},
                    participant_index[in_scope],
                )
            )
            if has_evidence:
                trial_evidence = pd.DataFrame(
                    {name: t["evidence"][in_scope] for name, t in tables.items()}
                )
                evidence = (
                    trial_evidence.astype(float).groupby(ids[participant_index[in_scope]]).sum()
                )
                participant_evidence = (
                    evidence.rename_axis("participant") if in_scope.all() else participant_evidence
                )
                best = np.bincount(evidence.to_numpy().argmax(axis=1), minlength=len(tables))
                selection_labels = scope | {
                    "evidence": criterion,
                    "model": list(tables),
                    "best_for": best,
                }
                selections.append(
                    pd.DataFrame(selection_labels | run_random_effects_bms(evidence.to_numpy()))
                )
    table = pd.concat(rows, ignore_index=True)
    selection = pd.concat(selections, ignore_index=True) if selections else pd.DataFrame()
    return Comparison(
        table,
        selection,
        participant_evidence,
        tuple(labels.columns),
        tuple(_iterate_notices(candidates, table, labels.columns)),
        seed,
    )


def _select_scope_columns(fits: Sequence[Fit], by: str | Sequence[str] | None) -> list[str]:
    if by is not None:
        return list(dict.fromkeys(to_strings(by)))
    used = [fit.settings["by"] for fit in fits]
    used += [fit.settings["part"]["column"] for fit in fits if "part" in fit.settings]
    return list(dict.fromkeys(filter(None, used)))


def _compute_sum_se(values: Floats) -> Floats:
    """The standard error of each column's sum."""
    if len(values) < 2:
        return np.full(values.shape[1], np.nan)
    error: Floats = np.sqrt(len(values) * values.var(axis=0, ddof=1))
    return error


def _rank_models(
    row_labels: dict[str, str], tables: Mapping[str, pd.DataFrame], participant_index: Any
) -> pd.DataFrame:
    """As `loo_compare`, on the deviance scale: -2 `elpd_diff` and 2 `se_diff`."""
    deviance = pd.DataFrame({name: -2 * table["elpd"] for name, table in tables.items()})
    by_participant = deviance.groupby(participant_index).sum().to_numpy()
    by_unit = deviance.to_numpy() if row_labels["unit"] == "trial" else by_participant
    total = by_participant.sum(axis=0)
    best = int(total.argmin())
    columns = {
        "model": list(tables),
        "value": total,
        "se": _compute_sum_se(by_unit),
        "difference": total - total[best],
        "difference_se": _compute_sum_se(by_unit - by_unit[:, [best]]),
        "difference_se_people": _compute_sum_se(by_participant - by_participant[:, [best]]),
        "parameters": [table["parameters"].sum(skipna=False) for table in tables.values()],
        "doubtful": [round(table["doubtful"].sum()) for table in tables.values()],
    }
    return pd.DataFrame(row_labels | columns).sort_values("value", kind="stable")


def _iterate_notices(
    candidates: Mapping[str, list[Fit]], table: pd.DataFrame, by: Any
) -> Iterator[str]:
    for name, parts in candidates.items():
        if not all(part.converged for part in parts):
            yield f"{name} did not converge. Do not report its scores."
    overall = table[(table[list(by)] == OVERALL_SCOPE).all(axis=1) & (table["doubtful"] > 0)]
    for criterion, rows in overall.groupby("criterion", sort=False):
        counts = format_list(f"{row.doubtful:,} under {row.model}" for row in rows.itertuples())
        failures = _DIAGNOSTIC_FAILURES[str(criterion)]
        yield f"{criterion} is less reliable for {failures}: there are {counts}."
