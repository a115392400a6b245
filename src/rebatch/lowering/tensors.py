"""Move values between ONNX's types, NumPy, Python and torch."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import to_torch_dtype
from torch import Tensor

from rebatch.errors import UsageError
from rebatch.runtime.arrays import Array

_T = ir.DataType
_FLOATS = (_T.FLOAT, _T.DOUBLE, _T.FLOAT16, _T.BFLOAT16)
COMPUTED = (*_FLOATS, _T.BOOL, _T.UINT8, _T.INT8, _T.INT16, _T.INT32, _T.INT64)
# torch can hold and move these, but computes little in them.
WIDE_UNSIGNED = (_T.UINT16, _T.UINT32, _T.UINT64)
_FLOAT8 = (_T.FLOAT8E4M3FN, _T.FLOAT8E4M3FNUZ, _T.FLOAT8E5M2, _T.FLOAT8E5M2FNUZ)
TYPES = {dtype: to_torch_dtype(dtype) for dtype in (*COMPUTED, *WIDE_UNSIGNED, *_FLOAT8)}
_BY_NUMBER = {int(dtype): torch_dtype for dtype, torch_dtype in TYPES.items()}
_BY_NUMPY = {dtype.numpy(): torch_dtype for dtype, torch_dtype in TYPES.items()}
_NUMPY = {torch_dtype: dtype for dtype, torch_dtype in _BY_NUMPY.items()}


def torch_type(number: int, like: Tensor) -> torch.dtype:
    """The type with this number in ONNX. For float32 it is the one that the module was moved to."""
    return like.dtype if number == 1 else _BY_NUMBER[number]


def limits(dtype: torch.dtype) -> torch.finfo | torch.iinfo:
    return torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)


def within(number: Any, dtype: torch.dtype) -> Any:
    """torch refuses a finite number that a type cannot hold, such as float32's limit in 16 bits."""
    if torch.jit.is_tracing() and isinstance(number, bool):  # a trace cannot fill with a bool
        return int(number)
    if isinstance(number, float) and dtype.is_floating_point and math.isfinite(number):
        largest = torch.finfo(dtype).max
        return max(-largest, min(number, largest))
    return number


def widened(x: Tensor) -> Tensor:
    """In float32 at least, for functions that torch lacks in narrower types, or that overflow."""
    return x if x.dtype == torch.float64 else x.float()


def is_empty(x: Tensor) -> bool:
    """A size that is symbolic or traced is taken not to be 0, so that nothing depends on it."""
    count = x.numel()
    return isinstance(count, int) and count == 0


def from_array(array: Array) -> Any:
    """A copy as a tensor. An array of a type that torch lacks, such as strings, stays as it is."""
    if array.dtype not in _BY_NUMPY:
        return array
    bits = np.array(array, order="C").view(f"int{8 * array.dtype.itemsize}")
    return torch.from_numpy(bits).view(_BY_NUMPY[array.dtype])


def to_array(tensor: Tensor) -> Array:
    """An array on the host, which may be a view of the tensor."""
    plain = tensor.detach().resolve_neg().cpu().contiguous()
    bits = plain.view(getattr(torch, f"int{8 * plain.element_size()}"))
    return bits.numpy().view(_NUMPY[plain.dtype])


def refuse_tracing(what: str) -> None:
    if torch.jit.is_tracing():
        raise UsageError(
            f"torch.jit.trace would keep this call's result of {what} for all later calls. Use the "
            "module as it is, or torch.compile without fullgraph."
        )


def refuse_traced(number: Any, what: str) -> None:
    """For a number on which Python decides. Only a trace makes a tensor of one."""
    if isinstance(number, Tensor):
        refuse_tracing(f"{what} that depends on the sizes")


def read(tensor: Tensor) -> list[Any]:
    """A tensor's values in Python, for which the host has to wait."""
    refuse_tracing("a node whose sizes or branch depend on the data")
    return tensor.reshape(-1).tolist()
