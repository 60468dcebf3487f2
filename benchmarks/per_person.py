"""Per-participant maximum likelihood against cpm-toolbox: RL1, 200 trials, 10 starts.

python benchmarks/per_person.py PYTHON, where PYTHON has cpm-toolbox[numba] installed.
"""

import json
import subprocess
import sys
import tempfile
from os import environ
from pathlib import Path

import numpy as np
from common import measure_cpu_time

START_COUNT = 10


def run_baseline(file):
    import pandas as pd
    from cpm.applications.reinforcement_learning import RLRW
    from cpm.optimisation import FminBound, minimise

    table = pd.read_csv(file)

    def fit(rows):
        np.random.seed(1)
        first = rows[rows["ppt"] == rows["ppt"].iloc[0]]
        model = RLRW(first, dimensions=2, parameters_settings=[[0.5, 0, 1], [5, 0, 10]])
        search = FminBound(
            model,
            rows.groupby("ppt"),
            number_of_starts=START_COUNT,
            minimisation=minimise.LogLikelihood.bernoulli,
            approx_grad=True,
        )
        search.optimise(display=False)
        return [-float(row["fun"]) for row in search.fit]

    fit(table.head(200))  # compiles
    print(json.dumps(measure_cpu_time(lambda: fit(table))))


def main(python):
    import trialwise as tw

    model = tw.MODELS["rl1"].fix(start=0.5)  # as in cpm-toolbox
    for participant_count in (10, 30):
        trials = tw.simulate(
            tw.Reversal(1, 200, ("reward",)), model, participant_count, seed=1
        ).trials

        def fit(trials=trials):
            return tw.fit(trials, model, method="mle", starts=START_COUNT, bounds={"beta": (0, 10)})

        log_likelihoods = fit().participants["log_likelihood"]
        seconds = np.median([measure_cpu_time(fit)[1] for _ in range(7)])
        table = trials.table
        baseline_table = (
            table[["participant"]]
            .set_axis(["ppt"], axis=1)
            .assign(
                arm_left=1,
                arm_right=2,
                reward_left=table["outcome1"],
                reward_right=table["outcome2"],
                response=table["choice"].astype(int) - 1,
                observed=table["choice"].astype(int) - 1,
            )
        )
        with tempfile.TemporaryDirectory() as directory:
            baseline_table.to_csv(file := Path(directory, "trials.csv"), index=False)
            for name, without_numba in (("as pip installs it", "1"), ("with its numba extra", "0")):
                command, env = (
                    [python, __file__, "--peer", file],
                    {"CPM_DISABLE_JIT": without_numba},
                )
                process = subprocess.run(
                    command, env=environ | env, check=True, stdout=subprocess.PIPE
                )
                optima, baseline_seconds = json.loads(process.stdout.splitlines()[-1])
                gain = log_likelihoods - optima
                print(
                    f"{participant_count} people, {name}: {baseline_seconds:.2f} s "
                    f"against {seconds:.3f} s, "
                    f"{baseline_seconds / seconds:.0f} times. Our log-likelihood is higher by "
                    f"{gain.min():.1e} to {gain.max():.1e}."
                )


if __name__ == "__main__":
    run_baseline(sys.argv[2]) if sys.argv[1] == "--peer" else main(sys.argv[1])
