"""The commands that analyse any table: tests, demographics, matching and mixed models."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import trialwise as tw
from trialwise.cli.behaviour import Correction
from trialwise.cli.flags import (
    Hypotheses,
    Repeatable,
    ReportDirectory,
    add_flags,
    parse_assignments,
    parse_names,
)
from trialwise.cli.output import print_dataframe, report_mixed_model, save_outputs
from trialwise.cli.reading_flags import DEFAULT_TABLE_READING, TableFlags
from trialwise.options.behaviour import MatchingOptions

if TYPE_CHECKING:
    import pandas as pd

    from trialwise.stats.estimates import Scale

Test = Literal[
    "welch",
    "student",
    "paired",
    "fisher",
    "chi-square",
    "shapiro",
    "levene",
    "ancova",
    "manova",
    "pearson",
]


def classical_test(
    kind: Test,
    table: Path,
    /,
    *,
    columns: Repeatable,
    by: str = "group",
    within: str = "condition",
    covariates: Repeatable = [],  # noqa: B006
    against: Repeatable = [],  # noqa: B006
    each: Repeatable = [],  # noqa: B006
    reference: str | None = None,
    square_root: bool = False,
    scale: Literal["link", "natural"] = "link",
    correction: Correction = "holm",
    participants: Path | None = None,
    out: ReportDirectory = None,
    reading: TableFlags = DEFAULT_TABLE_READING,
) -> None:
    """Run a classical test on a table with a row per participant.

    Parameters
    ----------
    kind
        The test.
    table
        Such as one that `trialwise describe` saved.
    columns
        The measures to test, as in accuracy,rt.
    by
        The column of groups.
    within
        For paired: the column whose levels each participant has.
    covariates
        For ancova, manova and pearson.
    against
        For pearson: the columns to correlate with.
    each
        Columns whose levels are tested separately, such as condition.
    reference
        Compare only with this group or level, not every pair.
    square_root
        First take the square root of measures that fail Shapiro-Wilk, as Voon did. It implies
        the natural scale.
    scale
        For a per-participant fit's estimates: the link scale, such as log beta, or natural units.
    correction
        The multiple-comparison correction, over all rows of the result.
    participants
        A table of groups and covariates to join.
    """
    from trialwise.data.options import EVERY_COLUMN
    from trialwise.stats.estimates import label_on_scale, rescale_estimates

    if covariates and kind not in ("ancova", "manova", "pearson"):
        raise tw.TrialwiseError(f"A {kind} test takes no covariates. Use ancova.")
    measures, against_columns = parse_names(columns), parse_names(against)
    if bool(against_columns) != (kind == "pearson"):
        raise tw.TrialwiseError("--against is required for pearson, and invalid for other tests.")
    rows = reading.read_table(table, participants, measures)
    numeric_columns = [*measures, *against_columns, *parse_names(covariates)]
    transform = "natural" if square_root or scale == "natural" else _read_links(table, rows)
    if square_root:
        untransformed, _ = rescale_estimates(rows, numeric_columns, transform)
        rows = tw.square_root_rule(
            untransformed, measures, each=parse_names(each), confirm=EVERY_COLUMN
        )
        transformed_columns = [
            name for name in rows.columns if not rows[name].equals(untransformed[name])
        ]
        print(f"Square roots taken of: {', '.join(transformed_columns) or 'none'}")
    common_options: dict[str, Any] = {
        "each": parse_names(each),
        "correction": correction,
        "scale": transform,
    }
    common_options["confirm"] = EVERY_COLUMN  # read_table has checked for missing-value codes
    match kind:
        case "welch" | "student":
            result = tw.t_test(
                rows,
                measures,
                by,
                reference=reference,
                equal_variances=kind == "student",
                **common_options,
            )
        case "paired":
            result = tw.paired_t_test(rows, measures, within, reference=reference, **common_options)
        case "fisher" | "chi-square":
            del common_options["scale"], common_options["confirm"]
            result = tw.count_test(
                rows, measures, by, method=kind, reference=reference, **common_options
            )
        case "shapiro":
            del common_options["correction"]
            result = tw.normality(rows, measures, **common_options)
        case "levene":
            result = tw.levene(rows, measures, by, **common_options)
        case "ancova" | "manova":
            result = getattr(tw, kind)(
                rows, measures, by, parse_names(covariates), **common_options
            )
        case "pearson":
            result = tw.correlate(
                rows,
                measures,
                against_columns,
                covariates=parse_names(covariates),
                **common_options,
            )
    print_dataframe(result)

    def create_figure() -> Any:
        from trialwise.stats.dataframes import build_plot_table

        group = {"pearson": None, "paired": within}.get(kind, by)
        rescaled, scales = rescale_estimates(rows, numeric_columns, transform)
        labels = {name: label_on_scale(name, scales.get(name, "")) for name in numeric_columns}
        plot_table = build_plot_table(
            rescaled, [*measures, *against_columns], group, parse_names(each)
        ).rename(columns=labels)
        x, y = (
            [labels[name] for name in axis_columns] for axis_columns in (against_columns, measures)
        )
        return (
            tw.plots.scatter(plot_table, x, y)
            if against_columns
            else tw.plots.measure(plot_table, y)
        )

    save_outputs(
        out,
        {kind: result},
        {} if kind in ("fisher", "chi-square", "shapiro") else {kind: create_figure},
    )


def _read_links(file: Path, rows: "pd.DataFrame") -> "Scale":
    """The links of the fit that saved `file`, whose model need not be built in."""
    if "at_bound" in rows and file.name == "participants.csv":
        from trialwise.inference.archive import contains_fit

        if contains_fit(file.parent):
            return dict(tw.load(file.parent).settings["links"])
    return "link"


def demographics(
    participants: Path,
    /,
    *,
    by: str = "group",
    columns: Repeatable = [],  # noqa: B006
    reference: str | None = None,
    correction: Correction = "holm",
    out: ReportDirectory = None,
    reading: TableFlags = DEFAULT_TABLE_READING,
) -> None:
    """Describe each group, and test it against the reference.

    Parameters
    ----------
    participants
        A table with a row per participant.
    by
        The column of groups, or none.
    columns
        The columns to describe. By default, all but free text.
    reference
        The reference group. By default, one named as controls.
    correction
        The multiple-comparison correction, over each measure's tests.
    """
    from trialwise.data.options import EVERY_COLUMN

    groups = None if by == "none" else by
    table = tw.demographics(
        reading.read_table(participants, None, [by]),
        groups,
        parse_names(columns) or None,
        confirm=EVERY_COLUMN,
        reference=reference,
        correction=correction,
    )
    print_dataframe(table.dropna(axis=1, how="all"))
    save_outputs(out, {"demographics": table})


@add_flags(MatchingOptions)
def match(
    participants: Path,
    /,
    *,
    out: ReportDirectory = None,
    reading: TableFlags = DEFAULT_TABLE_READING,
    **options: Any,
) -> None:
    """Choose matched controls for each patient group. --exact none matches on --nearest alone.

    Parameters
    ----------
    participants
        A table with a row per participant.
    """
    from trialwise.data.options import EVERY_COLUMN

    if options.get("exact") == ["none"]:
        options["exact"] = []
    table = reading.read_table(participants, None, [options.get("by", MatchingOptions.by)])
    result = tw.match_controls(table, confirm=EVERY_COLUMN, **options)
    print_dataframe(result.balance)
    tables = {
        "matched_pairs": result.pairs,
        "matched_samples": result.samples,
        "balance": result.balance,
    }
    save_outputs(out, tables, {"balance": lambda: tw.plots.balance(result.balance)})


def glmm(
    table: Path,
    /,
    *,
    formula: str,
    reference: Repeatable = [],  # noqa: B006
    test: Hypotheses = [],  # noqa: B006
    participants: Path | None = None,
    out: ReportDirectory = None,
    reading: TableFlags = DEFAULT_TABLE_READING,
) -> None:
    """Fit a logistic mixed model to any table.

    Parameters
    ----------
    table
        A table with the formula's columns.
    formula
        In lme4's syntax, as in "y ~ x * group + (x | participant)".
    reference
        FACTOR=LEVEL: a factor's reference level. By default, its first.
    participants
        A table of groups and covariates to join.
    """
    from trialwise.data.options import EVERY_COLUMN

    rows = reading.read_table(table, participants, re.findall(r"[^\W\d][\w.]*", formula))
    references = parse_assignments("--reference", reference)
    report_mixed_model(
        tw.glmm(formula, rows, reference=references, confirm=EVERY_COLUMN), "glmm", test, out
    )
