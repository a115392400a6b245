"""Recurrent layers."""

from __future__ import annotations

from rebatch.engine.call import Call
from rebatch.engine.driver import Context
from rebatch.engine.registry import rule
from rebatch.engine.rules.common import input_views
from rebatch.engine.values import STACKED, Value


@rule("RNN", "GRU", "LSTM")
def recurrent(context: Context, call: Call) -> list[Value]:
    # X is [T, N, C], the states are [D, N, H] and Y is [T, D, N, H], unless N comes first.
    axis = 0 if call.attribute("layout") else 1
    # Behind an `If` on shapes the rank is often unknown, but here the operator fixes it.
    for k in (0, 5, 6):
        if (x := call.optional(k)) is not None and x.shape is None:
            stacked = context.view(x, STACKED)
            call.inputs[k] = Value((None,) * 3, x.dtype).batched(context.builder, stacked, STACKED)
    inputs = input_views(context, call, {0: axis, 4: 0, 5: axis, 6: axis})
    return call.results(call.emit(inputs), [2 * axis, axis, axis])
