"""The format of the script that the page interprets.

A script is a list of units, and a unit a list of steps. A step shows a screen until a timeout or
a response. Each response has a branch, with values to record and subsequent steps.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trialwise.experiment.settings import Settings

SIDES = ("left", "right")
Screen = Mapping[str, Any]
FIXATION: Screen = {"centre": "fixation"}


@dataclass(frozen=True)
class Branch:
    """`move` is the offset to the next unit: -1 goes back, and 0 repeats this one."""

    then: Sequence[int] = ()
    record: Mapping[str, Any] = field(default_factory=dict)
    move: int = 1
    tally: str | None = None  # a column that counts how often the branch is taken


@dataclass
class Script:
    settings: Settings
    rng: np.random.Generator  # for the main trials' stimuli and sides
    auxiliary_rng: np.random.Generator  # separate, so that other settings change no main trial
    units: list[dict[str, Any]] = field(default_factory=list)
    _step_indices: dict[str, int] = field(default_factory=dict)

    def intern_step(self, screen: Screen, seconds: float | None = None, **attributes: Any) -> int:
        """Return the step's index. Equal steps are stored once.

        record    values to record when it appears
        onset     the column for its onset time
        lasted    the column for its duration
        saves     whether the trial is complete once it has appeared
        branches  by `left`, `right` and `missed`; or by `trigger`
        rt, key   the columns for a response's time and key
        """
        step = {"screen": screen, "seconds": seconds, **attributes}
        return self._step_indices.setdefault(
            json.dumps(step, default=vars), len(self._step_indices)
        )

    def create_page(self, text: str, *, can_go_back: bool = False) -> int:
        expand, labels = self.settings.expand_placeholders, self.settings.text
        screen = {"text": expand(text), "right": {"label": expand(labels.next)}}
        branches = {"right": Branch()}
        if can_go_back:
            screen["left"], branches["left"] = {"label": expand(labels.back)}, Branch(move=-1)
        return self.intern_step(screen, branches=branches)

    def add_unit(self, *steps: int, **attributes: Any) -> None:
        """A unit with a `row` is a trial that is saved."""
        self.units.append({"steps": steps, **attributes})

    def add_pages(self, texts: Sequence[str]) -> None:
        for index, text in enumerate(texts):
            self.add_unit(self.create_page(text, can_go_back=index > 0))

    def create_interval(self) -> int:
        timing = self.settings.timing
        minimum, maximum = sorted(timing.scanner_interval)
        jittered = round(self.auxiliary_rng.uniform(minimum, maximum), 3)
        return self.intern_step(FIXATION, jittered if self.settings.scanner else timing.interval)

    def create_timeout_branch(self, seconds: float) -> Branch:
        screen = {"text": self.settings.expand_placeholders(self.settings.text.too_slow)}
        return Branch([self.intern_step(screen, seconds, saves=True)], {"missed": 1})

    def _create_trigger_steps(self) -> list[int]:
        if not self.settings.scanner:
            return []
        text = self.settings.expand_placeholders(self.settings.text.wait_for_scanner)
        return [self.intern_step({"text": text}, branches={"trigger": Branch()})]

    def start_run(self, *, is_first: bool) -> None:
        text = self.settings.text
        self.add_unit(
            self.create_page(text.ready if is_first else text.rest),
            *self._create_trigger_steps(),
            opens=True,
        )

    def end_run(self) -> None:
        if self.settings.scanner:
            self.add_unit(self.intern_step(FIXATION, self.settings.timing.scanner_end))

    def to_json(self) -> str:
        resume = [self.create_page(self.settings.text.resume), *self._create_trigger_steps()]
        units_json = json.dumps(
            {"units": self.units, "resume": {"steps": resume}}, separators=(",", ":")
        )
        return f'{{"steps":[{",".join(self._step_indices)}],{units_json[1:]}'


def create_pair_screen(
    pictures: Sequence[str], chosen_side: str | None = None, frame: str = "plain"
) -> dict[str, Any]:
    """Two pictures from left to right, with the one on `chosen_side` highlighted."""
    styles = {
        side: "" if not chosen_side else "chosen" if side == chosen_side else "passed"
        for side in SIDES
    }
    return {
        side: {"picture": picture, "frame": frame, "look": styles[side]}
        for side, picture in zip(SIDES, pictures, strict=True)
    }
