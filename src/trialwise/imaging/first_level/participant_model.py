"""One participant's GLM: design matrices, contrast estimability, the fit and its maps."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from trialwise.core.arrays import Floats
from trialwise.core.errors import DataError
from trialwise.imaging.batches import compute_checksums
from trialwise.imaging.bids_entities import RunName, create_run_stems
from trialwise.imaging.files import ImageFile, write_image
from trialwise.imaging.first_level import regressors
from trialwise.imaging.first_level.design import Design
from trialwise.imaging.first_level.glm import fit_glm
from trialwise.imaging.first_level.outcome_adjustment import name_companion_contrasts
from trialwise.imaging.first_level.time_series import read_time_series
from trialwise.imaging.grid import Grid, unmask
from trialwise.storage.staging import stage_files
from trialwise.storage.writers import create_file_stems, write_table

_MIN_RESIDUAL_DF = 10
ContrastWeights = Mapping[str, float]


@dataclass(frozen=True, eq=False)
class Run:
    name: RunName
    image: Path
    mask: Path | None
    tr: float
    start_time: float | None
    smoothing: float
    events: pd.DataFrame
    confounds: pd.DataFrame  # one row per volume
    adjusted_events: pd.DataFrame | None = None  # with the companion model's outcome covariates

    def build_design_matrix(self, design: Design, *, centre: bool) -> pd.DataFrame:
        events = regressors.centre_modulators(self.events) if centre else self.events
        task = regressors.build_task_regressors(
            events, len(self.confounds), self.tr, design, self.start_time
        )
        design_matrix = regressors.assemble_design_matrix(
            task, self.confounds, self.tr, design.high_pass
        )
        volume_count, column_count = design_matrix.shape
        if volume_count < column_count + _MIN_RESIDUAL_DF:
            raise DataError(
                f"{self.image} has {volume_count} volumes, too few for {column_count} regressors."
            )
        if centre:  # the rounding error of a centred constant would act as a regressor
            design_matrix[regressors.find_constant_modulators(self.events)] = 0.0
        return design_matrix


@dataclass(frozen=True, eq=False)
class _DesignVariant:
    """The runs' design matrices, with centred or uncentred modulators, and their contrasts."""

    runs: Sequence[Run]
    design_matrices: Sequence[pd.DataFrame]
    contrasts: Mapping[tuple[str, str], ContrastWeights]  # by contrast and scale

    @cached_property
    def vif(self) -> pd.DataFrame:
        """Variance inflation factors [run, regressor]: inf if inestimable, NaN if absent."""
        rows = []
        for run, design_matrix in zip(self.runs, self.design_matrices, strict=True):
            row = pd.Series(regressors.compute_vif(design_matrix.to_numpy()), design_matrix.columns)
            row[regressors.find_constant_modulators(run.events)] = np.inf
            rows.append(row[row.index.isin([*run.events, *run.events["trial_type"].unique()])])
        return pd.DataFrame(rows)

    @cached_property
    def estimable(self) -> list[tuple[str, str]]:
        estimable_columns = self.vif.columns[(self.vif < np.inf).any()]
        return [
            key for key, weights in self.contrasts.items() if set(weights) <= set(estimable_columns)
        ]

    def get_contrast_matrix(self, run_index: int) -> Floats:
        """[contrast, column]. Fixed effects: averages the runs in which a term is estimable."""
        is_estimable = self.vif < np.inf
        table = (
            pd.DataFrame([self.contrasts[key] for key in self.estimable])
            * (is_estimable / is_estimable.sum()).iloc[run_index]
        )
        return (
            table.reindex(columns=self.design_matrices[run_index].columns).fillna(0).to_numpy(float)
        )


@dataclass(frozen=True, eq=False)
class ParticipantSession:
    name: RunName  # with an empty run entity
    runs: Sequence[Run]
    output_directory: Path


def _create_variants(
    participant: ParticipantSession, design: Design, contrasts: Mapping[str, ContrastWeights]
) -> list[_DesignVariant]:
    """With centred modulators, z-normalising only rescales their effects, so one fit gives both."""
    sds = regressors.compute_modulator_sds([run.events for run in participant.runs])
    native: dict[tuple[str, str], ContrastWeights] = {
        (name, "native"): weights for name, weights in contrasts.items()
    }
    normalised: dict[tuple[str, str], ContrastWeights] = {
        (name, "z"): {term: weight * sds.get(term, 1.0) for term, weight in weights.items()}
        for name, weights in contrasts.items()
        if sds.index.isin(list(weights)).any()
    }
    contrasts_by_centring = (
        {True: native | normalised} if design.own_means else {False: native, True: normalised}
    )
    return [
        _DesignVariant(
            participant.runs,
            [run.build_design_matrix(design, centre=centre) for run in participant.runs],
            variant_contrasts,
        )
        for centre, variant_contrasts in contrasts_by_centring.items()
        if variant_contrasts
    ]


