"""Study files: validation, caching and report contents."""

import json
import re
import shutil
import tomllib
from hashlib import sha256
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from browser import open_page
from numpy.testing import assert_allclose
from scipy import special, stats

import trialwise as tw
from trialwise.report import formatting
from trialwise.study.inputs import Study
from trialwise.study.parts.effects import describe_evidence
from trialwise.study.parts.images import stat_atlas_files
from trialwise.study.schema import Maps, StudyFile, read_study

INJECTION_LABEL = "=<img src=x onerror=alert(1)>$a$"
STUDY = """
title = "A <b>study</b>"
[data]
trials = "{directory}/trials.csv"
participants = "people.csv"
truth = "truth.csv"
[exclusions]
one_option = false
others.s01 = "withdrew"
[demographics]
columns = ["age", "gender"]
[matching]
[behaviour]
[models]
names = ["rl1", "rl3"]
use = "rl1"
[per_person]
[symptoms]
columns = ["score"]
hierarchical = false
"""


@pytest.fixture(scope="module")
def completed_study(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("Dr Private"), np.random.default_rng(1)
    is_patient = np.arange(24) >= 16
    truth = pd.DataFrame({"participant": [f"s{k + 1:02}" for k in range(24)], "beta": 6.0})
    truth["alpha"] = special.expit(rng.normal(np.where(is_patient, -2, 0.5), 0.4))
    task = tw.Reversal(sessions=4, conditions=("reward",))
    tw.simulate(task, "rl1", parameters=truth, seed=1).save(directory)
    truth.to_csv(directory / "truth.csv", index=False)
    participants = truth[["participant"]].assign(
        group=np.where(is_patient, INJECTION_LABEL, "control"),
        age=rng.integers(20, 60, 24),
        gender=["f", "m"] * 12,
        score=rng.normal(size=24),
        surname=[f"Secret{k}" for k in range(24)],
    )
    participants.assign(months=12 * participants["age"]).to_csv(
        directory / "people.csv", index=False
    )
    (directory / "study.toml").write_text(STUDY.format(directory=directory.as_posix()))
    return directory, tw.run_study(directory / "study.toml"), participants.merge(truth)[1:]


@pytest.fixture
def study(completed_study, tmp_path):
    """The study file of a mutable copy."""
    return Path(shutil.copytree(completed_study[0], tmp_path / "copy")) / "study.toml"


def replace_in_file(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


@pytest.mark.slow
def test_findings_match_the_library(completed_study):
    directory, report, participants = completed_study
    trials = tw.read_trials(directory / "trials.csv", directory / "people.csv")
    effects = tw.fit(
        trials.select(participant=participants["participant"]), "rl1", by="group"
    ).effects
    saved = pd.read_csv(directory / "results/models/effects.csv")
    columns = ["mean", "natural_low", "bayes_factor"]
    assert_allclose(saved[columns], effects[columns], rtol=1e-9)
    typical = special.expit(
        special.logit(participants["alpha"]).groupby(participants["group"]).mean()
    )
    assert saved["truth"][0] == pytest.approx(typical[INJECTION_LABEL] - typical["control"])
    sentence = next(text for text in report.findings if "HDI" in text and "(alpha)" in text)
    assert sentence.startswith(
        f"The learning rate (alpha) was lower in {INJECTION_LABEL} than in control"
    )
    numbers = re.findall(r"-?\d\.\d+", sentence.replace("\N{MINUS SIGN}", "-"))[:3]
    expected = effects.loc[0, ["natural", "natural_low", "natural_high"]].astype(float)
    assert_allclose(list(map(float, numbers)), expected, atol=0.005)
    assert report.is_complete


@pytest.mark.slow
def test_per_person_tests_use_the_matched_controls(completed_study):
    results = completed_study[0] / "results"
    alpha = pd.read_csv(results / "per_person/estimates.csv").set_index("participant")["alpha"]
    alpha = special.logit(alpha)
    pairs = pd.read_csv(results / "matching/pairs.csv")
    expected = stats.ttest_ind(alpha[pairs["patient"]], alpha[pairs["control"]], equal_var=False)
    row = pd.read_csv(results / "per_person/tests.csv").iloc[0]
    assert (row["n"], row["n_versus"]) == (8, 8)
    assert row["p"] == pytest.approx(expected.pvalue)


@pytest.mark.slow
def test_the_natural_scale_gives_the_papers_tests(study):
    replace_in_file(study, "[per_person]", "[per_person]\nscale = 'natural'")
    tw.run_study(study)
    results = study.parent / "results"
    participants = pd.read_csv(results / "per_person/estimates.csv").set_index("participant")
    pairs, alpha = pd.read_csv(results / "matching/pairs.csv"), participants["alpha"]
    expected = stats.ttest_ind(alpha[pairs["patient"]], alpha[pairs["control"]], equal_var=False)
    assert pd.read_csv(results / "per_person/tests.csv")["p"][0] == pytest.approx(expected.pvalue)
    scores = pd.read_csv(study.with_name("people.csv"), index_col="participant")["score"]
    r = alpha[participants["group"] == "control"].corr(scores)
    assert pd.read_csv(results / "symptoms/correlations.csv")["r"][0] == pytest.approx(r)


@pytest.mark.slow
def test_nothing_private_or_executable_is_written(completed_study):
    directory = completed_study[0]
    for file in [directory / "report.html", *(directory / "results").rglob("*.*")]:
        content = file.read_bytes()
        assert not re.search(rb"Secret|surname|Private", content), file.name
    for file in (directory / "results").rglob("*.csv"):
        assert not pd.read_csv(file, header=None, dtype=str).stack().str.startswith("=").any()
    record = json.loads((directory / "results/provenance.json").read_text())
    assert (record["seed"], record["versions"]["trialwise"]) == (1, tw.__version__)
    assert (
        record["inputs"]["people.csv"]
        == sha256((directory / "people.csv").read_bytes()).hexdigest()
    )


@pytest.mark.slow
@pytest.mark.parametrize("width", [1280, 390])
def test_page_in_a_browser(completed_study, chromium, tmp_path, width):
    standalone_page = shutil.copy(completed_study[0] / "report.html", tmp_path)
    with open_page(chromium, Path(standalone_page).as_uri(), width) as (page, errors, requests):
        assert page.inner_text("h1") == "A <b>study</b>"
        assert INJECTION_LABEL in page.inner_text("#findings")
        widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
        assert len(widths) == page.locator("figure img").count() > 6
        assert min(widths) > 0
        assert page.locator("figure").count() == page.locator("figure figcaption").count()
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert "does not test sensitivity to priors" in page.inner_text("#cautions")
    assert (errors, len(requests)) == ([], 1)


@pytest.mark.slow
def test_a_group_keeps_its_colour(completed_study):
    """The controls come first, though the other group's name sorts before theirs."""
    effects = (completed_study[0] / "results/models/effects.svg").read_text()
    assert ("#e69f00" in effects, "#0072b2" in effects) == (True, False)


@pytest.mark.slow
def test_only_stale_parts_are_recomputed(study):
    def get_fit_mtimes():
        files = (study.parent / "results/fits").glob("*/*.nc")
        return {file.parent.name: file.stat().st_mtime_ns for file in files}

    before, page = get_fit_mtimes(), (study.parent / "report.html").read_bytes()
    assert tw.run_study(study).computed == ()
    assert (study.parent / "report.html").read_bytes() == page
    replace_in_file(study.with_name("people.csv"), "Secret", "Hidden")
    assert tw.run_study(study).computed == ()
    participants = pd.read_csv(study.with_name("people.csv"))
    participants.assign(score=-participants["score"]).to_csv(
        study.with_name("people.csv"), index=False
    )
    assert tw.run_study(study).computed == ("symptoms",)
    effects = (study.parent / "results/models/effects.csv").read_bytes()
    (study.parent / "results/models/effects.csv").unlink()
    assert tw.run_study(study).computed == ("models",)
    assert (study.parent / "report.html").read_bytes() != page
    assert (study.parent / "results/models/effects.csv").read_bytes() == effects
    replace_in_file(study, '"rl3"]', '"rl3", "rl2"]')
    assert tw.run_study(study).computed == ("models", "per_person", "symptoms")
    assert get_fit_mtimes().items() - before.items() == {("rl2", get_fit_mtimes()["rl2"])}


@pytest.mark.slow
def test_an_edited_rule_is_fitted_again_and_an_interrupted_run_resumes(study):
    rule = study.with_name("mine.py")
    rule.write_text(
        "import trialwise as tw\n"
        "@tw.model(task='bandit', beta=tw.positive())\n"
        "def mine(p, state, trial):\n"
        "    q = state.vector('q', size=2)\n"
        "    c = trial.choose(p.beta * q)\n"
        "    q[c] += 0.5 * (trial.outcome(c) - q[c])\n"
    )
    replace_in_file(study, '"rl3"]', '"mine.py:mine"]')
    activities = []

    def interrupt_at_symptoms(activity, share):
        if activity == "Symptoms":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tw.run_study(study, progress=interrupt_at_symptoms)
    assert tw.run_study(study).computed == ("symptoms",)
    replace_in_file(rule, "0.5", "0.2")
    tw.run_study(study, progress=lambda activity, share: activities.append(activity))
    assert {text for text in activities if text.startswith("Fitting")} == {"Fitting mine"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[behaviour]", "[behavior]", "no key 'behavior'. Did you mean 'behaviour'"),
        (
            "use =",
            "formla = 'x'\nuse =",
            "at models: There is no key 'formla'. Did you mean 'formula'",
        ),
        ("[exclusions]", "restrat = 'block'\n[exclusions]", "Did you mean 'restart'"),
        ("[matching]", "[recovery]\nruns = 0", "at recovery.runs: It should be greater"),
        ('use = "rl1"', 'use = "rl4"', r"In \[models\]: There is no model among the names"),
        ('use = "rl1"', 'formula = "alpha ~ agee"', "Did you mean 'age'"),
        ('["score"]', '["scor"]', r"In \[symptoms\]: .* Did you mean 'score'"),
        ("[matching]", "[matching]\nratio = 5", r"In \[matching\]: .* needs 20 controls"),
        ("[matching]", "[fmri]\nscans = 'nowhere'", r"In \[fmri\]: There is no file"),
        ("[exclusions]", "columns.choice = 'key'\n[exclusions]", "no column 'key'"),
        ("[matching]", "[matching]\nseed = 2", "seed belongs at the top of the file"),
        ('"people.csv"', '"data\\table.csv"', r"In \[data\]: .* paths need /"),
        ("[per_person]", "[per_person]\nbounds.alpha = [0, 2]", "bounds of alpha must be"),
        ("hierarchical = false", "covariates = ['age', 'months']", "is constant, or follows from"),
        ('["age", "gender"]', '["participant"]', "participant is the identifier column"),
        ("others.s01", "others.s99", "no trials of s99"),
        ("title = ", "format = 2\ntitle = ", "newer trialwise"),
        ('"people.csv"', '"data\\people.csv"', "paths need /"),
    ],
)
def test_invalid_settings_are_rejected_before_fitting(study, tmp_path, cli, old, new, message):
    replace_in_file(study, old, new)
    status, _, errors = cli("run", study, "--out", tmp_path / "fresh")
    assert (status, (tmp_path / "fresh").exists()) == (1, False)
    assert re.search(message, errors), errors


@pytest.mark.slow
def test_rule_inputs_and_recorded_signals_invalidate_the_cache(study):
    rule, participants = study.with_name("mine.py"), pd.read_csv(study.with_name("people.csv"))
    rule.write_text(
        "import trialwise as tw\n"
        "@tw.model(task='bandit', beta=tw.positive())\n"
        "def rl_mine(p, state, trial):\n"
        "    q = state.vector('q', size=2)\n"
        "    c = trial.choose(p.beta * q)\n"
        "    trial.record(surprise=trial.outcome(c) - q[c])\n"
        "    q[c] += trial.column('age') / 100 * (trial.outcome(c) - q[c])\n"
    )
    study.write_text(
        "[data]\ntrials = 'trials.csv'\nparticipants = '../copy/people.csv'\n"
        "[models]\nnames = 'mine.py:rl_mine'\nmethod = 'em'\neach = 'group'\n"
    )
    assert tw.run_study(study).is_complete
    assert "Suzuki" not in study.with_name("report.html").read_text()
    assert "copy" not in (study.parent / "results/provenance.json").read_text()
    assert tw.run_study(study).computed == ()
    participants.assign(age=participants["age"] + 9).to_csv(
        study.with_name("people.csv"), index=False
    )
    assert tw.run_study(study).seconds["fits"] > 0
    replace_in_file(rule, "surprise=", "surprise=2 * ")
    assert tw.run_study(study).seconds["fits"] > 0


@pytest.mark.slow
def test_a_column_that_only_ends_in_group_is_not_the_group(study):
    replace_in_file(study.with_name("people.csv"), "gender", "subgroup")
    study.write_text(
        "[data]\ntrials = 'trials.csv'\nparticipants = 'people.csv'\n"
        "[models]\nnames = 'rl1'\nformula = 'alpha ~ subgroup'\nbayes_factors = false\n"
    )
    assert "subgroup" in tw.run_study(study).findings[-1]


@pytest.mark.slow
def test_another_column_called_group_is_not_replaced(study):
    replace_in_file(study, "[exclusions]", "group = 'gender'\n[exclusions]")
    replace_in_file(study, '["age", "gender"]', '["group"]')
    with pytest.raises(tw.TrialwiseError, match="Rename the other column group"):
        tw.run_study(study)


def test_a_categorical_covariate_is_reported_as_a_difference(tmp_path):
    trials = tw.simulate("two-step", "hybrid", participants=20, seed=1)
    trials.save(tmp_path)
    names = pd.read_csv(tmp_path / "trials.csv")["participant"].unique()
    participants = pd.DataFrame(
        {"participant": names, "my sex": ["f", "m"] * 10, "age": range(20, 40)}
    )
    participants.to_csv(tmp_path / "people.csv", index=False)
    (tmp_path / "study.toml").write_text(
        "[data]\ntrials = 'trials.csv'\nparticipants = 'people.csv'\n"
        "[behaviour]\ncovariates = ['my sex', 'age']\nrandom = 'independent'\n"
    )
    text = " ".join(tw.run_study(tmp_path / "study.toml").findings)
    assert "for my sex f at the centre of the numeric" in text
    assert re.search("my sex m (and|than in) my sex f", text)


@pytest.mark.slow
def test_a_concurrent_run_in_the_same_directory_is_rejected(study):
    def start_concurrent_run(activity, share):
        if activity == "Demographics":
            with pytest.raises(tw.TrialwiseError, match="Another run is writing in"):
                tw.run_study(study)
            attempts.append(activity)

    attempts = []
    replace_in_file(study, '["age", "gender"]', '["age"]')
    assert (tw.run_study(study, progress=start_concurrent_run).computed, attempts) == (
        ("demographics",),
        ["Demographics"],
    )
    assert tw.run_study(study).computed == ()


@pytest.mark.slow
def test_atlas_paths_are_relative_to_the_study_file(study):
    loaded = Study(read_study(study), study.parent, study.parent / "results")
    labels, settings = study.with_name("names.csv"), Maps(atlas="atlas.nii.gz,names.csv")
    labels.write_text("1,caudate")
    before = stat_atlas_files(loaded, settings)
    labels.write_text("1,putamen left")
    assert [] != before != stat_atlas_files(loaded, settings)


@pytest.mark.slow
def test_init_warns_of_an_invalid_group_column(completed_study, tmp_path):
    participants = pd.read_csv(completed_study[0] / "people.csv")
    participants.loc[3, "group"] = None
    participants.to_csv(tmp_path / "people.csv", index=False)
    with pytest.warns(tw.DataWarning, match="s04 has no group"):
        file = tw.starter_study(
            completed_study[0] / "trials.csv", tmp_path / "people.csv", file=tmp_path
        )
    assert '# formula = "beta ~ age"' in file.read_text()


@pytest.mark.slow
@pytest.mark.parametrize("directory", ["models", "fits/rl1-with-bayes-factors"])
def test_edited_results_are_not_overwritten(study, directory):
    table = study.parent / "results" / directory / "effects.csv"
    table.write_text("my own notes")
    replace_in_file(study, 'use = "rl1"', 'use = "rl1"\ndraws = 900')
    with pytest.raises(tw.TrialwiseError, match=r"effects\.csv, which"):
        tw.run_study(study)
    assert table.read_text() == "my own notes"


@pytest.mark.slow
def test_an_unconverged_fit_gives_cautions_and_no_findings(study, cli):
    replace_in_file(study, 'use = "rl1"', 'use = "rl1"\nmax_iterations = 20')
    replace_in_file(study, "[per_person]", "[recovery]\n[predictive]\n[robustness]")
    status, output, _ = cli("run", study)
    assert (status, re.search("HDI|reproduced|flatter", output)) == (3, None)
    assert "Caution: The fit of rl1 did not converge" in output
    assert output.count("Caution: The fit of rl1") == 1


@pytest.mark.slow
def test_init_writes_a_file_that_runs(completed_study, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trials = pd.read_csv(completed_study[0] / "trials.csv").rename(columns={"choice": "key"})
    trials.drop(columns=["better", "outcome1", "outcome2"]).to_csv("trials.csv", index=False)
    participants = pd.read_csv(completed_study[0] / "people.csv").rename(
        columns={"group": "Diagnosis"}
    )
    participants.to_csv("participants.csv", index=False)
    assert cli("init", "--column", "choice=key")[0] == 0
    text = Path("study.toml").read_text()
    parsed = tomllib.loads(text)
    assert (parsed["data"]["group"], parsed["data"]["reference"]) == ("Diagnosis", "control")
    assert list(parsed)[3:] == ["data", "demographics", "behaviour", "models", "predictive"]
    assert cli("run")[0] == 0
    assert "One-step-ahead predictions" in Path("report.html").read_text(encoding="utf-8")
    assert (cli("init", "--column", "choice=key")[0], Path("study.toml").read_text()) == (1, text)
    Path("study.toml").write_text(re.sub(r"(?m)^# (\[|\w+ =)", r"\1", text))
    assert all(
        value is not None
        for name, value in read_study(Path("study.toml"))
        if name != "preprocessing"
    )


def test_the_manual_lists_every_key_and_name():
    docs = Path(__file__).parents[2] / "docs"
    schema = StudyFile.model_json_schema()
    keys = {key for table in [schema, *schema["$defs"].values()] for key in table["properties"]}
    documented = set(
        re.findall(r"\w+", "".join(re.findall("`.*?`", (docs / "studies.md").read_text())))
    )
    assert keys - documented == set()
    assert set(tw.__all__) - set(re.findall(r"`(\w+)`", (docs / "api.md").read_text())) == {
        "__version__"
    }
    for file in (docs.parent / "examples").glob("*.toml"):
        assert read_study(file).models
        assert len(file.read_text().splitlines()) <= 30


@pytest.mark.parametrize(
    ("low", "factor", "start"),
    [
        (0.1, 4, "CLAIM"),
        (0.1, np.nan, "CLAIM"),
        (0.1, 2, "there is only weak evidence"),
        (-0.1, 9, "the Bayes factor favours x, but"),
        (0.1, 0.2, "the interval suggests that CLAIM, but"),
        (-0.1, 0.2, "the evidence is against"),
        (-0.1, 0.5, "the data do not settle"),
        (-0.1, np.nan, "the data do not settle"),
    ],
)
def test_evidence_descriptions(low, factor, start):
    assert describe_evidence(
        {"low": low, "high": 1, "bayes_factor": factor}, "CLAIM", "x"
    ).startswith(start)


def test_rounding_hides_no_sign_or_threshold():
    assert [formatting.format_number(x) for x in (0.004, 0.0996, 12.34, 1234.5)] == [
        "0.0040",
        "0.10",
        "12.3",
        "1,234",
    ]
    assert [formatting.format_p_value(p) for p in (0.0496, 0.0004)] == ["p = 0.0496", "p < 0.001"]
    assert formatting.format_p_value(np.nan).startswith("no p value")


@pytest.mark.slow
def test_notebook_html_is_escaped(completed_study):
    trials = tw.read_trials(completed_study[0] / "trials.csv", completed_study[0] / "people.csv")
    fit = tw.load(completed_study[0] / "results/fits/rl1-with-bayes-factors")
    for result in (fit, tw.history_regression(trials, "group"), completed_study[1]):
        html = result._repr_html_()
        assert ("<img src=x" in html, "img src=x" in html) == (False, True)
