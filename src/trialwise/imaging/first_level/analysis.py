"""First-level models for every participant in a study."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import pandas as pd

from trialwise.core.errors import DataError, format_list, require_in_range, require_one_of
from trialwise.data.options import to_strings
from trialwise.data.trials import Trials
from trialwise.execution.batches import Resources
from trialwise.execution.threads import Progress, ignore_progress
from trialwise.imaging.batches import Job, JobResult, run_jobs
from trialwise.imaging.files import PathLike, Paths, compute_fingerprint
from trialwise.imaging.first_level.contrasts import read_contrasts
from trialwise.imaging.first_level.design import Design
from trialwise.imaging.first_level.event_tables import DesignLike, EventBuilder
from trialwise.imaging.first_level.outcome_adjustment import name_companion_contrasts
from trialwise.imaging.first_level.participant_model import (
    ContrastWeights,
    ParticipantSession,
    fit_participant,
)
from trialwise.imaging.first_level.planning import Planner, read_all_timings
from trialwise.imaging.first_level.signals import Fits, collect_pooled_estimates
from trialwise.imaging.first_level.summaries import (
    DEFAULT_PARTICIPANT_ID,
    ParticipantResults,
    normalize_id_columns,
)
from trialwise.imaging.first_level.timing import Timings
from trialwise.imaging.listed_maps import FIRST_LEVEL
from trialwise.imaging.scans import find_scans
from trialwise.options.base import document_options
from trialwise.options.first_level import DesignOptions, EventOptions, FirstLevelOptions
from trialwise.storage.checkpoints import compute_cache_key
from trialwise.storage.results import Results


@dataclass(frozen=True, eq=False, repr=False)
class FirstLevel(Results):
    """contrasts     their weights, and how many participants have a map of each
    maps          each participant's files for each contrast and scale, within `folder`
    runs          each run's timing and motion, and why it was excluded, if it was
    collinearity  each regressor's variance inflation factor in each run, and modulators' SDs
    failures      the participants whose scans could not be fitted, and why
    """

    NAME: ClassVar = FIRST_LEVEL
    SHOWN: ClassVar = ("contrasts", "failures")
    FIGURES: ClassVar = ("design",)

    contrasts: pd.DataFrame
    maps: pd.DataFrame
    runs: pd.DataFrame
    collinearity: pd.DataFrame
    failures: pd.DataFrame
    folder: Path

    def __fspath__(self) -> str:
        return str(self.folder)

    def format_heading(self) -> str:
        included_runs = self.runs[
            (self.runs["excluded"] == "") & self.runs["participant"].isin(self.maps["participant"])
        ]
        participant_count = self.maps["participant"].nunique()
        return f"First-level maps of {participant_count} people, from {len(included_runs)} runs."

    def design_matrix(self, participant: str | None = None, run: int = 1) -> pd.DataFrame:
        """By default the first participant's. `run` is a 1-based index into their runs."""
        files = self.settings["designs"]
        require_one_of("participant", participant := participant or next(iter(files)), files)
        require_in_range("run", run, 1, len(files[participant]))
        return pd.read_csv(self.folder / files[participant][run - 1], sep="\t")

    def plot_design(self, participant: str | None = None, run: int = 1) -> Any:
        from trialwise.plots.imaging import plot_design_matrix

        matrix = self.design_matrix(participant, run)
        return plot_design_matrix(
            matrix,
            [name for name in matrix.columns if name in self.collinearity["regressor"].values],
        )

    def get_figure_factories(self) -> dict[str, Callable[[], Any]]:
        return {"design": self.plot_design} if self.settings["designs"] else {}


