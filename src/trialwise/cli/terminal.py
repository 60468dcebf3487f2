"""Tables and progress in the terminal."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from trialwise.core.display import isolate_rtl


def sanitize_text(text: str) -> str:
    """Escape control characters, which a terminal would interpret, and isolate RTL text."""
    return isolate_rtl(_escape_controls(text))


def _escape_controls(text: str) -> str:
    text = text.replace("\N{LEFT-TO-RIGHT MARK}", "")  # `isolate_rtl` may have run already
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def print_table(rows: Iterable[Sequence[str]], right_align_from: int | None = None) -> None:
    """Print aligned columns. Cells are never truncated, so no digit is lost."""
    cells = [[_escape_controls(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (
            cell.rjust(width)
            if right_align_from is not None and k >= right_align_from
            else cell.ljust(width)
            for k, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        print(isolate_rtl("  ".join(padded).rstrip()))


@contextmanager
def display_progress() -> Iterator[Callable[[str, float], None]]:
    """Show a progress bar if stderr is a TTY; otherwise print each new activity once."""
    if not sys.stderr.isatty():
        seen = set()

        def log_progress(activity: str, fraction: float) -> None:
            if activity not in seen:
                seen.add(activity)
                print(sanitize_text(activity), file=sys.stderr, flush=True)

        yield log_progress
        return

    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = (BarColumn(20), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=1.001)  # above 1, since completion stops the timer
        yield lambda activity, fraction: bar.update(
            task, description=sanitize_text(activity), completed=fraction
        )
