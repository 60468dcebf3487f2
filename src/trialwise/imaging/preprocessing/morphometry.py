"""Voxel-based morphometry: from T1 images to modulated grey-matter maps in MNI space."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import takewhile
from pathlib import Path
from typing import ClassVar

import numpy as np
import pandas as pd

from trialwise.core.arrays import Singles
from trialwise.core.errors import DataError, TrialwiseError, format_list
from trialwise.data.files import parse_entities
from trialwise.execution.batches import Resources
from trialwise.execution.threads import Progress, ignore_progress
from trialwise.imaging.batches import Job, JobResult, compute_checksums, run_jobs
from trialwise.imaging.bids_entities import RunName
from trialwise.imaging.files import (
    ImageFile,
    PathLike,
    Paths,
    compute_fingerprint,
    expand_paths,
    find_images,
    get_image_stem,
    shorten_paths,
    write_image,
)
from trialwise.imaging.listed_maps import GREY_MASK, MEAN_GREY, MORPHOMETRY
from trialwise.imaging.preprocessing import quality
from trialwise.imaging.preprocessing.environment import ensure_environment
from trialwise.imaging.preprocessing.external_tools import get_tool_versions, open_tool_runner
from trialwise.imaging.preprocessing.normalisation import T1Image, normalise_t1
from trialwise.imaging.preprocessing.segmentation import TISSUES, segment_tissues
from trialwise.imaging.scans import filter_by_entities
from trialwise.imaging.smoothing import smooth_volume
from trialwise.imaging.template import SPACE, load_mni_template
from trialwise.options.base import document_options
from trialwise.options.preprocessing import MorphometryOptions
from trialwise.storage.checkpoints import compute_cache_key
from trialwise.storage.listing import find_paths
from trialwise.storage.manifest import remove_managed_files
from trialwise.storage.results import Results
from trialwise.storage.staging import stage_files
from trialwise.storage.writers import create_file_stems

_GREY_MASK_THRESHOLD = 0.1  # voxels whose mean value exceeds this are analysed
_MAX_VOLUME_ERROR = 0.02  # relative change in grey-matter volume from warping
_GREY_FRACTION_RANGE = (0.25, 0.7)  # plausible fractions of the intracranial volume


@dataclass(frozen=True, eq=False, repr=False)
class Morphometry(Results):
    """volumes  each image that passed: its volumes in ml, and its maps within `folder`
    quality  every image's scores, and why it failed or is an outlier, if so
    """

    NAME: ClassVar = MORPHOMETRY
    SHOWN: ClassVar = ("volumes",)
    FIGURES: ClassVar = ()

    volumes: pd.DataFrame
    quality: pd.DataFrame
    folder: Path
    mean: Singles

    def __fspath__(self) -> str:
        return str(self.folder)

    def format_heading(self) -> str:
        return f"{len(self.volumes)} of {len(self.quality)} images passed. See {quality.PAGE}."

    def format_for_display(self, table: pd.DataFrame) -> pd.DataFrame:
        return table.filter(regex="^image$|_ml$").round(1)

    def get_extra_file_writers(self) -> dict[str, Callable[[Path], object]]:
        grid = load_mni_template().grid
        return {
            MEAN_GREY: partial(write_image, grid, self.mean),
            GREY_MASK: partial(write_image, grid, self.mean > _GREY_MASK_THRESHOLD),
            quality.PAGE: partial(
                quality.write_quality_page, "Morphometry", self.quality, self.folder
            ),
        }


@document_options(MorphometryOptions)
def morphometry(
    images: Paths,
    *,
    out: PathLike,
    smoothing: float = MorphometryOptions.smoothing,
    entities: Mapping[str, str] | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Progress = ignore_progress,
) -> Morphometry:
    """Segment and normalise T1 images, and write their maps in `out`. A repeated call resumes.

    `images` is files, a directory or a glob; or a BIDS directory.
    """
    out = Path(out).expanduser()
    Morphometry.require_output_directory(out)
    MorphometryOptions.validate_arguments(locals())
    paths, missing_ids = find_t1_images(images, entities or {})
    if out.resolve() in {path.parent.resolve() for path in paths}:
        raise TrialwiseError(
            f"The output directory contains input images. Use another, such as {out / MORPHOMETRY}."
        )
    names, short_names = _format_image_names(paths), shorten_paths(paths)
    stems = create_file_stems(
        short_names,
        shorten=lambda name: name.removesuffix(Path(name).name) + get_image_stem(Path(name)),
    )
    directories = [out.absolute() / stems[name] for name in short_names]
    jobs = [
        Job(
            compute_cache_key(
                MORPHOMETRY,
                get_tool_versions(),
                compute_fingerprint(path),
                directory.name,
                smoothing,
            ),
            (path, directory),
            [path],
        )
        for path, directory in zip(paths, directories, strict=True)
    ]
    ensure_environment()  # fail before any output is modified
    resources = Resources(out, workers, scheduler, progress)
    job_results = run_jobs(
        MORPHOMETRY, partial(_process_t1, smoothing), jobs, resources, "Segmenting"
    )
    if all("error" in job_result for job_result in job_results):
        raise DataError(f"No image passed. {names[0]}: {job_results[0]['error']}")
    for directory, job_result in zip(directories, job_results, strict=True):
        if "error" in job_result:
            remove_managed_files(directory)

    table = pd.DataFrame(job_results).assign(image=names)
    labels = _tabulate_entities(paths)
    table = table.join(labels).dropna(axis=1, how="all")
    passed = table[table["files"].notna()]
    mean = reduce(np.add, (ImageFile.open(out / name).read_volume() for name in passed["smoothed"]))
    mean /= len(passed)
    table["like_the_mean"] = passed["smoothed"].map(
        lambda name: _correlate_with_mean(out / name, mean)
    )
    table["grey_share"] = table["grey_matter_ml"] / table["intracranial_ml"]
    table["outlier"] = quality.find_outliers(
        table, ["fit", "like_the_mean"], ["grey_share", "intracranial_ml"]
    )
    volume_columns = [f"{name}_ml" for name in (*TISSUES[1:], TISSUES[0], "intracranial")]
    score_columns = ["affine_fit", "fit", "route", "grey_kept", "grey_share", "like_the_mean"]
    quality_table = table.reindex(columns=["image", "error", "outlier", *score_columns, "pictures"])
    results = Morphometry(
        settings={"space": SPACE, "smoothing": smoothing, "programs": get_tool_versions()},
        notices=(
            *quality.collect_notices(quality_table, paths),
            *[f"There is no T1 for {format_list(missing_ids)}."] * bool(missing_ids),
        ),
        volumes=passed.filter(
            ["image", *labels, *volume_columns, "modulated", "smoothed"]
        ).reset_index(drop=True),
        quality=quality_table,
        folder=out,
        mean=mean,
    )
    results.save(out)
    return results


def find_t1_images(images: Paths, entities: Mapping[str, str]) -> tuple[list[Path], list[str]]:
    """The T1 paths, and the IDs of participants in a BIDS directory who have none."""
    input_paths = expand_paths(images)
    bids_paths = (
        sorted(find_paths(input_paths[0], "sub-*/**/anat/sub-*_T1w.nii*"))
        if len(input_paths) == 1
        else []
    )
    paths = filter_by_entities(bids_paths or find_images(input_paths), entities)
    participant_ids = {
        f.name for f in find_paths(input_paths[0], "sub-*") if bids_paths and f.is_dir()
    }
    missing_ids = participant_ids - {RunName.from_path(path).participant for path in paths}
    return list(dict.fromkeys(path.absolute() for path in paths)), sorted(missing_ids)


def _format_image_names(paths: Sequence[Path]) -> list[str]:
    """Include parent directories, which may identify participants, unless all names have sub-."""
    if all("sub" in parse_entities(path) for path in paths):
        return shorten_paths(paths)
    levels = zip(*(path.parent.parts for path in paths), strict=False)
    common_depth = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    return ["/".join(path.parts[common_depth:]) for path in paths]


def _tabulate_entities(paths: Sequence[Path]) -> pd.DataFrame:
    """Each image's participant, and the BIDS entities that distinguish their images."""
    names = pd.DataFrame(map(RunName.from_path, paths)).replace("", None)
    variants = pd.DataFrame(map(parse_entities, paths)).filter(["acq", "ce", "rec"])
    return names.join(variants)


