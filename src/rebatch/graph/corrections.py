"""The shapes that onnx's inference leaves out, or gives otherwise than onnxruntime's kernels do."""

from __future__ import annotations

import onnx_ir as ir

from rebatch.graph import einsum, queries
from rebatch.graph.evaluator import NodeEvaluator
from rebatch.graph.queries import attribute
from rebatch.graph.shapes import Shape, ValueShapes, dims_of, fixed_shape_of, shape_of

# Attention's inputs that hold a cache. The outputs from the second on return them, in order.
_CACHES = {
    ("", "Attention"): (4, 5),
    ("com.microsoft", "Attention"): (4,),
    ("com.microsoft", "QAttention"): (8,),
    ("com.microsoft", "MultiHeadAttention"): (6, 7),
    ("com.microsoft", "GroupQueryAttention"): (3, 4),
}


def corrected_shapes(node: ir.Node, evaluator: NodeEvaluator) -> ValueShapes:
    """The shapes to put in place of a node's inferred ones. A type that is missing is set."""
    name, outputs = queries.operator(node), [value for value in node.outputs if value.name != ""]
    if name.endswith("Attention"):
        return _attention_shapes(node)
    if node.domain == "ai.onnx.ml" and None in map(fixed_shape_of, outputs):
        return _probed_shapes(node, evaluator)
    if node.domain:
        return {}
    if _kernel_may_differ(node):
        return _probed_shapes(node, evaluator) or {
            value: [*shape[:2], *[None] * len(shape[2:])]
            for value in outputs
            if (shape := shape_of(value))
        }
    if name in ("RNN", "GRU", "LSTM"):
        ranks = zip(node.outputs, (4, 3, 3), strict=False)
        return {value: shape_of(value) or [None] * rank for value, rank in ranks}
    if name in ("MeanVarianceNormalization", "STFT") and (source := node.inputs[0]):
        node.outputs[0].type = source.type
        return {node.outputs[0]: _stft_shape(node) if name == "STFT" else shape_of(source)}
    if name == "Einsum":
        return {node.outputs[0]: einsum.output_sizes(node)}
    if _slices_backwards_to_the_end(node):
        return {node.outputs[0]: untouched_sizes(node)}
    return {}


def _probed_shapes(node: ir.Node, evaluator: NodeEvaluator) -> ValueShapes:
    outputs = (value for value in node.outputs if value.name != "")
    return dict(zip(outputs, map(list, evaluator.probe_shapes(node) or ()), strict=False))


def _kernel_may_differ(node: ir.Node) -> bool:
    """Whether onnx's inference and onnxruntime's kernel may round a spatial size differently."""
    if node.op_type in ("Resize", "Upsample"):
        scales = queries.constant(queries.optional_input(node, min(2, len(node.inputs) - 1)))
        return scales is not None and bool((scales % 1).any())
    pads_itself = attribute(node, "auto_pad", "NOTSET") != "NOTSET"
    if node.op_type.endswith("Pool"):
        is_dilated = "dilations" in node.attributes
        return bool(attribute(node, "ceil_mode")) or (pads_itself and is_dilated)
    return node.op_type == "ConvTranspose" and (pads_itself or "output_shape" in node.attributes)


def _slices_backwards_to_the_end(node: ir.Node) -> bool:
    """onnxruntime reads the largest integer as "to the end" for a negative step too."""
    if node.op_type != "Slice":
        return False
    ends, steps = queries.integers(node, "ends", 2), queries.integers(node, "steps", 4)
    bounds = zip(ends or (), steps or (), strict=False)
    return any(step < 0 and end in (2**31 - 1, 2**63 - 1) for end, step in bounds)


def untouched_sizes(node: ir.Node) -> Shape | None:
    """onnx gives up on every axis of a Slice, Pad or Tile once one bound is computed."""
    shape = shape_of(node.inputs[0]) if node.op_type in ("Slice", "Pad", "Tile") else None
    if not shape:
        return None
    axes = queries.integers(node, "axes", 3)
    starts = fixed_shape_of(queries.optional_input(node, 1))
    if node.op_type == "Slice" and axes == [] and starts:
        axes = list(range(starts[0]))
    touched = {axis % len(shape) for axis in axes} if axes else range(len(shape))
    return [None if axis in touched else size for axis, size in enumerate(shape)]


def _stft_shape(node: ir.Node) -> Shape:
    """[batch, frames, frequencies, 2], with None for what is not known.

    onnx gives no shape if a size is open, or for a real signal without a last axis of 1.
    """
    batch, samples = [*(shape_of(node.inputs[0]) or ()), None, None][:2]
    (step,) = queries.integers(node, "frame_step", 1) or [0]
    window = dims_of(queries.optional_input(node, 2))
    (length,) = queries.integers(node, "frame_length", 3) or (window or [None])[:1]
    if not length:
        return [batch, None, None, 2]
    bins = length // 2 + 1 if attribute(node, "onesided", 1) else length
    if not step or not isinstance(samples, int) or samples < length:
        return [batch, None, bins, 2]
    return [batch, (samples - length) // step + 1, bins, 2]


def _attention_shapes(node: ir.Node) -> ValueShapes:
    """Inference reads an open size as 0, also in sums, or gives up on the whole output."""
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
    return [2, samples, None, None, None] if holds_both else [samples, None, None, None]
