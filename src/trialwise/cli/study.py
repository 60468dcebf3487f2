"""`trialwise init`, `run` and `demo`"""

from pathlib import Path
from typing import Any, Literal

import trialwise as tw
from trialwise.cli.flags import TrialsPath, add_flags
from trialwise.cli.imaging import EXIT_PARTIAL_FAILURE
from trialwise.cli.reading_flags import DEFAULT_READING, ReadingFlags
from trialwise.cli.terminal import display_progress, sanitize_text
from trialwise.options.execution import ClusterOptions, WorkerOptions


def init(
    trials: TrialsPath = Path("trials.csv"),
    /,
    *,
    out: Path = Path("study.toml"),
    reading: ReadingFlags = DEFAULT_READING,
) -> None:
    """Inspect your data, and write a commented, runnable study file.

    Parameters
    ----------
    out
        The study file to write. It must not exist yet.
    """
    settings = reading.parse_settings()
    if "exclude" in settings:
        raise tw.TrialwiseError("In a study file, exclusions go under [exclusions].")
    file = tw.starter_study(trials, file=out, **settings)
    name = file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file
    print(f"Wrote {name}. Read it, and then: trialwise run {name}")


@add_flags(ClusterOptions)
def run(study: Path = Path("study.toml"), /, *, out: Path | None = None, **options: Any) -> int:
    """Run a study file, and write report.html. Only what has changed is computed again.

    Parameters
    ----------
    study
        The study file.
    out
        The directory for the report and results. By default, that of study.toml, or else one
        named after the file.
    """
    with display_progress() as progress:
        report = tw.run_study(study, out=out, progress=progress, **options)
    return _print_report(report)


@add_flags(WorkerOptions)
def demo(
    paper: Literal["suzuki", "voon"], /, *, out: Path | None = None, seed: int = 1, **options: Any
) -> int:
    """Simulate a paper's sample and run its full analysis. The files are a template.

    Parameters
    ----------
    paper
        Suzuki et al. 2023, or Voon et al. 2014.
    out
        The directory for the data, the study file and the report. By default, demo-PAPER.
    seed
        Another seed simulates another sample.
    """
    with display_progress() as progress:
        report = tw.demo(paper, out=out, seed=seed, progress=progress, **options)
    return _print_report(report)


def _print_report(report: "tw.Report") -> int:
    print(sanitize_text(f"{report!r}\n\nThe report is {report.path}"))
    return 0 if report.is_complete else EXIT_PARTIAL_FAILURE
