"""`trialwise simulate` and `trialwise models`"""

import re
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

import trialwise as tw
from trialwise.cli.flags import (
    ModelName,
    OutputDirectory,
    Repeatable,
    parse_assignments,
    parse_distributions,
    parse_names,
    parse_numbers,
)
from trialwise.cli.terminal import print_table, sanitize_text
from trialwise.core.errors import format_unknown


def simulate(
    *,
    task: str,
    model: ModelName,
    out: OutputDirectory = Path("simulation"),
    participants: int = 30,
    parameter: Repeatable = [],  # noqa: B006
    settings: Annotated[Repeatable, Parameter(name="--set")] = [],  # noqa: B006
    seed: int | None = None,
) -> None:
    """Simulate participants on a task, and save their trials and true parameters.

    Parameters
    ----------
    task
        One of the tasks that `trialwise models` lists, or FILE.py:NAME for your own.
    participants
        The number of participants.
    parameter
        NAME=VALUE for all participants, NAME=TYPICAL,SD with the SD on the link scale, or a
        distribution, as in "alpha=beta(2,2)".
    settings
        NAME=VALUE: one of the task's settings, as in trials=40.
    seed
        By default a random one, which is printed and saved.
    """
    from trialwise.tasks.lookup import get_task

    resolved_task = apply_task_settings(get_task(task), task, parse_assignments("--set", settings))
    parameters = parse_distributions("--parameter", parameter)
    result = tw.simulate(resolved_task, model, participants, parameters, seed=seed)
    result.save(out)
    size_text = f"{len(result.trials):,} trials from {participants:,} participants"
    print(f"Simulated {size_text} (seed {result.settings['seed']})")
    print(f"Saved in {out}")


def apply_task_settings(task: Any, label: str, settings: dict[str, str]) -> Any:
    """Copy `task` with `settings` applied, each parsed as its field's declared type."""
    fields_by_name = {field.name: field for field in fields(task)} if is_dataclass(task) else {}
    overrides: dict[str, Any] = {}
    for name, text in settings.items():
        key = name.replace("-", "_")
        if key not in fields_by_name:
            raise tw.TrialwiseError(format_unknown(f"{label} setting", name, fields_by_name))
        annotation = str(fields_by_name[key].type)
        is_tuple = "tuple" in annotation.casefold()
        parts = parse_names([text]) if is_tuple else [text]
        if re.search(r"\bbool\b", annotation):
            parts = [{"true": "1", "false": "0"}.get(part.casefold(), part) for part in parts]
        is_string = re.search(r"\bstr\b", annotation)
        values = tuple(part if is_string else parse_numbers(name, part, 1) for part in parts)
        overrides[key] = values if is_tuple else values[0]
    return replace(task, **overrides) if overrides else task


def models(name: str | None = None, /, *, check: bool = False) -> None:
    """List the models, or describe one with its parameters and priors.

    Parameters
    ----------
    name
        A model's name, or FILE.py:NAME for your own.
    check
        Also test that model's gradient, precision and simulation, and report its recovery.
    """
    from trialwise.models import get_model
    from trialwise.tasks import KINDS

    if name is None:
        if check:
            raise tw.TrialwiseError("--check requires a model name.")
        for kind in KINDS.values():
            designs = f"; fMRI designs: {', '.join(kind.fmri_designs)}" * bool(kind.fmri_designs)
            print(f"For {kind.name} tasks ({', '.join(kind.tasks)}{designs})")
            print_table(
                [f"  {model.name}", model.summary]
                for model in tw.MODELS.values()
                if model.kind == kind
            )
            print()
        print("`trialwise models NAME` gives a model's parameters and priors.")
        return
    model = get_model(name).for_fitting()
    print(sanitize_text(f"{model.name} ({model.kind.name} tasks): {model.summary}"))
    print_table(
        [
            f"  {key}",
            parameter.meaning,
            parameter.link.name,
            "mu ~ normal({:g}, {:g})".format(*parameter.mean_prior),
            f"sigma ~ half-normal({parameter.sd_prior:g})",
            "" if parameter.fixed is None else f"fixed at {parameter.fixed:g} unless freed",
        ]
        for key, parameter in model.declared.items()
    )
    if check:
        print(sanitize_text(f"\n{tw.check_model(name)!r}"))
