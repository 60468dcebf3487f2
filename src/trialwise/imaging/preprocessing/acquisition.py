"""Reads a raw run's slice timing, and selects its T1 image."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from trialwise.core.arrays import Floats
from trialwise.core.errors import DataError
from trialwise.core.option_syntax import format_option
from trialwise.data.files import compute_natural_key, parse_entities
from trialwise.imaging.bids_entities import RunName
from trialwise.imaging.metadata import Scan
from trialwise.imaging.preprocessing.functional import Acquisition
from trialwise.storage.listing import find_paths


def read_acquisition(scan: Scan, tr: float | None, order: str | None) -> Acquisition:
    if scan.applied_fwhm or parse_entities(scan.path).get("desc") == "preproc":
        raise DataError(
            f"{scan.path.name} has been preprocessed or smoothed already. Give the raw run."
        )
    repetition_time, sidecar, header = (
        scan.get_repetition_time(tr),
        scan.sidecar,
        scan.file.image.header,
    )
    slice_dim = header.get_dim_info()[2] if hasattr(header, "get_dim_info") else None
    direction = sidecar.get("SliceEncodingDirection", "ijk"[2 if slice_dim is None else slice_dim])
    if direction not in ("i", "j", "k", "i-", "j-", "k-"):
        raise DataError(
            f"SliceEncodingDirection of {scan.path.name} must be i, j or k, or i-, j- or k-."
        )
    axis = "ijk".index(direction[0])
    slice_count = scan.file.grid.shape[axis]
    was_corrected = sidecar.get("SliceTimingCorrected") is True
    if was_corrected or order == "none" or not (order or "SliceTiming" in sidecar):
        return Acquisition(
            scan.path,
            repetition_time,
            axis,
            None,
            scan.get_start_time(repetition_time),
            was_corrected,
        )
    if order and "SliceTiming" not in sidecar:
        times = list(
            _compute_slice_ranks(order, slice_count)
            * scan.get_acquisition_duration(repetition_time)
            / slice_count
        )
    elif (
        len(times := scan.get_slice_times(repetition_time)[:: -1 if "-" in direction else 1])
        != slice_count
    ):
        raise DataError(
            f"SliceTiming of {scan.path.name} needs {slice_count} times, one for each slice, "
            f"in seconds from 0 to below the TR of {repetition_time:g}."
        )
    return Acquisition(
        scan.path, repetition_time, axis, tuple(times), (min(times) + max(times)) / 2
    )


def _compute_slice_ranks(order: str, slice_count: int) -> Floats:
    """Each slice's acquisition rank. interleaved starts at slice 0, interleaved-even at 1."""
    slices = np.arange(slice_count)
    sequences = {
        "ascending": slices,
        "descending": slices[::-1],
        "interleaved": np.concatenate([slices[::2], slices[1::2]]),
        "interleaved-even": np.concatenate([slices[1::2], slices[::2]]),
    }
    return np.argsort(sequences[order]).astype(float)


def select_t1(scan: Scan, t1_paths: Sequence[Path]) -> Path:
    """The participant's first T1 image, from the same session if there is one.

    Localisers, phase images and contrast-enhanced images rank last.
    """
    if "t1" in scan.listed_paths:
        return scan.listed_paths["t1"]
    directories = [f for f in scan.path.absolute().parents[:3] if f.name == scan.name.participant]
    candidates = t1_paths or [
        file for f in directories for file in find_paths(f, "**/anat/sub-*_T1w.nii*")
    ]
    matches = [
        path
        for path in candidates
        if RunName(RunName.from_path(path).participant).is_compatible_with(scan.name)
    ]
    if len({RunName.from_path(path).participant or path for path in matches}) > 1:
        raise DataError(f"Several T1 images match {scan.path.name}. Put sub-ID in all file names.")
    if not matches:
        raise DataError(
            f"There is no T1 for {scan.path.name}. Give one with {format_option('t1')}."
        )
    return min(
        matches,
        key=lambda path: (
            bool(re.search("locali[sz]er|scout|survey", path.name.casefold())),
            parse_entities(path).get("part", "mag") != "mag",
            "ce" in parse_entities(path),
            RunName.from_path(path).session != scan.name.session,
            compute_natural_key(path.name),
        ),
    )
