"""The NetCDF file of a saved fit, with its format version and checksum.

Version 2 ends with a trailer, which NetCDF readers ignore: `_TRAILER_MAGIC`, then the SHA-256
digest of all earlier bytes. It is verified before parsing, since HDF5 can loop forever on a damaged
file. Version 1 has no trailer, and is verified against its directory's manifest.
"""

import hashlib
import io
import mmap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import h5netcdf
import xarray as xr

from trialwise.core.errors import TrialwiseError
from trialwise.storage.manifest import MANIFEST_NAME, differs_from_manifest

FORMAT_VERSION = 2
_TRAILER_MAGIC = b"trialwise-sha256"
_DIGEST_SIZE = hashlib.sha256().digest_size
# HDF5 stores this attribute's name in the file's first bytes, which reveals a lost trailer.
_CHECKSUM_ATTRIBUTE, _HEADER_SIZE = "trialwise_checksum", 4096


def encode_archive(attributes: Mapping[str, str], groups: Mapping[str, xr.Dataset]) -> bytes:
    """`to_netcdf` would import all of Dask if it could, which takes longer than a small fit."""
    root = {"trialwise_format": FORMAT_VERSION, _CHECKSUM_ATTRIBUTE: "sha256", **attributes}
    buffer = io.BytesIO()
    with h5netcdf.File(buffer, "w") as file:
        for name, dataset in {"/": xr.Dataset(attrs=root), **groups}.items():
            dataset.dump_to_store(xr.backends.H5NetCDFStore(file, name, "w"))
    buffer.seek(0, io.SEEK_END)
    buffer.write(_TRAILER_MAGIC)
    buffer.write(hashlib.sha256(buffer.getbuffer()).digest())
    return buffer.getvalue()


@contextmanager
def open_archive(file: Path) -> Iterator[xr.DataTree]:
    """A failure to decode the tree inside the block is reported as damage to `file`."""
    if not file.is_file():
        raise TrialwiseError(f"There is no saved fit at {file}.")
    _verify_checksum(file)
    try:
        with xr.open_datatree(file, engine="h5netcdf") as tree:
            if "trialwise_format" not in tree.attrs:
                raise TrialwiseError(f"{file} was not saved by trialwise.")
            if tree.attrs["trialwise_format"] > FORMAT_VERSION:
                raise TrialwiseError(f"{file} was saved by a newer trialwise. Upgrade to open it.")
            yield tree
    except TrialwiseError, MemoryError:
        raise
    except Exception as error:  # HDF5 and the decoders each raise their own types
        raise TrialwiseError(f"{file} is damaged, or is not a saved fit: {error}") from None


def _verify_checksum(file: Path) -> None:
    damaged = f"{file} is damaged, or was changed by another program"
    remedy = "Restore it from a backup, or fit again."
    match _verify_trailer(file):
        case False:
            raise TrialwiseError(f"{damaged}: its checksum does not match. {remedy}")
        case None if differs_from_manifest(file):
            raise TrialwiseError(
                f"{damaged}: it does not match its checksum in {MANIFEST_NAME}. {remedy} If you "
                "copied it over another fit's file, move it to a new directory."
            )


def _verify_trailer(file: Path) -> bool | None:
    """Return whether the digest matches, or None if the file was written without one."""
    content_size = file.stat().st_size - _DIGEST_SIZE
    with file.open("rb") as stream:
        header = stream.read(_HEADER_SIZE)
        stream.seek(max(0, content_size - len(_TRAILER_MAGIC)))
        magic, expected = stream.read(len(_TRAILER_MAGIC)), stream.read()
        if magic != _TRAILER_MAGIC:
            return False if _CHECKSUM_ATTRIBUTE.encode() in header else None
        with mmap.mmap(stream.fileno(), content_size, access=mmap.ACCESS_READ) as content:
            return hashlib.sha256(content).digest() == expected
