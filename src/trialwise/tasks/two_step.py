"""The two-step task as run by Voon et al. 2014 (Molecular Psychiatry)."""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from scipy.special import bdtr

from trialwise.compiler.functions import where
from trialwise.core.arrays import Bools, Floats, Ints
from trialwise.core.errors import DataError, require_count
from trialwise.core.option_syntax import format_option
from trialwise.data.choices import encode_options
from trialwise.data.mapping import recode_column
from trialwise.data.raw_table import RawTable, find_name, normalize_name
from trialwise.data.task_spec import Quantity, TaskSpec
from trialwise.data.trials import Trials
from trialwise.options.reading import ConstantOptions
from trialwise.tasks.measures.history import STAY_PROBABILITIES, STAY_REGRESSION
from trialwise.tasks.schedules import (
    draw_reflecting_walks,
    require_probability,
    require_random_walk,
)

COMMON_TRANSITION = ConstantOptions.common_transition
_TRANSITION_CODES = {"common": "1", "rare": "0", "uncommon": "0", "c": "1", "r": "0"}
_SIGNIFICANCE_LEVEL = 1e-6
_TRANSITION_TOLERANCE = 0.04
_ARMS = ("11", "12", "21", "22")


@dataclass(frozen=True)
class TwoStep:
    """A first choice leads to one of two states, where a second choice may be rewarded.

    Each reward probability takes normal steps of SD `drift`, and reflects at `low` and `high`.
    Participants cycle through `walks` sets of these probabilities.
    """

    kind: ClassVar[str] = "two-step"
    trials: int = 201
    blocks: int = 3
    common_transition: float = COMMON_TRANSITION
    low: float = 0.25
    high: float = 0.75
    drift: float = 0.025
    walks: int = 4

    def __post_init__(self) -> None:
        require_count("trials", self.trials, 1, 1_000_000)
        require_count("blocks", self.blocks, 1, self.trials)
        require_count("walks", self.walks, 1, 1_000_000)
        require_probability("common_transition", self.common_transition)
        require_random_walk(self.low, self.high, self.drift)

    def schedule(self, participants: int, rng: np.random.Generator) -> pd.DataFrame:
        walk_count = min(self.walks, participants)
        shape = (walk_count, self.trials, len(_ARMS))
        probabilities = draw_reflecting_walks(rng, shape, self.low, self.high, self.drift)

        participant, trial = np.indices((participants, self.trials)).reshape(2, -1)
        probability = probabilities[participant % walk_count, trial].T
        rewards = (rng.random(probability.shape) < probability).astype(int)
        return pd.DataFrame(
            {
                "participant": participant,
                "block": trial * self.blocks // self.trials + 1,
                "trial": trial + 1,
                "common": (rng.random(len(trial)) < self.common_transition).astype(int),
                **{f"p{arm}": values for arm, values in zip(_ARMS, probability, strict=True)},
                **{f"reward{arm}": values for arm, values in zip(_ARMS, rewards, strict=True)},
            }
        )


