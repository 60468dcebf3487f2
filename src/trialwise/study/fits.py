"""A study's fits, cached on disk by a key of their data, model, options and versions."""

import json
import re
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import trialwise as tw
from trialwise.comparison.criteria import select_criteria
from trialwise.core.errors import TrialwiseError, require_one_of
from trialwise.data.trials import Trials
from trialwise.inference.archive import require_fit_directory
from trialwise.inference.design.formulas import extend_adjustment, list_formula_columns
from trialwise.inference.fitting import split_trials, validate_fit_request
from trialwise.inference.likelihood import restore_history
from trialwise.inference.mcmc.runner import Sampling
from trialwise.inference.refitting import drop_parameter_options
from trialwise.inference.results import Fit
from trialwise.modeling.model import Model
from trialwise.models import MODELS, get_model
from trialwise.storage.access import remove_file, write_atomically
from trialwise.storage.checkpoints import compute_cache_key
from trialwise.storage.listing import find_paths
from trialwise.storage.writers import create_file_stems
from trialwise.study.inputs import Study
from trialwise.study.provenance import get_library_versions
from trialwise.study.schema import Models, PerPerson
from trialwise.tasks.lookup import get_task
from trialwise.validation.sensitivity.asymmetry import RATES
from trialwise.validation.study_generators import compute_model_digest, compute_task_digest

_KEY_FILE = "key.json"


