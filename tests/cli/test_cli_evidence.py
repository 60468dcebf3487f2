import pandas as pd
import pytest

import trialwise as tw

DRAW_FLAGS = ("--draws", 250)
USER_MODEL_SOURCE = """
import trialwise as tw

@tw.model(task="bandit", beta=tw.positive())
def last_outcome(p, state, trial):
    q = state.vector("q", size=2)
    choice = trial.choose(p.beta * q)
    q[choice] = trial.outcome(choice)
"""


@pytest.fixture(scope="module")
def input_arguments(tmp_path_factory):
    directory = tmp_path_factory.mktemp("study")
    study = tw.simulate(tw.Reversal(1), "rl2", 12, seed=1)
    study.save(directory)
    participants = {"participant": study.parameters.index, "group": ["HC", "$OCD$"] * 6}
    scores = {"oci": study.parameters["beta"].to_numpy(), "age": range(20, 32)}
    pd.DataFrame(participants | scores).to_csv(directory / "people.csv", index=False)
    return directory / "trials.csv", "--participants", directory / "people.csv"


@pytest.mark.slow
def test_a_formula_gives_effects_and_figures(cli, input_arguments, tmp_path):
    formula = ("--formula", "beta ~ group + age", "--formula", "alpha ~ condition")
    status, out, _ = cli(
        "fit",
        *input_arguments,
        "--model",
        "rl1",
        *formula,
        *DRAW_FLAGS,
        "--plot",
        "--out",
        tmp_path,
    )
    assert status == 0
    assert "$OCD$ - HC" in out
    assert "Test-retest reliability" in out
    effects = pd.read_csv(tmp_path / "effects.csv")
    assert list(effects["term"]) == ["condition", "group", "age"]
    assert (effects["bf_error"] < 0.05).all()
    assert {"effects.svg", "estimates.png", "reliability.csv"} <= {
        f.name for f in tmp_path.iterdir()
    }


@pytest.mark.slow
@pytest.mark.parametrize("method", ["mle", "map", "pooled", "em", "vi"])
def test_every_method_fits_a_users_model(cli, write, tmp_path, method):
    """On data that identify the SDs. Otherwise the variational check passes only on some seeds."""
    model = f"{write(USER_MODEL_SOURCE, 'user_model.py')}:last_outcome"
    task = tw.Reversal(conditions=("reward", "avoidance"))
    study = tw.simulate(task, model, 80, {"beta": (1.5, 0.6)}, seed=1)
    study.save(tmp_path)
    groups = pd.DataFrame({"participant": study.parameters.index, "group": ["HC", "$OCD$"] * 40})
    groups.to_csv(tmp_path / "people.csv", index=False)
    input_arguments = tmp_path / "trials.csv", "--participants", tmp_path / "people.csv"
    options = ("--method", method, "--by", "group", "--plot", "--out", tmp_path / "fit")
    assert cli("fit", *input_arguments, "--model", model, *options)[0] == 0
    participants = pd.read_csv(tmp_path / "fit/participants.csv", index_col="participant")
    expected = tw.log_likelihood(tw.read_trials(input_arguments[0]), model, participants)
    pd.testing.assert_series_equal(participants["log_likelihood"], expected)


def test_priors_and_bounds(cli, input_arguments, tmp_path):
    options = ("--prior", "alpha=beta(200, 200)", "--bounds", "beta=0,0.5", "--out", tmp_path)
    assert cli("fit", *input_arguments, "--model", "rl1", "--method", "map", *options)[0] == 0
    participants = pd.read_csv(tmp_path / "participants.csv")
    assert participants["alpha"].between(0.49, 0.51).all()
    assert participants["beta"].max() == 0.5


@pytest.mark.slow
def test_comparing_saved_fits_matches_refitting(cli, input_arguments, write, tmp_path):
    models = ["rl1", f"{write(USER_MODEL_SOURCE, 'user_model.py')}:last_outcome"]
    options = ("--by", "group", "--each", "condition", *DRAW_FLAGS)
    for k, model in enumerate(models):
        assert (
            cli("fit", *input_arguments, "--model", model, *options, "--out", tmp_path / str(k))[0]
            == 0
        )
    saved = ("compare", tmp_path / "0", tmp_path / "1")
    assert "holds no code" in cli(*saved)[2]
    assert "compared as they are" in cli(*saved, "--method", "mle")[2]
    assert cli(*saved, "--models", models[1], "--out", tmp_path / "saved")[0] == 0
    status, out, _ = cli(
        "compare",
        *input_arguments,
        "--models",
        ",".join(models),
        *options,
        "--out",
        tmp_path / "fresh",
    )
    assert status == 0
    assert "participant-loo, with the participant as the unit" in out
    for name in ("comparison.csv", "selection.csv", "evidence.csv"):
        assert (tmp_path / "saved" / name).read_text() == (tmp_path / "fresh" / name).read_text()
    assert len(pd.read_csv(tmp_path / "saved/comparison.csv")) == 3 * 2 * 9


@pytest.mark.slow
def test_robustness_and_symptoms(cli, input_arguments, tmp_path):
    _, out, _ = cli(
        "fit",
        *input_arguments,
        "--model",
        "rl2",
        "--fix",
        "start=0",
        "--by",
        "group",
        *DRAW_FLAGS,
        "--out",
        tmp_path / "fit",
    )
    assert "trialwise robustness" in out
    assert cli("robustness", tmp_path / "fit", "--out", tmp_path)[0] == 0
    assert set(pd.read_csv(tmp_path / "asymmetry.csv")["version"]) == {
        "as fitted",
        "rl4",
        "free start",
    }
    assert set(pd.read_csv(tmp_path / "priors.csv")["version"]) == {
        "as fitted",
        "flatter",
        "flattest",
    }
    options = ("--columns", "oci", "--covariates", "age,group", "--out", tmp_path)
    assert cli("symptoms", *input_arguments, "--model", "rl1", *DRAW_FLAGS, *options)[0] == 0
    assert (
        list(pd.read_csv(tmp_path / "symptoms.csv")["approach"])
        == ["hierarchical"] * 2 + ["two-stage"] * 2
    )


@pytest.mark.slow
def test_a_directory_of_inconsistent_fits_is_rejected(cli, input_arguments, tmp_path):
    fit = ("fit", *input_arguments, "--method", "map", "--model")
    cli(*fit, "rl1", "--out", tmp_path / "other")
    cli(*fit, "rl2", "--each", "condition", "--out", tmp_path / "fit")
    cli(
        *fit,
        "rl3",
        "--each",
        "condition",
        "--select",
        "condition=reward",
        "--out",
        tmp_path / "fit",
    )
    assert "differ in their model" in cli("compare", tmp_path / "fit", tmp_path / "other")[2]
    cli(*fit, "rl3", "--out", tmp_path / "fit")
    assert "others in its subdirectories" in cli("compare", tmp_path / "fit", tmp_path / "other")[2]


@pytest.mark.parametrize("invalid_flags", [("--criteria", "bic"), ("--formula", "alpha ~ group")])
def test_compare_validates_flags_before_fitting(cli, input_arguments, invalid_flags):
    status, _, errors = cli("compare", *input_arguments, "--models", "rl1,rl2", *invalid_flags)
    assert status == 1
    assert errors.startswith("Error: There is no ")
