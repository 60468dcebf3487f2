"""The two papers' logistic mixed models of choice, for the section on behaviour."""

from functools import partial

import pandas as pd

import trialwise as tw
from trialwise.core.display import format_group_label
from trialwise.data.trials import Trials
from trialwise.report.formatting import (
    ALPHA,
    describe_null_results,
    format_number,
    format_range,
    format_sentence,
    join_words,
)
from trialwise.report.section import Section
from trialwise.stats import dataframes
from trialwise.stats.classical import adjust_p_values
from trialwise.study.inputs import Study
from trialwise.study.parts.sentences import (
    describe_difference,
    format_min_p,
    format_statistics,
    join_stem,
)
from trialwise.study.schema import Behaviour

_RANDOM_EFFECT_LABELS = {
    "slopes": "correlated random intercepts and slopes",
    "independent": "independent random intercepts and slopes",
    "intercepts": "random intercepts",
}
_SIGNATURES = {
    "reward": "the effect of reward on staying (the model-free signature)",
    "reward:transition": "the interaction of reward and transition (the model-based signature)",
}
_UNIT_CAPTION = (
    "in log odds. An outcome's effect is per outcome unit: the condition's largest absolute "
    "outcome."
)


def _add_wald_intervals(table: pd.DataFrame) -> pd.DataFrame:
    half_width = 1.959964 * table["se"]
    return table.assign(
        ci_low=table["estimate"] - half_width, ci_high=table["estimate"] + half_width
    )


def _warn_of_intercepts(settings: Behaviour, section: Section) -> None:
    if settings.random == "intercepts":
        section.cautions.append("Random intercepts alone make the regression's p values too small.")


def add_stay_regression(
    study: Study, trials: Trials, settings: Behaviour, section: Section
) -> None:
    probabilities = tw.stay_probabilities(trials, study.group)
    section.add_figure(
        "stay",
        "How often the first choice was repeated, by the last trial's reward and transition. The "
        "bars are means over participants, with their standard errors.",
        partial(tw.plots.stay, probabilities),
    )
    section.add_file("stay", probabilities)
    fit = tw.stay_regression(
        trials,
        study.group,
        settings.covariates,
        reference=study.reference,
        random=settings.random,
        correct=settings.correct,
    )
    table = _add_wald_intervals(fit.coefficients.reset_index())
    section.add_table(
        "stay-regression",
        f"The regression of staying, on {fit.rows:,} pairs of trials, in log odds. The p values "
        "are not corrected.",
        table,
        ["term", "estimate", "ci_low", "ci_high", "se", "z", "p"],
    )
    terms = set(table["term"].str.replace("`", ""))
    levels = {
        n: [] if n in terms else dataframes.list_levels(trials.get_groups(n))
        for n in settings.covariates
    }
    for term, subject in _SIGNATURES.items():
        _add_signature(study, table, term, subject, levels, section)
    between = [*["group"] * bool(study.group), *settings.covariates]
    section.methods += [
        "Repeating the first-stage choice was regressed on the last trial's reward and transition, "
        "each coded +1 or -1, and their interaction"
        + ", and on whether the last choice was the better one" * settings.correct
        + f", all crossed with {join_words(between)}" * bool(between)
        + f" {section.cite('daw', 'voon')}.",
        f"The logistic mixed model had {_RANDOM_EFFECT_LABELS[settings.random]} by participant, "
        "and was fitted by the Laplace approximation, with Wald tests.",
    ]
    if settings.covariates:
        section.methods.append("Numeric covariates were standardised, or coded ±1 if two-valued.")
    if between:
        section.methods.append("Holm's correction covered the terms that modify each signature.")
    _warn_of_intercepts(settings, section)


