"""Options of recovery, predictive checks, power and calibration."""

from trialwise.options.base import Option, OptionModel
from trialwise.options.execution import ClusterOptions, SeedOptions

_PARAMETERS = Option(
    "distributions",
    None,
    "By name: VALUE; TYPICAL,SD with the SD on the link scale; or a distribution.",
    example={"alpha": "beta(2,2)"},
    flag="parameter",
)


class SimulationOptions(SeedOptions, ClusterOptions):
    task = Option(str, None, "One of the tasks that `trialwise models` lists, or FILE.py:NAME.")
    folder = Option(None, None, "The directory for finished runs, so that the same call resumes.")


class RecoveryOptions(OptionModel):
    runs = Option(int, 300, "Studies to simulate from each model.", (1, 1_000_000))
    participants = Option(int, 30, "In each study.", allow_none=True)
    parameters = _PARAMETERS
    like = Option("paths", None, "Fits whose populations, trials and settings to use.")
    criterion = Option(
        str, None, "Picks the winner. By default, waic, or one that suits the method."
    )


class PredictiveOptions(OptionModel):
    each = Option(str, None, "A column of the trials to report by. By default, the condition.")
    statistics = Option(
        "texts", None, "FILE.py:NAME: functions from trials to a number or a dict of numbers."
    )
    runs = Option(int, 200, "Studies to simulate.", (40, 100_000))  # fewer give no 95% range


class PowerOptions(OptionModel):
    design = Option(
        ("groups", "within", "correlation"),
        "groups",
        "Two groups, two visits of the same people, or a correlation with a score.",
    )
    participants = Option("counts", (20, 40, 80), "The sizes to try. For groups, of each one.")
    trials = Option("counts", None, "Values to try for the task's setting of that name.")
    parameters = _PARAMETERS
    reliability = Option(
        float, 0.7, "Within people: the correlation of the parameter's two true values.", (-1, 1)
    )
    runs = Option(
        int, 200, "Studies for each size with the effect, and as many without.", (1, 1_000_000)
    )


class CalibrationOptions(OptionModel):
    runs = Option(int, 500, "Data sets to simulate from the prior.", (20, 1_000_000))
    participants = Option(int, 8, "In each data set.")
