"""Figures of recovery, predictive checks, power and calibration."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator
from scipy.stats import binom

from trialwise.plots.style import (
    COLOURS,
    MAX_PANELS,
    NEUTRAL_COLOUR,
    add_legend,
    assign_colours,
    create_panels,
    escape_label,
    format_axis_label,
    split_table,
)


def _create_parameter_panels(
    table: pd.DataFrame, height: float
) -> tuple[Figure, list[tuple[Any, pd.DataFrame]]]:
    cells = list(table.groupby(["model", "parameter"], sort=False))[:MAX_PANELS]
    figure, grid = create_panels(
        (f"{key[0]}: {key[1]}" for key, _ in cells), 2.5, height, share_y=False
    )
    return figure, [(axes, rows) for axes, (_, rows) in zip(grid, cells, strict=True)]


def plot_parameter_recovery(estimates: pd.DataFrame) -> Figure:
    """Fitted against true values, with the identity line."""
    figure, cells = _create_parameter_panels(estimates, 2.6)
    for axes, rows in cells:
        opacity = min(0.6, 25 / np.sqrt(len(rows)) / 3)
        axes.plot(
            rows["true"],
            rows["fitted"],
            ".",
            color=NEUTRAL_COLOUR,
            alpha=opacity,
            markersize=4,
            markeredgewidth=0,
            rasterized=True,
        )
        axes.axline((rows["true"].mean(),) * 2, slope=1, color="black", linewidth=0.8)
        low, high = rows["true"].min(), rows["true"].max()
        # Clip outlying, weakly identified estimates, which would compress the axes.
        clipped = rows["fitted"].clip(low - 2 * (high - low), high + 2 * (high - low))
        if high > low:
            margin = 0.04 * (high - low)
            limits = min(low, clipped.min()) - margin, max(high, clipped.max()) + margin
            axes.set(xlim=limits, ylim=limits)
    figure.supxlabel("True value", fontsize="medium")
    figure.supylabel("Fitted value", fontsize="medium")
    return figure


def plot_recovery_correlations(by_run: pd.DataFrame) -> Figure:
    """The distribution over runs of each parameter's correlation with the true values."""
    figure, cells = _create_parameter_panels(by_run, 2.1)
    lower_limit = min(0, np.floor(by_run["correlation"].fillna(0).min() * 4) / 4)
    for axes, rows in cells:
        axes.hist(
            rows["correlation"].dropna(), np.arange(lower_limit, 1.01, 0.05), color=NEUTRAL_COLOUR
        )
        axes.set_title(
            f"{axes.get_title()} (mean {rows['correlation'].mean():.2f})", fontsize="medium"
        )
        axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))
    figure.supxlabel("Correlation of fitted with true values", fontsize="medium")
    figure.supylabel("Runs", fontsize="medium")
    return figure


def _draw_heatmap(
    axes: Any, table: pd.DataFrame, y_label: str, x_label: str, lower_limit: float = 0
) -> None:
    values = table.to_numpy(float)
    axes.imshow(values, cmap="RdBu" if lower_limit else "Blues", vmin=lower_limit, vmax=1)
    for (row, column), value in np.ndenumerate(values):
        label, colour = (
            "" if np.isnan(value) else f"{value:z.2f}",
            "white" if abs(value) > 0.6 else "black",
        )
        axes.text(column, row, label, ha="center", va="center", color=colour, fontsize="small")
    axes.set_xticks(
        range(table.shape[1]),
        map(escape_label, table.columns),
        rotation=35,
        ha="right",
        rotation_mode="anchor",
    )
    axes.set_yticks(range(len(table)), map(escape_label, table.index))
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.spines[:].set_visible(False)


def plot_cross_correlations(table: pd.DataFrame) -> Figure:
    """Each true parameter's correlation with each fitted one."""
    models = list(table.groupby("model", sort=False))
    panel_size = 1.8 + 0.45 * max(rows["true"].nunique() for _, rows in models)
    figure, grid = create_panels(
        (str(name) for name, _ in models), panel_size, panel_size, share_y=False
    )
    for axes, (_, rows) in zip(grid, models, strict=True):
        names = rows["true"].unique()
        values = rows["correlation"].to_numpy().reshape(len(names), -1)
        _draw_heatmap(axes, pd.DataFrame(values, names, names), "True", "Fitted", lower_limit=-1)
    return figure


def plot_confusion_matrices(confusion: pd.DataFrame, inversion: pd.DataFrame) -> Figure:
    """The confusion and inversion matrices of model recovery. Each row sums to 1."""
    panel_size = 2 + 0.5 * len(confusion)
    figure, (left, right) = create_panels(
        ["Confusion", "Inversion"], panel_size, panel_size, share_y=False
    )
    _draw_heatmap(left, confusion, "Generating model", "Best model")
    _draw_heatmap(right, inversion, "Best model", "Generating model")
    return figure


