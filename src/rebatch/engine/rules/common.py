"""The ways of batching that many operators use."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import onnx
import onnx_ir as ir

from rebatch.engine import views
from rebatch.engine.builder import Operand
from rebatch.engine.call import Call
from rebatch.engine.decline import Decline
from rebatch.engine.driver import Context
from rebatch.engine.values import STACKED, Batched, Layout, Shared, Value, shifted
from rebatch.graph import queries
from rebatch.graph.evaluator import find_schema, node_proto, type_proto
from rebatch.graph.shapes import fully_fixed

WITHOUT_WHERE = {
    ir.DataType[name] for name in ("BOOL", "INT8", "INT16", "UINT16", "UINT32", "UINT64")
}


def input_views(context: Context, call: Call, layouts: Mapping[int, Layout]) -> list[Operand]:
    """The operator's inputs, with a view for each that `layouts` lists. The rest must be shared."""
    inputs = call.shared_except(*layouts)
    for k, value in enumerate(call.inputs):
        if value is not None and k in layouts:
            inputs[k] = context.view(value, layouts[k])
    return inputs


def batch_inputs(
    context: Context, call: Call, positions: Iterable[int], layout: Layout, **changes: Any
) -> list[Batched]:
    """Run the operator on views of these inputs. They and all its results have one layout."""
    inputs = input_views(context, call, dict.fromkeys(positions, layout))
    return call.emit_batched(inputs, layout, **changes)


def batch_first_input(
    context: Context, call: Call, layout: Layout, **changes: Any
) -> list[Batched]:
    """Run the operator on a view of its first input. The others must be shared."""
    return batch_inputs(context, call, [0], layout, **changes)


def merge_into_sample_axis(context: Context, call: Call, *positions: int) -> list[Batched]:
    """Merge the batch into the first axis of these inputs, such as the N of a Conv's NCHW."""
    return batch_inputs(context, call, positions, 0)


def batch_beside_axis(
    context: Context, call: Call, axis: int, positions: Sequence[int] = (0,)
) -> list[Batched]:
    """Batch an operator that works along `axis` of these inputs, which have one rank."""
    layout = views.common_layout([call[k] for k in positions], [axis])
    return batch_inputs(context, call, positions, layout, axis=shifted(axis, layout))


def layout_avoiding(x: Value, used_axes: Collection[int]) -> Layout:
    return views.common_layout([x], used_axes)


def layout_without(x: Value, layout: Layout, axes: Iterable[int]) -> Layout:
    """What a layout of `x` becomes when these axes are removed."""
    return layout if layout is STACKED else layout - sum(x.axis(axis) < layout for axis in axes)


def broadcast(
    context: Context, operands: Sequence[Value], used_axes: int = 0
) -> tuple[list[ir.Value], Layout]:
    """Views that broadcast as the rows do, with no batch on the last `used_axes` axes.

    Shared operands are left as they are, since broadcasting aligns axes from the back.
    """
    batched = [x for x in operands if isinstance(x, Batched)]
    if len(batched) == 1 and all(x.shape == () for x in operands if x is not batched[0]):
        layout = layout_avoiding(batched[0], range(-used_axes, 0))
        return [_operand(context, x, layout) for x in operands], layout
    rank = max(x.rank for x in operands)
    aligned = [
        views.with_rank(context.builder, x, rank) if isinstance(x, Batched) else x for x in operands
    ]
    # The operands of full rank decide the layout. Those of lower rank adapt to it.
    leaders = [x for x in batched if x.rank == rank]
    leaders = leaders or [x for x in aligned if isinstance(x, Batched)]
    layout = views.common_layout(leaders, range(rank - used_axes, rank))
    if layout is not STACKED:
        back = layout - rank
        rows = [x.dims[back] for x in aligned if isinstance(x, Batched)]
        shared = {x.dims[back] for x in aligned if isinstance(x, Shared) and x.rank >= -back}
        if shared - {1} or (len(rows) > 1 and (None in rows or len(set(rows)) > 1)):
            layout = STACKED
    return [_operand(context, x, layout) for x in aligned], layout


