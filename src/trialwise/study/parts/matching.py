"""Matched controls for each patient group."""

from functools import partial

import trialwise as tw
from trialwise.core.display import format_group_label
from trialwise.core.errors import TrialwiseError
from trialwise.core.option_syntax import format_option
from trialwise.data.options import EVERY_COLUMN
from trialwise.report.formatting import format_count, format_number, join_words
from trialwise.report.section import Section
from trialwise.stats.matching import Matching
from trialwise.study.inputs import Study

_MAX_IMBALANCE = 0.25  # SDs


def match_controls(study: Study) -> Matching:
    settings = study.file.matching
    assert settings is not None
    if study.group is None:
        raise TrialwiseError(
            f"Matching needs groups. Name their column in [data], with {format_option('by')}."
        )
    participants = study.tabulate_participants(*settings.exact, *settings.nearest)
    return tw.match_controls(
        participants, "group", study.file.data.reference, confirm=EVERY_COLUMN, **dict(settings)
    )


def write_section(study: Study, section: Section) -> None:
    settings, result = study.file.matching, match_controls(study)
    assert settings is not None
    balance, imbalances = result.balance, result.balance["difference_after"].abs()
    controls = (
        f"{format_count(settings.ratio, 'control')} from {format_group_label(study.reference)}"
    )
    names = join_words([*settings.exact, *settings.nearest], "or")
    residual = f" The largest difference left in {names} was {format_number(imbalances.max())} SDs."
    section.findings.append(
        f"Each patient was matched with {controls}.{residual * bool(imbalances.count())}"
    )
    for row in balance[imbalances > _MAX_IMBALANCE].to_dict("records"):
        section.cautions.append(
            f"After matching, {format_group_label(row['comparison'])} still differs from "
            f"its controls in {row['variable']}, by {format_number(row['difference_after'])} SDs."
        )
    caption = "Patients minus controls, in SDs, before and after matching."
    table_caption = "Each variable's means, and the patients' difference from controls in SDs."
    section.add_table("balance", table_caption, balance)
    section.add_figure(
        "balance", f"{caption} The band is ±0.1.", partial(tw.plots.balance, balance)
    )
    section.add_file("pairs", result.pairs)
    exact = f"the same in {join_words(settings.exact)} and " * bool(settings.exact)
    reuse = "could" if settings.reuse else "could not"
    section.methods.append(
        f"Each patient got {controls}, {exact}nearest in {join_words(settings.nearest)}, "
        f"by the assignment with the least total squared distance. A control {reuse} serve more "
        f"than one patient group {section.cite('voon')}. Only the group tests on "
        "per-person estimates use these matched samples; the other analyses use every control."
    )
