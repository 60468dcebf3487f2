"""`trialwise experiment export`, `serve` and `settings`"""

import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import App, Group, Parameter

import trialwise as tw
from trialwise.cli.flags import Repeatable, parse_assignments

app = App(
    name="experiment",
    help="Run either paper's task in a browser.",
    group=Group("Collecting data", sort_key=99),
)
Task = Literal["reversal", "two-step"]


@Parameter(name="*")
@dataclass(kw_only=True)
class ExperimentFlags:
    settings: Path | None = None
    "A TOML file, such as `trialwise experiment settings` writes."
    changes: Annotated[Repeatable, Parameter(name="--set")] = field(default_factory=list)
    "NAME=VALUE: one setting, as in timing.deadline=3 or task.trials=10."
    scanner: bool | None = None
    "Wait for the trigger key, jitter the intervals, and write BIDS events."
    seed: int | None = None
    "The random seed of the schedules. By default, 1."

    def parse_overrides(self) -> dict[str, Any]:
        overrides = {
            name: _parse_value(text)
            for name, text in parse_assignments("--set", self.changes).items()
        }
        flags = {"scanner": self.scanner, "seed": self.seed}
        return overrides | {name: value for name, value in flags.items() if value is not None}


_DEFAULT_FLAGS = ExperimentFlags()


def _parse_value(text: str) -> Any:
    """Parse `text` as a TOML value, or return it unchanged if it is not one."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except ValueError, RecursionError:
        return text


@app.command
def export(
    task: Task,
    /,
    *,
    out: Path = Path("experiment"),
    jspsych: Path | None = None,
    options: ExperimentFlags = _DEFAULT_FLAGS,
) -> None:
    """Write a static directory for JATOS, any web host or a disk.

    Parameters
    ----------
    task
        Suzuki's reversal task, or Voon's two-step task.
    out
        The directory to write.
    jspsych
        A directory in which npm has installed jsPsych, to copy for use without a network.
    """
    page = tw.export_experiment(
        task, out, file=options.settings, settings=options.parse_overrides(), jspsych=jspsych
    )
    print(f"Wrote {page}. Open it in a browser, or put its directory in JATOS.")


@app.command
def serve(
    task: Task,
    /,
    *,
    out: Path | None = None,
    jspsych: Path | None = None,
    host: str = "127.0.0.1",
    port: int = 8000,
    options: ExperimentFlags = _DEFAULT_FLAGS,
) -> None:
    """Run the task in the lab, and save every trial as it happens.

    Parameters
    ----------
    task
        Suzuki's reversal task, or Voon's two-step task.
    out
        The directory for participants' trials. By default, data-TASK.
    jspsych
        A directory in which npm has installed jsPsych, for use without a network.
    host
        By default only this computer can connect. 0.0.0.0 accepts the local network.
    port
        Keep it the same after a restart, so that browsers resume.
    """
    out = out or Path(f"data-{task}")
    tw.serve_experiment(
        task,
        out,
        file=options.settings,
        settings=options.parse_overrides(),
        jspsych=jspsych,
        host=host,
        port=port,
        announce=lambda address: print(
            f"Open {address} in a browser. Trials are saved in {out}. Ctrl-C stops.", flush=True
        ),
    )


@app.command
def settings(
    task: Task, /, *, out: Path = Path("experiment.toml"), options: ExperimentFlags = _DEFAULT_FLAGS
) -> None:
    """Write every setting and all the wording as a file to edit or translate.

    Parameters
    ----------
    task
        Suzuki's reversal task, or Voon's two-step task.
    out
        The file to write. It must not exist yet.
    """
    from trialwise.experiment.settings import read_settings
    from trialwise.storage.access import write_atomically

    text = read_settings(task, options.settings, options.parse_overrides()).to_toml()
    if out.exists():
        raise tw.TrialwiseError(f"{out} exists already. Name another file with --out.")
    write_atomically(out, text.encode())
    print(f"Wrote {out}. Use it by --settings {out}")
