"""A default study report claims nothing that an omitted parameter or predictor can explain."""

import re

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import trialwise as tw
from trialwise.inference.refitting import refit

DATA = '[data]\ntrials = "trials.csv"\nparticipants = "people.csv"\n'
RATE_CLAIM = re.compile(
    r"alpha_pos was (above|below)|\(alpha_(pos|neg)\) (was (high|low)er|rose|fell)"
)


def run_simulated_study(directory, tables, *, gamma=(0, 0), logit_alpha_pos=(-0.4, -0.4)):
    """`gamma` and `logit_alpha_pos` are the means of the controls and the patients."""
    rng = np.random.default_rng(1)
    participants = pd.DataFrame({"participant": [f"s{index + 1:02}" for index in range(40)]})
    truth = participants.assign(
        alpha_pos=expit(rng.normal(np.repeat(logit_alpha_pos, 20), 0.3)),
        alpha_neg=expit(rng.normal(-0.4, 0.3, 40)),
        beta=np.exp(rng.normal(1.3, 0.2, 40)),
        gamma=rng.normal(np.repeat(gamma, 20), 0.05),
    )
    task = tw.Reversal(sessions=2, conditions=("reward",))
    trials = tw.simulate(task, "rl4", parameters=truth, seed=1).trials.table
    columns = ["participant", "session", "trial", "choice", "outcome"]
    trials[columns].to_csv(directory / "trials.csv", index=False)
    participants.assign(
        group=np.repeat(["control", "patient"], 20),
        age=rng.integers(20, 60, 40),
        score=truth["gamma"],
    ).to_csv(directory / "people.csv", index=False)
    (directory / "study.toml").write_text(DATA + tables)
    report = tw.run_study(directory / "study.toml", workers=1)
    assert report.is_complete, report.cautions
    return report


@pytest.mark.slow
def test_perseveration_is_not_claimed_as_an_effect_on_a_learning_rate(tmp_path):
    tables = """
    [models]
    names = "rl2"
    bayes_factors = false
    [per_person]
    starts = 4
    [symptoms]
    columns = "score"
    hierarchical = false
    """
    findings = run_simulated_study(tmp_path, tables, gamma=(0, 0.4)).findings
    assert not [text for text in findings if RATE_CLAIM.search(text)]
    explained = " ".join(text for text in findings if text.startswith("Perseveration could"))
    assert "between alpha_pos and alpha_neg" in explained
    assert "(alpha_pos) (difference" in explained
    assert "(alpha_pos) (logit-scale difference" in explained


@pytest.mark.slow
def test_real_asymmetry_is_claimed(tmp_path):
    tables = '[models]\nnames = "rl2"\nformula = "alpha_pos ~ group"\nbayes_factors = false'
    text = " ".join(run_simulated_study(tmp_path, tables, logit_alpha_pos=(-0.4, 1.5)).findings)
    assert "(alpha_pos) was higher in" in text
    assert "alpha_pos was above alpha_neg" in text


@pytest.mark.slow
def test_model_without_the_named_parameter_is_adjusted(tmp_path):
    tables = """
    [models]
    names = ["rl1", "rl3"]
    use = "rl1"
    formula = ["gamma ~ group", "alpha ~ age"]
    bayes_factors = false
    """
    run_simulated_study(tmp_path, tables)
    rl1, rl3 = (tw.load(tmp_path / "results/fits" / name) for name in ("rl1", "rl3"))
    expected = {name for name in rl3.plan.names if "gamma" not in name}
    assert set(rl1.plan.names) == expected
    assert rl1.effects[["parameter", "term"]].to_numpy().tolist() == [["alpha", "age"]]
    assert set(refit(rl3, tw.MODELS["rl1"], method="em").plan.names) == expected
