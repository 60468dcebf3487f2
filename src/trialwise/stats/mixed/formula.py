"""Splits a formula in lme4's syntax into parts that formulaic can read."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass

from formulaic import Formula

from trialwise.core.errors import TrialwiseError, format_list

_MAX_LENGTH = 5000
_MAX_OPERATOR_COUNT = 12
_MAX_PRODUCT_COUNT = 10**5
_NAME = re.compile(r"""'[^']*'|"[^"]*"|(`[^`]+`|(?<![\w.])[^\W\d][\w.]*+(?!\s*(?:\(|=[^=])))""")


@dataclass(frozen=True)
class MixedFormula:
    response: list[str]  # one column of 0 and 1, or the counts of successes and failures
    fixed: Formula
    random: list[tuple[Formula, bool]]  # each with whether its effects are correlated
    group: str
    text: str

    @property
    def parts(self) -> list[Formula]:
        return [self.fixed, *(part for part, _ in self.random)]

    def _get_factors(self, method: str) -> set[str]:
        factors = (factor for part in self.parts for term in part for factor in term.factors)
        return {factor.expr for factor in factors if factor.eval_method.value == method}

    @property
    def has_transforms(self) -> bool:
        return bool(self._get_factors("python"))

    @property
    def predictors(self) -> set[str]:
        """The columns used. formulaic's list omits those in scale(), and truncates at dots."""
        inner = (name for code in self._get_factors("python") for name in _NAME.findall(code))
        return self._get_factors("lookup") | {_strip_backticks(name) for name in inner if name} - {
            "True",
            "False",
        }


def parse_mixed_formula(text: str) -> MixedFormula:
    def create_error(problem: str) -> TrialwiseError:
        return TrialwiseError(
            f"The formula '{text[:200]}' {problem} An example: y ~ x + (x | participant)"
        )

    left, tilde, right = text.partition("~")
    if not (tilde and left.strip()) or "~" in right:
        raise create_error("needs one response, then ~, then the predictors.")
    fixed, random, groups = parse_predictors(right, create_error)
    if len(groups) != 1:
        actual = f"has {format_list(sorted(groups))}" if groups else "has no random term"
        raise create_error(f"needs exactly one grouping factor, but {actual}.")
    counts = re.fullmatch(r"\s*cbind\(([^,]+),([^,]+)\)\s*", left)
    response = [_strip_backticks(name) for name in (counts.groups() if counts else [left])]
    return MixedFormula(response, fixed, random, groups.pop(), text)


def parse_predictors(
    text: str, create_error: Callable[[str], TrialwiseError]
) -> tuple[Formula, list[tuple[Formula, bool]], set[str]]:
    """Parse the right-hand side: the fixed part, the random parts and their grouping factors."""
    if len(text) > _MAX_LENGTH or text.count("*") > 8 * _MAX_OPERATOR_COUNT:
        raise create_error(f"is too long: over {_MAX_LENGTH} characters, or too many *.")

    def parse_part(part: str) -> Formula:
        try:
            return Formula(part)
        except Exception as error:  # formulaic propagates many built-in exceptions
            raise create_error("cannot be read: " + str(error).partition("\n")[0]) from None

    fixed, random, groups = [], [], set()
    for term in _split_terms(text.replace("^", "**").replace("as.factor(", "factor(")):
        if term.count("*") > _MAX_OPERATOR_COUNT or _exceeds_product_limit(term):
            raise create_error("crosses too many predictors.")
        random_term = re.fullmatch(r"\(([^|]+)(\|\|?)([^|]+)\)\s*(-\s*1)?", term)
        if random_term:
            random.append((parse_part(random_term[1]), random_term[2] == "|"))
            groups.add(_strip_backticks(random_term[3]))
            fixed += ["0"] * bool(random_term[4])
        elif "|" in term or not term:
            raise create_error("must add each random term in its own brackets.")
        else:
            fixed.append(term)
    return parse_part(" + ".join(fixed) or "1"), random, groups


def _exceeds_product_limit(term: str) -> bool:
    """formulaic expands (a + b)^n by listing every product of n terms."""
    power = math.prod(float(n) for n in re.findall(r"\*\*[\s(]*(\d+)", term))
    term_count = max(2, (1 + term.count("+")) * 2 ** term.replace("**", "").count("*"))
    return power * math.log(term_count) > math.log(_MAX_PRODUCT_COUNT)


def _strip_backticks(name: str) -> str:
    return name.strip().strip("`")


def _split_terms(text: str) -> list[str]:
    """Split at each + that is outside all brackets and backticks."""
    terms, depth = [""], 0
    for token in re.findall(r"`[^`]*`|.", text, re.DOTALL):
        depth += (token == "(") - (token == ")")
        if token == "+" and depth == 0:
            terms.append("")
        else:
            terms[-1] += token
    return [term.strip() for term in terms]
