"""Decide whether a row's difference is one that rounding alone can cause.

Two causes are accepted, each on evidence from the original. An *ill-conditioned* result moves as
far when the original's own arithmetic is disturbed in its last bits, with every step held still.
A *flip* is a step whose input sits within that disturbance of a boundary, where moving it across
reproduces the batched result at the normal tolerance.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from rebatch.graph import queries
from rebatch.graph.evaluator import NodeEvaluator
from rebatch.runtime.arrays import Array, Row
from rebatch.runtime.session import RunError
from rebatch.sampling.pair import ModelPair
from rebatch.verification import probe
from rebatch.verification.compare import Gap, Tolerance, is_float
from rebatch.verification.probe import Probe, Step
from rebatch.verification.sweep import RowMismatch

_DRAWS = 12
_MARGIN = 3  # times the largest disturbance that the draws showed
_MAX_TRIES = 300


@dataclass(frozen=True)
class Explanation:
    gap: Gap  # what is left of the difference
    flips: int


def _same(first: Array | None, second: Array | None) -> bool:
    if first is None or second is None:
        return first is second
    return np.array_equal(first, second, equal_nan=first.dtype.kind == "f")


class Explainer:
    def __init__(self, pair: ModelPair, tolerance: Tolerance) -> None:
        self._probe, self._tolerance = Probe(pair), tolerance
        self._allows_noise = not tolerance.is_given and not probe.hides_steps(pair.model)
        self._evaluator = NodeEvaluator(self._probe.opsets)

    def explain(self, suspect: RowMismatch, seen: Mapping[str, Array]) -> Explanation | None:
        """`seen` has the batched model's values ahead of the steps, and the outputs of the run that
        showed them, as far as they could be matched."""
        assert suspect.got is not None and suspect.row is not None
        history = [rows[suspect.row] for rows in suspect.trial.steps[: suspect.step + 1]]
        want = suspect.trial.expected[suspect.step][suspect.row]
        assert want is not None
        try:
            noise = self._noise(history, suspect.trial.state)
            allowance = noise if self._allows_noise else {}
            if (gap := self._tolerance.worst(suspect.got, want, allowance)).used <= 1:
                return Explanation(gap, 0)
            return self._by_flips(history[-1], suspect.got, seen, noise, allowance)
        except RunError:
            return None

    def _noise(self, history: Sequence[Row], state: Mapping[str, str]) -> dict[str, Array]:
        """How far rounding moves each output, and each value ahead of a step, at the last step."""
        exact = [self._probe.run(row, {}) for row in history]
        spread = {name: np.zeros(a.shape) for name, a in exact[-1].items() if is_float(a.dtype)}
        for _ in range(_DRAWS):
            carried: Row = {}
            for row, base in zip(history, exact, strict=True):
                held = {step.key: base[step.key] for step in self._probe.steps}
                result = self._probe.run(row | carried, held, noisy=True)
                carried = {name: result[output] for output, name in state.items()}
            for name, largest in spread.items():
                with np.errstate(all="ignore"):
                    moved = np.abs(
                        result[name].astype(np.float64) - exact[-1][name].astype(np.float64)
                    )
                spread[name] = np.maximum(
                    largest, np.nan_to_num(moved, nan=0.0, posinf=0.0) * _MARGIN
                )
        return spread

    def _by_flips(
        self,
        row: Row,
        got: Row,
        seen: Mapping[str, Array],
        reach: Mapping[str, Array],
        allowance: Mapping[str, Array],
    ) -> Explanation | None:
        def distance(result: Row) -> Gap:
            if any(result[name].shape != array.shape for name, array in got.items()):
                return Gap("", np.inf, np.inf, count=1 << 62)
            return self._tolerance.worst(got, result, allowance)

        base = self._probe.run(row, {})
        # The probe is the original without the runtime's fusions. If it gives the batched result,
        # it is the fused original that went over a boundary.
        if (gap := distance(base)).used <= 1:
            crossings = (self._crossings(s, base, reach[s.key]) for s in self._probe.steps)
            if any(next(found, None) for found in crossings):
                return Explanation(gap, 1)
        theirs = {
            step.key: seen[step.ahead]
            for step in self._probe.steps
            if step.ahead in seen and seen[step.ahead].shape == base[step.key].shape
        }
        if theirs:
            # With all of their values held, the original shows what it has ahead of each step
            # given the same earlier flips. That also passes on their last bits, which can hide a
            # first flip. It then shows against the plain run, which goes its own way after it.
            forced = self._probe.run(row, theirs)
            counts = list(self._flips(forced, theirs, reach))
            if None not in counts and (gap := distance(forced)).used <= 1:
                first = (count for count in self._flips(base, theirs, reach) if count != 0)
                if flips := sum(filter(None, counts)) or next(first, None):
                    return Explanation(gap, flips)
        # Showing those values changes the runtime's fusions, so they stand for the real run's
        # only if they led to its results. Where they do not, or have no name, search.
        is_faithful = got.keys() <= seen.keys() and distance(dict(seen)).used <= 1
        if is_faithful and len(theirs) == len(self._probe.steps):
            return None
        held: Row = {}
        best, tries, found = distance(base), 0, 0
        for step in self._probe.steps:
            # Another result from the very same value is no flip, but another rule for ties.
            if is_faithful and step.key in theirs and _same(theirs[step.key], base[step.key]):
                continue
            for index, moved in self._crossings(step, base, reach[step.key]):
                if (tries := tries + 1) > _MAX_TRIES:
                    return None
                value = held.get(step.key, base[step.key]).copy()
                value.flat[index] = moved
                result = self._probe.run(row, held | {step.key: value})
                if ((gap := distance(result)).count, gap.used) < (best.count, best.used):
                    held[step.key], base, best, found = value, result, gap, found + 1
                    if best.used <= 1:
                        return Explanation(best, found)
        return None

    def _flips(self, ours: Row, theirs: Row, reach: Mapping[str, Array]) -> Iterator[int | None]:
        """For each step, the flips that the batched model's value ahead of it causes, or None if
        that value is wrong."""
        for step in self._probe.steps:
            if (value := theirs.get(step.key)) is not None:
                gap = self._tolerance.gap(step.ahead, value, ours[step.key], reach[step.key])
                is_wrong = gap.used > 1
                yield None if is_wrong else self._count_flips(step, ours, value, reach[step.key])

    def _evaluate(self, step: Step, shown: Row, value: Array) -> Array | None:
        """The step's result for another value ahead of it."""
        node = step.node
        others = {s.operand: shown[s.key] for s in self._probe.steps if s.node is step.node}
        inputs = [
            value if k == step.operand else others.get(k, queries.constant(v))
            for k, v in enumerate(node.inputs)
        ]
        results = self._evaluator.evaluate(node, inputs, remember=False)
        return None if results is None else results[-1 if node.op_type == "TopK" else 0]

    def _count_flips(self, step: Step, shown: Row, theirs: Array, reach: Array) -> int | None:
        """The results that differ, or None if it takes more than rounding to make them differ."""
        ours = shown[step.key]
        if _same(ours, theirs):
            return 0
        near = np.clip(theirs, ours - reach, ours + reach).astype(ours.dtype)
        before, after, reachable = (self._evaluate(step, shown, v) for v in (ours, theirs, near))
        if before is None or after is None or reachable is None:
            return 0
        if not _same(after, reachable):
            return None
        return int((before != after).sum()) if before.shape == after.shape else 1

    def _crossings(self, step: Step, shown: Row, reach: Array) -> Iterator[tuple[int, float]]:
        """Elements that rounding can carry over a boundary, each with a value on the other side."""
        value = shown[step.key]
        if not reach.any():
            return
        if step.node.op_type in probe.RANKING:
            axis = queries.attribute(
                step.node, "axis", 0 if step.node.op_type.startswith("Arg") else -1
            )
            index = np.arange(value.size).reshape(value.shape)
            ranked = np.moveaxis(np.take_along_axis(index, np.argsort(value, axis), axis), axis, -1)
            lower, upper = ranked[..., :-1].ravel(), ranked[..., 1:].ravel()
            room = reach.flat[lower] + reach.flat[upper]
            close = (room > 0) & (value.flat[upper].astype(float) - value.flat[lower] <= room)
            before = self._evaluate(step, shown, value)
            for low, high in zip(lower[close][::-1][:_MAX_TRIES], upper[close][::-1], strict=False):
                for at, other, side in ((low, high, np.inf), (high, low, -np.inf)):
                    moved = value.copy()
                    moved.flat[at] = np.nextafter(value.flat[other], value.dtype.type(side))
                    if not _same(self._evaluate(step, shown, moved), before):
                        yield int(at), moved.flat[at]
        elif step.node.op_type in probe.ELEMENTWISE:
            before = self._evaluate(step, shown, value)
            for moved in ((value + side * reach).astype(value.dtype) for side in (1, -1)):
                after = self._evaluate(step, shown, np.asarray(moved))
                if before is not None and after is not None:
                    index = np.broadcast_to(np.arange(value.size).reshape(value.shape), after.shape)
                    yield from (
                        (int(at), moved.flat[at]) for at in np.unique(index[before != after])
                    )
