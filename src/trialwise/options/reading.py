"""Options of reading trials and other tables."""

from pathlib import Path

from trialwise.options.base import Option, OptionModel


class ReadingOptions(OptionModel):
    participants = Option(Path, None, "A table of participants, with groups and covariates.")
    kind = Option(
        str, None, "The task kind, or FILE.py:NAME. By default, the model or the columns decide."
    )
    mapping = Option(Path, None, "A TOML file that holds any of the settings below.")
    columns = Option("pairs", None, "The file's name for a column.", example={"choice": "key"})
    keep = Option("lists", None, "Read only these rows. * is any value.", example={"run": [1, 2]})
    drop = Option("lists", None, "Leave out these rows.", example={"phase": "practice"})
    no_feedback = Option("lists", None, "Trials that showed no outcome.", example={"phase": "test"})
    file_name = Option(
        str, None, "Columns in the files' names.", example="{participant}_day{session}"
    )
    stage_column = Option(
        str, None, "Distinguishes a trial's rows. Then choice@2 is the choice in stage 2."
    )
    sheet = Option(str, None, "The workbook's sheet.")
    recode = Option("nested", None, "Replaces a column's code.", example={"choice": {0: 2}})
    sides = Option(
        "nested", None, "The stimulus column of a side.", example={"choice": {"f": "left_image"}}
    )
    missing = Option(
        "texts", None, "Codes of a missed choice, such as -1, or of a missing outcome or covariate."
    )
    options = Option(int, None, "The number of options, where the choices leave it in doubt.")
    restart = Option("texts", None, "session, run or block: learning restarts in each.")
    carry_over = Option(
        "texts", None, "session, run, block or an unused column: learning continues across them."
    )
    unscored = Option(
        "texts",
        None,
        "Conditions that add no likelihood, or none. By default, the control condition.",
    )
    outcome_scale = Option(
        float, None, "What outcomes are divided by. By default, the largest absolute outcome."
    )
    constants = Option("numbers", None, "The task kind's constants.", example={"NAME": 1})
    confirm = Option("texts", None, "Columns whose values are right, though they look miscoded.")
    factor = Option("texts", None, "Numeric columns whose values name groups, such as 1, 2, 3.")


class ConstantOptions(OptionModel):
    """The built-in kinds' constants that have a flag of their own. `constants` sets any other."""

    common_transition = Option(float, 0.7, "The probability of a common transition.")


class SelectionOptions(OptionModel):
    select = Option("lists", None, "Keep only these trials.", example={"condition": "reward"})
    exclude = Option(Path, None, "A table from `trialwise exclusions`: whom to leave out.")


class TableOptions(OptionModel):
    missing = Option("texts", None, "Codes that mark a missing value, such as -999.")
    confirm = Option(
        "texts", None, "Columns whose values are real, though one looks like a missing-value code."
    )
