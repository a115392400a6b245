"""Values at their full extent, and the nodes that compute and apply their lengths."""

from __future__ import annotations

import functools
from collections.abc import Collection, Container, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from rebatch.engine.decline import Decline
from rebatch.engine.rules.common import WITHOUT_WHERE
from rebatch.engine.rules.gather import ROW_CHECK
from rebatch.graph import queries, sums
from rebatch.graph.editor import Editor, Operand
from rebatch.graph.inference import ShapeAnalysis
from rebatch.graph.ragged import Raggedness
from rebatch.graph.shapes import Shape, shape_of
from rebatch.graph.symbols import GENERATED_PREFIX

INT64 = ir.DataType.INT64


@dataclass(eq=False)
class Length:
    """How much of an axis a row uses. Two axes are known to be equally long if both have it."""

    name: str  # stands for it in the shapes of the original's values
    count: ir.Value  # the row's own length, as an int64 scalar
    extent: ir.Value  # the size at which the axis is held, which all rows share
    asked: sums.Sum | None = None  # the Slice's end less its start


@dataclass
class Full:
    """A value at its full extent, with the lengths by axis. An ordinary value has none."""

    value: ir.Value
    lengths: dict[int, Length] = field(default_factory=dict)

    @property
    def shape(self) -> Shape:
        """The original value's shape."""
        if (held := shape_of(self.value)) is None:
            raise Decline("the rank of an operand is not known")
        return [self.lengths[k].name if k in self.lengths else s for k, s in enumerate(held)]

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def type(self) -> ir.DataType:
        dtype = self.value.dtype
        if dtype is None or dtype == ir.DataType.STRING:  # parsing a string can fail
            raise Decline("an operand is not known to hold numbers")
        return dtype

    def lengths_on(self, axes: Container[int]) -> dict[int, Length]:
        return {axis: length for axis, length in self.lengths.items() if axis in axes}

    def lengths_without(self, axes: Collection[int]) -> dict[int, Length]:
        """The other lengths, at the places that they have once these axes are removed."""
        return {k - sum(a < k for a in axes): n for k, n in self.lengths.items() if k not in axes}


class Writer:
    """Adds nodes before the one that is being rewritten, and infers their shapes at once."""

    def __init__(self, graph: ir.Graph, analysis: ShapeAnalysis, raggedness: Raggedness) -> None:
        self.analysis, self.raggedness = analysis, raggedness
        self.editor = Editor(graph, "lengths/")
        self.sums = sums.Sums(sums.ARITHMETIC, analysis.content)
        self.known: dict[Hashable, Length] = {}  # by name, and by what each is computed from

    def op(self, op_type: str, *inputs: Operand, **attributes: Any) -> ir.Value:
        return self._annotated(self.editor.op(op_type, *inputs, **attributes))[0]

    def like(self, node: ir.Node, *inputs: Operand) -> Sequence[ir.Value]:
        """The results of the node's operator for other inputs."""
        first = self.editor.like(node, *inputs)
        made = first.producer()
        assert made is not None
        for _ in node.outputs[1:]:
            self.editor.add_result(made)
        return self._annotated(first)

    def _annotated(self, value: ir.Value) -> Sequence[ir.Value]:
        node = value.producer()
        assert node is not None
        self.analysis.annotate([node])
        self.raggedness.visit([node])
        return node.outputs

    def cast(self, x: ir.Value, dtype: ir.DataType) -> ir.Value:
        return x if x.dtype == dtype else self.op("Cast", x, to=int(dtype))

    def size(self, x: Full, axis: int) -> ir.Value:
        """The size of an axis in the original."""
        return x.lengths[axis].count if axis in x.lengths else self.extent(x, axis)

    def extent(self, x: Full, axis: int) -> ir.Value:
        if axis in x.lengths:
            return x.lengths[axis].extent
        if isinstance(size := x.shape[axis], int):
            return self.editor.constant(size)
        return self.op("Gather", self.op("Shape", x.value), axis)

    def vector(self, items: Sequence[Operand]) -> ir.Value:
        if not items:
            return self.editor.constant([])
        return self.op("Concat", *(self.op("Unsqueeze", n, axes=[0]) for n in items), axis=0)

    def least(self, a: Operand, b: Operand) -> ir.Value:
        """The smaller of two integers. Min and Max take none before opset 12."""
        return self.op("Where", self.op("Less", a, b), a, b)

    def most(self, a: Operand, b: Operand) -> ir.Value:
        return self.op("Where", self.op("Less", a, b), b, a)

    def places(self, extent: ir.Value) -> ir.Value:
        if (size := queries.constant(extent)) is not None:
            return self.editor.constant(np.arange(size.item()))
        if self.editor.opset < 11:
            raise Decline("an open extent needs Range")
        return self.op("Range", 0, extent, 1)

    def new_length(
        self, key: Hashable, count: ir.Value, extent: ir.Value, asked: sums.Sum | None = None
    ) -> Length:
        """The length that `key` stands for. It is a new one unless that was computed before."""
        if key not in self.known:
            name = f"{GENERATED_PREFIX}length_{len(self.known)}"
            self.known[key] = self.known[name] = Length(name, count, extent, asked)
        return self.known[key]

    def require(self, length: Length, node: ir.Node, *alternatives: ir.Value) -> None:
        """Make each later use of a length fail the run, unless one of the conditions holds."""
        holds = functools.reduce(functools.partial(self.op, "Or"), alternatives)
        zero = self.op("Gather", [0], self.cast(self.op("Not", holds), INT64))
        check = zero.producer()
        assert check is not None
        check.name = (
            f"{ROW_CHECK} does not fit the {node.op_type} node {queries.label(node)!r}, so the "
            f"original rejects that row too."
        )
        length.count = self.op("Add", length.count, zero)

    def take(
        self, x: ir.Value, axis: int, index: ir.Value, count: ir.Value, extent: ir.Value
    ) -> ir.Value:
        """Gather the first `count` of `index`, which has `extent` items. The rest read place 0."""
        inside = self.op("Less", self.places(extent), count)
        return self.op("Gather", x, self.op("Where", inside, index, 0), axis=axis)

    def fill(self, x: Full, lengths: Mapping[int, Length], neutral: float) -> ir.Value:
        """Put `neutral` beyond these lengths. A product with a mask would let a NaN through."""
        if not lengths:
            return x.value
        masks = []
        for axis, length in lengths.items():
            mask = self.op("Less", self.places(length.extent), length.count)
            after = list(range(1, x.rank - axis))
            masks.append(self.op("Unsqueeze", mask, axes=after) if after else mask)
        inside = functools.reduce(functools.partial(self.op, "And"), masks)
        other = self.editor.constant(np.asarray(neutral, x.type.numpy()))
        return self.select(inside, x.value, other)

    def select(self, condition: ir.Value, chosen: ir.Value, other: ir.Value) -> ir.Value:
        """Apply Where, also to the types for which onnxruntime has no Where kernel."""
        dtype = Full(chosen).type
        wide = (self.cast(x, INT64 if dtype in WITHOUT_WHERE else dtype) for x in (chosen, other))
        return self.cast(self.op("Where", condition, *wide), dtype)