@document_options(FirstLevelOptions, EventOptions, DesignOptions)
def first_level(
    scans: Paths,
    fits: Fits | None = None,
    *,
    out: PathLike,
    events: Timings | None = None,
    trials: Trials | None = None,
    design: DesignLike = None,
    parameters: str = EventOptions.parameters,
    contrasts: Mapping[str, str] | None = None,
    modulators: Sequence[str] | None = None,
    smoothing: float | None = None,
    high_pass: float | None = None,
    noise: str | None = None,
    confounds: str | Sequence[str] | None = None,
    max_motion: float = FirstLevelOptions.max_motion,
    tr: float | None = None,
    mask: PathLike | None = None,
    task: str | None = None,
    space: str | None = None,
    entities: Mapping[str, str] | None = None,
    columns: Mapping[str, str] | None = None,
    match: Mapping[str, str] | None = None,
    drop_late_events: bool = FirstLevelOptions.drop_late_events,
    dry_run: bool = FirstLevelOptions.dry_run,
    plot: bool = FirstLevelOptions.plot,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Progress = ignore_progress,
) -> FirstLevel:
    """Fit each participant's scans, and write contrast maps in `out`. A repeated call resumes.

    `scans` is a BIDS or fMRIPrep directory, named 4D images, or a table of runs. `fmri_signals`
    documents `fits`. `design` can also be a `Design`, whose settings apply where these are None.
    """
    out = Path(out).expanduser()
    FirstLevel.require_output_directory(out)
    FirstLevelOptions.validate_arguments(locals())
    overrides = {"smoothing": smoothing, "high_pass": high_pass, "noise": noise}
    event_builder = EventBuilder(
        fits,
        trials,
        parameters,
        design,
        match,
        contrasts=contrasts or None,
        modulators=modulators or None,
        **overrides,
    )
    progress("Checking the runs", 0)
    input_scans = find_scans(scans, {"task": task, "space": space, **(entities or {})})
    strategies = (
        None if confounds is None else [name for name in to_strings(confounds) if name != "none"]
    )
    planner = Planner(event_builder, tr, mask, strategies, max_motion, drop_late_events)
    timings = read_all_timings(
        input_scans, entities or {}, events, columns or {}, event_builder.match
    )
    sessions = planner.plan_participants(input_scans, timings, out.absolute())
    weights = read_contrasts(event_builder.design, sessions)
    companions = name_companion_contrasts(event_builder.design, weights)

    job_results: list[JobResult] = [{"files": {}} for _ in sessions]
    if not dry_run:
        jobs = [_create_job(session, event_builder.design, weights) for session in sessions]
        worker = partial(fit_participant, design=event_builder.design, contrasts=weights)
        resources = Resources(out, workers, scheduler, progress)
        job_results = run_jobs(FIRST_LEVEL, worker, jobs, resources, "Fitting participants")
    if all("error" in entry for entry in job_results):
        raise DataError(job_results[0]["error"])
    participant_results = ParticipantResults(dict(zip(sessions, job_results, strict=True)))
    maps = participant_results.tabulate_maps()
    if not (dry_run or len(maps)):
        raise DataError(
            f"Nobody has a map, since no run can estimate {format_list(weights)}. Check that the "
            "events lie within the scans, and that modulators vary."
        )
    participant_counts = maps.groupby("contrast")["participant"].nunique()
    results = FirstLevel(
        settings={
            "design": asdict(event_builder.design),
            "contrasts": weights,
            "companion_contrasts": companions,
            "parameters": parameters if fits else None,
            "pooled_estimates": collect_pooled_estimates(fits)
            if fits and parameters == "individual"
            else {},
            "confounds": strategies,
            "max_motion": min(max_motion, 1e6),
            "participants": list(
                dict.fromkeys(
                    scan.name.participant or DEFAULT_PARTICIPANT_ID for scan in input_scans
                )
            ),
            "designs": participant_results.list_design_files(),
        },
        notices=(
            *event_builder.notices,
            *participant_results.report_stale_directories(out),
            *(
                f"{text}: {format_list(runs, 4, '; ')}."
                for text, runs in planner.runs_by_notice.items()
            ),
            *(() if dry_run else participant_results.collect_warnings(weights)),
        ),
        contrasts=pd.DataFrame(
            {
                "contrast": name,
                "people": participant_counts.get(name, 0),
                "weights": ", ".join(f"{n}: {w:g}" for n, w in entry.items()),
            }
            for name, entry in weights.items()
        ),
        maps=maps,
        runs=normalize_id_columns(pd.DataFrame(planner.runs)),
        collinearity=participant_results.tabulate_collinearity(),
        failures=participant_results.tabulate_failures(),
        folder=out,
    )
    if not dry_run:
        results.save(out, plot=plot)
    return results


def _create_job(
    session: ParticipantSession, design: Design, weights: Mapping[str, ContrastWeights]
) -> Job:
    runs = [
        [
            run.name,
            run.tr,
            run.start_time,
            run.smoothing,
            compute_fingerprint(run.image),
            compute_fingerprint(run.mask),
        ]
        + [
            [list(t), pd.util.hash_pandas_object(t).to_numpy()]
            for t in (run.events, run.confounds, run.adjusted_events)
            if t is not None
        ]
        for run in session.runs
    ]
    key = compute_cache_key(
        FIRST_LEVEL, session.output_directory.name, asdict(design), weights, runs
    )
    return Job(key, session, [path for run in session.runs for path in (run.image, run.mask)])
