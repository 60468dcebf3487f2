"""The base class of analysis results: tables, figures, settings and notices."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, ClassVar

import pandas as pd

from trialwise.core.display import Displayable
from trialwise.core.errors import TrialwiseError, format_unknown
from trialwise.core.version import __version__
from trialwise.storage.access import remove_file
from trialwise.storage.manifest import require_replaceable
from trialwise.storage.writers import list_figure_files, save_results

FORMAT_VERSION = 1


def get_unfinished_marker(directory: Path, name: str) -> Path:
    """A marker file that exists while the maps in `directory` may be newer than its tables."""
    return directory / f"{name}.unfinished"


@dataclass(frozen=True, eq=False, repr=False)
class Results(Displayable):
    """Each DataFrame field is saved as a CSV file of the same name."""

    NAME: ClassVar[str]
    SHOWN: ClassVar[tuple[str, ...]]  # the tables that are printed
    FIGURES: ClassVar[tuple[str, ...]]

    settings: dict[str, Any]
    notices: tuple[str, ...]

    @classmethod
    def get_table_names(cls) -> list[str]:
        return [field.name for field in fields(cls) if field.type is pd.DataFrame]

    @classmethod
    def require_output_directory(cls, directory: str | os.PathLike[str] | None) -> None:
        if directory is not None:
            names = [f"{name}.csv" for name in cls.get_table_names()] + [f"{cls.NAME}.json"]
            require_replaceable(
                directory := Path(directory), names + list_figure_files(cls.FIGURES)
            )
            existing = [name for name in names if (directory / name).exists()]
            if existing and not (directory / f"{cls.NAME}.json").exists():
                raise TrialwiseError(
                    f"{directory} has another command's {existing[0]}. Choose another directory."
                )

    def format_for_display(self, table: pd.DataFrame) -> pd.DataFrame:
        """`table`, formatted for display."""
        return table

    def get_figure_factories(self) -> dict[str, Callable[[], Any]]:
        return {}

    def plot(self, name: str | None = None) -> Any:
        """One of the figures; by default the first."""
        figures = self.get_figure_factories()
        if not figures or (name is not None and name not in figures):
            raise TrialwiseError(format_unknown("figure", name, figures))
        return figures[name or next(iter(figures))]()

    def get_extra_file_writers(self) -> dict[str, Callable[[Path], object]]:
        """The writer of each image or page, by file name."""
        return {}

    def save(self, folder: str | os.PathLike[str], *, plot: bool = True) -> list[str]:
        """Write the tables, maps, figures and JSON settings. Returns the file names."""
        self.require_output_directory(folder)
        tables = {name: getattr(self, name) for name in self.get_table_names()}
        flat_tables = {name: t.reset_index() if t.index.name else t for name, t in tables.items()}
        metadata = {"trialwise_format": FORMAT_VERSION, "trialwise": __version__, **self.settings}
        figures = dict.fromkeys(self.FIGURES) | (self.get_figure_factories() if plot else {})
        record = {self.NAME: metadata | {"notices": self.notices}}
        written = save_results(
            Path(folder), flat_tables, figures, record, self.get_extra_file_writers()
        )
        remove_file(get_unfinished_marker(Path(folder), self.NAME))
        return written

    def get_display_tables(self) -> dict[str, pd.DataFrame]:
        return {name: self.format_for_display(getattr(self, name)) for name in self.SHOWN}


def read_settings(directory: Path, name: str) -> dict[str, Any]:
    """The settings that `Results.save` recorded."""
    file = directory / f"{name}.json"
    command = f"`trialwise {name.replace('_', '-')}`"
    if get_unfinished_marker(directory, name).exists():
        raise TrialwiseError(f"The last {command} in {directory} did not finish. Run it again.")
    if not file.is_file():
        raise TrialwiseError(f"{directory} is not an output directory of {command}.")
    try:
        settings = dict(json.loads(file.read_text("utf-8")))
        is_newer = settings["trialwise_format"] > FORMAT_VERSION
    except ValueError, KeyError, TypeError:
        raise TrialwiseError(f"{file} is damaged. Run its analysis again.") from None
    if is_newer:
        raise TrialwiseError(f"{file} was saved by a newer trialwise. Upgrade to open it.")
    return settings
