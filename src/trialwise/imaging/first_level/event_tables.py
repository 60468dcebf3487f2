"""Builds each participant's event tables from timings and fits, and exports them."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from trialwise.core.errors import DataError, TrialwiseError, format_list, require_one_of
from trialwise.data.column_names import STAGES
from trialwise.data.options import to_strings
from trialwise.data.raw_table import normalize_name
from trialwise.data.trials import Trials
from trialwise.imaging.bids_entities import (
    RunName,
    create_run_stems,
    index_by_normalized_label,
    normalize_label,
)
from trialwise.imaging.first_level import export
from trialwise.imaging.first_level.design import Design, get_default_design, get_design
from trialwise.imaging.first_level.events import TimedTrials
from trialwise.imaging.first_level.joining import match_fitted_rows
from trialwise.imaging.first_level.outcome_adjustment import add_outcome_covariates
from trialwise.imaging.first_level.regressors import (
    centre_modulators,
    compute_modulator_sds,
    find_constant_modulators,
)
from trialwise.imaging.first_level.signals import (
    Fits,
    collect_fit_warnings,
    fmri_signals,
    get_task_kind,
)
from trialwise.imaging.first_level.timing import Timing, Timings, read_timings
from trialwise.imaging.first_level.timing_formats import (
    find_shared_modulators,
    parse_listed_events,
    to_trial_rows,
)
from trialwise.imaging.listed_maps import SCALES
from trialwise.storage.staging import stage_files

type DesignLike = Design | str | os.PathLike[str] | Mapping[str, Any] | None
_NO_OUTCOME_NOTICE = "Prediction errors cannot be adjusted for the outcome."


class EventBuilder:
    def __init__(
        self,
        fits: Fits | None,
        trials: Trials | None,
        parameters: str,
        design: DesignLike,
        match: Mapping[str, str] | None,
        **overrides: Any,
    ) -> None:
        self.match = {normalize_name(a): normalize_name(b) for a, b in (match or {}).items()}
        for stage, column in self.match.items():
            require_one_of("part of a scan's name to match", stage, ("session", "run"))
            require_one_of("column to match", column, STAGES)
        self.signals = None if fits is None else fmri_signals(fits, trials, parameters=parameters)
        self.notices = [] if fits is None else collect_fit_warnings(fits)
        if design is None and fits is not None:
            design = get_default_design(get_task_kind(fits))
        self.design = get_design(design or "events", **overrides)
        if self.signals is not None and not self.design.events:
            raise TrialwiseError(
                "This design takes events as they are listed, so it cannot use a fit."
            )
        self._row_indices = (
            {} if self.signals is None else self.signals.groupby("participant").indices
        )
        self._ids = index_by_normalized_label(map(str, self._row_indices))
        self._shared_modulators: set[str] = set()

    def has_fit(self, participant: str) -> bool:
        return self.signals is None or self._find_fit_id(participant) is not None

    def _find_fit_id(self, participant: str) -> str | None:
        if not participant and len(self._ids) == 1:
            return next(iter(self._ids.values()))
        return self._ids.get(normalize_label(participant))

    def exclude_unfitted(self, participants: Sequence[str]) -> list[str]:
        included = [participant for participant in participants if self.has_fit(participant)]
        if not included:
            run_ids = format_list((participant or "no ID" for participant in participants), 3)
            raise DataError(
                f"The fits are of {format_list(self._ids.values(), 3)}, but the runs are of "
                f"{run_ids}. Make the IDs the same."
            )
        if excluded := [participant for participant in participants if participant not in included]:
            self.notices.append(f"There is no fit for {format_list(excluded)}, who are left out.")
        return included

    def collect_shared_modulators(self, timings: Sequence[Timing]) -> None:
        """Call first with all participants' `timings`, so that regressor names are consistent."""
        self._shared_modulators = find_shared_modulators(
            (t.rows for t in timings), self.design.modulators
        )

    def create_adjusted_events(
        self, participant: str, timings: Sequence[Timing]
    ) -> list[pd.DataFrame]:
        """`create_events`, with the companion model's outcome covariates if available."""
        try:
            return self.create_events(participant, timings, add_outcome_covariates(self.design))
        except DataError as error:
            tables = self.create_events(participant, timings)  # raises if the design is invalid
            if not any(notice.startswith(_NO_OUTCOME_NOTICE) for notice in self.notices):
                self.notices.append(f"{_NO_OUTCOME_NOTICE} {error}")
            return tables

    def create_events(
        self, participant: str, timings: Sequence[Timing], design: Design | None = None
    ) -> list[pd.DataFrame]:
        """One event table for each of the participant's runs."""
        design = design or self.design
        if not design.events:
            return [
                parse_listed_events(timing.rows, design.modulators, self._shared_modulators)
                for timing in timings
            ]
        timings = [Timing(timing.name, to_trial_rows(timing.rows, design)) for timing in timings]
        if self.signals is None:
            return [TimedTrials(timing.rows, None).create_events(design) for timing in timings]
        participant_signals = self.signals.iloc[self._row_indices[self._find_fit_id(participant)]]
        participant_signals = participant_signals.reset_index(drop=True).rename(
            columns=normalize_name
        )
        return [
            TimedTrials(timing.rows, participant_signals.reindex(rows)).create_events(design)
            for timing, rows in zip(
                timings, match_fitted_rows(timings, participant_signals, self.match), strict=True
            )
        ]


