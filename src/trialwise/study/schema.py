"""The schema and parser of the study file."""

from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from trialwise.core.errors import TrialwiseError
from trialwise.data.options import ReadingSettings
from trialwise.data.toml_schema import Table, parse_versioned_toml, read_text, validate_schema
from trialwise.options.behaviour import (
    ExclusionOptions,
    HistoryOptions,
    MatchingOptions,
    StayOptions,
)
from trialwise.options.execution import SeedOptions
from trialwise.options.first_level import DesignOptions, EventOptions, FirstLevelOptions
from trialwise.options.fitting import FitOptions, ModelOptions, SymptomOptions
from trialwise.options.preprocessing import MorphometryOptions, PreprocessingOptions
from trialwise.options.second_level import RegionOptions, SampleOptions, VoxelwiseOptions
from trialwise.options.validation import PredictiveOptions, RecoveryOptions
from trialwise.tasks.reading import BUILT_IN_CONSTANTS

FORMAT_VERSION = 1

Names = Annotated[list[str], BeforeValidator(lambda x: x if isinstance(x, list) else [x])]
NonEmptyNames = Annotated[Names, Field(min_length=1)]
Selection = dict[str, Names]
Pairs = dict[str, str]


class Data(Table):
    """Also accepts the settings of `read_trials`."""

    model_config = ConfigDict(extra="allow")

    trials: str
    participants: str | None = None
    mapping: str | None = None
    select: Selection = {}
    group: str | Literal[False] | None = None
    reference: str | None = None
    truth: str | None = None

    @classmethod
    def list_keys(cls) -> Iterable[str]:
        return [
            *cls.model_fields,
            *(field.name for field in fields(ReadingSettings)),
            *BUILT_IN_CONSTANTS,
        ]


class Exclusions(Table, models=[ExclusionOptions]):
    max_missed: float = ExclusionOptions.max_missed
    max_one_option: int = ExclusionOptions.max_one_option
    one_option: bool | None = None
    others: Pairs = {}


class Demographics(Table):
    columns: NonEmptyNames


class Matching(Table, models=[MatchingOptions]):
    ratio: int = MatchingOptions.ratio
    exact: Names = [MatchingOptions.exact]
    nearest: Names = [MatchingOptions.nearest]
    reuse: bool = MatchingOptions.reuse


class Behaviour(Table, models=[StayOptions, HistoryOptions]):
    covariates: Names = []
    lags: Annotated[list[int], Field(min_length=1)] = [HistoryOptions.lags]
    random: str = StayOptions.random
    correct: bool = StayOptions.correct

    @model_validator(mode="before")
    @classmethod
    def _wrap_scalar_lag(cls, data: Any) -> Any:
        is_scalar = isinstance(data, dict) and isinstance(data.get("lags"), int)
        return data | {"lags": [data["lags"]]} if is_scalar else data


class Models(Table, models=[FitOptions, ModelOptions]):
    names: NonEmptyNames
    each: str | None = None
    use: str | Pairs | None = None
    focus: Names | None = None
    formula: Names = []
    method: Literal["mcmc", "vi", "em"] = "mcmc"
    criteria: NonEmptyNames | None = None
    fix: dict[str, float] = {}
    free: Names = []
    priors: Pairs = {}
    adjust: bool = FitOptions.adjust
    correlated: bool | Names = FitOptions.correlated
    bayes_factors: bool = FitOptions.bayes_factors
    chains: int | None = None
    draws: int | None = None
    max_iterations: int | None = None


class Subgroups(Table):
    select: Selection = {}
    by: str | None = None
    reference: str | None = None
    covariates: Names = []


class PerPerson(Table, models=[FitOptions, SymptomOptions]):
    method: Literal["map", "mle"] = "map"
    scale: str = SymptomOptions.scale
    priors: Pairs = {}
    bounds: dict[str, tuple[float, float]] = {}
    starts: int = FitOptions.starts
    covariates: Names = []
    pooled: bool = False
    tests: list[Subgroups] = []


