"""Rewrite products to run on onnxruntime's int8 kernels."""

from __future__ import annotations

import hashlib
from typing import Any

import numpy as np
import onnx_ir as ir

from rebatch.engine.registry import MICROSOFT
from rebatch.engine.rules.quantization import WITHOUT_QUANTIZE_KERNEL
from rebatch.errors import ModelError
from rebatch.graph import queries
from rebatch.graph.editor import Editor
from rebatch.graph.shapes import dims_of
from rebatch.runtime.arrays import Array
from rebatch.transforms.matching import has_one_use
from rebatch.transforms.precision import convolution, ranges, rounding
from rebatch.transforms.precision.finiteness import Witnesses
from rebatch.transforms.precision.products import Product, stored

# With larger blocks, the kernel adds up the last row of an odd batch in another order.
_LARGEST_BLOCK = 64
_SMALLEST_SCALE = float(np.finfo(np.float32).tiny)  # a row of zeros is divided by this


class IntegerLayers:
    """Rewrites the layers of one model. Inputs and weights that several use are not copied."""

    def __init__(self, editor: Editor) -> None:
        self._editor = editor  # it writes before the layer that is being rewritten
        self._inputs: dict[tuple[Any, ...], tuple[ir.Value, ir.Value]] = {}
        self._weights: dict[tuple[Any, ...], ir.Value] = {}
        self._witnesses = Witnesses()

    def by_row(self, product: Product, recorded: Array | None) -> None:
        """A scale for each vector of inputs, or each image, and one for each column of weights."""
        editor = self._editor = self._editor.before(product.node)
        matrix = product.matrix()
        channels = product.weights.shape[1] if product.is_convolution else len(matrix)
        window = len(matrix) // channels
        squares = np.einsum("kn,kn->k", matrix, matrix).reshape(window, -1).mean(axis=0)
        vectors = None if recorded is None else product.vectors(recorded)
        if vectors is not None and vectors.shape[1] != channels:
            raise ModelError(
                f"The layer {product.node.outputs[0].name!r} takes {channels} channels, and the "
                f"values recorded for it have {vectors.shape[1]}."
            )
        chosen = ranges.choose(product.x, squares / matrix.shape[1], vectors)
        smoothing = np.ones(channels, np.float32) if chosen.smoothing is None else chosen.smoothing
        if chosen.smoothing is not None:
            matrix = matrix * np.tile(smoothing, window)[:, None]
        weights, column_scales = rounding.by_column(matrix, chosen.spread if window == 1 else None)
        last, bias = _bias(product, matrix.shape[1])
        if bias is not None and chosen.mean is not None:
            # What rounding the weights adds to the result of the mean input is taken off the bias.
            mean = np.tile(chosen.mean / smoothing, window)
            bias = bias + mean @ matrix - np.einsum("k,kn->n", mean, weights) * column_scales
        levels, scale = self._quantized(product, chosen)
        if product.is_convolution:
            levels = convolution.patches(editor, product, levels, chosen.zero_point)
        y = editor.op(
            "MatMulIntegerToFloat",
            levels,
            self._weight(weights),
            1.0,
            column_scales,
            editor.constant(chosen.zero_point, ir.DataType.UINT8),
            domain=MICROSOFT,
        )
        y = editor.op("Mul", y, scale)
        y = y if bias is None else editor.op("Add", y, bias)
        sums = np.abs(weights).sum(axis=0, dtype=np.int32) * column_scales.astype(np.float64)
        self._witnesses.record(y, scale, sums, bias)
        self._finish(product, last, y)

    def by_block(self, product: Product) -> None:
        """A scale for each block of inputs, which the kernel finds, and each block of weights."""
        editor = self._editor = self._editor.before(product.node)
        matrix, x = product.matrix(), self._input(product)
        inputs, outputs = matrix.shape
        size = min(_LARGEST_BLOCK, max(32, 1 << (inputs - 1).bit_length()))
        weights, scales = map(self._weight, rounding.by_block(matrix, size))
        last, bias = _bias(product, outputs)
        y = editor.op(
            "MatMulNBits",
            *(x, weights, scales),
            *(() if bias is None else (None, None, bias)),
            domain=MICROSOFT,
            K=inputs,
            N=outputs,
            bits=8,
            block_size=size,
            accuracy_level=4,
        )
        total = editor.op("ReduceSum", x, axes=[-1], keepdims=1)
        self._finish(product, last, self._nan_unless_finite(y, total))

    def _input(self, product: Product) -> ir.Value:
        """The input with the summed axis last."""
        if product.is_convolution:
            return convolution.pixels(self._editor, product)
        return self._transposed(product, product.x) if product.transposes_input else product.x

    def _transposed(self, product: Product, value: ir.Value) -> ir.Value:
        rank = len(dims_of(product.x) or (None, None))
        return self._editor.op("Transpose", value, perm=[*range(rank - 2), rank - 1, rank - 2])

    def _quantized(self, product: Product, chosen: ranges.InputRange) -> tuple[ir.Value, ir.Value]:
        """The input as uint8 levels, and the size of one level."""
        editor, node, point = self._editor, product.node, chosen.zero_point
        factors = None if chosen.smoothing is None else chosen.smoothing.tobytes()
        layout = product.is_convolution, product.transposes_input
        key = node.graph, product.x, layout, point, factors
        if key in self._inputs:
            return self._inputs[key]
        x, axes = self._input(product), [1, 2] if product.is_convolution else [-1]
        witness = self._witnesses.of(editor, x)
        if chosen.smoothing is not None:
            x = editor.op("Mul", x, 1 / chosen.smoothing)

        def step(reduction: str, levels: int) -> ir.Value:
            end = editor.op(reduction, x, axes=axes, keepdims=1)
            return editor.op("Mul", end, 1 / levels)

        steps = [step("ReduceMax", 255 - point)]
        if point:
            steps.append(step("ReduceMin", -point))
        scale = editor.op("Max", *steps, _SMALLEST_SCALE)
        if witness is None:
            total = editor.op("ReduceSum", x, axes=axes, keepdims=1)
        else:  # the scale shows an infinity
            total = editor.op("Add", witness, scale)
        checked = self._nan_unless_finite(scale, total)
        domain = "" if editor.opset < WITHOUT_QUANTIZE_KERNEL else MICROSOFT
        zero = editor.constant(point, ir.DataType.UINT8)
        if _has_one_scale(product):  # the kernel then divides, which saves a pass over the input
            operands = x, editor.op("Squeeze", checked)
        else:
            operands = editor.op("Div", x, checked), editor.constant(1.0)
        levels = editor.op("QuantizeLinear", *operands, zero, domain=domain)
        self._inputs[key] = levels, checked
        return self._inputs[key]

    def _nan_unless_finite(self, value: ir.Value, total: ir.Value) -> ir.Value:
        """Rounding turns NaN into an ordinary level, and a maximum may overlook it."""
        return self._editor.op("Add", value, self._editor.op("Sub", total, total))

    def _weight(self, array: Array) -> ir.Value:
        array = np.ascontiguousarray(array)
        key = array.shape, array.dtype, hashlib.sha256(array.data).digest()
        if key not in self._weights:
            self._weights[key] = self._editor.constant(array)
        return self._weights[key]

    def _finish(self, product: Product, last: ir.Node, y: ir.Value) -> None:
        """Give the result the original's layout, and add a term that did not fit into the bias."""
        editor, node = self._editor, product.node
        if product.is_convolution:
            y = convolution.image(editor, product, y)
        elif product.transposes_output:
            y = self._transposed(product, y)
        term, beta = queries.optional_input(node, 2), queries.attribute(node, "beta", 1.0)
        if term is not None and beta and _own_bias(product) is None:
            if product.is_convolution:
                term = editor.op("Unsqueeze", term, axes=list(range(1, product.weights.ndim - 1)))
            scaled = term if beta == 1 else editor.op("Mul", term, beta)
            y = editor.op("Add", y, scaled)
        editor.replace_node(last, y)


