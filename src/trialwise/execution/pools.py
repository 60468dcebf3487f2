"""Executors for batches: inline, local processes, or a Dask cluster."""

import asyncio
import logging
import os
import signal
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, NamedTuple

from trialwise.core.errors import TrialwiseError, require_extra
from trialwise.core.option_syntax import format_option
from trialwise.execution.threads import Progress, count_available_cores
from trialwise.options.execution import WorkerOptions

_CONNECT_TIMEOUT_SECONDS = 15


class Pool(NamedTuple):
    submit: Callable[..., Future[Any]]
    get_capacity: Callable[[], int]  # the maximum number of batches in flight
    broadcast: Callable[[bytes], Any] = bytes  # returns a handle to an argument of every batch


def _run_inline(function: Callable[..., Any], *arguments: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(function(*arguments))
    return future


def _initialize_worker(pipe: Connection) -> None:
    """Ignore SIGINT, which the parent handles, and exit as soon as the parent is killed."""

    def exit_when_closed() -> None:
        wait([pipe])
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_when_closed, daemon=True).start()


@contextmanager
def _ignore_terminal_signals() -> Iterator[None]:
    """Ignore SIGINT and SIGHUP. Child processes inherit this, so only the parent handles them."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # no other may set a handler
            for signal_number in {signal.SIGINT, getattr(signal, "SIGHUP", signal.SIGINT)}:
                stack.callback(
                    signal.signal, signal_number, signal.signal(signal_number, signal.SIG_IGN)
                )
        yield


@contextmanager
def open_local_pool(workers: int | None, batch_count: int) -> Iterator[Pool]:
    worker_count = count_available_cores() if workers is None else workers
    WorkerOptions.validate_arguments({"workers": worker_count})
    worker_count = min(worker_count, batch_count)
    if worker_count <= 1:
        yield Pool(_run_inline, lambda: 1)
        return
    # Processes, since a small fit holds the GIL. loky needs no `if __name__` guard in a script.
    import loky

    child_end, parent_end = Pipe(duplex=False)
    with _ignore_terminal_signals():  # this starts loky's resource tracker
        executor = loky.ProcessPoolExecutor(
            worker_count,
            initializer=_initialize_worker,
            initargs=(child_end,),
            env={"OPENBLAS_NUM_THREADS": "1"},
        )
    try:
        with _ignore_terminal_signals():  # the first task starts the workers
            executor.submit(int)
        yield Pool(executor.submit, lambda: 2 * worker_count)
    except loky.BrokenProcessPool:
        raise TrialwiseError(
            "A worker was killed, perhaps for lack of memory. "
            f"Run this again with a lower value for {format_option('workers')}."
        ) from None
    finally:
        executor.shutdown(kill_workers=True)
        child_end.close()
        parent_end.close()


def _is_not_disconnection(record: logging.LogRecord) -> bool:
    """Filter out the client's traceback for a lost scheduler, which is reported separately."""
    return not (
        record.exc_info and isinstance(record.exc_info[1], asyncio.CancelledError | OSError)
    )


@contextmanager
def open_cluster_pool(address: str, progress: Progress) -> Iterator[Pool]:
    """Avoids Dask's `Executor`, whose future hangs if its result cannot be fetched."""
    require_extra("cluster", format_option("scheduler"), ["distributed"])
    from distributed import Client, KilledWorker

    for name in ("distributed.client", "distributed.batched"):
        logging.getLogger(name).addFilter(_is_not_disconnection)
    try:
        client = Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise TrialwiseError(f"There is no Dask scheduler at {address}: {error}") from None

    def submit(function: Callable[..., Any], *arguments: Any) -> Any:
        return client.submit(function, *arguments, pure=False)

    def get_capacity() -> int:
        if not (thread_count := sum(client.nthreads().values())):
            progress("Waiting for workers to join the cluster", 0)
        return 64 + 2 * thread_count  # a backlog makes an adaptive cluster scale up

    def broadcast(content: bytes) -> Any:
        # A task, since data from `Client.scatter` is lost with the workers that hold it.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            return submit(bytes, content)

    with client:
        try:
            yield Pool(submit, get_capacity, broadcast)
        except KilledWorker:
            raise TrialwiseError(
                "Several workers died on the same batch, perhaps for lack of memory. Give them "
                "more, and run this again to resume."
            ) from None
        except CancelledError:
            raise TrialwiseError(
                f"The scheduler at {address} was lost. Run this again to resume."
            ) from None
        except OSError as error:
            raise TrialwiseError(
                f"The cluster failed ({error}). Run this again to resume."
            ) from None
