"""Recovery, predictive checks, power and calibration."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy import stats

import trialwise as tw
from trialwise.inference.mcmc import state
from trialwise.inference.refitting import match_fixed_parameters
from trialwise.simulation.observed_schedule import ObservedSchedule
from trialwise.simulation.participants import draw_participants
from trialwise.validation import runs
from trialwise.validation.effect_studies import EffectStudyGenerator
from trialwise.validation.recovery_results import tabulate_recovery

SINGLE_WORKER = {"workers": 1}


@pytest.mark.slow
def test_the_default_recovery_study_is_the_papers():
    study = tw.recover(runs=10, **SINGLE_WORKER)  # errors are correlated within a run
    assert study.settings["participants"] == 30
    assert "sessions=2, trials=30, conditions=('reward',)" in study.settings["task"]
    assert study.settings["parameters"]["rl3"] == {
        "alpha": "beta(1, 1)",
        "beta": "normal(3.5, 0.5)",
        "gamma": "normal(0.4, 0.2)",
    }
    assert len(study.fits) == 10 * 3 * 3
    assert (study.fits["ess_bulk"] >= 400).all()
    assert study.confusion.loc["rl3", "rl3"] == 1
    rates = study.parameters[study.parameters["parameter"] != "beta"]
    assert (rates["correlation"] > 0.6).all()
    assert study.parameters["coverage"].mean() == pytest.approx(0.95, abs=0.04)
    estimates = study.estimates.query("model == 'rl2' and run == 2 and parameter == 'alpha_neg'")
    row = study.correlations.query("model == 'rl2' and run == 2 and parameter == 'alpha_neg'")
    assert row["correlation"].item() == pytest.approx(estimates["true"].corr(estimates["fitted"]))


def test_stated_distributions_are_drawn_and_truncated():
    distributions = {"alpha": "beta(2, 5)", "beta": "normal(0.5, 1)", "gamma": "gamma(2, scale=3)"}
    participant_data = draw_participants(
        tw.MODELS["rl3"], 4000, distributions, np.random.default_rng(0)
    )
    expected = stats.beta(2, 5), stats.truncnorm(-0.5, np.inf, 0.5), stats.gamma(2, scale=3)
    assert (
        min(
            stats.kstest(participant_data[n], d.cdf).pvalue
            for n, d in zip(distributions, expected, strict=True)
        )
        > 0.01
    )


def test_recovery_tables_match_manual_calculation():
    true = np.array([[0.1, 3], [0.2, 1], [0.3, 2]])
    participant_data = {
        "people": [true, true[:, ::-1] * [1, 10], true - 1, true + np.array([0.1, -0.1])]
    }

    def create_fits(a, b, **extra):
        scores = {"a": a, "b": b}
        succeeded, failed = {"converged": True, "error": ""}, {"converged": False, "error": "no"}
        return {m: succeeded | extra | {"score": s} if s else failed for m, s in scores.items()}

    results = [
        *(("a", run, create_fits(1, 2, **participant_data)) for run in (1, 2, 3)),
        ("a", 4, create_fits(2, 1, **participant_data)),
        *(
            ("b", run, create_fits(*scores))
            for run, scores in enumerate([(1, 2), (2, 1), (1, None)])
        ),
    ]
    study = tabulate_recovery(
        results,
        {"a": ["x", "y"], "b": ["z"]},
        pd.DataFrame({"participant": list("pqr")}),
        {"criterion": "waic"},
        {},
    )
    assert_allclose(study.confusion, [[0.75, 0.25], [0.5, 0.5]])
    assert_allclose(study.inversion, [[0.6, 0.4], [1 / 3, 2 / 3]])
    assert_allclose(
        study.parameters[["correlation", "bias", "coverage"]],
        [[-0.5, 1.8, 1], [-0.5, 0, 0]],
        atol=1e-12,
    )
    assert_allclose(study.cross_parameters["correlation"][:4], [-0.5, 1, 1, -0.5])
    assert study.notices[0].startswith("1 of 14 fits failed")
    assert len(study.fits) == 14


@pytest.mark.slow
def test_unconverged_and_failed_fits_are_counted(monkeypatch):
    assert (
        "4 of 4 fits did not converge"
        in tw.recover(None, ["rl1", "rl3"], runs=1, max_iterations=20, **SINGLE_WORKER).notices[0]
    )

    def fit(trials, model, **options):
        if model.name == "rl3" and trials.table["choice"][0] != trials.table["choice"][1]:
            raise tw.RuleError("no finite likelihood")
        return tw.fit(trials, model, **options)

    monkeypatch.setattr(
        "trialwise.validation.recovery.shared.validate_fit_options", lambda *_: None
    )
    monkeypatch.setattr(runs, "fit", fit)
    study = tw.recover(None, ["rl1", "rl3"], runs=8, participants=4, method="map", **SINGLE_WORKER)
    failed = (study.fits["error"] == "no finite likelihood").sum()
    assert 0 < failed < 16
    assert study.notices[0].startswith(f"{failed} of 32 fits failed")


@pytest.mark.slow
def test_recovery_like_a_users_fit(real):
    trials = real("bavard2018").select(condition="gain_large")
    fit = tw.fit(trials, "rl1", draws=250)
    study = tw.recover(models="rl3", like=fit, runs=6, **SINGLE_WORKER)
    assert list(study.confusion) == ["rl1", "rl3"]
    true = study.estimates.query("model == 'rl1' and parameter == 'beta'")["true"]
    assert len(true) == 6 * 20
    mu = fit.population.set_index("name").loc["mu_beta"]
    assert np.log(true).mean() == pytest.approx(mu["mean"], abs=2 * mu["sd"])


@pytest.fixture(scope="module")
def perseverative_trials():
    study = tw.simulate(tw.Reversal(conditions=("reward", "neutral")), "rl3", 24, seed=1)
    table = study.trials.table.copy()
    table.loc[::23, "choice"] = np.nan
    participant_data = pd.DataFrame(
        {"participant": study.parameters.index, "group": ["a", "b"] * 12}
    )
    return tw.read_trials(table, participant_data, unscored="neutral")


@pytest.mark.slow
def test_a_predictive_check_passes_the_true_model_and_fails_a_wrong_one(perseverative_trials):
    true_check, wrong_check = (
        tw.predictive_check(tw.fit(perseverative_trials, m, draws=250), runs=40, **SINGLE_WORKER)
        for m in ("rl3", "rl1")
    )
    assert true_check.checks["outside"].sum() <= 1
    assert true_check.curves["outside"].mean() < 0.15
    misfits = wrong_check.checks.query("item == 'past_choice'")
    assert (misfits["observed"] > misfits["high"]).all()
    assert "a reward past_choice" in wrong_check.notices[0]
    accuracy = (
        tw.accuracy(perseverative_trials.select(condition="reward"), "group")
        .groupby("group")["accuracy"]
        .mean()
    )
    assert_allclose(true_check.checks.query("measure == 'accuracy'")["observed"], accuracy)


@pytest.mark.slow
def test_simulation_conditions_on_simulated_choices(perseverative_trials):
    """Every choice is repeated. One-step-ahead predictions would show spurious learning."""
    repeating_fit = tw.fit(
        perseverative_trials, tw.MODELS["rl3"].fix(beta=50, gamma=5), method="map"
    )
    checks = tw.predictive_check(repeating_fit, runs=40, **SINGLE_WORKER).checks.set_index("item")
    assert (checks.loc["win_stay", "predicted"] == 1).all()
    assert (checks.loc["lose_shift", "predicted"] == 0).all()
    assert_allclose(checks.loc["accuracy", "predicted"], 0.5, atol=0.03)


@pytest.mark.slow
def test_a_prior_check_follows_the_priors(perseverative_trials):
    def predict_accuracy(**priors):
        result = tw.prior_predictive_check(
            perseverative_trials, "rl1", priors=priors, runs=40, **SINGLE_WORKER
        )
        return result.checks.query("measure == 'accuracy'")["predicted"].mean()

    assert predict_accuracy(mu_beta="normal(-6, 0.1)") == pytest.approx(0.5, abs=0.01)
    assert predict_accuracy(mu_beta="normal(2, 0.1)", mu_alpha="normal(0, 0.1)") > 0.57


def test_observed_schedule_selects_an_outcome_source(perseverative_trials, real):
    rng, table = np.random.default_rng(0), perseverative_trials.select(condition="reward").table
    unscheduled = table.drop(columns=["outcome1", "outcome2"])
    forgone = np.where(table["choice"] == 1, table["outcome2"], table["outcome1"])
    drawn = (
        ObservedSchedule(tw.read_trials(unscheduled.assign(forgone=forgone)), None).draw(rng).table
    )
    assert_allclose(
        drawn[["outcome1", "outcome2"]], table.dropna(subset="choice")[["outcome1", "outcome2"]]
    )

    for trials, task in ((unscheduled, None), (unscheduled.drop(columns="better"), tw.Reversal())):
        drawn = (
            ObservedSchedule(tw.read_trials(trials.assign(outcome=10 * table["outcome"])), task)
            .draw(rng)
            .table
        )
        assert_allclose(drawn.groupby("better")["outcome1"].mean(), [7, 3], atol=0.6)
    with pytest.raises(tw.DataError, match=r"outcome1, outcome2, forgone or better.*--task"):
        ObservedSchedule(tw.read_trials(unscheduled.drop(columns="better")), None)
    with pytest.raises(tw.DataError, match="--set trials=30"):
        ObservedSchedule(tw.read_trials(unscheduled), tw.Reversal(trials=20)).draw(rng)

    with pytest.raises(tw.DataError, match="changes in the task, but never in the data"):
        ObservedSchedule(
            real("bavard2018").select(condition="gain_large"), tw.Reversal(1, 20, ("reward",))
        ).draw(rng)
    with pytest.raises(tw.DataError, match="stimuli cannot be matched"):
        ObservedSchedule(tw.simulate("transfer", "transfer", 2).trials, tw.Transfer()).draw(rng)
    partly_forgone = tw.read_trials(
        unscheduled.assign(forgone=np.where(table["session"] == "1", forgone, np.nan))
    )
    assert "from the better" in ObservedSchedule(partly_forgone, None).outcome_source

    gillan = real("gillan2016")
    drawn = ObservedSchedule(gillan.take_rows(gillan.participant_index < 60), None).draw(rng).table
    assert stats.linregress(drawn["p21"], drawn["reward21"]).slope == pytest.approx(1, abs=0.1)
    assert drawn["common"].mean() == pytest.approx(0.7, abs=0.02)


@pytest.mark.slow
def test_two_step_data_without_a_schedule_use_the_tasks(real):
    fit = tw.fit(real("wyckmans2019").select(group="control"), "model_free", method="map")
    result = tw.predictive_check(fit, runs=40, **SINGLE_WORKER)
    assert "the standard task" in result.notices[-1]
    interaction = result.checks.query("item == 'reward:transition'").iloc[0]
    assert interaction["low"] < 0.05 < interaction["high"] < interaction["observed"]


@dataclass(frozen=True)
class Coins:
    """Choices alone, so that with many trials a participant's bias is known almost exactly."""

    kind = "bandit"
    trials: int = 400

    def schedule(self, participants, rng):
        participant, trial = np.indices((participants, self.trials)).reshape(2, -1)
        return pd.DataFrame(
            {"participant": participant, "trial": trial + 1, "outcome1": 1, "outcome2": 0}
        )


