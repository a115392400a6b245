"""Hold a run's benchmarks against each other. This does not import onnx, unlike `bench`."""

from __future__ import annotations

from collections.abc import Sequence

from rebatch.benchmark.doubts import faster_in_turn
from rebatch.results import ChainResult, ModelResult


def mark_outpaced(models: Sequence[ModelResult], checkpoints: Sequence[ChainResult]) -> None:
    """Mark the advice for each model that was slower alone than in turn with the others.

    The models in turn have been timed again by then, so its own timing may be the wrong one.
    """
    in_turn = {(each.checkpoint, name): each.points for each in checkpoints for name in each.models}
    for model in models:
        points = in_turn.get((model.checkpoint, model.name), [])
        doubt = next(faster_in_turn(points, model.name, [*model.benchmark, *model.search]), None)
        if doubt and (advice := model.recommendation):
            advice.unreliable = advice.unreliable or doubt.reason
