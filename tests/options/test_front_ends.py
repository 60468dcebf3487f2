"""The library, the commands and the study file agree with the option models."""

import inspect
import math
import re
import subprocess
import sys

import pytest
from pydantic import ValidationError

import trialwise as tw
from trialwise.cli import app
from trialwise.core.option_syntax import format_flag_name
from trialwise.data.toml_schema import Table
from trialwise.inference.mcmc.runner import Sampling
from trialwise.options.first_level import DesignOptions
from trialwise.options.fitting import FitOptions
from trialwise.options.reading import ConstantOptions
from trialwise.study import schema
from trialwise.tasks import KINDS

# By library function: its command, and its study tables.
FRONT_ENDS = {
    "read_trials": ("check", []),
    "fit": ("fit", [schema.Models, schema.PerPerson, schema.StudyFile]),
    "symptom_correlations": ("symptoms", [schema.Symptoms]),
    "preprocess": ("preprocess", [schema.Preprocessing]),
    "morphometry": ("morphometry", [schema.Morphometry]),
    "first_level": ("first-level", [schema.Fmri]),
    "voxelwise": ("voxelwise", [schema.Maps, schema.FmriTest, schema.MorphometryTest]),
    "regions": ("regions", [schema.Maps, schema.FmriTest]),
    "recover": ("recover", [schema.Recovery]),
    "predictive_check": ("predict", [schema.Predictive]),
    "prior_predictive_check": ("predict", []),
    "power": ("power", []),
    "calibrate": ("calibrate", []),
    "exclusions": ("exclusions", [schema.Exclusions]),
    "match_controls": ("match", [schema.Matching]),
    "history_regression": ("history", [schema.Behaviour]),
    "stay_regression": ("stay", [schema.Behaviour]),
}
STUDY_DEFAULTS = {(schema.Recovery, "runs"): 20, (schema.PerPerson, "method"): "map"}
# The library resolves None to the option's default.
DEFERRED_DEFAULTS = {
    ("recover", "participants"),
    *(("first_level", k) for k in DesignOptions.OPTIONS),
}
each_function = pytest.mark.parametrize("name", FRONT_ENDS)


def list_invalid_values(option):
    if isinstance(option.value_type, tuple):
        return ["no-such-choice"]
    low, high = option.limits or (-math.inf, math.inf)
    return [value for value in (low - 1, high + 1) if abs(value) < math.inf]


def list_key_errors(table: type[Table], key, value):
    try:
        table.model_validate({key: value})
    except ValidationError as error:
        return [entry for entry in error.errors() if entry["loc"][0] == key]
    return []


@each_function
def test_signature_has_the_declared_defaults(name):
    function = getattr(tw, name)
    for key, parameter in inspect.signature(function).parameters.items():
        if (option := function.OPTIONS.get(key)) is None or key == "progress":
            continue
        if option.default is None or (name, key) in DEFERRED_DEFAULTS:
            assert parameter.default in (None, (), parameter.empty), key
        else:
            assert parameter.default == option.default, key


@each_function
def test_docstring_names_every_parameter(name):
    function = getattr(tw, name)
    parameters = inspect.signature(function).parameters
    assert [key for key in parameters if not re.search(rf"\b{key}\b", function.__doc__)] == []


@each_function
def test_command_shows_the_declared_options_and_has_no_default_of_its_own(name, cli):
    help_words = cli(FRONT_ENDS[name][0], "--help")[1].split()
    arguments = app[FRONT_ENDS[name][0]].assemble_argument_collection()
    flags = {argument.name: argument for argument in arguments}
    for key, option in getattr(tw, name).OPTIONS.items():
        if option.value_type is not None:
            argument = flags[format_flag_name(keyword := option.flag or key)]
            assert argument.parameter.help == option.format_help(keyword, "command")
            assert argument.field_info.default is None
            assert argument.name in help_words


@each_function
def test_study_tables_have_the_library_defaults_and_ranges(name):
    for table in FRONT_ENDS[name][1]:
        for key, option in getattr(tw, name).OPTIONS.items():
            if (field := table.model_fields.get(key)) is None:
                continue
            expected = STUDY_DEFAULTS.get((table, key), option.default)
            assert field.is_required() or field.default in (expected, [expected], None, [], {}), key
            assert all(list_key_errors(table, key, x) for x in list_invalid_values(option)), key
            assert not any(
                list_key_errors(table, key, x) for x in option.limits or () if x < math.inf
            )


@pytest.mark.parametrize(
    ("name", "key", "value", "message"),
    [
        ("preprocess", "resolution", 7, "resolution must be a number from 1 to 6"),
        ("morphometry", "smoothing", 101, "smoothing must be a number from 0 to 100"),
        ("first_level", "smoothing", 101, "smoothing must be a number from 0 to 100"),
        ("voxelwise", "permutations", 19, "permutations must be a whole number from 20 to"),
        ("regions", "radius", 0, "radius must be a number from 0.1 to 200"),
    ],
)
def test_library_and_command_give_the_same_range_error(name, key, value, message, cli, tmp_path):
    output = {"out": tmp_path / "out"}
    is_required = "out" in inspect.signature(getattr(tw, name)).parameters
    with pytest.raises(tw.TrialwiseError, match=message):
        getattr(tw, name)(tmp_path, **{key: value}, **(output if is_required else {}))
    status, _, errors = cli(
        FRONT_ENDS[name][0], tmp_path, f"--{key}", value, "--out", output["out"]
    )
    assert (status, message in errors) == (1, True)


def test_sampler_and_task_kinds_have_the_declared_defaults():
    assert vars(Sampling()).items() <= {k: x.default for k, x in FitOptions.OPTIONS.items()}.items()
    constants = {k: x.default for kind in KINDS.values() for k, x in kind.constants.items()}
    assert all(constants[key] == x.default for key, x in ConstantOptions.OPTIONS.items())


def test_help_imports_no_heavy_package():
    script = "import sys, trialwise.cli as c; c.run(['fit', '--help']); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], encoding="utf-8").split()
    assert {"numpy", "pandas", "pydantic"}.isdisjoint(modules)
