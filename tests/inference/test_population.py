"""Formulas, within-participant effects, correlations and priors."""

import numpy as np
import pandas as pd
import pytest
from gaussian import compute_two_group_posterior, create_measurement_trials, normal
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy.special import expit, log_expit, softmax
from scipy.stats import beta as beta_distribution

import trialwise as tw
from trialwise.compiler.instructions import DOUBLE
from trialwise.inference.design.plan import Plan, Request
from trialwise.inference.estimators.mcmc import build_noncentered_posteriors

FAST_OPTIONS = {"draws": 250, "bayes_factors": False}


@pytest.fixture(scope="module")
def study():
    return tw.simulate(tw.Reversal(conditions=("reward", "avoidance")), "rl3", 18, seed=1)


@pytest.fixture(scope="module")
def participants(study):
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "participant": study.parameters.index,
            "group": ["ocd", "control", "pg"] * 6,
            "age": rng.normal(35, 9, 18).round(1),
            "site": 1,
        }
    )


@pytest.fixture(scope="module")
def trials(study, participants):
    return tw.read_trials(study.trials.table, participants)


def test_groups_and_a_covariate_match_quadrature():
    rng, is_patient = np.random.default_rng(1), np.arange(30) < 10
    age = rng.normal(40, 8, 30) + 8 * is_patient
    z = (age - age.mean()) / age.std(ddof=1)
    x = 0.5 * is_patient + 0.4 * z + np.where(is_patient, 1.3, 0.6) * rng.standard_normal(30)
    group = np.where(is_patient, "case", "control")
    fit = tw.fit(
        create_measurement_trials(x, 0.5, group=group, age=age), normal, formula="a ~ group + age"
    )

    weight, means, covariances = compute_two_group_posterior(
        x, 0.5, np.c_[np.ones(30), is_patient, z], [3, 1, 1], is_patient
    )
    mean = softmax(weight) @ means
    sd = np.sqrt(softmax(weight) @ (np.einsum("gkk->gk", covariances) + (means - mean) ** 2))
    actual = fit.population.set_index("name").loc[["mu_a", "b_a_groupcase", "b_a_age"]]
    assert (np.abs(actual["mean"] - mean) < 4 * sd / np.sqrt(actual["ess_bulk"])).all()
    assert_allclose(actual["sd"], sd, rtol=0.05)
    assert list(fit.effects["contrast"]) == ["case - control", "+1 SD"]
    assert_allclose(fit.effects["mean"], actual["mean"][1:])
    assert fit.settings["covariates"]["age"]["sd"] == pytest.approx(age.std(ddof=1))


@pytest.mark.slow
def test_levels_and_their_correlation_match_importance_sampling():
    trials = tw.simulate(tw.Reversal(2, 8, ("reward",)), "rl1", 4, {"beta": 6}, seed=2).trials
    priors = {
        "mu_alpha": "normal(0, 1)",
        "mu_beta": "normal(1, 0.5)",
        "sigma_beta": "half-normal(0.5)",
    }
    fit = tw.fit(
        trials,
        tw.MODELS["rl1"].fix(start=0),
        formula="alpha ~ session",
        adjust=False,
        priors=priors,
        draws=10_000,
    )

    rng, count = np.random.default_rng(0), 1_000_000
    mu, effect, mu_beta = rng.normal([[0], [0], [1]], [[1], [1], [0.5]], (3, count))
    sds, r = np.abs(rng.normal(0, [[1], [1], [0.5]], (3, count))), rng.uniform(-1, 1, count)
    log_weight = np.zeros(count)
    for _, participant_trials in trials.table.groupby("participant"):
        z = rng.standard_normal((3, count))
        alphas = mu + sds[0] * z[0], mu + effect + sds[1] * (r * z[0] + np.sqrt(1 - r**2) * z[1])
        beta = np.exp(mu_beta + sds[2] * z[2])
        for alpha, (_, rows) in zip(
            map(expit, alphas), participant_trials.groupby("session"), strict=True
        ):
            q = np.zeros((2, count))
            for choice, outcome in zip(
                rows["choice"].astype(int) - 1, rows["outcome"], strict=True
            ):
                log_weight += log_expit(beta * (q[choice] - q[1 - choice]))
                q[choice] += alpha * (outcome - q[choice])
    weight, values = softmax(log_weight), np.array([mu, effect, mu_beta, *sds, r])
    mean = values @ weight
    sd = np.sqrt((values - mean[:, None]) ** 2 @ weight)

    names = ["mu_alpha", "b_alpha_session2", "mu_beta", "sigma_alpha[1]", "sigma_alpha[2]"]
    actual = fit.population.set_index("name").loc[[*names, "sigma_beta", "cor_alpha[1]_alpha[2]"]]
    error = sd * np.sqrt(1 / actual["ess_bulk"] + weight @ weight)
    assert (error < 0.03 * sd).all()
    assert (np.abs(actual["mean"] - mean) < 4 * error).all()
    assert_allclose(actual["sd"], sd, rtol=0.05)
    assert fit.reliability["mean"].item() == actual["mean"].iloc[-1]


