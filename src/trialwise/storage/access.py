"""File access that is reliable on Windows and on network shares."""

import errno
import os
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from trialwise.core.errors import TrialwiseError

RETRY_TIMEOUT_SECONDS = 10.0
DRAFT_PREFIX = ".draft-"
# ERROR_ACCESS_DENIED, ERROR_SHARING_VIOLATION and ERROR_LOCK_VIOLATION
_WINDOWS_LOCK_ERRORS = (5, 32, 33)


def retry_while_locked[Result](
    operation: Callable[[], Result], path: Path, timeout: float | None = None
) -> Result:
    """Antivirus and sync software lock new files briefly. `path` is named in the error."""
    deadline = time.monotonic() + (RETRY_TIMEOUT_SECONDS if timeout is None else timeout)
    delay = 0.01
    while True:
        try:
            return operation()
        except OSError as error:
            if not _is_lock_error(error):
                raise
            if time.monotonic() >= deadline:
                reason = "Access denied. Close any program that has it open, or check its rights"
                raise PermissionError(errno.EACCES, reason, str(path)) from error
        time.sleep(delay)
        delay = min(2 * delay, 0.5)


def _is_lock_error(error: OSError) -> bool:
    # `open` on Windows sets no winerror, and SMB mounts on Linux and macOS report EBUSY.
    return (
        error.errno in (errno.EACCES, errno.EBUSY)
        or getattr(error, "winerror", None) in _WINDOWS_LOCK_ERRORS
    )


def remove_file(path: Path) -> None:
    retry_while_locked(partial(path.unlink, missing_ok=True), path)


def write_atomically(path: Path, content: bytes, timeout: float | None = None) -> None:
    """Other processes see the old file or the new one, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{DRAFT_PREFIX}{secrets.token_hex(4)}")
    try:
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        retry_while_locked(partial(draft.replace, path), path, timeout)
    except OSError as error:
        error.filename = str(path)
        raise
    finally:
        with suppress(OSError):
            draft.unlink()


def require_writable(directory: Path) -> None:
    """Test by writing, since `os.access` ignores Windows ACLs and a file server's rules."""
    existing = next(path for path in (directory, *directory.absolute().parents) if path.exists())
    probe = existing / f".probe-{secrets.token_hex(4)}"
    # Windows grants the rights to create directories and files separately.
    steps: list[tuple[Callable[[], None], Callable[[], None]]] = [(probe.mkdir, probe.rmdir)]
    if existing == directory:
        file_probe = probe.with_suffix(".tmp")
        steps.append((file_probe.touch, file_probe.unlink))
    try:
        for create, remove in steps:
            create()
            retry_while_locked(remove, existing)
    except OSError as error:
        raise TrialwiseError(
            f"Cannot write in {existing} ({error.strerror}). Choose another output directory."
        ) from None
