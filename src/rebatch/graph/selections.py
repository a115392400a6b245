"""Find where a graph computes `y[mask] = f(x[mask])`, and prove that f treats each item alone.

`x[mask]` is a list whose length differs between rows. But if item i of the result depends on item
i alone, the lists of all rows can be joined into one, and f needs no loop. One pass gives a role to
every value that comes from a mask. A single use that is not understood rules the mask out.
"""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Callable, Container
from dataclasses import dataclass, field

import onnx_ir as ir

from rebatch.graph import queries
from rebatch.graph.dependence import ancestors
from rebatch.graph.inference import ShapeAnalysis
from rebatch.graph.operators import is_random
from rebatch.graph.queries import attribute, integers
from rebatch.graph.shapes import dims_of, fully_fixed, rank_of, shape_of


class Role(enum.Enum):
    """What a value holds, where the mask has the rank R and selects N items."""

    COORDINATES = enum.auto()  # [R, N], as NonZero returns them
    PLACES = enum.auto()  # [N, R], as GatherND and ScatterND take them
    SHAPE_OF_PLACES = enum.auto()  # only N may be read, as R grows by the batch axis
    ITEMS = enum.auto()  # [N, ...], where each item is computed from its own place alone
    NUMBERS = enum.auto()  # [N, ...], where item i is filled with i
    OWN_INDICES = enum.auto()  # [N, ..., K], index tuples of which those of item i begin with i
    SHAPE_ONLY = enum.auto()  # [N, ...], of which only the shape may be read
    SIZES = enum.auto()  # sizes, among which is N
    COMMON = enum.auto()  # the same for all items, and for any N


_LISTS = (Role.ITEMS, Role.NUMBERS, Role.OWN_INDICES, Role.SHAPE_ONLY)
# These work along one axis of their first input, which by default is this one.
_DEFAULT_AXIS = {
    **dict.fromkeys(["Softmax", "LogSoftmax", "LayerNormalization", "LpNormalization"], -1),
    **dict.fromkeys(["ArgMax", "ArgMin", "Gather", "Split"], 0),
}


@dataclass
class Selections:
    nodes: set[ir.Node] = field(default_factory=set)  # all that lie between masks and writes
    # For each ScatterND that writes items back, the nodes that it needs, in the graph's order.
    writes: dict[ir.Node, list[ir.Node]] = field(default_factory=dict)
    # The inputs, by node and position, that are masks or tensors read or written under one.
    masked: set[tuple[ir.Node, int]] = field(default_factory=set)

    @functools.cached_property
    def needed(self) -> set[ir.Node]:
        return {node for nodes in self.writes.values() for node in nodes}


def find_selections(
    graph: ir.Graph,
    analysis: ShapeAnalysis,
    ragged: Container[ir.Value],
    is_elementwise: Callable[[ir.Node], bool],
) -> Selections:
    """The selections of an annotated graph whose items can be joined across rows."""
    proof = _Proof(analysis, ragged, is_elementwise)
    for node in graph:
        proof.visit(node)
    proof.ruled_out.update(proof.masks[v] for v in graph.outputs if v in proof.masks)
    proven = [node for node, mask in proof.visited.items() if mask not in proof.ruled_out]
    order = {node: k for k, node in enumerate(proven) if node not in proof.writes}
    return Selections(
        set(order),
        {n: _needed_by(n, order) for n in proven if n not in order},
        {(node, 0) for node in proof.entries | proof.writes},
    )


def _needed_by(write: ir.Node, order: dict[ir.Node, int]) -> list[ir.Node]:
    found = ancestors([write], lambda node: (v for v in node.inputs if v and v.producer() in order))
    return sorted(found - {write}, key=order.__getitem__)


