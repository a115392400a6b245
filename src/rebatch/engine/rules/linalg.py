"""Matrix products."""

from __future__ import annotations

import string

import onnx_ir as ir

from rebatch.engine import views
from rebatch.engine.call import Call
from rebatch.engine.decline import Decline
from rebatch.engine.driver import Context
from rebatch.engine.registry import MICROSOFT, rule
from rebatch.engine.rules.common import (
    batch_first_input,
    batch_inputs,
    broadcast,
    input_views,
    layout_avoiding,
)
from rebatch.engine.values import STACKED, Batched, Shared, Value, shifted
from rebatch.graph.einsum import subscripts


def product(context: Context, call: Call, second: int = 1) -> Batched:
    """Batch an operator that multiplies its inputs 0 and `second` as MatMul does."""
    builder, a, b = context.builder, call[0], call[second]
    inputs = call.shared_except(0, second)

    def emit(x: ir.Value, y: ir.Value) -> ir.Value:
        inputs[0], inputs[second] = x, y
        return call.emit(inputs)[0]

    if isinstance(b, Shared) and b.rank <= 2:  # weights: the rows make one tall matrix
        layout = layout_avoiding(a, [-1])
        if b.rank == 2:
            return call.result(emit(context.view(a, layout), b.value), layout)
        # onnxruntime fuses a Transpose into a product with a vector, and then computes it wrongly.
        column = emit(context.view(a, layout), builder.unsqueeze(b.value, 1))
        return call.result(builder.squeeze(column, shifted(a.rank - 1, layout)), layout)
    # A vector is a matrix of one row on the left, and of one column on the right.
    left = views.unsqueezed(builder, a, [0] * (a.rank == 1))
    right = views.unsqueezed(builder, b, [1] * (b.rank == 1))
    (x, y), layout = broadcast(context, [left, right], used_axes=2)
    rank = max(left.rank, right.rank) + (layout is STACKED)
    added = [axis for axis, operand in ((rank - 2, a), (rank - 1, b)) if operand.rank == 1]
    return call.result(builder.squeeze(emit(x, y), *added), layout)


@rule("MatMul")
def matmul(context: Context, call: Call) -> Value:
    a, b = call[0], call[1]
    if isinstance(a, Shared) and a.shape and a.rank <= 2 and b.shape and b.rank == 1:
        # W @ x for each row is one product of all rows with the transpose of W.
        return context.apply("MatMul", b, context.apply("Transpose", a))
    return product(context, call)


@rule("FusedMatMul", "TransposeMatMul", domain=MICROSOFT)
def fused_matmul(context: Context, call: Call) -> list[Batched]:
    if call.attribute("transBatchA") or call.attribute("transBatchB"):
        raise Decline("it transposes its batch axes")
    if min(call[0].rank, call[1].rank) < 2:
        raise Decline("an operand is a vector")
    inputs, layout = broadcast(context, [call[0], call[1]], used_axes=2)
    return call.emit_batched(inputs, layout)


@rule("Gemm")
def gemm(context: Context, call: Call) -> Value:
    apply, a, b, c = context.apply, call[0], call[1], call.optional(2)
    bias_fits = c is None or (c.shape is not None and c.shape[:-1] in ((), (1,)))
    if not call.is_batched(1, 2) and bias_fits:
        return _with_taller_matrix(context, call)
    left, right = (
        apply("Transpose", x, perm=[1, 0]) if call.attribute(flag) else x
        for x, flag in ((a, "transA"), (b, "transB"))
    )

    def scaled(x: Value, name: str) -> Value:
        factor = call.attribute(name, 1.0)
        return x if factor == 1 else apply("Mul", x, context.constant(factor, x.type))

    y = scaled(apply("MatMul", left, right), "alpha")
    return y if c is None or call.attribute("beta") == 0 else apply("Add", y, scaled(c, "beta"))


@rule("FusedGemm", "QGemm", domain=MICROSOFT)
def fused_gemm(context: Context, call: Call) -> Batched:
    bias = call.optional(2 if call.op_type == "FusedGemm" else 6)
    if bias is not None and bias.dims[:-1] not in ((), (1,)):
        raise Decline("its bias is a matrix")
    return _with_taller_matrix(context, call)


def _with_taller_matrix(context: Context, call: Call) -> Batched:
    """Batch a Gemm whose first matrix alone differs between rows."""
    inputs = input_views(context, call, {0: call.attribute("transA", 0)})
    return call.result(call.emit(inputs)[0], 0)


@rule("BiasGelu", "FastGelu", "MatMulNBits", "MatMulBnb4", domain=MICROSOFT)
def along_last_axis(context: Context, call: Call) -> list[Batched]:
    return batch_first_input(context, call, layout_avoiding(call.batched(), [-1]))


@rule("Det")
@rule("Inverse", domain=MICROSOFT)
def of_matrices(context: Context, call: Call) -> list[Batched]:
    return batch_first_input(context, call, layout_avoiding(call.batched(), [-2, -1]))


@rule("Einsum")
def einsum(context: Context, call: Call) -> list[Batched]:
    equation, (terms, output) = call.attribute("equation"), subscripts(call.node)
    if label := _batch_label(call, terms, output):
        layouts = {k: term.index(label) for k, term in enumerate(terms) if label in term}
        return call.emit_batched(input_views(context, call, layouts), output.index(label))
    letter = next((free for free in string.ascii_letters if free not in equation), None)
    if letter is None:
        raise Decline("its equation uses every letter")
    positions = [k for k in range(len(terms)) if call.is_batched(k)]
    terms = [letter + term if k in positions else term for k, term in enumerate(terms)]
    equation = f"{','.join(terms)}->{letter}{output}"
    return batch_inputs(context, call, positions, STACKED, equation=equation)


def _batch_label(call: Call, terms: list[str], output: str) -> str | None:
    """The label of the axis that has the batch, if the equation keeps its positions apart."""
    batched = [(x, t) for x, t in zip(call.inputs, terms, strict=True) if isinstance(x, Batched)]
    first, term = batched[0]
    if first.layout is STACKED or "." in "".join(terms):
        return None
    label = term[first.layout]
    only_in_batched = all(t.count(label) == call.is_batched(k) for k, t in enumerate(terms))
    if label not in output or not only_in_batched:
        return None
    sizes = {x.dims[t.index(label)] for x, t in batched}  # a size of 1 may be broadcast
    return label if len(batched) == 1 or (len(sizes) == 1 and None not in sizes) else None