def test_without_information_correlations_follow_their_prior():
    first_trials = pd.DataFrame({"participant": range(6), "choice": 1, "outcome": 1})
    fit = tw.fit(
        tw.read_trials(first_trials), tw.MODELS["rl4"].fix(start=0), correlated=True, draws=4000
    )
    rows = fit.population[fit.population["name"].str.startswith("cor_")]
    assert len(rows) == 6
    assert_allclose(rows["sd"], 2 * beta_distribution(2, 2).std(), rtol=0.05)
    assert (rows["mean"].abs() < 4 * rows["sd"] / np.sqrt(rows["ess_bulk"])).all()
    assert "say little about mu_alpha_pos" in fit.notices[0]


def test_a_true_correlation_is_recovered_without_attenuation():
    rng = np.random.default_rng(3)
    truth = rng.multivariate_normal([0, 0], [[1, 0.8], [0.8, 1]], 400)
    x, y = (truth + 0.8 * rng.standard_normal((400, 2))).T
    fit = tw.fit(
        create_measurement_trials(x, 0.8, y), normal.free("b"), correlated=["a", "b"], draws=250
    )
    row = fit.population.query("name == 'cor_a_b'").iloc[0]
    corrected = np.cov(x, y) - 0.64 * np.eye(2)
    moment_estimate = corrected[0, 1] / np.sqrt(corrected[0, 0] * corrected[1, 1])
    assert row["mean"] == pytest.approx(moment_estimate, abs=row["sd"])
    assert np.corrcoef(x, y)[0, 1] < row["hdi_low"]
    assert not fit.notices


def test_the_joint_gradient_matches_finite_differences(trials):
    request = Request(
        formula=["~ group + age", "alpha ~ group * condition"],
        adjust=False,
        correlated=["alpha", "gamma"],
    )
    (posterior,) = build_noncentered_posteriors(Plan(trials, tw.MODELS["rl3"], request), DOUBLE)
    rng, structure = np.random.default_rng(0), posterior.structure
    roots = rng.normal(0, 1, (18, 4, 4))
    posterior.set_likelihood_approximation(roots @ roots.swapaxes(1, 2), rng.normal(0, 1, (18, 4)))
    point, noncentered = rng.uniform(0.3, 0.8, structure.size), rng.normal(0, 1, (1, 1, 4, 18))

    def evaluate_at(points):
        populations = points.copy()
        populations[:, structure.sds] **= 2
        evaluation = posterior.evaluate(
            populations, noncentered.repeat(len(points), 0), gradient=True
        )
        return evaluation.log_density.sum((1, 2)) + evaluation.log_prior, evaluation.gradient

    steps = 1e-6 * np.eye(structure.size)
    finite_differences = (evaluate_at(point + steps)[0] - evaluate_at(point - steps)[0]) / 2e-6
    assert_allclose(evaluate_at(point[None])[1][0], finite_differences, rtol=1e-5, atol=1e-4)


@pytest.mark.filterwarnings("ignore::trialwise.DataWarning")
@pytest.mark.parametrize("factor", ["condition", "half"])
def test_split_parameters_match_an_explicit_split_in_the_rule(study, factor):
    """`condition` is constant within a sequence and `half` is not, so they compile differently."""
    table = study.trials.table.assign(half=lambda t: np.where(t["trial"] > 30, "late", "early"))
    trials = tw.read_trials(
        table.assign(later=(table[factor] == table[factor].astype(str).max()) * 1)
    )

    @tw.model(task="bandit", one=tw.unit(), two=tw.unit(), beta=tw.positive())
    def explicit_split(p, state, trial):
        q = state.vector("q", size=2)
        choice = trial.choose(p.beta * q)
        rate = tw.where(trial.column("later"), p.two, p.one)
        q[choice] += rate * (trial.outcome(choice) - q[choice])

    split = Plan(
        trials, tw.MODELS["rl1"], Request(formula=[f"alpha ~ {factor}"], adjust=False)
    ).model
    values = np.random.default_rng(0).uniform(0.1, 0.9, (18, 3))
    for function in (tw.log_likelihood, tw.gradient):
        actual, expected = (
            function(
                trials, model, pd.DataFrame(values, study.parameters.index, list(model.parameters))
            )
            for model in (split, explicit_split)
        )
        assert_allclose(actual, expected, rtol=1e-10)


