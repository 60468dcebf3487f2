"""Every number and count in a report's findings is recomputed from its saved tables."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from browser import open_page
from numpy.testing import assert_allclose
from scipy import special, stats

import trialwise as tw
from trialwise.report.page import render_page
from trialwise.report.section import Section
from trialwise.study.inputs import Study
from trialwise.study.parts import effects
from trialwise.study.schema import read_study

# The names contain the separators of a contrast label.
GROUPS = ["control", "OCD, at risk", "arm 2: PG - HC [b]"]
LAGS = {1: "history", 2: "history-2-back", 3: "history-3-back"}
LOSS = 0.1
STUDY = """
[data]
trials = "trials.csv"
participants = "people.csv"
[behaviour]
lags = [1, 2, 3]
random = "independent"
[models]
names = "rl3"
free = ["start"]
[per_person]
starts = 5
[symptoms]
columns = ["score"]
hierarchical = false
"""


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """The two patient groups lie on either side of the controls in gamma."""
    path, rng = tmp_path_factory.mktemp("study"), np.random.default_rng(1)
    participants = pd.DataFrame({"participant": [f"s{k + 1:02}" for k in range(42)]})
    truth = participants.assign(
        alpha=special.expit(rng.normal(np.repeat([0.5, -1.5, 0.5], 14), 0.4)),
        beta=np.exp(rng.normal(1.3, 0.3, 42)),
        gamma=rng.normal(np.repeat([0.2, 0.05, 0.35], 14), 0.1),
    )
    task = tw.Reversal(sessions=2, conditions=("reward", "avoidance"))
    trials = tw.simulate(task, "rl3", parameters=truth, seed=1).trials.table
    trials = trials[["participant", "session", "trial", "condition", "choice", "outcome", "better"]]
    trials["outcome"] *= np.where(trials["outcome"] < 0, LOSS, 1)
    trials.to_csv(path / "trials.csv", index=False)
    participants = participants.assign(group=np.repeat(GROUPS, 14), score=np.log(truth["beta"]))
    participants.to_csv(path / "people.csv", index=False)
    (path / "study.toml").write_text(STUDY)
    assert tw.run_study(path / "study.toml").is_complete
    return path


def read_table(directory, name):
    return pd.read_csv(directory / f"results/{name}.csv")


def read_section(directory, part):
    return json.loads((directory / f"results/{part}/section.json").read_text("utf-8"))


class FindingsChecker:
    """A part's sentences. Each must be matched exactly once, with all its numbers."""

    def __init__(self, directory, part):
        self.remaining = read_section(directory, part)["findings"]

    def check(self, pattern, expected):
        (sentence,) = [text for text in self.remaining if re.search(pattern, text)]
        self.remaining.remove(sentence)
        text = re.sub("|".join(map(re.escape, [*GROUPS, "95%"])), "", sentence)
        text = text.replace("\N{MINUS SIGN}", "-")
        stated = re.findall(r"(?<![\w.])([<>] )?(-?\d[\d,]*(?:\.\d+)?(?:e-\d+)?)", text)
        assert len(stated) == len(expected), sentence
        for (relation, digits), value in zip(stated, expected, strict=True):
            mantissa, _, exponent = digits.replace(",", "").partition("e")
            tolerance = 0.501 * 10.0 ** (int(exponent or 0) - len(mantissa.partition(".")[2]))
            number = float(digits.replace(",", ""))
            is_equal = value < number if relation == "< " else abs(value - number) <= tolerance
            assert is_equal, (sentence, value)
        return sentence


def list_p_values(row):
    return [row["p"]] * (row["p"] < 0.05 <= row["p_corrected"]) + [row["p_corrected"]]


def match_difference(estimate, group, versus):
    side = "higher" if estimate > 0 else "lower"
    return re.escape(f"was {side} in {group} than in {versus}")


@pytest.mark.slow
def test_hierarchical_effects(directory):
    findings, table = FindingsChecker(directory, "models"), read_table(directory, "models/effects")
    assert len(table) == 4 * 3
    assert (table["level"] + " - " + table["versus"]).equals(
        table["contrast"].str.replace(r", at (reward|avoidance)$", "", regex=True)
    )
    natural = (table["natural_low"] > 0) | (table["natural_high"] < 0)
    linked = (table["hdi_low"] > 0) | (table["hdi_high"] < 0)
    is_reported = natural | linked | (table["bayes_factor"] > 3)
    assert (is_reported & (table["versus"] != "control")).any()
    for index, row in table[is_reported].iterrows():
        expected = [row["natural"], row["natural_low"], row["natural_high"]]
        expected += [row["hdi_low"], row["hdi_high"], 0] * int(natural[index] != linked[index])
        level, versus = re.escape(row["level"]), re.escape(row["versus"])
        name = rf"\({row['parameter']}\)"
        pattern = f"{name}.* in {level} than in {versus}|between {level} and {versus} .*{name}"
        if row["bayes_factor"] > 3 and not (natural[index] and linked[index]):
            expected.insert(0, 0)  # "an HDI includes 0" precedes the statistics
        sentence = findings.check(pattern, [*expected, row["bayes_factor"]])
        if " than in " in sentence:
            assert re.search(
                match_difference(row["natural"], row["level"], row["versus"]), sentence
            )
    factors = table["bayes_factor"][~is_reported]
    findings.check("other .* effects", [0, len(factors), factors.min(), factors.max()])
    assert findings.remaining == []


