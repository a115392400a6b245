"""Fourier transforms. ONNX keeps a number's real and imaginary parts on the last axis."""

from __future__ import annotations

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rebatch.lowering import windows
from rebatch.lowering.call import Call
from rebatch.lowering.registry import lowering
from rebatch.lowering.tensors import widened


def _has_fitting_length(call: Call) -> bool:
    """From half of a spectrum, onnxruntime and torch differ unless the length fits that half."""
    if not (call.attribute("inverse") and call.attribute("onesided")) or call.value(1) is None:
        return True
    axis = call.attribute("axis", 1 if call.opset < 20 else -2)
    axis = axis if call.value(2) is None else call.constant(2)
    length, dims = call.constant(1), call.dims(0)
    if length is None or axis is None or dims is None:
        return False
    return dims[np.asarray(axis).item()] == length.item() // 2 + 1


@lowering("DFT", when=_has_fitting_length)
def dft(
    x: Tensor,
    length: int | None = None,
    axis: int | None = None,
    *,
    opset: int,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    axis = (1 if opset < 20 else -2) if axis is None else axis
    return _transformed(x, length, axis % x.dim(), inverse, onesided)


@lowering("STFT")
def stft(
    x: Tensor,
    step: int,
    window: Tensor | None = None,
    length: int | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    x = x if x.dim() == 3 else x[..., None]
    size = (length or x.shape[1]) if window is None else window.shape[0]
    frames = x.unfold(1, size, step)  # [batch, frames, parts, size]
    frames = frames if window is None else frames * window
    return _transformed(frames.transpose(2, 3), None, 2, 0, onesided)


def _transformed(x: Tensor, length: int | None, axis: int, inverse: int, onesided: int) -> Tensor:
    if not torch.jit.is_tracing() and not x.is_meta and x.numel() == 0:  # torch's FFT refuses it
        return x.new_zeros(_transformed(x.to("meta"), length, axis, inverse, onesided).shape)
    parts = widened(x)
    if onesided and not inverse:
        halves = torch.fft.rfft(parts, length, axis)
        pairs = torch.view_as_real(halves)  # [..., the input's parts, the output's parts]
        if windows.holds(x.shape[-1] == 1):
            return pairs[..., 0, :].to(x.dtype)
        # The transform is linear, so that of an imaginary part is added after a quarter turn.
        real, imaginary = pairs[..., 1:, :].sum(-2).unbind(-1)
        return (pairs[..., 0, :] + torch.stack([-imaginary, real], -1)).to(x.dtype)
    parts = F.pad(parts, [0, 2 - x.shape[-1]])
    numbers = torch.complex(parts[..., 0], parts[..., 1])
    if onesided:
        return torch.fft.irfft(numbers, length, axis)[..., None].to(x.dtype)
    function = torch.fft.ifft if inverse else torch.fft.fft
    return torch.view_as_real(function(numbers, length, axis)).to(x.dtype)