@dataclass
class Fits:
    """A subset is the trials with one value of the column `each`, or all trials, named ""."""

    study: Study
    seconds: float = 0.0
    _cache: dict[str, Any] = field(default_factory=dict)

    @property
    def settings(self) -> Models:
        if self.study.file.models is None:
            raise TrialwiseError("This part requires a [models] table with the key names.")
        return self.study.file.models

    @cached_property
    def models(self) -> dict[str, Model]:
        settings = self.settings
        loaded = [get_model(self.study.resolve_name(name)) for name in settings.names]
        for name in (*settings.fix, *settings.free):
            require_one_of("parameter", name, {n for model in loaded for n in model.declared})
        overrides = dict.fromkeys(settings.free) | settings.fix
        models = {
            m.name: m.for_fitting().fix(**{n: x for n, x in overrides.items() if n in m.declared})
            for m in loaded
        }
        if len(models) < len(loaded):
            raise TrialwiseError("names has duplicates. Each model needs a unique name.")
        return models

    @property
    def estimated_parameters(self) -> set[str]:
        """The parameters that any of the models estimates."""
        return {name for model in self.models.values() for name in model.estimated}

    @cached_property
    def subsets(self) -> dict[str, Trials]:
        trials, each = self.study.trials, self.settings.each
        return split_trials(trials, each) if each else {"": trials}

    def describe_subset(self, subset: str) -> str:
        """The label of `subset` in report sentences."""
        if not subset:
            return ""
        is_condition = str(self.settings.each).casefold() == "condition"
        return f"{subset} trials" if is_condition else f"{self.settings.each} {subset}"

    @property
    def criteria(self) -> list[str]:
        """The first criterion selects the model."""
        criteria = select_criteria([self.settings.method], self.settings.criteria)
        return criteria if self.settings.criteria else criteria[:1]

    def get_options(self, model: Model) -> dict[str, Any]:
        """The fit options for `model`, without settings for parameters that it lacks.

        Predictors of those parameters still adjust `model`, so all candidates share them.
        """
        study, settings = self.study, self.settings
        absent_parameters, formulas = self.estimated_parameters - model.estimated.keys(), []
        nuisance_predictors = []
        for text in (clause for formula in settings.formula for clause in formula.split(";")):
            left, tilde, right = text.rpartition("~")
            names = re.findall(r"[^\s,+.]+", left)
            if (retained := [name for name in names if name not in absent_parameters]) or not names:
                formulas.append(f"{' + '.join(retained)} {tilde}{right}".strip())
            else:
                nuisance_predictors.append(right)
        adjust = extend_adjustment(settings.adjust, nuisance_predictors)
        all_formulas = [*formulas, adjust] if isinstance(adjust, str) else formulas
        is_split_by_group = (
            settings.each and study.trials.locate_column(settings.each)[1] == study.group
        )
        by = None if settings.formula or is_split_by_group else study.group
        is_grouped = by or any(study.has_group(list_formula_columns(text)) for text in all_formulas)
        options = settings.get_keywords("priors", "correlated", "chains", "draws", "max_iterations")
        return drop_parameter_options(options, absent_parameters) | {
            "method": settings.method,
            "by": by,
            "formula": formulas,
            "adjust": adjust,
            "reference": [f"{study.group}={study.reference}"] if is_grouped else [],
        }

    def validate(self) -> None:
        settings = self.settings
        for directory in sorted(find_paths(self.study.results_directory, "fits/*/")):
            require_fit_directory(directory)
        Sampling(**settings.get_keywords("chains", "draws", "max_iterations"))
        _ = self.criteria
        for name in settings.focus or ():
            require_one_of("parameter", name, sorted(self.estimated_parameters))
        for subset in settings.use if isinstance(settings.use, dict) else ():
            require_one_of(settings.each or "part", subset, filter(None, self.subsets))
        for subset, trials in self.subsets.items():
            self.get_configured_model(subset)
            for model in self.models.values():
                validate_fit_request(trials, model, **self.get_options(model))

    def compute_code_digests(self, part_name: str) -> list[str]:
        """Digests of what user models and tasks compute, so that an edited helper is detected."""
        study, part_settings = self.study, getattr(self.study.file, part_name)
        models = list(self.models.values())
        if perseveration_model := getattr(part_settings, "perseveration", None):
            models.append(get_model(study.resolve_name(perseveration_model)))
        tasks = (
            [get_task(study.resolve_name(part_settings.task))]
            if getattr(part_settings, "task", None)
            else []
        )
        descriptions = [str([m.summary, *(p.meaning for p in m.declared.values())]) for m in models]
        return [
            *(compute_model_digest(m, study.trials) for m in models),
            *descriptions,
            *map(compute_task_digest, tasks),
        ]

    def get_configured_model(self, subset: str) -> str | None:
        use = self.settings.use
        name = use.get(subset) if isinstance(use, dict) else use
        if name is None:
            return next(iter(self.models)) if len(self.models) == 1 else None
        require_one_of("model among the names", name := name.rpartition(":")[2], self.models)
        return name

    def fit_candidate(self, subset: str, name: str) -> Fit:
        """Bayes factors are slow, so they are computed only for the selected model."""
        if name == self.get_configured_model(subset):
            return self.fit_selected(subset)
        return self._fit_hierarchical(subset, name, bayes_factors=False)

    def compare_models(self, subset: str) -> "tw.Comparison":
        if (key := f"comparison of {subset}") not in self._cache:
            candidates = {name: self.fit_candidate(subset, name) for name in self.models}
            self._cache[key] = tw.compare(
                candidates,
                by=[self.study.group] if self.study.group else [],
                criteria=self.criteria,
                seed=self.study.file.seed,
                **self.study.execution_options,
            )
        comparison: tw.Comparison = self._cache[key]
        return comparison

    def select_model(self, subset: str) -> str:
        return self.get_configured_model(subset) or str(
            self.compare_models(subset).table["model"].iloc[0]
        )

    def fit_selected(self, subset: str) -> Fit:
        name = self.select_model(subset)
        options = self.get_options(self.models[name])
        if (
            not self.get_configured_model(subset)
            and not (candidate := self.fit_candidate(subset, name)).converged
        ):
            return candidate  # an unconverged fit gets no Bayes factors
        has_effects = bool(options["by"] or options["formula"]) and options["method"] != "em"
        return self._fit_hierarchical(
            subset, name, bayes_factors=self.settings.bayes_factors and has_effects
        )

    def get_focus_parameters(self, subset: str) -> list[str]:
        """The parameters that are reported regardless of significance."""
        estimated = list(self.models[self.select_model(subset)].estimated)
        left_sides = " ".join(text.rpartition("~")[0] for text in self.settings.formula)
        requested = self.settings.focus
        if requested is None:
            requested = re.findall(r"\w+", left_sides) or ["w"]
        return [name for name in dict.fromkeys(requested) if name in estimated]

    def get_per_person_options(self, model: Model) -> dict[str, Any]:
        settings = self.study.file.per_person or PerPerson()
        absent_parameters = self.estimated_parameters - model.estimated.keys()
        return drop_parameter_options(
            settings.get_keywords("method", "priors", "bounds", "starts"), absent_parameters
        )

    def fit_per_person(self, subset: str) -> Fit:
        """Non-hierarchical, so that classical tests on the estimates are valid."""
        name = self.select_model(subset)
        return self._load_or_fit(
            subset, name, "per-person", self.get_per_person_options(self.models[name])
        )

    def get_perseveration_model(self, subset: str) -> Model | None:
        """The counterpart with perseveration of a reported model that has two rates and none."""
        model = self.models[self.select_model(subset)]
        if model.rule is not MODELS["rl2"].rule or model.estimated.keys().isdisjoint(RATES):
            return None
        return MODELS["rl4"].fix(**{name: model.fixed.get(name) for name in model.declared})

    def fit_with_perseveration(self, subset: str, *, per_person: bool = False) -> Fit | None:
        """The reported fit or the per-person one, repeated with `get_perseveration_model`."""
        if (model := self.get_perseveration_model(subset)) is None:
            return None
        name = self.select_model(subset)
        if per_person:
            options = self.get_per_person_options(self.models[name])
        else:
            options = self.get_options(self.models[name]) | {"bayes_factors": False}
        return self._load_or_fit(
            subset, name, "per-person-" * per_person + "perseveration", options, model
        )

    def fit_pooled(self, subset: str) -> Fit:
        options = {"method": "pooled", "by": self.study.group}
        return self._load_or_fit(subset, self.select_model(subset), "pooled", options)

    def fit_placeholder(self, subset: str) -> Fit:
        """A cheap pooled fit, to validate downstream joins before the real fit runs."""
        model = self.models[self.get_configured_model(subset) or next(iter(self.models))]
        return self._label_fit(
            tw.fit(self.subsets[subset], model, method="pooled", starts=1), subset
        )

    def _fit_hierarchical(self, subset: str, name: str, *, bayes_factors: bool) -> Fit:
        options = self.get_options(self.models[name]) | {"bayes_factors": bayes_factors}
        return self._load_or_fit(subset, name, "with-bayes-factors" * bayes_factors, options)

    def _label_fit(self, fit: Fit, subset: str) -> Fit:
        if subset:
            column = self.study.trials.locate_column(str(self.settings.each))[1]
            fit.settings["part"] = {"column": column, "value": subset}
        return fit

    def _load_or_fit(
        self,
        subset: str,
        name: str,
        variant: str,
        options: dict[str, Any],
        model: Model | None = None,
    ) -> Fit:
        study, model, trials = self.study, model or self.models[name], self.subsets[subset]
        stems = (
            create_file_stems(self.models)[name],
            create_file_stems(self.subsets)[subset],
            variant,
        )
        directory = study.results_directory / "fits" / "-".join(filter(None, stems))
        if directory.name in self._cache:
            cached: Fit = self._cache[directory.name]
            return cached
        options = options | {"seed": study.file.seed}
        dependencies = [self.settings.each, subset, options]
        key = compute_cache_key(
            get_library_versions(),
            study.compute_digest(dependencies),
            compute_model_digest(model, trials),
            dependencies,
        )
        fit = None
        with suppress(OSError, ValueError):  # a missing or corrupt cache is refitted
            if json.loads((directory / _KEY_FILE).read_text()) == key:
                # An archive keeps only the columns that the fit used.
                fit = replace(tw.load(directory, model), trials=restore_history(model, trials))
        if fit is None:
            require_fit_directory(directory)
            suffix = f" to {self.describe_subset(subset)}" * bool(subset)
            activity = f"Fitting {name}{suffix}" + f" ({variant.replace('-', ' ')})" * bool(variant)
            start = time.perf_counter()
            fit = tw.fit(
                trials,
                model,
                workers=study.workers,
                progress=lambda _, fraction: study.progress(activity, fraction),
                **options,
            )
            self.seconds += time.perf_counter() - start
            remove_file(directory / _KEY_FILE)
            self._label_fit(fit, subset).save(directory)
            write_atomically(directory / _KEY_FILE, json.dumps(key).encode())
        self._cache[directory.name] = fit
        return fit
