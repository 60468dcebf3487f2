"""Maps a file's column names to the standard names."""

from collections.abc import Iterable, Mapping, Sequence

from trialwise.core.errors import DataError, format_list, format_unknown
from trialwise.core.option_syntax import format_option
from trialwise.data.raw_table import RawTable, ReaderHints, find_name, normalize_name
from trialwise.data.task_spec import MAX_OPTION_COUNT, TaskSpec

STAGES = ("session", "run", "block")
LABEL_COLUMNS = ("participant", *STAGES, "condition")
# Conventional names, which are recognised in any letter case and in any table.
RESPONSE_COLUMNS = ("choice", "outcome", "choice1", "state", "choice2", "reward")
STIMULUS_COLUMNS = tuple(f"stimulus{k + 1}" for k in range(MAX_OPTION_COUNT))
STANDARD_COLUMNS = (
    *(
        *LABEL_COLUMNS,
        "trial",
        *RESPONSE_COLUMNS,
        "scored",
        "forgone",
        "better",
        "rt",
        "rt1",
        "rt2",
    ),
    *("no_feedback", "side1", "choice_side", *STIMULUS_COLUMNS),
)
# Names from hBayesDM and BIDS, used only if the table lacks the standard name.
ALIASES = {
    "subjid": "participant",
    "participant_id": "participant",
    "response_time": "rt",
}
ID_NAMES = ("participant", "participant_id", "subjid", "subject_id", "subject", "subj", "sub", "id")


def get_task_columns(kind: TaskSpec, option_count: int) -> set[str]:
    """The columns that describe the task, as opposed to the participant."""
    columns = {
        *STANDARD_COLUMNS,
        *_list_declared_columns(kind),
        *kind.get_scheduled_columns(option_count),
    }
    if kind.probability_prefix:
        columns.update(kind.get_scheduled_columns(option_count, kind.probability_prefix))
    return columns


def _list_declared_columns(kind: TaskSpec) -> list[str]:
    return [*kind.recorded_columns, *kind.inputs, *kind.optional_columns]


def create_hints(
    columns: Mapping[str, str], sheet: str | None = None, kinds: Sequence[TaskSpec] = ()
) -> ReaderHints:
    declared = [name for kind in kinds for name in (*kind.recorded_columns, *kind.inputs)]
    aliases = {alias: name for kind in kinds for alias, name in kind.aliases.items()}
    standard_by_source = {
        normalize_name(columns.get(n, n)).partition("@")[0]: n
        for n in (*STANDARD_COLUMNS, *declared)
    }
    standard_by_source = {**ALIASES, **aliases, "participant": "participant"} | standard_by_source
    numeric = (*RESPONSE_COLUMNS, *declared, "trial", "better")
    markers = (marker for kind in kinds for marker in kind.markers)
    return ReaderHints(
        expected={*standard_by_source, *markers, *map(normalize_name, columns.values())},
        text={
            name
            for name, standard_name in standard_by_source.items()
            if standard_name in LABEL_COLUMNS
        },
        numeric={
            name for name, standard_name in standard_by_source.items() if standard_name in numeric
        },
        participant={
            name
            for name, standard_name in standard_by_source.items()
            if standard_name == "participant"
        },
        sheet=sheet,
    )


def find_column(raw: RawTable, requested: str) -> str:
    if (name := find_name(requested, raw.cells.columns)) is None:
        raise DataError(f"{raw.source}: {format_unknown('column', requested, raw.cells.columns)}")
    return name


def rename_columns(raw: RawTable, columns: Mapping[str, str]) -> RawTable:
    """Give mapped and recognised columns their standard names. Others are unchanged."""
    names = {name: name for name in raw.cells.columns}
    names |= {
        name: normalize_name(name) for name in names if normalize_name(name) in STANDARD_COLUMNS
    }
    # A column with a standard name is renamed if `columns` maps another column to that name.
    names |= {name: f"{name} (unused)" for name in names if names[name] in columns}
    mapped: dict[str, str] = {}
    for standard_name, requested in columns.items():
        source_name = find_column(raw, requested)
        if mapped.setdefault(source_name, standard_name) != standard_name:
            raise DataError(
                f"Column '{requested}' cannot be both {mapped[source_name]} and {standard_name}."
            )
    names |= mapped
    for name in names.keys() - mapped.keys():
        if (
            standard_name := ALIASES.get(normalize_name(name), "")
        ) and standard_name not in names.values():
            names[name] = standard_name
    return raw.rename(names)


def match_kind_columns(columns: Iterable[str], kind: TaskSpec) -> dict[str, str]:
    """The renaming from alternative spellings and aliases to the columns of `kind`."""
    columns = list(columns)
    renaming: dict[str, str] = {}
    identity_names = {name: name for name in (*kind.recorded_columns, *kind.inputs)}
    for alias, name in [*identity_names.items(), *kind.aliases.items()]:
        spelling = find_name(alias, columns)
        if spelling is not None and name not in renaming.values():
            renaming[spelling] = name
    return renaming


def detect_kind(columns: Iterable[str], kinds: Sequence[TaskSpec]) -> TaskSpec:
    """The kind with a marker in `columns`, or else the highest proportion of required columns."""
    columns = list(columns)

    def score_kind(kind: TaskSpec) -> tuple[bool, float]:
        present = set(kind.required_columns) & set(match_kind_columns(columns, kind).values())
        has_marker = any(find_name(marker, columns) for marker in kind.markers)
        return has_marker, len(present) / len(kind.required_columns)

    return max(kinds, key=score_kind)


def require_columns(raw: RawTable, required: list[str]) -> None:
    if missing := [name for name in required if name not in raw.cells.columns]:
        option = format_option("file_name", "{participant}_*")
        file_name_hint = f" If the ID is in the file names, use {option}."
        raise DataError(
            f"{raw.source} has no column {format_list(missing)}. Its columns are "
            f"{format_list((name[:40] for name in raw.cells.columns), 40)}. "
            f"Say which to use, as in {format_option('columns', {missing[0]: 'NAME'})}."
            + file_name_hint
            * ("participant" in missing)
        )
    for file in raw.cells.index.unique("file") if raw.missing_columns else ():
        if missing := [name for name in required if name in raw.missing_columns[file]]:
            raise DataError(f"{file} has no column {format_list(missing)}, though other files do.")
