"""Builds the second-level GLM from a formula: its design matrix and t contrasts."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations, product

import numpy as np
import pandas as pd

from trialwise.core.arrays import Floats, Ints, find_dependent_columns
from trialwise.core.errors import DataError, TrialwiseError, format_list, format_unknown
from trialwise.core.option_syntax import format_option
from trialwise.data.participant_rows import ParticipantRows
from trialwise.data.raw_table import normalize_name
from trialwise.inference.design.formulas import Predictors, parse_right_hand_side
from trialwise.inference.design.variables import MIN_GROUP_SIZE, Variable, Variables

MEAN = "mean"
_MIN_RESIDUAL_DF, _MAX_DESIGN_COLUMNS = 2, 200
Term = tuple[Variable, ...]


@dataclass(frozen=True)
class GroupModel:
    pairing_matrix: Floats | None  # [image, participant], if paired: difference or mean
    design_matrix: Floats  # [participant, column]
    contrasts: dict[str, Floats]
    variance_groups: Ints  # participants with the same index share an error variance
    tested_columns: list[str]  # the table columns in the tested term
    equally_weighted_factors: list[str]  # averaged over levels regardless of their sizes
    compares_levels: bool
    tests_slope: bool
    notices: list[str]


def build_model(
    rows: ParticipantRows,
    formula: str | None,
    test: str | None,
    references: Sequence[str],
    *,
    equal_variances: bool,
) -> GroupModel:
    """Covariates are centred and untested factors sum-coded, so an effect averages over them."""
    variables = Variables(rows, references)
    terms = [
        tuple(variables[name] for name in term) for term in _parse_predictors(formula, rows).terms
    ]
    _require_marginality(terms)
    tested = _find_tested_term(terms, test)
    variable_by_name = {v.name: v for term in terms for v in term}
    within_factor = _find_within_factor(rows, list(variable_by_name.values()))
    pairing_matrix, difference_label, between_term = None, "", tested
    if within_factor is not None:
        is_difference = within_factor.name in _get_variable_names(tested)
        pairing_matrix = np.zeros((len(rows), len(rows.participants)))
        pairing_matrix[range(len(rows)), rows.participant_index] = (
            2 * within_factor.values - 1 if is_difference else 0.5
        )
        difference_label = " - ".join(within_factor.levels[::-1]) * is_difference
        # Between-subject terms cancel from a paired difference.
        retained_terms = [
            term
            for term in terms
            if (within_factor.name in _get_variable_names(term)) == is_difference
        ]
        *terms, between_term = (
            tuple(v for v in t if v is not within_factor) for t in [*retained_terms, tested]
        )
        terms = [term for term in terms if term]

    first_rows = np.unique(rows.participant_index, return_index=True)[1]
    columns, contrasts = (
        {MEAN: np.ones(len(first_rows))},
        {} if between_term else {difference_label or MEAN: 0},
    )
    for term in terms:
        encoded = [
            _encode_variable(
                v, first_rows, treatment_coding=v.name in _get_variable_names(between_term)
            )
            for v in term
        ]
        if np.prod([len(part) for part in encoded]) + len(columns) > _MAX_DESIGN_COLUMNS:
            raise DataError(f"The formula exceeds the maximum of {_MAX_DESIGN_COLUMNS} effects.")
        for parts in product(*(part.items() for part in encoded)):
            if _get_variable_names(term) == _get_variable_names(between_term):
                contrasts[_format_interaction([difference_label, *(name for name, _ in parts)])] = (
                    len(columns)
                )
            name = _format_interaction(
                [f"{v.name}: {n}" if v.levels else n for v, (n, _) in zip(term, parts, strict=True)]
            )
            columns[name] = np.prod([values for _, values in parts], axis=0)
    design_matrix = np.column_stack(list(columns.values()))
    _require_estimable(design_matrix, list(columns))

    factors = list({v.name: v for term in terms for v in term if v.levels}.values())
    compared = [v for v in between_term if v.levels]
    default_factors = [
        v for v in factors if not between_term or normalize_name(v.column) == "group"
    ]
    return GroupModel(
        pairing_matrix=pairing_matrix,
        design_matrix=design_matrix,
        contrasts={name: np.eye(len(columns))[k] for name, k in contrasts.items()},
        variance_groups=_assign_variance_groups(
            [] if equal_variances else compared or default_factors[:1], first_rows
        ),
        tested_columns=[v.column for v in tested],
        equally_weighted_factors=[] if between_term else [v.column for v in factors],
        compares_levels=any(v.levels for v in tested),
        tests_slope=any(not v.levels for v in tested),
        notices=[
            warning
            for v in variable_by_name.values()
            if not v.levels
            for warning in variables.collect_warnings(v)
        ],
    )


def _get_variable_names(term: Term) -> set[str]:
    return {variable.name for variable in term}


def _format_interaction(names: Sequence[str]) -> str:
    parts = [name for name in names if name]
    return " x ".join(f"({name})" if len(parts) > 1 and " " in name else name for name in parts)


def _parse_predictors(formula: str | None, rows: ParticipantRows) -> Predictors:
    if formula is None:
        return Predictors()
    left, _, right = formula.rpartition("~")
    if normalize_name(left) in set(map(normalize_name, rows.table.columns)) - {"image"}:
        raise TrialwiseError(
            f"The images are the response, so {left.strip()} belongs after the ~, as in "
            f"'~ {left.strip()} + age'."
        )
    return parse_right_hand_side(right, formula, "~ group + age")


def _require_marginality(terms: Sequence[Term]) -> None:
    term_sets = [_get_variable_names(term) for term in terms]
    for names in term_sets:
        for lower in combinations(sorted(names), len(names) - 1):
            if lower and set(lower) not in term_sets:
                raise TrialwiseError(
                    f"An interaction requires its main effects. Write {' * '.join(sorted(names))}."
                )


def _find_tested_term(terms: Sequence[Term], test: str | None) -> Term:
    if test is None:
        return terms[0] if terms else ()
    requested = {normalize_name(name.strip("` ")) for name in test.replace("*", ":").split(":")}
    for term in terms:
        if requested == set(map(normalize_name, _get_variable_names(term))):
            return term
    if requested != {MEAN}:
        term_names = [MEAN, *(":".join(v.name for v in term) for term in terms)]
        raise TrialwiseError(format_unknown("term to test", test, term_names))
    return ()


def _find_within_factor(rows: ParticipantRows, variables: Sequence[Variable]) -> Variable | None:
    """The two-level within-subject factor, or None if each participant has one image."""
    participants, participant_index = rows.participants.index, rows.participant_index
    if len(rows) == len(participants):
        return None
    within = [
        v for v in variables if v.collapse_by_unit(participant_index, len(participants)) is None
    ]
    if not within:
        participant_rows = rows.table[participant_index == np.bincount(participant_index).argmax()]
        raise DataError(
            f"Participant {participant_rows['participant'].iloc[0]} has several images, which "
            f"are not independent: {format_list(participant_rows['image'], 3)}. Give one each, or "
            f"name the factor for a paired test, as in {format_option('formula', 'session')}."
        )
    if len(within) > 1 or len(within[0].levels) != 2:
        raise DataError(
            f"Within participants, {format_list(v.name for v in within)} must reduce to one factor "
            f"with two levels. Keep two, as in "
            f"{format_option('select_images', {'session': [1, 2]})}."
        )
    factor = within[0]
    counts = np.bincount(
        2 * participant_index + factor.values.astype(int), minlength=2 * len(participants)
    )
    if (is_unpaired := (counts.reshape(-1, 2) != 1).any(axis=1)).any():
        raise DataError(
            f"A paired test needs one image at each {factor.name} ({format_list(factor.levels)}), "
            f"which participant {format_list(participants[is_unpaired], 5)} does not have. "
            "Leave them out."
        )
    return factor


def _encode_variable(
    variable: Variable, first_rows: Ints, *, treatment_coding: bool
) -> dict[str, Floats]:
    values, levels = variable.values[first_rows], variable.levels
    if not levels:
        values = variable.transform(values)
        return {variable.name: values - values.mean()}
    base = 0 if treatment_coding else values == 0
    return {
        f"{name} - {levels[0]}": 1.0 * (values == k) - base for k, name in enumerate(levels) if k
    }


def _require_estimable(design_matrix: Floats, names: Sequence[str]) -> None:
    if len(design_matrix) < len(names) + _MIN_RESIDUAL_DF:
        raise DataError(
            f"This model needs at least {len(names) + _MIN_RESIDUAL_DF} participants, but "
            f"has {len(design_matrix)}."
        )
    if (redundant := find_dependent_columns(design_matrix)).any():
        raise DataError(
            f"The effect {names[int(redundant.argmax())]} is collinear with the others, so it "
            "cannot be estimated. Remove it from the formula."
        )


def _assign_variance_groups(factors: Sequence[Variable], first_rows: Ints) -> Ints:
    cells = pd.Series([""] * len(first_rows))
    for factor in factors:
        cells += [f", {factor.name} = {factor.levels[int(k)]}" for k in factor.values[first_rows]]
    if (sizes := cells.value_counts()).min() < MIN_GROUP_SIZE:
        raise DataError(
            f"Fewer than {MIN_GROUP_SIZE} participants have {str(sizes.idxmin())[2:]}, too "
            "few to estimate their variance. Check the spelling, or exclude them with "
            f"{format_option('select_images')}."
        )
    return pd.factorize(cells)[0]
