"""Results for a terminal, and as plain text when piped."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from rebatch.numbered import fold, ranges
from rebatch.report import wording
from rebatch.report.wording import budget_verdicts, figure, number, printable, standing
from rebatch.results import (
    Benchmark,
    Conversion,
    Optimization,
    Point,
    Tuning,
    Verification,
    loop_causes,
)

COLOURS = {"pass": "green", "fail": "red", "error": "red"}


def say(line: str) -> None:
    print(printable(line), flush=True)


def _say_all(*lines: str) -> None:
    """A line is empty where there is nothing to say, and is then left out."""
    for line in filter(None, lines):
        say(line)


def _notes(notes: Iterable[str]) -> list[str]:
    return fold(f"Note: {note}" for note in notes)


def _table(
    headings: Sequence[str], rows: Iterable[Sequence[object]], figures: bool = False
) -> None:
    on_screen = sys.stdout.isatty()
    table = Table(box=box.SIMPLE_HEAD if on_screen else None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, justify="right" if figures else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell), COLOURS.get(str(cell), "")) for cell in row))
    Console(width=None if on_screen else 10_000).print(table)


def show_conversion(conversion: Conversion) -> None:
    _table(["", "name", "batch axis", "why"], wording.axes(conversion))
    states = fold(
        f"State: {output!r} feeds {conversion.state[output]!r} ({reason})."
        for output, reason in conversion.state_reasons.items()
    )
    _say_all(*states)
    if conversion.looped:
        say(f"{len(conversion.looped)} of {conversion.nodes_before} nodes run in a per-row loop:")
        _table(["nodes", "why", "operators", "first nodes"], loop_causes(conversion.looped))
    else:
        say("No node needs a loop.")
    if conversion.grouped:
        nodes = ", ".join(fold(conversion.grouped))
        say(f"Rows that agree on the condition of {nodes} run together.")
    _say_all(*_notes(conversion.notes))


def show_tuning(tuning: Tuning) -> None:
    measures = tuning.measures
    speed = f"rows/s at batch {tuning.batch} in the search"
    headings = ["variant", speed, *measures, "budget"] if measures else ["variant", speed]
    rows = [
        [v.name, number(v.rows_per_s), *(figure(getattr(v, m)) for m in measures), standing(v)]
        for v in tuning.variants
    ]
    _table(headings, [row[: len(headings)] for row in rows])
    if tuning.layers:
        _table(wording.LAYER_HEADINGS, wording.layer_rows(tuning))
    _say_all(*tuning.notes, f"Kept: {tuning.kept}", wording.tuning_gain(tuning))
    _say_all(wording.provider_advice(tuning), wording.unreliable(tuning))


def show_optimization(optimization: Optimization) -> None:
    rows = [(s.name, number(s.seconds), s.nodes_before, s.nodes_after) for s in optimization.steps]
    _table(["pass", "seconds", "nodes before", "nodes after"], rows)


def show_verification(check: Verification) -> None:
    if check.sizes:
        sizes = ranges([size.batch for size in check.sizes])
        say(f"Compared {check.rows} distinct rows at the batch sizes {sizes}.")
    _say_all(*wording.coverage(check), wording.padding(check))
    if check.padding_warning:
        say(f"Warning: {check.padding_warning}")
    _say_all(*_notes(check.notes))
    if check.mismatch and check.mismatch.first_node:
        say(f"The first node at which the models differ is {check.mismatch.first_node}.")
    if check.mismatch and check.mismatch.replay:
        say(f"Replay: {check.mismatch.replay}")


def verdict(checks: Sequence[tuple[str, Verification]]) -> str:
    """The closing lines: what was accepted, a budget's verdicts, and then OK or MISMATCH.

    Each check comes with a label, which is empty if there is only one.
    """
    lines = [
        label + line
        for label, check in checks
        for line in (*wording.accepted(check), *budget_verdicts(check))
    ]
    return "\n".join([*lines, _last_line(checks)])


def _last_line(checks: Sequence[tuple[str, Verification]]) -> str:
    failed = [f"{label}{check.mismatch.cause}" for label, check in checks if check.mismatch]
    if failed:
        return "MISMATCH: " + " ".join("; ".join(failed).split())
    return f"OK: worst max abs diff {max(check.max_abs_diff for _, check in checks):.1e}"


def _points(points: Sequence[Point]) -> None:
    columns: dict[str, Callable[[Point], object]] = {
        "batch": lambda p: p.batch,
        "threads": lambda p: p.threads,
        "rows/s": lambda p: number(p.rows_per_s),
        "x loop": lambda p: number(p.gain),
        "p50 ms": lambda p: number(p.p50_ms),
        "p95 ms": lambda p: number(p.p95_ms),
        "p99 ms": lambda p: number(p.p99_ms),
        "samples": lambda p: p.samples,
        "peak MiB": lambda p: number(p.peak_memory_mib),
        "peak GPU MiB": lambda p: number(p.peak_gpu_memory_mib),
        "": wording.remark,
    }
    if all(point.peak_gpu_memory_mib is None for point in points):
        del columns["peak GPU MiB"]
    _table(list(columns), ([cell(p) for cell in columns.values()] for p in points), figures=True)


def show_benchmark(benchmark: Benchmark) -> None:
    _points(benchmark.thread_sweep or benchmark.points)
    advice = benchmark.recommendation
    _say_all(
        *(wording.gpu_facts(benchmark.gpu) if benchmark.gpu else ()),
        wording.timed_shapes(benchmark.timed_shapes) if benchmark.timed_shapes else "",
        *_notes(benchmark.notes),
        f"Per-row loop: {number(benchmark.loop.rows_per_s)} rows/s",
        f"Best batch: {wording.best(advice) or 'none'}",
        f"Largest batch within {advice.deadline_ms:g} ms: {wording.within_deadline(advice)}",
        wording.unreliable(advice),
    )
