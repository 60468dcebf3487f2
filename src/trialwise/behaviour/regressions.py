"""The logistic mixed models of Voon et al. and Suzuki et al."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from trialwise.core.display import Displayable
from trialwise.core.errors import ConvergenceWarning, DataError, TrialwiseError, format_list
from trialwise.core.option_syntax import format_option
from trialwise.data.options import EVERY_COLUMN, to_strings
from trialwise.data.trials import Trials, require_trials
from trialwise.options.base import document_options
from trialwise.options.behaviour import HistoryOptions, StayOptions
from trialwise.stats import dataframes
from trialwise.stats.classical import Names, adjust_p_values
from trialwise.stats.mixed.glmm import glmm
from trialwise.stats.mixed.result import MixedFit
from trialwise.tasks.measures.history import (
    compute_outcome_unit,
    get_lag_names,
    history_rows,
    stay_rows,
)

_PREDICTORS = ("past_outcome", "past_choice")


def _format_random_term(predictors: str, random: str) -> str:
    bar = "||" if random == "independent" else "|"
    return f"({1 if random == 'intercepts' else predictors} {bar} participant)"


def _build_group_factor(
    trials: Trials, rows: pd.DataFrame, by: str, reference: str | None
) -> "pd.Categorical[str]":
    groups = trials.get_groups(by)
    return pd.Categorical(groups, dataframes.list_levels(groups, reference)).take(
        rows["participant"].cat.codes.to_numpy()
    )


@document_options(StayOptions)
def stay_regression(
    trials: Trials,
    by: str | None = None,
    covariates: Names = (),
    *,
    reference: str | None = None,
    random: str = StayOptions.random,
    correct: bool = StayOptions.correct,
) -> MixedFit:
    """Voon's model of staying: reward x transition, crossed with groups and covariates.

    Numeric covariates are standardised over participants, or coded -1 and +1 if two-valued.
    `correct` needs the columns `p11` to `p22` in `trials`.
    """
    require_trials(trials)
    StayOptions.validate_arguments(locals())
    trials = trials.select_scored()
    rows, between = stay_rows(trials), []
    if by is not None:
        rows["group"], between = _build_group_factor(trials, rows, by, reference), ["group"]
    for name in to_strings(covariates):
        if name in rows:
            raise DataError(f"The model already has a term called {name}. Rename that covariate.")
        participant_table = trials.get_groups(name).to_frame()
        if dataframes.is_numeric_predictor(trials, name):
            values = dataframes.read_numbers(participant_table, name)
            values = (values - values.mean()) / (values.std() or 1)
            values = values if values.nunique() > 2 else 2.0 * (values > 0) - 1
            rows[name] = values.to_numpy()[rows["participant"].cat.codes]
        else:
            rows[name] = _build_group_factor(trials, rows, name, None)
        between.append(name if name.isidentifier() else f"`{name}`")
    if correct and "correct" not in rows:
        raise DataError(
            f"Using {format_option('correct')} needs the reward probabilities, in columns p11, "
            "p12, p21 and p22."
        )
    within = "reward * transition" + " + correct" * correct
    fixed = f"({within})" if correct else within
    if between:
        fixed += f" * ({' + '.join(between)})" if len(between) > 1 else f" * {between[0]}"
    return glmm(
        f"stay ~ {fixed} + {_format_random_term(within, random)}", rows, confirm=EVERY_COLUMN
    )


@dataclass(frozen=True, eq=False, repr=False)
class HistoryRegression(Displayable):
    """effects       each predictor's effect summed over lags, or the groups' difference in it
    coefficients  every term of every model
    models        each model's AIC and problems, and those of the alternative random effects
    fits          the models, by (condition, group); None where there is no such split
    """

    effects: pd.DataFrame
    coefficients: pd.DataFrame
    models: pd.DataFrame
    fits: dict[tuple[str | None, str | None], MixedFit]

    def get_display_tables(self) -> dict[str, pd.DataFrame]:
        return {"effects": self.effects, "models": self.models}


@document_options(HistoryOptions)
def history_regression(
    trials: Trials,
    by: str | None = None,
    *,
    lags: int = HistoryOptions.lags,
    differences: bool = HistoryOptions.differences,
    reference: str | None = None,
    random: str = HistoryOptions.random,
    correction: str = HistoryOptions.correction,
) -> HistoryRegression:
    """Suzuki's regressions of choice on past outcomes and choices, by condition of `trials`.

    By default each group has its own model (GLMM1). With `differences`, one model compares each
    group with the reference (GLMM2). `random="intercepts"` gives the published model. The
    correction covers a model's two predictors or, with `differences`, one predictor's comparisons.
    The effect of `past_outcome` is per `outcome_unit`, the condition's largest absolute outcome.
    """
    HistoryOptions.validate_arguments(locals())
    rows = history_rows(trials, lags)
    if by is not None:
        rows["group"] = _build_group_factor(trials, rows, by, reference)
    elif differences:
        raise TrialwiseError(
            f"Differences need groups. Name their column with {format_option('by')}."
        )
    within = " + ".join(
        name for predictor in _PREDICTORS for name in get_lag_names(predictor, lags)
    )
    fixed = f"({within}) * group" if differences else within
    split_columns = [
        name
        for name in ("condition", "group")
        if name in rows and not (differences and name == "group")
    ]

    effects, coefficients, models = [], [], []
    fits: dict[tuple[str | None, str | None], MixedFit] = {}
    for key, unscaled in rows.groupby(split_columns) if split_columns else [((), rows)]:
        labels = dict(zip(split_columns, map(str, key), strict=True))
        unit = compute_outcome_unit(trials, labels.get("condition"))
        outcomes = unscaled[get_lag_names("past_outcome", lags)] * (trials.outcome_scale / unit)
        subset = unscaled.assign(**outcomes)
        for random_structure in (random, "slopes" if random == "intercepts" else "intercepts"):
            fit = _fit_without_warnings(
                f"chose_first ~ {fixed} + {_format_random_term(within, random_structure)}",
                subset,
                labels,
            )
            summary = {
                "random": random_structure,
                "used": random_structure == random,
                "rows": fit.rows,
                "aic": fit.aic,
            }
            models.append(labels | summary | {"problems": " ".join(fit.problems)})
            fits.setdefault((labels.get("condition"), labels.get("group")), fit)
        fit = fits[labels.get("condition"), labels.get("group")]
        terms = pd.DataFrame(labels | fit.coefficients.reset_index().to_dict("list"))
        coefficients.append(terms.assign(outcome_unit=unit))
        groups = (
            list(subset["group"].cat.remove_unused_categories().cat.categories)
            if differences
            else []
        )
        effects += [
            pd.DataFrame(labels | family.to_dict("list")).assign(outcome_unit=unit)
            for family in _test_lag_sums(fit, lags, groups, correction)
        ]
    for problem in sorted({problem for fit in fits.values() for problem in fit.problems}):
        locations = [
            " ".join(filter(None, key)) for key, fit in fits.items() if problem in fit.problems
        ]
        warnings.warn(
            f"{format_list(locations)}: {problem}".removeprefix(": "),
            ConvergenceWarning,
            stacklevel=2,
        )
    tables = (pd.concat(parts, ignore_index=True) for parts in (effects, coefficients))
    return HistoryRegression(next(tables), next(tables), pd.DataFrame(models), fits)


def _fit_without_warnings(formula: str, rows: pd.DataFrame, labels: dict[str, str]) -> MixedFit:
    try:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            return glmm(formula, rows, confirm=EVERY_COLUMN)
    except DataError as error:
        location = "".join(f"In {name} {value}: " for name, value in labels.items())
        raise DataError(f"{location}{error}") from None


def _test_lag_sums(
    fit: MixedFit, lags: int, groups: Sequence[str], correction: str
) -> list[pd.DataFrame]:
    """The summed-lag tests, in the families that are corrected together."""

    def test_lag_sum(predictor: str, suffix: str, **labels: str) -> pd.DataFrame:
        result = fit.test_sum([name + suffix for name in get_lag_names(predictor, lags)])
        return pd.DataFrame(
            labels | {"predictor": predictor} | result.drop(columns="hypothesis").to_dict("list")
        )

    families = [[test_lag_sum(predictor, "") for predictor in _PREDICTORS]]
    if groups:
        families = [
            [
                test_lag_sum(predictor, f":group{group}", group=group, versus=groups[0])
                for group in groups[1:]
            ]
            for predictor in _PREDICTORS
        ]
    tables = [pd.concat(family) for family in families]
    return [table.assign(p_corrected=adjust_p_values(table["p"], correction)) for table in tables]
