"""For any input, a parser returns a result or raises a TrialwiseError."""

import json
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from scipy.io import savemat

import trialwise as tw
from trialwise.data.summary import summarize_trials
from trialwise.data.toml_schema import format_toml_value
from trialwise.experiment.records import TrialStore
from trialwise.experiment.server import create_app
from trialwise.experiment.settings import read_settings
from trialwise.experiment.site import Site

pytestmark = pytest.mark.filterwarnings(
    "ignore::trialwise.DataWarning", "ignore::trialwise.ConvergenceWarning"
)
BANDIT = """participant,session,trial,condition,choice,outcome,rt,better,stimulus1,stimulus2,step
a,1,1,x,1,0.5,0.6,1,A,B,1
a,1,2,y,,,,2,C,D,2
a,2,1,x,2,-1,1.2,1,B,A,1
b,1,1,x,2,0,0.7,2,A,B,2
"""
TWO_STEP = """participant,block,choice1,transition,choice2,reward,rt1,scored,step
a,1,1,common,2,1,0.5,1,1
a,1,2,rare,,,0.4,1,2
b,2,1,rare,1,0,0.6,0,1
"""
NAMES = st.sampled_from(
    [
        *sorted({*BANDIT.split()[0].split(","), *TWO_STEP.split()[0].split(",")}),
        *["state", "no_feedback", "level2_choice", "Choice", "task", "run", "choice@1", "file", ""],
    ]
)
WORDS = NAMES | st.sampled_from(
    [*"120.*-aAx ", "NA", "1,5", "1.000", "inf", "1e999", "9" * 400, "[1]", "true", "²", "٣", "\0"]
)
SCALARS = WORDS | st.integers(-1, 3) | st.integers() | st.floats() | st.booleans()
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=5,
)


@st.composite
def mutate_text(draw, texts, replacements):
    """One of `texts`, with up to 3 substrings replaced."""
    text = draw(st.sampled_from(texts))
    for _ in range(draw(st.integers(0, 3))):
        start = draw(st.integers(0, len(text)))
        text = (
            text[:start]
            + draw(replacements)
            + text[start + draw(st.sampled_from([0, 1, 4, 999])) :]
        )
    return text


@st.composite
def mutate_records(draw, values):
    """Valid rows, with a few cells or entire columns replaced from `values`."""
    names, *rows = (line.split(",") for line in draw(st.sampled_from([BANDIT, TWO_STEP])).split())
    rows = [dict(zip(names, row, strict=True)) for row in rows[: draw(st.integers(1, 4))]]
    for name, value, count in draw(
        st.lists(st.tuples(NAMES, values, st.integers(1, 4)), max_size=3)
    ):
        rows = [row | {name: value} if k < count else row for k, row in enumerate(rows)]
    return rows


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzzed")


def check_reading(path, **settings):
    """A readable file must get a specific error, not the generic one for a corrupt file."""
    try:
        trials = tw.read_trials(path, **settings)
    except tw.TrialwiseError as error:
        assert "is damaged" not in str(error) or path.suffix != ".csv"  # noqa: PT017
        return
    choices = trials.table[list(trials.kind.choices)].stack().dropna()
    assert choices.isin(range(1, trials.options + 1)).all()
    assert 0 < trials.outcome_scale < np.inf
    assert summarize_trials(trials)


@pytest.mark.slow
@given(
    mutate_text([BANDIT, TWO_STEP], WORDS | st.text(',;\t|"\r\n \ufeff\x85', max_size=3)),
    st.sampled_from(",; \t"),
)
def test_delimited_text(directory, text, separator):
    (path := directory / "trials.csv").write_bytes(text.replace(",", separator).encode())
    check_reading(path)
    with suppress(tw.TrialwiseError):
        tw.read_table(path, path)


@given(mutate_records(VALUES | st.none() | st.just("\ud800")), st.data())
def test_json_records(directory, rows, data):
    text = data.draw(
        mutate_text([json.dumps(rows)], st.text('[]{}",: ', max_size=2)) | st.just(json.dumps(rows))
    )
    (path := directory / "trials.json").write_text(text)
    check_reading(path)


ARRAYS = st.builds(
    lambda shape, kind: np.ones(shape).astype(kind),
    st.lists(st.integers(0, 3), max_size=3).map(tuple),
    st.sampled_from([float, bool, complex, str, object]),
)
FIELDS = NAMES.filter(str.isidentifier)


@given(
    st.dictionaries(
        FIELDS, ARRAYS | st.dictionaries(FIELDS, ARRAYS, min_size=1, max_size=2), max_size=3
    ),
    st.none() | st.integers(0, 500),
)
def test_matlab(directory, variables, length):
    valid = {"participant": "a", "choice": [1, 2, 1], "outcome": [0, 1, 1]}
    savemat(path := directory / "trials.mat", valid | variables)
    path.write_bytes(path.read_bytes()[:length])
    check_reading(path)


