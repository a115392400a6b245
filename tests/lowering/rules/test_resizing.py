"""Resize, and the sampling of grids."""

import numpy as np
import pytest
from lowering.layers import check_layer, model_of, normal, runs_on_host
from lowering.operators import check, parse

TRANSFORMS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel"]
TRANSFORMS += ["asymmetric", "align_corners"]
MODES = [
    *(f'nearest_mode = "{way}"' for way in ("floor", "ceil")),
    *(f'nearest_mode = "round_prefer_{way}"' for way in ("floor", "ceil")),
    'mode = "linear"',
    'mode = "linear", antialias = 1',
    'mode = "cubic"',
    'mode = "cubic", cubic_coeff_a = -0.5, exclude_outside = 1',
]
SIZED = 'n = Shape <end = 2> (x) s = Concat <axis = 0> (n, t) y = Resize <{}> (x, "", "", s)'


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_each_mode_matches(mode, transform):
    attributes = f'{mode}, coordinate_transformation_mode = "{transform}"'
    x, scaled = normal(2, 2, 10, 7), f'y = Resize <{attributes}> (x, "", s)'
    for scales in ([2, 3], [0.7, 1.1]):
        check(model_of(scaled, x.shape[1:], s=np.float32([1, 1, *scales])), x=x)
    check(model_of(SIZED.format(attributes), x.shape[1:], t=np.int64([12, 1])), x=x)


@pytest.mark.parametrize("mode", [MODES[0], MODES[2], *MODES[4:6]])
def test_sizes_may_hold_the_batch(mode):
    check_layer(SIZED.format(mode), (2, 5, 4), t=np.int64([10, 12]), captures=True)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(
    ("node", "row", "opset", "scales"),
    [
        ("Upsample <scales = [1.0, 1.0, 2.0, 1.5], {}> (x)", (2, 3, 4), 7, []),
        ("Upsample <{}> (x, s)", (2, 3, 4), 9, [1, 1, 1.1, 1]),
        ("Resize <{}> (x, s)", (2, 5, 7), 10, [1, 1, 0.6, 2.3]),
        ('Resize <{}> (x, "", s)', (5, 7, 2), 13, [1, 2, 0.5, 1]),
        ('Resize <{}> (x, "", s)', (5,), 13, [1, 1.7]),
        ('Resize <{}> (x, "", s)', (2, 5), 13, [1, 1, 2]),
        ('Resize <{}> (x, "", s)', (2, 3, 4, 5), 13, [1, 1, 2, 2, 3]),
        ('Resize <axes = [-1, 2], {}> (x, "", s)', (2, 4, 5), 18, [1.5, 2]),
    ],
)
def test_other_opsets_and_layouts_match(mode, node, row, opset, scales):
    body = "y = " + node.format(f'mode = "{mode}"')
    check_layer(body, row, opset=opset, s=np.float32(scales))


def test_odd_scales_can_be_captured():
    body = 'y = Resize <mode = "cubic"> (x, "", s)'
    check_layer(body, (2, 5, 4), s=np.float32([1, 1, 0.7, 1.5]), captures=True)


def test_integers_are_repeated_and_not_interpolated():
    settings = {"kind": "uint8", "outputs": "uint8[] y", "s": np.float32([1, 1, 2, 1.5])}
    x = np.arange(12, dtype=np.uint8).reshape(2, 1, 2, 3)
    check(model_of('y = Resize(x, "", s)', (1, 2, 3), **settings), x=x)
    assert runs_on_host('y = Resize <mode = "linear"> (x, "", s)', (1, 2, 3), **settings)


def test_scales_may_be_an_input():
    model = parse('(float[N, 1, H, W] x, float[4] s) => (float[] y) { y = Resize(x, "", s) }')
    check(model, waits=True, x=normal(2, 1, 10, 4), s=np.float32([1, 1, 0.7, 2]))


@pytest.mark.parametrize(("mode", "opset"), [("bicubic", 16), ("linear", 20), ("nearest", 20)])
@pytest.mark.parametrize("padding", ["zeros", "border"])
def test_a_grid_is_sampled(mode, opset, padding):
    body = f"""g = Transpose <perm = [0, 2, 3, 1]> (x)
        y = GridSample <mode = "{mode}", padding_mode = "{padding}"> (x, g)"""
    check_layer(body, (2, 4, 5), opset=opset)


@pytest.mark.parametrize("corners", [0, 1])
def test_an_affine_grid_matches(corners):
    body = f"""n = Shape <end = 2> (x) s = Concat <axis = 0> (n, t)
        y = AffineGrid <align_corners = {corners}> (x, s)"""
    check_layer(body, (2, 3), t=np.int64([1, 4]), captures=bool(corners))
