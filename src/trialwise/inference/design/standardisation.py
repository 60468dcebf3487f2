"""The SD that standardises each effect, and the prior under which the effect is tested."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trialwise.core.arrays import Bools, Floats, Ints
from trialwise.inference.design.contrasts import Contrast
from trialwise.inference.design.effect_priors import EffectPrior, find_effect_prior
from trialwise.inference.design.matrices import WITHIN_SUFFIX, ColumnFactor, Design
from trialwise.inference.design.plan import Plan, format_coefficient_name
from trialwise.inference.design.variables import Variable
from trialwise.inference.hierarchical_prior import HierarchicalPrior

Column = Sequence[ColumnFactor]


@dataclass(frozen=True)
class EffectScale:
    """The root of a weighted sum of the population covariances among one parameter's cells."""

    hierarchical_prior: HierarchicalPrior
    cells: list[int]  # indices among a participant's values
    weights: Floats  # [population, G, cell, cell]

    def evaluate(self, populations: Sequence[Floats]) -> Floats:
        """From [..., M] for each population to [...]."""
        prior, variance = self.hierarchical_prior, np.zeros(populations[0].shape[:-1])
        for index in np.flatnonzero(self.weights.any(axis=(1, 2, 3))).tolist():
            sds = populations[index][..., prior.sds][..., prior.sd_index[:, self.cells]]
            products = np.einsum("...gd,gde,...ge->...de", sds, self.weights[index], sds)
            if len(self.cells) > 1:
                products *= prior.compute_correlations(populations[index], self.cells)
            variance += products.sum(axis=(-1, -2))
        return np.sqrt(variance)


def select_effect_prior(plan: Plan, contrast: Contrast) -> EffectPrior:
    """A link-scale prior that the user has set for one of its coefficients is kept."""
    columns = _get_columns(plan, contrast)
    priors = [
        find_effect_prior(
            plan.priors, contrast.parameter, format_coefficient_name(contrast.parameter, c)
        )
        for c in columns
    ]
    if not columns[0] or all(prior.is_standardised for prior in priors):
        return priors[-1]
    return EffectPrior(*contrast.compute_prior(plan), is_standardised=False)


def build_effect_scale(plan: Plan, contrast: Contrast) -> EffectScale:
    """The root mean square of the compared groups' SDs, or of their SDs of paired differences.

    Groups count equally whatever their sizes, so `by` and a formula give the same scale.
    """
    prior, design = plan.hierarchical_prior, plan.designs[contrast.parameter]
    columns = _get_columns(plan, contrast)
    names = _get_names(columns[0])
    compared = _list_compared_levels(columns, design)
    # With an interaction, this is a simple effect at the other factors' reference levels.
    references = {
        part.variable.name: part.variable
        for column in design.columns
        if names < _get_names(column)
        for part in column
        if part.level and part.variable.name not in names
    }
    selected, strata = design.observed.copy(), np.zeros(len(prior.group), np.int64)
    for variable, levels in compared:
        codes = _get_level_codes(plan, variable)
        selected &= np.isin(codes, levels)[:, None]
        strata = strata * len(variable.levels) + codes
    for variable in references.values():
        at_reference = selected & _is_at_reference(plan, design, variable)
        selected = at_reference if at_reference.any() else selected

    cells = plan.value_indices[contrast.parameter]
    variances, precisions = _compute_within_participant_weights(design, contrast, plan, selected)
    if not precisions.any():
        precisions = selected.sum(axis=1, dtype=float)
        variances = selected[..., None] * np.eye(len(cells)) / precisions.clip(1)[:, None, None]
    weights = np.zeros((len(plan.members), len(prior.sd_index), len(cells), len(cells)))
    stratum_count = 0
    for index, members in enumerate(plan.members.values()):
        included = members & (precisions > 0) & contrast.weights[index].any()
        for stratum in np.unique(strata[included]):
            rows = included & (strata == stratum)
            relative_precisions = precisions[rows, None, None] / precisions[rows].sum()
            np.add.at(weights[index], prior.group[rows], relative_precisions * variances[rows])
            stratum_count += 1
    return EffectScale(prior, cells, weights / stratum_count)


