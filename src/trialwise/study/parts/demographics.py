"""The table that describes the groups."""

import re
from functools import partial

import pandas as pd

import trialwise as tw
from trialwise.core.display import format_group_label
from trialwise.data.options import EVERY_COLUMN
from trialwise.report.formatting import ALPHA, format_number, format_p_value, join_words
from trialwise.report.section import Section
from trialwise.study.inputs import Study
from trialwise.study.parts.sentences import Row, format_min_p

_CONFOUND_PATTERN = re.compile(r"(age|sex|gender|iq|education)(\W|_|$)", re.IGNORECASE)


def write_section(study: Study, section: Section) -> None:
    assert study.file.demographics is not None
    columns = list(dict.fromkeys(study.file.demographics.columns))
    participants = study.tabulate_participants(*columns)
    table = tw.demographics(
        participants,
        study.group and "group",
        columns,
        reference=study.reference,
        confirm=EVERY_COLUMN,
    )
    cells = table.assign(cell=[_format_cell(row, participants) for row in table.to_dict("records")])
    wide = cells.pivot_table("cell", ["measure", "category"], "group", "first", sort=False)
    # A trailing space stops `format_table` from capitalising a group label.
    displayed = wide.add_suffix(" ").reset_index()
    section.add_table(
        "demographics", "Each group's mean (SD), or count (percent).", table, displayed
    )
    if numeric := list(table["measure"][table["mean"].notna()].unique()):
        section.add_figure(
            "demographics",
            "Each person's values, with the mean and its standard error.",
            partial(tw.plots.measure, participants, numeric),
        )
    if len(tests := table.dropna(subset="p").drop_duplicates(["measure", "group"])):
        _add_tests(study, tests, section)


def _format_cell(row: Row, participants: pd.DataFrame) -> str:
    size = (
        (participants["group"] == row["group"]).sum()
        if "group" in participants
        else len(participants)
    )
    if not row["n"]:
        return ""
    text: str = (
        f"{format_number(row['mean'])} ({format_number(row['sd'])})"
        if pd.notna(row["mean"])
        else f"{row['count']:.0f} ({row['percent']:.0f}%)"
    )
    return text + f", of {row['n']}" * int(row["n"] < size)


def _add_tests(study: Study, tests: pd.DataFrame, section: Section) -> None:
    tests = tests[["measure", "group", "versus", "test", "effect_size", "p", "p_corrected"]]
    caption = "Each group against the reference. The effect size is Hedges' g or Cramér's V."
    section.add_table("tests", caption, tests)
    significant = tests[tests["p_corrected"] < ALPHA]
    for name, rows in significant.groupby("measure", sort=False):
        for row in rows.to_dict("records"):
            size, p = (
                format_number(row["effect_size"]),
                format_p_value(row["p_corrected"], "corrected p"),
            )
            group, versus = format_group_label(row["group"]), format_group_label(row["versus"])
            direction = "higher" if row["effect_size"] > 0 else "lower"
            section.findings.append(
                f"Mean {name} was {direction} in {group} than in {versus} (g = {size}, {p})."
                if row["test"] == "Welch"
                else f"The mix of {name} differed between {group} and {versus} (V = {size}, {p})."
            )
        if _CONFOUND_PATTERN.match(str(name)):
            section.cautions.append(
                f"The groups differ in {name}, which could account for other differences unless "
                "an analysis matches or adjusts for it."
            )
    if len(remaining := tests[~tests["measure"].isin(significant["measure"])]):
        section.findings.append(
            f"No group differed clearly from {format_group_label(study.reference)} in "
            f"{join_words(remaining['measure'].unique(), 'or')} ({format_min_p(remaining)})."
        )
    section.methods.append(
        "Each group was compared with the reference by Welch's t test or, for categories, Fisher's "
        "exact test, with Holm's correction over each measure's tests."
    )
