"""Move the batch between layouts, with as few Reshapes and Transposes as possible."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

import numpy as np
import onnx_ir as ir

from rebatch.engine.builder import Builder
from rebatch.engine.decline import Decline
from rebatch.engine.values import SHARED, STACKED, Batched, Layout, Placement, Shared, Value
from rebatch.graph.shapes import Dims, fully_fixed

# Before this opset a 0 in a Reshape's target copies the input's size at that place. An open size
# may be 0, as that of an empty cache is, so such a Reshape has to keep the rank.
_ALLOWS_ZERO = 14


def view(builder: Builder, x: Value, layout: Placement) -> ir.Value:
    """The tensor that holds all rows of `x`. In a layout, a shared value is repeated for each."""
    if isinstance(x, Shared):
        return x.value if layout == SHARED else _repeated(builder, x, layout)
    assert isinstance(x, Batched) and layout != SHARED
    if x.compute:
        x.compute()
    if layout not in x.views:
        x.views[layout] = _make_view(x, layout)
    return x.views[layout]


def view_shape(shape: Dims | None, layout: Placement) -> Dims | None:
    if shape is None or layout == SHARED:
        return shape
    return (None, *shape) if layout is STACKED else (*shape[:layout], None, *shape[layout + 1 :])


def default_layout(shape: Dims | None) -> Layout:
    return 0 if shape and shape[0] == 1 else STACKED


def common_layout(operands: Sequence[Value], used_axes: Collection[int]) -> Layout:
    """A layout for operands of equal rank that keeps the batch off `used_axes`."""
    layouts = {x.layout for x in operands if isinstance(x, Batched)}
    # Of several layouts, later operators are most likely to need the outermost.
    merged = [layout for layout in layouts if layout is not STACKED]
    batch_axis = STACKED if STACKED in layouts else min(merged, default=STACKED)
    if batch_axis is STACKED or any(x.shape is None for x in operands):
        return STACKED
    if batch_axis in {operands[0].axis(axis) for axis in used_axes}:
        return STACKED
    sizes = {x.dims[batch_axis] for x in operands}
    return batch_axis if len(operands) == 1 or (len(sizes) == 1 and None not in sizes) else STACKED


def reshaped(x: Batched, shape: tuple[int, ...], axis: int | None = None) -> Batched:
    """The same rows in another fixed shape. No node is made until a view is asked for.

    `axis` is the result's batch axis, if the caller knows it.
    """
    if x.compute:
        x.compute()
    if axis is None and shape == x.shape:
        return x
    batch_axis = _layout_after_reshape(x, shape) if axis is None else axis
    return Batched(shape, x.dtype, x.scope, batch_axis, reshape_of=x.reshape_of or x)


def _layout_after_reshape(x: Batched, shape: tuple[int, ...]) -> Layout:
    """The layout of a new shape that leaves the elements where they are, if there is one."""
    before = _elements_before_batch(x.fixed, x.layout)
    places = [k for k in range(len(shape)) if math.prod(shape[:k]) == before]
    if units := [k for k in places if shape[k] == 1]:
        return x.layout if x.layout in units else units[0]
    if x.layout is STACKED or not places or places[0] == len(shape) - 1:
        return default_layout(shape)
    return places[0]


def unsqueezed(builder: Builder, x: Value, axes: Sequence[int]) -> Value:
    """`x` with unit axes at these places of the result."""
    if not axes:
        return x
    shape = list(x.dims)
    batch_axis = x.layout if isinstance(x, Batched) else STACKED
    for axis in sorted(axes):
        shape.insert(axis, 1)
        if batch_axis is not STACKED and axis <= batch_axis:
            batch_axis += 1
    if isinstance(x, Shared):
        return Shared(tuple(shape), x.dtype, builder.unsqueeze(x.value, *axes))
    assert isinstance(x, Batched)
    if (fixed := fully_fixed(tuple(shape))) is not None:
        on_unit_axis = batch_axis is not STACKED and fixed[batch_axis] == 1
        return reshaped(x, fixed, batch_axis if on_unit_axis else None)
    moved = [axis + (batch_axis is STACKED) for axis in axes]
    value = builder.unsqueeze(view(builder, x, x.layout), *moved)
    return Batched(tuple(shape), x.dtype, builder, batch_axis, {batch_axis: value})


def with_rank(builder: Builder, x: Value, rank: int) -> Value:
    """`x` with the leading unit axes that broadcasting would give it."""
    return unsqueezed(builder, x, range(rank - x.rank))


def take_rows(builder: Builder, x: Batched, layout: Layout, numbers: ir.Value) -> ir.Value:
    """Some rows of `x`, picked in `builder`, from a view that has the batch first."""
    whole = view(builder, x, layout)
    if x.dtype != ir.DataType.STRING:
        return builder.op("Gather", whole, numbers)
    # Of a block of strings, onnxruntime's Gather copies only the first, so each is picked alone.
    outer = x.scope
    flat = outer.op("Reshape", whole, [-1])
    places = outer.reshape(outer.arange(outer.op("Shape", flat)), outer.op("Shape", whole))
    return builder.op("Gather", flat, builder.op("Gather", places, numbers))


def _elements_before_batch(shape: tuple[int, ...], layout: Layout) -> int:
    """How many elements of a row come before the batch in memory order."""
    return 1 if layout is STACKED else math.prod(shape[:layout])


def _reshape_target(shape: tuple[int, ...], layout: Layout) -> list[int]:
    return [-1 if size is None else size for size in view_shape(shape, layout) or ()]


def _make_view(x: Batched, layout: Layout) -> ir.Value:
    builder = x.scope
    shape = fully_fixed(x.shape)
    if shape is not None and 0 in shape:  # Reshape can neither infer a size nor take a 0 here
        empty = builder.constant(np.zeros(shape), x.type)
        return _repeated(builder, Shared(shape, x.dtype, empty), layout)
    if shape is not None and (same := _same_memory_order(x, shape, layout)) is not None:
        return same
    if layout is not STACKED:
        return _merge(builder, view(builder, x, STACKED), x.shape, layout)
    if not x.views and x.reshape_of is not None and shape is not None:
        source = view(builder, x.reshape_of, STACKED)
        return builder.op("Reshape", source, _reshape_target(shape, STACKED))
    if not x.views:
        raise Decline("it passes on a sequence or a ragged value")
    source_layout, value = next(iter(x.views.items()))
    assert source_layout is not STACKED
    return _split(builder, value, x.shape, source_layout)


def _same_memory_order(x: Batched, shape: tuple[int, ...], layout: Layout) -> ir.Value | None:
    """The view, if an existing one equals it or differs from it by a single Reshape."""
    found = [
        (source.fixed, source_layout, value)
        for source in (x.reshape_of, x)
        if source is not None
        for source_layout, value in source.views.items()
        if _elements_before_batch(source.fixed, source_layout)
        == _elements_before_batch(shape, layout)
    ]
    target = _reshape_target(shape, layout)
    for source_shape, source_layout, value in found:
        # The open size is then the same too.
        if _reshape_target(source_shape, source_layout) == target:
            return value
    return x.scope.op("Reshape", found[0][2], target) if found else None


def _merge(builder: Builder, stacked: ir.Value, shape: Dims | None, axis: int) -> ir.Value:
    """[B, *S] -> [..., B * S[axis], ...]"""
    if shape is None and axis:
        raise Decline("the rank of an operand is not known")
    if shape is not None and shape[axis] == 1:
        return builder.move_axis(builder.squeeze(stacked, axis + 1), len(shape), 0, axis)
    moved = builder.move_axis(stacked, len(shape or ()) + 1, 0, axis)
    if (fixed := fully_fixed(shape)) is not None and 0 not in fixed:
        return builder.op("Reshape", moved, _reshape_target(fixed, axis))
    merged = builder.op("Mul", builder.batch, builder.sizes(moved, axis + 1, axis + 2))
    before, after = builder.sizes(moved, 0, axis), builder.sizes(moved, axis + 2)
    if builder.opset >= _ALLOWS_ZERO:
        return builder.reshape(moved, before, merged, after)
    merged = builder.op("Sub", merged, builder.one_if_empty())  # Reshape infers the 0 from -1
    return builder.squeeze(builder.reshape(moved, before, [1], merged, after), axis)


def _split(builder: Builder, merged: ir.Value, shape: Dims | None, axis: int) -> ir.Value:
    """[..., B * S[axis], ...] -> [B, *S]"""
    if shape is None and axis:
        raise Decline("the rank of an operand is not known")
    if shape is not None and shape[axis] == 1:
        return builder.unsqueeze(builder.move_axis(merged, len(shape), axis, 0), axis + 1)
    if (fixed := fully_fixed(shape)) is not None:
        split = builder.op("Reshape", merged, [*fixed[:axis], -1, *fixed[axis:]])
    else:
        rows, own = builder.batch, _size_in_row(builder, merged, shape, axis)
        before, after = builder.sizes(merged, 0, axis), builder.sizes(merged, axis + 1)
        if builder.opset < _ALLOWS_ZERO:
            merged = builder.unsqueeze(merged, axis)
            rows = builder.op("Sub", rows, builder.one_if_empty())  # Reshape infers the 0 from -1
        split = builder.reshape(merged, before, rows, own, after)
    return builder.move_axis(split, len(shape or ()) + 1, axis, 0)


def _size_in_row(builder: Builder, merged: ir.Value, shape: Dims | None, axis: int) -> ir.Value:
    """One row's part of a merged axis. An empty batch hides an open one, which then counts as 1."""
    if shape is not None and shape[axis] is not None:
        return builder.constant([shape[axis]])
    empty, whole = builder.one_if_empty(), builder.sizes(merged, axis, axis + 1)
    return builder.op("Div", *(builder.op("Add", size, empty) for size in (whole, builder.batch)))


def _repeated(builder: Builder, x: Shared, layout: Layout) -> ir.Value:
    if x.shape is None:
        single = builder.unsqueeze(x.value, 0)
        shape = builder.concat(builder.batch, builder.op("Shape", x.value))
        stacked = builder.op("Expand", single, shape)
        return stacked if layout is STACKED else _merge(builder, stacked, None, layout)
    value, axis = (builder.unsqueeze(x.value, 0), 0) if layout is STACKED else (x.value, layout)
    after = x.rank - axis - (layout is not STACKED)
    counts = builder.concat([1] * axis, builder.batch, [1] * after)
    # Tile is the only choice for a size above 1. Expand has kernels for more types.
    grows_unit_axis = layout is STACKED or x.dims[axis] == 1
    return builder.op("Expand" if grows_unit_axis and builder.opset >= 8 else "Tile", value, counts)
