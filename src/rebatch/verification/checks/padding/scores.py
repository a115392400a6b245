"""Bound the attention scores that a model computes from normalised vectors.

A mask that subtracts 10,000 hides a place only if no score can make up for that. The spans of
single elements are too wide to show this, but a normalised vector has a known length, and a linear
layer stretches it by a known factor at most.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from rebatch.graph import queries
from rebatch.runtime.arrays import Array

Sizes = Callable[[ir.Value], list[int]]


def largest_product(matmul: ir.Node, sizes: Sizes) -> float:
    """A bound on the elements of a MatMul's result, which is infinite if none is known."""
    left, right = matmul.inputs
    assert left is not None and right is not None
    if right.const_value is not None or min(len(sizes(left)), len(sizes(right))) < 2:
        return math.inf
    width = sizes(left)[-1]
    lengths = _longest(left, -1, width, sizes), _longest(right, -2, width, sizes)
    return math.inf if math.inf in lengths else math.prod(lengths)


def _longest(value: ir.Value, axis: int, width: int, sizes: Sizes) -> float:
    """A bound on the length of the vectors that result from cutting an axis into equal parts."""
    shape, node = sizes(value), value.producer()
    if node is None or not width or shape[axis] % width:
        return math.inf
    operator, (source, constant) = queries.operator(node), _operands(node)
    is_last = axis % len(shape) == len(shape) - 1
    if source is not None and sizes(source):
        if operator == "Transpose":
            order = queries.attribute(node, "perm", range(len(shape))[::-1])
            return _longest(source, order[axis], width, sizes)
        if operator == "Reshape" and is_last:
            return _longest(source, -1, width, sizes)
        if operator in ("Mul", "Div") and constant is not None and not constant.ndim and constant:
            factor = abs(float(constant)) ** (1 if operator == "Mul" else -1)
            return factor * _longest(source, axis, width, sizes)
    if not is_last or (form := _affine(value, sizes)) is None:
        return math.inf
    gains, offsets = (np.split(part, shape[-1] // width, -1) for part in form)
    return max(
        float(np.linalg.norm(gain, 2 if gain.ndim == 2 else np.inf) + np.linalg.norm(offset))
        for gain, offset in zip(gains, offsets, strict=True)
    )


def _affine(value: ir.Value, sizes: Sizes) -> tuple[Array, Array] | None:
    """`gains` and `offset` such that the last axis holds `u @ gains + offset`, with |u| <= 1.

    Gains with one axis stand for a diagonal matrix.
    """
    node = value.producer()
    if node is None or not sizes(value):
        return None
    operator, (source, constant) = queries.operator(node), _operands(node)
    width = sizes(value)[-1]
    radius, zeros = np.full(width, math.sqrt(width)), np.zeros(width)
    if normalises(node, len(sizes(value))):
        return radius, zeros
    if operator == "LayerNormalization" and value.index() == 0:
        known = [queries.constant(v) for v in node.inputs[1:] if v is not None]
        vectors = [v for v in known if v is not None and v.ndim == 1]
        is_last = queries.attribute(node, "axis", -1) in (-1, len(sizes(value)) - 1)
        is_known = is_last and len(vectors) == len(known)
        return (radius * vectors[0], sum(vectors[1:], zeros)) if is_known else None
    if source is None or constant is None or not np.isfinite(constant).all():
        return None
    is_layer = operator == "MatMul" and constant.ndim == 2
    is_vector = operator in ("Add", "Mul") and constant.ndim < 2 and sizes(source)[-1:] == [width]
    if not (is_layer or is_vector) or (form := _affine(source, sizes)) is None:
        return None
    gains, offset = form
    if is_layer:
        return gains @ constant if gains.ndim == 2 else (gains * constant.T).T, offset @ constant
    if operator == "Add":
        return gains, offset + constant
    return gains * constant, offset * constant


def _operands(node: ir.Node) -> tuple[ir.Value | None, Array | None]:
    """A node's first operand, and its second if that is constant. Add and Mul may swap them."""
    first, second = (queries.optional_input(node, k) for k in (0, 1))
    if node.op_type in ("Add", "Mul") and first is not None and first.const_value is not None:
        first, second = second, first
    tensor = None if second is None else second.const_value
    return first, None if tensor is None else tensor.numpy()


def normalises(node: ir.Node, rank: int) -> bool:
    """Whether this is x / sqrt(mean(x ** 2) + epsilon), as exporters write a normalisation."""
    value = node.inputs[1] if queries.operator(node) == "Div" else None
    for operator in ("Sqrt", "Add", "ReduceMean", "Pow"):
        step = None if value is None else value.producer()
        if step is None or queries.operator(step) != operator:
            return False
        value, constant = _operands(step)
        if operator == "ReduceMean":
            is_last = queries.integers(step, "axes", 1) in ([-1], [rank - 1])
            if not is_last or not queries.attribute(step, "keepdims", 1):
                return False
        elif operator != "Sqrt" and (
            constant is None or not np.all(constant == 2 if operator == "Pow" else constant >= 0)
        ):
            return False
    return value is node.inputs[0]
