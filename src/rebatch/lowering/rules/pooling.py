"""Pools. torch's own take only even pads of at most half a window, so others are made first."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from rebatch.lowering import sizes, windows
from rebatch.lowering.call import Call
from rebatch.lowering.registry import Sizes, lowering
from rebatch.lowering.tensors import limits, widened

_MAXIMA = (F.max_pool1d, F.max_pool2d, F.max_pool3d)
_MEANS = (F.avg_pool1d, F.avg_pool2d, F.avg_pool3d)


def _is_in_torch(call: Call) -> bool:
    """onnxruntime goes its own way for SAME with dilations, and for a window beyond the pads."""
    kernel = call.attribute("kernel_shape")
    rank, spans = len(kernel), windows.spans(kernel, call.attribute("dilations", [1] * len(kernel)))
    if call.attribute("auto_pad", "").startswith("SAME"):
        return rank <= len(_MAXIMA) and spans == list(kernel)
    pads, dims = call.attribute("pads", [0, 0] * rank), (call.dims(0) or ())[2:]
    fits = (n is None or n + pads[k] + pads[rank + k] >= spans[k] for k, n in enumerate(dims))
    return rank <= len(_MAXIMA) and all(fits)


@lowering("MaxPool", when=_is_in_torch)
def max_pool(
    x: Tensor,
    *,
    kernel_shape: Sizes,
    outputs: int,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sizes | None = None,
    pads: Sizes | None = None,
    storage_order: int = 0,
    strides: Sizes | None = None,
) -> tuple[Tensor, ...]:
    rank = len(kernel_shape)
    strides, dilations, pool = strides or [1] * rank, dilations or [1] * rank, _MAXIMA[rank - 1]
    spans = windows.spans(kernel_shape, dilations)
    pads = _pads(x, spans, strides, pads, auto_pad)
    is_float = x.is_floating_point()
    if outputs == 1 and is_float and spans == kernel_shape and _suit_torch(pads, kernel_shape):
        y = pool(x, kernel_shape, strides, pads[:rank], ceil_mode=bool(ceil_mode))
        return (_floored(y, x),)
    pads = _reached(x, spans, strides, pads) if ceil_mode else pads
    wide = windows.padded(x if is_float else x.float(), pads, -math.inf)
    y, places = pool(wide, kernel_shape, strides, 0, dilations, return_indices=True)
    y = _floored(y, x).to(x.dtype)
    return (y,) if outputs == 1 else (y, _indices(places, x, wide, pads, storage_order))


def _floored(maxima: Tensor, x: Tensor) -> Tensor:
    """onnxruntime starts each maximum at the type's lowest number, and not at minus infinity."""
    return maxima.clamp(min=limits(x.dtype).min)


def _indices(places: Tensor, x: Tensor, wide: Tensor, pads: Sizes, is_reversed: int) -> Tensor:
    """torch counts within one padded channel, and ONNX within the whole input."""
    rank, along = x.dim() - 2, {}
    for k in reversed(range(rank)):
        along[k], places = places % wide.shape[2 + k] - pads[k], places // wide.shape[2 + k]
    flat = torch.arange(x.shape[0] * x.shape[1], device=x.device)
    flat = flat.reshape([*x.shape[:2], *[1] * rank])
    for k in reversed(range(rank)) if is_reversed else range(rank):
        flat = flat * x.shape[2 + k] + along[k]
    return flat


