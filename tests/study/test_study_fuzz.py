"""Any study file either validates or raises TrialwiseError."""

import datetime
import math
import random
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trialwise as tw
from trialwise.data.toml_schema import format_toml_value
from trialwise.study.inputs import Study
from trialwise.study.run import Run
from trialwise.study.schema import StudyFile, parse_study

VALID_TABLES = {
    "data": {"trials": "trials.csv", "participants": "people.csv"},
    "exclusions": {"one_option": False},
    "demographics": {"columns": "age"},
    "matching": {},
    "behaviour": {"random": "intercepts"},
    "models": {"names": "rl1"},
    "per_person": {},
    "symptoms": {"columns": "age"},
    "robustness": {},
    "recovery": {},
    "predictive": {},
    "preprocessing": {"scans": "."},
    "fmri": {"scans": "."},
    "morphometry": {"images": "."},
}
STRINGS = [
    *("", " ", ".", "*", "~", "~nobody/x.csv", "x" * 300, "a\\b", "é研", "`", "(", ":", "[a", "\0"),
    *("age", "gender", "group", "Group", "participant", "trial", "condition", "choice", "ocd"),
    *("s01", "reward", "alpha", "beta", "start", "mu_alpha", "rl3", "hybrid", "em", "mle", "loo"),
    *("alpha ~ group", "~ age", "alpha ~", "normal(0, 1)", "reversal", "two-step", "aal", "voon"),
    *("trials.csv", "people.csv", "x.py:y", "x.nii", "x.nii,x.csv", "x.toml"),
]
SCALARS = [-1, 0, 1, 2, 0.5, 10**30, 1e308, math.inf, math.nan, True, False, datetime.date.min]


def generate_value(rng, depth=2):
    form = rng.choice(["word", "other", *["list", "table"] * bool(depth)])
    if form == "list":
        return [generate_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    if form == "table":
        return {
            rng.choice(STRINGS): generate_value(rng, depth - 1) for _ in range(rng.randrange(3))
        }
    return rng.choice(STRINGS if form == "word" else SCALARS)


def mutate_table(table, valid, rng):
    """Replace the value of one key, usually with a valid type so that later checks run."""
    key = rng.choice(list(table.list_keys()))
    if "tests" in table.list_keys() and rng.random() < 0.5:
        (test,) = table.model_fields["tests"].annotation.__args__
        required = {name: "age" for name, field in test.model_fields.items() if field.is_required()}
        return valid | {"tests": [mutate_table(test, required, rng)]}
    for _ in range(20):
        mutated = valid | {key: generate_value(rng)}
        with suppress(ValueError):
            table.model_validate(mutated)
            break
    return mutated


def format_toml(value):
    if isinstance(value, dict):
        return (
            "{"
            + ", ".join(f"{format_toml_value(k)} = {format_toml(x)}" for k, x in value.items())
            + "}"
        )
    if isinstance(value, list):
        return f"[{', '.join(map(format_toml, value))}]"
    return str(value) if isinstance(value, float | datetime.date) else format_toml_value(value)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("fuzz")
    study = tw.simulate(tw.Reversal(1, 12, ("reward",)), "rl1", 16, seed=1)
    study.save(directory)
    participants = {
        "group": ["control", "ocd"] * 8,
        "gender": list("ffmm") * 4,
        "age": np.arange(16),
    }
    pd.DataFrame(participants, study.parameters.index).to_csv(directory / "people.csv")
    return directory


def validate_table(directory, name, table):
    required = [
        "data",
        *["models"] * (list(VALID_TABLES).index(name) > list(VALID_TABLES).index("models")),
    ]
    study = {key: VALID_TABLES[key] for key in required} | {name: table}
    text = "\n".join(f"{key} = {format_toml(value)}" for key, value in study.items())
    Run(Study(parse_study(text, "study.toml"), directory, directory / "results")).validate()


def get_table_schema(name):
    declared = StudyFile.model_fields[name].annotation
    return getattr(declared, "__args__", [declared])[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", VALID_TABLES)
def test_any_value_validates_or_raises_trialwise_error(directory, name):
    if name not in ("preprocessing", "fmri", "morphometry"):  # there are no images
        validate_table(directory, name, VALID_TABLES[name])
    rng = random.Random(name)
    for _ in range(40 if name in ("data", "models") else 8):
        with suppress(tw.TrialwiseError):
            validate_table(
                directory, name, mutate_table(get_table_schema(name), VALID_TABLES[name], rng)
            )


@settings(max_examples=100)
@given(st.text(), st.sampled_from(list(StudyFile.list_keys())), st.randoms())
def test_any_text_parses_or_raises_trialwise_error(text, key, rng):
    line = f"{key} = {format_toml(generate_value(rng))}\n"
    for content in (text, line, f"{line}[data]\ntrials = 'trials.csv'\n{text}"):
        with suppress(tw.TrialwiseError):
            assert isinstance(parse_study(content, "study.toml"), StudyFile)
