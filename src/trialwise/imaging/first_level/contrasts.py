"""Parses a design's contrast expressions into weights on the study's regressors."""

from collections.abc import Sequence

import numpy as np

from trialwise.core.errors import DataError, TrialwiseError, format_list
from trialwise.imaging.first_level.design import MISSED, NUISANCE_PREFIX, PRESETS, Design
from trialwise.imaging.first_level.participant_model import ContrastWeights, ParticipantSession
from trialwise.imaging.first_level.regressors import EVENT_COLUMNS


def read_contrasts(
    design: Design, participants: Sequence[ParticipantSession]
) -> dict[str, ContrastWeights]:
    """Weights by contrast. A preset's contrast is skipped if the study lacks its regressors."""
    from formulaic.utils.constraints import LinearConstraints

    tables = [run.events for participant in participants for run in participant.runs]
    trial_types = list(
        dict.fromkeys(
            str(n) for t in tables for n in t["trial_type"].drop_duplicates().sort_values()
        )
    )
    modulators = list(dict.fromkeys(str(n) for t in tables for n in t if n not in EVENT_COLUMNS))
    names = [*trial_types, *modulators]
    if ambiguous := set(trial_types) & set(modulators):
        raise DataError(
            f"{format_list(ambiguous)} names both an event and a modulator. Rename one."
        )
    is_preset = any(design.contrasts == preset.contrasts for preset in PRESETS.values())
    contrasts: dict[str, ContrastWeights] = {}
    for name, expression in design.contrasts.items():
        try:
            parsed = LinearConstraints.from_spec(expression, names)
            (weights,), (offset,) = parsed.constraint_matrix, parsed.constraint_values
        except Exception:  # formulaic raises arbitrary exceptions for an invalid term
            weights, offset = np.zeros(1), 0
        if weights.any() and np.isfinite(weights).all() and not offset:
            contrasts[name] = {n: float(w) for n, w in zip(names, weights, strict=True) if w}
        elif not is_preset:
            # Without backticks, a numeric name is parsed as a constant.
            quoted_names = (f"`{n}`" if n.isdecimal() else n for n in names)
            raise TrialwiseError(
                f"Cannot read the contrast '{expression}'. Write a sum of regressors, as in "
                f"'a - b / 2'. They are {format_list(quoted_names, 40)}."
            )
    if len(contrasts) < max(1, len(design.contrasts)):
        modulators, trial_types = (
            [n for n in regressors if not n.startswith(NUISANCE_PREFIX)]
            for regressors in (modulators, trial_types)
        )
        contrasts |= {name: {name: 1.0} for name in modulators or trial_types if name != MISSED}
        contrasts |= _average_over_conditions(design, modulators)
    if not contrasts:
        raise DataError("Every trial was missed, so there is nothing to estimate.")
    return contrasts


def _average_over_conditions(
    design: Design, modulators: Sequence[str]
) -> dict[str, ContrastWeights]:
    """For each modulator that is split by condition, a contrast that averages the conditions."""
    declared = [name for event in design.events.values() for name in event.modulators]
    regressors_by_modulator: dict[str, list[str]] = {}
    for name in modulators:
        if prefixes := [prefix for prefix in declared if name.startswith(f"{prefix}_")]:
            regressors_by_modulator.setdefault(max(prefixes, key=len), []).append(name)
    return {
        n: dict.fromkeys(regressors, 1 / len(regressors))
        for n, regressors in regressors_by_modulator.items()
        if len(regressors) > 1
    }
