"""Recurrent layers."""

from __future__ import annotations

from rebatch.engine.call import Call
from rebatch.engine.driver import Context
from rebatch.engine.registry import rule
from rebatch.engine.rules.common import merge_into_sample_axis
from rebatch.engine.values import STACKED, Batched


@rule("RNN", "GRU", "LSTM")
def recurrent(context: Context, call: Call) -> list[Batched]:
    # X is [T, N, C], the states are [D, N, H] and Y is [T, D, N, H], unless N comes first.
    axis = 0 if call.attribute("layout") else 1
    inputs, outputs = {0: axis, 4: 0, 5: axis, 6: axis}, {0: 2 * axis, 1: axis, 2: axis}
    # Behind an `If` on shapes the rank is often unknown, but here the operator fixes it.
    for k in (0, 5, 6):
        if (x := call.optional(k)) is not None and x.shape is None:
            stacked = context.view(x, STACKED)
            call.inputs[k] = Batched(
                (None,) * 3, x.dtype, context.builder, STACKED, {STACKED: stacked}
            )
    return merge_into_sample_axis(context, call, inputs, outputs)
