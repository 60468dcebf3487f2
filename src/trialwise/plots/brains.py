"""Figures of statistical maps in MNI space, by nilearn, in neurological convention."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from nilearn import plotting

from trialwise.core.arrays import Floats
from trialwise.plots.style import escape_label

_MAX_PEAKS = 3


class Panel(NamedTuple):
    title: str
    image: Any  # thresholded t map, with 0 for hidden voxels
    peaks: Floats  # [peak, axis] in mm


@contextmanager
def _create_row_figure(titles: Sequence[str], height: float) -> Iterator[tuple[Figure, list[Any]]]:
    figure = Figure((8.5, height * len(titles)), dpi=150, facecolor="white")
    row_height, rows = 1 / len(titles), []
    for k, title in enumerate(titles):
        figure.text(0.02, 1 - (k + 0.03) * row_height, escape_label(title), va="top")
        rows.append(figure.add_axes((0.01, 1 - (k + 0.98) * row_height, 0.94, 0.85 * row_height)))
    with warnings.catch_warnings(action="ignore"):  # about empty maps, which the title explains
        yield figure, rows


def _get_colour_options(image: Any) -> dict[str, Any]:
    values = image.get_fdata()
    magnitudes = np.abs(values[values != 0])
    if not len(magnitudes):
        return {"colorbar": False, "threshold": 1}
    has_negative = values.min() < 0
    return {
        "cmap": "RdBu_r" if has_negative else "YlOrRd",
        "vmin": -magnitudes.max() if has_negative else 0,
        "vmax": magnitudes.max(),
        "threshold": magnitudes.min() * 0.999,
        "colorbar": True,
        "cbar_tick_format": "%.1f",
        "resampling_interpolation": "nearest",
    }


def plot_glass_brain(panels: Sequence[Panel]) -> Figure:
    with _create_row_figure([f"{panel.title} (t)" for panel in panels], 3) as (figure, rows):
        for axes, panel in zip(rows, panels, strict=True):
            plotting.plot_glass_brain(
                panel.image,
                axes=axes,
                figure=figure,
                plot_abs=False,
                **_get_colour_options(panel.image),
            )
    return figure


def plot_slices(panels: Sequence[Panel], background: Any = None) -> Figure:
    """Orthogonal slices through each of the highest peaks; by default on the MNI template."""
    views = [
        (panel, peak, f"{panel.title} (t)" if not k else "")
        for panel in panels
        for k, peak in enumerate(panel.peaks[:_MAX_PEAKS] if len(panel.peaks) else np.zeros((1, 3)))
    ]
    background_options = {} if background is None else {"bg_img": background, "dim": 0}
    with _create_row_figure([title for _, _, title in views], 2.8) as (figure, rows):
        for axes, (panel, peak, _) in zip(rows, views, strict=True):
            plotting.plot_stat_map(
                panel.image,
                cut_coords=tuple(peak),
                axes=axes,
                figure=figure,
                draw_cross=False,
                black_bg=False,
                **background_options,
                **_get_colour_options(panel.image),
            )
    return figure


def plot_surface(panels: Sequence[Panel]) -> Figure:
    """Lateral and medial views of fsaverage's inflated cortical surface."""
    from nilearn import datasets
    from nilearn.surface import vol_to_surf

    meshes = datasets.fetch_surf_fsaverage("fsaverage5")  # bundled with nilearn
    views = [("left", "lateral"), ("left", "medial"), ("right", "medial"), ("right", "lateral")]
    with _create_row_figure([f"{panel.title} (t)" for panel in panels], 2.2) as (figure, rows):
        for frame, panel in zip(rows, panels, strict=True):
            style, (left, bottom, width, height) = (
                _get_colour_options(panel.image),
                frame.get_position().bounds,
            )
            style.pop("resampling_interpolation", None)
            frame.remove()
            for k, (hemisphere, view) in enumerate(views):
                pial, white, inflated, sulcal_depth = (
                    meshes[f"{n}_{hemisphere}"] for n in ("pial", "white", "infl", "sulc")
                )
                values = vol_to_surf(
                    panel.image, pial, inner_mesh=white, interpolation="nearest_most_frequent"
                )
                axes: Any = figure.add_axes(
                    (left + k * width / 4.2, bottom, width / 4.2, height), projection="3d"
                )
                plotting.plot_surf(
                    inflated,
                    np.nan_to_num(values),
                    sulcal_depth,
                    hemi=hemisphere,
                    view=view,
                    axes=axes,
                    figure=figure,
                    **style | {"colorbar": False, "cbar_tick_format": "auto"},
                )
                axes.text2D(
                    0.5,
                    0,
                    f"{hemisphere} {view}",
                    ha="center",
                    transform=axes.transAxes,
                    size="small",
                )
                for mesh in axes.collections:
                    mesh.set_rasterized(True)
            if style["colorbar"]:
                scale = ScalarMappable(Normalize(style["vmin"], style["vmax"]), style["cmap"])
                figure.colorbar(
                    scale, figure.add_axes((0.93, bottom + 0.1 * height, 0.015, 0.8 * height))
                )
    return figure
