"""Shared figure helpers: panels, colours and labels."""

import math
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import cycle
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from trialwise.core.display import format_group_label, isolate_rtl
from trialwise.core.errors import TrialwiseError

# The Okabe-Ito palette, which is distinguishable under common colour-vision deficiencies.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000", "#F0E442")
NEUTRAL_COLOUR = "#555555"  # for data without a group
MAX_PANELS = 48
_GROUPS: ContextVar[Sequence[str]] = ContextVar("groups", default=())


@contextmanager
def use_study_groups(names: Sequence[str]) -> Iterator[None]:
    """Fix the order and colours of the groups `names` across all figures."""
    token = _GROUPS.set(names)
    try:
        yield
    finally:
        _GROUPS.reset(token)


def escape_label(label: object) -> str:
    """Escape user text, so that Matplotlib does not parse `$` as mathtext."""
    return isolate_rtl(str(label)).replace("$", r"\$")


def split_table(table: pd.DataFrame, column: str) -> list[tuple[str, pd.DataFrame]]:
    """`table` split by `column`, if present: study groups first, then alphabetically."""
    if column not in table:
        return [("", table)]
    subsets = [(str(name), subset) for name, subset in table.groupby(table[column].astype("str"))]
    group_order = {name: k for k, name in enumerate(_GROUPS.get())}
    return sorted(
        subsets,
        key=lambda entry: (group_order.get(entry[0], len(group_order)), entry[0].casefold()),
    )


def get_group_colour(name: str) -> str:
    return dict(zip(_GROUPS.get(), cycle(COLOURS))).get(name, NEUTRAL_COLOUR)


def assign_colours(table: pd.DataFrame) -> dict[str, str]:
    groups = _GROUPS.get()
    unused_colours = cycle(COLOURS[len(groups) :] or [NEUTRAL_COLOUR])
    return {
        name: get_group_colour(name)
        if name in groups or (groups and not name)
        else next(unused_colours)
        for name, _ in split_table(table, "group")
    }


def create_panels(
    titles: Iterable[str], width: float = 3.2, height: float = 3.0, *, share_y: bool = True
) -> tuple[Figure, list[Any]]:
    """A figure with one axes per title, up to four per row."""
    names = list(titles)
    if len(names) > MAX_PANELS:
        raise TrialwiseError(
            f"The figure has {len(names)} panels; the maximum is {MAX_PANELS}. "
            "Select fewer conditions."
        )
    column_count = min(4, len(names))
    row_count = -(-len(names) // column_count)
    figure = Figure((width * column_count + 0.8, height * row_count), dpi=150, layout="constrained")
    grid = list(figure.subplots(row_count, column_count, sharey=share_y, squeeze=False).flat)
    for axes, name in zip(grid, names, strict=False):
        axes.set_title(escape_label(name), fontsize="medium")
        axes.spines[["top", "right"]].set_visible(False)
    for axes in grid[len(names) :]:
        axes.remove()
    return figure, grid[: len(names)]


def add_legend(figure: Figure, handles: dict[str, Any]) -> None:
    if len(handles) > 1:
        labels = [escape_label(format_group_label(name)) for name in handles]
        width_inches = sum(0.8 + 0.08 * len(label) for label in labels)
        column_count = -(-len(labels) // math.ceil(width_inches / figure.get_figwidth()))
        figure.legend(
            handles.values(), labels, loc="outside upper center", ncols=column_count, frameon=False
        )


def format_axis_label(label: str) -> str:
    """Capitalised, and wrapped to fit beside a panel."""
    lines = (label[:1].upper() + label[1:]).replace("_", " ").splitlines()
    return "\n".join(escape_label(part) for line in lines for part in textwrap.wrap(line, 34))
