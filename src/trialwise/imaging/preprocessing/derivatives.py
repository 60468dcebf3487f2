"""The BIDS derivatives layout of preprocessed runs: paths, dataset description and run table."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from trialwise.core.errors import TrialwiseError, format_list
from trialwise.core.version import __version__
from trialwise.data.files import parse_entities
from trialwise.data.participants import read_unchecked_table
from trialwise.imaging.bids_entities import RunName, create_run_stems
from trialwise.imaging.metadata import Scan
from trialwise.imaging.template import SPACE
from trialwise.storage.listing import find_paths

_ENTITIES = ("sub", "ses", "task", "acq", "ce", "rec", "dir", "run", "echo", "part")  # BIDS order
_VARIANTS = [key for key in _ENTITIES if key not in ("sub", "ses", "run")]


def get_variant(scan: Scan) -> str:
    """The BIDS entities other than sub, ses and run, such as task-rest_dir-AP."""
    parts = {"task": "unnamed"} | parse_entities(scan.path)
    return "_".join(f"{key}-{parts[key]}" for key in _VARIANTS if key in parts)


def _get_run_name(scan: Scan) -> RunName:
    return scan.name._replace(participant=scan.name.participant or "unnamed")


def get_output_location(scan: Scan) -> tuple[str, str]:
    """The run's directory, relative to the output directory, and its file name prefix."""
    parts = parse_entities(Path(get_variant(scan))) | parse_entities(
        Path(create_run_stems([_get_run_name(scan)])[0])
    )
    pairs = {key: f"{key}-{parts[key]}" for key in _ENTITIES if key in parts}
    directories = [pairs[key] for key in ("sub", "ses") if key in pairs]
    return "/".join([*directories, "func"]), "_".join(pairs.values())


def _format_relative_path(output_directory: Path, path: Path) -> str:
    is_same_drive = path.resolve().drive == output_directory.resolve().drive
    return Path(
        os.path.relpath(path.resolve(), output_directory.resolve()) if is_same_drive else path
    ).as_posix()


def build_dataset_description(scan: Scan, output_directory: Path) -> dict[str, Any]:
    """dataset_description.json, linking to the raw data set, where the first level finds events."""
    roots = [f.parent for f in scan.path.absolute().parents[:3] if f.name == scan.name.participant]
    if roots and roots[0].resolve() == output_directory.resolve():
        raise TrialwiseError(
            f"The output directory must differ from the raw data set's. Use, for example, "
            f"{output_directory / 'derivatives'}."
        )
    return {
        "Name": "Preprocessed by trialwise",
        "BIDSVersion": "1.9.0",
        "DatasetType": "derivative",
        "GeneratedBy": [{"Name": "trialwise", "Version": __version__}],
        "DatasetLinks": {"raw": _format_relative_path(output_directory, roots[0])} if roots else {},
    }


def build_run_table(scans: Sequence[Scan], output_directory: Path) -> pd.DataFrame:
    rows = [
        {
            "participant": _get_run_name(scan).participant,
            **scan.name.get_stage_labels(),
            "variant": get_variant(scan),
        }
        | {"image": f"{'/'.join(get_output_location(scan))}_space-{SPACE}_desc-preproc_bold.nii.gz"}
        | {
            name: _format_relative_path(output_directory, path)
            for name, path in scan.listed_paths.items()
            if name == "events"
        }
        for scan in scans
    ]
    return pd.DataFrame(rows)


def merge_saved_variants(table: pd.DataFrame, saved_path: Path, variants: set[str]) -> pd.DataFrame:
    """Keep the saved rows of other variants, since each task is preprocessed by a separate call."""
    if not saved_path.is_file():
        return table
    saved_table = read_unchecked_table(saved_path, names=["image", "run"])
    return pd.concat(
        [table, saved_table[~saved_table["variant"].isin(variants)]], ignore_index=True
    )


def describe_unlisted_runs(runs: pd.DataFrame, output_directory: Path) -> list[str]:
    listed = {output_directory / name for name in runs["image"]}
    unlisted_names = [
        f.name
        for f in sorted(find_paths(output_directory, "sub-*/**/*preproc_bold.nii.gz"))
        if f not in listed
    ]
    message = (
        "are from an earlier call. The first level leaves them out, unless you name them again."
    )
    return [f"{format_list(unlisted_names, 3)} {message}"] * bool(unlisted_names)
