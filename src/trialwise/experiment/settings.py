"""The schema of an experiment's settings, with the papers' values as defaults."""

import os
import re
from collections.abc import Mapping
from dataclasses import asdict, fields
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import tomlkit
from pydantic import Field, model_validator

from trialwise.core.errors import format_unknown, require_one_of
from trialwise.data.toml_schema import Table, parse_versioned_toml, read_text, validate_schema
from trialwise.tasks.reversal import Reversal
from trialwise.tasks.two_step import TwoStep

FORMAT_VERSION = 1
MAX_TRIAL_COUNT = 2000
Seconds = Annotated[float, Field(ge=0, le=600)]
_NAMED_KEYS = r"Arrow(Left|Right|Up|Down)|Enter|Tab|Shift|Control|Backspace|F\d\d?"


class Keys(Table):
    left: str = "f"
    right: str = "j"
    trigger: str = "5"

    @model_validator(mode="after")
    def _validate_keys(self) -> Self:
        keys = [key for _, key in self]
        for key in keys:
            if len(key) != 1 and not re.fullmatch(_NAMED_KEYS, key, re.IGNORECASE):
                raise ValueError(
                    f"'{key}' is not a key. Give one character, or a name such as ArrowLeft."
                )
        if len({key.lower() for key in keys}) < len(keys):
            raise ValueError("The left, right and trigger keys must differ.")
        return self


class Timing(Table):
    """In seconds. `interval` is the intertrial interval, which precedes each trial."""

    deadline: float = Field(default=2.0, gt=0, le=600)
    anticipation: Seconds = 3.5
    outcome: Seconds = 1.5
    interval: Seconds = 1.0
    scanner_interval: tuple[Seconds, Seconds] = (2.0, 6.0)
    scanner_end: Seconds = 12.0


class TwoStepTiming(Timing):
    transition: Seconds = 1.5
    anticipation: Seconds = 1.5
    interval: Seconds = 1.5


class Text(Table):
    title: str = "Choice task"
    ask_id: str = "Participant ID"
    start: str = "Start"
    next: str = "Next ({right})"
    back: str = "Back ({left})"
    ready: str = "The task starts now. Press {left} for the left picture and {right} for the right."
    rest: str = "Take a short rest. The next part starts when you are ready."
    resume: str = "Participant {participant} has done part of this task. It goes on from there."
    wait_for_scanner: str = "Please lie still. Waiting for the scanner."
    too_slow: str = "Too slow"
    saving: str = "Saving your answers. Please keep this page open."
    end: str = "You have finished. Thank you."
    done_before: str = "Participant {participant} has already finished this task."
    download: str = "Download the data"
    bad_id: str = "An ID has up to 64 letters from A to Z, digits and, outside a scanner, - and _."
    id_in_use: str = "That ID is in use in another browser or tab. Please ask the experimenter."
    fault: str = "The task cannot go on. Please tell the experimenter."


class ReversalText(Text):
    instructions: list[str] = Field(
        default=[
            "On each trial you will see two pictures. Choose one within {deadline} seconds.\n\n"
            "Press {left} for the left one and {right} for the right one, or touch it.",
            "After some choices you win a point, after some you lose one, and after others nothing "
            "changes.\n\nTry to end with as many points as you can.",
        ]
    )
    rest: str = "Take a short rest. The next part has new pictures."
    win: str = "You win 1 point!"
    lose: str = "You lose 1 point!"
    neutral: str = "Nothing"


class Question(Table):
    question: str
    right_answer: str
    wrong_answer: str
    explanation: str


_QUIZ = (
    (
        "Does a first picture always lead to the same room?",
        "No, but it has a usual room",
        "Yes, always",
        "Each first picture leads to its usual room most of the time, and sometimes to the other.",
    ),
    (
        "Which can change as the task goes on?",
        "A picture's chance of a coin",
        "A first picture's usual room",
        "The chances of a coin change slowly. The usual rooms never change.",
    ),
    (
        "What decides your chance of a coin on a trial?",
        "The picture that you choose in the room",
        "The side of the screen that you choose",
        "Only the picture that you choose in the room counts. Sides do not matter.",
    ),
)


