"""The rates at which read_trials rejects correctly coded and miscoded trials.

Usage: python benchmarks/miscoding.py [STUDY_COUNT]
"""

import sys
import warnings

import numpy as np
import pandas as pd

import trialwise as tw

COLUMNS = ["participant", "session", "trial", "condition", "choice", "outcome", "side1"]


def classify_reading(table: pd.DataFrame) -> str:
    try:
        with warnings.catch_warnings(action="ignore", category=tw.DataWarning):
            messages = tw.read_trials(table).warnings
    except tw.DataError:
        return "refused"
    return "warned" if messages else "accepted"


def create_variants(table: pd.DataFrame, rng: np.random.Generator) -> dict[str, pd.DataFrame]:
    return {
        "correct": table,
        "unused column": table.assign(jitter=rng.integers(3, size=len(table))),
        "side-coded": table.assign(choice=np.where(table["choice"] == table["side1"], 1, 2)),
        "unmapped pair": table.rename(columns={"condition": "kind"}),
    }


def main(study_count: int) -> None:
    task, rng = tw.Reversal(conditions=("reward", "avoidance")), np.random.default_rng(0)
    rows = []
    for alpha, beta in [(0.1, 1), (0.2, 2), (0.3, 5)]:
        for participant_count in (30, 10):
            parameters, total_count = (
                {"alpha": alpha, "beta": beta},
                participant_count * study_count,
            )
            pooled = tw.simulate(task, "rl1", total_count, parameters, seed=0).trials.table[COLUMNS]
            for _, study in pooled.groupby(pooled["participant"].cat.codes // participant_count):
                for name, table in create_variants(study, rng).items():
                    rows.append((alpha, beta, participant_count, name, classify_reading(table)))
    results = pd.DataFrame(rows, columns=["alpha", "beta", "people", "table", "result"])
    print(results.value_counts().unstack(fill_value=0).to_string())


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 20)
