"""Finds, reads and writes NIfTI and Analyze images."""

import math
import os
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from isal import igzip
from nibabel.imageglobals import logger
from numpy.typing import NDArray

from trialwise.core.arrays import Bools, Singles
from trialwise.core.errors import DataError
from trialwise.data.files import compute_natural_key, expand_glob
from trialwise.imaging.grid import Grid
from trialwise.storage.listing import list_directory

type PathLike = str | os.PathLike[str]
type Paths = PathLike | Iterable[PathLike]
IMAGE_SUFFIXES = (".nii.gz", ".nii", ".img.gz", ".img", ".hdr.gz", ".hdr")
MAX_VOXELS = 2**27
_VOXEL_SIZE_RANGE_MM = (0.02, 50)
_MAX_INT16 = 2**15 - 1


def is_image(path: PathLike) -> bool:
    return str(path).lower().endswith(IMAGE_SUFFIXES)


def get_image_stem(path: Path) -> str:
    suffix = next((s for s in IMAGE_SUFFIXES if path.name.lower().endswith(s)), path.suffix)
    return path.name[: len(path.name) - len(suffix)]


def expand_paths(source: Paths) -> list[Path]:
    """The files and directories in `source`, with glob patterns expanded in natural order."""
    paths: list[Path] = []
    for item in [source] if isinstance(source, str | os.PathLike) else source:
        if not isinstance(item, str | os.PathLike):
            raise DataError(f"Expected the names of files, not a {type(item).__name__}.")
        path = Path(item).expanduser()
        if not (matches := [path] if path.exists() else expand_glob(path)):
            raise DataError(f"There is no file at {path}. Check the path.")
        paths += sorted(matches, key=lambda match: compute_natural_key(str(match)))
    return paths


def find_images(source: Paths) -> list[Path]:
    """The images in `source` or directly in its directories. An .img/.hdr pair counts once."""
    paths = expand_paths(source)
    file_lists = (
        sorted(list_directory(p), key=lambda f: compute_natural_key(f.name)) if p.is_dir() else [p]
        for p in paths
    )
    images = [
        p for files in file_lists for p in files if is_image(p) and not p.name.startswith(".")
    ]
    if not images:
        subject = f"{paths[0]} is not, and holds no," if paths else "Name at least one"
        raise DataError(f"{subject} NIfTI or Analyze image (.nii, .nii.gz or .img).")
    analyze_pairs = {
        (path.parent, get_image_stem(path)) for path in images if ".img" in path.suffixes
    }
    return [
        p
        for p in images
        if ".hdr" not in p.suffixes or (p.parent, get_image_stem(p)) not in analyze_pairs
    ]


@contextmanager
def _wrap_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except DataError, MemoryError, PermissionError, FileNotFoundError:
        raise
    except Exception as error:  # each library raises different exceptions for a corrupt file
        raise DataError(
            f"{path} is damaged, or is not a NIfTI or Analyze image ({error}). Copy it again."
        ) from None


@contextmanager
def _suppress_nibabel_logging() -> Iterator[None]:
    """With nibabel's suppressor, `logging.lastResort` would still print each header problem."""
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


