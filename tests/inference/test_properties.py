"""Property tests over the data, labels and text that a fit accepts."""

import contextlib

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import trialwise as tw
from trialwise.inference.fitting import validate_fit_request
from trialwise.stats.priors import parse_prior

pytestmark = pytest.mark.filterwarnings(
    "ignore::trialwise.DataWarning", "ignore::trialwise.ConvergenceWarning"
)
SEEDS = st.integers(0, 2**31)
SHORT_TASK = tw.Reversal(sessions=1, trials=20, conditions=("reward",))
FAST_OPTIONS = {"chains": 2, "draws": 500, "max_iterations": 20, "workers": 1}


def simulate_ragged_trials(model, seed):
    """Ragged trials with missing responses, and extreme parameters."""
    rng = np.random.default_rng(seed)
    table = tw.simulate(model.task, model, 3, seed=seed).trials.table.drop(columns="scored")
    table.loc[rng.random(len(table)) < 0.1, list(model.kind.recorded_columns)] = np.nan
    linked = rng.normal(0, 4, (3, len(model.parameters)))
    participants = table["participant"].unique()
    values = pd.DataFrame(model.to_natural_scale(linked), participants, list(model.parameters))
    return table[: len(table) - rng.integers(10)], values


def reverse_options(table, options):
    """In the two-step task the states are reversed too, which keeps transitions common."""
    table = table.drop(columns=table.filter(regex=r"^(p|reward)\d+$|^common$").columns)
    codes = table.columns.intersection(["choice", "choice1", "state", "choice2", "side1", "better"])
    table[codes] = options + 1 - table[codes]
    pairs = [(k, options + 1 - k) for k in range(1, options + 1)]
    return table.rename(
        columns={
            f"{n}{a}": f"{n}{b}" for n in ("outcome", "stimulus", "magnitude") for a, b in pairs
        }
    )


@pytest.mark.slow
@pytest.mark.parametrize("model", tw.MODELS.values(), ids=tw.MODELS)
@settings(max_examples=3)
@given(seed=SEEDS)
def test_likelihoods_are_finite_and_unchanged_by_relabelling(model, seed):
    table, values = simulate_ragged_trials(model, seed)
    trials = tw.read_trials(table)
    expected = tw.log_likelihood(trials, model, values)
    assert ((expected > -np.inf) & (expected < 0)).all()
    assert np.isfinite(tw.gradient(trials, model, values)).all(axis=None)

    ids = dict(zip(values.index, ["zoë", "007", "A 1"], strict=True))
    is_symmetric = model.kind.name != "discounting"  # its option 2 is always the later amount
    other = reverse_options(table, trials.options) if is_symmetric else table
    other = other.assign(participant=table["participant"].map(ids))
    if "condition" in other:
        other["condition"] = other["condition"].map(lambda x: x if x == "neutral" else x[::-1])
    other = other.sort_values("participant", key=lambda x: x.astype(str), kind="stable")
    actual = tw.log_likelihood(
        tw.read_trials(
            other, unscored="neutral" if "neutral" in set(other.get("condition", ())) else None
        ),
        model,
        values.rename(ids),
    )
    assert_allclose(actual, expected, rtol=1e-9)


@pytest.fixture(scope="module")
def table():
    return tw.simulate(SHORT_TASK, "rl1", 6, seed=1).trials.table.drop(columns="scored")


def attach_participants(table, ids=None, **columns):
    original_ids = table["participant"].unique()
    ids = original_ids if ids is None else ids
    relabelled = table.assign(
        participant=table["participant"].map(dict(zip(original_ids, ids, strict=True)))
    )
    return tw.read_trials(relabelled, pd.DataFrame({"participant": ids} | columns))


LABELS = st.from_regex(r"x[é日/,;'\"=\[\]. a0]{0,5}y", fullmatch=True)


@pytest.mark.slow
@settings(max_examples=8)
@given(
    ids=st.lists(LABELS, min_size=6, max_size=6, unique_by=lambda x: "".join(x.split())),
    method=st.sampled_from(["mcmc", "em", "map", "pooled"]),
)
def test_any_fit_round_trips(table, tmp_path_factory, ids, method):
    trials = attach_participants(table, ids, group=[ids[0], f"not {ids[1]}"] * 3)
    fit = tw.fit(trials, "rl1", by="group", method=method, **FAST_OPTIONS)
    fit.save(directory := tmp_path_factory.mktemp("größe"))
    loaded = tw.load(directory)
    for name in ("population", "effects", "participants", "signals"):
        assert_frame_equal(
            getattr(loaded, name), getattr(fit, name), check_exact=True, check_column_type=False
        )
    xr.testing.assert_identical(loaded.posterior, fit.posterior)
    assert (loaded.verdict(), loaded.format_heading()) == (fit.verdict(), fit.format_heading())


