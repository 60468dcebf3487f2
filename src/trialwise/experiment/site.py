"""An experiment's files: its page, and a script for each schedule."""

import base64
import hashlib
import os
from dataclasses import dataclass
from functools import cached_property
from importlib import resources
from pathlib import Path

import jinja2
import numpy as np
import pandas as pd

from trialwise.core.errors import TrialwiseError
from trialwise.experiment import reversal, stimuli, two_step
from trialwise.experiment.script import Script
from trialwise.experiment.settings import FORMAT_VERSION, Settings

JSPSYCH_VERSION = "8.3.0"
JSPSYCH_FILE = "dist/index.browser.js"
JSPSYCH_URL = f"https://unpkg.com/jspsych@{JSPSYCH_VERSION}/{JSPSYCH_FILE}"
JSPSYCH_INTEGRITY = "sha384-o+8a4lIl7JxUvw8JSSkDdgXaUg+/zAy9tachZ8noAqW/CFzghLPAZZBMko6HDu7t"
_ASSETS = ("task.css", "screens.js", "stores.js", "task.js")


def read_local_jspsych(location: str | os.PathLike[str]) -> bytes:
    """`location` is the package's directory, its node_modules, or the npm prefix."""
    directory = Path(location).expanduser()
    files = (
        directory / subdirectory / JSPSYCH_FILE
        for subdirectory in ("", "jspsych", "node_modules/jspsych")
    )
    content = next((file.read_bytes() for file in files if file.is_file()), b"")
    if f"sha384-{base64.b64encode(hashlib.sha384(content).digest()).decode()}" != JSPSYCH_INTEGRITY:
        raise TrialwiseError(
            f"{directory} does not hold jsPsych {JSPSYCH_VERSION}. There, run: npm install "
            f"jspsych@{JSPSYCH_VERSION}"
        )
    return content


@dataclass(frozen=True)
class Site:
    settings: Settings
    jspsych: bytes | None = None
    is_served: bool = False

    @property
    def task_label(self) -> str:
        """The BIDS task label."""
        return self.settings.NAME.replace("-", "")

    @property
    def id_pattern(self) -> str:
        """In a scanner, an ID must also be a BIDS label."""
        if self.settings.scanner:
            return "(sub-)?[A-Za-z0-9]{1,64}"
        return "[A-Za-z0-9][A-Za-z0-9_-]{0,63}"

    @property
    def columns(self) -> list[str]:
        task_columns = reversal.COLUMNS if self.settings.NAME == "reversal" else two_step.COLUMNS
        bids_columns = ["onset", "duration", "run"] if self.settings.scanner else []
        return list(
            dict.fromkeys(
                [
                    *bids_columns,
                    "participant",
                    *task_columns,
                    "hidden",
                    "schedule",
                    "seed",
                    "format",
                ]
            )
        )

    @cached_property
    def schedules(self) -> pd.DataFrame:
        """All schedules, drawn jointly so that the task counterbalances them."""
        settings = self.settings
        rng = np.random.default_rng(settings.seed)
        table: pd.DataFrame = settings.create_task().schedule(settings.schedules, rng)
        return table.round(6).set_index("participant")

    @property
    def trial_count(self) -> int:
        return len(self.schedules) // self.settings.schedules

    def render_script(self, schedule_number: int) -> bytes:
        """`schedule_number` is 1-based. JavaScript, since a file:// page cannot fetch JSON."""
        trial_rng, auxiliary_rng = np.random.default_rng(
            [self.settings.seed, schedule_number]
        ).spawn(2)
        script = Script(self.settings, trial_rng, auxiliary_rng)
        write_script = (
            reversal.write_script if self.settings.NAME == "reversal" else two_step.write_script
        )
        write_script(script, self.schedules.loc[[schedule_number - 1]])
        return f"window.script = {script.to_json()};\n".encode()

    @cached_property
    def identity(self) -> str:
        """A hash of the settings that determine the trials, which excludes text and keys."""
        settings_json = self.settings.model_dump_json(
            include={"seed", "schedules", "scanner", "timing"}
        )
        return hashlib.sha256((settings_json + self.schedules.to_csv()).encode()).hexdigest()[:16]

    def render_files(self) -> dict[str, bytes]:
        """Contents by file name, excluding the schedules' scripts."""
        settings, web_directory = self.settings, resources.files("trialwise.experiment") / "web"
        texts = {
            name: settings.expand_placeholders(x) for name, x in settings.text if isinstance(x, str)
        }
        experiment = {
            "identity": self.identity,
            "task": self.task_label,
            "isServed": self.is_served,
            "isScanner": settings.scanner,
            "idParameter": settings.id_parameter,
            "idPattern": self.id_pattern,
            "schedules": settings.schedules,
            "constants": {"seed": settings.seed, "format": FORMAT_VERSION},
            "columns": self.columns,
            "keys": dict(settings.keys),
            "text": texts,
        }
        template = jinja2.Template(
            (web_directory / "index.html").read_text("utf-8"), autoescape=True
        )
        page = template.render(
            experiment=experiment,
            settings=settings,
            pictures=stimuli,
            jspsych="jspsych.js" if self.jspsych else JSPSYCH_URL,
            integrity=None if self.jspsych else JSPSYCH_INTEGRITY,
        )
        files = {name: (web_directory / name).read_bytes() for name in _ASSETS} | {
            "index.html": page.encode()
        }
        return files | ({"jspsych.js": self.jspsych} if self.jspsych else {})
