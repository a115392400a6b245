import numpy as np
import onnx_ir as ir
import pytest
import torch
from lowering import nodes, operators
from lowering.nodes import normal

from rebatch.errors import UsageError

ODD = np.array([np.nan, np.inf, -np.inf, 0.25, 0.75, -0.25, 1e9, -1e9], np.float32)


def levels(dtype, *shape, most=None):
    bounds = np.iinfo(dtype)
    drawn = np.random.default_rng(shape).integers(bounds.min, bounds.max + 1, shape)
    return np.asarray(drawn if most is None else drawn % most, dtype)


def scales(*shape):
    return np.asarray(0.01 + np.abs(normal(*shape)) / 50, np.float32)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.uint16, np.int16])
@pytest.mark.parametrize("outputs", ["q", "y"])
@pytest.mark.parametrize(
    ("attributes", "shape"),
    [("axis=1", ()), ("axis=5", (1,)), ("axis=-2", (5,)), ("axis=2, block_size=3", (7, 5, 3))],
)
def test_there_and_back(attributes, shape, outputs, dtype):
    body = f"q = QuantizeLinear<{attributes}>(x, s, z) y = DequantizeLinear<{attributes}>(q, s, z)"
    nodes.check(
        body, {"x": normal(7, 5, 8), "s": scales(*shape), "z": levels(dtype, *shape)}, outputs
    )


@pytest.mark.parametrize("outputs", ["q", "y"])
def test_ties_and_numbers_out_of_range(outputs):
    body = "q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)"
    nodes.check(body, {"x": np.tile(ODD, (7, 1))}, outputs, s=np.float32(0.5), z=np.int8(3))


@pytest.mark.parametrize("opset", [21, 23])
def test_half_precision(opset):
    feed = {"x": normal(7, 200).astype(np.float16)}
    nodes.check("y = QuantizeLinear(x, s, z)", feed, "y", opset, s=np.float16(0.017), z=np.int8(3))


def test_weights_of_four_bits():
    w, z = (levels(np.int8, *s, most=8).astype(ir.DataType.INT4.numpy()) for s in ((4, 3), (3,)))
    body = "m = DequantizeLinear(w, s, z) y = Mul(x, m)"
    nodes.check(body, {"x": normal(7, 4, 3)}, w=w, s=scales(3), z=z)


@pytest.mark.parametrize(
    "x", [normal(7, 9), np.abs(normal(7, 9)), -np.abs(normal(9)), 0 * normal(3), normal(0, 2)]
)
def test_dynamic_range(x):
    nodes.check("y, s, z = DynamicQuantizeLinear(x)", {"x": x}, "y, s, z")


def test_sums_beyond_float32():
    feed = {"a": levels(np.uint8, 7, 3000)}
    weights = {"b": levels(np.uint8, 3000, 3), "az": np.uint8(1), "bz": levels(np.uint8, 3, most=4)}
    nodes.check("y = MatMulInteger(a, b, az, bz)", feed, **weights)


@pytest.mark.parametrize(
    "node",
    [
        "QLinearMatMul(a, s, z, b, bs, bz, ys, z)",
        "com.microsoft.MatMulIntegerToFloat(a, b, s, bs, z, bz, bias)",
        "com.microsoft.MatMulIntegerToFloat(a, b, s, s)",
        "com.microsoft.DynamicQuantizeMatMul(x, b, bs, bz, bias)",
    ],
)
def test_products(node):
    weights = {
        "b": levels(np.int8, 6, 4, most=60),
        "bs": scales(4),
        "bz": levels(np.int8, 4, most=9),
    }
    weights |= {"s": scales(), "z": np.uint8(120), "ys": np.float32(0.1), "bias": normal(4)}
    feed = {"a": levels(np.uint8, 7, 2, 6), "x": normal(7, 2, 6)}
    nodes.check(f"y = {node}", feed, leaves="Dynamic" in node, **weights)


@pytest.mark.parametrize("window", ["pads=[1, 0, 2, 1], strides=[2, 1]", 'auto_pad="SAME_LOWER"'])
@pytest.mark.parametrize(
    "node", ["ConvInteger<{}>(x, w, z, z)", "QLinearConv<{}>(x, s, z, w, ws, z, ys, z, bias)"]
)
def test_convolutions(node, window):
    weights = {
        "w": levels(np.uint8, 4, 2, 2, 3),
        "ws": scales(4),
        "s": scales(),
        "z": np.uint8(120),
    }
    weights |= {"ys": np.float32(0.2), "bias": levels(np.int32, 4, most=999)}
    feed = {"x": levels(np.uint8, 7, 4, 5, 6)}
    nodes.check(f"y = {node.format(f'group=2, {window}')}", feed, **weights)


@pytest.mark.parametrize("zero", ['""', "z"])
@pytest.mark.parametrize(("bits", "level"), [(2, 0), (4, 0), (4, 4), (8, 0), (8, 4)])
def test_blocks(bits, level, zero):
    attributes = f"K=80, N=4, bits={bits}, block_size=32, accuracy_level={level}"
    weights = {"w": levels(np.uint8, 4, 3, 4 * bits), "s": scales(4, 3), "b": normal(4)}
    weights["z"] = levels(np.uint8, 4, -(-3 * bits // 8))
    body = f'y = com.microsoft.MatMulNBits<{attributes}>(x, w, s, {zero}, "", b)'
    x = normal(7, 2, 80)
    x[0] = 0
    nodes.check(body, {"x": x}, leaves=(bits, level, zero) == (8, 4, "z"), **weights)


def test_gradient_passes_a_pair():
    body = "q = QuantizeLinear(x, s) y = DequantizeLinear(q, s)"
    module = nodes.check(body, {"x": normal(7)}, leaves=True, s=np.float32(0.5))
    x = torch.tensor([-9, 0.3, 7.1, 900], requires_grad=True)
    module(x).sum().backward()
    assert x.grad.tolist() == [0, 1, 1, 0]


@pytest.mark.parametrize("node", ["q = QuantizeLinear(x, s)", "q, a, b = DynamicQuantizeLinear(x)"])
def test_gradient_through_integers_is_refused(node):
    model = nodes.model(f"{node} y = Cast<to=1>(q)", {"x": normal(7)}, s=np.float32(0.5))
    with pytest.raises(UsageError, match="No gradient"):
        operators.lowered(model)(torch.ones(2, requires_grad=True))
