"""Reads SPSS files."""

from pathlib import Path

from trialwise.core.errors import require_extra
from trialwise.data.raw_table import RawTable, ReaderHints, normalize_name


def read_spss(path: Path, hints: ReaderHints) -> RawTable:
    """User-missing values are blank. Categorical variables take their value labels."""
    require_extra("spss", f"Reading {path}", ["pyreadstat"])
    import pyreadstat

    cells, metadata = pyreadstat.read_sav(path)
    for name, labels in metadata.variable_value_labels.items():
        is_rating = len(labels) >= 5 and metadata.variable_measure.get(name) != "nominal"
        if (
            normalize_name(name) not in hints.numeric
            and not is_rating
            and cells[name].dropna().isin(labels).all()
        ):
            cells[name] = cells[name].map(labels)
    return RawTable.from_cells(cells, str(path), range(1, len(cells) + 1))
