"""Collects and validates each run's inputs, before any voxel data is read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from trialwise.core.errors import DataError, format_list
from trialwise.core.option_syntax import format_option
from trialwise.data.files import parse_entities
from trialwise.imaging.bids_entities import RunName, create_run_stems, normalize_label
from trialwise.imaging.files import PathLike
from trialwise.imaging.first_level import confounds as nuisance
from trialwise.imaging.first_level.event_tables import EventBuilder
from trialwise.imaging.first_level.outcome_adjustment import drop_outcome_covariates
from trialwise.imaging.first_level.participant_model import ParticipantSession, Run
from trialwise.imaging.first_level.timing import (
    Timing,
    Timings,
    find_timing,
    format_match_hint,
    get_first_onsets,
    read_timings,
)
from trialwise.imaging.metadata import Scan
from trialwise.imaging.scans import find_dataset_roots
from trialwise.storage.listing import find_paths

_MIN_EVENT_COVERAGE = 0.7
_MAX_OVERRUN_SECONDS = 30  # seconds that an event may last beyond its scan


def read_all_timings(
    scans: Sequence[Scan],
    selected_entities: Mapping[str, str],
    events: Timings | None,
    columns: Mapping[str, str],
    match: Mapping[str, str],
) -> list[Timing]:
    """Read the event files that match the scans' shared entities and `selected_entities`."""
    shared_entities = set.intersection(*(set(parse_entities(scan.path).items()) for scan in scans))
    shared_entities |= set(selected_entities.items())
    entity_filters = {
        key: value for key, value in shared_entities if key not in ("sub", "ses", "run")
    }
    if events is not None:
        return read_timings(events, entity_filters, columns, match)
    if all("events" in scan.listed_paths for scan in scans):
        return [
            replace(_read_listed_timing(scan, columns, match), name=scan.name) for scan in scans
        ]
    sibling_files = {file for scan in scans for file in find_paths(scan.path.parent, "*events.tsv")}
    if sibling_files and scans[0].path.parent.name != "func":
        return read_timings(sorted(sibling_files), entity_filters, columns, match)
    for root in find_dataset_roots(scans[0].path):
        if any(find_paths(root, "*events.tsv")) or any(find_paths(root, "sub-*/**/*events.tsv")):
            return read_timings(root, entity_filters, columns, match)
    raise DataError(
        f"There are no events files with {scans[0].path}. Set {format_option('events')}."
    )


def _read_listed_timing(scan: Scan, columns: Mapping[str, str], match: Mapping[str, str]) -> Timing:
    timings = read_timings(scan.listed_paths["events"], {}, columns, match)
    return timings[0] if len(timings) == 1 else find_timing(scan.name, timings)


def _require_one_run(timing: Timing) -> None:
    """Timing shared by several runs must have increasing onsets within each trial type."""
    rows = timing.rows
    types = rows.cells.get("trial_type", pd.Series("", rows.cells.index)).astype("str").to_numpy()
    if (pd.Series(get_first_onsets(rows)).groupby(types).diff() <= 0).any():
        raise DataError(
            f"{rows.source} would serve several runs, but its onsets start again, as if it listed "
            "each. Name the columns that distinguish them, as in "
            f"{format_option('event_columns', {'participant': 'PID'})} or "
            f"{format_option('match', {'run': 'block'})}."
        )


