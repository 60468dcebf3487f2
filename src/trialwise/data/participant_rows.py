"""Rows that belong to participants, such as trials or images, with the participants table."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from trialwise.core.arrays import Bools, Ints
from trialwise.core.errors import DataError, format_list, format_unknown
from trialwise.data.options import to_strings
from trialwise.data.ordering import compute_group_ids
from trialwise.data.raw_table import RawTable, find_name


@dataclass(frozen=True, eq=False, repr=False)
class ParticipantRows:
    """The categories of the table's `participant` are the index of `participants`."""

    table: pd.DataFrame
    participants: pd.DataFrame

    def __len__(self) -> int:
        return len(self.table)

    @cached_property
    def participant_index(self) -> Ints:
        """Each row's index in `participants`."""
        return compute_group_ids(self.table, ["participant"])

    def locate_column(self, column: str) -> tuple[pd.DataFrame, str]:
        """The table that has `column`, preferring `participants`, and the column's name there."""
        for table in (self.participants, self.table):
            if (name := find_name(column, table.columns)) is not None:
                return table, name
        available = [*self.participants.columns, *self.table.columns]
        hint = (
            "" if len(self.participants.columns) else " Give a participants table if it is there."
        )
        raise DataError(format_unknown("column", column, available) + hint)

    def get_labels(self, column: str) -> Any:
        """Each row's label in a column of the participants table, or else of the rows."""
        table, name = self.locate_column(column)
        labels = RawTable(table).read_labels(name, exact=True, blanks=[""])
        return labels if table is self.table else labels[self.participant_index]

    def match_rows(self, criteria: Mapping[str, object]) -> Bools:
        """The mask of rows that match every column of `criteria`. "*" matches any value."""
        is_match = np.ones(len(self), bool)
        for name, values in criteria.items():
            labels = self.get_labels(name)
            if (requested := to_strings(values)) == ("*",):
                is_match &= labels.notna()
                continue
            available = {text.casefold(): text for text in labels.categories}
            for text in requested:
                if text.casefold() not in available:
                    raise DataError(format_unknown(name, text, labels.categories))
            is_match &= labels.isin([available[text.casefold()] for text in requested])
        if not is_match.any():
            raise DataError(f"No row has all of these values: {format_list(criteria.items())}.")
        return is_match

    def subset_rows(self, rows: Bools) -> ParticipantRows:
        """The selected `rows`, and only their participants."""
        table = self.table[rows].reset_index(drop=True)
        for name in table.select_dtypes("category"):
            table[name] = table[name].cat.remove_unused_categories()
        participants = self.participants.loc[table["participant"].cat.categories]
        return ParticipantRows(table, participants.rename_axis("participant"))