def test_a_start_can_differ_by_condition_but_not_in_mid_sequence(trials, study):
    model = tw.MODELS["rl1"].free("start")
    fit = tw.fit(trials, model, method="pooled", formula="start ~ condition", adjust=False)
    values = fit.participants
    summed_likelihood = sum(
        tw.log_likelihood(
            trials.select(condition=name),
            model,
            values[["alpha", "beta"]].assign(start=values[f"start[{name}]"]),
        )
        for name in ("reward", "avoidance")
    )
    assert_allclose(values["log_likelihood"], summed_likelihood)
    halves = tw.read_trials(study.trials.table.assign(half=lambda t: t["trial"] > 30))
    with pytest.raises(tw.TrialwiseError, match="mid-sequence"):
        tw.fit(halves, model, formula="start ~ half")


@pytest.mark.slow
def test_a_covariates_unit_and_a_groups_coding_do_not_affect_effects(study, participants, trials):
    other = participants.assign(age=participants["age"] * 365.25 - 1000)
    other["group"] = other["group"].map({"control": 1, "ocd": 2, "pg": 3})
    first, second = (
        tw.fit(t, "rl1", formula="alpha ~ group + age", **FAST_OPTIONS).effects.select_dtypes(
            "number"
        )
        for t in (trials, tw.read_trials(study.trials.table, other[::-1]))
    )
    assert_frame_equal(first, second)


@pytest.mark.slow
def test_effects_are_named_for_what_they_compare(trials):
    fit = tw.fit(
        trials, "rl1", formula="alpha ~ group * condition", reference="reward", **FAST_OPTIONS
    )
    effects = fit.effects.set_index("contrast")
    assert list(effects.index[:4]) == [
        "ocd - control, at reward",
        "pg - control, at reward",
        "pg - ocd, at reward",
        "avoidance - reward, at control",
    ]
    medians = fit.population.set_index("name")["mean"]
    difference = medians["alpha[pg, reward]"] - medians["alpha[ocd, reward]"]
    assert effects.loc["pg - ocd, at reward", "natural"] == pytest.approx(difference)
    assert not any("order" in notice for notice in fit.notices)  # the pairs are interleaved


def test_by_gives_differences_of_the_groups_means(trials):
    fit = tw.fit(trials, "rl1", by="group", **FAST_OPTIONS)
    mu = fit.posterior["mu_beta"]
    row = fit.effects.query("parameter == 'beta' and contrast == 'pg - control'").iloc[0]
    assert row["mean"] == pytest.approx((mu.sel(group="pg") - mu.sel(group="control")).mean())
    natural = np.exp(mu.sel(group="pg")) - np.exp(mu.sel(group="control"))
    assert row["natural"] == pytest.approx(natural.mean())
    assert row["prior"] == "standardised normal(0, 1)"


@pytest.mark.slow
def test_turis_sessions(real):
    model = tw.MODELS["rl1"].fix(start=0)
    fit = tw.fit(
        real("turi2017"),
        model,
        formula="alpha ~ session + (session | participant)",
        adjust=False,
        **FAST_OPTIONS,
    )
    assert fit.converged
    assert "baseline before placebo_a (29 of 29 people)" in fit.notices[-1]
    assert len(fit.reliability) == 3
    separate_fit = tw.fit(
        real("turi2017"), model, formula="alpha ~ session", adjust=False, method="map"
    ).participants
    for name in ("alpha[baseline]", "alpha[placebo_a]", "alpha[placebo_b]"):
        is_precise = separate_fit[f"{name}_se"] < 0.3 * separate_fit[name]
        assert is_precise.sum() > 5
        assert np.log(separate_fit[name][is_precise]).corr(np.log(fit.participants[name])) > 0.98


