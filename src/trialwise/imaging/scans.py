"""Finds functional scans in a BIDS directory, by path, or from a run table."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from trialwise.core.errors import DataError, format_list, format_unknown
from trialwise.core.option_syntax import format_option
from trialwise.data.files import compute_natural_key, parse_entities
from trialwise.data.formats import READERS
from trialwise.data.participants import read_unchecked_table
from trialwise.data.raw_table import format_cell, normalize_name
from trialwise.imaging.bids_entities import RunName, sort_by_run
from trialwise.imaging.files import Paths, expand_paths, find_images, get_image_stem, is_image
from trialwise.imaging.listed_maps import PREPROCESS, is_output_directory
from trialwise.imaging.metadata import Scan, read_json
from trialwise.storage.listing import find_paths
from trialwise.storage.results import read_settings

_FILE_COLUMNS = ("image", "events", "motion", "mask", "t1")


def find_dataset_roots(path: Path) -> Iterator[Path]:
    """The roots of the BIDS datasets that `path` is in or derives from, the nearest first."""
    for directory in path.absolute().parents[:7]:
        if directory.name.startswith("sub-") or directory.name == "derivatives":
            yield directory.parent
            if (file := directory.parent / "dataset_description.json").is_file():
                links = read_json(file).get("DatasetLinks")
                if isinstance(links, dict) and isinstance(links.get("raw"), str):
                    yield (directory.parent.resolve() / links["raw"]).resolve()


def find_scans(
    source: Paths, entity_filters: Mapping[str, str | None], *, raw: bool = False
) -> list[Scan]:
    """Find scans in a BIDS or fMRIPrep directory, image paths, or a table with one row per run.

    `entity_filters` selects by BIDS entities, such as task and space.
    """
    source_paths = expand_paths(source)
    if len(source_paths) == 1 and source_paths[0].suffix.lower() in READERS:
        scans = _read_run_table(source_paths[0])
    else:
        dataset_files = (
            _find_dataset_scans(source_paths[0], raw=raw)
            if len(source_paths) == 1 and source_paths[0].is_dir()
            else []
        )
        paths = dataset_files or [
            p
            for p in find_images(source_paths)
            if not get_image_stem(p).endswith(("mask", "boldref", "sbref", "T1w"))
        ]
        if (
            dataset_files
            and not raw
            and is_output_directory(root := next(find_dataset_roots(dataset_files[0])), PREPROCESS)
        ):
            read_settings(root, PREPROCESS)  # runs.csv lists only the runs that passed
            scans = _read_run_table(root / "runs.csv", entity_filters)
        else:
            paths = sort_by_run(filter_by_entities(paths, entity_filters))
            scans = [Scan(RunName.from_path(path), path, {}) for path in paths]
    scan_by_name: dict[RunName, Scan] = {}
    for scan in scans:
        if (duplicate := scan_by_name.setdefault(scan.name, scan)) is not scan:
            first, other = parse_entities(duplicate.path), parse_entities(scan.path)
            differing = [key for key in first | other if first.get(key) != other.get(key)]
            example = {key: first.get(key, "none") for key in differing[:1]}
            hint = (
                f"Choose one, as in {format_option('entities', example)}."
                if differing
                else "Name them as in sub-01_run-1_bold.nii, or list them in a table with the "
                "columns participant, run and image."
            )
            raise DataError(f"{duplicate.path} and {scan.path} are both {scan.name}. {hint}")
    return scans


def _find_dataset_scans(directory: Path, *, raw: bool) -> list[Path]:
    def find_bold_files(root: Path) -> list[Path]:
        files = (p for p in find_paths(root, "sub-*/**/func/sub-*_bold.nii*") if is_image(p))
        return sorted(files, key=lambda path: compute_natural_key(str(path)))

    if raw:
        return find_bold_files(directory)
    roots = [
        directory,
        directory / "derivatives",
        *sorted(find_paths(directory, "derivatives/*")),
        *find_paths(directory, "fmriprep"),
    ]
    preprocessed = {
        root: [p for p in find_bold_files(root) if parse_entities(p).get("desc") == "preproc"]
        for root in roots
    }
    if len(preprocessed_roots := [root for root in roots if preprocessed[root]]) > 1:
        raise DataError(
            f"There are preprocessed scans in {format_list(preprocessed_roots)}. Name one of these."
        )
    if preprocessed_roots:
        return preprocessed[preprocessed_roots[0]]
    dataset_files = find_bold_files(directory)
    if dataset_files and not (
        dataset_files := [
            path for path in dataset_files if {"desc", "space"} & parse_entities(path).keys()
        ]
    ):
        raise DataError(
            f"{directory} holds only raw scans by BIDS names. Run `trialwise preprocess`, or "
            "name the preprocessed files, as in 'sub-*/func/swr*.nii'."
        )
    return dataset_files


def filter_by_entities(
    paths: Sequence[Path], entity_filters: Mapping[str, str | None]
) -> list[Path]:
    """The value "none" selects names without the entity. Phase images require a `part` filter."""
    filters = {key: value for key, value in entity_filters.items() if value is not None}
    spaces = {parse_entities(path).get("space", "") for path in paths}
    if len(mni_spaces := [space for space in spaces if space.startswith("MNI")]) == 1:
        filters.setdefault("space", mni_spaces[0])
    selected = [
        p for p in paths if "part" in filters or parse_entities(p).get("part", "mag") == "mag"
    ]
    for key, value in filters.items():
        available = sorted({parse_entities(path).get(key, "") for path in selected} - {""})
        if not (
            selected := [
                path for path in selected if parse_entities(path).get(key, "none") == value
            ]
        ):
            raise DataError(format_unknown(key, value, available))
    for key in ("task", "space"):
        if len(values := sorted({parse_entities(path).get(key, "none") for path in selected})) > 1:
            raise DataError(
                f"The scans are of several {key}s: {format_list(values)}. Set {format_option(key)}."
            )
    if not selected:
        raise DataError("The files are all masks or phase images. Specify the BOLD scans.")
    return selected


def find_listed_files(file: Path) -> list[Path]:
    """The paths listed in `file`. Empty unless it is a run table."""
    if file.suffix.lower() not in READERS:
        return []
    table = read_unchecked_table(file, names=["image", "run"]).rename(columns=normalize_name)
    is_run_table = "image" in table and table["image"].astype("str").map(is_image).all()
    return (
        [p for s in _read_run_table(file) for p in (s.path, *s.listed_paths.values())]
        if is_run_table
        else []
    )


def _read_run_table(
    file: Path, entity_filters: Mapping[str, str | None] | None = None
) -> list[Scan]:
    table = read_unchecked_table(file, names=["image", "run"]).rename(columns=normalize_name)
    if entity_filters is not None:
        selected = filter_by_entities([Path(name) for name in table["image"]], entity_filters)
        table = table[table["image"].map(Path).isin(selected)].dropna(axis=1, how="all")
    if not {"participant", "image"} <= set(table) or table.filter(["image", "events"]).isna().any(
        axis=None
    ):
        raise DataError(
            f"{file} needs columns participant and image. They, and any events, must be filled in."
        )
    scans = []
    for row in table.to_dict("records"):
        cells = {str(name): format_cell(value) for name, value in row.items() if value == value}
        files = {
            name: file.parent / cells[name].replace("\\", "/")
            for name in cells
            if name in _FILE_COLUMNS
        }
        labels = (cells.get(part, "") for part in ("participant", "session", "run"))
        name = RunName(*labels)._replace(direction=RunName.from_path(files["image"]).direction)
        for column, path in files.items():
            if not name.is_compatible_with(RunName(RunName.from_path(path).participant)):
                raise DataError(
                    f"{file} lists {cells[column]} under participant {name.participant}."
                )
        if missing := [path for path in files.values() if not path.is_file()]:
            raise DataError(f"{file} names {missing[0]}, which does not exist.")
        scans.append(Scan(name, files.pop("image"), files))
    return scans
