"""Preprocesses a study's functional runs, into BIDS derivatives that the first level reads."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import pandas as pd

from trialwise.core.errors import DataError, TrialwiseError, format_list, strip_directories
from trialwise.core.option_syntax import format_option
from trialwise.execution.batches import Resources
from trialwise.execution.threads import Progress, ignore_progress
from trialwise.imaging.batches import Job, JobResult, compute_checksums, run_jobs
from trialwise.imaging.files import (
    PathLike,
    Paths,
    compute_fingerprint,
    find_images,
    shorten_paths,
    write_image,
)
from trialwise.imaging.listed_maps import PREPROCESS
from trialwise.imaging.metadata import Scan
from trialwise.imaging.preprocessing import derivatives, quality
from trialwise.imaging.preprocessing.acquisition import read_acquisition, select_t1
from trialwise.imaging.preprocessing.environment import ensure_environment
from trialwise.imaging.preprocessing.external_tools import (
    ExternalToolRunner,
    get_tool_versions,
    open_tool_runner,
)
from trialwise.imaging.preprocessing.functional import (
    Acquisition,
    resample_to_mni,
    write_smoothed_run,
)
from trialwise.imaging.preprocessing.normalisation import NormalisedT1, T1Image, normalise_t1
from trialwise.imaging.scans import find_scans
from trialwise.imaging.template import SPACE, create_mni_grid, load_mni_template
from trialwise.options.base import document_options
from trialwise.options.preprocessing import PreprocessingOptions
from trialwise.storage.checkpoints import compute_cache_key
from trialwise.storage.manifest import remove_managed_files
from trialwise.storage.results import Results
from trialwise.storage.staging import stage_files
from trialwise.storage.writers import serialize_json, write_table

_QUALITY_COLUMNS = ["fit", "route", "coregistration", "mean_fd", "most_fd", "brain_covered"]


@dataclass(frozen=True, eq=False, repr=False)
class Preprocessed(Results):
    """quality  every run's scores and motion, and why it failed or is an outlier, if so
    runs     those that passed, as a table of runs. The first level reads only these
    """

    NAME: ClassVar = PREPROCESS
    SHOWN: ClassVar = ("quality",)
    FIGURES: ClassVar = ()

    quality: pd.DataFrame
    runs: pd.DataFrame
    folder: Path
    description: dict[str, Any]

    def __fspath__(self) -> str:
        return str(self.folder)

    def format_heading(self) -> str:
        passed = self.quality["error"].isna().sum()
        return f"{passed} of {len(self.quality)} runs passed. See {quality.PAGE}."

    def format_for_display(self, table: pd.DataFrame) -> pd.DataFrame:
        return table.drop(columns=["t1", "variant", "error", "outlier", "route", "pictures"])

    def get_extra_file_writers(self) -> dict[str, Callable[[Path], object]]:
        return {
            quality.PAGE: partial(
                quality.write_quality_page, "Preprocessing", self.quality, self.folder
            ),
            "dataset_description.json": lambda path: path.write_text(
                serialize_json(self.description)
            ),
        }


class _Run(NamedTuple):
    acquisition: Acquisition
    relative_directory: str  # relative to the output directory
    stem: str


@document_options(PreprocessingOptions)
def preprocess(
    scans: Paths,
    *,
    out: PathLike,
    t1: Paths | None = None,
    smoothing: float = PreprocessingOptions.smoothing,
    resolution: float = PreprocessingOptions.resolution,
    tr: float | None = None,
    slice_order: str | None = None,
    task: str | None = None,
    entities: dict[str, str] | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Progress = ignore_progress,
) -> Preprocessed:
    """Correct slice timing and motion, normalise and smooth. A repeated call resumes.

    `scans` is a BIDS directory, named 4D images, or a table of runs. The results are written to
    `out`. The first level does not smooth them again.
    """
    out = Path(out).expanduser()
    Preprocessed.require_output_directory(out)
    PreprocessingOptions.validate_arguments(locals())
    input_scans = find_scans(scans, {"task": task, **(entities or {})}, raw=True)
    description = derivatives.build_dataset_description(input_scans[0], out)
    t1_paths, runs, rows = [] if t1 is None else find_images(t1), {}, dict[Scan, JobResult]()
    scans_by_t1: dict[Path, list[Scan]] = {}
    for scan in input_scans:
        try:
            runs[scan] = _Run(
                read_acquisition(scan, tr, slice_order), *derivatives.get_output_location(scan)
            )
            scans_by_t1.setdefault(select_t1(scan, t1_paths).absolute(), []).append(scan)
        except TrialwiseError as error:
            rows[scan] = {"error": strip_directories(str(error), [scan.path])}
    for t1_scans in scans_by_t1.values():
        if len(participant_ids := {scan.name.participant for scan in t1_scans}) > 1:
            raise DataError(
                f"One T1 matches {format_list(sorted(participant_ids))}. Put sub-ID in its name."
            )

    def create_job(t1_path: Path, t1_scans: Sequence[Scan]) -> Job:
        inputs = [t1_path, *(scan.path for scan in t1_scans)]
        run_metadata = [
            [asdict(runs[s].acquisition) | {"path": ""}, runs[s].stem] for s in t1_scans
        ]
        key = compute_cache_key(
            Preprocessed.NAME,
            get_tool_versions(),
            [*map(compute_fingerprint, inputs)],
            run_metadata,
            smoothing,
            resolution,
        )
        return Job(key, (t1_path, [runs[scan] for scan in t1_scans]), inputs)

    worker = partial(_preprocess_participant, out.absolute(), smoothing, resolution)
    jobs = [create_job(t1_path, t1_scans) for t1_path, t1_scans in scans_by_t1.items()]
    if jobs:
        ensure_environment()  # fail before any output is modified
    job_results = (
        run_jobs(
            PREPROCESS, worker, jobs, Resources(out, workers, scheduler, progress), "Preprocessing"
        )
        if jobs
        else []
    )
    for (t1_path, t1_scans), job_result in zip(scans_by_t1.items(), job_results, strict=True):
        for scan, row in zip(
            t1_scans, job_result.get("runs", [job_result] * len(t1_scans)), strict=True
        ):
            rows[scan] = row | {"t1": t1_path.name}
    names = shorten_paths([scan.path for scan in input_scans])
    if all("error" in row for row in rows.values()):
        raise DataError(f"No run passed. {names[0]}: {rows[input_scans[0]]['error']}")
    for scan in (scan for scan in input_scans if "error" in rows[scan]):
        relative_directory, stem = derivatives.get_output_location(scan)
        # Remove the run's space- and desc- files.
        remove_managed_files(out / relative_directory, f"{stem}_[sd][pe][as]c*")

    table = pd.DataFrame([rows[scan] for scan in input_scans])
    table = table.assign(
        image=names,
        variant=[derivatives.get_variant(scan) for scan in input_scans],
        outlier=quality.find_outliers(table, ["fit", "coregistration"], ["mean_fd"]),
    ).reindex(columns=["image", "t1", "variant", "error", "outlier", *_QUALITY_COLUMNS, "pictures"])
    notices = quality.collect_notices(table, [scan.path for scan in input_scans])
    passed_runs = derivatives.build_run_table(
        [s for s in input_scans if "error" not in rows[s]], out
    )
    variants = set(table["variant"])
    table = derivatives.merge_saved_variants(table, out / "quality.csv", variants)
    passed_runs = derivatives.merge_saved_variants(passed_runs, out / "runs.csv", variants)
    notices += derivatives.describe_unlisted_runs(passed_runs, out)
    uncorrected = [
        s.path.name for s, run in runs.items() if not run.acquisition.is_output_corrected
    ]
    if uncorrected and slice_order != "none":
        notices.append(
            f"Slice timing is not corrected in {format_list(uncorrected, 3)}. "
            f"See {format_option('slice_order')}."
        )
    settings = {
        "space": SPACE,
        "smoothing": smoothing,
        "resolution": resolution,
        "programs": get_tool_versions(),
    }
    results = Preprocessed(settings, tuple(notices), table, passed_runs, out, description)
    results.save(out)
    return results


def _preprocess_participant(
    out: Path, smoothing: float, resolution: float, item: tuple[Path, Sequence[_Run]]
) -> JobResult:
    t1, runs = item
    rows = []
    with open_tool_runner() as runner:
        try:
            normalised_t1 = normalise_t1(T1Image.read(t1), runner)
        except DataError as error:
            raise DataError(f"Its T1, {t1.name}, is unusable. {error}") from None
        for run in runs:
            try:
                rows.append(_preprocess_run(run, normalised_t1, runner, out, smoothing, resolution))
            except DataError as error:
                rows.append({"error": strip_directories(str(error), [run.acquisition.path])})
    return {"runs": rows, "files": {n: c for row in rows for n, c in row.pop("files", {}).items()}}


def _preprocess_run(
    run: _Run,
    normalised_t1: NormalisedT1,
    runner: ExternalToolRunner,
    out: Path,
    smoothing: float,
    resolution: float,
) -> JobResult:
    from trialwise.plots.imaging import plot_motion_parameters

    grid, acquisition = create_mni_grid(resolution), run.acquisition
    resampled = resample_to_mni(acquisition, normalised_t1, grid, runner)
    sidecar = {
        "RepetitionTime": acquisition.tr,
        "SkullStripped": False,
        "SmoothingFWHM": smoothing,
        "SliceTimingCorrected": acquisition.is_output_corrected,
    } | ({} if acquisition.start_time is None else {"StartTime": acquisition.start_time})
    figure_names = [f"{run.stem}_desc-{name}.png" for name in ("t1", "bold", "motion")]
    with stage_files(out / run.relative_directory) as staging_directory:
        name = f"{run.stem}_space-{SPACE}_desc"
        mask, confounds = write_smoothed_run(
            resampled, acquisition.tr, smoothing, staging_directory / f"{name}-preproc_bold.nii.gz"
        )
        (staging_directory / f"{name}-preproc_bold.json").write_text(serialize_json(sidecar))
        write_image(grid, mask, staging_directory / f"{name}-brain_mask.nii.gz")
        write_table(confounds, staging_directory / f"{run.stem}_desc-confounds_timeseries.tsv")
        quality.draw_overlay(
            normalised_t1.warp.resample_to_template(normalised_t1.corrected, normalised_t1.grid),
            staging_directory / figure_names[0],
        )
        quality.draw_overlay(resampled.reference, staging_directory / figure_names[1])
        plot_motion_parameters(confounds).savefig(staging_directory / figure_names[2])
        checksums = compute_checksums(staging_directory, run.relative_directory)
    displacement = confounds["framewise_displacement"]
    return normalised_t1.quality | {
        "route": f"{normalised_t1.quality['route']}; {resampled.coregistration.method}",
        "coregistration": resampled.coregistration.score,
        "mean_fd": displacement.mean(),
        "most_fd": displacement.max(),
        "brain_covered": min(
            1.0,
            mask.sum()
            * grid.voxel_mm3
            / (load_mni_template().brain.sum() * load_mni_template().grid.voxel_mm3),
        ),
        "pictures": " ".join(f"{run.relative_directory}/{name}" for name in figure_names),
        "files": checksums,
    }
