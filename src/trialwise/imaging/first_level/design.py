"""First-level design specifications and presets."""

import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from numbers import Real
from pathlib import Path
from typing import Any

from trialwise.core.errors import (
    TrialwiseError,
    format_unknown,
    require_count,
    require_in_range,
    require_one_of,
)
from trialwise.data.formats.delimited import decode_file
from trialwise.data.task_spec import TaskSpec
from trialwise.options.first_level import DesignOptions
from trialwise.tasks import KINDS

MISSED = "missed"
NUISANCE_PREFIX = "nuisance_"  # the prefix of task regressors that get no contrast by default
_NAME_PATTERN = re.compile(r"[^\W\d]\w*")


@dataclass(frozen=True)
class Event:
    """An event that is modelled on each trial.

    onset, duration  in seconds: a column, a number or a sum of them, as in "onset + rt". Of a
                     list, the first whose columns exist is used
    modulators       by name, a signal or column: "x", or its part "positive(x)" or "negative(x)"
    choices          how many of the trial's choices must have been made (default: all)
    covariates       like modulators, but nuisance regressors
    typical_rt       set it if the duration is a response time, which activity may not scale with.
                     The model then adds a response of fixed duration, and estimates the modulators'
                     effects at this response time, in seconds. 0 disables this
    """

    onset: str | Sequence[str]
    duration: float | str | Sequence[float | str] = 0
    modulators: Mapping[str, str] = field(default_factory=dict)
    choices: int | None = None
    covariates: Mapping[str, str] = field(default_factory=dict)
    typical_rt: float = 0.0

    def __post_init__(self) -> None:
        for value in (self.onset, self.duration):
            options = list_alternatives(value)
            if not options or not all(isinstance(option, str | Real) for option in options):
                raise TrialwiseError(f"An onset or duration is a column or number, not {value!r}.")
        _require_string_mapping("modulators", self.modulators, 'pe = "prediction_error"')
        _require_string_mapping("covariates", self.covariates, 'outcome = "outcome"')
        require_in_range("typical_rt", self.typical_rt, 0, 600)
        if self.choices is not None:
            require_count("choices", self.choices, 0, 2)


