"""Both tasks in a real browser, their server, and their schedules."""

import json
import re
import shutil
import subprocess
import sys
import tomllib
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pytest
from browser import open_page
from numpy.testing import assert_allclose
from player import KEYS, OBSERVER_SCRIPT, Player

import trialwise as tw
from trialwise.experiment.records import TrialStore
from trialwise.experiment.server import create_app
from trialwise.experiment.settings import read_settings
from trialwise.experiment.site import JSPSYCH_FILE, JSPSYCH_URL, JSPSYCH_VERSION, Site

# Key presses can lag on a loaded machine, so the deadline stays long.
FAST_SETTINGS = {"timing.anticipation": 0.05, "timing.outcome": 0.05, "timing.interval": 0.02}
FAST_SETTINGS |= {"timing.deadline": 1.5, "schedules": 4}
REVERSAL = FAST_SETTINGS | {"task.trials": 4}
TWO_STEP = FAST_SETTINGS | {"timing.transition": 0.05, "task.trials": 18, "practice": 2}
SCANNER = {"scanner": True, "timing.scanner_interval": [0.05, 0.3], "timing.scanner_end": 0.05}
TOKEN = "ab" * 16


@pytest.fixture(scope="module")
def jspsych(tmp_path_factory):
    if not (npm := shutil.which("npm")):
        pytest.skip("needs npm, to install jsPsych")
    directory = tmp_path_factory.mktemp("npm")
    command = [
        npm,
        "install",
        "--prefix",
        directory,
        "--ignore-scripts",
        f"jspsych@{JSPSYCH_VERSION}",
    ]
    subprocess.run(command, check=True, capture_output=True)
    return directory


