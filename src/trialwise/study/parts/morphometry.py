"""Voxel-based morphometry: grey matter regressed on parameters and groups."""

from pathlib import Path
from typing import Any

import pandas as pd

import trialwise as tw
from trialwise.core.errors import TrialwiseError
from trialwise.imaging.bids_entities import RunName
from trialwise.imaging.files import get_image_stem, is_image
from trialwise.imaging.listed_maps import MORPHOMETRY
from trialwise.imaging.second_level.covariate_comparison import SideBySide
from trialwise.imaging.second_level.matching import join_participants
from trialwise.imaging.second_level.sample import collect_sample
from trialwise.inference.design.formulas import list_formula_columns
from trialwise.report.formatting import format_number, format_p_value, join_words
from trialwise.report.section import Section
from trialwise.stats.estimates import label_on_scale
from trialwise.storage.results import read_settings
from trialwise.study.fits import Fits
from trialwise.study.inputs import Study, describe_selection
from trialwise.study.parts import images, maps
from trialwise.study.parts.per_person import add_methods, rescale_parameters
from trialwise.study.parts.preprocessing import add_quality, describe_versions
from trialwise.study.schema import Morphometry, MorphometryTest

OUTPUT_DIRECTORY = "grey-matter"
_IMAGE_COLUMNS = (
    "session",
    "run",
    "intracranial_ml",
    "grey_matter_ml",
    "white_matter_ml",
    "csf_ml",
)


def _get_settings(study: Study) -> Morphometry:
    assert study.file.morphometry is not None
    return study.file.morphometry


def _list_inputs(study: Study) -> list[Path]:
    settings = _get_settings(study)
    masks = images.list_region_files(study, settings, settings.tests)
    return images.find_input_files(study, [*study.resolve_paths(settings.images), *masks])


def list_dependencies(study: Study) -> list[object]:
    """Includes every participant column, because age and sex are implicit covariates."""
    atlases = images.stat_atlas_files(study, _get_settings(study))
    return [
        images.stat_files(_list_inputs(study)),
        atlases,
        images.tabulate_participants(study).to_csv(),
    ]


def _find_precomputed(study: Study) -> Path | None:
    """The directory in `images`, if it is the output of `trialwise morphometry`."""
    first, *others = study.resolve_paths(_get_settings(study).images)
    return first if not others and (first / f"{MORPHOMETRY}.json").is_file() else None


def _list_tests(study: Study) -> list[MorphometryTest]:
    defaults = [MorphometryTest(formula=f"`{study.group}`")] if study.group else []
    return _get_settings(study).tests or defaults


def _format_column(subset: str, name: str) -> str:
    return f"{name}_{subset}" if subset else name


def check_settings(study: Study, fits: Fits) -> None:
    settings, table = _get_settings(study), images.tabulate_participants(study)
    names = [
        _format_column(subset, name)
        for subset in (fits.subsets if study.file.models else ())
        for name in sorted(fits.estimated_parameters)
    ]
    if conflicts := table.columns.intersection(names).tolist():
        raise TrialwiseError(
            f"{conflicts[0]} names both a parameter and a column. Rename the column."
        )
    images.check_tests(study, settings, _list_tests(study), [*names, *_IMAGE_COLUMNS])
    if directory := _find_precomputed(study):
        collect_sample(directory, table)
        return
    from trialwise.imaging.preprocessing.morphometry import find_t1_images

    paths, _ = find_t1_images(study.resolve_paths(settings.images), settings.entities)
    ids = [RunName.from_path(path).participant or get_image_stem(path) for path in paths]
    join_participants(
        pd.DataFrame({"participant": ids, "image": map(str, paths), "volume": 0}), table, []
    )


def write_section(study: Study, fits: Fits, section: Section) -> None:
    directory, table = (
        _find_precomputed(study) or _run_morphometry(study, section),
        images.tabulate_participants(study),
    )
    smoothing = read_settings(directory, MORPHOMETRY)["smoothing"]
    section.methods.append(f"The grey-matter maps were smoothed by {smoothing:g} mm FWHM.")
    required = {
        name
        for test in _list_tests(study)
        for name in (*list_formula_columns(test.formula), test.with_and_without)
    }
    for subset in fits.subsets if study.file.models else ():
        if any(_format_column(subset, n) in required for n in fits.estimated_parameters):
            # Hierarchical estimates are shrunk to their group means, which would bias these tests.
            add_methods(fit := fits.fit_per_person(subset), section)
            names = list(fit.settings["links"])
            rescaled, scales = rescale_parameters(
                study, fit, [n for n in names if _format_column(subset, n) in required]
            )
            estimates = fit.participants[names].assign(**rescaled)
            units = join_words(label_on_scale(name, scale) for name, scale in scales.items())
            section.findings.append(f"Effects of per-person estimates are per unit of {units}.")
            table = table.join(estimates.add_suffix(_format_column(subset, "")), on="participant")
    for index, test in enumerate(_list_tests(study), start=1):
        study.progress(
            f"Testing grey matter against {test.formula}", index / len(_list_tests(study))
        )
        _add_test(study, directory, table, test, f"test-{index}", section)
    section.inputs = study.compute_checksums(filter(is_image, _list_inputs(study)))


