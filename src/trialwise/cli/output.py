"""Prints an analysis's tables and, with --out, saves them with its figures."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trialwise.cli.terminal import print_table, sanitize_text
from trialwise.core.errors import format_list

if TYPE_CHECKING:
    import pandas as pd

    from trialwise.data.trials import Trials
    from trialwise.storage.results import Results

_MAX_ROWS = 80


def _format_cell(value: Any) -> str:
    if not isinstance(value, float):
        return str(value)
    if value != value:
        return ""
    return f"{value:.0f}" if value.is_integer() or abs(value) >= 1e4 else f"{value:.4g}"


def print_dataframe(table: "pd.DataFrame") -> None:
    rows = table.head(_MAX_ROWS).astype(object).to_numpy().tolist()
    print_table(
        [list(map(str, table.columns)), *([_format_cell(value) for value in row] for row in rows)]
    )
    if len(table) > _MAX_ROWS:
        print(f"... and {len(table) - _MAX_ROWS:,} more rows; --out saves them all.")


def require_output_directory(
    out: Path | None, tables: Iterable[str], figures: Iterable[str] = ()
) -> None:
    """Fail before the analysis runs if `save_outputs` would reject `out`."""
    from trialwise.storage.manifest import require_replaceable
    from trialwise.storage.writers import list_figure_files

    if out is not None:
        require_replaceable(out, [f"{name}.csv" for name in tables] + list_figure_files(figures))


def save_outputs(
    out: Path | None,
    tables: Mapping[str, "pd.DataFrame"],
    figures: Mapping[str, Callable[[], Any]] | None = None,
    *,
    trials: "Trials | None" = None,
) -> None:
    """With `trials`, their reading warnings are saved too, named after the first table."""
    if out is None:
        return
    from trialwise.storage.writers import save_results

    if trials is not None:
        tables = {**tables, f"{next(iter(tables))}_warnings": trials.tabulate_warnings()}
    print(f"Saved in {out}: {', '.join(save_results(out, tables, figures or {}))}")


def report_results(results: "Results", out: Path, *, plot: bool = True) -> None:
    written = results.save(out, plot=plot)
    print_results(results)
    print(f"Saved in {out}: {format_list((n for n in written if not n.endswith('.svg')), 20)}")


def print_results(results: "Results") -> None:
    print(sanitize_text(results.format_heading()))
    for name in results.SHOWN:
        table = results.format_for_display(getattr(results, name))
        if len(table):
            print()
            if table.index.name:
                print(f"{name.capitalize()} (each row sums to 1)")
            p_values = {name: table[name] for name in table.filter(regex="^(peak_)?p(_|$)").columns}
            table = table.round(3).assign(**p_values)  # p values are not rounded
            print_dataframe(table.reset_index() if table.index.name else table)
    print()
    for notice in results.notices:
        print(sanitize_text(f"Note: {notice}"))


def report_mixed_model(
    fit: Any, name: str, hypotheses: list[str], out: Path | None, trials: "Trials | None" = None
) -> None:
    import pandas as pd

    import trialwise as tw

    summary = {
        "formula": fit.formula,
        "rows": fit.rows,
        "log_likelihood": fit.log_likelihood,
        "aic": fit.aic,
    }
    correlations = fit.random_correlation.add_prefix("correlation with ")
    tables = {
        name: fit.coefficients.reset_index(),
        f"{name}_random": pd.concat([fit.random_sd, correlations], axis=1).reset_index(),
    }
    if hypotheses:
        tables[f"{name}_tests"] = pd.concat([fit.test(text.split(";")) for text in hypotheses])
    print(sanitize_text(fit.format_heading()))
    for table in tables.values():
        print()
        print_dataframe(table.filter(regex="^(?!correlation with )"))
    tables[f"{name}_people"] = fit.person_effects.reset_index()
    tables[f"{name}_model"] = pd.DataFrame([summary | {"problems": " ".join(fit.problems)}])
    save_outputs(
        out, tables, {name: lambda: tw.plots.coefficients(fit.coefficients)}, trials=trials
    )
