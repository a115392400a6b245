"""The shapes that the fused attention operators return when some of their sizes are open."""

from __future__ import annotations

import onnx_ir as ir

from rebatch.graph import queries
from rebatch.graph.shapes import Shape, fixed_shape_of, shape_of

# The inputs that hold a cache. The outputs from the second on return them, in the same order.
_CACHES = {
    ("", "Attention"): (4, 5),
    ("com.microsoft", "Attention"): (4,),
    ("com.microsoft", "QAttention"): (8,),
    ("com.microsoft", "MultiHeadAttention"): (6, 7),
    ("com.microsoft", "GroupQueryAttention"): (3, 4),
}


def corrected_shapes(node: ir.Node) -> dict[ir.Value, Shape | None]:
    """Inference reads an open size as 0, also in sums, or gives up on the whole output."""
    if not queries.operator(node).endswith("Attention"):
        return {}
    inputs = [fixed_shape_of(value) for value in node.inputs if value is not None]
    # GroupQueryAttention's cache grows to the total length, which may be given at run time.
    grows = node.op_type == "GroupQueryAttention" and queries.constant(node.inputs[6]) is None
    if None not in inputs and not grows:
        return {}
    if shape_of(node.inputs[0]) is None:  # then the inferred ranks are guesses too
        return dict.fromkeys(node.outputs)
    return {value: _trusted_shape(node, index) for index, value in enumerate(node.outputs)}


def _trusted_shape(node: ir.Node, index: int) -> Shape | None:
    caches = dict(enumerate(_CACHES.get((node.domain, node.op_type), ()), 1))
    past = queries.optional_input(node, caches[index]) if index in caches else None
    shape = shape_of(past) or shape_of(node.outputs[index])
    if not shape:
        return _samples_and_rank(node) if index in caches else shape
    trusted = [size or None for size in shape]
    if index:  # the length of a cache, or the number of keys in the attention weights
        trusted[-1 if index == 3 else -2] = None
    return trusted


def _samples_and_rank(node: ir.Node) -> Shape:
    """A new cache is [N, heads, T, size]. One that holds keys and values has two of those."""
    samples = (shape_of(node.inputs[0]) or [None])[0]
    holds_both = len(_CACHES[node.domain, node.op_type]) == 1
    return [*[2] * holds_both, samples, None, None, None]
