"""The chart of speed against error, for the variants that tuning tried under a budget."""

from __future__ import annotations

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator

from rebatch.report import charts
from rebatch.report.charts import AMBER, BLUE, GREY, RED, as_url, caption, plain, short, styled
from rebatch.results import BudgetCheck, Tuning

# The axis is logarithmic, so an error this many times below or above the budget lies on its edge.
_RANGE = 300
_LABELS = {"error": "error of 99 % of rows", "flips": "fraction of values that flip"}
_USUAL_BUDGET = 0.01  # sets the range where the budget is zero


def tradeoff(tuning: Tuning, budget: BudgetCheck | None) -> str | None:
    """A panel for the error and one for the flips, as far as the model has such outputs."""
    if budget is None or not (measures := tuning.measures):
        return None
    limits = {"error": budget.max_error, "flips": budget.max_flips or 0.0}
    if len(measures) > 1 and not any(variant.flips for variant in tuning.variants):
        measures = ["error"]
    with styled():
        figure = Figure(figsize=(5.5 * len(measures), 3.6), layout="constrained")
        panels = figure.subplots(1, len(measures), squeeze=False)[0]
        for panel, field in zip(panels, measures, strict=True):
            _draw(panel, tuning, field, limits[field])
            panel.set_xlabel(_LABELS[field])
        panels[0].set_title(f"Rows/s at batch {tuning.batch}", loc="left")
        return as_url(figure)


def _draw(panel: Axes, tuning: Tuning, field: str, limit: float | None) -> None:
    low, high = (limit or _USUAL_BUDGET) / _RANGE, (limit or _USUAL_BUDGET) * _RANGE
    placed = [
        (variant, min(max(value, low), high))
        for variant in tuning.variants
        if (value := getattr(variant, field)) is not None
    ]
    for fits, label, marker, colour in ((True, "within", "o", BLUE), (False, "over", "x", GREY)):
        if points := [(x, v.rows_per_s) for v, x in placed if bool(v.within_budget) == fits]:
            panel.plot(*zip(*points, strict=True), marker, color=colour, ms=5, label=label)
    for variant, x in placed:
        if variant.name == tuning.kept:
            label = f"kept: {caption(variant.name, 48)}"
            panel.plot(x, variant.rows_per_s, "o", mfc="none", mec=AMBER, mew=2, ms=12, label=label)
    if limit is not None:
        panel.axvline(max(limit, low * 1.4), color=RED, lw=1, label=f"budget: {limit:g}")
    panel.set_xscale("log")
    panel.set_xlim(low / 1.6, max(limit or _USUAL_BUDGET, *(x for _, x in placed)) * 3)
    panel.set_ylim(0, 1.15 * max(variant.rows_per_s for variant in tuning.variants))
    ticks = [tick for tick in panel.get_xticks() if 3 * low < tick <= panel.get_xlim()[1]]
    panel.set_xticks([low, *ticks], [f"≤ {low:.1g}", *(f"{tick:g}" for tick in ticks)])
    panel.xaxis.set_minor_locator(NullLocator())
    panel.yaxis.set_major_formatter(FuncFormatter(short))
    plain(panel)
    charts.legend_below(panel)