@dataclass
class Planner:
    event_builder: EventBuilder
    tr: float | None
    mask: PathLike | None
    strategies: Sequence[str] | None
    max_motion: float
    drop_late_events: bool
    used_timings: set[Timing] = field(default_factory=set)
    runs: list[dict[str, Any]] = field(default_factory=list)
    runs_by_notice: dict[str, list[str]] = field(default_factory=dict)

    def plan_participants(
        self, scans: Sequence[Scan], timings: Sequence[Timing], output_directory: Path
    ) -> list[ParticipantSession]:
        """Each session of a participant is analysed separately."""
        motion_files = {scan.name: nuisance.find_motion_file(scan) for scan in scans}
        if missing := [scan.path for scan in scans if motion_files[scan.name] is None]:
            if self.strategies or (self.strategies is None and len(missing) < len(scans)):
                raise DataError(
                    f"There is no motion file for {missing[0]}. Add it, or use "
                    f"{format_option('confounds', 'none')}."
                )
            if self.strategies is None:
                self.event_builder.notices.append(
                    "There are no motion files, so motion is not modelled."
                )
        self.event_builder.collect_shared_modulators(timings)
        timings_by_participant: dict[str, list[Timing]] = {}
        for timing in timings:
            timings_by_participant.setdefault(normalize_label(timing.name.participant), []).append(
                timing
            )
        scans_by_participant: dict[str, list[Scan]] = {}
        for scan in scans:
            scans_by_participant.setdefault(scan.name.participant, []).append(scan)

        runs_by_session: dict[RunName, list[Run]] = {}
        for participant in self.event_builder.exclude_unfitted(list(scans_by_participant)):
            participant_timings = (
                [
                    *timings_by_participant.get(normalize_label(participant), []),
                    *timings_by_participant.get("", []),
                ]
                if participant
                else timings
            )
            scan_timings = [
                find_timing(scan.name, participant_timings or timings)
                for scan in scans_by_participant[participant]
            ]
            self._register_timings(scan_timings)
            for scan, events in zip(
                scans_by_participant[participant],
                self._create_events(participant, scan_timings, participant_timings),
                strict=True,
            ):
                if run := self._plan_run(scan, events, motion_files[scan.name]):
                    runs_by_session.setdefault(RunName(participant, scan.name.session), []).append(
                        run
                    )
                    first = next(
                        s
                        for s in scans_by_participant[participant]
                        if s.name.session == scan.name.session
                    )
                    scan.file.grid.require_same(first.file.grid, (str(scan.path), str(first.path)))
        self._report_unscanned(timings)
        if not runs_by_session:
            raise DataError(
                f"Every run has more motion than {format_option('max_motion')}: a mean framewise "
                f"displacement of {self.max_motion:g} mm."
            )
        stems = create_run_stems(list(runs_by_session))
        return [
            ParticipantSession(name, runs, output_directory / stem)
            for (name, runs), stem in zip(runs_by_session.items(), stems, strict=True)
        ]

    def _register_timings(self, scan_timings: Sequence[Timing]) -> None:
        """As in BIDS, one file can apply to several runs, but a fitted trial to only one."""
        for timing in scan_timings:
            is_repeated = scan_timings.count(timing) > 1
            if is_repeated or timing in self.used_timings:
                _require_one_run(timing)
            can_repeat = timing.rows.source.endswith("_events.tsv") or not timing.name.participant
            if is_repeated and (self.event_builder.signals is not None or not can_repeat):
                raise DataError(
                    f"{timing} would serve several runs. Add a column run to it. "
                    + format_match_hint()
                )
        self.used_timings.update(scan_timings)

    def _create_events(
        self, participant: str, scan_timings: list[Timing], participant_timings: Sequence[Timing]
    ) -> list[pd.DataFrame]:
        """Runs without a scan are joined too, since trial numbers may continue across runs."""
        unscanned = [
            t
            for t in participant_timings
            if t not in scan_timings
            and t.name.participant
            and self.event_builder.signals is not None
        ]
        sessions = {timing.name.session for timing in scan_timings}
        joined = [
            t
            for t in participant_timings
            if t in scan_timings or (t in unscanned and t.name.session in sessions)
        ]
        tables = dict(
            zip(joined, self.event_builder.create_adjusted_events(participant, joined), strict=True)
        )
        return [tables[timing] for timing in scan_timings]

    def _report_unscanned(self, timings: Sequence[Timing]) -> None:
        """Add a notice for events without a scan, as when a run's preprocessing failed."""
        if unscanned := [
            t.name
            for t in timings
            if t.name.participant
            and t not in self.used_timings
            and self.event_builder.has_fit(t.name.participant)
        ]:
            self.event_builder.notices.append(
                f"There are events but no scans for {format_list(unscanned, 4, '; ')}."
            )

    def _add_notice(self, text: str, scan: Scan) -> None:
        self.runs_by_notice.setdefault(text, []).append(str(scan.name))

    def _plan_run(self, scan: Scan, events: pd.DataFrame, motion_file: Path | None) -> Run | None:
        volume_count, tr = scan.file.volume_count, scan.get_repetition_time(self.tr)
        events = self._drop_late_events(scan, events, volume_count * tr, tr)
        confounds, mean_fd = pd.DataFrame(index=range(volume_count)), np.nan
        if motion_file is not None:
            motion = nuisance.read_motion(motion_file, volume_count)
            mean_fd = nuisance.compute_framewise_displacement(
                motion[nuisance.MOTION_COLUMNS].to_numpy()
            ).mean()
            strategies = ["motion"] if self.strategies is None else self.strategies
            confounds = nuisance.read_confounds(motion_file, motion, strategies)
        censored_count = confounds.filter(regex=r"^volume_\d+$").shape[1]
        reason = ""
        if mean_fd > self.max_motion:
            reason = f"mean framewise displacement above {self.max_motion:g} mm"
        elif censored_count > volume_count / 2:
            reason = "over half of the volumes scrubbed"
        smoothing = 0.0 if scan.applied_fwhm else self.event_builder.design.smoothing
        if smoothing < self.event_builder.design.smoothing:
            fwhm_text = f" by {scan.applied_fwhm:g} mm" * (scan.applied_fwhm < np.inf)
            self._add_notice(f"Already smoothed{fwhm_text}, so not smoothed again", scan)
        run_metadata = {
            "image": scan.path.name,
            "volumes": volume_count,
            "tr": tr,
            "smoothing": smoothing,
        }
        self.runs.append(
            scan.name._asdict()
            | run_metadata
            | {"mean_fd": mean_fd, "removed_volumes": censored_count, "excluded": reason}
        )
        if reason:
            self._add_notice(f"Excluded for {reason}", scan)
            return None
        if not scan.file.has_orientation:
            self._add_notice("No orientation is recorded, so check left and right", scan)
        mask = Path(self.mask).expanduser() if self.mask else scan.mask
        unadjusted = drop_outcome_covariates(events)
        return Run(
            scan.name,
            scan.path.absolute(),
            mask and mask.absolute(),
            tr,
            scan.get_start_time(tr),
            smoothing,
            unadjusted,
            confounds,
            events if events.shape != unadjusted.shape else None,
        )

    def _drop_late_events(
        self, scan: Scan, events: pd.DataFrame, run_duration: float, tr: float
    ) -> pd.DataFrame:
        is_late = events["onset"] >= run_duration
        if is_late.all() or (is_late.any() and not self.drop_late_events):
            raise DataError(
                f"{scan.path} lasts {run_duration:g} s at a TR of {tr:g} s, but {is_late.sum()} "
                f"of its events come later, up to {events['onset'].max():g} s. Check the TR, and "
                "that onsets are seconds from the first volume. If the scan stopped early, use "
                f"{format_option('drop_late_events', True)}."
            )
        end_times = events["onset"] + events["duration"]
        if end_times.max() > run_duration + _MAX_OVERRUN_SECONDS and not self.drop_late_events:
            raise DataError(
                f"{scan.path} lasts {run_duration:g} s, but one of its events goes on until "
                f"{end_times.max():g} s. Give durations in seconds. If the scan stopped early, use "
                f"{format_option('drop_late_events', True)}."
            )
        if is_late.any():
            self._add_notice("Events after the last volume are left out", scan)
        if end_times.max() + 16 < _MIN_EVENT_COVERAGE * run_duration:
            self._add_notice(
                "The events end long before the scan. Check the TR and the onsets' unit", scan
            )
        return events[~is_late].dropna(axis=1, how="all")
