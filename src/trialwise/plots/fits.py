"""Figures of fitted models: posteriors, differences, and model comparison."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from trialwise.core.arrays import Floats
from trialwise.plots.style import (
    MAX_PANELS,
    NEUTRAL_COLOUR,
    add_legend,
    assign_colours,
    create_panels,
    escape_label,
    get_group_colour,
    split_table,
)


def _estimate_density(values: Any) -> tuple[Floats, Floats]:
    """A smoothed histogram, which unlike a kernel estimate stays within the parameter's range."""
    low, high = np.quantile(values, [0.001, 0.999])
    heights, edges = np.histogram(values, 120, (low, high), density=True)
    kernel = np.hanning(21)
    smooth = np.convolve(np.pad(heights, 10, mode="symmetric"), kernel / kernel.sum(), "valid")
    return (edges[1:] + edges[:-1]) / 2, smooth


def _style_density_axes(axes: Any) -> None:
    axes.set_yticks([])
    axes.set_ylim(bottom=0)
    axes.spines["left"].set_visible(False)
    axes.xaxis.set_major_locator(MaxNLocator(5))


def posteriors(draws: pd.DataFrame) -> Figure:
    """A panel for each `parameter`, with the density of `value` in each `group`."""
    names, palette, legend_handles = (
        list(draws["parameter"].unique()),
        assign_colours(draws[draws["group"] != ""]),
        {},
    )
    figure, grid = create_panels(names, width=2.6, height=2.3, share_y=False)
    for axes, name in zip(grid, names, strict=True):
        for group, rows in split_table(draws[draws["parameter"] == name], "group"):
            x, height = _estimate_density(rows["value"])
            colour = palette.get(group, NEUTRAL_COLOUR)
            axes.fill_between(x, height, color=colour, alpha=0.25, linewidth=0)
            (legend_handles[group or "everybody"],) = axes.plot(x, height, color=colour)
        _style_density_axes(axes)
    figure.supxlabel("The typical person's value (posterior)", fontsize="medium")
    add_legend(figure, legend_handles)
    return figure


def differences(effects: pd.DataFrame, draws: Floats) -> Figure:
    """A panel for each row of a fit's effects, with its `draws`, 95% HDI and Bayes factor."""
    rows = effects.head(MAX_PANELS).to_dict("records")
    titles = (
        f"{row['parameter']} by {row['term']}"
        + (f" in {row['group']}" if row.get("group") else "")
        + f"\n{row['contrast']}"
        for row in rows
    )
    figure, grid = create_panels(titles, width=2.8, height=2.3, share_y=False)
    if len(rows) < len(effects):
        figure.suptitle(f"The first {len(rows)} of {len(effects)} effects")
    for axes, row, values in zip(grid, rows, draws, strict=False):
        is_natural = not np.isnan(row["natural"])
        interval = [row[f"{'natural' if is_natural else 'hdi'}_{end}"] for end in ("low", "high")]
        x, height = _estimate_density(values)
        colour = get_group_colour(row.get("group") or row.get("level", ""))
        axes.fill_between(x, height, color=colour, alpha=0.25, linewidth=0)
        axes.plot(x, height, color=colour)
        axes.plot(
            interval, [0, 0], color="black", linewidth=4, solid_capstyle="butt", clip_on=False
        )
        axes.axvline(0, color="0.4", linestyle="--", linewidth=1)
        label_parts = ["Natural units" if is_natural else "Link scale"]
        if row.get("bayes_factor", 0) > 0:
            label_parts.append(f"BF {'>' if row['bf_is_bound'] else '='} {row['bayes_factor']:.3g}")
        axes.set_xlabel("; ".join(label_parts).replace("1e+03", "1,000"))
        _style_density_axes(axes)
    return figure


def comparison(table: pd.DataFrame, by: Sequence[str] = ()) -> Figure:
    """Each model's criterion minus the best model's, with a panel for each level of `by`."""
    scopes = list(table.groupby(list(by), sort=False)) if by else [((), table)]
    models = sorted(table["model"].unique())
    titles = (", ".join(label for label in map(str, key) if label != "all") for key, _ in scopes)
    max_name_length = max(map(len, models))
    figure, grid = create_panels(
        titles, 2.6 + max_name_length / 16, 1.1 + 0.3 * len(models), share_y=False
    )
    for axes, (_, rows) in zip(grid, scopes, strict=True):
        rows = rows.set_index("model").loc[models]
        positions = np.arange(len(models))
        axes.barh(
            positions,
            rows["difference"],
            xerr=rows["difference_se_people"],
            color="0.7",
            capsize=2,
        )
        axes.set_yticks(positions, map(escape_label, models))
        axes.get_yticklabels()[int(rows["difference"].argmin())].set_fontweight("bold")
        axes.set(ylim=(len(models) - 0.4, -0.6), xlim=(0, None))
    name = str(table["criterion"].iloc[0]).upper()
    figure.supxlabel(
        f"{name} above the best model, in bold\n(± SE over participants)", fontsize="medium"
    )
    return figure