def _correlate_with_mean(file: Path, mean: Singles) -> float:
    mask = mean > _GREY_MASK_THRESHOLD
    return float(np.corrcoef(ImageFile.open(file).read_volume()[mask], mean[mask])[0, 1])


def _process_t1(smoothing: float, item: Sequence[Path]) -> JobResult:
    (path, directory), template = item, load_mni_template()
    t1 = T1Image.read(path)
    with open_tool_runner() as runner:
        normalised = normalise_t1(t1, runner)
        tissues = segment_tissues(t1, normalised, runner)
    volumes, warp = tissues.compute_volumes(), normalised.warp
    modulated = (
        warp.resample_to_template(np.pad(tissues.probabilities[1], 4), tissues.grid.pad(4))
        * warp.compute_jacobian_determinant()
    )
    retained_fraction = (
        modulated.sum(dtype=float) * template.grid.voxel_mm3 / 1000 / volumes["grey_matter_ml"]
    )
    grey_fraction = volumes["grey_matter_ml"] / volumes["intracranial_ml"]
    if not (
        abs(retained_fraction - 1) <= _MAX_VOLUME_ERROR
        and _GREY_FRACTION_RANGE[0] < grey_fraction < _GREY_FRACTION_RANGE[1]
    ):
        raise DataError(
            f"The segmentation failed: {grey_fraction:.0%} of the intracranial volume is grey "
            f"matter, and warping preserved {retained_fraction:.0%} of that."
        )

    files = {kind: f"{directory.name}_{kind}_grey.nii.gz" for kind in ("modulated", "smoothed")}
    labels = ((tissues.probabilities.argmax(axis=0) + 1) * tissues.intracranial_mask).astype(
        np.uint8
    )
    with stage_files(directory, superseding_glob="*") as staging_directory:
        write_image(template.grid, modulated, staging_directory / files["modulated"])
        write_image(
            template.grid,
            smooth_volume(modulated, template.grid, smoothing),
            staging_directory / files["smoothed"],
        )
        native_grid = t1.file.grid
        write_image(
            native_grid,
            tissues.grid.resample_nearest(labels, native_grid),
            staging_directory / f"{directory.name}_native_tissues.nii.gz",
        )
        quality.draw_overlay(
            warp.resample_to_template(normalised.corrected, normalised.grid),
            staging_directory / "t1.png",
        )
        quality.draw_overlay(modulated, staging_directory / "grey.png", outlines=False)
        checksums = compute_checksums(staging_directory, directory.name)
    maps = {kind: f"{directory.name}/{name}" for kind, name in files.items()}
    figure_paths = f"{directory.name}/t1.png {directory.name}/grey.png"
    return (
        volumes
        | normalised.quality
        | maps
        | {"grey_kept": retained_fraction, "pictures": figure_paths, "files": checksums}
    )
