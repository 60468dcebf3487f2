"""Generates the script of Suzuki's reward and avoidance task."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from trialwise.experiment.script import FIXATION, SIDES, Branch, Script, create_pair_screen
from trialwise.experiment.settings import ReversalSettings
from trialwise.experiment.stimuli import STIMULI

COLUMNS = (
    *("session", "trial", "condition", "choice", "outcome", "rt", "missed", "choice_side", "key"),
    *("chosen_stimulus", "stimulus1", "stimulus2", "side1", "better", "outcome1", "outcome2"),
    *("onset", "duration", "outcome_onset", "outcome_duration"),
)


def write_script(script: Script, schedule: pd.DataFrame) -> None:
    settings = script.settings
    assert isinstance(settings, ReversalSettings)
    pairs = iter(script.rng.permutation(STIMULI).reshape(-1, 2).tolist())
    script.add_pages(settings.text.instructions)
    for session, rows in schedule.groupby("session"):
        stimuli = {condition: next(pairs) for condition in settings.create_task().conditions}
        script.start_run(is_first=session == 1)
        for row in rows.to_dict("records"):
            first, second = stimulus_pair = stimuli[row["condition"]]
            stimulus_columns = {"stimulus1": first, "stimulus2": second, "missed": 0}
            script.add_unit(
                script.create_interval(),
                _create_choice_step(script, settings, row, stimulus_pair),
                row=row | stimulus_columns,
            )
        script.end_run()


def _create_choice_step(
    script: Script, settings: ReversalSettings, row: Mapping[Any, Any], stimuli: Sequence[str]
) -> int:
    timing, options = settings.timing, (1, 2) if row["side1"] == 1 else (2, 1)
    pictures = [stimuli[option - 1] for option in options]
    picture, text = {
        "reward": ("card", settings.text.win),
        "avoidance": ("card-crossed", settings.text.lose),
        "neutral": ("card-scrambled", settings.text.neutral),
    }[row["condition"]]
    branches = {"missed": script.create_timeout_branch(timing.outcome)}
    for side, option, stimulus in zip(SIDES, options, pictures, strict=True):
        outcome = row[f"outcome{option}"]
        feedback = (
            {"centre": picture, "caption": settings.expand_placeholders(text)}
            if outcome
            else FIXATION
        )
        steps = [
            script.intern_step(create_pair_screen(pictures, side), timing.anticipation),
            script.intern_step(feedback, timing.outcome, onset="outcome_onset", saves=True),
        ]
        record = {"choice": option, "outcome": outcome, "choice_side": side}
        record |= {"chosen_stimulus": stimulus, "outcome_duration": timing.outcome}
        branches[side] = Branch(steps, record)
    columns = {"onset": "onset", "lasted": "duration", "rt": "rt", "key": "key"}
    return script.intern_step(
        create_pair_screen(pictures), timing.deadline, branches=branches, **columns
    )
