"""What users' own rules can do, each against the same rule in plain Python."""

import math
from collections import defaultdict

import longhand
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit, log_softmax

import trialwise as tw

bandit = tw.model(task="bandit", alpha=tw.unit(), beta=tw.positive())
ALPHA, BETA = 0.35, 2.5


@pytest.fixture
def table():
    table, rng = (
        longhand.draw_bandit_trials(5, participant_count=3, trials=60),
        np.random.default_rng(5),
    )
    return table.assign(
        side=rng.integers(0, 2, len(table)),
        forgone=rng.integers(-1, 2, len(table)),
        picture=rng.choice(list("ABCDE"), len(table)),
    )


def assert_matches_reference(model, table, step, **reading):
    """`step(variables, row, choice)` returns a trial's logits, and updates `variables`."""
    expected = defaultdict(float)
    for (participant, _), rows in table.dropna(subset="choice").groupby(["participant", "session"]):
        variables = {}
        for row in rows.itertuples():
            logits = step(variables, row, int(row.choice) - 1)
            expected[participant] += log_softmax(logits)[int(row.choice) - 1] * (
                row.condition != "neutral"
            )
    trials = tw.read_trials(table, **reading)
    parameters = longhand.repeat_parameters(table, alpha=ALPHA, beta=BETA)
    assert_allclose(tw.log_likelihood(trials, model, parameters), list(expected.values()), 1e-11)
    numeric_gradient = longhand.compute_finite_differences(trials, model, parameters)
    assert_allclose(tw.gradient(trials, model, parameters), numeric_gradient, 1e-5, 1e-6)


def test_state_can_span_pairs_and_learn_from_unscored_trials(table):
    @bandit
    def motor(p, state, trial):
        q = state.vector("q", size=2)
        habit = state.vector("habit", size=2, per="session")
        side = trial.column("side")
        choice = trial.choose(p.beta * (q + tw.vector([habit[side], habit[1 - side]])))
        q[choice] += p.alpha * (trial.outcome(choice) - q[choice])
        habit *= 0.5
        habit[tw.where(choice == 0, side, 1 - side)] += 1

    def step(variables, row, choice):
        q, habit = (variables.setdefault(k, np.zeros(2)) for k in (row.condition, "habit"))
        logits = BETA * (q + habit[[row.side, 1 - row.side]])
        q[choice] += ALPHA * (row.outcome - q[choice])
        habit *= 0.5
        habit[row.side ^ choice] += 1
        return logits

    assert_matches_reference(motor, table, step)


def test_state_can_belong_to_a_stimulus(table):
    shown = np.random.default_rng(5).permuted(np.tile(list("ABCDE"), (len(table), 1)), axis=1)
    table = table.assign(stimulus1=shown[:, 0], stimulus2=shown[:, 1])

    @bandit
    def transfer(p, state, trial):
        q = state.vector("q", size=trial.options, per="stimulus", start=0.25)
        choice = trial.choose(p.beta * q + trial.repeat)
        q[choice] += p.alpha * (trial.outcome(choice) - q[choice])

    def step(variables, row, choice):
        shown = [row.stimulus1, row.stimulus2]
        q = np.array([variables.setdefault(name, 0.25) for name in shown])
        logits = BETA * q + (np.arange(2) == variables.get(row.condition))
        variables[shown[choice]] += ALPHA * (row.outcome - q[choice])
        variables[row.condition] = choice
        return logits

    assert_matches_reference(transfer, table, step)


def test_forgone_outcomes_share_the_scale_and_starts_can_be_parameters(table):
    @bandit
    def counterfactual(p, state, trial):
        q = state.vector("q", size=2, start=[p.alpha**2, 0])
        choice = trial.choose(p.beta * q)
        q[choice] += p.alpha * (trial.outcome(choice) - q[choice])
        q[1 - choice] += p.alpha / 2 * (trial.outcome(1 - choice) - q[1 - choice])

    def step(variables, row, choice):
        q = variables.setdefault(row.condition, np.array([ALPHA**2, 0]))
        logits = BETA * q
        q[choice] += ALPHA * (row.outcome / 10 - q[choice])
        q[1 - choice] += ALPHA / 2 * (row.forgone / 10 - q[1 - choice])
        return logits

    assert_matches_reference(
        counterfactual, table.eval("outcome = outcome * 10\nforgone = forgone * 10"), step
    )


