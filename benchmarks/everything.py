"""Every feature's time and memory, by the command line, the library and a study file.

python benchmarks/everything.py [FEATURE ...] [--sizes small usual large]

Each run is a fresh process that reads its inputs and saves its results in an empty directory. Cold
is the command on the small input, with an empty cache. Memory is the peak of the largest process,
so workers are not summed. A study also does what its part needs, and writes a report: it fits
where the others load a fit, and follows a first level with a group test. It has one part for
describe and history. raw_scans.py times preprocessing and morphometry.
"""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from string import Template

from common import run_python

# Calibration takes at least 20 runs. Prediction takes at least 40, so it scales by participants.
SIZES = {
    "small": {"participant_count": 12, "scanned_count": 4, "runs": 1, "calibrations": 20},
    "usual": {"participant_count": 60, "scanned_count": 8, "runs": 2, "calibrations": 20},
    "large": {"participant_count": 600, "scanned_count": 80, "runs": 20, "calibrations": 200},
}
PYTHON_PREAMBLE = """
import os, trialwise as tw
def load_trials(name="trials.csv"): return tw.read_trials(name, "people.csv")
def load_participants(): return tw.read_table("people.csv")
def save(*tables, figure=None):
    os.mkdir("out")
    for k, table in enumerate(tables): table.to_csv(f"out/{k}.csv")
    for suffix in ("png", "svg") if figure else (): figure.savefig(f"out/figure.{suffix}")
"""
STUDY_PREAMBLE = 'data = { trials = "trials.csv", participants = "people.csv" }\n'
PARTICIPANT_OPTIONS = "--participants people.csv --out out"
TRIAL_OPTIONS = f"trials.csv {PARTICIPANT_OPTIONS}"
RL2 = 'models.names = "rl2"\n'
SAVE_MIXED_MODEL = (
    "save(r.coefficients, r.person_effects, figure=tw.plots.coefficients(r.coefficients))"
)
GLMM = "stay ~ reward * transition + (reward * transition | participant)"
FORMULA = "alpha_neg ~ group + age"

