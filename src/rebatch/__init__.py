"""Convert batch-1 ONNX models to a dynamic batch: row i is what the original gives for row i."""

from __future__ import annotations

import importlib
import os
from typing import TYPE_CHECKING, Any

from rebatch.errors import (
    LoopError,
    MismatchError,
    ModelError,
    RebatchError,
    SurroundingsError,
    UsageError,
)

if TYPE_CHECKING:
    from rebatch.api.bench import bench
    from rebatch.api.chain import chain
    from rebatch.api.convert import convert, inspect
    from rebatch.api.export import export
    from rebatch.api.load import load
    from rebatch.api.optimize import optimize
    from rebatch.api.to_torch import to_torch
    from rebatch.api.tune import tune
    from rebatch.api.verify import verify
    from rebatch.pipeline.applying.controller import apply

__version__ = "0.3.0"

# onnxruntime reads this only as it is first imported, which any module of the package may do.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Importing onnx takes seconds on a shared file system, and neither planning a pipeline nor
# `rebatch --help` needs it, so these names load on first use.
_MODULES = {
    "apply": "rebatch.pipeline.applying.controller",
    "bench": "rebatch.api.bench",
    "chain": "rebatch.api.chain",
    "convert": "rebatch.api.convert",
    "export": "rebatch.api.export",
    "inspect": "rebatch.api.convert",
    "load": "rebatch.api.load",
    "optimize": "rebatch.api.optimize",
    "to_torch": "rebatch.api.to_torch",
    "tune": "rebatch.api.tune",
    "verify": "rebatch.api.verify",
}

__all__ = [
    "LoopError",
    "MismatchError",
    "ModelError",
    "RebatchError",
    "SurroundingsError",
    "UsageError",
    "apply",
    "bench",
    "chain",
    "convert",
    "export",
    "inspect",
    "load",
    "optimize",
    "to_torch",
    "tune",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'rebatch' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
