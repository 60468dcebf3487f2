"""Creates the preprocessing environment in the cache, with uv.

antspyx and niimath need an older Python, NumPy and SciPy than trialwise does.
"""

import hashlib
import logging
import os
import re
import shutil
import subprocess
import sysconfig
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from trialwise.core.errors import TrialwiseError, require_extra
from trialwise.storage.access import retry_while_locked, write_atomically
from trialwise.storage.cache import get_cache_directory
from trialwise.storage.locks import acquire_lock, hold_lock

PYTHON_VERSION = "3.13"
INTERPRETER_VARIABLE = "TRIALWISE_PREPROCESSING_PYTHON"
REQUIREMENTS_FILE = Path(__file__).with_name("requirements.txt")
# Written last, so it also marks the environment as complete.
_NIIMATH_RECORD = "niimath-path.txt"
_INSTALL_TIMEOUT_SECONDS = 3600
_VERIFY_SOURCE = (
    "import ants, niimath, os, sys; print(os.path.relpath(niimath.bin, sys.prefix), end='')"
)
_VERSION_CHECK_SOURCE = (
    "import sys; version = '%d.%d' % sys.version_info[:2]; "
    f"sys.exit(None if version == '{PYTHON_VERSION}' else 'The interpreter is Python ' + version)"
)
_OFFLINE_REMEDY = (
    "On a machine with no network, run `trialwise install-preprocessing` on one that has a "
    "network and the same TRIALWISE_CACHE, with an interpreter that both machines can see."
)
_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Environment:
    directory: Path

    @property
    def python(self) -> Path:
        return self.directory / ("Scripts/python.exe" if os.name == "nt" else "bin/python")

    @property
    def niimath(self) -> Path:
        return self.directory / (self.directory / _NIIMATH_RECORD).read_text("utf-8")

    def is_complete(self) -> bool:
        """False also if its base interpreter or executables were removed after installation."""
        with suppress(OSError):
            return self.niimath.is_file() and self.python.is_file()
        return False


def get_program_versions() -> dict[str, str]:
    pins = dict(re.findall(r"(?m)^([\w-]+)==(\S+)", REQUIREMENTS_FILE.read_text("utf-8")))
    return {name: pins[name] for name in ("niimath", "antspyx")}


def install_preprocessing() -> Path:
    """Install antspyx and niimath in the cache if they are not there, and return their directory.

    `preprocess` and `morphometry` do this on first use. Call it beforehand where they will run
    with no network.
    """
    return ensure_environment().directory


def ensure_environment() -> Environment:
    # A cache can be shared between platforms, and between versions with different pins.
    digest = hashlib.sha256(REQUIREMENTS_FILE.read_text("utf-8").encode()).hexdigest()[:12]
    cache = get_cache_directory()
    environment = Environment(cache / f"preprocessing-{sysconfig.get_platform()}-{digest}")
    if environment.is_complete():  # before locking, so that a read-only cache works
        return environment
    require_extra("preprocessing", "Preprocessing", ["uv"])
    lock_path = cache / f"{environment.directory.name}.lock"
    try:
        cache.mkdir(parents=True, exist_ok=True)
        try:
            acquire_lock(lock_path, timeout=0).lock.release()
        except TimeoutError:
            _logger.warning("Waiting for another run to install antspyx and niimath")
        with hold_lock(lock_path, _INSTALL_TIMEOUT_SECONDS):
            if not environment.is_complete():
                _create_environment(environment.directory)
    except OSError as error:
        raise TrialwiseError(
            f"Cannot install antspyx and niimath in {cache}: {error.strerror}. Set TRIALWISE_CACHE "
            "to a writable directory with 1 GB free."
        ) from None
    return environment


def _create_environment(target: Path) -> None:
    """An existing `target` is replaced only on success, since it may work on other nodes."""
    from uv import find_uv_bin

    environment = Environment(target.with_name(f"{target.name}-new"))
    directory, interpreter = environment.directory, os.environ.get(INTERPRETER_VARIABLE)
    versions = " and ".join(f"{name} {pin}" for name, pin in get_program_versions().items())
    _logger.warning(
        "Downloading %s with their dependencies%s, about 200 MB, into %s. This happens once.",
        versions,
        "" if interpreter else f", and Python {PYTHON_VERSION} if it is not installed",
        target,
    )
    interpreter_remedy = (
        f"Set {INTERPRETER_VARIABLE} to the path of a Python {PYTHON_VERSION} interpreter"
        + (f"; it is now {interpreter}." if interpreter else f". {_OFFLINE_REMEDY}")
    )
    if interpreter:
        interpreter = shutil.which(Path(interpreter).expanduser()) or interpreter
    request = str(Path(interpreter).absolute()) if interpreter else PYTHON_VERSION
    uv, python = find_uv_bin(), environment.python
    steps: list[tuple[list[str | Path], str]] = [
        (
            [uv, "venv", "--no-project", "--relocatable", "--python", request, directory],
            interpreter_remedy,
        ),
        ([python, "-I", "-c", _VERSION_CHECK_SOURCE], interpreter_remedy),
        (
            [uv, "pip", "sync", "--python", python, "--only-binary", ":all:", "-"],
            "Check the network connection and the free space. antspyx has wheels for x86-64 Linux "
            f"and Windows, and for macOS. {_OFFLINE_REMEDY}",
        ),
        ([python, "-I", "-X", "utf8", "-c", _VERIFY_SOURCE], "Run `uv cache clean`, and retry."),
    ]
    shutil.rmtree(directory, ignore_errors=True)  # from an interrupted installation
    try:
        outputs = [_run_step(command, remedy, directory.parent) for command, remedy in steps]
        write_atomically(directory / _NIIMATH_RECORD, outputs[-1].encode())
        shutil.rmtree(target, ignore_errors=True)
        retry_while_locked(partial(directory.rename, target), target)
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def _run_step(command: list[str | Path], remedy: str, cache: Path) -> str:
    # A downloaded interpreter goes in the cache too, where every node that shares it can run it.
    variables = {"UV_PYTHON_INSTALL_DIR": str(cache / "python")} | dict(os.environ)
    process = subprocess.run(
        command,
        input=REQUIREMENTS_FILE.read_text("utf-8"),
        cwd=cache,  # to ignore any project's uv settings
        env=variables,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        check=False,
    )
    if process.returncode:
        details = "\n".join(process.stderr.strip().splitlines()[-6:])
        raise TrialwiseError(f"Cannot install antspyx and niimath:\n{details}\n{remedy}")
    return process.stdout
