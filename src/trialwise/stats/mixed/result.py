"""A fitted logistic mixed model, and tests of its coefficients."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from formulaic.utils.constraints import LinearConstraints
from scipy.special import chdtrc

from trialwise.core.arrays import Floats
from trialwise.core.display import Displayable
from trialwise.core.errors import TrialwiseError, format_list, require_one_of


@dataclass(frozen=True, eq=False, repr=False)
class MixedFit(Displayable):
    """coefficients        `estimate`, `se`, `z` and `p` by term, in log odds
    covariance          of those estimates
    random_sd           each random effect's SD
    random_correlation  their correlations
    random_effects      each participant's deviation from the fixed effects (R's ranef)
    problems            a singular fit, separation or no convergence, in plain words
    """

    formula: str
    coefficients: pd.DataFrame
    covariance: pd.DataFrame
    random_sd: "pd.Series[float]"
    random_correlation: pd.DataFrame
    random_effects: pd.DataFrame
    log_likelihood: float
    parameters: int
    rows: int
    singular: bool
    converged: bool
    problems: tuple[str, ...]

    @property
    def aic(self) -> float:
        return 2 * self.parameters - 2 * self.log_likelihood

    @property
    def person_effects(self) -> pd.DataFrame:
        """Each participant's random effects plus the matching fixed effects (R's coef)."""
        return self.random_effects + self.coefficients["estimate"].reindex(
            self.random_effects.columns, fill_value=0
        )

    def test(self, hypothesis: str | Sequence[str]) -> pd.DataFrame:
        """Wald's test of "a + b = 0", or the joint test of several such. "= 0" can be left out."""
        texts = [hypothesis] if isinstance(hypothesis, str) else list(hypothesis)
        names = list(self.coefficients.index)
        term = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
        pattern = re.compile(rf"(?<![\w:.])(?:{term})(?![\w:.])")
        substituted = [
            pattern.sub(lambda match: f"b{names.index(match[0])}_", text) for text in texts
        ]
        try:
            parsed = LinearConstraints.from_spec(substituted, [f"b{k}_" for k in range(len(names))])
        except Exception:  # formulaic propagates many built-in exceptions
            raise TrialwiseError(
                f"Cannot read the hypothesis '{', '.join(texts)}'. Write a sum of terms, as in "
                f"'a - 2 * b = 0'. The terms are {format_list(names, 40)}."
            ) from None
        weights = parsed.constraint_matrix
        if np.linalg.matrix_rank(weights) < len(weights):
            raise TrialwiseError("A hypothesis is empty, or follows from the others. Remove it.")
        return self._run_wald_test(", ".join(texts), weights, parsed.constraint_values)

    def test_sum(self, terms: Sequence[str]) -> pd.DataFrame:
        """Wald's test that these terms sum to 0. Their names may contain any text."""
        for term in terms:
            require_one_of("term", term, self.coefficients.index)
        weights = self.coefficients.index.isin(terms)[None].astype(float)
        return self._run_wald_test(" + ".join(terms), weights, np.zeros(1))

    def _run_wald_test(self, hypothesis: str, weights: Floats, values: Floats) -> pd.DataFrame:
        is_used = weights.any(axis=0)
        weights = weights[:, is_used]
        contrast = weights @ self.coefficients["estimate"].to_numpy()[is_used] - values
        covariance = weights @ self.covariance.to_numpy()[np.ix_(is_used, is_used)] @ weights.T
        chi_square = contrast @ np.linalg.solve(covariance, contrast)
        single = (
            {"estimate": contrast[0], "se": np.sqrt(covariance[0, 0])} if len(contrast) == 1 else {}
        )
        row = {"hypothesis": hypothesis, **single, "chi_square": chi_square, "df": len(contrast)}
        return pd.DataFrame([row | {"p": chdtrc(len(contrast), chi_square)}])

    def format_heading(self) -> str:
        return (
            f"{self.formula}\n{self.rows:,} rows from {len(self.random_effects):,} levels of "
            f"{self.random_effects.index.name}; log-likelihood {self.log_likelihood:.2f}, "
            f"AIC {self.aic:.2f}"
        )

    def get_display_tables(self) -> dict[str, pd.DataFrame]:
        return {"coefficients": self.coefficients}

    def get_display_notes(self) -> tuple[str, ...]:
        return self.problems
