"""Try giving each thread a share of the rows, which it runs whole or a few rows at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from rebatch.results import Execution, VariantPlan
from rebatch.runtime.opening import resolved
from rebatch.tuning.search import Search

_FIRST_TILE = 16


def dividing(search: Search) -> Iterator[VariantPlan]:
    """The time falls and then rises with the tile size, so the search only walks downhill."""
    if not _may_divide(search):
        return
    base = replace(search.best, tile=None)
    threads, usual = search.settings.granted_threads, execution_of(search, base)
    share = math.ceil(search.batch / threads)
    if search.settings.provider.chooses_shares:  # the plain conversion may run in shares already
        yield replace(base, execution=usual.model_copy(update={"shares": False}))
    tried: dict[int, float] = {}

    def attempt(rows: int) -> Iterator[VariantPlan]:
        rows = min(max(rows, 1), share)
        if rows not in tried:
            how = {"shares": True, "tile": rows if rows < share else None}
            plan = replace(base, execution=usual.model_copy(update=how))
            if threads > 1 or rows < share:
                yield plan
            tried[rows] = search.seconds(plan) if plan in search.timed else math.inf

    def fastest() -> int:
        return min(tried, key=tried.__getitem__)

    yield from attempt(_FIRST_TILE)
    yield from attempt(share)
    centre = 0
    while fastest() != centre:
        centre = fastest()
        yield from attempt(centre // 4)
        if fastest() == centre:
            yield from attempt(centre * 4)
    if search.best.execution and search.best.execution.shares:
        yield from attempt(centre // 2)
        yield from attempt(centre * 2)


def execution_of(search: Search, plan: VariantPlan) -> Execution:
    return resolved(search.settings, plan.execution)[1]


def _may_divide(search: Search) -> bool:
    """Threads would take a seeded generator's numbers in another order at each run."""
    if not search.settings.target.shares or search.is_random or search.batch == 1:
        return False
    provider = search.settings.provider
    # With one thread, tiles in the graph do as well on onnxruntime, and work without the runner.
    tiles_suffice = provider.in_onnxruntime and search.settings.granted_threads == 1
    return provider.has_shares and not tiles_suffice
