"""Lagged trials: the rows of the history regressions."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from trialwise.core.arrays import Bools, Floats, Ints
from trialwise.core.errors import DataError, require_count
from trialwise.data.ordering import compute_group_ids
from trialwise.data.stimuli import get_display_ids
from trialwise.data.task_spec import Measure
from trialwise.data.trials import Trials, require_trials


def require_single_choice(trials: Trials, analysis: str) -> None:
    require_trials(trials)
    if len(trials.kind.choices) != 1:
        raise DataError(f"{analysis} needs one choice a trial, but these are {trials.kind.name}.")


def _require_outcomes(trials: Trials) -> None:
    require_trials(trials)
    if trials.kind.outcome is None:
        raise DataError(f"This analysis needs outcomes, which {trials.kind.name} trials lack.")


def find_lagged_rows(trials: Trials, lags: int = 1) -> list[Ints]:
    """Answered trials, then the trials one, two and more before them, which are all complete.

    A trial without feedback is not complete, and one that showed other stimuli does not count.
    """
    _require_outcomes(trials)
    table, previous_rows = trials.table, trials.find_previous_rows()
    is_complete = table[trials.kind.outcome].notna().to_numpy()
    display = get_display_ids(table, trials.kind)
    rows_by_lag = [np.flatnonzero(table[trials.kind.choices[0]].notna())]
    for _ in range(lags):
        lagged = previous_rows[rows_by_lag[-1]]
        is_usable = (
            (lagged >= 0) & is_complete[lagged] & (display[lagged] == display[rows_by_lag[0]])
        )
        rows_by_lag = [rows[is_usable] for rows in (*rows_by_lag, lagged)]
    if not len(rows_by_lag[0]):
        raise DataError(f"No answered trial follows {lags} complete one(s) of the same sequence.")
    return rows_by_lag


def get_outcome_range(trials: Trials) -> tuple[Floats, Floats]:
    """The worst and best outcomes of each trial's condition."""
    outcomes = trials.table[trials.kind.outcome].groupby(
        compute_group_ids(trials.table, ["condition"])
    )
    return outcomes.transform("min").to_numpy(), outcomes.transform("max").to_numpy()


def is_win(trials: Trials) -> Bools:
    """A gain, in a condition with both gains and losses.

    In other conditions a win is above the midpoint of the central 95% range, as an avoided loss is.
    """
    outcome = trials.table[trials.kind.outcome]
    by_condition = outcome.groupby(compute_group_ids(trials.table, ["condition"]))
    # Quantiles, so that a rare outlier does not make every other reward a loss.
    low, high = (
        by_condition.transform("quantile", q, "nearest").to_numpy() for q in (0.025, 0.975)
    )
    worst, best = np.where(low < high, (low, high), get_outcome_range(trials))
    is_one_signed = (worst < best) & (worst * best >= 0)
    return outcome.to_numpy() > np.where(is_one_signed, (worst + best) / 2, 0)


def get_identifier_columns(trials: Trials, rows: Ints) -> dict[str, object]:
    names = [
        name for name in ("participant", "session", "condition", "trial") if name in trials.table
    ]
    return {name: trials.table[name].array[rows] for name in names}


def stay_rows(trials: Trials, *, both_complete: bool = False) -> pd.DataFrame:
    """Trials with states: `stay`, and the last trial's `reward` and `transition`, coded +1 and -1.

    Where the table has the reward probabilities `p11` to `p22`, `correct` is +1 if the last first
    choice commonly led to the state with the highest of them (Akam et al. 2015).
    """
    return compute_stays(trials, both_complete=both_complete).reset_index(drop=True)


def compute_stays(trials: Trials, *, both_complete: bool = False) -> pd.DataFrame:
    """`stay_rows`, indexed by the trials' row numbers."""
    require_trials(trials)
    if not trials.kind.state_count:
        raise DataError(f"The stay analysis needs two stages, but these are {trials.kind.name}.")
    table = trials.table
    current, previous = find_lagged_rows(trials)
    if both_complete:
        is_complete = table[trials.kind.outcome].notna().to_numpy()[current]
        current, previous = current[is_complete], previous[is_complete]
    choice, state = trials.get_history(trials.kind.choices[0]), table["state"].to_numpy()
    columns = get_identifier_columns(trials, current) | {
        "stay": (table[trials.kind.choices[0]].to_numpy()[current] == choice[previous]).astype(int),
        "reward": np.where(is_win(trials)[previous], 1, -1),
        "transition": np.where(choice[previous] == state[previous], 1, -1),
    }
    if {"p11", "p12", "p21", "p22"} <= set(table.columns):
        best = [np.maximum(*(trials.raw.read_numbers(f"p{s}{k}") for k in (1, 2))) for s in (1, 2)]
        columns["correct"] = (np.sign(best[0] - best[1]) * (3 - 2 * choice))[previous]
    return pd.DataFrame(columns, current)


