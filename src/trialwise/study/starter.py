"""Generates a starter study file for a user's data."""

import os
import re
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import trialwise as tw
from trialwise.core.errors import DataWarning, TrialwiseError, format_list
from trialwise.core.option_syntax import format_option, get_syntax, use_syntax
from trialwise.data.files import find_participants_file
from trialwise.data.raw_table import normalize_name
from trialwise.data.task_spec import TaskSpec
from trialwise.data.toml_schema import format_toml_value
from trialwise.data.trials import Trials
from trialwise.execution.user_code import is_file_reference, split_reference
from trialwise.stats import dataframes
from trialwise.storage.access import write_atomically
from trialwise.study.inputs import Study
from trialwise.study.run import Run
from trialwise.study.schema import FORMAT_VERSION, parse_study
from trialwise.study.warning_capture import collect_warnings

_GROUP_COLUMNS = ("group", "diagnosis", "dx", "cohort", "status")
_DEMOGRAPHIC_PATTERN = re.compile(r"(age|sex|gender|iq|education|handedness)(\W|_|$)")
_MAX_SEPARATE_FITS = 4
Block = tuple[str, list[str], bool]
"""A TOML table's comment, its lines, and whether it is enabled."""


def starter_study(
    trials: str | os.PathLike[str],
    participants: str | os.PathLike[str] | None = None,
    *,
    file: str | os.PathLike[str] = "study.toml",
    mapping: str | os.PathLike[str] | None = None,
    select: Mapping[str, Any] | None = None,
    **settings: Any,
) -> Path:
    """Write a commented study file that runs as it is. `settings` are those of `read_trials`."""
    file, source = Path(file).expanduser().absolute(), Path(trials).expanduser()
    file = file if file.suffix == ".toml" else file / "study.toml"
    if file.exists():
        keyword = "out" if get_syntax() == "command" else "file"
        raise TrialwiseError(f"{file} exists already. Name another with {format_option(keyword)}.")
    loaded = tw.read_trials(source, participants, mapping=mapping, **settings)
    if (
        participants is None
        and source.is_file()
        and (sibling_file := find_participants_file(source.parent))
    ):
        with collect_warnings([]):
            participants, loaded = (
                sibling_file,
                tw.read_trials(source, sibling_file, mapping=mapping, **settings),
            )
    loaded = loaded.select(**select) if select else loaded

    paths = {"trials": source, "participants": participants, "mapping": mapping}
    data: dict[str, Any] = {
        name: _make_relative(path, file.parent) for name, path in paths.items() if path
    }
    data |= {name: value for name, value in settings.items() if value is not None}
    if isinstance(kind := data.get("kind"), TaskSpec):
        data["kind"] = kind.name
    elif kind and is_file_reference(kind):
        data["kind"] = ":".join(
            [_make_relative(split_reference(kind)[0], file.parent), split_reference(kind)[1]]
        )
    data |= {"select": dict(select)} if select else {}
    blocks = _build_blocks(loaded, data)
    if error := _get_validation_error(_render_blocks({"data": blocks["data"]}), file):
        raise TrialwiseError(error)
    for name in list(blocks)[1:]:
        comment, lines, is_enabled = blocks[name]
        required = {key: blocks[key] for key in ["data", *["models"] * (name == "predictive")]}
        if is_enabled and (
            error := _get_validation_error(_render_blocks(required | {name: blocks[name]}), file)
        ):
            blocks[name] = (f"{comment}\nIt cannot run yet. {error}", lines, False)
    write_atomically(file, _render_blocks(blocks).encode())
    return file


def _make_relative(path: str | os.PathLike[str], directory: Path) -> str:
    path = Path(path).expanduser().absolute()
    return Path(
        os.path.relpath(path, directory) if path.drive == directory.drive else path
    ).as_posix()


def _render_blocks(blocks: Mapping[str, Block]) -> str:
    lines = [
        "# Run this by `trialwise run`. Paths start at this file's folder.",
        "# To add a part, remove the # before its lines. docs/studies.md has every key.",
        f"format = {FORMAT_VERSION}",
        'title = "My study"',
        "seed = 1",
    ]
    for name, (comment, body, is_enabled) in blocks.items():
        comment_lines = ("".join(filter(str.isprintable, line)) for line in comment.split("\n"))
        lines += ["", *(f"## {line}" for line in comment_lines)]
        lines += [line if is_enabled else f"# {line}" for line in [f"[{name}]", *body]]
    return "\n".join(lines) + "\n"


@use_syntax("study")
def _get_validation_error(text: str, file: Path) -> str:
    with tempfile.TemporaryDirectory() as temporary_directory:
        try:
            Run(
                Study(parse_study(text, file.name), file.parent, Path(temporary_directory))
            ).validate()
        except TrialwiseError as error:
            return str(error).partition(": ")[2]
    return ""