@tw.model(task=Coins(), bias=tw.real(spread=0.6))
def coin(p, state, trial):
    trial.choose([p.bias, 0])


@pytest.mark.slow
def test_power_is_that_of_a_t_test_where_measurement_is_nearly_exact():
    result = tw.power(Coins(200), coin, {"bias": -0.45}, participants=20, runs=100, **SINGLE_WORKER)
    row, shift = result.power.iloc[0], 0.45 / np.sqrt((0.6**2 + 4.4 / 200) * 2 / 20)
    assert row["power"] == pytest.approx(
        stats.nct.sf(stats.t.isf(0.025, 38), 38, shift), abs=3 * row["power_se"]
    )
    assert row["power_se"] == pytest.approx(0.048, abs=0.003)
    assert row["false_positive_rate"] <= 0.1
    assert_allclose(result.fits.groupby("has_effect")["mean"].mean(), [0, -0.45], atol=0.06)


@pytest.mark.slow
@pytest.mark.parametrize("task", [tw.Reversal(2, 2), tw.TwoStep(4, 2)])
def test_simulated_effects_are_the_stated_ones(task):
    model, name = (
        (tw.MODELS["rl1"], "beta") if task.kind == "bandit" else (tw.MODELS["hybrid"], "beta1")
    )
    within = EffectStudyGenerator(task, model, 3000, {}, "within", name, 1, 0.5, 0.3, 0.6)
    trials, values = within.simulate_study(np.random.default_rng(0))
    k = list(model.parameters).index(name)
    visits = np.log(values[:, k : k + 2])
    assert_allclose(
        [*visits.mean(0), *visits.std(0), np.corrcoef(visits.T)[0, 1]],
        [1, 1.3, 0.5, 0.5, 0.6],
        atol=0.03,
    )
    assert (trials.table.groupby(trials.get_sequence_ids())["visit"].nunique() == 1).all()
    trials, values = replace(within, design="correlation", effect=-0.4).simulate_study(
        np.random.default_rng(0)
    )
    assert np.corrcoef(trials.participants["score"], np.log(values[:, k]))[0, 1] == pytest.approx(
        -0.4, abs=0.04
    )


