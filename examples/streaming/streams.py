"""Step modules of continual-inference, as factories for rebatch's pipeline."""

from collections.abc import Iterator
from typing import Any

import continual as co
import torch
from continual.onnx import OnnxWrapper

Step = tuple[torch.nn.Module, tuple[torch.Tensor, ...]]


def _tensors(state: Any) -> Iterator[torch.Tensor]:
    if isinstance(state, torch.Tensor):
        yield state
    elif state is not None:
        for part in state:
            yield from _tensors(part)


def as_step(net: co.CoModule, channels: int, warm_up: int = 16) -> Step:
    """One step of one stream: (frame, *states) -> (output, *next states).

    The example states are those of a stream whose buffers have filled, since a trace follows the
    path that its example takes.
    """
    net.eval()
    frame, state = torch.randn(1, channels), None
    with torch.no_grad():
        for _ in range(warm_up):
            _, state = net._forward_step(torch.randn(1, channels), state)
    return OnnxWrapper(net), (frame, *_tensors(state))


def convolutions() -> Step:
    return as_step(co.Sequential(co.Conv1d(4, 8, 3), torch.nn.ReLU(), co.Conv1d(8, 8, 3)), 4)


def recurrent() -> Step:
    return as_step(co.Sequential(co.RNN(4, 8), co.GRU(8, 8), co.LSTM(8, 8)), 4)


def transformer() -> Step:
    layer = co.TransformerEncoderLayerFactory(
        d_model=8, nhead=2, dim_feedforward=16, sequence_len=6
    )
    return as_step(co.TransformerEncoder(layer, num_layers=1), 8)
