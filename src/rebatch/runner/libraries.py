"""Take arrays of any library that supports DLPack, and hand results back in that library.

No library is imported here. If the caller has a torch tensor, torch is already loaded.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnxruntime as ort

from rebatch.errors import UsageError
from rebatch.runtime import values
from rebatch.runtime.arrays import Array
from rebatch.runtime.gpu_tensor import DLPACK_CUDA

_DLPACK_HOST = (1, 3)  # ordinary and pinned memory


@dataclass(frozen=True)
class Kind:
    """The kind of array that a caller uses."""

    from_dlpack: Callable[[Any], Any] | None = None  # None leaves a result as it is
    on_gpu: bool = False

    def from_host(self, result: Any) -> Any:
        if not self.from_dlpack or not isinstance(result, np.ndarray) or result.dtype == object:
            return result  # DLPack has no strings, lists or maps
        if result.dtype.kind not in "biuf" or result.dtype.isbuiltin != 1:  # such as bfloat16
            return self.from_dlpack(values.to_value(result))
        return self.from_dlpack(result)


NUMPY = Kind()


def is_foreign(value: object) -> bool:
    return not isinstance(value, np.ndarray) and hasattr(value, "__dlpack_device__")


def gpu_of(what: str, value: Any) -> int | None:
    """The number of the GPU that holds `value`, or None for the host. `what` names it in errors."""
    if not is_foreign(value):
        return None
    kind, number = value.__dlpack_device__()
    if kind not in (DLPACK_CUDA, *_DLPACK_HOST):
        raise UsageError(f"{what} is on a device that is neither the CPU nor a CUDA GPU.")
    return int(number) if kind == DLPACK_CUDA else None


def kind_of(what: str, value: Any) -> Kind:
    if not is_foreign(value):
        return NUMPY
    return Kind(_importer(type(value)), on_gpu=gpu_of(what, value) is not None)  # type: ignore[arg-type]


@functools.cache
def _importer(array_type: type) -> Callable[[Any], Any] | None:
    """The `from_dlpack` of the library that defines this type, or one of its base classes."""
    for base in array_type.__mro__:
        package = base.__module__.partition(".")[0]
        module = sys.modules.get("jax.numpy" if package in ("jax", "jaxlib") else package)
        if found := getattr(module, "from_dlpack", None) or getattr(base, "from_dlpack", None):
            return found
    return None


def detached(value: Any) -> Any:
    """torch exports no tensor that records gradients."""
    return value.detach() if getattr(value, "requires_grad", False) else value


def packed(value: Any) -> Any:
    """`value` with its elements in row-major order, which onnxruntime requires."""
    if hasattr(value, "contiguous"):  # torch
        return detached(value).contiguous()
    if not getattr(getattr(value, "flags", None), "c_contiguous", True):  # CuPy
        return value.copy(order="C")
    return value


def to_host(what: str, value: Any, dtype: np.dtype[Any] | None) -> Array:
    """An array in the host's memory, which may share it with `value`.

    Python's numbers and lists have no exact type, so they get `dtype` if that keeps their value.
    """
    if isinstance(value, np.ndarray | np.generic):
        array = np.asarray(value)
    elif not is_foreign(value):
        array = _from_python(what, value, dtype)
    elif (number := gpu_of(what, value)) is not None:
        raise UsageError(
            f"{what} is on the GPU cuda:{number}, and this runner takes arrays on the CPU. Move it "
            f"there, or load the model with provider='cuda:{number}'."
        )
    elif any(name in str(getattr(value, "dtype", "")) for name in ("bfloat16", "float8")):
        array = values.from_value(ort.OrtValue.from_dlpack(packed(value)))
    else:
        array = np.from_dlpack(detached(value))
    return array.astype(object) if array.dtype.kind == "U" else array


def _from_python(what: str, value: Any, dtype: np.dtype[Any] | None) -> Array:
    try:
        array = np.asarray(value)
        if dtype is None or array.dtype.kind not in "iuf" or dtype.kind not in "iuf":
            return array
        return np.asarray(value, dtype) if dtype.kind == "f" or array.dtype.kind != "f" else array
    except (ValueError, OverflowError, TypeError, RuntimeError) as error:
        raise UsageError(f"{what} cannot be made an array: {error}") from error
