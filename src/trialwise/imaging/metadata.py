"""A functional scan, and the metadata in its file name, header and sidecars."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from trialwise.core.errors import DataError, format_list, require_in_range
from trialwise.core.option_syntax import format_option
from trialwise.data.files import parse_entities
from trialwise.data.formats.delimited import decode_file
from trialwise.imaging.bids_entities import RunName
from trialwise.imaging.files import ImageFile, get_image_stem
from trialwise.storage.listing import find_paths

MAX_VOLUMES = 20_000
_MIN_VOLUMES = 10
_TIME_UNIT_MASK, _SECONDS_PER_UNIT = 0b111000, {16: 1e-3, 24: 1e-6}  # of NIfTI's xyzt_units


@dataclass(frozen=True, eq=False)
class Scan:
    name: RunName
    path: Path
    listed_paths: Mapping[str, Path]  # associated files by column, from a run table

    @cached_property
    def file(self) -> ImageFile:
        file = ImageFile.open(self.path)
        if not _MIN_VOLUMES <= file.volume_count <= MAX_VOLUMES:
            raise DataError(
                f"{self.path} has {file.volume_count:,} volume(s). A run is one 4D file, of "
                f"{_MIN_VOLUMES} to {MAX_VOLUMES:,} volumes."
            )
        return file

    @cached_property
    def sidecar(self) -> dict[str, Any]:
        """The JSON metadata, merged by the BIDS inheritance principle."""
        sidecar_path = self.path.with_name(f"{get_image_stem(self.path)}.json")
        metadata: dict[str, Any] = {}
        for file in [
            *find_inherited_files(self.path, "bold.json"),
            *[sidecar_path] * sidecar_path.is_file(),
        ]:
            metadata |= read_json(file)
        return metadata

    def get_repetition_time(self, specified_tr: float | None) -> float:
        """The TR in seconds. If sidecar and header conflict, `specified_tr` must match one."""
        if "VolumeTiming" in self.sidecar:
            raise DataError(
                f"The sidecar of {self.path} lists VolumeTiming, but the TR must be constant. "
                "If it is, replace VolumeTiming with RepetitionTime."
            )
        header = self.file.image.header
        unit = _SECONDS_PER_UNIT.get(int(header.get("xyzt_units", 0)) & _TIME_UNIT_MASK, 1)
        tr_by_source: dict[str, Any] = {"its sidecar": self.sidecar.get("RepetitionTime")}
        header_tr = float(str(header["pixdim"][4])) * unit
        # Programs write 1 for an unknown TR.
        if 0.05 < header_tr < 30 and (header_tr != 1 or unit != 1):
            tr_by_source["its header"] = round(header_tr, 6)
        tr_by_source = {
            source: value for source, value in tr_by_source.items() if value is not None
        }
        option = format_option("tr")
        for source, value in [
            *tr_by_source.items(),
            *[(option, specified_tr)] * (specified_tr is not None),
        ]:
            require_in_range(
                f"The TR of {self.path.name} in {source}, in seconds,", value, 0.05, 30
            )
        if not (specified_tr or tr_by_source):
            raise DataError(f"Nothing states the TR of {self.path}. Set {option}, in seconds.")
        tr = float(specified_tr or next(iter(tr_by_source.values())))
        agrees = [abs(value - tr) <= 1e-3 * tr for value in tr_by_source.values()]
        if tr_by_source and not (any(agrees) if specified_tr else all(agrees)):
            descriptions = [f"{option} says {specified_tr:g} s"] if specified_tr else []
            descriptions += [f"{source} says {value:g} s" for source, value in tr_by_source.items()]
            raise DataError(
                f"The TR of {self.path} is ambiguous: {format_list(descriptions)}. To override a "
                f"header, give the TR both by {option} and as RepetitionTime in a JSON sidecar."
            )
        return tr

    def get_slice_times(self, tr: float) -> list[float]:
        """The sidecar's SliceTiming. Empty unless all are seconds in [0, `tr`)."""
        times = self.sidecar.get("SliceTiming")
        if isinstance(times, list) and all(
            isinstance(t, int | float) and 0 <= t < tr for t in times
        ):
            return times
        return []

    def get_acquisition_duration(self, tr: float) -> float:
        """The acquisition time (TA): `tr` minus the DelayTime of a sparse scan."""
        delay = self.sidecar.get("DelayTime", 0)
        require_in_range(f"DelayTime of {self.path.name}", delay, 0, tr)
        return tr - float(delay)

    def get_start_time(self, tr: float) -> float | None:
        """The reference time of a volume within its TR, or None if the sidecar lacks it."""
        if (start_time := self.sidecar.get("StartTime")) is not None:
            require_in_range(f"StartTime of {self.path.name}", start_time, 0, tr)
            return float(start_time)
        if times := self.get_slice_times(tr):
            return (min(times) + max(times)) / 2
        return duration / 2 if (duration := self.get_acquisition_duration(tr)) < tr else None

    @property
    def applied_fwhm(self) -> float:
        """The FWHM already applied, as a sidecar or SPM records it; infinite if unknown."""
        if "SmoothingFWHM" in self.sidecar:
            require_in_range(
                f"SmoothingFWHM of {self.path.name}", self.sidecar["SmoothingFWHM"], 0, 100
            )
            return float(self.sidecar["SmoothingFWHM"])
        if match := re.search(rb"conv ?\((\d+\.?\d*)", self.file.image.header["descrip"].item()):
            return float(match[1])
        return np.inf if re.search("(?<!un)(?<!no)smooth", self.path.name.casefold()) else 0.0

    @property
    def mask(self) -> Path | None:
        if "mask" in self.listed_paths:
            return self.listed_paths["mask"]
        mask_stem = re.sub(r"(_desc-[^_]+)?_bold$", "_desc-brain_mask", get_image_stem(self.path))
        files = (self.path.with_name(mask_stem + suffix) for suffix in (".nii.gz", ".nii"))
        return next((file for file in files if file.is_file() and file != self.path), None)


def find_inherited_files(path: Path, suffix: str) -> list[Path]:
    """The files with `suffix` that `path` inherits under BIDS, the most specific last."""
    path_entities, files = parse_entities(path).items(), []
    for directory in path.absolute().parents[:4]:
        matching_files = [
            f
            for f in find_paths(directory, f"*_{suffix}")
            if parse_entities(f) and parse_entities(f).items() <= path_entities
        ]
        matching_files += find_paths(directory, suffix)  # without entities, it applies to every run
        files += sorted(matching_files, key=lambda file: -len(parse_entities(file)))
        if not (directory.name in ("func", "anat") or directory.name.startswith(("sub-", "ses-"))):
            break
    return files[::-1]


def read_json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(decode_file(file)))
    except (ValueError, TypeError) as error:
        raise DataError(f"{file} is not a valid JSON sidecar: {error}.") from None
