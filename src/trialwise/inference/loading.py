"""Restores a fit from its archive, and attaches its model."""

import json
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from trialwise.core.errors import TrialwiseError
from trialwise.data.raw_table import RawTable
from trialwise.data.task_spec import TaskSpec
from trialwise.data.trials import Trials
from trialwise.inference.archive import TABLE_NAMES, decode_table, find_archive
from trialwise.inference.archive_file import open_archive
from trialwise.inference.model_changes import ModelChangedError, attach_model
from trialwise.inference.results import Fit
from trialwise.modeling.model import Model
from trialwise.models import MODELS, get_model
from trialwise.tasks.lookup import get_kind


def load(path: str | os.PathLike[str], model: str | Model | None = None) -> Fit:
    """Restore a fit from its directory or its archive.

    A fit holds no code. To compare or refit a model of your own, pass it again as `model`.
    """
    return load_with_user_models(path, {} if model is None else {"": get_model(model)})


def load_with_user_models(path: str | os.PathLike[str], user_models: Mapping[str, Model]) -> Fit:
    """`user_models` maps names to models. The key "" matches whichever model the fit used."""
    file = find_archive(Path(path)) or Path(path)
    with open_archive(file) as tree:
        tables = {
            name: decode_table(tree[f"{name}_table"])
            for name in (*TABLE_NAMES, "trials", "people", "order")
        }
        settings = json.loads(tree.attrs["settings"])
        settings.setdefault("adjust", False)  # in version 1, only named parameters had predictors
        fit = Fit(
            population=tables["population"],
            effects=tables["effects"],
            participants=tables["participants"].set_index("participant"),
            signals=tables["signals"],
            posterior=tree["posterior"].to_dataset().load(),
            settings=settings,
            problems=tuple(json.loads(tree.attrs["problems"])),
            notices=tuple(json.loads(tree.attrs["notices"])),
            trials=_restore_trials(tables, settings, tree.attrs, file),
            model=None,
            sample_stats=tree["sample_stats"].to_dataset().load()
            if "sample_stats" in tree
            else None,
        )
    model = user_models.get(
        "", (MODELS if settings["built_in"] else user_models).get(settings["model"])
    )
    if model is None:
        return fit
    try:
        return attach_model(fit, model)
    except ModelChangedError as error:
        message = (
            f"{model.name} is not the model that {file} was fitted with, or has changed since: "
            f"{error}."
        )
    if not settings["built_in"] or "" in user_models:
        raise TrialwiseError(f"{message} Give the original model, or fit again.")
    warnings.warn(
        f"{message} Its saved results are intact. Fit again to compare or simulate it.",
        stacklevel=3,
    )
    return fit


def _restore_trials(
    tables: Mapping[str, pd.DataFrame], settings: Mapping[str, Any], attributes: Any, file: Path
) -> Trials:
    table, schema = tables["trials"], settings.get("task_schema")
    kind = TaskSpec.from_schema(schema) if schema else get_kind(settings["task"])
    return Trials(
        table=table,
        participants=tables["people"].set_index("participant"),
        kind=kind,
        options=settings["options"],
        outcome_scale=settings["outcome_scale"],
        origin=RawTable.from_cells(table, str(file), range(1, len(table) + 1)).cells.index,
        position=tables["order"]["position"].to_numpy(),
        skipped=tables["order"]["skipped"].to_numpy(),
        restarts=tuple(settings["restarts"]),
        # Format version 1 had each constant among the other settings.
        constants={name: settings.get("constants", settings)[name] for name in kind.constants},
        labels=json.loads(attributes["labels"]),
        warnings=tuple(json.loads(attributes.get("reading_warnings", "[]"))),
    )