def _has_one_scale(product: Product) -> bool:
    """Whether a row is a single vector or a single image."""
    dims = dims_of(product.x)
    if not dims or product.is_convolution:
        return bool(dims and dims[0] == 1)
    summed = len(dims) - 1 - product.transposes_input
    return all(size == 1 for axis, size in enumerate(dims) if axis != summed)


def _own_bias(product: Product) -> Array | None:
    """The node's third input, if it is stored and the same for all vectors of inputs."""
    bias = stored(queries.optional_input(product.node, 2))
    if bias is None or product.transposes_output or bias.shape[:-1] not in ((), (1,)):
        return None
    beta = np.float32(queries.attribute(product.node, "beta", 1.0))
    return bias.ravel() * beta if beta else None


def _bias(product: Product, outputs: int) -> tuple[ir.Node, Array | None]:
    """The layer's last node and its bias. A MatMul has its bias in the Add that follows it."""
    node, result = product.node, product.node.outputs[0]
    if (bias := _own_bias(product)) is not None:
        return node, np.broadcast_to(bias, outputs).copy()
    if node.op_type == "MatMul" and product.operand == 0 and has_one_use(result):
        ((user, index),) = result.uses()
        if queries.operator(user) == "Add" and user.graph is node.graph:
            bias = stored(user.inputs[1 - index])
            if bias is not None and bias.shape == (outputs,):
                return user, bias
    return node, None
