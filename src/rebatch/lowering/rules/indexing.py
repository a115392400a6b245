"""Operators that read or write the elements at given places."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from rebatch.lowering.call import Call, Code
from rebatch.lowering.registry import Fixed, Number, invoke_with_operands, lowering, planned

_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}
_COUNTS = "has a result whose size depends on the data"


def _from_start(indices: Tensor, size: int) -> Tensor:
    """An index that is out of range stays so, which it would not with a remainder."""
    return torch.where(indices < 0, indices + size, indices)


def _may_be_negative(call: Call) -> bool:
    indices = call.constant(1)
    return indices is None or bool((indices < 0).any())


def _has_known_reduction(call: Call) -> bool:
    return call.attribute("reduction", "none") in ("none", *_REDUCTIONS)


@planned("Gather")
def plan_gather(call: Call) -> Code:
    index = call.constant(1)
    if index is not None and not index.ndim:
        return call.invoke(torch.select, call.tensor(0), call.attribute("axis", 0), int(index))
    return invoke_with_operands(call, gather, wraps=_may_be_negative(call))


def gather(x: Tensor, indices: Tensor, *, wraps: bool, axis: int = 0) -> Tensor:
    indices = _from_start(indices, x.shape[axis]) if wraps else indices
    if indices.dim() == 1:
        return x.index_select(axis, indices)
    axis %= x.dim()
    shape = [*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]]
    return x.index_select(axis, indices.reshape(-1)).reshape(shape)


@planned("GatherElements")
def plan_gather_elements(call: Call) -> Code:
    return invoke_with_operands(call, gather_elements, wraps=_may_be_negative(call))


def gather_elements(x: Tensor, indices: Tensor, *, wraps: bool, axis: int = 0) -> Tensor:
    return x.gather(axis, (_from_start(indices, x.shape[axis]) if wraps else indices).long())


@lowering("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    if indices.dim() == 1:  # torch would read an index of rank 0 back to the host
        return gather_nd(x, indices.unsqueeze(0)).squeeze(0)
    rows = [
        torch.arange(x.shape[k], device=x.device).reshape(-1, *[1] * (indices.dim() - 2 - k))
        for k in range(batch_dims)
    ]
    return x[(*rows, *indices.unbind(-1))]


@lowering("Scatter", "ScatterElements", when=_has_known_reduction)
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    indices = _from_start(indices, x.shape[axis]).long()
    if reduction == "none":
        return x.scatter(axis, indices, updates)
    return x.scatter_reduce(axis, indices, updates, _REDUCTIONS[reduction])


@lowering("ScatterND", when=_has_known_reduction)
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    if indices.dim() == 1:
        indices, updates = indices.unsqueeze(0), updates.unsqueeze(0)
    places = indices.unbind(-1)
    if reduction in ("none", "add"):
        return x.index_put(places, updates, reduction == "add")
    # The indexed axes become one. Looking their places up checks each index against its own axis.
    flat, updates = x.flatten(0, len(places) - 1), updates.flatten(0, indices.dim() - 2)
    numbers = torch.arange(flat.shape[0], device=x.device).reshape(x.shape[: len(places)])
    rows = numbers[places].reshape(-1, *[1] * (flat.dim() - 1)).expand_as(updates)
    return flat.scatter_reduce(0, rows, updates, _REDUCTIONS[reduction]).reshape_as(x)


@lowering("TensorScatter")
def write_cache(
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Tensor:
    axis %= cache.dim()
    places = torch.arange(update.shape[axis], device=cache.device)
    places = places.reshape(-1, *[1] * (cache.dim() - 1 - axis))
    if starts is not None:
        places = places + starts.reshape(-1, *[1] * (cache.dim() - 1))
    if mode == "circular":
        places = places % cache.shape[axis]
    return cache.scatter(axis, places.expand_as(update), update)


@lowering("OneHot")
def one_hot(indices: Tensor, depth: Number, values: Fixed, *, axis: int = -1) -> Tensor:
    """An index out of range is no error here. It matches no class."""
    count: Any = int(depth) if isinstance(depth, float) else depth
    classes = torch.arange(count, device=indices.device)
    is_hot = _from_start(indices.long(), count).unsqueeze(-1) == classes
    return torch.where(is_hot, values[1], values[0]).movedim(-1, axis)


@lowering("NonZero", waits=_COUNTS)
def non_zero(x: Tensor) -> Tensor:
    """onnxruntime treats a scalar as a vector of one element."""
    return torch.atleast_1d(x).nonzero().t()


@lowering("Compress", waits=_COUNTS)
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    x, axis = (x.reshape(-1), 0) if axis is None else (x, axis)
    return x.index_select(axis, condition[: x.shape[axis]].nonzero().squeeze(1))


@lowering("Unique", waits=_COUNTS)
def unique(x: Tensor, *, axis: int | None = None, sorted: int = 1) -> tuple[Tensor, ...]:
    x, axis = (x.reshape(-1), 0) if axis is None else (x, axis)
    along = None if x.dim() == 1 else axis  # torch is far slower when it is given an axis
    _, groups, counts = x.detach().unique(return_inverse=True, return_counts=True, dim=along)
    places = torch.arange(x.shape[axis], device=x.device)
    firsts = torch.zeros_like(counts).scatter_reduce(0, groups, places, "amin", include_self=False)
    if not sorted:
        firsts, order = firsts.sort()
        groups, counts = order.argsort()[groups], counts[order]
    return x.index_select(axis, firsts), firsts, groups, counts
