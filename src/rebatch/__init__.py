"""Convert batch-1 ONNX models to a dynamic batch: row i is what the original gives for row i."""

from __future__ import annotations

import importlib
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
    from rebatch.conversion import convert, inspect
    from rebatch.sources.export import export
    from rebatch.tuning.tuner import tune
    from rebatch.verification.verifier import verify

__version__ = "0.1.0"

# Importing onnx takes seconds on a shared file system, and neither planning a pipeline nor
# `rebatch --help` needs it, so these names load on first use.
_MODULES = {
    "convert": "rebatch.conversion",
    "inspect": "rebatch.conversion",
    "verify": "rebatch.verification.verifier",
    "tune": "rebatch.tuning.tuner",
    "export": "rebatch.sources.export",
}

__all__ = [
    "LoopError",
    "MismatchError",
    "ModelError",
    "RebatchError",
    "SurroundingsError",
    "UsageError",
    "convert",
    "export",
    "inspect",
    "tune",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'rebatch' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)
