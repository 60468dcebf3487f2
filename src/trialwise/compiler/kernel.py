"""A compiled program with its data, called on NumPy arrays."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trialwise.compiler.layout import SimdLayout
from trialwise.core.arrays import Floats, Ints


@dataclass(frozen=True)
class Kernel:
    """A JIT-compiled function with its packed trials. `codegen` describes its arguments."""

    function: Any
    layout: SimdLayout
    data: NDArray[Any]
    output_count: int

    def _run(self, by_lane: Floats, spans: Ints, output: Floats) -> Floats:
        arrays = (by_lane, output, self.data, self.layout.starts, spans)
        self.function(*(array.ctypes.data for array in arrays), len(spans))
        return output

    def compute_totals(self, values: Floats, participant_index: Ints | None = None) -> Floats:
        """From [row, parameter] to [row, log-likelihood and then gradient].

        `participant_index` is per row, and ascending. The default is one row per participant.
        """
        layout = self.layout
        spans, lane = (
            (layout.spans, layout.participant_lanes)
            if participant_index is None
            else layout.replicate_blocks(participant_index)
        )
        by_lane = _scatter_to_lanes(values, lane, len(spans) * layout.lane_count)
        return self._run(by_lane, spans, np.empty((self.output_count, by_lane.shape[1])))[:, lane].T

    def compute_trial_outputs(self, values: Floats) -> Floats:
        """From [participant, parameter] to [expression, trial]."""
        layout = self.layout
        by_lane = _scatter_to_lanes(
            values, layout.participant_lanes, layout.block_count * layout.lane_count
        )
        output = np.empty((layout.starts[-1], self.output_count, layout.lane_count))
        self._run(by_lane, layout.spans, output)
        table = np.empty((self.output_count, len(layout.rows)))
        table[:, layout.rows] = output[layout.position, :, layout.lane].T
        return table

    def compute_block_outputs(self, block: int, draws: NDArray[Any]) -> Floats:
        """The first expression for one block, at each of [draw, parameter, lane in block].

        The result is [draw, flat index of (trial in block, lane)].
        """
        layout = self.layout
        start, stop = layout.starts[layout.spans[block]]
        output = np.empty((len(draws), stop - start, self.output_count, layout.lane_count))
        by_lane = np.array(draws.swapaxes(0, 1), float, order="C")
        self._run(by_lane, layout.spans[[block] * len(draws)], output)
        return output[:, :, 0].reshape(len(draws), -1)


def _scatter_to_lanes(values: Floats, lane: Ints, lane_count: int) -> Floats:
    """[row, parameter] as [parameter, lane]. Padding lanes copy the first row."""
    by_lane = np.repeat(values[:1].T.astype(float), lane_count, axis=1)
    by_lane[:, lane] = values.T
    return by_lane
