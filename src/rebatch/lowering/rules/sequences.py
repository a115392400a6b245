"""Sequences of tensors, which are Python lists that are never changed in place."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from rebatch.lowering import tensors
from rebatch.lowering.call import Call, Code, Unsupported
from rebatch.lowering.registry import Sizes, lowering, planned


@lowering("SequenceConstruct", "SequenceEmpty", types=tensors.TYPES)
def construct(*items: Tensor, dtype: int = 1) -> list[Tensor]:
    return list(items)


@lowering("SequenceAt", types=tensors.TYPES)
def item_at(sequence: list[Tensor], position: int) -> Tensor:
    return sequence[_place(position, len(sequence), len(sequence) - 1)]


@lowering("SequenceInsert", types=tensors.TYPES)
def insert(sequence: list[Tensor], item: Tensor, position: int | None = None) -> list[Tensor]:
    place = len(sequence) if position is None else _place(position, len(sequence), len(sequence))
    return [*sequence[:place], item, *sequence[place:]]


@lowering("SequenceErase", types=tensors.TYPES)
def erase(sequence: list[Tensor], position: int = -1) -> list[Tensor]:
    place = _place(position, len(sequence), len(sequence) - 1)
    return [*sequence[:place], *sequence[place + 1 :]]


def _place(position: Any, length: int, last: int) -> int:
    tensors.refuse_traced(position, "a position in a sequence")
    if not -length <= position <= last:
        raise IndexError(f"The position {position} is outside a sequence of {length} tensors.")
    return position + length if position < 0 else position


@lowering("ConcatFromSequence", types=tensors.TYPES)
def join(sequence: list[Tensor], *, axis: int, new_axis: int = 0) -> Tensor:
    return torch.stack(sequence, axis) if new_axis else torch.cat(sequence, axis)


@planned("SplitToSequence", types=tensors.TYPES)
def plan_split(call: Call) -> Code:
    """A scalar is the size of every part, and a vector has a size for each."""
    axis, keeps = call.attribute("axis", 0), call.attribute("keepdims", 1)
    if call.value(1) is None:
        return call.invoke(split, call.tensor(0), 1 if keeps else None, axis)
    # onnxruntime heeds `keepdims` beside a scalar, although ONNX says to ignore it.
    if (dims := call.dims(1)) is None or not (dims or keeps):
        raise Unsupported
    return call.invoke(split, call.tensor(0), call.sizes(1) if dims else call.number(1), axis)


def split(x: Tensor, sizes: Sizes | int | None, axis: int) -> list[Tensor]:
    if isinstance(sizes, list):
        return list(x.split_with_sizes(sizes, axis))
    if sizes is None or (tensors.is_empty(x) and x.shape[axis] == 0):
        return list(x.unbind(axis))  # `split` would make one part of an empty axis
    return list(x.split(sizes, axis))
