"""Shape arithmetic on sizes that are open, such as a sequence length.

An open size is encoded as a huge placeholder number. The operators that only copy numbers can then
be evaluated on a shape as if it were a constant, and the placeholders are decoded afterwards.
"""

from __future__ import annotations

import collections
import math

import numpy as np
import onnx_ir as ir

from rebatch.graph import queries
from rebatch.graph.evaluator import NodeEvaluator
from rebatch.graph.operators import RESHAPING
from rebatch.graph.queries import attribute
from rebatch.graph.shapes import Shape, Size, fixed_shape_of, shape_of
from rebatch.runtime.arrays import Array

_UNKNOWN = 3 << 60  # the placeholder for any number. Those of the named sizes follow it.
_MAX_LENGTH = 16
# Operators that only copy elements, and the positions of the inputs that they copy from.
_COPIED_INPUTS = {
    **dict.fromkeys(["Gather", "Slice", "Cast", "Split", *RESHAPING], range(1)),
    "Concat": range(1 << 30),
    "Where": range(1, 3),
}
GENERATED_PREFIX = "rebatch_size_"  # starts the name of an open size that the file does not name


class Symbols:
    def __init__(self, evaluator: NodeEvaluator) -> None:
        self._evaluator = evaluator
        self._names: list[str | None] = [None]  # None: any number, which may be negative
        self._placeholders: dict[str, int] = {}
        self._contents: dict[ir.Value | None, Array] = {}
        self._count = 0

    def fresh(self) -> str:
        self._count += 1
        return f"{GENERATED_PREFIX}{self._count}"

    def forget(self, value: ir.Value) -> None:
        self._contents.pop(value, None)

    def content(self, value: ir.Value | None) -> Shape | None:
        """The elements of a short integer tensor, as far as they are known."""
        array = self._encoded(value)
        return None if array is None else [self._decode(int(item)) for item in array.ravel()]

    def propagate(self, node: ir.Node) -> list[Array | None]:
        """Follow sizes through a node. Returns the outputs that turn out to be constant."""
        results = self._results(node)
        constants: list[Array | None] = []
        for value, array in zip(node.outputs, results, strict=False):
            is_open = any(isinstance(n, int) and self._is_open(n) for n in array.ravel().tolist())
            if is_open:
                self._contents[value] = array
            constants.append(None if is_open else array)
        return constants

    def output_sizes(self, node: ir.Node) -> Shape | None:
        """The first output's shape, for the operators that are given it as a tensor."""
        source = shape_of(node.inputs[0]) if node.inputs else None
        match node.op_type:
            case "ConstantOfShape":
                return self.content(node.inputs[0])
            case "Range" if [self.content(node.inputs[k]) for k in (0, 2)] == [[0], [1]]:
                limit = self.content(node.inputs[1])
                return limit if limit and isinstance(limit[0], str) else None
            case "Resize" if not {"axes", "keep_aspect_ratio_policy"} & set(node.attributes):
                return self.content(queries.optional_input(node, 3)) or None
            case "Expand" if source is not None:
                target = self.content(node.inputs[1])
                return None if target is None else broadcast_shape(source, target)
            case "Reshape" if (target := self.content(queries.optional_input(node, 1))) is not None:
                return reshaped(source, target, bool(attribute(node, "allowzero")))
        return None

    def _results(self, node: ir.Node) -> list[Array]:
        if node.op_type == "Shape" and (shape := shape_of(node.inputs[0])) is not None:
            part = shape[attribute(node, "start", 0) : attribute(node, "end")]
            return [np.array([self._encode(size) for size in part], np.int64)]
        if node.op_type == "Size" and (fixed := fixed_shape_of(node.inputs[0])) is not None:
            return [np.array(math.prod(fixed), np.int64)]
        if node.op_type == "Equal":
            return self._compare(node)
        moved = _COPIED_INPUTS.get(node.op_type)
        if moved is None or node.outputs[0].dtype != ir.DataType.INT64:
            return []
        if not any(v in self._contents or queries.constant(v) is not None for v in node.inputs):
            return []
        inputs = [
            self._encoded(value) if k in moved else queries.constant(value)
            for k, value in enumerate(node.inputs)
        ]
        if any(a is None and v is not None for a, v in zip(inputs, node.inputs, strict=True)):
            return []
        if all(np.all(inputs[k] == _UNKNOWN) for k in moved[: len(inputs)]):
            return []
        return self._evaluator.evaluate(node, inputs) or []

    def _compare(self, node: ir.Node) -> list[Array]:
        """PyTorch asks of each size in `expand` whether it is -1, which no real size is."""
        left, right = self._contents.get(node.inputs[0]), queries.constant(node.inputs[1])
        if left is None or right is None or (left == _UNKNOWN).any() or (right >= 0).any():
            return []
        return [np.asarray(left == right)]

    def _encoded(self, value: ir.Value | None) -> Array | None:
        if value is None or value.dtype != ir.DataType.INT64:
            return None
        if (shape := fixed_shape_of(value)) is None or math.prod(shape) > _MAX_LENGTH:
            return None
        known = queries.constant(value)
        return self._contents.get(value, np.full(shape, _UNKNOWN)) if known is None else known

    def _is_open(self, number: int) -> bool:
        return 0 <= number - _UNKNOWN < len(self._names)

    def _encode(self, size: Size) -> int:
        if size is None:
            return _UNKNOWN
        if isinstance(size, int):
            return size
        if size not in self._placeholders:
            self._placeholders[size] = _UNKNOWN + len(self._names)
            self._names.append(size)
        return self._placeholders[size]

    def _decode(self, number: int) -> Size:
        return self._names[number - _UNKNOWN] if self._is_open(number) else number


def broadcast_size(first: Size, second: Size) -> Size:
    if first == 1 or second == 1 or first == second:
        return second if first == 1 else first
    return next((size for size in (first, second) if isinstance(size, int)), None)


def broadcast_shape(source: Shape, target: Shape) -> Shape:
    rank = max(len(source), len(target))
    left, right = ([*[1] * (rank - len(shape)), *shape] for shape in (source, target))
    return [broadcast_size(have, want) for have, want in zip(left, right, strict=True)]


def reshaped(source: Shape | None, target: Shape, allow_zero: bool) -> Shape:
    result = [
        (source[k] if source and k < len(source) else None)
        if size == 0 and not allow_zero
        else size
        for k, size in enumerate(target)
    ]
    if -1 not in result:
        return result
    rest = [size for size in result if size != -1]
    missing = None if source is None or None in rest else _quotient(source, rest)
    return [missing if size == -1 else size for size in result]


def _quotient(whole: Shape, part: Shape) -> Size:
    names = collections.Counter(size for size in whole if isinstance(size, str))
    names.subtract(size for size in part if isinstance(size, str))
    numerator, denominator = (
        math.prod(s for s in side if isinstance(s, int)) for side in (whole, part)
    )
    left = list(names.elements())
    if -names or not denominator or numerator % denominator:
        return None
    if not left:
        return numerator // denominator
    return left[0] if len(left) == 1 and numerator == denominator else None