def _operand(context: Context, x: Value, layout: Layout) -> ir.Value:
    return x.value if isinstance(x, Shared) else context.view(x, layout)


def batch_in_front(
    context: Context, call: Call, value: ir.Value, position: int, index: int = 0
) -> Batched:
    """Make a stacked result from a tensor that has the batch as an extra axis at `position`."""
    if position:
        value = context.builder.move_axis(value, call.row(index).rank + 1, position, 0)
    return call.result(value, STACKED, index)


def reshape(context: Context, x: Value, shape: Sequence[int]) -> Value:
    return context.apply("Reshape", x, list(shape))


def select(context: Context, condition: Value, chosen: Value, other: Value) -> Value:
    """Apply Where, also to the types for which onnxruntime has no Where kernel."""
    if chosen.type not in WITHOUT_WHERE:
        return context.apply("Where", condition, chosen, other)
    wide = (context.cast(x, ir.DataType.INT64) for x in (chosen, other))
    return context.cast(context.apply("Where", condition, *wide), chosen.type)


def affine(context: Context, x: Value, scale: Value, bias: Value | None) -> Value:
    x = context.apply("Mul", x, scale)
    return x if bias is None else context.apply("Add", x, bias)


def per_channel(context: Context, parameter: Value, x: Value) -> Value:
    """A parameter of the shape [C], made to broadcast against an `x` of [N, C, ...]."""
    return views.unsqueezed(context.builder, parameter, range(1, x.rank - 1))


def expand_like(context: Context, x: Value, like: Value) -> Value:
    if x.shape == like.shape and fully_fixed(x.shape) is not None:
        return x
    return context.apply("Expand", x, context.apply("Shape", like))


def batch_function_body(context: Context, call: Call) -> list[Value]:
    """Batch the simpler operators by which the standard defines this one."""
    node, opsets = call.node, context.builder.opsets
    schema = find_schema(node, opsets)
    if schema is None:
        raise Decline("the operator has no definition in this opset")
    proto = onnx.FunctionProto.FromString(_definition(schema, node, opsets[""]))
    del proto.output[len(node.outputs) :]  # listed, but not computed unless the node has them
    function = ir.serde.deserialize_function(proto)
    defaults = {
        name: ir.serde.deserialize_attribute(formal.default_value)
        for name, formal in schema.attributes.items()
        if formal.default_value.type
    }
    _resolve_attributes(function, defaults | dict(node.attributes))
    for formal, value in zip(function.inputs, call.inputs, strict=False):
        if value is not None:
            context.placeholder(value, formal)
    for inner in function:
        context.facts.analysis.annotate([inner])
        context.dispatch(inner)
    return [context.lookup(value) for value in function.outputs]


def _definition(schema: Any, node: ir.Node, opset: int) -> bytes:
    """The serialised function. onnx's type stubs lack the methods that give it."""
    versions = (*schema.function_opset_versions, *schema.context_dependent_function_opset_versions)
    if (version := max((v for v in versions if v <= opset), default=None)) is None:
        raise Decline("the operator has no definition in this opset")
    if not schema.has_context_dependent_function:
        return schema.get_function_with_opset_version(version)
    types = [type_proto(value).SerializeToString() for value in node.inputs]
    return schema.get_context_dependent_function_with_opset_version(
        version, node_proto(node).SerializeToString(), types
    )


def _resolve_attributes(function: ir.Function, given: Mapping[str, ir.Attr]) -> None:
    for node in queries.nested(function):
        for name, found in list(node.attributes.items()):
            if found.ref_attr_name is not None:
                del node.attributes[name]
                if (value := given.get(found.ref_attr_name)) is not None:
                    node.attributes[name] = ir.Attr(name, value.type, value.value)
