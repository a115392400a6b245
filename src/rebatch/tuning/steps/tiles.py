"""Try running the batch a few rows at a time, in a loop inside the graph."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from rebatch.results import VariantPlan
from rebatch.tuning.search import Search
from rebatch.tuning.steps.rewrites import best_for_loops
from rebatch.tuning.steps.shares import execution_of

# Widely spaced sizes come first, so that a short time budget still covers the whole range.
_SIZES = (16, 4, 1, 64, 256, 8, 2, 32, 128)
# If large tiles take this many times as long as the best variant, the loop's own cost dominates.
_HOPELESS = 2.5


def sizes(search: Search) -> Iterator[VariantPlan]:
    base = best_for_loops(search)
    how = execution_of(search, base)
    if not how.shares:
        yield from _any_size(search, base)
    elif how.tile and how.provider == "cpu":
        # The search for shares has found what fits a core's cache. A loop in the graph saves the
        # calls from Python, and the pool needs a tile for all of its threads together.
        untiled = how.model_copy(update={"tile": None})
        pooled = untiled.model_copy(update={"shares": False})
        yield replace(base, tile=how.tile, execution=untiled)
        yield replace(base, tile=how.tile * search.settings.granted_threads, execution=pooled)


def _any_size(search: Search, base: VariantPlan) -> Iterator[VariantPlan]:
    too_small = 0
    for size in _SIZES:
        if too_small < size < search.batch:
            yield (plan := replace(base, tile=size))
            limit = search.seconds(search.best) * _HOPELESS
            if plan in search.timed and search.seconds(plan) > limit and size >= _SIZES[0]:
                too_small = size
