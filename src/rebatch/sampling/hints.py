"""What a graph says about the values that its inputs may take."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from rebatch.graph import queries
from rebatch.graph.queries import attribute
from rebatch.graph.shapes import Dims, dims_of
from rebatch.runtime.arrays import Array
from rebatch.sampling.origins import Origins

_COMPARISONS = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
_DOMAINS = {
    "Log": (1e-6, np.inf),
    "Sqrt": (0, np.inf),
    "Log1p": (-0.99, np.inf),
    "Acosh": (1, np.inf),
    **dict.fromkeys(["Asin", "Acos", "Atanh"], (-0.99, 0.99)),
    "Bernoulli": (0, 1),
}
_MASKS = {"Attention": 3, "QAttention": 5, "MultiHeadAttention": 4, "EmbedLayerNormalization": 7}
_MAX_TRIPS = 6


@dataclass
class Hint:
    """For each element of one input, flattened."""

    low: Array
    high: Array
    whole: Array  # it counts something, so it is a whole number even in a float tensor
    equals: list[tuple[Array, Array]]  # elements, and a value that each is tested for
    thresholds: list[tuple[Array, Array]]  # elements, and a value that each is compared with
    words: list[str] = field(default_factory=list)


class _Collector:
    def __init__(self, graph: ir.Graph, opsets: Mapping[str, int]) -> None:
        self.origins = Origins(graph, opsets)
        count = self.origins.count
        # Bounds that an input must keep, and bounds past which it makes no difference.
        self.low, self.high = np.full((2, count), -np.inf), np.full((2, count), np.inf)
        self.whole = np.zeros(count, bool)
        self.equals: list[tuple[Array, Array]] = []
        self.thresholds: list[tuple[Array, Array]] = []
        self.words: list[str] = []

    def solve(
        self, value: ir.Value | None, *targets: ArrayLike
    ) -> tuple[Array, list[Array], bool] | None:
        """The input elements behind `value`, and the inputs that make it each of `targets`."""
        if (origin := self.origins.of(value)) is None:
            return None
        shape = np.broadcast_shapes(origin.element.shape, *map(np.shape, targets))
        origin = origin.broadcast_to(shape)
        real = (origin.element >= 0) & (origin.scale != 0) & np.isfinite(origin.scale)
        with np.errstate(all="ignore"):
            solved = [
                ((np.asarray(t, np.float64) - origin.offset) / origin.scale)[real] for t in targets
            ]
        return origin.element[real].astype(np.int64), solved, origin.clamped

    def bound(
        self,
        value: ir.Value | None,
        low: ArrayLike,
        high: ArrayLike,
        *,
        whole: bool = False,
        soft: bool = False,
    ) -> None:
        if (found := self.solve(value, low, high, np.add(low, 1))) is None:
            return
        elements, (first, last, second), clamped = found
        kind = int(soft or clamped)
        if whole and clamped:  # reach a little past the clamp
            last = last + (second - first) * 2
        np.maximum.at(self.low[kind], elements, np.minimum(first, last))
        np.minimum.at(self.high[kind], elements, np.maximum(first, last))
        if whole:
            self.whole[elements[(np.abs(second - first) == 1) & (first % 1 == 0)]] = True

    def index(self, value: ir.Value | None, sizes: Dims | Array | int | None) -> None:
        if None not in np.array(sizes, object).ravel().tolist():
            self.bound(value, 0, np.asarray(sizes, np.float64) - 1, whole=True)

    def visit(self, node: ir.Node) -> None:
        first, second = (queries.optional_input(node, k) for k in (0, 1))
        table, op = dims_of(first), node.op_type
        if op in ("Gather", "GatherElements", "Scatter", "ScatterElements", "GatherBlockQuantized"):
            self.index(
                second, table and table[attribute(node, "axis", attribute(node, "gather_axis", 0))]
            )
        elif op in ("GatherND", "ScatterND") and table and (tuples := dims_of(second)):
            self.index(
                second,
                table[attribute(node, "batch_dims", 0) :][: tuples[-1]] if tuples[-1] else None,
            )
        elif op == "OneHot":
            self.index(first, queries.constant(second))
        elif op in ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"):
            self.index(second, table and table[1])
        elif op in _COMPARISONS:
            self._compare(node)
        elif op in _DOMAINS:
            self.bound(first, *_DOMAINS[op])
        elif op == "Pow" and (power := queries.constant(second)) is not None and (power % 1).any():
            self.bound(first, 1e-6, np.inf)
        elif (
            op == "Mod"
            and (period := queries.constant(second)) is not None
            and first
            and first.dtype
            and first.dtype.is_integer()
        ):
            self.bound(first, 0, np.abs(period) * 2, whole=True, soft=True)
        elif op == "Loop":
            self.bound(first, 0, _MAX_TRIPS, whole=True)
        elif (
            op in ("RNN", "GRU", "LSTM")
            and table
            and (steps := table[attribute(node, "layout", 0)])
        ):
            self.bound(queries.optional_input(node, 4), 1, steps, whole=True)
        elif op == "Slice":
            self._window(node)
        elif op == "Cast" and attribute(node, "to") == ir.DataType.BOOL:
            self.bound(first, 0, 1, whole=True, soft=True)
        if node.domain or op in ("RotaryEmbedding", "TensorScatter"):
            self._fused(node)

    def _compare(self, node: ir.Node) -> None:
        for value, other in (node.inputs, node.inputs[::-1]):
            number = queries.constant(other)
            if number is not None and number.dtype.kind in "OUS":
                self.words += [_text(word) for word in number.ravel()]
            elif number is not None and (found := self.solve(value, number)):
                listed = self.equals if node.op_type == "Equal" else self.thresholds
                listed.append((found[0], found[1][0]))

    def _window(self, node: ir.Node) -> None:
        shape = dims_of(node.inputs[0])
        axes = queries.integers(node, "axes", 3)
        if shape and axes is not None and len(node.inputs) > 2:
            sizes = [shape[axis] for axis in axes or [0]]
            if None not in sizes and dims_of(node.inputs[1]) == (len(sizes),):
                self.bound(node.inputs[1], 0, np.array(sizes) - 1, whole=True)
                self.bound(node.inputs[2], 1, np.array(sizes), whole=True)

    def _fused(self, node: ir.Node) -> None:
        def rows(index: int, axis: int = 0) -> int | None:
            shape = dims_of(queries.optional_input(node, index))
            return shape[axis] if shape else None

        def at(index: int) -> ir.Value | None:
            return queries.optional_input(node, index)

        op = node.op_type
        if op.endswith("EmbedLayerNormalization"):
            for ids, table in ((0, 2), (1, 4), (8, 3)):
                self.index(at(ids), rows(table))
        if op == "RotaryEmbedding":
            self.index(at(1 if node.domain else 3), rows(2))
        if op == "TensorScatter":
            room = [rows(k, attribute(node, "axis", -2)) for k in (0, 1)]
            self.index(at(2), room[0] and room[1] and room[0] - room[1] + 1)
        if op in _MASKS and len(dims_of(at(_MASKS[op])) or ()) > 1:
            self.bound(at(_MASKS[op]), 0, 1, whole=True)
        for name in ("keys_strings", "cats_strings", "pool_strings"):
            self.words += [_text(word) for word in attribute(node, name, ())]
        for name in ("keys_int64s", "cats_int64s", "keys_floats"):
            keys, shape = attribute(node, name), dims_of(at(0))
            if not keys or shape is None:
                continue
            if found := self.solve(at(0), np.reshape(keys[:256], (-1, *[1] * len(shape)))):
                self.equals.append((found[0], found[1][0]))


def is_mask(name: str) -> bool:
    """`masked_image` is no mask, and `input_mask` is."""
    return bool(re.search(r"masks?(?![a-z])", name.lower()))


def _text(word: str | bytes) -> str:
    return word.decode() if isinstance(word, bytes) else str(word)


def find_hints(graph: ir.Graph, opsets: Mapping[str, int]) -> dict[str, Hint]:
    """`graph` has been annotated for inputs of fixed shapes."""
    found = _Collector(graph, opsets)
    for node in queries.nested(graph):
        found.visit(node)
    is_free = np.isinf(found.low[0]) & np.isinf(found.high[0])
    low, high = (np.where(is_free, side[1], side[0]) for side in (found.low, found.high))
    ends = [*found.origins.starts.values(), found.origins.count]
    hints = {}
    for value, start, end in zip(graph.inputs, ends, ends[1:], strict=False):

        def own(
            pairs: list[tuple[Array, Array]], start: int = start, end: int = end
        ) -> list[tuple[Array, Array]]:
            kept = (
                (at, numbers, (at >= start) & (at < end) & np.isfinite(numbers))
                for at, numbers in pairs
            )
            return [(at[mine] - start, numbers[mine]) for at, numbers, mine in kept if mine.any()]

        part = slice(start, end)
        if is_mask(value.name or "") and np.isinf(low[part]).all() and np.isinf(high[part]).all():
            low[part], high[part], found.whole[part] = 0, 1, True
        hints[value.name or ""] = Hint(
            low[part],
            np.maximum(low[part], high[part]),
            found.whole[part],
            own(found.equals),
            own(found.thresholds),
            found.words,
        )
    return hints
