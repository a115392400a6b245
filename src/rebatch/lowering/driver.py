"""Walk a graph, and write a line for each node: its lowering, or else a call of onnxruntime."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir

from rebatch.graph import queries
from rebatch.graph.inference import ShapeAnalysis
from rebatch.graph.prepare import prepare
from rebatch.graph.shapes import declared_shape
from rebatch.lowering import patterns, sizes, tensors
from rebatch.lowering.call import Call, Code, Unsupported
from rebatch.lowering.host import HostNode
from rebatch.lowering.module import LoweredModule
from rebatch.lowering.registry import LOWERINGS
from rebatch.lowering.writing import LIKE, Writer, literal
from rebatch.runtime.faults import CHECK


def lower_model(model: ir.Model, libraries: Sequence[Path] = ()) -> LoweredModule:
    """`model` is changed, and cannot be used again."""
    graph, count = model.graph, len(model.graph.outputs)
    # Nothing reads the results of some of the engine's checks, which have to run all the same.
    graph.outputs.extend(n.outputs[0] for n in graph if (n.name or "").startswith(CHECK))
    prepare(model)
    shapes = {value: declared_shape(value) for value in graph.inputs}
    ShapeAnalysis(model.opset_imports).annotate_for(graph, shapes)
    patterns.fuse(model)
    writer = Writer()
    driver = _Driver(model, libraries, writer)
    names = [value.name or "" for value in graph.inputs]
    parameters = [Code(writer.plain_name(name)) for name in names]
    driver.bind(graph.inputs, parameters)
    with writer.definition("forward", ["self", *(code.text for code in parameters)]):
        declared = [
            [value.name, ["any" if size is None else size for size in shape], code]
            for (value, shape), code in zip(shapes.items(), parameters, strict=True)
            if shape and isinstance(value.type, ir.TensorType)
        ]
        writer.line(writer.expression(sizes.require_shapes, declared).text)
        driver.write_nodes(graph)
        results = [driver.tensor(value).text for value in graph.outputs[:count]]
        writer.line(f"return {', '.join(results)}")
    module = writer.module()
    module.input_names = names
    module.output_names = [value.name or "" for value in graph.outputs[:count]]
    module.host_nodes, module.waits = driver.host_nodes, driver.waits
    return module


class _Driver:
    """The `Scope` of every call. A value is a constant, a tensor, or sizes on the host."""

    like = LIKE

    def __init__(self, model: ir.Model, libraries: Sequence[Path], writer: Writer) -> None:
        self._model, self._libraries, self._writer = model, libraries, writer
        self.weight, self.expression = writer.weight, writer.expression
        self.opset = model.opset_imports[""]
        self._codes: dict[ir.Value, Code] = {}
        self._on_host: set[ir.Value] = set()
        self._nodes: list[ir.Node] = []  # the node in hand, after those around it
        self.host_nodes: list[str] = []
        self.waits: str | None = None  # the first reason for which the host waits

    def bind(self, values: Sequence[ir.Value], codes: Sequence[Code]) -> None:
        self._codes |= dict(zip(values, codes, strict=True))

    def write_nodes(self, graph: ir.Graph) -> None:
        """Write the nodes that the outputs need, and free each tensor after its last use."""
        needed, last_uses = set(graph.outputs), {}
        for node in reversed(graph):
            if any(value in needed and value.const_value is None for value in node.outputs):
                read = dict.fromkeys(queries.operands(node))
                last_uses[node] = [value for value in (*read, *node.outputs) if value not in needed]
                needed.update(read)
        for node, done in reversed(last_uses.items()):
            self._write_node(node)
            own = (v for v in done if v.producer() in last_uses and v not in self._on_host)
            if freed := [self._codes[value].text for value in own if value.const_value is None]:
                self._writer.line(f"{' = '.join(freed)} = None")

    def _write_node(self, node: ir.Node) -> None:
        self._nodes.append(node)
        call = Call(node, self)
        if (code := sizes.on_host(call)) is not None:
            self._on_host.update(node.outputs)
        else:
            code = self._lowered(call) or self._in_onnxruntime(call)
        targets = {value: self._writer.variable() for value in node.outputs}
        self._codes |= {v: target for v, target in targets.items() if v.const_value is None}
        self._writer.line(f"{', '.join(target.text for target in targets.values())} = {code.text}")
        self._nodes.pop()

    def _lowered(self, call: Call) -> Code | None:
        node = call.node
        if (lowering := LOWERINGS.get((node.domain, node.op_type))) is None:
            return None
        types = {value.dtype for value in (*node.inputs, *node.outputs) if value is not None}
        if not types <= {None, *tensors.COMPUTED, *lowering.types}:
            return None
        try:
            return lowering.plan(call)
        except Unsupported:
            return None

    def _in_onnxruntime(self, call: Call) -> Code:
        if queries.subgraphs(call.node):  # their weights have to be in the node's own copy
            ir.external_data.load_to_model(self._model)
        host = HostNode(call.node, self._model, self._libraries)
        self.host_nodes.append(host.label)
        self.note_wait("runs in onnxruntime")
        operands = map(self.tensor, HostNode.operands(call.node))
        return call.outputs_from(self.expression(host, LIKE, *operands))

    def is_on_host(self, value: ir.Value) -> bool:
        return value in self._on_host or value.const_value is not None

    def tensor(self, value: ir.Value, is_trained: bool = True) -> Code:
        if value in self._on_host:
            rank = 1 if value.shape is None else len(value.shape)
            dtype = int(value.dtype or ir.DataType.INT64)
            return self.expression(sizes.as_tensor, self._codes[value], rank, dtype, LIKE)
        if value not in self._codes:
            assert value.const_value is not None, "a graph defines each value before its use"
            array = value.const_value.numpy()
            self._codes[value] = self.weight(value.name or "", array, is_trained)
        return self._codes[value]

    def numbers(self, value: ir.Value) -> Code | list[Any]:
        if value.const_value is not None:
            array = value.const_value.numpy().reshape(-1)
            return (array if array.dtype.kind in "iub" else array.astype(float)).tolist()
        if value in self._on_host:
            return self._codes[value]
        self.note_wait("has a size, a setting or a condition that depends on the data")
        return self.expression(tensors.read, self._codes[value])

    def function(self, graph: ir.Graph, on_host: int = 0, flag: bool = False) -> Code:
        """Define a subgraph as a function that returns a list.

        It takes the first `on_host` inputs as sizes. With `flag`, it returns its first output so.
        """
        name, parameters = self._writer.variable(), [self._writer.variable() for _ in graph.inputs]
        self.bind(graph.inputs, parameters)
        self._on_host.update(graph.inputs[:on_host])
        with self._writer.definition(name.text, [code.text for code in parameters]):
            self.write_nodes(graph)
            results = [
                self.numbers(value) if flag and not k else self.tensor(value)
                for k, value in enumerate(graph.outputs)
            ]
            self._writer.line(f"return {literal(results)}")
        return name

    def note_wait(self, reason: str) -> None:
        node = self._nodes[-1]
        self.waits = self.waits or f"the node {queries.label(node)!r} ({node.op_type}) {reason}"