@pytest.mark.slow
@pytest.mark.parametrize(("design", "effect"), [("within", (0.2, 0.8)), ("correlation", 0.95)])
def test_power_over_a_grid(design, effect):
    grid = {"participants": [4, 24], "trials": [2, 100], "runs": 3}
    result = tw.power("reversal", "rl1", {"alpha": effect}, design=design, **grid, **SINGLE_WORKER)
    table = result.power.set_index(["participants", "trials"])["power"]
    assert (table[4, 2], table[24, 100]) == (0, 1)


@pytest.mark.slow
@pytest.mark.parametrize("fault", [None, "sd_participant_counts", "prior_precision"])
def test_calibration_passes_the_sampler_and_fails_a_wrong_one(fault, monkeypatch):
    create_target = state.new_target

    def create_faulty_target(*arguments):
        """The SDs' update counts four extra participants, or the means' prior is too narrow."""
        target = create_target(*arguments)
        changed = {
            "sd_participant_counts": target.sd_participant_counts + 4,
            "prior_precision": 25 * target.prior_precision,
        }
        return target._replace(**{fault: changed[fault]})

    if fault:
        monkeypatch.setattr(state, "new_target", create_faulty_target)
    result = tw.calibrate(
        "rl1",
        tw.Reversal(1, 16, ("reward",)),
        runs=60,
        participants=5,
        max_iterations=1000,
        **SINGLE_WORKER,
    )
    assert result.passed == (fault is None)
    assert any("not uniform" in notice for notice in result.notices) == (fault is not None)


