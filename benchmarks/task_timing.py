"""The browser tisChoice' timing error, in headless Chromium, at the papers' own timings.

python benchmarks/task_timing.py JSPSYCH_DIRECTORY

It excludes display and keyboard latency, which only a photodiode could measure.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from playwright.sync_api import sync_playwright

import trialwise as tw

# Presses a key at a random delay after each pair appears, and logs independent timestamps.
PLAYER_SCRIPT = """
window.log = [];
new MutationObserver(() => {
  const screen = document.querySelector(".screen");
  if (!screen || screen === window.last) return;
  window.last = screen;
  const isChoice = !!screen.querySelector(".option:not(.chosen, .passed)");
  const entry = { onset: performance.now(), isChoice };
  log.push(entry);
  const key = screen.textContent.includes("scanner") ? "5" : "j";
  if (entry.isChoice || key === "5" || screen.querySelector("button[data-side]")) setTimeout(() => {
    entry.pressed = performance.now();
    entry.key = key;
    for (const type of ["keydown", "keyup"]) {
      document.activeElement.dispatchEvent(new KeyboardEvent(type, { key, bubbles: true }));
    }
  }, 300 + 700 * Math.random());
}).observe(document, { childList: true, subtree: true });
"""


def main(jspsych, directory):
    settings = {"scanner": True, "task.sessions": 1, "task.trials": 7, "schedules": 1}
    settings["timing.scanner_end"] = 0
    url = tw.export_experiment("reversal", directory, settings=settings, jspsych=jspsych).as_uri()
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.add_init_script(PLAYER_SCRIPT)
        page.goto(f"{url}?participant=1")
        with page.expect_download(timeout=0) as event:
            page.locator("a").first.click(timeout=0)
        events, log = pd.read_csv(event.value.path()), pd.DataFrame(page.evaluate("log"))
    choice_screens, trigger = log[log["isChoice"]], log["pressed"][log["key"] == "5"].iloc[0]
    durations = log["onset"].diff().shift(-1)
    errors = {
        "onsets since the trigger": 1000 * events["onset"]
        - (choice_screens["onset"] - trigger).to_numpy(),
        "response times": 1000 * events["rt"]
        - (choice_screens["pressed"] - choice_screens["onset"]).to_numpy(),
        "3.5 s of anticipation": durations[choice_screens.index + 1] - 3500,
        "1.5 s of outcome": durations[choice_screens.index + 2][:-1] - 1500,
    }
    for name, error in errors.items():
        print(f"{name}: mean error {error.mean():+.1f} ms, largest {np.abs(error).max():.1f} ms")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], Path(scratch))
