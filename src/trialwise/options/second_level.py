"""Options of voxelwise and region-of-interest analyses."""

from pathlib import Path

from trialwise.options.base import Option, OptionModel
from trialwise.options.execution import SeedOptions, WorkerOptions
from trialwise.options.first_level import MODULATOR_SCALE
from trialwise.options.fitting import PARAMETER_SCALES
from trialwise.options.reading import TableOptions

_AREA_FORMAT = "[NAME=]MASK, LABEL or X,Y,Z[,RADIUS]; join several with +."


class SampleOptions(OptionModel):
    participants = Option(Path, None, "A table of groups and covariates, by participant or image.")
    select = Option("lists", None, "Keep only these images.", example={"group": "control"})
    contrast = Option(str, None, "Which of a first level's maps to analyse.")
    fit = Option("fit", None, "A fit whose parameters, such as w, can then be in the formula.")
    parameter_scale = Option(
        PARAMETER_SCALES, "link", "Of the fit's parameters. The link is logit or log."
    )
    equal_variances = Option(
        bool, False, "Assume one variance for everybody, as SPM does: Student's t and OLS slopes."
    )
    confirm = TableOptions.OPTIONS["confirm"]
    adjust = Option(
        bool,
        True,
        "Adjust grey matter for head size, age and sex. Refuse fMRI groups fitted as one.",
    )
    atlas = Option(
        "texts", None, "An image with its labels beside it, or aal or harvard-oxford-(sub)cortical."
    )
    radius = Option(float, 9.0, "Of spheres, in mm.", (0.1, 200))


class VoxelwiseOptions(SeedOptions, WorkerOptions):
    formula = Option(
        str, None, 'As in "group + age". A factor that differs within people gives a paired test.'
    )
    test = Option(str, None, 'The term to test (default: the first). "mean" weighs groups equally.')
    tail = Option(
        ("positive", "negative", "both"), None, "By default, both for a difference, else positive."
    )
    correction = Option(
        ("permutation", "rft"), "permutation", "By permutation, or by random field theory."
    )
    forming_p = Option(float, 0.0005, "The one-sided cluster-forming threshold.", (1e-12, 0.05))
    permutations = Option(int, 5000, "How many to draw.", (20, 100_000))
    mask = Option(Path, None, "An image of the voxels to analyse.")
    small_volumes = Option(
        "areas", None, f"{_AREA_FORMAT} Each has its own correction. voon names that paper's six."
    )
    reference = Option("texts", None, "The reference level. By default, one named like a control.")
    scale = MODULATOR_SCALE


class RegionOptions(OptionModel):
    areas = Option("areas", None, _AREA_FORMAT)
    peaks = Option(Path, None, "A voxelwise analysis: a sphere at each significant cluster's peak.")
    hemispheres = Option(("joined", "split"), "joined", "Whether to split regions at the midline.")
    by = Option(str, None, "The column of groups. By default, group, if there is one.")
    subgroup = Option(str, None, "A column, such as medication, to compare within each group.")
    formula = Option(str, None, 'As in "w + age": tests its first term in place of the groups.')
    reference = Option(str, None, "The reference group. By default, one named like a control.")
