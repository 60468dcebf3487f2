"""The analyses that need no learning model."""

from functools import partial

import pandas as pd
from scipy.special import stdtrit

import trialwise as tw
from trialwise.behaviour.measures import average_measure
from trialwise.core.display import format_group_label
from trialwise.core.errors import DataError, TrialwiseError
from trialwise.data.options import EVERY_COLUMN
from trialwise.data.task_spec import Measure
from trialwise.data.trials import Trials
from trialwise.report.formatting import ALPHA, format_number, format_range, format_sentence
from trialwise.report.section import Section
from trialwise.study.inputs import Study
from trialwise.study.parts import regressions
from trialwise.study.parts.sentences import describe_difference, format_min_p, join_stem
from trialwise.study.warning_capture import collect_warnings
from trialwise.tasks.measures.accuracy import ACCURACY, find_reversals
from trialwise.tasks.measures.history import HISTORY_REGRESSION, STAY_REGRESSION

_DOT_CAPTION = "A dot is a person, and the bars are the mean and its standard error."
_FACTOR_LABELS = {"condition": "{} trials", "stage": "stage {}"}
_BAND_CAPTION = "The band is one standard error over participants."


def write_section(study: Study, section: Section) -> None:
    with collect_warnings(messages := list[str]()):
        _add_analyses(study, section)
    section.cautions += [text for text in messages if "Singular fit" not in text]
    if any("Singular fit" in text for text in messages):
        section.notes.append(
            "Some mixed models are singular: a random effect has no variance left, or follows from "
            "the others. Their fixed effects remain usable."
        )


def _add_analyses(study: Study, section: Section) -> None:
    settings, trials, by = study.file.behaviour, study.trials, study.group
    assert settings is not None
    scored = trials.select_scored()
    answered, measures = scored.table.dropna(subset=trials.kind.responses[0]), trials.kind.measures
    if STAY_REGRESSION in measures:
        regressions.add_stay_regression(study, scored, settings, section)
    elif settings.covariates or settings.correct:
        raise TrialwiseError(
            "The keys covariates and correct apply only to the stay regression of two-stage trials."
        )
    elif ACCURACY in measures and answered.filter(["better"]).notna().any(axis=None):
        _add_accuracy(study, scored, section)
    elif ACCURACY in measures:
        section.notes.append("There is no accuracy, as the trials do not name the better option.")
    for measure in measures:
        if measure.is_reported:
            _add_measure(study, scored, measure, section)
    if answered.filter([*trials.kind.rt_columns.values()]).notna().any(axis=None):
        times = tw.response_times(scored, by)
        caption = f"Mean response times, in the file's unit. {_DOT_CAPTION}"
        section.add_figure("response-times", caption, partial(tw.plots.measure, times, "rt"))
        _add_group_summary(study, times, "rt", "response time", section)
    if HISTORY_REGRESSION in measures and trials.options == 2:
        regressions.add_history_regression(study, settings, section)


def _add_measure(study: Study, trials: Trials, measure: Measure, section: Section) -> None:
    name, noun = measure.name.replace("_", "-"), measure.description
    try:
        table = average_measure(trials, measure, study.group)
    except DataError as error:
        section.notes.append(f"There is no {noun}. {error}")
        return
    is_curve, draw_curve = "position" in table, tw.plots.behaviour.plot_measure_curve
    if is_curve:
        draw = partial(draw_curve, table, measure.position_label, noun)
        section.add_figure(name, f"The {noun}, by {measure.position_label}. {_BAND_CAPTION}", draw)
    table = table.rename(columns={"value": noun})
    if is_curve:
        section.add_file(name, tw.group_means(table, [noun]))
        return
    section.add_figure(name, f"The {noun}. {_DOT_CAPTION}", partial(tw.plots.measure, table, noun))
    items = table.groupby("item", sort=False) if "item" in table else [("", table)]
    for item, rows in items:
        subject = f"{noun} {item}".strip()
        for context, cell in _split_cells(rows):
            text = f"the mean {subject} was {_format_mean(cell[noun])}"
            section.findings.append(format_sentence(text, context))
        _add_group_summary(study, rows, noun, subject, section, stem=join_stem(name, str(item)))


