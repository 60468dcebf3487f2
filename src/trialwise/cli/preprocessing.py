"""`trialwise preprocess`, `morphometry` and `install-preprocessing`"""

from pathlib import Path
from typing import Any

import trialwise as tw
from trialwise.cli.flags import ResumableDirectory, add_flags
from trialwise.cli.imaging import EXIT_PARTIAL_FAILURE
from trialwise.cli.output import print_results
from trialwise.cli.terminal import display_progress
from trialwise.options.preprocessing import MorphometryOptions, PreprocessingOptions


@add_flags(PreprocessingOptions)
def preprocess(*scans: Path, out: ResumableDirectory = Path("preprocessed"), **options: Any) -> int:
    """Take raw fMRI runs to MNI space: slice timing, realignment, normalisation and smoothing.

    Parameters
    ----------
    scans
        A BIDS directory, 4D images, or a table of runs.
    """
    with display_progress() as progress:
        results = tw.preprocess(scans, out=out, progress=progress, **options)
    print_results(results)
    print(f"Saved in {out}. Next: trialwise first-level {out}")
    return EXIT_PARTIAL_FAILURE if results.quality["error"].notna().any() else 0


def install_preprocessing() -> None:
    """Download the programs for preprocess and morphometry now, to run them offline later."""
    print(f"antspyx and niimath are installed in {tw.install_preprocessing()}")


@add_flags(MorphometryOptions)
def morphometry(
    *images: Path, out: ResumableDirectory = Path("morphometry"), **options: Any
) -> int:
    """Turn T1 images into modulated grey-matter maps in MNI space, and tissue volumes.

    Parameters
    ----------
    images
        Files, a directory or a quoted glob; or a BIDS directory.
    """
    with display_progress() as progress:
        results = tw.morphometry(images, out=out, progress=progress, **options)
    print_results(results)
    print(f"Saved in {out}. Next: trialwise voxelwise {out} --participants FILE --formula w")
    return EXIT_PARTIAL_FAILURE if results.quality["error"].notna().any() else 0
