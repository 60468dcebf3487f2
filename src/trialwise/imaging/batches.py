"""Runs one job per participant or image, in parallel, with checkpoints and error isolation."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from trialwise.core.errors import DataError, strip_directories
from trialwise.execution.batches import Batch, Resources, run_batches
from trialwise.execution.threads import limit_blas_threads
from trialwise.storage.listing import list_directory
from trialwise.storage.locks import lock_directory
from trialwise.storage.manifest import compute_checksum, verify_checksums
from trialwise.storage.results import get_unfinished_marker
from trialwise.storage.scratch import remove_abandoned_private_scratch, remove_abandoned_scratch
from trialwise.storage.staging import STAGING_PREFIX
from trialwise.storage.termination import unwind_on_termination

JobResult = dict[str, Any]
"""JSON-serializable: an `error`, or `files` with the checksum of each output file.
Each entry of `runs`, if present, can also have an `error`."""


class Job(NamedTuple):
    key: str  # hash of all inputs of the result
    item: Any
    inputs: Sequence[Path | None]


def compute_checksums(scratch_directory: Path, destination: str) -> dict[str, str]:
    """Checksums of staged files, keyed by their final path under the relative `destination`."""
    return {
        f"{destination}/{file.name}": compute_checksum(file)
        for file in list_directory(scratch_directory)
    }


def run_jobs(
    name: str,
    function: Callable[[Any], JobResult],
    jobs: Sequence[Job],
    resources: Resources,
    activity: str,
) -> list[JobResult]:
    """Run `jobs`, reusing each checkpoint unless the job failed or its files have changed.

    Downstream analyses reject the directory until the results called `name` are saved.
    """
    output_directory = Path(resources.output_directory or "")

    def generate_batches() -> Iterator[Batch]:
        return ((None, {job.key: job}) for job in jobs)

    def is_cache_valid(result: Mapping[str, Any]) -> bool:
        failed = any("error" in record for record in [result, *result.get("runs", [])])
        return not failed and verify_checksums(output_directory, result["files"])

    run_batch = partial(_run_catching_data_errors, function)
    with (
        unwind_on_termination(),
        lock_directory(output_directory),
        _remove_worker_scratch(output_directory),
    ):
        get_unfinished_marker(output_directory, name).touch()
        with run_batches(
            run_batch, generate_batches, resources, activity, is_valid=is_cache_valid
        ) as checkpoints:
            return [checkpoints[job.key] for job in jobs]


@contextmanager
def _remove_worker_scratch(output_directory: Path) -> Iterator[None]:
    """On entry for a killed earlier run, and on exit since a stopped pool kills its workers."""

    def remove_scratch() -> None:
        remove_abandoned_private_scratch()
        remove_abandoned_scratch(output_directory, f"**/{STAGING_PREFIX}")

    remove_scratch()
    try:
        yield
    finally:
        remove_scratch()


@limit_blas_threads()
def _run_catching_data_errors(
    function: Callable[[Any], JobResult], _: None, jobs: Sequence[Job]
) -> list[JobResult]:
    (job,) = jobs
    try:
        return [function(job.item)]
    except DataError as error:
        return [{"error": strip_directories(str(error), job.inputs)}]
