"""Cluster labelling with 18-connectivity, as in SPM. Visits only suprathreshold voxels."""

from itertools import product

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from trialwise.core.arrays import Bools, Floats, Ints

_MAX_PEAKS_PER_CLUSTER, _MIN_PEAK_DISTANCE_MM = 3, 8


class VoxelLattice:
    """Linear indices of a mask's voxels, in which neighbours have constant offsets in every map."""

    def __init__(self, mask: Bools) -> None:
        self.indices: Ints = np.argwhere(mask)
        _, rows, columns = shape = np.add(mask.shape, 1)  # padding prevents wraparound
        strides = np.array([rows * columns, columns, 1])
        self._linear_indices, self._map_stride = self.indices @ strides, int(shape.prod())
        offsets = [
            offset for offset in product((-1, 0, 1), repeat=3) if 0 in offset and offset > (0, 0, 0)
        ]
        self._neighbour_offsets = np.array(offsets) @ strides

    def find_adjacent_pairs(self, voxels: Ints, map_indices: Ints) -> tuple[Ints, Ints]:
        """Adjacent pairs of voxels within the same map, as indices into `voxels`."""
        keys = map_indices * self._map_stride + self._linear_indices[voxels]
        order = np.argsort(keys)
        keys = keys[order]
        neighbour_keys = keys + self._neighbour_offsets[:, None]
        matches = np.searchsorted(keys[:-1], neighbour_keys)
        is_adjacent = keys[matches] == neighbour_keys
        return order[np.nonzero(is_adjacent)[1]], order[matches[is_adjacent]]

    def label_clusters(self, voxels: Ints, map_indices: Ints) -> Ints:
        """The zero-based connected-component label of each voxel."""
        first, second = self.find_adjacent_pairs(voxels, map_indices)
        graph = sparse.coo_array((np.ones(len(first)), (first, second)), (len(voxels),) * 2)
        return connected_components(graph, directed=False)[1]

    def find_local_maxima(self, voxels: Ints, map_indices: Ints, heights: Floats) -> Bools:
        """Whether each voxel has no neighbour with a greater height."""
        is_maximum = np.ones(len(voxels), bool)
        pairs = self.find_adjacent_pairs(voxels, map_indices)
        for voxel, neighbour in (pairs, pairs[::-1]):
            is_maximum[voxel[heights[voxel] < heights[neighbour]]] = False
        return is_maximum


def select_separated_peaks(positions: Floats) -> list[int]:
    """Indices of the peaks to report, from a cluster's local maxima in descending height."""
    selected: list[int] = []
    is_eligible = np.ones(len(positions), bool)
    while is_eligible.any() and len(selected) < _MAX_PEAKS_PER_CLUSTER:
        selected.append(int(is_eligible.argmax()))
        is_eligible &= (
            np.linalg.norm(positions - positions[selected[-1]], axis=1) > _MIN_PEAK_DISTANCE_MM
        )
    return selected
