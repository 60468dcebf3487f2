"""Figures of the model-free analyses. Bars and bands span one standard error over participants."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from trialwise.plots.style import (
    add_legend,
    assign_colours,
    create_panels,
    escape_label,
    format_axis_label,
    split_table,
)


def _to_column_list(columns: str | Sequence[str]) -> list[str]:
    return [columns] if isinstance(columns, str) else list(columns)


def _draw_strip_plot(
    axes: Any, x: float, values: "pd.Series[float]", colour: str, width: float
) -> None:
    """One jittered point per participant, and the mean with its standard error."""
    offsets = np.random.default_rng(0).uniform(-width, width, len(values))
    axes.plot(x + offsets, values, "o", color=colour, alpha=0.4, markersize=3, markeredgewidth=0)
    axes.errorbar(
        x,
        values.mean(),
        values.sem(),
        color="black",
        marker="_",
        markersize=16,
        capsize=3,
        zorder=3,
    )


def measure(table: pd.DataFrame, columns: str | Sequence[str]) -> Figure:
    """Per-participant values by group, with a panel for each column, condition and stage."""
    names = _to_column_list(columns)
    cells = [
        (
            ", ".join(
                filter(None, (name * (len(names) > 1), condition, stage and f"stage {stage}", item))
            ),
            name,
            subset,
        )
        for name in names
        for condition, within in split_table(table, "condition")
        for stage, rows in split_table(within, "stage")
        for item, subset in split_table(rows, "item")
    ]
    palette = assign_colours(table)
    # Longer group names would overlap.
    is_rotated = max(map(len, palette), default=0) > 10
    tick_style: dict[str, Any] = {"rotation": 30, "ha": "right"} if is_rotated else {}
    figure, grid = create_panels(
        (title for title, _, _ in cells),
        width=max(1.8, 0.95 * len(palette)),
        share_y=len(names) == 1,
    )
    for axes, (_, name, subset) in zip(grid, cells, strict=True):
        for group, rows in split_table(subset, "group"):
            _draw_strip_plot(
                axes, list(palette).index(group), rows[name].dropna(), palette[group], 0.2
            )
        axes.set_xticks(range(len(palette)), map(escape_label, palette), **tick_style)
        axes.set_xlim(-0.6, len(palette) - 0.4)
        if name == "accuracy":
            axes.axhline(0.5, color="grey", linewidth=0.6, linestyle=":")
    label = {"rt": "Response time", "accuracy": "Accuracy"}.get(names[0], escape_label(names[0]))
    label = format_axis_label(label) if " " in label else label
    figure.supylabel(label if len(names) == 1 else "Value", fontsize="medium")
    return figure


def curve(table: pd.DataFrame) -> Figure:
    """A learning or reversal curve, trimmed at the ends where a group has few participants."""
    is_reversal = table["position"].min() < 1
    x_label = "trials since the reversal" if is_reversal else "trial of the pair"
    figure = plot_measure_curve(
        table.assign(value=table["accuracy"]), x_label, "chose the better option"
    )
    for axes in figure.axes if is_reversal else ():
        axes.axvline(-0.5, color="grey", linewidth=0.6)
    return figure


def plot_measure_curve(table: pd.DataFrame, x_label: str, y_label: str) -> Figure:
    """Each group's mean `value` by `position`, where at least half its participants have one."""
    conditions, palette, lines = split_table(table, "condition"), assign_colours(table), {}
    figure, grid = create_panels(name for name, _ in conditions)
    for axes, (_, subset) in zip(grid, conditions, strict=True):
        for group, rows in split_table(subset, "group"):
            values = rows.groupby("position")["value"]
            participant_counts = values.count()
            common_positions = participant_counts.index[
                participant_counts >= participant_counts.max() / 2
            ]
            mean, error = (
                x.loc[common_positions[0] : common_positions[-1]]
                for x in (values.mean(), values.sem())
            )
            (lines[group],) = axes.plot(mean, color=palette[group])
            axes.fill_between(
                mean.index, mean - error, mean + error, color=palette[group], alpha=0.2, linewidth=0
            )
        axes.set_xlabel(format_axis_label(x_label))
        if table["value"].between(0, 1).all():
            axes.set_ylim(0, 1)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    figure.supylabel(format_axis_label(y_label), fontsize="medium")
    add_legend(figure, lines)
    return figure