def compute_outcome_unit(trials: Trials, condition: str | None) -> float:
    """The largest absolute outcome in `condition`, or in all trials if it is None."""
    outcomes = trials.table[trials.kind.outcome]
    if condition is not None:
        outcomes = outcomes[trials.table["condition"] == condition]
    return float(outcomes.abs().max() or trials.outcome_scale)


def get_lag_names(predictor: str, lags: int) -> list[str]:
    return [predictor] if lags == 1 else [f"{predictor}{lag}" for lag in range(1, lags + 1)]


def history_rows(trials: Trials, lags: int = 1) -> pd.DataFrame:
    """Two-option trials: `chose_first`, with `past_choice` (+1 for option 1) and `past_outcome`.

    `past_outcome` is `past_choice` times the size of the outcome, as in Suzuki et al. 2023, so
    learning from losses gives a negative effect. Where one condition has both gains and losses,
    the outcome keeps its sign.
    """
    return _compute_history(trials, lags).reset_index(drop=True)


def _compute_history(trials: Trials, lags: int = 1) -> pd.DataFrame:
    require_single_choice(trials, "The history regression")
    require_count("lags", lags, 1, 20)
    if trials.options != 2:
        raise DataError(f"The history regression needs two options, not {trials.options}.")
    current, *lagged = find_lagged_rows(trials, lags)
    signed_choice = 3 - 2 * trials.get_history(trials.kind.choices[0])
    outcome = trials.table[trials.kind.outcome].to_numpy() / trials.outcome_scale
    effect = signed_choice * np.where(get_outcome_range(trials)[1] <= 0, -outcome, outcome) + 0.0
    chose_first = (trials.table[trials.kind.choices[0]].to_numpy()[current] == 1).astype(int)
    columns = get_identifier_columns(trials, current) | {"chose_first": chose_first}
    for predictor, values in (("past_outcome", effect), ("past_choice", signed_choice)):
        columns |= {
            n: values[rows] for n, rows in zip(get_lag_names(predictor, lags), lagged, strict=True)
        }
    return pd.DataFrame(columns, current)


def compute_win_stay_lose_shift(trials: Trials) -> pd.DataFrame:
    current, previous = find_lagged_rows(trials)
    column = trials.kind.choices[0]
    stayed = trials.table[column].to_numpy()[current] == trials.get_history(column)[previous]
    won = is_win(trials)[previous]
    item = pd.Categorical.from_codes(1 - won, pd.Index(["win_stay", "lose_shift"]))
    return pd.DataFrame({"item": item, "value": stayed == won}, current)


def label_stays(rows: pd.DataFrame) -> pd.DataFrame:
    """The result of `compute_stays`, with words for its codes."""
    return rows.assign(
        reward=np.where(rows["reward"] > 0, "rewarded", "unrewarded"),
        transition=np.where(rows["transition"] > 0, "common", "rare"),
    )


def _compute_stay_items(trials: Trials) -> pd.DataFrame:
    rows = label_stays(compute_stays(trials))
    return pd.DataFrame({"item": rows["reward"] + " " + rows["transition"], "value": rows["stay"]})


def _define_history_measure(
    name: str, description: str, compute: Callable[[Trials], pd.DataFrame], formula: str = ""
) -> Measure:
    def compute_if_outcomes_vary(trials: Trials) -> pd.DataFrame:
        if trials.table[trials.kind.outcome].nunique() < 2:
            raise DataError("The outcome never varies, so there are no wins and losses.")
        return compute(trials)

    return Measure(name, description, compute_if_outcomes_vary, formula=formula, is_reported=False)


WIN_STAY_LOSE_SHIFT = _define_history_measure(
    "win_stay_lose_shift", "win-stay and lose-shift", compute_win_stay_lose_shift
)
HISTORY_REGRESSION = _define_history_measure(
    "history_regression",
    "history regression",
    _compute_history,
    "chose_first ~ past_outcome + past_choice",
)
STAY_PROBABILITIES = _define_history_measure(
    "stay_probabilities", "stay probabilities", _compute_stay_items
)
STAY_REGRESSION = _define_history_measure(
    "stay_regression", "stay regression", compute_stays, "stay ~ reward * transition"
)
HISTORY_MEASURES = (WIN_STAY_LOSE_SHIFT, HISTORY_REGRESSION, STAY_PROBABILITIES, STAY_REGRESSION)
