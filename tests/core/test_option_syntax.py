"""A message names an option as the front end that shows it does."""

import pandas as pd
import pytest

import trialwise as tw
from trialwise.core.option_syntax import format_option, use_syntax
from trialwise.execution.pools import open_local_pool


@pytest.mark.parametrize(
    ("keyword", "value", "expected"),
    [
        ("sides", None, ("`sides`", "--side", "the key sides")),
        ("missing", -999.0, ("missing=-999", "--missing -999", "missing = -999")),
        ("adjust", False, ("adjust=False", "--no-adjust", "adjust = false")),
        ("unscored", [], ("unscored=[]", "--unscored none", "unscored = []")),
        ("confirm", "my iq", ('confirm="my iq"', '--confirm "my iq"', 'confirm = "my iq"')),
        ("fix", {"start": 0}, ("model.fix(start=0)", "--fix start=0", "fix.start = 0")),
        (
            "recode",
            {"choice": {0: "NA"}},
            ('recode={"choice": {0: "NA"}}', "--recode choice:0=NA", 'recode.choice."0" = "NA"'),
        ),
    ],
)
def test_each_front_end_has_its_own_spelling(keyword, value, expected):
    for syntax, text in zip(("python", "command", "study"), expected, strict=True):
        with use_syntax(syntax):
            assert format_option(keyword, value) == text


def test_one_error_reaches_each_front_end_in_its_own_syntax(cli, write):
    path = write("participant,key,outcome\na,1,0\n")
    with use_syntax("python"):
        with pytest.raises(tw.DataError, match=r'columns=\{"choice": "NAME"\}'):
            tw.read_trials(pd.read_csv(path))
        assert "--column choice=NAME" in cli("check", path)[2]
        assert (
            'columns.choice = "NAME"'
            in cli("run", write('data.trials = "trials.csv"', "a.toml"))[2]
        )


def test_worker_processes_inherit_the_syntax():
    with use_syntax("study"), open_local_pool(2, 2) as pool:
        assert pool.submit(format_option, "lags", 2).result() == "lags = 2"
