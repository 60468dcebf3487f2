"""Exports an experiment as a static site."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trialwise.experiment.settings import read_settings
from trialwise.experiment.site import Site, read_local_jspsych
from trialwise.storage.manifest import require_replaceable
from trialwise.storage.staging import stage_files


def export_experiment(
    task: str,
    out: str | os.PathLike[str],
    *,
    file: str | os.PathLike[str] | None = None,
    settings: Mapping[str, Any] | None = None,
    jspsych: str | os.PathLike[str] | None = None,
) -> Path:
    """Write "reversal" or "two-step" to `out` as a static site, and return its index.html.

    It runs from JATOS, any web host or a local disk.

    file      a TOML file of settings
    settings  overrides of those, as in {"timing.deadline": 3, "scanner": True}
    jspsych   a directory in which npm has installed jsPsych, to copy for offline use
    """
    validated_settings, output_directory = (
        read_settings(task, file, settings),
        Path(out).expanduser(),
    )
    site = Site(validated_settings, None if jspsych is None else read_local_jspsych(jspsych))
    files = site.render_files() | {"settings-used.toml": validated_settings.to_toml().encode()}
    require_replaceable(output_directory, files)
    # Stage both before committing either, so that a page never loads another export's scripts.
    with (
        stage_files(output_directory, superseding_glob="jspsych.js") as page_directory,
        stage_files(output_directory / "schedules", superseding_glob="*") as script_directory,
    ):
        for name, content in files.items():
            (page_directory / name).write_bytes(content)
        for schedule_number in range(1, validated_settings.schedules + 1):
            (script_directory / f"{schedule_number}.js").write_bytes(
                site.render_script(schedule_number)
            )
    return output_directory / "index.html"
