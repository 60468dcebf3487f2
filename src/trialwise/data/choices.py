"""Encodes recorded choices and states as 1-based integers, and rejects ambiguous codes."""

from dataclasses import dataclass

import numpy as np

from trialwise.core.arrays import Bools, Floats, Ints
from trialwise.core.errors import format_list
from trialwise.core.option_syntax import format_option
from trialwise.data.raw_table import (
    MISSED_RESPONSE_TEXTS,
    RawTable,
    compute_label_sort_key,
    normalize_label,
)

_RARE_PROPORTION = 0.02
_LABEL_SEPARATOR = " or "


@dataclass(frozen=True)
class EncodedColumn:
    """`numbers` are 1-based, with 0 for a miss. `labels` are their spellings in the file."""

    numbers: Ints
    labels: list[str]

    @property
    def codes(self) -> dict[str, int]:
        return {
            code: k for k, label in enumerate(self.labels) for code in label.split(_LABEL_SEPARATOR)
        }


def encode_options(
    raw: RawTable,
    column: str,
    is_reached: Bools,
    pair: Ints,
    option_count: int | None,
) -> EncodedColumn:
    """Encode the options of `column`. Rows where `is_reached` is false are misses."""
    labels = raw.read_labels(column, blanks=MISSED_RESPONSE_TEXTS)
    if "." in labels.categories and any(map(str.isdecimal, labels.categories)):
        labels = labels.remove_categories(".")  # SPSS's missing value in a numeric column
    raw_codes = np.where(is_reached, labels.codes, -1).astype(np.intp)
    label_counts = np.bincount(raw_codes + 1, minlength=len(labels.categories) + 1)[1:]
    counts = {name: n for name, n in zip(labels.categories, label_counts, strict=True) if n}
    names = sorted(counts, key=compute_label_sort_key)
    index_by_name = {name: k for k, name in enumerate(names)}
    codes = np.array([*(index_by_name.get(name, -1) for name in labels.categories), -1])[raw_codes]
    if not names:
        return EncodedColumn(codes + 1, [str(k + 1) for k in range(option_count or 2)])

    code_count = option_count or 2
    if code_count < len(names) <= 1000:
        is_answered = codes >= 0
        is_used = np.zeros((pair.max() + 1, len(names)), bool)
        is_used[pair[is_answered], codes[is_answered]] = True
        if (is_used.sum(axis=0) == 1).all() and (is_used.sum(axis=1) <= code_count).all():
            # The pairs have disjoint codes, such as A/B, C/D and E/F.
            rank = is_used.cumsum(axis=1)
            option_labels = [
                _LABEL_SEPARATOR.join(np.array(names)[(is_used & (rank == k + 1)).any(axis=0)])
                for k in range(code_count)
            ]
            return EncodedColumn(np.where(is_answered, rank[pair, codes], 0), option_labels)

    numbers, option_labels = _encode_labels(
        raw, column, codes, {n: counts[n] for n in names}, option_count
    )
    if option_count is None and len(option_labels) > 2:
        _reject_rare_options(raw, column, numbers, pair, option_labels)
    return EncodedColumn(numbers, option_labels)


def encode_like_choices(raw: RawTable, column: str, choices: EncodedColumn) -> Floats:
    """Encode another column of options, such as `better`, with the codes of `choices`."""
    number_by_code = {normalize_label(code): k + 1 for code, k in choices.codes.items()}
    labels = raw.read_labels(column, blanks=MISSED_RESPONSE_TEXTS)
    numbers = np.array(
        [*(number_by_code.get(normalize_label(text), -1) for text in labels.categories), np.nan]
    )
    remedy = f"Write it as the choices are written: {format_list(choices.codes)}."
    raw.reject_rows(numbers[labels.codes] < 0, column, remedy)
    return numbers[labels.codes]


def _format_remedy(column: str, option_count: int | None) -> str:
    hint = f" If the task had more options, give their number with {format_option('options')}."
    return (
        f"If that marks a missed {column}, declare it with {format_option('missing')}; if not, "
        f"correct it.{'' if option_count else hint}"
    )


def _encode_labels(
    raw: RawTable, column: str, codes: Ints, label_counts: dict[str, int], option_count: int | None
) -> tuple[Ints, list[str]]:
    names, counts = list(label_counts), np.array(list(label_counts.values()))
    keys = [normalize_label(name) for name in names]
    integer_codes = {int(key) for key in keys if isinstance(key, float) and key.is_integer()}
    code_count = option_count or 2
    if option_count is None and 0 not in integer_codes:
        while code_count + 1 in integer_codes and code_count in integer_codes:
            code_count += 1
    ranges = [range(1, code_count + 1), range(code_count)]
    coverage = [sum(n for key, n in zip(keys, counts, strict=True) if key in r) for r in ranges]
    expected = ranges[int(coverage[1] > coverage[0])]
    # Two frequent codes are the two options, whatever their values, such as key codes 37 and 39.
    is_binary = len(names) == code_count == 2 and counts.min() > 0.1 * counts.sum()
    if all(key in expected for key in keys) or (max(coverage) > 0 and not is_binary):
        number_by_code = [int(key) - expected.start + 1 if key in expected else -1 for key in keys]
        option_labels = [str(k) for k in expected]
    else:
        most_frequent = sorted(np.argsort(-counts, kind="stable")[:code_count])
        number_by_code = [
            most_frequent.index(k) + 1 if k in most_frequent else -1 for k in range(len(names))
        ]
        option_labels = [names[k] for k in most_frequent] + ["(never chosen)"] * (
            code_count - len(most_frequent)
        )
    numbers = np.array([*number_by_code, 0])[codes]
    raw.reject_rows(
        numbers < 0,
        column,
        f"The other values are {format_list(option_labels)}. "
        f"{_format_remedy(column, option_count)}",
    )
    return numbers, option_labels


def _reject_rare_options(
    raw: RawTable, column: str, numbers: Ints, pair: Ints, option_labels: list[str]
) -> None:
    """Infer more than two options only if each is frequent in every pair."""
    counts = np.zeros((pair.max() + 1, len(option_labels) + 1))
    np.add.at(counts, (pair, numbers), 1)
    counts = counts[:, 1:]
    is_rare = counts < _RARE_PROPORTION * counts.sum(axis=1, keepdims=True)
    rare_options = np.flatnonzero(is_rare.any(axis=0)) + 1
    if len(rare_options):
        remedy = "That value is too rare to be sure that it is an option. " + _format_remedy(
            column, None
        )
        raw.reject_rows(numbers == rare_options[-1], column, remedy)