def _add_signature(
    study: Study,
    table: pd.DataFrame,
    term: str,
    subject: str,
    levels: dict[str, list[str]],
    section: Section,
) -> None:
    """`levels` has each covariate's levels, reference first; a numeric covariate has none."""
    (row,) = table[table["term"] == term].assign(p_corrected=table["p"]).to_dict("records")
    sign = "not clear" if not row["p"] < ALPHA else "positive" if row["z"] > 0 else "negative"
    reference_levels = [f"{name} {values[0]}" for name, values in levels.items() if values]
    text = f"{subject} was {sign}" + f" for {join_words(reference_levels)}" * bool(reference_levels)
    text += " at the centre of the numeric covariates" * (len(reference_levels) < len(levels))
    statistics = format_statistics(row, "estimate", "log odds ")
    section.findings.append(
        format_sentence(f"{text} {statistics}", format_group_label(study.reference or ""))
    )
    # By each modifier's term: the variable, and for a factor the two levels that it compares.
    modifiers: dict[str, tuple[str, ...]] = {name: (name,) for name in levels if not levels[name]}
    for name, values in levels.items():
        modifiers |= {name + x: (name, f"{name} {x}", f"{name} {values[0]}") for x in values[1:]}
    modifiers |= {f"group{x}": ("group", x, study.groups[0]) for x in study.groups[1:]}
    by_term = {f"{term}:{suffix}".replace("`", ""): values for suffix, values in modifiers.items()}
    tests = table.assign(by=table["term"].str.replace("`", "").map(by_term.get)).dropna(subset="by")
    tests["p_corrected"] = adjust_p_values(tests["p"], "holm")
    # The model-based signature is the primary outcome, so all its tests are reported.
    is_reported = (tests["p_corrected"] < ALPHA) | (term != "reward")
    short_name = f"the model-{'free' if term == 'reward' else 'based'} signature"
    for row in tests[is_reported].to_dict("records"):
        variable, *compared = row["by"]
        if compared:
            pair = dict(zip(("group", "versus"), compared, strict=True))
            text = describe_difference(short_name, row | pair | {"difference": row["estimate"]})
        else:
            verb = "rose" if row["estimate"] > 0 else "fell"
            verb = verb if row["p_corrected"] < ALPHA else "did not clearly change"
            is_binary = study.trials.get_groups(variable).nunique() == 2
            unit = "half the gap between its two values" if is_binary else "SD"
            statistics = format_statistics(row | {"unit": unit}, "estimate", "log odds ")
            text = f"{short_name} {verb} with {variable} {statistics}"
        section.findings.append(format_sentence(text))
    if len(remaining := tests[~is_reported]):
        # A factor's levels are compared with its reference only.
        names = (
            f"{by[0]} relative to {format_group_label(by[2])}" if by[1:] else by[0]
            for by in remaining["by"]
        )
        variables = join_words(dict.fromkeys(names), "or")
        other = " otherwise" * bool(is_reported.any())
        text = f"{short_name} did not{other} vary clearly with {variables}"
        section.findings.append(format_sentence(f"{text} ({format_min_p(remaining)})"))


def add_history_regression(study: Study, settings: Behaviour, section: Section) -> None:
    regress = partial(tw.history_regression, study.trials, study.group, random=settings.random)
    differences = []
    for lags in dict.fromkeys(settings.lags):
        stem = join_stem("history", f"{lags}-back" * (lags > 1))
        predictors = "the last trial's outcome and choice"
        if lags > 1:
            predictors = f"the last {lags} trials' outcomes and choices, summed"
        effects = _add_wald_intervals(regress(lags=lags, reference=study.reference).effects)
        displayed = ["condition", "outcome_unit", "group", "versus", "predictor", "estimate"]
        displayed += ["ci_low", "ci_high", "p", "p_corrected"]
        caption = f"The effects of {predictors}, on choosing the same option, {_UNIT_CAPTION}"
        section.add_table(stem, caption, effects, displayed)
        if lags == settings.lags[0]:
            full_caption = f"{caption} Learning from losses gives a negative effect."
            section.add_figure(stem, full_caption, partial(tw.plots.coefficients, effects))
        _add_learning_findings(study, effects, lags, section)
        if study.group:
            contrasts = _add_wald_intervals(
                regress(lags=lags, reference=study.reference, differences=True).effects
            )
            full_caption = (
                f"The groups' differences in the effects of {predictors}, {_UNIT_CAPTION}"
            )
            section.add_table(f"{stem}-differences", full_caption, contrasts, displayed)
            differences.append(contrasts.assign(lags=lags))
    if differences:
        _add_group_differences(study, pd.concat(differences, ignore_index=True), section)
    section.methods.append(
        f"Choices were regressed on the outcomes and choices of the last "
        f"{join_words(settings.lags, 'or')} trial(s) of the same pair {section.cite('suzuki')}, in "
        f"logistic mixed models with {_RANDOM_EFFECT_LABELS[settings.random]} by participant. "
        "Bonferroni's correction covered each model's two predictors"
        + " or, in the model of differences, each predictor's comparisons" * bool(study.group)
        + "."
        + " It did not cover the number of lags." * (len(set(settings.lags)) > 1)
    )
    _warn_of_intercepts(settings, section)


