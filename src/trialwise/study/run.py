"""Validates a study, runs the parts whose results are missing or stale, and writes the report."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from html import escape
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trialwise.core.display import isolate_rtl
from trialwise.core.errors import TrialwiseError
from trialwise.core.option_syntax import use_syntax
from trialwise.execution.threads import Progress, ignore_progress
from trialwise.execution.user_code import is_file_reference
from trialwise.options.execution import WorkerOptions
from trialwise.report.formatting import join_words
from trialwise.report.page import render_page
from trialwise.report.section import RECORD_FILE, SavedSection, Section, read_section
from trialwise.storage.checkpoints import compute_cache_key
from trialwise.storage.locks import lock_directory
from trialwise.storage.manifest import require_replaceable, verify_checksums
from trialwise.storage.staging import stage_files
from trialwise.storage.writers import compute_digest, save_results
from trialwise.study.inputs import Study
from trialwise.study.parts import PARTS, Part
from trialwise.study.provenance import get_library_versions
from trialwise.study.schema import StudyFile, read_study
from trialwise.study.warning_capture import collect_warnings

if TYPE_CHECKING:
    from trialwise.study.fits import Fits

FORMAT_VERSION = 1
REPORT_FILE, RESULTS_DIRECTORY, PROVENANCE = "report.html", "results", "provenance"
_FAILURE_MESSAGE = "This part failed, so it has no results."
_EXTERNAL_PATH = re.compile(r"(^|,)([A-Za-z]:|~\w*)?/|(^|[,/])\.\./")  # outside the study directory
_CHECK_DESCRIPTIONS = {
    "robustness": "sensitivity to priors",
    "recovery": "recovery of the parameters",
    "predictive": "whether the model reproduces the behaviour",
}


@dataclass(frozen=True, repr=False)
class Report:
    """path         the HTML report
    is_complete  false if a part failed, a fit did not converge, or a scan was unusable
    computed     the parts that this call ran. The others were up to date
    seconds      this call's elapsed time, by stage
    """

    path: Path
    findings: tuple[str, ...]
    cautions: tuple[str, ...]
    is_complete: bool
    computed: tuple[str, ...]
    seconds: dict[str, float]

    def __repr__(self) -> str:
        lines = [*self.findings, *(f"Caution: {text}" for text in self.cautions)]
        return isolate_rtl("\n".join(lines))

    def _repr_html_(self) -> str:
        page = escape(self.path.read_text("utf-8"))
        return f'<iframe srcdoc="{page}" sandbox style="width: 100%; height: 45rem"></iframe>'


@use_syntax("study")
def run_study(
    file: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Progress = ignore_progress,
) -> Report:
    """Run the parts that a study file names, and write `report.html` and `results` in `out`.

    out  by default the directory of `file` if that is study.toml, or else one named after it
    """
    path = Path(os.path.normpath(Path(file).expanduser().absolute()))
    default_directory = (
        path.parent if path.name.casefold() == "study.toml" else path.with_suffix("")
    )
    directory = default_directory if out is None else Path(out).expanduser().absolute()
    if workers is not None:
        WorkerOptions.validate_arguments({"workers": workers})
    run = Run(
        Study(
            read_study(path),
            path.parent,
            directory / RESULTS_DIRECTORY,
            workers,
            scheduler,
            progress,
        )
    )
    with run.measure_time("planning"):
        require_replaceable(directory, [REPORT_FILE])
        require_replaceable(directory / RESULTS_DIRECTORY, [f"{PROVENANCE}.json"])
        run.validate()
        input_checksums = run.study.compute_checksums(
            [path, *run.study.list_input_tables(), *run.find_user_code()]
        )
    run.seconds["planning"] -= run.seconds.get("analyses", 0)  # validation runs fast parts
    with lock_directory(directory / RESULTS_DIRECTORY):
        sections = {part.name: run.get_section(part) for part in run.parts}
        _drop_repeated_cautions(sections)
        with run.measure_time("page"):
            _write_report(run, sections, input_checksums)

    def collect_texts(kind: str) -> tuple[str, ...]:
        return tuple(text for section in sections.values() for text in section[kind])

    is_complete = all(section["is_complete"] for section in sections.values())
    return Report(
        directory / REPORT_FILE,
        collect_texts("findings"),
        collect_texts("cautions"),
        is_complete,
        tuple(run.computed),
        run.seconds,
    )


@dataclass
class Run:
    study: Study
    seconds: dict[str, float] = field(default_factory=dict)
    computed: list[str] = field(default_factory=list)
    _cache_keys: dict[str, str] = field(default_factory=dict)
    _prebuilt_sections: dict[str, Section] = field(default_factory=dict)

    @property
    def parts(self) -> list[Part]:
        return [part for part in PARTS if getattr(self.study.file, part.name) is not None]

    @cached_property
    def fits(self) -> "Fits":
        """Imported lazily: the import takes longer than a fully cached run."""
        from trialwise.study.fits import Fits

        return Fits(self.study)

    @contextmanager
    def measure_time(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[stage] = self.seconds.get(stage, 0) + time.perf_counter() - start

    def find_user_code(self) -> list[Path]:
        settings = self.study.file
        names = [*(settings.models.names if settings.models else ())]
        names += [
            table.task for table in (settings.recovery, settings.predictive) if table and table.task
        ]
        names += settings.predictive.statistics if settings.predictive else []
        names.append(str((settings.data.model_extra or {}).get("kind")))
        names += filter(None, [settings.robustness and settings.robustness.perseveration])
        paths = (
            self.study.resolve_name(n).rpartition(":")[0] for n in names if is_file_reference(n)
        )
        return [path for path in map(Path, dict.fromkeys(paths)) if path.is_file()]

    def validate(self) -> None:
        """Validate every part before any slow step. Fast parts are validated by running them."""
        self.study.progress("Checking the study", 0)
        with _prefix_errors("data"):
            _ = self.study.all_trials
        with _prefix_errors("exclusions"):
            _ = self.study.trials
        with _prefix_errors("data"):
            _ = self.study.groups, self.study.truth
        for part in self.parts:
            with _prefix_errors(part.name):
                if part.get_install_hint(self.study) or self._load_cached_section(part):
                    continue
                directory = self.study.results_directory / part.name
                require_replaceable(
                    directory, [RECORD_FILE, *read_section(directory).get("files", ())]
                )
                if part.is_fast:
                    self._prebuilt_sections[part.name] = self._build_section(part)
                else:
                    with collect_warnings([]):
                        _import_part(part).check_settings(self.study, self.fits)

    def _compute_cache_key(self, part: Part) -> str:
        if part.name in self._cache_keys:
            return self._cache_keys[part.name]
        study = self.study
        settings = study.file.model_dump(include={"seed", part.name, *part.dependencies})
        dependencies: list[Any] = [
            settings,
            study.compute_digest(settings),
            get_library_versions(imaging=part.needs_imaging),
        ]
        dependencies.append(compute_digest([study.truth]))
        if "models" in settings and self.find_user_code():
            dependencies += self.fits.compute_code_digests(part.name)
        if part.needs_imaging or part.name == "data":
            dependencies += _import_part(part).list_dependencies(study)
        return self._cache_keys.setdefault(part.name, compute_cache_key(part.name, dependencies))

    def _load_cached_section(self, part: Part) -> SavedSection | None:
        """The saved section, if its cache key and file checksums match."""
        saved = read_section(directory := self.study.results_directory / part.name)
        is_valid = saved.get("key") == self._compute_cache_key(part) and verify_checksums(
            directory, saved["files"]
        )
        return saved if is_valid else None

    def _build_section(self, part: Part) -> Section:
        section = Section(part.title)
        with self.measure_time("analyses"), collect_warnings(section.cautions):
            if part.is_fast:
                _import_part(part).write_section(self.study, section)
            else:
                _import_part(part).write_section(self.study, self.fits, section)
        for texts in (section.cautions, section.notes):
            texts[:] = map(self.study.redact_paths, texts)
        return section

    def get_section(self, part: Part) -> SavedSection:
        study = self.study
        if install_hint := part.get_install_hint(study):
            return Section(part.title, cautions=[install_hint], notes=[install_hint]).to_dict()
        if saved := self._load_cached_section(part):
            return saved
        study.progress(part.title, 0)
        self.computed.append(part.name)
        try:
            section = self._prebuilt_sections.get(part.name) or self._build_section(part)
            with self.measure_time("figures"):
                return self._save_section(part, section)
        except TrialwiseError as error:
            message = f"{_FAILURE_MESSAGE} {study.redact_paths(str(error))}"
            return Section(part.title, cautions=[message], is_complete=False).to_dict()
        finally:
            if "fits" in vars(self):
                self.seconds["fits"] = self.fits.seconds

    def _save_section(self, part: Part, section: Section) -> SavedSection:
        from trialwise.plots.style import use_study_groups

        study = self.study
        # An empty key never matches, so failed scans are retried.
        key = self._compute_cache_key(part) if section.is_complete or not part.needs_imaging else ""
        metadata = {"key": key, "seed": study.file.seed}
        metadata |= {"versions": get_library_versions(imaging=part.needs_imaging)}
        with use_study_groups(study.groups):
            return section.save(
                study.results_directory / part.name, metadata, simulated=study.is_simulated
            )


def _import_part(part: Part) -> Any:
    return import_module(f"trialwise.study.parts.{part.name}")


@contextmanager
def _prefix_errors(table: str) -> Iterator[None]:
    try:
        yield
    except TrialwiseError as error:
        raise type(error)(f"In [{table}]: {error}") from None
    except OSError as error:  # such as PermissionError
        raise TrialwiseError(f"In [{table}]: {error}.") from None


def _drop_repeated_cautions(sections: dict[str, SavedSection]) -> None:
    """Deduplicate cautions, which repeat when parts share a fit."""
    seen: set[str] = set()
    for section in sections.values():
        section["cautions"] = [
            text for text in section["cautions"] if text not in seen or _FAILURE_MESSAGE in text
        ]
        seen.update(section["cautions"])


def _write_report(
    run: Run, sections: dict[str, SavedSection], input_checksums: dict[str, str]
) -> None:
    study, file = run.study, run.study.file
    versions = get_library_versions(imaging=any(part.needs_imaging for part in run.parts))
    record = {
        "trialwise_format": FORMAT_VERSION,
        "seed": file.seed,
        "versions": versions,
        "inputs": input_checksums
        | {n: c for section in sections.values() for n, c in section["inputs"].items()},
        "settings": _serialize_settings(file),
        "files": {
            f"{p}/{n}": c for p, section in sections.items() for n, c in section["files"].items()
        },
    }
    save_results(study.results_directory, {}, {}, {PROVENANCE: record})
    included = sections.keys() - {
        "robustness" * bool(file.robustness and not file.robustness.priors)
    }
    skipped = [
        description
        for name, description in _CHECK_DESCRIPTIONS.items()
        if name not in included and file.models
    ]
    trialwise, *libraries = (
        f"{name} {version}" for name, version in get_library_versions().items()
    )
    page = render_page(
        sections,
        study.results_directory,
        title=file.title,
        description=file.description,
        simulated=study.is_simulated,
        truth_note="True values come from the simulated people's own parameters.",
        unchecked=skipped and f"The study file does not test {join_words(skipped, 'or')}.",
        software=f"{trialwise}, on {join_words(libraries)}",
        seed=file.seed,
    )
    with stage_files(study.results_directory.parent) as temporary_directory:
        (temporary_directory / REPORT_FILE).write_text(page, "utf-8")


def _serialize_settings(file: StudyFile) -> Any:
    def strip_directories(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: strip_directories(entry) for key, entry in value.items()}
        if isinstance(value, list | tuple):
            return [strip_directories(entry) for entry in value]
        is_external = isinstance(value, str) and _EXTERNAL_PATH.search(value.replace("\\", "/"))
        return Path(value.replace("\\", "/")).name if is_external else value

    return strip_directories(file.model_dump(exclude_none=True))
