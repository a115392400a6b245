"""Recognise the operators that exporters take apart, so that torch's fused kernels compute them."""

from __future__ import annotations

import onnx_ir as ir


def fuse(model: ir.Model) -> None:
    """`model` has its shapes inferred. Nodes that end up unused may stay, and are not lowered."""
