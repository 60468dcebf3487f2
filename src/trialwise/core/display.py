"""Text and HTML representations of results, for the REPL and notebooks."""

import re
from collections.abc import Iterable, Mapping
from html import escape
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # the command line imports this module before it needs pandas
    import pandas as pd

_MAX_ROWS = 80
# The Unicode blocks of right-to-left scripts, such as Hebrew and Arabic.
_RTL = "[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc\U00010800-\U00010fff\U0001e800-\U0001efff]+"
_RTL_PHRASE = re.compile(f"{_RTL}(?:[ \"'_\u200c\u200d-]{_RTL})*")


def isolate_rtl(text: str) -> str:
    """Put left-to-right marks around each right-to-left phrase.

    The bidirectional algorithm would otherwise swap the sides of "A - B", and move a minus sign.
    """
    return text if text.isascii() else _RTL_PHRASE.sub("\u200e\\g<0>\u200e", text)


def _format_cell(value: float) -> str:
    return f"{value:.2g}" if 0 < abs(value) < 0.001 else f"{value:.3f}"


def _get_table_options(table: "pd.DataFrame") -> dict[str, Any]:
    options = {"float_format": _format_cell, "max_rows": _MAX_ROWS, "na_rep": ""}
    return options | {"index": bool(table.index.name)}


class Displayable:
    """A headline, some tables, and notes."""

    def format_heading(self) -> str:
        return ""

    def get_display_tables(self) -> "Mapping[str, pd.DataFrame]":
        raise NotImplementedError

    def get_display_notes(self) -> Iterable[str]:
        return (f"Note: {notice}" for notice in getattr(self, "notices", ()))

    def __repr__(self) -> str:
        tables = [
            t.to_string(**_get_table_options(t))
            for t in self.get_display_tables().values()
            if len(t)
        ]
        parts = [self.format_heading(), "\n\n".join(tables), *self.get_display_notes()]
        return isolate_rtl("\n".join(filter(None, parts)))

    def _repr_html_(self) -> str:
        def format_paragraph(text: str) -> str:
            return f'<p style="white-space: pre-line">{escape(text)}</p>' if text else ""

        # Notes precede the tables, since they can warn that the tables are unreliable.
        parts = [
            format_paragraph(text) for text in (self.format_heading(), *self.get_display_notes())
        ]
        parts += [
            f"<p><b>{escape(name)}</b></p>{table.to_html(border=0, **_get_table_options(table))}"
            for name, table in self.get_display_tables().items()
            if len(table)
        ]
        # The CSS classes stop MathJax from parsing dollar signs.
        return f'<div class="tex2jax_ignore mathjax_ignore">{isolate_rtl("".join(parts))}</div>'


def format_group_label(group: object) -> str:
    """Prefix a numeric label with "group", since "no difference from 0" would be ambiguous."""
    return re.sub(r"^-?[\d.]+$", r"group \g<0>", str(group))