@pytest.mark.slow
def test_the_page_and_the_file_agree_on_each_scale(directory):
    items = read_section(directory, "models")["items"]
    (item,) = [item for item in items if item["file"] == "effects.csv"]
    page = pd.DataFrame(item["rows"], columns=item["headings"]).replace(
        "\N{MINUS SIGN}", "-", regex=True
    )
    table = read_table(directory, "models/effects")
    for heading, prefix in (("Natural 95% HDI", "natural"), ("Link-scale 95% HDI", "hdi")):
        limits = page[heading].str.split(" to ", expand=True).astype(float)
        assert_allclose(limits, table[[f"{prefix}_low", f"{prefix}_high"]], atol=0.0051)
    assert "hdi_high are on the link scale" in item["caption"]


@pytest.mark.slow
def test_behaviour(directory):
    findings, differences = FindingsChecker(directory, "behaviour"), []
    for condition, rows in read_table(directory, "behaviour/accuracy").groupby("condition"):
        interval = stats.ttest_1samp(100 * rows["accuracy"], 0).confidence_interval()
        findings.check(f"{condition} trials, people", [100 * rows["accuracy"].mean(), *interval])
    tests = read_table(directory, "behaviour/accuracy-tests")
    is_significant = tests["p_corrected"] < 0.05
    for row in tests[is_significant].to_dict("records"):
        claim = match_difference(row["difference"], row["group"], "control")
        expected = [row["difference"], row["ci_low"], row["ci_high"], row["p_corrected"]]
        findings.check(f"{row['condition']} trials, accuracy {claim}", expected)
    findings.check("in accuracy was clear", [tests["p_corrected"][~is_significant].min()])

    for lags, stem in LAGS.items():
        table = read_table(directory, f"behaviour/{stem}").query("predictor == 'past_outcome'")
        for condition, rows in table.groupby("condition"):
            unit = LOSS if condition == "avoidance" else 1
            assert (rows["outcome_unit"] == unit).all()
            statistics = rows[["estimate", "ci_low", "ci_high"]].to_numpy().ravel()
            window = f", summed over {lags} trials" * (lags > 1)
            expected = [lags, unit, lags, *statistics] if lags > 1 else [unit, *statistics]
            findings.check(rf"{condition} trials.*of outcome{window} \[", expected)
        differences.append(read_table(directory, f"behaviour/{stem}-differences").assign(lags=lags))
    table = pd.concat(differences)
    is_significant = table["p_corrected"] < 0.05
    assert (table["lags"][is_significant] > 1).any()
    for row in table[is_significant].to_dict("records"):
        lags, predictor = row["lags"], row["predictor"].replace("_", " ")
        window = f", summed over {lags} trials," * (lags > 1)
        claim = match_difference(row["estimate"], row["group"], "control")
        expected = [lags] * (lags > 1) + [row["estimate"]]
        expected += [row["outcome_unit"]] * (predictor == "past outcome")
        expected += [row["ci_low"], row["ci_high"], row["p_corrected"]]
        findings.check(f"{row['condition']} trials.* {predictor}{window} {claim}", expected)
    other_rows = table["p_corrected"][~is_significant]
    findings.check("None of the other", [len(other_rows), other_rows.min()])
    assert findings.remaining == []


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*Singular fit")
def test_the_effect_of_a_loss_does_not_depend_on_its_unit(directory):
    table = pd.read_csv(directory / "trials.csv")
    trials = tw.read_trials(
        table.assign(outcome=np.sign(table["outcome"])), directory / "people.csv"
    )
    expected = tw.history_regression(trials, "group", random="independent").effects
    assert_allclose(
        read_table(directory, "behaviour/history")["estimate"], expected["estimate"], 1e-3
    )


@pytest.mark.slow
def test_per_person_tests(directory):
    findings, table = (
        FindingsChecker(directory, "per_person"),
        read_table(directory, "per_person/tests"),
    )
    estimates = read_table(directory, "per_person/estimates")
    assert ("start" in estimates, "start" in set(table["parameter"])) == (True, False)
    links = {"alpha": special.logit, "beta": np.log, "gamma": np.positive}
    is_significant = table["p_corrected"] < 0.05
    assert is_significant.any()
    for row in table.to_dict("records"):
        name = row["parameter"]
        first, second = (estimates[name][estimates["group"] == row[k]] for k in ("group", "versus"))
        result = stats.ttest_ind(links[name](first), links[name](second), equal_var=False)
        assert_allclose([row["p"], row["mean"]], [result.pvalue, first.mean()], rtol=1e-6)
        if row["p_corrected"] < 0.05:
            claim = match_difference(row["difference"], row["group"], "control")
            scale = {"alpha": "logit-scale ", "beta": "log-scale "}.get(name, "")
            expected = [row["difference"], *result.confidence_interval(), row["p_corrected"]]
            findings.check(rf"\({name}\) {claim} \({scale}difference", expected)
    findings.check(
        "None of the other", [(~is_significant).sum(), table["p_corrected"][~is_significant].min()]
    )
    assert findings.remaining == []


