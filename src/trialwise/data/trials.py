"""Validated trials."""

from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from trialwise.core.arrays import Bools, Floats, Ints
from trialwise.core.errors import DataError, format_list
from trialwise.core.option_syntax import format_option
from trialwise.data.options import EVERY_COLUMN, is_confirmed
from trialwise.data.ordering import compute_sequence_ids
from trialwise.data.participant_rows import ParticipantRows
from trialwise.data.raw_table import RawTable
from trialwise.data.task_spec import TaskSpec

HISTORY_PREFIX = "observed "


@dataclass(frozen=True, eq=False, repr=False)
class Trials(ParticipantRows):
    """`table` has a row per trial, in presentation order, and `participants` one per participant.

    Choices and states count from 1, and are NaN where missed. Outcomes are in the file's units;
    models see them divided by `outcome_scale`.
    """

    kind: TaskSpec
    options: int
    outcome_scale: float
    origin: pd.Index  # each row's file and row number
    position: Ints  # in the learning sequence, from 1, counting trials whose rows were deleted
    skipped: Ints  # the count of deleted rows directly before each row
    restarts: tuple[str, ...] = ()
    constants: dict[str, float] = field(default_factory=dict)  # the kind's
    labels: dict[str, list[str]] = field(default_factory=dict)
    subset_of: tuple[Trials, Ints] | None = None  # a subset's parent, and its row indices
    warnings: tuple[str, ...] = ()  # from reading; results save them
    # Exempt from the checks for miscoding. Only `read_trials` narrows this, so simulated trials
    # and those of a saved fit are never checked.
    confirmed_columns: tuple[str, ...] = (EVERY_COLUMN,)

    def __repr__(self) -> str:
        return (
            f"<{len(self):,} {self.kind.name} trials from {len(self.participants):,} participants>"
        )

    @property
    def raw(self) -> RawTable:
        """The table with its origin, for messages about a cell."""
        return RawTable(self.table.set_axis(self.origin))

    def tabulate_warnings(self) -> pd.DataFrame:
        """The reading warnings to save. Without any, it has no columns, and no file is written."""
        return pd.DataFrame({"warning": self.warnings} if self.warnings else {})

    def is_confirmed(self, column: str) -> bool:
        """Whether `column` is exempt from the checks for miscoding."""
        return is_confirmed(column, self.confirmed_columns)

    def validate_kind(self) -> Trials:
        """These trials, as the kind's own `validate` accepts or changes them."""
        validated = self.kind.validate(self) if self.kind.validate else None
        return self if validated is None else validated

    def count_scored_responses(self) -> Floats:
        """How many of each trial's `kind.responses` add to the likelihood."""
        count = sum(self.table[name].notna().to_numpy(float) for name in self.kind.responses)
        return np.where(self.table["scored"], count, 0.0)

    def get_history(self, column: str) -> Floats:
        """A response as later trials experienced it.

        In a one-step-ahead check, that is the real response, while `table` has the predicted one.
        """
        return self.table.get(HISTORY_PREFIX + column, self.table[column]).to_numpy(float)

    def get_sequence_ids(self) -> Ints:
        return compute_sequence_ids(self.table, self.restarts)

    def find_previous_rows(self) -> Ints:
        """The row index of the preceding trial in the same sequence, or -1 if it is absent."""
        sequence = self.get_sequence_ids()
        order = np.argsort(sequence, kind="stable")
        is_consecutive = (np.diff(sequence[order]) == 0) & (np.diff(self.position[order]) == 1)
        previous = np.full(len(self), -1)
        previous[order[1:][is_consecutive]] = order[:-1][is_consecutive]
        return previous

    def select(self, **criteria: object) -> Trials:
        """The trials with these values, as in `select(condition="reward", group=["a", "b"])`.

        "*" is any value, so `select(iq="*")` drops participants without one. The outcome scale
        is unchanged, so that parameters remain comparable.
        """
        return self.take_rows(self.match_rows(criteria))

    def take_rows(self, rows: Bools) -> Trials:
        subset = self.subset_rows(rows)
        parent, parent_rows = self.subset_of or (self, np.arange(len(self)))
        return replace(
            self,
            subset_of=(parent, parent_rows[rows]),
            table=subset.table,
            participants=subset.participants,
            origin=self.origin[rows],
            position=self.position[rows],
            skipped=self.skipped[rows],
        )

    def select_scored(self) -> Trials:
        scored = self.table["scored"].to_numpy()
        return self if scored.all() else self.take_rows(scored)

    def get_groups(self, column: str) -> "pd.Series[str]":
        """Each participant's label in `column`, which must be constant within participants."""
        labels, participant_index = self.get_labels(column), self.participant_index
        first_rows = np.unique(participant_index, return_index=True)[1]
        if labels.isna().any():
            unlabeled_ids = self.participants.index[np.unique(participant_index[labels.isna()])]
            raise DataError(
                f"Participant {format_list(unlabeled_ids, 5)} has no {column}. Fill it in."
            )
        if (varies := labels.codes != labels.codes[first_rows][participant_index]).any():
            row = int(varies.argmax())
            raise DataError(
                f"{self.raw.format_location(row)}: {column} changes to '{labels[row]}' "
                "within participant "
                f"{self.participants.index[participant_index[row]]}, so it cannot define groups. "
                f"Take one value at a time, as in "
                f"{format_option('select', {column: labels[row]})}."
            )
        return pd.Series(labels[first_rows].astype("str"), self.participants.index, name=column)


def require_trials(trials: object) -> None:
    if not isinstance(trials, Trials):
        raise DataError(
            f"Expected trials, not a {type(trials).__name__}. Use tw.read_trials first."
        )
