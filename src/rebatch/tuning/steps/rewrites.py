"""Try the rewrites of the one-row model that keep its results."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from rebatch.results import VariantPlan
from rebatch.tuning.search import Search
from rebatch.tuning.variants import PLAIN

_WIDENED = VariantPlan(widened=True)


def widening(search: Search) -> Iterator[VariantPlan]:
    if search.settings.providers == ["cpu"]:
        yield _WIDENED


def routing(search: Search) -> Iterator[VariantPlan]:
    yield replace(best_for_loops(search), routed=True)


def fusing(search: Search) -> Iterator[VariantPlan]:
    yield replace(search.best, fused=True)


def gates(search: Search) -> Iterator[VariantPlan]:
    yield replace(search.best, gates=True)


def best_for_loops(search: Search) -> VariantPlan:
    """The best variant, widened if it can be. A loop would cast float16 weights at every turn."""
    best = search.best
    is_plain = replace(best, execution=None) == PLAIN
    return replace(best, widened=True) if is_plain and _WIDENED in search.timed else best