class Symptoms(Table, models=[SymptomOptions]):
    columns: NonEmptyNames
    covariates: Names = []
    across_groups: bool = False
    hierarchical: bool = SymptomOptions.hierarchical


class Robustness(Table):
    priors: bool = True
    asymmetry: bool = True
    perseveration: str | None = None


class Recovery(Table, models=[RecoveryOptions]):
    runs: int = 20  # fewer than the library's default, so that a report is quick
    compare: bool = True
    task: str | None = None


class Predictive(Table, models=[PredictiveOptions]):
    runs: int = PredictiveOptions.runs
    each: str | Literal[False] | None = None
    statistics: Names = []
    task: str | None = None


class Preprocessing(Table, models=[PreprocessingOptions]):
    scans: NonEmptyNames
    t1: NonEmptyNames | None = None
    smoothing: float = PreprocessingOptions.smoothing
    resolution: float = PreprocessingOptions.resolution
    tr: float | None = None
    slice_order: str | None = None
    task: str | None = None
    entities: Pairs = {}


class MapTest(Table, models=[RegionOptions, VoxelwiseOptions]):
    title: str | None = None
    select: Selection = {}
    formula: str | None = None
    reference: str | None = None
    tail: str | None = None
    regions: dict[str, Any] | Names | None = None
    hemispheres: str = RegionOptions.hemispheres
    truth: dict[str, float | dict[str, float]] = {}


class Maps(Table, models=[VoxelwiseOptions, SampleOptions]):
    atlas: Names = []
    correction: str = VoxelwiseOptions.correction
    forming_p: float = VoxelwiseOptions.forming_p
    permutations: int = VoxelwiseOptions.permutations
    radius: float = SampleOptions.radius


class FmriTest(MapTest, models=[SampleOptions]):
    contrast: str
    design: str | None = None
    subgroup: str | None = None
    adjust: bool = SampleOptions.adjust
    equal_variances: bool = SampleOptions.equal_variances


class Fmri(Maps, models=[FirstLevelOptions, EventOptions, DesignOptions]):
    scans: NonEmptyNames | None = None
    events: NonEmptyNames | None = None
    design: str | None = None
    parameters: str = EventOptions.parameters
    contrasts: Pairs | None = None
    smoothing: float | None = None
    high_pass: float | None = None
    noise: str | None = None
    confounds: Names | None = None
    max_motion: float = FirstLevelOptions.max_motion
    tr: float | None = None
    mask: str | None = None
    task: str | None = None
    space: str | None = None
    entities: Pairs | None = None
    columns: Pairs | None = None
    match: Pairs | None = None
    drop_late_events: bool = FirstLevelOptions.drop_late_events
    tests: list[FmriTest] = []


class MorphometryTest(MapTest, models=[SampleOptions]):
    formula: str
    with_and_without: str | None = None
    adjust: bool = SampleOptions.adjust


class Morphometry(Maps, models=[MorphometryOptions]):
    images: NonEmptyNames
    smoothing: float = MorphometryOptions.smoothing
    entities: Pairs = {}
    tests: list[MorphometryTest] = []


class StudyFile(Table, models=[SeedOptions]):
    format: int = FORMAT_VERSION
    title: str = "Study report"
    description: str = ""
    seed: int = SeedOptions.seed
    data: Data
    exclusions: Exclusions | None = None
    demographics: Demographics | None = None
    matching: Matching | None = None
    behaviour: Behaviour | None = None
    models: Models | None = None
    per_person: PerPerson | None = None
    symptoms: Symptoms | None = None
    robustness: Robustness | None = None
    recovery: Recovery | None = None
    predictive: Predictive | None = None
    preprocessing: Preprocessing | None = None
    fmri: Fmri | None = None
    morphometry: Morphometry | None = None


def read_study(path: Path) -> StudyFile:
    if not path.is_file():
        raise TrialwiseError(f"There is no study file {path}. `trialwise init` writes one.")
    return parse_study(read_text(path), path.name)


def parse_study(text: str, name: str) -> StudyFile:
    return validate_schema(StudyFile, parse_versioned_toml(text, name, FORMAT_VERSION), name)
