"""Streaming networks from continual-inference, as factories for rebatch's pipeline.

A factory returns a module that computes one time step, and example inputs to export it with.
"""

from collections.abc import Iterator
from typing import Any

import continual as co
import torch
from continual.onnx import OnnxWrapper

ModuleAndInputs = tuple[torch.nn.Module, tuple[torch.Tensor, ...]]


def _flatten(state: Any) -> Iterator[torch.Tensor]:
    if isinstance(state, torch.Tensor):
        yield state
    elif state is not None:
        for part in state:
            yield from _flatten(part)


def as_step(net: co.CoModule, channels: int, warm_up: int = 16) -> ModuleAndInputs:
    """Wrap `net` as one time step of one stream: (frame, *states) -> (output, *next states).

    Tracing records only the code that the example inputs reach. The example states therefore come
    from `warm_up` earlier steps, which fill the network's buffers as in a running stream.
    """
    net.eval()
    frame, state = torch.randn(1, channels), None
    with torch.no_grad():
        for _ in range(warm_up):
            _, state = net._forward_step(torch.randn(1, channels), state)
    return OnnxWrapper(net), (frame, *_flatten(state))


def convolutions() -> ModuleAndInputs:
    return as_step(co.Sequential(co.Conv1d(4, 8, 3), torch.nn.ReLU(), co.Conv1d(8, 8, 3)), 4)


def recurrent() -> ModuleAndInputs:
    return as_step(co.Sequential(co.RNN(4, 8), co.GRU(8, 8), co.LSTM(8, 8)), 4)


def transformer() -> ModuleAndInputs:
    layer = co.TransformerEncoderLayerFactory(
        d_model=8, nhead=2, dim_feedforward=16, sequence_len=6
    )
    return as_step(co.TransformerEncoder(layer, num_layers=1), 8)