def _add_learning_findings(
    study: Study, effects: pd.DataFrame, lags: int, section: Section
) -> None:
    table = study.trials.table[study.trials.table["scored"]]
    max_outcomes = (
        table[study.trials.kind.outcome]
        .groupby(table.get("condition", lambda _: ""), observed=True)
        .max()
        .to_dict()
    )
    outcome_effects = effects[effects["predictor"] == "past_outcome"]
    for condition, rows in outcome_effects.groupby(outcome_effects.get("condition", lambda _: "")):
        if condition not in max_outcomes:
            continue
        event = "a loss" if max_outcomes[condition] <= 0 else "a reward"
        significant = rows[rows["p_corrected"] < ALPHA]
        signs = {"more" if value > 0 else "less" for value in significant["estimate"]}
        event += f" in the last {lags} trials" * (lags > 1)
        text = f"the effect of {event} on repeating a choice was not clear"
        if len(signs) == 1:
            subject = "every group" if study.group else "people"
            subject = (
                f"only {join_words(map(format_group_label, significant['group']))} clearly"
                if len(significant) < len(rows)
                else subject
            )
            text = f"{subject} repeated a choice {signs.pop()} often after {event}"
        elif signs:
            text = f"{event} had opposite effects on repeating a choice in different groups"
        estimates = "; ".join(
            f"{format_group_label(row.get('group', ''))} {format_number(row['estimate'])} "
            f"[{format_range(row['ci_low'], row['ci_high'])}]".strip()
            for row in rows.to_dict("records")
        )
        unit = f"log odds per {rows['outcome_unit'].iloc[0]:g} of outcome"
        unit += f", summed over {lags} trials" * (lags > 1)
        context = f"{condition} trials" * bool(condition)
        section.findings.append(format_sentence(f"{text} ({unit} [95% CI]: {estimates})", context))
        if ((significant["estimate"] > 0) == (max_outcomes[condition] <= 0)).any():
            section.cautions.append(
                format_sentence(
                    f"the effect of {event} on repeating a choice runs against what reinforcement "
                    "learning predicts. Check how outcomes are coded, and whether the models suit "
                    "this task",
                    context,
                )
            )


def _add_group_differences(study: Study, contrasts: pd.DataFrame, section: Section) -> None:
    """Report each row of `contrasts` (all `lags`), individually or in a count of null results."""
    is_significant = contrasts["p_corrected"] < ALPHA
    for row in contrasts[is_significant].to_dict("records"):
        subject = f"the coefficient of the {row['predictor'].replace('_', ' ')}"
        subject += f", summed over {row['lags']} trials," * (row["lags"] > 1)
        if row["predictor"] == "past_outcome":
            row["unit"] = f"{row['outcome_unit']:g} of outcome"
        text = describe_difference(subject, row | {"difference": row["estimate"]})
        section.findings.append(
            format_sentence(text, f"{row['condition']} trials" if "condition" in row else "")
        )
    if len(remaining := contrasts[~is_significant]):
        reference = format_group_label(study.reference)
        qualifier = f"from {reference} in the effects of past outcomes and choices"
        text = describe_null_results(
            len(remaining),
            "difference",
            are_others=len(remaining) < len(contrasts),
            qualifier=qualifier,
        )
        section.findings.append(f"{text} ({format_min_p(remaining)}).")
