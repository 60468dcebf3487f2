"""A linear model at every voxel, across participants, with family-wise correction."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from trialwise.core.option_syntax import format_option
from trialwise.data.options import to_strings
from trialwise.data.sources import Source
from trialwise.execution.threads import Progress, ignore_progress, limit_blas_threads, resolve_seed
from trialwise.imaging.atlases import Atlases, read_atlases
from trialwise.imaging.files import ImageFile, PathLike, Paths
from trialwise.imaging.listed_maps import MEAN_GREY
from trialwise.imaging.roi import Areas, RoiMaskBuilder, normalize_areas
from trialwise.imaging.second_level.fitted_maps import FittedMaps
from trialwise.imaging.second_level.model import build_model
from trialwise.imaging.second_level.outcome_conjunction import check_clusters
from trialwise.imaging.second_level.permutation import (
    PermutationSet,
    PermutationTest,
    select_permutation_schemes,
)
from trialwise.imaging.second_level.sample import collect_sample
from trialwise.imaging.second_level.shrinkage import require_unshrunk_groups
from trialwise.imaging.second_level.voxelwise_results import ALPHA, Voxelwise
from trialwise.inference.results import Fit
from trialwise.options.base import document_options
from trialwise.options.second_level import SampleOptions, VoxelwiseOptions

TAILS = {"positive": (1,), "negative": (-1,), "both": (1, -1)}


@document_options(VoxelwiseOptions, SampleOptions)
@limit_blas_threads()
def voxelwise(
    images: Paths,
    participants: Source | None = None,
    *,
    formula: str | None = None,
    fit: Fit | None = None,
    parameter_scale: str = SampleOptions.parameter_scale,
    adjust: bool = SampleOptions.adjust,
    test: str | None = None,
    tail: str | None = None,
    correction: str = VoxelwiseOptions.correction,
    forming_p: float = VoxelwiseOptions.forming_p,
    permutations: int = VoxelwiseOptions.permutations,
    mask: PathLike | None = None,
    small_volumes: Areas = None,
    radius: float = SampleOptions.radius,
    atlas: Atlases = (),
    select: Mapping[str, object] | None = None,
    reference: str | Sequence[str] = (),
    equal_variances: bool = SampleOptions.equal_variances,
    confirm: str | Sequence[str] = (),
    contrast: str | None = None,
    scale: str = VoxelwiseOptions.scale,
    seed: int | None = VoxelwiseOptions.seed,
    workers: int | None = None,
    progress: Progress = ignore_progress,
) -> Voxelwise:
    """Test an effect at every voxel. Without a formula, test whether the mean is above 0.

    `images` is files, a directory or a glob; or the results of a first level or of morphometry.
    """
    arguments = dict(locals())  # for the companion test, which must have the same settings
    VoxelwiseOptions.validate_arguments(arguments)
    SampleOptions.validate_arguments(arguments)
    sample = collect_sample(images, participants, select, contrast, scale, fit)
    sample = sample.convert_parameters(formula, parameter_scale)
    if adjust:
        sample, formula = sample.adjust_model(formula, test)
        require_unshrunk_groups(sample, formula, test)
    sample.require_no_missing_codes(formula, to_strings(confirm))
    sample.require_population_predictors(formula)
    model = build_model(
        sample.rows, formula, test, to_strings(reference), equal_variances=equal_variances
    )
    tail = tail or ("both" if model.compares_levels else "positive")
    seed = resolve_seed(seed)
    progress("Reading the images", 0)
    stack = sample.read_images(mask)
    atlases = read_atlases(atlas, stack.grid)
    analysis = FittedMaps(
        stack, model, TAILS[tail], forming_p, atlases, adjust_skewness=correction == "permutation"
    )
    mask_builder = RoiMaskBuilder(stack.grid, analysis.mask, atlases, radius)
    roi_masks = mask_builder.build_masks(normalize_areas(small_volumes))

    settings: dict[str, Any] = {}
    permutation_tests = []
    if correction == "permutation":
        for is_sign_flip in select_permutation_schemes(
            analysis.statistics[0], equal_variances=equal_variances
        ):
            permutation_set = PermutationSet.generate(
                len(model.design_matrix), permutations, seed, is_sign_flip=is_sign_flip
            )
            permutation_tests.append(
                PermutationTest(
                    analysis.statistics, permutation_set, TAILS[tail], forming_p, workers, progress
                )
            )
        permutation_sets = [permutation_test.permutations for permutation_test in permutation_tests]
        scheme_names = " and ".join(
            "sign flips" if scheme.is_sign_flip else "permutations" for scheme in permutation_sets
        )
        settings = {
            "permutations": min(scheme.count for scheme in permutation_sets),
            "shuffled": scheme_names,
            "seed": seed,
            "skewness": analysis.skewness,
        }
    whole_brain, search_settings = analysis.search_volume(analysis.mask, permutation_tests)
    peaks = whole_brain.peaks[whole_brain.peaks["cluster"] > 0].reset_index(drop=True)
    small_volume_results = {
        name: analysis.search_volume(roi_mask, permutation_tests)
        for name, roi_mask in roi_masks.items()
    }
    peak_tables = [
        inference.peaks.assign(volume=name)[["volume", *inference.peaks]]
        for name, (inference, _) in small_volume_results.items()
    ]
    small_volume_peaks = (
        pd.concat(peak_tables).drop_duplicates(["volume", "contrast", "cluster"])
        if peak_tables
        else pd.DataFrame()
    )
    settings |= search_settings | {
        "people": len(model.design_matrix),
        "formula": formula,
        "parameter_scale": parameter_scale if fit else None,
        "columns": model.design_matrix.shape[1],
        "contrasts": list(model.contrasts),
        "tested": model.tested_columns,
        "weighs_equally": model.equally_weighted_factors,
        "paired": model.pairing_matrix is not None,
        "variances": int(model.variance_groups.max()) + 1,
        "first_level_contrast": contrast,
        "grey_matter": sample.morphometry_directory is not None,
        "tail": tail,
        "correction": correction,
        "forming_p": forming_p,
        "small_volumes": {name: entry for name, (_, entry) in small_volume_results.items()},
        "atlases": [entry.name for entry in atlases],
    }
    table = sample.rows.table
    result = Voxelwise(
        settings=settings,
        notices=(
            *sample.notices,
            *stack.notices,
            *model.notices,
            *mask_builder.notices,
            *_collect_inference_warnings(settings),
        ),
        clusters=peaks.drop_duplicates("cluster").reset_index(drop=True),
        peaks=peaks,
        small_volumes=small_volume_peaks.reset_index(drop=True),
        images=table[["participant"]].assign(
            image=[Path(name).name for name in table.get("source", table["image"])],
            **{f"tested_{name}": table[name] for name in model.tested_columns},
        ),
        volumes=analysis.build_volumes(whole_brain),
        grid=stack.grid,
        mask=analysis.mask,
        background=ImageFile.open(sample.morphometry_directory / MEAN_GREY).read_volume()
        if sample.morphometry_directory
        else None,
    )
    if sample.companion_contrast is None:
        return result
    arguments |= {"contrast": sample.companion_contrast, "seed": seed}
    return check_clusters(result, lambda: voxelwise(**arguments))


def _collect_inference_warnings(settings: Mapping[str, Any]) -> list[str]:
    if settings["correction"] == "permutation":
        resolution_warning = (
            f"With only {settings['permutations']} possible sign patterns, nothing can pass."
        )
        return [resolution_warning] * (
            settings["permutations"] * ALPHA < (1 + (settings["tail"] == "both"))
        )
    messages = ["Grey matter's smoothness is uneven, which random field cluster p values ignore."]
    messages *= settings["grey_matter"]
    if settings["forming_p"] > 0.001:
        messages.append("With a forming p above .001, random field cluster p values are too small.")
    if min(settings["fwhm_voxels"]) < 2:
        messages.append(
            "The maps are too rough for random field cluster p values: FWHM under 2 voxels."
        )
    return [f"{message} Use {format_option('correction', 'permutation')}." for message in messages]
