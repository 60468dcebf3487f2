"""Runs the batches that are missing from a checkpoint store, and stores each result."""

import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

import cloudpickle

from trialwise.core.errors import TrialwiseError
from trialwise.execution.pools import Pool, open_cluster_pool, open_local_pool
from trialwise.execution.threads import Progress, ignore_progress
from trialwise.storage.checkpoints import (
    CheckpointStore,
    compute_source_digest,
    open_checkpoint_store,
)

BatchFunction = Callable[[Any, Sequence[Any]], list[Any]]
"""Maps a batch's shared argument and its items to one JSON-serializable result per item."""

Batch = tuple[Any, Mapping[str, Any]]
"""The shared argument, and the items by cache key."""

_REPORT_INTERVAL_SECONDS = 20


@dataclass(frozen=True)
class Resources:
    """output_directory  holds the checkpoints, so that the same call resumes
    workers           the core count (default: all)
    scheduler         the address of a Dask scheduler to use instead
    """

    output_directory: str | os.PathLike[str] | None = None
    workers: int | None = None
    scheduler: str | None = None
    progress: Progress = ignore_progress

    def open_pool(self, batch_count: int) -> AbstractContextManager[Pool]:
        if self.scheduler is None:
            return open_local_pool(self.workers, batch_count)
        return open_cluster_pool(self.scheduler, self.progress)


@contextmanager
def run_batches(
    work: BatchFunction,
    generate_batches: Callable[[], Iterable[Batch]],
    resources: Resources,
    activity: str,
    user_code: Iterable[object] = (),
    is_valid: Callable[[Any], bool] | None = None,
) -> Iterator[CheckpointStore]:
    """Yield a store with every result. `user_code` lists users' functions and classes in `work`.

    A stored result that fails `is_valid`, as when its files are deleted, is recomputed.
    """

    def generate_pending() -> Iterator[Batch]:
        for shared, items in generate_batches():
            if pending := {key: item for key, item in items.items() if key not in checkpoints}:
                yield shared, pending

    with open_checkpoint_store(
        None if resources.output_directory is None else Path(resources.output_directory)
    ) as checkpoints:
        if is_valid is not None:
            stored_keys = (
                key for _, items in generate_batches() for key in items if key in checkpoints
            )
            checkpoints.delete([key for key in stored_keys if not is_valid(checkpoints[key])])
        total_count = sum(len(items) for _, items in generate_batches())
        pending = sum(len(items) for _, items in generate_pending())
        if pending:
            reporter = _ProgressReporter(activity, total_count, pending, resources.progress)
            with resources.open_pool(pending) as pool:
                serialized_work, queue = (
                    pool.broadcast(_serialize_work(work, user_code)),
                    generate_pending(),
                )
                running: set[Future[Any]] = set()
                while True:
                    for batch in islice(queue, max(0, pool.get_capacity() - len(running))):
                        running.add(
                            pool.submit(
                                _run_batch, serialized_work, compute_source_digest(), *batch
                            )
                        )
                    if not running:
                        break
                    for future in _poll_futures(running):
                        running.remove(future)
                        checkpoints.insert(results := future.result())
                        reporter.advance(len(results))
        yield checkpoints


def _poll_futures(running: set[Future[Any]]) -> list[Future[Any]]:
    """Poll for up to a second, since Dask's futures and Python's have no common `wait`."""
    for _ in range(100):
        if done := [future for future in running if future.done()]:
            return done
        time.sleep(0.01)
    return []


def _serialize_work(work: BatchFunction, user_code: Iterable[object]) -> bytes:
    """Pickle users' modules and their siblings by value, since a worker may lack the files."""
    user_modules = {sys.modules.get(getattr(item, "__module__", "")) for item in user_code}
    directories = {
        _get_module_directory(m)
        for m in user_modules
        if m and not m.__name__.startswith("trialwise.")
    } - {None}
    modules = [
        module
        for module in list(sys.modules.values())
        if _get_module_directory(module) in directories
    ]
    modules = list({id(m): m for m in modules if sys.modules.get(m.__name__) is m}.values())
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        return bytes(cloudpickle.dumps(work))
    except Exception as error:
        raise TrialwiseError(f"Cannot pickle the model or task for a worker: {error}") from None
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def _get_module_directory(module: object) -> Path | None:
    file = getattr(module, "__dict__", {}).get("__file__")
    return Path(file).parent if file and "site-packages" not in file else None


_deserialize_work = lru_cache(maxsize=1)(cloudpickle.loads)


def _run_batch(
    serialized_work: bytes, digest: str, shared: Any, items: Mapping[str, Any]
) -> dict[str, Any]:
    if digest != compute_source_digest():
        raise TrialwiseError("A worker has another version of trialwise. Install the same on all.")
    return dict(
        zip(items, _deserialize_work(serialized_work)(shared, list(items.values())), strict=True)
    )


class _ProgressReporter:
    """Reports progress. `message` changes rarely, since a log prints each distinct one."""

    def __init__(
        self, activity: str, total_count: int, pending_count: int, progress: Progress
    ) -> None:
        self.activity, self.total_count, self.pending_count, self.progress = (
            activity,
            total_count,
            pending_count,
            progress,
        )
        self.first: tuple[float, int] | None = None
        self.next_report_time = 0.0
        self.message = f"{activity}: {total_count - pending_count:,} of {total_count:,} done"
        progress(self.message, 1 - pending_count / total_count)

    def advance(self, count: int) -> None:
        now, self.pending_count = time.monotonic(), self.pending_count - count
        if self.first is None:  # exclude startup and compilation from the rate
            self.first, self.next_report_time = (now, self.pending_count), now + 3
        elif now > self.next_report_time:
            seconds = (
                self.pending_count * (now - self.first[0]) / (self.first[1] - self.pending_count)
            )
            duration = f"{seconds:.0f} s" if seconds < 90 else f"{seconds / 60:,.0f} min"
            done = f"{self.total_count - self.pending_count:,} of {self.total_count:,} done"
            self.message = f"{self.activity}: {done}, about {duration} left"
            self.next_report_time = now + _REPORT_INTERVAL_SECONDS
        self.progress(self.message, 1 - self.pending_count / self.total_count)
