"""Run a model on OpenVINO's CPU device."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rebatch.errors import RebatchError
from rebatch.results import Precision
from rebatch.runtime.arrays import Array, Row
from rebatch.runtime.openvino import package, reading

Shapes = tuple[tuple[int, ...], ...]

_MAX_FIXED_SHAPES = 2  # the shares of a batch have at most two sizes
_COPIED_BYTES = 1 << 16  # up to this size, copying an output is quicker than binding a new array
_INT32 = np.iinfo(np.int32)
_WIDE_INTEGERS = (np.int64, np.uint64, np.uint32)


class OpenVinoSession:
    """`call` may be used from several threads at once."""

    def __init__(
        self,
        path: Path,
        threads: int,
        precision: Precision = "float32",
        *,
        callers: int = 1,
        fixed_shapes: bool = False,
    ) -> None:
        """The `threads` are divided among the `callers`, which share one copy of the weights.

        With `fixed_shapes` the model is compiled for the shapes of its first calls, which is
        faster. Other shapes still work.
        """
        self.label, self._read = str(path), reading.read(path)
        self._properties = _properties(threads, callers, precision)
        self._checked = [n for n, dtype in self._read.inputs.items() if dtype in _WIDE_INTEGERS]
        self._fixed_left = _MAX_FIXED_SHAPES if fixed_shapes else 0
        self._fixed: dict[Shapes, _Compiled] = {}
        self._compiling = threading.Lock()
        self._general = None if fixed_shapes else self._compile(None)

    def call(self, feed: Mapping[str, Array]) -> Row:
        """Every output, in an array that no later call touches."""
        arrays = self._inputs(feed)
        shapes = tuple([array.shape for array in arrays])
        compiled = self._fixed.get(shapes) or self._general or self._compile_once(shapes)
        try:
            return dict(zip(self._read.outputs, compiled.run(arrays), strict=True))
        except Exception as error:
            raise package.translated(error, "run", self.label) from error

    run = call

    def _inputs(self, feed: Mapping[str, Array]) -> list[Array]:
        arrays = []
        for name, dtype in self._read.inputs.items():
            array = np.asarray(feed[name], order="C")
            if array.dtype != dtype:
                raise self._refusal(f"{name!r} is {array.dtype}, and has to be {dtype}")
            arrays.append(array if array.flags.writeable else array.copy())  # as OpenVINO demands
        for name in self._checked:
            array = feed[name]
            if array.size and not _INT32.min <= int(array.min()) <= int(array.max()) <= _INT32.max:
                raise self._refusal(f"it computes integers in 32 bits, and {name!r} needs more")
        return arrays

    def _refusal(self, reason: str) -> RebatchError:
        return package.refusal("run", self.label, reason)

    def _compile_once(self, shapes: Shapes) -> _Compiled:
        with self._compiling:
            if shapes not in self._fixed and self._fixed_left:
                self._fixed_left -= 1
                self._fixed[shapes] = self._compile(shapes)
            if shapes in self._fixed:
                return self._fixed[shapes]
            self._general = self._general or self._compile(None)
            return self._general

    def _compile(self, shapes: Shapes | None) -> _Compiled:
        try:
            model = self._read.model
            if shapes is not None:
                model = model.clone()
                model.reshape(dict(enumerate(map(package.openvino().PartialShape, shapes))))
            return _Compiled(package.core().compile_model(model, "CPU", self._properties))
        except Exception as error:
            raise package.translated(error, "load", self.label) from error


class _Compiled:
    """A compiled model, with one request for each call that is under way."""

    def __init__(self, compiled: Any) -> None:
        self._compiled, self._tensor = compiled, package.openvino().Tensor
        self._idle = [compiled.create_infer_request()]
        self._bound = [_large_fixed_output(port) for port in compiled.outputs]

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        try:
            request = self._idle.pop()
        except IndexError:
            request = self._compiled.create_infer_request()
        for number, array in enumerate(arrays):
            request.set_input_tensor(number, self._tensor(array, shared_memory=True))
        results = [None if bound is None else np.empty(*bound) for bound in self._bound]
        for number, result in enumerate(results):
            if result is not None:
                request.set_output_tensor(number, self._tensor(result, shared_memory=True))
        request.infer(share_outputs=True)
        outputs = [
            request.get_output_tensor(number).data.copy() if result is None else result
            for number, result in enumerate(results)
        ]
        self._idle.append(request)  # a request that has failed is not used again
        return outputs


def _large_fixed_output(port: Any) -> tuple[tuple[int, ...], np.dtype[Any]] | None:
    """The shape and type of an output that is best written straight into its array."""
    if port.get_partial_shape().is_dynamic:
        return None
    shape, dtype = tuple(port.get_shape()), port.get_element_type().to_dtype()
    return (shape, dtype) if np.prod(shape) * dtype.itemsize > _COPIED_BYTES else None


def _properties(threads: int, callers: int, precision: Precision) -> dict[str, Any]:
    return {
        "INFERENCE_NUM_THREADS": threads,
        "NUM_STREAMS": callers,
        "ENABLE_CPU_PINNING": False,  # two jobs on one node would pick the same cores
        # By default it would use bfloat16, and 8 bits for some activations and for caches.
        "EXECUTION_MODE_HINT": "ACCURACY",
        "INFERENCE_PRECISION_HINT": "bf16" if precision == "bfloat16" else "f32",
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
        "KV_CACHE_PRECISION": "f32",
    }