def test_every_function_and_its_derivative(table):
    @bandit
    def all_functions(p, state, trial):
        q = state.vector("q", size=2)
        surprise = state.scalar("surprise")
        bonus = tw.vector([0, 0])
        bonus[trial.previous_choice] += tw.sqrt(surprise)
        choice = trial.choose(p.beta * q / (1 + tw.exp(-surprise)) + bonus)
        delta = trial.outcome(choice) - q[choice]
        is_large = (abs(delta) > 0.9) & ~(delta < 0) | (tw.sum(q) < -0.77)
        q[choice] += tw.sigmoid(p.alpha - surprise) * delta + is_large * 0.01
        state.surprise += tw.log(1 + tw.abs(delta) ** p.alpha) * tw.min(tw.max(q) + 2, p.beta) / 9

    def step(variables, row, choice):
        q, surprise, last = variables.get(row.condition, (np.zeros(2), 0, None))
        logits = BETA * q * expit(surprise) + math.sqrt(surprise) * (np.arange(2) == last)
        delta = row.outcome - q[choice]
        is_large = delta > 0.9 or q.sum() < -0.77
        q[choice] += expit(ALPHA - surprise) * delta + is_large * 0.01
        surprise += math.log(1 + abs(delta) ** ALPHA) * min(q.max() + 2, BETA) / 9
        variables[row.condition] = q, surprise, choice
        return logits

    assert_matches_reference(all_functions, table, step)


def test_unavailable_options_are_masked():
    table = longhand.draw_bandit_trials(6, options=3)
    table["closed"] = (table["choice"].fillna(1) + table["trial"] % 2) % 3

    @bandit
    def offered(p, state, trial):
        q = state.vector("q", size=trial.options)
        is_closed = tw.vector(range(trial.options)) == trial.column("closed")
        choice = trial.choose(p.beta * tw.where(is_closed, -math.inf, q))
        q[choice] += p.alpha * (trial.outcome(choice) - q[choice])

    def step(variables, row, choice):
        q = variables.setdefault(row.condition, np.zeros(3))
        logits = np.where(np.arange(3) == row.closed, -np.inf, BETA * q)
        q[choice] += ALPHA * (row.outcome - q[choice])
        return logits

    assert_matches_reference(offered, table, step, options=3)


def test_an_incomplete_trial_changes_no_state_wherever_the_rule_writes():
    @tw.model(task="two-step", alpha=tw.unit(), beta=tw.positive())
    def counting(p, state, trial):
        trial.record(count=state.scalar("count"), previous=trial.previous_choice)
        state.count += trial.column("pause")
        first = trial.choose([0, p.alpha * state.count])
        trial.record(reached=trial.state(first))
        state.count += 10
        trial.choose([0, p.beta])
        state.count += 100

    nan = np.nan
    columns = {
        "choice1": [1, nan, 2, 1, 1],
        "state": [1, nan, nan, 2, 1],
        "choice2": [1, 1, 1, nan, 1],
    }
    table = pd.DataFrame({"participant": "a", **columns, "reward": 1, "pause": [1, nan, 1, 1, 1]})
    parameters = longhand.repeat_parameters(table, alpha=ALPHA, beta=BETA)
    signals = tw.signals(tw.read_trials(table), counting, parameters)
    assert_allclose(signals["count"], [0, 111, 111, 111, 111])
    assert_allclose(signals["previous"], [-1, 0, 0, 1, 0])
    assert_allclose(signals["reached"], [0, nan, nan, 1, 0])
    assert_allclose(signals["log_likelihood"][1:3], [0, np.log(expit(112 * ALPHA))])
    assert np.isfinite(tw.gradient(tw.read_trials(table), counting, parameters)).all(axis=None)


def test_matrices_follow_numpy():
    def calculate(m, v):
        m[:, 1] = v
        return {"column": m[:, 0], "left": v @ m, "right": m @ v, "mixed": np.eye(2)[::-1] @ v}

    @bandit
    def algebra(p, state, trial):
        trial.record(**calculate(tw.vector([[1, 2], [3, 4]]), tw.vector([p.alpha, p.beta])))
        trial.choose([0, p.alpha * p.beta])

    table = pd.DataFrame({"participant": ["a"], "choice": 1, "outcome": 1})
    parameters = longhand.repeat_parameters(table, alpha=ALPHA, beta=BETA)
    signals = tw.signals(tw.read_trials(table), algebra, parameters)
    for name, expected in calculate(np.array([[1.0, 2], [3, 4]]), np.array([ALPHA, BETA])).items():
        assert_allclose(signals.filter(like=name).iloc[0], expected)


def test_the_start_can_be_set_or_estimated():
    table = pd.DataFrame({"participant": "a", "choice": [1, 1], "outcome": [1, 0]})
    trials, rl1 = tw.read_trials(table), tw.MODELS["rl1"]
    parameters = longhand.repeat_parameters(table, alpha=0.5, beta=1)
    assert list(tw.signals(trials, rl1.fix(start=0.5), parameters)["value"]) == [0.5, 0.75]
    assert list(tw.signals(trials, "rl1", parameters.assign(start=-1))["value"]) == [
        -1,
        0,
    ]


