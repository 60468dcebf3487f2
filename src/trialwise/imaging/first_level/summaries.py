"""Tabulates the participants' first-level results, and collects warnings about them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from trialwise.core.errors import format_list
from trialwise.imaging.batches import JobResult
from trialwise.imaging.first_level.participant_model import ContrastWeights, ParticipantSession
from trialwise.storage.listing import find_paths

DEFAULT_PARTICIPANT_ID = "participant"  # for a single participant whose files have no ID
_MAX_VIF, _MIN_RELATIVE_SD = 20, 0.1


def normalize_id_columns(table: pd.DataFrame) -> pd.DataFrame:
    """Fill in empty participant IDs, and drop entity columns that are entirely empty."""
    empty_columns = [n for n in ("session", "run", "direction") if n in table and not any(table[n])]
    return table.drop(columns=empty_columns).replace({"participant": {"": DEFAULT_PARTICIPANT_ID}})


@dataclass(frozen=True)
class ParticipantResults:
    by_participant: Mapping[ParticipantSession, JobResult]

    def _create_table(
        self, rows: Mapping[ParticipantSession, Sequence[JobResult]], *columns: str
    ) -> pd.DataFrame:
        records = [
            participant.name._asdict() | row
            for participant, participant_rows in rows.items()
            for row in participant_rows
        ]
        return normalize_id_columns(
            pd.DataFrame(records, columns=["participant", "session", *columns])
        )

    def _get_entries(self, name: str) -> dict[ParticipantSession, list[Any]]:
        return {
            participant: result.get(name, []) for participant, result in self.by_participant.items()
        }

    def tabulate_maps(self) -> pd.DataFrame:
        return self._create_table(
            self._get_entries("maps"), "contrast", "scale", "effect", "t", "df"
        )

    def tabulate_collinearity(self) -> pd.DataFrame:
        return self._create_table(
            self._get_entries("regressors"), "run", "direction", "regressor", "vif", "sd"
        )

    def tabulate_failures(self) -> pd.DataFrame:
        failed = {
            participant: [result]
            for participant, result in self.by_participant.items()
            if "error" in result
        }
        return self._create_table(failed, "error")

    def list_design_files(self) -> dict[str, list[str]]:
        """Each participant's design matrix files, over all sessions."""
        files_by_participant: dict[str, list[str]] = {}
        for participant, files in self._get_entries("designs").items():
            if files:
                files_by_participant.setdefault(
                    participant.name.participant or DEFAULT_PARTICIPANT_ID, []
                ).extend(files)
        return files_by_participant

    def report_stale_directories(self, output_directory: Path) -> list[str]:
        current = {
            participant.output_directory.name
            for participant, result in self.by_participant.items()
            if "files" in result
        }
        others = (f for f in sorted(find_paths(output_directory, "sub-*")) if f.name not in current)
        stale = [f.name for f in others if any(find_paths(f, "*.nii.gz"))]
        return [
            f"{format_list(stale)} in this folder hold an earlier analysis's maps. Group "
            "analyses that are given the folder leave them out."
        ] * bool(stale)

    def collect_warnings(self, weights: Mapping[str, ContrastWeights]) -> list[str]:
        collinearity, maps = self.tabulate_collinearity(), self.tabulate_maps()
        terms = [name for contrast_weights in weights.values() for name in contrast_weights]
        used = collinearity[collinearity["regressor"].isin(terms)]
        is_inestimable, is_inflated = used["vif"] == np.inf, used["vif"] > _MAX_VIF
        has_low_variance = used["sd"] < _MIN_RELATIVE_SD * used.groupby("regressor")[
            "sd"
        ].transform("median")
        checks = {
            "Constant or redundant in a run, which is left out for it": is_inestimable,
            f"Variance inflated over {_MAX_VIF} times": is_inflated & ~is_inestimable,
            "Hardly varying, so that its native effect is very noisy": has_low_variance
            & ~is_inestimable,
        }
        notices = []
        for text, is_flagged in checks.items():
            cases = (used["regressor"] + " of " + used["participant"])[is_flagged].unique()
            notices += [f"{text}: {format_list(cases, 5)}. See collinearity.csv."] * bool(
                len(cases)
            )
        for name in weights:
            with_map = set(maps["participant"][maps["contrast"] == name])
            if missing := [
                participant
                for participant in self.list_design_files()
                if participant not in with_map
            ]:
                ids = format_list(missing, 5)
                notices.append(f"No run can estimate {name} for {ids}, who have no map of it.")
        return notices