# The command, the same work in Python, and the study's tables.
FEATURES = {
    "check": (
        "check trials.csv --participants people.csv",
        "from trialwise.data.summary import summarize_trials; "
        "print(summarize_trials(load_trials()))",
        "",
    ),
    "exclusions": (
        f"exclusions {TRIAL_OPTIONS}",
        "save(tw.exclusions(load_trials()))",
        "[exclusions]",
    ),
    "demographics": (
        "demographics people.csv --out out",
        "save(tw.demographics(load_participants(), 'group'))",
        'demographics.columns = ["gender", "age", "symptom"]',
    ),
    "match": (
        "match people.csv --out out",
        "r = tw.match_controls(load_participants(), 'group')\n"
        "save(r.pairs, r.samples, r.balance, figure=tw.plots.balance(r.balance))",
        "[matching]",
    ),
    "describe": (
        f"describe learning-curve {TRIAL_OPTIONS} --by group",
        "r = tw.learning_curve(load_trials(), 'group')\n"
        "save(r, tw.group_means(r, ['accuracy']), figure=tw.plots.curve(r))",
        None,
    ),
    "history": (
        f"history {TRIAL_OPTIONS} --by group",
        "r = tw.history_regression(load_trials(), 'group')\n"
        "save(r.effects, r.coefficients, r.models, figure=tw.plots.coefficients(r.effects))",
        "[behaviour]",
    ),
    "stay": (
        f"stay steps.csv {PARTICIPANT_OPTIONS} --by group",
        f"r = tw.stay_regression(load_trials('steps.csv'), 'group'); {SAVE_MIXED_MODEL}",
        "[behaviour]",
    ),
    "glmm": (
        f"glmm stays.csv --formula '{GLMM}' --out out",
        f"r = tw.glmm('{GLMM}', tw.read_table('stays.csv')); {SAVE_MIXED_MODEL}",
        None,
    ),
    "test": (
        "test ancova people.csv --columns symptom --covariates age --out out",
        "r = load_participants()\n"
        "save(tw.ancova(r, 'symptom', 'group', ['age']), figure=tw.plots.measure(r, 'symptom'))",
        None,
    ),
    "fit-mcmc": (
        f"fit {TRIAL_OPTIONS} --model rl2 --by group",
        "tw.fit(load_trials(), 'rl2', by='group').save('out')",
        RL2,
    ),
    "fit-formula": (
        f"fit {TRIAL_OPTIONS} --model rl2 --formula '{FORMULA}'",
        f"tw.fit(load_trials(), 'rl2', formula='{FORMULA}').save('out')",
        f'{RL2}models.formula = "{FORMULA}"',
    ),
    **{
        f"fit-{method}": (
            f"fit {TRIAL_OPTIONS} --model rl2 --by group --method {method}",
            f"tw.fit(load_trials(), 'rl2', by='group', method='{method}').save('out')",
            f'{RL2}models.method = "{method}"',
        )
        for method in ("vi", "em")
    },
    "fit-mle": (
        f"fit {TRIAL_OPTIONS} --model rl2 --method mle",
        "tw.fit(load_trials(), 'rl2', method='mle').save('out')",
        f'{RL2}per_person.method = "mle"',
    ),
    "compare": (
        f"compare {TRIAL_OPTIONS} --models rl1,rl2 --by group --criteria waic",
        "t = load_trials()\n"
        "fits = {m: tw.fit(t, m, by='group', bayes_factors=False) for m in ('rl1', 'rl2')}\n"
        "r = tw.compare(fits, by='group', criteria=['waic'])\n"
        "save(r.table, r.selection, r.participants, figure=r.plot())\n"
        "for name, fit in fits.items(): fit.save(f'out/{name}')",
        'models.names = ["rl1", "rl2"]',
    ),
    "robustness": (
        "robustness fit --out out",
        "fit = tw.load('fit'); save(tw.prior_sensitivity(fit).table, tw.asymmetry(fit).table)",
        f"{RL2}[robustness]",
    ),
    "symptoms": (
        f"symptoms {TRIAL_OPTIONS} --model rl2 --columns symptom --covariates age,group",
        "save(tw.symptom_correlations(load_trials(), 'rl2', 'symptom',\n"
        "covariates=['age', 'group']))",
        f'{RL2}symptoms = {{ columns = "symptom", covariates = "age", across_groups = true }}',
    ),
    "simulate": (
        "simulate --task two-step --model hybrid --participants $participant_count "
        "--seed 1 --out out",
        "tw.simulate('two-step', 'hybrid', $participant_count, seed=1).save('out')",
        None,
    ),
    "recover": (
        "recover --like ../usual/fit --runs $runs --out out",
        "tw.recover(like=tw.load('../usual/fit'), runs=$runs, folder='out').save('out')",
        f"{RL2}recovery.runs = $runs",
    ),
    "predict": (
        "predict fit --runs 40 --out out",
        "tw.predictive_check(tw.load('fit'), runs=40, folder='out').save('out')",
        f"{RL2}predictive.runs = 40",
    ),
    "power": (
        "power --model rl1 --effect alpha=0.3,0.5 --participants 20 --runs $runs --out out",
        "r = tw.power('reversal', 'rl1', {'alpha': (0.3, 0.5)}, participants=[20], runs=$runs,\n"
        "folder='out'); r.save('out')",
        None,
    ),
    "calibrate": (
        "calibrate --model rl1 --runs $calibrations --out out",
        "tw.calibrate('rl1', runs=$calibrations, folder='out').save('out')",
        None,
    ),
    "first-level": (
        "first-level scans --fit fit --confounds none --out out",
        "tw.first_level('scans', tw.load('fit'), confounds=['none'], out='out')",
        f'{RL2}[fmri]\nscans = "scans"\nconfounds = "none"\npermutations = 100\n'
        'tests = [{ contrast = "pe_reward", regions = [] }]',
    ),
    "regressors": (
        "regressors scans --fit fit --out out",
        "tw.fmri_events('scans', tw.load('fit')).save('out')",
        None,
    ),
    "voxelwise": (
        f"voxelwise maps {PARTICIPANT_OPTIONS} --formula group --permutations 1000",
        "r = tw.voxelwise('maps', 'people.csv', formula='group', permutations=1000)\n"
        "r.save('out', plot=False)",
        'morphometry = { images = "maps", permutations = 1000 }',
    ),
    "regions": (
        f"regions maps {PARTICIPANT_OPTIONS} --region 12,10,10 --region 0,50,0",
        "r = tw.regions('maps', 'people.csv', areas={'a': (12, 10, 10), 'b': (0, 50, 0)})\n"
        "r.save('out')",
        None,
    ),
    "init": (
        "init trials.csv --participants people.csv --out out/study.toml",
        "tw.starter_study('trials.csv', 'people.csv', file='out/study.toml')",
        None,
    ),
    "export": (
        "experiment export reversal --out out",
        "tw.export_experiment('reversal', 'out')",
        None,
    ),
}
STUDY_DATA = {
    "stay": STUDY_PREAMBLE.replace("trials.csv", "steps.csv"),
    "recover": STUDY_PREAMBLE.replace('= "', '= "../usual/'),  # it scales by runs only
}