def test_a_crossover_with_a_missed_visit(study):
    table = study.trials.table
    swapped = (table["participant"].cat.codes % 2 == 0) == (table["session"] == "1")
    table = table.assign(drug=np.where(swapped, "5mg/kg", "placebo"))
    table = table[(table["participant"] != "s01") | (table["drug"] == "placebo")]
    fit = tw.fit(tw.read_trials(table), "rl1", formula="alpha ~ drug + session", **FAST_OPTIONS)
    assert list(fit.participants.filter(regex=r"\]$")) == [
        *(f"{name}[{level}]" for name in ("alpha", "beta") for level in ("placebo", "5mg/kg")),
        *(f"start[{x}, {y}]" for x in ("placebo", "5mg/kg") for y in ("avoidance", "reward")),
    ]
    assert list(fit.participants["alpha[5mg/kg]"].isna()) == [True] + [False] * 17
    assert list(fit.reliability["parameter"]) == ["alpha"]
    assert [n.split()[0] for n in fit.notices if "order" in n] == ["session"]
    assert "sigma_alpha[5mg\N{DIVISION SLASH}kg]" in fit.posterior


def test_a_subset_still_learns_from_the_trials_before_it():
    study = tw.simulate(tw.Reversal(conditions=("reward", "avoidance")), "motor", 4, seed=1)
    signals = tw.signals(study.trials, "motor", study.parameters)
    table = study.trials.table.assign(half=lambda t: np.where(t["trial"] > 30, "late", "early"))
    for column, value in (("condition", "reward"), ("half", "late")):
        expected = signals[table[column] == value].groupby("participant")["log_likelihood"].sum()
        subset = tw.read_trials(table).select(**{column: value})
        assert_allclose(tw.log_likelihood(subset, "motor", study.parameters), expected)
        fit = tw.fit(subset, "motor", method="mle", starts=2)
        assert fit.participants["trials_scored"].sum() == len(subset)
        assert_allclose(
            fit.participants["log_likelihood"], tw.log_likelihood(subset, "motor", fit.participants)
        )


def test_each_condition_is_fitted_separately():
    trials = tw.simulate("reversal", "rl1", 5, seed=1).trials
    fits = tw.fit_each(trials, "rl1", "condition", method="map")
    assert list(fits) == ["avoidance", "reward"]
    separate_fit = tw.fit(trials.select(condition="reward"), "rl1", method="map")
    assert_frame_equal(fits["reward"].participants, separate_fit.participants)


@pytest.mark.slow
def test_an_unidentified_parameter_is_reported(trials):
    @tw.model(task="bandit", alpha=tw.unit(), beta=tw.positive(), rare=tw.unit())
    def unidentified(p, state, trial):
        q = state.vector("q", size=2)
        choice = trial.choose(p.beta * q)
        outcome = trial.outcome(choice)
        q[choice] += tw.where(outcome > 5, p.rare, p.alpha) * (outcome - q[choice])

    for method, named in (("mcmc", "mu_rare, sigma_rare"), ("map", "rare"), ("em", "mu_rare")):
        notices = tw.fit(trials, unidentified, method=method, draws=250).notices
        assert any(f"say little about {named}" in notice for notice in notices)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"formula": "alfa ~ group"}, "Did you mean 'alpha'"),
        ({"formula": "alpha ~ agee"}, "Did you mean 'age'"),
        (
            {"formula": "start ~ group", "model": tw.MODELS["rl1"].fix(start=0)},
            "--free start",
        ),
        ({"formula": "alpha ~ site"}, "site is constant"),
        ({"formula": "alpha ~ trial"}, "write its effect into the model's rule"),
        ({"formula": "alpha ~ 0 + group"}, "keep its intercept"),
        ({"formula": "alpha ~ (age | participant)"}, "never changes within"),
        ({"formula": "alpha ~ (1 | site)"}, "vary by participant"),
        ({"formula": "alpha ~ age^2"}, "Write x"),
        ({"formula": "alpha ~ group + age-group"}, "in backticks"),
        ({"by": ["group", "site"]}, "takes one column"),
        ({"formula": "alpha ~ group +"}, "An example"),
        ({"formula": "alpha ~ exit(age)"}, "can use factor"),
        ({"formula": "alpha ~ age; alpha ~ group"}, "two formulas"),
        ({"formula": "alpha ~ age + scale(age)"}, "collinear with the others"),
        ({"formula": "~ group", "by": "group"}, "--by already fits"),
        ({"formula": "~ age", "method": "mle"}, "has no population"),
        ({"by": "group", "reference": "contrl"}, "Did you mean 'control'"),
        ({"correlated": ["alpha"]}, "at least two"),
        ({"priors": {"mu_alfa": "normal(0, 1)"}}, "Did you mean 'mu_alpha'"),
        ({"priors": {"alpha": "beta(2, 2)"}}, "are for --method map"),
        ({"priors": {"mu_alpha": "normal(0, -1)"}}, "has no width"),
        ({"priors": {"sigma_alpha": "normal(1, 1)"}}, "must be half-normal"),
        ({"priors": {"beta": "gamma(2, 3)"}, "method": "map"}, "ambiguous"),
        ({"priors": {"beta": "gamma(2, 1)"}, "method": "mle"}, "uses no priors"),
        ({"bounds": {"beta": (0, 5)}}, "Bounds are for"),
        ({"bounds": {"alpha": (0, 5)}, "method": "mle"}, "from 0 to 1"),
    ],
)
def test_invalid_options_are_rejected(trials, settings, message):
    with pytest.raises(tw.TrialwiseError, match=message):
        tw.fit(trials, **({"model": "rl1"} | settings))


