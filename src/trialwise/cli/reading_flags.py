"""Flags shared by the commands that read trials or tables."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from cyclopts import Group, Parameter

import trialwise as tw
from trialwise.cli.flags import FlagGroup
from trialwise.options.reading import (
    ConstantOptions,
    ReadingOptions,
    SelectionOptions,
    TableOptions,
)


@Parameter(name="*", group=Group("Reading trials", sort_key=1))
class ReadingFlags(FlagGroup, models=(ReadingOptions, ConstantOptions, SelectionOptions)):
    def parse_settings(self) -> dict[str, Any]:
        settings = self.parse_flags()
        return settings | {"unscored": []} if settings.get("unscored") == ["none"] else settings

    def read_trials(self, source: Path, model: "tw.Model | None" = None) -> "tw.Trials":
        settings: dict[str, Any] = {"kind": model and model.kind} | self.parse_settings()
        selection, exclusions = settings.pop("select", None), settings.pop("exclude", None)
        trials = tw.read_trials(source, **settings)
        if selection:
            trials = trials.select(**selection)
        if exclusions is not None:
            trials = tw.exclude(trials, tw.read_table(exclusions, confirm="*"))
        return trials


@Parameter(name="*", group=Group("Reading tables", sort_key=1))
class TableFlags(FlagGroup, models=(TableOptions,)):
    def read_table(self, source: Path, participants: Path | None, columns: Iterable[str]) -> Any:
        return tw.read_table(source, participants, columns, **self.parse_flags())


DEFAULT_READING = ReadingFlags()
DEFAULT_TABLE_READING = TableFlags()
