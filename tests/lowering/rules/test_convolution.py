"""Convolutions and their transposes."""

import numpy as np
import pytest
from lowering.layers import check_layer

WEIGHTS = {"w": (4, 2, 3, 2), "b": (4,)}
TRANSPOSED = {"w": (2, 3, 3, 2), "b": (3,)}


@pytest.mark.parametrize(
    ("attributes", "row", "settings"),
    [
        ("pads = [1, 0, 2, 1], dilations = [2, 1], group = 2", (4, 7, 6), {"opset": 7}),
        ('auto_pad = "SAME_UPPER", strides = [2, 3]', (2, 8, 7), {"captures": True}),
        ('auto_pad = "SAME_LOWER"', (2, 8, 7), {}),
        ('auto_pad = "SAME_UPPER", strides = [8, 8]', (2, 14, 16), {}),
        ('auto_pad = "SAME_LOWER", strides = [8, 8]', (2, 14, 16), {}),
        ('auto_pad = "VALID", strides = [2]', (2, 8), {"w": (4, 2, 3)}),
        ("pads = [1, 1, 0, 1, 0, 0]", (2, 3, 4, 5), {"w": (4, 2, 2, 2, 2)}),
    ],
)
def test_a_convolution_matches(attributes, row, settings):
    check_layer(f"y = Conv <{attributes}> (x, w, b)", row, **WEIGHTS | settings)


@pytest.mark.parametrize(
    "activation",
    [
        '"Relu"',
        '"LeakyRelu", activation_params = [0.1]',
        '"Clip", activation_params = [-0.5, 2.0]',
        '"HardSigmoid", activation_params = [0.3, 0.4]',
    ],
)
def test_a_fused_convolution_adds_before_its_activation(activation):
    node = f"com.microsoft.FusedConv <activation = {activation}> (x, w, b, z)"
    check_layer(f"z = Conv(x, w) y = {node}", (2, 5, 4), **WEIGHTS)


@pytest.mark.parametrize(
    ("attributes", "settings"),
    [
        ("pads = [1, 0, 1, 0], output_padding = [1, 2]", {}),
        ("pads = [2, 0, 0, 1], output_padding = [1, 0], dilations = [2, 1]", {"opset": 7}),
        ('auto_pad = "SAME_UPPER"', {}),
        ('auto_pad = "SAME_LOWER", group = 2', {"b": (6,)}),
        ("output_shape = [8, 15]", {"captures": True}),
    ],
)
def test_a_transposed_convolution_matches(attributes, settings):
    node = f"y = ConvTranspose <strides = [2, 3], {attributes}> (x, w, b)"
    check_layer(node, (2, 4, 5), **TRANSPOSED | settings)


def test_columns_fold_with_uneven_pads():
    attributes = "pads = [1, 0, 0, 2], strides = [2, 1], dilations = [1, 2]"
    shapes = {"image": np.int64([5, 4]), "block": np.int64([2, 2])}
    check_layer(f"y = Col2Im <{attributes}> (x, image, block)", (8, 12), captures=True, **shapes)
