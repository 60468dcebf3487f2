"""Atlases: an integer label image and its lookup table."""

import csv
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from trialwise.core.arrays import Bools, Ints
from trialwise.core.errors import DataError, TrialwiseError, format_list, format_unknown
from trialwise.data.formats.delimited import decode_file
from trialwise.data.raw_table import (
    RawTable,
    ReaderHints,
    format_cell,
    normalize_name,
    parse_number,
)
from trialwise.data.sources import open_table
from trialwise.imaging.files import ImageFile, PathLike, get_image_stem, is_image
from trialwise.imaging.grid import Grid
from trialwise.imaging.template import XFORM_MNI, load_mni_template

STANDARD_ATLASES: dict[str, tuple[str, dict[str, str]]] = {
    "aal": ("fetch_atlas_aal", {"version": "SPM12"}),
    "harvard-oxford-cortical": (
        "fetch_atlas_harvard_oxford",
        {"atlas_name": "cort-maxprob-thr25-1mm"},
    ),
    "harvard-oxford-subcortical": (
        "fetch_atlas_harvard_oxford",
        {"atlas_name": "sub-maxprob-thr25-1mm"},
    ),
}
_CODE_COLUMNS = ("index", "idx", "id", "code", "value", "number", "roi", "label")
_NAME_COLUMNS = ("name", "label", "region", "structure", "description", "abbreviation")
_XFORM_TALAIRACH, _MIN_OVERLAP = 3, 0.95
type _LabelPairs = list[tuple[int, str]]  # codes and their names
_HEMISPHERE_TOKENS = {"l", "r", "left", "right", "lh", "rh"}


def _tokenize(label: str) -> list[str]:
    return re.findall(r"[^\W_]+", label.casefold())


@dataclass(frozen=True, eq=False)
class Atlas:
    name: str
    grid: Grid
    codes: Ints  # 0 is background
    labels: dict[int, str]

    def resample_codes(self, grid: Grid) -> Ints:
        codes: Ints = self.grid.resample_nearest(self.codes, grid)
        return codes

    def find_codes(self, name: str) -> list[int]:
        """The codes whose label is `name`, in either hemisphere: Caudate matches Caudate_L."""
        name_tokens = _tokenize(name)
        return [
            code
            for code, label in self.labels.items()
            if name_tokens
            in (
                _tokenize(label),
                [token for token in _tokenize(label) if token not in _HEMISPHERE_TOKENS],
            )
        ]

    def require_mni(self) -> None:
        """Check that its regions lie in the template's brain, and its field of view covers it."""
        from scipy import ndimage

        mni_template = load_mni_template()
        dilated_brain = mni_template.grid.resample_nearest(
            ndimage.binary_dilation(mni_template.brain, iterations=3), self.grid
        )
        brain_overlap = dilated_brain[self.codes > 0].mean()
        brain_coverage = self.grid.resample_nearest(
            np.ones(self.grid.shape, bool), mni_template.grid
        )[mni_template.brain].mean()
        if self.grid.space == _XFORM_TALAIRACH or min(brain_overlap, brain_coverage) < _MIN_OVERLAP:
            raise DataError(
                f"The atlas {self.name} is not in MNI space: {brain_overlap:.0%} of it lies in the "
                f"template's brain, of which its image spans {brain_coverage:.0%}"
                + ", and its header says Talairach" * (self.grid.space == _XFORM_TALAIRACH)
                + ". Use an MNI atlas."
            )

    def get_masked_codes(self, grid: Grid, mask: Bools) -> Ints:
        """The code of each voxel in `mask`."""
        if not (codes := self.resample_codes(grid)[mask]).any():
            raise DataError(f"The atlas {self.name} does not overlap the images. Check its space.")
        return codes


type Atlases = PathLike | Atlas | Sequence[PathLike | Atlas]


def read_atlases(sources: Atlases, grid: Grid) -> list[Atlas]:
    """Read atlases, which must be in MNI space if `grid` is."""
    source_list = [sources] if isinstance(sources, str | os.PathLike | Atlas) else sources
    atlases = [
        source if isinstance(source, Atlas) else read_atlas(source) for source in source_list
    ]
    for atlas in atlases if grid.space == XFORM_MNI else ():
        atlas.require_mni()
    return atlases


def read_atlas(source: PathLike) -> Atlas:
    """Read a standard atlas by name, an image with a sidecar label file, or "IMAGE,LABELS"."""
    text = str(source)
    if text.casefold() in STANDARD_ATLASES:
        return _fetch_atlas(text.casefold())
    if not (files := find_atlas_files(text)):
        raise TrialwiseError(
            f"{format_unknown('atlas', text, STANDARD_ATLASES)} Or name an image file."
        )
    file = ImageFile.open(files[0])
    labels = _read_labels(files[1]) if files[1:] else None
    return _create_atlas(get_image_stem(file.path), file.grid, file.read_volume(), labels)


def find_atlas_files(text: str) -> list[Path]:
    """The image path, then the label file if there is one. Empty for a standard atlas."""
    image, _, labels = (text, "", "") if is_image(text) else text.rpartition(",")
    if not is_image(image):
        return []
    path = Path(image).expanduser()
    sidecar_files = (
        path.with_name(get_image_stem(path) + suffix)
        for suffix in (".tsv", ".csv", ".nii.txt", ".txt", ".xml")
    )
    return [
        path,
        *([Path(labels).expanduser()] if labels else filter(Path.is_file, sidecar_files)),
    ][:2]


