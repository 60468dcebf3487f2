"""A report section: its text, tables and figures, and its serialization."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from trialwise.report.references import REFERENCES
from trialwise.report.tables import format_table
from trialwise.storage.listing import list_directory
from trialwise.storage.manifest import compute_checksum
from trialwise.storage.staging import stage_files
from trialwise.storage.writers import create_file_stems, serialize_json, write_table

FORMAT_VERSION = 1
RECORD_FILE = "section.json"
type SavedSection = dict[str, Any]
"""A serialized section: what the page template needs, without the full tables."""


@dataclass(frozen=True)
class _Item:
    name: str
    caption: str
    table: pd.DataFrame | None = None
    displayed: pd.DataFrame | None = None
    draw: Callable[[], Any] | None = None


@dataclass
class Section:
    """findings  results, each with its uncertainty
    cautions  warnings that undermine the findings
    notes     minor remarks, displayed only within the section
    inputs    checksums of the input images
    """

    title: str
    findings: list[str] = field(default_factory=list)
    cautions: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    methods: list[str] = field(default_factory=list)
    inputs: dict[str, str] = field(default_factory=dict)
    is_complete: bool = True  # false if a fit did not converge, or a scan failed
    _references: list[str] = field(default_factory=list)
    _items: list[_Item] = field(default_factory=list)

    def cite(self, *keys: str) -> str:
        self._references += [REFERENCES[key][1] for key in keys]
        return f"({'; '.join(REFERENCES[key][0] for key in keys)})"

    def add_table(
        self,
        name: str,
        caption: str,
        table: pd.DataFrame,
        displayed: pd.DataFrame | Iterable[str] | None = None,
    ) -> None:
        """Save `table`, and render `displayed` on the page: column names, or a summary table."""
        if not isinstance(displayed, pd.DataFrame):
            displayed = table if displayed is None else table.filter(list(displayed))
        if len(table):
            self._items.append(_Item(name, caption, table, displayed))

    def add_file(self, name: str, table: pd.DataFrame) -> None:
        """Save `table` without rendering it on the page."""
        if len(table):
            self._items.append(_Item(name, "", table))

    def add_figure(self, name: str, caption: str, draw: Callable[[], Any]) -> None:
        self._items.append(_Item(name, caption, draw=draw))

    def to_dict(self) -> SavedSection:
        texts = {n: getattr(self, n) for n in ("findings", "cautions", "notes", "methods")}
        return {name: list(dict.fromkeys(sentences)) for name, sentences in texts.items()} | {
            "title": self.title,
            "references": self._references,
            "is_complete": self.is_complete,
            "inputs": self.inputs,
            "items": [],
            "files": {},
        }

    def save(
        self, directory: Path, metadata: Mapping[str, Any], *, simulated: bool
    ) -> SavedSection:
        saved = {"trialwise_format": FORMAT_VERSION, **metadata, **self.to_dict()}
        with stage_files(directory, superseding_glob="*") as temporary_directory:
            for index, item in enumerate(self._items):
                stem = create_file_stems([item.name.casefold()])[item.name.casefold()]
                file = temporary_directory / f"{stem}.{'svg' if item.draw else 'csv'}"
                file = file.with_stem(f"{stem}-{index}") if file.exists() else file
                display_data = _write_item(item, file, simulated=simulated)
                saved["items"].append({"file": file.name, "caption": item.caption} | display_data)
            saved["files"] = {
                file.name: compute_checksum(file) for file in list_directory(temporary_directory)
            }
            (temporary_directory / RECORD_FILE).write_text(serialize_json(saved), "utf-8")
        return saved


def _write_item(item: _Item, file: Path, *, simulated: bool) -> dict[str, Any]:
    if item.draw is None:
        assert item.table is not None
        write_table(item.table.assign(data="simulated") if simulated else item.table, file)
        return {} if item.displayed is None else format_table(item.displayed)

    import matplotlib

    figure = item.draw()
    if layout := figure.get_layout_engine():
        footer_height = 0.12 / figure.get_figheight() * simulated
        layout.set(rect=(0, footer_height, 1, 1 - footer_height))
        # Run the layout here, because savefig would draw the figure twice.
        layout.execute(figure)
        figure.set_layout_engine(None)
    if simulated:
        figure.text(1, 0, "Simulated data", ha="right", va="bottom", fontsize=6, color="0.35")
    with matplotlib.rc_context({"svg.hashsalt": "trialwise"}):  # reproducible output
        figure.savefig(file, metadata={"Date": None, "Creator": None}, dpi=200)
    return {"inches": figure.get_figwidth()}


def read_section(directory: Path) -> SavedSection:
    """Empty if the record is missing or corrupt."""
    try:
        return dict(json.loads((directory / RECORD_FILE).read_text("utf-8")))
    except FileNotFoundError, ValueError, TypeError:
        return {}