@dataclass(frozen=True, eq=False, repr=False)
class Events:
    """`runs` has each run's event table. A modulator is NaN in rows that it does not modulate."""

    runs: dict[RunName, pd.DataFrame]
    design: Design
    notices: tuple[str, ...]

    def __repr__(self) -> str:
        participant_count = len({name.participant for name in self.runs})
        headline = f"Events of {len(self.runs)} runs from {participant_count} people."
        return "\n".join([headline, *(f"Note: {notice}" for notice in self.notices)])

    def save(self, folder: str | os.PathLike[str], formats: Sequence[str] = ()) -> None:
        """Write a subdirectory of `folder` for each format; by default bids, fsl and spm."""
        formats = to_strings(formats) or tuple(export.WRITERS)
        for name in formats:
            require_one_of("format", name, export.WRITERS)
        for name in formats:
            directory = Path(folder, name)
            with stage_files(directory, superseding_glob="*") as scratch_directory:
                for stem, events in zip(
                    create_run_stems(list(self.runs)), self.runs.values(), strict=True
                ):
                    export.WRITERS[name](events, scratch_directory, stem, self.design)


def fmri_events(
    events: Timings,
    fits: Fits | None = None,
    *,
    trials: Trials | None = None,
    design: DesignLike = None,
    parameters: str = "individual",
    scale: str = "native",
    task: str | None = None,
    columns: Mapping[str, str] | None = None,
    match: Mapping[str, str] | None = None,
) -> Events:
    """Join the fits' signals to their onsets, for use in SPM, FSL or a BIDS tool.

    `scale` is native, or z for parametric modulators with an SD of 1 in each participant. The other
    arguments are those of `first_level`.
    """
    require_one_of("scale", scale, SCALES)
    builder = EventBuilder(fits, trials, parameters, design, match)
    timings = read_timings(events, {"task": task}, columns or {}, builder.match)
    builder.collect_shared_modulators(timings)
    timings_by_participant: dict[str, list[Timing]] = {}
    for timing in timings:
        timings_by_participant.setdefault(timing.name.participant, []).append(timing)
    runs, constant = {}, []
    for participant in builder.exclude_unfitted(list(timings_by_participant)):
        tables = builder.create_events(participant, timings_by_participant[participant])
        for timing, table, scaled in zip(
            timings_by_participant[participant],
            tables,
            _scale_modulators(tables, builder.design, scale),
            strict=True,
        ):
            constant_names = find_constant_modulators(table)
            constant += [f"{name} in {timing.name}" for name in constant_names]
            runs[timing.name] = scaled.drop(columns=constant_names)
    if constant:
        builder.notices.append(f"These never vary, and are left out: {'; '.join(constant)}.")
    return Events(runs, builder.design, tuple(builder.notices))


def _scale_modulators(
    runs: Sequence[pd.DataFrame], design: Design, scale: str
) -> Iterator[pd.DataFrame]:
    sds = compute_modulator_sds(runs)
    for events in runs:
        table = centre_modulators(events) if scale == "z" or design.own_means else events
        scaled_names = [name for name in sds.index if name in table and scale == "z"]
        yield table.assign(**{name: table[name] / sds[name] for name in scaled_names})
