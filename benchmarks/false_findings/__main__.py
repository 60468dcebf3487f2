"""False-positive rates of the default analyses, with one assumption violated at a time.

python benchmarks/false_findings [MODULE [STUDY_COUNT]]

Each module yields a description, a number of simulated studies, and measured rates.
"""

import sys
from importlib import import_module

STUDY_COUNTS = {"formulas": 500, "starting_values": 500, "bayes_factors": 100, "imaging": 300}


def main(module_name=None, study_count=None):
    for name in [module_name] if module_name else STUDY_COUNTS:
        rows = import_module(name).run_checks(int(study_count or STUDY_COUNTS[name]))
        for description, count, measures in rows:
            values = "; ".join(f"{measure} {value:.3g}" for measure, value in measures.items())
            print(f"{description} ({count} studies): {values}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