@dataclass(frozen=True, eq=False)
class ImageFile:
    """An image with a validated header."""

    path: Path
    grid: Grid
    volume_count: int
    image: Any

    @classmethod
    def open(cls, path: PathLike) -> ImageFile:
        if not (path := Path(path).expanduser()).is_file():
            raise DataError(f"There is no image {path}. Check the path.")
        with _wrap_read_errors(path), _suppress_nibabel_logging():
            image = nib.load(path)
        if not isinstance(image, nib.AnalyzeImage) or image.get_data_dtype().kind not in "iuf":
            raise DataError(f"{path} is not a NIfTI or Analyze volume of real numbers.")
        grid = Grid.from_image(image)
        if min(image.shape) < 1 or math.prod(grid.shape) > MAX_VOXELS:
            raise DataError(f"{path} is empty, or exceeds the limit of {MAX_VOXELS:,} voxels.")
        if not np.isfinite(grid.affine).all():
            raise DataError(f"The header of {path} has a non-finite affine. Convert it again.")
        # Check the voxel sizes, since the header's spatial unit is often unset or wrong.
        sizes = np.linalg.svd(grid.affine[:3, :3], compute_uv=False)
        if not _VOXEL_SIZE_RANGE_MM[0] <= sizes.min() <= sizes.max() <= _VOXEL_SIZE_RANGE_MM[1]:
            raise DataError(f"{path} would have {grid}. Convert it again, in millimetres.")
        return cls(path, grid, math.prod(image.shape[3:]), image)

    @property
    def has_orientation(self) -> bool:
        """Whether the file records its left-right orientation. Plain Analyze does not."""
        header = self.image.header
        if "sform_code" in header:
            return bool(header["sform_code"] or header["qform_code"])
        return Path(self.image.file_map["mat"].filename).exists()

    def read_blocks(self, block_size: int, box: tuple[slice, ...] = ()) -> Generator[Singles]:
        """Stream `block_size` volumes at a time, as [volume, z, y, x], to bound memory use."""
        proxy = self.image.dataobj
        name = str(self.image.file_map["image"].filename)
        buffer = np.empty((min(block_size, self.volume_count), *self.grid.shape[::-1]), proxy.dtype)
        # Decompression dominates first-level run time, and ISA-L is much faster than zlib.
        opener: Any = igzip.open if name.lower().endswith(".gz") else open
        with _wrap_read_errors(self.path), opener(name, "rb") as file:
            file.seek(proxy.offset)
            for start in range(0, self.volume_count, block_size):
                part = buffer[: self.volume_count - start]
                if file.readinto(part.reshape(-1).view(np.uint8)) != part.nbytes:
                    raise EOFError("the data are truncated")
                block = part[:, *box].astype(np.float32)
                if (proxy.slope, proxy.inter) != (1, 0):
                    block *= np.float32(proxy.slope)
                    block += np.float32(proxy.inter)
                yield block
            file.read(1)  # reading to EOF verifies the gzip CRC

    def read_volumes(self) -> Iterator[Singles]:
        return (block[0].T for block in self.read_blocks(1))

    def read_volume(self) -> Singles:
        if self.volume_count > 1:
            raise DataError(f"{self.path} holds {self.volume_count} volumes; expected 1.")
        (volume,) = self.read_volumes()
        return volume

    def read_mask(self, grid: Grid) -> Bools:
        """Binarize (>= 0.5 for a probability map, otherwise nonzero) and resample to `grid`."""
        values = np.nan_to_num(self.read_volume())
        is_probability = values.min() >= -0.2 and values.max() <= 1.2  # allows spline overshoot
        binary_mask = values >= 0.5 if is_probability else values != 0
        mask: Bools = self.grid.resample_nearest(binary_mask, grid)
        if not mask.any():
            raise DataError(
                f"The mask {self.path} is empty, or is in another space than the images."
            )
        return mask


def write_image(grid: Grid, volume: NDArray[Any], path: Path) -> None:
    stored = volume.astype(np.uint8) if volume.dtype == bool else volume
    path.write_bytes(igzip.compress(grid.create_image(stored).to_bytes(), compresslevel=1, mtime=0))


def compute_fingerprint(path: Path | None) -> list[object]:
    """Name, size and mtime of an image's files. Hashing a scan would cost as much as a fit."""
    if path is None:
        return []
    files = [path.with_name(get_image_stem(path) + suffix) for suffix in (*IMAGE_SUFFIXES, ".mat")]
    files = list(dict.fromkeys([path, *files]))
    return [[f.name, f.stat().st_size, f.stat().st_mtime_ns] for f in files if f.exists()]


def shorten_paths(paths: Sequence[Path]) -> list[str]:
    """The paths' shortest suffixes of equal depth that are still distinct."""
    parts = [path.absolute().parts for path in paths]
    depth = next(
        k for k in range(1, 99) if len({components[-k:] for components in parts}) == len(set(parts))
    )
    return ["/".join(components[-depth:]) for components in parts]


def write_run(
    grid: Grid,
    volumes: Iterable[Singles],
    volume_count: int,
    tr: float,
    path: Path,
    max_value: float = 0,
) -> None:
    """Stream a 4D image to `path`: as float32, or as scaled int16 if `max_value` is nonzero."""
    header = grid.create_image(np.zeros((1, 1, 1, 1), np.int16 if max_value else np.float32)).header
    header.set_data_shape((*grid.shape, volume_count))
    header.set_zooms((*grid.voxel_sizes, tr))
    header.set_slope_inter(max_value / _MAX_INT16 or 1, 0)
    header.set_data_offset(header.single_vox_offset)
    is_compressed = path.suffix == ".gz"
    with igzip.IGzipFile(path, "wb", 1, mtime=0) if is_compressed else path.open("wb") as file:
        header.write_to(file)
        for volume in volumes:
            if max_value:
                volume = (volume / header["scl_slope"]).round().clip(-_MAX_INT16, _MAX_INT16)
            file.write(volume.astype(header.get_data_dtype()).tobytes("F"))