def _detect_group_column(trials: Trials) -> tuple[str | None, str]:
    """The first valid column among `_GROUP_COLUMNS`, or else None and the first error."""
    columns = {
        normalize_name(n): str(n) for n in (*trials.table.columns, *trials.participants.columns)
    }
    errors = []
    for name in (columns[n] for n in _GROUP_COLUMNS if n in columns):
        try:
            sizes = trials.get_groups(name).value_counts()
        except TrialwiseError as error:
            errors.append(str(error))
            continue
        if len(sizes) > 1 and sizes.min() > 1:
            return name, ""
        if len(sizes) > 1:
            errors.append(f"Only one participant has the {name} {sizes.idxmin()}.")
    return None, next(iter(errors), "")


def _build_blocks(trials: Trials, data: Mapping[str, Any]) -> dict[str, Block]:
    participants, (group, error) = trials.participants, _detect_group_column(trials)
    lines = [f"{name} = {format_toml_value(value)}" for name, value in data.items()]
    comment = (
        f"{len(participants):,} people, and {len(trials):,} trials of a {trials.kind.name} task."
    )
    if group:
        first, *others = dataframes.list_levels(trials.get_groups(group))
        lines += [f"group = {format_toml_value(group)}", f"reference = {format_toml_value(first)}"]
        comment += f"\nThe reference is the group that {format_list(others)} will be compared with."
    else:
        lines.append("group = false  # or the column that holds each person's group")
    if error:
        error = f"No groups are compared. {error}"
        warnings.warn(error, DataWarning, stacklevel=3)
        comment += f"\n{error}"
    demographics = [
        str(name) for name in participants if _DEMOGRAPHIC_PATTERN.match(normalize_name(name))
    ]
    scores = [
        str(name)
        for name in participants.select_dtypes("number")
        if name not in (*demographics, group) and participants[name].nunique() > 2
    ]
    excluded_count = tw.exclusions(trials)["excluded"].sum()
    focus, default_models = trials.kind.focus, list(trials.kind.models)
    models = [
        f"names = {format_toml_value(default_models or ['FILE.py:NAME'])}",
        *_suggest_each(trials),
    ]
    if predictors := [*filter(None, [group]), *(demographics or scores)[:1]]:
        formula = f"{focus} ~ {' + '.join(n if n.isidentifier() else f'`{n}`' for n in predictors)}"
        inline_comment = "  # in place of a fit for each group" * bool(group)
        models.append(f"# formula = {format_toml_value(formula)}{inline_comment}")
    return {
        "data": (comment, lines, True),
        "exclusions": (f"These rules would exclude {excluded_count}.", ["max_missed = 0.2"], False),
        "demographics": (
            "Only the columns named here reach the report.",
            [f"columns = {format_toml_value(demographics or ['age'])}"],
            bool(demographics),
        ),
        "matching": (
            "Each patient group's own controls, for the tests on per-person estimates.",
            ["ratio = 1", 'exact = ["gender"]', 'nearest = ["age"]'],
            False,
        ),
        "behaviour": ("The analyses that need no learning model.", [], True),
        "models": (
            "Hierarchical fits. Of several, the best is reported. See `trialwise models`.",
            models,
            True,
        ),
        "per_person": (
            "Classical tests on estimates that are fitted to each person alone.",
            [],
            False,
        ),
        "symptoms": (
            "Correlations with the parameters, within each group.",
            [f"columns = {format_toml_value(scores[:4] or ['score'])}"],
            False,
        ),
        "predictive": ("Whether the fitted model behaves as the people did.", ["runs = 200"], True),
        "robustness": ("Refits under other priors. It takes twice as long as [models].", [], False),
        "recovery": (
            "Each run fits every model to each one's simulated data.",
            ["runs = 20"],
            False,
        ),
        "fmri": ("Model-based fMRI, on preprocessed scans.", ['scans = "bids"'], False),
        "morphometry": ("Grey matter, from T1 images.", ['images = "bids"'], False),
    }


def _suggest_each(trials: Trials) -> list[str]:
    """Gain and loss conditions are fitted separately, as in Suzuki et al."""
    table = trials.table[trials.table["scored"]]
    if not trials.kind.outcome or "condition" not in table or table["condition"].nunique() < 2:
        return []
    gains = table[trials.kind.outcome].groupby(table["condition"]).max() > 0
    is_separate = gains.nunique() > 1 and len(gains) <= _MAX_SEPARATE_FITS
    return [f'{"# " * (not is_separate)}each = "condition"  # a separate fit for each']
