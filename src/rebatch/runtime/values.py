"""Convert between NumPy arrays and onnxruntime's values.

NumPy lacks bfloat16 and float8. Arrays of ml_dtypes stand in for them, which onnxruntime does not
take or return by itself.
"""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

from rebatch.errors import ModelError
from rebatch.runtime.arrays import Array


def element_type(dtype: np.dtype[Any]) -> int:
    return onnx.helper.np_dtype_to_tensor_dtype(dtype)


def dtype_of(value: ort.OrtValue) -> np.dtype[Any]:
    return onnx.helper.tensor_dtype_to_np_dtype(value.element_type())


def to_value(array: Array) -> ort.OrtValue:
    copy = np.array(array, order="C")
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(copy, element_type(array.dtype))


def from_value(value: ort.OrtValue) -> Array:
    data = bytearray(ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes()))
    return np.frombuffer(data, dtype_of(value)).reshape(value.shape())


def as_array(result: Any) -> Array:
    """Any result of a session as one array, so that it can be compared."""
    if isinstance(result, list) and result and isinstance(result[0], dict):  # ZipMap: a map a row
        return np.array([[scores[key] for key in sorted(scores)] for scores in result], np.float32)
    if isinstance(result, list) and len({np.shape(item) for item in result}) > 1:
        raise ModelError("An output is a sequence of unequal tensors, which cannot be compared.")
    return np.asarray(result)
