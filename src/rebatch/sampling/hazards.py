"""Find the inputs whose extreme values could hang the runtime, crash it or exhaust its memory.

Elsewhere a bad value only makes the original raise an error, and the row is dropped.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from rebatch.graph import queries
from rebatch.graph.dependence import content_operands, depends_on

# The operands that set the size of an operator's result, or the number of its steps.
_SIZE_OPERANDS = {
    **dict.fromkeys(["ConstantOfShape", "Loop", "HannWindow", "HammingWindow"], (0,)),
    **dict.fromkeys(["Expand", "Tile", "OneHot", "Pad", "Upsample", "CenterCropPad"], (1,)),
    **dict.fromkeys(["AffineGrid", "Col2Im", "DFT", "RoiAlign", "MaxRoiPool"], (1,)),
    **dict.fromkeys(["Range", "MelWeightMatrix"], (0, 1, 2)),
    **{"Resize": (1, 2, 3), "STFT": (1, 3), "BlackmanWindow": (0,)},
}
# The results of these are small whatever their operands hold.
_BOUNDED = {
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN", "IsInf"),
    *("ArgMax", "ArgMin", "NonZero", "NonMaxSuppression"),
}
# These read memory at their integer operands, as may any operator from outside the standard.
_TRUSTING = {"MaxUnpool", "RoiAlign", "RotaryEmbedding", "TensorScatter", "Attention"}
# RoiAlign samples every pixel of a box, unless it is given a number of samples.
_MAX_BOX_PIXELS, _MAX_COORDINATE = 1e3, 1e12
_QUANTISED = {ir.DataType.INT8, ir.DataType.UINT8}


@dataclass(frozen=True)
class Hazards:
    """Names of inputs."""

    keep_small: set[str]  # these may be negative, but not huge, tiny or NaN
    keep_ordinary: set[str]  # these may have no extreme value at all

    def allow_any_value(self, name: str) -> bool:
        return name not in self.keep_small and name not in self.keep_ordinary


def box_limits(graph: ir.Graph) -> dict[str, float]:
    """The largest safe coordinate of the boxes that can be computed without any RoiAlign."""
    nodes = [node for node in graph if queries.operator(node) == "RoiAlign"]
    crops = {node.outputs[0] for node in nodes}
    limits: dict[str, float] = {}
    for node in nodes:
        boxes = node.inputs[1]
        if boxes is None or not boxes.name or not boxes.producer() or depends_on([boxes], crops):
            continue
        limit = _MAX_COORDINATE if queries.attribute(node, "sampling_ratio") else _MAX_BOX_PIXELS
        limit /= max(abs(queries.attribute(node, "spatial_scale", 1.0)), 1e-3)
        limits[boxes.name] = min(limit, limits.get(boxes.name, limit))
    return limits


def find_hazards(graph: ir.Graph, screened: Container[str] = ()) -> Hazards:
    """The types in `graph` must have been inferred. The caller checks the `screened` boxes."""
    nodes = list(queries.nested(graph))
    crops = [node for node in graph if node.op_type == "RoiAlign"]
    checked = {node for node in crops if node.inputs[1] and node.inputs[1].name in screened}
    sizes = [value for node in nodes if node not in checked for value in _size_operands(node)]
    addresses = [value for node in nodes for value in _address_operands(node)]
    conditions = [value for node in nodes for value in _endless_loop_operands(node)]
    return Hazards(
        inputs_behind(graph, sizes, _BOUNDED),
        inputs_behind(graph, addresses, _BOUNDED) | inputs_behind(graph, conditions, set()),
    )


def _size_operands(node: ir.Node) -> Iterator[ir.Value | None]:
    for index in _SIZE_OPERANDS.get(node.op_type, ()):
        yield queries.optional_input(node, index)
    # Dividing the smallest integer by -1 kills the process.
    if node.op_type == "Div" and is_integer(node.inputs[0]):
        divisor = queries.constant(node.inputs[1])
        if divisor is None or (divisor == -1).any():
            yield node.inputs[0]


def _address_operands(node: ir.Node) -> list[ir.Value | None]:
    if node.domain in ("", "ai.onnx.ml") and node.op_type not in _TRUSTING:
        return []
    return [v for v in node.inputs if v and is_integer(v) and v.dtype not in _QUANTISED]


def _endless_loop_operands(node: ir.Node) -> list[ir.Value]:
    """What a Loop reads, if only its condition can end it."""
    if node.op_type != "Loop":
        return []
    count = queries.optional_input(node, 0)
    limit = queries.constant(count)
    is_endless = count is None or (limit is not None and limit.max() > 100_000)
    return queries.operands(node) if is_endless else []


def is_integer(value: ir.Value | None) -> bool:
    return value is not None and value.dtype is not None and value.dtype.is_integer()


def inputs_behind(
    graph: ir.Graph, values: Iterable[ir.Value | None], stop_at: set[str]
) -> set[str]:
    """The inputs whose content reaches `values` without passing an operator in `stop_at`."""
    owners = {inner: node for node in queries.nested(graph) for inner in queries.subgraphs(node)}
    pending = [value for value in values if value is not None]
    seen = set(pending)
    while pending:
        value = pending.pop()
        node = value.producer() or (value.graph and owners.get(value.graph))
        if value.const_value is None and isinstance(node, ir.Node) and node.op_type not in stop_at:
            unseen = set(content_operands(node)) - seen
            pending += unseen
            seen |= unseen
    return {value.name or "" for value in graph.inputs if value in seen}
