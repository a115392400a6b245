"""A tensor in a GPU's memory, which other libraries can take over through DLPack."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np
import onnxruntime as ort

from rebatch.runtime import values
from rebatch.runtime.arrays import Array
from rebatch.runtime.cuda import LEGACY_STREAM, Gpu
from rebatch.runtime.faults import translated

DLPACK_CUDA = 2
_NO_STREAM = -1  # a consumer passes this when it wants no ordering


class GpuTensor:
    """Its contents are valid in the order of the GPU's stream. Use it inside `with gpu`."""

    def __init__(self, gpu: Gpu, value: ort.OrtValue) -> None:
        self.gpu, self.value = gpu, value
        self.shape: tuple[int, ...] = tuple(value.shape())
        self.dtype = values.dtype_of(value)
        self.nbytes = math.prod(self.shape) * self.dtype.itemsize
        self.address: int = value.data_ptr()

    @classmethod
    def empty(cls, gpu: Gpu, shape: tuple[int, ...], dtype: np.dtype[Any]) -> GpuTensor:
        element = values.element_type(dtype)
        try:
            value = ort.OrtValue.ortvalue_from_shape_and_type(shape, element, "cuda", gpu.number)
        except Exception as error:
            raise translated(error, "hold", f"a tensor of the shape {list(shape)}") from error
        tensor = cls(gpu, value)
        gpu.allocated_bytes += tensor.nbytes
        return tensor

    @classmethod
    def upload(cls, gpu: Gpu, array: Array) -> GpuTensor:
        tensor, packed = cls.empty(gpu, array.shape, array.dtype), np.asarray(array, order="C")
        gpu.copy(tensor.address, packed.ctypes.data, tensor.nbytes)
        gpu.synchronize()  # the caller may change the array as soon as this returns
        return tensor

    @classmethod
    def borrow(cls, gpu: Gpu, foreign: Any) -> GpuTensor:
        """View another library's tensor. That library makes our stream wait for its own."""
        return cls(gpu, ort.OrtValue.from_dlpack(foreign.__dlpack__(stream=gpu.stream)))

    def download(self) -> Array:
        array = np.empty(self.shape, self.dtype)
        self.gpu.copy(array.ctypes.data, self.address, self.nbytes)
        self.gpu.synchronize()
        return array

    def fill_from(self, source: GpuTensor) -> None:
        self.gpu.copy(self.address, source.address, self.nbytes)

    def copy(self) -> GpuTensor:
        copy = self.empty(self.gpu, self.shape, self.dtype)
        copy.fill_from(self)
        return copy

    def new(self, shape: tuple[int, ...]) -> GpuTensor:
        return self.empty(self.gpu, shape, self.dtype)

    def copy_rows(self, axis: int, source: GpuTensor, rows: Array, places: Array) -> None:
        """Rows that follow each other on both sides are copied at once."""
        size = math.prod(self.shape[axis + 1 :]) * self.dtype.itemsize
        breaks = np.flatnonzero((np.diff(rows) != 1) | (np.diff(places) != 1)) + 1
        for block in range(math.prod(self.shape[:axis])):
            for start, stop in itertools.pairwise([0, *breaks.tolist(), len(rows)]):
                self.gpu.copy(
                    self.address + size * (block * self.shape[axis] + int(places[start])),
                    source.address + size * (block * source.shape[axis] + int(rows[start])),
                    size * (stop - start),
                )

    def __dlpack_device__(self) -> tuple[int, int]:
        return DLPACK_CUDA, self.gpu.number

    def __dlpack__(self, *, stream: int | None = None, **_: object) -> Any:
        if stream not in (_NO_STREAM, self.gpu.stream):
            with self.gpu:
                self.gpu.order_before(stream or LEGACY_STREAM)
        return self.value.__dlpack__()
