"""Read an Einsum equation."""

from __future__ import annotations

from collections.abc import Hashable

import onnx_ir as ir

from rebatch.graph.queries import attribute
from rebatch.graph.shapes import Shape, Size, shape_of
from rebatch.graph.symbols import broadcast_size


def subscripts(node: ir.Node) -> tuple[list[str], str]:
    """The subscripts of each input, and those of the output."""
    left, arrow, output = attribute(node, "equation").replace(" ", "").partition("->")
    if not arrow:  # the output is implied: the letters that occur once, in order
        once = sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1)
        output = "..." * ("..." in left) + "".join(once)
    return left.split(","), output


def output_sizes(node: ir.Node) -> Shape | None:
    """The result's shape. onnx may infer a size of 1 where that size is in fact broadcast."""
    inputs, output = subscripts(node)
    found: dict[Hashable, Size] = {}
    for term, value in zip(inputs, node.inputs, strict=False):
        if (shape := shape_of(value)) is None:
            return None
        for label, size in zip(labels(term, len(shape) - len(term) + 3), shape, strict=False):
            found[label] = broadcast_size(found.get(label, 1), size)
    unnamed = sum(isinstance(label, int) for label in found)
    return [found.get(label) for label in labels(output, unnamed)]


def labels(term: str, unnamed: int) -> list[Hashable]:
    """A label for each axis. Those under an ellipsis are numbered from the back."""
    before, ellipsis, after = term.partition("...")
    return [*before, *range(-unnamed if ellipsis else 0, 0), *after]
