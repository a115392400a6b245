"""Write the four files of a report."""

from __future__ import annotations

from pathlib import Path

from rebatch.files import atomic
from rebatch.report import REPORT_FILES
from rebatch.report.page import as_html
from rebatch.report.tables import as_csv, as_junit
from rebatch.results import Summary


def write_reports(summary: Summary, folder: Path) -> None:
    texts = (
        as_html(summary),
        summary.model_dump_json(indent=1) + "\n",
        as_csv(summary),
        as_junit(summary),
    )
    for name, text in zip(REPORT_FILES, texts, strict=True):
        atomic.write_text(folder / name, text)
