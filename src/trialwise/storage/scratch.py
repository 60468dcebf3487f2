"""Scratch directories that do not outlive their process.

The owner locks `NAME.lock` before it creates the directory `NAME`, so a directory whose lock is
free was abandoned by a killed process.
"""

import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from trialwise.storage.listing import find_paths
from trialwise.storage.locks import acquire_lock
from trialwise.storage.termination import unwind_on_termination

_PRIVATE_PREFIX = "trialwise-scratch-"
_HOST_ID = f"{zlib.crc32(socket.gethostname().encode()):08x}"
# Some cluster file systems keep locks per host, so a free lock proves nothing about other hosts.
_OTHER_HOST_EXPIRY_SECONDS = 86_400
# Standard input reaches its end when the owner exits, whatever the cause.
_WATCHDOG_SOURCE = """
import pathlib, shutil, signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
signal.signal(signal.SIGTERM, signal.SIG_IGN)
sys.stdin.buffer.read()
shutil.rmtree(sys.argv[1], ignore_errors=True)
pathlib.Path(sys.argv[1] + ".lock").unlink(missing_ok=True)
"""


@contextmanager
def create_scratch_directory(parent: Path, prefix: str, mode: int = 0o777) -> Iterator[Path]:
    """With the default `mode`, files inherit the rights of `parent`, and keep them when moved.

    `tempfile` uses 0o700, for which Windows sets an ACL that admits only the owner.
    """
    remove_abandoned_scratch(parent, prefix)
    directory = parent / f"{prefix}{_HOST_ID}{secrets.token_hex(4)}"
    with unwind_on_termination(), _own_directory(directory):
        directory.mkdir(mode)
        yield directory


@contextmanager
def create_private_scratch_directory() -> Iterator[Path]:
    """For copies of users' data, in the temporary directory, where only the owner can read them.

    A watchdog process removes it if this one is killed, or runs off the main thread, where no
    signal can be handled, as in a Dask worker.
    """
    with (
        create_scratch_directory(Path(tempfile.gettempdir()), _PRIVATE_PREFIX, 0o700) as directory,
        subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _WATCHDOG_SOURCE, directory],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        ),
    ):
        yield directory


def remove_abandoned_private_scratch() -> None:
    remove_abandoned_scratch(Path(tempfile.gettempdir()), _PRIVATE_PREFIX)


def remove_abandoned_scratch(parent: Path, prefix: str) -> None:
    """`prefix` is the start of a glob pattern, so it can also select subdirectories."""
    for directory in find_paths(parent, f"{prefix}????????*/"):
        with suppress(OSError):  # it is in use, is another user's, or has just been removed
            is_expired = time.time() - directory.stat().st_mtime > _OTHER_HOST_EXPIRY_SECONDS
            if is_expired or _HOST_ID in directory.name:
                with _own_directory(directory):
                    pass


@contextmanager
def _own_directory(directory: Path) -> Iterator[None]:
    """Hold the lock of `directory`, and remove both on exit."""
    lock_path = directory.with_name(f"{directory.name}.lock")
    lock = acquire_lock(lock_path, timeout=0)
    try:
        with lock:
            try:
                yield
            finally:
                shutil.rmtree(directory, ignore_errors=True)
    finally:
        with suppress(OSError):
            lock_path.unlink()
