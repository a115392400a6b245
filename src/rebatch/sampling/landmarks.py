"""Collect the numbers and words that a graph singles out, wherever in the graph they are used."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from rebatch.graph import queries
from rebatch.runtime.arrays import Array

_COMPARING = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Clip", "Min", "Max"}
_NUMBER_ATTRIBUTES = {
    "Imputer": ("replaced_value_float", "replaced_value_int64"),
    "Clip": ("min", "max"),
    "Binarizer": ("threshold",),
    "ThresholdedRelu": ("alpha",),
    "Shrink": ("lambd",),
    "LabelEncoder": ("keys_int64s", "keys_floats", "keys_tensor"),
    "CategoryMapper": ("cats_int64s",),
    "OneHotEncoder": ("cats_int64s",),
    "TfIdfVectorizer": ("pool_int64s",),
}
_WORD_ATTRIBUTES = ("pool_strings", "keys_strings", "keys_tensor", "cats_strings", "stopwords")
_MAX_PER_NODE = 1024
_MAX_SIZES, _LARGEST_SIZE = 12, 1 << 16


def numbers(graph: ir.Graph) -> Array:
    """The finite limits, thresholds, sentinels and keys, each once."""
    found = [np.ravel(part) for node in queries.nested(graph) for part in _numbers_of(node)]
    kept = [a[:_MAX_PER_NODE].astype(np.float64) for a in found if a.dtype.kind not in "OUSb"]
    joined = np.unique(np.concatenate([np.zeros(0), *kept]))
    return joined[np.isfinite(joined)]


def _numbers_of(node: ir.Node) -> Iterator[ArrayLike]:
    if node.op_type in _COMPARING:
        yield from (a for a in map(queries.constant, node.inputs) if a is not None)
    for name in _NUMBER_ATTRIBUTES.get(node.op_type, ()):
        yield _attribute_array(node, name)


def sizes(graph: ir.Graph) -> list[int]:
    """The integers written in the graph that could be the size of an axis, the commonest first."""
    written = (
        array.ravel().tolist()
        for node in queries.nested(graph)
        for value in node.inputs
        if value and ((source := value.producer()) is None or source.op_type == "Constant")
        if (array := queries.constant(value)) is not None
        if array.dtype.kind == "i" and array.size <= 8
    )
    counts = Counter(abs(n) for part in written for n in part if 3 < abs(n) <= _LARGEST_SIZE)
    return [size for size, _ in counts.most_common(_MAX_SIZES)]


def words(graph: ir.Graph) -> list[str]:
    """The strings that the graph looks for, in its own order, which keeps n-grams together."""
    found: list[str] = []
    for node in queries.nested(graph):
        arrays = [_attribute_array(node, n) for n in _WORD_ATTRIBUTES if n in node.attributes]
        if node.op_type == "Equal":
            arrays += [a for a in map(queries.constant, node.inputs) if a is not None]
        for array in arrays:
            if array.dtype.kind in "OUS":
                found += [
                    word.decode(errors="replace") if isinstance(word, bytes) else str(word)
                    for word in array.ravel()
                ]
    return found


def _attribute_array(node: ir.Node, name: str) -> Array:
    value = queries.attribute(node, name, ())
    return np.asarray(value.numpy() if isinstance(value, ir.TensorProtocol) else value)
