"""Write a convolution as a product of patches, which the int8 matrix kernels can compute."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from rebatch.graph import queries
from rebatch.graph.editor import Editor
from rebatch.graph.shapes import dims_of, fully_fixed
from rebatch.runtime.arrays import Array
from rebatch.transforms.precision.products import Product

# With fewer, moving and rounding the data takes longer than the float32 convolution.
_FEWEST_INPUTS, _FEWEST_OUTPUTS = 256, 64


def applies(product: Product) -> bool:
    return (
        queries.attribute(product.node, "group", 1) == 1
        and product.summed >= _FEWEST_INPUTS
        and len(product.weights) >= _FEWEST_OUTPUTS
        and all(map(_image, (product.x, product.node.outputs[0])))
    )


def pixels(editor: Editor, product: Product) -> ir.Value:
    """[N, C, *image] -> [N, pixels, C]"""
    flat = editor.op("Reshape", product.x, [0, 0, math.prod(_image(product.x))])
    return editor.op("Transpose", flat, perm=[0, 2, 1])


def patches(editor: Editor, product: Product, levels: ir.Value, zero_point: int) -> ir.Value:
    """[N, pixels, C] -> [N, result pixels, window * C]"""
    sources, count = _sources(product), math.prod(_image(product.x))
    if np.array_equal(sources, np.arange(count)[:, None]):
        return levels
    if (sources == count).any():
        zero = editor.constant(zero_point, ir.DataType.UINT8)
        levels = editor.op("Pad", levels, [0, 0, 0, 0, 1, 0], zero)
    windows = editor.op("Gather", levels, sources.astype(np.int32), axis=1)
    return editor.op("Reshape", windows, [0, 0, product.summed])


def image(editor: Editor, product: Product, y: ir.Value) -> ir.Value:
    """[N, result pixels, C] -> [N, C, *image]"""
    planes = editor.op("Transpose", y, perm=[0, 2, 1])
    return editor.op("Reshape", planes, [0, 0, *_image(product.node.outputs[0])])


def _image(value: ir.Value) -> tuple[int, ...]:
    """The sizes after the channels, or none unless all are fixed."""
    return fully_fixed((dims_of(value) or ())[2:]) or ()


def _sources(product: Product) -> Array:
    """The pixel that each place of each window reads. Padding reads the one after the last."""
    node, kernel = product.node, np.array(product.weights.shape[2:])
    before, after, rank = _image(product.x), _image(node.outputs[0]), len(kernel)
    strides, dilations = (
        np.array(queries.attribute(node, name, [1] * rank)) for name in ("strides", "dilations")
    )
    pads = np.array(queries.attribute(node, "pads", [0] * rank)[:rank])
    if (mode := queries.attribute(node, "auto_pad", "NOTSET")).startswith("SAME"):
        reach = (np.array(after) - 1) * strides + (kernel - 1) * dilations + 1
        pads = (np.maximum(reach - before, 0) + (mode == "SAME_LOWER")) // 2
    corners = np.indices(after).reshape(rank, -1).T * strides - pads
    places = corners[:, None] + np.indices(tuple(kernel)).reshape(rank, -1).T * dilations
    inside = ((places >= 0) & (places < before)).all(axis=-1)
    numbers = np.ravel_multi_index(tuple(np.moveaxis(places, -1, 0)), before, mode="clip")
    return np.where(inside, numbers, math.prod(before))
