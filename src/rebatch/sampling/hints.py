"""Read from a graph which values its inputs may take, and which ones it tests for."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from rebatch.graph import queries
from rebatch.graph.dependence import ancestors
from rebatch.graph.queries import attribute
from rebatch.graph.shapes import Dims, dims_of, fixed_shape_of
from rebatch.runtime.arrays import Array
from rebatch.sampling.hazards import find_hazards, inputs_behind, is_integer
from rebatch.sampling.origins import Origins
from rebatch.sampling.sizes import fitted
from rebatch.sampling.text import Vocabulary
from rebatch.signature.chains import own_input_names

_COMPARISONS = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
_INDEXING = {"Gather", "GatherElements", "GatherBlockQuantized", "Scatter", "ScatterElements"}
_KEY_ATTRIBUTES = ("keys_int64s", "cats_int64s", "keys_floats", "pool_int64s")  # of lookup tables
_DOMAINS = {
    "Log": (1e-6, np.inf),
    "Sqrt": (0, np.inf),
    "Log1p": (-0.99, np.inf),
    "Acosh": (1, np.inf),
    **dict.fromkeys(["Asin", "Acos", "Atanh"], (-0.99, 0.99)),
    "Bernoulli": (0, 1),
}
# The position of the mask among the inputs of onnxruntime's fused operators.
_MASKS = {"Attention": 3, "QAttention": 5, "MultiHeadAttention": 4, "EmbedLayerNormalization": 7}
_MAX_LOOP_ITERATIONS = 6
_HASHING = {"Mod", "BitwiseAnd", "BitwiseXor", "BitShift", "MurmurHash3"}
_SCALES = (0.25, 2.0)  # by which a Resize may change a size
_MAX_SCALE_SIZE = 8  # a larger input is data, even if a scale is computed from it
_FEWEST_FRAMES = 8  # of an axis that a length masks after it is divided by a hop

Tests = list[tuple[Array, Array]]  # each has some elements, and a number for each of them


@dataclass
class Hint:
    """What the graph says about one input. The arrays have an entry for each flattened element."""

    low: Array
    high: Array
    is_integer: Array  # true for an index or a count, even in a float tensor
    equals: Tests  # the numbers that elements are tested for
    thresholds: Tests  # the numbers that elements are compared with
    vocabulary: Vocabulary | None  # if it holds strings
    is_mask: bool  # whether it is named like a mask
    is_rate: bool  # whether it is named like a sample rate
    is_length: bool  # whether it masks the positions along an axis
    lacks_frames: bool  # whether that axis is too short at these sizes to show much
    is_hashed: bool  # whether it is hashed before a lookup
    is_scale: bool  # whether a Resize multiplies a size by it

    def resized(self, old: tuple[int, ...], new: tuple[int, ...]) -> Hint:
        """This hint for an input of another shape, whose further elements repeat the first."""
        source = fitted(np.arange(len(self.low)).reshape(old), new).ravel()

        def moved(tests: Tests) -> Tests:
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


class _Solution(NamedTuple):
    elements: Array  # of the inputs, from which a value comes
    values: list[Array]  # that these elements need for each target
    clamped: bool  # whether a clamp lies on the way


class _HintCollector:
    """Visits nodes, and traces what each requires of its operands back to input elements."""

    def __init__(self, graph: ir.Graph, opsets: Mapping[str, int]) -> None:
        self._graph, self.origins = graph, Origins(graph, opsets)
        count = self.origins.count
        # Index 0 holds hard bounds, which a valid input must keep. Index 1 holds soft bounds,
        # beyond which an input is valid but exercises nothing new.
        self.low, self.high = np.full((2, count), -np.inf), np.full((2, count), np.inf)
        self.is_integer = np.zeros(count, bool)
        self.is_length, self.lacks_frames, self.is_scale = np.zeros((3, count), bool)
        self.two_periods = np.zeros(count)  # of the longest Mod that an element goes through
        self.equals: Tests = []
        self.thresholds: Tests = []

    def solve(self, value: ir.Value | None, *targets: ArrayLike) -> _Solution | None:
        """Find the inputs that make `value` equal to each of `targets`, if it can be traced."""
        if (origin := self.origins.of(value)) is None:
            return None
        shape = np.broadcast_shapes(origin.element.shape, *map(np.shape, targets))
        origin = origin.broadcast_to(shape)
        is_traced = (origin.element >= 0) & (origin.scale != 0) & np.isfinite(origin.scale)
        with np.errstate(all="ignore"):
            solved = [(np.asarray(t, np.float64) - origin.offset) / origin.scale for t in targets]
        elements = origin.element[is_traced].astype(np.int64)
        return _Solution(elements, [values[is_traced] for values in solved], origin.clamped)

    def test(self, tests: Tests, value: ir.Value | None, numbers: ArrayLike) -> bool:
        """Add to `tests` that `value` is compared with `numbers`. Return whether it was traced."""
        if found := self.solve(value, numbers):
            tests.append((found.elements, found.values[0]))
        return found is not None

    def bound(
        self,
        value: ir.Value | None,
        low: ArrayLike,
        high: ArrayLike,
        *,
        whole: bool = False,
        soft: bool = False,
    ) -> None:
        """Bound the input elements behind `value` so that it lies between `low` and `high`."""
        if (found := self.solve(value, low, high, np.add(low, 1))) is None:
            return
        elements, (at_low, at_high, after_low), clamped = found
        is_soft = int(soft or clamped)
        if whole and clamped:  # go a little past the clamp, so that it takes effect
            at_high = at_high + (after_low - at_low) * 2
        np.maximum.at(self.low[is_soft], elements, np.minimum(at_low, at_high))
        np.minimum.at(self.high[is_soft], elements, np.maximum(at_low, at_high))
        if whole:
            self.is_integer[elements[(np.abs(after_low - at_low) == 1) & (at_low % 1 == 0)]] = True

    def index(self, value: ir.Value | None, sizes: Dims | Array | int | None) -> None:
        """Record that `value` is an index into axes of these sizes, if they are known."""
        if None not in np.array(sizes, object).ravel().tolist():
            self.bound(value, 0, np.asarray(sizes, np.float64) - 1, whole=True)

    def visit(self, node: ir.Node) -> None:
        operand = functools.partial(queries.optional_input, node)
        first, second = operand(0), operand(1)
        shape, op = dims_of(first), queries.operator(node)
        if op in _INDEXING and shape:
            self.index(second, shape[attribute(node, "axis", attribute(node, "gather_axis", 0))])
        elif op in ("GatherND", "ScatterND") and shape and (dims := dims_of(second)) and dims[-1]:
            self.index(second, shape[attribute(node, "batch_dims", 0) :][: dims[-1]])
        elif op == "OneHot":
            self.index(first, queries.constant(second))
        elif op in ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss") and shape:
            self.index(second, shape[1])
        elif op in _COMPARISONS:
            self._visit_comparison(node)
        elif op in _DOMAINS:
            self.bound(first, *_DOMAINS[op])
        elif op == "Pow" and (power := queries.constant(second)) is not None and (power % 1).any():
            self.bound(first, 1e-6, np.inf)
        elif op == "Mod" and is_integer(first) and (period := queries.constant(second)) is not None:
            self._visit_mod(first, np.abs(period))
        elif op in ("Resize", "Upsample"):
            self._visit_resize(node)
        elif op == "NonMaxSuppression":
            self._visit_suppression(node)
        elif op == "Loop":
            self.bound(first, 0, _MAX_LOOP_ITERATIONS, whole=True)
        elif op in ("RNN", "GRU", "LSTM") and (steps := _size(first, attribute(node, "layout", 0))):
            self.bound(operand(4), 1, steps, whole=True)
        elif op == "Slice":
            self._visit_slice(node)
        elif op == "Cast" and attribute(node, "to") == ir.DataType.BOOL:
            self.bound(first, 0, 1, whole=True, soft=True)
        elif op.endswith("EmbedLayerNormalization"):
            for ids, table in ((0, 2), (1, 4), (8, 3)):
                self.index(operand(ids), _size(operand(table), 0))
        elif op == "RotaryEmbedding":
            self.index(operand(1 if node.domain else 3), _size(operand(2), 0))
        elif op == "TensorScatter":
            cache, update = (_size(value, attribute(node, "axis", -2)) for value in (first, second))
            self.index(operand(2), cache and update and cache - update + 1)
        if node.domain and op in _MASKS and len(dims_of(mask := operand(_MASKS[op])) or ()) > 1:
            self.bound(mask, 0, 1, whole=True)
        for name in _KEY_ATTRIBUTES:
            if shape is not None and (keys := attribute(node, name)):
                self.test(self.equals, first, np.reshape(keys[:256], (-1, *[1] * len(shape))))

    def _visit_comparison(self, node: ir.Node) -> None:
        for value, other in (node.inputs, node.inputs[::-1]):
            number = queries.constant(other)
            if number is None or number.dtype.kind in "OUS":
                continue
            if node.op_type == "Equal":
                self.test(self.equals, value, number)
            elif self.test(self.thresholds, value, number) and value and other:
                self._visit_positions(node, value, other, number)

    def _visit_positions(
        self, node: ir.Node, length: ir.Value, positions: ir.Value, numbers: Array
    ) -> None:
        """If `numbers` count along an axis, `length` keeps between one position and all."""
        steps = np.unique(numbers).astype(np.float64)
        sources = ancestors([positions.producer()])
        is_range = any(source.op_type == "Range" for source in sources)
        is_counted = numbers.dtype.kind in "iu" and len(steps) > 2 and steps[0] in (0, 1)
        if not (is_range or is_counted) or not len(steps) or (np.diff(steps) != 1).any():
            return
        if (found := self.solve(length, np.zeros(numbers.shape), 1)) is None:
            return
        elements, (at_zero, at_one), _ = found
        if len(np.unique(elements)) * len(steps) > len(elements):
            return  # each position has a value of its own
        # `position < length` needs a length above the first position, and `<=` does not.
        shift = (node.op_type in ("Less", "GreaterOrEqual")) == (positions is node.inputs[0])
        self.bound(length, steps[0] + shift, steps[-1] + shift, soft=True)
        self.is_length[elements] = True
        if is_range and len(steps) < _FEWEST_FRAMES:
            self.lacks_frames[elements[np.abs(at_one - at_zero) > 1]] = True

    def _visit_mod(self, value: ir.Value | None, period: Array) -> None:
        """A factor, as in a hash, does not shorten the period of a whole number."""
        if found := self.solve(value, 0, 1, period):
            elements, (at_zero, at_one, at_period), _ = found
            step = np.abs(at_one - at_zero)
            length = np.abs(at_period - at_zero) / np.clip(step, 1e-300, 1)
            np.maximum.at(self.two_periods, elements, np.round(2 * length))
            self.is_integer[elements[(step == 1) & (at_zero % 1 == 0)]] = True

    def _visit_resize(self, node: ir.Node) -> None:
        """Keep a scale moderate, whether it is given as it is or multiplied into the sizes."""
        scales = queries.optional_input(node, min(2, len(node.inputs) - 1))
        sizes, shape = queries.optional_input(node, 3), fixed_shape_of(node.inputs[0])
        low, high = _SCALES
        if found := self.solve(scales, 1):
            rank = len(found.elements)
            if rank > 2 and len(np.unique(found.elements)) == rank == len(shape or ()):
                self.bound(scales, [1, 1, *[low] * (rank - 2)], [1, 1, *[high] * (rank - 2)])
            self.bound(scales, low, high)
            self.is_scale[found.elements] = True
        elif found := self.solve(sizes, 0, 1):
            at_zero, at_one = found.values
            is_multiplied = (np.abs(at_one - at_zero) < 1).all()
            if is_multiplied and shape and fixed_shape_of(sizes) == (len(shape),):
                self.bound(sizes, np.multiply(shape, low), np.multiply(shape, high))
                self.is_scale[found.elements] = True
        else:  # it is computed in some other way, such as by a division
            for operand, most in ((scales, high), (sizes, np.inf)):
                names = inputs_behind(self._graph, [operand], set())
                for value in (v for v in self._graph.inputs if v.name in names):
                    is_float = value.dtype is not None and value.dtype.is_floating_point()
                    if is_float and np.prod(fixed_shape_of(value) or ()) <= _MAX_SCALE_SIZE:
                        self.bound(value, 1 / high, most, soft=True)

    def _visit_suppression(self, node: ir.Node) -> None:
        """Let boxes through. Drawn images get low scores, so the threshold is often zero."""
        limit, overlap, score = (queries.optional_input(node, k) for k in (2, 3, 4))
        boxes = _size(node.inputs[0], 1)
        self.bound(limit, 1, min(boxes or 100, 100), whole=True, soft=True)
        self.bound(overlap, 0, 1)
        self.bound(score, 0, 0.9, soft=True)
        self.test(self.equals, score, 0)

    def _visit_slice(self, node: ir.Node) -> None:
        shape = dims_of(node.inputs[0])
        axes = queries.integers(node, "axes", 3)
        if shape and axes is not None and len(node.inputs) > 2:
            sizes = [shape[axis] for axis in axes or [0]]
            if None not in sizes and dims_of(node.inputs[1]) == (len(sizes),):
                self.bound(node.inputs[1], 0, np.array(sizes) - 1, whole=True)
                self.bound(node.inputs[2], 1, np.array(sizes), whole=True)


def _size(value: ir.Value | None, axis: int) -> int | None:
    shape = dims_of(value)
    return shape[axis] if shape else None


def is_mask(name: str) -> bool:
    """Whether a name is that of a mask: `input_mask` is, but `masked_image` is not."""
    return bool(re.search(r"masks?(?![a-z])", name.lower()))


def _hashed_inputs(graph: ir.Graph) -> set[str]:
    """The inputs that reach the indices of a lookup through a hash, and set no size."""
    lookups = (node for node in queries.nested(graph) if node.op_type.startswith("Gather"))
    sources = ancestors(index.producer() for node in lookups if (index := node.inputs[1]))
    hashed = [node.inputs[0] for node in sources if node.op_type in _HASHING]
    names = inputs_behind(graph, hashed, {"ArgMax", "ArgMin", "TopK", *_COMPARISONS})
    return set(filter(find_hazards(graph).allow_any_value, names)) if names else set()


def find_hints(graph: ir.Graph, opsets: Mapping[str, int]) -> dict[str, Hint]:
    """Return a hint for each input. The shapes in `graph` must have been inferred and fixed."""
    found = _HintCollector(graph, opsets)
    for node in queries.nested(graph):
        found.visit(node)
    wraps = (found.two_periods > 0) & np.isinf(found.high[1])
    found.low[1, wraps], found.high[1, wraps] = 0, found.two_periods[wraps]
    has_no_hard_bound = np.isinf(found.low[0]) & np.isinf(found.high[0])
    low, high = (np.where(has_no_hard_bound, side[1], side[0]) for side in (found.low, found.high))
    ends = [*found.origins.starts.values(), found.origins.count]
    hints, own_names = {}, own_input_names(graph)
    hashed = _hashed_inputs(graph)
    has_strings = any(value.dtype == ir.DataType.STRING for value in graph.inputs)
    vocabulary = Vocabulary(graph) if has_strings else None
    for value, (start, end) in zip(graph.inputs, itertools.pairwise(ends), strict=True):
        # The prefix that a chain adds to a name says nothing about the values.
        part, own_name = slice(start, end), own_names[value.name or ""]
        if is_mask(own_name) and np.isinf(low[part]).all() and np.isinf(high[part]).all():
            low[part], high[part], found.is_integer[part] = 0, 1, True
        hints[value.name or ""] = Hint(
            low=low[part],
            high=np.maximum(low[part], high[part]),
            is_integer=found.is_integer[part],
            equals=_between(found.equals, start, end),
            thresholds=_between(found.thresholds, start, end),
            vocabulary=vocabulary if value.dtype == ir.DataType.STRING else None,
            is_mask=is_mask(own_name),
            is_rate=own_name.lower() == "sr" or "rate" in own_name.lower(),
            is_length=bool(found.is_length[part].any()),
            lacks_frames=bool(found.lacks_frames[part].any()),
            is_hashed=value.name in hashed,
            is_scale=bool(found.is_scale[part].any()),
        )
    return hints


def _between(tests: Tests, start: int, end: int) -> Tests:
    """The tests of one input's elements, which are counted from its start."""
    return [
        (elements[kept] - start, numbers[kept])
        for elements, numbers in tests
        if (kept := (elements >= start) & (elements < end) & np.isfinite(numbers)).any()
    ]
