"""Turn a batched ONNX model into a torch module.

Each node becomes one call of a function in `rules/`. A node without such a *lowering* runs in
onnxruntime on the host, so every operator is correct, and a lowering only adds speed and gradients.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from rebatch.errors import prefixed
from rebatch.files.load import load
from rebatch.lowering import rules  # noqa: F401 (fills the registry)
from rebatch.lowering.driver import lower_model
from rebatch.lowering.module import LoweredModule


def lower(path: Path, custom_op_libraries: Sequence[Path] = ()) -> LoweredModule:
    """The module holds its own copy of the weights. Nothing is compared with onnxruntime here."""
    model = load(path).model
    with prefixed(f"Cannot make a torch module of {path}."):
        return lower_model(model, custom_op_libraries)