@pytest.mark.slow
def test_a_rule_that_loses_precision_in_float32_is_sampled_in_float64():
    @bandit
    def decaying(p, state, trial):
        q = state.vector("q", size=2)
        q *= tw.exp(-0.05 * tw.min(trial.column("clock") - state.scalar("last", start=-1e3), 9))
        state.last = trial.column("clock")
        choice = trial.choose(p.beta * q)
        q[choice] += p.alpha * (trial.outcome(choice) - q[choice])

    table = tw.simulate("reversal", "rl1", 10, seed=1).trials.table
    early, late = (
        tw.fit(tw.read_trials(table.assign(clock=table["trial"] + start)), decaying).population
        for start in (0, 1.7e9)
    )
    assert_allclose(late["mean"], early["mean"], atol=0.06)


def test_a_parameter_whose_range_is_too_wide_is_rejected(table):
    @tw.model(task="bandit", noise=tw.real())
    def square_root(p, state, trial):
        trial.choose([0, tw.sqrt(p.noise)])

    with pytest.raises(tw.RuleError, match=r"with noise = -.*tw.positive"):
        tw.fit(tw.read_trials(table), square_root)


def test_exp_and_log_are_accurate_over_their_range():
    @bandit
    def functions(p, state, trial):
        trial.record(exp=tw.exp(trial.column("x")), log=tw.log(trial.column("y")))
        trial.choose([0, p.alpha * p.beta])

    x = np.r_[np.linspace(-700, 700, 999), -800, 800, 0]
    y = np.r_[np.geomspace(1e-300, 1e300, 500), np.linspace(0.5, 2, 499), 0, -1, 1]
    table = pd.DataFrame({"participant": "a", "choice": 1, "outcome": 1, "x": x, "y": y})
    parameters = longhand.repeat_parameters(table, alpha=ALPHA, beta=BETA)
    signals = tw.signals(tw.read_trials(table), functions, parameters)
    with np.errstate(all="ignore"):
        assert_allclose(signals["exp"], np.exp(x), rtol=1e-15)
        assert_allclose(signals["log"], np.log(y), rtol=1e-15)


RULE_ERRORS = [
    ("if p.alpha > 0.5: q[choice] = 1", "tw.where"),
    ("q[choice] = max(p.alpha, q[choice])", "tw.max"),
    ("q[choice] = math.exp(p.alpha)", "tw.exp"),
    ("q[choice] = np.exp(p.alpha)", "tw.exp"),
    ("q[choice] = [p.alpha, 0][choice]", "tw.vector"),
    ("q[choice] = p.alpah", "Did you mean 'alpha'"),
    ("q[2] = p.alpha", "counting starts at 0"),
    ("q += p.alpha * trial.previous_choice", "trial.repeat"),
    ("state.value = p.alpha", "Declare it first"),
    ("trial.choose(p.alpha * q)", "only 1 choice"),
    ("q[choice] = trial.column('outcome')", "trial.outcome"),
    ("q += tw.vector([p.alpha, 1, 2])", "2 and 3 entries"),
    ("state.q = q * p.alpha; q[choice] += 1", ".copy()"),
    ("q += p.alpha * tw.max([q, q])", "one row or column"),
    ("q += p.alpha * [1, 0]", "wrap it in tw.vector"),
    ("q[choice] = undefined", "NameError"),
]


def create_rule_ending_in(line, tmp_path):
    source = (
        "def mine(p, state, trial):\n"
        "    q = state.vector('q', size=2)\n"
        "    choice = trial.choose(p.beta * q)\n"
        f"    {line}\n"
    )
    path, names = tmp_path / "mine.py", {"tw": tw, "np": np, "math": math}
    path.write_text(source)
    exec(compile(source, path, "exec"), names)
    return bandit(names["mine"])


def compute_log_likelihood(model, table):
    parameters = longhand.repeat_parameters(table, alpha=ALPHA, beta=BETA)
    return tw.log_likelihood(tw.read_trials(table), model, parameters)


@pytest.mark.parametrize(("line", "remedy"), RULE_ERRORS)
def test_a_rule_error_is_shown_with_its_line_and_remedy(line, remedy, table, tmp_path):
    with pytest.raises(tw.RuleError) as error_info:
        compute_log_likelihood(create_rule_ending_in(line, tmp_path), table)
    assert f"mine.py, line 4):\n    {line}\n" in str(error_info.value)
    assert remedy in str(error_info.value)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("q = q + p.alpha", "does not store its state 'q'"),
        ("q[choice] += p.alpha; q = q * 0.9", "does not store its state 'q'"),
        ("q[choice] += 1", "alpha, that affects no response"),
        ("q[choice + 1] += p.alpha", r"no finite likelihood at the DataFrame, row \d+"),
        ("q[choice] = tw.log(-p.alpha)", "no finite likelihood"),
        ("q[choice] += p.alpha * trial.column('sides')", "Did you mean 'side'"),
        ("q[choice] += p.alpha * trial.column('picture')", r"row \d+: picture is '.'"),
    ],
)
def test_silent_rule_errors_are_detected(line, message, table, tmp_path):
    with pytest.raises(tw.TrialwiseError, match=message):
        compute_log_likelihood(create_rule_ending_in(line, tmp_path), table)
