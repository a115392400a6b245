"""Changes that show only on rare rows, and the lower precision that they hide behind."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from benchmarks.mutation import changes

_GUARDS = ("Clip", "Where", "Min", "Max")


def round_weights(model: onnx.ModelProto) -> None:
    """Round each large float32 constant to float16, so that the file needs a budget."""
    for _, tensor in changes.constants(model):
        if tensor.data_type == TensorProto.FLOAT and np.prod(tensor.dims) >= 64:
            array = numpy_helper.to_array(tensor)
            if np.abs(array).max() < np.finfo(np.float16).max:
                rounded = array.astype(np.float16).astype(np.float32)
                tensor.CopyFrom(numpy_helper.from_array(rounded, tensor.name))


def drop_guard(model: onnx.ModelProto, rng: np.random.Generator) -> str | None:
    """Replace a limit or a selection by one of its operands."""
    nodes = [n for graph in changes.graphs(model.graph) for n in graph.node if n.op_type in _GUARDS]
    if not nodes:
        return None
    node = nodes[rng.integers(len(nodes))]
    label, kept = f"{node.op_type} {node.output[0]!r}", 0
    if node.op_type == "Where":
        kept = int(rng.integers(1, 3))
    node.CopyFrom(helper.make_node("Identity", [node.input[kept]], node.output[:1]))
    return f"{label} is replaced by its input {kept}"


def change_rare_values(model: onnx.ModelProto, rng: np.random.Generator) -> str | None:
    """Give an input's very large or very small values another sign or size."""
    floats = [v for v in model.graph.input if v.type.tensor_type.elem_type == TensorProto.FLOAT]
    if not floats:
        return None
    name = floats[rng.integers(len(floats))].name
    test, limit = [("Greater", 20), ("Greater", 200), ("Greater", 3e3), ("Less", 1e-4)][
        rng.integers(4)
    ]
    factor = float(rng.choice([-1, 0, 0.1]))
    for graph in changes.graphs(model.graph):
        for node in graph.node:
            node.input[:] = ["rare" if own == name else own for own in node.input]
    for key, number in (("rare_limit", limit), ("rare_factor", factor)):
        model.graph.initializer.append(numpy_helper.from_array(np.float32(number), key))
    added = [
        helper.make_node("Abs", [name], ["rare_size"]),
        helper.make_node(test, ["rare_size", "rare_limit"], ["rare_is"]),
        helper.make_node("Mul", [name, "rare_factor"], ["rare_changed"]),
        helper.make_node("Where", ["rare_is", "rare_changed", name], ["rare"]),
    ]
    for node in reversed(added):
        model.graph.node.insert(0, node)
    return f"values of {name!r} of a size {test.lower()} than {limit:g} are multiplied by {factor}"


KINDS = {"guard": drop_guard, "rare value": change_rare_values}