def _create_companion_variants(
    participant: ParticipantSession, design: Design, contrasts: Mapping[str, ContrastWeights]
) -> list[_DesignVariant]:
    """Empty if a run lacks the outcome, or has too few volumes for the further regressors."""
    runs = [
        replace(run, events=run.adjusted_events)
        for run in participant.runs
        if run.adjusted_events is not None
    ]
    if contrasts and len(runs) == len(participant.runs):
        with suppress(DataError):
            # An outcome that is orthogonalised against the error would adjust nothing.
            design = replace(design, orthogonalise=False)
            return _create_variants(replace(participant, runs=runs), design, contrasts)
    return []


def fit_participant(
    participant: ParticipantSession, design: Design, contrasts: Mapping[str, ContrastWeights]
) -> dict[str, Any]:
    """Fit the GLM, write the effect and t maps, and return a JSON-serializable summary."""
    variants = _create_variants(participant, design, contrasts)
    companions = {
        companion: contrasts[name]
        for name, companion in name_companion_contrasts(design, contrasts).items()
    }
    variants += _create_companion_variants(participant, design, companions)
    keys = [key for variant in variants for key in variant.estimable]
    grid = ImageFile.open(participant.runs[0].image).grid
    sums = np.zeros((2, len(keys), *grid.shape), np.float32)  # effects and variances
    df, mask = np.zeros(len(keys), int), np.ones(grid.shape, bool)
    for run_index in range(len(participant.runs) if keys else 0):
        mask &= _accumulate_run(
            run_index,
            participant.runs[run_index],
            [v for v in variants if v.estimable],
            design,
            grid,
            sums,
            df,
        )
    if not mask.any():
        raise DataError(f"The runs of {participant.name} share no voxel with signal.")

    stem, maps = create_run_stems([participant.name])[0], []
    names = create_file_stems([*contrasts, *companions])
    with stage_files(participant.output_directory, superseding_glob="*") as scratch_directory:
        for (name, scale), effect, variance, residual_df in zip(keys, *sums, df, strict=True):
            files = {
                kind: f"{stem}_{names[name]}_{scale}_{kind}.nii.gz" for kind in ("effect", "t")
            }
            with np.errstate(divide="ignore", invalid="ignore"):
                t = np.nan_to_num(effect / np.sqrt(variance), posinf=0, neginf=0)
            write_image(grid, np.where(mask, effect, np.nan), scratch_directory / files["effect"])
            write_image(grid, np.where(mask, t, 0), scratch_directory / files["t"])
            paths = {
                kind: f"{participant.output_directory.name}/{file}" for kind, file in files.items()
            }
            maps.append({"contrast": name, "scale": scale, **paths, "df": int(residual_df)})
        write_image(grid, mask, scratch_directory / f"{stem}_mask.nii.gz")
        designs = [
            f"{run_stem}_design.tsv"
            for run_stem in create_run_stems([run.name for run in participant.runs])
        ]
        for name, design_matrix in zip(designs, variants[0].design_matrices, strict=True):
            write_table(design_matrix, scratch_directory / name)
        files = compute_checksums(scratch_directory, participant.output_directory.name)
    return {
        "maps": maps,
        "files": files,
        "designs": [f"{participant.output_directory.name}/{name}" for name in designs],
        "regressors": _summarize_collinearity(variants[0]),
    }


def _accumulate_run(
    run_index: int,
    run: Run,
    variants: Sequence[_DesignVariant],
    design: Design,
    grid: Grid,
    sums: Any,
    df: Any,
) -> Any:
    """Add the run's effects (percent signal change) and variances to `sums`. Return its mask."""
    file = ImageFile.open(run.image)
    explicit_mask = ImageFile.open(run.mask).read_mask(file.grid) if run.mask else None
    series = read_time_series(file, explicit_mask, run.smoothing)
    mean_abs_deviation = np.abs(series.values[:: max(1, file.volume_count // 8)]).mean(axis=0)
    is_varying = mean_abs_deviation > 1e-6 * np.abs(series.means)
    if not is_varying.any():
        raise DataError(f"No voxel of {run.image} varies over time.")
    grand_mean = float(series.means[is_varying].mean(dtype=float))
    # Scale to percent signal change, unless the data are already demeaned.
    scale_factor = (
        100 / grand_mean if grand_mean > np.median(mean_abs_deviation[is_varying]) else 1.0
    )

    def to_volume(values: Any) -> Any:
        return file.grid.reorient(unmask(values, series.mask, 0).T, grid, ("", ""))

    row = 0
    for variant in variants:
        weights = variant.get_contrast_matrix(run_index)
        estimates = fit_glm(
            series.values, variant.design_matrices[run_index].to_numpy(), weights, design.noise
        )
        for effect, variance, is_used in zip(
            estimates.effect, estimates.variance, np.abs(weights).sum(axis=1) > 0, strict=True
        ):
            sums[0, row] += to_volume(effect * scale_factor)
            sums[1, row] += to_volume(variance * scale_factor**2)
            df[row] += estimates.df * is_used
            row += 1
    return to_volume(is_varying) > 0


def _summarize_collinearity(variant: _DesignVariant) -> list[dict[str, Any]]:
    return [
        {
            "run": run.name.run,
            "direction": run.name.direction,
            "regressor": name,
            "vif": vif,
            "sd": float(run.events[name].std()) if name in run.events else np.nan,
        }
        for run, (_, row) in zip(variant.runs, variant.vif.iterrows(), strict=True)
        for name, vif in row.dropna().items()
    ]
