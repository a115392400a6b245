"""The charts of a series: its drift, and its timings on several kinds of node."""

from __future__ import annotations

import math
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rebatch.report import charts
from rebatch.report.charts import BLUE, RED, against_batch, as_url, caption, plain, styled
from rebatch.report.sections import Section
from rebatch.results import NodeTimings

_MOST_TICKS = 8
_DECADES = (-12, 12)  # an error beyond these lies on the edge of the axis
_MARKERS = "osD^vP"


def drift_chart(section: Section, max_drift: float | None) -> str | None:
    models = section.models
    errors = {place: model.drift.error for place, model in enumerate(models) if model.drift}
    if not errors:
        return None
    with styled():
        figure = Figure(figsize=(11.1, 2.9))
        figure.subplots_adjust(left=0.06, right=0.96, top=0.9, bottom=0.22)
        panel = figure.subplots()
        panel.set_title("Drift: how far the outputs are from the predecessor's", loc="left", y=1)
        limits = [] if max_drift is None else [max_drift]
        heights = _decades(panel, [*errors.values(), *limits])
        panel.plot([*errors], heights[: len(errors)], "o-", color=BLUE, ms=3, lw=1, label="drift")
        if limits:
            panel.axhline(heights[-1], color=RED, lw=1, label=f"max_drift: {max_drift:g}")
        # A band, since a model that did not pass may have no drift to put a marker on.
        if bands := [(i - 0.3, 0.6) for i, model in enumerate(models) if model.status != "pass"]:
            whole_height = panel.get_xaxis_transform()
            panel.broken_barh(
                bands, (0, 1), transform=whole_height, fc=RED, alpha=0.2, label="did not pass"
            )
        places = range(len(models) - 1, -1, -math.ceil(len(models) / _MOST_TICKS))
        panel.set_xticks(places, [caption(section.name(models[place]), 18) for place in places])
        panel.set_xlim(-0.5, len(models) - 0.5)
        plain(panel)
        figure.legend(frameon=False, fontsize=8, ncols=3, loc="lower center")
        return as_url(figure)


def _decades(panel: Axes, values: Sequence[float]) -> list[float]:
    """Set up a logarithmic axis with a place for 0 and for infinity, and return the heights."""
    least, most = _DECADES
    logs = {v: min(max(math.log10(v), least), most) for v in values if 0 < v < math.inf}
    low = math.floor(min(logs.values(), default=-1))
    high = max(low + 1, math.ceil(max(logs.values(), default=0)))
    step = math.ceil((high - low) / 5)
    ticks = {power: f"{10.0**power:g}" for power in range(low, high + step, step)}
    if min(logs, default=1) < 10.0**least:
        ticks[low] = f"≤ {ticks[low]}"
    if max(logs, default=1) > 10.0**most:
        ticks = {power: text for power, text in ticks.items() if power < most}
        ticks[most] = f"≥ {10.0**most:g}"
    zero, infinite = low - step, max(ticks) + step
    heights = [logs.get(value, infinite if value else zero) for value in values]
    ticks |= {height: text for height, text in ((zero, "0"), (infinite, "∞")) if height in heights}
    panel.set_yticks([*ticks], [*ticks.values()])
    panel.set_ylim(min(ticks) - step / 4, max(ticks) + step / 4)
    return heights


def nodes_chart(nodes: Sequence[NodeTimings], deadline_ms: float) -> str:
    height = 2.7 + 0.2 * (len(nodes) + 1)  # with a line of the legend for each
    with styled():
        figure = Figure(figsize=(9, height))
        figure.subplots_adjust(left=0.07, right=0.99, top=1 - 0.3 / height, bottom=1 - 2.2 / height)
        throughput, latency = figure.subplots(1, 2)
        for place, node in enumerate(nodes):
            points, style = charts.that_fit(node.points), _MARKERS[place % len(_MARKERS)] + "-"
            name = f"{place + 1}: {caption(node.node, 100)}"
            charts.curve(throughput, points, "rows_per_s", style, ms=3, label=name)
            charts.curve(latency, points, "p99_ms", style, ms=3)
        throughput.set_title("Throughput (rows/s)", loc="left", y=1)
        throughput.set_ylim(bottom=0)
        latency.set_title("Latency, p99 (ms)", loc="left", y=1)
        latency.axhline(deadline_ms, color=RED, lw=1, label="deadline")
        latency.set_yscale("log")
        for panel in (throughput, latency):
            against_batch(panel)
        figure.legend(frameon=False, fontsize=8, loc="lower center")
        return as_url(figure)
