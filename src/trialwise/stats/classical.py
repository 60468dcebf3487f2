"""Classical tests on a table with a row per participant, from SciPy and statsmodels.

Every test is two-sided, and leaves out rows that lack a value it needs. `each` names columns
whose levels are tested singly, such as "condition". `p_corrected` covers all rows of the result,
by the `correction` "holm", "bonferroni" or "none". Columns that hold a per-person fit's estimates
are tested on the `scale` "link" or "natural": see `estimates`. A missing-value code such as -999 is
rejected, unless `confirm` names its column.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats
from scipy.special import gammaln

from trialwise.core.errors import DataError, TrialwiseError, format_unknown
from trialwise.data.options import to_strings
from trialwise.stats import dataframes
from trialwise.stats.estimates import Scale, rescale_estimates

type Names = str | Sequence[str]
type Row = dict[str, Any]
CORRECTIONS = ("holm", "bonferroni", "none")


def adjust_p_values(p: Any, correction: str) -> Any:
    """Adjust for multiple comparisons. statsmodels is far slower: each call collects garbage."""
    if correction not in CORRECTIONS:
        raise TrialwiseError(format_unknown("correction", correction, CORRECTIONS))
    adjusted = np.array(p, float)
    order = np.argsort(adjusted)[: np.count_nonzero(~np.isnan(adjusted))]
    factors = {"holm": np.arange(len(order), 0, -1), "bonferroni": len(order), "none": 1}
    adjusted[order] = np.maximum.accumulate(adjusted[order] * factors[correction]).clip(max=1)
    return adjusted


def tabulate_tests(
    table: pd.DataFrame,
    each: Names,
    correction: str,
    test: Callable[[pd.DataFrame], Iterator[Row]],
    within: Sequence[str] = (),
    *,
    numeric: Sequence[str] = (),
    scale: Scale = "link",
    confirm: Names = (),
) -> pd.DataFrame:
    """Run `test` for each level of `each`, and adjust all p values as one family.

    Estimates among the `numeric` columns are first transformed to `scale`.
    """
    table, scales = rescale_estimates(table, numeric, scale)
    dataframes.check_missing_codes(table, [name for name in numeric if name not in scales], confirm)
    keys = to_strings(each)
    dataframes.require_unique_participants(table, [*keys, *within])
    parts: Any = [((), table)]
    if keys:
        parts = table.groupby([dataframes.read_labels(table, name).to_numpy() for name in keys])
    # Constant columns give NaN.
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        rows = [
            dict(zip(keys, key, strict=True)) | row for key, part in parts for row in test(part)
        ]
    if not rows:
        raise DataError("There is nothing to test. Name at least one column.")
    result = pd.DataFrame(rows)
    result["p_corrected"] = adjust_p_values(result["p"], correction)
    for column, heading in (("measure", "scale"), ("with", "scale_with")):
        if column in result and result[column].isin(scales).any():
            result[heading] = result[column].map(scales).fillna("natural")
    return result


def list_group_pairs(groups: "pd.Series[str]", reference: str | None) -> list[tuple[str, str]]:
    """Each group with the reference, if one is named; otherwise every pair."""
    names = dataframes.list_levels(groups, reference)
    if len(names) < 2:
        raise DataError(f"{groups.name} has fewer than two groups to compare.")
    pairs = [(second, first) for first, second in combinations(names, 2)]
    return pairs if reference is None else pairs[: len(names) - 1]


def _require_sample(values: "pd.Series[float]", min_count: int, context: str) -> Any:
    present = values.dropna().to_numpy()
    if len(present) < min_count:
        raise DataError(
            f"{values.name} has {len(present)} value(s){context}; the test needs {min_count}."
        )
    return present


def has_residual_variance(residuals: Any, values: Any) -> bool:
    """Whether `residuals` exceed rounding error, on which a test's p value would be arbitrary."""
    return bool(np.abs(residuals).max() > 1e-12 * np.abs(values).max())


def _compute_residuals(samples: Sequence[Any]) -> Any:
    return np.concatenate([sample - sample.mean() for sample in samples])


def _build_t_row(result: Any, effect_size: float, *, is_defined: bool) -> Row:
    low, high = result.confidence_interval()
    row = {
        "ci_low": low,
        "ci_high": high,
        "t": result.statistic,
        "df": result.df,
        "hedges_g": effect_size,
        "p": result.pvalue,
    }
    return row if is_defined else dict.fromkeys(row, np.nan)


