"""`trialwise first-level` and `regressors`"""

from dataclasses import field
from pathlib import Path
from typing import Any

from cyclopts import Group, Parameter

import trialwise as tw
from trialwise.cli.flags import (
    FlagGroup,
    OutputDirectory,
    Repeatable,
    ResumableDirectory,
    add_flags,
    parse_assignments,
    parse_names,
)
from trialwise.cli.output import print_results
from trialwise.cli.reading_flags import DEFAULT_READING, ReadingFlags
from trialwise.cli.saved_fits import load_fits
from trialwise.cli.terminal import display_progress, sanitize_text
from trialwise.options.first_level import (
    DesignOptions,
    EventOptions,
    ExportOptions,
    FirstLevelOptions,
)

EXIT_PARTIAL_FAILURE = 3


@Parameter(name="*", group=Group("Signals and events", sort_key=0))
class EventFlags(FlagGroup, models=(EventOptions,)):
    model: Repeatable = field(default_factory=list)
    "FILE.py:NAME, if a fit is of your own model."

    def parse_keywords(self, reading: ReadingFlags) -> dict[str, Any]:
        options = self.parse_flags()
        if "trials" in options:
            options["trials"] = reading.read_trials(options["trials"])
        return options | {"fits": self._load_fits(options.get("fits", []))}

    def _load_fits(self, texts: list[str]) -> Any:
        def load_parts(directory: str) -> "list[tw.Fit]":
            (parts,) = load_fits([Path(directory).expanduser()], self.model).values()
            return parts

        unnamed = [text for text in texts if "=" not in text or Path(text).exists()]
        fits: list[Any] = [fit for directory in unnamed for fit in load_parts(directory)]
        for name, directory in parse_assignments(
            "--fit", [t for t in texts if t not in unnamed]
        ).items():
            parts = load_parts(directory)
            matching_parts = [
                fit for fit in parts if fit.settings.get("part", {}).get("value") == name
            ]
            fits += [(name, fit) for fit in matching_parts or parts]
        return fits or None


DEFAULT_EVENTS = EventFlags()


@add_flags(FirstLevelOptions)
@add_flags(DesignOptions)
def first_level(
    *scans: Path,
    out: ResumableDirectory = Path("first-level"),
    signals: EventFlags = DEFAULT_EVENTS,
    reading: ReadingFlags = DEFAULT_READING,
    **options: Any,
) -> int:
    """Fit each participant's fMRI scans, with a model's signals as modulators.

    Parameters
    ----------
    scans
        A BIDS or fMRIPrep directory, preprocessed 4D images, or a table of runs.
    """
    with display_progress() as progress:
        options |= signals.parse_keywords(reading)
        results = tw.first_level(scans, out=out, progress=progress, **options)
    print_results(results)
    print(f"Saved in {out}. Next: trialwise voxelwise {out} --contrast NAME")
    return EXIT_PARTIAL_FAILURE if len(results.failures) else 0


@add_flags(ExportOptions)
def regressors(
    *events: Path,
    out: OutputDirectory = Path("regressors"),
    formats: Repeatable = [],  # noqa: B006
    signals: EventFlags = DEFAULT_EVENTS,
    reading: ReadingFlags = DEFAULT_READING,
    **options: Any,
) -> None:
    """Join a model's signals to their onsets, and export them for SPM, FSL or BIDS tools.

    Parameters
    ----------
    events
        A BIDS directory, or files of onsets.
    formats
        Any of bids, fsl and spm. By default, all.
    """
    event_tables = tw.fmri_events(events, **options, **signals.parse_keywords(reading))
    event_tables.save(out, parse_names(formats))
    print(sanitize_text(f"{event_tables}\nSaved in {out}"))
