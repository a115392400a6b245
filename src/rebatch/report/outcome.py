"""The table that ends a run: what to ship, at which batch size, and what has changed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from rebatch.report import wording
from rebatch.report.budget import budget_verdicts
from rebatch.report.terminal import COLOURS, say
from rebatch.report.wording import one_line
from rebatch.results import ChainResult, ModelResult, Summary


def label(checkpoint: str, name: str | None = None) -> str:
    """How the terminal names a model, or without `name` a checkpoint's models in turn."""
    return f"{checkpoint}/{name}" if name is not None else f"{checkpoint} (all in turn)"


def show_outcome(
    summary: Summary, outdir: Path, changes: Mapping[str, str], unlisted: Mapping[str, Path]
) -> None:
    """`changes` says what this run did to each model's published file, and `unlisted` holds the
    published files of models that the config no longer names. The keys of both are labels."""
    parts: list[tuple[str, ModelResult | ChainResult]] = [
        *((label(m.checkpoint, m.name), m) for m in summary.models),
        *(
            (label(c.checkpoint), c)
            for c in summary.checkpoints
            if c.recommendation or c.status != "pass"
        ),
    ]
    deadline = f"largest within {summary.deadline_ms:g} ms"
    rows = [
        ["model", "verdict", "change", "best batch", deadline, "published file, or cause"],
        *(_row(name, part, changes.get(name, ""), outdir) for name, part in parts),
        *([name, "", "no longer listed", "", "", str(path)] for name, path in unlisted.items()),
    ]
    if summary.is_untimed:
        rows = [[*row[:3], row[-1]] for row in rows]
    _print_rows([[one_line(cell) for cell in row] for row in rows])
    for name, part in parts:
        for remark in _remarks(part):
            say(one_line(f"{name}: {remark}"))
    slower = {
        label(c.checkpoint, c.name) + (f" (unreliable: {c.unreliable})" if c.unreliable else "")
        for c in summary.changes
        if c.slower
    }
    if slower:
        say(one_line(f"Slower than the baseline: {', '.join(sorted(slower))}"))
    is_json_only = (outdir / "summary.json").is_file() and not (outdir / "report.html").is_file()
    say(one_line(f"Report: {outdir / ('summary.json' if is_json_only else 'report.html')}"))


def _row(name: str, part: ModelResult | ChainResult, change: str, outdir: Path) -> list[str]:
    details = [" ".join((part.cause or "").split())] if part.status != "pass" else []
    if isinstance(part, ModelResult) and part.published:
        details.append(f"{'Still published: ' * bool(details)}{outdir / part.published}")
    doubt = ", unreliable" if wording.unreliable(part.recommendation) else ""
    sizes = wording.best(part.recommendation), wording.within_deadline(part.recommendation)
    advice = [text and text + doubt for text in sizes]
    return [name, part.status, change, *advice, " ".join(details)]


def _remarks(part: ModelResult | ChainResult) -> Iterator[str]:
    if warning := wording.unreliable(part.recommendation):
        yield warning
    if isinstance(part, ChainResult):
        return
    if warning := wording.unreliable(part.tuning):
        yield warning
    if part.verification:
        yield from wording.accepted(part.verification)
        if part.verification.padding_warning:
            yield part.verification.padding_warning
    if verdicts := budget_verdicts(part.verification):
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
    for fewer in (5, 3):
        if console.is_terminal and sum(widths[:fitting]) + 2 * (fitting - 1) > console.width:
            fitting = min(fewer, fitting)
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
