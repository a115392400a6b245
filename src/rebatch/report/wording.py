"""Figures and verdicts in words, the same in the page and in the terminal."""

from __future__ import annotations

import math
import re

from rebatch.results import Point, Recommendation


def printable(text: object) -> str:
    """A file's name may hold characters that XML forbids or that a terminal would obey."""
    return re.sub(
        r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]",
        lambda m: ascii(m[0])[1:-1],
        str(text),
    )


def number(value: float | None) -> str:
    """Three significant digits, or all of a whole part that has more."""
    if value is None:
        return ""
    if not value or not math.isfinite(value):
        return f"{value:g}"
    return f"{value:,.{max(0, 2 - math.floor(math.log10(abs(value))))}f}"


def best(recommendation: Recommendation | None) -> str:
    point = recommendation and recommendation.best
    return (
        f"{point.batch:,} ({number(point.rows_per_s)} rows/s, {number(point.gain)}x the loop)"
        if point
        else ""
    )


def within_deadline(recommendation: Recommendation | None) -> str:
    if recommendation is None:
        return ""
    if (point := recommendation.within_deadline) is None:
        return "none"
    more = " or more" if recommendation.at_search_limit else ""
    return f"{point.batch:,}{more} (p99 {number(point.p99_ms)} ms)"


def remark(point: Point) -> str:
    return point.status if point.status != "ok" else "" if point.settled else "did not settle"
