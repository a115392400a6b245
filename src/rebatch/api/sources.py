"""Get the ONNX file of a checkpoint that is not one on this machine yet.

Planning a pipeline uses this module too, so onnx and torch are imported only where they are needed.
"""

from __future__ import annotations

from pathlib import Path

from rebatch.settings import Factory
from rebatch.sources.hub import SCHEME as HUB_SCHEME
from rebatch.sources.hub import HubFile
from rebatch.sources.hub import fetch as fetch_from_hub
from rebatch.sources.hub import resolve as list_on_hub

__all__ = [
    "HUB_SCHEME",
    "HubFile",
    "architecture_of",
    "export_pytorch",
    "fetch_from_hub",
    "list_on_hub",
    "write_demo",
]


def architecture_of(path: Path) -> str:
    """A hash of the model's graph, apart from the values of its weights, which are not read."""
    from rebatch.files.load import outline
    from rebatch.graph.architecture import architecture

    return architecture(outline(path))


def write_demo(name: str, path: Path, seed: int) -> None:
    from rebatch import demo

    demo.write(name, path, seed)


def export_pytorch(location: str, factory: Factory | None, path: Path) -> None:
    """`location` is a saved program, unless a `factory` builds the module."""
    from rebatch.sources.pytorch import Module

    Module.load(location, factory).export(path)