@pytest.mark.slow
def test_symptom_correlations(directory):
    findings, table = (
        FindingsChecker(directory, "symptoms"),
        read_table(directory, "symptoms/correlations"),
    )
    is_significant = table["p_corrected"] < 0.05
    assert (len(table), is_significant.any()) == (3 * 3, True)
    for row in table[is_significant].to_dict("records"):
        verb = "rose" if row["r"] > 0 else "fell"
        pattern = rf"In {re.escape(row['group'])}, .*\({row['parameter']}\) {verb}"
        findings.check(pattern, [row["r"], row["low"], row["high"], *list_p_values(row)])
    other_rows = table[~is_significant]
    expected = [
        len(other_rows),
        other_rows["r"].min(),
        other_rows["r"].max(),
        other_rows["p_corrected"].min(),
    ]
    findings.check("None of the other", expected)
    assert findings.remaining == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("natural_low", "hdi_low", "expected"),
    [
        (0.1, -0.2, "the link-scale 95% HDI, \N{MINUS SIGN}0.20 to 2.00, includes 0"),
        (-0.1, 0.2, "the link-scale 95% HDI, 0.20 to 2.00, excludes 0"),
    ],
)
def test_a_disagreeing_link_scale_interval_is_stated(directory, natural_low, hdi_low, expected):
    fit = tw.load(next(directory.glob("results/fits/*bayes-factors")))
    table = fit.effects.assign(natural_low=natural_low, natural_high=1.0, hdi_low=hdi_low)
    table = table.assign(hdi_high=2.0, bayes_factor=0.13, evidence="positive for no effect")
    study = Study(read_study(directory / "study.toml"), directory, directory / "results")
    effects.add_findings(
        study, fit, table.assign(bf_is_bound=False), [], "", section := Section("")
    )
    assert len(section.findings) == len(table)
    for sentence in section.findings:
        assert f"{expected}; Bayes factor 0.13, positive evidence for no effect)" in sentence


@pytest.mark.slow
def test_unconverged_fits_are_marked_and_skipped_checks_have_no_methods(directory, tmp_path):
    (file := directory / "unconverged.toml").write_text(
        "[data]\ntrials = 'trials.csv'\n[models]\nnames = ['rl1', 'rl3']\nmax_iterations = 20\n"
        "[predictive]\n[robustness]\n[recovery]\n"
    )
    report = tw.run_study(file, out=tmp_path)
    assert not read_table(tmp_path, "models/comparison")["converged"].any()
    items = [i for i in read_section(tmp_path, "models")["items"] if "comparison" in i["file"]]
    assert ["rl1 and rl3 did not converge" in item["caption"] for item in items] == [True, True]
    for part in ("predictive", "robustness", "recovery"):
        assert read_section(tmp_path, part)["methods"] == []
    assert sum("were skipped" in text for text in report.cautions) == 3


@pytest.mark.slow
def test_the_typical_person_averages_the_levels(directory):
    trials = tw.read_trials(directory / "trials.csv").select(participant=["s01", "s02", "s03"])
    model = tw.MODELS["rl1"].fix(start=0)
    fit = tw.fit(trials, model, formula="alpha ~ condition", draws=250, bayes_factors=False)
    halfway = fit.posterior["mu_alpha"] + fit.posterior["b_alpha_conditionreward"] / 2
    typical = fit.population.set_index("name")["mean"]
    assert typical["alpha"] == pytest.approx(special.expit(halfway).mean().item(), rel=1e-5)


@pytest.mark.slow
def test_right_to_left_names_keep_the_order_of_a_contrast(chromium, tmp_path):
    first, second = "\u05d7\u05d5\u05dc\u05d9\u05dd", "\u05d1\u05e7\u05e8\u05d4"
    saved = Section("Models", findings=[f"{first} - {second} \N{MINUS SIGN}0.5"]).to_dict()
    variables = dict.fromkeys(
        ["title", "description", "simulated", "unchecked", "software", "seed"], ""
    )
    (file := tmp_path / "report.html").write_text(
        render_page({"m": saved}, tmp_path, **variables), "utf-8"
    )
    offset_script = """needle => {
        const node = document.querySelector("#findings li").firstChild, range = new Range();
        const index = node.data.indexOf(needle);
        range.setStart(node, index);
        range.setEnd(node, index + needle.length);
        return range.getBoundingClientRect().left;
    }"""
    with open_page(chromium, file.as_uri()) as (page, _, _):
        offsets = [
            page.evaluate(offset_script, text) for text in (first, second, "\N{MINUS SIGN}", "0.5")
        ]
    assert offsets == sorted(set(offsets))
