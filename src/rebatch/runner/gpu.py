"""Run steps on a GPU, with tensors that never leave it."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import onnx

from rebatch.errors import RebatchError, UsageError
from rebatch.runner import libraries
from rebatch.runner.backend import Stepping
from rebatch.runner.cuda_graph import CudaGraph, obstacle, refusal, run_once, without_waiting
from rebatch.runner.libraries import Kind
from rebatch.runtime import cuda
from rebatch.runtime.arrays import Array
from rebatch.runtime.gpu_tensor import GpuTensor
from rebatch.runtime.session import Session
from rebatch.settings import RuntimeSettings


class GpuBackend:
    """The `Backend` of onnxruntime on CUDA, whose tensors are `GpuTensor`s."""

    def __init__(self, settings: RuntimeSettings, how: Stepping, number: int) -> None:
        model, batch = how.model, how.batch
        self._gpu = cuda.gpu(number)
        self._graph: CudaGraph | None = None
        self.no_cuda_graph = obstacle(how)

        def open_session(**options: str) -> Session:
            options["user_compute_stream"] = str(self._gpu.stream)
            return Session(
                model.path,
                settings,
                copied_data=model.data_files,
                cuda_options=options,
                precision=how.execution.precision,
            )

        with self.active():
            if self.no_cuda_graph is None and batch:
                try:
                    self._graph = CudaGraph(
                        open_session(enable_cuda_graph="1"), self._gpu, model, batch
                    )
                    return
                except RebatchError as error:  # a real fault comes again below, without the graph
                    self._gpu.abandon_capture()
                    self.no_cuda_graph = refusal(error)
            self._session = open_session()

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with self._gpu:
            self._gpu.order_after_callers()
            yield

    def take(self, what: str, value: Any, dtype: np.dtype[Any] | None) -> GpuTensor | Array:
        number = libraries.gpu_of(what, value)
        if number is None:
            array = libraries.to_host(what, value, dtype)
            # An array that a GPU cannot hold is of the wrong type, which the caller will report.
            fits = dtype is None or array.dtype == dtype
            return GpuTensor.upload(self._gpu, array) if fits else array
        if number != self._gpu.number:
            raise UsageError(
                f"{what} is on cuda:{number}, and the model on cuda:{self._gpu.number}."
            )
        if isinstance(value, GpuTensor):
            return value
        return GpuTensor.borrow(self._gpu, libraries.packed(what, value))

    def give(self, tensor: GpuTensor, kind: Kind, borrowed: bool = False) -> Any:
        if not kind.on_gpu:
            return kind.from_host(tensor.download())
        if self._graph and not borrowed and self._graph.owns(tensor):
            tensor = tensor.copy()
        if not kind.from_dlpack:
            return tensor
        if kind.from_dlpack not in self._gpu.callers:
            self._gpu.callers[kind.from_dlpack] = self._give_a_byte(kind.from_dlpack)
        return kind.from_dlpack(tensor)

    def download(self, tensor: GpuTensor | Array) -> Array:
        return tensor.download() if isinstance(tensor, GpuTensor) else tensor

    def run(self, feed: Mapping[str, GpuTensor]) -> dict[str, GpuTensor]:
        if self._graph:
            return self._graph.replay(feed)
        session = self._session
        # Binding copies at once, and outside the stream, any input that a node reads on the CPU.
        self._gpu.synchronize()
        results = session.guarded("run", lambda: run_once(session, self._gpu, feed))
        # An input that is an output too comes back as the caller's own memory.
        return {name: result.copy() if name in feed else result for name, result in results.items()}

    def fill_rows(self, tensor: GpuTensor, axis: int, mask: GpuTensor, row: GpuTensor) -> None:
        # As bytes, one kernel serves every type: [before the axis, batch, bytes after the axis].
        before, batch = math.prod(tensor.shape[:axis]), tensor.shape[axis]
        after = math.prod(tensor.shape[axis + 1 :]) * tensor.dtype.itemsize
        if not tensor.nbytes:
            return
        session, place = _selector(self._gpu.number), ("cuda", self._gpu.number)
        binding = session.raw.io_binding()
        binding.bind_input("mask", *place, np.bool_, (1, batch, 1), mask.address)
        binding.bind_input("row", *place, np.uint8, (before, 1, after), row.address)
        binding.bind_input("old", *place, np.uint8, (before, batch, after), tensor.address)
        binding.bind_output("new", *place, np.uint8, (before, batch, after), tensor.address)
        session.guarded("run", lambda: session.raw.run_with_iobinding(binding, without_waiting()))

    def order_caller(self, kind: Kind) -> None:
        if kind.on_gpu and kind.from_dlpack:
            self._give_a_byte(kind.from_dlpack)
        elif kind.on_gpu:
            self._gpu.synchronize()

    def synchronize(self) -> None:
        self._gpu.synchronize()

    def _give_a_byte(self, from_dlpack: Callable[[Any], Any]) -> Any:
        """Taking a tensor is how a library names its stream, which then waits for this one."""
        return from_dlpack(GpuTensor.empty(self._gpu, (1,), np.dtype(np.uint8)))


@functools.cache
def _selector(number: int) -> Session:
    """Resets rows by a mask that is on the GPU, so that the host never has to wait for it."""
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["" : 16]>
        reset (bool[1, b, 1] mask, uint8[m, 1, n] row, uint8[m, b, n] old) => (uint8[m, b, n] new)
        { new = Where(mask, row, old) }""")
    return Session(
        model.SerializeToString(),
        RuntimeSettings(threads=1, providers=[f"cuda:{number}"]),
        label="the reset of states",
        cuda_options={"user_compute_stream": str(cuda.gpu(number).stream)},
    )
