"""Options of fMRI preprocessing and of morphometry."""

from trialwise.options.base import Option
from trialwise.options.execution import ClusterOptions

SLICE_ORDERS = ("ascending", "descending", "interleaved", "interleaved-even", "none")
SMOOTHING = Option(float, 8.0, "The FWHM of the smoothing kernel, in mm.", (0, 100))
REPETITION_TIME = Option(float, None, "The TR in seconds, where the files do not state it.")
BIDS_TASK = Option(str, None, "The BIDS task, if there are several.")
ENTITIES = Option("pairs", None, "Selects images by a BIDS entity.", example={"acq": "highres"})


class MorphometryOptions(ClusterOptions):
    smoothing = SMOOTHING
    entities = ENTITIES


class PreprocessingOptions(MorphometryOptions):
    t1 = Option("paths", None, "The T1 images, unless the BIDS directory or the table has them.")
    resolution = Option(float, 3.0, "Of the output, in mm.", (1, 6))
    tr = REPETITION_TIME
    slice_order = Option(
        SLICE_ORDERS, None, "Without SliceTiming: in storage order. none skips the correction."
    )
    task = BIDS_TASK
