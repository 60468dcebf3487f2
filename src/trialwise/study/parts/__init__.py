"""The parts of a study. Each has a table in the file, a module here, and a section in the report.

A fast part defines `write_section(study, section)`. A slow one defines
`check_settings(study, fits)` and `write_section(study, fits, section)`. `data` and the imaging
parts also define `list_dependencies(study)`, for their cache keys.
"""

from dataclasses import dataclass
from importlib.util import find_spec

from trialwise.study.inputs import Study


@dataclass(frozen=True)
class Part:
    name: str
    title: str
    dependencies: tuple[str, ...] = ()  # the other tables whose settings affect it
    is_fast: bool = False
    needs_imaging: bool = False

    def get_install_hint(self, study: Study) -> str:
        """For a demo without the imaging extra. A real study fails validation instead."""
        if not (self.needs_imaging and study.is_simulated) or find_spec("nilearn"):
            return ""
        return (
            'This part needs the imaging extra. To add it, run pip install "trialwise[imaging]", '
            "and then the same command again."
        )


PARTS = (
    Part("data", "Sample", ("exclusions",), is_fast=True),
    Part("demographics", "Demographics", is_fast=True),
    Part("matching", "Matching", is_fast=True),
    Part("behaviour", "Behaviour", is_fast=True),
    Part("models", "Learning models"),
    Part("per_person", "Per-person estimates", ("models", "matching")),
    Part("symptoms", "Symptoms", ("models", "per_person")),
    Part("robustness", "Robustness", ("models",)),
    Part("recovery", "Recovery", ("models",)),
    Part("predictive", "Predictive checks", ("models",)),
    Part("preprocessing", "Preprocessing", needs_imaging=True),
    Part("fmri", "Model-based fMRI", ("models", "preprocessing"), needs_imaging=True),
    Part("morphometry", "Grey matter", ("models", "per_person"), needs_imaging=True),
)
