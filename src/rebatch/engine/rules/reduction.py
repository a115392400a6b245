"""Operators that combine the elements along some axes."""

from __future__ import annotations

from collections.abc import Sequence

from rebatch.engine.builder import takes_input
from rebatch.engine.call import Call
from rebatch.engine.decline import Decline
from rebatch.engine.driver import Context, Results
from rebatch.engine.registry import MICROSOFT, rule
from rebatch.engine.rules.common import (
    batch_beside_axis,
    batch_first_input,
    batch_function_body,
    layout_avoiding,
    layout_without,
)
from rebatch.engine.values import STACKED, Batched, Layout, Value, shifted


def _layout_after(call: Call, layout: Layout, axes: Sequence[int]) -> Layout:
    return layout if call.attribute("keepdims", 1) else layout_without(call[0], layout, axes)


@rule("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceSumSquare")
@rule("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp")
def reduce(context: Context, call: Call) -> Results:
    builder, x, axes = context.builder, call.batched(), call.integers("axes", 1)
    if not axes and call.attribute("noop_with_empty_axes"):
        return batch_first_input(context, call, x.layout)
    # Where onnxruntime cannot infer the rank, it fuses a layer norm only if its means say -1.
    if x.shape and call.op_type != "ReduceMean":
        axes = [x.axis(axis) for axis in axes]
    # "All axes" means the row's, and must be spelled out to leave the batch alone.
    axes = axes or list(range(x.rank))
    layout = layout_avoiding(x, axes)
    view, moved = context.view(x, layout), [shifted(axis, layout) for axis in axes]
    changes = {}
    if not axes:  # a scalar
        view, moved, changes = builder.unsqueeze(view, 1), [1], {"keepdims": 0}
    if takes_input(call.op_type, "axes", builder.opset):
        value = call.emit([view, moved], **changes)[0]
    else:
        value = call.emit([view], axes=moved, **changes)[0]
    return call.result(value, _layout_after(call, layout, axes))


@rule("ArgMax", "ArgMin")
def arg_reduce(context: Context, call: Call) -> Batched:
    x, axis = call.batched(), call.attribute("axis", 0)
    layout = layout_avoiding(x, [axis])
    value = call.emit([context.view(x, layout)], axis=shifted(axis, layout))[0]
    return call.result(value, _layout_after(call, layout, [axis]))


@rule("TopK", "LpNormalization")
@rule("Softmax", "LogSoftmax", "Hardmax", since=13)
def along_axis(context: Context, call: Call) -> list[Batched]:
    return batch_beside_axis(context, call, call.attribute("axis", -1))


@rule("Softmax", "LogSoftmax", "Hardmax", until=13)
def flattening_softmax(context: Context, call: Call) -> list[Batched]:
    return over_trailing_axes(context, call, call.attribute("axis", 1))


@rule("QLinearSoftmax", domain=MICROSOFT)
def quantized_softmax(context: Context, call: Call) -> list[Batched]:
    return over_trailing_axes(context, call, call.attribute("axis", -1))


def over_trailing_axes(context: Context, call: Call, axis: int) -> list[Batched]:
    """Batch an operator that treats `axis` and all axes after it as one axis."""
    x = call.batched()
    layout = STACKED if x.shape is None else layout_avoiding(x, range(x.axis(axis), x.rank))
    return batch_first_input(context, call, layout, axis=shifted(axis, layout))


@rule("CumSum", "CumProd")
def cumulative(context: Context, call: Call) -> list[Batched]:
    x, (axis,) = call.batched(), call.integers("axis", 1)
    layout = layout_avoiding(x, [axis])
    return call.emit_batched([context.view(x, layout), shifted(axis, layout)], layout)


@rule("MeanVarianceNormalization", since=9)
def standardize(context: Context, call: Call) -> list[Batched]:
    """The standard's formula cancels when the mean is large, and the kernel's does not."""
    x = call.batched()
    # The kernel ignores axes that its input lacks, as the default ones are below rank 4.
    axes = [x.axis(axis) for axis in call.attribute("axes", (0, 2, 3)) if -x.rank <= axis < x.rank]
    if not axes:
        raise Decline("it names no axis of its input")
    layout = layout_avoiding(x, axes)
    return batch_first_input(context, call, layout, axes=[shifted(axis, layout) for axis in axes])


@rule("LogCumSumExp", "NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
def function_operator(context: Context, call: Call) -> list[Value]:
    return batch_function_body(context, call)
