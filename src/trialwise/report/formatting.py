"""Formats numbers and lists for report sentences."""

import math
from collections.abc import Iterable
from typing import Any

ALPHA = 0.05


def format_number(value: float) -> str:
    """Two decimals (fewer from 10 upward), or two significant digits below 0.1."""
    magnitude = abs(value)
    if math.isnan(value):
        return "undefined"
    decimals = 0 if magnitude >= 100 else 1 if magnitude >= 10 else 2
    is_small = 0 < magnitude < 0.0995
    text = f"{value:#.2g}" if is_small else f"{value:,.{decimals}f}"
    return text.replace("-", "\N{MINUS SIGN}")


def format_range(low: float, high: float) -> str:
    return f"{format_number(low)} to {format_number(high)}"


def format_p_digits(p: float) -> str:
    """Never rounded across `ALPHA`."""
    if p < 0.001:
        return "< 0.001"
    return f"{p:.4f}" if f"{p:.3f}" == "0.050" else f"{p:.3f}" if p < 0.1 else f"{p:.2f}"


def format_p_value(p: float, name: str = "p") -> str:
    if math.isnan(p):
        return "no p value, as nothing varies"
    digits = format_p_digits(p)
    return f"{name} {digits}" if digits.startswith("<") else f"{name} = {digits}"


def format_bayes_factor(row: Any) -> str:
    return "> " * (row["bf_is_bound"] is True) + format_number(row["bayes_factor"])


def format_count(n: int, noun: str) -> str:
    return f"{n:,} {noun}{'s' * (n != 1)}"


def describe_null_results(n: int, noun: str, *, are_others: bool, qualifier: str) -> str:
    """Such as "None of the other 3 differences in x was clear"."""
    other = "other " * are_others
    if n == 1:
        return f"The {other}{noun} {qualifier} was not clear"
    return f"None of the {other}{format_count(n, noun)} {qualifier} was clear"


def join_words(items: Iterable[object], conjunction: str = "and") -> str:
    *others, final = [str(item) for item in items] or [""]
    separator = "; " if any("," in text for text in (*others, final)) else ", "
    final_separator = f"{separator.strip() * (separator == '; ')} {conjunction} "
    return separator.join(others) + final_separator * bool(others) + final


def format_sentence(text: str, context: str = "") -> str:
    """Prefix "In `context`", or else capitalise: `text` must not start with a user's label."""
    return f"In {context}, {text}." if context else f"{text[0].upper()}{text[1:]}."
