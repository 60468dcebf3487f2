"""Parses and formats the BIDS entities that identify a participant, session and run."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import reduce
from operator import and_
from pathlib import Path
from typing import NamedTuple

from trialwise.core.errors import DataError
from trialwise.data.files import compute_natural_key, parse_entities
from trialwise.storage.writers import create_file_stems

_MAX_SEARCH_DEPTH = 4


def normalize_label(label: object) -> str:
    """Equal for sub-07, 07 and 7, since BIDS adds the prefix and spreadsheets drop the zero."""
    text = _sanitize_label(re.sub(r"^(sub|ses|run)-", "", str(label).casefold()))
    return text.lstrip("0") or "0" if text.isdecimal() else text


def _sanitize_label(label: str) -> str:
    """Replace underscores and dots, which delimit BIDS entities. NFC undoes macOS's NFD."""
    return re.sub(r"[\W_]+", "-", re.sub(r"(?<=\d)\.0$", "", unicodedata.normalize("NFC", label)))


def index_by_normalized_label(ids: Iterable[str]) -> dict[str, str]:
    id_by_label: dict[str, str] = {}
    for name in ids:
        if id_by_label.setdefault(normalize_label(name), name) != name:
            raise DataError(
                f"The IDs {id_by_label[normalize_label(name)]} and {name} could name the same "
                "images. Make them the same, or clearly different."
            )
    return id_by_label


class RunName(NamedTuple):
    """The entities of a run. An unspecified entity is an empty string."""

    participant: str = ""
    session: str = ""
    run: str = ""
    direction: str = ""  # of phase encoding. BIDS numbers each direction's runs separately

    @classmethod
    def from_path(cls, path: Path) -> RunName:
        """Parse the file name, falling back to the names of its parent directories."""
        parts: dict[str, str] = {}
        for component in (*path.absolute().parents[: _MAX_SEARCH_DEPTH - 1][::-1], path):
            # SPM prefixes file names, as in swrsub-01.
            parts |= {
                re.sub("^[a-z0-9]*sub$", "sub", key): x
                for key, x in parse_entities(component).items()
            }
        participant = f"sub-{parts['sub']}" if "sub" in parts else ""
        return cls(
            participant,
            parts.get("ses", ""),
            parts.get("run", ""),
            parse_entities(path).get("dir", ""),
        )

    def __str__(self) -> str:
        _, *parts = (label and f"{kind} {label}" for kind, label in self._asdict().items())
        return ", ".join(filter(None, [self.participant, *parts])) or "the run"

    def get_stage_labels(self) -> dict[str, str]:
        return {
            kind: label for kind, label in [("session", self.session), ("run", self.run)] if label
        }

    def is_compatible_with(self, other: RunName) -> bool:
        pairs = zip(self, other, strict=True)
        return all(normalize_label(a) == normalize_label(b) for a, b in pairs if a and b)


def sort_by_run(paths: Iterable[Path]) -> list[Path]:
    """Sort by `RunName`, since by file name dir-AP_run-3 precedes dir-PA_run-2."""
    return sorted(
        paths, key=lambda path: [compute_natural_key(part) for part in RunName.from_path(path)]
    )


def create_run_stems(names: Sequence[RunName]) -> list[str]:
    """A unique BIDS file name prefix for each run."""
    texts = [
        "_".join(
            f"{key}-{_sanitize_label(label.removeprefix(f'{key}-'))}"
            for key, label in {
                "sub": participant,
                "ses": session,
                "dir": direction,
                "run": run,
            }.items()
            if label
        )
        or "run"
        for participant, session, run, direction in names
    ]
    stems = create_file_stems(texts)
    return [stems[text] for text in texts]


def infer_participant_ids(paths: Sequence[Path], ids: Iterable[str]) -> list[str | None]:
    """The ID in each path's file name, or else in a parent's. None if absent or ambiguous."""
    id_by_label = index_by_normalized_label(ids)
    bids_ids = [RunName.from_path(path).participant for path in paths]
    if all(bids_ids) and any(
        assignment := [id_by_label.get(normalize_label(name)) for name in bids_ids]
    ):
        return assignment
    candidates = []
    for depth in range(_MAX_SEARCH_DEPTH):
        parts = [path.absolute().parts[-1 - depth :][0] for path in paths]
        for list_ngrams in (_list_separator_ngrams, _list_alphanumeric_ngrams):
            label_counts = [
                Counter(filter(id_by_label.get, map(normalize_label, list_ngrams(part))))
                for part in parts
            ]
            candidates.append(
                [id_by_label.get(label) for label in _select_unique_ids(label_counts)]
            )
    best = max(candidates, key=lambda assignment: (all(assignment), len(set(assignment) - {None})))
    for other in candidates:
        if all(other) and other != best and len(set(other)) == len(set(best)):
            k = next(k for k, name in enumerate(other) if name != best[k])
            raise DataError(
                f"{paths[k]} could be of {best[k]} or {other[k]}. Add a column `image`."
            )
    return best


def _select_unique_ids(label_counts: Sequence[Counter[str]]) -> list[str]:
    """Each name's unique ID, or "". Labels common to all names (1 in con_0001) are ignored."""
    common = reduce(and_, label_counts) if len(label_counts) > 1 else Counter()
    unique_ids = []
    for counts in label_counts:
        remaining = [
            a
            for a in counts - common
            if a.isdecimal() or not any(a != b and a in b for b in counts)
        ]
        unique_ids.append(remaining[0] if len(remaining) == 1 else "")
    return unique_ids


def _list_token_ngrams(name: str, token_pattern: str) -> list[str]:
    spans = [match.span() for match in re.finditer(token_pattern, name)]
    return [name[start:end] for k, (start, _) in enumerate(spans) for _, end in spans[k:]]


def _list_separator_ngrams(name: str) -> list[str]:
    return _list_token_ngrams(name, r"[^\W_]+")


def _list_alphanumeric_ngrams(name: str) -> list[str]:
    return _list_token_ngrams(name, r"\d+|[^\W\d_]+")