def is_within_participant(part: ColumnFactor, design: Design) -> bool:
    name = part.variable.name
    return name.endswith(WITHIN_SUFFIX) or any(name == variable.name for variable in design.within)


def _get_columns(plan: Plan, contrast: Contrast) -> list[Column]:
    return [plan.columns[k][1] for k in np.flatnonzero(contrast.weights.any(axis=0))]


def _get_names(column: Column) -> set[str]:
    return {part.variable.name for part in column}


def _get_level_codes(plan: Plan, variable: Variable) -> Ints:
    """A between-participant factor's level for each participant, or 0 for one without trials."""
    codes = np.zeros(len(plan.trials.participants), np.int64)
    codes[plan.variables.participant_index] = variable.values
    return codes


def _list_compared_levels(
    columns: Sequence[Column], design: Design
) -> list[tuple[Variable, list[int]]]:
    """Each between-participant factor of a contrast, with the codes of the compared levels."""
    compared = []
    for parts in zip(*columns, strict=True):
        if parts[0].level and not is_within_participant(parts[0], design):
            codes = [part.variable.levels.index(part.level) for part in parts]
            uses_reference = len(parts) == 1 and parts[0].is_contrast
            compared.append((parts[0].variable, codes + [0] * uses_reference))
    return compared


def _is_at_reference(plan: Plan, design: Design, variable: Variable) -> Bools:
    """[participant, cell], or an array that broadcasts to it."""
    if not is_within_participant(ColumnFactor(variable), design):
        is_reference: Bools = _get_level_codes(plan, variable)[:, None] == 0
        return is_reference
    other_levels = [
        any(p.variable.name == variable.name and p.level != variable.levels[0] for p in column)
        for column in design.columns
    ]
    return ~design.matrix[..., other_levels].any(axis=-1)


def _compute_within_participant_weights(
    design: Design, contrast: Contrast, plan: Plan, selected: Bools
) -> tuple[Floats, Floats]:
    """The outer product of the cell weights for each participant's effect, and its precision.

    The cell weights are those of least squares: (-1, 1) for two levels. The precision is 0 for a
    between-participant effect, and for a participant whose cells do not identify the effect.
    """
    coefficients = contrast.weights[np.flatnonzero(contrast.weights.any(axis=1))[0]]
    coefficients = coefficients[plan.get_column_indices(contrast.parameter)]
    keys = [
        frozenset((p.variable.name, p.level) for p in column if is_within_participant(p, design))
        for column in design.columns
    ]
    names = {name for name, _ in keys[np.flatnonzero(coefficients)[0]]}
    if not names:
        return np.zeros(0), np.zeros(len(selected))
    # Omit other within-participant terms: in one participant's crossover, order is confounded.
    terms = {key: {name for name, _ in key} for key in keys}
    basis = [key for key, candidate in terms.items() if candidate <= names or names <= candidate]
    regressors = np.zeros((*selected.shape, len(basis)))
    for index, key in enumerate(basis):
        matching = [k for k, candidate in enumerate(keys) if candidate == key]
        order = min(len(design.columns[k]) for k in matching)
        lowest = [k for k in matching if len(design.columns[k]) == order]
        regressors[..., index] = design.matrix[..., lowest].sum(axis=-1) * design.observed
    target = np.array(
        [coefficients[[candidate == key for candidate in keys]].sum() for key in basis]
    )
    cell_weights = target @ np.linalg.pinv(regressors, rtol=1e-8)
    residuals = np.einsum("nc,ncb->nb", cell_weights, regressors) - target
    is_identified = (np.abs(residuals).max(axis=1) < 1e-6) & selected.any(axis=1)
    precisions = is_identified / np.square(cell_weights).sum(axis=1).clip(1e-300)
    return cell_weights[:, :, None] * cell_weights[:, None, :], precisions
