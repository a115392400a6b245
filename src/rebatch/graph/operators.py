"""Classes of operators that several parts of rebatch treat alike."""

from __future__ import annotations

import onnx_ir as ir

from rebatch.graph.queries import attribute, constant, operator, optional_input

# These return their first input's elements in the same order, and change at most its shape.
RESHAPING = frozenset({"Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity"})
# These read their input's shape and none of its elements.
SHAPE_READING = frozenset({"Shape", "Size", "EyeLike"})
# The results of these jump as their inputs change: by order, element by element, or otherwise.
RANKING = {"ArgMax", "ArgMin", "TopK", "Hardmax"}
STEPWISE = {
    *("Round", "Floor", "Ceil", "Sign", "Cast", "QuantizeLinear", "DynamicQuantizeLinear"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Binarizer"),
}
_DISCONTINUOUS = {
    *RANKING,
    *STEPWISE,
    *("ThresholdedRelu", "Shrink", "Mod", "NonZero", "NonMaxSuppression", "Unique"),
    *("TreeEnsemble", "TreeEnsembleRegressor", "TreeEnsembleClassifier", "LinearClassifier"),
    *("SVMClassifier", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM"),
}
_RANDOM = {
    *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
    *("Multinomial", "Bernoulli"),
}
# Marks an `If` whose rows are routed only if one of them does not take the first branch.
USUALLY_TRUE = "rebatch.usually_true"


def is_random(node: ir.Node) -> bool:
    if operator(node) == "Dropout" and (training := optional_input(node, 2)) is not None:
        mode, ratio = constant(training), constant(optional_input(node, 1))
        return (mode is None or bool(mode)) and (ratio is None or bool(ratio))
    return node.op_type in _RANDOM and not node.domain


def is_discontinuous(node: ir.Node) -> bool:
    if operator(node) == "Cast":
        return not ir.DataType(attribute(node, "to")).is_floating_point()
    if operator(node) == "GridSample":
        return attribute(node, "mode") == "nearest"
    if operator(node) == "MaxPool":
        return len(node.outputs) > 1
    return operator(node) in _DISCONTINUOUS
