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

from rebatch import graphs
from rebatch.engine.analysis.single import SingleNodes
from rebatch.runtime import Array, Row, RunError
from rebatch.sampling.subject import Subject
from rebatch.verification import probe
from rebatch.verification.compare import Gap, Tolerance, is_float
from rebatch.verification.probe import Probe, Step
from rebatch.verification.sweep import Suspect

_DRAWS = 12
_MARGIN = 3  # times the largest disturbance that the draws showed
_MAX_TRIES = 300


@dataclass(frozen=True)
class Explanation:
    gap: Gap  # what is left of the difference
    flips: int


class Explainer:
    def __init__(self, subject: Subject, tolerance: Tolerance) -> None:
        self._probe, self._tolerance = Probe(subject), tolerance
        self._model_steps = probe.steps_of(subject.model, probe.float_values(subject))
        self._allows_noise = not tolerance.is_given and not probe.hides_steps(subject.model)
        self._single = SingleNodes(self._probe.opsets)

    def explain(self, suspect: Suspect, seen: Mapping[str, Array]) -> Explanation | None:
        """`seen` has the batched model's values ahead of the steps, where they could be matched."""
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
        # With the batched model's own values held ahead of all steps, the original shows what it
        # has there given the same earlier flips. The two must agree, and lead to the same result.
        held = {
            s.key: seen[s.ahead]
            for s in self._probe.steps
            if s.ahead in seen and seen[s.ahead].shape == base[s.key].shape
        }
        if held:
            result = self._probe.run(row, held)
            flips = 0.0
            for step in self._probe.steps:
                if step.key in held:
                    if (
                        self._tolerance.gap(
                            step.ahead, held[step.key], result[step.key], reach[step.key]
                        ).used
                        > 1
                    ):
                        return None
                    flips += self._count_flips(step, result, held[step.key], reach[step.key])
            if flips > 0 and (gap := distance(result)).used <= 1:
                return Explanation(gap, int(flips))
        # Showing those values changes the runtime's fusions, and some cannot be shown. So search.
        held, best, tries, found = {}, distance(base), 0, 0
        for step in self._probe.steps:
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

    def _evaluate(self, step: Step, shown: Row, value: Array) -> Array | None:
        """The step's result for another value ahead of it."""
        node = next(s.node for s in self._model_steps if s.key == step.key)
        others = {s.operand: shown[s.key] for s in self._probe.steps if s.node is step.node}
        inputs = [
            value if k == step.operand else others.get(k, graphs.constant(v))
            for k, v in enumerate(node.inputs)
        ]
        results = self._single.evaluate(node, inputs, remember=False)
        return None if results is None else results[-1 if node.op_type == "TopK" else 0]

    def _count_flips(self, step: Step, shown: Row, theirs: Array, reach: Array) -> float:
        """The results that differ, or -inf if it takes more than rounding to make them differ."""
        ours = shown[step.key]
        near = np.clip(theirs, ours - reach, ours + reach).astype(ours.dtype)
        before, after, reachable = (self._evaluate(step, shown, v) for v in (ours, theirs, near))
        if before is None or after is None or reachable is None:
            return 0
        if not np.array_equal(after, reachable, equal_nan=True):
            return -np.inf
        return int((before != after).sum()) if before.shape == after.shape else 1

    def _crossings(self, step: Step, shown: Row, reach: Array) -> Iterator[tuple[int, float]]:
        """Elements that rounding can carry over a boundary, each with a value on the other side."""
        value = shown[step.key]
        if step.node.op_type in probe.RANKING:
            axis = graphs.attribute(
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
                    if not np.array_equal(self._evaluate(step, shown, moved), before):  # type: ignore[arg-type]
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
