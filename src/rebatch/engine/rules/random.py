"""Random operators. Each row gets draws of its own, even where no input differs between rows."""

from __future__ import annotations

import onnx_ir as ir

from rebatch.engine import views
from rebatch.engine.call import Call
from rebatch.engine.driver import Context, Results
from rebatch.engine.registry import rule
from rebatch.engine.rules.common import batch_first_input, merge_into_sample_axis
from rebatch.engine.values import STACKED, Batched
from rebatch.graph.operators import is_random


@rule("RandomNormal", "RandomUniform")
def draw(context: Context, call: Call) -> Batched:
    builder, row = context.builder, call.row()
    layout = views.default_layout(row.shape)
    shape = builder.concat(builder.batch, row.fixed if layout is STACKED else row.fixed[1:])
    like = builder.op("Expand", builder.constant(0, ir.DataType.FLOAT), shape)
    attributes = {**call.node.attributes, "shape": None, "dtype": int(row.type)}
    return call.result(builder.op(f"{call.op_type}Like", like, **attributes), layout)


@rule("RandomNormalLike", "RandomUniformLike", "Bernoulli", "Dropout")
def draw_like(context: Context, call: Call) -> Results:
    x = call[0]
    if call.op_type == "Dropout" and len(call.node.outputs) == 1 and not is_random(call.node):
        return x
    layout = x.layout if isinstance(x, Batched) else views.default_layout(x.shape)
    return batch_first_input(context, call, layout)


@rule("Multinomial")
def multinomial(context: Context, call: Call) -> list[Batched]:
    return merge_into_sample_axis(context, call, 0)
