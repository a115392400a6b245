"""Results for a terminal, and as plain text when piped."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from rebatch.numbered import fold, ranges
from rebatch.report import layers, wording
from rebatch.report.budget import budget_verdicts, figure, standing
from rebatch.report.wording import number, printable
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


def _say_folded(lines: Iterable[str]) -> None:
    for line in fold(lines):
        say(line)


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
    _say_folded(
        f"State: {output!r} feeds {conversion.state[output]!r} ({reason})."
        for output, reason in conversion.state_reasons.items()
    )
    if conversion.looped:
        say(f"{len(conversion.looped)} of {conversion.nodes_before} nodes run in a per-row loop:")
        _table(["nodes", "why", "operators", "first nodes"], loop_causes(conversion.looped))
    else:
        say("No node needs a loop.")
    if conversion.grouped:
        nodes = ", ".join(fold(conversion.grouped))
        say(f"Rows that agree on the condition of {nodes} run together.")
    _say_folded(f"Note: {note}" for note in conversion.notes)


def show_tuning(tuning: Tuning) -> None:
    measures = tuning.measures
    headings = [
        "variant",
        f"rows/s at batch {tuning.batch} in the search",
        *measures,
        *["budget"] * bool(measures),
    ]
    rows = [
        [v.name, number(v.rows_per_s), *(figure(getattr(v, m)) for m in measures), standing(v)]
        for v in tuning.variants
    ]
    _table(headings, [row[: len(headings)] for row in rows])
    if tuning.layers:
        _table(layers.HEADINGS, layers.rows(tuning))
    for line in (*tuning.notes, f"Kept: {tuning.kept}"):
        say(line)
    for words in (wording.tuning_gain, wording.provider_advice, wording.unreliable):
        if line := words(tuning):
            say(line)


def show_optimization(optimization: Optimization) -> None:
    rows = [(s.name, number(s.seconds), s.nodes_before, s.nodes_after) for s in optimization.steps]
    _table(["pass", "seconds", "nodes before", "nodes after"], rows)


def show_verification(check: Verification) -> None:
    if check.sizes:
        sizes = ranges([size.batch for size in check.sizes])
        say(f"Compared {check.rows} distinct rows at the batch sizes {sizes}.")
    for line in wording.coverage(check):
        say(line)
    if check.padding:
        say(wording.padding(check))
    if check.padding_warning:
        say(f"Warning: {check.padding_warning}")
    _say_folded(f"Note: {note}" for note in check.notes)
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
    on_gpu = any(point.peak_gpu_memory_mib is not None for point in points)
    headings = [
        "batch",
        "threads",
        "rows/s",
        "x loop",
        "p50 ms",
        "p95 ms",
        "p99 ms",
        "samples",
        "peak MiB",
        *["peak GPU MiB"] * on_gpu,
        "",
    ]
    rows = [
        [
            p.batch,
            p.threads,
            *map(number, (p.rows_per_s, p.gain, p.p50_ms, p.p95_ms, p.p99_ms)),
            p.samples,
            number(p.peak_memory_mib),
            *[number(p.peak_gpu_memory_mib)] * on_gpu,
            wording.remark(p),
        ]
        for p in points
    ]
    _table(headings, rows, figures=True)


def show_benchmark(benchmark: Benchmark) -> None:
    _points(benchmark.thread_sweep or benchmark.points)
    recommendation = benchmark.recommendation
    for fact in wording.gpu_facts(benchmark.gpu) if benchmark.gpu else ():
        say(fact)
    if benchmark.timed_shapes:
        say(wording.timed_shapes(benchmark.timed_shapes))
    _say_folded(f"Note: {note}" for note in benchmark.notes)
    say(f"Per-row loop: {number(benchmark.loop.rows_per_s)} rows/s")
    say(f"Best batch: {wording.best(recommendation) or 'none'}")
    say(
        f"Largest batch within {recommendation.deadline_ms:g} ms: "
        f"{wording.within_deadline(recommendation)}"
    )
    if warning := wording.unreliable(recommendation):
        say(warning)
