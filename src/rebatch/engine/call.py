"""A node as a rule sees it: its inputs, each batched or shared, and its results for one row."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from rebatch.engine.builder import Builder, Operand
from rebatch.engine.decline import Decline
from rebatch.engine.values import SHARED, Batched, Layout, Placement, Shared, Value
from rebatch.graph import queries


@dataclass
class Call:
    node: ir.Node
    inputs: list[Value | None]
    builder: Builder

    @property
    def op_type(self) -> str:
        return self.node.op_type

    def __getitem__(self, index: int) -> Value:
        if (value := self.optional(index)) is None:
            raise Decline(f"input {index} is missing")
        return value

    @property
    def operands(self) -> list[Value]:
        """All inputs, none of which may be missing."""
        return [self[index] for index in range(len(self.inputs))]

    def optional(self, index: int) -> Value | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def is_batched(self, *indices: int) -> bool:
        """Whether any of these inputs differs between rows."""
        return any(isinstance(self.optional(index), Batched) for index in indices)

    def batched(self, index: int = 0) -> Batched:
        if not isinstance(value := self[index], Batched):
            raise Decline(f"input {index} is shared, but others differ between rows")
        return value

    def shared(self, index: int) -> ir.Value | None:
        value = self.optional(index)
        if value is not None and not isinstance(value, Shared):
            raise Decline(f"input {index} differs between rows")
        return None if value is None else value.value

    def shared_except(self, *indices: int) -> list[Operand]:
        """The inputs, which must be shared, with None for the caller to replace at `indices`."""
        return [None if k in indices else self.shared(k) for k in range(len(self.inputs))]

    def attribute(self, name: str, default: Any = None) -> Any:
        return queries.attribute(self.node, name, default)

    def integers(self, name: str, index: int) -> list[int]:
        return required_integers(self.node, name, index)

    def row(self, index: int = 0) -> Value:
        """The shape and type that an output has for one row."""
        return Value.of(self.node.outputs[index])

    def emit(self, inputs: Sequence[Operand], **changes: Any) -> list[ir.Value]:
        """Emit this operator on other inputs. An attribute that is set to None is dropped."""
        node = self.node
        attributes = {**node.attributes, **changes}
        draft = self.builder.node(node.op_type, inputs, attributes, len(node.outputs), node.domain)
        draft.name = node.name
        for value, original in zip(draft.outputs, node.outputs, strict=True):
            if original.name == "":  # an optional output that is left out
                value.name = ""
        return draft.outputs

    def emit_batched(
        self, inputs: Sequence[Operand], layout: Layout, **changes: Any
    ) -> list[Batched]:
        """Emit this operator on other inputs, for which all its results have this layout."""
        outputs = self.emit(inputs, **changes)
        return [self.result(value, layout, index) for index, value in enumerate(outputs)]

    def result(self, value: ir.Value, layout: Layout, index: int = 0) -> Batched:
        row = self.row(index)
        if layout and row.shape is None and self.node.outputs[index].name != "":
            raise Decline("the rank of its result is not known")
        return row.batched(self.builder, value, layout)

    def results(self, values: Iterable[ir.Value], placements: Iterable[Placement]) -> list[Value]:
        return [
            self.shared_result(value, k) if place == SHARED else self.result(value, place, k)
            for k, (value, place) in enumerate(zip(values, placements, strict=False))
        ]

    def shared_result(self, value: ir.Value, index: int = 0) -> Shared:
        row = self.row(index)
        return Shared(row.shape, row.dtype, value, self.node.outputs[index].const_value)


def required_integers(node: ir.Node, name: str, index: int) -> list[int]:
    """A list that the opset makes an attribute or a constant input. Empty if omitted."""
    if (found := queries.integers(node, name, index)) is None:
        raise Decline(f"its `{name}` is computed at run time")
    return found
