"""Collect the nodes of one graph, and write common operators as the model's opset requires."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from rebatch.engine.decline import Decline
from rebatch.graph.shapes import Dims
from rebatch.results import LoopedNode
from rebatch.runtime.arrays import Array
from rebatch.runtime.faults import CHECK

Operand = ir.Value | Array | Sequence[int] | int | None
END = np.iinfo(np.int64).max
TO_THE_END = 2**31 - 1  # a Slice's bound from which it means the end of any axis
_POOLED_BYTES = 256


@dataclass(eq=False)
class Draft:
    """A node that is not in a graph yet. Drafts that nothing uses are dropped on assembly."""

    op_type: str
    domain: str
    inputs: list[ir.Value | None]
    outputs: list[ir.Value]
    attributes: dict[str, Any]  # an ir.Attr, a plain value, or a Builder for a subgraph
    name: str | None = None
    loops: list[LoopedNode] = field(default_factory=list)  # the nodes inside a per-row loop
    groups: list[str] = field(default_factory=list)  # the If nodes by which it groups the rows


@functools.cache
def takes_input(op_type: str, name: str, opset: int) -> bool:
    return any(formal.name == name for formal in onnx.defs.get_schema(op_type, opset).inputs)


def typed(value: ir.Value, dtype: ir.DataType | None, shape: Dims | None) -> ir.Value:
    value.type = None if dtype is None else ir.TensorType(dtype)
    value.shape = None if shape is None else ir.Shape(shape)
    return value


class Builder:
    """The nodes, inputs and outputs of one graph or subgraph, as far as they are emitted."""

    def __init__(self, opsets: Mapping[str, int], parent: Builder | None = None) -> None:
        self.opsets, self.opset = opsets, opsets[""]
        self.drafts: list[Draft] = []
        self.inputs: list[ir.Value] = []
        self.outputs: list[ir.Value] = []
        self.checks: list[ir.Value] = []  # computed although nothing reads them
        self._pool: dict[tuple[Any, ...], ir.Value] = parent._pool if parent else {}
        self._batch: ir.Value | None = parent._batch if parent else None

    @property
    def batch(self) -> ir.Value:
        """The number of rows, as an int64 tensor of shape [1]."""
        if self._batch is None:
            raise Decline("the batch size is not available in this graph")
        return self._batch

    @batch.setter
    def batch(self, value: ir.Value) -> None:
        self._batch = value

    def one_if_empty(self) -> ir.Value:
        """1 for a batch of no rows and 0 for any other, to keep a 0 out of size arithmetic."""
        return self.cast(self.op("Equal", self.batch, [0]), ir.DataType.INT64)

    def subgraph(self) -> Builder:
        return Builder(self.opsets, self)

    def input(self, dtype: ir.DataType | None, shape: Dims | None) -> ir.Value:
        self.inputs.append(typed(ir.Value(), dtype, shape))
        return self.inputs[-1]

    def output(self, value: ir.Value, dtype: ir.DataType | None, shape: Dims | None) -> None:
        # A subgraph may not return an outer value, or one value twice. The runtime drops the copy.
        self.outputs.append(typed(self.op("Identity", value), dtype, shape))

    def non_tensor_output(self, value: ir.Value, type_: ir.TypeProtocol | None) -> None:
        """Return a sequence or an optional. Identity takes those only from opset 14 and 16 on."""
        own = value in self.inputs or any(value in draft.outputs for draft in self.drafts)
        if not own or value in self.outputs:
            value = self.op("Identity", value)
        value.type = type_
        self.outputs.append(value)

    def zero(self, dtype: ir.DataType) -> ir.Value:
        return self.constant("" if dtype == ir.DataType.STRING else 0, dtype)

    def constant(self, content: Any, dtype: ir.DataType | None = None) -> ir.Value:
        if dtype is not None:
            array = np.asarray(content, dtype.numpy())
        else:
            array = content if isinstance(content, np.ndarray) else np.asarray(content, np.int64)
        if array.dtype.kind in "OS":
            return ir.Value(const_value=ir.StringTensor(array.astype(np.bytes_)))
        if array.nbytes > _POOLED_BYTES:
            return ir.Value(const_value=ir.tensor(array))
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._pool:
            self._pool[key] = ir.Value(const_value=ir.Tensor(array))
        return self._pool[key]

    def node(
        self,
        op_type: str,
        inputs: Sequence[Operand],
        attributes: Mapping[str, Any],
        outputs: int = 1,
        domain: str = "",
    ) -> Draft:
        values = [v if v is None or isinstance(v, ir.Value) else self.constant(v) for v in inputs]
        kept = {name: value for name, value in attributes.items() if value is not None}
        results = [ir.Value() for _ in range(outputs)]
        self.drafts.append(Draft(op_type, domain, values, results, kept))
        return self.drafts[-1]

    def op(self, op_type: str, *inputs: Operand, **attributes: Any) -> ir.Value:
        self.require(op_type)
        return self.node(op_type, inputs, attributes).outputs[0]

    def require(self, op_type: str) -> None:
        # onnxruntime adds a few operators of its own to the standard domain, at every opset.
        if not onnx.defs.has(op_type, self.opset, "") and onnx.defs.has(op_type):
            raise Decline(f"batching it needs {op_type}, which opset {self.opset} lacks")

    def with_axes(
        self, op_type: str, x: ir.Value, axes: Sequence[int], **attributes: Any
    ) -> ir.Value:
        """Emit Squeeze, Unsqueeze or a reduction, with `axes` as the opset takes them."""
        if takes_input(op_type, "axes", self.opset):
            return self.op(op_type, x, axes, **attributes)
        return self.op(op_type, x, axes=list(axes), **attributes)

    def squeeze(self, x: ir.Value, *axes: int) -> ir.Value:
        return self.with_axes("Squeeze", x, axes) if axes else x

    def unsqueeze(self, x: ir.Value, *axes: int) -> ir.Value:
        return self.with_axes("Unsqueeze", x, axes) if axes else x

    def slice(self, x: Operand, axis: int, start: int, end: int = END) -> ir.Value:
        if self.opset < 10:
            return self.op("Slice", x, starts=[start], ends=[end], axes=[axis])
        return self.op("Slice", x, [start], [end], [axis])

    def concat(self, *parts: Operand, axis: int = 0) -> ir.Value:
        """Join the parts. An empty list among them is left out."""
        kept = (part for part in parts if not isinstance(part, Sequence) or part)
        return self.op("Concat", *kept, axis=axis)

    def cast(self, x: ir.Value, dtype: ir.DataType) -> ir.Value:
        return self.op("Cast", x, to=int(dtype))

    def sizes(self, x: Operand, start: int, end: int = END) -> ir.Value:
        return self.slice(self.op("Shape", x), 0, start, end)

    def reshape(self, x: ir.Value, *parts: Operand) -> ir.Value:
        """Reshape to sizes that are computed. Where the opset allows, one of them may be 0."""
        return self.op("Reshape", x, self.concat(*parts), allowzero=1 if self.opset >= 14 else None)

    def assert_axis_size(self, x: ir.Value, axis: int, size: int) -> ir.Value:
        """Return `x` unchanged, and make the run fail unless `axis` has this size."""
        if takes_input("Split", "split", self.opset):
            return self.op("Split", x, [size], axis=axis)
        return self.op("Split", x, split=[size], axis=axis)

    def zero_unless(self, faults: ir.Value, message: str) -> ir.Value:
        """An int64 0 to add to what needs guarding. If any of `faults` is true, the run fails.

        Reshape fails on every provider, which an index that is out of range does not. It has to
        change the rank, or OpenVINO removes it.
        """
        count = self.op("ReduceSum", self.cast(faults, ir.DataType.FLOAT), keepdims=0)
        shape = self.op("Add", self.cast(count, ir.DataType.INT64), [1, 1])
        check = self.node("Reshape", [[0], shape], {})
        check.name = CHECK + message
        return self.op("ReduceSum", check.outputs[0], keepdims=0)

    def largest(self, sizes: ir.Value) -> ir.Value:
        """The maximum along the first axis. Older runtimes have no ReduceMax for int64."""
        found = self.with_axes("ReduceMax", self.cast(sizes, ir.DataType.DOUBLE), [0], keepdims=0)
        return self.cast(found, ir.DataType.INT64)

    def move_axis(self, x: ir.Value, rank: int, source: int, target: int) -> ir.Value:
        if source == target:
            return x
        order = [axis for axis in range(rank) if axis != source]
        order.insert(target, source)
        return self.op("Transpose", x, perm=order)

    def arange(self, count: ir.Value | int) -> ir.Value:
        """The numbers 0 to `count` - 1. `count` is a number or a tensor of shape [1]."""
        if isinstance(count, int) and (count <= 1024 or self.opset < 9):
            return self.constant(np.arange(count, dtype=np.int64))
        size = self.constant([count]) if isinstance(count, int) else count
        if self.opset >= 11:
            return self.op("Range", 0, self.squeeze(size, 0), 1)
        ones = self.op("ConstantOfShape", size, value=ir.tensor(np.ones(1, np.float32)))
        return self.squeeze(self.op("NonZero", ones), 0)

    def row_numbers(self, rank: int) -> ir.Value:
        """The index of each row, shaped to broadcast against stacked rows of this rank."""
        return self.unsqueeze(self.arange(self.batch), *range(1, rank + 1))

    def places_in(self, order: ir.Value) -> ir.Value:
        """Where each row is in `order`, which lists the numbers of all rows."""
        scatter = "ScatterElements" if self.opset >= 11 else "Scatter"
        return self.op(scatter, order, order, self.arange(self.batch))

    def checked_index(self, index: ir.Value, size: ir.Value | int, wraps: bool = True) -> ir.Value:
        """Make an index non-negative, and make the run fail if it is out of range.

        An offset added to an unchecked index could reach into another row without an error.
        Only if the operator `wraps` does a negative index count from the end.
        """
        # onnxruntime compares a flat list ten times as fast as one whose last axis has the size 1.
        flat = self.cast(self.op("Reshape", index, [-1]), ir.DataType.INT64)
        lowest = 0 if not wraps else -size if isinstance(size, int) else self.op("Sub", 0, size)
        # An index in range is below the size and not below the lowest. For others the two agree.
        faults = self.op("Equal", self.op("Less", flat, size), self.op("Less", flat, lowest))
        zero = self.zero_unless(faults, "An index is out of range.")
        return self.op("Gather", self.op("Add", self.arange(size), zero), index)

    def open_loop(self) -> tuple[Builder, ir.Value]:
        """Start a `Loop`. Returns its body and the iteration number."""
        body = self.subgraph()
        row = body.input(ir.DataType.INT64, ())
        for _ in range(2):  # the condition, and a flag: before opset 11 a loop must carry something
            body.output(body.input(ir.DataType.BOOL, ()), ir.DataType.BOOL, ())
        return body, row

    def collect(self, body: Builder, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        """Carry a sequence that gains `value` in each iteration. Returns its initial value."""
        items = body.input(None, None)
        body.outputs.append(body.op("SequenceInsert", items, value))
        items.type = body.outputs[-1].type = ir.SequenceType(ir.TensorType(dtype))
        return self.op("SequenceEmpty", dtype=int(dtype))

    def close_loop(
        self, body: Builder, carried: Sequence[ir.Value] = (), count: ir.Value | None = None
    ) -> Draft:
        """Emit a `Loop` that runs `count` times, or by default once for each row.

        Its outputs are the flag of `open_loop`, the carried values and the stacked results.
        """
        true = self.constant(True, ir.DataType.BOOL)
        inputs = [self.squeeze(self.batch if count is None else count, 0), true, true, *carried]
        return self.node("Loop", inputs, {"body": body}, len(body.outputs) - 1)