def plot_power(table: pd.DataFrame, x_label: str = "Participants") -> Figure:
    """Power and the false-positive rate, each with one Monte Carlo standard error."""
    figure, (left, right) = create_panels(["Power", "False-positive rate"], 3.4, 3.1, share_y=False)
    legend_handles = {}
    for k, (trials, rows) in enumerate(table.groupby("trials", dropna=False)):
        for axes, name in ((left, "power"), (right, "false_positive_rate")):
            legend_handles[f"{trials} trials"] = axes.errorbar(
                rows["participants"],
                rows[name],
                rows[f"{name}_se"],
                marker="o",
                capsize=2,
                color=COLOURS[k % len(COLOURS)],
            )
    for axes, reference, upper_limit in (
        (left, 0.8, 1.02),
        (right, 0.05, max(0.2, right.get_ylim()[1])),
    ):
        axes.axhline(reference, color="0.5", linestyle="--", linewidth=0.8)
        axes.set(ylim=(0, upper_limit), xlabel=x_label, xticks=table["participants"].unique())
    add_legend(figure, legend_handles)
    return figure


def plot_rank_histograms(table: pd.DataFrame, bin_count: int, rank_count: int) -> Figure:
    """Simulation-based calibration rank histograms, with the 99% interval under uniformity."""
    cells = list(table.groupby("quantity", sort=False)["rank"])[:MAX_PANELS]
    figure, grid = create_panels((str(name) for name, _ in cells), 2.2, 1.5)
    for axes, (_, quantity_ranks) in zip(grid, cells, strict=True):
        axes.axhspan(
            *binom.interval(0.99, len(quantity_ranks), 1 / bin_count), color="0.85", linewidth=0
        )
        axes.hist(
            quantity_ranks,
            bin_count,
            range=(0, rank_count),
            color=NEUTRAL_COLOUR,
            alpha=0.8,
            rwidth=0.85,
        )
        axes.set_xlim(0, rank_count)
    figure.supxlabel("Rank of the truth among the posterior draws", fontsize="medium")
    figure.supylabel("Data sets", fontsize="medium")
    return figure


_MODEL_LABEL = "Model, with its 95% range"


def _add_predictive_legend(figure: Figure, palette: dict[str, str], model_handle: Any) -> None:
    groups = {name: Patch(color=colour) for name, colour in palette.items() if name}
    data = Line2D([], [], color="black", marker="o", linestyle="", markersize=5)
    add_legend(figure, groups | {"Data": data, _MODEL_LABEL: model_handle})


def plot_predicted_points(rows: pd.DataFrame, x_label: str, y_label: str) -> Figure:
    """One measure's predictive intervals by group, with the observed values."""
    conditions, palette = split_table(rows, "condition")[:MAX_PANELS], assign_colours(rows)
    items, step = list(rows["item"].unique()), 0.7 / len(palette)
    width = max(0.8 + len(items) * max(1.0, 0.4 * len(palette)), 5 / len(conditions))
    figure, grid = create_panels((name for name, _ in conditions), width, 3.1)
    for axes, (_, subset) in zip(grid, conditions, strict=True):
        for group, group_rows in split_table(subset, "group"):
            x = group_rows["item"].map(items.index) + step * (
                list(palette).index(group) - (len(palette) - 1) / 2
            )
            axes.bar(
                x,
                group_rows["high"] - group_rows["low"],
                0.85 * step,
                group_rows["low"],
                color=palette[group],
                alpha=0.45,
            )
            axes.hlines(
                group_rows["predicted"], x - 0.425 * step, x + 0.425 * step, color=palette[group]
            )
            axes.plot(x, group_rows["observed"], "o", color="black", markersize=5)
        axes.use_sticky_edges = False
        axes.set_xticks(
            range(len(items)),
            [
                escape_label(item).replace(" ", "\n").replace(":", " x\n").replace("_", " ")
                for item in items
            ],
        )
        axes.set_xlim(-0.6, len(items) - 0.4)
    figure.supylabel(format_axis_label(y_label), fontsize="medium", ha="left")
    _add_predictive_legend(figure, palette, Patch(color="0.75"))
    return figure


def plot_predicted_curves(rows: pd.DataFrame, x_label: str, y_label: str) -> Figure:
    """Predicted and observed curves, with a panel for each group and condition."""
    palette = assign_colours(rows)
    cells = [
        (g, c, group_rows)
        for g, subset in split_table(rows, "group")
        for c, group_rows in split_table(subset, "condition")
    ][:MAX_PANELS]
    figure, grid = create_panels(
        (", ".join(filter(None, cell[:2])) for cell in cells), max(2.8, 5 / len(cells)), 2.6
    )
    for axes, (group, _, group_rows) in zip(grid, cells, strict=True):
        axes.fill_between(
            group_rows["position"],
            group_rows["low"],
            group_rows["high"],
            color=palette[group],
            alpha=0.3,
            linewidth=0,
        )
        axes.plot(group_rows["position"], group_rows["predicted"], color=palette[group])
        axes.plot(
            group_rows["position"], group_rows["observed"], "o", color="black", markersize=2.5
        )
        if (
            rows["observed"].between(0, 1).all()
            and 0 <= rows["low"].min() <= rows["high"].max() <= 1
        ):
            axes.set_ylim(0, 1.02)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    figure.supxlabel(format_axis_label(x_label), fontsize="medium")
    figure.supylabel(format_axis_label(y_label), fontsize="medium")
    _add_predictive_legend(figure, {}, Patch(color="0.75"))
    return figure
