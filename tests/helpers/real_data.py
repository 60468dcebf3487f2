"""How to read each real data set that is a bandit or two-step task."""

import pandas as pd

import trialwise as tw

REWARD = {"outcome": "reward"}
NET = "outcome = gain + loss"
# By path: the settings, and an expression for an outcome that the file does not hold.
LAYOUTS = {
    "bandit/bahrami2020/trials.csv.gz": ({"columns": REWARD}, None),
    "bandit/bavard2018/trials.csv": ({}, None),
    "bandit/dezfouli2019/trials.csv": ({}, None),
    "bandit/suthaharan2021/trials.csv.gz": ({"columns": REWARD | {"session": "half"}}, None),
    "bandit/turi2017/trials.csv": ({}, None),
    "two_step/gillan2016/trials.csv": ({}, None),
    "two_step/kool2016/trials.csv": ({}, None),
    "two_step/nussenbaum2020/trials.csv": ({}, None),
    "two_step/wyckmans2019/trials.csv": ({}, None),
    "iowa/steingroever2015/trials.csv.gz": ({"columns": {"choice": "deck"}, "options": 4}, NET),
    "go_nogo/zorowitz2023/trials.csv.gz": (
        {"columns": {"choice": "go", "condition": "cue"}, "restart": "block"},
        None,
    ),
    "working_memory/collins2012/trials.csv.gz": (
        {"columns": REWARD | {"condition": "stimulus"}, "restart": "block"},
        None,
    ),
    "response_times/mcdougle2021/trials.csv": (
        {"columns": REWARD | {"condition": "stimulus"}, "restart": "block"},
        None,
    ),
    "response_times/pedersen2020/trials.csv": (
        {"columns": REWARD | {"choice": "chose_better", "condition": "pair"}},
        None,
    ),
    "mood/blain2020/trials.csv": ({"columns": {"outcome": "points"}, "carry_over": "block"}, None),
    "volatility/gagne2020/trials.csv.gz": (
        {"columns": {"choice": "chose_green", "session": "task"}, "carry_over": "block"},
        "outcome = 1 * (chose_green == green_outcome)",
    ),
    "hbayesdm/bandit2arm_exampleData.txt": ({}, None),
    "hbayesdm/bandit4arm2_exampleData.txt": ({}, None),
    "hbayesdm/bandit4arm_exampleData.txt": ({}, NET),
    "hbayesdm/igt_exampleData.txt": ({}, NET),
    "hbayesdm/prl_exampleData.txt": ({}, None),
    "hbayesdm/prl_multipleB_exampleData.txt": ({"restart": "block"}, None),
    "hbayesdm/gng_exampleData.txt": (
        {"columns": {"choice": "keyPressed", "condition": "cue"}},
        None,
    ),
    "hbayesdm/pst_exampleData.txt": ({"columns": REWARD | {"condition": "type"}}, None),
    "hbayesdm/pstRT_exampleData.txt": (
        {"columns": {"outcome": "feedback", "condition": "cond"}},
        None,
    ),
    "hbayesdm/ts_exampleData.txt": ({}, None),
}


def load_table(shared, path):
    table = pd.read_csv(shared / "data" / path, sep="\t" if path.endswith(".txt") else ",")
    return table.eval(expression) if (expression := LAYOUTS[path][1]) else table


def read_real_trials(shared, path):
    return tw.read_trials(load_table(shared, path), **LAYOUTS[path][0])
