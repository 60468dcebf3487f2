"""Both demos, with their slowest checks left out."""

import re
import sys

import pandas as pd
import pytest
from browser import open_page
from numpy.testing import assert_allclose

import trialwise as tw
from trialwise.study.demos import simulate_study


def run_reduced_demo(paper, directory, substitutions):
    file = simulate_study(paper, directory, 1)
    text = file.read_text()
    for pattern, replacement in substitutions.items():
        text, count = re.subn(pattern, replacement, text)
        assert count
    file.write_text(text)
    return tw.run_study(file)


def compute_coverage(table, low="ci_low", high="ci_high"):
    rows = table.dropna(subset="truth")
    return (rows[low] <= rows["truth"]) & (rows["truth"] <= rows[high])


@pytest.mark.slow
def test_suzuki(tmp_path, chromium):
    substitutions = {
        r"\[recovery\].*\nruns = 3": "[recovery]\nruns = 1\ncompare = false",
        r'each = "condition"': 'each = "condition"\nbayes_factors = false\ndraws = 250',
        r"lags = .*": "",
    }
    report = run_reduced_demo("suzuki", tmp_path, substitutions)
    assert report.is_complete
    assert "80 participants (34 HC, 29 OCD and 17 PG)" in report.findings[0]
    results = tmp_path / "results"
    for condition, model in (("reward", "rl2"), ("avoidance", "rl3")):
        assert pd.read_csv(results / f"models/comparison-{condition}.csv")["model"][0] == model
    effects = pd.read_csv(results / "models/effects-reward.csv").set_index(
        ["parameter", "contrast"]
    )
    reported = {("alpha_pos", "PG - HC"): 0.265, ("alpha_neg", "PG - HC"): -0.21}
    assert_allclose(effects["truth"][list(reported)], list(reported.values()), atol=0.05)
    means = pd.concat(map(pd.read_csv, results.glob("fmri/*-means.csv")))
    assert compute_coverage(means).mean() > 0.8
    assert all("data" in pd.read_csv(f) for f in results.glob("[!f]*/*.csv"))
    with open_page(chromium, report.path.as_uri(), 390) as (page, errors, requests):
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        assert all("Simulated" in text for text in page.locator("figcaption").all_inner_texts())
    assert (errors, len(requests)) == ([], 1)


@pytest.mark.slow
def test_voon(tmp_path):
    substitutions = {
        r"\[recovery\]\nruns = 2|\[predictive\]\nruns = 40": "",
        "formula = .w . p.*": 'method = "em"',
    }
    report = run_reduced_demo("voon", tmp_path, substitutions)
    truth = pd.read_csv(tmp_path / "data/truth.csv").merge(
        pd.read_csv(tmp_path / "data/participants.csv")
    )
    table_1 = truth.groupby("group")["w"].agg(["size", "mean", "std"]).loc[["BED", "Meth"]]
    assert_allclose(table_1, [[31, 0.242, 0.183], [22, 0.224, 0.218]], atol=1e-4)
    assert truth["w"].corr(truth["weeks_abstinent"]) ** 2 == pytest.approx(0.23, abs=0.02)
    tests = pd.read_csv(tmp_path / "results/per_person/tests.csv").drop_duplicates("comparison")
    assert tests["n_versus"].tolist() == [93, 90, 66, 93, 96, 31, 13]
    regions = pd.read_csv(tmp_path / "results/morphometry/test-2-tests.csv")
    assert_allclose(regions["estimate"], regions["truth"], atol=0.1)
    assert any("adding w took the effect" in text for text in report.findings)


@pytest.mark.slow
def test_report_has_an_install_hint_without_the_imaging_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "nilearn", None)
    report = run_reduced_demo("suzuki", tmp_path, {r"(?s)\[behaviour\].*(?=\[fmri\])": ""})
    assert (report.is_complete, (tmp_path / "data/scans").exists()) == (True, False)
    assert "trialwise[imaging]" in report.path.read_text()
