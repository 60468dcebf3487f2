"""Bandit tasks: one choice among options whose outcomes must be learned."""

from collections.abc import Mapping
from typing import Any

from trialwise.data.stimuli import encode_stimulus_choices
from trialwise.data.task_spec import TaskSpec
from trialwise.tasks.drifting import Drifting
from trialwise.tasks.measures.accuracy import ACCURACY, LEARNING_CURVE, REVERSAL_CURVE
from trialwise.tasks.measures.history import HISTORY_REGRESSION, WIN_STAY_LOSE_SHIFT
from trialwise.tasks.reversal import Reversal
from trialwise.tasks.transfer import Transfer


def _define_glm(errors: Mapping[str, str], contrasts: Mapping[str, str]) -> dict[str, Any]:
    """The settings of a first-level design of Suzuki et al. 2023."""
    onsets, rts = ("decision_onset", "onset"), ("rt", "decision_duration")
    decision = {"onset": onsets, "duration": rts, "modulators": {"value": "value"}}
    return {
        "events": {
            "decision": decision | {"typical_rt": 0.8},  # seconds, under a deadline of 2
            "keypress": {"onset": ("keypress_onset", *(f"{a} + {b}" for a in onsets for b in rts))},
            "outcome": {
                "onset": "outcome_onset",
                "duration": ("outcome_duration", 1.5),
                "modulators": errors,
            },
        },
        "contrasts": {**contrasts, "value_pooled": "(value_reward + value_avoidance) / 2"},
        "derivatives": True,
    }


# The neutral error is high when its picture appears, and the avoidance error when it does not.
_GLM1 = _define_glm(
    {"pe": "prediction_error"},
    {
        "reward": "pe_reward - pe_neutral",
        "avoidance": "pe_avoidance + pe_neutral",
        "pe_pooled": "(pe_reward + pe_avoidance) / 2",
    },
)
# Inverting an error also swaps its positive and negative parts.
_GLM2 = _define_glm(
    {"pe_pos": "positive(prediction_error)", "pe_neg": "negative(prediction_error)"},
    {
        "reward_pos": "pe_pos_reward - pe_pos_neutral",
        "reward_neg": "pe_neg_reward - pe_neg_neutral",
        "avoidance_pos": "pe_pos_avoidance + pe_neg_neutral",
        "avoidance_neg": "pe_neg_avoidance + pe_pos_neutral",
    },
)
_AS_PUBLISHED = {"nuisance_regressors": False, "own_means": False, "outcome_check": False}

BANDIT = TaskSpec(
    name="bandit",
    outcome="outcome",
    control_conditions={"neutral": ("reward", "avoidance")},  # the design of Suzuki et al. 2023
    has_stimulus_pairs=True,
    requires_learning=True,
    prepare=lambda raw, missing_codes: encode_stimulus_choices(raw),
    tasks={"reversal": Reversal, "drifting": Drifting, "transfer": Transfer},
    measures=(ACCURACY, LEARNING_CURVE, REVERSAL_CURVE, WIN_STAY_LOSE_SHIFT, HISTORY_REGRESSION),
    models=("rl1", "rl2", "rl3"),
    focus="beta",
    fmri_designs={
        "glm1": _GLM1,
        "glm2": _GLM2,
        "glm1-paper": _GLM1 | _AS_PUBLISHED,
        "glm2-paper": _GLM2 | _AS_PUBLISHED,
    },
)
