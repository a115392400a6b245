"""Write new nodes into a graph that exists."""

from __future__ import annotations

import itertools
from typing import Any

import onnx_ir as ir

from rebatch.engine.builder import Builder, Operand
from rebatch.engine.registry import MICROSOFT
from rebatch.graph import queries


class Splicer(Builder):
    """A builder whose drafts go into a model, under names that it does not use yet."""

    def __init__(self, model: ir.Model, prefix: str = "lowered") -> None:
        super().__init__(model.opset_imports)
        self._model = model
        taken = {value.name for node in queries.nested(model.graph) for value in node.outputs}
        for graph in model.graphs():
            taken.update(graph.initializers, (value.name for value in graph.inputs))
        names = (f"{prefix}/{number}" for number in itertools.count())
        self._free_names = (name for name in names if name not in taken)

    def number(self, content: Any) -> ir.Value:
        return self.constant(content, ir.DataType.FLOAT)

    def microsoft(self, op_type: str, *inputs: Operand, **attributes: Any) -> ir.Value:
        """Emit one of onnxruntime's own operators."""
        self._model.opset_imports.setdefault(MICROSOFT, 1)
        return self.node(op_type, inputs, attributes, domain=MICROSOFT).outputs[0]

    def insert_before(self, anchor: ir.Node) -> None:
        """Move the drafts into the graph."""
        for draft in self.drafts:
            for value in draft.inputs:
                if value is not None and value.name is None and value.const_value is not None:
                    value.name = next(self._free_names)
                    self._model.graph.register_initializer(value)
            name = draft.outputs[0].name = next(self._free_names)
            attributes = ir.convenience.convert_attributes(draft.attributes)
            anchor.prepend(
                ir.Node(
                    draft.domain,
                    draft.op_type,
                    draft.inputs,
                    attributes,
                    outputs=draft.outputs,
                    name=name,
                )
            )
        self.drafts = []

    def replace(self, node: ir.Node, result: ir.Value) -> None:
        """Put the drafts in place of a node. `result` takes over the name and uses of its own."""
        self.insert_before(node)
        old, graph = node.outputs[0], node.graph
        assert graph is not None
        result.name, result.type, result.shape = old.name, old.type, old.shape
        result.doc_string = old.doc_string
        result.metadata_props.update(old.metadata_props)
        ir.convenience.replace_all_uses_with(old, result, replace_graph_outputs=True)
        graph.remove(node, safe=True)
