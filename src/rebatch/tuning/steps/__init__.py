"""The steps of the search, in their order. Each varies one thing about the best variant so far."""

from __future__ import annotations

from rebatch.tuning.search import Step
from rebatch.tuning.steps import precision, rewrites, shares, tiles

STEPS: list[Step] = [
    rewrites.widening,
    rewrites.routing,
    precision.lower,
    rewrites.gates,
    rewrites.fusing,
    shares.dividing,  # the best tile depends on the graph
    tiles.sizes,
    rewrites.gates,  # they may win only in tiles
    precision.cross_check,
]
