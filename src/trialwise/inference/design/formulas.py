"""Parses lme4-style formulas such as `alpha + beta ~ group + drug + (drug | participant)`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from trialwise.core.errors import TrialwiseError, format_unknown
from trialwise.core.option_syntax import format_option
from trialwise.data.column_names import ID_NAMES
from trialwise.data.raw_table import normalize_name
from trialwise.modeling.model import Model


@dataclass(frozen=True)
class Predictors:
    """Each of `terms` is a product of variables. `random` lists the random slopes."""

    terms: tuple[tuple[str, ...], ...] = ()
    random: tuple[str, ...] = ()
    text: str = field(default="", compare=False)
    names_parameter: bool = field(default=False, compare=False)  # false for a formula for all

    @property
    def variables(self) -> list[str]:
        return list(dict.fromkeys([*self.random, *(name for t in self.terms for name in t)]))

    def separate_terms(self) -> list[Predictors]:
        fixed = [Predictors(terms=(term,)) for term in self.terms]
        return fixed + [Predictors(random=(name,)) for name in self.random]

    def union(self, other: Predictors) -> Predictors:
        existing_terms = set(map(frozenset, self.terms))
        terms = (
            *self.terms,
            *(term for term in other.terms if frozenset(term) not in existing_terms),
        )
        return replace(self, terms=terms, random=tuple(dict.fromkeys(self.random + other.random)))


def parse_formulas(formulas: Sequence[str], model: Model) -> dict[str, Predictors]:
    """Every estimated parameter's predictors. A formula that names it overrides the default."""
    predictors: dict[str, Predictors] = {}
    for text in (part.strip() for formula in formulas for part in formula.split(";")):
        if not text:
            continue
        left, right = text.split("~", 1) if "~" in text else ("", text)
        names = [name for name in re.split(r"[\s,+]+", left) if name not in ("", ".")]
        for name in names or [""]:
            if name in model.fixed:
                raise TrialwiseError(
                    f"{name} is fixed. Estimate it with {format_option('free', name)}."
                )
            if name and name not in model.estimated:
                raise TrialwiseError(format_unknown("parameter", name, model.estimated))
            if name in predictors:
                raise TrialwiseError(
                    f"There are two formulas for {name or 'all parameters'}. Join them with +."
                )
            predictors[name] = replace(
                parse_right_hand_side(right, text), names_parameter=bool(name)
            )
    return {
        name: predictors.get(name, predictors.get("", Predictors())) for name in model.estimated
    }


def extend_adjustment(adjust: bool | str, predictors: Sequence[str]) -> bool | str:
    """The `adjust` option of `fit`, also covering these right-hand sides unless it is false."""
    existing = [adjust] if isinstance(adjust, str) else []
    texts = dict.fromkeys(text.strip() for text in (*existing, *predictors))
    return adjust and (" + ".join(text for text in texts if text not in ("", "1")) or True)


def list_formula_columns(formula: str | None) -> list[str]:
    """The columns that the predictors of `formula` use."""
    if formula is None:
        return []
    variables = parse_right_hand_side(formula.rpartition("~")[2], formula, "group + age").variables
    return [_get_column_name(variable) for variable in variables]


def _get_column_name(variable: str) -> str:
    """The column in a variable such as `age`, `log(age)` or `I(age ** 2)`."""
    if quoted := re.search(r"`([^`]*)`", variable):
        return quoted[1]
    if not re.match(r"\w+\(", variable):
        return variable  # a quoted name, whose backticks the parser has removed
    return variable.rpartition("(")[2].partition(" **")[0].strip(") ")


def parse_right_hand_side(right: str, text: str, example: str = "w ~ group + age") -> Predictors:
    from trialwise.stats.mixed.formula import parse_predictors

    def create_error(reason: str) -> TrialwiseError:
        return TrialwiseError(f"The formula '{text[:200]}' {reason} An example: {example}")

    if "~" in right or not right.strip():
        raise create_error("needs the parameters, then ~, then the predictors.")
    masked = re.sub(r"`[^`]*`|I\([^()]*\)", "x", right)
    if re.search(r"\w\s*(\^|\*\*)", masked):
        raise create_error("has a power, which a formula would ignore. Write x + I(x^2).")
    if re.search(r"-(?!\s*1\b)|(?<!\w)\.(?!\w)", masked):
        raise create_error(
            "must list its predictors with +. Put a name such as `BDI-II` in backticks."
        )
    fixed, random, groups = parse_predictors(right, create_error)
    if any(normalize_name(group) not in ID_NAMES for group in groups):
        raise create_error(
            "can only have effects that vary by participant, as in (drug | participant)."
        )
    if not all(correlated for _, correlated in random):
        raise create_error(
            "has ||, but a participant's random effects are always correlated. Use |."
        )
    terms = [tuple(factor.expr for factor in term.factors) for term in fixed]
    if ("1",) not in terms:
        raise create_error("must keep its intercept. Results give each level's own mean as well.")
    random_variables = [
        factor.expr for part, _ in random for term in part for factor in term.factors
    ]
    return Predictors(
        tuple(term for term in terms if term != ("1",)),
        tuple(name for name in random_variables if name != "1"),
        right.strip(),
    )
