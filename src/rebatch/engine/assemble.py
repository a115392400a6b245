"""Turn a builder's drafts into a graph: drop what is unused, and name what is left."""

from __future__ import annotations

import collections
from collections.abc import Iterable
from typing import Any

import onnx_ir as ir

from rebatch.engine.builder import Builder, Draft
from rebatch.results import LoopedNode


class _Names:
    def __init__(self, reserved: Iterable[str]) -> None:
        self._taken = set(reserved)
        self._counts: collections.Counter[str] = collections.Counter()

    def unique(self, wanted: str | None, kind: str) -> str:
        stem = name = wanted or f"rebatch/{kind}"
        while name in self._taken:
            self._counts[stem] += 1
            name = f"{stem}~{self._counts[stem]}"
        self._taken.add(name)
        return name


class Assembly:
    """`graph` is the finished graph, and `looped` lists the nodes that it runs row by row."""

    def __init__(self, builder: Builder) -> None:
        self.looped: list[LoopedNode] = []
        self.grouped: list[str] = []
        self._named = {*builder.inputs, *builder.outputs}
        self._value_names = _Names(value.name or "" for value in self._named)
        self._node_names = _Names(())
        self._users: dict[ir.Value, set[Builder]] = {}
        self._graphs: dict[Builder, ir.Graph] = {}
        _prune(builder)
        self.graph = self._graph(builder, "main")
        # The runtime fuses a weight into its node only if both are in one graph.
        for value, users in self._users.items():
            self._graphs[users.pop() if len(users) == 1 else builder].register_initializer(value)

    def _graph(self, builder: Builder, name: str) -> ir.Graph:
        for value in builder.inputs:
            self._name(value, "input")
        nodes = [self._node(draft, builder) for draft in builder.drafts]
        self._graphs[builder] = ir.Graph(builder.inputs, builder.outputs, nodes=nodes, name=name)
        return self._graphs[builder]

    def _node(self, draft: Draft, builder: Builder) -> ir.Node:
        self.looped += draft.loops
        self.grouped += draft.groups
        for value in draft.inputs:
            if value is not None and value.const_value is not None:
                self._name(value, "constant")
                self._users.setdefault(value, set()).add(builder)
        for value in draft.outputs:
            if value.name != "":
                self._name(value, draft.op_type)
        attributes = [self._attribute(name, value) for name, value in draft.attributes.items()]
        return ir.Node(
            draft.domain,
            draft.op_type,
            draft.inputs,
            attributes,
            outputs=draft.outputs,
            name=self._node_names.unique(draft.name, draft.op_type),
        )

    def _attribute(self, name: str, value: Any) -> ir.Attr:
        if isinstance(value, Builder):
            return ir.AttrGraph(name, self._graph(value, name))
        return ir.convenience.convert_attribute(name, value)

    def _name(self, value: ir.Value, kind: str) -> None:
        if value not in self._named:
            self._named.add(value)
            value.name = self._value_names.unique(value.name, kind)


def _prune(builder: Builder) -> set[ir.Value | None]:
    """Keep the drafts that the outputs depend on. Returns every value that they read."""
    needed: set[ir.Value | None] = {*builder.outputs, *builder.checks}
    kept = []
    for draft in reversed(builder.drafts):
        if needed.isdisjoint(draft.outputs):
            continue
        bodies = [value for value in draft.attributes.values() if isinstance(value, Builder)]
        if draft.loops:
            _drop_unused_results(draft, bodies[0], needed)
        for body in bodies:
            needed |= _prune(body)
        needed.update(draft.inputs)
        kept.append(draft)
    builder.drafts = kept[::-1]
    return needed


def _drop_unused_results(loop: Draft, body: Builder, needed: set[ir.Value | None]) -> None:
    """A per-row loop is emitted before its consumers are known, so it returns every result."""
    carried = len(loop.inputs) - 2
    used = [k for k, value in enumerate(loop.outputs) if k < carried or value in needed]
    body.outputs = [body.outputs[0], *(body.outputs[k + 1] for k in used)]
    loop.outputs = [loop.outputs[k] for k in used]
