"""Model-based fMRI: first-level GLMs, then second-level voxelwise and ROI tests."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import trialwise as tw
from trialwise.core.errors import TrialwiseError, require_one_of
from trialwise.imaging.files import is_image
from trialwise.imaging.first_level.analysis import FirstLevel
from trialwise.imaging.first_level.design import PRESETS
from trialwise.inference.results import Fit
from trialwise.report.formatting import ALPHA, join_words
from trialwise.report.section import Section
from trialwise.storage.writers import create_file_stems
from trialwise.study.fits import Fits
from trialwise.study.inputs import Study
from trialwise.study.parts import images, maps, preprocessing
from trialwise.study.parts.sentences import format_context, iterate_converged_subsets, join_stem
from trialwise.study.schema import Fmri, FmriTest

_FORWARDED_KEYS = (
    *("parameters", "contrasts", "smoothing", "high_pass", "noise", "confounds", "max_motion"),
    *("tr", "task", "space", "entities", "columns", "match", "drop_late_events"),
)


def _get_settings(study: Study) -> Fmri:
    assert study.file.fmri is not None
    return study.file.fmri


def _list_designs(study: Study) -> list[str | None]:
    settings = _get_settings(study)
    designs = [test.design or settings.design for test in settings.tests]
    return list(dict.fromkeys(designs or [settings.design]))


def _list_inputs(study: Study) -> list[Path]:
    settings = _get_settings(study)
    paths = study.resolve_paths([*(settings.scans or ()), *(settings.events or ())])
    others = (
        Path(study.resolve_name(n)) for n in filter(None, [settings.mask, *_list_designs(study)])
    )
    paths += [
        *filter(Path.is_absolute, others),
        *images.list_region_files(study, settings, settings.tests),
    ]
    return images.find_input_files(study, paths)


def list_dependencies(study: Study) -> list[object]:
    raw = preprocessing.list_dependencies(study) if study.file.preprocessing else []
    return [
        raw,
        images.stat_files(_list_inputs(study)),
        images.stat_atlas_files(study, _get_settings(study)),
    ]


def _run_first_level(
    study: Study, fits: list[Fit], design: str | None, **options: Any
) -> FirstLevel:
    settings = _get_settings(study)
    stem = create_file_stems(map(str, _list_designs(study)), shorten=lambda name: Path(name).stem)[
        str(design)
    ]
    return tw.first_level(
        study.resolve_paths(settings.scans)
        if settings.scans
        else study.results_directory / preprocessing.OUTPUT_DIRECTORY,
        fits or None,
        out=study.results_directory / join_stem("first-level", stem * bool(design)),
        events=settings.events and study.resolve_paths(settings.events),
        trials=study.trials,
        design=design and study.resolve_name(design),
        mask=settings.mask and study.resolve_path(settings.mask),
        scheduler=study.scheduler,
        **settings.get_keywords(*_FORWARDED_KEYS) | study.execution_options | options,
    )


def _collect_fits(study: Study, fits: Fits, fit: Callable[[str], Fit]) -> list[Fit]:
    return [fit(subset) for subset in fits.subsets] if study.file.models else []


def check_settings(study: Study, fits: Fits) -> None:
    settings, raw = _get_settings(study), study.file.preprocessing
    if not (settings.scans or raw):
        raise TrialwiseError("Set scans to the preprocessed scans, or add [preprocessing].")
    images.check_tests(study, settings, settings.tests, ["session"])
    placeholders = _collect_fits(study, fits, fits.fit_placeholder)
    for index, design in enumerate(_list_designs(study)):
        requested = {t.contrast for t in settings.tests if (t.design or settings.design) == design}
        if index and design in PRESETS and requested <= PRESETS[design].contrasts.keys():
            continue  # a dry run is slow, and the first design validated the scans and events
        if settings.scans:
            planned = _run_first_level(
                study, placeholders, design, dry_run=True, parameters="individual"
            )
            for name in requested:
                require_one_of("contrast", name, planned.settings["contrasts"])
        elif raw and (settings.events or study.resolve_path(raw.scans[0]).is_dir()):
            tw.fmri_events(
                study.resolve_paths(settings.events or raw.scans),
                placeholders or None,
                trials=study.trials,
                design=design and study.resolve_name(design),
                task=settings.task or raw.task,
                **settings.get_keywords("columns", "match"),
            )


def write_section(study: Study, fits: Fits, section: Section) -> None:
    settings, selected_fits = _get_settings(study), _collect_fits(study, fits, fits.fit_selected)

    @cache
    def get_first_level(design: str | None) -> FirstLevel:
        result = _run_first_level(study, selected_fits, design)
        _add_first_level(result, design, section)
        return result

    if selected_fits:
        models = join_words(
            f"{fits.select_model(p)}{format_context(fits.describe_subset(p))}" for p in fits.subsets
        )
        section.methods.append(
            f"Trial-wise signals came from {models}, at {settings.parameters} parameters. Unscored "
            "trials took the parameters of the reward trials, or of the only fit."
        )
    tests = settings.tests or [
        FmriTest(contrast=name) for name in get_first_level(settings.design).settings["contrasts"]
    ]
    for index, test in enumerate(tests, start=1):
        study.progress(f"Testing {test.title or test.contrast}", index / len(tests))
        result = get_first_level(test.design or settings.design)
        _add_test(
            study,
            result,
            test,
            f"{index}-{create_file_stems([test.contrast])[test.contrast]}",
            section,
        )
    if selected_fits and len(list(iterate_converged_subsets(fits, section))) < len(selected_fits):
        section.findings.clear()
    section.inputs = study.compute_checksums(filter(is_image, _list_inputs(study)))


def _add_first_level(result: FirstLevel, name: str | None, section: Section) -> None:
    design = result.settings["design"]
    section.cautions += result.notices
    for row in result.failures.to_dict("records"):
        section.is_complete = False
        section.cautions.append(f"Participant {row['participant']} is left out. {row['error']}")
    stem = Path(name).stem if name else ""
    label = f"The design {stem}".strip()
    section.add_figure(
        join_stem("design", stem), f"{label}, in the first person's first run.", result.plot_design
    )
    section.add_table(join_stem("contrasts", stem), f"{label}: its contrasts.", result.contrasts)
    section.add_file(join_stem("runs", stem), result.runs)
    events = join_words(
        event
        + f" (modulated by {join_words(spec['modulators'].values())})" * bool(spec["modulators"])
        + f" (adjusted for {join_words(spec['covariates'].values())})" * bool(spec["covariates"])
        + f" (with an impulse too, and effects at {spec['typical_rt']:g} s)"
        * bool(spec["typical_rt"])
        for event, spec in design["events"].items()
    )
    confounds = result.settings["confounds"]
    if confounds is None:
        confounds = ["motion"] * bool(result.runs["mean_fd"].notna().any())
    fwhm = result.runs["smoothing"].max()
    section.methods.append(
        f"{label} had regressors for {events or 'each type of event'}, convolved with the "
        f"canonical response {section.cite('suzuki')}; "
        + "the modulators' temporal derivatives; " * design["derivatives"]
        + (f"a {design['high_pass']:g} s high-pass filter; " if design["high_pass"] else "")
        + f"{'independent' if design['noise'] == 'ols' else 'voxelwise AR(1)'} noise; and "
        + (f"the confounds {join_words(confounds)}." if confounds else "no confounds.")
        + f" Scans were smoothed by {fwhm:g} mm FWHM." * bool(fwhm)
    )
    if result.runs["mean_fd"].notna().any():
        section.methods.append(
            f"Runs with a mean framewise displacement above {result.settings['max_motion']:g} mm "
            "were excluded."
        )


def _add_test(
    study: Study, first_level: FirstLevel, test: FmriTest, stem: str, section: Section
) -> None:
    settings, table, subject = (
        _get_settings(study),
        images.tabulate_participants(study),
        test.title or test.contrast,
    )
    directory, selection = study.results_directory / "fmri", images.build_selection(test)
    sample = study.trials.select(
        **{n: x for n, x in test.select.items() if n.casefold() != "session"}
    )
    is_grouped = study.group is not None and sample.get_groups(study.group).nunique() > 1
    groups = f"`{study.group}`" if is_grouped else None
    has_reference = is_grouped and study.reference in set(sample.get_groups(str(study.group)))
    reference = test.reference or (study.reference if has_reference else None)
    common_options: dict[str, Any] = images.get_voxelwise_options(study, settings) | {
        "contrast": test.contrast,
        "select": selection,
        **test.get_keywords("adjust", "equal_variances"),
    }

    average = tw.voxelwise(
        first_level, table, formula=groups, test="mean", tail=test.tail or "both", **common_options
    )
    maps.add_map(average, directory, stem, subject, section)
    caption = f"{subject[0].upper()}{subject[1:]}" if test.title else f"The contrast {subject}"
    weights = ", with the groups weighted equally" * is_grouped
    section.add_figure(stem, f"{caption}{weights}.", average.get_figure_factories()["glass_brain"])
    if formula := test.formula or groups:
        effect = tw.voxelwise(
            first_level, table, formula=formula, reference=reference or (), **common_options
        )
        tested = f"the effect of {join_words(effect.settings['tested'])} on {subject}"
        maps.add_map(effect, directory, f"{stem}-effect", tested, section)
        if (effect.clusters["p_fwe"] <= ALPHA).any():
            section.add_figure(
                f"{stem}-effect", f"T{tested[1:]}.", effect.get_figure_factories()["glass_brain"]
            )
    has_peaks = test.regions is None and (average.clusters["p_fwe"] <= ALPHA).any()
    if test.regions or has_peaks:
        regions = tw.regions(
            first_level,
            table,
            areas=images.resolve_regions(study, test),
            peaks=average if has_peaks else None,
            by=study.group,
            reference=reference,
            formula=test.formula or (groups if test.equal_variances else None),
            equal_variances=test.equal_variances and bool(formula),
            **test.get_keywords("hemispheres", "subgroup", "adjust"),
            **{
                key: common_options[key]
                for key in ("radius", "atlas", "contrast", "select", "confirm")
            },
        )
        maps.add_regions(regions, test, stem, subject, section)
        source = "the average map's significant peaks" if has_peaks else "what the study file names"
        section.methods.append(
            f"Regions were {source}, with spheres of {settings.radius:g} mm, and were tested with "
            f"both native and z-normalised modulators {section.cite('lebreton')}."
        )
