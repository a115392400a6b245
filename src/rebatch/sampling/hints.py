"""Read from a graph which values its inputs may take, and which ones it tests for."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from rebatch.graph import queries
from rebatch.graph.queries import attribute
from rebatch.graph.shapes import Dims, dims_of
from rebatch.runtime.arrays import Array
from rebatch.sampling import landmarks
from rebatch.sampling.origins import Origins
from rebatch.signature.chains import own_input_names

_COMPARISONS = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
_DOMAINS = {
    "Log": (1e-6, np.inf),
    "Sqrt": (0, np.inf),
    "Log1p": (-0.99, np.inf),
    "Acosh": (1, np.inf),
    **dict.fromkeys(["Asin", "Acos", "Atanh"], (-0.99, 0.99)),
    "Bernoulli": (0, 1),
}
_MASK_INPUT_POSITIONS = {
    "Attention": 3,
    "QAttention": 5,
    "MultiHeadAttention": 4,
    "EmbedLayerNormalization": 7,
}
_MAX_LOOP_ITERATIONS = 6


@dataclass
class Hint:
    """What the graph says about one input. The arrays have an entry for each flattened element."""

    own_name: str  # without the prefix of a chain, which says nothing about the values
    low: Array
    high: Array
    is_integer: Array  # true for an index or a count, even in a float tensor
    equals: list[tuple[Array, Array]]  # elements, and a value that each is tested for
    thresholds: list[tuple[Array, Array]]  # elements, and a value that each is compared with
    strings: list[str] = field(default_factory=list)  # the strings that the graph looks for
    is_sentence: bool = False  # whether the graph splits strings into words

    def resized(self, old: tuple[int, ...], new: tuple[int, ...]) -> Hint:
        """This hint for an input of another shape, whose further elements repeat the first."""
        source = np.arange(len(self.low)).reshape(old)
        for axis, size in enumerate(new):
            source = source.take(np.arange(size), axis, mode="wrap")
        source = source.ravel()

        def moved(tests: list[tuple[Array, Array]]) -> list[tuple[Array, Array]]:
            found = []
            for elements, numbers in tests:
                by_element = np.full(len(self.low), np.nan)
                by_element[elements] = numbers
                if len(kept := np.flatnonzero(~np.isnan(by_element[source]))):
                    found.append((kept, by_element[source[kept]]))
            return found

        return replace(
            self,
            low=self.low[source],
            high=self.high[source],
            is_integer=self.is_integer[source],
            equals=moved(self.equals),
            thresholds=moved(self.thresholds),
        )


class _HintCollector:
    """Visits nodes, and traces what each requires of its operands back to input elements."""

    def __init__(self, graph: ir.Graph, opsets: Mapping[str, int]) -> None:
        self.origins = Origins(graph, opsets)
        count = self.origins.count
        # Index 0 holds hard bounds, which a valid input must keep. Index 1 holds soft bounds,
        # beyond which an input is valid but exercises nothing new.
        self.low, self.high = np.full((2, count), -np.inf), np.full((2, count), np.inf)
        self.is_integer = np.zeros(count, bool)
        self.equals: list[tuple[Array, Array]] = []
        self.thresholds: list[tuple[Array, Array]] = []

    def solve(
        self, value: ir.Value | None, *targets: ArrayLike
    ) -> tuple[Array, list[Array], bool] | None:
        """Find the input values that make `value` equal to each of `targets`.

        Return the input elements that `value` comes from, their values for each target, and whether
        a clamp lies on the way. Return None if `value` cannot be traced to the inputs.
        """
        if (origin := self.origins.of(value)) is None:
            return None
        shape = np.broadcast_shapes(origin.element.shape, *map(np.shape, targets))
        origin = origin.broadcast_to(shape)
        is_traced = (origin.element >= 0) & (origin.scale != 0) & np.isfinite(origin.scale)
        with np.errstate(all="ignore"):
            solved = [
                ((np.asarray(t, np.float64) - origin.offset) / origin.scale)[is_traced]
                for t in targets
            ]
        return origin.element[is_traced].astype(np.int64), solved, origin.clamped

    def bound(
        self,
        value: ir.Value | None,
        low: ArrayLike,
        high: ArrayLike,
        *,
        is_integer: bool = False,
        soft: bool = False,
    ) -> None:
        """Bound the input elements behind `value` so that it lies between `low` and `high`."""
        if (found := self.solve(value, low, high, np.add(low, 1))) is None:
            return
        elements, (at_low, at_high, after_low), clamped = found
        is_soft = int(soft or clamped)
        if is_integer and clamped:  # go a little past the clamp, so that it takes effect
            at_high = at_high + (after_low - at_low) * 2
        np.maximum.at(self.low[is_soft], elements, np.minimum(at_low, at_high))
        np.minimum.at(self.high[is_soft], elements, np.maximum(at_low, at_high))
        if is_integer:
            self.is_integer[elements[(np.abs(after_low - at_low) == 1) & (at_low % 1 == 0)]] = True

    def index(self, value: ir.Value | None, sizes: Dims | Array | int | None) -> None:
        """Record that `value` is an index into axes of these sizes, if they are known."""
        if None not in np.array(sizes, object).ravel().tolist():
            self.bound(value, 0, np.asarray(sizes, np.float64) - 1, is_integer=True)

    def visit(self, node: ir.Node) -> None:
        first, second = (queries.optional_input(node, k) for k in (0, 1))
        shape, op = dims_of(first), queries.operator(node)
        if op in ("Gather", "GatherElements", "Scatter", "ScatterElements", "GatherBlockQuantized"):
            self.index(
                second, shape and shape[attribute(node, "axis", attribute(node, "gather_axis", 0))]
            )
        elif op in ("GatherND", "ScatterND") and shape and (index_shape := dims_of(second)):
            self.index(
                second,
                shape[attribute(node, "batch_dims", 0) :][: index_shape[-1]]
                if index_shape[-1]
                else None,
            )
        elif op == "OneHot":
            self.index(first, queries.constant(second))
        elif op in ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"):
            self.index(second, shape and shape[1])
        elif op in _COMPARISONS:
            self._visit_comparison(node)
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
            self.bound(first, 0, np.abs(period) * 2, is_integer=True, soft=True)
        elif op == "Loop":
            self.bound(first, 0, _MAX_LOOP_ITERATIONS, is_integer=True)
        elif (
            op in ("RNN", "GRU", "LSTM")
            and shape
            and (sequence_length := shape[attribute(node, "layout", 0)])
        ):
            self.bound(queries.optional_input(node, 4), 1, sequence_length, is_integer=True)
        elif op == "Slice":
            self._visit_slice(node)
        elif op == "Cast" and attribute(node, "to") == ir.DataType.BOOL:
            self.bound(first, 0, 1, is_integer=True, soft=True)
        if node.domain or op in ("RotaryEmbedding", "TensorScatter", "TfIdfVectorizer"):
            self._visit_specialised(node)

    def _visit_comparison(self, node: ir.Node) -> None:
        for value, other in (node.inputs, node.inputs[::-1]):
            number = queries.constant(other)
            if number is None or number.dtype.kind in "OUS":
                continue
            if found := self.solve(value, number):
                listed = self.equals if node.op_type == "Equal" else self.thresholds
                listed.append((found[0], found[1][0]))

    def _visit_slice(self, node: ir.Node) -> None:
        shape = dims_of(node.inputs[0])
        axes = queries.integers(node, "axes", 3)
        if shape and axes is not None and len(node.inputs) > 2:
            sizes = [shape[axis] for axis in axes or [0]]
            if None not in sizes and dims_of(node.inputs[1]) == (len(sizes),):
                self.bound(node.inputs[1], 0, np.array(sizes) - 1, is_integer=True)
                self.bound(node.inputs[2], 1, np.array(sizes), is_integer=True)

    def _visit_specialised(self, node: ir.Node) -> None:
        """Handle fused transformer operators and the lookup tables of ai.onnx.ml."""

        def size_of(index: int, axis: int = 0) -> int | None:
            shape = dims_of(queries.optional_input(node, index))
            return shape[axis] if shape else None

        def operand(index: int) -> ir.Value | None:
            return queries.optional_input(node, index)

        op = queries.operator(node)
        if op.endswith("EmbedLayerNormalization"):
            for ids, table in ((0, 2), (1, 4), (8, 3)):
                self.index(operand(ids), size_of(table))
        if op == "RotaryEmbedding":
            self.index(operand(1 if node.domain else 3), size_of(2))
        if op == "TensorScatter":
            lengths = [size_of(k, attribute(node, "axis", -2)) for k in (0, 1)]
            self.index(operand(2), lengths[0] and lengths[1] and lengths[0] - lengths[1] + 1)
        if (
            op in _MASK_INPUT_POSITIONS
            and len(dims_of(operand(_MASK_INPUT_POSITIONS[op])) or ()) > 1
        ):
            self.bound(operand(_MASK_INPUT_POSITIONS[op]), 0, 1, is_integer=True)
        for name in ("keys_int64s", "cats_int64s", "keys_floats", "pool_int64s"):
            keys, shape = attribute(node, name), dims_of(operand(0))
            if not keys or shape is None:
                continue
            if found := self.solve(operand(0), np.reshape(keys[:256], (-1, *[1] * len(shape)))):
                self.equals.append((found[0], found[1][0]))


def is_mask(name: str) -> bool:
    """Whether a name is that of a mask: `input_mask` is, but `masked_image` is not."""
    return bool(re.search(r"masks?(?![a-z])", name.lower()))


def find_hints(graph: ir.Graph, opsets: Mapping[str, int]) -> dict[str, Hint]:
    """Return a hint for each input. The shapes in `graph` must have been inferred and fixed."""
    found = _HintCollector(graph, opsets)
    for node in queries.nested(graph):
        found.visit(node)
    has_no_hard_bound = np.isinf(found.low[0]) & np.isinf(found.high[0])
    low, high = (np.where(has_no_hard_bound, side[1], side[0]) for side in (found.low, found.high))
    ends = [*found.origins.starts.values(), found.origins.count]
    hints, own_names = {}, own_input_names(graph)
    has_strings = any(value.dtype == ir.DataType.STRING for value in graph.inputs)
    words = landmarks.words(graph) if has_strings else []
    is_sentence = has_strings and landmarks.splits_text(graph)
    for value, start, end in zip(graph.inputs, ends, ends[1:], strict=False):

        def for_this_input(
            pairs: list[tuple[Array, Array]], start: int = start, end: int = end
        ) -> list[tuple[Array, Array]]:
            kept = (
                (at, numbers, (at >= start) & (at < end) & np.isfinite(numbers))
                for at, numbers in pairs
            )
            return [(at[keep] - start, numbers[keep]) for at, numbers, keep in kept if keep.any()]

        part, own_name = slice(start, end), own_names[value.name or ""]
        if is_mask(own_name) and np.isinf(low[part]).all() and np.isinf(high[part]).all():
            low[part], high[part], found.is_integer[part] = 0, 1, True
        hints[value.name or ""] = Hint(
            own_name,
            low[part],
            np.maximum(low[part], high[part]),
            found.is_integer[part],
            for_this_input(found.equals),
            for_this_input(found.thresholds),
            words,
            is_sentence,
        )
    return hints
