"""Locks between processes. The operating system releases them, even after a kill."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import AcquireReturnProxy, FileLock, SoftFileLock, Timeout

from trialwise.core.errors import TrialwiseError
from trialwise.storage.access import require_writable

SAVE_LOCK_NAME = ".trialwise-lock"
_LOCKING_UNSUPPORTED = (errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP)


def acquire_lock(path: Path, timeout: float) -> AcquireReturnProxy[Any]:
    """Return a context manager that releases the lock. Raises `TimeoutError` after `timeout`."""
    try:
        # Locking needs write access to the empty file, which colleagues on a share must have too.
        return FileLock(path, timeout, mode=0o666).acquire()
    except OSError as error:
        if error.errno not in _LOCKING_UNSUPPORTED:
            raise
    with suppress(OSError):  # it has the creator's default permissions, which exclude other users
        path.unlink()
    return SoftFileLock(f"{path}-marker", timeout).acquire()


@contextmanager
def hold_lock(path: Path, timeout: float) -> Iterator[None]:
    """`acquire_lock`, with errors for users. It leaves no file in their directory."""
    try:
        lock = acquire_lock(path, timeout)
    except Timeout as error:
        raise TrialwiseError(
            f"Another run is writing in {path.parent}. Let it finish, or choose another directory. "
            f"If no other run is active, delete {error.lock_file}."
        ) from None
    except PermissionError:
        raise _describe_denied_lock(path) from None
    with lock:
        try:
            yield
        finally:
            # While still held: filelock retries if the file that it locked has been unlinked.
            with suppress(OSError):
                path.unlink()


def require_lockable(path: Path) -> None:
    """Refuse an existing lock file that this user cannot take."""
    try:
        if path.exists():
            acquire_lock(path, timeout=0).lock.release()
    except Timeout:
        pass
    except PermissionError:
        raise _describe_denied_lock(path) from None


def _describe_denied_lock(path: Path) -> TrialwiseError:
    return TrialwiseError(
        f"Cannot write in {path.parent}, because another user owns {path.name} there. Choose "
        "another output directory, or delete that file if no other run is active."
    )


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Refuse a second long job in `directory`, whose results would mix with the first job's."""
    require_writable(directory)
    directory.mkdir(parents=True, exist_ok=True)
    with hold_lock(directory / ".lock", timeout=1):
        yield
