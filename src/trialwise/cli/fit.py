"""`trialwise fit`"""

import sys
from pathlib import Path
from typing import Any

import trialwise as tw
from trialwise.cli import fit_summary
from trialwise.cli.fitting_flags import (
    DEFAULT_FITTING,
    EXIT_NOT_CONVERGED,
    FittingFlags,
    display_fitting_progress,
)
from trialwise.cli.flags import ModelName, OutputDirectory, TrialsPath, add_flags
from trialwise.cli.reading_flags import DEFAULT_READING, ReadingFlags
from trialwise.cli.saved_fits import map_subdirectories, resolve_fit_directory, save_fits
from trialwise.cli.terminal import sanitize_text
from trialwise.options.fitting import FitOptions


@add_flags(FitOptions, "bayes_factors")
def fit(
    trials: TrialsPath,
    /,
    *,
    model: ModelName,
    out: OutputDirectory = Path("fit"),
    each: str | None = None,
    plot: bool = False,
    fitting: FittingFlags = DEFAULT_FITTING,
    reading: ReadingFlags = DEFAULT_READING,
    **options: Any,
) -> int:
    """Fit a model, test groups and covariates, and save the results.

    Parameters
    ----------
    each
        A column, such as condition, whose values are fitted separately, each into a subdirectory.
    plot
        Also save figures of the estimates and effects.
    """
    from trialwise.inference.archive import require_fit_directory

    trial_data = reading.read_trials(trials, resolved_model := fitting.build_model(model))
    directories = (
        {"": out}
        if each is None
        else map_subdirectories(out, each, trial_data.get_labels(each).categories)
    )
    for directory in directories.values():
        require_fit_directory(directory)
        require_fit_directory(resolve_fit_directory(directory, converged=False))
    with display_fitting_progress() as progress:
        options |= fitting.parse_keywords() | {"progress": progress}
        results = (
            {"": tw.fit(trial_data, resolved_model, **options)}
            if each is None
            else tw.fit_each(trial_data, resolved_model, each, **options)
        )
    targets = {
        name: resolve_fit_directory(directories[name], converged=r.converged)
        for name, r in results.items()
    }
    save_fits({targets[name]: result for name, result in results.items()}, plot=plot)
    for name, result in results.items():
        if name:
            print(sanitize_text(f"\n{each}: {name}"))
        fit_summary.print_summary(result)
        print(sanitize_text(result.verdict()), file=sys.stdout if result.converged else sys.stderr)
        print(f"Saved in {targets[name]}")
    return 0 if all(result.converged for result in results.values()) else EXIT_NOT_CONVERGED
