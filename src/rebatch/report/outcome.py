"""The table that ends a run: what to ship, at which batch size, and what has changed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import compress
from pathlib import Path

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from rebatch.numbered import fold
from rebatch.report import remarks, wording
from rebatch.report.remarks import label
from rebatch.report.sections import Section, sections
from rebatch.report.terminal import COLOURS, say
from rebatch.report.wording import one_line
from rebatch.results import ChainResult, ModelResult, Summary


def show_outcome(
    summary: Summary, outdir: Path, changes: Mapping[str, str], unlisted: Mapping[str, Path]
) -> None:
    """`changes` says what this run did to each model's published file, and `unlisted` holds the
    published files of models that the config no longer names. The keys of both are labels."""
    shown = sections(summary)
    in_turn = [c for c in summary.checkpoints if c.recommendation or c.status != "pass"]
    deadline = f"largest within {summary.deadline_ms:g} ms"
    rows = [
        ["model", "verdict", "change", "drift", "best batch", deadline, "published file, or cause"],
        *(row for section in shown for row in _rows(section, changes, outdir)),
        *([label(c.checkpoint), c.status, "", "", *_advice(c), _cause(c)] for c in in_turn),
        *([name, "", "no longer listed", "", "", "", str(path)] for name, path in unlisted.items()),
    ]
    has_drift = any(model.drift for model in summary.models)
    wanted = [True] * 3 + [has_drift] + [not summary.is_untimed] * 2 + [True]
    _print_rows([[one_line(cell) for cell in compress(row, wanted)] for row in rows])
    for line in _closing_lines(summary, shown):
        say(one_line(line))
    is_json_only = (outdir / "summary.json").is_file() and not (outdir / "report.html").is_file()
    say(one_line(f"Report: {outdir / ('summary.json' if is_json_only else 'report.html')}"))


def _rows(section: Section, changes: Mapping[str, str], outdir: Path) -> Iterator[list[str]]:
    """Advice that the models of a series have in common is spelt out for the first of them."""
    first_with: dict[tuple[str, ...], str] = {}
    for model in section.models:
        advice = _advice(model)
        first = first_with.setdefault(tuple(advice), section.name(model))
        if any(advice) and first != section.name(model):
            advice = [f"as {first}", ""]
        details = _cause(model)
        if model.last_good:
            details = f"{details.rstrip('.')}. {wording.last_good(model, outdir)}"
        elif model.published:
            path = outdir / model.published
            details = f"{details} Still published: {path}" if details else str(path)
        name = model.label
        yield [name, model.status, changes.get(name, ""), wording.drift(model), *advice, details]


def _cause(part: ModelResult | ChainResult) -> str:
    return " ".join((part.cause or "").split()) if part.status != "pass" else ""


def _advice(part: ModelResult | ChainResult) -> list[str]:
    doubt = ", unreliable" if wording.unreliable(part.recommendation) else ""
    sizes = wording.best(part.recommendation), wording.within_deadline(part.recommendation)
    return [text and text + doubt for text in sizes]


def _closing_lines(summary: Summary, shown: Sequence[Section]) -> Iterator[str]:
    for who, text in (*remarks.reused_timings(summary), *remarks.in_run(shown, _remarks)):
        yield f"{who}: {text}"
    for in_turn in summary.checkpoints:
        if warning := wording.unreliable(in_turn.recommendation):
            yield f"{label(in_turn.checkpoint)}: {warning}"
    slower = {
        label(c.checkpoint, c.name) + (f" (unreliable: {c.unreliable})" if c.unreliable else "")
        for c in summary.changes
        if c.slower
    }
    if slower:
        yield f"Slower than the baseline: {', '.join(fold(sorted(slower)))}"
    for who, reason in remarks.not_compared(summary):
        yield f"Not compared with the baseline, because {reason}: {who}"


def _remarks(part: ModelResult) -> Iterator[str]:
    yield from remarks.doubts(part)
    if part.verification:
        yield from wording.accepted(part.verification)
        if part.verification.padding_warning:
            yield part.verification.padding_warning
    if verdicts := wording.budget_verdicts(part.verification):
        yield from (*verdicts, *part.notes, *(part.tuning.notes if part.tuning else ()))
    if part.status == "pass" and part.tuning and (use := wording.provider_advice(part.tuning)):
        yield use


def _print_rows(rows: Sequence[Sequence[str]]) -> None:
    """Columns that do not fit the terminal move to lines of their own, from the last one on.

    Folding a cell instead would break a path, which could then not be copied.
    """
    console = Console(soft_wrap=True)
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    fitting = len(widths)
    for fewer in (len(widths) - 1, len(widths) - 3, 3):
        if console.is_terminal and sum(widths[:fitting]) + 2 * (fitting - 1) > console.width:
            fitting = max(3, min(fewer, fitting))
    console.print()
    for row in rows:
        is_heading = row is rows[0]
        cells = [
            Text(cell + " " * (width - cell_len(cell)))
            for cell, width in zip(row[:fitting], widths, strict=False)
        ]
        cells[1].stylize(COLOURS.get(row[1], ""))
        line = Text("  ", style="bold" if is_heading else "").join(cells)
        line.rstrip()
        console.print(line)
        for column in range(fitting, len(row)):
            if row[column] and not is_heading:
                heading = f"{rows[0][column]}: " if column < len(row) - 1 else ""
                console.print(Text(f"  {heading}{row[column]}"))
    console.print()
