"""The sample description, trial summary and exclusions."""

import pandas as pd

from trialwise.core.display import format_group_label
from trialwise.data.summary import summarize_trials
from trialwise.report.formatting import format_count, join_words
from trialwise.report.section import Section
from trialwise.storage.writers import compute_digest
from trialwise.study.inputs import Study, describe_selection


def list_dependencies(study: Study) -> list[object]:
    return [study.data_warnings, compute_digest([_tabulate_exclusions(study)]), study.trials.labels]


def write_section(study: Study, section: Section) -> None:
    trials, participants = study.trials, study.tabulate_participants()
    sizes = participants["group"].value_counts()[study.groups] if study.group else pd.Series()
    groups = _format_group_sizes(sizes)
    missed = trials.table[trials.kind.responses[-1]].isna().mean()
    section.findings.append(
        f"The analyses cover {format_count(len(participants), 'participant')}{groups} and "
        f"{format_count(len(trials), 'trial')} of a {trials.kind.name} task, of which "
        f"{missed:.1%} were missed."
    )
    section.cautions += study.data_warnings
    summary = summarize_trials(trials)
    for name in ("Other columns", "Groups"):
        summary.pop(name, None)
    table = pd.DataFrame({"item": list(summary), "as_read": list(summary.values())})
    section.add_table("trials", "The trials, as they were understood.", table)
    if selection := study.file.data.select:
        section.methods.append(f"Only trials with {describe_selection(selection)} were analysed.")
    if study.group:
        section.methods.append(f"The reference group was {study.reference}.")
    if (exclusions := _tabulate_exclusions(study)) is None:
        section.methods.append("No exclusion rule was applied.")
    else:
        _add_exclusions(study, exclusions, section)


def _format_group_sizes(sizes: "pd.Series[int]") -> str:
    phrases = [
        f"{n} {'in ' * (format_group_label(name) != name)}{format_group_label(name)}"
        for name, n in sizes.items()
        if n
    ]
    return f" ({join_words(phrases)})" * bool(phrases)


def _tabulate_exclusions(study: Study) -> pd.DataFrame | None:
    if study.exclusions is None or study.group_column is None:
        return study.exclusions
    labels = pd.Series(study.all_trials.get_labels(study.group_column))
    return study.exclusions.assign(
        group=labels.groupby(study.all_trials.participant_index).first().to_numpy()
    )


def _add_exclusions(study: Study, table: pd.DataFrame, section: Section) -> None:
    rules = study.file.exclusions
    assert rules is not None
    excluded = table[table["excluded"]]
    sizes = excluded["group"].value_counts() if "group" in excluded else pd.Series()
    section.cautions += [
        f"Everybody in {format_group_label(name)} was excluded, so no result is about that group."
        for name, n in sizes.items()
        if n == (table["group"] == name).sum() > 0
    ]
    section.findings.append(
        f"That is after excluding {len(excluded)} of {len(table)}{_format_group_sizes(sizes)}."
        if len(excluded)
        else "Nobody met a rule for exclusion."
    )
    section.add_table(
        "exclusions", "Who was excluded, and why.", excluded, ["participant", "group", "reason"]
    )
    section.add_file("exclusion-measures", table)
    qualifier = {None: " in which the better option reversed", True: ""}.get(rules.one_option)
    is_used = qualifier is not None and (rules.one_option or "better" in study.trials.table)
    one_option = (
        f", or for choosing only one option in more than {rules.max_one_option} such "
        f"stretch{'es' * (rules.max_one_option != 1)}{qualifier}"
    )
    section.methods.append(
        f"People were excluded for missing more than {100 * rules.max_missed:g}% of any stretch of "
        f"learning (a scored condition between restarts){one_option * bool(is_used)} "
        f"{section.cite('suzuki')}."
    )
    if rules.others:
        section.methods.append(f"The study file named {len(rules.others)} more, with the reasons.")
