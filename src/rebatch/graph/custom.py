"""What is known of custom operators: the user's claims, and the types and ranks of their results.

Without a rank, the standard operators that follow a custom one could not be batched.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from rebatch.errors import RebatchError
from rebatch.graph import queries
from rebatch.graph.evaluator import MAX_TRIED_ELEMENTS, NodeEvaluator
from rebatch.graph.shapes import Shape, Size, dims_of, shape_of
from rebatch.runtime.arrays import Array
from rebatch.runtime.session import Session
from rebatch.settings import Claim, ConvertSettings, RuntimeSettings

_OPEN_SIZE = 8  # stands for each open size when an operator is tried
_DRAWS = ((0.0, 0.0), (0.0, 1.0), (0.5, 0.2), (0.0, 100.0))  # the mean and spread of each try


def is_custom(node: ir.Node) -> bool:
    return not queries.operator(node)


def spellings(domain: str, op_type: str) -> tuple[str, ...]:
    """The names under which a user may list an operator, the most exact ones first."""
    return f"{domain}::{op_type}", f"{domain}.{op_type}", op_type


class CustomOperators:
    def __init__(self, model: ir.Model, settings: ConvertSettings) -> None:
        """Make this before the shapes are inferred, which erases those that the file stores."""
        self._claims, self._opsets = settings.operators, model.opset_imports
        self._runtime = settings.part(RuntimeSettings, providers=["cpu"], threads=1)
        of_inputs = {size for value in model.graph.inputs for size in shape_of(value) or ()}
        # A size that is neither fixed nor an input's may depend on the data.
        self._stored_ranks = {
            (node.op_type, value.name): len(shape)
            for node in filter(is_custom, queries.nested(model.graph))
            for value in node.outputs
            if (shape := shape_of(value)) is not None
            and all(isinstance(s, int) or (s is not None and s in of_inputs) for s in shape)
        }
        self._tries: dict[ir.Node, list[list[Array]]] = {}

    def claim(self, domain: str, op_type: str) -> Claim | None:
        found = (self._claims[n] for n in spellings(domain, op_type) if n in self._claims)
        return next(found, None)

    def describe(self, node: ir.Node) -> dict[ir.Value, Shape | None]:
        """Set the types of a node's results, and return their shapes where the rank is known.

        Sizes stay open unless a claim fixes them, so that nothing is computed from a guess.
        """
        claim = self.claim(node.domain, node.op_type)
        operands = [value for value in node.inputs if value is not None]
        tries, shapes = self._tried(node), dict[ir.Value, Shape | None]()
        for index, value in enumerate(value for value in node.outputs if value.name != ""):
            rank = self._stored_ranks.get((node.op_type, value.name))
            if results := [outputs[index] for outputs in tries]:
                value.type = ir.TensorType(ir.DataType.from_numpy(results[0].dtype))
                is_steady = len({result.shape for result in results}) == 1
                rank = results[0].ndim if is_steady else None
            shape: Shape | None = None if rank is None else [None] * rank
            if claim == "elementwise" and operands:
                value.type = value.type or operands[0].type
                shape = _broadcast(operands) or shape
            elif isinstance(claim, int) and shape and claim < len(shape):
                shape[claim] = _common_size(operands, claim)
            if shape is not None or tries:
                shapes[value] = shape
        return shapes

    def _tried(self, node: ir.Node) -> list[list[Array]]:
        """The node's results on a few unlike inputs, or none if it cannot be run on its own."""
        if node not in self._tries:
            self._tries[node] = []
            rng = np.random.default_rng(0)
            made_up = [v for v in node.inputs if v is not None and v.const_value is None]
            if all(map(_can_be_drawn, made_up)):
                feeds = [_feed(node, rng, mean, spread) for mean, spread in _DRAWS]
                model = NodeEvaluator(self._opsets).model_for(node, feeds[0])
                try:
                    session = Session(model, self._runtime, level="none")
                    self._tries[node] = [list(session.run(feed).values()) for feed in feeds]
                except RebatchError:
                    pass  # its library was not given, or it refuses these inputs
        return self._tries[node]


def _trial_shape(value: ir.Value) -> list[int]:
    return [_OPEN_SIZE if size is None else size for size in dims_of(value) or ()]


def _can_be_drawn(value: ir.Value) -> bool:
    """Integers may be indices or sizes, which a custom kernel need not check."""
    if value.shape is None or not queries.is_tensor(value) or value.dtype is None:
        return False
    return value.dtype.is_floating_point() and math.prod(_trial_shape(value)) <= MAX_TRIED_ELEMENTS


def _feed(node: ir.Node, rng: np.random.Generator, mean: float, spread: float) -> dict[str, Array]:
    feed = {}
    for k, value in enumerate(node.inputs):
        if value is not None and value.const_value is not None:
            feed[f"i{k}"] = value.const_value.numpy()
        elif value is not None and value.dtype is not None:
            drawn = rng.normal(mean, spread, _trial_shape(value))
            feed[f"i{k}"] = drawn.astype(value.dtype.numpy())
    return feed


def _broadcast(operands: Sequence[ir.Value]) -> Shape | None:
    shapes = [shape for value in operands if (shape := shape_of(value)) is not None]
    if len(shapes) < len(operands):
        return None
    result: Shape = []
    for axis in range(-max(map(len, shapes)), 0):
        sizes = {shape[axis] for shape in shapes if len(shape) >= -axis} - {1}
        fixed = {size for size in sizes if isinstance(size, int)}
        if len(fixed) > 1:  # an operand is a table, and not combined element by element
            return shapes[0]
        options = fixed or sizes or {1}
        result.append(options.pop() if len(options) == 1 else None)
    return result


def _common_size(operands: Sequence[ir.Value], axis: int) -> Size:
    shapes = [shape_of(value) or () for value in operands if value.const_value is None]
    sizes = {shape[axis] for shape in shapes if axis < len(shape)}
    return sizes.pop() if len(sizes) == 1 else None
