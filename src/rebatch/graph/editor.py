"""Add nodes, constants, inputs and outputs to a graph that exists.

An editor writes at one place, and makes editors for other places. This doubles a value for all that
read it, and makes the result an output too:

    editor = Editor(model.graph, "doubled/").after(value)
    doubled = editor.op("Mul", value, 2.0)
    editor.replace(value, doubled)
    editor.tap(doubled)
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from rebatch.graph import queries
from rebatch.runtime.arrays import Array

Operand = ir.Value | Array | Sequence[int] | float | None
_POOLED_BYTES = 256  # equal constants up to this size are stored once


class Editor:
    """Writes at the end of a prepared model's graph, under new names that begin with `prefix`.

    Editors that are at work on one graph together need different prefixes, unless one made the
    other.
    """

    def __init__(self, graph: ir.Graph, prefix: str) -> None:
        self.graph = self._main = graph  # `graph` is the one written to, and may be a subgraph
        self._anchor: ir.Node | None = None
        self._is_after = False
        self._made: set[ir.Node] = set()
        self._names = _unused_names(graph, prefix)
        self._constants: dict[tuple[Any, ...], ir.Value] = {}
        self._parents: dict[ir.Graph, ir.Node] = {}

    @property
    def opset(self) -> int:
        return self._main.opset_imports[""]

    def new_name(self) -> str:
        return next(self._names)

    # Places

    def before(self, node: ir.Node) -> Editor:
        return self._at(node.graph, node)

    def after(self, value: ir.Value) -> Editor:
        """An editor for the first place at which a value can be read."""
        if (node := value.producer()) is not None:
            return self._at(node.graph, node, is_after=True)
        return self._at(value.graph, next(iter(value.graph or ()), None))

    def at_end(self, graph: ir.Graph) -> Editor:
        return self._at(graph, None)

    def _at(self, graph: ir.Graph | None, anchor: ir.Node | None, is_after: bool = False) -> Editor:
        assert graph is not None
        other = copy.copy(self)
        other.graph, other._anchor, other._is_after, other._made = graph, anchor, is_after, set()
        return other

    # Additions

    def op(self, op_type: str, *inputs: Operand, domain: str = "", **attributes: Any) -> ir.Value:
        """Add a node with one result. Numbers and arrays among its inputs become constants.

        A keyword such as `axes` becomes an input where the model's opset has made it one.
        """
        operands = list(inputs)
        if domain:
            self._main.opset_imports.setdefault(domain, 1)
        elif attributes and onnx.defs.has(op_type, self.opset, ""):
            for k, formal in enumerate(onnx.defs.get_schema(op_type, self.opset).inputs):
                if formal.name in attributes:
                    operands += [*[None] * (k - len(operands)), attributes.pop(formal.name)]
        values = [v if v is None or isinstance(v, ir.Value) else self.constant(v) for v in operands]
        node = ir.node(op_type, values, attributes, domain=domain, name=self.new_name())
        node.outputs[0].name = node.name
        if self._anchor is None:
            self.graph.append(node)
        elif self._is_after:
            self._anchor.append(node)
            self._anchor = node
        else:
            self._anchor.prepend(node)
        self._made.add(node)
        return node.outputs[0]

    def like(self, node: ir.Node, *inputs: Operand) -> ir.Value:
        """Add a node with the operator and the attributes of `node`."""
        return self.op(node.op_type, *inputs, domain=node.domain, **node.attributes)

    def cast(self, value: Operand, dtype: ir.DataType) -> ir.Value:
        return self.op("Cast", value, to=int(dtype))

    def constant(self, content: Any, dtype: ir.DataType | None = None) -> ir.Value:
        """Store a weight in the main graph. An array keeps its type, unless one is given.

        Whole numbers become int64, and other numbers float32.
        """
        array = np.asarray(content, None if dtype is None else dtype.numpy())
        if dtype is None and not isinstance(content, np.ndarray):
            array = array.astype(np.float32 if array.size and array.dtype.kind == "f" else np.int64)
        key = (array.dtype, array.shape, array.tobytes()) if array.nbytes <= _POOLED_BYTES else None
        if key in self._constants:
            return self._constants[key]
        tensor = ir.tensor(array)
        value = ir.val(self.new_name(), tensor.dtype, ir.Shape(array.shape), const_value=tensor)
        self._main.register_initializer(value)
        return value if key is None else self._constants.setdefault(key, value)

    def branch(self, make: Callable[[Editor], ir.Value]) -> ir.Graph:
        """A branch for an `If`, which returns what `make` computes with the editor that it gets."""
        graph = ir.Graph([], [], nodes=[], name=self.new_name())
        graph.outputs.append(make(self.at_end(graph)))
        return graph

    def add_input(
        self, dtype: ir.DataType, shape: Sequence[int | None] | None = None, name: str = ""
    ) -> ir.Value:
        """Give the main graph another input."""
        value = ir.val(name or self.new_name(), dtype, None if shape is None else ir.Shape(shape))
        self._main.inputs.append(value)
        return value

    def add_result(self, node: ir.Node) -> ir.Value:
        """Give a node another output, to pass on one that was added to its subgraphs."""
        node.resize_outputs(len(node.outputs) + 1)
        node.outputs[-1].name = self.new_name()
        return node.outputs[-1]

    def tap(self, value: ir.Value) -> ir.Value:
        """Make a value an output of the main graph, through any `If` nodes, and return that output.

        A value in a branch needs a known type, and its output is empty if the branch is not taken.
        Before opset 11 the runtime may refuse that, as both branches had to return one shape.
        """
        graph, dtype = (value.producer() or value).graph, value.dtype
        while graph is not self._main:
            assert graph is not None
            parent = self._parent_of(graph)
            if parent.op_type != "If" or dtype is None:
                raise ValueError(f"Cannot tap {value.name!r}, which is in a loop or has no type.")
            for branch in queries.subgraphs(parent):
                result = value if branch is graph else np.zeros(0, dtype.numpy())
                branch.outputs.append(self.at_end(branch).op("Identity", result))
            graph, value = parent.graph, self.add_result(parent)
        if not value.is_graph_output():
            self._main.outputs.append(value)
        return value

    def _parent_of(self, graph: ir.Graph) -> ir.Node:
        if graph not in self._parents:
            nodes = queries.nested(self._main)
            self._parents.update((g, node) for node in nodes for g in queries.subgraphs(node))
        return self._parents[graph]

    # Replacements

    def replace_uses(self, old: ir.Value, new: ir.Value) -> None:
        """Make nodes read `new` in place of `old`, except the nodes that this editor has added."""
        for node, index in old.uses():
            if node not in self._made:
                node.replace_input_with(index, new)

    def replace_output(self, old: ir.Value, new: ir.Value) -> None:
        """Give `new` the name and description of `old`, and its places among a graph's outputs."""
        new.name, old.name = old.name, self.new_name()
        new.type, new.shape, new.doc_string = old.type, old.shape, old.doc_string
        new.metadata_props.update(old.metadata_props)
        if old.is_graph_output() and (graph := old.graph) is not None:
            graph.outputs[:] = [new if value is old else value for value in graph.outputs]

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Do both of the above, so that only this editor's nodes still read `old`."""
        self.replace_uses(old, new)
        self.replace_output(old, new)

    def replace_node(self, node: ir.Node, *results: ir.Value) -> None:
        """Remove a node, and put `results` in place of those outputs that it has."""
        for old, new in zip(node.outputs, results, strict=False):
            if old.name:
                self.replace(old, new)
        assert node.graph is not None
        node.graph.remove(node, safe=True)


def _unused_names(main: ir.Graph, prefix: str) -> Iterator[str]:
    taken: set[str | None] = set()
    for graph in (main, *main.subgraphs()):
        taken.update(graph.initializers, (value.name for value in graph.inputs))
        for node in graph:
            taken.update([node.name], (value.name for value in node.outputs))
    for number in itertools.count():
        if (name := f"{prefix}{number}") not in taken:
            yield name
