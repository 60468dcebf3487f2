"""Renders saved sections as one self-contained HTML page."""

import base64
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2

from trialwise.core.display import isolate_rtl
from trialwise.report.section import SavedSection


def render_page(sections: Mapping[str, SavedSection], directory: Path, **variables: Any) -> str:
    """`directory` has a subdirectory for each section."""

    def encode_file(section: str, file: str) -> str:
        return base64.b64encode((directory / section / file).read_bytes()).decode()

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("trialwise.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    references = sorted({text for saved in sections.values() for text in saved["references"]})
    page = environment.get_template("page.html").render(
        sections=sections,
        directory=directory.name,
        references=references,
        encode_file=encode_file,
        **variables,
    )
    return isolate_rtl(page)
