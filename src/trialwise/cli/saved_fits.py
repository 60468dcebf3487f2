"""Locates, saves and loads the fits of commands."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import trialwise as tw
from trialwise.storage.listing import list_directory

_UNCONVERGED_DIRECTORY = "not-converged"
_SHARED_SETTINGS = ("model", "method", "fixed", "by", "formula", "priors", "correlated")


def map_subdirectories(out: Path, prefix: str, labels: Iterable[str]) -> dict[str, Path]:
    """Map each label to a subdirectory of `out` with a sanitised name."""
    from trialwise.storage.writers import create_file_stems

    return {label: out / stem for label, stem in create_file_stems(labels, f"{prefix}-").items()}


def resolve_fit_directory(directory: Path, *, converged: bool) -> Path:
    """Redirect an unconverged fit to a subdirectory, so that it never overwrites a saved fit."""
    from trialwise.inference.archive import contains_fit

    return (
        directory / _UNCONVERGED_DIRECTORY
        if not converged and contains_fit(directory)
        else directory
    )


def save_fits(fits: "Mapping[Path, tw.Fit]", *, plot: bool = False) -> None:
    """Try every directory before reporting failures, so that one locked file loses no other fit."""
    failures = []
    for directory, fit in fits.items():
        try:
            fit.save(directory, plot=plot)
        except PermissionError as error:
            failures.append(f"{error.filename or directory}: {error.strerror}.")
        except tw.TrialwiseError as error:
            failures.append(str(error))
    if failures:
        suffix = ["The other fits are saved."] * (len(failures) < len(fits))
        raise tw.TrialwiseError("\n".join([*failures, *suffix]))


def find_saved_fits(path: Path) -> list[Path]:
    """The fit at `path`, or those that `fit --each` saved in its subdirectories."""
    from trialwise.inference.archive import FALLBACK_DIRECTORY, contains_fit

    if path.suffix == ".nc":
        return [path]
    children = list_directory(path) if path.is_dir() else []
    children = [
        child
        for child in children
        if child.name not in (_UNCONVERGED_DIRECTORY, FALLBACK_DIRECTORY)
    ]
    parts = sorted(filter(contains_fit, children))
    if parts and contains_fit(path):
        raise tw.TrialwiseError(
            f"{path} contains a fit, and others in its subdirectories, as from --each. Select "
            "one by its .nc file, or delete the outdated fits."
        )
    return [path] if contains_fit(path) else parts


def load_fits(directories: Sequence[Path], models: Sequence[str]) -> "dict[str, list[tw.Fit]]":
    """Load fits, keyed by the first of model name, directory name and path that is unique."""
    from trialwise.inference.loading import load_with_user_models
    from trialwise.models import get_model

    user_models = {model.name: model for model in map(get_model, models)}
    fits = [
        [load_with_user_models(part, user_models) for part in find_saved_fits(f) or [f]]
        for f in directories
    ]
    for directory, (first, *others) in zip(directories, fits, strict=True):
        for name in _SHARED_SETTINGS:
            if any(other.settings[name] != first.settings[name] for other in others):
                raise tw.TrialwiseError(
                    f"The fits in {directory} differ in their {name}, but must be of one analysis."
                )
    for labels in (
        [parts[0].settings["model"] for parts in fits],
        [directory.name for directory in directories],
        list(map(str, directories)),
    ):
        if len(set(labels)) == len(labels):
            return dict(zip(labels, fits, strict=True))
    raise tw.TrialwiseError("The same fit is given twice.")
