"""Convolutions, and their transposes."""

from __future__ import annotations

import torch
from torch import Tensor

from rebatch.lowering import sizes, windows
from rebatch.lowering.activations import activated, has_known_activation
from rebatch.lowering.call import Call
from rebatch.lowering.registry import Sizes, lowering

_FORWARD = (torch.conv1d, torch.conv2d, torch.conv3d)
_TRANSPOSED = (torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d)


def _is_in_torch(call: Call) -> bool:
    dims = call.dims(1) or call.dims(0)
    rank = len(dims) - 2 if dims else len(call.attribute("kernel_shape", ()))
    return 1 <= rank <= len(_FORWARD) and has_known_activation(call)


@lowering("Conv", "com.microsoft::FusedConv", when=_is_in_torch)
def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    summand: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sizes | None = None,
    group: int = 1,
    kernel_shape: Sizes | None = None,
    pads: Sizes | None = None,
    strides: Sizes | None = None,
    activation: str = "",
    activation_params: list[float] | None = None,
) -> Tensor:
    rank = x.dim() - 2
    strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0, 0] * rank
    if auto_pad.startswith("SAME"):
        spans = windows.spans(kernel_shape or weight.shape[2:], dilations)
        pads = windows.same_pads(x, spans, strides, auto_pad, slack=1)
    if not windows.are_even(pads):
        x, pads = windows.padded(x, pads), [0] * rank
    y = _FORWARD[rank - 1](x, weight, bias, strides, pads[:rank], dilations, group)
    y = y if summand is None else y + summand
    return activated(y, activation, *(activation_params or ()))


@lowering("ConvTranspose", when=_is_in_torch)
def convolve_transposed(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sizes | None = None,
    group: int = 1,
    kernel_shape: Sizes | None = None,
    output_padding: Sizes | None = None,
    output_shape: Sizes | None = None,
    pads: Sizes | None = None,
    strides: Sizes | None = None,
) -> Tensor:
    rank = x.dim() - 2
    strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0, 0] * rank
    extra, axes, function = output_padding or [0] * rank, range(rank), _TRANSPOSED[rank - 1]
    if output_shape or auto_pad.startswith("SAME"):
        spans = windows.spans(kernel_shape or weight.shape[2:], dilations)
        totals = [spans[k] + extra[k] - strides[k] for k in axes]
        if output_shape:
            totals = [
                totals[k] + x.shape[2 + k] * strides[k] - output_shape[k - rank] for k in axes
            ]
            extra = [extra[k] + sizes.most(-totals[k], 0) for k in axes]
        pads = windows.shared(totals, auto_pad)
    if windows.are_even(pads) and all(windows.holds(extra[k] < strides[k]) for k in axes):
        return function(x, weight, bias, strides, pads[:rank], extra, group, dilations)
    y = function(x, weight, None, strides, 0, 0, group, dilations)
    y = windows.padded(y, [0] * rank + extra)
    y = windows.padded(y, [-pad for pad in pads])
    # The bias comes last, since it also belongs in the places that no input reaches.
    return y if bias is None else y + bias.reshape([-1] + [1] * rank)


@lowering("Col2Im")
def columns_to_image(
    x: Tensor,
    image_shape: Sizes,
    block_shape: Sizes,
    *,
    dilations: Sizes | None = None,
    pads: Sizes | None = None,
    strides: Sizes | None = None,
) -> Tensor:
    rank = len(image_shape)
    strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0, 0] * rank
    whole = [image_shape[k] + pads[k] + pads[rank + k] for k in range(rank)]
    # Each element's place in the flat image, as [elements of a block, blocks].
    places = x.new_zeros(1, 1, dtype=torch.int64)
    for k, span in enumerate(windows.spans(block_shape, dilations)):
        starts = torch.arange(0, whole[k] - span + 1, strides[k], device=x.device)
        along = torch.arange(0, span, dilations[k], device=x.device)[:, None] + starts
        places = (places[:, None, :, None] * whole[k] + along[:, None]).flatten(2).flatten(0, 1)
    columns = x.unflatten(1, (-1, places.shape[0])).flatten(2)
    image = x.new_zeros([*columns.shape[:2], *whole]).flatten(2)
    image = image.index_add(2, places.flatten(), columns).unflatten(2, whole)
    return windows.padded(image, [-pad for pad in pads])
