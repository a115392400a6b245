"""Hold a run's benchmarks against each other."""

from __future__ import annotations

from collections.abc import Sequence

from rebatch.benchmark.doubts import faster_in_turn
from rebatch.results import ChainResult, ModelResult


def mark_outpaced(models: Sequence[ModelResult], checkpoints: Sequence[ChainResult]) -> None:
    """Mark the advice for each model that was slower alone than in turn with the others.

    The models in turn have been timed again by then, so its own timing may be the wrong one.
    The doubt is about that timing, and so it holds for all models of a series that have it.
    """
    in_turn = {(each.checkpoint, name): each.points for each in checkpoints for name in each.models}
    for model in models:
        points = in_turn.get((model.checkpoint, model.name), [])
        doubt = next(faster_in_turn(points, model.name, [*model.benchmark, *model.search]), None)
        if doubt is None:
            continue
        for other in models:
            is_shared = (other.checkpoint, other.benchmark) == (model.checkpoint, model.benchmark)
            if is_shared and (advice := other.recommendation):
                advice.unreliable = advice.unreliable or doubt.reason
