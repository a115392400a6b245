"""Compute `y[mask] = f(x[mask])` once for the selected items of all rows, without a loop.

The nodes are copied as they are, but read the stacked mask and tensors. NonZero then puts the row's
number in front of each place, so every item is read from its own row and written back to it.
"""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from rebatch.engine.driver import Context
from rebatch.engine.values import SHARED, STACKED, Shared, Value
from rebatch.graph.selections import Selections


def join_selections(context: Context, graph: ir.Graph, found: Selections) -> Iterator[ir.Node]:
    """Emit the selections that can be joined, and yield every other node in its turn."""
    yielded: set[ir.Node] = set()
    joined: dict[ir.Value, ir.Value] = {}
    for node in graph:
        if node in found.writes:
            nodes = [*found.writes[node], node]
            if _can_join(context, nodes, found):
                _emit_joined(context, nodes, found, joined)
                context.loop.visited.update(nodes)
            else:
                left = [each for each in nodes if each not in yielded]
                yielded.update(left)
                context.loop.visited.difference_update(left)
                yield from left
        elif node not in found.nodes:
            yield node
        elif node not in found.needed:  # it is read only for sizes that are constants
            context.loop.visited.add(node)


def _can_join(context: Context, nodes: list[ir.Node], found: Selections) -> bool:
    masked = []
    for node in nodes:
        if node in context.facts.suspects:
            return False
        for k, value in enumerate(node.inputs):
            if value is None or value.producer() in found.nodes:
                continue
            if (node, k) in found.masked:
                masked.append(value)
            elif not isinstance(context.lookup(value), Shared):  # an item does not know its row
                return False
    return not context.loop.holds_back(masked)


def _emit_joined(
    context: Context, nodes: list[ir.Node], found: Selections, joined: dict[ir.Value, ir.Value]
) -> None:
    def operand(node: ir.Node, k: int) -> ir.Value | None:
        if (original := node.inputs[k]) is None:
            return None
        if original in joined and original.producer() in found.nodes:
            return joined[original]
        return context.view(
            context.lookup(original), STACKED if (node, k) in found.masked else SHARED
        )

    for node in nodes:
        if node.outputs[0] not in joined:
            inputs = [operand(node, k) for k in range(len(node.inputs))]
            draft = context.builder.node(node.op_type, inputs, node.attributes, len(node.outputs))
            joined.update(zip(node.outputs, draft.outputs, strict=True))
    (written,) = nodes[-1].outputs
    joined[written].name = written.name
    context.bind([written], [Value.of(written).batched(context.builder, joined[written], STACKED)])
