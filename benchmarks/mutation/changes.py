"""Change one operator, attribute or constant of a model at random."""

from collections.abc import Iterator

import numpy as np
import onnx
from onnx import AttributeProto, numpy_helper

# An operator can be replaced by another one of its group.
_GROUPS = [
    names.split()
    for names in (
        "Add Sub Mul Div Max Min",
        "Relu LeakyRelu Elu Selu Celu Softplus HardSwish Abs",
        "Sigmoid HardSigmoid Tanh Erf Softsign",
        "Exp Log Sqrt Reciprocal Neg",
        "Sin Cos",
        "Round Floor Ceil",
        "Less LessOrEqual Greater GreaterOrEqual Equal",
        "And Or Xor",
        "IsNaN IsInf",
        "ArgMax ArgMin",
        "Softmax LogSoftmax Hardmax",
        "ReduceSum ReduceMean ReduceMax ReduceMin ReduceL1 ReduceL2",
        "MaxPool AveragePool",
        "GlobalMaxPool GlobalAveragePool",
        "Gather GatherElements",
    )
]
_WORDS = [
    words.encode().split()
    for words in (
        "constant reflect edge",
        "nearest linear cubic",
        "bilinear nearest bicubic",
        "zeros border reflection",
        "half_pixel asymmetric align_corners pytorch_half_pixel",
        "floor ceil round_prefer_floor round_prefer_ceil",
        "forward reverse",
        "NOTSET SAME_UPPER SAME_LOWER VALID",
        "none add mul",
        "DCR CRD",
    )
]
_FACTORS = (0.0, -1.0, 0.5, 0.9, 1.01, 1.1, 2.0, 10.0)


def graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """A graph and all the graphs inside it."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == AttributeProto.GRAPH:
                yield from graphs(attribute.g)


def constants(model: onnx.ModelProto) -> Iterator[tuple[str, onnx.TensorProto]]:
    """The initializers and the values of Constant nodes, with their names."""
    for graph in graphs(model.graph):
        yield from ((tensor.name, tensor) for tensor in graph.initializer)
        for node in graph.node:
            if node.op_type == "Constant" and node.attribute[0].type == AttributeProto.TENSOR:
                yield node.output[0], node.attribute[0].t


def change_operator(model: onnx.ModelProto, rng: np.random.Generator) -> str | None:
    """Replace an operator with a similar one, drop it, or swap two of its operands."""
    node = _pick(rng, [node for node in _nodes(model) if node.op_type != "Constant"])
    label = _label(node)
    similar = [op for group in _GROUPS if node.op_type in group for op in group]
    way = rng.random()
    if similar and way < 0.6:
        node.op_type = _pick(rng, [op for op in similar if op != node.op_type])
        known = _defaults(model, node)
        kept = [attribute for attribute in node.attribute if attribute.name in known]
        del node.attribute[:]
        node.attribute.extend(kept)
        return f"{label} becomes {node.op_type}"
    if len(node.input) > 1 and way > 0.85:
        a, b = sorted(rng.choice(len(node.input), 2, replace=False).tolist())
        node.input[a], node.input[b] = node.input[b], node.input[a]
        return f"{label} has its inputs {a} and {b} swapped"
    if not node.input:
        return None
    kept_input = int(rng.integers(1, 3)) if node.op_type == "Where" else 0
    node.CopyFrom(onnx.helper.make_node("Identity", [node.input[kept_input]], node.output[:1]))
    return f"{label} is replaced by its input {kept_input}"


def change_attribute(model: onnx.ModelProto, rng: np.random.Generator) -> str | None:
    """Change an attribute that a node has, or one that it leaves at its default."""
    sites = [
        (node, attribute)
        for node in _nodes(model)
        for attribute in (_defaults(model, node) | {a.name: a for a in node.attribute}).values()
        if attribute.type not in (AttributeProto.UNDEFINED, AttributeProto.GRAPH)
        and node.op_type != "Constant"
    ]
    if not sites:
        return None
    node, attribute = _pick(rng, sites)
    name, old = attribute.name, onnx.helper.get_attribute_value(attribute)
    if attribute.type == AttributeProto.STRING:
        others = [word for words in _WORDS if old in words for word in words if word != old]
        if not others:
            return None
        new = _pick(rng, others)
        how = f"{old.decode()} becomes {new.decode()}"
    elif (array := np.array(old)).dtype.kind in "if" and array.size:
        array, how = _change_numbers(array, rng)
        new = array.tolist()
    else:
        return None
    kept = [other for other in node.attribute if other.name != name]
    del node.attribute[:]
    node.attribute.extend([*kept, onnx.helper.make_attribute(name, new)])
    return f"{name} of {_label(node)}: {how}"


def change_constant(model: onnx.ModelProto, rng: np.random.Generator) -> str | None:
    """Change one element of a constant or, less often, all of them."""
    if not (sites := list(constants(model))):
        return None
    name, tensor = _pick(rng, sites)
    array = numpy_helper.to_array(tensor)
    if array.dtype.kind not in "biuf" or not array.size:
        return None
    array, how = _change_numbers(array, rng)
    tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    reader = next((node.op_type for node in _nodes(model) if name in node.input), "the output")
    return f"{name!r}, read by {reader}: {how}"


KINDS = {"operator": change_operator, "attribute": change_attribute, "constant": change_constant}


def _change_numbers(array: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, str]:
    changed = array.copy()
    if array.size > 1 and rng.random() < 0.25:
        if array.dtype.kind == "f":
            factor = _pick(rng, _FACTORS)
            with np.errstate(all="ignore"):
                return (array * factor).astype(array.dtype), f"multiplied by {factor}"
        a, b = sorted(rng.choice(array.size, 2, replace=False).tolist())
        changed.flat[[a, b]] = array.flat[[b, a]]
        return changed, f"elements {a} and {b} swapped"
    at = int(rng.integers(array.size))
    old = array.flat[at].item()
    if array.dtype.kind == "f":
        new = old * _pick(rng, _FACTORS) if old else _pick(rng, (-1.0, 0.01, 0.1, 1.0))
    elif array.dtype.kind == "b":
        new = not old
    else:
        limits = np.iinfo(array.dtype)
        new = _pick(rng, [n for n in (old - 1, old + 1) if limits.min <= n <= limits.max])
    with np.errstate(all="ignore"):
        changed.flat[at] = new
    where = f"element {at}, " if array.size > 1 else ""
    return changed, f"{where}{old:.4g} becomes {new:.4g}"


def _defaults(model: onnx.ModelProto, node: onnx.NodeProto) -> dict[str, AttributeProto]:
    """Every attribute that an operator may have. One without a default has no type."""
    opset = next(entry.version for entry in model.opset_import if entry.domain == node.domain)
    try:
        schema = onnx.defs.get_schema(node.op_type, opset, node.domain)
    except onnx.defs.SchemaError:
        return {}
    return {name: found.default_value for name, found in sorted(schema.attributes.items())}


def _nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    return [node for graph in graphs(model.graph) for node in graph.node]


def _label(node: onnx.NodeProto) -> str:
    return f"{node.op_type} {node.output[0]!r}"


def _pick(rng, options):
    return options[rng.integers(len(options))]