@pytest.mark.slow
def test_adding_a_model_reuses_fits_and_other_settings_do_not(tmp_path, monkeypatch):
    fitted = []
    monkeypatch.setattr(
        "trialwise.validation.recovery.shared.validate_fit_options", lambda *_: None
    )
    monkeypatch.setattr(runs, "fit", lambda *a, **k: fitted.append(1) or tw.fit(*a, **k))
    options = {
        "runs": 1,
        "participants": 4,
        "method": "map",
        "starts": 2,
        "folder": tmp_path,
        **SINGLE_WORKER,
    }

    def count_new_fits(task="reversal", models="rl1", **changes):
        fitted.clear()
        tw.recover(task, models, **options | changes)
        return len(fitted)

    def create_model(rate):
        @tw.model(task="bandit", beta=tw.positive())
        def mine(p, state, trial):
            q = state.vector("q", size=2)
            choice = trial.choose(p.beta * q)
            q[choice] += rate * (trial.outcome(choice) - q[choice])

        return mine

    assert [
        count_new_fits(),
        count_new_fits(),
        count_new_fits(runs=3),
        count_new_fits(models=["rl2", "rl1"]),
    ] == [
        1,
        0,
        2,
        3,
    ]
    assert [count_new_fits(models=create_model(rate)) for rate in (0.3, 0.3, 0.3001)] == [1, 0, 1]
    for changes in (
        {"seed": 2},
        {"participants": 5},
        {"starts": 3},
        {"criterion": "bic"},
        {"parameters": {"beta": "normal(3.5, 0.501)"}},
        {"priors": {"alpha": "beta(2, 2)"}},
        {"task": tw.Reversal(conditions=("reward",), high=0.7001)},
        {"models": tw.MODELS["rl1"].fix(start=1e-3)},
    ):
        assert count_new_fits(**changes) == 1, changes
    assert_frame_equal(
        tw.recover("reversal", "rl1", **options).fits,
        tw.recover("reversal", "rl1", **options | {"folder": None}).fits,
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tw.recover("two-step", "rl1"), "is for bandit tasks"),
        (lambda: tw.recover(parameters={"alfa": 0.3}), "Did you mean 'alpha'"),
        (lambda: tw.recover(parameters={"alpha": "normal(9, 1)"}), "mostly outside"),
        (lambda: tw.recover(runs=0), "runs must be"),
        (lambda: tw.recover(criterion="bic"), "no criterion"),
        (lambda: tw.recover(draws=5), "draws must be"),
        (lambda: tw.recover(by="group"), "no groups"),
        (lambda: tw.power("reversal", "rl1", {"alpha": (0.3, 1.2)}), "between 0 and 1"),
        (
            lambda: tw.power("reversal", "rl1", {"alpha": 1.2}, design="correlation"),
            "between -1 and 1",
        ),
        (lambda: tw.power("reversal", "rl1", {"w": 1}), "no parameter 'w'"),
        (lambda: tw.calibrate("rl1", method="mle"), "Only a posterior"),
    ],
)
def test_invalid_arguments_are_rejected_before_any_run(call, message):
    with pytest.raises(tw.TrialwiseError, match=message):
        call()


