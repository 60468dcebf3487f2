"""Options of exclusions, matching and the model-free regressions."""

from trialwise.options.base import Option, OptionModel

CORRECTIONS = ("holm", "bonferroni", "none")


class ExclusionOptions(OptionModel):
    max_missed = Option(
        float, 0.2, "The largest share of missed trials in any condition of any session.", (0, 1)
    )
    max_one_option = Option(
        int, 1, "In how many of those a person may choose only one option.", (0, 10**6)
    )
    one_option = Option(
        bool, None, "Apply that rule everywhere, or nowhere. By default, where options reverse."
    )


class MatchingOptions(OptionModel):
    by = Option(str, "group", "The column of groups.")
    controls = Option(str, None, "The group to choose from. By default, one named as controls.")
    ratio = Option(int, 1, "Controls for each patient.", (1, 100))
    exact = Option("names", "gender", "Columns that must be equal.")
    nearest = Option("names", "age", "Numeric columns to be close on.")
    reuse = Option(bool, True, "Whether a control can serve several patient groups.")


class RegressionOptions(OptionModel):
    by = Option(str, None, "The column of groups.")
    reference = Option(str, None, "The reference group. By default, one named as controls.")
    random = Option(
        ("slopes", "independent", "intercepts"),
        "slopes",
        "The random effects: correlated slopes, independent slopes, or intercepts alone.",
    )


class HistoryOptions(RegressionOptions):
    lags = Option(int, 1, "How many trials back to look. Their effects are summed and tested.")
    differences = Option(bool, False, "Compare each group with the reference, in one model.")
    correction = Option(CORRECTIONS, "bonferroni", "For multiple tests.")


class StayOptions(RegressionOptions):
    covariates = Option("names", None, "Columns of the participants table.", example=["age", "iq"])
    correct = Option(bool, False, "Also adjust for whether the last choice was the better one.")
