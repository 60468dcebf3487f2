"""A formula's variables: factors and covariates, between or within participants."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from trialwise.core.arrays import Bools, Floats, Ints
from trialwise.core.errors import DataError, TrialwiseError, format_list
from trialwise.core.option_syntax import format_option
from trialwise.data.missing_codes import find_column_codes
from trialwise.data.participant_rows import ParticipantRows
from trialwise.data.raw_table import normalize_name
from trialwise.data.trials import Trials
from trialwise.stats import dataframes

MAX_LEVELS, MIN_GROUP_SIZE = 50, 3
_BASELINE_LEVELS = ("baseline", "sham", "pre", "before", "off")
_CALL_PATTERN = re.compile(r"(factor|C|scale|log|sqrt)\(([^()]+)\)|(I)\(([^()]+?)\s*\*\*\s*2\)")


def standardise(values: Floats) -> Floats:
    """Z-scores, rounded so that the draws are invariant to the unit and the row order."""
    scores: Floats = np.round((values - np.nanmean(values)) / np.nanstd(values, ddof=1), 8)
    return scores


def detect_outliers(values: Floats) -> Bools:
    """Tukey's fences at 5 IQRs, over the distinct values so that a floor effect is harmless."""
    low, high = np.quantile(np.unique(values), [0.25, 0.75], method="nearest")
    is_outlier: Bools = np.maximum(low - values, values - high) > 5 * (high - low)
    return is_outlier & (high > low)


_TRANSFORMS: dict[str, Callable[[Floats], Floats]] = {
    "log": np.log,
    "sqrt": np.sqrt,
    "I": lambda values: standardise(values) ** 2,
}


@dataclass(frozen=True)
class Variable:
    """`values` has a row per scored trial: a covariate's values, or indices into `levels`."""

    name: str
    column: str
    values: Floats
    levels: Sequence[str] = ()  # the reference is first
    transform: Callable[[Floats], Floats] = np.positive

    def collapse_by_unit(self, unit_index: Ints, unit_count: int) -> Floats | None:
        """The value per unit (NaN if it has no trials), or None if it varies within a unit."""
        unit_values = np.full(unit_count, np.nan)
        unit_values[unit_index] = self.values
        return unit_values if (unit_values[unit_index] == self.values).all() else None


