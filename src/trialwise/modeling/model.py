"""A model: its parameters, and one function that defines one trial."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from trialwise.core.arrays import Floats
from trialwise.core.errors import RuleError, TrialwiseError, format_list, format_unknown
from trialwise.data.task_spec import Task, TaskSpec
from trialwise.modeling.parameters import Parameter
from trialwise.modeling.splits import Split
from trialwise.tasks.lookup import create_default_task, get_kind, get_task

Rule = Callable[..., None]
_RESULT_NAMES = (
    "participant",
    "group",
    "chain",
    "draw",
    "log_likelihood",
    "r_hat",
    "trials_scored",
    "log_posterior",
    "log_evidence",
    "at_bound",
    "on_ridge",
    "unresolved",
    "effect",
)


@dataclass(frozen=True)
class Model:
    name: str
    kind: TaskSpec
    declared: Mapping[str, Parameter]
    rule: Rule
    task: Task | None  # one on which its parameters can be recovered
    splits: Mapping[str, Split] = field(default_factory=dict, kw_only=True)

    @property
    def estimated(self) -> dict[str, list[str]]:
        """Each parameter that is not fixed, with the names of its values: one for each cell."""
        return {
            name: [f"{name}[{cell}]" for cell in self.splits[name].labels]
            if name in self.splits
            else [name]
            for name, parameter in self.declared.items()
            if parameter.fixed is None
        }

    @property
    def parameters(self) -> dict[str, Parameter]:
        """The parameters that are estimated for each participant."""
        return {
            part: self.declared[name] for name, parts in self.estimated.items() for part in parts
        }

    @property
    def fixed(self) -> dict[str, float]:
        return {name: float(p.fixed) for name, p in self.declared.items() if p.fixed is not None}

    def fix(self, **values: float | None) -> Model:
        """The same model with these parameters held at values in natural units."""
        for name in values.keys() - self.declared.keys():
            raise TrialwiseError(format_unknown("parameter", name, self.declared))
        changed = {
            name: replace(self.declared[name], fixed=value, free_in_fits=False)
            for name, value in values.items()
        }
        return replace(self, declared={**self.declared, **changed})

    def free(self, *names: str) -> Model:
        """The same model with these parameters estimated."""
        return self.fix(**dict.fromkeys(names))

    def for_fitting(self) -> Model:
        """The model that `fit` estimates: a default value, such as that of `start`, is freed."""
        return self.free(*(name for name, p in self.declared.items() if p.free_in_fits))

    def free_if_listed(self, names: Iterable[object]) -> Model:
        """The same model, with each fixed parameter that is in `names` freed."""
        return self.free(*(name for name in self.fixed if name in list(names)))

    def __post_init__(self) -> None:
        if not self.parameters:
            raise RuleError("A model needs at least one free parameter, such as alpha=tw.unit().")

    @property
    def summary(self) -> str:
        return (inspect.getdoc(self.rule) or "").partition("\n")[0]

    def to_natural_scale(self, linked: Floats) -> Floats:
        """Apply the inverse links to `linked`, whose last axis is the parameters."""
        links = [parameter.link for parameter in self.parameters.values()]
        return np.stack([link.inverse(linked[..., k]) for k, link in enumerate(links)], axis=-1)

    def extract_values(self, table: pd.DataFrame) -> Floats:
        """The parameter columns of `table`, indexed by participant. Raises if out of range."""
        if missing := [name for name in self.parameters if name not in table.columns]:
            raise TrialwiseError(
                f"The parameter table lacks {format_list(missing)}. "
                f"{self.name} needs a column for each of {format_list(self.parameters, 20)}."
            )
        values = table[list(self.parameters)].apply(pd.to_numeric, errors="coerce").to_numpy(float)
        for column, (name, parameter) in zip(values.T, self.parameters.items(), strict=True):
            low, high = parameter.link.low, parameter.link.high
            is_out_of_range = ~(np.isfinite(column) & (low <= column) & (column <= high))
            if is_out_of_range.any():
                row = int(is_out_of_range.argmax())
                raise TrialwiseError(
                    f"Participant {table.index[row]} has {name} = {table[name].iloc[row]}. "
                    f"Give a finite number from {low} to {high}, in natural units."
                )
        return values


def model(*, task: str | TaskSpec | Task, **parameters: Parameter) -> Callable[[Rule], Model]:
    """Make a model from a function `rule(p, state, trial)` that defines one trial.

    `task` is a task kind or its name, which stands for the kind's default task, or else a task on
    which the parameters can be recovered. Every other keyword declares a parameter.
    """
    if isinstance(task, str | TaskSpec):
        kind = get_kind(task)
        default_task = create_default_task(kind)
    else:
        default_task = get_task(task)
        kind = get_kind(default_task.kind)
    for name, parameter in parameters.items():
        if not isinstance(parameter, Parameter):
            raise RuleError(
                f"Declare {name} as tw.unit(), tw.positive(), tw.real() or tw.interval()."
            )
        derived = [
            other for p in parameters for other in (f"mu_{p}", f"sigma_{p}", f"{p}_sd", f"{p}_se")
        ]
        if name in (*_RESULT_NAMES, *derived):
            raise RuleError(f"The name '{name}' is reserved for results. Rename the parameter.")
    return lambda rule: Model(rule.__name__, kind, parameters, rule, default_task)