@pytest.mark.slow
def test_other_models_take_the_fits_formula_and_fixed_values(perseverative_trials):
    trials, model = perseverative_trials.select(condition="reward"), tw.MODELS["rl1"].fix(start=0.5)
    fit = tw.fit(
        trials, model, formula="alpha ~ group", priors={"mu_alpha": "normal(0, 1)"}, method="em"
    )
    study = tw.recover(models="rl2", like=fit, runs=1, **SINGLE_WORKER)
    assert study.settings["fitting"]["rl2"]["formula"] == ["alpha_pos ~ group", "alpha_neg ~ group"]
    assert match_fixed_parameters(tw.MODELS["rl2"], fit).fixed == {"start": 0.5}
    first = study.estimates.query("model == 'rl2' and parameter == 'beta'").head(2)
    assert first[["participant", "group"]].to_numpy().tolist() == [["s01", "a"], ["s02", "b"]]
    estimates = study.estimates.query("model == 'rl2' and parameter == 'alpha_pos'")
    residuals = estimates[["true", "fitted"]] - estimates.groupby("group")[
        ["true", "fitted"]
    ].transform("mean")
    result = study.parameters.set_index(["model", "parameter"])["correlation"]["rl2", "alpha_pos"]
    assert result == pytest.approx(residuals["true"].corr(residuals["fitted"]))
    assert result != pytest.approx(estimates["true"].corr(estimates["fitted"]))


@pytest.mark.slow
def test_estimates_without_an_interval_do_not_inflate_coverage(tmp_path):
    options = {"method": "mle", "starts": np.int64(3), "participants": np.int64(20)}
    study = tw.recover("reversal", "rl2", runs=1, **options, **SINGLE_WORKER)
    rows = study.parameters
    assert (rows["without_interval"] > 0.1).all()
    assert (rows["coverage"] <= 1 - rows["without_interval"]).all()
    assert study.estimates["low"].min() >= 0
    study.save(tmp_path / "recovery")
    tw.simulate("reversal", "rl1", 2).save(tmp_path)
    with pytest.raises(tw.TrialwiseError, match="another command's parameters"):
        study.save(tmp_path)


def test_command_line_options_are_applied_or_rejected(cli, perseverative_trials, tmp_path):
    perseverative_trials.table.to_csv(tmp_path / "trials.csv", index=False)
    assert "no parameter 'nonsense'" in cli("recover", "--fix", "nonsense=3", "--out", tmp_path)[2]
    predict = ("predict", tmp_path / "trials.csv", "--model", "rl1", "--out", tmp_path / "out")
    assert "no column 'nothing'" in cli(*predict, "--from-prior", "--formula", "~ nothing")[2]
    assert cli(*predict, "--task", "two-step")[2].startswith("Error: That task is not")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("command", ["recover", "power", "calibrate", "predict"])
def test_help_offers_groups_only_for_real_participants(cli, command):
    help_text = cli(command, "--help")[1]
    assert ("--formula" in help_text, "--prior" in help_text) == (command == "predict", True)
