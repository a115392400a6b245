"""Operators that change a tensor's shape, and keep or repeat its elements."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from rebatch.lowering import tensors
from rebatch.lowering.call import Call, Code
from rebatch.lowering.registry import Sizes, invoke_with_operands, lowering, planned
from rebatch.runtime.faults import CHECK


@lowering("Identity", types=tensors.TYPES)
def identity(x: Any) -> Any:
    return x


@planned("Reshape", types=tensors.TYPES)
def plan_reshape(call: Call) -> Code:
    """The engine guards an assumption with a Reshape that fails, as `Builder.zero_unless` says."""
    name, data = call.node.name or "", call.constant(0)
    is_guard = name.startswith(CHECK) and data is not None and data.tolist() == [0]
    if is_guard and (shape := call.value(1)) is not None and not call.scope.is_on_host(shape):
        return call.invoke(guard, call.tensor(1), name.removeprefix(CHECK).partition("~")[0])
    return invoke_with_operands(call, reshape)


def reshape(x: Tensor, shape: Sizes, *, allowzero: int = 0) -> Tensor:
    if not allowzero:  # a size that is computed is taken not to be 0, so that it stays symbolic
        shape = [x.shape[k] if isinstance(n, int) and n == 0 else n for k, n in enumerate(shape)]
    return x.reshape(shape)


def guard(ones: Tensor, message: str) -> Tensor:
    """Zeros, or an error unless `ones` holds only ones. The host does not wait for either."""
    zeros = ones.new_zeros(1, 1)
    if torch.jit.is_tracing():  # a trace drops an assertion, and keeps an index
        return zeros[ones[:1] - 1]
    torch._assert_async(ones[0] == 1, message)
    return zeros


@lowering("Transpose", types=tensors.TYPES)
def transpose(x: Tensor, *, perm: list[int] | None = None) -> Tensor:
    return x.permute(list(range(x.dim()))[::-1] if perm is None else perm)


@lowering("Concat", types=tensors.TYPES)
def concat(*parts: Tensor, axis: int) -> Tensor:
    return torch.cat(parts, axis)
