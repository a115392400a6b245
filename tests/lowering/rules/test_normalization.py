"""Normalisations."""

import numpy as np
import pytest
import torch
from lowering.layers import check_layer, model_of, normal
from lowering.operators import assert_same, check, lowered

AFFINE = {"s": (4,), "b": (4,)}
RUNNING = {**AFFINE, "m": (4,), "v": np.float32([0.5, 1, 2, 3])}
PER_PLACE = {"s": (4, 3), "b": (4, 3), "m": (4, 3), "v": np.abs(normal(4, 3))}
TWO, THREE = ({"outputs": ", ".join(f"float[] {n}" for n in names)} for names in ("yt", "ytu"))
CASES = [
    ("y = BatchNormalization(x, s, b, m, v)", (4, 3), RUNNING | {"captures": True}),
    ("y = BatchNormalization <epsilon = 0.0> (x, s, b, m, v)", (4,), RUNNING),
    ("y = BatchNormalization <spatial = 0> (x, s, b, m, v)", (4, 3), PER_PLACE | {"opset": 7}),
    ("y = InstanceNormalization(x, s, b)", (4, 3), AFFINE | {"captures": True}),
    ("y = GroupNormalization <num_groups = 2> (x, s, b)", (4, 3), AFFINE),
    ("y = GroupNormalization <num_groups = 4> (x, s, b)", (8, 3), AFFINE | {"opset": 18}),
    ("y = LayerNormalization(x, s, b)", (3, 4), AFFINE | {"captures": True}),
    ("y, t, u = LayerNormalization <axis = 1> (x, s, b)", (3, 4), AFFINE | THREE),
    ("y = LayerNormalization(x, x)", (3, 4), {}),
    ("y = RMSNormalization <axis = 1> (x, s)", (3, 4), AFFINE | {"opset": 23, "captures": True}),
    ("y, t = SimplifiedLayerNormalization <epsilon = 0.1> (x, s)", (3, 4), AFFINE | TWO),
    ("y = com.microsoft.SkipLayerNormalization(x, k, s, b, s)", (3, 4), AFFINE | {"k": (3, 4)}),
    ('y, "", "", t = com.microsoft.SkipLayerNormalization(x, x, s)', (3, 4), AFFINE | TWO),
    (
        'y, "", "", t = com.microsoft.SkipSimplifiedLayerNormalization(x, x, s, b)',
        (3, 4),
        AFFINE | TWO,
    ),
    ("y = LpNormalization <axis = 1, p = 1> (x)", (3, 4), {}),
    ("y = MeanVarianceNormalization <axes = [1, 2]> (x)", (3, 4), {}),
    ("y = MeanVarianceNormalization <across_channels = 1> (x)", (2, 3, 4), {"opset": 7}),
    ("y = LRN <size = 3, alpha = 0.5> (x)", (4, 3, 2), {"captures": True}),
]


@pytest.mark.parametrize(("body", "row", "settings"), CASES)
def test_a_normalisation_matches(body, row, settings):
    check_layer(body, row, **settings)


@pytest.mark.parametrize("mean", ["m", "b"])
def test_running_statistics_are_not_trained(mean):
    """An exporter may store a bias and a mean as one tensor, if they are equal."""
    model = model_of(f"y = BatchNormalization(x, s, b, {mean}, v)", (4,), **RUNNING)
    module = lowered(model).requires_grad_()
    module(torch.ones(2, 4)).sum().backward()
    assert [name for name, _ in module.named_parameters()] == ["s", "b"]


@pytest.mark.parametrize("inputs", ["x, x, w, p, g, s, b, x", 'x, "", w, p, "", s, b, "", x'])
def test_fused_embeddings_match(inputs):
    body = f"y, n, t = com.microsoft.EmbedLayerNormalization({inputs})"
    tables = {"w": (5, 4), "p": (6, 4), "g": (2, 4), **AFFINE}
    model = model_of(body, (3,), outputs="float[] y, int32[] n, float[] t", kind="int32", **tables)
    check(model, x=np.int32([[1, 1, 0], [1, 0, 0]]))


def test_the_fused_group_norm_matches_its_parts():
    """onnxruntime has no kernel for it on the CPU."""
    fused = "y = com.microsoft.GroupNorm <groups = 2, activation = 1> (x, s, b)"
    parts = """t = Transpose <perm = [0, 3, 1, 2]> (x)
        n = GroupNormalization <num_groups = 2> (t, s, b) g = Sigmoid(n) a = Mul(n, g)
        y = Transpose <perm = [0, 2, 3, 1]> (a)"""
    x = normal(2, 3, 5, 4)
    want = check(model_of(parts, x.shape[1:], **AFFINE), x=x)(torch.from_numpy(x))
    assert_same(lowered(model_of(fused, x.shape[1:], **AFFINE))(torch.from_numpy(x)), want.numpy())
