"""The shape of an STFT's result. onnx gives none for a real signal without a last axis of 1."""

from __future__ import annotations

import onnx_ir as ir

from rebatch.graph import queries
from rebatch.graph.shapes import Shape, dims_of, shape_of


def stft_sizes(node: ir.Node) -> Shape:
    """[batch, frames, frequencies, 2], with None for what is not known."""
    batch, samples = [*(shape_of(node.inputs[0]) or ()), None, None][:2]
    (step,) = queries.integers(node, "frame_step", 1) or [0]
    window = dims_of(queries.optional_input(node, 2))
    (length,) = queries.integers(node, "frame_length", 3) or (window or [None])[:1]
    if not length:
        return [batch, None, None, 2]
    bins = length // 2 + 1 if queries.attribute(node, "onesided", 1) else length
    if not step or not isinstance(samples, int) or samples < length:
        return [batch, None, bins, 2]
    return [batch, (samples - length) // step + 1, bins, 2]
