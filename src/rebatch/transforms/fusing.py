"""Put patterns of one row's graph into forms for which the runtime has a faster kernel.

onnxruntime misses these patterns, or finds them only where all sizes are fixed or the operands come
in one particular order. The results change by rounding at most.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence

import onnx_ir as ir

from rebatch.engine.suspects import NO_SUSPECTS, Suspects
from rebatch.engine.transform import Transform
from rebatch.graph import queries
from rebatch.graph.editor import Editor
from rebatch.graph.einsum import subscripts
from rebatch.graph.shapes import dims_of, fixed_shape_of
from rebatch.transforms.matching import exclusive_producer

_Rewrite = Callable[[Editor, ir.Node], ir.Value | None]
# For one row, a layer with fewer results gains less from a Gemm than its two Reshapes cost.
_FEWEST_RESULTS = 512


def streamline(transform: Transform, suspects: Suspects) -> None:
    """Make the rewrites that every conversion gets, which do not lose even at batch 1.

    Loops are to run nodes as the original does, and a rewrite may be what a retry has to mend.
    """
    if suspects == NO_SUSPECTS and not transform.settings.loop_all:
        transform.rewrite(lambda model: _apply(model, _ALWAYS))


def fuse(model: ir.Model) -> bool:
    """Make all rewrites in an annotated model, and return whether any pattern was replaced."""
    return _apply(model, _IF_FASTER)


def _apply(model: ir.Model, rewrites: Mapping[str, _Rewrite]) -> bool:
    editor, changed = Editor(model.graph, "fused/"), False
    for node in list(model.graph):
        if (rewrite := rewrites.get(queries.operator(node))) is None:
            continue
        if node.outputs[0].dtype != ir.DataType.FLOAT or _is_weight(node.outputs[0]):
            continue
        if (result := rewrite(editor.before(node), node)) is not None:
            operands = [value.producer() for value in node.inputs if value is not None]
            editor.replace_node(node, result)
            for operand in dict.fromkeys(operands):
                if operand and not any(v.uses() or v.is_graph_output() for v in operand.outputs):
                    model.graph.remove(operand, safe=True)
            changed = True
    return changed


def _large_product_with_bias(editor: Editor, add: ir.Node) -> ir.Value | None:
    """Open sizes would have to be computed at each run."""
    shape = fixed_shape_of(add.outputs[0])
    if shape is None or math.prod(shape) < _FEWEST_RESULTS:
        return None
    # In [T, 1, C] the batch would lie behind the places, and have to be moved for the Reshape.
    places = itertools.dropwhile(lambda size: size == 1, shape[:-1])
    return None if 1 in places else _product_with_bias(editor, add)


def _product_with_bias(editor: Editor, add: ir.Node) -> ir.Value | None:
    """`MatMul` and `Add` become a `Gemm`. Adding a short bias alone can cost as much as both."""
    for result, bias in (add.inputs, add.inputs[::-1]):
        product = exclusive_producer(result, "MatMul")
        if product is None or not _is_weight(bias) or _is_quantized(product):
            continue
        x, weight = product.inputs
        dims, sizes = dims_of(x), fixed_shape_of(weight)
        if not (_is_weight(weight) and sizes and len(sizes) == 2 and all(sizes)):
            continue
        # The runtime fuses a product of two matrices by itself.
        if dims is None or len(dims) < 3 or dims[:-1].count(None) > 1 or 0 in dims:
            continue
        if fixed_shape_of(bias) == sizes[1:]:
            rows = editor.op("Reshape", x, [-1, sizes[0]])
            shape = [*(size or -1 for size in dims[:-1]), sizes[1]]
            return editor.op("Reshape", editor.op("Gemm", rows, weight, bias), shape)
    return None


def _einsum_with_weight(editor: Editor, einsum: ir.Node) -> ir.Value | None:
    return _einsum_as_product(editor, einsum) if any(map(_is_weight, einsum.inputs)) else None


def _einsum_as_product(editor: Editor, einsum: ir.Node) -> ir.Value | None:
    """An `Einsum` of two operands becomes a `MatMul`, and a weight is rearranged only once."""
    terms, output = subscripts(einsum)
    if len(terms) != 2 or _is_quantized(einsum) or not (sizes := _label_sizes(einsum, terms)):
        return None
    operands = zip(terms, einsum.inputs, strict=True)
    (own, x), (other, y) = sorted(operands, key=lambda operand: _is_weight(operand[1]))
    stack = [label for label in own if label in other and label in output]
    summed = [label for label in own if label in other and label not in output]
    left, right = ([k for k in term if k not in stack + summed] for term in (own, other))
    labels = stack + left + right
    if not summed or sorted(labels) != sorted(output):
        return None

    def arranged(value: ir.Value, now: Sequence[str], wanted: Sequence[str]) -> ir.Value:
        perm = [now.index(label) for label in wanted]
        return value if perm == sorted(perm) else editor.op("Transpose", value, perm=perm)

    def matrices(value: ir.Value | None, term: str, *sides: list[str]) -> ir.Value:
        assert value is not None
        groups = [stack, *sides] if stack else sides
        shape = [math.prod(sizes[label] for label in group) for group in groups]
        return editor.op("Reshape", arranged(value, term, stack + sides[0] + sides[1]), shape)

    factors = matrices(x, own, left, summed), matrices(y, other, summed, right)
    result = editor.op("Reshape", editor.op("MatMul", *factors), [sizes[k] for k in labels])
    return arranged(result, labels, output)


def _label_sizes(einsum: ir.Node, terms: list[str]) -> dict[str, int] | None:
    """None if a size is open, zero or broadcast, or a term has an ellipsis or a diagonal."""
    sizes: dict[str, int] = {}
    for term, value in zip(terms, einsum.inputs, strict=True):
        shape = fixed_shape_of(value)
        if not shape or "." in term or len(set(term)) != len(term):
            return None
        for label, size in zip(term, shape, strict=True):
            if not size or sizes.setdefault(label, size) != size:
                return None
    return sizes


def _gather_of_slices(editor: Editor, gather: ir.Node) -> ir.Value | None:
    """`GatherElements` with one index repeated over a whole slice becomes a `Gather`."""
    data, repeated = gather.inputs
    if (expand := exclusive_producer(repeated, "Expand")) is None:
        return None
    indices = expand.inputs[0]
    whole, picked, given = map(fixed_shape_of, (data, repeated, indices))
    if not (whole and picked and given and all(picked)):
        return None
    axis = queries.attribute(gather, "axis", 0) % len(whole)
    along = tuple(picked[k] if k == axis else 1 for k in range(len(whole)))
    if given != along or picked != (*whole[:axis], picked[axis], *whole[axis + 1 :]):
        return None
    return editor.op("Gather", data, editor.op("Reshape", indices, [picked[axis]]), axis=axis)


def _gelu(editor: Editor, outer: ir.Node) -> ir.Value | None:
    """PyTorch writes x * (0.5 * (erf + 1)). The runtime knows a GELU as (x * 0.5) * (erf + 1)."""
    for x, halved in (outer.inputs, outer.inputs[::-1]):
        if (inner := exclusive_producer(halved, "Mul")) is None:
            continue
        for half, gate in (inner.inputs, inner.inputs[::-1]):
            number, add = queries.constant(half), exclusive_producer(gate, "Add")
            is_half = number is not None and number.size == 1 and number.item() == 0.5
            if is_half and add and any(exclusive_producer(term, "Erf") for term in add.inputs):
                return editor.op("Mul", editor.op("Mul", x, half), gate)
    return None


def _elu_from_exp(editor: Editor, elu: ir.Node) -> ir.Value:
    """The runtime's `Elu` takes one number at a time, and its `Exp` uses vector instructions."""
    x, alpha = elu.inputs[0], queries.attribute(elu, "alpha", 1.0)
    exponential = editor.op("Exp", editor.op("Min", x, 0.0))
    negative = editor.op("Sub", exponential, 1.0)
    if alpha != 1:
        negative = editor.op("Mul", negative, alpha)
    return editor.op("Add", editor.op("Relu", x), negative)


_ALWAYS: dict[str, _Rewrite] = {
    "Add": _large_product_with_bias,
    "Einsum": _einsum_with_weight,
    "Mul": _gelu,
}
# These add nodes, which cost more than they save in a small batch, so tuning has to time them.
_IF_FASTER: dict[str, _Rewrite] = _ALWAYS | {
    "Add": _product_with_bias,
    "Einsum": _einsum_as_product,
    "Elu": _elu_from_exp,
    "GatherElements": _gather_of_slices,
}


def _is_quantized(product: ir.Node) -> bool:
    """The runtime picks an integer kernel, which rounds differently, by the nodes around it."""
    sources = (value.producer() for value in product.inputs if value is not None)
    return any(node and node.op_type == "DequantizeLinear" for node in sources)


def _is_weight(value: ir.Value | None) -> bool:
    return value is not None and value.const_value is not None
