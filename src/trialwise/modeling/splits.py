"""A parameter with a separate value for each condition or visit of a participant."""

from dataclasses import dataclass

import numpy as np

from trialwise.core.arrays import Ints
from trialwise.core.errors import DataError, format_list
from trialwise.data.trials import Trials


@dataclass(frozen=True)
class Split:
    """Each of `cells` holds one label for each of the columns `factors`."""

    factors: tuple[str, ...]
    cells: tuple[tuple[str, ...], ...]

    @property
    def labels(self) -> list[str]:
        return [", ".join(cell) for cell in self.cells]

    def get_cell_indices(self, trials: Trials) -> Ints:
        """Each trial's cell, or -1 if it adds no likelihood and is in none."""
        columns = [trials.get_labels(factor) for factor in self.factors]
        cell_indices = np.full(len(trials), -1)
        for k, cell in enumerate(self.cells):
            matches = [column == label for column, label in zip(columns, cell, strict=True)]
            cell_indices[np.all(matches, axis=0)] = k
        if (is_unmatched := (cell_indices < 0) & (trials.count_scored_responses() > 0)).any():
            raise DataError(
                f"{trials.raw.format_location(int(is_unmatched.argmax()))}: the model has no "
                f"parameters for this trial's {format_list(self.factors)}. It has them for "
                f"{format_list(self.labels)}."
            )
        return cell_indices


def is_constant_within(cells: Ints, sequence: Ints) -> bool:
    """Whether each sequence lies in one cell. `cells` is from `Split.get_cell_indices`."""
    cell, last_cell = np.maximum(cells, 0), np.empty(sequence.max() + 1, np.int64)
    last_cell[sequence] = cell
    return bool((last_cell[sequence] == cell).all())