@lowering("AveragePool", "LpPool", when=_is_in_torch)
def summing_pool(
    x: Tensor,
    *,
    kernel_shape: Sizes,
    operator: str,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sizes | None = None,
    p: int = 2,
    pads: Sizes | None = None,
    strides: Sizes | None = None,
) -> Tensor:
    rank = len(kernel_shape)
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    spans = windows.spans(kernel_shape, dilations)
    pads = _pads(x, spans, strides, pads, auto_pad)
    is_plain = operator == "AveragePool" and spans == kernel_shape
    # In three dimensions torch refuses an input that is smaller than the window before padding.
    if is_plain and _suit_torch(pads, kernel_shape) and (rank < 3 or not any([*pads, ceil_mode])):
        settings = kernel_shape, strides, pads[:rank], bool(ceil_mode), bool(count_include_pad)
        if rank == 3:
            return _MEANS[2](widened(x), *settings).to(x.dtype)
        return _MEANS[rank - 1](x, *settings)
    reached = _reached(x, spans, strides, pads) if ceil_mode else pads
    if operator == "LpPool":
        total = _sums(widened(x).abs() ** p, reached, kernel_shape, strides, dilations)
        return _root(total, p).to(x.dtype)
    total = _sums(widened(x), reached, kernel_shape, strides, dilations)
    counted = total.new_ones([1, 1, *x.shape[2:]])
    if count_include_pad:  # what the last window reaches beyond the pads never counts
        counted = windows.padded(counted, pads, 1.0)
        reached = [far - pad for far, pad in zip(reached, pads, strict=True)]
    counts = _sums(counted, reached, kernel_shape, strides, dilations)
    return (total / counts.clamp(min=1)).to(x.dtype)


def _sums(x: Tensor, pads: Sizes, kernel: Sizes, strides: Sizes, dilations: Sizes) -> Tensor:
    x = windows.padded(x, pads)
    for k, size in enumerate(kernel):
        x = windows.sums(x, 2 + k, size, strides[k], dilations[k])
    return x


def _root(total: Tensor, p: int) -> Tensor:
    """The root has no finite slope at 0, which would make the gradient of a blank window NaN."""
    is_zero = total == 0
    return (total.masked_fill(is_zero, 1) ** (1 / p)).masked_fill(is_zero, 0)


def _pads(x: Tensor, spans: Sizes, strides: Sizes, pads: Sizes | None, auto_pad: str) -> Sizes:
    if auto_pad.startswith("SAME"):
        return windows.same_pads(x, spans, strides, auto_pad)
    return pads if pads and auto_pad != "VALID" else [0, 0] * len(spans)


def _suit_torch(pads: Sizes, kernel: Sizes) -> bool:
    return windows.are_even(pads) and all(2 * pads[k] <= size for k, size in enumerate(kernel))


def _reached(x: Tensor, spans: Sizes, strides: Sizes, pads: Sizes) -> Sizes:
    """The pads up to the end of the last window in `ceil_mode`, which must start in the input."""
    rank, ends = len(spans), []
    for k, stride in enumerate(strides):
        size = x.shape[2 + k] + pads[k]
        last = (size + pads[rank + k] - spans[k] + stride - 1) // stride
        ends.append(sizes.least(last, (size - 1) // stride) * stride + spans[k] - size)
    return pads[:rank] + ends


@lowering("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def global_pool(x: Tensor, *, operator: str, p: int = 2) -> Tensor:
    axes = list(range(2, x.dim()))
    if operator == "GlobalLpPool":
        return torch.linalg.vector_norm(x, p, axes, keepdim=True)
    if operator == "GlobalMaxPool":
        return _floored(x.amax(axes, keepdim=True), x)
    return x.mean(axes, keepdim=True)


@lowering("MaxUnpool")
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Sizes | None = None,
    *,
    kernel_shape: Sizes,
    pads: Sizes | None = None,
    strides: Sizes | None = None,
) -> Tensor:
    rank = len(kernel_shape)
    strides, pads = strides or [1] * rank, pads or [0, 0] * rank
    extents = [
        (x.shape[2 + k] - 1) * strides[k] + kernel_shape[k] - pads[k] - pads[rank + k]
        for k in range(rank)
    ]
    zeros = x.new_zeros(output_shape or [*x.shape[:2], *extents])
    return zeros.flatten().scatter(0, indices.flatten(), x.flatten()).view_as(zeros)
