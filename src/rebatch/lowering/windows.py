"""The geometry of a window that slides over the spatial axes, for convolutions and pools."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from rebatch.lowering.sizes import Sizes, most


def spans(kernel: Sequence[Any], dilations: Sizes) -> Sizes:
    return [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]


def same_pads(x: Tensor, spans: Sizes, strides: Sizes, auto_pad: str, slack: int = 0) -> Sizes:
    """The pads that leave one window for each stride.

    Where the windows leave elements over, onnxruntime skips half of those beyond `slack`.
    """
    totals = [
        span - 1 - (0 if stride == 1 else (size - 1) % stride)
        for size, span, stride in zip(x.shape[2:], spans, strides, strict=True)
    ]
    skipped = [most(-total - slack - int(auto_pad == "SAME_LOWER"), 0) // 2 for total in totals]
    pads = shared(totals, auto_pad)
    return [pads[k] - count for k, count in enumerate(skipped)] + pads[len(totals) :]


def shared(totals: Sizes, auto_pad: str) -> Sizes:
    """Each total in two halves, as ONNX orders pads. The odd one is last only for SAME_UPPER."""
    totals = [most(total, 0) for total in totals]
    begins = [(total + int(auto_pad != "SAME_UPPER")) // 2 for total in totals]
    return begins + [total - begin for total, begin in zip(totals, begins, strict=True)]


def holds(test: Any) -> bool:
    """A trace would keep the answer for all sizes, so there no test of sizes holds."""
    if isinstance(test, Tensor) or not test:  # noqa: SIM103 (torch 2.7 cannot compile `bool`)
        return False
    return True


def are_even(pads: Sizes) -> bool:
    """Whether torch's own padding can stand for them."""
    rank = len(pads) // 2
    return all(holds(pads[k] == pads[rank + k]) and pads[k] >= 0 for k in range(rank))


def padded(x: Tensor, pads: Sizes, value: float = 0.0) -> Tensor:
    """Pad the last axes, or crop them where a pad is negative."""
    rank = len(pads) // 2
    pairs = [pads[side + k] for k in reversed(range(rank)) for side in (0, rank)]
    return F.pad(x, pairs, value=value)


def sums(x: Tensor, axis: int, size: int, stride: int = 1, dilation: int = 1) -> Tensor:
    return x.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation].sum(-1)
