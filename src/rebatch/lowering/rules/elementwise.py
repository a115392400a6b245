"""Operators that compute each element from the same element of their operands."""

from __future__ import annotations

import torch
from torch import Tensor

from rebatch.lowering.registry import lowering


@lowering("Add")
def add(a: Tensor, b: Tensor) -> Tensor:
    return a + b


@lowering("Tanh")
def tanh(x: Tensor) -> Tensor:
    return torch.tanh(x)
