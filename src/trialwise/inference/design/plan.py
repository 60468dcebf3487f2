"""Builds a `HierarchicalPrior` from formulas, and names its coefficients, SDs and correlations."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from trialwise.core.arrays import Bools, Floats, find_dependent_columns
from trialwise.core.errors import DataError, TrialwiseError, format_list, format_unknown
from trialwise.core.option_syntax import format_option
from trialwise.data.options import to_strings
from trialwise.data.trials import Trials
from trialwise.inference.design.adjustment import adjust_predictors, needs_start_per_condition
from trialwise.inference.design.effect_priors import find_effect_prior
from trialwise.inference.design.formulas import Predictors, parse_formulas, parse_right_hand_side
from trialwise.inference.design.matrices import ColumnFactor, Design, build_design
from trialwise.inference.design.order import detect_order_confound
from trialwise.inference.design.variables import Variable, Variables
from trialwise.inference.hierarchical_prior import HierarchicalPrior
from trialwise.modeling.model import Model
from trialwise.stats.priors import Priors

MAX_VALUES_PER_PARTICIPANT, MAX_POPULATION_SIZE = 432, 20_000


@dataclass(frozen=True)
class Request:
    """The keywords of `fit` that specify the population model."""

    by: str | None = None
    formula: Sequence[str] = ()
    correlated: bool | Sequence[str] = False
    reference: Sequence[str] = ()
    priors: Mapping[str, str] | None = None
    adjust: bool | str = True

    @classmethod
    def from_options(
        cls,
        by: Any,
        formula: Any,
        correlated: Any,
        reference: Any,
        priors: Any,
        adjust: bool | str = True,
    ) -> Request:
        """Normalise the accepted forms of each option."""
        if not isinstance(by, str | None):
            raise TrialwiseError('by takes one column. For several, use formula="~ group * site".')
        if not isinstance(priors, Mapping | None):
            raise TrialwiseError('priors must be a mapping, such as {"mu_alpha": "normal(0, 5)"}.')
        if isinstance(formula, Mapping):
            formula = [f"{name} ~ {str(text).lstrip('~ ')}" for name, text in formula.items()]
        if isinstance(reference, Mapping):
            reference = [f"{column}={level}" for column, level in reference.items()]
        correlated_names = (
            correlated if isinstance(correlated, bool) else list(to_strings(correlated))
        )
        return cls(
            by=by,
            formula=[formula] if isinstance(formula, str) else list(map(str, formula or ())),
            correlated=True if correlated_names == ["all"] else correlated_names,
            reference=list(to_strings(() if reference is None else reference)),
            priors={name: str(prior) for name, prior in (priors or {}).items()},
            adjust=adjust if isinstance(adjust, str) else bool(adjust),
        )


def format_coefficient_name(parameter: str, column: Sequence[ColumnFactor]) -> str:
    joined = ":".join(part.variable.name + part.level for part in column)
    return f"b_{parameter}_{joined}" if column else f"mu_{parameter}"


class Plan:
    """`self.model` is `model`, split into one value per within-participant cell."""

    def __init__(self, trials: Trials, model: Model, request: Request) -> None:
        self.trials, self.request = trials, request
        self.priors = Priors(request.priors or {})
        self.variables = Variables(trials, request.reference)
        if not self.variables.scored.any():
            raise DataError("Every trial is missed or unscored, so there is nothing to fit.")
        self.labels = None if request.by is None else trials.get_groups(request.by)
        self.members: dict[str | None, Bools] = {None: np.ones(len(trials.participants), bool)}
        if (labels := self.labels) is not None:
            self.members = {name: (labels == name).to_numpy() for name in sorted(labels.unique())}
        build = cache(partial(build_design, variables=self.variables))
        self.stated_predictors = parse_formulas(request.formula, model)
        nuisance = Predictors()
        if request.adjust and isinstance(request.adjust, str):
            nuisance = parse_right_hand_side(request.adjust, request.adjust, "adjust='group + age'")
        self.nuisance_predictors = nuisance
        for predictors in (*self.stated_predictors.values(), nuisance):
            build(predictors)  # raises on an invalid formula, before adjustment catches it
        self.predictors, self._adjustment_notices = adjust_predictors(
            self.stated_predictors,
            model,
            trials,
            build,
            lambda design: not self._find_redundant_columns(design),
            adjust=bool(request.adjust),
            nuisance=nuisance,
            split_start=needs_start_per_condition(model, trials)
            and (request.by is None or trials.locate_column(request.by)[1] != "condition"),
        )
        self.designs: dict[str, Design] = {name: build(p) for name, p in self.predictors.items()}
        splits = {name: design.split for name, design in self.designs.items() if design.split}
        self.model = replace(model, splits=splits)
        if len(self.model.parameters) > MAX_VALUES_PER_PARTICIPANT:
            raise TrialwiseError(
                f"The model has {len(self.model.parameters)} values per participant; the limit is "
                f"{MAX_VALUES_PER_PARTICIPANT}. Use a within-participant factor with fewer levels."
            )
        self._check_groups()

    def _check_groups(self) -> None:
        levels = [label for v in self.variables.cache.values() for label in v.levels]
        levels += [name for name in self.members if name is not None]
        for label in self.request.reference:
            column, _, level = label.rpartition("=")
            if label.casefold() not in map(str.casefold, levels):
                if level.strip().casefold() not in map(str.casefold, levels):
                    raise TrialwiseError(format_unknown("level", level, levels))
                self.trials.locate_column(column)
        if self.request.by is not None:
            column = self.trials.locate_column(self.request.by)[1]
            if any(variable.column == column for variable in self.variables.cache.values()):
                raise TrialwiseError(
                    f"{format_option('by')} already fits each {column} separately. Use {column} "
                    "either there or in the formula."
                )
        for group, is_member in self.members.items():
            if not is_member[self.variables.participant_index].any():
                raise DataError(
                    f"Every trial of group {group} is missed or unscored, so it cannot be fitted."
                )

    def select_group_trials(self, group: str | None) -> Trials:
        is_member = self.members[group]
        return (
            self.trials
            if is_member.all()
            else self.trials.take_rows(is_member[self.trials.participant_index])
        )

    @property
    def observed(self) -> Bools:
        """[participant, value]: whether any scored trial depends on the value."""
        return np.hstack([design.observed for design in self.designs.values()])

    @property
    def notices(self) -> list[str]:
        # The order of levels cannot confound an effect on `start` that is not reported.
        ignored = {"start"}.intersection(self.find_unreported_splits())
        designs = [design for name, design in self.designs.items() if name not in ignored]
        within = {v.name: v for design in designs for v in design.within}
        notices = [
            detect_order_confound(variable, self.variables.participant_index)
            for variable in within.values()
        ]
        for variable in self.variables.cache.values():
            notices += self.variables.collect_warnings(variable)
        return [notice for notice in (*notices, *self._adjustment_notices) if notice]

    @cached_property
    def columns(self) -> list[tuple[str, Sequence[ColumnFactor]]]:
        """Each coefficient's parameter and design matrix column."""
        return [(name, c) for name, design in self.designs.items() for c in design.columns]

    def is_reported(self, parameter: str, column: Sequence[ColumnFactor]) -> bool:
        """Whether the formula names this effect, which otherwise is only adjusted for."""

        def identify(variable: Variable) -> tuple[object, ...]:
            return variable.column, variable.transform, bool(variable.levels)

        used = {identify(part.variable) for part in column}
        terms = self.stated_predictors[parameter].terms
        return any(used <= {identify(self.variables[name]) for name in term} for term in terms)

    def find_unreported_splits(self) -> list[str]:
        """The parameters that have a value for each level only in order to adjust for it."""
        return [
            name
            for name in self.model.splits
            if {v.column for v in self.designs[name].within}.isdisjoint(
                self.variables[text].column for text in self.stated_predictors[name].variables
            )
        ]

    def get_column_indices(self, parameter: str) -> list[int]:
        return [k for k, (name, _) in enumerate(self.columns) if name == parameter]

    @cached_property
    def value_indices(self) -> dict[str, list[int]]:
        """The indices of each parameter's cells among a participant's values."""
        order = list(self.model.parameters)
        return {
            name: [order.index(p) for p in parts] for name, parts in self.model.estimated.items()
        }

    @cached_property
    def hierarchical_prior(self) -> HierarchicalPrior:
        self._require_estimable()
        participant_count, value_count = len(self.trials.participants), len(self.model.parameters)
        design = np.zeros((participant_count, value_count, len(self.columns)))
        sd_groups = np.stack([d.sd_groups.codes for d in self.designs.values()], axis=1)
        combinations, group = np.unique(sd_groups, axis=0, return_inverse=True)
        sd_index = np.empty((len(combinations), value_count), np.int64)
        sd_scale: list[float] = []
        for codes, (name, parameter_design) in zip(
            combinations.T, self.designs.items(), strict=True
        ):
            design[
                np.ix_(
                    range(participant_count),
                    self.value_indices[name],
                    self.get_column_indices(name),
                )
            ] = parameter_design.matrix
            scale = self.priors.get_half_normal(f"sigma_{name}", self.model.declared[name].sd_prior)
            for value in self.value_indices[name]:
                sd_index[:, value] = len(sd_scale) + codes.astype(np.int64)
                sd_scale += [scale] * len(parameter_design.sd_groups.categories)
        prior_mean, prior_sd = np.array(
            [self._get_coefficient_prior(*column) for column in self.columns], float
        ).T
        for name, column in self.columns:  # validates the priors that only Bayes factors use
            if column or self.labels is not None:
                find_effect_prior(self.priors, name, format_coefficient_name(name, column))
        hint = f"Participant-level priors are for {format_option('method', 'map')}."
        self.priors.reject_unused(hint)
        links = [
            "outcome" if parameter.in_outcome_units else parameter.link.name
            for parameter in self.model.parameters.values()
        ]
        prior = HierarchicalPrior(
            links,
            design,
            prior_mean,
            prior_sd,
            group,
            sd_index,
            np.array(sd_scale),
            self._build_correlation_blocks(),
        )
        if prior.size > MAX_POPULATION_SIZE:
            raise TrialwiseError(
                f"The model has {prior.size} population values; the limit is "
                f"{MAX_POPULATION_SIZE}. Use fewer predictors or correlations."
            )
        return prior

    def _get_coefficient_prior(
        self, parameter: str, column: Sequence[ColumnFactor]
    ) -> tuple[float, float]:
        name = format_coefficient_name(parameter, column)
        declared = self.model.declared[parameter]
        if column:  # a wide prior on the between-participant SD implies a wide one on effects
            default = (0, max(1, declared.sd_prior))
            return self.priors.get_normal(name, f"b_{parameter}", "b", default=default)
        return self.priors.get_normal(name, default=declared.mean_prior)

    def _build_correlation_blocks(self) -> list[list[int]]:
        requested = self.request.correlated
        correlated_names = list(self.designs if requested is True else requested or ())
        for name in set(correlated_names) - self.designs.keys():
            raise TrialwiseError(format_unknown("parameter", name, self.designs))
        if requested and len(set(correlated_names)) < 2:
            raise TrialwiseError("A correlation needs at least two parameters.")
        joint_block = sorted(
            {value for name in correlated_names for value in self.value_indices[name]}
        )
        return [
            joint_block,
            *(v for name, v in self.value_indices.items() if name not in correlated_names),
        ]

    def _find_redundant_columns(self, design: Design) -> list[tuple[str | None, int]]:
        """The `by` group and index of each collinear column."""
        rows = {g: design.matrix[design.observed & m[:, None]] for g, m in self.members.items()}
        return [
            (group, index)
            for group, matrix in rows.items()
            if len(matrix)  # a group without trials is rejected elsewhere
            for index in np.flatnonzero(find_dependent_columns(matrix, 1e-6)).tolist()
        ]

    def _require_estimable(self) -> None:
        for name, design in self.designs.items():
            for group, index in self._find_redundant_columns(design):
                effect = format_coefficient_name(name, design.columns[index]).removeprefix(
                    f"b_{name}_"
                )
                option = format_option("by")
                location = "" if group is None else f" in group {group}, which {option} fits alone,"
                raise DataError(
                    f"The effect {effect}{location} is constant or collinear with the others, "
                    "so it cannot be estimated. Remove it from the formula."
                )

    @cached_property
    def names(self) -> list[str]:
        """The names of the M population values."""
        names = [format_coefficient_name(*column) for column in self.columns]
        for name, design in self.designs.items():
            for cell in design.split.labels if design.split else [""]:
                for sd_group in design.sd_groups.categories:
                    subscript = ", ".join(filter(None, [cell, sd_group]))
                    names.append(f"sigma_{name}[{subscript}]" if subscript else f"sigma_{name}")
        values = list(self.model.parameters)
        names += [f"cor_{values[e]}_{values[d]}" for d, e in self.hierarchical_prior.pairs]
        if (repeated := pd.Index(names).duplicated()).any():
            duplicates = format_list(np.array(names)[repeated])
            raise DataError(f"Two results would be named {duplicates}. Rename a column or level.")
        return names

    @property
    def prior_texts(self) -> dict[str, str]:
        prior = self.hierarchical_prior
        pairs = zip(prior.prior_mean, prior.prior_sd, strict=True)
        texts = [f"normal({mean:g}, {sd:g})" for mean, sd in pairs]
        texts += [f"half-normal({scale:g})" for scale in prior.sd_scale]
        return dict(zip(self.names, texts + ["LKJ(1)"] * len(prior.pairs), strict=True))

    def convert_to_reported(self, population: Floats) -> Floats:
        """From [..., M] to [M, ...], with correlations in place of angles."""
        prior, values = self.hierarchical_prior, population.copy()
        if len(prior.pairs):
            values[..., prior.angles] = prior.compute_correlations(population)[..., *prior.pairs.T]
        return np.ascontiguousarray(np.moveaxis(values, -1, 0))

    def convert_from_reported(self, reported: Floats) -> Floats:
        """The inverse of `convert_to_reported`."""
        prior, population = self.hierarchical_prior, np.moveaxis(reported, 0, -1).copy()
        if len(prior.pairs):
            correlations = np.tile(np.eye(len(prior.links)), (*population.shape[:-1], 1, 1))
            for d, e in (prior.pairs.T, prior.pairs.T[::-1]):
                correlations[..., d, e] = population[..., prior.angles]
            population[..., prior.angles] = prior.compute_angles(correlations)
        return population

    def compute_medians(self, population: Floats) -> dict[str, Floats]:
        """Population medians in natural units: overall, then at each combination of levels.

        The overall value is the link-scale mean of the combinations, with equal weights.
        """
        medians = {}
        for name, design in self.designs.items():
            inverse = self.model.declared[name].link.inverse
            coefficients = population[..., self.get_column_indices(name)]
            rows = list(design.reference_grid.values()) or np.eye(len(design.columns))[:1]
            medians[name] = inverse(coefficients @ np.mean(rows, axis=0))
            for label, row in design.reference_grid.items():
                medians[f"{name}[{label}]"] = inverse(coefficients @ row)
        return medians
