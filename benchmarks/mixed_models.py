"""Logistic mixed models against lme4, on the same rows and formulas, in CPU seconds.

    python benchmarks/mixed_models.py [CASE ...]

Needs R with lme4, which takes several minutes on Gillan's data.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import geometric_mean, median

import pandas as pd
from common import DATA, SHARED, measure_cpu_time

import trialwise as tw

REFERENCE = {"wyckmans2019": "control", "dezfouli2019": "healthy"}


def load_case_rows(case):
    name, _, condition = case.partition("_")
    (directory,) = DATA.glob(f"*/{name}")
    participants_file = directory / "participants.csv"
    trials = tw.read_trials(
        directory / "trials.csv", participants_file if participants_file.exists() else None
    )
    trials = trials.select(condition=condition) if condition else trials
    covariates = trials.participants.copy()
    for column in covariates.columns.intersection(["age", "iq", "oci_total"]):
        covariates[column] = (covariates[column] - covariates[column].mean()) / covariates[
            column
        ].std()
    rows = tw.stay_rows(trials) if trials.kind.state_count else tw.history_rows(trials)
    return rows.join(covariates, on="participant")


def main(names):
    print("| Case | Rows | lme4, CPU s | trialwise, CPU s | Ratio | Gain in log-likelihood |")
    ratios = []
    for case in json.loads((SHARED / "reference/lme4.json").read_text()):
        name, formula = case["name"], case["formula"]
        if names and name not in names:
            continue
        level = [REFERENCE[name]] if name in REFERENCE else []
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "rows.csv")
            load_case_rows(name).to_csv(path, index=False)
            rows = pd.read_csv(path)  # both tools read the same CSV file
            command = ["Rscript", SHARED / "peers/lme4_baseline.R", path, formula, *level]
            stdout = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        baseline = {key: float(value) for key, value in re.findall(r"^(\w+) (\S+) $", stdout, re.M)}

        def fit_model(formula=formula, rows=rows, level=level):
            return tw.glmm(formula, rows, reference=dict(zip(["group"], level, strict=False)))

        gain = fit_model().log_likelihood - baseline["log_likelihood"]
        seconds = median(measure_cpu_time(fit_model)[1] for _ in range(5))
        ratio = baseline["cpu_seconds"] / seconds
        ratios += [ratio] * (baseline["cpu_seconds"] > 5)
        print(
            f"| {name} | {len(rows):,} | {baseline['cpu_seconds']:.1f} | {seconds:.3f} "
            f"| {ratio:.0f} | {gain:+.3f} |",
            flush=True,
        )
    if ratios:
        print(f"Geometric mean where lme4 takes over 5 s: {geometric_mean(ratios):.0f} times")


if __name__ == "__main__":
    main(sys.argv[1:])