def _run_morphometry(study: Study, section: Section) -> Path:
    settings = _get_settings(study)
    result = tw.morphometry(
        study.resolve_paths(settings.images),
        out=study.results_directory / OUTPUT_DIRECTORY,
        scheduler=study.scheduler,
        **settings.get_keywords("smoothing", "entities"),
        **study.execution_options,
    )
    section.cautions += result.notices
    add_quality(result.quality, "T1 images", OUTPUT_DIRECTORY, section)
    section.add_table(
        "volumes",
        "Tissue volumes, in ml.",
        result.volumes,
        result.format_for_display(result.volumes),
    )
    section.methods.append(
        f"T1 images were bias-corrected and aligned by niimath {section.cite('niimath')}, warped "
        f"to {result.settings['space']} by SyN {section.cite('ants')}, and segmented with priors "
        f"by Atropos {section.cite('atropos')}. Grey matter was modulated by the whole Jacobian."
    )
    section.methods.append(describe_versions(result.settings["programs"]))
    return result.folder


def _add_test(
    study: Study,
    directory: Path,
    table: pd.DataFrame,
    test: MorphometryTest,
    name: str,
    section: Section,
) -> None:
    common_options = images.get_voxelwise_options(study, _get_settings(study)) | test.get_keywords(
        "formula", "adjust"
    )
    common_options["select"] = images.build_selection(test, test.with_and_without)
    reference = test.reference or (None if test.select else study.file.data.reference)
    reference = (
        reference if test.reference or study.has_group(list_formula_columns(test.formula)) else None
    )
    areas, comparison = images.resolve_regions(study, test), None
    options: dict[str, Any] = common_options | {"small_volumes": areas, "tail": test.tail or "both"}
    options["reference"] = reference or ()
    if test.with_and_without:
        comparison = tw.with_and_without(
            directory, table, covariate=test.with_and_without, **options
        )
    result = comparison.without if comparison else tw.voxelwise(directory, table, **options)
    suffix = f" (with {describe_selection(test.select)})" * bool(test.select)
    subject = test.title or f"grey matter against {join_words(result.settings['tested'])}{suffix}"
    maps.add_map(result, study.results_directory / "morphometry", name, subject, section)
    views = {
        "glass_brain": "on a glass brain",
        "slices": "on the mean grey matter",
        "surface": "on the inflated cortex",
    }
    for kind, draw in result.get_figure_factories().items():
        section.add_figure(f"{name}-{kind}", f"The map of {subject}, {views[kind]}.", draw)
    section.methods.append(
        f"The model for {subject} was {result.settings['formula'].replace('`', '')} "
        f"{section.cite('voon')}, tested in {result.settings['tail']} direction"
        f"{'s' * (result.settings['tail'] == 'both')}."
    )
    if areas:
        region_options = {
            key: common_options[key]
            for key in ("radius", "atlas", "select", "formula", "adjust", "confirm")
        }
        region_options["by"] = study.group
        regions = tw.regions(
            directory,
            table,
            areas=areas,
            hemispheres=test.hemispheres,
            reference=reference,
            **region_options,
        )
        maps.add_regions(regions, test, name, subject, section)
    if comparison:
        _add_covariate_comparison(comparison, name, subject, section)


def _add_covariate_comparison(
    comparison: SideBySide, name: str, subject: str, section: Section
) -> None:
    covariate, table = comparison.settings["covariate"], comparison.side_by_side
    if not len(table):
        return
    peak = max(table.to_dict("records"), key=lambda row: abs(row["t"]))
    section.findings.append(
        f"For {subject}, adding {covariate} took the effect at the highest peak from "
        f"{format_number(peak['effect'])} (t = {format_number(peak['t'])}, "
        f"{format_p_value(peak['peak_p_fwe'], 'corrected p')}) "
        f"to {format_number(peak['effect_with'])} (t = {format_number(peak['t_with'])})."
    )
    section.notes.append(comparison.notices[-1])
    caption = f"The map of {subject}, without {covariate} and with it."
    section.add_figure(f"{name}-side-by-side", caption, comparison.plot)
    caption = (
        f"Each volume's highest peak for {subject}, and the same voxel with {covariate} added."
    )
    section.add_table(f"{name}-side-by-side", caption, table)
