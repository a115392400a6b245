"""Compile a model for OpenVINO's CPU device, and get arrays into it and out at little cost."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from typing import Any, ClassVar, Final

import numpy as np

from rebatch.results import Precision
from rebatch.runtime.arrays import Array
from rebatch.runtime.openvino.package import core, openvino

Shapes = tuple[tuple[int, ...], ...]

_COPIED_BYTES = 1 << 16  # up to this size, copying an array is quicker than lending it
_LENDABLE: Final = ("C_CONTIGUOUS", "WRITEABLE", "ALIGNED")


class Compiler:
    """Compiles with no streams, so that the caller's thread does all the work, in two cases.

    With one stream of one thread, OpenVINO drops every error of a run. The outputs of the run
    before it stay in place, and the process may crash. In the child of a fork, it would wait for
    its streams' threads, which it keeps for later models and which are gone there.
    """

    _owner: ClassVar[int | None] = None  # the process in which OpenVINO has started threads

    def __init__(self, threads: int, callers: int, precision: Precision) -> None:
        self._threads, self._callers, self._precision = threads, callers, precision

    def compile(self, model: Any) -> Compiled:
        if self._threads > 1 and Compiler._owner in (None, os.getpid()):
            Compiler._owner = os.getpid()
            compiled = self._with(model, self._threads, self._callers)
            if compiled.get_property("INFERENCE_NUM_THREADS") > 1:
                return Compiled(compiled)
            self._threads = 1  # OpenVINO has found only one core
        return Compiled(self._with(model, threads=1, streams=0))

    def _with(self, model: Any, threads: int, streams: int) -> Any:
        properties = {
            "INFERENCE_NUM_THREADS": threads,
            "NUM_STREAMS": streams,
            "ENABLE_CPU_PINNING": False,  # two jobs on one node would pick the same cores
            # By default it would use bfloat16, and 8 bits for some activations and for caches.
            "EXECUTION_MODE_HINT": "ACCURACY",
            "INFERENCE_PRECISION_HINT": "bf16" if self._precision == "bfloat16" else "f32",
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
            "KV_CACHE_PRECISION": "f32",
        }
        return core().compile_model(model, "CPU", properties)


class Compiled:
    """Keeps one request for each call that is under way, so that several threads can use it."""

    def __init__(self, compiled: Any) -> None:
        self._compiled = compiled
        self._idle: list[Request] = []
        # The shape and type of each output, if all of those are known before a run.
        self.outputs: list[tuple[tuple[int, ...], np.dtype[Any]]] | None = None
        ports = (*compiled.inputs, *compiled.outputs)
        if all(port.get_partial_shape().is_static for port in ports):
            self.outputs = [
                (tuple(port.get_shape()), port.get_element_type().to_dtype())
                for port in compiled.outputs
            ]

    def request(self) -> Request:
        return Request(self._compiled, is_fixed=self.outputs is not None)

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        try:
            request = self._idle.pop()
        except IndexError:
            request = self.request()
        results = [np.empty(shape, dtype) for shape, dtype in self.outputs or ()]
        request.give(inputs, results)
        request.raw.infer(share_outputs=True)
        if self.outputs is None:
            results = [tensor.data.copy() for tensor in request.raw.output_tensors]
        request.collect()
        self._idle.append(request)  # a request that has failed is not used again
        return results


class Request:
    """One run at a time. Small arrays go through its own memory, and large ones are lent to it."""

    def __init__(self, compiled: Any, is_fixed: bool) -> None:
        self.raw = raw = compiled.create_infer_request()
        self._tensor = openvino().Tensor
        self._inputs = [_small(tensor) if is_fixed else None for tensor in raw.input_tensors]
        self._outputs = [_small(tensor) for tensor in raw.output_tensors] if is_fixed else []
        self._lent: list[Array] = []  # OpenVINO does not keep them alive
        self._to_copy: list[tuple[Array, Array]] = []

    def give(self, inputs: Sequence[Array], results: Sequence[Array]) -> None:
        """Set up a run. Its `results` are filled once it has ended and `collect` was called."""
        for number, array in enumerate(inputs):
            if (own := self._inputs[number]) is not None:
                own[...] = array
            else:  # it takes only packed and writeable arrays, although it writes to none
                self.raw.set_input_tensor(number, self._lend(np.require(array, None, _LENDABLE)))
        for number, result in enumerate(results):
            if (place := self._outputs[number]) is None:
                is_packed = result.flags.c_contiguous
                place = result if is_packed else np.empty(result.shape, result.dtype)
                self.raw.set_output_tensor(number, self._lend(place))
            if place is not result:
                self._to_copy.append((place, result))

    def collect(self) -> None:
        for place, result in self._to_copy:
            result[...] = place
        self._to_copy, self._lent = [], []

    def abandon(self) -> None:
        """Wait for a run, so that it does not write to arrays that have been freed."""
        with contextlib.suppress(RuntimeError):
            self.raw.wait()

    def _lend(self, array: Array) -> Any:
        self._lent.append(array)
        return self._tensor(array, shared_memory=True)


def _small(tensor: Any) -> Array | None:
    """A view of the tensor's own memory, if it is small enough to copy through."""
    return tensor.data if tensor.byte_size <= _COPIED_BYTES else None
