"""Runs niimath and ANTs as single-threaded subprocesses.

A crash then affects only one scan, Ctrl-C works, temporary files stay in one private directory, and
results do not depend on the core count.
"""

import json
import os
import re
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trialwise.core.arrays import Floats, Singles
from trialwise.core.errors import DataError, TrialwiseError
from trialwise.imaging.files import ImageFile
from trialwise.imaging.grid import Grid
from trialwise.imaging.preprocessing.environment import (
    Environment,
    ensure_environment,
    get_program_versions,
)
from trialwise.storage.scratch import create_private_scratch_directory

_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS",
)
_WRITE_ERROR_PATTERN = re.compile(r"no space left|quota exceeded|(failed|not) (to )?writ", re.I)
_ENVIRONMENT_VARIABLES = dict.fromkeys([*_THREAD_VARIABLES, "ANTS_RANDOM_SEED"], "1") | {
    "FSLOUTPUTTYPE": "NIFTI"
}


def get_tool_versions() -> dict[str, str]:
    return get_program_versions() | {"nilearn": metadata.version("nilearn")}


@dataclass(frozen=True)
class ExternalToolRunner:
    """Runs the tools with a private scratch directory as their working directory."""

    directory: Path
    environment: Environment

    def write_volume(self, name: str, grid: Grid, volume: NDArray[Any]) -> str:
        grid.create_image(np.asarray(volume, np.float32)).to_filename(self.directory / name)
        return name

    def read_volume(self, name: str) -> Singles:
        return ImageFile.open(self.directory / name).read_volume()

    def run_niimath(self, *arguments: object) -> None:
        self._run_process("niimath", [str(self.environment.niimath), *map(str, arguments)])

    def register_with_niimath(
        self,
        moving: str,
        fixed: str,
        preprocessing_options: Sequence[str] = (),
        registration_options: Sequence[str] = (),
    ) -> Floats:
        """The affine from the fixed image's world coordinates (mm) to the moving image's."""
        self.run_niimath(
            moving,
            *preprocessing_options,
            "-allineate",
            fixed,
            *registration_options,
            "-savemat",
            "affine.json",
            "moved.nii",
        )
        return np.array(json.loads((self.directory / "affine.json").read_text())["fixed_to_moving"])

    def run_ants(self, job: str, **arrays: Any) -> Any:
        """Call the function named `job` in `ants_jobs`, with `arrays` as keyword arguments."""
        np.savez(self.directory / "input.npz", **arrays)
        # Isolated mode, since PYTHONPATH could name packages built for trialwise's own Python.
        script = Path(__file__).with_name("ants_jobs.py")
        self._run_process("ANTs", [str(self.environment.python), "-I", str(script), job])
        return np.load(self.directory / "output.npy")

    def register_with_ants(
        self, transform_type: str, fixed: tuple[Grid, Singles], moving: tuple[Grid, Singles]
    ) -> Floats:
        """As `register_with_niimath`. ANTs gets only the spacing, so both images must be RAS."""
        grids = fixed[0], moving[0]
        images = {"fixed": fixed[1], "moving": moving[1], "spacing": [g.voxel_sizes for g in grids]}
        transform = self.run_ants("register_affine", transform_type=transform_type, **images)
        fixed_to_world, moving_to_world = (g.affine / np.append(g.voxel_sizes, 1) for g in grids)
        return moving_to_world @ transform @ np.linalg.inv(fixed_to_world)

    def _run_process(self, name: str, command: Sequence[str]) -> None:
        temporary_variables = dict.fromkeys(["TMPDIR", "TEMP", "TMP"], str(self.directory))
        env = os.environ | _ENVIRONMENT_VARIABLES | temporary_variables
        process = subprocess.run(
            command, cwd=self.directory, env=env, capture_output=True, check=False
        )
        if process.returncode:
            text = (process.stderr or process.stdout).decode(errors="replace").strip()
            if _WRITE_ERROR_PATTERN.search(text):  # a DataError would exclude the scan
                raise TrialwiseError(
                    f"{name} cannot write in {self.directory.parent}. Free disk space there, or "
                    "set TMPDIR to another directory, and run this again."
                )
            lines = text.splitlines()
            raise DataError(f"{name} failed: {lines[-1][:200] if lines else 'it was killed'}.")


@contextmanager
def open_tool_runner() -> Iterator[ExternalToolRunner]:
    environment = ensure_environment()
    with create_private_scratch_directory() as directory:
        yield ExternalToolRunner(directory, environment)