def _compute_hedges_correction(df: int) -> float:
    """The exact small-sample bias correction of Hedges' g."""
    return float(np.exp(gammaln(df / 2) - gammaln((df - 1) / 2)) / np.sqrt(df / 2))


def t_test(
    table: pd.DataFrame,
    columns: Names,
    by: str = "group",
    *,
    reference: str | None = None,
    equal_variances: bool = False,
    each: Names = (),
    correction: str = "holm",
    scale: Scale = "link",
    confirm: Names = (),
) -> pd.DataFrame:
    """Welch's t test between groups, or Student's with `equal_variances`."""

    def run_test(part: pd.DataFrame) -> Iterator[Row]:
        groups = dataframes.read_labels(part, by)
        for name in to_strings(columns):
            values = dataframes.read_numbers(part, name)
            for pair in list_group_pairs(groups, reference):
                a, b = (_require_sample(values[groups == g], 2, f" in group {g}") for g in pair)
                df, difference = len(a) + len(b) - 2, a.mean() - b.mean()
                pooled_sd = np.sqrt((len(a) * a.var() + len(b) * b.var()) / df)
                result = stats.ttest_ind(a, b, equal_var=equal_variances)
                sizes = {"n": len(a), "n_versus": len(b), "difference": difference}
                identifiers = {"measure": name, "group": pair[0], "versus": pair[1], **sizes}
                effect, is_defined = (
                    _compute_hedges_correction(df) * difference / pooled_sd,
                    has_residual_variance(_compute_residuals([a, b]), [*a, *b]),
                )
                yield identifiers | _build_t_row(result, effect, is_defined=is_defined)

    return tabulate_tests(
        table,
        each,
        correction,
        run_test,
        numeric=[*to_strings(columns), by],
        scale=scale,
        confirm=confirm,
    )


def paired_t_test(
    table: pd.DataFrame,
    columns: Names,
    within: str = "condition",
    *,
    reference: str | None = None,
    each: Names = (),
    correction: str = "holm",
    scale: Scale = "link",
    confirm: Names = (),
) -> pd.DataFrame:
    """Paired t tests between the levels of `within`, with a row per participant and level.

    `hedges_g` is the mean difference over the SD of the differences.
    """

    def run_test(part: pd.DataFrame) -> Iterator[Row]:
        level, ids = (
            dataframes.read_labels(part, within),
            dataframes.get_participant_ids(part, required=True).to_numpy(),
        )
        for name in to_strings(columns):
            values = dataframes.read_numbers(part, name).set_axis(ids)
            for pair in list_group_pairs(level, reference):
                a, b = (values[(level == g).to_numpy()] for g in pair)
                differences = _require_sample(a - b, 3, f" at both {pair[0]} and {pair[1]}")
                effect = (
                    _compute_hedges_correction(len(differences) - 1)
                    * differences.mean()
                    / differences.std(ddof=1)
                )
                identifiers = {
                    "measure": name,
                    "level": pair[0],
                    "versus": pair[1],
                    "n": len(differences),
                }
                is_defined = has_residual_variance(
                    _compute_residuals([differences]), values.dropna()
                )
                result = _build_t_row(
                    stats.ttest_1samp(differences, 0), effect, is_defined=is_defined
                )
                yield identifiers | {"difference": differences.mean()} | result

    return tabulate_tests(
        table,
        each,
        correction,
        run_test,
        [within],
        numeric=to_strings(columns),
        scale=scale,
        confirm=confirm,
    )


def count_test(
    table: pd.DataFrame,
    columns: Names,
    by: str = "group",
    *,
    method: str = "fisher",
    reference: str | None = None,
    each: Names = (),
    correction: str = "holm",
) -> pd.DataFrame:
    """Fisher's exact test, or Pearson's "chi-square" without Yates' correction, between groups.

    For two categories, `odds_ratio` compares the odds of the later one in the alphabet.
    """
    if method not in ("fisher", "chi-square"):
        raise TrialwiseError(format_unknown("method", method, ("fisher", "chi-square")))

    def run_test(part: pd.DataFrame) -> Iterator[Row]:
        groups = dataframes.read_labels(part, by)
        for name in to_strings(columns):
            contingency = pd.crosstab(
                groups.to_numpy(), dataframes.read_labels(part, name).to_numpy()
            )
            for pair in list_group_pairs(groups, reference):
                pair_table = contingency.reindex(list(pair), fill_value=0)
                counts = pair_table.loc[:, pair_table.sum() > 0].to_numpy()
                if not counts.sum(axis=1).all():
                    raise DataError(f"{name} is missing for all of group {pair[0]} or {pair[1]}.")
                identifiers = {
                    "measure": name,
                    "group": pair[0],
                    "versus": pair[1],
                    "n": counts.sum(),
                }
                yield identifiers | _build_count_row(counts, method)

    return tabulate_tests(table, each, correction, run_test)


