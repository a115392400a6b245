"""Keep a runner's tensors in torch, on the CPU or on a GPU.

All work is queued on the caller's current stream, as a module's would be.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from rebatch.errors import RebatchError, UsageError
from rebatch.lowering.tensors import TYPES
from rebatch.runner import libraries
from rebatch.runner.backend import Stepping, Tensor
from rebatch.runner.libraries import Kind
from rebatch.runner.torch.faults import translating
from rebatch.runner.torch.replay import Replay
from rebatch.runner.torch.session import TorchSession
from rebatch.runtime.arrays import Array

_NUMPY_TYPES = {torch_type: onnx_type.numpy() for onnx_type, torch_type in TYPES.items()}


class Held:
    """A torch tensor with the attributes that the runner reads from a NumPy array."""

    def __init__(self, data: torch.Tensor) -> None:
        self.data, self.shape = data, tuple(data.shape)
        self.dtype = _NUMPY_TYPES.get(data.dtype, data.dtype)

    def copy(self) -> Held:
        with translating("copy", "a tensor"):
            return Held(self.data.clone(memory_format=torch.contiguous_format))

    def new(self, shape: tuple[int, ...]) -> Held:
        with translating("make", "a tensor"):
            return Held(self.data.new_empty(shape))

    def copy_rows(self, axis: int, source: Held, rows: Array, places: Array) -> None:
        with translating("copy", "a tensor"):
            taken, put = (torch.tensor(k, device=self.data.device) for k in (rows, places))
            self.data.index_copy_(axis, put, source.data.index_select(axis, taken))

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.data.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        return self.data.__dlpack__(**options)


class TorchBackend:
    """Strings, lists and maps stay on the host, in the form that the other backends give them."""

    def __init__(self, session: TorchSession, how: Stepping, can_replay: bool) -> None:
        self._session, self._device = session, session.device
        self._gpu = None if self._device.type == "cpu" else self._device.index
        self._replay: Replay | None = None  # recorded at the first step
        # Random draws are no obstacle here, since torch advances their seed at each replay.
        obstacle = how.obstacle() or session.module.waits
        self.no_cuda_graph = obstacle if can_replay else "the provider is not CUDA"

    def active(self) -> contextlib.AbstractContextManager[object]:
        block = contextlib.ExitStack()
        if self._gpu is not None:
            block.enter_context(torch.cuda.device(self._gpu))
        # What is made in inference mode cannot be changed outside it, as a reset would.
        if torch.is_inference_mode_enabled():
            block.enter_context(torch.inference_mode(False))
            block.enter_context(torch.no_grad())
        return block

    def take(self, what: str, value: Any, dtype: np.dtype[Any] | None) -> Tensor:
        if isinstance(value, Held):
            return value
        number = libraries.gpu_of(what, value)
        if number == self._gpu and isinstance(value, torch.Tensor):
            return Held(libraries.exportable(what, value))
        if number is None or self._gpu is None:
            return self._held(self._session.upload(libraries.to_host(what, value, dtype)))
        if number != self._gpu:
            raise UsageError(f"{what} is on cuda:{number}, and the model on {self._device}.")
        return Held(torch.from_dlpack(value))

    def give(self, tensor: Tensor, kind: Kind, borrowed: bool = False) -> Any:
        if not isinstance(tensor, Held):
            return kind.from_host(tensor)
        if self._gpu is not None and not kind.on_gpu:
            return kind.from_host(self.download(tensor))
        if self._replay and not borrowed and self._replay.owns(tensor.data):
            tensor = tensor.copy()
        if kind.from_dlpack is torch.from_dlpack:
            return tensor.data
        if not kind.on_gpu:
            return kind.from_host(self.download(tensor))
        return kind.from_dlpack(tensor.data) if kind.from_dlpack else tensor

    def download(self, tensor: Tensor) -> Array:
        return self._session.download(tensor.data) if isinstance(tensor, Held) else tensor

    def run(self, feed: Mapping[str, Tensor]) -> dict[str, Tensor]:
        session = self._session
        given = {n: t.data if isinstance(t, Held) else session.upload(t) for n, t in feed.items()}
        if self._replay is None and self.no_cuda_graph is None:
            session.compute(given)  # a fault of these rows is no reason to give up the graph
            try:
                with translating("record", session.label):
                    self._replay = Replay(session.compute, given, self._device)
            except RebatchError as error:
                self.no_cuda_graph = f"the recording failed: {error.__cause__ or error}"
        if self._replay is None:
            results = session.compute(given)
        else:
            with translating("run", session.label):
                results = self._replay(given)
        return {name: self._held(result) for name, result in results.items()}

    def fill_rows(self, tensor: Tensor, axis: int, mask: Tensor, row: Tensor) -> None:
        if not isinstance(tensor, Held):
            tensor[(slice(None),) * axis + (self.download(mask).reshape(-1),)] = row
            return
        # Indexing with the mask would make the host wait for its count.
        chosen = mask.data.reshape([-1 if k == axis else 1 for k in range(len(tensor.shape))])
        with translating("reset the states of", self._session.label):
            torch.where(chosen, row.data, tensor.data, out=tensor.data)

    def order_caller(self, kind: Kind) -> None:
        if kind.on_gpu and kind.from_dlpack is not torch.from_dlpack:
            self.synchronize()

    def synchronize(self) -> None:
        if self._gpu is not None:
            with translating("run", self._session.label):
                torch.cuda.current_stream(self._gpu).synchronize()

    def _held(self, value: Any) -> Tensor:
        return Held(value) if isinstance(value, torch.Tensor) else self._session.download(value)