LISTS = st.dictionaries(NAMES, WORDS | st.lists(WORDS, max_size=2), max_size=2)
CODES = st.dictionaries(NAMES, st.dictionaries(WORDS, WORDS, max_size=2), max_size=2)
READING_SETTINGS = {
    "columns": st.dictionaries(NAMES, NAMES, max_size=2),
    **dict.fromkeys(["keep", "drop", "no_feedback"], LISTS),
    **dict.fromkeys(["recode", "sides"], CODES),
    **dict.fromkeys(["stage_column", "restart", "carry_over", "missing", "unscored"], WORDS),
    **dict.fromkeys(["options", "outcome_scale", "common_transition", "sheet"], SCALARS),
    "file_name": mutate_text(["{participant}", "{run}/t*{task}"], st.text("{}*/(\\a", max_size=2)),
}


def sample_settings(options):
    entries = (st.tuples(st.just(name), value | VALUES) for name, value in options.items())
    return st.lists(st.one_of(*entries), max_size=3).map(dict)


def format_toml(settings):
    lines = (f"{name} = {format_toml_value(value)}\n" for name, value in settings.items())
    return "".join(lines).replace("NaN", "nan").replace("Infinity", "inf")


@given(st.sampled_from([BANDIT, TWO_STEP]), sample_settings(READING_SETTINGS).map(format_toml))
@example(BANDIT, "options = " + "[" * 5000)
@example(BANDIT, "options = " + "9" * 5000)
def test_mappings(directory, text, mapping):
    (path := directory / "trials.csv").write_text(text)
    (directory / "mapping.toml").write_text(mapping, "utf-8")
    check_reading(path, mapping=directory / "mapping.toml")


FORMULAS = [
    "y ~ x * g + (x | id)",
    "cbind(y, y) ~ scale(x) + I(x^2) + (1 || id) - 1",
    "y ~ (x + factor(g))^2 + (0 + g | id)",
]
FORMULA_TOKENS = st.sampled_from(
    [*"~+-*/:|()^`'\"{}[],.01xyg %\\\n", "id", "log(", "%in%", "99", "C("]
)


@given(
    mutate_text(FORMULAS, FORMULA_TOKENS), mutate_text(["x - 2 * (Intercept) = 0"], FORMULA_TOKENS)
)
@example("y ~ (x + g + id)^99 + (1 | id)", "x")
@example("y ~ x + (x ])", "x")
@example("y ~ x + (1 | id)", "x = 01")
def test_mixed_formulas(formula, hypothesis):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"y": rng.integers(0, 2, 60), "x": rng.normal(size=60)})
    with suppress(tw.TrialwiseError):
        fit = tw.glmm(formula, table.assign(g=["a", "b"] * 30, id=[1, 2, 3] * 20))
        assert np.isfinite(fit.log_likelihood)
        assert not fit.test(hypothesis)["p"].item() > 1


SMALL_VALUES = (
    st.integers(-1, 4)
    | st.floats(0, 1)
    | st.lists(st.integers(0, 3) | st.just("reward"), max_size=3)
)
EXPERIMENT_KEYS = [
    *["format", "seed", "scanner", "practice", "currency", "keys.left", "text.win", "text.quiz"],
    *["text.instructions", "timing.deadline", "timing.scanner_interval", "task.sessions"],
    *["task.conditions", "task.reversal_window", "task.high", "task.low", "task.blocks"],
    *["task.drift", "task.walks", "task.common_transition", "keys", "text"],
]


@given(
    st.sampled_from(["reversal", "two-step"]),
    sample_settings(dict.fromkeys(EXPERIMENT_KEYS, SMALL_VALUES)),
)
def test_accepted_settings_can_be_exported_and_saved(directory, task, changes):
    (path := directory / "experiment.toml").write_text(format_toml(changes), "utf-8")
    try:
        settings = read_settings(task, path, {"task.trials": 4, "schedules": 1})
    except tw.TrialwiseError:
        return
    site = Site(settings)
    assert site.render_files()
    assert site.render_script(1).count(b'"row"') == site.trial_count
    path.write_text(settings.to_toml(), "utf-8")
    assert read_settings(task, path, None).to_toml() == settings.to_toml()


@pytest.fixture(scope="module")
def site():
    return Site(read_settings("two-step", None, {"scanner": True, "schedules": 1}), is_served=True)


@pytest.mark.slow
@given(
    st.dictionaries(
        st.sampled_from(["run", "trial", "quiz_errors", "onset", "stage1_key"]),
        SCALARS | VALUES | st.just("\ud800"),
    ),
    st.data(),
)
def test_experiment_records(tmp_path_factory, site, row, data):
    (record_store := TrialStore(site, tmp_path_factory.mktemp("records"))).prepare_directory()
    client = create_app(record_store, None).test_client()
    sender = {"participant": "a", "token": "0" * 32, "schedule": 1, "identity": site.identity}

    def post(address, **payload):
        return client.post(address, json=sender | payload).status_code

    assert post("/start") == 200
    assert post("/trial", index=0, row={"run": 1} | row) in (200, 400)
    assert post("/trial", index=1, row={"run": 1}) in (200, 400)
    journal = record_store.directory / "progress/sub-a.json"
    text = data.draw(mutate_text([journal.read_text()], st.text('[]{}",:1', max_size=2)))
    journal.write_text(text)
    journal.with_suffix(".behind").touch()
    with suppress(tw.TrialwiseError):
        record_store.prepare_directory()
    assert post("/start") in (200, 409, 503)
    assert journal.read_text() == text
