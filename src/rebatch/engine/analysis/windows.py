"""Sizes that stay fixed although their bounds move, as in `x[t : t + 4]`."""

from __future__ import annotations

import collections
import math
from collections.abc import Hashable, Mapping

import onnx_ir as ir

from rebatch import graphs
from rebatch.graphs import Dims, attribute

Form = collections.Counter[Hashable]  # a sum of unknowns with factors; the key 1 holds the constant
_SAME_ELEMENTS = {"Unsqueeze", "Squeeze", "Reshape", "Identity"}
_INTEGERS = (ir.DataType.INT32, ir.DataType.INT64)
_KEEPS_SIZES = {
    *("Identity", "Cast", "Transpose", "Unsqueeze", "Squeeze", "Flatten", "Concat", "Reshape"),
    *("Add", "Sub", "Mul", "Div", "Neg", "Abs", "Relu", "Tanh", "Sigmoid", "Clip", "Exp"),
    *("MatMul", "Gemm"),
}
_MAX_DEPTH = 12


def moving_sizes(node: ir.Node, declared: Mapping[ir.Value, Dims]) -> dict[int, int]:
    """Output sizes of a Slice or Pad whose bounds are computed, by axis."""
    shape = graphs.dims(node.inputs[0]) if node.inputs else None
    if node.op_type not in ("Slice", "Pad") or len(node.inputs) < 2 or not shape:
        return {}
    if all(graphs.constant(v) is not None for v in node.inputs[1 : 2 + (node.op_type == "Slice")]):
        return {}
    promised = graphs.static(declared.get(node.outputs[0]))
    if promised is not None and len(promised) == len(shape):
        return dict(enumerate(promised))
    return _padded(node, shape) if node.op_type == "Pad" else _sliced(node, shape, declared)


def _padded(node: ir.Node, shape: Dims) -> dict[int, int]:
    pads, axes = _forms(node.inputs[1]), graphs.integers(node, "axes", 3)
    if pads is None or axes is None:
        return {}
    axes = [axis % len(shape) for axis in axes] or list(range(len(shape)))
    found = {}
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        size, added = shape[axis], _number(_sum(before, after, 1))
        if size is not None and added is not None:
            found[axis] = size + added
    return found


def _sliced(node: ir.Node, shape: Dims, declared: Mapping[ir.Value, Dims]) -> dict[int, int]:
    starts, ends = _forms(node.inputs[1]), _forms(node.inputs[2])
    axes, steps = graphs.integers(node, "axes", 3), graphs.integers(node, "steps", 4)
    if starts is None or ends is None or axes is None or steps is None:
        return {}
    found = {}
    for k, (start, end) in enumerate(zip(starts, ends, strict=False)):
        axis, step = (axes[k] if axes else k) % len(shape), steps[k] if steps else 1
        size, first, last = shape[axis], _number(start), _number(end)
        length = _number(_sum(end, start, -1))
        if size is None or step < 1:
            continue
        if first is not None and last is not None:
            found[axis] = len(range(size)[first:last:step])
        elif length is not None and 0 < length <= size and _needs_full_window(node, declared):
            found[axis] = -(-length // step)
    return found


def _needs_full_window(node: ir.Node, outputs: Mapping[ir.Value, Dims]) -> bool:
    """Slice cuts a window short at the tensor's end, so its length is fixed only if a short one
    has no batched result anyway: it fails a Reshape or a layer, or makes an output ragged."""
    frontier = [node.outputs[0]]
    for _ in range(_MAX_DEPTH):
        users = {use.node for value in frontier for use in value.uses()}
        if any(value in outputs for value in frontier) or any(map(_fixes_sizes, users)):
            return True
        frontier = [user.outputs[0] for user in users if user.op_type in _KEEPS_SIZES]
    return False


def _fixes_sizes(node: ir.Node) -> bool:
    target = graphs.constant(node.inputs[1]) if node.op_type == "Reshape" else None
    return target is not None and bool((target > 0).all())


def _forms(value: ir.Value | None, depth: int = 0) -> list[Form] | None:
    """Each element of a short integer tensor as a sum of unknowns."""
    shape = graphs.static(graphs.dims(value))
    if value is None or shape is None or math.prod(shape) > 16:
        return None
    if (known := graphs.constant(value)) is not None:
        return [Form({1: int(item)}) for item in known.ravel()]
    node = value.producer()
    derived = _derived(node, depth + 1) if node and depth < _MAX_DEPTH else None
    if derived is not None and len(derived) == math.prod(shape):
        return derived
    return [Form({(value, k): 1}) for k in range(math.prod(shape))]


def _derived(node: ir.Node, depth: int) -> list[Form] | None:
    first = node.inputs[0] if node.inputs else None
    if first is None or first.dtype not in _INTEGERS:
        return None
    if node.op_type in _SAME_ELEMENTS or (
        node.op_type == "Cast" and attribute(node, "to") in _INTEGERS
    ):
        return _forms(first, depth)
    if node.op_type not in ("Concat", "Add", "Sub", "Neg") or len(graphs.dims(first) or ()) > 2:
        return None
    parts = [part for value in node.inputs if (part := _forms(value, depth))]
    if len(parts) < len(node.inputs):
        return None
    if node.op_type == "Concat":
        return [f for part in parts for f in part] if len(graphs.dims(first) or ()) == 1 else None
    left, right = parts if len(parts) == 2 else ([Form()], parts[0])
    count, sign = max(len(left), len(right)), 1 if node.op_type == "Add" else -1
    return [_sum(left[k % len(left)], right[k % len(right)], sign) for k in range(count)]


def _sum(left: Form, right: Form, sign: int) -> Form:
    return Form({key: left[key] + sign * right[key] for key in {*left, *right}})


def _number(form: Form) -> int | None:
    return None if any(factor for key, factor in form.items() if key != 1) else form[1]