def _format_mean(values: "pd.Series[float]", unit: str = "") -> str:
    mean, half_width = values.mean(), stdtrit(len(values) - 1, 0.975) * values.sem()
    interval = f" (95% CI {format_range(mean - half_width, mean + half_width)})"
    return f"{format_number(mean)}{unit}{interval * (len(values) > 1)}"


def _add_accuracy(study: Study, trials: Trials, section: Section) -> None:
    table = tw.accuracy(trials, study.group)
    caption = f"The share of answered trials on which the better option was chosen. {_DOT_CAPTION}"
    section.add_figure("accuracy", caption, partial(tw.plots.measure, table, "accuracy"))
    for context, rows in _split_cells(table):
        percentage = _format_mean(100 * rows["accuracy"], "% of the time")
        section.findings.append(
            format_sentence(f"people chose the better option {percentage}", context)
        )
    _add_group_summary(study, table, "accuracy", "accuracy", section)
    is_reversing = find_reversals(trials).any()
    name, description = (
        ("reversal-curve", "around each pair's reversals")
        if is_reversing
        else ("learning-curve", "over each pair's trials")
    )
    curve = (tw.reversal_curve if is_reversing else tw.learning_curve)(trials, study.group)
    section.add_figure(
        name, f"Accuracy {description}. {_BAND_CAPTION}", partial(tw.plots.curve, curve)
    )
    section.add_file(name, tw.group_means(curve, ["accuracy"]))


def _split_cells(table: pd.DataFrame) -> list[tuple[str, pd.DataFrame]]:
    """The label and rows of each combination of condition and stage."""
    if not (keys := [name for name in _FACTOR_LABELS if name in table]):
        return [("", table)]
    return [
        (" at ".join(_FACTOR_LABELS[n].format(x) for n, x in zip(keys, key, strict=True)), rows)
        for key, rows in table.groupby(keys)
    ]


def _add_group_summary(
    study: Study, table: pd.DataFrame, column: str, noun: str, section: Section, stem: str = ""
) -> None:
    stem = stem or noun.replace(" ", "-")
    section.add_file(stem, table)
    means = tw.group_means(table, [column]).drop(columns="measure")
    section.add_table(f"{stem}-means", f"Mean {noun}, with its standard error.", means)
    # Skip constant cells, where a test would detect only rounding error.
    cells = [(context, rows) for context, rows in _split_cells(table) if rows[column].std() > 1e-9]
    if study.group is None or not cells:
        return
    tests = pd.concat(
        tw.t_test(
            rows,
            column,
            reference=study.reference,
            each=[n for n in _FACTOR_LABELS if n in rows],
            confirm=EVERY_COLUMN,
        ).assign(place=context)
        for context, rows in cells
    )
    displayed = [
        "condition",
        "stage",
        "group",
        "versus",
        "difference",
        "ci_low",
        "ci_high",
        "t",
        "df",
    ]
    section.add_table(
        f"{stem}-tests",
        f"Welch's tests of {noun}.",
        tests.drop(columns="place"),
        [*displayed, "hedges_g", "p", "p_corrected"],
    )
    is_significant = tests["p_corrected"] < ALPHA
    for row in tests[is_significant].to_dict("records"):
        section.findings.append(format_sentence(describe_difference(noun, row), row["place"]))
    if len(remaining := tests[~is_significant]):
        subject = "No other difference" if is_significant.any() else "No difference"
        subject += f" from {format_group_label(study.reference)} in {noun}"
        section.findings.append(f"{subject} was clear ({format_min_p(remaining)}).")
    section.methods.append(
        f"Each group's {noun} was compared with the reference's by Welch's t test, with Holm's "
        "correction over the groups."
    )
