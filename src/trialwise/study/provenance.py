"""The software versions that results depend on."""

import platform
from contextlib import suppress
from functools import cache
from importlib import metadata

from trialwise.core.version import __version__
from trialwise.imaging.preprocessing.environment import get_program_versions

_LIBRARIES = ("numpy", "scipy", "pandas", "numba", "llvmlite", "statsmodels", "matplotlib")
_IMAGING_LIBRARIES = ("nibabel", "nilearn")


@cache
def get_library_versions(*, imaging: bool = False) -> dict[str, str]:
    versions = {"trialwise": __version__, "Python": platform.python_version()}
    for name in (*_LIBRARIES, *_IMAGING_LIBRARIES * imaging):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions | (get_program_versions() if imaging else {})
