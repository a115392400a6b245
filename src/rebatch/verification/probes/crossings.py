"""Work out which results of a discontinuous operator a rounding error can flip."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from rebatch.graph import queries
from rebatch.graph.evaluator import NodeEvaluator
from rebatch.graph.operators import RANKING, STEPWISE
from rebatch.runtime.arrays import Array, Row
from rebatch.verification.compare import same_values
from rebatch.verification.probes.discontinuities import Discontinuity
from rebatch.verification.probes.probe import Probe

MAX_TRIES = 300  # the most candidate flips that are tried for one row


class FlipFinder:
    """Evaluates single discontinuous operators on inputs near the original's.

    In its methods, `observed` is the result of a run of the probe, and `noise` is how far rounding
    can move each element of the operator's input.
    """

    def __init__(self, probe: Probe) -> None:
        self._probe, self._evaluator = probe, NodeEvaluator(probe.opsets)

    def _evaluate(self, site: Discontinuity, observed: Row, value: Array) -> Array | None:
        """The operator's result with `value` as its input. For TopK it is the indices."""
        node = site.node
        others = {
            s.operand: observed[s.at(site.turn).key]
            for s in self._probe.discontinuities
            if s.node is site.node
        }
        inputs = [
            value if k == site.operand else others.get(k, queries.constant(v))
            for k, v in enumerate(node.inputs)
        ]
        results = self._evaluator.evaluate(node, inputs, remember=False)
        return None if results is None else results[-1 if node.op_type == "TopK" else 0]

    def count(
        self, site: Discontinuity, observed: Row, batched_input: Array, noise: Array
    ) -> int | None:
        """Count the results that change when the operator takes the batched model's input.

        Return None if a change needs a larger difference in the input than rounding can cause.
        """
        original_input = observed[site.key]
        if same_values(original_input, batched_input):
            return 0
        low, high = original_input - noise, original_input + noise
        within_noise = np.clip(batched_input, low, high).astype(original_input.dtype)
        before, after, reachable = (
            self._evaluate(site, observed, v) for v in (original_input, batched_input, within_noise)
        )
        if before is None or after is None or reachable is None:
            return 0
        if not same_values(after, reachable):
            return None
        return int((before != after).sum()) if before.shape == after.shape else 1

    def crossings(
        self, site: Discontinuity, observed: Row, noise: Array
    ) -> Iterator[tuple[int, float]]:
        """Yield each element that rounding can move across a boundary.

        An element comes as its flat index and a value on the other side of the boundary.
        """
        value, op = observed[site.key], site.node.op_type
        if not noise.any() or op not in RANKING | STEPWISE:
            return
        if (before := self._evaluate(site, observed, value)) is None:
            return
        index = np.arange(value.size).reshape(value.shape)
        if op in STEPWISE:
            for side in (1, -1):
                moved = np.asarray(value + side * noise).astype(value.dtype)
                if (after := self._evaluate(site, observed, moved)) is not None:
                    changed = np.unique(np.broadcast_to(index, after.shape)[before != after])
                    yield from ((int(at), moved.flat[at]) for at in changed)
            return
        # In a ranking, two neighbours that are close can change places by a move of either.
        axis = queries.attribute(site.node, "axis", 0 if op.startswith("Arg") else -1)
        ranked = np.moveaxis(np.take_along_axis(index, np.argsort(value, axis), axis), axis, -1)
        lower, upper = ranked[..., :-1].ravel(), ranked[..., 1:].ravel()
        apart = value.flat[upper].astype(float) - value.flat[lower]
        joint_noise = noise.flat[lower] + noise.flat[upper]
        close = (joint_noise > 0) & (apart <= joint_noise)
        for low, high in zip(lower[close][::-1][:MAX_TRIES], upper[close][::-1], strict=False):
            for at, other, end in ((low, high, np.inf), (high, low, -np.inf)):
                moved = value.copy()
                moved.flat[at] = np.nextafter(value.flat[other], value.dtype.type(end))
                if not same_values(self._evaluate(site, observed, moved), before):
                    yield int(at), moved.flat[at]