def list_alternatives(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _require_string_mapping(setting_name: str, table: object, example: str) -> None:
    if not (isinstance(table, Mapping) and all(isinstance(x, str) for x in table.values())):
        raise TrialwiseError(
            f"{setting_name} must be a table of names and strings, such as {example}."
        )
    _require_identifiers(table)


def _require_identifiers(table: Mapping[str, object]) -> None:
    for name in table:
        if not _NAME_PATTERN.fullmatch(str(name)):
            raise TrialwiseError(f"The name '{name}' may contain only letters, digits and _.")


@dataclass(frozen=True)
class Design:
    """events         by name. With none, each trial_type of a BIDS events file is a regressor
    modulators     with no events: the columns of that file that modulate its rows
    contrasts      by name, as in "pe_reward - pe_neutral" (default: each modulator)
    missed         seconds of boxcar for a missed trial
    by_condition   each condition has its own modulators, named as in pe_reward
    own_means      and its own unmodulated regressor, with the modulators centred in each run
    orthogonalise  each modulator against those before it, as SPM does by default
    derivatives    adjust for each modulator's temporal derivative
    outcome_check  also fit a companion model that adjusts prediction errors for the outcome, so
                   that group tests can distinguish the two
    high_pass, noise, smoothing
                   as for `first_level`
    bins           time steps per scan: SPM's microtime resolution
    reference_bin  the step that a scan samples, from 1 (default: its StartTime, or the middle)
    """

    events: Mapping[str, Event] = field(default_factory=dict)
    modulators: Sequence[str] = ()
    contrasts: Mapping[str, str] = field(default_factory=dict)
    missed: float = 2.0
    by_condition: bool = True
    own_means: bool = True
    orthogonalise: bool = False
    high_pass: float = DesignOptions.high_pass
    noise: str = DesignOptions.noise
    smoothing: float = DesignOptions.smoothing
    bins: int = 16
    reference_bin: int | None = None
    derivatives: bool = False
    outcome_check: bool = True

    def __post_init__(self) -> None:
        if not (
            isinstance(self.events, Mapping)
            and all(isinstance(e, Event) for e in self.events.values())
        ):
            raise TrialwiseError("events must be a table of events, each with an onset.")
        _require_identifiers(self.events)
        _require_string_mapping("contrasts", self.contrasts, 'reward = "pe_reward - pe_neutral"')
        if isinstance(self.modulators, str) or not isinstance(self.modulators, Sequence):
            raise TrialwiseError('modulators must be a list of columns, such as ["gain"].')
        names = [MISSED, *self.events, *(m for e in self.events.values() for m in e.modulators)]
        if duplicates := [name for name in names if names.count(name) > 1]:
            raise TrialwiseError(f"The design uses the name {duplicates[0]} twice.")
        if self.events and self.modulators:
            raise TrialwiseError("This design has events, so give modulators under each of those.")
        for name in ("by_condition", "own_means", "orthogonalise", "derivatives", "outcome_check"):
            if not isinstance(getattr(self, name), bool):
                raise TrialwiseError(f"{name} must be true or false, not {getattr(self, name)!r}.")
        require_in_range("missed", self.missed, 0, 600)
        DesignOptions.validate_arguments(vars(self))
        if self.high_pass != 0:
            require_in_range("high_pass, in seconds,", self.high_pass, 10, 1e6)
        require_count("bins", self.bins, 1, 256)
        if self.reference_bin is not None:
            require_count("reference_bin", self.reference_bin, 1, self.bins)


def _create_preset(settings: Mapping[str, Any]) -> Design:
    """From a task kind's settings. `nuisance_regressors = False` removes those of every event."""
    settings = dict(settings)
    events = {name: Event(**table) for name, table in settings.pop("events", {}).items()}
    if not settings.pop("nuisance_regressors", True):
        events = {name: replace(e, covariates={}, typical_rt=0.0) for name, e in events.items()}
        settings["derivatives"] = False
    return Design(events, **settings)


PRESETS = {
    name: _create_preset(settings)
    for kind in KINDS.values()
    for name, settings in kind.fmri_designs.items()
} | {"events": Design()}


def get_default_design(kind: TaskSpec) -> Design:
    if not kind.fmri_designs:
        raise TrialwiseError(
            f"{kind.name} tasks have no default fMRI design. Give one as a TOML file."
        )
    return _create_preset(next(iter(kind.fmri_designs.values())))


def get_design(
    design: Design | str | os.PathLike[str] | Mapping[str, Any], **changes: Any
) -> Design:
    """A preset, a TOML file or its table, overridden by the `changes` that are not None."""
    if isinstance(design, Design):
        settings: dict[str, Any] = {}
    elif isinstance(design, Mapping):
        settings = dict(design)
    elif str(design).casefold() in PRESETS:
        settings = {"preset": str(design).casefold()}
    elif (path := Path(design).expanduser()).is_file():
        try:
            settings = tomllib.loads(decode_file(path))
        except tomllib.TOMLDecodeError as error:
            raise TrialwiseError(
                f'{path} is not valid TOML: {error}. Text needs "quotes".'
            ) from None
    else:
        raise TrialwiseError(f"{format_unknown('design', design, PRESETS)} Or name a TOML file.")
    require_one_of("preset", preset := settings.pop("preset", "events"), PRESETS)
    base = design if isinstance(design, Design) else PRESETS[preset]
    settings = _normalize_settings(
        settings | {name: x for name, x in changes.items() if x is not None}, Design
    )
    if isinstance(events := settings.get("events"), Mapping):
        parsed_events = {
            name: _parse_event(name, table, base.events.get(name)) for name, table in events.items()
        }
        settings["events"] = {**base.events, **parsed_events}
    return replace(base, **settings)


def _normalize_settings(settings: Mapping[str, Any], record_type: Any) -> dict[str, Any]:
    normalized = {key.replace("-", "_"): value for key, value in settings.items()}
    for name in normalized:
        require_one_of(
            f"setting of the {record_type.__name__.lower()}",
            name,
            (f.name for f in fields(record_type)),
        )
    return normalized


def _parse_event(name: str, table: Any, base: Event | None) -> Event:
    if isinstance(table, Event):
        return table
    if not isinstance(table, Mapping):
        raise TrialwiseError(f"The event {name} must be a table, with an onset and a duration.")
    return replace(base or Event(f"{name}_onset"), **_normalize_settings(table, Event))
