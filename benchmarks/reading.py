"""Reading and checking Gillan's trials, against pandas.read_csv.

python benchmarks/reading.py
"""

from statistics import median

import pandas as pd
from common import DATA, measure_cpu_time

import trialwise as tw
from trialwise.data.summary import summarize_trials

PATH = DATA / "two_step/gillan2016/trials.csv"
CALLS = {
    "pandas.read_csv": lambda: pd.read_csv(PATH),
    "tw.read_trials": lambda: tw.read_trials(PATH),
    "tw.read_trials, and the summary that check prints": lambda: summarize_trials(
        tw.read_trials(PATH)
    ),
}

if __name__ == "__main__":
    rounds = [[measure_cpu_time(function)[1] for function in CALLS.values()] for _ in range(15)]
    times = [median(column) for column in zip(*rounds, strict=True)]
    for name, seconds in zip(CALLS, times, strict=True):
        print(f"{name}: {1000 * seconds:.0f} ms, {seconds / times[0]:.2f} times")
