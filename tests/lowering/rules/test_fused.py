import numpy as np
import pytest
import torch
from lowering import nodes, operators
from lowering.nodes import normal


@pytest.mark.parametrize(
    "node",
    [
        "Gelu(x)",
        "BiasGelu(x, b)",
        "FastGelu(x)",
        "FastGelu(x, b)",
        "QuickGelu(x)",
        "QuickGelu<alpha=1.0>(x)",
    ],
)
def test_activations(node):
    x = 3 * normal(7, 2, 4)
    x[0, 0, 0] = np.nan
    nodes.check(f"y = com.microsoft.{node}", {"x": x}, b=normal(4))


@pytest.mark.parametrize(
    ("node", "shape", "formula"),
    [
        ("BiasSoftmax<axis=2, is_inner_broadcast=0>(x, b)", (2, 4), lambda x: x.softmax(2)),
        ("BiasSoftmax<axis=2, is_inner_broadcast=1>(x, b)", (7, 1, 4), lambda x: x.softmax(2)),
        ("BiasAdd(x, b, x)", (4,), lambda x: x + torch.from_numpy(normal(7, 2, 4))),
        ("BiasSplitGelu(x, b)", (4,), lambda x: x[..., :2] * torch.nn.GELU()(x[..., 2:])),
    ],
)
def test_those_without_a_kernel_for_the_cpu(node, shape, formula):
    feed = {"x": normal(7, 2, 4), "b": normal(*shape)}
    module = operators.lowered(nodes.model(f"y = com.microsoft.{node}", feed))
    x, bias = map(torch.from_numpy, feed.values())
    torch.testing.assert_close(module(x, bias), formula(x + bias))
