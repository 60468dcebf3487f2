"""Voxel grids: a shape and a voxel-to-world affine."""

from dataclasses import dataclass
from typing import Any

import nibabel as nib
import numpy as np
from nibabel import orientations
from nibabel.affines import apply_affine, from_matvec, voxel_sizes
from numpy.typing import NDArray

from trialwise.core.arrays import Bools, Floats
from trialwise.core.errors import DataError

_TOLERANCE_MM = 0.02  # headers store float32, and some programs round further
_XFORM_ALIGNED = 2  # NIFTI_XFORM_ALIGNED_ANAT: an unnamed space


@dataclass(frozen=True, eq=False)
class Grid:
    shape: tuple[int, ...]
    affine: Floats  # voxel indices to RAS millimetres
    space: int = _XFORM_ALIGNED

    @classmethod
    def from_image(cls, image: Any) -> Grid:
        codes = (int(image.header.get(name, 0)) for name in ("sform_code", "qform_code"))
        return cls(
            (*image.shape, 1, 1)[:3], image.affine, next(filter(None, codes), _XFORM_ALIGNED)
        )

    def __str__(self) -> str:
        sizes = " x ".join(f"{size:.4g}" for size in self.voxel_sizes)
        origin = ", ".join(f"{mm:.5g}" for mm in self.affine[:3, 3])
        return f"{' x '.join(map(str, self.shape))} voxels of {sizes} mm, starting at ({origin})"

    @property
    def voxel_sizes(self) -> Floats:
        return voxel_sizes(self.affine)

    @property
    def voxel_mm3(self) -> float:
        return float(abs(np.linalg.det(self.affine)))

    def to_world(self, indices: NDArray[Any]) -> Floats:
        """World coordinates of voxel `indices`, as [voxel, axis] in millimetres."""
        return apply_affine(self.affine, indices)

    def to_canonical(self) -> Grid:
        """The same voxels, in the axis order and directions closest to RAS."""
        orientation = orientations.io_orientation(self.affine)
        shape = tuple(self.shape[k] for k in np.argsort(orientation[:, 0]))
        return Grid(
            shape, self.affine @ orientations.inv_ornt_aff(orientation, self.shape), self.space
        )

    def _create_subgrid(self, origin: Any, shape: Any, steps: Any = (1, 1, 1)) -> Grid:
        transform = from_matvec(np.diag(steps).astype(float), origin)
        return Grid(tuple(map(int, shape)), self.affine @ transform, self.space)

    def crop(self, box: tuple[slice, ...]) -> Grid:
        return self._create_subgrid(
            [part.start for part in box], [part.stop - part.start for part in box]
        )

    def pad(self, voxel_count: int) -> Grid:
        return self._create_subgrid([-voxel_count] * 3, np.add(self.shape, 2 * voxel_count))

    def rescale(self, sizes: Floats) -> Grid:
        """A grid with the same field of view and voxel `sizes`."""
        steps = sizes / self.voxel_sizes
        return self._create_subgrid([0, 0, 0], np.subtract(self.shape, 1) // steps + 1, steps)

    def reorient(self, volume: NDArray[Any], target: Grid, names: tuple[str, str]) -> Any:
        """Reorient `volume` to `target`, which may differ only by axis flips and permutation."""
        orientation = orientations.ornt_transform(
            orientations.io_orientation(self.affine), orientations.io_orientation(target.affine)
        )
        reoriented = orientations.apply_orientation(volume, orientation)
        affine = self.affine @ orientations.inv_ornt_aff(orientation, self.shape)
        corners = (np.indices((2, 2, 2)).reshape(3, -1).T * target.shape).astype(float)
        max_distance = np.abs(apply_affine(affine, corners) - target.to_world(corners)).max()
        if reoriented.shape[:3] != target.shape or max_distance > _TOLERANCE_MM:
            rotation_hint = " Their axis orientations differ." * (str(self) == str(target))
            raise DataError(
                f"{names[0]} has {self}, but {names[1]} has {target}.{rotation_hint} "
                "Normalise all images to the same space and resolution."
            )
        return reoriented

    def require_same(self, other: Grid, names: tuple[str, str]) -> None:
        self.reorient(np.broadcast_to(False, self.shape), other, names)

    def resample_nearest(self, volume: NDArray[Any], target: Grid) -> Any:
        """Resample `volume` to `target` by nearest neighbour, with 0 outside this grid."""
        from scipy import ndimage

        mapping = np.linalg.solve(self.affine, target.affine).round(6)
        return ndimage.affine_transform(
            volume, mapping, output_shape=target.shape, order=0, mode="grid-constant"
        )

    def create_image(self, volume: NDArray[Any]) -> Any:
        image = nib.Nifti1Image(volume, self.affine)
        image.set_sform(self.affine, self.space)
        image.set_qform(self.affine, self.space)
        image.header.set_xyzt_units("mm", "sec")
        return image


def unmask(values: NDArray[Any], mask: Bools, fill_value: float = np.nan) -> Any:
    """Scatter `values` into the voxels of `mask`, with `fill_value` elsewhere."""
    volume = np.full(mask.shape, fill_value, np.float32 if values.dtype.kind == "f" else np.int32)
    volume[mask] = values
    return volume