def test_a_missing_or_mistyped_covariate_is_rejected(study, participants):
    for cell, message in (
        (None, r"s03 has no age.*age=\*"),
        ("3O", "age is '3O'"),
        (-999, "code for a missing"),
    ):
        changed = participants.astype({"age": object})
        changed.loc[2, "age"] = cell
        with pytest.raises(tw.DataError, match=message):
            tw.fit(tw.read_trials(study.trials.table, changed), "rl1", formula="~ age")
    changed.loc[2, "age"] = None
    assert len(tw.read_trials(study.trials.table, changed).select(age="*").participants) == 17


def test_a_time_varying_covariate_gets_within_and_between_slopes():
    rng = np.random.default_rng(0)
    participant_index, level = np.arange(80) // 2, rng.normal(0, 1, 40).repeat(2)
    mood, x = 10 * level + rng.normal(0, 3, 80), level + rng.normal(0, 0.3, 80)
    trials = create_measurement_trials(
        x, 0.2, participant=participant_index, session=np.arange(80) % 2, mood=mood
    )
    effects = tw.fit(
        trials, normal, formula={"a": "session + mood"}, **FAST_OPTIONS
    ).effects.set_index("term")
    assert effects.loc["mood (between)", "hdi_low"] > 0.5
    assert abs(effects.loc["mood (within)", "mean"]) < 0.1


@pytest.mark.slow
def test_data_entry_errors_in_a_factor_are_detected(study, participants):
    group = study.trials.table["participant"].map(participants.set_index("participant")["group"])
    table = study.trials.table.assign(group=group.astype(str))
    table.loc[5, "group"] = "pg"
    with pytest.raises(tw.DataError, match="changes within participant s01, but is constant"):
        tw.fit(tw.read_trials(table), "rl1", formula="~ group")
    misspelt = participants.assign(group=["ocdd", *participants["group"][1:]])
    fit = tw.fit(
        tw.read_trials(study.trials.table, misspelt), "rl1", formula="~ group", method="em"
    )
    assert any("Fewer than 3 people have group = ocdd" in notice for notice in fit.notices)


def test_unobserved_cells_are_omitted(study, participants):
    table = study.trials.table.copy()
    active = np.where(table["participant"].cat.codes % 2, "ldopa", "halo")
    table["drug"] = np.where(table["session"] == "1", "placebo", active)
    table.loc[table["participant"] == "s01", "choice"] = np.nan
    trials = tw.read_trials(table, participants)
    fit = tw.fit(
        trials,
        "rl1",
        formula="alpha ~ drug; beta ~ group",
        reference="group=pg",
        adjust=False,
        **FAST_OPTIONS,
    )
    assert fit.reliability[["second", "people"]].to_numpy().tolist() == [["halo", 8], ["ldopa", 9]]
    assert fit.participants.loc["s01", ["alpha", "beta"]].isna().all()
    assert "control - pg" in list(fit.effects["contrast"])


def test_a_fits_table_gives_its_likelihood_or_an_error(trials):
    fixed_fit = tw.fit(trials, tw.MODELS["rl1"].fix(start=0.5), method="map")
    assert "start = 0.5" in fixed_fit.format_heading()
    assert_allclose(
        tw.log_likelihood(trials, "rl1", fixed_fit.participants),
        fixed_fit.participants["log_likelihood"],
    )
    split = tw.fit(trials, "rl1", method="map", formula="alpha ~ session")
    assert_allclose(
        tw.log_likelihood(trials, split.model, split.participants),
        split.participants["log_likelihood"],
    )
    with pytest.raises(tw.TrialwiseError, match=r"fit\.model"):
        tw.signals(trials, "rl1", split.participants)
