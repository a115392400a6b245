"""One model's charts, as an SVG picture."""

from __future__ import annotations

import base64
import io
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from rebatch.report.wording import one_line
from rebatch.results import Point, SizeCheck

BLUE, GREY, RED, AMBER = "#1f62b0", "#6b7280", "#c0322b", "#a86400"
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "rebatch",
    "font.size": 9,
    "font.family": "sans-serif",
}
_SMALLEST_FRACTION = 1e-4


def charts(points: Sequence[Point], sizes: Sequence[SizeCheck], deadline_ms: float) -> str | None:
    """A data URL, so that the page needs no other file."""
    timed = that_fit(points)
    panels = 2 * bool(timed) + bool(sizes)
    if not panels:
        return None
    with styled():
        figure = Figure(figsize=(3.7 * panels, 3.1))
        # Fixed margins: a computed layout would take most of the time at 200 models.
        figure.subplots_adjust(left=0.16 / panels, right=0.99, top=0.9, bottom=0.28, wspace=0.24)
        axes = list(figure.subplots(1, panels, squeeze=False)[0])
        if timed:
            _throughput(axes[0], timed)
            _latency(axes[1], timed, deadline_ms)
        if sizes:
            _error(axes[-1], sizes)
        for panel in axes:
            against_batch(panel)
            legend_below(panel)
        return as_url(figure)


def that_fit(points: Sequence[Point]) -> list[Point]:
    """The points that did not run out of memory, by batch size."""
    return sorted((p for p in points if p.status == "ok"), key=lambda p: p.batch)


def curve(panel: Axes, points: Sequence[Point], field: str, style: str, **more: Any) -> None:
    """Plot one field of the points against their batch sizes."""
    panel.plot([p.batch for p in points], [getattr(p, field) for p in points], style, **more)


def legend_below(panel: Axes) -> None:
    """Inside the panel it could hide a curve, and its markers could be taken for data."""
    panel.legend(
        frameon=False, fontsize=8, ncols=2, loc="upper center", bbox_to_anchor=(0.5, -0.22)
    )


def styled() -> AbstractContextManager[None]:
    return matplotlib.rc_context(_STYLE)  # type: ignore[arg-type]


def as_url(figure: Figure) -> str:
    picture = io.BytesIO()
    with warnings.catch_warnings():
        # The browser draws the text, with fonts that have more letters than matplotlib's.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(
            picture, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
        )
    return "data:image/svg+xml;base64," + base64.b64encode(picture.getvalue()).decode()


def _throughput(panel: Axes, points: Sequence[Point]) -> None:
    panel.set_title("Throughput (rows/s)", loc="left", y=1)
    curve(panel, points, "rows_per_s", "o-", color=BLUE, ms=3, label="batched")
    if shaky := [p for p in points if not p.settled]:
        curve(
            panel, shaky, "rows_per_s", "o", color=BLUE, mfc="white", ms=5, label="did not settle"
        )
    if eager := [p for p in points if p.eager_rows_per_s]:
        curve(panel, eager, "eager_rows_per_s", "s-", color=AMBER, ms=3, label="eager PyTorch")
    panel.axhline(points[0].loop_rows_per_s, color=GREY, ls="--", label="per-row loop")
    panel.set_ylim(bottom=0)


def _latency(panel: Axes, points: Sequence[Point], deadline_ms: float) -> None:
    panel.set_title("Latency (ms)", loc="left", y=1)
    curve(panel, points, "p99_ms", "o-", color=BLUE, ms=3, label="p99")
    curve(panel, points, "p50_ms", ":", color=BLUE, label="p50")
    loop_ms = [1e3 * p.batch / p.loop_rows_per_s for p in points]
    panel.plot([p.batch for p in points], loop_ms, "--", color=GREY, label="per-row loop")
    panel.axhline(deadline_ms, color=RED, lw=1, label="deadline")
    panel.set_yscale("log")


def _error(panel: Axes, sizes: Sequence[SizeCheck]) -> None:
    panel.set_title("Error as a fraction of the tolerance", loc="left", y=1)
    fractions = [
        min(max(size.tolerance_used, _SMALLEST_FRACTION), 1 / _SMALLEST_FRACTION) for size in sizes
    ]
    batches = [size.batch for size in sizes]
    panel.plot(batches, fractions, "o", color=BLUE, ms=3, label="worst row (floor: 0.0001)")
    panel.axhline(1, color=RED, lw=1, label="tolerance")
    panel.set_yscale("log")
    panel.set_ylim(_SMALLEST_FRACTION / 2, max(100, max(fractions) * 3))


def against_batch(panel: Axes) -> None:
    panel.set_xscale("log", base=2)
    panel.set_xlabel("batch size")
    panel.xaxis.set_major_locator(LogLocator(base=2, numticks=6))
    for axis in (panel.xaxis, panel.yaxis):
        axis.set_major_formatter(FuncFormatter(short))
        axis.set_minor_locator(NullLocator())
    plain(panel)


def plain(panel: Axes) -> None:
    panel.spines[["top", "right"]].set_visible(False)
    panel.grid(alpha=0.25)


def caption(name: str, width: int) -> str:
    """A user's text for a chart, which would take what is between two `$` for a formula."""
    text, half = one_line(name), width // 2
    return (text if len(text) <= width else f"{text[:half]}…{text[-half:]}").replace("$", r"\$")


def short(value: float, _: object) -> str:
    if value < 1000 or value % 10:  # batch sizes are powers of two, and stay exact
        return f"{value:g}"
    return f"{value / 1e6:g}M" if value >= 1e6 else f"{value / 1e3:g}k"
