"""Runs work on all cores, reports its progress, and stops promptly on Ctrl-C."""

import os
import secrets
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cache
from itertools import islice
from types import TracebackType

from threadpoolctl import ThreadpoolController

from trialwise.options.execution import SeedOptions, WorkerOptions

Progress = Callable[[str, float], None]
"""Called with the current activity and its completed fraction."""

Job = Iterator[None]
"""A generator that yields after each short step."""


def ignore_progress(activity: str, fraction: float) -> None:
    """The no-op `Progress` callback."""


def count_available_cores() -> int:
    return os.process_cpu_count() or 1  # a cluster job gets only some of the cores


_get_threadpool_controller = cache(ThreadpoolController)


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread. On small matrices the others busy-wait and starve the workers."""
    with _get_threadpool_controller().limit(limits=1, user_api="blas"):
        yield


class WorkerPool:
    """A thread pool that interleaves the steps of jobs. Steps must release the GIL to overlap."""

    def __init__(self, worker_count: int | None = None) -> None:
        worker_count = count_available_cores() if worker_count is None else worker_count
        WorkerOptions.validate_arguments({"workers": worker_count})
        self._pool, self._max_active_count = ThreadPoolExecutor(worker_count), 4 * worker_count

    def __enter__(self) -> WorkerPool:
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        _: TracebackType | None,
    ) -> None:
        self._pool.shutdown(cancel_futures=True)

    def run(self, jobs: Iterable[Job], on_step: Callable[[], None]) -> None:
        """At most `_max_active_count` jobs are active at a time, to bound memory use."""
        queue = iter(jobs)
        running: dict[Future[object], Job] = {}
        while True:
            for job in islice(queue, self._max_active_count - len(running)):
                running[self._pool.submit(next, job, True)] = job
            if not running:
                return
            # The timeout lets Windows deliver Ctrl-C, which it cannot during an indefinite wait.
            finished, _ = wait(running, timeout=0.2, return_when=FIRST_COMPLETED)
            for future in finished:
                job = running.pop(future)
                if future.result() is None:
                    running[self._pool.submit(next, job, True)] = job
            on_step()


def prefetch_items[Item](items: Iterator[Item]) -> Iterator[Item]:
    """Yield `items`, computing the next one on a background thread."""
    with ThreadPoolExecutor(1) as pool:
        next_item = pool.submit(next, items, None)
        while (item := next_item.result()) is not None:
            next_item = pool.submit(next, items, None)
            yield item


def resolve_seed(seed: int | None) -> int:
    """Validate `seed`, or generate a random one if it is None."""
    seed = secrets.randbelow(2**31) if seed is None else seed
    SeedOptions.validate_arguments({"seed": seed})
    return int(seed)