def _build_count_row(counts: Any, method: str) -> Row:
    chi = stats.chi2_contingency(counts, correction=False)
    is_square = counts.shape[1] == 2
    odds = counts[:, -1] / counts[:, 0]
    row = {
        "cramers_v": np.sqrt(chi.statistic / counts.sum()),
        "odds_ratio": odds[0] / odds[1] if is_square else np.nan,
    }
    if method == "chi-square":
        min_expected = chi.expected_freq.min()
        return row | {
            "chi_square": chi.statistic,
            "df": chi.dof,
            "least_expected": min_expected,
            "p": chi.pvalue,
        }
    # SciPy's test is exact only for two categories. More use Monte Carlo resampling.
    monte_carlo = stats.MonteCarloMethod(
        n_resamples=199_999, batch=10_000, rng=np.random.default_rng(1)
    )
    return row | {
        "p": stats.fisher_exact(counts, method=monte_carlo if counts.shape[1] > 2 else None).pvalue
    }


def levene(
    table: pd.DataFrame,
    columns: Names,
    by: str = "group",
    *,
    each: Names = (),
    correction: str = "holm",
    scale: Scale = "link",
    confirm: Names = (),
) -> pd.DataFrame:
    """Levene's test of equal variances among all groups, around their means as in SPSS."""

    def run_test(part: pd.DataFrame) -> Iterator[Row]:
        groups = dataframes.read_labels(part, by)
        list_group_pairs(groups, None)
        for name in to_strings(columns):
            values = dataframes.read_numbers(part, name)
            samples = [
                _require_sample(values[groups == g], 2, f" in group {g}")
                for g in dataframes.list_levels(groups)
            ]
            f, p = stats.levene(*samples, center="mean")
            if not has_residual_variance(
                _compute_residuals([abs(_compute_residuals([s])) for s in samples]), values.dropna()
            ):
                f = p = np.nan
            variances = np.array([s.var(ddof=1) if np.ptp(s) else 0 for s in samples])
            yield {
                "measure": name,
                "f": f,
                "df": len(samples) - 1,
                "df_error": sum(map(len, samples)) - len(samples),
                "variance_ratio": variances.max() / variances.min(),
                "p": p,
            }

    return tabulate_tests(
        table,
        each,
        correction,
        run_test,
        numeric=[*to_strings(columns), by],
        scale=scale,
        confirm=confirm,
    )


def normality(
    table: pd.DataFrame,
    columns: Names,
    *,
    each: Names = (),
    scale: Scale = "link",
    confirm: Names = (),
) -> pd.DataFrame:
    """Shapiro-Wilk tests, and whether Voon's rule takes the square root: where p is below .05.

    A column with negative values has no square root, and is left as it is.
    """

    def run_test(part: pd.DataFrame) -> Iterator[Row]:
        for name in to_strings(columns):
            values = _require_sample(dataframes.read_numbers(part, name), 3, "")
            w, p = stats.shapiro(values) if np.ptp(values) else (np.nan, np.nan)
            needs_square_root = bool(p < 0.05 and values.min() >= 0)
            transformed_p = stats.shapiro(np.sqrt(values)).pvalue if needs_square_root else np.nan
            yield {
                "measure": name,
                "n": len(values),
                "w": w,
                "p": p,
                "square_root": needs_square_root,
                "p_after": transformed_p,
            }

    result = tabulate_tests(
        table, each, "none", run_test, numeric=to_strings(columns), scale=scale, confirm=confirm
    )
    return result.drop(columns="p_corrected")


def square_root_rule(
    table: pd.DataFrame, columns: Names, *, each: Names = (), confirm: Names = ()
) -> pd.DataFrame:
    """The table, with the square root of each column that `normality` marks in any part.

    This replaces the link transform of estimates, so later tests take the result as it is.
    """
    table, scales = rescale_estimates(table, to_strings(columns), "natural")
    tests = normality(table, columns, each=each, confirm=[*to_strings(confirm), *scales])
    transformed_names = tests.query("square_root")["measure"].unique()
    values = {
        str(dataframes.get_column(table, name).name): dataframes.read_numbers(table, name)
        for name in transformed_names
    }
    return table.assign(**{name: np.sqrt(v) for name, v in values.items() if v.min() >= 0})
