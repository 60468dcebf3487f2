"""`trialwise voxelwise` and `regions`"""

from functools import partial
from pathlib import Path
from typing import Any

from cyclopts import Group

import trialwise as tw
from trialwise.cli.flags import OutputDirectory, add_flags
from trialwise.cli.output import report_results
from trialwise.cli.terminal import display_progress
from trialwise.options.second_level import RegionOptions, SampleOptions, VoxelwiseOptions

_add_sample_flags = add_flags(SampleOptions, group=Group("Participants and regions", sort_key=0))


@_add_sample_flags
@add_flags(VoxelwiseOptions)
def voxelwise(
    *images: Path,
    with_and_without: str | None = None,
    out: OutputDirectory = Path("voxelwise"),
    plot: bool = False,
    **options: Any,
) -> None:
    """Test a mean, a difference or a slope at every voxel, with family-wise correction.

    Parameters
    ----------
    images
        A map for each participant, as files, a directory or a quoted glob; or the directory of
        a first level or of morphometry.
    with_and_without
        A covariate, such as w: run the test with it and without, and compare the results.
    plot
        Also save a glass brain, slices and, for grey matter, a surface.
    """
    run_analysis: Any = tw.voxelwise
    if with_and_without is not None:
        run_analysis = partial(tw.with_and_without, covariate=with_and_without)
    tw.Voxelwise.require_output_directory(out)
    with display_progress() as progress:
        results = run_analysis(images, progress=progress, **options)
    report_results(results, out, plot=plot)


@_add_sample_flags
@add_flags(RegionOptions)
def regions(*images: Path, out: OutputDirectory = Path("regions"), **options: Any) -> None:
    """Average each participant's map within regions, and compare groups there.

    Parameters
    ----------
    images
        A map for each participant, as files, a directory or a quoted glob; or the directory of
        a first level or of morphometry.
    """
    tw.Regions.require_output_directory(out)
    report_results(tw.regions(images, **options), out)
