"""Each paper's sample, simulated, with a study file for its whole analysis."""

import os
import re
from importlib import import_module, resources
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from trialwise.core.errors import require_one_of
from trialwise.execution.threads import Progress, ignore_progress, resolve_seed
from trialwise.storage.checkpoints import compute_cache_key
from trialwise.storage.locks import lock_directory
from trialwise.storage.manifest import require_replaceable
from trialwise.storage.staging import stage_files
from trialwise.storage.writers import serialize_json, write_table
from trialwise.study.run import RESULTS_DIRECTORY, Report, run_study
from trialwise.study.schema import parse_study

PAPERS = ("suzuki", "voon")
_STUDY_FILE, _RECORD_FILE = "study.toml", "simulated.json"


def demo(
    paper: str,
    *,
    out: str | os.PathLike[str] | None = None,
    seed: int = 1,
    workers: int | None = None,
    progress: Progress = ignore_progress,
) -> Report:
    """Simulate the sample of "suzuki" or "voon" in `out`, and run the paper's analysis on it."""
    require_one_of("demo", paper, PAPERS)
    directory = Path(f"demo-{paper}" if out is None else out).expanduser()
    seed = resolve_seed(seed)
    require_replaceable(directory, [_STUDY_FILE])
    with lock_directory(directory / RESULTS_DIRECTORY):
        file = simulate_study(paper, directory, seed, progress)
    return run_study(file, workers=workers, progress=progress)


def simulate_study(
    paper: str, directory: Path, seed: int, progress: Progress = ignore_progress
) -> Path:
    """Return the study file's path. Data from an identical earlier call are reused."""
    text = resources.files(__name__).joinpath(f"{paper}.toml").read_text("utf-8")
    text = re.sub(r"(?m)^seed = 1$", f"seed = {seed}", text)
    has_imaging, data = find_spec("nilearn") is not None, directory / "data"
    record = serialize_json(
        {"simulated": paper, "seed": seed, "key": compute_cache_key(text, has_imaging)}
    )
    if not ((data / _RECORD_FILE).is_file() and (data / _RECORD_FILE).read_text("utf-8") == record):
        progress("Simulating the sample", 0)
        module = import_module(f"{__name__}.{paper}")
        sample_rng, image_rng = np.random.default_rng(seed).spawn(2)
        tables = module.simulate_sample(sample_rng)
        with stage_files(data, superseding=[_RECORD_FILE]) as temporary_directory:
            for name, table in tables.items():
                write_table(table, temporary_directory / f"{name}.csv")
        if has_imaging:
            progress("Simulating the images", 0)
            images = import_module(f"{__name__}.{paper}_images")
            images.write_images(parse_study(text, _STUDY_FILE), tables, data, image_rng)
        with stage_files(data) as temporary_directory:
            (temporary_directory / _RECORD_FILE).write_text(record, "utf-8")
    with stage_files(directory) as temporary_directory:
        (temporary_directory / _STUDY_FILE).write_text(text, "utf-8")
    return directory / _STUDY_FILE
