"""Matplotlib-only imaging figures: region effects, design matrices and quality control."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from trialwise.plots.style import (
    COLOURS,
    add_legend,
    assign_colours,
    create_panels,
    escape_label,
    split_table,
)

_SCALES = {"native": "native", "z": "z-normalised"}


def _split_into_panels(values: pd.DataFrame, stratifiers: Sequence[str]) -> dict[str, pd.DataFrame]:
    """The subsets of `values`, keyed by panel title."""
    cells = values.replace({"scale": _SCALES}).groupby(["region", *stratifiers], sort=False)
    return {
        "\n".join(map(str, key)).replace(" (", "\n(", len(str(key[0])) > 24): cell
        for key, cell in cells
    }


def plot_region_slopes(
    values: pd.DataFrame, stratifiers: Sequence[str], label: str, predictor: str
) -> Figure:
    cells, palette, legend_handles = (
        _split_into_panels(values, stratifiers),
        assign_colours(values),
        {},
    )
    figure, grid = create_panels(cells, width=2.8, share_y=False)
    for axes, cell in zip(grid, cells.values(), strict=True):
        for group, rows in split_table(cell, "group"):
            (legend_handles[group],) = axes.plot(
                rows["predictor"], rows["effect"], "o", color=palette[group], markersize=3.5
            )
        axes.plot(
            *np.polynomial.Polynomial.fit(cell["predictor"], cell["effect"], 1).linspace(2),
            color="black",
        )
    figure.supxlabel(escape_label(predictor), fontsize="medium")
    figure.supylabel(label, fontsize="medium")
    add_legend(figure, legend_handles)
    return figure


def plot_region_bars(
    values: pd.DataFrame, stratifiers: Sequence[str], label: str, *, subgroups: bool = False
) -> Figure:
    """Each group's mean effect and its standard error, with one point per participant."""
    palette = assign_colours(values)
    cells = _split_into_panels(values, stratifiers)
    bars = {
        (group, level): "\n".join(filter(None, (group, level)))
        for group, rows in split_table(values, "group")
        for level, _ in (
            split_table(rows.fillna({"subgroup": ""}), "subgroup") if subgroups else [("", rows)]
        )
    }
    figure, grid = create_panels(cells, width=max(2.3, 0.8 * len(bars)), share_y=False)
    rng = np.random.default_rng(0)
    for axes, cell in zip(grid, cells.values(), strict=True):
        by_group = dict(split_table(cell, "group"))
        for x, (group, level) in enumerate(bars):
            rows = by_group.get(group, cell[:0])
            effect = (rows[rows["subgroup"].fillna("") == level] if subgroups else rows)["effect"]
            axes.bar(
                x, effect.mean(), 0.7, yerr=effect.sem(), capsize=3, color=palette[group], alpha=0.6
            )
            offsets = rng.uniform(-0.2, 0.2, len(effect))
            axes.plot(
                x + offsets,
                effect,
                "o",
                color="black",
                alpha=0.35,
                markersize=2.5,
                markeredgewidth=0,
            )
        axes.axhline(0, color="grey", linewidth=0.6)
        axes.set_xticks(range(len(bars)), map(escape_label, bars.values()))
    figure.supylabel(f"{label} (mean and SE)", fontsize="medium")
    return figure


def plot_design_matrix(matrix: pd.DataFrame, task_columns: Sequence[str]) -> Figure:
    """A run's design matrix, and the partial correlations of `task_columns` given the others."""
    displayed = matrix.filter(regex=r"^(?!(drift_|volume_|cosine)\d+$)")
    width = 0.24 * len(displayed.columns)
    correlation_width = 1.2 + 0.26 * len(task_columns)
    figure = Figure(
        (width + correlation_width + 3, max(5, correlation_width + 1.6)),
        dpi=150,
        layout="constrained",
    )
    left, right = figure.subplots(1, 2, width_ratios=[width, correlation_width])
    scales = displayed.abs().max().replace(0, 1)
    left.imshow(
        displayed / scales, aspect="auto", cmap="RdBu_r", vmin=-1, vmax=1, interpolation="nearest"
    )
    left.set_xticks(
        range(len(displayed.columns)), map(escape_label, displayed.columns), rotation=90
    )
    left.set(ylabel="Volume")
    left.set_title("Design, without its drifts", fontsize="medium")

    nuisance, task_regressors = (
        matrix.drop(columns=list(task_columns)).to_numpy(),
        matrix[list(task_columns)].to_numpy(),
    )
    residuals = task_regressors - nuisance @ np.linalg.lstsq(nuisance, task_regressors)[0]
    heatmap = right.imshow(pd.DataFrame(residuals).corr(), cmap="RdBu_r", vmin=-1, vmax=1)
    right.set_xticks(range(len(task_columns)), map(escape_label, task_columns), rotation=90)
    right.set_yticks(range(len(task_columns)), map(escape_label, task_columns))
    right.set_title("Correlation, after confounds and drifts", fontsize="medium")
    figure.colorbar(heatmap, shrink=0.6)
    return figure


def plot_overlay(
    volume: Any, contour_maps: Sequence[Any], slice_indices: Any, max_intensity: float
) -> Figure:
    """Orthogonal slices of a RAS `volume`, with the 0.5 contours of `contour_maps`."""
    widths = [volume.shape[1], volume.shape[0], volume.shape[0]]
    figure = Figure((6.6, 2.2), dpi=100, facecolor="black")
    row = figure.subplots(1, 3, width_ratios=widths)
    figure.subplots_adjust(0, 0, 1, 1, 0)
    for axis, (axes, index) in enumerate(zip(row, slice_indices, strict=True)):
        axes.imshow(
            volume.take(index, axis).T, cmap="gray", vmin=0, vmax=max_intensity, origin="lower"
        )
        for contour_map, colour in zip(contour_maps, (COLOURS[4], COLOURS[1]), strict=False):
            axes.contour(
                1.0 * contour_map.take(index, axis).T, [0.5], colors=colour, linewidths=0.5
            )
        axes.set_axis_off()
    return figure


def plot_motion_parameters(confounds: pd.DataFrame) -> Figure:
    figure = Figure((6.6, 2.6), dpi=100, layout="constrained")
    rows = figure.subplots(3, sharex=True)
    series: dict[str, Any] = {
        "Shift\n(mm)": confounds[["trans_x", "trans_y", "trans_z"]],
        "Turn\n(degrees)": np.degrees(confounds[["rot_x", "rot_y", "rot_z"]]),
        "FD\n(mm)": confounds[["framewise_displacement"]],
    }
    for axes, (label, values) in zip(rows, series.items(), strict=True):
        axes.set_prop_cycle(color=["black"] if values.shape[1] == 1 else COLOURS)
        axes.plot(values.to_numpy(), linewidth=0.8)
        axes.set_ylabel(label, fontsize="small")
        axes.spines[["top", "right"]].set_visible(False)
    rows[0].legend(list("xyz"), ncols=3, frameon=False, fontsize="small", loc=(0.65, 0.9))
    rows[-1].set_xlabel("Volume", fontsize="small")
    return figure
