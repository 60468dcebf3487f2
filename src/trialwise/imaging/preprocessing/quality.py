"""Quality control (QC): outlier detection, and an HTML page that shows every registration."""

import base64
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from trialwise.core.arrays import Singles
from trialwise.core.errors import format_list
from trialwise.imaging.files import ImageFile
from trialwise.imaging.template import load_mni_template

PAGE = "quality.html"
_OUTLIER_THRESHOLD = 3.5  # in robust SDs (scaled median absolute deviations)
_MIN_OUTLIER_SAMPLE_SIZE = 8


def find_outliers(
    table: pd.DataFrame, lower_tail_columns: Sequence[str], two_sided_columns: Sequence[str] = ()
) -> "pd.Series[str]":
    """For each row, the names of the columns in which it is an outlier."""
    values = table[[*lower_tail_columns, *two_sided_columns]].astype(float)
    deviations = values - values.median()
    # The lower bound keeps trivial differences among near-identical scores from being outliers.
    robust_sd = np.maximum(1.4826 * deviations.abs().median(), 0.02 * values.median().abs())
    scores = deviations.div(robust_sd)
    is_outlier = (scores < -_OUTLIER_THRESHOLD) | (
        (scores > _OUTLIER_THRESHOLD) & values.columns.isin(two_sided_columns)
    )
    is_outlier &= values.count() >= _MIN_OUTLIER_SAMPLE_SIZE
    return pd.Series(
        [", ".join(is_outlier.columns[row]) or None for row in is_outlier.to_numpy()], table.index
    )


def collect_notices(table: pd.DataFrame, inputs: Sequence[Path]) -> list[str]:
    failed, outlying = (table.dropna(subset=name) for name in ("error", "outlier"))
    messages = [f"{row.image} is left out. {row.error}" for row in failed.itertuples()]
    if len(outlying):
        messages.append(
            f"These stand out, but are kept: {format_list(outlying['image'])}. Look at {PAGE}."
        )
    failed_names = {Path(str(name)).name for name in failed["image"]}
    if unoriented := [
        p.name
        for p in inputs
        if p.name not in failed_names and not ImageFile.open(p).has_orientation
    ]:
        messages.append(
            f"{format_list(unoriented, 3)} do not record their orientation. Check left and right."
        )
    return messages


def draw_overlay(volume: Singles, path: Path, *, outlines: bool = True) -> None:
    """Save slices of a template-grid `volume`, with the brain and white-matter contours."""
    from trialwise.plots.imaging import plot_overlay

    atlas = load_mni_template()
    contour_maps = [atlas.brain, atlas.white] if outlines else []
    origin = np.linalg.solve(atlas.grid.affine, [-10, 8, 4, 1])[:3].round().astype(int)
    max_intensity = float(np.percentile(volume[atlas.brain], 99.5))
    plot_overlay(volume, contour_maps, origin, max_intensity).savefig(path)


def write_quality_page(title: str, table: pd.DataFrame, directory: Path, path: Path) -> None:
    import jinja2

    def encode_image(name: str) -> str:
        return base64.b64encode((directory / name).read_bytes()).decode()

    ranked = table.assign(rank=-2 * table["error"].notna() - table["outlier"].notna())
    rows = [
        {name: value for name, value in row.items() if pd.notna(value)}
        for row in ranked.sort_values("rank", kind="stable").drop(columns="rank").to_dict("records")
    ]
    loader = jinja2.PackageLoader("trialwise.imaging.preprocessing", ".")
    page = jinja2.Environment(loader=loader, autoescape=True).get_template(PAGE)
    with path.open("w", encoding="utf-8") as file:
        file.writelines(page.generate(title=title, rows=rows, encode_image=encode_image))
