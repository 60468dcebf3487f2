"""Saves the files of a result as one transaction."""

import errno
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from trialwise.storage.access import (
    remove_file,
    require_writable,
    retry_while_locked,
    write_atomically,
)
from trialwise.storage.listing import list_directory
from trialwise.storage.locks import SAVE_LOCK_NAME, hold_lock
from trialwise.storage.manifest import (
    MANIFEST_NAME,
    compute_entry,
    find_unchanged,
    list_managed_files,
    read_entries,
    require_unedited,
)
from trialwise.storage.scratch import create_scratch_directory

STAGING_PREFIX = ".unfinished-"
# The journal directory holds the replaced files, and a manifest of the new ones, until the commit.
_JOURNAL_NAME, _INCOMING_NAME = f"{STAGING_PREFIX}move", ".arriving"
_LOCK_TIMEOUT_SECONDS = 300


@contextmanager
def stage_files(
    directory: Path, superseding: Iterable[str] = (), superseding_glob: str | None = None
) -> Iterator[Path]:
    """A scratch directory whose files move into `directory` together, once all are written.

    They replace only files that were put there this way, and have not changed since. Those named
    in `superseding` or matched by `superseding_glob` go even if nothing replaces them, so that
    none is left from another result.
    """
    require_writable(directory)
    directory.mkdir(parents=True, exist_ok=True)
    try:
        with create_scratch_directory(directory, STAGING_PREFIX) as scratch:
            yield scratch
            files = list_directory(scratch)
            entries = set(map(compute_entry, files))
            with hold_lock(directory / SAVE_LOCK_NAME, _LOCK_TIMEOUT_SECONDS):
                _roll_back(directory / _JOURNAL_NAME)  # of a process killed during its commit
                matched = (
                    list_managed_files(directory, superseding_glob) if superseding_glob else []
                )
                _commit(scratch, files, entries, [*superseding, *matched])
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            error.filename = str(directory)  # otherwise it names nothing, or the scratch directory
        raise


def _commit(scratch: Path, files: list[Path], entries: set[str], superseding: list[str]) -> None:
    directory = scratch.parent
    journal = directory / _JOURNAL_NAME
    names = sorted({*superseding, *(file.name for file in files)})
    require_unedited(directory, names)
    # The manifest keeps its old entries, so it is valid wherever the process is killed.
    all_entries = sorted(entries | read_entries(directory / MANIFEST_NAME))
    write_atomically(manifest := scratch / MANIFEST_NAME, "\n".join(all_entries).encode())
    try:
        journal.mkdir(exist_ok=True)
        # All the old files leave first, so that even a kill cannot leave parts of two results.
        for old in (directory / name for name in names):
            if old.is_file():
                retry_while_locked(partial(old.replace, journal / old.name), old)
        (journal / _INCOMING_NAME).write_text("\n".join(entries), "utf-8")
        for file in (manifest, *files):
            _move_into(directory, file)
        _move_into(scratch, journal)  # the commit point
    except BaseException:
        _roll_back(journal)
        raise


def _roll_back(journal: Path) -> None:
    if not journal.exists():
        return
    directory, incoming = journal.parent, journal / _INCOMING_NAME
    for name in find_unchanged(directory, read_entries(incoming)):
        remove_file(directory / name)
    remove_file(incoming)  # or a repeated rollback would delete restored files equal to new ones
    with ExitStack() as moves:  # which runs every move, even if one fails
        for file in list_directory(journal):
            if not (directory / file.name).exists():
                moves.callback(_move_into, directory, file)
    shutil.rmtree(journal, ignore_errors=True)


def _move_into(directory: Path, path: Path) -> None:
    retry_while_locked(partial(path.replace, directory / path.name), directory / path.name)