class _Proof:
    """A value without a role counts as `COMMON`. The engine checks that all rows share it."""

    def __init__(
        self,
        analysis: ShapeAnalysis,
        ragged: Container[ir.Value],
        is_elementwise: Callable[[ir.Node], bool],
    ) -> None:
        self._analysis, self._ragged, self._is_elementwise = analysis, ragged, is_elementwise
        self._roles: dict[ir.Value | None, Role] = {}
        self._counts: set[object] = set()  # the names that inference has given to an N
        self.masks: dict[ir.Value, ir.Value] = {}  # the mask that each value with a role comes from
        self.visited: dict[ir.Node, ir.Value] = {}  # the same for nodes
        self.ruled_out: set[ir.Value] = set()
        self.entries: set[ir.Node] = set()
        self.writes: set[ir.Node] = set()

    def visit(self, node: ir.Node) -> None:
        masks = {self.masks[v] for v in queries.operands(node) if v in self.masks}
        if all(value.const_value is not None for value in node.outputs):
            return
        if not masks:
            self._start(node)
        elif len(masks) > 1 or not self._follow(node, next(iter(masks))):
            self.ruled_out |= masks

    def _start(self, node: ir.Node) -> None:
        if queries.operator(node) == "NonZero" and node.outputs[0] in self._ragged:
            mask = node.inputs[0]
            if mask is not None and mask not in self._ragged and shape_of(mask):
                self.entries.add(node)
                self._record(node, _before_expanding(mask), Role.COORDINATES)

    def _follow(self, node: ir.Node, mask: ir.Value) -> bool:
        if node.domain or is_random(node) or queries.subgraphs(node):
            return False
        roles = [self._roles.get(value, Role.COMMON) for value in node.inputs]
        if node.op_type in ("GatherND", "ScatterND") and roles[1] is Role.PLACES:
            whole = node.inputs[0]
            if whole in self._roles or whole in self._ragged or attribute(node, "batch_dims"):
                return False
            if node.op_type == "ScatterND":
                self.visited[node] = mask
                self.writes.add(node)
                return roles[2] is Role.ITEMS and node.outputs[0] not in self._ragged
            self.entries.add(node)
            return self._record(node, mask, Role.ITEMS)
        role = self._role_of_sizes(node, roles) or self._role_of_list(node, roles)
        return role is not None and self._record(node, mask, role)

    def _record(self, node: ir.Node, mask: ir.Value, role: Role) -> bool:
        self.visited[node] = mask
        for value in node.outputs:
            self._roles[value], self.masks[value] = role, mask
            if role in _LISTS or role is Role.PLACES:
                shape = shape_of(value)
                if not shape or not isinstance(shape[0], str):
                    return False
                self._counts.add(shape[0])
        return not self._analysis.assumed_sizes(node)

    def _role_of_sizes(self, node: ir.Node, roles: list[Role]) -> Role | None:
        if set(roles) == {Role.COMMON}:
            return Role.COMMON
        if roles == [Role.COORDINATES] and node.op_type == "Transpose":
            return Role.PLACES if list(attribute(node, "perm", [1, 0])) == [1, 0] else None
        if roles == [Role.PLACES] and node.op_type == "Shape":
            return Role.SHAPE_OF_PLACES
        sizes = self._analysis.content(node.outputs[0])
        if sizes is None or None in sizes or len(node.outputs) > 1:
            return None
        if roles == [Role.SHAPE_OF_PLACES, Role.COMMON]:
            return Role.SIZES if self._counts.issuperset(sizes) else None
        reads_shape = node.op_type == "Shape" and roles[0] in _LISTS
        if reads_shape or set(roles) <= {Role.SIZES, Role.COMMON}:
            return Role.COMMON if self._counts.isdisjoint(sizes) else Role.SIZES
        return None

    def _role_of_list(self, node: ir.Node, roles: list[Role]) -> Role | None:
        first, others = roles[0], set(roles[1:]) - {Role.COMMON}
        lists = {role for role in roles if role is not Role.COMMON}
        if self._is_elementwise(node) or node.op_type in ("Clip", "PRelu", "Identity"):
            if lists.issubset(_LISTS) and all(self._lines_up(v, node) for v in node.inputs):
                return Role.ITEMS if lists == {Role.ITEMS} else Role.SHAPE_ONLY
            return None
        match node.op_type, roles:
            case "Range", [Role.COMMON, Role.SIZES, Role.COMMON]:
                counts_up = integers(node, "start", 0) == [0] and integers(node, "delta", 2) == [1]
                return Role.NUMBERS if counts_up else None
            case "ConstantOfShape", _:
                return Role.ITEMS if self._is_shape_of_list(node.inputs[0]) else None
            case "Expand", [Role.COMMON | Role.ITEMS | Role.NUMBERS, Role.SIZES]:
                target = node.inputs[1]
                fits = self._is_shape_of_list(target) and self._lines_up(node.inputs[0], node)
                if fits and dims_of(target) == (rank_of(node.outputs[0]),):
                    return Role.ITEMS if first is Role.COMMON else first
            case "Reshape", [Role.ITEMS | Role.NUMBERS, _]:
                keeps_items = self._is_shape_of_list(node.inputs[1]) or _infers_the_count(node)
                return first if keeps_items else None
            case "Unsqueeze", [Role.ITEMS | Role.NUMBERS, *_] if not others:
                return first if _spares_items(integers(node, "axes", 1), node.outputs[0]) else None
            case "Concat", [Role.NUMBERS, *rest] if set(rest) == {Role.ITEMS}:
                rank, dims = rank_of(node.outputs[0]), dims_of(node.inputs[0])
                is_last = rank > 1 and attribute(node, "axis") in (-1, rank - 1)
                return Role.OWN_INDICES if is_last and dims and dims[-1] == 1 else None
            case "Concat" | "GatherElements", _ if set(roles) == {Role.ITEMS}:
                axes = [attribute(node, "axis", 0)]
                return Role.ITEMS if _spares_items(axes, node.outputs[0]) else None
            case "ScatterND", [Role.ITEMS, Role.OWN_INDICES, Role.ITEMS]:
                return Role.ITEMS
            case "Slice", [Role.ITEMS, Role.COMMON, Role.SIZES, Role.COMMON]:  # x[:N] is all of x
                is_whole = integers(node, "starts", 1) == integers(node, "axes", 3) == [0]
                return Role.ITEMS if is_whole else None
            case _, [Role.ITEMS, *_] if not others and _works_within_items(node):
                return Role.ITEMS
        return None

    def _is_shape_of_list(self, value: ir.Value | None) -> bool:
        sizes = self._analysis.content(value) if self._roles.get(value) is Role.SIZES else None
        return bool(sizes and sizes[0] in self._counts and self._counts.isdisjoint(sizes[1:]))

    def _lines_up(self, operand: ir.Value | None, node: ir.Node) -> bool:
        """Whether broadcasting gives each item its own part of an operand, or the same part."""
        dims, rank = dims_of(operand), rank_of(node.outputs[0])
        if dims is None or not rank:
            return operand is None
        if self._roles.get(operand) in _LISTS:
            return len(dims) == rank
        return len(dims) < rank or dims[0] == 1


