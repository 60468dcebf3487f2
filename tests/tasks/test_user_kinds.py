"""Task kinds and simulators that users define, and the conformance of every built-in task."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import trialwise as tw
from trialwise.tasks.lookup import TASKS

BALLOON_FILE = """
import numpy as np
import pandas as pd
import trialwise as tw


def inflate(state, trial):
    pumps = yield
    yield {"burst": pumps + 1 >= trial.column("limit")}


BALLOON = tw.TaskSpec(
    name="balloon",
    choices=(),
    measurements={"pumps": tw.Quantity("the number of pumps", low=1)},
    inputs={"limit": tw.Quantity("the pump that bursts it", low=1)},
    simulate_trial=inflate,
    measures=[tw.Measure("pumps", "number of pumps", lambda trials: trials.table["pumps"])],
)


class Balloons:
    kind = BALLOON

    def schedule(self, participants, rng):
        ids = np.repeat(range(participants), 40)
        return pd.DataFrame({"participant": ids, "limit": rng.integers(1, 6, len(ids))})


@tw.model(task=Balloons(), risk=tw.real(typical=0.5, spread=0.5), caution=tw.positive(typical=1))
def cautious(p, state, trial):
    last_burst = state.scalar("last_burst")
    trial.observe(tw.OrderedLogistic(p.risk - p.caution * last_burst, [-1, 0, 1]))
    state.last_burst = trial.column("burst")


def burst_rate(trials):
    return trials.table["burst"].mean()
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", TASKS)
def test_built_in_task_passes_the_conformance_checks(name):
    result = tw.check_task(name, "transfer" if name == "transfer" else None)
    assert "saved trials give the same likelihood" in set(result.checks["check"])


@pytest.mark.slow
def test_check_task_finds_a_schedule_that_ignores_the_seed():
    class Unseeded(tw.Drifting):
        def schedule(self, participants, rng):
            return super().schedule(participants, np.random.default_rng())

    with pytest.raises(tw.TrialwiseError, match="reproducible schedule"):
        tw.check_task(Unseeded())


class CriterionReversal:
    """The better option changes after three correct choices in a row."""

    kind = "bandit"
    outcome_range = (0, 10)

    def schedule(self, participants, rng):
        return pd.DataFrame({"participant": np.repeat(range(participants), 80)})

    def simulate_trial(self, state, trial):
        better, streak = state.scalar("better"), state.scalar("streak")
        pays_better = trial.draw_uniform() < 0.8
        wins = {f"outcome{k + 1}": 10 * ((better == k) == pays_better) for k in range(2)}
        choice = yield {"better": better + 1, **wins}
        streak = tw.where(choice == better, streak + 1, 0)
        state.better = tw.where(streak == 3, 1 - better, better)
        state.streak = tw.where(streak == 3, 0, streak)


def test_reversals_can_depend_on_performance():
    tw.check_task(CriterionReversal())
    table = tw.simulate(CriterionReversal(), "rl1", 30, seed=1).trials.table
    for _, rows in table.groupby("participant"):
        better, streak, expected = 1, 0, []
        for choice in rows["choice"]:
            expected.append(better)
            streak = streak + 1 if choice == better else 0
            better, streak = (3 - better, 0) if streak == 3 else (better, streak)
        assert_array_equal(rows["better"], expected)
    assert table["better"].nunique() == 2
    mean_outcomes = table.groupby(table["choice"] == table["better"])["outcome"].mean()
    assert mean_outcomes.tolist() == pytest.approx([2, 8], abs=0.5)


@pytest.mark.slow
def test_kind_in_a_users_file_runs_from_simulation_to_report(cli, write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(BALLOON_FILE, "balloon.py")
    assert len(tw.check_model("balloon.py:cautious").recovery) == 2
    tw.check_task("balloon.py:Balloons", "balloon.py:cautious")
    study = tw.simulate("balloon.py:Balloons", "balloon.py:cautious", 12, seed=1)
    table = study.trials.table
    assert_array_equal(table["burst"], table["pumps"] >= table["limit"])
    study.save("data")
    assert cli("init", "data/trials.csv", "--kind", "balloon.py:BALLOON")[0] == 0
    text = (tmp_path / "study.toml").read_text()
    assert 'kind = "balloon.py:BALLOON"' in text
    write(
        text + '[models]\nnames = "balloon.py:cautious"\n[recovery]\nruns = 1\n'
        '[predictive]\nruns = 40\nstatistics = "balloon.py:burst_rate"\n',
        "study.toml",
    )
    assert tw.run_study("study.toml", out="results", workers=2).is_complete
    checks = pd.read_csv(tmp_path / "results/results/predictive/checks.csv")
    assert checks["measure"].tolist() == ["pumps", "burst_rate"]
    assert checks["observed"].tolist() == pytest.approx(table[["pumps", "burst"]].mean().tolist())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["schurr2024", "blain2020"])
def test_real_table_runs_through_init_recovery_and_predictive_checks(name, shared, cli, tmp_path):
    (source,) = shared.glob(f"data/*/{name}/trials.csv")
    participant_ids = ",".join(f"p{index:03}" for index in range(1, 11))
    file = tmp_path / "study.toml"
    assert cli("init", source, "--out", file, "--select", f"participant={participant_ids}")[0] == 0
    text = file.read_text().replace("runs = 200", "runs = 40")
    file.write_text(text + "[recovery]\nruns = 1\ncompare = false\n")
    report = tw.run_study(file, out=tmp_path / "results", workers=1)
    assert report.is_complete
    assert {"behaviour", "models", "recovery", "predictive"} <= set(report.computed)
