"""How a fit is stored. One NetCDF file holds all of it; the CSV files beside it are copies."""

import json
import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from trialwise.data.column_names import get_task_columns
from trialwise.data.raw_table import find_name
from trialwise.data.trials import Trials
from trialwise.inference.archive_file import encode_archive
from trialwise.inference.fit_data import HIERARCHICAL_METHODS, FitData
from trialwise.modeling.binding import BoundModel
from trialwise.storage.manifest import require_replaceable
from trialwise.storage.staging import stage_files
from trialwise.storage.writers import list_figure_files, write_figures, write_table

FALLBACK_DIRECTORY = "recovered"  # for a fit that cannot replace a locked file
_ARCHIVES = ("posterior.nc", "estimates.nc")  # with and without a posterior
TABLE_NAMES = ("population", "effects", "participants", "signals")
_FILES = (
    *_ARCHIVES,
    *(f"{name}.csv" for name in (*TABLE_NAMES, "reliability", "warnings")),
    *list_figure_files(["estimates", "effects"]),
)


def save_fit(fit: FitData, directory: str | os.PathLike[str], *, plot: bool) -> None:
    tables = {name: getattr(fit, name) for name in TABLE_NAMES}
    tables["participants"] = fit.participants.reset_index()
    trials = fit.trials if fit.model is None else _drop_unused_columns(fit)
    stored = tables | {
        "trials": trials.table,
        "people": trials.participants.reset_index(),
        "order": pd.DataFrame({"position": trials.position, "skipped": trials.skipped}),
    }
    metadata = {
        "settings": fit.settings,
        "problems": fit.problems,
        "notices": fit.notices,
        "labels": trials.labels,
        "reading_warnings": trials.warnings,
    }
    attributes = {name: json.dumps(value) for name, value in metadata.items()}
    groups = {f"{name}_table": _encode_table(table) for name, table in stored.items()}
    if fit.sample_stats is not None:
        groups["sample_stats"] = fit.sample_stats
    content = encode_archive(attributes, {"posterior": fit.posterior, **groups})
    derived_tables = {"reliability": fit.reliability, "warnings": trials.tabulate_warnings()}

    def write_files(destination: Path) -> None:
        with stage_files(destination, superseding=_FILES) as scratch:
            # HDF5 can crash the process when its own write fails, so Python does the writing.
            archive = _ARCHIVES[fit.settings["method"] not in HIERARCHICAL_METHODS]
            (scratch / archive).write_bytes(content)
            for name, table in (tables | derived_tables).items():
                if len(table):
                    write_table(table, scratch / f"{name}.csv")
            if plot:
                from trialwise.inference import figures

                plots = {"estimates": partial(figures.plot_estimates, fit)}
                plots |= {"effects": partial(figures.plot_effects, fit)} if len(fit.effects) else {}
                write_figures(scratch, plots)

    try:
        write_files(Path(directory))
    except PermissionError as error:  # as when a spreadsheet has an earlier fit's table open
        write_files(fallback := Path(directory, FALLBACK_DIRECTORY))
        error.strerror = f"{error.strerror}. The new fit is saved in {fallback}"
        raise


def _drop_unused_columns(fit: FitData) -> Trials:
    """Fits are shared, and unused columns may identify participants."""
    trials, plan = fit.trials, fit.plan
    used = {"group", *BoundModel(plan.model, trials, linked=False).trace.column_names}
    used |= {variable.column for variable in plan.variables.cache.values()}
    grouping_columns = (fit.settings["by"], fit.settings.get("part", {}).get("column"))
    used |= {trials.locate_column(name)[1] for name in grouping_columns if name}
    used |= {find_name(name, trials.table.columns) for name in used}
    retained = used | get_task_columns(trials.kind, trials.options)
    return replace(
        trials,
        table=trials.table[[name for name in trials.table if name in retained]],
        participants=trials.participants[[name for name in trials.participants if name in used]],
    )


def find_archive(directory: Path) -> Path | None:
    return next((directory / name for name in _ARCHIVES if (directory / name).is_file()), None)


def contains_fit(directory: Path) -> bool:
    return find_archive(directory) is not None


def require_fit_directory(directory: Path) -> None:
    require_replaceable(directory, _FILES)


def _encode_table(table: pd.DataFrame) -> xr.Dataset:
    """One array, since each costs milliseconds. Text is stored as codes, with labels in JSON."""
    values, columns = np.empty(table.shape[::-1]), []
    for k, (name, column) in enumerate(table.items()):
        metadata: dict[str, object] = {"name": name, "type": str(column.dtype)}
        if not pd.api.types.is_numeric_dtype(column):
            text = column.astype("category").cat
            column, metadata["labels"] = text.codes, list(map(str, text.categories))
        values[k] = column.to_numpy(float, na_value=np.nan)
        columns.append(metadata)
    return xr.Dataset(
        {"cells": (("column", "row"), values)}, attrs={"columns": json.dumps(columns)}
    )


def decode_table(stored: Any) -> pd.DataFrame:
    columns = {}
    for metadata, values in zip(
        json.loads(stored.attrs["columns"]), stored["cells"].to_numpy(), strict=True
    ):
        if "labels" in metadata:
            labels = pd.Index(metadata["labels"], dtype="str")
            values = pd.Categorical.from_codes(values.astype(int), labels)
        columns[metadata["name"]] = pd.Series(values).astype(metadata["type"])
    return pd.DataFrame(columns)