def _derive_state(raw: RawTable, missing_codes: Sequence[str]) -> RawTable:
    """Adds `state` to files without it: hBayesDM's, and those that say common or rare."""
    present = {normalize_name(name): name for name in raw.cells.columns}
    if name := present.get("transition"):
        raw = recode_column(
            raw, name, {code: "" for code in missing_codes if code not in ("0", "1")}
        )
    if "choice1" not in present or "state" in present:
        return raw
    if "level2_choice" in present and "choice2" not in present:
        name = present["level2_choice"]
        arm = raw.read_numbers(name) - 1
        remedy = f"Give 1 to 4. If that marks a miss, declare it with {format_option('missing')}."
        raw.reject_rows(~np.isin(arm, range(4)) & ~np.isnan(arm), name, remedy)
        raw = raw.assign(state=arm // 2 + 1, choice2=arm % 2 + 1)
        return replace(raw, cells=raw.cells.drop(columns=name))
    if "transition" not in present:
        return raw
    name = present["transition"]
    common = recode_column(raw, name, _TRANSITION_CODES).read_numbers(name)
    remedy = f"Give common or rare, or 1 and 0, or map the codes with {format_option('recode')}."
    raw.reject_rows(~np.isin(common, (0, 1)) & ~np.isnan(common), name, remedy)
    first_choice = encode_options(
        raw, "choice1", np.ones(len(common), bool), np.zeros(len(common), np.int64), 2
    ).numbers
    return raw.assign(
        state=np.where(
            first_choice > 0, first_choice * common + (3 - first_choice) * (1 - common), np.nan
        )
    )


def _check_transition_rates(
    raw: RawTable, first_choice: Ints, state: Ints, participant_index: Ints, common: float
) -> None:
    """Choice 1 should lead to state 1, and 2 to 2, with probability `common`."""
    is_observed = state > 0
    matched = (first_choice == state)[is_observed]
    trial_counts = np.bincount(
        participant_index[is_observed], minlength=participant_index.max() + 1
    )
    match_counts = np.bincount(
        participant_index[is_observed], matched, minlength=len(trial_counts)
    ).astype(np.int64)
    remedy = (
        "This happens when choices are coded by screen side rather than by stimulus, or when the "
        "states are numbered the other way round. Recode them so that choice 1 commonly leads to "
        "state 1 or, if the task used another probability, give it with "
        f"{format_option('common_transition')}."
    )
    is_outlier = _contradicts_rate(match_counts, trial_counts, common)
    pooled_counts = (
        match_counts[~is_outlier].sum(keepdims=True),
        trial_counts[~is_outlier].sum(keepdims=True),
    )
    if _contradicts_rate(*pooled_counts, common).any():
        location, rate = raw.source, matched.mean()
    elif is_outlier.any():
        k = int(is_outlier.argmax())
        row = int((participant_index == k).argmax())
        suffix = f" (and {is_outlier.sum() - 1} more)" if is_outlier.sum() > 1 else ""
        location = (
            f"{raw.format_location(row)}, participant {raw.cells['participant'].iloc[row]}{suffix}"
        )
        rate = match_counts[k] / trial_counts[k]
    else:
        return
    raise DataError(
        f"{location}: the first choice leads to its common state on {rate:.0%} of trials, "
        f"not {common:.0%}. {remedy}"
    )


def _check_transition_labels(raw: RawTable, first_choice: Ints, state: Ints) -> None:
    """A column of "common" and "rare" labels must be consistent with the choice and state."""
    if name := find_name("transition", raw.cells.columns):
        positions, texts = raw.factorize_column(name)
        labels = np.array([text.casefold() for text in texts])[positions]
        is_inconsistent = (state > 0) & (
            labels == np.where(first_choice == state, "rare", "common")
        )
        raw.reject_rows(
            is_inconsistent, name, "The choice and state say otherwise. Check how they are coded."
        )


def _contradicts_rate(match_counts: Ints, trial_counts: Ints, common: float) -> Bools:
    tail = np.minimum(
        bdtr(match_counts, trial_counts, common),
        bdtr(trial_counts - match_counts, trial_counts, 1 - common),
    )
    exceeds_tolerance = (
        abs(match_counts / np.maximum(trial_counts, 1) - common) > _TRANSITION_TOLERANCE
    )
    return np.asarray((tail < _SIGNIFICANCE_LEVEL / len(trial_counts)) & exceeds_tolerance)


def _get_codes(trials: Trials) -> tuple[Ints, Ints]:
    """The first choice and the state, with 0 for a miss."""
    choice, state = (trials.table[name].fillna(0).to_numpy(int) for name in ("choice1", "state"))
    return choice, state


def _validate(trials: Trials) -> None:
    raw, common = trials.raw, trials.constants["common_transition"]
    choice, state = _get_codes(trials)
    _check_transition_labels(raw, choice, state)
    _check_transition_rates(raw, choice, state, trials.participant_index, common)


def _describe(trials: Trials) -> dict[str, str]:
    choice, state = _get_codes(trials)
    rate = np.count_nonzero((choice == state) & (state > 0)) / (np.count_nonzero(state) or 1)
    declared = trials.constants["common_transition"]
    return {"Common transitions": f"{rate:.1%} (declared: {declared:.0%})"}


def _get_transitions(constants: Mapping[str, float]) -> list[list[float]]:
    common = constants["common_transition"]
    return [[common, 1 - common], [1 - common, common]]


def _simulate_trial(state: Any, trial: Any) -> Generator[dict[str, Any], Any]:
    choice = yield {}
    yield {"state": 1 + where(trial.column("common"), choice, 1 - choice)}


def _draw_transitions(trials: Trials, rng: np.random.Generator) -> dict[str, Floats]:
    is_common = rng.random(len(trials)) < trials.constants["common_transition"]
    return {"common": is_common.astype(float)}


_FMRI_DESIGN = {
    "events": {
        "stage1": {
            "onset": ("stage1_onset", "onset"),
            "duration": ("rt1", "stage1_duration"),
            "modulators": {"value1": "value1"},
            "choices": 1,
            "typical_rt": 0.8,  # seconds, under a deadline of 2
        },
        "stage2": {
            "onset": "stage2_onset",
            "duration": ("rt2", "stage2_duration"),
            "modulators": {"pe1": "prediction_error1"},
            "typical_rt": 0.8,
        },
        "outcome": {
            "onset": "outcome_onset",
            "duration": ("outcome_duration", 1),
            "modulators": {"pe2": "prediction_error2"},
        },
    },
    "derivatives": True,
}

TWO_STEP = TaskSpec(
    name="two-step",
    choices=("choice1", "choice2"),
    outcome="reward",
    option_count=2,
    state_count=2,
    constants={
        "common_transition": Quantity(
            "the probability of a common transition", 0.5, 1, COMMON_TRANSITION, exclusive_low=True
        )
    },
    aliases={"level1_choice": "choice1"},
    markers=("choice1", "choice2", "level1_choice", "level2_choice"),
    optional_columns=("common",),
    blocks_are_pauses=True,
    requires_learning=True,
    prepare=_derive_state,
    validate=_validate,
    describe=_describe,
    transitions=_get_transitions,
    simulate_trial=_simulate_trial,
    complete_schedule=_draw_transitions,
    probability_prefix="p",
    create_stand_in=lambda trials: TwoStep(
        int(trials.position.max()), 1, trials.constants["common_transition"]
    ),
    tasks={"two-step": TwoStep},
    measures=(STAY_PROBABILITIES, STAY_REGRESSION),
    models=("hybrid",),
    recovery_models=("hybrid", "model_free", "model_based"),
    focus="w",
    fmri_designs={
        "two-step": _FMRI_DESIGN,
        "two-step-unadjusted": _FMRI_DESIGN | {"nuisance_regressors": False},
    },
)