@contextmanager
def run_server(task, output_directory, settings, jspsych, port=0):
    overrides = [f"--set={name}={json.dumps(value)}" for name, value in settings.items()]
    options = ["--out", output_directory, "--jspsych", jspsych, "--port", str(port), *overrides]
    command = [sys.executable, "-m", "trialwise", "experiment", "serve", task, *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield re.search(r"http://127\.0\.0\.1:\d+/", server.stdout.readline())[0]
        finally:
            server.kill()


@contextmanager
def open_player(chromium, url, routes=None, **options):
    with open_page(chromium, "about:blank", has_touch=True) as (page, errors, _):
        page.add_init_script(OBSERVER_SCRIPT)
        for pattern, handler in (routes or {}).items():
            page.route(pattern, handler)
        page.goto(url)
        yield Player(page, np.random.default_rng(1), **options), errors


def download_files(page, directory):
    for link in page.locator("a").all():
        with page.expect_download() as event:
            link.click()
        event.value.save_as(directory / event.value.suggested_filename)


def assert_table_matches_screens(table, decisions):
    cards = {"reward": "card", "avoidance": "card-crossed", "neutral": "card-scrambled"}
    for row, (choice_screen, second, third) in zip(table.itertuples(), decisions, strict=True):
        stimuli = [row.stimulus1, row.stimulus2]
        assert [choice_screen["left"], choice_screen["right"]] == (
            stimuli if row.side1 == 1 else stimuli[::-1]
        )
        if (side := choice_screen["pressed"]) is None:
            assert (second["text"], row.missed) == ("Too slow", 1)
            assert np.isnan([row.choice, row.outcome, row.rt]).all()
            continue
        assert (row.choice_side, row.key, row.missed) == (side, KEYS[side], 0)
        assert (
            choice_screen[side]
            == second["chosen"]
            == row.chosen_stimulus
            == stimuli[int(row.choice) - 1]
        )
        assert row.outcome == [row.outcome1, row.outcome2][int(row.choice) - 1]
        assert third["centre"] == (cards[row.condition] if row.outcome else "fixation")
        assert 0 < row.rt <= row.duration + 0.02


@pytest.mark.slow
def test_reversal_from_a_file_url(chromium, jspsych, tmp_path, cli):
    page = tw.export_experiment("reversal", tmp_path / "site", settings=REVERSAL, jspsych=jspsych)
    with open_player(chromium, page.as_uri(), misses=(3, 17)) as (player, errors):
        for participant_id in ("../x", "p_02"):
            player.page.fill("input", participant_id)
            player.page.keyboard.press("Enter")
        player.play(until=lambda screen: "rest" in screen["text"])
        player.reload()
        player.play()
        download_files(player.page, tmp_path / "data")
    table = pd.read_csv(tmp_path / "data/sub-p-02_task-reversal.csv")
    assert (errors, len(table), table["missed"].sum()) == ([], 24, 2)
    assert_table_matches_screens(table, player.get_decisions())
    assert table[["stimulus1", "stimulus2"]].stack().nunique() == 12
    assert (table.groupby(["session", "condition"])["stimulus1"].nunique() == 1).all()
    schedule = tw.Reversal(trials=4).schedule(4, np.random.default_rng(1)).query("participant == 1")
    pd.testing.assert_frame_equal(
        table[schedule.columns[1:]], schedule.iloc[:, 1:].reset_index(drop=True), check_dtype=False
    )
    assert cli("check", tmp_path / "data")[0] == 0
    options = ["--model", "motor", "--method", "map", "--out", tmp_path / "fit"]
    assert cli("fit", tmp_path / "data", *options)[0] == 0


@pytest.mark.slow
def test_two_step_by_touch_on_the_server(chromium, jspsych, tmp_path, cli):
    settings = TWO_STEP | {"currency": "<b>€", "text.win": "<i>Gewonnen</i>"}
    options = {"misses": (7, 11), "touch": True, "quiz_errors": 2}
    with (
        run_server("two-step", tmp_path, settings, jspsych) as url,
        open_player(chromium, f"{url}?participant=7", **options) as (player, errors),
    ):
        player.play()
        assert player.page.text_content("#coin text") == "<b>€"
    table = pd.read_csv(tmp_path / "sub-7_task-twostep.csv")
    practice, decisions = player.get_decisions()[:4], iter(player.get_decisions()[4:])
    frames = {1: "round", 2: "cut"}
    for row in table.itertuples():
        first = next(decisions)[0]
        assert (first["left"], first["right"]) == (row.stage1_left, row.stage1_right)
        if first["pressed"] is None:
            assert np.isnan([row.choice1, row.state, row.reward]).all()
            continue
        second, _, outcome = next(decisions)
        assert first[first["pressed"]] == second["above"] == row.stage1_chosen
        assert (row.stage1_side, row.stage1_key) == (first["pressed"], "touch")
        assert (second["frame"], row.state == row.choice1) == (frames[row.state], row.common == 1)
        assert (second["left"], second["right"]) == (row.stage2_left, row.stage2_right)
        if second["pressed"] is None:
            assert np.isnan([row.choice2, row.reward]).all()
            continue
        assert second[second["pressed"]] == outcome["above"] == row.stage2_chosen
        assert row.reward == getattr(row, f"reward{row.state:.0f}{row.choice2:.0f}")
        expected = ("coin", "<i>Gewonnen</i>") if row.reward else ("no-coin", "No coin")
        assert (outcome["centre"], outcome["caption"]) == expected
    assert (next(decisions, None), errors, set(table["quiz_errors"])) == (None, [], {2})
    assert table[["choice1", "choice2"]].isna().sum().tolist() == [1, 2]
    assert (table.groupby(["state", "choice2"])["stage2_chosen"].nunique() == 1).all()
    assert practice[0][0]["left"] not in set(table.filter(regex="left|right").stack())
    assert cli("check", tmp_path)[0] == 0
    assert (
        cli("fit", tmp_path, "--model", "hybrid", "--method", "map", "--out", tmp_path / "f")[0]
        == 0
    )


@pytest.mark.slow
def test_reload_and_restart_neither_lose_nor_duplicate_trials(chromium, jspsych, tmp_path):
    file = tmp_path / "sub-a_task-reversal.csv"

    def create_outcome_predicate(player, outcome_count):
        """True once `outcome_count` outcomes have appeared."""
        return lambda screen: player.choice_count == outcome_count and screen["centre"]

    # The deadline must outlast opening the second browser, during which nobody responds.
    settings = REVERSAL | {"timing.outcome": 0.05, "timing.interval": 0.3, "timing.deadline": 30}
    with run_server("reversal", tmp_path, settings, jspsych) as url:
        session = open_player(chromium, f"{url}?participant=a")
        player, _ = session.__enter__()
        player.play(create_outcome_predicate(player, 3))
        player.reload()
        player.play(create_outcome_predicate(player, 6))
        with open_player(chromium, f"{url}?participant=a") as (second_player, _):
            assert second_player.play(lambda screen: "in use" in screen["text"])
    player.play(lambda screen: "Saving" in screen["text"])
    assert len(pd.read_csv(file)) < 10
    with run_server("reversal", tmp_path, settings, jspsych, url.split(":")[-1].strip("/")):
        player.reload()
        player.play()
    session.__exit__(None, None, None)
    table = pd.read_csv(file)
    assert table["trial"].tolist() == [*range(1, 13)] * 2
    assert_table_matches_screens(table, player.get_decisions())


@pytest.mark.slow
def test_a_deleted_pilot_leaves_no_stale_state(chromium, jspsych, tmp_path):
    with (
        run_server("reversal", tmp_path, REVERSAL, jspsych) as url,
        open_player(chromium, f"{url}?participant=s1_02&schedule=3") as (player, _),
    ):
        player.page.route("**/trial", lambda route: route.abort())
        player.play(lambda screen: player.choice_count == 3)
        for file in tmp_path.glob("progress/sub-*"):
            file.unlink()
        player.page.goto(f"{url}?participant=s1_02")
        player.page.unroute("**/trial")
        main_player = Player(player.page, np.random.default_rng(2))
        main_player.play(lambda screen: screen["buttons"])
        cyrillic = {"key": "\N{CYRILLIC SMALL LETTER O}", "code": "KeyJ"}
        for event_type in ("keydown", "keyup"):
            main_player.page.dispatch_event("#task", event_type, cyrillic)
        main_player.play()
    table = pd.read_csv(tmp_path / "sub-s1-02_task-reversal.csv")
    assert set(table["schedule"]) == {2}
    assert_table_matches_screens(table, main_player.get_decisions())


@pytest.mark.slow
@pytest.mark.parametrize(("task", "model"), [("reversal", "rl1"), ("two-step", "hybrid")])
def test_scanner_events_are_valid_first_level_input(chromium, jspsych, tmp_path, task, model):
    from brains import save_image, simulate_scan

    settings = (REVERSAL if task == "reversal" else TWO_STEP | {"practice": 0}) | SCANNER
    with (
        run_server(task, tmp_path / "data", settings, jspsych) as url,
        open_player(chromium, f"{url}?participant=01", misses=(5,)) as (player, _),
    ):
        player.play()
    files = sorted((tmp_path / "data").glob("sub-01/func/*_events.tsv"))
    assert len(files) == (2 if task == "reversal" else 3)
    events = pd.read_csv(files[0], sep="\t")
    trigger_index = (
        next(k for k, screen in enumerate(player.screens) if "scanner" in screen["text"]) + 1
    )
    screen_times = [s["time"] for s in player.screens if "pressed" in s and not s["above"]][
        : len(events)
    ]
    onset_errors = (
        np.subtract(screen_times, player.screens[trigger_index]["time"]) - events["onset"]
    )
    assert np.median(np.abs(onset_errors)) < 0.05
    assert list(events.columns[:2]) == ["onset", "duration"]
    for file in files:
        scan = simulate_scan(np.random.default_rng(0), 80)
        save_image(
            file.with_name(file.name.replace("events.tsv", "desc-preproc_bold.nii")), scan, tr=0.5
        )
    fit = tw.fit(tw.read_trials(tmp_path / "data"), model, method="map")
    first = tw.first_level(tmp_path / "data", fit, out=tmp_path / "first", workers=1)
    assert (len(first.runs), len(first.failures), len(first.maps) > 0) == (len(files), 0, True)


@pytest.mark.slow
def test_jatos_receives_each_trial_and_jspsych_integrity_is_checked(chromium, jspsych, tmp_path):
    site, sent = tw.export_experiment("reversal", tmp_path, settings=REVERSAL).parent, []
    library = (jspsych / "node_modules/jspsych" / JSPSYCH_FILE).read_text("utf-8")
    jatos = """window.jatos = {
      onLoad: (call) => call(), urlQueryParameters: {participant: "j1"},
      studyResultId: sessionStorage.run = Number(sessionStorage.run ?? 0) + 1,
      appendResultData: (body) => window.isClosed
        ? Promise.reject("POST to resultData failed: 403") : fetch("data", {method: "POST", body}),
      startNextComponent: () => { window.ended = true; }};"""

    def handle_request(route):
        name = route.request.url.partition("/publix/a/b/")[2]
        if name == "data":
            sent.append(route.request.post_data)
        if name in ("data", "jatos.js"):
            return route.fulfill(body=jatos, content_type="text/javascript")
        return route.fulfill(path=site / name.replace("start", "index.html"))

    def create_routes(body):
        headers = {"Access-Control-Allow-Origin": "*", "Content-Type": "text/javascript"}
        return {
            "**/publix/**": handle_request,
            JSPSYCH_URL: lambda r: r.fulfill(body=body, headers=headers),
        }

    url = "http://127.0.0.1/publix/a/b/start"
    with open_player(chromium, url, create_routes(library)) as (player, errors):
        player.play()
        assert (player.page.evaluate("window.ended"), errors) == (True, [])
        decisions = player.get_decisions()
        player.reload()  # which this mock treats as a new run of the study
        assert "On each trial" in player.play(lambda screen: screen["text"])["text"]
        player.page.evaluate("window.isClosed = true")
        player.press("right")
        assert player.play(lambda screen: "cannot go on" in screen["text"])
    questionnaire = json.dumps([{"response": {"Q0": ["a", "b"]}}])
    (tmp_path / "results.txt").write_text("".join([*sent, sent[-1], questionnaire]))
    assert_table_matches_screens(pd.DataFrame(map(json.loads, sent)), decisions)
    assert len(tw.read_trials(tmp_path / "results.txt", keep={"trial": "*"})) == 24
    with open_player(chromium, url, create_routes(library + " ")) as (player, errors):
        assert player.play(lambda screen: "cannot go on" in screen["text"])
        assert "integrity" in errors[0]


@pytest.fixture
def api(tmp_path):
    site = Site(read_settings("reversal", None, REVERSAL), is_served=True)
    (records := TrialStore(site, tmp_path / "data")).prepare_directory()
    client = create_app(records, ["localhost"]).test_client()

    def post(url, participant="p1", token=TOKEN, **fields):
        defaults = {"schedule": 1, "index": 0, "row": {"trial": 1}, "identity": site.identity}
        return client.post(
            url, json={"participant": participant, "token": token} | defaults | fields
        )

    return client, post


def test_the_server_isolates_participants(api, tmp_path):
    _, post = api
    assert (post("/start").json["done"], post("/trial").status_code) == (0, 200)
    file = tmp_path / "data/sub-p1_task-reversal.csv"
    saved = file.read_bytes()
    responses = [
        post("/trial"),
        post("/trial", row={"trial": 2}),
        post("/trial", index=2),
        post("/trial", index=1, token="cd" * 16),
        post("/start", token="cd" * 16),
        post("/start", "P1"),
        post("/start", "sub-p1"),
    ]
    assert [response.status_code for response in responses] == [200, 409, 400, 409, 409, 409, 409]
    assert file.read_bytes() == saved
    (tmp_path / "data/progress/sub-p1.browser").unlink()
    file.unlink()
    resumed = post("/start", token="cd" * 16, schedule=3).json
    assert (resumed["done"], resumed["schedule"], file.read_bytes()) == (1, 1, saved)
    shutil.copy(file, file.with_name("sub-old_task-reversal.csv"))
    assert post("/start", "old").status_code == 409
    with pytest.raises(tw.TrialwiseError, match="another task, seed, schedule or timing"):
        TrialStore(
            Site(read_settings("reversal", None, REVERSAL | {"timing.deadline": 3})),
            tmp_path / "data",
        ).prepare_directory()


def test_the_server_rejects_bad_requests_and_exposes_no_data(api, tmp_path):
    client, post = api
    post("/start")
    for participant in ("../up", "a/b", "a\\b", "", ".", "a\n", "=1+1", "x" * 65, 7, None):
        assert post("/start", participant).status_code == 400
    for row in ({"other": 1}, {"trial": [1]}, {"key": "x" * 81}, [], None):
        assert post("/trial", row=row).status_code == 400
    assert post("/trial", row={"key": "x" * 20_000}).status_code == 413
    assert client.post("/start", data="{}").status_code == 415
    assert client.get("/", headers={"Host": "elsewhere.test"}).status_code == 400
    assert post("/trial", row={"key": "=1+1"}).status_code == 200
    assert pd.read_csv(tmp_path / "data/sub-p1_task-reversal.csv")["key"][0] == "'=1+1"
    names = [file.relative_to(tmp_path).as_posix() for file in tmp_path.rglob("*.*")]
    assert len(names) == 5
    for name in (*names, *(name.removeprefix("data/") for name in names), "schedules/5.js"):
        assert client.get(f"/{name}").status_code == 404


@pytest.mark.parametrize("task", ["reversal", "two-step"])
def test_settings_round_trip(task, cli, tmp_path):
    file = tmp_path / "mine.toml"
    assert cli("experiment", "settings", task, "--out", file, "--set", "keys.left=1")[0] == 0
    assert tomllib.loads(file.read_text("utf-8"))["keys"]["left"] == "1"
    assert read_settings(task, file, None).to_toml() == file.read_text("utf-8")
    expected_messages = {
        "timing.dedline=1": "Did you mean 'deadline'",
        "task.trials=0": "whole number",
    }
    expected_messages |= {
        "task.trials=true": "whole number",
        "keys.left=j": "must differ",
        "task.trials=9999": "limit",
        "task.low=x": "wrong type",
    }
    for override, message in expected_messages.items():
        assert message in cli("experiment", "export", task, "--set", override, "--out", tmp_path)[2]


def generate_script_tables(task, seeds):
    """Each default script's trials, with the values that the left response records."""
    for seed in seeds:
        site = Site(read_settings(task, None, {"seed": seed, "schedules": 4}))
        for number in range(1, 5):
            script = json.loads(site.render_script(number).partition(b"=")[2].strip(b";\n "))
            rows = []
            for unit in (unit for unit in script["units"] if "row" in unit):
                row, step = unit["row"], script["steps"][unit["steps"][-1]]
                while "branches" in step:
                    row |= step["branches"]["left"]["record"]
                    step = script["steps"][step["branches"]["left"]["then"][-1]]
                rows.append(row)
            yield pd.DataFrame(rows).assign(simulated_id=f"{seed} {number}", seed=seed)


@pytest.mark.slow
def test_reversal_scripts_have_the_papers_probabilities():
    table = pd.concat(generate_script_tables("reversal", range(25)))
    pairs = table.groupby(["simulated_id", "session", "condition"])
    assert set(pairs.size()) == {30}
    reversal = pairs["better"].apply(lambda values: np.flatnonzero(np.diff(values)) + 2)
    assert ({len(values) for values in reversal}, set(np.concatenate(reversal.tolist()))) == (
        {1},
        set(range(10, 21)),
    )
    mean_outcomes = table.groupby(["condition", table["choice"] == table["better"]])[
        "outcome"
    ].mean()
    assert_allclose(mean_outcomes, [-0.7, -0.3, 0.3, 0.7, 0.3, 0.7], atol=0.03)
    assert (table["choice"] == 1).mean() == pytest.approx(0.5, abs=0.02)
    assert set(table.groupby("condition")["stimulus1"].nunique()) == {12}


@pytest.mark.slow
def test_two_step_scripts_have_the_papers_probabilities():
    table = pd.concat(generate_script_tables("two-step", range(12)))
    assert set(table.groupby(["simulated_id", "block"]).size()) == {67}
    assert (table["state"] == table["choice1"]).mean() == pytest.approx(0.7, abs=0.02)
    probabilities = table[["p11", "p12", "p21", "p22"]].to_numpy()
    assert 0.25 <= probabilities.min() < 0.26 < 0.74 < probabilities.max() <= 0.75
    chosen_probabilities = probabilities[
        range(len(table)), 2 * table["state"] + table["choice2"] - 3
    ]
    assert_allclose(np.polyfit(chosen_probabilities, table["reward"], 1), [1, 0], atol=0.1)
    assert set(table.query("trial == 1").groupby("seed")["p11"].nunique()) == {4}
