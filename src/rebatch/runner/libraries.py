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
    if isinstance(value, np.ndarray):
        return False
    return hasattr(value, "__dlpack_device__") or _is_tracer(type(value))  # type: ignore[arg-type]


def gpu_of(what: str, value: Any) -> int | None:
    """The number of the GPU that holds `value`, or None for the host. `what` names it in errors."""
    if not is_foreign(value):
        return None
    if _is_tracer(type(value)):  # type: ignore[arg-type]
        raise UsageError(
            f"{what} is a JAX tracer, which stands for values that do not exist yet. A step runs "
            "outside JAX and changes the runner's states, so `jit`, `grad`, `vmap` and `scan` "
            "cannot trace it. Call the runner between the traced functions."
        )
    kind, number = value.__dlpack_device__()
    if kind not in (DLPACK_CUDA, *_DLPACK_HOST):
        raise UsageError(f"{what} is on a device that is neither the CPU nor a CUDA GPU.")
    return int(number) if kind == DLPACK_CUDA else None


@functools.cache
def _is_tracer(array_type: type) -> bool:
    bases = array_type.__mro__
    return any(base.__name__ == "Tracer" and base.__module__.startswith("jax") for base in bases)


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


def exportable(what: str, value: Any) -> Any:
    """`value` in a form whose memory holds all that it means, since DLPack passes on only that."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        return value
    has_tangent = torch.autograd.forward_ad.unpack_dual(value).tangent is not None
    if has_tangent or (value.requires_grad and torch.is_grad_enabled()):
        raise UsageError(
            f"{what} records a gradient, and none can pass through a runner, so what computed it "
            "would learn nothing. If you need none, call its `detach()`, or use the runner under "
            "`torch.no_grad()`. To train through the model, use `rebatch.to_torch`."
        )
    # A view such as `z.conj().imag` has the memory of `z`, and keeps the sign in a flag.
    return (value.detach() if value.requires_grad else value).resolve_conj().resolve_neg()


def packed(what: str, value: Any) -> Any:
    """`value` with its elements in row-major order, which onnxruntime requires."""
    if hasattr(value, "contiguous"):  # torch
        return exportable(what, value).contiguous()
    if not getattr(getattr(value, "flags", None), "c_contiguous", True):  # CuPy
        return value.copy(order="C")
    return value


def to_host(what: str, value: Any, dtype: np.dtype[Any] | None) -> Array:
    """An array in the host's memory, which may be a view of `value`.

    Python's numbers and lists have no exact type, so they get `dtype` if that keeps their value.
    """
    if isinstance(value, np.ndarray | np.generic):
        array = np.asarray(value)
    elif not is_foreign(value):
        array = _from_python(what, value, dtype)
    elif (number := gpu_of(what, value)) is not None:
        raise UsageError(
            f"{what} is on the GPU cuda:{number}, and this runner takes arrays on the CPU. Move it "
            f"there, or load the model with provider='torch:cuda:{number}' or 'cuda:{number}'."
        )
    elif any(name in str(getattr(value, "dtype", "")) for name in ("bfloat16", "float8")):
        array = values.from_value(ort.OrtValue.from_dlpack(packed(what, value)))
    else:
        array = np.from_dlpack(exportable(what, value))
    return array.astype(object) if array.dtype.kind == "U" else array


def _from_python(what: str, value: Any, dtype: np.dtype[Any] | None) -> Array:
    try:
        array = np.asarray(value)
    except (ValueError, OverflowError, TypeError, RuntimeError) as error:
        raise UsageError(f"{what} cannot be made an array: {error}") from error
    if dtype is None or array.dtype == dtype or array.dtype.kind not in "iuf":
        return array
    if dtype.kind == "f":
        return array.astype(dtype)
    if dtype.kind not in "iu" or array.dtype.kind == "f":
        return array
    # A cast wraps silently, even when NumPy makes it from a list of its own integers or arrays.
    converted = array.astype(dtype)
    if (changed := converted != array).any():
        raise UsageError(f"{what} holds {array[changed][0]}, which is out of bounds for {dtype}.")
    return converted