def create_commands(name, directory):
    """Python's arguments for each interface, or None where it lacks the feature."""
    command, code, tables = (
        text and Template(text).substitute(SIZES[directory.name]) for text in FEATURES[name]
    )
    study = directory / f"{name}.toml"
    study.write_text(STUDY_DATA.get(name, STUDY_PREAMBLE) + (tables or ""))
    return [
        ["-m", "trialwise", *shlex.split(command)],
        ["-c", PYTHON_PREAMBLE + code],
        None if tables is None else ["-m", "trialwise", "run", study.name, "--out", "out"],
    ]


def measure_process(arguments, directory, cache_directory):
    """Seconds and MiB. A child inherits its parent's peak RSS, so this script imports little."""
    shutil.rmtree(directory / "out", ignore_errors=True)
    command, env = (
        [sys.executable, *arguments],
        os.environ | {"TRIALWISE_CACHE": str(cache_directory)},
    )
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        process = subprocess.Popen(command, cwd=directory, env=env, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode not in (0, 3):
            log.seek(0)
            sys.exit(f"Status {process.returncode} from {shlex.join(command)}\n{log.read()}")
    return seconds, usage.ru_maxrss / 1024


def measure_warm_process(arguments, directory, cache_directory):
    """Repeats a run that had to compile, to measure it with a warm cache."""
    cached_files = set(cache_directory.rglob("*"))
    usage = measure_process(arguments, directory, cache_directory)
    return (
        usage
        if set(cache_directory.rglob("*")) == cached_files
        else measure_process(arguments, directory, cache_directory)
    )


def format_cell(runs, index, format_spec):
    return " / ".join(format(run[index], format_spec) if run else "-" for run in runs)


def print_row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def main(scratch_directory, names, sizes):
    cache_directory, generator_script = (
        scratch_directory / "cache",
        Path(__file__).with_name("simulated_inputs.py"),
    )
    for size in {"small", "usual", *sizes}:
        counts = SIZES[size]["participant_count"], SIZES[size]["scanned_count"]
        run_python(
            generator_script,
            scratch_directory / size,
            *counts,
            TRIALWISE_CACHE=str(cache_directory),
        )
    memory_sizes = [size for size in sizes if size != "small"]
    titles = ["Feature", "Cold, s", *(f"{size.title()}, s" for size in sizes)]
    titles += [f"{size.title()}, MiB" for size in memory_sizes]
    print("Cells are command / library / study.\n")
    print_row(*titles)
    print_row(*["---"] * len(titles))
    for name in names:
        small = scratch_directory / "small"
        cold, _ = measure_process(
            create_commands(name, small)[0], small, tempfile.mkdtemp(dir=scratch_directory)
        )
        runs = {
            size: [
                a and measure_warm_process(a, scratch_directory / size, cache_directory)
                for a in create_commands(name, scratch_directory / size)
            ]
            for size in sizes
        }
        seconds = (format_cell(runs[size], 0, ".1f") for size in sizes)
        print_row(
            name,
            f"{cold:.1f}",
            *seconds,
            *(format_cell(runs[size], 1, ".0f") for size in memory_sizes),
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", nargs="*", metavar="FEATURE", help=", ".join(FEATURES))
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    arguments = parser.parse_args()
    if unknown := set(arguments.features) - set(FEATURES):
        parser.error(f"{', '.join(sorted(unknown))} is not among {', '.join(FEATURES)}")
    with tempfile.TemporaryDirectory() as scratch_directory:
        main(Path(scratch_directory), arguments.features or FEATURES, arguments.sizes)