def stay(table: pd.DataFrame) -> Figure:
    """Stay probabilities, with a panel for each group and condition."""
    palette = assign_colours(table)
    bars: dict[str, Any] = {}
    cells = [
        (g, c, subset)
        for g, rows in split_table(table, "group")
        for c, subset in split_table(rows, "condition")
    ]
    figure, grid = create_panels((", ".join(filter(None, cell[:2])) for cell in cells), width=2.6)
    for axes, (group, _, subset) in zip(grid, cells, strict=True):
        for (reward, transition), values in subset.groupby(["reward", "transition"])["stay"]:
            is_rare = transition == "rare"
            bar = axes.bar(
                (reward == "unrewarded") + 0.36 * is_rare - 0.18,
                values.mean(),
                0.34,
                yerr=values.sem(),
                capsize=3,
                color="white" if is_rare else palette[group],
                edgecolor=palette[group],
                hatch="////" * is_rare,
            )
            bars.setdefault(f"{transition!s} transition", bar)
        axes.set_xticks([0, 1], ["rewarded", "unrewarded"])
        axes.set(ylim=(0, 1), xlabel="Previous trial")
    figure.supylabel("Stay probability", fontsize="medium")
    add_legend(figure, bars)
    return figure


def coefficients(table: pd.DataFrame) -> Figure:
    """A mixed model's coefficients, or a history regression's effects, with 95% intervals."""
    table = table.reset_index()
    name = "predictor" if "predictor" in table else "term"
    terms, conditions, palette, legend_handles = (
        list(table[name].unique()),
        split_table(table, "condition"),
        assign_colours(table),
        {},
    )
    height = 1.3 + len(terms) * (0.16 + 0.1 * len(palette))
    figure, grid = create_panels(
        (title for title, _ in conditions), 5 if len(conditions) == 1 else 2.8, height
    )
    for axes, (_, subset) in zip(grid, conditions, strict=True):
        for group, rows in split_table(subset, "group"):
            offset = 0.6 * ((list(palette).index(group) + 0.5) / len(palette) - 0.5)
            y = rows[name].map(terms.index).to_numpy(float) + offset
            legend_handles[group] = axes.errorbar(
                rows["estimate"],
                y,
                xerr=1.96 * rows["se"],
                fmt="o",
                markersize=4,
                color=palette[group],
            )
        axes.axvline(0, color="grey", linewidth=0.6)
        axes.set_yticks(range(len(terms)), map(escape_label, terms))
        axes.set_ylim(len(terms) - 0.5, -0.5)
    versus = (
        f"Difference from {escape_label(table['versus'].iloc[0])} in log odds"
        if "versus" in table
        else "Log odds"
    )
    figure.supxlabel(f"{versus} (95% interval)", fontsize="medium")
    add_legend(figure, legend_handles)
    return figure


def scatter(table: pd.DataFrame, x: str | Sequence[str], y: str | Sequence[str]) -> Figure:
    """Each of `y` against each of `x`, with each group's least-squares line."""
    cells = list(product(_to_column_list(y), _to_column_list(x), split_table(table, "condition")))
    palette, legend_handles = assign_colours(table), {}
    figure, grid = create_panels((condition for _, _, (condition, _) in cells), share_y=False)
    for axes, (y_column, x_column, (_, subset)) in zip(grid, cells, strict=True):
        rows = subset.dropna(subset=[x_column, y_column])
        for group, group_rows in split_table(rows, "group"):
            (legend_handles[group],) = axes.plot(
                group_rows[x_column],
                group_rows[y_column],
                "o",
                color=palette[group],
                alpha=0.6,
                markersize=3,
            )
            if group_rows[x_column].nunique() > 1:
                line = np.polynomial.Polynomial.fit(group_rows[x_column], group_rows[y_column], 1)
                axes.plot(*line.linspace(2), color=palette[group] if group else "black")
        axes.set(xlabel=escape_label(x_column), ylabel=escape_label(y_column))
    add_legend(figure, legend_handles)
    return figure


def balance(table: pd.DataFrame) -> Figure:
    """Standardised differences between patients and controls, before and after matching."""
    comparisons, legend_handles = split_table(table, "comparison"), {}
    figure, grid = create_panels(
        (name for name, _ in comparisons), height=1.5 + 0.3 * table["variable"].nunique()
    )
    for axes, (_, subset) in zip(grid, comparisons, strict=True):
        y = np.arange(len(subset))
        for phase, fill in (("before", "none"), ("after", "full")):
            (legend_handles[f"{phase} matching"],) = axes.plot(
                subset[f"difference_{phase}"], y, "o", color="black", fillstyle=fill
            )
        axes.axvspan(-0.1, 0.1, color="grey", alpha=0.15, linewidth=0)
        axes.set_yticks(y, map(escape_label, subset["variable"]))
        axes.set_ylim(len(subset) - 0.5, -0.5)
    figure.supxlabel("Patients minus controls, in SDs", fontsize="medium")
    add_legend(figure, legend_handles)
    return figure
