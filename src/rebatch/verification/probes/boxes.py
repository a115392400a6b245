"""Look at the boxes that a row would give to RoiAlign, without running that operator.

It reads memory at its boxes, so one that is NaN can end the process, and a huge one can exhaust the
memory. Rows that give it neither are safe, however extreme they are.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from onnx_ir.passes.common import RemoveUnusedNodesPass

from rebatch.graph import instrument
from rebatch.runtime.arrays import Row
from rebatch.sampling.pair import ModelPair


class BoxScreen:
    def __init__(self, pair: ModelPair, limits: Mapping[str, float]) -> None:
        """`limits` has the largest safe coordinate, by the name of the boxes."""
        model, self._limits = instrument.open_model(pair.original), limits
        boxes = [v for node in model.graph for v in node.outputs if v.name in limits]
        model.graph.outputs.clear()
        instrument.expose(model, boxes)
        RemoveUnusedNodesPass()(model)
        self._session = instrument.start_session(model, pair.settings)

    def is_safe(self, row: Row) -> bool:
        found = self._session.run(row).items()
        return all(
            (np.abs(boxes.astype(float)) <= self._limits[name]).all() for name, boxes in found
        )