def _create_atlas(name: str, grid: Grid, values: Any, labels: dict[int, str] | None) -> Atlas:
    values = np.nan_to_num(values)
    if np.abs(values - values.round()).max() > 0.01:
        raise DataError(
            f"The atlas {name} has non-integer values. Each region needs an integer code."
        )
    codes = values.round().astype(np.int64)
    image_codes = [int(code) for code in np.unique(codes) if code]
    if labels and (unlabelled := [code for code in image_codes if code not in labels]):
        raise DataError(
            f"The atlas {name} has codes {format_list(unlabelled, 3)}, which its labels do not "
            "list. Check whether the labels are indexed from 0."
        )
    return Atlas(
        name, grid, codes, {code: (labels or {}).get(code, str(code)) for code in image_codes}
    )


def _fetch_atlas(name: str) -> Atlas:
    from nilearn import datasets, image

    fetcher, keywords = STANDARD_ATLASES[name]
    try:
        dataset = getattr(datasets, fetcher)(verbose=0, **keywords)
    except OSError as error:
        raise TrialwiseError(
            f"The atlas {name} could not be downloaded ({type(error).__name__}). Go online once, "
            "or name an atlas's file."
        ) from None
    maps = image.load_img(dataset.maps)
    labels = dict(zip(map(int, dataset.lut["index"]), dataset.lut["name"], strict=True))
    return _create_atlas(name, Grid.from_image(maps), maps.get_fdata(), labels)


def _read_labels(path: Path) -> dict[int, str]:
    """Read a BIDS table with a header, lines of a code and a name, or FSL's or SPM's XML."""
    text = decode_file(path)
    lines = [line.strip() for line in text.splitlines() if line.strip() and line[0] != "#"]
    if path.suffix.lower() == ".xml":
        pairs = _parse_xml_labels(path, text)
    elif lines and _is_header(lines[0]):
        pairs = _read_label_table(path)
    else:
        pairs = _parse_headerless_labels(lines)
    if not (labels := dict(pairs)):
        raise DataError(f"{path} lists no labels. Each line needs a number, and then its name.")
    if conflicting := [code for code, name in pairs if labels[code] != name]:
        raise DataError(f"{path} has several names for {conflicting[0]}. Keep one.")
    return labels


def _is_header(line: str) -> bool:
    has_code_column = not line[0].isdecimal() and not set(_tokenize(line)).isdisjoint(_CODE_COLUMNS)
    return has_code_column or not re.search(r"\d", line)


def _read_label_table(path: Path) -> _LabelPairs:
    expected = {*_CODE_COLUMNS, *_NAME_COLUMNS}
    raw = open_table(path, ReaderHints(expected, set(), set(), set()))
    raw = RawTable(raw.cells.rename(columns=normalize_name))
    code = next((name for name in _CODE_COLUMNS if name in raw.cells), None)
    name = next((name for name in _NAME_COLUMNS if name in raw.cells and name != code), None)
    if code is None or name is None:
        raise DataError(f"{path} needs the columns index and name.")
    codes = raw.read_numbers(code)
    raw.reject_rows(codes % 1 != 0, code, "Give the region's number in the image.")
    return list(zip(map(int, codes), map(format_cell, raw.cells[name]), strict=True))


def _parse_headerless_labels(lines: Sequence[str]) -> _LabelPairs:
    """Trailing numbers (colours, other codes) are dropped unless they make the names unique."""
    separator = next(
        (s for s in "\t;|," if all(re.match(rf"[^ ]*{re.escape(s)}", x) for x in lines)), " "
    )
    rows = [
        [cell for cell in row if cell]
        for row in csv.reader(lines, delimiter=separator, skipinitialspace=True)
    ]
    codes, names = [], []
    for row in rows:
        numbers = [parse_number(cell) for cell in row]
        name_index = next((k for k, number in enumerate(numbers) if number is None), len(row))
        if 0 < name_index < len(row) and (code := numbers[0] or 0.0).is_integer():
            codes.append(int(code))
            names.append(
                tuple(row[name_index:] if separator == " " else row[name_index : name_index + 1])
            )
    while names and all(len(tokens) > 1 and tokens[-1].isdecimal() for tokens in names):
        if len(set(truncated := [tokens[:-1] for tokens in names])) < len(set(names)):
            break
        names = truncated
    return list(zip(codes, map(" ".join, names), strict=True))


def _parse_xml_labels(path: Path, text: str) -> _LabelPairs:
    try:
        root = ElementTree.fromstring(text)
        # FSL indexes a probabilistic atlas's labels from 0, but its maxprob image from 1.
        index_offset = root.findtext(".//type", "").lower().startswith("probab")
        return [
            (
                int(label.get("index") or label.findtext("index", "")) + index_offset,
                label.findtext("name") or (label.text or "").strip(),
            )
            for label in root.iter("label")
        ]
    except (ElementTree.ParseError, ValueError) as error:
        raise DataError(f"{path} is not an atlas's XML file: {error}.") from None
