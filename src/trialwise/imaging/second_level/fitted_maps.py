"""The mass-univariate GLM, and searches of its t maps over the brain or a small volume."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from trialwise.core.arrays import Bools, Floats
from trialwise.core.errors import DataError
from trialwise.imaging.atlases import Atlas
from trialwise.imaging.grid import unmask
from trialwise.imaging.second_level import cluster_inference, random_fields
from trialwise.imaging.second_level.clusters import VoxelLattice
from trialwise.imaging.second_level.model import GroupModel
from trialwise.imaging.second_level.permutation import ConservativeCorrection, PermutationTest
from trialwise.imaging.second_level.sample import ImageStack
from trialwise.imaging.second_level.skewness import adjust_t, estimate_skewness
from trialwise.imaging.second_level.statistic import (
    Estimates,
    TStatistic,
    compute_critical_t,
    compute_unit_residuals,
    compute_upper_tail_p,
    convert_t_to_z,
)
from trialwise.imaging.second_level.voxelwise_results import ALPHA


class FittedMaps:
    def __init__(
        self,
        stack: ImageStack,
        model: GroupModel,
        sides: Sequence[int],
        forming_p: float,
        atlases: Sequence[Atlas],
        *,
        adjust_skewness: bool = False,
    ) -> None:
        self.grid, self.sides, self.forming_p = stack.grid, sides, forming_p
        self.statistics = [
            TStatistic(model.design_matrix, c, model.variance_groups)
            for c in model.contrasts.values()
        ]
        values = stack.values
        if model.pairing_matrix is not None:
            values = values @ model.pairing_matrix.astype(np.float32)
        has_variance = ~np.isnan(compute_unit_residuals(values, self.statistics[0].basis)[:, 0])
        if not has_variance.any():
            raise DataError("The residual variance between participants is 0 at every voxel.")
        self.values = values if has_variance.all() else values[has_variance]
        self.mask: Bools = unmask(has_variance, stack.mask, 0) > 0
        self.maps: dict[str, tuple[Estimates, Floats]] = {}
        self.skewness = 0.0
        if adjust_skewness and self.statistics[0].tests_mean:
            self.skewness = estimate_skewness(self.statistics[0], self.values)
        for name, statistic in zip(model.contrasts, self.statistics, strict=True):
            estimates = statistic(self.values)
            t = adjust_t(statistic, estimates.t, self.skewness) if self.skewness else estimates.t
            p = compute_upper_tail_p(np.abs(t) if len(sides) > 1 else sides[0] * t, estimates.df)
            self.maps[name] = estimates, p
        self.df = min(float(np.median(estimates.df)) for estimates, _ in self.maps.values())
        self.atlases = [(atlas, atlas.get_masked_codes(self.grid, self.mask)) for atlas in atlases]

    @cached_property
    def fwhm(self) -> Floats:
        residuals = compute_unit_residuals(self.values, self.statistics[0].basis)
        return random_fields.estimate_smoothness(residuals, self.mask)

    def search_volume(
        self, search_mask: Bools, permuters: Sequence[PermutationTest]
    ) -> tuple[cluster_inference.SearchResult, dict[str, Any]]:
        """The clusters and peaks in `search_mask`, and a summary of the search volume."""
        in_search_mask = slice(None) if search_mask is self.mask else search_mask[self.mask]
        lattice = VoxelLattice(search_mask)
        summary: dict[str, Any] = {"voxels": int(search_mask.sum()), "df": round(self.df, 6)}
        maps = {
            name: (Estimates(*(values[in_search_mask] for values in estimates)), p[in_search_mask])
            for name, (estimates, p) in self.maps.items()
        }
        correction: cluster_inference.Correction
        if permuters:
            observed_p = max(p.min() for _, p in maps.values())
            values = self.values[in_search_mask]
            correction = ConservativeCorrection(
                [permuter.compute_correction(values, lattice, observed_p) for permuter in permuters]
            )
        else:
            # Each contrast and tail adds one search volume to the family.
            family_size, resels = (
                len(maps) * len(self.sides),
                random_fields.count_resels(search_mask, self.fwhm),
            )
            field = random_fields.RandomField(
                family_size * resels, family_size * int(search_mask.sum()), self.df
            )
            spanned_fwhm = self.fwhm[[np.ptp(indices) > 0 for indices in lattice.indices.T]]
            correction = random_fields.RandomFieldCorrection(
                field, spanned_fwhm.prod(), self.forming_p
            )
            summary |= {
                "fwhm_voxels": self.fwhm,
                "fwhm_mm": self.fwhm * self.grid.voxel_sizes,
                "resels": resels,
            }
        result = cluster_inference.find_clusters(
            maps, lattice, self.grid, self.forming_p, correction
        )
        for atlas, codes in self.atlases:
            prefix = f"{atlas.name}_" * (len(self.atlases) > 1)
            result = cluster_inference.add_atlas_labels(
                result, codes[in_search_mask], atlas.labels, prefix
            )
        threshold = correction.compute_peak_threshold(ALPHA)
        summary["forming_t"] = float(compute_critical_t(self.forming_p, self.df))
        summary["peak_threshold_t"] = (
            float(compute_critical_t(threshold, self.df)) if threshold else None
        )
        return result, summary

    def build_volumes(self, result: cluster_inference.SearchResult) -> dict[str, dict[str, Any]]:
        significant_clusters = result.peaks.loc[result.peaks["p_fwe"] <= ALPHA, "cluster"]
        return {
            name: {
                "effect": unmask(effect, self.mask),
                "t": unmask(t, self.mask, 0),
                "z": unmask(convert_t_to_z(t, df), self.mask, 0),
                "clusters": unmask(result.cluster_ids[name], self.mask, 0),
                "significant": unmask(
                    t * np.isin(result.cluster_ids[name], significant_clusters), self.mask, 0
                ),
            }
            for name, ((effect, t, df), _) in self.maps.items()
        }
