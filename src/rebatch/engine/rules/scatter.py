"""Operators that write at indices."""

from __future__ import annotations

import math

import numpy as np

from rebatch.engine.call import Call
from rebatch.engine.driver import Context
from rebatch.engine.registry import rule
from rebatch.engine.rules.common import batch_beside_axis, merge_into_sample_axis, reshape
from rebatch.engine.rules.gather import with_row_numbers
from rebatch.engine.values import STACKED, Batched, Value
from rebatch.graph.shapes import fully_fixed


@rule("ScatterElements", "Scatter")
def scatter_elements(context: Context, call: Call) -> list[Batched]:
    return batch_beside_axis(context, call, call.attribute("axis", 0), [0, 1, 2])


@rule("ScatterND")
def scatter_nd(context: Context, call: Call) -> Value:
    if (box := _assigned_slices(call)) is not None:
        lengths = [len(span) for span in box]
        updates = reshape(context, call[2], [*lengths, *call[0].fixed[len(box) :]])
        return _assign(context, call[0], updates, box, 0)
    builder, x, indices = context.builder, call[0], call[1]
    written, places = context.view(call[2], STACKED), with_row_numbers(context, indices)
    if not (x.shape and x.shape[0] == 1 and indices.shape and indices.shape[-1]):
        return call.result(call.emit([context.view(x, STACKED), places, written])[0], STACKED)
    # The row's number replaces the index on the unit axis. A Reshape back would copy a whole cache.
    spans = (0, 1), (1, 2), (2,)
    rows, unit, rest = (builder.slice(places, indices.rank, *span) for span in spans)
    rows = builder.op("Add", rows, builder.checked_index(unit, 1))
    places = builder.concat(rows, rest, axis=indices.rank)
    return call.result(call.emit([context.view(x, 0), places, written])[0], 0)


def _assigned_slices(call: Call) -> list[range] | None:
    """The slices that were assigned to, if this is a traced `x[a:b, c:d] = y`."""
    indices, shape = call[1].constant, fully_fixed(call[0].shape)
    if indices is None or not indices.size or shape is None or not math.prod(shape):
        return None
    if call.attribute("reduction", "none") != "none":
        return None
    depth = indices.shape[-1]
    tuples = indices.reshape(-1, depth)
    tuples = np.where(tuples < 0, tuples + shape[:depth], tuples)
    first, last = tuples[0], tuples[-1]
    lengths = last - first + 1
    if (first < 0).any() or (last >= shape[:depth]).any() or (lengths < 1).any():
        return None
    if lengths.prod() != len(tuples):
        return None
    in_order = np.indices(lengths).reshape(depth, -1).T + first
    spans = [range(int(a), int(b) + 1) for a, b in zip(first, last, strict=True)]
    return spans if np.array_equal(in_order, tuples) else None


def _assign(context: Context, x: Value, updates: Value, box: list[range], axis: int) -> Value:
    """Assign by Slice and Concat. They copy blocks, while ScatterND reads each element's index."""
    if axis == len(box):
        return updates
    span, size = box[axis], x.fixed[axis]

    def cut(start: int, end: int) -> Value:
        return context.apply("Slice", x, [start], [end], [axis])

    parts = [_assign(context, cut(span.start, span.stop), updates, box, axis + 1)]
    if span.start:
        parts.insert(0, cut(0, span.start))
    if span.stop < size:
        parts.append(cut(span.stop, size))
    return context.apply("Concat", *parts, axis=axis)


@rule("TensorScatter")
def tensor_scatter(context: Context, call: Call) -> list[Batched]:
    return merge_into_sample_axis(context, call, 0, 1, 2)
