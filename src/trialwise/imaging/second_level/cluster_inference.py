"""Finds the clusters and peaks in a search volume, with their FWE-corrected p values."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import pandas as pd

from trialwise.core.arrays import Floats, Ints
from trialwise.imaging.grid import Grid
from trialwise.imaging.second_level.clusters import VoxelLattice, select_separated_peaks
from trialwise.imaging.second_level.statistic import Estimates, convert_t_to_z


class Correction(Protocol):
    """Peak-level and cluster-level FWE p values, from uncorrected one-sided p and extents."""

    def correct_peak_p(self, p: Floats) -> Floats: ...
    def compute_cluster_p(self, cluster_sizes: Ints) -> Floats: ...
    def compute_peak_threshold(self, alpha: float) -> float: ...


@dataclass(frozen=True)
class SearchResult:
    peaks: pd.DataFrame  # up to three per cluster, highest first
    cluster_ids: dict[str, Ints]  # by contrast: each voxel's cluster ID, or 0


def find_clusters(
    maps: Mapping[str, tuple[Estimates, Floats]],
    lattice: VoxelLattice,
    grid: Grid,
    forming_p: float,
    correction: Correction,
) -> SearchResult:
    """`maps` has each contrast's estimates and p values.

    A contrast without clusters gets a row for its highest voxel, with 0 for its cluster and size.
    """
    tables, cluster_ids, cluster_count = [], {}, 0
    for name, (estimates, p) in maps.items():
        cluster_ids[name] = np.zeros(len(p), np.int64)
        voxels = np.flatnonzero(p < forming_p)
        if len(voxels):
            voxels = voxels[np.lexsort((-np.abs(estimates.t[voxels]), p[voxels]))]
            side = (estimates.t[voxels] < 0).astype(np.int64)
            cluster = pd.factorize(lattice.label_clusters(voxels, side))[
                0
            ]  # ordered by peak height
            cluster_ids[name][voxels] = cluster_count + cluster + 1
            cluster_count += int(cluster.max()) + 1
            is_maximum = lattice.find_local_maxima(
                voxels, side, -np.arange(len(voxels), dtype=float)
            )
            local_maxima = pd.Series(voxels[is_maximum]).groupby(cluster[is_maximum])
            peaks = np.concatenate(
                [
                    ids.to_numpy()[select_separated_peaks(grid.to_world(lattice.indices[ids]))]
                    for _, ids in local_maxima
                ]
            )
        else:
            peaks = np.array([p.argmin()])
        ids = cluster_ids[name][peaks]
        size = np.where(ids > 0, np.bincount(cluster_ids[name])[ids], 0)
        effect, t, df = (values[peaks] for values in estimates)
        columns = {
            "contrast": name,
            "cluster": ids,
            "voxels": size,
            "p_fwe": np.where(size > 0, correction.compute_cluster_p(size), np.nan),
            "peak_t": t,
            **dict(zip("xyz", grid.to_world(lattice.indices[peaks]).round(4).T, strict=True)),
            "peak_z": convert_t_to_z(t, df),
            "peak_p_fwe": correction.correct_peak_p(p[peaks]),
            "peak_p": p[peaks],
            "peak_effect": effect,
            "df": df.round(6),
            "mm3": size * grid.voxel_mm3,
        }
        tables.append(pd.DataFrame(columns, peaks))
    return SearchResult(pd.concat(tables), cluster_ids)


def add_atlas_labels(
    result: SearchResult, codes: Ints, labels: Mapping[int, str], prefix: str
) -> SearchResult:
    """Add the atlas label at each peak, and the three labels that cover most of its cluster."""
    names = pd.Series(codes).map(labels).fillna("unlabelled")
    coverage = {}
    for cluster_ids in result.cluster_ids.values():
        for cluster_id, cluster_labels in names[cluster_ids > 0].groupby(
            cluster_ids[cluster_ids > 0]
        ):
            fractions = cluster_labels.value_counts(normalize=True).head(3)
            coverage[cluster_id] = "; ".join(
                f"{name} {fraction:.0%}" for name, fraction in fractions.items()
            )
    peaks = result.peaks
    columns = {
        f"{prefix}label": names[peaks.index].to_numpy(),
        f"{prefix}covers": peaks["cluster"].map(coverage).to_numpy(),
    }
    return SearchResult(peaks.assign(**columns), result.cluster_ids)
