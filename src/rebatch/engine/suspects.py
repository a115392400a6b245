"""The nodes whose rules are not trusted, so that they run in a per-row loop."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from rebatch.graph import queries


@dataclass(frozen=True)
class Suspects:
    """Nodes are written as a mismatch names them: `label (Operator)`."""

    nodes: tuple[str, ...] = ()
    operators: tuple[str, ...] = ()  # every node of these operators is a suspect
    everything: bool = False  # the whole graph runs as it is in one loop, as with `loop_all`

    def __contains__(self, node: ir.Node) -> bool:
        return (
            node.op_type in self.operators
            or f"{queries.label(node)} ({node.op_type})" in self.nodes
        )

    def __str__(self) -> str:
        if self.everything:
            return "the whole original"
        return ", ".join([*self.nodes, *(f"every {name} node" for name in self.operators)])

    def has_operator(self, name: str) -> bool:
        """Whether a suspect is of this operator, whose name may start with its domain."""
        op_type = name.replace("::", ".").rpartition(".")[2]
        return op_type in (*self.operators, *map(_operator, self.nodes))

    def including(self, node: str) -> Suspects:
        """Add a node. The second node of one operator adds all of them, as layers repeat."""
        operator = _operator(node)
        if node in self.nodes or operator in self.operators:
            return self
        others = tuple(other for other in self.nodes if _operator(other) != operator)
        if others == self.nodes:
            return Suspects((*self.nodes, node), self.operators)
        return Suspects(others, (*self.operators, operator))


NO_SUSPECTS = Suspects()
EVERYTHING = Suspects(everything=True)


def _operator(node: str) -> str:
    return node.rpartition(" (")[2].removesuffix(")")
