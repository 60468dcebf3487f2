"""The `trialwise` command. It parses arguments, calls the library and prints the result."""

import gc
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from cyclopts import App, Group

from trialwise.cli import (
    behaviour,
    comparison,
    experiment,
    imaging,
    preprocessing,
    statistics,
    study,
    validation,
)
from trialwise.cli.check import check
from trialwise.cli.fit import fit
from trialwise.cli.simulate import models, simulate
from trialwise.cli.terminal import sanitize_text
from trialwise.core.errors import TrialwiseError
from trialwise.core.option_syntax import use_syntax
from trialwise.core.version import __version__
from trialwise.storage.termination import unwind_on_termination

app = App(
    name="trialwise",
    help="Computational psychiatry from trial files to results.",
    version=__version__,
    help_format="plaintext",
    suppress_keyboard_interrupt=False,
    result_action="return_value",
)
_COMMANDS: dict[str, list[Callable[..., object]]] = {
    "A whole study": [study.demo, study.init, study.run],
    "Data": [check, behaviour.exclusions, statistics.demographics, statistics.match],
    "Without a learning model": [
        behaviour.describe,
        behaviour.history,
        behaviour.stay,
        statistics.glmm,
        statistics.classical_test,
    ],
    "Learning models": [
        fit,
        comparison.compare,
        comparison.robustness,
        comparison.symptoms,
        simulate,
        models,
    ],
    "Validation": [validation.recover, validation.predict, validation.power, validation.calibrate],
    "Imaging": [
        preprocessing.preprocess,
        preprocessing.morphometry,
        imaging.first_level,
        imaging.regressors,
        imaging.voxelwise,
        imaging.regions,
        preprocessing.install_preprocessing,
    ],
}
for heading, commands in _COMMANDS.items():
    group = Group.create_ordered(heading)
    for command in commands:
        app.command(
            command, name=command.__name__.removeprefix("classical_").replace("_", "-"), group=group
        )
app.command(experiment.app)


def _show_warning(message: Warning | str, *args: Any, **kwargs: Any) -> None:
    print(f"Warning: {sanitize_text(str(message))}", file=sys.stderr)


def run(arguments: Sequence[str] | None = None) -> int:
    """Return the exit status: 0 on success, 1 on error, 3 if not converged, 130 on SIGINT."""
    try:
        with warnings.catch_warnings(action="always", category=UserWarning), use_syntax("command"):
            warnings.showwarning = _show_warning
            return int(app(arguments) or 0)
    except TrialwiseError as error:
        message = str(error)
    except OSError as error:
        location = f"{error.filename}: " if error.filename else ""
        message = f"{location}{error.strerror}." if error.strerror else str(error)
    except MemoryError:
        message = "Out of memory. Use fewer workers, draws or participants at a time."
    except KeyboardInterrupt:
        print("Stopped.", file=sys.stderr)
        return 130
    print(f"Error: {sanitize_text(message)}", file=sys.stderr)
    return 1


def main() -> None:
    # A character outside the terminal's encoding must not raise UnicodeEncodeError.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    # Garbage collection during imports and at exit takes as long as a small fit.
    gc.set_threshold(20_000)
    with unwind_on_termination():
        status = run()
    gc.freeze()
    sys.exit(status)
