"""The costs of startup, a user-defined model, idle SIMD lanes, and many participants.

    python benchmarks/scaling.py [startup] [own] [lanes] [people]

Peak memory is read as Linux reports it.
"""

import os
import resource
import sys
import tempfile
from statistics import geometric_mean, median

from common import DATA, measure_cpu_time, run_python

import trialwise as tw
from trialwise.compiler.instructions import SINGLE
from trialwise.modeling.binding import BoundModel

LIBRARIES = "cyclopts, h5netcdf, h5py, numba, pandas, scipy.special, xarray"
FIT_PROGRAM = """
import resource, sys, time, trialwise as tw
trials = tw.simulate(tw.TwoStep(trials=200), "hybrid", int(sys.argv[1]), seed=7).trials
start = time.process_time()
assert tw.fit(trials, "hybrid").converged
print(time.process_time() - start, resource.getrusage(0).ru_maxrss * 1024 / 1e9)
"""


def measure_process_time(*arguments):
    def get_child_cpu_time():
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    times = []
    for _ in range(8):
        start = get_child_cpu_time()
        run_python(*arguments)
        times.append(get_child_cpu_time() - start)
    return median(times[1:])


def benchmark_startup():
    with tempfile.TemporaryDirectory() as output_directory:
        fit = [
            "fit",
            DATA / "bandit/bavard2018/trials.csv",
            "--model",
            "rl2",
            "--out",
            output_directory,
        ]
        for command, imports in ((["--help"], "pandas"), (fit, LIBRARIES)):
            seconds = measure_process_time("-m", "trialwise", *command)
            import_seconds = measure_process_time("-c", f"import {imports}")
            print(
                f"{command[0]}: {seconds:.2f} s, {seconds / import_seconds:.2f} "
                f"times importing {imports}"
            )


@tw.model(task="bandit", alpha=tw.unit(), beta=tw.positive(), gamma=tw.real())
def own_rl3(p, state, trial):
    q = state.vector("q", size=trial.options)
    choice = trial.choose(p.beta * (q + p.gamma * trial.repeat))
    q[choice] += p.alpha * (trial.outcome(choice) - q[choice])


def benchmark_custom_model():
    trials, times = tw.simulate("reversal", "rl3", 80, seed=7).trials, {}
    for seed in range(6):
        for model in (own_rl3, tw.MODELS["rl3"].fix(start=0)):
            _, seconds = measure_cpu_time(lambda m=model, s=seed: tw.fit(trials, m, seed=s))
            times.setdefault(model.name, []).append(seconds)
    print(
        ", ".join(f"{name}: {geometric_mean(samples[1:]):.2f} s" for name, samples in times.items())
    )


def benchmark_lanes():
    directory = DATA / "bandit/dezfouli2019"
    ragged = tw.read_trials(directory / "trials.csv", directory / "participants.csv")
    cases = {"dezfouli2019": ragged} | {
        f"its {group} group": ragged.select(group=group)
        for group in ragged.participants["group"].unique()
    }
    cases["four options, 30 people"] = tw.simulate(tw.Drifting(arms=4), "rl3", 30, seed=7).trials
    for name, trials in cases.items():
        kernel = BoundModel(tw.MODELS["rl3"], trials, linked=True).compile_likelihood(
            SINGLE, gradient=True
        )
        layout = kernel.layout
        utilization = len(layout.rows) / layout.starts[-1] / layout.lane_count
        print(f"{name}: {1 - utilization:.0%} of {layout.lane_count} lanes are spare")


def benchmark_participants():
    costs = {}
    for participant_count in (20, 1000, 10_000):  # the first compiles
        costs[participant_count], gigabytes = map(
            float, run_python("-c", FIT_PROGRAM, participant_count).split()
        )
        print(
            f"{participant_count:,} people: {costs[participant_count]:.0f} CPU s, "
            f"peak {gigabytes:.2f} GB",
            flush=True,
        )
    print(f"Ten times the people cost {costs[10_000] / costs[1000]:.1f} times as much")


if __name__ == "__main__":
    print(f"{os.cpu_count()} cores")
    benchmarks = {
        "startup": benchmark_startup,
        "own": benchmark_custom_model,
        "lanes": benchmark_lanes,
        "people": benchmark_participants,
    }
    for name in sys.argv[1:] or benchmarks:
        benchmarks[name]()
