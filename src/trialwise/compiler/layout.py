"""The SIMD data layout: a block of participants runs in lockstep, one per lane."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from trialwise.core.arrays import Floats, Ints


@dataclass(frozen=True)
class SimdLayout:
    """A block interleaves its participants' longest sequences, then their next longest, and so on.

    Participants with similar trial counts share a block, to minimize padding.
    """

    lane_count: int
    participant_lanes: Ints  # by participant
    rows: Ints  # indices into the table
    position: Ints  # of each row, along the trial axis
    lane: Ints  # of each row, within its block
    starts: Ints
    spans: Ints  # [block, 2]: its first sequence, and the one after its last

    @property
    def block_count(self) -> int:
        return len(self.spans)

    def pack(self, columns: Sequence[tuple[Floats, float]], dtype: DTypeLike) -> NDArray[Any]:
        """Pack (values, padding value) `columns` as [trial, column, lane in block]."""
        packed = np.empty((self.starts[-1], len(columns), self.lane_count), dtype)
        for k, (values, padding) in enumerate(columns):
            packed[:, k] = padding
            packed[self.position, k, self.lane] = values[self.rows]
        return packed

    def get_block_rows(self, block: int) -> tuple[Ints, Ints]:
        """A block's table rows, and their flat indices into its [trial, lane] array."""
        start, stop = self.starts[self.spans[block]]
        is_in_block = (start <= self.position) & (self.position < stop)
        return self.rows[is_in_block], (
            self.position[is_in_block] - start
        ) * self.lane_count + self.lane[is_in_block]

    def replicate_blocks(self, participant_index: Ints) -> tuple[Ints, Ints]:
        """The spans and lanes for `participant_index`, which is sorted and may have duplicates."""
        occurrence = np.arange(len(participant_index)) - np.searchsorted(
            participant_index, participant_index
        )
        block, lane = np.divmod(self.participant_lanes[participant_index], self.lane_count)
        copy_counts = np.zeros(self.block_count, np.int64)
        np.maximum.at(copy_counts, block, occurrence + 1)
        block_offsets = copy_counts.cumsum() - copy_counts
        return self.spans.repeat(copy_counts, axis=0), (
            block_offsets[block] + occurrence
        ) * self.lane_count + lane


def build_simd_layout(
    rows: Ints, sequence: Ints, participant: Ints, id_order: Ints, lane_count: int
) -> SimdLayout:
    """`sequence` and `participant` are the indices of each of `rows`, which are in time order."""
    order = np.argsort(sequence, kind="stable")
    rows, sequence, participant = rows[order], sequence[order], participant[order]
    first_row = np.flatnonzero(np.diff(sequence, prepend=-1))
    length, sequence_participant = np.diff(first_row, append=len(rows)), participant[first_row]

    # Ties break by ID, so that participant order in a file cannot change a seeded result.
    participant_count = len(id_order)
    trial_counts = np.bincount(participant, minlength=participant_count)
    participant_lanes = np.argsort(np.lexsort((np.argsort(id_order), -trial_counts)))
    block = participant_lanes[sequence_participant] // lane_count
    by_length = np.lexsort((-length, sequence_participant))
    rank = np.empty_like(by_length)
    rank[by_length] = np.arange(len(sequence_participant)) - np.searchsorted(
        sequence_participant[by_length], sequence_participant[by_length]
    )

    sequence_counts = np.zeros(-(-participant_count // lane_count), np.int64)
    np.maximum.at(sequence_counts, block, rank + 1)
    first_sequence = np.concatenate([[0], sequence_counts.cumsum()])
    slot = first_sequence[block] + rank
    max_lengths = np.zeros(first_sequence[-1], np.int64)
    np.maximum.at(max_lengths, slot, length)
    starts = np.concatenate([[0], max_lengths.cumsum()])

    position = np.arange(len(rows)) + np.repeat(starts[slot] - first_row, length)
    lane = participant_lanes[participant] % lane_count
    spans = np.stack([first_sequence[:-1], first_sequence[1:]], axis=1)
    return SimdLayout(lane_count, participant_lanes, rows, position, lane, starts, spans)
