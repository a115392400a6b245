"""Record a step once as a CUDA graph, and replay it from then on."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch

Tensors = dict[str, torch.Tensor]

_WARM_UPS = 3


class Replay:
    def __init__(
        self, compute: Callable[[Tensors], Tensors], feed: Tensors, device: torch.device
    ) -> None:
        """`feed` is a real step. Zeros could put an index out of range, which stops the GPU."""
        self._inputs = {
            name: tensor.clone(memory_format=torch.contiguous_format)
            for name, tensor in feed.items()
        }
        self._graph, self._outputs = record(lambda: compute(self._inputs), device)

    def owns(self, tensor: torch.Tensor) -> bool:
        return any(tensor is output for output in self._outputs.values())

    def __call__(self, feed: Mapping[str, torch.Tensor]) -> Tensors:
        """The next call overwrites what this returns, once it has copied its inputs."""
        for name, buffer in self._inputs.items():
            buffer.copy_(feed[name])
        self._graph.replay()
        return dict(self._outputs)


def record(
    step: Callable[[], Tensors], device: torch.device
) -> tuple[torch.cuda.CUDAGraph, Tensors]:
    """This follows "CUDA Graphs" in torch's notes on CUDA: warm up on a side stream, and record."""
    graph, caller = torch.cuda.CUDAGraph(), torch.cuda.current_stream(device)
    side = torch.cuda.Stream(device)
    side.wait_stream(caller)
    try:
        # `torch.cuda.graph` does not return to the caller's stream if the recording fails.
        with torch.cuda.stream(side):
            for _ in range(_WARM_UPS):
                step()
            with torch.cuda.graph(graph, stream=side):
                return graph, step()
    finally:
        caller.wait_stream(side)