class Variables:
    """Resolves variables in `rows` and its participants table, using only scored trials."""

    def __init__(self, rows: ParticipantRows, references: Sequence[str]) -> None:
        self.rows, self.references = rows, references
        self.scored, self._responses = np.ones(len(rows), bool), ["participant"]
        if isinstance(rows, Trials):
            self.scored = rows.count_scored_responses() > 0
            self._responses += [*rows.kind.coded_columns, *rows.kind.measurements]
        self.participant_index = rows.participant_index[self.scored]
        self.cache: dict[str, Variable] = {}

    def __getitem__(self, expression: str) -> Variable:
        if expression not in self.cache:
            self.cache[expression] = self._parse_variable(expression)
        return self.cache[expression]

    def order_levels(self, labels: "pd.Series[str]") -> list[str]:
        """A factor's levels, starting with the reference."""
        present, column = set(labels.str.casefold()), normalize_name(labels.name)
        pairs = (text.partition("=") for text in self.references)
        reference_candidates = [
            level.strip() for name, _, level in pairs if level and normalize_name(name) == column
        ]
        reference_candidates += [
            text for text in (*self.references, *_BASELINE_LEVELS) if text.casefold() in present
        ]
        return dataframes.list_levels(
            labels, reference_candidates[0] if reference_candidates else None
        )

    def collect_warnings(self, variable: Variable) -> list[str]:
        """Warnings about small groups, outliers, and numbers that may be group codes."""
        column, values, ids = variable.column, variable.values, self.rows.participants.index
        if variable.levels:
            sizes = pd.Series(self.participant_index).groupby(values).nunique()
            small_levels = [
                variable.levels[int(level)] for level in sizes.index[sizes < MIN_GROUP_SIZE]
            ]
            return [
                f"Fewer than {MIN_GROUP_SIZE} people have {column} = {format_list(small_levels)}. "
                f"Check the spelling. With so few, groups by {column} do not get their own SDs."
            ] * bool(small_levels)
        if (is_outlier := detect_outliers(values)).any() and variable.transform is np.positive:
            outlier_ids = format_list(ids[np.unique(self.participant_index[is_outlier])], 5)
            return [
                f"Participant {outlier_ids} has an extreme {column}, which can decide its slope."
            ]
        distinct = np.unique(values)
        if distinct[0] >= 0 and distinct[-1] <= 9:
            return []  # `is_numeric_predictor` has already required a declaration
        return [
            f"{column} is taken as a number, with one slope. If its values name groups, write "
            f"factor({column})."
        ] * bool(len(distinct) <= 5 and (np.diff(distinct) == 1).all())

    def _parse_variable(self, expression: str) -> Variable:
        function, argument = "", expression
        if expression in (*self.rows.table, *self.rows.participants):
            pass
        elif call := _CALL_PATTERN.fullmatch(expression):
            function, argument = (part.strip("` ") for part in call.groups() if part)
        elif re.fullmatch(r"[\w.]+\(.*\)", expression):
            raise TrialwiseError(
                f"A formula can use factor(x), log(x), sqrt(x) and I(x^2), but not {expression}. "
                "Add it to the table as a column."
            )
        table, column = self.rows.locate_column(argument)
        if table is self.rows.table and column in self._responses:
            raise TrialwiseError(f"{column} cannot be a predictor.")
        labels = self.rows.get_labels(column)[self.scored].remove_unused_categories()
        self._require_complete(column, labels.isna())
        if len(labels.categories) < 2:
            raise DataError(f"{column} is constant, so its effect cannot be estimated.")
        # Groups are often coded as numbers, so a column with two values is treated as a factor.
        is_coded = not function and len(labels.categories) == 2
        is_text = not function and not dataframes.is_numeric_predictor(self.rows, column)
        if function in ("factor", "C") or is_coded or is_text:
            if len(labels.categories) > MAX_LEVELS:
                raise DataError(f"{column} has more than the limit of {MAX_LEVELS} levels.")
            levels = self.order_levels(pd.Series(labels.categories, name=column))
            return Variable(column, column, labels.reorder_categories(levels).codes * 1.0, levels)
        values = np.asarray(dataframes.read_numbers(table, column), float)
        values = values[self.scored] if table is self.rows.table else values[self.participant_index]
        self._require_complete(column, np.isnan(values))
        self._check_missing_codes(column, values)
        if function in ("log", "sqrt") and (
            values.min() < 0 or (function == "log" and 0 in values)
        ):
            raise DataError(
                f"{expression} needs positive values, but {column} is {values.min():g}."
            )
        name = expression.replace(" ** ", "^") if function in _TRANSFORMS else column
        return Variable(name, column, values, transform=_TRANSFORMS.get(function, np.positive))

    def _check_missing_codes(self, column: str, values: Floats) -> None:
        """For the trial-level predictors that `read_trials` does not check."""
        rows = self.rows
        if not isinstance(rows, Trials) or rows.is_confirmed(column):
            return
        # The detector depends on the sample size, so count a between-person value once.
        participant_values = Variable(column, column, values).collapse_by_unit(
            self.participant_index, len(rows.participants)
        )
        codes = find_column_codes(
            column, values if participant_values is None else participant_values
        )
        if (is_code := np.isin(values, codes)).any():
            code = values[is_code][0]
            participant = rows.participants.index[self.participant_index[is_code][0]]
            recode = format_option("recode", {column: {code: "NA"}})
            raise DataError(
                f"Participant {participant} has {column} = {code:g}, which looks like a code for a "
                f"missing value. If it is one, add {recode}. "
                f"If it is a real value, add {format_option('confirm', column)}."
            )

    def _require_complete(self, column: str, is_missing: Bools) -> None:
        if is_missing.any():
            incomplete_ids = self.rows.participants.index[
                np.unique(self.participant_index[is_missing])
            ]
            raise DataError(
                f"Participant {format_list(incomplete_ids, 5)} has no {column}. Fill it in, "
                f"or exclude the incomplete rows with {format_option('select', {column: '*'})}."
            )
