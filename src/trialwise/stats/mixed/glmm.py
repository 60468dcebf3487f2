"""Fits a logistic mixed model."""

import warnings
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from scipy.optimize import linprog
from scipy.special import ndtr

from trialwise.core.arrays import Bools, Floats
from trialwise.core.errors import ConvergenceWarning, DataError, format_list
from trialwise.stats.dataframes import check_missing_codes
from trialwise.stats.mixed.design import Design, build_design
from trialwise.stats.mixed.formula import parse_mixed_formula
from trialwise.stats.mixed.laplace import LaplaceApproximation, maximize_likelihood
from trialwise.stats.mixed.result import MixedFit

_SINGULAR_TOLERANCE = 1e-3
_EXTREME_LOGIT = 7
_EXTREME_SD = 10


def glmm(
    formula: str,
    frame: pd.DataFrame,
    *,
    reference: Mapping[str, str] | None = None,
    confirm: str | Sequence[str] = (),
) -> MixedFit:
    """Fit a formula in lme4's syntax, such as "y ~ x * group + (x | participant)".

    `(x | g)` gives correlated effects and `(x || g)` independent ones. Rows with a missing value
    are left out. A factor's reference is its first level, unless `reference` names another.
    A missing-value code such as -999 in a predictor is an error, unless `confirm` names its column.
    """
    parsed = parse_mixed_formula(formula)
    design = build_design(parsed, frame, reference or {})
    check_missing_codes(frame, sorted(parsed.predictors), confirm)
    if not 0 < design.successes.sum() < design.counts.sum():
        raise DataError("The response is the same in every row, so no model can be fitted.")
    # Optimise on orthonormal columns, so that the fit is invariant to the predictors' units.
    x, z = design.fixed.to_numpy(), design.random.to_numpy()
    row_weights = design.counts / design.counts.sum()
    to_fixed = _compute_whitening_matrix(x, row_weights, np.ones((x.shape[1],) * 2, bool))
    to_random = _compute_whitening_matrix(z, row_weights, design.free | design.free.T)
    model = LaplaceApproximation(
        x @ to_fixed, z @ to_random, design.free, design.successes, design.counts, design.group
    )
    optimum = maximize_likelihood(model)
    fixed, cholesky = model.unpack(optimum.point)

    terms, effects = design.fixed.columns.rename("term"), design.random.columns.rename("term")
    covariance = to_fixed @ optimum.covariance[: len(terms), : len(terms)] @ to_fixed.T
    estimate = to_fixed @ fixed
    separated = np.zeros(len(terms), bool)
    if np.abs(x @ estimate).max() > _EXTREME_LOGIT or not optimum.converged:
        separated = _detect_separation(design)
    covariance[separated], covariance[:, separated] = np.nan, np.nan
    if not optimum.converged and not separated.any():
        covariance[:] = np.nan
    se = np.sqrt(np.diag(covariance))
    columns = {
        "estimate": estimate,
        "se": se,
        "z": estimate / se,
        "p": 2 * ndtr(-np.abs(estimate / se)),
    }
    covariance_factor = to_random @ cholesky
    sd = np.linalg.norm(covariance_factor, axis=1)
    singular = bool(np.linalg.svd(cholesky, compute_uv=False)[-1] < _SINGULAR_TOLERANCE)
    problems = _collect_warnings(list(terms[separated]), singular, optimum.converged, cholesky)
    for problem in problems:
        warnings.warn(problem, ConvergenceWarning, stacklevel=2)
    directions = (
        covariance_factor
        / np.where(np.linalg.norm(cholesky, axis=1) < _SINGULAR_TOLERANCE, np.nan, sd)[:, None]
    )
    return MixedFit(
        formula=formula,
        coefficients=pd.DataFrame(columns, terms),
        covariance=pd.DataFrame(covariance, terms, terms),
        random_sd=pd.Series(sd, effects, name="sd"),
        random_correlation=pd.DataFrame(directions @ directions.T, effects, effects),
        random_effects=pd.DataFrame(model.modes @ covariance_factor.T, design.groups, effects),
        log_likelihood=optimum.log_likelihood + design.constant,
        parameters=len(optimum.point),
        rows=design.rows,
        singular=singular,
        converged=optimum.converged,
        problems=tuple(problems),
    )


def _compute_whitening_matrix(columns: Floats, row_weights: Floats, block_mask: Bools) -> Floats:
    """The matrix that orthonormalises `columns` within each block of `block_mask`."""
    result = np.zeros(block_mask.shape)
    for block in np.unique(block_mask, axis=0):
        r_factor = np.linalg.qr(np.sqrt(row_weights)[:, None] * columns[:, block], mode="r")
        result[np.ix_(block, block)] = np.linalg.inv(r_factor)
    return result


def _detect_separation(design: Design) -> Bools:
    """The fixed effects with no finite MLE, from complete or quasi-complete separation."""
    rows, pattern = np.unique(design.fixed.to_numpy(), axis=0, return_inverse=True)
    rows = rows / np.abs(rows).max(axis=0)
    successes, counts = (np.bincount(pattern.ravel(), v) for v in (design.successes, design.counts))
    sign = (successes == counts) * 1.0 - (successes == 0)
    pure, mixed = (sign[:, None] * rows)[sign != 0], rows[sign == 0]
    is_separated = np.zeros(len(pure), bool)
    while not is_separated.all():
        solution = linprog(
            -pure[~is_separated].sum(axis=0),
            -pure,
            np.zeros(len(pure)),
            mixed,
            np.zeros(len(mixed)),
            (-1, 1),
        )
        if not solution.success or not (pure[~is_separated] @ solution.x > 1e-6).any():
            break
        is_separated |= pure @ solution.x > 1e-6
    if not is_separated.any():
        return np.zeros(rows.shape[1], bool)
    # Effects that the remaining rows do not identify have no finite estimate.
    informative = np.vstack([pure[~is_separated], mixed])
    return np.diag(np.linalg.pinv(informative) @ informative) < 1 - 1e-6


def _collect_warnings(
    separated: list[str], singular: bool, converged: bool, cholesky: Floats
) -> list[str]:
    problems = []
    if separated:
        problems.append(
            f"Separation: {format_list(separated)} predicts some responses perfectly, so it has no "
            "finite estimate, and no test is given. Remove the term, or merge its categories."
        )
    elif not converged:
        problems.append("The fit did not converge, so no tests are given. Simplify the model.")
    if np.abs(cholesky).max() > _EXTREME_SD:
        problems.append(
            "Separation within participants: many respond perfectly predictably, so the random "
            "effects are huge and the estimates unreliable."
        )
    if singular:
        problems.append(
            "Singular fit: a random effect has no variance left, or follows from the others. The "
            "fixed effects remain usable; (x || participant) or fewer slopes would be simpler."
        )
    return problems
