"""Tell which models have the same graph apart from the values of their weights."""

from __future__ import annotations

from pathlib import Path

from rebatch.errors import prefixed
from rebatch.files.load import outline
from rebatch.graph.architecture import architecture


def architecture_of(path: Path) -> str:
    """A hash that such models share. A large model's weights stay on disk."""
    model = outline(path)
    with prefixed(f"Cannot convert {path}."):
        return architecture(model)
