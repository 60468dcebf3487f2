"""Generates the script of Voon's two-step task."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from trialwise.experiment.script import FIXATION, SIDES, Branch, Script, create_pair_screen
from trialwise.experiment.settings import TwoStepSettings
from trialwise.experiment.stimuli import STIMULI

_ARMS = ("11", "12", "21", "22")
COLUMNS = (
    *("block", "trial", "choice1", "state", "choice2", "reward", "rt1", "rt2", "missed"),
    *(f"stage{k}_{what}" for k in (1, 2) for what in ("chosen", "side", "key", *SIDES)),
    *("common", *(f"{what}{arm}" for what in ("p", "reward") for arm in _ARMS), "quiz_errors"),
    *("onset", "duration", "stage2_onset", "outcome_onset", "outcome_duration"),
)
_FRAMES = ("plain", "round", "cut")  # of the first stage, and of each second-stage state


def write_script(script: Script, schedule: pd.DataFrame) -> None:
    settings, rng = script.settings, script.rng
    assert isinstance(settings, TwoStepSettings)
    stimuli, practice_stimuli = rng.permutation(STIMULI).reshape(2, 3, 2).tolist()
    main_builder = _TrialBuilder(script, settings, stimuli, rng)
    practice_builder = _TrialBuilder(script, settings, practice_stimuli, script.auxiliary_rng)
    script.add_pages(settings.text.instructions)
    if settings.practice:
        task = replace(settings.create_task(), trials=settings.practice, blocks=1)
        for row in task.schedule(1, script.auxiliary_rng).to_dict("records"):
            script.add_unit(
                script.intern_step(FIXATION, settings.timing.interval),
                practice_builder.create_trial(row),
            )
    if settings.text.quiz:
        script.add_unit(_create_quiz(script, settings))
    for block, rows in schedule.groupby("block"):
        script.start_run(is_first=block == 1)
        for row in rows.to_dict("records"):
            script.add_unit(
                script.create_interval(),
                main_builder.create_trial(row),
                row=row | {"missed": 0, "quiz_errors": 0},
            )
        script.end_run()


def _create_quiz(script: Script, settings: TwoStepSettings) -> int:
    """A wrong answer shows its explanation and restarts the quiz."""
    next_steps: list[int] = []
    for item in settings.text.quiz[::-1]:
        wrong_branch = Branch([script.create_page(item.explanation)], move=0, tally="quiz_errors")
        answers = [(item.right_answer, Branch(next_steps)), (item.wrong_answer, wrong_branch)]
        screen, branches = dict[str, Any](text=settings.expand_placeholders(item.question)), {}
        for side, k in zip(SIDES, script.auxiliary_rng.permutation(2), strict=True):
            label, branches[side] = answers[k]
            screen[side] = {"label": settings.expand_placeholders(f"{label} ({{{side}}})")}
        next_steps = [script.intern_step(screen, branches=branches)]
    return next_steps[0]


@dataclass(frozen=True)
class _TrialBuilder:
    script: Script
    settings: TwoStepSettings
    stimuli: list[list[str]]  # the first stage's two, and then each state's
    rng: np.random.Generator

    def create_trial(self, row: Mapping[Any, Any]) -> int:
        script, timing = self.script, self.settings.timing
        stage1_options, stage2_options = ((self.rng.permutation(2) + 1).tolist() for _ in range(2))
        pictures = [self.stimuli[0][option - 1] for option in stage1_options]
        branches = {"missed": script.create_timeout_branch(timing.outcome)}
        for side, option, picture in zip(SIDES, stage1_options, pictures, strict=True):
            state = option if row["common"] else 3 - option
            steps = [
                script.intern_step(create_pair_screen(pictures, side), timing.transition),
                self._create_second_stage(row, state, stage2_options, picture),
            ]
            record = {"choice1": option, "state": state}
            branches[side] = Branch(steps, record | {"stage1_chosen": picture, "stage1_side": side})
        return script.intern_step(
            create_pair_screen(pictures),
            timing.deadline,
            branches=branches,
            record={
                f"stage1_{side}": stimulus for side, stimulus in zip(SIDES, pictures, strict=True)
            },
            onset="onset",
            lasted="duration",
            rt="rt1",
            key="stage1_key",
        )

    def _create_second_stage(
        self, row: Mapping[Any, Any], state: int, options: list[int], stage1_picture: str
    ) -> int:
        script, timing, text = self.script, self.settings.timing, self.settings.text
        pictures, frame = [self.stimuli[state][option - 1] for option in options], _FRAMES[state]
        above = {"above": {"picture": stage1_picture, "frame": _FRAMES[0]}}
        branches = {"missed": script.create_timeout_branch(timing.outcome)}
        for side, option, picture in zip(SIDES, options, pictures, strict=True):
            reward = row[f"reward{state}{option}"]
            feedback = {
                "above": {"picture": picture, "frame": frame},
                "centre": "coin" if reward else "no-coin",
                "caption": self.settings.expand_placeholders(text.win if reward else text.no_win),
            }
            steps = [
                script.intern_step(
                    create_pair_screen(pictures, side, frame) | above, timing.anticipation
                ),
                script.intern_step(feedback, timing.outcome, onset="outcome_onset", saves=True),
            ]
            record = {"choice2": option, "reward": reward, "outcome_duration": timing.outcome}
            branches[side] = Branch(steps, record | {"stage2_chosen": picture, "stage2_side": side})
        return script.intern_step(
            create_pair_screen(pictures, None, frame) | above,
            timing.deadline,
            branches=branches,
            record={
                f"stage2_{side}": stimulus for side, stimulus in zip(SIDES, pictures, strict=True)
            },
            onset="stage2_onset",
            rt="rt2",
            key="stage2_key",
        )
