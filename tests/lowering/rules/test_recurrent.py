import numpy as np
import pytest
import torch
from lowering import nodes, operators
from lowering.nodes import normal

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
BOTH, TORCH = 'direction="bidirectional"', "linear_before_reset=1"


def check(kind, attributes="", given="bh", steps=3, fed="", leaves=False):
    """`given` names the optional inputs, and `fed` the weights that are no constants."""
    sides, size = 1 + (BOTH in attributes), GATES[kind] * 4
    weights = {"w": normal(sides, size, 2), "r": normal(sides, size, 4) / 2}
    weights |= {"b": normal(sides, 2 * size), "p": normal(sides, 12)}
    states = {"h": normal(sides, 7, 4), "c": normal(sides, 7, 4, seed=1)}
    states["n"] = np.minimum(np.array([3, 1, 0, 2, 3, 1, 2], np.int32), steps)
    feed = {"x": normal(steps, 7, 2)} | {name: states[name] for name in given if name in states}
    feed |= {name: weights.pop(name) for name in fed}
    optional, outputs = ("bnhcp", "y, yh, yc") if kind == "LSTM" else ("bnh", "y, yh")
    inputs = ", ".join(name if name in given else '""' for name in optional)
    attributes = ", ".join(filter(None, ["hidden_size=4", attributes]))
    body = f"{outputs} = {kind}<{attributes}>(x, w, r, {inputs})"
    return nodes.check(body, feed, outputs, leaves=leaves, **weights)


@pytest.mark.parametrize("given", ["", "bhc", "bnhc"])
@pytest.mark.parametrize("direction", ['direction="forward"', 'direction="reverse"', BOTH])
@pytest.mark.parametrize(("kind", "extra"), [*((k, "") for k in GATES), ("GRU", f", {TORCH}")])
def test_directions_and_lengths(kind, extra, direction, given):
    check(kind, direction + extra, given if kind == "LSTM" else given.removesuffix("c"))


@pytest.mark.parametrize(
    ("kind", "attributes", "given"),
    [
        ("RNN", "clip=0.5", "bh"),
        ("GRU", "clip=0.5", "bh"),
        ("GRU", f"clip=0.5, {TORCH}", "bh"),
        ("GRU", "clip=0.5", "h"),
        ("LSTM", "clip=0.5", "bhcp"),
        ("LSTM", "clip=0.5", "hc"),
        ("LSTM", "input_forget=1", "bhcp"),
        ("LSTM", BOTH, "bnhcp"),
        ("RNN", f'{BOTH}, activations=["Relu", "Elu"], activation_alpha=[0.1, 0.7]', "bh"),
        ("RNN", 'activations=["LeakyRelu"]', "bh"),
        ("RNN", 'activations=["HardSigmoid"]', "bh"),
        ("GRU", 'activations=["HardSigmoid", "LeakyRelu"]', "bh"),
        ("GRU", 'activations=["Softsign", "Elu"]', "bh"),
        ("GRU", 'activations=["Sigmoid", "ThresholdedRelu"]', "bh"),
        ("GRU", 'activations=["Sigmoid", "Affine"]', "bh"),
        ("GRU", 'activations=["Sigmoid", "ScaledTanh"]', "bh"),
        ("LSTM", 'activations=["HardSigmoid", "Softplus", "Relu"]', "bhc"),
        (
            "LSTM",
            'activations=["Sigmoid", "ScaledTanh", "Affine"], activation_alpha=[0.5, 0.7], '
            "activation_beta=[1.5, 0.1]",
            "bhc",
        ),
    ],
)
def test_unusual_cells(kind, attributes, given):
    check(kind, attributes, given)


def test_empty_sequence():
    """onnxruntime's GRU ends the process on one, so it cannot be the reference."""
    check("RNN", steps=0)


def test_weights_that_are_inputs():
    check("LSTM", BOTH, "bhc", fed="wb")


@pytest.mark.parametrize(
    ("kind", "attributes", "given"), [("LSTM", "", "bhc"), ("GRU", TORCH, "b"), ("GRU", "", "bnh")]
)
def test_leaves_and_trains(kind, attributes, given):
    module = check(kind, attributes, given, steps=1, leaves=True).requires_grad_()
    rest = {
        "n": torch.ones(2, dtype=torch.int32),
        "h": torch.ones(1, 2, 4),
        "c": torch.ones(1, 2, 4),
    }
    module(torch.ones(1, 2, 2), *(rest[name] for name in given[1:]))[0].sum().backward()
    assert [weight.grad is not None for weight in module.parameters()] == [True] * 4


def test_batch_first():
    """onnxruntime lacks this layout, so the reference is the other one."""
    feed, weights = {"x": normal(7, 3, 2), "h": normal(7, 2, 4)}, {"w": normal(2, 12, 2)}
    body = f'y, z = GRU<hidden_size=4, {BOTH}, layout=1>(x, w, r, "", "", h)'
    module = operators.lowered(nodes.model(body, feed, "y, z", r=normal(2, 12, 4), **weights))
    turned = {name: x.swapaxes(0, 1) for name, x in feed.items()}
    other = nodes.check(body.replace("=1", "=0"), turned, "y, z", r=normal(2, 12, 4), **weights)
    y, z = other(*map(operators.as_torch, turned.values()))
    got = module(*map(operators.as_torch, feed.values()))
    torch.testing.assert_close(got, (y.permute(2, 0, 1, 3), z.transpose(0, 1)))