def test_a_truncated_fit_file_is_rejected(table, tmp_path):
    tw.fit(tw.read_trials(table), "rl1", method="mle").save(tmp_path)
    content = (file := tmp_path / "estimates.nc").read_bytes()
    for length in (0, 7, 100, len(content) // 2, len(content) - 1):
        file.write_bytes(content[:length])
        with pytest.raises(tw.TrialwiseError, match="is damaged"):
            tw.load(tmp_path)


def generate_token_strings(*tokens):
    return st.lists(st.sampled_from(tokens), max_size=9).map("".join)


OPERATORS = (*"~+*:/|()^-.;,`01 ", "**", "||", "%in%", "{", "}", "[", "'", "\\", "é")
NAMES = ("alpha", "age", "group", "trial", "participant", "log(", "I(", "factor(", "C(", "^2")


@pytest.mark.slow
@settings(max_examples=200)
@given(
    text=generate_token_strings(*OPERATORS, *NAMES, *NAMES, " + ", " + "),
    start=st.sampled_from(["", "alpha ~ age"]),
)
def test_any_formula_is_parsed_or_rejected(table, text, start):
    trials = attach_participants(table, group=["a", "b"] * 3, age=[20, 31, 45, 28, 52, 37])
    with contextlib.suppress(tw.TrialwiseError):
        validate_fit_request(trials, tw.MODELS["rl1"], formula=start + text)


NUMBERS = ("0", "1", "2.5", "-3", "1e-320", "1e308", "nan", "inf", "")


@pytest.mark.slow
@settings(max_examples=300)
@given(
    family=st.sampled_from(["normal", "half-normal", "lognormal", "gamma", "beta", "uniform", "x"]),
    text=generate_token_strings(*NUMBERS, "(", ")", ",", "=", " ")
    | st.tuples(*map(st.sampled_from, (NUMBERS, ("", "rate=", "scale="), NUMBERS))).map(
        lambda parts: "({}, {}{})".format(*parts)
    ),
)
def test_any_prior_has_a_finite_density_or_is_rejected(family, text):
    try:
        prior = parse_prior("alpha", family + text)
    except tw.TrialwiseError:
        return
    assert np.isfinite(prior.log_density(np.array([0.5]))).all()


DEGENERATE_CASES = {
    "one participant": lambda t: t[t["participant"] == "s1"],
    "one trial": lambda t: t[:1],
    "no outcome differs": lambda t: t.assign(outcome=1),
    "no choice differs": lambda t: t.assign(choice=1),
    "one participant always misses": lambda t: t.assign(
        **{name: t[name].where(t["participant"] != "s1") for name in ("choice", "outcome")}
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("method", ["mcmc", "em", "map", "mle"])
@pytest.mark.parametrize("transform", DEGENERATE_CASES.values(), ids=DEGENERATE_CASES)
def test_degenerate_data_give_finite_estimates_for_scored_participants(table, transform, method):
    trials = tw.read_trials(
        transform(table[["participant", "trial", "choice", "outcome"]]), options=2
    )
    participants = tw.fit(trials, "rl1", method=method, **FAST_OPTIONS).participants.query(
        "trials_scored > 0"
    )
    assert np.isfinite(participants[["alpha", "beta", "log_likelihood"]]).all(axis=None)


def test_one_trial_leaves_the_prior():
    """A first choice is at chance whatever the parameters."""
    single_trial = pd.DataFrame({"participant": ["a"], "trial": [1], "choice": [1], "outcome": [1]})
    fit = tw.fit(tw.read_trials(single_trial, options=2), "rl1")
    actual = fit.population.set_index("name").loc[["mu_alpha", "mu_beta", "sigma_alpha"]]
    assert_allclose(actual["sd"], [3, 1, np.sqrt(1 - 2 / np.pi)], rtol=0.1)
    assert "mostly the prior" in fit.verdict()


def test_em_reports_a_diverging_sd():
    task = tw.Reversal(sessions=1, conditions=("reward",))
    fit = tw.fit(
        tw.simulate(task, "rl3", 1, seed=1).trials, tw.MODELS["rl1"].fix(start=0), method="em"
    )
    assert "sigma_beta ran to EM's limit" in fit.verdict()
    assert np.isfinite(fit.participants["beta"]).all()


def test_coded_sites_are_a_factor_in_a_formula(table):
    fit = tw.fit(
        attach_participants(table, site=[1, 2, 3] * 2),
        "rl1",
        formula="alpha ~ site",
        **FAST_OPTIONS,
    )
    assert list(fit.effects["contrast"]) == ["2 - 1", "3 - 1", "3 - 2"]


def test_a_glob_works_in_a_directory_with_brackets(table, tmp_path):
    (directory := tmp_path / "study [2]").mkdir()
    table.to_csv(directory / "all.csv", index=False)
    assert len(tw.read_trials(directory / "*.csv")) == len(table)