class TwoStepText(Text):
    instructions: list[str] = Field(
        default=[
            "In this task you try to win coins. Each trial has two choices, and you have "
            "{deadline} seconds for each.\n\nPress {left} for the left picture and {right} for the "
            "right one, or touch it. The side that a picture is on does not matter.",
            "Your first choice takes you to one of two rooms.\n\nEach first picture has its usual "
            "room, where it leads about {common} times in 100. At other times it leads to the "
            "other room. Its usual room never changes.",
            "Each room has its own two pictures. Choose one, and you may win a coin.\n\nEach of "
            "these four pictures has its own chance of a coin. The chances change slowly, so keep "
            "track of which is best.",
            "To win most, use your first choice to reach the room that has the best picture.\n\n"
            "Now you can practise, with pictures that the real task does not use.",
        ]
    )
    quiz: list[Question] = Field(
        default=[Question(**dict(zip(Question.model_fields, row, strict=True))) for row in _QUIZ]
    )
    win: str = "You win a coin!"
    no_win: str = "No coin"


class Settings(Table):
    """`task` holds the arguments of the task class, which simulation also uses."""

    NAME: ClassVar[str]
    TASK: ClassVar[Any]

    format: int = FORMAT_VERSION
    seed: int = Field(default=1, ge=0, lt=2**53)
    schedules: int = Field(default=100, ge=1, le=1000)
    scanner: bool = False
    id_parameter: str = "participant"
    language: str = "en"
    direction: Literal["ltr", "rtl"] = "ltr"
    task: dict[str, Any] = Field(default={})
    keys: Keys = Keys()
    timing: Timing = Timing()
    text: Text = Text()

    def create_task(self) -> Any:
        arguments = {name: tuple(x) if isinstance(x, list) else x for name, x in self.task.items()}
        return self.TASK(**arguments)

    @model_validator(mode="after")
    def _validate_task(self) -> Self:
        field_names = [field.name for field in fields(self.TASK)]
        for name in self.task.keys() - set(field_names):
            raise ValueError(format_unknown("setting of the task", name, field_names))
        try:
            task = self.create_task()
        except TypeError:
            raise ValueError(f"A value in task = {self.task} has the wrong type.") from None
        pair_count = task.sessions * len(task.conditions) if isinstance(task, Reversal) else 1
        if pair_count > 6:
            raise ValueError(
                f"task.sessions times the number of task.conditions is {pair_count}, "
                "but there are only 6 pairs of pictures."
            )
        if pair_count * task.trials > MAX_TRIAL_COUNT:
            raise ValueError(
                f"task.trials gives {pair_count * task.trials:,} trials in total; "
                f"the limit is {MAX_TRIAL_COUNT:,}."
            )
        return self

    @cached_property
    def _placeholders(self) -> dict[str, str]:
        values = {side: key.upper() if len(key) == 1 else key for side, key in self.keys}
        values["deadline"] = f"{self.timing.deadline:g}"
        values["common"] = f"{100 * getattr(self.create_task(), 'common_transition', 0):.0f}"
        return values | {"currency": getattr(self, "currency", "")}

    def expand_placeholders(self, text: str) -> str:
        """Replace each `{name}` in `text` with that setting, and leave unknown names."""
        return re.sub(r"\{(\w+)\}", lambda match: self._placeholders.get(match[1], match[0]), text)

    def to_toml(self) -> str:
        task = {name: x for name, x in asdict(self.create_task()).items() if x is not None}
        values = self.model_dump(exclude_none=True) | {"task": task}
        for name, value in values["text"].items():
            if isinstance(value, list) and all(isinstance(page, str) for page in value):
                values["text"][name] = tomlkit.array()
                values["text"][name].multiline(True).extend(value)
        return tomlkit.dumps(values)


class ReversalSettings(Settings):
    NAME: ClassVar = "reversal"
    TASK: ClassVar = Reversal

    text: ReversalText = ReversalText()


class TwoStepSettings(Settings):
    NAME: ClassVar = "two-step"
    TASK: ClassVar = TwoStep

    practice: int = Field(default=20, ge=0, le=200)
    currency: str = Field(default="£1", max_length=6)
    timing: TwoStepTiming = TwoStepTiming()
    text: TwoStepText = TwoStepText()


_SCHEMAS: dict[str, type[Settings]] = {s.NAME: s for s in (ReversalSettings, TwoStepSettings)}


def read_settings(
    task: str, file: str | os.PathLike[str] | None, overrides: Mapping[str, Any] | None
) -> Settings:
    """`overrides` take precedence over `file`, and have dotted keys such as "timing.deadline"."""
    require_one_of("task", task, _SCHEMAS)
    path = None if file is None else Path(file).expanduser()
    values = parse_versioned_toml(read_text(path), path.name, FORMAT_VERSION) if path else {}
    for name, value in (overrides or {}).items():
        table, dot, key = name.partition(".")
        existing = values.get(table) if isinstance(values.get(table), dict) else {}
        override = {key: value} if dot else value
        values[table] = existing | override if existing and isinstance(override, dict) else override
    return validate_schema(_SCHEMAS[task], values, path.name if path else "The settings")
