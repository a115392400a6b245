"""Operators that combine or rank the elements along some axes.

NaN counts as the extreme of a maximum or a minimum, as in torch. ONNX leaves that open, and
onnxruntime heeds a NaN or not according to its place.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from rebatch.lowering import tensors
from rebatch.lowering.call import Call
from rebatch.lowering.registry import Sizes, lowering
from rebatch.lowering.rules.shape import distinct_axes
from rebatch.lowering.tensors import widened


def _sum(x: Tensor, axes: Sizes, keep: bool) -> Tensor:
    return x.sum(axes, keep, dtype=x.dtype)  # torch would widen an integer


def _mean(x: Tensor, axes: Sizes, keep: bool) -> Tensor:
    if tensors.is_empty(x):  # onnxruntime gives 0, and torch NaN
        return _sum(x, axes, keep)
    return x.mean(axes, keep) if x.is_floating_point() else x.double().mean(axes, keep).to(x.dtype)


def _length(x: Tensor, axes: Sizes, keep: bool) -> Tensor:
    if x.is_floating_point():
        return torch.linalg.vector_norm(x, 2, axes, keep)
    return _length(x.double(), axes, keep).to(x.dtype)


def _product(x: Tensor, axes: Sizes, keep: bool) -> Tensor:
    for axis in reversed(axes):
        x = x.prod(axis, keep, dtype=x.dtype)
    return x


def _extreme(x: Tensor, axes: Sizes, keep: bool, is_max: bool) -> Tensor:
    if not tensors.is_empty(x):
        return x.amax(axes, keep) if is_max else x.amin(axes, keep)
    low, high = (-math.inf, math.inf) if x.is_floating_point() else (0, 1)
    if not x.is_floating_point() and x.dtype != torch.bool:
        low, high = torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max
    return torch.full_like(_sum(x, axes, keep), low if is_max else high)


_REDUCTIONS: dict[str, Callable[[Tensor, Sizes, bool], Tensor]] = {
    "ReduceSum": _sum,
    "ReduceMean": _mean,
    "ReduceProd": _product,
    "ReduceMax": lambda x, axes, keep: _extreme(x, axes, keep, is_max=True),
    "ReduceMin": lambda x, axes, keep: _extreme(x, axes, keep, is_max=False),
    "ReduceL1": lambda x, axes, keep: _sum(x.abs(), axes, keep),
    "ReduceL2": _length,
    "ReduceSumSquare": lambda x, axes, keep: _sum(x * x, axes, keep),
    # A sum can overflow in float16 although its logarithm is small.
    "ReduceLogSum": lambda x, axes, keep: widened(x).sum(axes, keep).log().to(x.dtype),
    "ReduceLogSumExp": lambda x, axes, keep: widened(x).logsumexp(axes, keep).to(x.dtype),
}


def _has_no_integer_logarithm(call: Call) -> bool:
    """onnxruntime rounds at steps of its own on the way to one."""
    dtype = call.node.outputs[0].dtype
    return "Log" not in call.node.op_type or dtype is None or dtype.is_floating_point()


@lowering(*_REDUCTIONS, when=_has_no_integer_logarithm)
def reduce(
    x: Tensor,
    axes: Sizes | None = None,
    *,
    operator: str,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    if not axes and (noop_with_empty_axes or not x.dim()):
        # Each element is reduced alone, so it is still squared or loses its sign.
        return _REDUCTIONS[operator](x.unsqueeze(-1), [-1], False)
    axes = distinct_axes(axes, x.dim()) if axes else list(range(x.dim()))
    return _REDUCTIONS[operator](x, axes, bool(keepdims))


@lowering("ArgMax", "ArgMin")
def place_of_extreme(
    x: Tensor, *, operator: str, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Tensor:
    find = torch.argmax if operator == "ArgMax" else torch.argmin
    if select_last_index:
        return x.shape[axis] - 1 - find(x.flip(axis), axis, bool(keepdims))
    return find(x, axis, bool(keepdims))


@lowering("TopK", when=lambda call: call.attribute("sorted", 1))
def top(
    x: Tensor, k: int, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Tensor, Tensor]:
    """Ties go to the lower index, which `torch.topk` does not promise.

    Without `sorted`, the order is one that only onnxruntime can give.
    """
    if largest and isinstance(k, int) and k == 1:  # `min` would not do, since NaN ranks highest
        values, places = x.max(axis, True)
        return values, places
    values, places = x.sort(dim=axis, descending=bool(largest), stable=True)
    return values.narrow(axis, 0, k), places.narrow(axis, 0, k)


@lowering("CumSum", "CumProd")
def accumulate(
    x: Tensor, axis: int, *, operator: str, exclusive: int = 0, reverse: int = 0
) -> Tensor:
    function, neutral = (torch.cumsum, 0) if operator == "CumSum" else (torch.cumprod, 1)
    axis = int(axis)
    x = x.flip(axis) if reverse else x
    if exclusive:  # subtracting `x` afterwards would spread a NaN
        widths = [0, 0] * ((-1 - axis) % x.dim()) + [1, 0]
        x = torch.constant_pad_nd(x, widths, neutral).narrow(axis, 0, x.shape[axis])
    x = function(x, axis, dtype=x.dtype)
    return x.flip(axis) if reverse else x


def _hardmax(x: Tensor, axis: int) -> Tensor:
    if tensors.is_empty(x):
        return x
    return torch.zeros_like(x).scatter(axis, x.argmax(axis, True), 1)


def _log_softmax(x: Tensor, axis: int) -> Tensor:
    """In torch 2.7, the kernel for 16-bit floats rounds its sum, and so loses a small result."""
    return torch.log_softmax(x, axis, torch.promote_types(x.dtype, torch.float32)).to(x.dtype)


_SOFTMAXES: dict[str, Callable[[Tensor, int], Tensor]] = {
    "Softmax": torch.softmax,
    "LogSoftmax": _log_softmax,
    "Hardmax": _hardmax,
}


@lowering(*_SOFTMAXES)
def softmax(x: Tensor, *, operator: str, opset: int, axis: int | None = None) -> Tensor:
    """Before opset 13, all axes from `axis` on count as one."""
    if axis is None:
        axis = 1 if opset < 13 else -1
    if opset >= 13 or axis in (-1, x.dim() - 1):
        return _SOFTMAXES[operator](x, axis)
    return _SOFTMAXES[operator](x.flatten(axis), -1).reshape_as(x)
