"""Write the four files of a report."""

from __future__ import annotations

from pathlib import Path

from rebatch.errors import RebatchError, SurroundingsError
from rebatch.files import atomic
from rebatch.report import REPORT_FILES, recognising
from rebatch.report.tables import as_csv, as_junit
from rebatch.results import Summary


def write_reports(summary: Summary, folder: Path) -> None:
    """Write every file that can be written, and then raise an error for those that cannot."""
    files = zip(REPORT_FILES, (_as_html, _as_json, as_csv, as_junit), strict=True)
    problems = []
    # The page is the largest and comes last, so that a nearly full disk still takes the others.
    for name, render in reversed(list(files)):
        if recognising.is_in_the_way(folder / name):
            problems.append(f"{folder / name} is not a report of rebatch. Move it away.")
            continue
        try:
            atomic.write_text(folder / name, render(summary))
        except RebatchError as error:
            problems.append(str(error))
        except Exception as error:  # a chart that cannot be drawn must not cost the verdicts
            problems.append(f"Could not write {folder / name}: {error!r}.")
    if 0 < len(problems) < len(REPORT_FILES):
        problems.append("The report's other files were written.")
    if problems:
        raise SurroundingsError(" ".join(problems))


def _as_html(summary: Summary) -> str:
    from rebatch.report.page import as_html  # only this file needs matplotlib

    return as_html(summary)


def _as_json(summary: Summary) -> str:
    return summary.model_dump_json(indent=1) + "\n"
