"""Participants, input files and validation shared by the imaging parts."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd

import trialwise as tw
from trialwise.core.errors import TrialwiseError, format_unknown
from trialwise.data.options import EVERY_COLUMN
from trialwise.data.raw_table import normalize_name
from trialwise.imaging.atlases import find_atlas_files, read_atlas
from trialwise.imaging.files import ImageFile, expand_paths, is_image
from trialwise.imaging.roi import VOON, normalize_areas
from trialwise.imaging.scans import find_dataset_roots, find_listed_files
from trialwise.inference.design.formulas import list_formula_columns
from trialwise.storage.listing import find_paths, list_directory
from trialwise.study.inputs import Study
from trialwise.study.schema import Maps, MapTest

IN_STUDY = "in_study"
_SIDECAR_SUFFIXES = (".json", ".tsv", ".txt", ".par", ".mat", ".hdr", ".img")


def tabulate_participants(study: Study) -> pd.DataFrame:
    """All participants who may have an image. `IN_STUDY` marks the study's sample."""
    unfiltered = study.all_trials.subset_of[0] if study.all_trials.subset_of else study.all_trials
    table = unfiltered.participants.reset_index()
    if study.participants_path and "participant" in (
        full_table := tw.read_table(study.participants_path, confirm="*")
    ):
        has_trials = (
            full_table["participant"].str.casefold().isin(table["participant"].str.casefold())
        )
        table = pd.concat([table, full_table[~has_trials]], ignore_index=True)
    if study.group:
        table[study.group] = table["participant"].map(study.trials.get_groups(study.group))
    return table.assign(
        **{IN_STUDY: table["participant"].isin(study.trials.participants.index) * 1}
    )


def find_input_files(study: Study, paths: Iterable[Path]) -> list[Path]:
    """Every file that an analysis of `paths` could read, including sidecars and listed runs."""
    files: list[Path] = []
    for path in expand_paths(list(paths)):
        if path.is_dir():
            for root in dict.fromkeys([path, *find_dataset_roots(path / "sub-any" / "any")]):
                contents = sorted(find_paths(root, "**/*" if root == path else "**/*events.tsv"))
                files += [f for f in contents if "/." not in f"/{f.relative_to(root).as_posix()}"]
        else:
            files += [path, *find_listed_files(path)]
    for directory in dict.fromkeys(file.parent for file in files):
        files += sorted(
            file for file in list_directory(directory) if file.suffix in _SIDECAR_SUFFIXES
        )
    inputs = (f for f in dict.fromkeys(files) if not f.is_relative_to(study.results_directory))
    return [f for f in inputs if f.is_file() and f.suffix not in (".html", ".sqlite")]


def stat_files(files: Iterable[Path]) -> list[object]:
    """Name, size and mtime. Hashing every scan would take as long as the analysis."""
    return [[f.name, (stat := f.stat()).st_size, stat.st_mtime_ns] for f in files]


def resolve_regions(study: Study, test: MapTest) -> dict[str, Any]:
    def resolve_region(region: Any) -> Any:
        if isinstance(region, list):
            return [resolve_region(component) for component in region]
        return study.resolve_name(region) if isinstance(region, str) else region

    return {name: resolve_region(region) for name, region in normalize_areas(test.regions).items()}


def list_region_files(study: Study, settings: Maps, tests: Iterable[MapTest]) -> list[Path]:
    regions = pd.Series(
        [a for test in tests for a in resolve_regions(study, test).values()], dtype=object
    )
    components = [*regions.explode().explode(), *map(str, _list_atlas_files(study, settings))]
    return [Path(name) for name in components if isinstance(name, str) and is_image(name)]


def _resolve_atlases(study: Study, settings: Maps) -> list[str]:
    """The atlas specifications, with paths resolved against the study directory."""

    def resolve_atlas(text: str) -> str:
        files = [text] if is_image(text) else map(str, find_atlas_files(text))
        return ",".join(map(str, study.resolve_paths(files))) or text

    return list(map(resolve_atlas, settings.atlas))


def _list_atlas_files(study: Study, settings: Maps) -> list[Path]:
    return [file for atlas in _resolve_atlases(study, settings) for file in find_atlas_files(atlas)]


def stat_atlas_files(study: Study, settings: Maps) -> list[object]:
    return stat_files(filter(Path.is_file, _list_atlas_files(study, settings)))


def check_tests(
    study: Study, settings: Maps, tests: Iterable[MapTest], extra_columns: Iterable[str] = ()
) -> None:
    """`extra_columns` are those that the images or the fit will add."""
    table = tabulate_participants(study)
    columns = [*table.columns, *extra_columns]
    atlases = list(map(read_atlas, _resolve_atlases(study, settings)))
    for file in list_region_files(study, settings, tests):
        ImageFile.open(file)
    for test in tests:
        extra = filter(None, [getattr(test, n, None) for n in ("subgroup", "with_and_without")])
        for name in (*list_formula_columns(test.formula), *test.select, *extra):
            if normalize_name(name) not in map(normalize_name, columns):
                raise TrialwiseError(format_unknown("column", name, columns))
        if selection := {
            n: x
            for n, x in test.select.items()
            if normalize_name(n) in map(normalize_name, study.trials.participants)
        }:
            study.trials.select(**selection)
        labels = (
            a
            for a in resolve_regions(study, test).values()
            if isinstance(a, str) and a[0].isalpha()
        )
        for label in (component.strip() for region in labels for component in region.split("+")):
            is_label = any(label == VOON or atlas.find_codes(label) for atlas in atlases)
            if not (is_label or is_image(label)):
                raise TrialwiseError(f"No atlas has the region '{label}'.")


def build_selection(test: MapTest, *required: str | None) -> dict[str, Any]:
    """Select the study's sample, without participants who lack a value that `test` requires."""
    complete = dict.fromkeys([*list_formula_columns(test.formula), *filter(None, required)], "*")
    return complete | test.select | {IN_STUDY: 1}


def get_voxelwise_options(study: Study, settings: Maps) -> dict[str, Any]:
    return settings.get_keywords("correction", "forming_p", "permutations", "radius") | {
        "atlas": _resolve_atlases(study, settings),
        "confirm": EVERY_COLUMN,  # the participants table was checked when the trials were read
        "seed": study.file.seed,
        "workers": study.workers,
    }
