"""Tests on individual estimates use the link scale, and reject estimates at a bound."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import trialwise as tw


@pytest.fixture(scope="module")
def trials():
    study = tw.simulate(tw.Reversal(1, 40, ("reward",)), "rl1", 30, seed=1)
    participant_table = {"participant": study.parameters.index, "group": ["control", "ocd"] * 15}
    participant_table["score"] = np.random.default_rng(1).normal(size=30)
    return tw.read_trials(study.trials.table, pd.DataFrame(participant_table))


@pytest.fixture(scope="module")
def fits(trials):
    model = tw.MODELS["rl1"].free("start")
    return {
        name: tw.fit(trials, model, method=name, starts=5, workers=1) for name in ("map", "mle")
    }


def join_participants(fit):
    return fit.participants.join(fit.trials.participants)


def compute_welch_p(values, groups):
    return stats.ttest_ind(
        *(group_values for _, group_values in values.groupby(groups)), equal_var=False
    ).pvalue


@pytest.mark.parametrize(("name", "link"), [("alpha", special.logit), ("beta", np.log)])
def test_library_tests_match_scipy_on_each_scale(trials, fits, name, link):
    table = join_participants(fits["map"])
    for scale, values in (("link", link(table[name])), ("natural", table[name])):
        p = compute_welch_p(values, table["group"])
        assert tw.t_test(table, name, scale=scale)["p"].item() == pytest.approx(p)
        p = stats.f_oneway(
            *(group_values for _, group_values in values.groupby(table["group"]))
        ).pvalue
        assert tw.ancova(table, name, scale=scale)["p"].item() == pytest.approx(p)
        r = stats.pearsonr(values, table["score"]).statistic
        assert tw.correlate(table, "score", name, scale=scale)["r"].item() == pytest.approx(r)
        symptoms = tw.symptom_correlations(
            trials, "rl1", "score", hierarchical=False, first_stage=fits["map"], scale=scale
        ).set_index("parameter")
        assert (list(symptoms.index), symptoms["r"][name]) == (["alpha", "beta"], pytest.approx(r))


def test_square_roots_replace_the_link_transform(fits):
    table = join_participants(fits["map"])
    table["beta"] = table["beta"] ** 3
    expected = compute_welch_p(np.sqrt(table["beta"]), table["group"])
    assert tw.t_test(tw.square_root_rule(table, "beta"), "beta")["p"].item() == pytest.approx(
        expected
    )


@pytest.mark.slow
def test_command_reads_the_links_of_a_custom_model(trials, cli, tmp_path):
    @tw.model(task="bandit", gain=tw.positive())
    def custom(p, state, trial):
        q = state.vector("q", size=2)
        choice = trial.choose(p.gain * q)
        q[choice] += 0.5 * (trial.outcome(choice) - q[choice])

    fit = tw.fit(trials, custom, method="map", by="group", starts=2, workers=1)
    fit.save(tmp_path / "fit")
    table = fit.participants
    command = ("test", "welch", tmp_path / "fit/participants.csv", "--columns", "gain")
    for scale, values in (("link", np.log(table["gain"])), ("natural", table["gain"])):
        assert cli(*command, "--scale", scale, "--out", tmp_path / scale)[0] == 0
        p = pd.read_csv(tmp_path / scale / "welch.csv")["p"].item()
        assert p == pytest.approx(compute_welch_p(values, table["group"]))
    with pytest.raises(tw.DataError, match="The link of gain is unknown"):
        tw.t_test(table, "gain")


@pytest.mark.slow
def test_estimates_at_a_bound_are_rejected_by_every_route(trials, fits, cli, tmp_path):
    table = join_participants(fits["mle"])
    assert (table["alpha"] > 1 - 1e-6).any()
    message = "estimates of alpha are at a bound .* MAP .* hierarchy"
    with pytest.raises(tw.DataError, match=message):
        tw.t_test(table, "alpha")
    with pytest.raises(tw.DataError, match=message):
        tw.t_test(table[["group", "alpha", "at_bound"]], "alpha")
    with pytest.raises(tw.DataError, match=message):
        tw.symptom_correlations(trials, "rl1", "score", first_stage=fits["mle"])
    table.to_csv(tmp_path / "estimates.csv")
    status, _, errors = cli("test", "welch", tmp_path / "estimates.csv", "--columns", "alpha")
    assert (status, "at a bound" in errors) == (1, True)
    trials.table.drop(columns="scored").to_csv(tmp_path / "trials.csv", index=False)
    trials.participants.to_csv(tmp_path / "people.csv")
    (tmp_path / "study.toml").write_text(
        "[data]\ntrials = 'trials.csv'\nparticipants = 'people.csv'\n"
        "[models]\nnames = 'rl1'\nmethod = 'em'\n[per_person]\nmethod = 'mle'\nstarts = 5\n"
    )
    report = tw.run_study(tmp_path / "study.toml", workers=1)
    assert any("estimates of alpha are at a bound" in text for text in report.cautions)
    assert not any("(alpha)" in text and "95% CI" in text for text in report.findings)
    # Other columns of the table are unaffected, and the papers' form keeps all participants.
    assert tw.t_test(table, "score")["p"].item() == pytest.approx(
        compute_welch_p(table["score"], table["group"])
    )
    assert tw.t_test(table, "alpha", scale="natural")["p"].item() == pytest.approx(
        compute_welch_p(table["alpha"], table["group"])
    )


def test_a_map_estimate_at_a_bound_refuses_only_its_parameter(trials):
    model = tw.MODELS["rl1"].free("start")
    table = join_participants(
        tw.fit(trials, model, method="map", bounds={"start": (0, 1)}, starts=5)
    )
    with pytest.raises(tw.DataError, match="estimates of start are at a bound"):
        tw.t_test(table, "start")
    assert tw.t_test(table, ["alpha", "beta"])["scale"].tolist() == ["logit", "log"]


@pytest.mark.slow
@pytest.mark.parametrize("scale", ["link", "natural"])
def test_a_diverging_estimate_is_rejected_on_both_scales(real, scale):
    fit = tw.fit(real("wyckmans2019"), "hybrid", method="mle", by="group", starts=2)
    assert fit.participants["beta1"].max() > 1000
    with pytest.raises(tw.DataError, match="estimates of beta1 are at a bound"):
        tw.t_test(fit.participants, "beta1", scale=scale)
