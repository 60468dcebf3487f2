"""Preprocesses raw fMRI runs into MNI space."""

from pathlib import Path

import pandas as pd

import trialwise as tw
from trialwise.imaging.files import find_images, is_image
from trialwise.imaging.scans import find_scans
from trialwise.report.formatting import format_number, join_words
from trialwise.report.section import Section
from trialwise.study.fits import Fits
from trialwise.study.inputs import Study
from trialwise.study.parts import images
from trialwise.study.schema import Preprocessing

OUTPUT_DIRECTORY = "preprocessed"


def _get_settings(study: Study) -> Preprocessing:
    assert study.file.preprocessing is not None
    return study.file.preprocessing


def list_inputs(study: Study) -> list[Path]:
    settings = _get_settings(study)
    return images.find_input_files(
        study, study.resolve_paths([*settings.scans, *(settings.t1 or ())])
    )


def list_dependencies(study: Study) -> list[object]:
    return images.stat_files(list_inputs(study))


def check_settings(study: Study, fits: Fits) -> None:

    settings = _get_settings(study)
    find_scans(
        study.resolve_paths(settings.scans), {"task": settings.task, **settings.entities}, raw=True
    )
    if settings.t1:
        find_images(study.resolve_paths(settings.t1))


def add_quality(table: pd.DataFrame, noun: str, directory: str, section: Section) -> None:
    passed = table["error"].isna()
    section.is_complete &= bool(passed.all())
    section.findings.append(f"{passed.sum()} of {len(table)} {noun} passed quality control.")
    displayed = table.drop(columns=["pictures", "route", "variant"], errors="ignore")
    caption = f"Quality scores. Look at every overlay in results/{directory}/quality.html."
    section.add_table("quality", caption, displayed)


def describe_versions(versions: dict[str, str]) -> str:
    text = join_words(f"{name} {version}" for name, version in versions.items())
    return f"The versions were {text}."


def write_section(study: Study, fits: Fits, section: Section) -> None:
    settings = _get_settings(study)
    result = tw.preprocess(
        study.resolve_paths(settings.scans),
        out=study.results_directory / OUTPUT_DIRECTORY,
        t1=settings.t1 and study.resolve_paths(settings.t1),
        scheduler=study.scheduler,
        **settings.get_keywords("smoothing", "resolution", "tr", "slice_order", "task", "entities"),
        **study.execution_options,
    )
    section.inputs = study.compute_checksums(filter(is_image, list_inputs(study)))
    section.cautions += result.notices
    add_quality(result.quality, "runs", OUTPUT_DIRECTORY, section)
    mean_fd = result.quality["mean_fd"]
    section.findings.append(
        f"A run's mean framewise displacement had a median of "
        f"{format_number(mean_fd.median())} mm, and was at most {format_number(mean_fd.max())} mm."
    )
    timing = "corrected for slice timing where that was known, " * (settings.slice_order != "none")
    section.methods.append(
        f"Runs were {timing}realigned to their first volume and registered to the T1 by niimath "
        f"{section.cite('niimath')}, and normalised to {result.settings['space']} by SyN "
        f"{section.cite('ants')}. They were resampled once, to {settings.resolution:g} mm, and "
        f"smoothed by {settings.smoothing:g} mm FWHM. There was no field-map correction."
    )
    section.methods.append(describe_versions(result.settings["programs"]))