def _before_expanding(mask: ir.Value) -> ir.Value:
    """PyTorch expands a mask to the shape that it already has before it writes under it."""
    node = mask.producer()
    if node and queries.operator(node) == "Expand" and (source := node.inputs[0]):
        shape = shape_of(mask)
        if shape and None not in shape and shape == shape_of(source):
            return _before_expanding(source)
    return mask


def _spares_items(axes: list[int] | None, value: ir.Value | None) -> bool:
    """Whether these axes of a list are known, and the first is not among them."""
    rank = rank_of(value)
    return bool(axes and rank and all(axis % rank for axis in axes))


def _infers_the_count(reshape: ir.Node) -> bool:
    """Whether the target is [-1, ...], and the rest of it holds exactly one item."""
    target, dims = integers(reshape, "shape", 1), dims_of(reshape.inputs[0])
    item = fully_fixed(dims[1:]) if dims else None
    if not target or target[0] != -1 or item is None:
        return False
    return math.prod(target[1:]) == math.prod(item) > 0


def _works_within_items(node: ir.Node) -> bool:
    """Whether a node leaves alone the first axis of its first input, if the others are common."""
    name, items = node.op_type, node.inputs[0]
    rank = rank_of(items)
    if name in _DEFAULT_AXIS:
        weights = node.inputs[1:] if name == "LayerNormalization" else ()
        if any(dims_of(v) is None or rank_of(v) >= rank for v in weights if v is not None):
            return False
        return _spares_items([attribute(node, "axis", _DEFAULT_AXIS[name])], items)
    if name.startswith("Reduce") or name in ("Squeeze", "CumSum"):
        return _spares_items(integers(node, "axes", 1), items)
    if name == "Slice":
        return _spares_items(integers(node, "axes", 3), items)
    if name == "Pad":
        pads = integers(node, "pads", 1)
        return queries.optional_input(node, 3) is None and bool(pads and pads[::rank] == [0, 0])
    if name == "MatMul":
        return rank > 1 and rank_of(node.inputs[1]) in (1, 2)
    if name == "Gemm":
        bias = queries.optional_input(node, 2)
        return not attribute(node, "transA") and (bias is None or rank_of(bias) == 1)
    return False
